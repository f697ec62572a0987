"""A runtime's open conversations, by name."""

import itertools
import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from kvactors._threads import check_process
from kvactors._validation import checked_name
from kvactors.errors import Closed, InvalidRequest

A = TypeVar("A")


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

    def add(self, name: str | None, make: Callable[[str], A]) -> A:
        """Add what `make` gives for `name`, or for a free name."""
        name = None if name is None else checked_name(name)
        self.check_open()
        with self._lock:
            self.check_open()
            if name is None:
                name = next(free for n in self._numbers if (free := f"chat-{n}") not in self._actors)
            elif name in self._actors:
                raise InvalidRequest(f"There is already a conversation named {name!r}.")
            actor = self._actors[name] = make(name)
            return actor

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
