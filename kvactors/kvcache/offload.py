"""Offloaded KV: in host memory, then on disk, and then dropped. The least recently used goes first."""

import contextlib
import heapq
import logging
import tempfile
import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from kvactors.events import Tier
from kvactors.kvcache.base import Bytes

logger = logging.getLogger("kvactors")
MAX_UNWRITTEN = 128 * 2**20
"""A spill waits for the disk only while this many bytes are already queued for it."""


class OffloadedBlock:
    """KV that has left the device. `moved` is called when it goes to disk, and with None if it is dropped."""

    __slots__ = ("data", "lost", "moved", "size", "tier", "units")

    def __init__(self, data: Bytes, moved: Callable[[Tier | None], None]) -> None:
        self.data: Bytes | None = data
        """The bytes, until they have been written to disk."""
        self.size, self.moved = data.size, moved
        self.tier: Tier = "host"
        self.units: list[int] = []
        self.lost = False
        """Whether the block was discarded, or could not be written."""


class SpillFile:
    """One unnamed temporary file: private, and gone even if the process is killed.

    A thread writes to it while there is something to write, so that a slow disk holds up no step.
    """

    def __init__(self, unit: int, folder: Path) -> None:
        self._unit, self._folder = unit, folder
        self._file: Any = None
        self._position = threading.Lock()
        self._changed = threading.Condition()
        self._queue: deque[OffloadedBlock] = deque()
        self._unwritten = 0
        self._failing = False

    def write(self, block: OffloadedBlock) -> None:
        """Queues `block`. Writes keep their order, so its units may go to another before it is written."""
        with self._changed:
            self._changed.wait_for(lambda: self._unwritten < MAX_UNWRITTEN)
            if not self._queue:
                threading.Thread(target=self._drain, name="kvactors-spill", daemon=True).start()
            self._queue.append(block)
            self._unwritten += block.size

    def read(self, block: OffloadedBlock) -> Bytes | None:
        data = np.empty(block.size, np.uint8)
        try:
            self._transfer("readinto", block, data)
        except OSError as error:
            logger.warning("Cannot read parked KV back, so it will be recomputed: %s", error)
            return None
        return data

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._queue)

    def close(self) -> None:
        self.flush()
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._file.close()

    def _drain(self) -> None:
        more = True
        while more:
            with self._changed:
                block = self._queue[0]
            try:
                if (data := block.data) is not None:
                    self._transfer("write", block, data)
                    self._failing = False
            except Exception as error:
                if not self._failing:
                    logger.warning("Cannot park KV on disk, so it will be recomputed: %s", error)
                block.lost = self._failing = True
            block.data = None
            with self._changed:
                self._unwritten -= self._queue.popleft().size
                more = bool(self._queue)
                self._changed.notify_all()

    def _transfer(self, method: str, block: OffloadedBlock, data: Bytes) -> None:
        for unit, at in zip(block.units, range(0, data.size, self._unit), strict=True):
            piece = data[at : at + self._unit].data
            with self._position:
                if self._file is None:
                    self._folder.mkdir(parents=True, exist_ok=True)
                    self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
                self._file.seek(unit * self._unit)
                if getattr(self._file, method)(piece) != len(piece):
                    raise OSError("the disk is full" if method == "write" else "the file is too short")


class OffloadStore:
    """One device's host and disk tiers. It never reads a block's bytes, so both engines use it."""

    def __init__(self, host_budget: int, disk_budget: int, unit: int, folder: Path) -> None:
        """Disk space is handed out in pieces of `unit` bytes."""
        self.file = SpillFile(unit, folder)
        self.host_bytes = self.disk_bytes = 0
        self._host_budget, self._disk_budget, self._unit = host_budget, disk_budget, unit
        self._host: OrderedDict[OffloadedBlock, None] = OrderedDict()
        self._disk: OrderedDict[OffloadedBlock, None] = OrderedDict()
        self._free: list[int] = []
        """A heap of free units. On a disk that is nearly full, only the file's start is sure to exist."""

    def put(self, block: OffloadedBlock) -> None:
        """Stores `block`. Any block, this one included, may be moved or dropped to make room."""
        while not block.lost and block.size <= self._host_budget < self.host_bytes + block.size:
            self._spill(next(iter(self._host)))
        if block.size > self._host_budget:
            self._spill(block)
        elif not block.lost:  # Making room may have dropped its parent block, and so it too.
            self._host[block] = None
            self.host_bytes += block.size

    def touch(self, block: OffloadedBlock) -> None:
        (self._host if block.tier == "host" else self._disk).move_to_end(block)

    def read(self, block: OffloadedBlock) -> Bytes | None:
        """Returns the block's bytes, or None if the disk failed."""
        data = block.data  # Read before `lost`, which the writer sets before it clears this.
        return data if data is not None or block.lost else self.file.read(block)

    def discard(self, block: OffloadedBlock) -> None:
        self._leave_host(block)
        if block in self._disk:
            del self._disk[block]
            self.disk_bytes -= len(block.units) * self._unit
            for unit in block.units:
                heapq.heappush(self._free, unit)
        block.lost, block.data = True, None

    def close(self) -> None:
        for block in [*self._host, *self._disk]:
            self.discard(block)
        self.file.close()

    def _spill(self, block: OffloadedBlock) -> None:
        needed = -(-block.size // self._unit) * self._unit
        if needed > self._disk_budget:
            self._drop(block)
        while not block.lost and self.disk_bytes + needed > self._disk_budget:
            self._drop(next(iter(self._disk)))
        if block.lost:
            return
        self._leave_host(block)
        for _ in range(needed // self._unit):
            block.units.append(heapq.heappop(self._free) if self._free else self.disk_bytes // self._unit)
            self.disk_bytes += self._unit
        block.tier, self._disk[block] = "disk", None
        self.file.write(block)
        block.moved("disk")

    def _leave_host(self, block: OffloadedBlock) -> None:
        if block in self._host:
            del self._host[block]
            self.host_bytes -= block.size

    def _drop(self, block: OffloadedBlock) -> None:
        self.discard(block)
        block.moved(None)
