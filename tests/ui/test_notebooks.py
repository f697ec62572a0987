"""The notebooks run on their real models with every cell run twice, and print what their text promises."""

import re
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "notebooks"
PROMISES = {
    "1-quick-start": r"[1-9]\d+ of \d+ prompt tokens reused.*KV length: \d+ -> \d+.*Version 3: ",
    "2-branching": r"whale \([1-9]\d+ tokens reused\).* becomes ",
    "3-crowd": r"24 users received .* needed no computing",
    "4-agents-what-if": r"round 4: support .*agents that differ: \[\].*round 4: .*mean effect: [+-]",
    "5-tools": r"get_price\(\{'good': 'grain'\}\) -> 17 crowns\n[^\n]*17.*90",
}
AT_THE_END = {
    "2-branching": "len(rt.conversations) == 5",
    "4-agents-what-if": "len(rt.conversations) == 24",
    "5-tools": "[m['role'] for m in trader.messages[-4:]] == ['user', 'assistant', 'tool', 'assistant']",
}
IN_ANY_ORDER = ("3-crowd", "4-agents-what-if")
ONE_RUNTIME = (
    "import threading\nassert [t.name for t in threading.enumerate()].count('kvactors-supervisor') == 1"
)


def test_every_notebook_is_checked():
    assert {path.stem for path in FOLDER.glob("*.ipynb")} == PROMISES.keys()


@pytest.mark.browser
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", PROMISES)
def test_notebook_with_every_cell_run_twice(name, tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "Notebooks are committed without outputs."
    sources = [cell.source for cell in notebook.cells if cell.cell_type == "code" for _ in range(2)]
    checks = [ONE_RUNTIME, f"assert {AT_THE_END.get(name, 'not rt.closed')}"]
    # After the first cell is run again, the others work in any order, or say which to run.
    backwards = [sources[0], ONE_RUNTIME, *sources[:1:-2]] if name in IN_ANY_ORDER else []
    notebook.cells = [nbformat.v4.new_code_cell(source) for source in (*sources, *checks, *backwards)]
    for cell in notebook.cells[len(sources) + len(checks) + 2 :]:
        cell.metadata.tags = ["raises-exception"]
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.text for output in outputs if output.get("name") == "stdout")
    print(printed)
    assert all(output.evalue.startswith("Run the") for output in outputs if output.output_type == "error")
    assert re.search(PROMISES[name], printed, re.DOTALL)
    assert any("application/vnd.jupyter.widget-view+json" in output.get("data", {}) for output in outputs)
    assert not [output.text for output in outputs if "Traceback" in output.get("text", "")]
