"""A batch norm's statistics: the sums of an array, and of its square, in each channel."""

from typing import Any, NamedTuple, SupportsIndex

import jax
import jax.numpy as jnp

from jconv.ir import spellings
from jconv.ir.program import Op, Value
from jconv.transforms.fusion import steps
from jconv.transforms.fusion.graph import Graph, holds
from jconv.transforms.fusion.steps import Channels


class Moment(NamedTuple):
    """`op` gives the sum of `y ** power` in each channel, over `divisor`."""

    op: Op
    power: int
    divisor: float

    def read(self, sums: Any) -> jax.Array:
        total = sums[self.power - 1]
        return (total if self.divisor == 1 else total / self.divisor).reshape(self.op.outputs[0].aval.shape)


def moments_of(graph: Graph, y: Value, channels: Channels) -> list[Moment]:
    """The ops that give `y`'s moments in float32. The ops that lead to them are left for dead-code elimination."""
    # A value, its channel axis, the power of `y` and the divisor in it, and whether nothing has been summed yet.
    found, waiting = [], [(y, channels.axis(y) or 0, 1, 1.0, True)]
    for value, axis, power, divisor, is_whole in waiting:
        for op in graph.users[value]:
            if not graph.is_free(op) or len(op.outputs) != 1:
                continue
            result, step = op.outputs[0], steps.as_step(graph, op, value, channels) if is_whole else None
            if step and not step.computes and holds(graph.dtypes.stored(result), graph.dtypes.stored(y)):
                waiting.append((result, channels.axis(result) or 0, power, divisor, True))
            elif value.aval.dtype != jnp.float32 or getattr(result.aval, "dtype", None) != jnp.float32:
                continue
            elif is_whole and power == 1 and _is_square(op):
                waiting.append((result, axis, 2, divisor, True))
            elif not is_whole and (count := _count_divided_by(graph, op, value)) and divisor * count < 2**64:
                waiting.append((result, axis, power, divisor * count, False))
            elif (axes := _summed_axes(op)) and axis not in axes:
                if result.aval.size == channels.extent:
                    found.append(Moment(op, power, divisor))
                else:  # Under `vmap`, a norm averages each example and then the batch.
                    waiting.append((result, axis - sum(i < axis for i in axes), power, divisor, False))
    return found


def _is_square(op: Op) -> bool:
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
