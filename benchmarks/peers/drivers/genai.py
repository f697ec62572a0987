"""openvino-genai's ContinuousBatchingPipeline.

The pipeline has no conversations: each request carries the whole log, and the prefix cache finds what
it can. Nor can it save or swap out KV, so a saved conversation is its token ids.

Settings tried, on two cores of an AMD EPYC with AVX512-BF16 and VNNI:

- KV precision: f16 and bf16 are level, and ahead of the default u8, most of all in a long context.
- Inference precision: f32 is no faster than the default (bf16 there), and prefills more slowly.
- Dynamic quantisation: turning it off slows batches and prefill. The default group size stays.
- Weights: symmetric int8 is no faster than the export's default, asymmetric int8.
- `max_num_batched_tokens`: 1,024 is no faster than the default 256.
- Prefix caching off: decoding is at most a few per cent faster, which is within the noise.
- Prompt lookup: drafts of 3 and 5 are level; 10 gains on quoting what it loses on regenerating.

With a draft model and prefix caching, the pipeline fails an internal check on a second turn. So a draft
turns the cache off, and the step that computes the log again, with its token, is taken off the clock.
"""

import json
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai
from numpy.typing import NDArray

from . import Decoding, Setup

BLOCK = 32
"""Tokens in a KV block of the CPU plugin."""

PROPERTIES: dict[str, Any] = {"KV_CACHE_PRECISION": "f16"}
SCHEDULER: dict[str, Any] = {"enable_prefix_caching": True, "max_num_batched_tokens": 256}
LOOKUP: dict[str, Any] = {"num_assistant_tokens": 5, "max_ngram_size": 3}
DRAFT: dict[str, Any] = {"num_assistant_tokens": 3}

Log = list[int]


class GenAI:
    excused = 0.0

    def __init__(self, setup: Setup) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.num_kv_blocks = setup.room // BLOCK
        for name, value in SCHEDULER.items():
            setattr(scheduler, name, value)
        self._recomputes = setup.draft is not None
        scheduler.enable_prefix_caching &= not self._recomputes
        properties = PROPERTIES | {"INFERENCE_NUM_THREADS": setup.threads}
        self._drafting: dict[str, Any] = {}
        if setup.draft:
            draft = setup.draft.export(setup.runtime.weights)
            properties["draft_model"] = genai.draft_model(
                draft, "CPU", **properties, scheduler_config=scheduler
            )
            self._drafting = DRAFT
        elif setup.speculate:
            properties["prompt_lookup"] = True
            self._drafting = LOOKUP
        export = setup.model.export(setup.runtime.weights)
        self._pipeline = genai.ContinuousBatchingPipeline(export, scheduler, "CPU", properties)
        self._request_ids = count()

    def settings(self) -> dict[str, Any]:
        defaults = {
            name: str(ov.Core().get_property("CPU", name))
            for name in ("INFERENCE_PRECISION_HINT", "KV_CACHE_PRECISION", "DYNAMIC_QUANTIZATION_GROUP_SIZE")
        }
        return {"openvino-genai": genai.__version__, **defaults, **PROPERTIES, **SCHEDULER, **self._drafting}

    def reset(self, width: int, related: bool) -> None:
        """The pipeline holds nothing for a conversation, and evicts old prefixes by itself."""

    def open(self) -> Log:
        return []

    def generate(self, turns: Sequence[tuple[Log, list[int]]], decoding: Decoding) -> list[list[int]]:
        handles = []
        for index, (log, tokens) in enumerate(turns):
            log += tokens
            prompt = ov.Tensor(np.array([log], dtype=np.int64))
            handles.append(
                self._pipeline.add_request(next(self._request_ids), prompt, self._config(decoding, index))
            )
        if self._recomputes:
            started = perf_counter()
            self._pipeline.step()
            self.excused = perf_counter() - started
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
        replies = [list(handle.read_all()[0].generated_ids) for handle in handles]
        for (log, _), reply in zip(turns, replies, strict=True):
            log += reply
        return replies

    def rewind(self, chat: Log, to: int) -> None:
        del chat[to:]

    def fork(self, chat: Log) -> Log:
        return list(chat)

    def save(self, chat: Log, path: Path) -> None:
        path.write_text(json.dumps(chat))

    def load(self, path: Path) -> Log:
        return json.loads(path.read_text())

    def close(self) -> None:
        del self._pipeline

    def _config(self, decoding: Decoding, index: int) -> genai.GenerationConfig:
        config = genai.GenerationConfig(
            max_new_tokens=decoding.tokens, ignore_eos=not decoding.stop_at_eos, **self._drafting
        )
        if decoding.temperature:
            config.do_sample = True
            config.temperature = decoding.temperature
            config.top_p = decoding.top_p
            config.rng_seed = decoding.seed + index
        return config


start = GenAI


def logits(setup: Setup, texts: list[list[int]]) -> Iterator[NDArray[np.float32]]:
    """The pipeline keeps its logits to itself, so these are its model's, with the same properties."""
    graph = setup.model.export(setup.runtime.weights) / "openvino_model.xml"
    model = ov.Core().compile_model(graph, "CPU", PROPERTIES | {"INFERENCE_NUM_THREADS": setup.threads})
    request = model.create_infer_request()
    for tokens in texts:
        request.reset_state()
        inputs = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(len(tokens))[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        yield request.infer(inputs)["logits"][0]
