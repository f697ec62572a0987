"""Reading what a loop feeds to one run."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvactors._base.validation import refuse_unknown
from kvactors.api.onnx_facts import PAST, TOKEN_INPUTS
from kvactors.errors import InvalidRequest
from kvactors.ort.stand_ins import tokens_in


class Feed:
    """One run's inputs. The mask and positions serve only to tell how many tokens came before."""

    def __init__(self, given: Any) -> None:
        if not isinstance(given, Mapping) or "input_ids" not in given:
            raise InvalidRequest("The feed must be a dict that has input_ids.")
        # A loop mostly feeds one array to every layer, which is then read once.
        pasts = {id(value): (name, value) for name, value in given.items() if PAST.fullmatch(str(name))}
        rows = {name: value for name, value in given.items() if not PAST.fullmatch(str(name))}
        refuse_unknown(rows, TOKEN_INPUTS, "input")
        rows = {name: _row(name, value) for name, value in rows.items()}
        self.tokens: list[int] = rows["input_ids"].tolist()
        self._mask, self._positions = rows.get("attention_mask"), rows.get("position_ids")
        if self._mask is not None and (self._mask != 1).any():
            raise InvalidRequest(
                "attention_mask must be all ones. Drop tokens with kvcache_rewind, and do not pad."
            )
        self.past: list[int] | None = None
        """The tokens that `past_key_values.*` stand for, if the feed has those."""
        for name, value in pasts.values():
            tokens = tokens_in(name, _array(name, value))
            if self.past not in (None, tokens):
                raise InvalidRequest(f"{name} is of other tokens than the past_key_values before it.")
            self.past = tokens

    @property
    def counts(self) -> bool:
        """Whether the feed says how many tokens come before it."""
        return self._mask is not None or self._positions is not None

    def mismatch(self, past: int) -> str | None:
        """Says why the feed cannot follow `past` tokens, or returns None if it can."""
        new = len(self.tokens)
        state = f"The KV cache holds {past} tokens and input_ids adds {new}"
        if self._mask is not None and len(self._mask) != past + new:
            return f"{state}, so attention_mask needs {past + new} entries, not {len(self._mask)}."
        if self._positions is not None and not np.array_equal(self._positions, np.arange(past, past + new)):
            return f"{state}, so position_ids must count from {past} to {past + new - 1}."
        return None


def _array(name: str, value: Any) -> NDArray[Any]:
    try:
        return np.asarray(value)
    except (TypeError, ValueError):
        raise InvalidRequest(f"{name} must be an array of a regular shape.") from None


def _row(name: str, value: Any) -> NDArray[Any]:
    array = _array(name, value)
    if array.ndim != 2 or array.shape[0] != 1 or not array.size:
        raise InvalidRequest(
            f"{name} has the shape {list(array.shape)}. A session holds one sequence: give [1, n], n > 0."
        )
    if array.dtype.kind not in ("biuf" if name == "attention_mask" else "iu"):
        raise InvalidRequest(f"{name} must hold integers, not {array.dtype}.")
    row: NDArray[Any] = array[0]
    return row
