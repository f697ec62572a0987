"""Two paths of messages side by side, from where they part, with the first token that differs."""

from typing import Any

from kvactors._base.sequences import common_prefix
from kvactors.api.view.conversation import ConversationView
from kvactors.api.view.tokens import Spell
from kvactors.errors import InvalidRequest
from kvactors.history.tree import TreeNode, ancestry

Said = tuple[str, tuple[int, ...]]
"""A role, and the tokens of its content."""


def side_by_side(
    pair: tuple[int, int], index: int | None, left: ConversationView, right: ConversationView
) -> dict[str, Any]:
    """Compares two conversations or, with `index`, the versions `pair` of that message of `left`."""
    ends, first = [each.history.head for each in (left, right)], None
    if index is not None:
        if max(pair) >= len(versions := left.history.versions(index)):
            raise InvalidRequest("That version is gone.")
        ends, first = [versions[n][1] for n in pair], versions[0][0].depth - 1
    sides = compared(_path_to(ends[0]), _path_to(ends[1]), (left.cells.texts, right.cells.texts), first)
    return sides | {"pair": pair, "index": index}


def _path_to(end: TreeNode | None) -> list[Said]:
    nodes = [node.describe(False) for node in ancestry(end)]
    return [(node.role, node.tokens) for node in reversed(nodes)]


def compared(
    left: list[Said], right: list[Said], spells: tuple[Spell, Spell], first: int | None
) -> dict[str, Any]:
    """Returns both paths from message `first` on, or else from where they part.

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
