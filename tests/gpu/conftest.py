import openvino as ov
import pytest

import kvactors as kv
from kvactors.backends import pages
from tests.helpers import Oracle
from tests.tiny import write_tiny_model

SHAPE = {"head_dim": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
"""The stand-in compiles a kernel for each size of matrix, which takes it a second."""
SLOW = {"watchdog": 600, "kv_budget": "16MiB"}
F16_TOLERANCE = 0.1


@pytest.fixture(scope="session", autouse=True)
def _needs_a_gpu():
    assert "GPU" in ov.Core().available_devices, "Run these with `make test-gpu`."
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pages, "FIRST_PAGES", 2)  # So that short conversations make the pool grow.
        yield


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("small"), **SHAPE)


@pytest.fixture(scope="session")
def oracle(small):
    with kv.start(small, devices=["CPU"], engine="stateful", kernels="stock") as runtime:
        yield Oracle(runtime, F16_TOLERANCE)


@pytest.fixture(scope="module")
def gpu(small, engine):
    with kv.start(small, devices=["GPU"], engine=engine, **SLOW) as runtime:
        yield runtime
        assert runtime.stats().devices[0].restarts == 0
