"""Runs the builder into the cache, and reads the record that it leaves beside a graph."""

from pathlib import Path
from typing import Any

import msgspec

from kvactors.models import ir
from kvactors.models.cache import cached
from kvactors.models.families import read_decoder
from kvactors.models.files import BUILT, checkpoint_files, damaged, digest, read_json, stamp
from kvactors.models.hf_config import choose_context
from kvactors.models.hub import Source
from kvactors.models.model import Built

GRAPH_VERSION = 9
"""Raise this with any change to what the builder writes, so that cached graphs are rebuilt."""


class _Record(msgspec.Struct):
    version: int
    config: dict[str, Any]
    max_context: int | None
    tied: bool
    """Whether the head is the embedding, which the config alone does not settle."""
    spec: str
    """A digest of the spec that the graph was built from."""
    weights: str
    fingerprint: str
    origin: str


def build(source: Source, config: dict[str, Any], weights: str, max_context: int | None) -> Path:
    """Returns the cached folder with the IR of a model of one of the families."""
    decoder = read_decoder(source.name, config, max_context)
    choose_context(source.name, decoder.limit, max_context)  # Refused before minutes of conversion.
    paths = checkpoint_files(source.folder)
    # Longrope has two sets of frequencies, and a graph for each is worth keeping.
    identity = [str(source.folder), weights, *(rope.frequencies for rope in decoder.ropes)]

    def write(folder: Path) -> None:
        # A warm start needs none of the builder.
        from kvactors.models.checkpoint import Checkpoint
        from kvactors.models.graph import write_graph

        checkpoint, embedding = Checkpoint(paths), decoder.embedding
        tied = decoder.tied and checkpoint.tie(
            f"{embedding.name}.weight", (embedding.rows, embedding.columns)
        )
        spec = decoder if tied else decoder.untied()
        write_graph(spec, checkpoint, weights, folder)
        record = _Record(
            version=GRAPH_VERSION,
            config=config,
            max_context=max_context,
            tied=tied,
            spec=digest(repr(spec)),
            weights=weights,
            fingerprint=ir.graph_digest(ir.read_ir(folder)),
            origin=digest(identity),
        )
        (folder / BUILT).write_bytes(msgspec.json.encode(record))

    return cached(f"{source.name}-{weights}", identity, [GRAPH_VERSION, repr(decoder), stamp(paths)], write)


def read_built(folder: Path) -> Built | None:
    """None unless this version of kvactors would write the same graph, as only then does its spec fit."""
    found = read_json(folder / BUILT, optional=True)
    if found.get("version") != GRAPH_VERSION:
        return None
    try:
        record = msgspec.convert(found, _Record)
    except msgspec.ValidationError as error:
        raise damaged(folder / BUILT, error) from error
    spec = read_decoder(folder.name, record.config, record.max_context)
    if not record.tied:
        spec = spec.untied()
    if digest(repr(spec)) != record.spec:
        return None
    return Built(spec, record.weights, record.fingerprint, record.origin)
