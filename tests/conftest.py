import contextlib
import os
import signal

import pytest

import kvactors as kv
from kvactors.actors import seeds
from tests.hash_engine import install_hash_engine
from tests.helpers import Oracle
from tests.tiny import write_tiny_model

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_configure(config):
    seeds._PROCESS_SEED = 0  # Otherwise a test with a seed_key draws anew in each run.
    # A shell starts background jobs with Ctrl-C ignored, and some tests send it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Parallel workers get cores of their own, as OpenVINO's threads spin while they wait for each other.
    if (worker := getattr(config, "workerinput", None)) and hasattr(os, "sched_setaffinity"):
        cores, number = sorted(os.sched_getaffinity(0)), int(worker["workerid"].removeprefix("gw"))
        os.sched_setaffinity(0, cores[number % worker["workercount"] :: worker["workercount"]] or cores)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random Llama with a ChatML template."""
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Converted models go to a folder of this run's, and not into the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVACTORS_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", params=["paged", "stateful"])
def engine(request):
    return request.param


@pytest.fixture
def rt(tiny, engine):
    """A blocking runtime on real OpenVINO, once for each engine. `rt.aio` is its async handle."""
    with kv.start(tiny, devices=["CPU"], engine=engine, kv_budget="64MiB") as runtime:
        yield runtime


@pytest.fixture(scope="session")
def smol(engine):
    """SmolLM2, shared by the tests that need a model that can write."""
    with kv.start(SMOLLM, devices=["CPU"], engine=engine, kv_budget="512MiB") as runtime:
        yield runtime


class TwoOracles(Oracle):
    """The kernels and OpenVINO round differently, so a reply is compared with a fresh one of its own kind."""

    def __init__(self, model, stack):
        super().__init__(stack.enter_context(kv.start(model, devices=["CPU"], engine="stateful")))
        self._native = stack.enter_context(kv.start(model, devices=["CPU"], kv_budget="256MiB"))

    def judge(self, chat):
        if chat._actor.binding.worker.capabilities.kernels == "native":
            return self._native, 1e-4  # The logits are equal. Only their logarithms are taken differently.
        return super().judge(chat)


@pytest.fixture(scope="session")
def oracle(tiny):
    with contextlib.ExitStack() as stack:
        yield TwoOracles(tiny, stack)


@pytest.fixture(scope="session")
def smol_oracle():
    with contextlib.ExitStack() as stack:
        yield TwoOracles(SMOLLM, stack)


@pytest.fixture
def hashed(monkeypatch):
    """Makes every runtime use the test engine. Returns its faults, which a test can plan."""
    return install_hash_engine(monkeypatch)


@pytest.fixture
def quick(tiny, hashed):
    """A blocking runtime on the test engine."""
    with kv.start(tiny, devices=["CPU"], max_context=256) as runtime:
        yield runtime
