"""The snapshot file. docs/snapshots.md specifies it."""

import os
import struct
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash

from kvactors.errors import SnapshotError
from kvactors.history.transcript import Transcript
from kvactors.history.tree import History, Natural, Splice, TreeNode
from kvactors.kvcache.base import Bytes, CacheKey, KvImage
from kvactors.options import Options
from kvactors.store import blocks, migration
from kvactors.store.files import Data, reporting, sync_folder, write_atomically
from kvactors.store.record import NO_LINEAGE, Lineage, Origin, Record, read_history, read_node

MAGIC = b"KVACTORS"
VERSION = 3
MAX_HEADER_BYTES = 2**30
_PREAMBLE = struct.Struct("<8sIQQ")
_CHECKSUM_BYTES = 16


class Tree(msgspec.Struct, frozen=True):
    """A node is referred to by its place in `nodes`, counted from 1. The number 0 means none."""

    nodes: list[tuple[Natural, Splice]]
    """Each node's parent, which comes before it, and its splice."""
    head: Natural
    tips: list[Natural]
    kept: Natural
    dropped: Natural

    @classmethod
    def of(cls, history: History) -> "Tree":
        nodes = list(dict.fromkeys([*history.nodes(), *history.tips]))  # A tip may be a bookmark.
        number = {node: place for place, node in enumerate([None, *nodes])}
        listed = [(number[node.parent], node.splice) for node in nodes]
        tips = [number[tip] for tip in history.tips]
        return cls(listed, number[history.head], tips, history.kept, history.dropped)

    def history(self, log: Transcript) -> History:
        nodes: list[TreeNode | None] = [None]
        for parent, splice in self.nodes:
            nodes.append(read_node(nodes[parent], splice))
        tips = tuple(filter(None, (nodes[tip] for tip in self.tips)))
        return read_history(nodes[self.head], Splice.of(log, self.kept, len(log.entries), self.dropped), tips)


class Header(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    model: str
    model_fingerprint: str
    tokenizer_fingerprint: str
    options: Options
    transcript: Transcript
    kv_layout: str = ""
    kv_length: Natural = 0
    kv_blocks: tuple[blocks.Digest, ...] = ()
    """In a checkpoint, the files beside this one that hold its KV."""
    tree: Tree | None = None
    """A version 1 file has no tree: its transcript is the only path."""
    lineage: Lineage = NO_LINEAGE
    meta: dict[str, Any] = {}
    revision: int = 0


class Snapshot(NamedTuple):
    header: Header
    record: Record
    image: KvImage | None


def write(path: Path, origin: Origin, record: Record, image: KvImage | None) -> None:
    write_atomically(path, encode(origin, record, matching(image, record)))
    with suppress(OSError):  # Some folders can be written to, but not opened.
        sync_folder(path.parent)


def matching(image: KvImage | None, record: Record) -> KvImage | None:
    """Returns `image` if a snapshot can hold it: if it has the log's first tokens and the options' salt."""
    if image is None or image.cache_key.salt != (record.options.cache_salt or ""):
        return None
    return image if image.tokens == list(record.history.log.tokens[: image.length]) else None


def encode(
    origin: Origin, record: Record, image: KvImage | None, kv_blocks: Sequence[str] = ()
) -> list[Data]:
    """Returns a file's parts, the last being its checksum. `kv_blocks` take the place of the KV."""
    header = Header(
        **origin._asdict(),
        name=record.name,
        options=record.options,
        transcript=record.history.log,
        tree=Tree.of(record.history),
        lineage=record.lineage,
        meta=record.meta,
        revision=record.revision,
        kv_layout=image.layout if image else "",
        kv_length=image.length if image else 0,
        kv_blocks=tuple(kv_blocks),
    )
    encoded = msgspec.msgpack.encode(header)
    if len(encoded) > MAX_HEADER_BYTES:
        raise SnapshotError(f"Cannot save {record.name}: its log takes more than {MAX_HEADER_BYTES} bytes.")
    data = b"" if image is None or kv_blocks else image.data.data
    start = _PREAMBLE.pack(MAGIC, VERSION, len(encoded), len(data)) + encoded
    return [start, data, _checksum(start, data)]


def read(path: Path, *, kv: bool = True) -> Snapshot:
    with reporting(f"read {path}"), path.open("rb") as file:
        preamble = file.read(_PREAMBLE.size)
        version, header_size, data_size = _sizes(path, preamble, os.fstat(file.fileno()).st_size)
        encoded = file.read(header_size)
        # The KV is mapped, since reading it into fresh memory takes longer than the rest of a load.
        rest = np.asarray(np.memmap(file, np.uint8, "c", offset=_PREAMBLE.size + header_size))
        data, stored = rest[:data_size], rest[data_size:].tobytes()
    if _checksum(preamble + encoded, data.data) != stored:
        raise SnapshotError(f"{path} is damaged: its checksum does not match its content.")
    try:
        header = msgspec.msgpack.decode(encoded, type=Header)
        log = header.transcript
        history = (header.tree or Tree.of(History().advanced(log))).history(log)
        if history.log.tokens != log.tokens or header.kv_length > len(log.tokens):
            raise ValueError("its messages or KV do not fit its tokens")
        history = history if version == VERSION else migration.upgraded(history)
    except (msgspec.DecodeError, ValueError, IndexError, RecursionError) as error:
        raise SnapshotError(f"{path} has an invalid header: {error}") from None
    record = Record(header.name, history, header.options, header.lineage, header.meta, header.revision)
    return Snapshot(header, record, _image(path, header, data) if kv and header.kv_length else None)


def _image(path: Path, header: Header, inline: Bytes) -> KvImage | None:
    data = blocks.read(path.parent, header.kv_blocks) if header.kv_blocks else inline
    tokens = list(header.transcript.tokens[: header.kv_length])
    key = CacheKey(header.options.cache_salt or "")
    return None if data is None else KvImage(header.kv_layout, tokens, data, key)


def _checksum(start: bytes, data: Data) -> bytes:
    checksum = xxhash.xxh3_128(start)
    checksum.update(data)
    return checksum.digest()


def _sizes(path: Path, preamble: bytes, file_size: int) -> tuple[int, int, int]:
    """Returns the version, and the sizes of the header and the KV, once they are known to fit the file."""
    if not MAGIC.startswith(preamble[: len(MAGIC)]):
        raise SnapshotError(f"{path} is not a kvactors snapshot, or its first bytes are damaged.")
    if len(preamble) < _PREAMBLE.size:
        raise SnapshotError(f"{path} is cut short: it has only {file_size} bytes.")
    _, version, header_size, data_size = _PREAMBLE.unpack(preamble)
    if not 1 <= version <= VERSION:
        raise SnapshotError(
            f"{path} has format version {version}, not 1 to {VERSION}. "
            "It is damaged, or needs a newer kvactors."
        )
    expected = _PREAMBLE.size + header_size + data_size + _CHECKSUM_BYTES
    if expected != file_size:
        problem = "is cut short or damaged" if file_size < expected else "is damaged"
        raise SnapshotError(f"{path} {problem}: it should have {expected} bytes, but has {file_size}.")
    if header_size > MAX_HEADER_BYTES:
        raise SnapshotError(f"{path} has a header of {header_size} bytes; the limit is {MAX_HEADER_BYTES}.")
    return version, header_size, data_size
