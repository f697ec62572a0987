"""Checks that an encoder and a decoder belong together."""

from collections.abc import Mapping
from typing import Any

import openvino as ov

from kvactors.errors import ModelError
from kvactors.models import ir
from kvactors.models.model import Encoder

_ADVICE = "Export the pair with `optimum-cli export openvino --task text2text-generation-with-past`."


def check_pair(
    name: str, encoder: ov.Model | None, decoder: ov.Model, config: Mapping[str, Any], vocab_size: int
) -> Encoder | None:
    """Returns the checked encoder, or None for a decoder that stands alone."""
    attends = ir.ENCODED in ir.input_names(decoder)
    if encoder is None:
        if attends:
            raise ModelError(f"{name} is the decoder of a pair. Give it to Executor with encoder=.")
        return None
    if not attends:
        raise ModelError(f"{name} has no input `{ir.ENCODED}`, so it takes no encoder. Leave out encoder=.")
    inputs = [port.get_names() for port in encoder.inputs]
    if (
        encoder.get_variables()
        or "input_ids" not in ir.input_names(encoder)
        or not all(names & {"input_ids", "attention_mask"} for names in inputs)
    ):
        found = sorted(ir.input_names(encoder))
        raise ModelError(f"The encoder of {name} is not a text encoder: its inputs are {found}. {_ADVICE}")
    gives, takes = encoder.output(0).get_partial_shape(), decoder.input(ir.ENCODED).get_partial_shape()
    if not gives.compatible(takes):
        raise ModelError(f"The encoder gives states of {gives}, but {name} takes {takes}. {_ADVICE}")
    start = config.get("decoder_start_token_id")
    if start is not None and (type(start) is not int or not 0 <= start < vocab_size):
        raise ModelError(f"The model's config is damaged: `decoder_start_token_id` is {start!r}.")
    return Encoder(encoder.clone().clone, start)
