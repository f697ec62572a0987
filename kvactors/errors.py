"""The error tree. Every error says what was wrong and, where it can, what to do."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any


class KvActorsError(Exception):
    """Base of everything kvactors raises."""

    failures: Mapping[str, "KvActorsError"] = MappingProxyType({})
    """From a group: the error of each member that failed."""
    results: Mapping[str, Any] = MappingProxyType({})
    """From a group: the result of each member that did not fail."""


class InvalidRequest(KvActorsError, ValueError):
    """The caller's input was wrong. Nothing changed."""


class ContextOverflow(InvalidRequest):
    """The conversation would not fit its context limit or its device's KV budget."""

    def __init__(self, used: int, asked: int, limit: int, advice: str = "") -> None:
        super().__init__(used, asked, limit, advice)
        self.used, self.asked, self.limit, self.advice = used, asked, limit, advice

    def __str__(self) -> str:
        figures = f"{self.used} tokens used, {self.asked} more asked, limit {self.limit}"
        # Client libraries recognise an overflow by these two phrases.
        known = f"This model's maximum context length is {self.limit} tokens, and the prompt is too long"
        return f"The context is full: {figures}. {known}. {self.advice}".rstrip()


class ModelError(KvActorsError):
    """A model is missing, damaged or unsupported."""


class SnapshotError(KvActorsError):
    """A snapshot cannot be written, or is damaged, or belongs to another tokenizer."""


class StoreError(SnapshotError):
    """A store is in use, full or damaged, or belongs to another tokenizer. Nothing changed."""


class Overloaded(KvActorsError):
    """A bounded queue is full. Nothing was queued."""


class DeviceFailed(KvActorsError):
    """No device could do the work. The conversation can still be read and saved."""


class TimedOut(KvActorsError, TimeoutError):
    """The time ran out before there was a result."""


class Closed(KvActorsError):
    """The conversation or runtime was closed."""


def as_error(error: BaseException, what: str) -> KvActorsError:
    """Returns `error` if it is one of ours. Else wraps it in one that says that `what` failed."""
    if isinstance(error, KvActorsError):
        return error
    wrapped = KvActorsError(f"{what} failed: {type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped
