"""Two paths of messages side by side, from where they part, with the first token that differs."""

from collections.abc import Sequence
from typing import Any

from kvactors._base.sequences import common_prefix
from kvactors.api.view.conversation import ConversationView
from kvactors.api.view.messages import heading
from kvactors.api.view.tokens import Spell
from kvactors.api.view.tool_calls import readable
from kvactors.history.tree import TreeNode, ancestry

Said = tuple[str, tuple[int, ...]]
"""A message's heading, and the tokens of its content."""


def side_by_side(
    pair: Sequence[int], index: int | None, left: ConversationView, right: ConversationView
) -> dict[str, Any] | None:
    """Compares two conversations or, with `index`, two versions of that message. None if one is gone."""
    ends, first = [each.history.head for each in (left, right)], None
    if index is not None:
        versions = left.history.versions(index) if index < len(left.history.said()) else []
        if not all(n in range(len(versions)) for n in pair):
            return None
        ends, first = [versions[n][1] for n in pair], versions[0][0].depth - 1
    sides = compared(
        _path_to(ends[0], left), _path_to(ends[1], right), (left.cells.texts, right.cells.texts), first
    )
    return sides | {"pair": pair, "index": index}


def _path_to(end: TreeNode | None, view: ConversationView) -> list[Said]:
    return [(heading(node.entry), _tokens(node, view)) for node in ancestry(end)][::-1]


def _tokens(node: TreeNode, view: ConversationView) -> tuple[int, ...]:
    """Returns a message's tokens. Reasoning and calls are spelled out, without the model's markers."""
    fields = node.entry.fields or {}
    reasoning = fields.get("reasoning_content")
    if not reasoning and "tool_calls" not in fields:
        return node.describe(False).tokens
    return tuple(
        view.chat.encode((f"Reasoning: {reasoning}\n\n" if reasoning else "") + readable(node.entry))
    )


def compared(
    left: list[Said], right: list[Said], spells: tuple[Spell, Spell], first: int | None
) -> dict[str, Any]:
    """Returns both paths from message `first` on, or else from where they part.

    A message is (heading, the text that both have, the first token that differs or None, the rest).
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
    return {"sides": sides, "first": first, "equal": left == right, "messages": common, "tokens": same}
