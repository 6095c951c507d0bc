"""A norm's variance as `jnp.var` writes it, in a form whose gradient takes no sum over the batch.

The deviations from a mean add up to zero, so the sum of their squares has no slope along that mean.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jconv.ir.program import Op
from jconv.transforms.fusion import moments
from jconv.transforms.fusion.graph import Fused, Graph, Rewrite
from jconv.transforms.fusion.pattern import Pattern


def _match(graph: Graph, op: Op) -> Rewrite | None:
    square, axes = graph.producers.get(op.inputs[0]), tuple(op.params["axes"])
    if not square or not moments.is_square(graph, square) or not (sub := graph.producers.get(square.inputs[0])):
        return None
    kept = [axis for axis in range(op.inputs[0].aval.ndim) if axis not in axes]
    if len(kept) != 1 or not all(map(graph.is_free, (op, square))) or not moments.centres(graph, sub, *kept):
        return None
    x, mean = sub.inputs
    compute = lambda arrays: [_squares(axes, arrays[x], arrays[mean])]
    return Rewrite(
        Fused(op.eqn, [x, mean], op.parent, outputs=op.outputs, compute=compute, is_elementwise=True), [op], [op]
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _squares(axes: tuple[int, ...], x: jax.Array, mean: jax.Array) -> jax.Array:
    return jnp.square(x - mean).sum(axes)


@_squares.defjvp
def _squares_jvp(axes: tuple[int, ...], primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x, mean), (dx, _) = primals, tangents
    return _squares(axes, x, mean), 2 * ((x - mean) * dx).sum(axes)


PATTERN = Pattern("variance", ("reduce_sum",), _match)
