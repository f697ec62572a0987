"""Two paths of messages side by side, from where they part, with the first token that differs."""

from collections.abc import Callable, Sequence
from typing import Any

from kvactors.history.tree import TreeNode, ancestry
from kvactors.kvcache.base import common_prefix

Said = tuple[str, tuple[int, ...]]
"""A role, and the tokens of its content."""
Spell = Callable[[Sequence[int]], list[str]]
"""Gives each token's text."""


def path_to(end: TreeNode | None) -> list[Said]:
    nodes = [node.describe(False) for node in ancestry(end)]
    return [(node.role, node.tokens) for node in reversed(nodes)]


def compared(
    left: list[Said], right: list[Said], spells: tuple[Spell, Spell], first: int | None
) -> dict[str, Any]:
    """It begins at message `first`, or else where the paths part.

    A message is (role, the text that both have, the first token that differs or None, the rest).
    """
    common, same = common_prefix(left, right), 0
    if common < min(len(left), len(right)) and left[common][0] == right[common][0]:
        same = common_prefix(left[common][1], right[common][1])
    first = min(common, max(len(left), len(right)) - 1) if first is None else first
    sides = []
    for path, spell in zip((left, right), spells, strict=True):
        side: list[tuple[str, str, str | None, str]] = []
        for index, (role, tokens) in enumerate(path[first:], first):
            texts = spell(tokens)
            if index == common:
                # A token that is only part of a character has no text, so the mark takes in the rest of it.
                end = next((at + 1 for at in range(same, len(texts)) if texts[at]), len(texts))
                side.append((role, "".join(texts[:same]), "".join(texts[same:end]), "".join(texts[end:])))
            else:
                whole = "".join(texts)
                side.append((role, whole, None, "") if index < common else (role, "", None, whole))
        sides.append(side)
    return {"sides": sides, "equal": left == right, "messages": common, "tokens": same}
