"""Lets the prefixes of a server's plain requests survive a restart."""

from collections.abc import Sequence

from kvactors.api.conversation import Conversation


async def keep_prefix(chat: Conversation, tokens: Sequence[int] | None = None) -> None:
    """Gives a new temporary conversation the stored KV that suits its log, or else `tokens`.

    Its own KV and token ids are stored after it closes, and stay until the store's KV budget needs the room.
    """
    if persistence := (actor := chat._actor).ctx.persistence:
        await persistence.prefixes.keep(actor, tokens or actor.history.log.tokens)
