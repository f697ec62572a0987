"""Reads, checks and fingerprints OpenVINO graphs, whoever made them."""

import hashlib
import re
from pathlib import Path

import msgspec
import openvino as ov

from kvactors.errors import ModelError
from kvactors.models.files import GRAPH, damaged
from kvactors.models.spec import Decoder

_INPUTS = {"input_ids", "attention_mask", "position_ids", "beam_idx"}
ENCODED = "encoder_hidden_states"
_PAIR_INPUTS = {ENCODED, "encoder_attention_mask", "cache_position"}
_UNPAGED = "kvactors_unpaged"
_EXPORT_ADVICE = "Export it with `optimum-cli export openvino --task text-generation-with-past`."


class BuiltFacts(msgspec.Struct, frozen=True):
    """The context limit and windows, recorded inside a graph whose attention kvactors wrote."""

    limit: int | None
    windows: tuple[int | None, ...]


def facts_of(spec: Decoder) -> BuiltFacts:
    return BuiltFacts(spec.limit, spec.windows)


def record_facts(graph: ov.Model, facts: BuiltFacts) -> None:
    graph.set_rt_info(msgspec.json.encode(facts).decode(), "kvactors")


def built_facts(graph: ov.Model) -> BuiltFacts | None:
    if not graph.has_rt_info("kvactors"):
        return None
    try:
        return msgspec.json.decode(graph.get_rt_info("kvactors").astype(str), type=BuiltFacts)
    except msgspec.DecodeError as error:
        raise ModelError(f"The graph's `kvactors` record is damaged ({error}). Convert it again.") from error


def forbid_paging(graph: ov.Model, reason: str) -> None:
    """Marks a graph that the paged transformation might accept, and get wrong."""
    graph.set_rt_info(reason, _UNPAGED)


def paging_obstacle(graph: ov.Model) -> str | None:
    return str(graph.get_rt_info(_UNPAGED).astype(str)) if graph.has_rt_info(_UNPAGED) else None


def read_ir(folder: Path, file: str = GRAPH) -> ov.Model:
    """Reads an IR. Its weights are mapped rather than read."""
    xml = folder / file
    weights = xml.with_suffix(".bin")
    for path in (xml, weights):
        if not path.is_file():
            raise ModelError(f"{folder} has no {path.name}. Give a complete model folder.")
    try:
        return ov.Core().read_model(xml, weights)
    except RuntimeError as error:
        # OpenVINO's message is a trail of source locations, with the cause at its end.
        cause = str(error).strip().rpartition("\n")[2]
        raise damaged(weights if "bin file" in str(error) else xml, cause) from error


def write_ir(graph: ov.Model, folder: Path) -> None:
    try:
        ov.save_model(graph, folder / GRAPH, compress_to_fp16=False)
    except RuntimeError as error:
        raise OSError(f"OpenVINO could not save the graph in {folder}") from error


def input_names(graph: ov.Model) -> set[str]:
    return {name for port in graph.inputs for name in port.get_names()}


def only_attends(graph: ov.Model) -> bool:
    """Whether the graph takes a mask and positions, and keeps no state but keys and values."""
    ids = [variable.get_info().variable_id for variable in graph.get_variables()]
    keeps_kv = all(re.match(r"past_key_values\.\d+\.(key|value)", name) for name in ids)
    return keeps_kv and {"attention_mask", "position_ids"} <= input_names(graph)


def check_decoder(name: str, graph: ov.Model) -> int:
    """Checks that the engines can drive the graph, and returns the width of its logits."""
    if not graph.get_variables():
        raise ModelError(f"{name} is not stateful: it keeps no KV cache. {_EXPORT_ADVICE}")
    known = _INPUTS | _PAIR_INPUTS if ENCODED in input_names(graph) else _INPUTS
    if "input_ids" not in input_names(graph) or any(not port.get_names() & known for port in graph.inputs):
        found = sorted(port.get_node().get_friendly_name() for port in graph.inputs)
        raise ModelError(f"{name} is not a text decoder: its inputs are {found}. {_EXPORT_ADVICE}")
    shapes = [port.get_partial_shape() for port in graph.outputs if "logits" in port.get_names()]
    if not shapes or shapes[0].rank != 3 or shapes[0][2].is_dynamic:
        raise ModelError(f"{name} has no output `logits` of [batch, positions, vocabulary]. {_EXPORT_ADVICE}")
    return int(shapes[0][2].get_length())


def graph_digest(graph: ov.Model) -> str:
    """Hashes the operations, their wiring and every weight, but not the names of nodes."""
    sha256 = hashlib.sha256()
    order: dict[str, int] = {}
    for index, node in enumerate(graph.get_ordered_ops()):
        order[node.get_name()] = index
        wiring = [(order[value.get_node().get_name()], value.get_index()) for value in node.input_values()]
        if node.get_type_name() == "Constant":
            settings = [node.get_element_type().get_type_name(), list(node.get_output_shape(0))]
            if node.get_element_type().is_static():  # An input that ONNX left out has no type, nor data.
                sha256.update(node.data)
        else:
            settings = sorted(node.get_attributes().items())
        sha256.update(repr((node.get_type_name(), wiring, settings)).encode())
    return sha256.hexdigest()
