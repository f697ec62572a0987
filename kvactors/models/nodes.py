"""Where the OpenVINO extension in `backends/native/` still imports `parameter` from."""

from kvactors.models.stock_graph.nodes import parameter

__all__ = ["parameter"]
