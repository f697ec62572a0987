"""Runs the whole model on the calibration texts, with its matrices rounded in one way or another."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvactors._base.own_threads import stop_if_closed
from kvactors.backends.native.calibrate import prefill_step
from kvactors.backends.native.formats import Rounding, packed_bytes, round_runs
from kvactors.backends.native.library import Program
from kvactors.backends.native.operations import Embed, Format, Linear, Matrix, Precision
from kvactors.backends.native.pack import Key
from kvactors.backends.native.runs import float_runs
from kvactors.backends.native.weights import PackedWeights, Product
from kvactors.models.model import Built
from kvactors.models.sources import Floats
from kvactors.models.spec import Projection
from kvactors.models.stock_graph.quantize import as_rounded

UNTRAINED_ENTROPY = 0.65
"""As a share of a uniform guess's. SmolLM2 and Granite have less than 0.4 on their own texts."""


class Changes(NamedTuple):
    """How a trial differs from the packed model."""

    roundings: dict[Key, list[Rounding]]
    kv: dict[str, Precision]
    """The least precision of some layers, by the name of their `qkv`."""
    tables: set[str]
    """The embeddings that are looked up unrounded."""


class Divergence(NamedTuple):
    """From the unrounded model."""

    kl: float
    """The mean, in nats. A few positions can decide it."""
    noise: float
    """The variance of the logits' errors at a typical position. It counts unlikely tokens too."""


class Trials:
    """Changed matrices are read from the source one at a time, so no second model is in memory."""

    def __init__(
        self,
        built: Built,
        weights: PackedWeights,
        products: Mapping[str, Product],
        texts: list[list[int]],
        threads: int,
    ) -> None:
        self._built, self._weights, self._products = built, weights, products
        self._texts, self._threads = texts, threads
        self._memory = np.empty(0, np.uint8)
        self._exact = self._f16_logits("f32", lambda rows, _: rows)

    @np.errstate(all="ignore")
    def is_untrained(self) -> bool:
        entropy = np.mean([-(np.exp(row) * row).sum() for row in map(_logprobs, self._exact[::8])])
        return bool(entropy > UNTRAINED_ENTROPY * np.log(self._built.spec.vocab_size))

    def stock(self) -> Divergence:
        """The divergence on OpenVINO, which rounds the weights but not their inputs, and has f16 KV."""
        kind = self._built.weights.removesuffix("-sym")  # The asymmetric format is the more accurate.
        logits = self._f16_logits("f16", lambda rows, part: as_rounded(rows, kind, part.sensitive))
        return _divergence(logits, self._exact)

    def native(self, changes: Changes) -> Divergence:
        return _divergence(self._logits("int8", changes, lambda rows, _: rows), self._exact)

    def _f16_logits(self, precision: str, edit: Callable[[Floats, Projection], Floats]) -> Floats:
        every = {(name, 0): [Rounding(Format.f16)] * len(it.experts) for name, it in self._products.items()}
        return self._logits(precision, Changes(every, {}, set(self._products)), edit)

    def _logits(
        self, precision: str, changes: Changes, edit: Callable[[Floats, Projection], Floats]
    ) -> Floats:
        index = self._weights.index
        wide_kv = index.wide_kv | {name: (kind, "") for name, kind in changes.kv.items()}
        index = msgspec.structs.replace(index, wide_kv=wide_kv)
        lowering, step, _states = prefill_step(self._built.spec, self._weights, precision, self._texts, index)
        for place, op in enumerate(lowering.operations):
            stop_if_closed()
            origin = lowering.origins[place]
            if isinstance(op, Embed) and origin.name in changes.tables:
                tokens = (token for text in self._texts for token in text)
                rows = np.concatenate([self._built.source.rows(origin, at, at + 1) for at in tokens])
                op.y[:] = edit(rows, origin) * np.float32(op.scale) + (op.y if op.adds else 0)
            elif isinstance(op, Linear) and origin in changes.roundings:
                matrix = self._matrix(op.matrix, self._products[origin[0]], changes.roundings[origin], edit)
                Program([op._replace(matrix=matrix)], self._threads).run(step)
            else:
                Program([op], self._threads).run(step)
        return lowering.logits

    def _matrix(
        self,
        packed: Matrix,
        product: Product,
        roundings: Sequence[Rounding],
        edit: Callable[[Floats, Projection], Floats],
    ) -> Matrix:
        """It lasts until the next call, since new memory for each would take longer than the product."""
        kind, at = roundings[0].format, 0
        size = packed.experts * packed_bytes(kind, packed.rows, packed.inputs)
        if len(self._memory) < size:
            self._memory = np.empty(size, np.uint8)
        for parts, rounding in zip(product.experts, roundings, strict=True):
            runs = float_runs(self._built.source, parts, product.gated)
            edited = ((edit(rows, parts[0]), bias) for rows, bias in runs)
            for data in round_runs(edited, packed.inputs, rounding, self._threads):
                self._memory[at : at + len(data)] = data
                at += len(data)
        return packed._replace(data=self._memory[:size], bytes=size, format=kind)


@np.errstate(all="ignore")
def _divergence(logits: Floats, exact: Floats) -> Divergence:
    """Three digits hide those in which machines' `exp` and `log` differ."""
    pairs = zip(map(_logprobs, exact), map(_logprobs, logits), strict=True)
    each = [((np.exp(p) * (p - q)).sum(), (p - q).std()) for p, q in pairs]
    kl, deviation = np.nan_to_num(np.mean(each, axis=0), nan=1e9, posinf=1e9)
    return Divergence(float(f"{kl:.3g}"), float(f"{deviation**2:.3g}"))


def _logprobs(logits: Floats) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max()
    logprobs: NDArray[np.float64] = shifted - np.log(np.exp(shifted).sum())
    return logprobs
