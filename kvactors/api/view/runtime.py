"""A read-only view of a runtime: its open and its stored conversations, as the rows of a table."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kvactors.api.blocking import BlockingConversation, BlockingRuntime
from kvactors.api.conversation import Conversation
from kvactors.api.runtime import Runtime
from kvactors.api.view.conversation import Chat
from kvactors.api.view.store import StoreQuery, is_stored, open_stored

if TYPE_CHECKING:
    from kvactors.store.database import Database

PAGE_ROWS = 200
_META_CHARACTERS = 300


class RuntimeView:
    def __init__(self, runtime: Runtime | BlockingRuntime) -> None:
        self.runtime = Runtime(runtime._supervisor)
        """A handle of the view's own. api/notebook.py takes the user's handle for a sign of use."""
        self._ctx = runtime._ctx
        self._kind: type[Chat] = Conversation if isinstance(runtime, Runtime) else BlockingConversation
        self._listing = StoreQuery(self._ctx, _listing)

    def actors(self) -> dict[str, tuple[Any, ...]]:
        """Returns rows as actor_table.js reads them. The "@" keeps "__proto__" an ordinary key there."""
        rows = {}
        for actor in self._ctx.registry.living():
            stats = actor.stats()
            lengths = stats.tokens, stats.kv_length, stats.shared_tokens, stats.parked_tokens
            remarks = actor.lineage.parent, _described(actor.committed.meta)
            rows[f"@{actor.name}"] = stats.state, stats.device, stats.queued, *lengths, *remarks
        return rows

    def stored(self, words: str, pages: int) -> dict[str, Any] | None:
        """Returns the newest stored conversations that match `words`. The result may lag behind them."""
        return self._listing.latest(words, pages)

    def is_stored(self, name: str) -> bool:
        return is_stored(self._ctx, name)

    def owns(self, chat: Chat) -> bool:
        return chat._actor.ctx is self._ctx

    def get(self, name: str) -> Chat | None:
        chat = self.runtime.get(name)
        return None if chat is None else self._kind.of(chat._actor)

    async def open(self, name: str) -> Chat:
        return self._kind.of(await open_stored(self._ctx, name))


def _listing(database: "Database", words: str, pages: int) -> dict[str, Any]:
    names, most = database.names(), pages * PAGE_ROWS
    if words:
        matches, newest = len(found := database.catalog(words)), found[-most:]
    else:  # The whole catalog would take a while to read.
        matches, newest = len(names), list(filter(None, map(database.summary, names[-most:])))
    rows = [
        (each.name, each.tokens, each.parent, "damaged" if each.damaged else _described(each.meta))
        for each in reversed(newest)
    ]
    return {"words": words, "pages": pages, "total": len(names), "matches": matches, "rows": rows}


def _described(meta: Mapping[str, Any]) -> str:
    pairs = (
        f"{key}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        for key, value in meta.items()
    )
    return ", ".join(pairs)[:_META_CHARACTERS]
