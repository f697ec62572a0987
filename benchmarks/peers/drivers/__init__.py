"""The interface that workloads are written against. Each runtime has a module that implements it.

Such a module has `start(setup)`, which returns a `Driver`, and `logits(setup, texts)`, which gives for each
text the logits after each of its tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol, TypeVar

from ..models import ModelFiles
from ..runtimes import Runtime

Chat = TypeVar("Chat")
"""A driver's own handle on one conversation."""


@dataclass(frozen=True)
class Setup:
    """Apart from `runtime`, every driver is given the same."""

    runtime: Runtime
    model: ModelFiles
    threads: int
    room: int
    """The size of the KV cache, in tokens."""
    speculate: bool = False
    draft: ModelFiles | None = None
    """The model to speculate with. Without one, a runtime looks tokens up in known text."""


@dataclass(frozen=True)
class Decoding:
    """How to produce a reply. There is no top-k and no penalty."""

    tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    """The seed of the first conversation in a call; the others count up from it."""
    stop_at_eos: bool = False


class Driver(Protocol[Chat]):
    """One runtime with one model loaded. A conversation is a log of token ids."""

    excused: float
    """Seconds of the last `generate` in which it computed a log again, as it must with a draft model."""

    def settings(self) -> dict[str, Any]:
        """The versions and settings in use, for the record."""

    def reset(self, width: int, related: bool) -> None:
        """Ends all conversations. Until the next reset, at most `width` are in use at a time.

        `related` says that they will share a long prefix. Both are for a runtime whose best settings
        depend on them.
        """

    def open(self) -> Chat:
        """An empty conversation."""

    def generate(self, turns: Sequence[tuple[Chat, list[int]]], decoding: Decoding) -> list[list[int]]:
        """Appends ids to each conversation, generates for all at once, and returns the replies.

        The replies stay in the logs.
        """

    def rewind(self, chat: Chat, to: int) -> None:
        """Keeps the first `to` tokens."""

    def fork(self, chat: Chat) -> Chat:
        """An independent conversation with the same log."""

    def save(self, chat: Chat, path: Path) -> None:
        """Writes whatever lets another process carry on soonest."""

    def load(self, path: Path) -> Chat:
        """The conversation that `save` wrote."""

    def close(self) -> None:
        """Releases the model."""


def module(runtime: Runtime) -> ModuleType:
    """Imports only the runtime asked for, so that a process's memory and threads are that runtime's."""
    return import_module(f"{__name__}.{runtime.driver}")
