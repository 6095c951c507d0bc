"""The moments of a widening 1x1 layer have their derivatives from its narrow input.

Those of `y = x @ w` are `sum(x) @ w` and the diagonal of `w.T @ (x.T @ x) @ w`, so the norm's share of the gradient
need not be added to the wide `dy`. Their values are still summed from `y`: it is the rounded `y` that is normalised.
A kernel that has taken the moments adds that share as it reads `dy`, which costs less still.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jconv.ir.program import Op, Value
from jconv.rounding import round_operand
from jconv.spec import ConvSpec
from jconv.transforms.fusion import statistics
from jconv.transforms.fusion.graph import Fused, Graph, Rewrite, is_split
from jconv.transforms.fusion.layer import CONVOLUTIONS, FusedLayer, Layer
from jconv.transforms.fusion.moments import moments_of
from jconv.transforms.fusion.pattern import Pattern

# A pass over an output that is smaller than this takes less time than the launches that would replace it.
_LEAST_BYTES = 2**26
_LEAST_WIDENING = 4
_ROWS_PER_BLOCK = 2048


def _match(graph: Graph, op: Op) -> Rewrite | str | None:
    layer = Layer.of(op, graph)
    if not isinstance(layer, Layer) or not layer.work.spec.is_plain_product or layer.work.is_fused:
        return None
    x, w, y, spec = layer.x, layer.inputs[1], layer.y, layer.work.spec
    if layer.epilogue or not (moments := moments_of(graph, y, layer.y_channels)):
        return None
    if spec.compute_dtype.itemsize != 2 or spec.is_symbolic or is_split(x) or is_split(w):
        return "it is not in half precision, of fixed sizes and on one device"
    if spec.out_channels < _LEAST_WIDENING * spec.in_channels or 2 * y.aval.size < _LEAST_BYTES:
        return f"it does not widen {_LEAST_WIDENING} times, and write {_LEAST_BYTES >> 20} MiB"
    # Otherwise the norm's share is taken from `dy` before that is rounded, which keeps more digits.
    if not any(isinstance(user, FusedLayer) and user.layer.x is y for user in graph.users[y]):
        return "its norm is not fused into the next layer's kernel"

    def read(sums: Any, y: jax.Array) -> list[Any]:
        return [moment.read(sums, y.reshape(spec.y_shape), spec.layout.y[1]) for moment in moments]

    def compute(arrays: dict[Value, Any]) -> list[Any]:
        values = read(statistics.sums(arrays[y].reshape(spec.y_shape)), arrays[y])
        stand_ins = read(_from_input(spec, *layer.convolved(graph.dtypes, arrays)), arrays[y])
        return list(map(_moving_with, values, stand_ins))

    outputs = [moment.op.outputs[0] for moment in moments]
    fused = Fused(op.eqn, [y, *op.inputs], op.parent, outputs=outputs, compute=compute)
    return Rewrite(fused, [moment.op for moment in moments], [op])


@jax.custom_jvp
def _moving_with(value: jax.Array, stand_in: jax.Array) -> jax.Array:
    """`value`, with the derivatives of `stand_in`, whose own value is never computed."""
    return value


_moving_with.defjvp(lambda primals, tangents: (_moving_with(*primals), tangents[1]))


def _from_input(spec: ConvSpec, x: jax.Array, w: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The small products are written as sums, which XLA fuses."""
    w = jnp.transpose(w, spec.layout.w).reshape(spec.out_channels, spec.in_channels).astype(jnp.float32)
    w = round_operand(w, spec.compute_dtype, jnp.float32)  # As the convolution sees it.
    total = x.astype(jnp.float32).sum(range(x.ndim - 1))
    return (w * total).sum(1), ((w[:, None, :] * _gram(x)).sum(2) * w).sum(1)


@jax.custom_jvp
def _gram(x: jax.Array) -> jax.Array:
    """`x.T @ x` over all leading axes, in blocks of images: the result alone has too few tiles to fill a card."""
    batch, rows = x.shape[0], x.size // x.shape[-1]
    blocks = max(n for n in range(1, batch + 1) if batch % n == 0 and (n == 1 or rows // n >= _ROWS_PER_BLOCK))
    x = x.reshape(blocks, -1, x.shape[-1])
    return jnp.einsum("bri,brj->bij", x, x, preferred_element_type=jnp.float32).sum(0)


@_gram.defjvp
def _gram_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # Symmetry makes the gradient one product instead of two.
    (x,), (dx,) = primals, tangents
    axes = tuple(range(x.ndim - 1))
    half = lax.dot_general(x, dx, ((axes, axes), ((), ())), preferred_element_type=jnp.float32)
    return _gram(x), half + half.T


PATTERN = Pattern("widening norm", CONVOLUTIONS, _match)
