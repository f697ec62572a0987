"""Finds or downloads a model, reads its spec and weights, and lowers them to an OpenVINO graph on demand."""

from kvactors.models.cache import cache_dir
from kvactors.models.convert import convert_model
from kvactors.models.load import export_encoder_decoder, load_model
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
