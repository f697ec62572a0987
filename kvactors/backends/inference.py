"""Calling a compiled model under a watchdog."""

import ctypes
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import openvino as ov

from kvactors.backends.runner import Fault, Stuck

CANCEL_GRACE = 5.0


class Caller:
    """Gives a model those inputs that it has, in the types that it wants."""

    def __init__(self, compiled: ov.CompiledModel, watchdog: float) -> None:
        self.ports = {name: port for port in compiled.inputs for name in port.get_names()}
        self._types = {name: port.element_type.to_dtype() for name, port in self.ports.items()}
        self._watchdog = watchdog

    def __call__(self, request: ov.InferRequest, inputs: Mapping[str, Any]) -> Any:
        """Runs `request`, and returns its first output as a view that the next inference overwrites."""
        for name, value in inputs.items():
            if name in self.ports:
                request.set_tensor(self.ports[name], ov.Tensor(np.asarray(value, self._types[name])))
        infer(request, self._watchdog)
        return request.get_output_tensor(0).data


def infer(request: ov.InferRequest, watchdog: float) -> None:
    request.start_async()
    if _wait(request, watchdog):
        return
    request.cancel()
    try:
        if not _wait(request, CANCEL_GRACE):
            # Freeing a request waits for it to end, so this one must never be freed.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(request))
            raise Stuck(f"an inference hung for {watchdog:g} s and could not be cancelled")
    except RuntimeError:
        pass  # This is how a request reports that it was cancelled.
    raise Fault(f"an inference hung for {watchdog:g} s")


def _wait(request: ov.InferRequest, seconds: float) -> bool:
    """Counts waits rather than the clock, so that a suspended process uses up only one of them."""
    waits = max(4, math.ceil(seconds))
    return any(request.wait_for(max(1, int(seconds / waits * 1000))) for _ in range(waits))
