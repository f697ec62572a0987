"""The stateful backend for an encoder and decoder pair.

A conversation's log is the decoder's, and its `encoder_tokens` option is the encoder's input. The encoder
runs whenever a slot starts from nothing, so a replay needs no more than it does on any other engine.
"""

from typing import Any

import numpy as np
import openvino as ov

from kvactors.backends.inference import Caller
from kvactors.backends.state import StateLayout
from kvactors.backends.stateful import StatefulRunner
from kvactors.backends.stateful_cache import RequestState

_TRIAL_SOURCE = (0,)
"""The encoder's input during the warm-up. A conversation always has an input of its own."""


class EncoderDecoderLayout(StateLayout):
    """Counts the cross-attention state as fixed, at its size for the longest input."""

    def __init__(self, graph: ov.Model, kv_precision: str, longest_source: int) -> None:
        super().__init__(graph, kv_precision)
        for assign in graph.get_sinks():
            # Cross-attention state is computed once, and from then on written back as it was read.
            if assign.input_value(0).get_node().get_type_name() == "ReadValue":
                variable = self._variables[assign.get_variable_id()]
                self.token_bytes -= variable.size(1) - variable.size(0)
                self.fixed_bytes += variable._replace(stored=variable.native).size(longest_source)


class EncoderDecoderRunner(StatefulRunner):
    def __init__(
        self, encoder: ov.CompiledModel, decoder: ov.CompiledModel, watchdog: float, *, gpu: bool
    ) -> None:
        super().__init__(decoder, watchdog, gpu=gpu)
        self._encoder = encoder.create_infer_request()
        self._encode = Caller(encoder, watchdog)

    def _inputs(self, slot: RequestState, tokens: list[int], wanted: int) -> dict[str, Any]:
        inputs = super()._inputs(slot, tokens, wanted)
        inputs["cache_position"] = inputs["position_ids"][0]
        if not slot.length:  # The request is new. It keeps these tensors for its later steps.
            source = slot.key.encoder_tokens or _TRIAL_SOURCE
            mask = np.ones((1, len(source)))
            hidden = self._encode(self._encoder, {"input_ids": [source], "attention_mask": mask})
            inputs |= {"encoder_hidden_states": hidden, "encoder_attention_mask": mask}
        return inputs
