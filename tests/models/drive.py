"""The least code that runs a graph: statefully, paged, or through the NPU's LLM pipeline."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import openvino as ov
from openvino._offline_transformations import paged_attention_transformation

from kvactors.models import ir, load_model

EXACT = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
NPU_ON_CPU = {
    "NPU_USE_NPUW": "YES",
    "NPUW_LLM": "YES",
    "NPUW_DEVICES": "CPU",
    "NPUW_ONLINE_PIPELINE": "NONE",
    "NPUW_LLM_BATCH_DIM": 0,
    "NPUW_LLM_SEQ_LEN_DIM": 2,
    "NPUW_LLM_MAX_PROMPT_LEN": 128,
    "NPUW_LLM_MIN_RESPONSE_LEN": 64,
}
CORE = ov.Core()
# On the core, because that is the only way to reach the CPU behind the NPU pipeline.
CORE.set_property("CPU", EXACT)


def some_tokens(count: int, seed: int = 0) -> list[int]:
    return np.random.default_rng(seed).integers(3, 256, count).tolist()


def graph_of(source, **options) -> str:
    """A digest of the operations and weights that a model is lowered to."""
    return ir.graph_digest(load_model(source, **options).read_graph())


def log_softmax(logits: np.ndarray) -> np.ndarray:
    wide = logits.astype(np.float64)
    return wide - np.logaddexp.reduce(wide, axis=-1, keepdims=True)


def has_npu_plugin() -> bool:
    return any(Path(ov.__file__).parent.glob("libs/*npu_plugin*"))


def kernel(op: ov.Node) -> str:
    return op.get_rt_info()["layerType"].astype(str)


def kernels(compiled: ov.CompiledModel) -> Counter[str]:
    return Counter(map(kernel, compiled.get_runtime_model().get_ops()))


class Stateful:
    def __init__(self, graph: ov.Model, device: str = "CPU", properties: dict | None = None) -> None:
        self.compiled = CORE.compile_model(graph, device, properties)
        self.request = self.compiled.create_infer_request()
        self.mask: list[int] = []

    def feed(self, tokens: Sequence[int]) -> np.ndarray:
        start = sum(self.mask)
        self.mask += [1] * len(tokens)
        inputs = {
            "input_ids": np.array([tokens], np.int64),
            "attention_mask": np.array([self.mask], np.int64),
            "position_ids": np.arange(start, start + len(tokens), dtype=np.int64)[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        names = {port.any_name for port in self.compiled.inputs}
        return self.request.infer({name: inputs[name] for name in names})["logits"][0]

    def mask_last(self, count: int) -> None:
        self.mask[-count:] = [0] * count

    def reset(self) -> None:
        self.request.reset_state()
        self.mask = []


class Paged:
    def __init__(self, graph: ov.Model, blocks: int = 8) -> None:
        paged_attention_transformation(graph)
        self.compiled = CORE.compile_model(graph, "CPU")
        self.request = self.compiled.create_infer_request()
        self.length = 0
        for port in self.compiled.inputs:
            if "_cache." in port.any_name:
                shape = [blocks, *(size.get_length() for size in list(port.partial_shape)[1:])]
                self.request.set_tensor(port, ov.Tensor(port.element_type, shape))

    def feed(self, tokens: Sequence[int]) -> np.ndarray:
        start, self.length = self.length, self.length + len(tokens)
        blocks = -(-self.length // 32)
        inputs = {
            "input_ids": np.array(tokens, np.int64),
            "position_ids": np.arange(start, self.length, dtype=np.int64),
            "past_lens": np.array([start], np.int32),
            "subsequence_begins": np.array([0, len(tokens)], np.int32),
            "block_indices": np.arange(blocks, dtype=np.int32),
            "block_indices_begins": np.array([0, blocks], np.int32),
            "max_context_len": np.array(self.length, np.int32),
        }
        return self.request.infer(inputs)["logits"][:, 0]


def in_pieces(runner: Stateful | Paged, tokens: Sequence[int]) -> np.ndarray:
    """Logits for every position, through a prefill, a second chunk, and single steps."""
    pieces = [tokens[:-24], tokens[-24:-4], *([token] for token in tokens[-4:])]
    return np.concatenate([runner.feed(piece) for piece in pieces])
