"""The NPU's real compiler, which only OpenVINO's Windows wheel has. It runs without an NPU."""

import sys

import openvino as ov
import pytest

from kvactors.backends.compile import compile_properties
from kvactors.backends.devices import DevicePlan
from kvactors.backends.npu_config import CAN_CONTINUE, CONTINUOUS
from kvactors.backends.select import candidates
from kvactors.models import load_model
from kvactors.settings import Settings
from tests.models.variants import VARIANTS
from tests.tiny import write_tiny_model
from tests.tiny_families import GEMMAS, write_family

pytestmark = [
    pytest.mark.windows,
    pytest.mark.skipif(sys.platform != "win32", reason="needs the Windows wheel"),
]
DENSE = ("llama", "mistral-window", "qwen2-mixed-windows", "qwen3", "phi3-window", "gemma3", "granite")
CONFIGS = {name: VARIANTS[name] for name in DENSE} | {
    # As published. The compiler fails if every second layer has no RoPE.
    "smollm3": {"model_type": "smollm3", "no_rope_layer_interval": 4},
    **{
        name: config
        | {"layer_types": (["sliding_attention"] * 2 + ["full_attention"]) * 4}
        | {"global_head_dim": 128, "vocab_size_per_layer_input": 512}
        | ({"hidden_size_per_layer_input": 128, "num_kv_shared_layers": 6} if name == "gemma4" else {})
        for name, config in GEMMAS.items()
    },
}
# The partitioner needs 12 layers, and int4-sym has groups only where widths are multiples of 128.
SHAPE = {
    "num_hidden_layers": 12,
    "hidden_size": 256,
    "intermediate_size": 512,
    "head_dim": 64,
    "vocab_size": 512,
}
WITHOUT_DEVICE = {"NPU_COMPILER_TYPE": "PLUGIN", "NPUW_WEIGHTS_BANK_ALLOC": "CPU", "NPUW_DEVICES": "NPU"}


@pytest.fixture(scope="module", params=CONFIGS)
def model(request, tmp_path_factory):
    folder, config = tmp_path_factory.mktemp(request.param), CONFIGS[request.param] | SHAPE
    folder = write_family(folder, config) if request.param in GEMMAS else write_tiny_model(folder, **config)
    return load_model(folder, weights="int4-sym")


@pytest.mark.parametrize("platform", ["3720", "4000", "5010"])
def test_the_first_candidate_compiles(model, platform):
    settings, properties = Settings(), WITHOUT_DEVICE | {"NPU_PLATFORM": platform}
    budgets = dict.fromkeys(("kv_budget", "host_budget", "disk_budget"), 0)
    plan = DevicePlan(
        label="NPU", name="NPU", engine="auto", properties=properties, threads=None, required=False, **budgets
    )
    first = candidates(model, plan, settings)[0]
    assert first.obstacle() is None
    properties = compile_properties(first.plan, settings)
    assert (CONTINUOUS in properties) == (CAN_CONTINUE and platform != "3720")
    compiled = ov.Core().compile_model(model.read_graph(), "NPU", properties)
    assert compiled.output("logits").partial_shape[-1] == SHAPE["vocab_size"]
