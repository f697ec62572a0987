"""Find or download a model, build its OpenVINO graph, and cache the result."""

from kvactors.models.cache import cache_dir
from kvactors.models.load import convert_model, export_encoder_decoder, load_model
from kvactors.models.model import ROWS_TENSOR, WEIGHT_FORMATS, Model

__all__ = [
    "ROWS_TENSOR",
    "WEIGHT_FORMATS",
    "Model",
    "cache_dir",
    "convert_model",
    "export_encoder_decoder",
    "load_model",
]
