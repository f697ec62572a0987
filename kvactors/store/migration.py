"""Reading what earlier releases wrote. Nothing outside this module knows their shapes."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import xxhash
from msgspec.structs import replace

from kvactors._base.chat_messages import clean_messages
from kvactors.errors import InvalidRequest
from kvactors.history.transcript import Entry
from kvactors.history.tree import History, Splice, TreeNode, node_id
from kvactors.options import Options
from kvactors.store import cells, sqlite, tables
from kvactors.store.record import Lineage, Record, read_history
from kvactors.store.sqlite import Damaged

RESPONSES, KV = "responses", "kv-cache-1"
"""The folders of a version 1 store."""
_NAMELESS = "(conversations whose names were lost)"
"""Is listed as one damaged conversation, so that such a loss is not silent."""
_RESPONSE_ID = re.compile("resp_[0-9a-f]{48}")


class _State(msgspec.Struct):
    options: Options
    lineage: Lineage
    head: bytes | None
    tips: list[bytes]
    log: Splice


class _Response(msgspec.Struct):
    tenant: str
    time: int
    size: int
    instructions: bool
    document: msgspec.Raw


def upgraded(history: History) -> History:
    """Returns `history` with its tool calls in today's shape. The first release kept any shape."""
    copies: dict[TreeNode | None, TreeNode] = {}
    for node in history.nodes():
        parent, splice = copies.get(node.parent), _upgraded_splice(node.splice)
        copies[node] = node if parent is node.parent and splice == node.splice else TreeNode(parent, splice)
    tips = tuple(copies[tip] for tip in history.tips)
    return read_history(copies.get(history.head), _upgraded_splice(history.splice), tips)


def _upgraded_splice(splice: Splice) -> Splice:
    return replace(splice, entries=tuple(map(_upgraded_entry, splice.entries)))


def _upgraded_entry(entry: Entry) -> Entry:
    """Calls that cannot be understood stay in the message, under a key that nothing acts upon."""
    if not entry.fields or "tool_calls" not in entry.fields:
        return entry
    fields = dict(entry.fields)
    calls = fields.pop("tool_calls")
    try:
        cleaned = clean_messages([{"role": entry.role, "content": "", "tool_calls": calls}])[0]
        fields |= {"tool_calls": cleaned["tool_calls"]} if calls else {}
    except (InvalidRequest, KeyError):
        fields["unread_tool_calls"] = calls
    return entry if fields == entry.fields else replace(entry, fields=fields or None)


@contextmanager
def version_1_store(path: Path) -> Iterator[tables.Contents]:
    """The conversations of a version 1 database. Each of the server's responses becomes `meta`."""
    responses, time = path.with_name(RESPONSES), path.stat().st_mtime
    with sqlite.read_only(path) as db:
        db.execute("PRAGMA writable_schema = ON")  # Only so does SQLite read a file that is cut short.
        listed, origin = _listing(db), (tables.UNKNOWN, tables.UNKNOWN)
        with suppress(ValueError), sqlite.noticing_damage():
            origin = db.execute("SELECT model, tokenizer FROM origin").fetchone() or origin

        def read(name: str) -> tuple[Record, tables.Stamp]:
            record = _read_conversation(db, name, listed[name])
            if served and _RESPONSE_ID.fullmatch(name):
                response = msgspec.json.decode((responses / f"{name}.json").read_bytes(), type=_Response)
                meta = msgspec.structs.asdict(response) | {"document": bytes(response.document).decode()}
                record = replace(record, meta={"response": meta})
            return record, tables.Stamp(1, time, *origin)

        def abandoned(name: str) -> bool:
            """Whether the server was killed between storing a conversation and storing its response."""
            return served and bool(_RESPONSE_ID.fullmatch(name)) and not (responses / f"{name}.json").exists()

        served = responses.is_dir()
        yield tables.Contents({name: 1 for name in listed if not abandoned(name)}, read)


def _listing(db: sqlite3.Connection) -> dict[str, int]:
    """Each name's row, oldest first. The table and its index are read from both ends, up to any damage."""
    rows, whole = dict[str, int](), False
    for order in ("id", "id DESC", "name", "name DESC"):
        with suppress(ValueError), sqlite.noticing_damage():
            for name, row in db.execute(f"SELECT name, id FROM conversations ORDER BY {order}"):
                if isinstance(name, str) and isinstance(row, int):
                    rows.setdefault(name, row)
            whole = True
    if not whole and not rows:
        raise Damaged("its list of conversations cannot be read")
    return dict(sorted(rows.items(), key=lambda item: item[1])) | ({} if whole else {_NAMELESS: 0})


def _read_conversation(db: sqlite3.Connection, name: str, number: int) -> Record:
    def read_cell(number: int) -> bytes:
        content = cells.content(db, number)
        return content[4:][: int.from_bytes(content[:4], "little")]

    def fetch(node: bytes) -> bytes:
        row = db.execute("SELECT CAST(parent AS BLOB), cell FROM nodes WHERE id = ?", (node,)).fetchone()
        if not row or node_id(row[0], data := read_cell(row[1])) != node:
            raise Damaged("a message is missing or does not match its digest")
        return bytes(row[0] or tables.NO_PARENT) + data

    row = db.execute("SELECT cell, CAST(checksum AS BLOB) FROM conversations WHERE id = ?", (number,))
    cell, checksum = row.fetchone() or (0, b"")
    if xxhash.xxh3_128_digest(name.encode() + (data := read_cell(cell))) != checksum:
        raise Damaged("its checksum does not match")
    state = msgspec.msgpack.decode(data, type=_State)
    history = tables.read_tree(fetch, state.head, state.tips, state.log)
    return Record(name, upgraded(history), state.options, state.lineage)
