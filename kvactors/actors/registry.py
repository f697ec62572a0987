"""A runtime's open conversations, by name."""

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Generic, TypeVar

from kvactors._base.threads import check_process
from kvactors._base.validation import checked_name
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

    def __init__(self, age: Callable[[A], int], stored: Container[str] = (), first_number: int = 1) -> None:
        """`age` is lower for an older actor. No new conversation gets a name that is `stored`."""
        self.closed = False
        self._age, self._stored = age, stored
        self._actors: dict[str, A] = {}
        self._unloaded: weakref.WeakValueDictionary[str, A] = weakref.WeakValueDictionary()
        """Those that were unloaded at some time. Unless loaded again, they go with their last handle."""
        self._numbers = itertools.count(first_number)
        self._lock, self._pid = threading.Lock(), os.getpid()

    def __len__(self) -> int:
        return len(self.living())

    def get(self, name: str) -> A | None:
        return self._actors.get(name) or self._unloaded.get(name)

    def living(self) -> list[A]:
        """Oldest first."""
        loaded = self._actors.copy().values()
        unloaded = filter(None, (reference() for reference in self._unloaded.valuerefs()))
        return sorted({*loaded, *unloaded}, key=self._age)

    def numbered(self) -> Iterator[str]:
        """Names for a conversation that was given none. The first is drawn now, so calls keep their order."""
        return (f"chat-{number}" for number in itertools.chain([next(self._numbers)], self._numbers))

    def add(self, names: Iterable[str], make: Callable[[str], A], *, stored: bool = False) -> A:
        """Add what `make` gives for the first of `names` that is free. It may be the `stored` one."""
        self.check_open()
        with self._lock:
            self.check_open()
            for name in map(checked_name, names):
                if self.get(name) is None and (stored or name not in self._stored):
                    actor = self._actors[name] = make(name)
                    return actor
        raise InvalidRequest(f"There is already a conversation named {name!r}. rt.open gives it.")

    def set_loaded(self, name: str, actor: A, loaded: bool) -> None:
        with self._lock:
            if loaded:
                self._actors[name] = actor
            else:
                self._unloaded[name] = actor
                del self._actors[name]

    def remove(self, name: str, actor: A) -> None:
        with self._lock:
            if self.get(name) is actor:
                self._actors.pop(name, None)
                self._unloaded.pop(name, None)

    def close(self) -> None:
        """Refuse new conversations from now on."""
        with self._lock:
            self.closed = True

    def check_open(self) -> None:
        check_process(self._pid)
        if self.closed:
            raise Closed("The runtime is closed.")
