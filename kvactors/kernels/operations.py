"""Makes nodes of the extension's operations for one model. `src/extension.cpp` defines them."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
from numpy.typing import NDArray
from openvino.utils.node_factory import NodeFactory

from kvactors.kernels.build import Unavailable, library
from kvactors.kernels.pack import packed_weights
from kvactors.models import Model
from kvactors.models.spec import Attention, Norm, Projection


class Operations:
    def __init__(self, model: Model, *, activation_bits: int = 16) -> None:
        """Compiles and packs what is not yet cached. Raises Unavailable if that cannot be done."""
        built = model.built
        if built is None:
            raise Unavailable("the kernels need a model that `kvactors convert` built from safetensors")
        if built.weights not in ("int8", "int4", "int4-sym"):
            raise Unavailable(f"the kernels need int8 or int4 weights, not {built.weights}")
        self.library, self.isa = library()
        self.spec, self.weights = built.spec, packed_weights(built, model.read_graph)
        self._factory, self._activation_bits = node_factory(self.library), activation_bits

    def linear(
        self,
        x: ov.Output,
        projection: Projection,
        *,
        rows: ov.Output | None = None,
        norm: Norm | None = None,
        gated: bool = False,
        residual: ov.Output | None = None,
    ) -> ov.Output:
        """`rows` says how many rows of `x` are in use. With `gated`, give the first of `Mlp.gate_up`."""
        gain = self._constant(norm.name) if norm else None
        return self._create(
            "KvLinear",
            [x, self._constant(projection.name), rows, gain, residual],
            inputs=projection.columns,
            outputs=self.spec.layers[0].mlp.down.columns if gated else projection.rows,
            weight_bits=self.weights[projection.name].bits,
            activation_bits=self._activation_bits,
            gated=gated,
            counted=rows is not None,
            normed=norm is not None,
            adds=residual is not None,
        )

    def attention(
        self, inputs: Sequence[ov.Output], layer: Attention, index: int, *, half: bool
    ) -> ov.Output:
        """`inputs` are qkv, the row and query counts, places, tables, rope and the cache."""
        spec, gains = self.spec, self._constant(layer.qk_norms[0].name) if layer.qk_norms else None
        return self._create(
            "KvAttention",
            [*inputs, gains],
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_size=spec.head_size,
            rotated=2 * len(layer.rope.frequencies) if layer.rope else 0,
            window=layer.window or 0,
            scale=layer.scale,
            half=half,
            layers=len(spec.windows),
            layer=index,
            normed=gains is not None,
        )

    def _constant(self, name: str) -> ov.Output:
        data, bits = self.weights[name]
        return shared_constant(data.view(np.float32) if bits == 32 else data)

    def _create(self, name: str, given: list[ov.Output | None], /, **attributes: Any) -> ov.Output:
        inputs = [each for each in given if each is not None]
        return self._factory.create(name, inputs, attributes | {"epsilon": self.spec.epsilon}).output(0)


def shared_constant(array: NDArray[Any]) -> ov.Output:
    """A constant on the array's own memory, which it keeps alive."""
    return ov.op.Constant(array, shared_memory=True).output(0)


@cache
def node_factory(path: Path) -> NodeFactory:
    """Cached, since the library must stay loaded for as long as any graph has its operations."""
    factory = NodeFactory()
    factory.add_extension(str(path))
    return factory
