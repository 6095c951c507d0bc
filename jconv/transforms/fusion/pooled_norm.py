"""A batch norm, a ReLU and max pooling, with the pooling first.

The norm and the ReLU keep the order of a channel's values, or reverse it. So they can be left until each window has its
winner, and the sums of their backward pass are over the pooled array.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jconv import activations
from jconv.ir.program import Op, Value
from jconv.transforms.fusion import affine, pooling, steps
from jconv.transforms.fusion.graph import Fused, Graph, Rewrite
from jconv.transforms.fusion.moments import moments_of
from jconv.transforms.fusion.pattern import Pattern
from jconv.transforms.fusion.steps import Channels

_RISING = ("relu", "relu6")  # Where they are flat, they pass no gradient, so it does not matter which input wins.


def _match(graph: Graph, op: Op) -> Rewrite | str | None:
    (h,), (y,) = op.inputs, op.outputs
    # In a narrower dtype, unequal inputs tie.
    if not isinstance(axes := pooling.axes_of(graph, op), tuple) or h.dtype != jnp.float32:
        return None
    idle = [i for i, axis in enumerate(axes) if axis.is_idle]
    axis, run = steps.norm_and_activation(graph, h, idle)
    if not run or run[-1].name not in _RISING or not graph.only_feeds(h, frozenset([op])):
        return None
    run = run[max((i + 1 for i, step in enumerate(run) if step.kind == "cast"), default=0) :]  # A cast may round.
    if not any(step.kind == "scale" for step in run):
        return None
    x, channels = graph.before_widening(run[0].source), Channels.of(h.aval.shape, axis)
    dtype = graph.dtypes.stored(x)
    if dtype.itemsize != 2 or not moments_of(graph, x, channels):
        return None
    if any(max(each.padding) >= each.taps for each in axes):
        return "some of its windows hold only padding"
    if why := affine.why_not(graph, run):
        return why
    activation = activations.resolve("activation", run[-1].name)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def activated(winning: jax.Array, centre: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
        return activation((winning.astype(jnp.float32) - centre) * scale + bias).astype(graph.dtypes.stored(y))

    def compute(arrays: dict[Value, Any]) -> list[Any]:
        vectors = affine.with_a_fixed_centre(affine.fold(run, arrays, channels.extent))
        centre, scale, bias = (jnp.expand_dims(each, [i for i in range(len(axes)) if i != axis]) for each in vectors)
        sign = jnp.sign(lax.stop_gradient(scale)).astype(dtype)
        winning, _ = pooling.with_winners(axes, jnp.asarray(arrays[x], dtype), sign)
        return [activated(winning, centre, scale, bias)]

    inputs, ops = list(dict.fromkeys([x, *steps.operands_of(run)])), [*steps.ops_of(run), op]
    return Rewrite(Fused(op.eqn, inputs, op.parent, outputs=[y], compute=compute), ops, ops)


PATTERN = Pattern("pooled norm", ("reduce_window_max",), _match)
