"""The snapshot file. docs/snapshots.md specifies it."""

import os
import struct
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash

from kvactors.errors import SnapshotError
from kvactors.kvcache.base import KvImage
from kvactors.options import Options
from kvactors.store.record import NO_LINEAGE, Lineage, Record, read_history, read_node
from kvactors.text.history import History, Natural, Splice, TreeNode
from kvactors.text.transcript import Transcript

MAGIC = b"KVACTORS"
VERSION = 2
MAX_HEADER_BYTES = 2**30
_PREAMBLE = struct.Struct("<8sIQQ")
_CHECKSUM_BYTES = 16


class Origin(NamedTuple):
    """The model that a conversation was held with."""

    model: str
    model_fingerprint: str
    tokenizer_fingerprint: str


class Tree(msgspec.Struct, frozen=True):
    """A node is referred to by its place in `nodes`, counted from 1. The number 0 means none."""

    nodes: list[tuple[Natural, Splice]]
    """Each with its parent, which comes before it."""
    head: Natural
    tips: list[Natural]
    kept: Natural
    dropped: Natural

    @classmethod
    def of(cls, history: History) -> "Tree":
        nodes = history.nodes()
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
    tree: Tree | None = None
    """Version 1 has none: its transcript is the only path."""
    lineage: Lineage = NO_LINEAGE


class Snapshot(NamedTuple):
    header: Header
    record: Record
    image: KvImage | None


def write(path: Path, origin: Origin, record: Record, image: KvImage | None) -> None:
    header = Header(
        **origin._asdict(),
        name=record.name,
        options=record.options,
        transcript=record.history.log,
        tree=Tree.of(record.history),
        lineage=record.lineage,
    )
    if image is not None and image.tokens != list(header.transcript.tokens[: image.length]):
        image = None  # The file stores no tokens for the KV but the transcript's.
    if image is not None:
        header = msgspec.structs.replace(header, kv_layout=image.layout, kv_length=image.length)
    encoded = msgspec.msgpack.encode(header)
    if len(encoded) > MAX_HEADER_BYTES:
        raise SnapshotError(f"Cannot write {path}: its log takes more than {MAX_HEADER_BYTES} bytes.")
    data = b"" if image is None else image.data.data
    start = _PREAMBLE.pack(MAGIC, VERSION, len(encoded), len(data)) + encoded
    write_atomically(path, [start, data, _checksum(start, data)])


def write_atomically(path: Path, parts: Sequence[bytes | memoryview]) -> None:
    """Whatever happens, `path` is the earlier file or the whole new one."""
    temporary = None
    try:
        handle, temporary = tempfile.mkstemp(prefix=".kva-", suffix=".tmp", dir=path.parent)
        with os.fdopen(handle, "wb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        Path(temporary).replace(path)
    except (OSError, ValueError) as error:
        raise SnapshotError(f"Cannot write {path}: {getattr(error, 'strerror', None) or error}.") from None
    finally:
        if temporary is not None:
            Path(temporary).unlink(missing_ok=True)


def read(path: Path) -> Snapshot:
    try:
        with path.open("rb") as file:
            preamble = file.read(_PREAMBLE.size)
            header_size, data_size = _sizes(path, preamble, os.fstat(file.fileno()).st_size)
            encoded = file.read(header_size)
            # Mapped, since reading the KV into fresh memory takes longer than all the rest of a load.
            rest = np.asarray(np.memmap(file, np.uint8, "c", offset=_PREAMBLE.size + header_size))
            data, stored = rest[:data_size], rest[data_size:].tobytes()
    except (OSError, ValueError, MemoryError) as error:
        raise SnapshotError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    if _checksum(preamble + encoded, data.data) != stored:
        raise SnapshotError(f"{path} is damaged: its checksum does not match its content.")
    try:
        header = msgspec.msgpack.decode(encoded, type=Header)
        log = header.transcript
        history = (header.tree or Tree.of(History().advanced(log))).history(log)
        if history.log.tokens != log.tokens or header.kv_length > len(log.tokens):
            raise ValueError("its messages or KV do not fit its tokens")
    except (msgspec.DecodeError, ValueError, IndexError, RecursionError) as error:
        raise SnapshotError(f"{path} has an invalid header: {error}") from None
    tokens = list(log.tokens[: header.kv_length])
    record = Record(header.name, history, header.options, header.lineage)
    return Snapshot(header, record, KvImage(header.kv_layout, tokens, data) if tokens else None)


def _checksum(start: bytes, data: bytes | memoryview) -> bytes:
    checksum = xxhash.xxh3_128(start)
    checksum.update(data)
    return checksum.digest()


def _sizes(path: Path, preamble: bytes, file_size: int) -> tuple[int, int]:
    """The header's and the KV's sizes, checked against the file before anything is allocated."""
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
    return header_size, data_size
