"""Where parked KV waits: host memory, then disk, and then it is dropped. Oldest first."""

import contextlib
import logging
import tempfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np

from kvactors.events import Tier
from kvactors.kvcache.base import Bytes

logger = logging.getLogger("kvactors")


class OffloadedBlock:
    """Parked bytes. `moved` is told when they go to disk, or (with None) are dropped."""

    __slots__ = ("data", "moved", "size", "units")

    def __init__(self, data: Bytes, moved: Callable[[Tier | None], None]) -> None:
        self.data: Bytes | None = data
        self.size = data.size
        self.units: list[int] = []
        self.moved = moved

    @property
    def tier(self) -> Tier:
        return "disk" if self.data is None else "host"


class OffloadStore:
    """The disk tier is one unnamed temporary file: private, and gone even if the process is killed."""

    def __init__(self, host_budget: int, disk_budget: int, unit: int, folder: Path) -> None:
        """The file is handed out in pieces of `unit` bytes."""
        self._host_budget, self._disk_units, self._unit, self._folder = (
            host_budget,
            disk_budget // unit,
            unit,
            folder,
        )
        self._host: OrderedDict[OffloadedBlock, None] = OrderedDict()
        self._disk: OrderedDict[OffloadedBlock, None] = OrderedDict()
        self._file: IO[Any] | None = None
        self._free: list[int] = []
        self._file_units = 0
        self.host_bytes = 0

    @property
    def disk_bytes(self) -> int:
        return (self._file_units - len(self._free)) * self._unit

    def put(self, offloaded: OffloadedBlock) -> None:
        """Any offloaded, this one included, may be moved or dropped to make room."""
        # Room is made first, as other threads read `host_bytes` while the disk is written.
        while (
            offloaded.data is not None
            and offloaded.size <= self._host_budget < self.host_bytes + offloaded.size
        ):
            self._spill(next(iter(self._host)))
        if offloaded.data is None:
            return  # Its owner let go of it meanwhile.
        self._host[offloaded] = None
        self.host_bytes += offloaded.size
        if offloaded.size > self._host_budget:
            self._spill(offloaded)

    def touch(self, offloaded: OffloadedBlock) -> None:
        (self._disk if offloaded.data is None else self._host).move_to_end(offloaded)

    def read(self, offloaded: OffloadedBlock) -> Bytes | None:
        """Its bytes, or None if the disk failed."""
        if offloaded.data is not None or self._file is None:
            return offloaded.data
        data = np.empty(offloaded.size, np.uint8)
        try:
            for unit, piece in zip(offloaded.units, self._pieces(data), strict=True):
                self._file.seek(unit * self._unit)
                if self._file.readinto(piece) != len(piece):  # type: ignore[attr-defined]
                    raise OSError("the file is too short")
        except OSError as error:
            logger.warning("Cannot read parked KV back, so it will be recomputed: %s", error)
            return None
        return data

    def discard(self, offloaded: OffloadedBlock) -> None:
        if offloaded in self._host:
            del self._host[offloaded]
            self.host_bytes -= offloaded.size
        self._disk.pop(offloaded, None)
        self._free += offloaded.units
        offloaded.data, offloaded.units = None, []

    def close(self) -> None:
        for offloaded in [*self._host, *self._disk]:
            self.discard(offloaded)
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._file.close()

    def _spill(self, offloaded: OffloadedBlock) -> None:
        needed = -(-offloaded.size // self._unit)
        while self._disk and needed <= self._disk_units and self._room() < needed:
            self._drop(next(iter(self._disk)))
        if offloaded.data is None:
            return  # Its owner let go of it on hearing of those drops.
        if self._room() < needed or not self._write(offloaded, offloaded.data):
            self._drop(offloaded)
            return
        del self._host[offloaded]
        self.host_bytes -= offloaded.size
        offloaded.data = None
        self._disk[offloaded] = None
        offloaded.moved("disk")

    def _write(self, offloaded: OffloadedBlock, data: Bytes) -> bool:
        try:
            if self._file is None:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
            for piece in self._pieces(data):
                if not self._free:
                    self._free.append(self._file_units)
                    self._file_units += 1
                offloaded.units.append(self._free.pop())
                self._file.seek(offloaded.units[-1] * self._unit)
                if self._file.write(piece) != len(piece):
                    raise OSError("the disk is full")
        except OSError as error:
            logger.warning("Cannot park KV on disk, so it will be recomputed: %s", error)
            self._disk_units = self.disk_bytes // self._unit - len(offloaded.units)
            return False
        return True

    def _drop(self, offloaded: OffloadedBlock) -> None:
        self.discard(offloaded)
        offloaded.moved(None)

    def _room(self) -> int:
        return self._disk_units - self.disk_bytes // self._unit

    def _pieces(self, data: Bytes) -> list[memoryview]:
        return [data[at : at + self._unit].data for at in range(0, data.size, self._unit)]
