"""A batch norm's statistics: the sums of an array, and of its square, in each channel."""

import functools
from typing import Any, NamedTuple, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np

from jconv.ir import spellings
from jconv.ir.program import Op, Value
from jconv.transforms.fusion import steps
from jconv.transforms.fusion.graph import VIEWS, Graph, holds
from jconv.transforms.fusion.steps import Channels


class Moment(NamedTuple):
    """`op` gives the sum of `y ** power` in each channel, over `divisor`. A centred `y` is less its mean."""

    op: Op
    power: int
    divisor: float
    is_centred: bool = False

    def read(self, sums: Any, y: jax.Array, axis: int) -> jax.Array:
        """From the sums of `y` and of its square, over all but its channel `axis`."""
        total = _centred(axis, y, *sums) if self.is_centred else sums[self.power - 1]
        return (total if self.divisor == 1 else total / self.divisor).reshape(self.op.outputs[0].aval.shape)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _centred(axis: int, y: jax.Array, total: jax.Array, squares: jax.Array) -> jax.Array:
    """`squares - total**2 / count` would lose its digits to a large mean, so only the derivatives are taken of that."""
    axes = [i for i in range(y.ndim) if i != axis]
    return jnp.square(y.astype(jnp.float32) - jnp.expand_dims(total / (y.size // total.size), axes)).sum(axes)


@_centred.defjvp
def _centred_jvp(axis: int, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (y, total, _), (_, d_total, d_squares) = primals, tangents
    return _centred(axis, *primals), d_squares - 2 * (total / (y.size // total.size)) * d_total


def moments_of(graph: Graph, y: Value, channels: Channels) -> list[Moment]:
    """The ops that give `y`'s moments in float32. The ops that lead to them are left for dead-code elimination."""
    # A value, its channel axis, the power of `y` and the divisor in it, whether nothing has been summed yet,
    # and whether `y` is centred.
    found, waiting = [], [(y, axis, 1, 1.0, True, False) for axis in [channels.axis(y)] if axis is not None]
    for value, axis, power, divisor, is_whole, is_centred in waiting:
        for op in graph.users[value]:
            if not graph.is_free(op) or len(op.outputs) != 1:
                continue
            result, step = op.outputs[0], steps.as_step(graph, op, value, channels) if is_whole else None
            if step and not step.computes and holds(graph.dtypes.stored(result), graph.dtypes.stored(y)):
                waiting.append((result, channels.axis(result) or 0, power, divisor, True, is_centred))
            elif value.aval.dtype != jnp.float32 or getattr(result.aval, "dtype", None) != jnp.float32:
                continue
            elif is_whole and power == 1 and is_square(graph, op):
                waiting.append((result, axis, 2, divisor, True, is_centred))
            elif is_centred and power == 1:
                continue
            elif is_whole and power == 1 and op.inputs[0] is value and centres(graph, op, axis):
                waiting.append((result, axis, 1, divisor, True, True))
            elif not is_whole and (count := _count_divided_by(graph, op, value)) and divisor * count < 2**64:
                waiting.append((result, axis, power, divisor * count, False, is_centred))
            elif (axes := _summed_axes(op)) and axis not in axes:
                if result.aval.size == channels.extent:
                    found.append(Moment(op, power, divisor, is_centred))
                else:  # Under `vmap`, a norm averages each example and then the batch.
                    waiting.append((result, axis - sum(i < axis for i in axes), power, divisor, False, is_centred))
    return found


def centres(graph: Graph, op: Op, axis: int) -> bool:
    """Whether `op` takes from a half array, in float32, its own mean over all but `axis`."""
    if op.name != "sub" or not graph.is_free(op) or graph.dtypes.stored(op.outputs[0]) != jnp.float32:
        return False
    (x, mean), counts = op.inputs, []
    half, shape = graph.before_widening(x), x.aval.shape
    if graph.dtypes.stored(half).itemsize != 2 or any(map(jax.export.is_symbolic_dim, shape)) or not x.aval.size:
        return False
    if mean.aval.shape != tuple(extent if i == axis else 1 for i, extent in enumerate(shape)):
        return False
    while (maker := graph.producers.get(mean)) and graph.is_free(maker) and maker.name in (*VIEWS, "div"):
        if maker.name == "div":
            counts.append(_count_divided_by(graph, maker, maker.inputs[0]))
        mean = maker.inputs[0]
        if mean.aval.size != shape[axis] or max(mean.aval.shape, default=1) != shape[axis]:
            return False
    if maker is None or not graph.is_free(maker) or maker.name != "reduce_sum" or mean.dtype != jnp.float32:
        return False
    is_of_x = graph.before_widening(maker.inputs[0]) is half and {*maker.params["axes"], axis} == {*range(len(shape))}
    return is_of_x and axis not in maker.params["axes"] and counts == [np.float32(x.aval.size // shape[axis])]


def is_square(graph: Graph, op: Op) -> bool:
    if op.name == "pow":
        base, power = op.inputs
        return spellings.scalar(power, graph.producers) == 2 and base.aval.shape == op.outputs[0].aval.shape
    is_product = op.name == "mul" and op.inputs[0] is op.inputs[1]
    return is_product or op.name == "square" or (op.name == "integer_pow" and op.params["y"] == 2)


def _count_divided_by(graph: Graph, op: Op, value: Value) -> float | None:
    """A division that broadcasts `value` repeats its terms in the sums that follow."""
    if op.name != "div" or op.inputs[0] is not value or op.outputs[0].aval.shape != value.aval.shape:
        return None
    count = spellings.scalar(op.inputs[1], graph.producers)
    return count if count and count >= 1 else None


def _summed_axes(op: Op) -> tuple[int, ...]:
    """The array axes that `op` sums over, if that is all it does. `vmap` turns a `psum`'s named axis into one."""
    axes = op.params["axes"] if op.name in ("reduce_sum", "psum") else ()
    return tuple(axes) if all(isinstance(axis, SupportsIndex) for axis in axes) else ()
