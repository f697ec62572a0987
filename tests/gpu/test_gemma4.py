"""Shared KV, two head sizes and per-layer embeddings on OpenVINO's GPU plugin, against the CPU."""

import pytest

import kvactors as kv
from tests.gpu.conftest import F16_TOLERANCE, SHAPE, SLOW
from tests.helpers import Oracle, ids
from tests.tiny_families import GEMMA4, write_family

pytestmark = pytest.mark.gpu

# On the stand-in, the plugin's RMSNorm gives NaN for rows of 32 or 64.
SIZES = {"head_dim": 128, "global_head_dim": 256, "hidden_size_per_layer_input": 128}


def test_gemma_4_goes_back_and_forks(tmp_path):
    folder = write_family(tmp_path, GEMMA4 | SHAPE | SIZES | {"use_double_wide_mlp": False})
    with (
        kv.start(folder, devices=["GPU"], **SLOW) as gpu,
        kv.start(folder, devices=["CPU"], kernels="stock") as cpu,
    ):
        chat, oracle = gpu.spawn(), Oracle(cpu, F16_TOLERANCE)
        oracle.check(chat, tokens=ids(40))
        oracle.check(chat.fork(to=30), tokens=[7])
