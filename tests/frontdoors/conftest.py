import pytest

import kvactors as kv
from tests.frontdoors.support import EXACT, Gate, config


@pytest.fixture(scope="package")
def alone(tiny):
    """What a fresh conversation replies to some tokens, with no batch-mates and no prefix cache."""
    with kv.start(tiny, engine="stateful", **EXACT) as runtime:
        known = {}

        def reply(tokens, count, **options):
            if (key := repr((tokens, count, options))) not in known:
                with runtime.spawn() as chat:
                    given = {"max_tokens": count, "ignore_eos": True} | options
                    known[key] = chat.generate(tokens=tokens, **given).tokens
            return list(known[key])

        yield reply


@pytest.fixture(scope="module")
def executor(tiny, engine):
    """Shared by a module's tests, which leave no response behind."""
    with kv.Executor(tiny, config(engine=engine)) as shared:
        yield shared


@pytest.fixture
def gate():
    gate = Gate()
    yield gate
    gate.release()
