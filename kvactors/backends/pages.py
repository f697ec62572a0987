"""The paged cache's tensors: in host memory for a CPU, and in device memory for a GPU."""

import contextlib
import math
import mmap
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import openvino as ov

from kvactors.errors import InvalidRequest
from kvactors.kvcache.base import Bytes, copy_bytes

FIRST_PAGES = 64
READY_BYTES = 32 * 2**20
_MADV_POPULATE_WRITE = 23
# A blocking write to an OpenCL buffer, the default kind, may return before it lands, and the plugin's
# queues do not keep order, so an inference could overtake it. A copy to unified memory ends first.
_USM = {"SHARED_MEM_TYPE": "USM_DEVICE_BUFFER"}


def _map(size: int) -> mmap.mmap:
    """Maps zeroed memory. NumPy would ask for huge pages, which cost 2 MB a tensor and are slow in a VM."""
    return mmap.mmap(-1, size, access=mmap.ACCESS_COPY if os.name == "posix" else mmap.ACCESS_WRITE)


def _populate(memory: mmap.mmap, start: int, size: int) -> None:
    """Takes memory in one call, which costs half as much as a page fault for every 4 KB."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # Kernels before 5.14 lack it.
            skew = start % mmap.PAGESIZE
            memory.madvise(_MADV_POPULATE_WRITE, start - skew, size + skew)


class _Pages:
    """A page is the same row of several tensors. `sizes` has the bytes in a row of each."""

    state_bytes = window_bytes = window = 0

    def __init__(self, sizes: list[int], budget: int) -> None:
        self._sizes, self.page_bytes = sizes, sum(sizes)
        self.capacity = budget // self.page_bytes

    def release(self, page: int) -> None:
        pass

    def allocate(self, size: int) -> Bytes:
        _populate(memory := _map(size), 0, size)
        return np.frombuffer(memory, np.uint8)

    def erase_window(self, data: Bytes, keep: int) -> None:
        raise NotImplementedError

    def _parts(self, data: Bytes) -> Iterator[Bytes]:
        at = 0
        for size in self._sizes:
            yield data[at : at + size]
            at += size


class MappedPages(_Pages):
    """Zeroed memory is only address space until it is written, so the whole budget is mapped at once."""

    def __init__(self, sizes: list[int], budget: int) -> None:
        super().__init__(sizes, budget)
        count = max(self.capacity, 1)
        try:
            self._maps = [_map(count * size) for size in sizes]
        except (OSError, OverflowError) as error:
            raise InvalidRequest(f"kv_budget is {budget} bytes, more than the system gives.") from error
        self.arrays = [np.frombuffer(memory, np.uint8).reshape(count, -1) for memory in self._maps]
        # The first pages' memory is taken now, so that the first prompt or load does not wait for it.
        for page in range(min(self.capacity, 2 * FIRST_PAGES, READY_BYTES // self.page_bytes)):
            self.prepare(page)

    def prepare(self, page: int) -> None:
        for memory, size in zip(self._maps, self._sizes, strict=True):
            _populate(memory, page * size, size)

    def release(self, page: int) -> None:
        if sys.platform != "win32":  # Windows pages unused memory out instead.
            for memory, size in zip(self._maps, self._sizes, strict=True):
                start = -(-page * size // mmap.PAGESIZE) * mmap.PAGESIZE
                if (length := (page + 1) * size // mmap.PAGESIZE * mmap.PAGESIZE - start) > 0:
                    memory.madvise(mmap.MADV_DONTNEED, start, length)

    def read(self, page: int, into: Bytes) -> None:
        for array, part in zip(self.arrays, self._parts(into), strict=True):
            copy_bytes(part, array[page])

    def write(self, page: int, data: Bytes) -> None:
        for array, part in zip(self.arrays, self._parts(data), strict=True):
            copy_bytes(array[page], part)


class _PluginPages(_Pages):
    """OpenVINO's paged attention has a tensor for each layer's keys, and one for its values."""

    _key_token_axis: int
    """Where tokens are in a page of keys. The plugins differ."""

    def __init__(self, compiled: ov.CompiledModel, request: ov.InferRequest, budget: int) -> None:
        self._request = request
        self._ports = [p for p in compiled.inputs if p.any_name.startswith(("key_cache.", "value_cache."))]
        self._shapes = [[dim.get_length() for dim in list(p.partial_shape)[1:]] for p in self._ports]
        sizes = [math.prod(s) * p.element_type.size for p, s in zip(self._ports, self._shapes, strict=True)]
        super().__init__(sizes, budget)
        # Values are [pages, heads, tokens, head size] on both plugins.
        values = next(i for i, port in enumerate(self._ports) if port.any_name.startswith("value_cache."))
        self.page_tokens: int = self._shapes[values][1]
        self.layout = f"{self._ports[0].element_type.get_type_name()}{self._shapes[0]}x{len(self._ports)}"

    def erase(self, data: Bytes, keep: int) -> None:
        for port, shape, part in zip(self._ports, self._shapes, self._parts(data), strict=True):
            axis = self._key_token_axis if port.any_name.startswith("key_cache.") else 1
            part.reshape(*shape, -1).swapaxes(0, axis)[keep:] = 0


class HostPages(_PluginPages, MappedPages):
    _key_token_axis = 1

    def __init__(self, compiled: ov.CompiledModel, request: ov.InferRequest, budget: int) -> None:
        super().__init__(compiled, request, budget)
        for port, shape, array in zip(self._ports, self._shapes, self.arrays, strict=True):
            request.set_tensor(port, ov.Tensor(array, ov.Shape([len(array), *shape]), port.element_type))


class RemotePages(_PluginPages):
    """Device memory is taken as soon as it is allocated, so these tensors grow with use."""

    _key_token_axis = 2

    def __init__(
        self, compiled: ov.CompiledModel, request: ov.InferRequest, budget: int, core: ov.Core, device: str
    ) -> None:
        """`core` is the one that compiled the model, as each has a context of its own."""
        super().__init__(compiled, request, budget)
        largest = core.get_property(device, "GPU_DEVICE_MAX_ALLOC_MEM_SIZE")
        self.capacity = min(self.capacity, largest // max(self._sizes))
        self._context = core.get_default_context(device)
        self._tensors: list[Any] = [None] * len(self._ports)
        self._allocated = 0

    def prepare(self, page: int) -> None:
        if page < self._allocated:
            return
        count = min(self.capacity, max(FIRST_PAGES, 2 * self._allocated))
        for index, (port, shape) in enumerate(zip(self._ports, self._shapes, strict=True)):
            grown = self._context.create_tensor(port.element_type, ov.Shape([count, *shape]), _USM)
            if self._allocated:
                self._region(grown, index, 0, self._allocated).copy_from(self._tensors[index])
            # New memory may hold NaN, which survives the zero weight of a position that is not in use.
            zeros = np.zeros((count - self._allocated, *shape), port.element_type.to_dtype())
            self._region(grown, index, self._allocated, count).copy_from(ov.Tensor(zeros, shared_memory=True))
            self._tensors[index] = grown
            self._request.set_tensor(port.any_name, grown)
        self._allocated = count

    def read(self, page: int, into: Bytes) -> None:
        for remote, host in self._pairs(page, into):
            remote.copy_to(host)

    def write(self, page: int, data: Bytes) -> None:
        for remote, host in self._pairs(page, data):
            remote.copy_from(host)

    def _pairs(self, page: int, data: Bytes) -> Iterator[tuple[Any, ov.Tensor]]:
        for index, part in enumerate(self._parts(data)):
            host = ov.Tensor(part, ov.Shape([1, *self._shapes[index]]), self._ports[index].element_type)
            yield self._region(self._tensors[index], index, page, page + 1), host

    def _region(self, tensor: Any, index: int, start: int, stop: int) -> Any:
        shape = self._shapes[index]
        return ov.RemoteTensor(
            tensor, ov.Coordinate([start] + [0] * len(shape)), ov.Coordinate([stop, *shape])
        )
