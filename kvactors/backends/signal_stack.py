"""Keeps an `ov.Core` from turning Ctrl-C into a crash on Linux.

The CPU plugin gives the thread that loads it a new signal stack, and unmaps that when the Core is freed.
If another thread frees the Core, or two are freed out of order, the first thread keeps a dangling address,
and its next signal kills the process. The runtime's threads run the garbage collector, so they free users'
own Cores too. Each new Core therefore loads the plugin at once, and its thread gets its old stack back.
"""

import contextlib
import ctypes
import functools
import sys
from typing import Any

import openvino as ov

_DISABLED = 2
_SIZE = 2**18


class _Stack(ctypes.Structure):
    _fields_ = (("start", ctypes.c_void_p), ("flags", ctypes.c_int), ("size", ctypes.c_size_t))


def protect() -> None:
    if sys.platform != "linux":
        return
    libc, initialise = ctypes.CDLL(None), ov.Core.__init__
    libc.malloc.restype = ctypes.c_void_p

    def current() -> _Stack:
        libc.sigaltstack(None, ctypes.byref(stack := _Stack()))
        return stack

    @functools.wraps(initialise)
    def initialise_safely(core: ov.Core, *arguments: Any, **keywords: Any) -> None:
        initialise(core, *arguments, **keywords)
        before = current()
        try:
            with contextlib.suppress(RuntimeError):  # A list of plugins of the user's own may have no CPU.
                ov.Core.get_versions(core, "CPU")
        finally:
            if libc.sigaltstack(ctypes.byref(before), None):  # With AMX on, a small stack is refused.
                libc.sigaltstack(ctypes.byref(_Stack(flags=_DISABLED)), None)

    if not current().flags & _DISABLED:  # This thread's stack may belong to a Core that is older than we are.
        libc.sigaltstack(ctypes.byref(_Stack(libc.malloc(_SIZE), 0, _SIZE)), None)
    ov.Core.__init__ = initialise_safely
