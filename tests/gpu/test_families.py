"""Families whose numbers strain a device that computes in f16."""

import pytest

import kvactors as kv
from tests.gpu.conftest import F16_TOLERANCE, SHAPE, SLOW
from tests.helpers import Oracle, ids
from tests.models.variants import GEMMA3, with_large_activations
from tests.tiny import write_tiny_model

pytestmark = pytest.mark.gpu


def test_a_gemma_whose_residual_stream_outgrows_f16(tmp_path):
    folder = with_large_activations(write_tiny_model(tmp_path, **GEMMA3 | SHAPE))
    with (
        kv.start(folder, devices=["CPU"], kernels="stock") as cpu,
        kv.start(folder, devices=["GPU"], **SLOW) as gpu,
    ):
        Oracle(cpu, F16_TOLERANCE).check(gpu.spawn(), tokens=ids(40))
