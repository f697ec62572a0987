import contextlib
import functools
from collections import deque

import pytest

import kvactors as kv
from kvactors.sampling.sampler import Sampler
from tests.replies.forms import FORMS, write_model


@pytest.fixture(scope="package")
def model_of(tmp_path_factory):
    return functools.cache(lambda name: write_model(tmp_path_factory.mktemp("form"), FORMS[name]))


@pytest.fixture(scope="package")
def wearing(model_of):
    """The shared runtime of a form, by its name."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(
            lambda name: stack.enter_context(kv.start(model_of(name), threads=1, kv_budget="8MiB"))
        )


@pytest.fixture
def script(monkeypatch):
    """`script(rt, text)` has the sampler draw that text next, as far as the constraints allow it."""
    init, draw, current = Sampler.__init__, Sampler.draw, [deque()]

    def remember(self, *args):
        init(self, *args)
        self.script = current[0]  # A cancelled reply may take another step, but nothing from a later script.

    def scripted(self, logits, position, banned=None):
        waiting = getattr(self, "script", None)
        if waiting and (banned is None or not banned[waiting[0]]):
            return waiting.popleft()
        return draw(self, logits, position, banned)

    def say(rt, text):
        current[0] = deque(rt.encode(text))

    monkeypatch.setattr(Sampler, "__init__", remember)
    monkeypatch.setattr(Sampler, "draw", scripted)
    return say
