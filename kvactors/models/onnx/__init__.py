"""ONNX decoders, which take and return their KV cache, as stateful graphs."""

from kvactors.models.onnx.decoder import read_decoder
from kvactors.models.onnx.files import OnnxLocation, in_folder, named_file, read_config, write_ir

__all__ = ["OnnxLocation", "in_folder", "named_file", "read_config", "read_decoder", "write_ir"]
