"""The responses that can be retrieved and continued. Each has a conversation, named by its id."""

import re
import secrets
import threading
import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import anyio
import msgspec

from kvactors._base.validation import checked_path
from kvactors.actors import lifecycle
from kvactors.api.conversation import Conversation
from kvactors.api.runtime import Runtime
from kvactors.errors import StoreError
from kvactors.server.errors import ApiError, logger
from kvactors.store.files import reporting, sync_folder, write_atomically

MAX_BYTES = 256 * 2**20
FOLDER = "responses"
_BYTES_PER_TOKEN = 48
"""About what a token takes in a log, with its text."""
_ID = re.compile("resp_[0-9a-f]{48}")


def new_id() -> str:
    return f"resp_{secrets.token_hex(24)}"


class Kept(msgspec.Struct, frozen=True):
    tenant: str
    time: int
    """In nanoseconds since the epoch."""
    size: int
    """An estimate of the bytes that it and its conversation take, KV apart."""
    instructions: bool
    """Whether its conversation's first message came from `instructions`."""
    document: msgspec.Raw


class ResponseStore:
    """With a runtime that has a store, each is also a file there.

    The file is written after its conversation and removed before it. So a kill can leave only conversations
    that no id leads to, and `load` erases those.
    """

    def __init__(self, rt: Runtime, limit: int) -> None:
        self._rt, self._limit, store = rt, limit, rt._ctx.settings.store
        self._folder = None if store is None else checked_path(store).absolute() / FOLDER
        self._lock = threading.Lock()
        self._kept: dict[str, Kept] = {}
        """Oldest first."""
        self._counts, self._sizes = Counter[str](), Counter[str]()
        """By tenant."""
        self._orphans: list[str] = []
        if self._folder is not None:
            self._load(self._folder)

    def __len__(self) -> int:
        return len(self._kept)

    def get(self, tenant: str, name: str, param: str | None = None) -> Kept:
        """Another tenant's response is as absent as one that never was."""
        kept = self._kept.get(name)
        return kept if kept is not None and kept.tenant == tenant else not_found(name, param)

    async def conversation(self, name: str, param: str) -> Conversation:
        async def missing() -> NoReturn:
            not_found(name, param)

        return Conversation.of(await lifecycle.open_named(self._rt._ctx, name, None, missing))

    async def add(self, tenant: str, chat: Conversation, document: dict[str, Any], request_size: int) -> None:
        """Once begun, it is finished even if the client leaves."""
        data = msgspec.json.encode(document)
        size = len(data) + request_size + _BYTES_PER_TOKEN * chat.stats().tokens
        kept = Kept(tenant, time.time_ns(), size, bool(document["instructions"]), msgspec.Raw(data))
        with anyio.CancelScope(shield=True):
            if self._folder is not None:
                await self._rt._ctx.files.run(partial(_write, self._folder, chat.name, kept))
            self._remember(chat.name, kept)
            await self._evict()

    async def delete(self, name: str) -> None:
        with anyio.CancelScope(shield=True):
            if self._folder is not None:
                await self._rt._ctx.files.run(partial(_remove, self._folder, name))
            self._forget(name)
            await self._rt.delete(name)

    async def _evict(self) -> None:
        while (name := self._next_to_go()) is not None:
            try:
                await self.delete(name)
            except StoreError as error:  # It is not this request's failure, and a restart tries again.
                logger.warning("An old response was not erased: %s", error)

    def _next_to_go(self) -> str | None:
        """The oldest of the tenant that has the most, so that no key can crowd out another."""
        with self._lock:
            if self._orphans:
                return self._orphans.pop()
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

    def _remember(self, name: str, kept: Kept) -> None:
        with self._lock:
            self._kept[name] = kept
            self._counts[kept.tenant] += 1
            self._sizes[kept.tenant] += kept.size

    def _forget(self, name: str) -> None:
        with self._lock:
            if (kept := self._kept.pop(name, None)) is not None:
                self._counts[kept.tenant] -= 1
                self._sizes[kept.tenant] -= kept.size

    def _load(self, folder: Path) -> None:
        found = {}
        with reporting(f"read {folder}", StoreError):
            folder.mkdir(0o700, exist_ok=True)
            for unfinished in folder.glob(".*.tmp"):
                unfinished.unlink()
            files = {path.stem: path for path in folder.glob("*.json") if _ID.fullmatch(path.stem)}
            for name, path in files.items():
                try:
                    found[name] = msgspec.json.decode(path.read_bytes(), type=Kept)
                except (msgspec.DecodeError, UnicodeDecodeError) as error:
                    logger.warning("%s is damaged, so that response is not served: %s", path, error)
        for name in sorted(found, key=lambda name: found[name].time):
            self._remember(name, found[name])
        ours = filter(_ID.fullmatch, self._rt.stored())
        self._orphans = [name for name in ours if name not in files and self._rt.get(name) is None]


def not_found(name: str, param: str | None = None) -> NoReturn:
    code = None if param is None else "previous_response_not_found"
    raise ApiError(404, f"There is no response with the id {name!r:.100}.", param=param, code=code)


def _write(folder: Path, name: str, kept: Kept) -> None:
    write_atomically(folder / f"{name}.json", [msgspec.json.encode(kept)])
    sync_folder(folder)


def _remove(folder: Path, name: str) -> None:
    with reporting(f"remove the response {name}", StoreError):
        (folder / f"{name}.json").unlink(missing_ok=True)
