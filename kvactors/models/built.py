"""Opens a model of one of the families: its spec, its source, and its OpenVINO graph on demand."""

from pathlib import Path
from typing import Any

import msgspec
import openvino as ov

from kvactors.errors import ModelError
from kvactors.models import ir
from kvactors.models.cache import cached, remembered
from kvactors.models.families import read_decoder
from kvactors.models.files import PACKED, PROVENANCE, damaged, digest, file_digest, read_json, stamp
from kvactors.models.hf_config import choose_context
from kvactors.models.model import Built
from kvactors.models.sources import Source
from kvactors.models.sources.converted import ConvertedGraph

GRAPH_VERSION = 10
"""Raise this with any change to what `stock_graph/` writes, so that cached graphs are rebuilt."""
_FIRST_READABLE = 9
"""From this version on, a graph's weights have the names that `ConvertedGraph` looks for."""


class Provenance(msgspec.Struct):
    """kvactors.json, which says what a converted folder was made from."""

    version: int
    config: dict[str, Any]
    max_context: int | None
    tied: bool
    """Whether the head is the embedding, which the config alone does not settle."""
    weights: str
    fingerprint: str
    graph: str | None = None
    """The digest of the folder's graph. In version 9 that was the fingerprint itself."""


def open_built(name: str, config: dict[str, Any], source: Source, weights: str, context: int | None) -> Built:
    """Reads the spec, and checks the source against it. Only the first call for these files reads them."""
    home = source.paths[0].parent
    # A converted model with experts has the source's own files in place of a graph.
    made = _read_provenance(home)
    if made and made.graph is None and made.version > _FIRST_READABLE:
        weights, context = made.weights, context or made.max_context
    declared = read_decoder(name, config, context)
    choose_context(name, declared.limit, context)
    place = [str(path) for path in source.paths]
    # Longrope has two sets of frequencies, and a conversion for each is worth keeping.
    identity = [place, *(rope.frequencies for rope in declared.ropes)]

    def examine() -> tuple[bool, str]:
        tied = source.ties(declared)
        source.check(declared if tied else declared.untied())
        return tied, digest(*map(file_digest, source.paths))

    tied, contents = remembered(name, identity, [repr(declared), stamp(source.paths)], examine)
    spec = declared if tied else declared.untied()
    fingerprint = digest(GRAPH_VERSION, repr(spec), weights, contents)
    packed = _packed(home) if made and made.fingerprint == fingerprint else None
    return Built(spec, source, weights, fingerprint, digest(identity, weights), config, context, packed)


def graph_folder(name: str, built: Built) -> Path:
    """Returns the cached folder with the model's IR, which the first call writes."""
    if built.spec.has_experts:
        raise ModelError(
            f"{name} has experts, which only kvactors' CPU kernels run. It has no OpenVINO graph."
        )

    def write(folder: Path) -> None:
        from kvactors.models.stock_graph.builder import write_graph  # A warm start needs none of it.

        write_graph(built.spec, built.source, built.weights, folder)
        write_provenance(built, folder, ir.graph_digest(ir.read_ir(folder)))

    return cached(f"{name}-{built.weights}", built.origin, built.fingerprint, write)


def read_built_graph(name: str, built: Built) -> ov.Model:
    return ir.read_ir(graph_folder(name, built))


def write_provenance(built: Built, folder: Path, graph: str | None) -> None:
    made = Provenance(
        version=GRAPH_VERSION,
        config=built.config,
        max_context=built.max_context,
        tied=built.spec.tied,
        weights=built.weights,
        fingerprint=built.fingerprint,
        graph=graph,
    )
    (folder / PROVENANCE).write_bytes(msgspec.json.encode(made))


def open_converted(folder: Path, graph: str) -> Built | None:
    """Returns None unless kvactors.json describes the graph with that digest, and its weights can be read."""
    if (made := _read_provenance(folder)) is None:
        return None
    spec = read_decoder(folder.name, made.config, made.max_context)
    if not made.tied:
        spec = spec.untied()
    # Version 9 gave the small tensors of recurrent layers no names.
    if graph != (made.graph or made.fingerprint) or not (made.graph or spec.only_attends):
        return None
    source, origin, packed = ConvertedGraph(folder, spec), digest(str(folder)), _packed(folder)
    return Built(spec, source, made.weights, made.fingerprint, origin, made.config, made.max_context, packed)


def _read_provenance(folder: Path) -> Provenance | None:
    found = read_json(folder / PROVENANCE, optional=True)
    if found.get("version") not in range(_FIRST_READABLE, GRAPH_VERSION + 1):
        return None
    try:
        return msgspec.convert(found, Provenance)
    except msgspec.ValidationError as error:
        raise damaged(folder / PROVENANCE, error) from error


def _packed(folder: Path) -> Path | None:
    return folder / PACKED if (folder / PACKED).is_dir() else None
