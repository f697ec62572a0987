"""In a Jupyter kernel, a cell that is run again replaces the runtime that it started before.

Without this, stale variables, the output history and old widgets would keep each earlier runtime in memory.
"""

import gc
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from kvactors._base.threads import run_blocking
from kvactors._base.validation import checked_path

if TYPE_CHECKING:
    from kvactors.actors.supervisor import Supervisor
    from kvactors.api.runtime import RuntimeBase

R = TypeVar("R", bound="RuntimeBase")


@dataclass
class _Started:
    handle: weakref.ref[Any]
    supervisor: "weakref.ref[Supervisor]"
    lease: weakref.ref[object]
    store: Path | None
    cell: str | None = None
    """The cell that started the runtime. None until that cell has ended."""
    named: bool = False
    """Whether that cell kept the runtime's handle. If not, the runtime lasts as long as its conversations."""


@dataclass
class _Shown:
    view: weakref.ref[Any]
    lease: weakref.ref[object]
    cell: str | None = None


_started: list[_Started] = []
_shown: list[_Shown] = []


def start_runtime(start: Callable[[], R], store: str | None) -> R:
    """Calls `start`. A runtime that an earlier cell left open on the same store is closed first."""
    if not _watch_cells():
        return start()
    folder = None if store is None else checked_path(store).resolve()
    for earlier in _started:
        if folder is not None and earlier.store == folder and earlier.cell is not None:
            _close(earlier)
    runtime = start()
    held: list[Any] = [runtime, runtime._supervisor, runtime._lease]
    handle, supervisor, lease = map(weakref.ref, held)
    _started.append(_Started(handle, supervisor, lease, folder))
    return runtime


def note_view(view: object, handle: Any) -> None:
    """Records that the running cell made the widget `view` of a runtime or a conversation."""
    if _watch_cells():
        _shown.append(_Shown(weakref.ref(view), weakref.ref(handle._lease)))


def kernel_shell() -> Any:
    """Returns IPython's shell if this process is a Jupyter kernel, or else None."""
    shell = sys.modules["IPython"].get_ipython() if "ipykernel" in sys.modules else None
    return shell if getattr(shell, "kernel", None) is not None else None


def _watch_cells() -> bool:
    """Returns whether a cell is the caller. If so, `_after_cell` is called when it ends."""
    if (shell := kernel_shell()) is None or threading.current_thread() is not threading.main_thread():
        return False
    shell.events.register("post_run_cell", _after_cell)  # IPython ignores a second registration.
    return True


def _after_cell(result: Any) -> None:
    if result is None:
        return
    cell = result.info.cell_id or result.info.raw_cell
    _started[:] = [each for each in _started if each.lease() is not None or each.supervisor() is not None]
    _shown[:] = [each for each in _shown if each.view() is not None]
    new_runtimes = [each for each in _started if each.cell is None]
    new_views = [each for each in _shown if each.cell is None]
    if new_runtimes or new_views:
        _free_replaced(cell, bool(new_runtimes))
    for started in new_runtimes:
        started.cell, started.named = cell, started.handle() is not None
    for shown in new_views:
        shown.cell = cell


def _free_replaced(cell: str, started_another: bool) -> None:
    """Frees what earlier runs of `cell` made, but for runtimes whose handle the user's code still holds."""
    in_use = [each.lease for each in _shown if each.cell is None]
    views = [each for each in _shown if each.cell == cell and each.lease not in in_use]
    for earlier in _started:
        replaced = started_another and earlier.cell == cell
        own_views = [each for each in views if each.lease == earlier.lease]
        if earlier.cell is None or not (replaced or own_views) or _has_variable(earlier):
            continue
        _forget_outputs(earlier.lease())
        if earlier.handle() is not None:
            gc.collect()
        if earlier.handle() is None:
            for view in filter(None, (each.view() for each in own_views)):
                view.close()
            if replaced and earlier.named:
                _close(earlier)
    if views:
        gc.collect()  # A widget is full of cycles.


def _has_variable(started: _Started) -> bool:
    shell, handle = kernel_shell(), started.handle()
    own = (value for name, value in list(shell.user_ns.items()) if name not in shell.user_ns_hidden)
    return handle is not None and any(value is handle for value in own)


def _forget_outputs(lease: object) -> None:
    """Takes a runtime's handles and widgets out of IPython's output history: `Out`, `_`, `_3` and so on."""
    shell = kernel_shell()
    views = [each.view() for each in _shown if each.lease() is lease]
    for outputs in (shell.user_ns.get("Out", {}), shell.user_ns_hidden, vars(shell.displayhook)):
        for key, value in list(outputs.items()):
            ours = type(value).__module__.startswith("kvactors.")
            if ours and lease is not None and (getattr(value, "_lease", None) is lease or value in views):
                outputs[key] = None
                if shell.user_ns.get(key) is value:
                    shell.user_ns[key] = None


def _close(started: _Started) -> None:
    if (supervisor := started.supervisor()) is not None:
        run_blocking(supervisor.close())
