"""A batch norm's statistics: the sums of a convolution's output, and of its square, in each channel."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jconv.ir import spellings
from jconv.ir.program import Op, Value
from jconv.rounding import round_operand
from jconv.spec import ConvSpec
from jconv.transforms.fusion.graph import Channels, Graph, holds

# A pass over an output that is smaller than this takes less time than the launches that would replace it.
_LEAST_BYTES = 2**26
_LEAST_WIDENING = 4
_ROWS_PER_BLOCK = 2048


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

    def walk(value: Value, axis: int, power: int, divisor: float, is_whole: bool) -> Iterator[Moment]:
        for op in graph.users[value]:
            if op in graph.taken or graph.dtypes.is_pinned(op) or len(op.outputs) != 1:
                continue
            result, step = op.outputs[0], graph.step(op, value, channels) if is_whole else None
            if step and step.kind in ("view", "cast") and holds(graph.dtypes.stored(result), graph.dtypes.stored(y)):
                yield from walk(result, channels.axis(result) or 0, power, divisor, True)
            elif value.aval.dtype != jnp.float32:
                continue
            elif is_whole and power == 1 and _is_square(op):
                yield from walk(result, axis, 2, divisor, True)
            elif op.name == "div" and (count := spellings.scalar(op.inputs[1], graph.producers)):
                yield from () if is_whole else walk(result, axis, power, divisor * count, False)
            elif (axes := _summed_axes(op)) and axis not in axes:
                if result.aval.size == channels.extent:
                    yield Moment(op, power, divisor)
                else:  # Under `vmap`, a norm averages each example and then the batch.
                    yield from walk(result, axis - sum(i < axis for i in axes), power, divisor, False)

    return list(walk(y, channels.axis(y) or 0, 1, 1, True))


def is_half_product(spec: ConvSpec) -> bool:
    """Whether `spec` is a plain matrix product in half precision, of sizes that are known."""
    return spec.is_plain_product and spec.compute_dtype.itemsize == 2 and not spec.is_symbolic


def cheaper_from_input(spec: ConvSpec) -> bool:
    """Whether `spec` is a large, widening 1x1 layer in half precision."""
    if not is_half_product(spec):
        return False
    y_bytes = 2 * spec.multiply_adds // spec.in_channels
    return spec.out_channels >= _LEAST_WIDENING * spec.in_channels and y_bytes >= _LEAST_BYTES


def from_input(x: jax.Array, w: jax.Array, spec: ConvSpec) -> tuple[jax.Array, jax.Array]:
    """The moments of `y = x @ w`, which are `sum(x) @ w` and the diagonal of `w.T @ (x.T @ x) @ w`.

    Neither they nor their gradient pass over `y`. The small products are written as sums, which XLA fuses.
    """
    w = jnp.transpose(w, spec.layout.w).reshape(spec.out_channels, spec.in_channels).astype(jnp.float32)
    w = round_operand(w, spec.compute_dtype, jnp.float32)  # As the convolution sees it.
    total = x.astype(jnp.float32).sum(range(x.ndim - 1))
    return (w * total).sum(1), ((w[:, None, :] * _gram(x)).sum(2) * w).sum(1)


@jax.custom_jvp
def _gram(x: jax.Array) -> jax.Array:
    return _product(x, x)


@_gram.defjvp
def _gram_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # Symmetry makes the gradient one product instead of two.
    (x,), (dx,) = primals, tangents
    axes = tuple(range(x.ndim - 1))
    half = lax.dot_general(x, dx, ((axes, axes), ((), ())), preferred_element_type=jnp.float32)
    return _gram(x), half + half.T


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a.T @ b` over all leading axes, in blocks of images: the result alone has too few tiles to fill a card."""
    batch, rows = a.shape[0], a.size // a.shape[-1]
    blocks = max(n for n in range(1, batch + 1) if batch % n == 0 and (n == 1 or rows // n >= _ROWS_PER_BLOCK))
    a, b = (array.reshape(blocks, -1, array.shape[-1]) for array in (a, b))
    return jnp.einsum("bri,brj->bij", a, b, preferred_element_type=jnp.float32).sum(0)


def _is_square(op: Op) -> bool:
    is_product = op.name == "mul" and op.inputs[0] is op.inputs[1]
    return is_product or op.name == "square" or (op.name == "integer_pow" and op.params["y"] == 2)


def _summed_axes(op: Op) -> tuple[int, ...]:
    """The array axes that `op` sums over, if that is all it does. `vmap` turns a `psum`'s named axis into one."""
    axes = op.params["axes"] if op.name in ("reduce_sum", "psum") else ()
    return tuple(axes) if all(not isinstance(axis, str | tuple) and hasattr(axis, "__index__") for axis in axes) else ()
