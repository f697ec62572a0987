"""How long a step takes on a device, and so how many drafted tokens are worth verifying."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

_SMOOTHING = 0.1
_FORGETTING = 0.001
_LARGE_STEP = 24
MIN_GAIN = 1.04
"""Drafts must promise to speed a step up by this factor, since their chances are only estimates."""


@dataclass
class StepCostModel:
    """A step takes `base` seconds to read the weights, and `per_token` to compute each token.

    The two overlap, so a few more tokens are nearly free while a step is bound by memory. Kernels change
    with a small step's size, so each range of sizes also has a measured factor.
    """

    base: float
    per_token: float
    _factors: dict[int, float] = field(default_factory=dict)

    def seconds(self, tokens: int) -> float:
        return self._curve(tokens) * self._factors.get(_size_class(tokens), 1.0)

    def observe(self, tokens: int, seconds: float) -> None:
        """Learns `base` from single tokens and `per_token` from large steps. A stall's effect is capped."""
        seconds, base = min(seconds, 3 * self.seconds(tokens)), self.base
        if tokens == 1:
            self.base += _SMOOTHING * (_other_part(seconds, self.per_token) - base)
        elif tokens >= _LARGE_STEP:
            self.per_token += _SMOOTHING * (_other_part(seconds, base) / tokens - self.per_token)
        else:
            factor, seen = self._factors.get(_size_class(tokens), 1.0), seconds / self._curve(tokens)
            self._factors[_size_class(tokens)] = factor + (0.3 if seen < factor else 0.1) * (seen - factor)
        # A size that looks too dear is not tried again. So a high factor fades, and it gives up what the
        # base has just taken over of a general slowdown.
        fading = (1 - _FORGETTING) * min(1, base / self.base)
        for size, factor in self._factors.items():
            if factor > 1:
                self._factors[size] = max(1, factor * fading)

    def worth_drafting(self, chances: Sequence[float], rows: int, tokens: int) -> int:
        """How many of `chances`, which are in falling order, give the most tokens a second when they
        join a step of `tokens` that yields `rows`."""
        best, most, expected = 0, MIN_GAIN * rows / self.seconds(tokens), float(rows)
        for count, chance in enumerate(chances, 1):
            expected += chance
            if (rate := expected / self.seconds(tokens + count)) > most:
                best, most = count, rate
        return best

    def _curve(self, tokens: int) -> float:
        return math.hypot(self.base, tokens * self.per_token)


def _other_part(seconds: float, known: float) -> float:
    """The part that gives a step of `seconds` on the curve, together with the `known` one."""
    return math.sqrt(max(seconds**2 - known**2, seconds**2 / 16))


def _size_class(tokens: int) -> int:
    return 0 if tokens >= _LARGE_STEP else tokens if tokens <= 4 else 4 + (tokens - 1) // 4
