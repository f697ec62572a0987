"""The store's tables, which docs/store.md specifies. Each function works in its caller's transaction.

Nothing is returned, built upon or erased before it has matched its checksum; otherwise `Damaged` is raised.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from sqlite3 import Connection, DatabaseError
from typing import NamedTuple

import msgspec
import xxhash

from kvactors.errors import StoreError
from kvactors.history.tree import History, Splice, TreeNode, ancestry
from kvactors.options import Options
from kvactors.store import cells
from kvactors.store.record import Lineage, Origin, Record, read_history, read_node
from kvactors.store.sqlite import Damaged

VERSION = 2
CLOSED, OPEN = int.from_bytes(b"KVAS"), int.from_bytes(b"KVAO")
"""The database's application id. While it is OPEN, the file may be behind its write-ahead log."""
TABLES = (
    "CREATE TABLE conversations "
    "(id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, serial INTEGER NOT NULL, key BLOB, cell INTEGER)",
    "CREATE TABLE tips (conversation INTEGER, node BLOB, PRIMARY KEY (conversation, node)) WITHOUT ROWID",
    "CREATE INDEX tips_by_node ON tips (node)",
    "CREATE TABLE nodes (id BLOB PRIMARY KEY, parent BLOB, cell INTEGER NOT NULL) WITHOUT ROWID",
    "CREATE INDEX nodes_by_parent ON nodes (parent)",
    "CREATE TABLE cells (id INTEGER PRIMARY KEY, data BLOB NOT NULL)",
    "CREATE TABLE free_cells (size INTEGER, cell INTEGER, PRIMARY KEY (size, cell)) WITHOUT ROWID",
)
SCHEMA = ";".join([f"PRAGMA application_id = {CLOSED}", f"PRAGMA user_version = {VERSION}", *TABLES])
NO_PARENT = bytes(16)
UNKNOWN = "unknown"
"""In place of a model and a tokenizer that a damaged version 1 store no longer names."""
NAMELESS = "(conversations whose names were lost)"
"""Is listed as one damaged conversation, so that such a loss is not silent."""

Fetch = Callable[[bytes], bytes]
"""Gives a node's value by its id: its parent's id, then its encoded splice."""


