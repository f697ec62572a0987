"""A runtime's open conversations, by name."""

import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from kvactors._threads import check_process
from kvactors._validation import checked_name
from kvactors.errors import Closed, InvalidRequest

A = TypeVar("A")


def suffixed(name: str, separator: str, start: int) -> Iterator[str]:
    """`name` with each number from `start` on, shortened where it would be too long for a name."""
    return (f"{name[:180]}{separator}{number}" for number in itertools.count(start))


def variants(name: str) -> Iterator[str]:
    """`name`, and then what to call its bearer if it is taken."""
    return itertools.chain([name], suffixed(name, "-", 2))


class Registry(Generic[A]):
    """Safe from any thread."""

    def __init__(self) -> None:
        self.closed = False
        self._actors: dict[str, A] = {}
        self._numbers = itertools.count(1)
        self._lock, self._pid = threading.Lock(), os.getpid()

    def __len__(self) -> int:
        return len(self._actors)

    def get(self, name: str) -> A | None:
        return self._actors.get(name)

    def living(self) -> list[A]:
        """Oldest first."""
        return list(self._actors.copy().values())

    def numbered(self) -> Iterator[str]:
        """Names for a conversation that was given none. The first is drawn now, so calls keep their order."""
        return (f"chat-{number}" for number in itertools.chain([next(self._numbers)], self._numbers))

    def add(self, names: Iterable[str], make: Callable[[str], A]) -> A:
        """Add what `make` gives for the first of `names` that is free."""
        self.check_open()
        with self._lock:
            self.check_open()
            for name in map(checked_name, names):
                if name not in self._actors:
                    actor = self._actors[name] = make(name)
                    return actor
        raise InvalidRequest(f"There is already a conversation named {name!r}.")

    def remove(self, name: str, actor: A) -> None:
        with self._lock:
            if self._actors.get(name) is actor:
                del self._actors[name]

    def close(self) -> None:
        """Refuse new conversations from now on."""
        with self._lock:
            self.closed = True

    def check_open(self) -> None:
        check_process(self._pid)
        if self.closed:
            raise Closed("The runtime is closed.")
