"""Recurrent state on OpenVINO's GPU plugin, against the CPU."""

import pytest

import kvactors as kv
from tests.gpu.conftest import F16_TOLERANCE, SHAPE, SLOW
from tests.helpers import Oracle, ids
from tests.tiny_hybrids import QWEN3_5, write_hybrid

pytestmark = pytest.mark.gpu

# On the stand-in, the plugin's RMSNorm gives NaN for heads of 32 or 64.
SMALL = SHAPE | {"num_hidden_layers": 2, "head_dim": 128}
DELTA = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
DELTA |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
CONFIG = QWEN3_5 | SMALL | DELTA | {"layer_types": ["linear_attention", "full_attention"]}


def test_a_hybrid_goes_back_to_a_checkpoint(tmp_path):
    folder = write_hybrid(tmp_path, CONFIG)
    with (
        kv.start(folder, devices=["GPU"], **SLOW) as gpu,
        kv.start(folder, devices=["CPU"], kernels="stock") as cpu,
    ):
        chat, oracle = gpu.spawn(), Oracle(cpu, F16_TOLERANCE)
        oracle.check(chat, tokens=ids(40))
        twin = chat.fork()
        twin.park()
        for each in chat, twin:
            each.rewind(to=40)
            assert oracle.check(each, tokens=[7]).usage.cached_tokens == 39
