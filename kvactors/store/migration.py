"""Reading what earlier releases wrote. Nothing outside this module knows their shapes."""

import re
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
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
_PAGE = 4096
_TABLES = (
    "CREATE TABLE origin (model TEXT NOT NULL, tokenizer TEXT NOT NULL)",
    "CREATE TABLE conversations (\n"
    "    id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, cell INTEGER NOT NULL, checksum BLOB NOT NULL\n)",
    *tables.TABLES[1:],
)
"""Version 1's schema, in the order that gave each table its root page."""
_UNREADABLE = (
    "conversations.db is missing, or holds nothing that this release can read. "
    "Put it back, or remove the folder to start anew"
)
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
def version_1_store(path: Path, scratch: Path, *, certain: bool) -> Iterator[tables.Contents]:
    """Gives the conversations of a version 1 database. Each of the server's responses becomes `meta`.

    Unless its header makes that format `certain`, a sound conversation has to prove it.
    """
    if not path.exists():
        raise Damaged(_UNREADABLE)
    responses, time = path.with_name(RESPONSES), path.stat().st_mtime
    with sqlite.read_only(path) if certain and _is_sound(path) else _mended(path, scratch) as db:
        (listed, whole), origin = _listing(db), (tables.UNKNOWN, tables.UNKNOWN)
        recognised = certain and (listed or whole)
        if not recognised and not any(_is_readable(db, name, number) for name, number in listed.items()):
            raise Damaged(_UNREADABLE)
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
        contents = tables.Contents({name: 1 for name in listed if not abandoned(name)}, read)
        yield contents if whole else contents.incomplete("a part of its list of conversations cannot be read")


def _is_sound(path: Path) -> bool:
    with suppress(ValueError), sqlite.noticing_damage(), sqlite.read_only(path) as db:
        sqlite.check(db, _TABLES)
        return True
    return False


@contextmanager
def _mended(path: Path, scratch: Path) -> Iterator[sqlite3.Connection]:
    """Opens a copy of a damaged database that has a new first page, which holds only the schema."""
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(0o700)
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, scratch)
        with closing(sqlite3.connect(copy := scratch / path.name)) as db:
            db.executescript(f"PRAGMA page_size = {_PAGE}; BEGIN; {';'.join(_TABLES)}; COMMIT")
        empty = copy.read_bytes()
        with shutil.copyfile(path, copy).open("r+b") as file:
            # SQLite reads a file that is cut short if its header has no page count and its root pages exist.
            file.write(empty[:28] + bytes(4) + empty[32:_PAGE])
            file.truncate(max(len(empty), path.stat().st_size))
        with suppress(FileNotFoundError):
            shutil.copyfile(f"{path}-wal", f"{copy}-wal")
        yield stack.enter_context(sqlite.read_only(copy))


def _listing(db: sqlite3.Connection) -> tuple[dict[str, int], bool]:
    """Returns each name's row, oldest first, and whether they are all.

    The table and its index are read from both ends, up to any damage.
    """
    rows, whole = dict[str, int](), False

    def keep(name: object, number: object) -> None:
        if not isinstance(name, str) or not isinstance(number, int):
            raise Damaged("a row has lost its name")
        rows.setdefault(name, number)

    # A cursor reads ahead, and so would drop the last row before the damage.
    db.create_function("keep", 2, keep)
    for order in ("id", "id DESC", "name", "name DESC"):
        with suppress(ValueError), sqlite.noticing_damage():
            db.execute(f"SELECT keep(name, id) FROM conversations ORDER BY {order}").fetchall()
            whole = True
    return {name: rows[name] for name in sorted(rows, key=rows.__getitem__)}, whole


def _is_readable(db: sqlite3.Connection, name: str, number: int) -> bool:
    with suppress(ValueError), sqlite.noticing_damage():
        _read_conversation(db, name, number)
        return True
    return False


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
