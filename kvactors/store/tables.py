"""The store's tables, which docs/store.md specifies. Each function works in its caller's transaction."""

from sqlite3 import Connection
from typing import Any

import msgspec
import xxhash

from kvactors.history.tree import Splice, TreeNode, ancestry, node_id
from kvactors.options import Options
from kvactors.store.record import Lineage, Record, read_history, read_node

APPLICATION_ID, VERSION = int.from_bytes(b"KVAS"), 1
SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};
CREATE TABLE origin (model TEXT NOT NULL, tokenizer TEXT NOT NULL);
CREATE TABLE conversations (
    id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, cell INTEGER NOT NULL, checksum BLOB NOT NULL
);
CREATE TABLE tips (conversation INTEGER, node BLOB, PRIMARY KEY (conversation, node)) WITHOUT ROWID;
CREATE INDEX tips_by_node ON tips (node);
CREATE TABLE nodes (id BLOB PRIMARY KEY, parent BLOB, cell INTEGER NOT NULL) WITHOUT ROWID;
CREATE INDEX nodes_by_parent ON nodes (parent);
CREATE TABLE cells (id INTEGER PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE free_cells (size INTEGER, cell INTEGER, PRIMARY KEY (size, cell)) WITHOUT ROWID
"""
_LENGTH_BYTES = 4


class State(msgspec.Struct, frozen=True):
    """A conversation, less its nodes."""

    options: Options
    lineage: Lineage
    head: bytes | None
    tips: list[bytes]
    log: Splice
    meta: dict[str, Any] = {}
    revision: int = 0


def contains(db: Connection, name: str) -> bool:
    return _row(db, name) is not None


def names(db: Connection) -> list[str]:
    return [name for (name,) in db.execute("SELECT name FROM conversations ORDER BY id")]


def highest_id(db: Connection) -> int:
    return db.execute("SELECT max(id) FROM conversations").fetchone()[0] or 0


def read(db: Connection, name: str) -> Record | None:
    """Raises ValueError if it is damaged."""
    if (row := _row(db, name)) is None:
        return None
    if _checksum(name, data := _read_cell(db, row[1])) != row[2]:
        raise ValueError("it is damaged: its checksum does not match")
    state, known = msgspec.msgpack.decode(data, type=State), dict[bytes, TreeNode]()
    head = None if state.head is None else _read_path(db, state.head, known)
    tips = tuple(_read_path(db, tip, known) for tip in state.tips)
    history = read_history(head, state.log, tips)
    return Record(name, history, state.options, state.lineage, state.meta, state.revision)


def put(db: Connection, record: Record) -> None:
    """Writes only the nodes that no conversation has yet, and erases those that none can reach any more."""
    name, history = record.name, record.history
    head, tips = history.head, history.tips
    state = State(
        record.options,
        record.lineage,
        head.id if head else None,
        [t.id for t in tips],
        history.splice,
        record.meta,
        record.revision,
    )
    data = msgspec.msgpack.encode(state)
    if (row := _row(db, name)) is not None:
        _free_cell(db, row[1])
    db.execute(
        "INSERT INTO conversations (name, cell, checksum) VALUES (?1, ?2, ?3) "
        "ON CONFLICT (name) DO UPDATE SET cell = ?2, checksum = ?3",
        (name, _new_cell(db, data), _checksum(name, data)),
    )
    row = row or _row(db, name)
    assert row is not None
    _set_tips(db, row[0], {tip.id: tip for tip in (head, *tips) if tip is not None})


def delete(db: Connection, name: str) -> None:
    if (row := _row(db, name)) is not None:
        _set_tips(db, row[0], {})
        _free_cell(db, row[1])
        db.execute("DELETE FROM conversations WHERE id = ?", row[:1])


def _row(db: Connection, name: str) -> tuple[int, int, bytes] | None:
    found = db.execute("SELECT id, cell, checksum FROM conversations WHERE name = ?", (name,)).fetchall()
    return found[0] if found else None


def _checksum(name: str, data: bytes) -> bytes:
    return xxhash.xxh3_128_digest(name.encode() + data)


def _read_path(db: Connection, tip: bytes, known: dict[bytes, TreeNode]) -> TreeNode:
    unread = []
    wanted: bytes | None = tip
    while wanted is not None and wanted not in known:
        row = db.execute("SELECT parent, cell FROM nodes WHERE id = ?", (wanted,)).fetchone()
        if (
            not row
            or not isinstance(row[0], bytes | None)
            or node_id(row[0], data := _read_cell(db, row[1])) != wanted
        ):
            raise ValueError("it is damaged: a message is missing or does not match its digest")
        unread.append((wanted, row[0], data))
        wanted = row[0]
    for own, parent, data in reversed(unread):
        known[own] = read_node(
            known[parent] if parent else None, msgspec.msgpack.decode(data, type=Splice), data
        )
    return known[tip]


def _set_tips(db: Connection, conversation: int, tips: dict[bytes, TreeNode]) -> None:
    before = {node for (node,) in db.execute("SELECT node FROM tips WHERE conversation = ?", (conversation,))}
    for added in tips.keys() - before:
        for node in ancestry(tips[added]):
            if db.execute("SELECT 1 FROM nodes WHERE id = ?", (node.id,)).fetchone():
                break
            parent, cell = node.parent.id if node.parent else None, _new_cell(db, node.encoded())
            db.execute("INSERT INTO nodes VALUES (?, ?, ?)", (node.id, parent, cell))
        db.execute("INSERT INTO tips VALUES (?, ?)", (conversation, added))
    for left in before - tips.keys():
        db.execute("DELETE FROM tips WHERE conversation = ? AND node = ?", (conversation, left))
        while left is not None and (
            unreached := db.execute(
                "SELECT parent, cell FROM nodes WHERE id = ?1 "
                "AND NOT EXISTS (SELECT 1 FROM nodes WHERE parent = ?1) "
                "AND NOT EXISTS (SELECT 1 FROM tips WHERE node = ?1)",
                (left,),
            ).fetchone()
        ):
            _free_cell(db, unreached[1])
            db.execute("DELETE FROM nodes WHERE id = ?", (left,))
            left = unreached[0]


# All text lives in cells: rows that are only appended or overwritten in place. Deleting or resizing a row
# makes SQLite move its neighbours, and that now and then leaves a copy which secure_delete never erases.


def _new_cell(db: Connection, data: bytes) -> int:
    content = len(data).to_bytes(_LENGTH_BYTES, "little") + data
    step = max(64, 1 << max(0, len(content).bit_length() - 3))  # Few sizes, so that free cells get reused.
    content += bytes(-len(content) % step)
    free = db.execute("SELECT cell FROM free_cells WHERE size = ? LIMIT 1", (len(content),)).fetchone()
    if free is None:
        return db.execute("INSERT INTO cells (data) VALUES (?)", (content,)).lastrowid or 0
    db.execute("DELETE FROM free_cells WHERE size = ? AND cell = ?", (len(content), free[0]))
    with db.blobopen("cells", "data", free[0]) as blob:
        blob.write(content)
    return int(free[0])


def _free_cell(db: Connection, cell: int) -> None:
    with db.blobopen("cells", "data", cell) as blob:
        blob.write(bytes(size := len(blob)))
    db.execute("INSERT INTO free_cells VALUES (?, ?)", (size, cell))


def _read_cell(db: Connection, cell: int) -> bytes:
    row = db.execute("SELECT CAST(data AS BLOB) FROM cells WHERE id = ?", (cell,)).fetchone()
    content: bytes = row[0] if row and row[0] else b""
    return content[_LENGTH_BYTES:][: int.from_bytes(content[:_LENGTH_BYTES], "little")]
