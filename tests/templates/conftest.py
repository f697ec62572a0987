import contextlib
from functools import cache

import pytest

from tests.templates.wearing import OWN, start, write_tokenizer, write_weights
from tests.tiny import CHATML


@pytest.fixture(scope="package")
def weights(tmp_path_factory):
    return write_weights(tmp_path_factory.mktemp("weights"))


@pytest.fixture(scope="package")
def wearing(weights, tmp_path_factory):
    """Gives the one runtime for each template in own/, or for "chatml"."""
    with contextlib.ExitStack() as stack:

        @cache
        def runtime(name):
            source = CHATML if name == "chatml" else (OWN / f"{name}.jinja").read_text("utf-8")
            tokenizer = write_tokenizer(tmp_path_factory.mktemp(name), source)
            return stack.enter_context(start(weights, tokenizer, max_context=2048))

        yield runtime
