"""A runtime's open conversations, by name."""

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from typing import TYPE_CHECKING

from kvactors._base.threads import check_process
from kvactors._base.validation import checked_name
from kvactors.errors import Closed, InvalidRequest

if TYPE_CHECKING:
    from kvactors.actors.actor import Actor


def suffixed(name: str, separator: str, start: int) -> Iterator[str]:
    """Yields `name` with each number from `start` on, shortened where it would be too long for a name."""
    return (f"{name[:180]}{separator}{number}" for number in itertools.count(start))


def variants(name: str) -> Iterator[str]:
    """Yields `name`, and then the names to try if it is taken."""
    return itertools.chain([name], suffixed(name, "-", 2))


class Registry:
    """Maps names to actors. Any thread may use it."""

    def __init__(self, stored: Container[str] = (), first_number: int = 1) -> None:
        """No new conversation gets a name that is `stored`."""
        self.closed = False
        self._stored = stored
        self._actors: dict[str, Actor] = {}
        self._unloaded: weakref.WeakValueDictionary[str, Actor] = weakref.WeakValueDictionary()
        """Actors that were unloaded at some time. Unless loaded again, each goes with its last handle."""
        self._numbers = {"chat": itertools.count(first_number), "temporary": itertools.count(1)}
        self._lock, self._pid = threading.Lock(), os.getpid()

    def get(self, name: str) -> "Actor | None":
        return self._actors.get(name) or self._unloaded.get(name)

    def living(self) -> list["Actor"]:
        """Returns every actor that is in memory, oldest first."""
        loaded = self._actors.copy().values()
        unloaded = filter(None, (reference() for reference in self._unloaded.valuerefs()))
        return sorted({*loaded, *unloaded}, key=lambda actor: actor.binding.seq_id)

    def numbered(self, temporary: bool) -> Iterator[str]:
        """Yields names for a conversation that was given none. The first is drawn now, in the calls' order.

        Temporary conversations are counted apart, so that they shift neither the others' names nor seeds.
        """
        numbers = self._numbers[stem := "temporary" if temporary else "chat"]
        return (f"{stem}-{number}" for number in itertools.chain([next(numbers)], numbers))

    def add(self, names: Iterable[str], make: Callable[[str], "Actor"], *, stored: bool = False) -> "Actor":
        """Adds `make(name)` for the first free name. With `stored`, a name in the store counts as free."""
        self.check_open()
        with self._lock:
            self.check_open()
            for name in map(checked_name, names):
                if self.get(name) is None and (stored or name not in self._stored):
                    actor = self._actors[name] = make(name)
                    return actor
        raise InvalidRequest(f"There is already a conversation named {name!r}. rt.open gives it.")

    def set_loaded(self, actor: "Actor", loaded: bool) -> None:
        with self._lock:
            actor.unloaded = not loaded
            if loaded:
                self._actors[actor.name] = actor
            else:
                self._unloaded[actor.name] = actor
                del self._actors[actor.name]

    def remove(self, actor: "Actor") -> None:
        with self._lock:
            if self.get(actor.name) is actor:
                self._actors.pop(actor.name, None)
                self._unloaded.pop(actor.name, None)

    def close(self) -> None:
        """Refuses new conversations from now on."""
        with self._lock:
            self.closed = True

    def check_open(self) -> None:
        check_process(self._pid)
        if self.closed:
            raise Closed("The runtime is closed.")
