"""What OpenVINO is told when it compiles a model for a device."""

from typing import Any

import openvino as ov

from kvactors.backends.compiled_cache import compiled_folder
from kvactors.backends.devices import DevicePlan
from kvactors.backends.npu_config import npu_properties
from kvactors.settings import Settings

# Where the hardware can, plugins round activations to int8 and a CPU computes in bf16. Either makes
# a token's logits depend on how its context was batched.
_UNROUNDED = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
_F32 = {"INFERENCE_PRECISION_HINT": "f32"}
REFERENCE = _F32 | _UNROUNDED | {"KV_CACHE_PRECISION": "f32"}
"""The properties with which a CPU rounds nothing."""


def make_core(plan: DevicePlan, fingerprint: str) -> ov.Core:
    core = ov.Core()
    if plan.stands_in:
        core.set_property("CPU", _F32 | _UNROUNDED)
    elif plan.kind != "CPU" and (folder := compiled_folder(plan.kind, fingerprint)):
        core.set_property({"CACHE_DIR": str(folder)})
    return core


def compile_properties(plan: DevicePlan, settings: Settings) -> dict[str, Any]:
    """Returns the properties to compile with. The user's own override ours."""
    if plan.kind == "NPU":
        return npu_properties(plan.properties, settings.workload_type)
    # OpenVINO's own int8 cache, which is its default, drifts when it is cut and appended to.
    properties: dict[str, Any] = {"KV_CACHE_PRECISION": settings.float_kv}
    if settings.exact:
        properties |= _UNROUNDED
    if plan.kind == "CPU" or settings.kv_precision == "f32":
        properties |= _F32
    return properties | thread_properties(plan) | plan.properties


def thread_properties(plan: DevicePlan) -> dict[str, Any]:
    """Sets a worker's thread count. Pinning is off, or all workers would sit on the CPU's first cores."""
    return {"INFERENCE_NUM_THREADS": plan.threads, "ENABLE_CPU_PINNING": False} if plan.threads else {}
