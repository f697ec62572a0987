"""What OpenVINO is told when it compiles a model for a device."""

from typing import Any

import openvino as ov

from kvactors.backends.devices import DevicePlan
from kvactors.models import cache_dir
from kvactors.settings import Settings

NPU_DEFAULTS = {
    "NPU_USE_NPUW": "YES",
    "NPUW_LLM": "YES",
    "NPUW_LLM_BATCH_DIM": 0,
    "NPUW_LLM_SEQ_LEN_DIM": 2,
    "NPUW_LLM_MAX_PROMPT_LEN": 1024,
    "NPUW_LLM_MIN_RESPONSE_LEN": 256,
}
# Where the hardware can, plugins round activations to int8 and a CPU computes in bf16. Either makes
# a token's logits depend on how its context was batched.
_UNROUNDED = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
_F32 = {"INFERENCE_PRECISION_HINT": "f32"}


def make_core(plan: DevicePlan) -> ov.Core:
    core = ov.Core()
    if _stands_in(plan):
        core.set_property("CPU", _F32 | _UNROUNDED)
    elif plan.kind != "CPU":
        core.set_property({"CACHE_DIR": str(cache_dir() / "compiled")})
    return core


def compile_properties(plan: DevicePlan, settings: Settings) -> dict[str, Any]:
    """The user's own properties have the last word."""
    if plan.kind == "NPU":
        return NPU_DEFAULTS | ({"NPUW_ONLINE_PIPELINE": "NONE"} if _stands_in(plan) else {}) | plan.properties
    # An int8 cache, which is the plugins' default, drifts when it is cut and appended to.
    properties: dict[str, Any] = {"KV_CACHE_PRECISION": settings.kv_precision}
    if settings.exact:
        properties |= _UNROUNDED
    if plan.kind == "CPU" or settings.kv_precision == "f32":
        properties |= _F32
    if plan.threads:
        # Workers that share a CPU would all be pinned to its first cores.
        properties |= {"INFERENCE_NUM_THREADS": plan.threads, "ENABLE_CPU_PINNING": False}
    return properties | plan.properties


def _stands_in(plan: DevicePlan) -> bool:
    """Whether the NPU's pipeline is to run on the CPU."""
    return plan.kind == "NPU" and plan.properties.get("NPUW_DEVICES") == "CPU"
