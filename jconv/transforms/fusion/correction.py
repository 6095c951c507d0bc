"""The statistics of a half array that a kernel normalises, where no kernel before it sums them.

That kernel writes the array's gradient in half, and the statistics' share of it must not be lost: see `jconv.dither`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jconv import dither
from jconv.ir.program import Op, Value
from jconv.transforms.fusion import dense, steps
from jconv.transforms.fusion.graph import Fused, Graph, Rewrite
from jconv.transforms.fusion.layer import ROOTS, Layer
from jconv.transforms.fusion.moments import moments_of
from jconv.transforms.fusion.pattern import Pattern
from jconv.transforms.fusion.steps import Channels


def _match(graph: Graph, op: Op) -> Rewrite | None:
    x = steps.before_views(graph, op.inputs[0])
    shape, dtype = x.aval.shape, graph.dtypes.stored(x)
    if dtype.itemsize != 2:
        return None
    by_axis = ((axis, moments_of(graph, x, Channels.of(shape, axis))) for axis in reversed(range(len(shape))))
    axis, moments = next(((i, found) for i, found in by_axis if {each.power for each in found} == {1, 2}), (0, []))
    if not moments:
        return None
    ops, is_of_a_product = [moment.op for moment in moments], _is_a_plain_product(graph, dense.maker(graph, x))

    def compute(arrays: dict[Value, Any]) -> list[Any]:
        array = jnp.asarray(arrays[x], dtype)
        handed, totals = _with_sums(axis, is_of_a_product, array)
        return [*(moment.read(totals, array, axis) for moment in moments), handed]

    first, outputs = min(ops, key=graph.position), [each.outputs[0] for each in ops]
    fused = Fused(first.eqn, [x], first.parent, outputs=outputs, compute=compute, can_hand_on=True)
    return Rewrite(fused, ops, [graph.producers.get(x, first)])


def _is_a_plain_product(graph: Graph, op: Op | None) -> bool:
    layer = Layer.of(op, graph) if op and op.name in ROOTS else None
    return isinstance(layer, Layer) and layer.work.spec.is_plain_product


def _others(axis: int, x: jax.Array) -> list[int]:
    return [i for i in range(x.ndim) if i != axis]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _with_sums(axis: int, is_of_a_product: bool, x: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """The barrier is that of `statistics`."""
    wide = (lax.optimization_barrier(x) if is_of_a_product else x).astype(jnp.float32)
    return x, (wide.sum(_others(axis, x)), jnp.square(wide).sum(_others(axis, x)))


@_with_sums.defjvp
def _with_sums_jvp(axis: int, is_of_a_product: bool, primals: Any, tangents: Any) -> Any:
    @functools.partial(jax.checkpoint, prevent_cse=False)  # Or a loop would save `x` in float32.
    def tangent(x: jax.Array, dx: jax.Array) -> Any:
        wide, axes = dx.astype(jnp.float32), _others(axis, x)
        return dither.applied(wide, axis, x.dtype).astype(x.dtype), (wide.sum(axes), 2 * (x * wide).sum(axes))

    return (*primals, _with_sums(axis, is_of_a_product, *primals)[1]), tangent(*primals, *tangents)


PATTERN = Pattern("correction", ("fused",), _match)
