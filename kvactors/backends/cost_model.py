"""How long a step takes on a device, and so how many drafted tokens are worth verifying."""

from collections.abc import Sequence
from dataclasses import dataclass, field

_SMOOTHING = 0.1
_FORGETTING = 0.005
_LARGE_STEP = 24
MIN_GAIN = 1.04
"""Drafts must promise this much, since their chances are only estimates."""


@dataclass
class StepCostModel:
    """A step costs about `base` seconds to read the weights, and `per_token` for each token in it.

    Small steps are off that line: while a step is bound by memory, more tokens are nearly free, and
    kernels change with its size. So each range of sizes also has a measured factor.
    """

    base: float
    per_token: float
    _factors: dict[int, float] = field(default_factory=dict)

    def seconds(self, tokens: int) -> float:
        return self._line(tokens) * self._factors.get(_size_class(tokens), 1.0)

    def observe(self, tokens: int, seconds: float) -> None:
        """Single tokens tell the base and large steps the rest. One stall moves nothing far."""
        seconds = min(seconds, 3 * self.seconds(tokens))
        for size, factor in self._factors.items():
            if factor > 1:  # A size that looks too dear is not tried, so only this can correct a stall.
                self._factors[size] = factor - _FORGETTING * (factor - 1)
        if tokens == 1:
            self.base += _SMOOTHING * (max(seconds - self.per_token, seconds / 4) - self.base)
        elif tokens >= _LARGE_STEP:
            self.per_token += _SMOOTHING * (max(seconds - self.base, seconds / 4) / tokens - self.per_token)
        else:
            factor, seen = self._factors.get(_size_class(tokens), 1.0), seconds / self._line(tokens)
            # Quicker to fall, because a size that looks too dear is not tried again.
            self._factors[_size_class(tokens)] = factor + (0.4 if seen < factor else 0.2) * (seen - factor)

    def worth_drafting(self, chances: Sequence[float], rows: int, tokens: int) -> int:
        """How many of `chances`, which are in falling order, give the most tokens a second when they
        join a step of `tokens` that yields `rows`."""
        best, most, expected = 0, MIN_GAIN * rows / self.seconds(tokens), float(rows)
        for count, chance in enumerate(chances, 1):
            expected += chance
            if (rate := expected / self.seconds(tokens + count)) > most:
                best, most = count, rate
        return best

    def _line(self, tokens: int) -> float:
        return self.base + tokens * self.per_token


def _size_class(tokens: int) -> int:
    return 0 if tokens >= _LARGE_STEP else tokens if tokens <= 4 else 4 + (tokens - 1) // 4
