"""Makes nodes of the extension's operations for one model. `src/extension.cpp` defines them."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
from numpy.typing import NDArray
from openvino.utils.node_factory import NodeFactory

from kvactors.backends.native.build import Unavailable, library
from kvactors.backends.native.pack import packed_weights
from kvactors.models import Model
from kvactors.models.spec import Attention, Mlp, Norm, Projection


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
        post_norm: Norm | None = None,
        residual: ov.Output | None = None,
    ) -> ov.Output:
        """residual + post_norm(projection(norm(x))). `rows` says how many rows of `x` are in use."""
        return self._create(
            "KvLinear",
            [x, self._constant(projection.name), rows, self._gain(norm), self._gain(post_norm), residual],
            **self._product(projection, rows, norm),
            outputs=projection.rows,
            post_normed=post_norm is not None,
            post_epsilon=self._epsilon(post_norm),
            adds=residual is not None,
        )

    def gated(
        self, x: ov.Output, mlp: Mlp, *, rows: ov.Output | None = None, norm: Norm | None = None
    ) -> ov.Output:
        """All of an MLP before its `down`."""
        first = mlp.gate_up[0]
        return self._create(
            "KvLinear",
            [x, self._constant(first.name), rows, self._gain(norm)],
            **self._product(first, rows, norm),
            outputs=mlp.down.columns,
            gated=True,
            gelu=mlp.activation == "gelu",
        )

    def attention(
        self, inputs: Sequence[ov.Output], layer: Attention, index: int, *, half: bool
    ) -> ov.Output:
        """`inputs` are qkv, the row and query counts, places, tables, rope and the cache."""
        spec, norm = self.spec, layer.qk_norms[0] if layer.qk_norms else None
        return self._create(
            "KvAttention",
            [*inputs, self._gain(norm)],
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_size=spec.head_size,
            rotated=2 * len(layer.rope.frequencies) if layer.rope else 0,
            window=layer.window or 0,
            scale=layer.scale,
            half=half,
            layers=len(spec.windows),
            layer=index,
            normed=norm is not None,
            epsilon=self._epsilon(norm),
        )

    def _product(self, projection: Projection, rows: ov.Output | None, norm: Norm | None) -> dict[str, Any]:
        """The attributes that every linear operation has."""
        return {
            "inputs": projection.columns,
            "weight_bits": self.weights[projection.name].bits,
            "activation_bits": self._activation_bits,
            "counted": rows is not None,
            "normed": norm is not None,
            "epsilon": self._epsilon(norm),
        }

    def _gain(self, norm: Norm | None) -> ov.Output | None:
        return self._constant(norm.name) if norm else None

    def _epsilon(self, norm: Norm | None) -> float:
        return self.spec.epsilon_of(norm) if norm else 0.0

    def _constant(self, name: str) -> ov.Output:
        data, bits = self.weights[name]
        return shared_constant(data.view(np.float32) if bits == 32 else data)

    def _create(self, name: str, given: list[ov.Output | None], /, **attributes: Any) -> ov.Output:
        inputs = [each for each in given if each is not None]
        return self._factory.create(name, inputs, attributes).output(0)


def shared_constant(array: NDArray[Any]) -> ov.Output:
    """A constant on the array's own memory, which it keeps alive."""
    return ov.op.Constant(array, shared_memory=True).output(0)


@cache
def node_factory(path: Path) -> NodeFactory:
    """Cached, since the library must stay loaded for as long as any graph has its operations."""
    factory = NodeFactory()
    factory.add_extension(str(path))
    return factory
