"""A private JupyterLab on loopback, and Chromium looking at it. The screenshot script uses it too."""

import ast
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import nbformat
from jupyter_client.blocking.client import BlockingKernelClient
from playwright.sync_api import Browser, Page, expect, sync_playwright

PATIENCE = 120
"""Seconds. Only a failure takes this long."""
_BROWSERS = ("chromium", "chromium-browser", "google-chrome", "chrome", "msedge")
_SETTINGS = {
    "@jupyter-widgets/jupyterlab-manager/plugin": {"saveState": True},
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/apputils-extension/themes": {"adaptive-theme": True},
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
}
_PANEL = "window.jupyterapp?.shell.currentWidget"


@dataclass
class Notebook:
    page: Page
    kernel: BlockingKernelClient = field(default_factory=BlockingKernelClient)
    errors: list[str] = field(default_factory=list)
    """What the widgets' scripts threw, and any request that they made."""

    def run(self, code: str = "", then: str = "None") -> Any:
        """Run `code` in the page's kernel, and return the value of the expression `then`."""
        reply = self.kernel.execute(
            code,
            user_expressions={"value": f"repr(({then}))"},
            store_history=False,
            reply=True,
            timeout=PATIENCE,
        )["content"]
        result = reply["user_expressions"]["value"] if reply["status"] == "ok" else reply
        if result["status"] != "ok":
            raise RuntimeError(f"The kernel raised {result['ename']}: {result['evalue']}")
        return ast.literal_eval(ast.literal_eval(result["data"]["text/plain"]))

    def value(self, expression: str) -> Any:
        return self.run(then=expression)

    def run_cell(self, index: int, source: str) -> None:
        """Start cell `index` with `source`, as a user would. Its earlier output goes at once."""
        script = f"""([index, source]) => {{
            const notebook = {_PANEL}.content;
            notebook.widgets[index].model.sharedModel.setSource(source);
            notebook.widgets[index].model.outputs.clear();
            notebook.activeCellIndex = index;
            jupyterapp.commands.execute("notebook:run-cell");
        }}"""
        self.page.evaluate(script, [index, source])

    def panel(self, call: str) -> None:
        """Await a call on JupyterLab's notebook panel, such as "context.save()"."""
        self.page.evaluate(f"{_PANEL}.{call}.then(() => null)")

    def restart(self) -> None:
        self.panel("sessionContext.restartKernel()")
        self.page.wait_for_function(f"{_PANEL}.sessionContext.session.kernel.status === 'idle'")

    def set_theme(self, theme: str) -> None:
        """JupyterLab now and then misses a change of the system's scheme, which is then made again."""
        body, light = self.page.locator("body"), json.dumps(theme != "dark")
        for _ in range(3):
            self.page.emulate_media(color_scheme="dark" if theme == "dark" else "light")
            with suppress(AssertionError):
                expect(body).to_have_attribute("data-jp-theme-light", light, timeout=10_000)
                break
            self.page.emulate_media(color_scheme="light" if theme == "dark" else "dark")
            self.page.wait_for_timeout(1000)
        expect(body).to_have_attribute("data-jp-theme-light", light)
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)


class Lab:
    def __init__(self, folder: Path, url: str, token: str, browser: Browser) -> None:
        self._folder, self._url, self._token, self._browser = folder, url, token, browser

    @contextmanager
    def notebook(self, *cells: str, scale: float = 1) -> Iterator[Notebook]:
        """Open a new notebook of `cells` and start them all."""
        name = secrets.token_hex(4)
        document = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
        document.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(document, self._folder / f"{name}.ipynb")
        page = self._browser.new_page(viewport={"width": 1100, "height": 1500}, device_scale_factor=scale)
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        page.set_default_timeout(500 * PATIENCE)
        notebook = Notebook(page)
        # The widgets' code is the only code that is loaded from a blob.
        page.on(
            "pageerror", lambda error: "blob:" in (error.stack or "") and notebook.errors.append(error.stack)
        )
        page.on("request", lambda request: self._is_local(request.url) or notebook.errors.append(request.url))
        try:
            page.goto(f"{self._url}lab/workspaces/{name}/tree/{name}.ipynb?token={self._token}")
            session = f"{_PANEL}?.sessionContext"
            page.wait_for_function(f"{session}?.session?.kernel?.status === 'idle'")
            kernel_id = page.evaluate(f"{session}.session.kernel.id")
            page.evaluate("void jupyterapp.commands.execute('application:toggle-left-area')")
            page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
            notebook.kernel.load_connection_file(str(self._folder / "runtime" / f"kernel-{kernel_id}.json"))
            notebook.kernel.start_channels(iopub=False, stdin=False, hb=False, control=False)
            try:
                yield notebook
            finally:
                notebook.kernel.stop_channels()
                page.request.delete(f"{self._url}api/kernels/{kernel_id}?token={self._token}")
        finally:
            page.close()

    def _is_local(self, url: str) -> bool:
        return url.startswith(self._url) or urlsplit(url).scheme in ("blob", "data")


@contextmanager
def open_lab(folder: Path) -> Iterator[Lab]:
    """Everything that Jupyter reads or writes is under `folder`. Set CHROMIUM to choose the browser."""
    executable = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, _BROWSERS)), None)
    if executable is None:
        raise RuntimeError("Chromium is not on PATH. Install it, or set CHROMIUM to a browser's path.")
    for plugin, settings in _SETTINGS.items():
        path = folder / "settings" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings), encoding="utf-8")
    token = secrets.token_hex(16)
    expect.set_options(timeout=250 * PATIENCE)
    with _server(folder, token) as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=executable,
            args=["--disable-gpu", "--disable-quic", "--disable-background-networking"],
        )
        with browser:
            yield Lab(folder, url, token, browser)


@contextmanager
def _server(folder: Path, token: str) -> Iterator[str]:
    folders = {
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "IPYTHONDIR": "ipython",
    }
    environment = (
        os.environ | {key: str(folder / name) for key, name in folders.items()} | {"JUPYTER_TOKEN": token}
    )
    arguments = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"]
    command = [sys.executable, "-m", "jupyterlab", *arguments, "--LabApp.extension_manager=readonly"]
    log = folder / "server.log"
    with log.open("wb") as output:
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + PATIENCE
        while b"is running at" not in log.read_bytes():
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"JupyterLab did not start:\n{log.read_text(errors='replace')}")
            time.sleep(0.1)
        info = json.loads(next((folder / "runtime").glob("jpserver-*.json")).read_bytes())
        yield f"http://127.0.0.1:{info['port']}/"
    finally:
        server.terminate()
        server.wait(PATIENCE)
