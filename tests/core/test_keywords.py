"""The typed keywords, `help()`, and mixing up the two APIs. mypy checks tests/typed_usage.py."""

import pydoc
import runpy
import warnings
from pathlib import Path

import anyio
import pytest

import kvactors as kv
from kvactors._base import misuse
from kvactors.cluster import open_cluster
from kvactors.settings import Settings
from tests.helpers import LONG

ROOT = Path(__file__).parents[2]
VERBS = ("generate", "stream", "submit", "regenerate", "edit", "sample", "set_options")
TAKE_OPTIONS = [
    *(getattr(kind, verb) for kind in (kv.Conversation, kv.BlockingConversation) for verb in VERBS),
    *(
        getattr(kind, verb)
        for kind in (kv.Runtime, kv.BlockingRuntime)
        for verb in ("spawn", "open", "complete", "map")
    ),
]


def test_the_typed_keywords_are_up_to_date():
    for path, source in runpy.run_path(str(ROOT / "scripts" / "keywords.py"))["sources"]().items():
        assert path.read_text("utf-8") == source, "Run scripts/keywords.py."


@pytest.mark.parametrize(
    ("functions", "definition"),
    [(TAKE_OPTIONS, kv.Options), ([kv.start, kv.open_runtime, open_cluster], Settings)],
)
def test_help_and_the_manual_list_every_keyword(functions, definition):
    manual, names = (ROOT / "docs" / "api.md").read_text("utf-8"), definition.__struct_fields__
    assert [name for name in names if f"`{name}`" not in manual] == []
    for function in functions:
        text = pydoc.render_doc(function)
        assert [name for name in names if f" {name}=" not in text] == [], function


def test_help_on_complete_has_openais_names_too():
    assert "max_completion_tokens" in pydoc.render_doc(kv.BlockingRuntime.complete)


async def test_the_wrong_kind_of_with_names_the_right_one(quick):
    with pytest.raises(kv.InvalidRequest, match=r"with kv\.start"), kv.open_runtime("nothing is loaded"):
        pass
    with pytest.raises(TypeError, match=r"async with kv\.open_runtime"):
        await kv.open_runtime("nothing is loaded")
    with pytest.raises(kv.InvalidRequest, match=r"async with kv\.open_runtime"):
        async with quick:
            pass


def warned(monkeypatch, backend, body):
    async def main():
        await body()
        await body()

    monkeypatch.setattr(misuse, "_warned", False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        anyio.run(main, backend=backend)
    return [Path(each.filename).name for each in caught if "blocking kvactors call" in str(each.message)]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_blocking_call_on_a_loop_warns_once_at_the_callers_line(quick, monkeypatch, backend):
    chat = quick.spawn(max_tokens=2)

    async def blocks():
        chat.generate("Hi")

    async def does_not_block():
        await chat.aio.generate("Hi")
        await anyio.to_thread.run_sync(chat.rewind)

    assert warned(monkeypatch, backend, blocks) == ["test_keywords.py"]
    assert warned(monkeypatch, backend, does_not_block) == []


def test_waiting_for_a_result_warns_too_but_not_in_a_notebook(quick, monkeypatch):
    async def blocks():
        chat = await quick.aio.spawn()
        async with chat.stream("Hi", **LONG):  # Holds the mailbox, so that the next is not done.
            pending = chat.submit("Hi", max_tokens=1)
            with pytest.raises(kv.InvalidRequest, match="busy"):
                pending.result()

    assert warned(monkeypatch, "asyncio", blocks) == ["test_keywords.py"]
    monkeypatch.setattr("IPython.get_ipython", object)
    assert warned(monkeypatch, "asyncio", blocks) == []
