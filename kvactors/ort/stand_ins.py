"""What a session returns as `present.*`, and takes back as `past_key_values.*`.

The KV stays on its device. A stand-in has the KV's shape and type, and holds in each position the token
whose KV is there. So a loop may keep, copy or slice it as it would the real one, and feeding it back
says exactly which tokens came before. Its other values are NaN, so that nobody takes it for KV.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvactors.api.onnx_facts import NodeArg
from kvactors.errors import InvalidRequest

_BASE = 2048
"""f16 is exact up to here, so a token and its place are each written as two digits."""
_DIGITS = 4


def stand_ins(outputs: Sequence[NodeArg], tokens: Sequence[int]) -> dict[str, NDArray[Any]]:
    """Returns a read-only stand-in for each output. Outputs of one shape and type share one array."""
    digits, made = _digits(np.array(tokens, np.int64)), {}
    kinds = {output.name: (output.type, int(output.shape[1]), int(output.shape[3])) for output in outputs}
    for kind in set(kinds.values()):
        element, heads, size = kind
        rows = np.full((len(tokens), size), np.nan, np.float16 if "16" in element else np.float32)
        rows[:, :_DIGITS] = digits[:, :size]
        made[kind] = np.broadcast_to(rows, (1, heads, *rows.shape))
    return {name: made[kind] for name, kind in kinds.items()}


def tokens_in(name: str, past: NDArray[Any]) -> list[int]:
    """The tokens that a past stands for: none, if it is empty."""
    if not past.size:
        return []
    if past.ndim == 4 and len(past) == 1 and past.shape[3] >= _DIGITS and past.dtype.kind == "f":
        digits = past[0, 0, :, :_DIGITS].astype(np.float64)
        if ((digits >= 0) & (digits < _BASE)).all():
            tokens = (digits[:, 0] * _BASE + digits[:, 1]).astype(np.int64)
            if np.array_equal(digits, _digits(tokens)):
                return list(tokens.tolist())
    raise InvalidRequest(
        f"{name} must be empty, or a `present` that a kvactors session returned, whole or cut at its end. "
        "The session keeps the KV cache, and cannot take one from elsewhere."
    )


def _digits(tokens: NDArray[np.int64]) -> NDArray[np.int64]:
    places = np.arange(1, len(tokens) + 1)  # From 1, so that zeros are no stand-in.
    return np.stack([*np.divmod(tokens, _BASE), *np.divmod(places, _BASE)], axis=1)
