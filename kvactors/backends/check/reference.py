"""The model's own graph, unchanged and in f32 on the CPU: what every engine is checked against."""

import numpy as np
import openvino as ov

from kvactors.backends.compile import REFERENCE, thread_properties
from kvactors.backends.devices import DevicePlan
from kvactors.kvcache.base import Logits
from kvactors.models import Model


def reference_logits(model: Model, plan: DevicePlan, tokens: list[int], count: int) -> Logits:
    """Returns the last `count` positions' logits, by code that shares no fault with the engines."""
    compiled = ov.Core().compile_model(model.read_graph(), "CPU", REFERENCE | thread_properties(plan))
    values = {
        "input_ids": [tokens],
        "attention_mask": [[1] * len(tokens)],
        "position_ids": [range(len(tokens))],
        "beam_idx": [0],
    }
    inputs = {
        port: np.array(values[name], port.element_type.to_dtype())
        for port in compiled.inputs
        for name in port.get_names() & values.keys()
    }
    return np.array(compiled(inputs, share_outputs=True)[0][0, -count:], np.float32)
