"""ONNX decoders, which take and return their KV cache, as stateful graphs."""

from kvactors.models.onnx.decoder import read_decoder

__all__ = ["read_decoder"]
