"""The interface of a model runner, its pairing with a KV cache, and how a device fails."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from kvactors.kvcache.base import KvCache, Logits, Row


class Fault(Exception):
    """A device failed, hung or gave nonsense. Its backend must be built anew."""

    sequences: Sequence[Any] = ()
    """The sequences that may have caused it. The engine fills this in."""


class Stuck(Fault):
    """An inference hung and would not be cancelled. The device is beyond restarting."""


class ModelRunner(Protocol):
    def forward(self, rows: Sequence[Row], places: Sequence[Any], /) -> Logits:
        """Feeds each row after its slot's `length`, with its KV at the place that the cache located.

        Returns the rows' logits, one after another. They are valid until the next call.
        """


class Backend(NamedTuple):
    """A compiled model on one device."""

    cache: KvCache[Any]
    runner: ModelRunner

    def run(self, rows: Sequence[Row]) -> Logits:
        return self.runner.forward(rows, [self.cache.locate(row) for row in rows])


def gist(error: BaseException) -> str:
    """An OpenVINO error without the source locations that it passed through."""
    lines = [line.strip() for line in str(error).splitlines()]
    told = [line for line in lines if line and not line.startswith(("Exception from ", "Check '"))]
    return " ".join(told)[:400].rstrip(".") or type(error).__name__
