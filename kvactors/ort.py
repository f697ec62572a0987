"""A session with ONNX Runtime's shape, for apps that run their own decode loop."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kvactors._threads import run_blocking
from kvactors._validation import refuse_unknown
from kvactors.blocking import BlockingRuntime, start
from kvactors.errors import InvalidRequest
from kvactors.kvcache.base import Logits
from kvactors.runtime import Runtime
from kvactors.settings import Settings
from kvactors.workers.local import model_for

_INPUTS = {
    "input_ids": "sequence_length",
    "attention_mask": "total_sequence_length",
    "position_ids": "sequence_length",
}


class NodeArg(NamedTuple):
    name: str
    type: str
    shape: list[int | str]


class InferenceSession:
    """One sequence, whose KV cache grows with each `run`. Any thread may use it."""

    def __init__(self, model: Any, **settings: Any) -> None:
        """Takes what `kvactors.start` takes, though it needs no tokenizer; or else a runtime to share."""
        shared = isinstance(model, Runtime | BlockingRuntime)
        if shared and settings:
            raise InvalidRequest(f"A running runtime takes no further settings: {', '.join(settings)}.")
        runtime: Runtime = (model if shared else _start(model, settings)).aio
        try:
            self._chat = run_blocking(runtime._temporary([], None, {}))
        except BaseException:
            if not shared:
                run_blocking(runtime.close())
            raise
        self._vocab_size = runtime.vocab_size
        self._lock = threading.Lock()
        self._owned = self._chat if shared else runtime
        # Code written for ONNX Runtime never closes a session; it drops it.
        self._finalizer = weakref.finalize(self, _close_in_background, self._owned)
        self._finalizer.atexit = False

    def get_inputs(self) -> list[NodeArg]:
        return [NodeArg(name, "tensor(int64)", [1, length]) for name, length in _INPUTS.items()]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg("logits", "tensor(float)", [1, "sequence_length", self._vocab_size])]

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Logits]:
        """Appends `input_ids`, of shape [1, n], and returns their logits, of shape [1, n, vocabulary]."""
        if not isinstance(output_names, list | tuple | None):
            raise InvalidRequest(
                f"output_names is None or a list such as ['logits'], not {output_names!r:.80}."
            )
        refuse_unknown(output_names or (), ["logits"], "output")
        if not isinstance(input_feed, Mapping) or "input_ids" not in input_feed:
            raise InvalidRequest("The feed must be a dict that has input_ids.")
        refuse_unknown(input_feed, _INPUTS, "input")
        rows = {name: _row(name, value) for name, value in input_feed.items()}
        with self._lock:
            _check_alignment(rows, self._chat.stats().tokens)
            logits: Logits = run_blocking(self._chat.feed(rows["input_ids"], logits="all"))
        return [logits[None] for _ in output_names or ["logits"]]

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """Applies "kvcache_rewind", the number of tokens to keep, and "ep.dynamic.workload_type"."""
        with self._lock:
            run_blocking(self._chat.set_ep_dynamic_options(options))

    def close(self) -> None:
        """Frees the KV cache, and the model unless the runtime is shared. It can be repeated."""
        self._finalizer.detach()
        run_blocking(self._owned.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _start(model: Any, arguments: dict[str, Any]) -> BlockingRuntime:
    return start(model_for(model, Settings.parse(arguments), needs_tokenizer=False), **arguments)


def _close_in_background(owned: Any) -> None:
    """The garbage collector may call this in any thread, even one that closing waits for."""
    threading.Thread(target=lambda: run_blocking(owned.close()), name="kvactors-close", daemon=True).start()


def _row(name: str, value: Any) -> NDArray[np.integer[Any]]:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        raise InvalidRequest(f"{name} must be an array of shape [1, n].") from None
    if array.ndim != 2 or array.shape[0] != 1 or not array.size:
        raise InvalidRequest(
            f"{name} has the shape {list(array.shape)}. A session holds one sequence: give [1, n], n > 0."
        )
    if array.dtype.kind not in ("biu" if name == "attention_mask" else "iu"):
        raise InvalidRequest(f"{name} must hold integers, not {array.dtype}.")
    row: NDArray[np.integer[Any]] = array[0]
    return row


def _check_alignment(rows: Mapping[str, NDArray[np.integer[Any]]], past: int) -> None:
    """The runtime needs neither mask nor positions. Ones that differ show a loop that has lost count."""
    new = len(rows["input_ids"])
    state = f"The KV cache holds {past} tokens and input_ids adds {new}"
    if (mask := rows.get("attention_mask")) is not None:
        if len(mask) != past + new:
            raise InvalidRequest(f"{state}, so attention_mask needs {past + new} entries, not {len(mask)}.")
        if (mask != 1).any():
            raise InvalidRequest(
                "attention_mask must be all ones. Drop tokens with kvcache_rewind, and do not pad."
            )
    if (positions := rows.get("position_ids")) is not None and not np.array_equal(
        positions, np.arange(past, past + new)
    ):
        raise InvalidRequest(f"{state}, so position_ids must count from {past} to {past + new - 1}.")
