"""From logits to a token.

Sampling is Gumbel-max, with noise keyed by seed, position and token: the draw is the token with the largest
weight / noise, where the noise is exponentially distributed. So batching, replay and speculation cannot
change a draw, and float error rarely does.
"""

import copy
import math
import secrets
from collections import Counter
from functools import cache

import numpy as np
from numpy.typing import NDArray

from kvactors.errors import InvalidRequest
from kvactors.kvcache.base import Logits, Tokens
from kvactors.options import Options
from kvactors.replies import TokenLogprob

Ids = NDArray[np.intp]
Words = NDArray[np.uint32]

# The likeliest token has weight 1 and noise below 17. So no token beats it whose weight is under _LIGHT and
# whose noise is over 2**-7, which is what random bits from _LUCKY up give. That spares nearly all of them
# the exponential and the logarithm.
_LIGHT = 2.0**-12
_LUCKY = np.uint32(2**25)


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
        self._seed = secrets.randbits(63) if options.seed is None else options.seed
        self._bias = options.logit_bias
        self._seen = set(log) if options.repetition_penalty != 1 else None
        counted = options.presence_penalty or options.frequency_penalty
        self._counts = Counter(log[reply_start:]) if counted else None

    def draw(self, logits: Logits, position: int, banned: TokenMask | NDArray[np.bool_] | None = None) -> int:
        """The token for `position`, which is then counted towards the penalties."""
        if isinstance(banned, TokenMask):
            banned = (
                np.unpackbits(np.frombuffer(banned.allowed, np.uint8), count=len(logits), bitorder="little")
                == 0
            )
        scores = self._adjusted(logits, banned)
        token = int(scores.argmax())
        if scores[token] == -np.inf:
            raise InvalidRequest("The options rule out every token.")
        if self._options.temperature >= 1e-5 and self._options.top_k != 1:
            token = self._gumbel_max(scores, float(scores[token]), position)
        if self._seen is not None:
            self._seen.add(token)
        if self._counts is not None:
            self._counts[token] += 1
        return token

    def peek(self, logits: Logits, position: int) -> int | None:
        """Returns the token that `draw` would, or None if every token is ruled out. It changes nothing."""
        return copy.deepcopy(self).draw(logits, position)

    def _adjusted(self, logits: Logits, banned: NDArray[np.bool_] | None) -> Logits:
        if not (self._seen or self._counts or self._bias) and banned is None:
            return logits
        options, scores = self._options, logits.copy()
        if self._seen:
            ids = np.fromiter(self._seen, np.intp)
            penalty = options.repetition_penalty
            scores[ids] *= np.where(scores[ids] > 0, 1 / penalty, penalty)
        if self._counts:
            counts = np.fromiter(self._counts.values(), np.float32)
            scores[list(self._counts)] -= options.presence_penalty + options.frequency_penalty * counts
        if self._bias:
            scores[list(self._bias)] += np.array(
                [bias if bias > -1e30 else -np.inf for bias in self._bias.values()]
            )
        if banned is not None:
            scores[banned] = -np.inf
        return scores

    def _gumbel_max(self, scores: Logits, best: float, position: int) -> int:
        options, salts = self._options, _salts(len(scores))
        ids: Ids | None = None
        if 0 < options.top_k < len(scores):
            ids = _largest(scores, options.top_k)
            scores, salts = scores[ids], salts[ids]

        def weigh(some: Logits) -> Logits:
            return np.exp((some - np.float32(best)) * np.float32(1 / options.temperature))

        bits = _random_bits(salts, self._seed, position)
        heavy = scores >= np.float32(best + options.temperature * math.log(_LIGHT))
        contenders = np.flatnonzero(heavy | (bits < _LUCKY))
        weights, all_weights = weigh(scores[contenders]), None
        ratios = np.where(weights >= options.min_p, weights / _noise(bits[contenders]), -1)
        while True:
            winner = int(ratios.argmax())
            weight = weights[winner]
            # The contenders hold every token likelier than a heavy one, and less than the whole mass. So
            # a heavy token that is in their nucleus is in the true one.
            if options.top_p == 1 or (weight > 2 * _LIGHT and _in_nucleus(weights, weight, options.top_p)):
                break
            all_weights = weigh(scores) if all_weights is None else all_weights
            if _in_nucleus(all_weights, weight, options.top_p):
                break
            ratios[weights <= weight] = -1  # They are outside it too, so top-p needs no sort.
        return int(contenders[winner] if ids is None else ids[contenders[winner]])


def logprobs(logits: Logits) -> Logits:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    result: Logits = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return result


def describe(logits: Logits, token: int, alternatives: int) -> TokenLogprob:
    values = logprobs(logits)
    top = sorted(_largest(values, min(alternatives, len(values))).tolist(), key=lambda i: (-values[i], i))
    finite = values[values > -np.inf]
    entropy = float(-(np.exp(finite) * finite).sum())
    return TokenLogprob(token, float(values[token]), [(i, float(values[i])) for i in top], entropy)


def _largest(values: Logits, count: int) -> Ids:
    """The indices of the `count` largest values, in no order."""
    if not count:
        return np.empty(0, np.intp)
    # The largest of each of `count` or more groups give a floor that few values reach.
    groups = max(count, 256)
    whole = len(values) // groups * groups
    floor = np.partition(values[:whole].reshape(-1, groups).max(axis=0), -count)[-count] if whole else -np.inf
    ids = np.flatnonzero(values >= floor)
    return ids[np.argpartition(values[ids], -count)[-count:]]


def _in_nucleus(weights: Logits, weight: np.float32, top_p: float) -> bool:
    """Whether the likelier tokens leave room for one of this weight. The likeliest always has room."""
    return float(weights[weights > weight].sum()) < top_p * float(weights.sum())


def _random_bits(salts: Words, seed: int, position: int) -> Words:
    key = _splitmix(_splitmix(seed) + position)
    bits = salts ^ np.uint32(key & 0xFFFFFFFF)
    bits *= np.uint32(0x85EBCA6B)
    bits ^= bits >> np.uint32(15)
    bits += np.uint32(key >> 32)
    bits *= np.uint32(0xC2B2AE35)
    return bits


def _noise(bits: Words) -> NDArray[np.float32]:
    """Exponentially distributed. It is at least the top 16 of its bits, taken as a fraction."""
    bits = bits ^ bits >> np.uint32(16)
    # Just short of 2**-32, so that rounding never gives a uniform value of 1.
    return -np.log1p((bits.astype(np.float32) + np.float32(0.5)) * np.float32(-(2.0**-32) * (1 - 2.0**-23)))


@cache
def _salts(count: int) -> Words:
    """One fixed random word for each token."""
    words = (np.arange(count, dtype=np.uint32) + np.uint32(1)) * np.uint32(0x9E3779B9)
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        words = (words ^ (words >> np.uint32(shift))) * np.uint32(factor)
    words ^= words >> np.uint32(16)
    return words


def _splitmix(value: int) -> int:
    value = (value + 0x9E3779B97F4A7C15) % 2**64
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return value ^ value >> 31
