"""The part of llama.cpp's C API that the benchmark uses, with its error codes raised."""

import ctypes
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from . import Decoding


class Row(NamedTuple):
    """One token of a batch."""

    sequence: int
    position: int
    token: int
    wants_logits: bool


def _initialise() -> None:
    # Otherwise every context warns that the room exceeds the model's context length, which no log nears.
    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    llama.llama_backend_init()


def quantize(source: Path, target: Path, kind: str) -> None:
    """What `llama-quantize SOURCE TARGET KIND` does."""
    _initialise()
    params = llama.llama_model_quantize_default_params()
    params.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(params)):
        raise RuntimeError(f"llama.cpp cannot quantise {source} to {kind}.")


class Weights:
    def __init__(self, path: Path) -> None:
        _initialise()
        params = llama.llama_model_default_params()
        params.n_gpu_layers = 0
        self.model = llama.llama_model_load_from_file(bytes(path), params)
        if not self.model:
            raise RuntimeError(f"llama.cpp cannot load {path}.")
        vocabulary = llama.llama_model_get_vocab(self.model)
        self.vocab_size: int = llama.llama_vocab_n_tokens(vocabulary)
        self.eos: int = llama.llama_vocab_eos(vocabulary)

    def close(self) -> None:
        llama.llama_model_free(self.model)


class Context:
    """A KV cache of numbered sequences. `settings` are fields of `llama_context_params`."""

    def __init__(self, weights: Weights, **settings: Any) -> None:
        params = llama.llama_context_default_params()
        for name, value in settings.items():
            getattr(params, name)  # ctypes would accept a field that a later release has renamed.
            setattr(params, name, value)
        self.handle = llama.llama_init_from_model(weights.model, params)
        if not self.handle:
            raise RuntimeError(f"llama.cpp refuses a context with {settings}.")
        self.room: int = llama.llama_n_ctx(self.handle)
        self.batch_size: int = llama.llama_n_batch(self.handle)
        self._vocab_size = weights.vocab_size
        self._memory = llama.llama_get_memory(self.handle)
        self._batch = llama.llama_batch_init(self.batch_size, 0, 1)

    def decode(self, rows: Sequence[Row]) -> None:
        """Runs at most `batch_size` rows."""
        batch = self._batch
        batch.n_tokens = len(rows)
        for i, row in enumerate(rows):
            batch.seq_id[i][0], batch.pos[i], batch.token[i], batch.logits[i] = row
            batch.n_seq_id[i] = 1
        if status := llama.llama_decode(self.handle, batch):
            raise RuntimeError(f"llama_decode failed with status {status}.")

    def logits(self, row: int) -> NDArray[np.float32]:
        """A view that the next `decode` overwrites."""
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(self.handle, row), (self._vocab_size,))

    def truncate(self, sequence: int, length: int) -> None:
        llama.llama_memory_seq_rm(self._memory, sequence, length, -1)

    def copy(self, source: int, target: int) -> None:
        llama.llama_memory_seq_cp(self._memory, source, target, -1, -1)

    def get_state(self, sequence: int) -> NDArray[np.uint8]:
        state = np.empty(llama.llama_state_seq_get_size(self.handle, sequence), np.uint8)
        if not llama.llama_state_seq_get_data(self.handle, _pointer(state), len(state), sequence):
            raise RuntimeError("llama.cpp cannot copy a sequence out.")
        return state

    def set_state(self, sequence: int, state: NDArray[np.uint8]) -> None:
        if not llama.llama_state_seq_set_data(self.handle, _pointer(state), len(state), sequence):
            raise RuntimeError("llama.cpp cannot copy a sequence in.")

    def save(self, sequence: int, tokens: list[int], path: Path) -> None:
        ids = (llama.llama_token * len(tokens))(*tokens)
        if not llama.llama_state_seq_save_file(self.handle, bytes(path), sequence, ids, len(ids)):
            raise RuntimeError(f"llama.cpp cannot write {path}.")

    def load(self, sequence: int, path: Path) -> tuple[list[int], int]:
        """Returns the saved tokens, and how many of them have KV."""
        ids, count = (llama.llama_token * self.room)(), ctypes.c_size_t()
        if not llama.llama_state_seq_load_file(
            self.handle, bytes(path), sequence, ids, len(ids), ctypes.byref(count)
        ):
            raise RuntimeError(f"llama.cpp cannot read {path}.")
        return ids[: count.value], llama.llama_memory_seq_pos_max(self._memory, sequence) + 1

    def close(self) -> None:
        llama.llama_batch_free(self._batch)
        llama.llama_free(self.handle)


class Sampler:
    """Picks one reply's tokens."""

    def __init__(self, decoding: Decoding, seed: int) -> None:
        self._chain = None
        if decoding.temperature:
            self._chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
            # Temperature comes before top-p, as in the others, so that all draw from one distribution.
            for stage in (
                llama.llama_sampler_init_temp(decoding.temperature),
                llama.llama_sampler_init_top_p(decoding.top_p, 1),
                llama.llama_sampler_init_dist(seed),
            ):
                llama.llama_sampler_chain_add(self._chain, stage)

    def pick(self, context: Context, row: int) -> int:
        if self._chain is None:
            # llama.cpp's greedy sampler first copies every logit into a candidate list.
            return int(context.logits(row).argmax())
        return llama.llama_sampler_sample(self._chain, context.handle, row)

    def close(self) -> None:
        if self._chain is not None:
            llama.llama_sampler_free(self._chain)


def _pointer(state: NDArray[np.uint8]) -> Any:
    return state.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
