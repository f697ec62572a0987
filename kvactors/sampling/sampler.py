"""From logits to a token. The arithmetic is in backends/native/src/kernels/sampler.cpp.

The noise of a draw is keyed by seed, position and token, so batching, replay and speculation cannot change
it. Nothing that a step calls here releases the GIL: beside a busy thread, getting it back takes 5 ms.
"""

import ctypes
import itertools
import secrets
from array import array
from collections import Counter
from ctypes import c_char_p, c_double, c_int, c_int64, c_uint64, c_void_p
from functools import cache

import numpy as np

from kvactors.backends.native.library import library
from kvactors.errors import InvalidRequest
from kvactors.kvcache.base import Logits, Tokens
from kvactors.options import Options
from kvactors.replies import TokenLogprob


class TokenMask:
    """The tokens that a grammar allows, one bit each, with the lowest bit of a byte first."""

    def __init__(self, allowed: bytes | bytearray) -> None:
        self.allowed = bytes(allowed)

    def __getitem__(self, token: int) -> bool:
        """Whether `token` is banned."""
        return token >> 3 >= len(self.allowed) or not self.allowed[token >> 3] >> (token & 7) & 1


class Sampler:
    def __init__(self, options: Options, log: Tokens, reply_start: int) -> None:
        """Repetition counts the whole log; presence and frequency count from `reply_start`."""
        self._options = options
        self._seed = secrets.randbits(63) if options.seed is None else options.seed % 2**64
        self._rules = _Rules(options.temperature, options.top_p, options.min_p, min(options.top_k, 2**31))
        self._counting = bool(options.presence_penalty or options.frequency_penalty)
        self._repeating = options.repetition_penalty != 1
        seen = list(set(log)) if self._repeating else []
        self._adjustments = array("d", (0, options.repetition_penalty, 0)) * len(seen)
        """An id, a penalty and a shift for each token whose logit the options change."""
        self._adjustments[::3] = array("d", seen)
        self._places = dict(zip(seen, itertools.count(0, 3)))
        """Where each such token's entry starts."""
        self._counts = Counter[int]()
        for token, bias in (options.logit_bias or {}).items():
            self._adjust(token, options.repetition_penalty if token in self._places else 1, bias)
        for token in log[reply_start:] if self._counting else ():
            self._penalise(token)

    def draw(self, logits: Logits, position: int, banned: TokenMask | None = None) -> int:
        """Returns the token for `position`, and counts it towards the penalties."""
        if (token := self.peek(logits, position, banned)) is None:
            raise InvalidRequest("The options rule out every token.")
        if self._counting or self._repeating:
            self._penalise(token)
        return token

    def peek(self, logits: Logits, position: int, banned: TokenMask | None = None) -> int | None:
        """Returns the token that `draw` would, or None if every token is ruled out. It changes nothing."""
        logits, allowed = np.ascontiguousarray(logits, np.float32), banned and banned.allowed
        scratch = _scratch(size := len(logits)).buffer_info()[0]
        if self._places:
            self._rules.adjustments = self._adjustments.buffer_info()[0]
            self._rules.adjusted = len(self._places)
        token: int = kernels().draw(
            self._rules, logits.ctypes.data, size, allowed, len(allowed or b""), self._seed, position, scratch
        )
        return None if token < 0 else token

    def _penalise(self, token: int) -> None:
        options = self._options
        self._counts[token] += 1
        shift = options.logit_bias.get(token, 0.0) if options.logit_bias else 0.0
        shift -= options.presence_penalty + options.frequency_penalty * self._counts[token]
        self._adjust(token, options.repetition_penalty, shift)

    def _adjust(self, token: int, penalty: float, shift: float) -> None:
        at = self._places.setdefault(token, len(self._adjustments))
        self._adjustments[at : at + 3] = array("d", (token, penalty, shift))


def describe(logits: Logits, token: int, alternatives: int) -> TokenLogprob:
    logits = np.ascontiguousarray(logits, np.float32)
    sums, top = (c_double * 2)(), array("i", bytes(4 * min(alternatives, len(logits))))
    kernels().summarise(logits.ctypes.data, len(logits), sums, *top.buffer_info())
    normaliser, entropy = sums
    ranked = sorted((normaliser - logits.item(each), each) for each in top)
    likeliest = [(each, -surprise) for surprise, each in ranked]
    return TokenLogprob(token, logits.item(token) - normaliser, likeliest, entropy)


def spoilt_rows(logits: Logits) -> list[int]:
    """Returns the rows that hold a NaN, or whose largest value is infinite."""
    logits, found = np.ascontiguousarray(logits, np.float32), [-1]
    while (row := kernels().find_spoilt(logits.ctypes.data, found[-1] + 1, *logits.shape)) < len(logits):
        found.append(row)
    return found[1:]


class _Rules(ctypes.Structure):
    _fields_ = (
        ("temperature", c_double),
        ("top_p", c_double),
        ("min_p", c_double),
        ("top_k", c_int64),
        ("adjustments", c_void_p),
        ("adjusted", c_int64),
    )


class _Kernels:
    def __init__(self) -> None:
        self.draw, self.summarise, self.find_spoilt = map(
            library().function, ("draw", "summarise", "find_spoilt")
        )
        rules = ctypes.POINTER(_Rules)
        self.draw.argtypes = rules, c_void_p, c_int, c_char_p, c_int, c_uint64, c_uint64, c_void_p
        self.summarise.argtypes, self.summarise.restype = (c_void_p, c_int, c_void_p, c_void_p, c_int), None
        self.find_spoilt.argtypes = c_void_p, c_int, c_int, c_int


kernels = cache(_Kernels)
"""Returns the sampler's kernels. Raises if the library was not built."""


@cache
def _scratch(size: int) -> "array[float]":
    """All threads share it, which is safe because a kernel holds the GIL."""
    return array("f", bytes(4 * 3 * (size + 64)))
