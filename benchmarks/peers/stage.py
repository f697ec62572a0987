"""What a workload works with: a driver, text, and a stopwatch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

from .drivers import Decoding, Driver
from .text import Text


@dataclass
class Stopwatch:
    """Wall time as the caller sees it. No figure comes from a runtime's own counters."""

    laps: list[float] = field(default_factory=list)

    @contextmanager
    def lap(self) -> Iterator[None]:
        start = perf_counter()
        yield
        self.laps.append(perf_counter() - start)

    @property
    def total(self) -> float:
        return sum(self.laps)


@dataclass
class Stage:
    driver: Driver[Any]
    text: Text
    saved: Path
    """Where one process leaves a conversation for the next."""
    questions: list[list[str]]
    rewinds: bool = True
    _primed: tuple[int, list[Any]] = (0, [])

    def clear(self, width: int, *, related: bool = False) -> None:
        self.driver.reset(width, related)
        self._primed = (0, [])

    def generate(self, turns: Sequence[tuple[Any, list[int]]], decoding: Decoding) -> list[list[int]]:
        """The driver's `generate`, held to the same token count for every runtime."""
        replies = self.driver.generate(turns, decoding)
        if decoding.stop_at_eos:
            # Runtimes differ on whether the marker is part of the reply.
            return [reply[:-1] if reply[-1:] == [self.text.eos] else reply for reply in replies]
        if any(len(reply) != decoding.tokens for reply in replies):
            raise RuntimeError(f"Asked for {decoding.tokens} tokens each, got {[len(r) for r in replies]}.")
        return replies

    def prefill(self, turns: Sequence[tuple[Any, list[int]]]) -> None:
        """Computes the ids. Generating one token is the only way to do so that all runtimes have."""
        self.generate(turns, Decoding(1))

    def primed(self, count: int, length: int) -> list[Any]:
        """Conversations of `length` computed tokens and one more, ready to decode.

        Prefill is slow and not what their users time, so neighbouring workloads get the same ones, rewound.
        """
        primed_length, chats = self._primed
        if self.rewinds and (len(chats), primed_length) == (count, length):
            for chat in chats:
                self.driver.rewind(chat, length)
            self.prefill([(chat, []) for chat in chats])
        else:
            self.clear(count)
            chats = [self.driver.open() for _ in range(count)]
            self.prefill([(chat, self.text.passage(length)) for chat in chats])
            self._primed = (length, chats)
        return chats
