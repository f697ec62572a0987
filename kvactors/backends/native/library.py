"""Loads the compiled kernels, and runs programs on their threads."""

import ctypes
import os
import struct
import threading
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from kvactors.backends.runner import Fault

FOLDER = Path(__file__).with_name("lib")
TOKEN_FIELDS = 7
"""The int64 fields of `Token` in src/step.h."""
Operation = tuple[Any, ...]
"""One of the named tuples in operations.py."""


class Unavailable(Fault):
    """The kernels cannot be used. The message is the reason, as a clause."""


class Library:
    """The kernels for one instruction set. `isa` is its name, and `supported` has all that the CPU runs."""

    def __init__(self, path: Path, isa: str | None) -> None:
        try:
            # A call through PyDLL keeps the GIL. Only `run` lets go of it.
            self._holding, self.run = ctypes.PyDLL(str(path)), ctypes.CDLL(str(path)).kv_run
        except OSError as error:
            raise Unavailable(f"the kernels' library does not load ({error})") from error
        self.path = path
        self.run.argtypes, self.run.restype = (
            [ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p],
            ctypes.c_char_p,
        )
        self.start_pool, self.stop_pool = self._holding.kv_start_pool, self._holding.kv_stop_pool
        self.start_pool.argtypes, self.start_pool.restype = [ctypes.c_int64], ctypes.c_void_p
        self.stop_pool.argtypes, self.stop_pool.restype = [ctypes.c_void_p], None
        self._holding.kv_instruction_sets.restype = ctypes.c_char_p
        self.supported: list[str] = self._holding.kv_instruction_sets().decode().split()
        self.isa = isa or self.supported[0]
        if self.isa not in self.supported:
            raise Unavailable(f"KVACTORS_ISA is {isa}, but this CPU has only {', '.join(self.supported)}")

    def function(self, name: str) -> Any:
        """What src/kernels exports as KV_NAME(name). Calls to it keep the GIL."""
        return getattr(self._holding, f"kv_{name}_{self.isa}")


def library() -> Library:
    """The best kernels for this CPU, or those that KVACTORS_ISA names."""
    return _load(FOLDER, os.environ.get("KVACTORS_ISA") or None)


@cache
def _load(folder: Path, isa: str | None) -> Library:
    for suffix in ("so", "dll", "dylib"):
        if (path := folder / f"kernels.{suffix}").is_file():
            return Library(path, isa)
    raise Unavailable("the kernels were not compiled when kvactors was installed")


class Step(ctypes.Structure):
    """`Step` in src/step.h."""

    _fields_ = (
        ("tokens", ctypes.c_void_p),
        ("rows", ctypes.c_int64),
        ("tables", ctypes.c_void_p),
        ("table_entries", ctypes.c_int64),
        ("watchdog", ctypes.c_double),
        ("pool", ctypes.c_void_p),
        ("threads", ctypes.c_int64),
        ("error", ctypes.c_char_p),
    )

    def __init__(self, tokens: Sequence[int], tables: Sequence[int] = (), watchdog: float = np.inf) -> None:
        """`tokens` has the fields of one token after another."""
        self._arrays = array("q", tokens), array("q", tables)
        super().__init__(
            self._arrays[0].buffer_info()[0],
            len(tokens) // TOKEN_FIELDS,
            *self._arrays[1].buffer_info(),
            watchdog,
        )

    @classmethod
    def of_rows(cls, count: int) -> "Step":
        """For operations that look at no token."""
        return cls([0] * (count * TOKEN_FIELDS))


class Program:
    """Operations that one call into the library runs in order. It keeps their arrays alive."""

    def __init__(self, operations: Iterable[Operation], threads: int = 1) -> None:
        self.operations, self.threads, self._library = list(operations), threads, library()
        self._structs = [array("B", b"".join(_fields(op))) for op in self.operations]
        self._calls = array("Q")
        for op, fields in zip(self.operations, self._structs, strict=True):
            kernel = self._library.function(type(op).__name__)
            if kernel(None, None) != len(fields):
                raise Unavailable(f"{self._library.path} was compiled from other sources")
            self._calls.extend((ctypes.cast(kernel, ctypes.c_void_p).value or 0, fields.buffer_info()[0]))

    def run(self, step: Step) -> None:
        step.pool = _pools.get(self._library, self.threads)
        if error := self._library.run(self._calls.buffer_info()[0], len(self.operations), ctypes.byref(step)):
            raise Fault(error.decode())


def _fields(op: Operation) -> Iterator[bytes]:
    """Yields an operation as its C struct. A matrix of floats is `Rows`, and any other array a pointer."""
    for value, kind in zip(op, type(op).__annotations__.values(), strict=True):
        if isinstance(value, tuple):
            yield from _fields(value)
        elif isinstance(value, np.ndarray):
            assert value.size < 2 or value.strides[-1] == value.itemsize
            yield struct.pack("Q", value.ctypes.data)
            if value.ndim == 2:
                yield struct.pack("q", value.strides[0] // value.itemsize)
        else:
            yield struct.pack("d" if kind is float else "q", value or 0)


class _Pools(threading.local):
    """Each thread has pools of its own, which end with it. A model and its draft model so share one."""

    def __init__(self) -> None:
        self._pools: dict[tuple[Library, int, int], _Pool] = {}

    def get(self, owner: Library, threads: int) -> int:
        if (key := (owner, threads, os.getpid())) not in self._pools:  # Helpers do not survive a fork.
            self._pools[key] = _Pool(owner, threads)
        return self._pools[key].address


class _Pool:
    def __init__(self, owner: Library, threads: int) -> None:
        self.address: int = owner.start_pool(threads)
        if not self.address:
            raise MemoryError("There is no memory for the kernels' threads.")
        # At exit, a daemon thread may still be in a step.
        weakref.finalize(self, self._stop, owner.stop_pool, self.address, os.getpid()).atexit = False

    @staticmethod
    def _stop(stop: Callable[[int], None], address: int, pid: int) -> None:
        if os.getpid() == pid:
            stop(address)


_pools = _Pools()
