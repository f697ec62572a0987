"""Gives more bits to the parts of a model that need them for it to be more accurate than on OpenVINO.

A matrix can round well and still do harm, where later layers magnify its error. Only the logits show that.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from kvactors.backends.native.calibrate import scrambled
from kvactors.backends.native.operations import Format, Precision
from kvactors.backends.native.pack import Choices
from kvactors.backends.native.trial import Changes, Divergence, Trials
from kvactors.backends.native.weights import Index, PackedWeights, Product
from kvactors.models.model import Built
from kvactors.models.spec import projections

MARGIN = 0.8
"""A model may have this share of OpenVINO's divergence, since a measure on so short a text is rough."""
MOST_DIVERGENCE = {"int8": 0.1, "int4": 1, "int4-sym": 1}
"""In nats. OpenVINO's counts as no more than this, so that a model which it damages is mended too."""
SMALL_WEIGHTS = 10**7
"""In a model whose layers have fewer, the measure is rougher still, and more bits cost next to no time."""
SMALL_MARGIN, SMALL_CAP_SHARE = 0.3, 0.2
"""So its matrices are widened to this margin, and it gets this share of MOST_DIVERGENCE."""
_TYPICAL_TOKENS = 1024
"""The context at which a layer's KV is weighed against a matrix."""
_WHY = "rounding would move the logits too far"


class Part(NamedTuple):
    """What can take the next wider format."""

    what: Literal["matrix", "kv", "embedding"]
    name: str
    width: int
    """The `Format` or `Precision` that it would take."""
    cost: int
    """The bytes that a step reads of it."""
    noise: float = 1
    """The mean square of its relative rounding error. It ranks the layers' parts of one kind."""


def widen(
    built: Built,
    weights: PackedWeights,
    products: Mapping[str, Product],
    choices: Choices,
    texts: list[list[int]],
    threads: int,
) -> bool:
    """Returns whether it changed `choices` and the weights' index, so that the model must be packed again."""
    if any(map(built.source.blocks, projections(built.spec))):  # There are no unrounded weights to compare.
        return False
    small = sum(part.rows * part.columns for part in projections(built.spec.layers)) < SMALL_WEIGHTS
    if small:  # What it writes may be unlike anything that it is given.
        texts = [*texts[::2], *scrambled(texts[::2], built.spec.vocab_size)]
    trials, index = Trials(built, weights, products, texts, threads), weights.index
    if not small and trials.is_untrained():  # It serves only to time a trained model of its shape.
        return False
    most = MOST_DIVERGENCE[built.weights] * (SMALL_CAP_SHARE if small else 1)
    stock, wide = trials.stock(), list[Part]()
    found: dict[frozenset[Part], Divergence] = {}

    def ratio(more: Sequence[Part] = ()) -> float:
        """The kernels' divergence over OpenVINO's, if `more` were widened too."""
        if (key := frozenset([*wide, *more])) not in found:
            found[key] = trials.native(_changes([*wide, *more], choices))
        return max(found[key].kl / (min(stock.kl, most) + 1e-12), found[key].noise / (stock.noise + 1e-12))

    while ratio() > MARGIN and (parts := _parts(built, choices, index, wide)):
        wide += _fewest(parts, ratio, MARGIN)
    # A wider KV would cost even a small model half of its room for conversations.
    while small and ratio() > SMALL_MARGIN:
        if not (parts := [part for part in _parts(built, choices, index, wide) if part.what != "kv"]):
            break
        wide += _fewest(parts, ratio, SMALL_MARGIN)
    index.divergence = found[frozenset(wide)].kl, stock.kl
    made = _changes(wide, choices)
    choices.roundings |= made.roundings
    for name, _ in made.roundings:
        index.widened.setdefault(name, _WHY)
        index.errors.pop(name, None)
    index.wide_kv |= {name: (kind, _WHY) for name, kind in made.kv.items()}
    # A tied head that was widened is an unrounded table already.
    index.wide_embedding |= any((name, 0) not in made.roundings for name in made.tables)
    return bool(wide)


def _fewest(parts: Sequence[Part], measure: Callable[[Sequence[Part]], float], goal: float) -> list[Part]:
    """Those that mend the most for their cost and bring `measure` to `goal`, or all if they do not."""
    kinds: dict[tuple[str, str], list[Part]] = {}
    for part in parts:
        kinds.setdefault((part.what, re.sub(r"\d+", "", part.name)), []).append(part)
    worth: dict[Part, float] = {}
    for alike in kinds.values():
        gain, noise = max(measure([]) - measure(alike), 0), sum(part.noise for part in alike) + 1e-30
        worth |= {part: gain * part.noise / noise / part.cost for part in alike}
    order = sorted(parts, key=lambda part: (-worth[part], part.cost))
    return order[: 1 + bisect_left(range(1, len(order)), True, key=lambda n: measure(order[:n]) <= goal)]


def _changes(wide: Sequence[Part], choices: Choices) -> Changes:
    formats = {(part.name, 0): Format(part.width) for part in wide if part.what == "matrix"}
    return Changes(
        {key: [each.to(kind) for each in choices.roundings[key]] for key, kind in formats.items()},
        {part.name: Precision(part.width) for part in wide if part.what == "kv"},
        {part.name for part in wide if part.what == "embedding"},
    )


def _parts(built: Built, choices: Choices, index: Index, wide: Sequence[Part]) -> list[Part]:
    """What can still be widened after `wide`."""
    made, parts = _changes(wide, choices), []
    if not (index.wide_embedding or made.tables):
        parts.append(Part("embedding", built.spec.embedding.name, Format.f16, built.spec.hidden_size))
    for (name, _), (rounding, *_) in (choices.roundings | made.roundings).items():
        if rounding.format < Format.f16:
            entry, noise = index.entries[name][0], index.errors.get(name, 0.01) ** 2
            parts.append(Part("matrix", name, rounding.format + 1, entry.stop - entry.start, noise))
    precisions = {name: kind for name, (kind, _) in index.wide_kv.items()} | made.kv
    for layer in built.spec.attentions:
        if (kind := precisions.get(layer.qkv.name, Precision.int8)) < Precision.f32:
            cost = 2 * layer.kv_heads * layer.head_size * _TYPICAL_TOKENS << kind
            parts.append(Part("kv", layer.qkv.name, kind + 1, cost))
    return parts
