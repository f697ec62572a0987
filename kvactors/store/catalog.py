"""Listing and searching stored conversations without loading them."""

from typing import Any

import msgspec

from kvactors._base.search import folded
from kvactors.store.tables import Summary

_summary_decoder = msgspec.msgpack.Decoder(Summary)


class StoredConversation(msgspec.Struct, frozen=True, gc=False):
    """A conversation as of its last commit. `rt.open(name)` loads it."""

    name: str
    parent: str | None = None
    forked_at: int | None = None
    messages: int = 0
    """How many messages its history has."""
    tokens: int = 0
    updated: float = 0.0
    """In seconds since the epoch."""
    damaged: bool = False
    """Whether only its name could be read. Damage to a message shows only when it is opened."""
    meta_json: bytes = b"{}"

    @property
    def meta(self) -> dict[str, Any]:
        return msgspec.json.decode(self.meta_json, type=dict[str, Any])


def listed(name: str, state: bytes | None) -> StoredConversation:
    if state is None or (found := _summary_decoder.decode(state)).name != name:
        return StoredConversation(name, damaged=True)
    lineage, time = found.lineage, found.stamp.time
    return StoredConversation(
        name, lineage.parent, lineage.forked_at, found.messages, found.tokens, time, False, found.meta
    )


def matching(conversations: list[StoredConversation], search: str) -> list[StoredConversation]:
    """Keeps the conversations whose name or meta has each word of `search`, ignoring case and accents."""
    for word in dict.fromkeys(folded(search).split()):
        escaped = msgspec.json.encode(word).decode()[1:-1]
        conversations = [
            each
            for each in conversations
            if word in folded(each.name) or escaped in folded(each.meta_json.decode())
        ]
    return conversations
