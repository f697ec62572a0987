from contextlib import ExitStack
from importlib.util import find_spec

import pytest

import kvactors as kv
from tests.replies.conftest import script  # noqa: F401
from tests.replies.forms import FORMS, write_model

collect_ignore_glob = [] if all(map(find_spec, ("anthropic", "openai", "uvicorn"))) else ["test_*.py"]


@pytest.fixture(scope="package")
def live(tiny):
    """A server on the tiny model, shared by the tests that change nothing about it."""
    from tests.server.support import serving

    with kv.start(tiny, devices=["CPU"], max_context=512, kv_budget="64MiB") as rt, serving(rt) as server:
        yield server


@pytest.fixture(scope="package")
def thinker(tmp_path_factory):
    """A server on a tiny model whose template has reasoning and tools."""
    from tests.server.support import serving

    model = write_model(tmp_path_factory.mktemp("thinker"), FORMS["hermes"])
    with kv.start(model, devices=["CPU"], threads=1, kv_budget="64MiB") as rt, serving(rt) as server:
        yield server


@pytest.fixture
def say(thinker, script):  # noqa: F811
    """`say(*replies)` has `thinker` write those next, one for each request."""
    return lambda *replies: script(thinker.rt, "".join(f"{reply}<|im_end|>" for reply in replies))


@pytest.fixture
def serve(tiny):
    """Starts a server of the test's own. Its runtime gets `settings`, and `create_app` the rest."""
    from tests.server.support import serving

    with ExitStack() as stack:

        def start(settings=None, model=tiny, **arguments):
            rt = stack.enter_context(kv.start(model, **{"devices": ["CPU"], **(settings or {})}))
            return stack.enter_context(serving(rt, **arguments))

        yield start
