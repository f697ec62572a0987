"""The properties of the NPU plugin's LLM pipeline, and the weight formats that an NPU takes."""

import contextlib
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import openvino as ov

from kvactors.errors import InvalidRequest
from kvactors.models import Model
from kvactors.models.model import SYMMETRIC_GROUP

PROMPT, RESPONSE = "NPUW_LLM_MAX_PROMPT_LEN", "NPUW_LLM_MIN_RESPONSE_LEN"
CHUNK, CONTINUOUS = "NPUW_LLM_PREFILL_CHUNK_SIZE", "NPUW_LLM_ENABLE_CONTINUOUS_PREFILL"
DEFAULTS = {
    "NPU_USE_NPUW": "YES",
    "NPUW_LLM": "YES",
    "NPUW_LLM_BATCH_DIM": 0,
    "NPUW_LLM_SEQ_LEN_DIM": 2,
    PROMPT: 1024,
    RESPONSE: 256,
}
CAN_CONTINUE = tuple(map(int, ov.get_version().split(".")[:2])) >= (2026, 5)
"""Whether the installed pipeline has continuous prefill, which starts a prompt from KV that it holds."""

_GENAI_NAMES = {
    name: f"NPUW_LLM_{name}"
    for name in ("MAX_PROMPT_LEN", "MIN_RESPONSE_LEN", "PREFILL_HINT", "GENERATE_HINT")
} | {
    f"{plus}{part}_CONFIG": f"{plus}NPUW_LLM_{part}_CONFIG"
    for part in ("PREFILL", "GENERATE", "SHARED_HEAD")
    for plus in ("", "++")
}
_SUPPORTED = "symmetric int4"
_GROUPED_ASYMMETRIC = "asymmetric int4 in groups"
_CRASHING = (_GROUPED_ASYMMETRIC, "asymmetric int8")
_ADVICE = (
    'Load it with weights="int4-sym" (`--weights int4-sym`), or export it with '
    "`optimum-cli export openvino --weight-format int4 --sym --ratio 1.0 --group-size 128`"
)
_BUILT_FORMATS = {
    "int8": "symmetric int8",
    "int4": _GROUPED_ASYMMETRIC,
    "int4-sym": _SUPPORTED,
    "f16": "floating point",
    "f32": "floating point",
}


def npu_properties(given: Mapping[str, Any], workload_type: str) -> dict[str, Any]:
    """Returns the properties to compile with. They include CONTINUOUS only if continuous prefill is on."""
    properties = DEFAULTS | ({"WORKLOAD_TYPE": "EFFICIENT"} if workload_type == "Efficient" else {})
    properties |= {_GENAI_NAMES.get(name, name): value for name, value in given.items()}
    prompt = properties[PROMPT] = _count(properties, PROMPT)
    properties[RESPONSE] = _count(properties, RESPONSE)
    wanted = properties.pop(CONTINUOUS, True) in (True, "YES")
    # The plugin rounds the prompt length up to a multiple of 64, which its chunks must divide.
    usual = next((size for size in (256, 128) if size < prompt and (prompt + -prompt % 64) % size == 0), 64)
    chunk = _count({CHUNK: usual} | properties, CHUNK)
    if wanted and CAN_CONTINUE and 0 < chunk < prompt and properties.get("NPUW_LLM_PREFILL_HINT") != "STATIC":
        properties |= {CONTINUOUS: "YES", CHUNK: chunk}
    return properties


def may_continue(device: str, given: Mapping[str, Any]) -> bool:
    """Whether to try continuous prefill. For Meteor Lake (3720), the compiler is known to fail on it."""
    platform = given.get("NPU_PLATFORM")
    if platform is None and given.get("NPUW_DEVICES") != "CPU":
        with contextlib.suppress(RuntimeError):  # An NPU that does not answer fails later, with its reason.
            platform = ov.Core().get_property(device, "DEVICE_ARCHITECTURE")
    return CONTINUOUS in given or "3720" not in str(platform)


def _count(properties: Mapping[str, Any], name: str) -> int:
    if not (text := str(properties[name])).isdecimal():
        raise InvalidRequest(f"The NPU's {name} must be a number of tokens, not {properties[name]!r:.40}.")
    return int(text)


def format_obstacle(model: Model, *, named: bool) -> str | None:
    """Returns why an NPU may not take the model's weights. A `named` NPU may try an unknown format."""
    found = format_of(model)
    if found in _CRASHING:
        return f"its weights are {found}, which can crash an NPU. {_ADVICE}"
    if found != _SUPPORTED and not named:
        return f"its weights are {found}, and Intel supports {_SUPPORTED} on NPUs. {_ADVICE}"
    return None


def format_of(model: Model) -> str:
    """Returns the format of a model's weights, without building a graph where it has none yet."""
    return _BUILT_FORMATS[model.built.weights] if model.built else weight_format(model.read_graph())


def weight_format(graph: ov.Model) -> str:
    """Returns the format of most matrices, since the embedding and the LM head usually keep 8 bits."""
    constants = (op for op in graph.get_ops() if op.get_type_name() == "Constant")
    formats = Counter(found for constant in constants if (found := _matrix_format(constant)))
    if _GROUPED_ASYMMETRIC in formats:
        return _GROUPED_ASYMMETRIC
    return max(sorted(formats), key=formats.__getitem__, default="floating point")


def _matrix_format(constant: ov.Node) -> str | None:
    """Returns None unless `constant` is a compressed matrix: converted, perhaps shifted, and scaled."""
    shape, element = list(constant.get_output_shape(0)), constant.get_element_type()
    if len(shape) < 2 or shape[-1] == 1 or element.bitwidth > 8:
        return None
    converted = _consumer(constant)
    if converted is None or converted.get_type_name() != "Convert" or not (step := _consumer(converted)):
        return None
    if step.get_type_name() not in ("Subtract", "Multiply"):
        return None
    if element.is_real():
        return str(element.get_type_name())
    # Older exports store symmetric weights unsigned, with one zero point for the whole matrix.
    shifted = step.get_type_name() == "Subtract" and math.prod(step.get_input_shape(1)) > 1
    name = f"{'a' * shifted}symmetric int{element.bitwidth}"
    if len(shape) == 2 or shape[-2] == 1 or (not shifted and shape[-1] == SYMMETRIC_GROUP):
        return name
    return f"{name} in groups" + ("" if shifted else f" of {shape[-1]}")


def _consumer(node: ov.Node) -> ov.Node | None:
    return next((target.get_node() for target in node.output(0).get_target_inputs()), None)
