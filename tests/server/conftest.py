from contextlib import ExitStack
from importlib.util import find_spec

import pytest

import kvactors as kv

collect_ignore_glob = [] if find_spec("openai") and find_spec("uvicorn") else ["test_*.py"]


@pytest.fixture(scope="package")
def live(tiny):
    """A server on the tiny model, shared by the tests that change nothing about it."""
    from tests.server.support import serving

    with kv.start(tiny, devices=["CPU"], max_context=512, kv_budget="64MiB") as rt, serving(rt) as server:
        yield server


@pytest.fixture
def serve(tiny):
    """Starts a server of the test's own. Its runtime gets `settings`, and `create_app` the rest."""
    from tests.server.support import serving

    with ExitStack() as stack:

        def start(settings=None, model=tiny, **arguments):
            rt = stack.enter_context(kv.start(model, **{"devices": ["CPU"], **(settings or {})}))
            return stack.enter_context(serving(rt, **arguments))

        yield start
