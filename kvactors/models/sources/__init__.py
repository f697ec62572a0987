"""Readers of a model's weights, one for each kind of file."""

from kvactors.models.sources.base import Blocks, Floats, Source

__all__ = ["Blocks", "Floats", "Source"]
