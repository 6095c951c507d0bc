"""A batch norm's two sums of a 1x1 layer's output are taken in one pass.

XLA merges two reductions only if they read the same array, and it gives each its own view of a matrix product.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jconv.ir.program import Op, Value
from jconv.transforms.fusion.graph import Fused, Graph, Rewrite
from jconv.transforms.fusion.layer import CONVOLUTIONS, Layer
from jconv.transforms.fusion.moments import moments_of
from jconv.transforms.fusion.pattern import Pattern


def _match(graph: Graph, op: Op) -> Rewrite | str | None:
    layer = Layer.of(op, graph)
    if not isinstance(layer, Layer) or not layer.work.spec.is_plain_product:
        return None
    moments, dtype = moments_of(graph, layer.y, layer.y_channels), layer.work.spec.compute_dtype
    if {moment.power for moment in moments if not moment.is_centred} != {1, 2} or dtype.itemsize != 2:
        return None
    # The float32 form of `y` that the norm reads too, so that its gradient is rounded once.
    first = next(moment for moment in moments if moment.power == 1)
    (wide,) = first.op.inputs
    if wide.aval.shape != layer.y.aval.shape or first.divisor != 1:
        return "its sums are of a reshaped array, or are taken in stages"

    def compute(arrays: dict[Value, Any]) -> list[Any]:
        totals = _sums_of_wide(dtype, arrays[wide])
        return [moment.read(totals, arrays[wide], wide.aval.ndim - 1) for moment in moments]

    outputs = [moment.op.outputs[0] for moment in moments]
    fused = Fused(first.op.eqn, [wide], first.op.parent, outputs=outputs, compute=compute, is_elementwise=True)
    return Rewrite(fused, [moment.op for moment in moments], [graph.producers[wide]])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sums_of_wide(dtype: np.dtype, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Of `y` and of its square. A barrier on the gradient too would make XLA write that out in float32."""
    y, axes = lax.optimization_barrier(y.astype(dtype)).astype(jnp.float32), range(y.ndim - 1)
    return y.sum(axes), jnp.square(y).sum(axes)


@_sums_of_wide.defjvp
def _sums_jvp(dtype: np.dtype, primals: Any, tangents: Any) -> tuple[Any, Any]:
    (y,), (dy,) = primals, tangents
    axes = range(y.ndim - 1)
    return _sums_of_wide(dtype, y), (dy.sum(axes), 2 * (y * dy).sum(axes))


PATTERN = Pattern("statistics", CONVOLUTIONS, _match)
