import contextlib
import os
import shutil
import signal

import pytest

import kvactors as kv
from kvactors.backends.native.build import Unavailable, library
from tests.hash_engine import install_hash_engine
from tests.helpers import Oracle
from tests.tiny import write_tiny_model

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_configure(config):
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
def private_cache(tmp_path_factory, pytestconfig):
    """Converted models go to a folder of this run's, and not into the user's cache.

    It starts with the compiled kernels, which pytest's own cache keeps between runs.
    """
    folder = tmp_path_factory.mktemp("cache")
    kept = (
        pytestconfig.cache.mkdir("kvactors")
        if hasattr(pytestconfig, "cache")
        else tmp_path_factory.mktemp("kept")
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVACTORS_CACHE", str(kept))
        with contextlib.suppress(Unavailable):  # tests/kernels reports it.
            built = library().path.parent
            shutil.copytree(built, folder / built.relative_to(kept))
        patch.setenv("KVACTORS_CACHE", str(folder))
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


@pytest.fixture(scope="session")
def oracle(tiny):
    with kv.start(tiny, devices=["CPU"], engine="stateful", kernels="stock") as runtime:
        yield Oracle(runtime)


@pytest.fixture(scope="session")
def smol_oracle():
    with kv.start(SMOLLM, devices=["CPU"], engine="stateful", kernels="stock") as runtime:
        yield Oracle(runtime)


@pytest.fixture
def hashed(monkeypatch):
    """Makes every runtime use the test engine. Returns its faults, which a test can plan."""
    return install_hash_engine(monkeypatch)


@pytest.fixture
def quick(tiny, hashed):
    """A blocking runtime on the test engine."""
    with kv.start(tiny, devices=["CPU"], max_context=256) as runtime:
        yield runtime
