"""Finding the initializers and adapters in ONNX Runtime's own options, which have no way to read them.

ONNX Runtime itself runs a tiny model with those options. Whatever they add to a model changes its outputs, or
makes it fail.
"""

import functools
import importlib
from collections.abc import Collection
from typing import Any

from kvactors.errors import InvalidRequest

_MARK = b"kvac"
"""The f32 value of each of the tiny model's initializers."""


def refuse_initializers(options: Any, weights: Collection[str]) -> None:
    """Raises if the session options would replace one of `weights`, or add an external initializer."""
    files = options.enable_profiling, options.optimized_model_filepath
    options.enable_profiling, options.optimized_model_filepath = False, ""
    try:
        values = _session(names := ["kvactors", *weights], options).run(names, {})
        found = ", ".join(name for name, value in zip(names, values, strict=True) if value.tobytes() != _MARK)
    except Exception as error:  # ONNX Runtime's errors have no common base.
        found = str(error)
    finally:
        options.enable_profiling, options.optimized_model_filepath = files
    if found:
        raise InvalidRequest(f"sess_options has an initializer, which kvactors cannot apply ({found:.300}).")


def refuse_adapters(options: Any) -> None:
    """Raises if the run options have an adapter, whose weights are inputs that the tiny model lacks."""
    try:
        _plain_session().run(None, {}, options)
    except Exception as error:
        raise InvalidRequest(
            f"run_options has a LoRA adapter, which kvactors cannot apply ({error!s:.300})."
        ) from None


@functools.cache
def _plain_session() -> Any:
    options = importlib.import_module("onnxruntime").SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return _session(["kvactors"], options)


def _session(names: Collection[str], options: Any) -> Any:
    """A session on a model whose outputs are its initializers. The numbers are the fields of onnx.proto."""
    is_f32, graph = _field(2, _field(1, b"\x08\x01")), [_field(2, b"probe")]
    for name in map(str.encode, names):
        graph += (
            _field(5, b"\x10\x01" + _field(8, name) + _field(9, _MARK)),
            _field(12, _field(1, name) + is_f32),
        )
    model = b"\x08\x08" + _field(8, b"\x10\x0d") + _field(7, b"".join(graph))  # IR version 8, opset 13
    return importlib.import_module("onnxruntime").InferenceSession(model, options, ["CPUExecutionProvider"])


def _field(number: int, content: bytes) -> bytes:
    """A length-delimited protobuf field. Its length is a varint, padded to four bytes."""
    length = [len(content) >> shift & 127 | 128 * (shift < 21) for shift in (0, 7, 14, 21)]
    return bytes([number << 3 | 2, *length]) + content