class Stamp(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Which commit wrote a state, and for which model."""

    serial: int
    """Rises with each commit to the store."""
    time: float
    model: str
    tokenizer: str

    def check(self, origin: Origin) -> None:
        if self.tokenizer not in (origin.tokenizer_fingerprint, UNKNOWN):
            raise StoreError(
                f"The store was made with another tokenizer, that of {self.model}. Load that model."
            )


class Summary(msgspec.Struct, frozen=True, gc=False):
    """The part of a state that a listing needs."""

    name: str
    stamp: Stamp
    lineage: Lineage
    meta: bytes
    """As JSON, which can be searched without decoding it."""
    messages: int
    tokens: int


class State(Summary, frozen=True):
    """A conversation, less its nodes."""

    options: Options
    revision: int
    head: bytes | None
    tips: list[bytes]
    log: Splice

    def record(self, fetch: Fetch) -> Record:
        history, meta = read_tree(fetch, self.head, self.tips, self.log), msgspec.json.decode(self.meta)
        return Record(self.name, history, self.options, self.lineage, meta, self.revision)


class Contents(NamedTuple):
    """The conversations in a database that is to be copied."""

    serials: dict[str, int]
    read: Callable[[str], tuple[Record, Stamp]]

    def incomplete(self, cause: str) -> "Contents":
        """Adds NAMELESS, which stands for whatever `serials` may lack."""

        def read(name: str) -> tuple[Record, Stamp]:
            if name == NAMELESS:
                raise Damaged(cause)
            return self.read(name)

        return Contents(self.serials | {NAMELESS: 0}, read)


def serials(db: Connection) -> dict[str, int]:
    """Returns the serial of each conversation's last commit, oldest conversation first."""
    rows = db.execute("SELECT name, serial FROM conversations ORDER BY id").fetchall()
    return dict(msgspec.convert(rows, list[tuple[str, int]]))


def read_states(db: Connection, names: Sequence[str]) -> dict[str, bytes]:
    """Returns the encoded states of those of `names` whose state is sound."""
    states, marks = {}, ",".join("?" * len(names))
    for name, key, first, content in db.execute(
        "SELECT name, CAST(key AS BLOB), cell, CAST(data AS BLOB) "
        f"FROM conversations JOIN cells ON cells.id = cell WHERE name IN ({marks})",
        names,
    ).fetchall():
        if (cell := cells.parse(content or b"")) and cell[:3] == (key, 0, 0):  # Most states fit in one cell.
            states[name] = cell.data
        else:
            with suppress(Damaged):
                states[name] = cells.read(db, key, first)
    return states


def read(db: Connection, name: str, serial: int) -> Record:
    """Reads a conversation whose last commit is known to be `serial`."""
    _row_of(db, name, serial)
    encoded = read_states(db, [name]).get(name)
    if encoded is None or (state := msgspec.msgpack.decode(encoded, type=State)).name != name:
        raise Damaged("its latest state was lost")
    return state.record(lambda node: cells.read(db, node, _node_cell(db, node)))


def read_tree(fetch: Fetch, head: bytes | None, tips: list[bytes], log: Splice) -> History:
    known: dict[bytes | None, TreeNode] = {}
    for wanted in filter(None, (head, *tips)):
        unread = []
        while wanted != NO_PARENT and wanted not in known:
            value = fetch(wanted)
            unread.append((wanted, value[:16], value[16:]))
            wanted = value[:16]
        for own, parent, encoded in reversed(unread):
            known[own] = read_node(known.get(parent), msgspec.msgpack.decode(encoded, type=Splice), encoded)
    return read_history(known.get(head), log, tuple(known[tip] for tip in tips))


def put(db: Connection, record: Record, stamp: Stamp, sound: set[bytes]) -> None:
    """Writes only the nodes that no conversation has yet, and erases those that none can reach any more.

    `sound` collects the nodes that this transaction has found whole, so that many forks check them once.
    """
    name, history = record.name, record.history
    head, tips = history.head, history.tips
    state = State(
        name=name,
        stamp=stamp,
        lineage=record.lineage,
        meta=msgspec.json.encode(record.meta),
        messages=head.depth if head else 0,
        tokens=len(history.log.tokens),
        options=record.options,
        revision=record.revision,
        head=head.id if head else None,
        tips=[tip.id for tip in tips],
        log=history.splice,
    )
    conversation = _erase_state(db, name)
    key = state_key(value := msgspec.msgpack.encode(state))
    added = db.execute(
        "INSERT INTO conversations (name, serial, key, cell) VALUES (?1, ?2, ?3, ?4) "
        "ON CONFLICT (name) DO UPDATE SET serial = ?2, key = ?3, cell = ?4",
        (name, stamp.serial, key, cells.write(db, key, value)),
    )
    _set_tips(db, conversation or added.lastrowid or 0, filter(None, (head, *tips)), sound)


def put_lost(db: Connection, name: str, serial: int) -> None:
    """Keeps the name of a conversation that cannot be read, so that opening it raises."""
    db.execute("INSERT INTO conversations (name, serial) VALUES (?, ?)", (name, serial))


def delete(db: Connection, name: str, serial: int, sound: set[bytes]) -> None:
    conversation = _row_of(db, name, serial)
    _erase_state(db, name)
    _set_tips(db, conversation, (), sound)
    db.execute("DELETE FROM conversations WHERE id = ?", (conversation,))


def state_key(value: bytes) -> bytes:
    return xxhash.xxh3_128_digest(value)


def node_value(node: TreeNode) -> bytes:
    return (node.parent.id if node.parent else NO_PARENT) + node.encoded()


def _row_of(db: Connection, name: str, serial: int) -> int:
    """Returns the id of a conversation's row. SQLite gives an old row if its log is damaged while open."""
    row = db.execute("SELECT id FROM conversations WHERE name = ? AND serial = ?", (name, serial)).fetchone()
    if row is None:
        raise DatabaseError("it lacks commits that were acknowledged")
    return int(row[0])


def _erase_state(db: Connection, name: str) -> int | None:
    """Returns the id of the conversation's row, if it has one."""
    rows = db.execute("SELECT id, CAST(key AS BLOB), cell FROM conversations WHERE name = ?", (name,))
    conversation, key, first = rows.fetchone() or (None, b"", None)
    if first is not None:
        cells.erase(db, key, first)
    return conversation


def _node_cell(db: Connection, node: bytes) -> int:
    row = db.execute("SELECT cell FROM nodes WHERE id = ?", (node,)).fetchone()
    return row[0] if row else 0


def _reaches(db: Connection, conversation: int, node: bytes) -> bool:
    """Whether a tip of the conversation lies just below `node`, as after a rewind or a regenerate."""
    found = db.execute(
        "WITH RECURSIVE below (id) AS "
        "(SELECT ? UNION ALL SELECT nodes.id FROM below JOIN nodes ON parent = below.id LIMIT 64) "
        "SELECT 1 FROM below CROSS JOIN tips ON node = id AND conversation = ?",
        (node, conversation),
    )
    return bool(found.fetchall())


def _set_tips(db: Connection, conversation: int, ends: Iterable[TreeNode], sound: set[bytes]) -> None:
    tips = {tip.id: tip for tip in ends}
    before = {node for (node,) in db.execute("SELECT node FROM tips WHERE conversation = ?", (conversation,))}
    for added in tips.keys() - before:
        may_rejoin = bool(before)  # Whether the first stored node may lie on one of its earlier paths.
        for node in ancestry(tips[added]):
            if node.id in before or node.id in sound:
                break
            if cell := _node_cell(db, node.id):  # Another conversation wrote it, maybe long ago.
                if may_rejoin and _reaches(db, conversation, node.id):
                    break
                may_rejoin = False
                cells.read(db, node.id, cell)
            else:
                cell = cells.write(db, node.id, node_value(node))
                parent = node.parent.id if node.parent else None
                db.execute("INSERT INTO nodes VALUES (?, ?, ?)", (node.id, parent, cell))
            sound.add(node.id)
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
            cells.erase(db, left, unreached[1])
            db.execute("DELETE FROM nodes WHERE id = ?", (left,))
            sound.discard(left)
            left = unreached[0]
