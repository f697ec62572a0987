"""The responses that can be retrieved and continued.

Each is a conversation that is named by its id, with the response in its meta, so one commit keeps both.
"""

import re
import secrets
import threading
import time
from collections import Counter

import anyio
import msgspec

from kvactors.api.bodies.fields import Json
from kvactors.api.conversation import Conversation
from kvactors.api.runtime import Runtime
from kvactors.errors import Closed, StoreError
from kvactors.server.errors import ApiError, logger

MAX_BYTES = 256 * 2**20
_BYTES_PER_TOKEN = 48
"""About what a token takes in a log, with its text."""
_ID = re.compile("resp_[0-9a-f]{48}")


def new_id() -> str:
    return f"resp_{secrets.token_hex(24)}"


class KeptResponse(msgspec.Struct, frozen=True):
    """What a conversation's meta has under "response"."""

    tenant: str
    time: int
    """When it was kept, in nanoseconds since the epoch."""
    size: int
    """An estimate of the bytes that the response and its conversation take, without the KV."""
    instructions: bool
    """Whether the conversation's first message came from `instructions`."""
    document: str
    """The response as JSON text, which takes far less memory than its data."""


class _Item(msgspec.Struct):
    id: str


class _Document(msgspec.Struct):
    output: list[msgspec.Raw]


class ResponseStore:
    """Indexes a runtime's responses, and erases the oldest beyond the limits."""

    def __init__(self, rt: Runtime, limit: int) -> None:
        self._rt, self._limit, self._lock = rt, limit, threading.Lock()
        self._kept: dict[str, KeptResponse] = {}
        """The responses by id, oldest first."""
        self._items: dict[tuple[str, str], msgspec.Raw] = {}
        """Their output items by tenant and id. Each is a view of its response's document, and no copy."""
        self._counts, self._sizes = Counter[str](), Counter[str]()
        """How many responses each tenant has, and their bytes."""
        found = {
            stored.name: msgspec.convert(fields, KeptResponse)
            for stored in rt.catalog()
            if _ID.fullmatch(stored.name) and not stored.damaged and (fields := stored.meta.get("response"))
        }
        for name in sorted(found, key=lambda name: found[name].time):
            self._remember(name, found[name])

    def __len__(self) -> int:
        return len(self._kept)

    def get(self, tenant: str, name: str, param: str | None = None) -> KeptResponse:
        """Another tenant's response is as absent as one that never was."""
        kept = self._kept.get(name)
        if kept is None or kept.tenant != tenant:
            raise _not_found(name, param)
        return kept

    def item(self, tenant: str, item_id: str) -> msgspec.Raw:
        """Returns an output item of one of the tenant's responses."""
        if (item := self._items.get((tenant, item_id))) is None:
            raise ApiError(404, f"There is no item with the id {item_id!r:.100}.", param="input")
        return item

    async def fork(self, name: str) -> Conversation:
        """Returns a temporary fork of a response's conversation."""
        try:
            parent = await self._rt.open(name)
            if "response" in parent.meta:
                return await parent.fork(temporary=True, meta={})
            await self.delete(name)  # It was deleted meanwhile, so `open` made a new one.
        except Closed:
            if self._rt.closed:
                raise
        raise _not_found(name, "previous_response_id")

    async def add(self, tenant: str, chat: Conversation, document: Json, request_size: int) -> None:
        """Keeps a fork of the temporary `chat`. Once begun, this is finished even if the client leaves."""
        text = msgspec.json.encode(document).decode()
        size = len(text) + request_size + _BYTES_PER_TOKEN * chat.stats().tokens
        kept = KeptResponse(tenant, time.time_ns(), size, bool(document["instructions"]), text)
        with anyio.CancelScope(shield=True):
            meta = {"response": msgspec.structs.asdict(kept)}
            await chat.fork(name=document["id"], temporary=False, meta=meta)
            self._remember(document["id"], kept)
            while (name := self._take_surplus()) is not None:
                try:
                    await self._rt.delete(name)
                except Closed:  # After a restart, the next response erases it.
                    return
                except StoreError as error:  # This request has not failed, and a restart tries again.
                    logger.warning("An old response was not erased: %s", error)

    async def delete(self, name: str) -> None:
        with anyio.CancelScope(shield=True):
            await self._rt.delete(name)
            self._forget(name)

    def _take_surplus(self) -> str | None:
        """Forgets and returns the oldest of the tenant with the most, so that no key crowds out another."""
        with self._lock:
            if len(self._kept) > self._limit:
                shares = self._counts
            elif self._sizes.total() > MAX_BYTES:
                shares = self._sizes
            else:
                return None
            most = max(shares.values())
            name = next(name for name, kept in self._kept.items() if shares[kept.tenant] == most)
        self._forget(name)
        return name

    def _remember(self, name: str, kept: KeptResponse) -> None:
        with self._lock:
            self._kept[name] = kept
            self._items |= _items(kept)
            self._counts[kept.tenant] += 1
            self._sizes[kept.tenant] += kept.size

    def _forget(self, name: str) -> None:
        with self._lock:
            if (kept := self._kept.pop(name, None)) is not None:
                for key in _items(kept):
                    del self._items[key]
                self._counts[kept.tenant] -= 1
                self._sizes[kept.tenant] -= kept.size


def _items(kept: KeptResponse) -> dict[tuple[str, str], msgspec.Raw]:
    output = msgspec.json.decode(kept.document, type=_Document).output
    return {(kept.tenant, msgspec.json.decode(item, type=_Item).id): item for item in output}


def _not_found(name: str, param: str | None) -> ApiError:
    code = None if param is None else "previous_response_not_found"
    return ApiError(404, f"There is no response with the id {name!r:.100}.", param=param, code=code)
