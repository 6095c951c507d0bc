"""A batch norm of a half array, in a form whose gradient takes two sums over the batch instead of three.

The mean's gradient is the bias's times `-scale`, so it needs no sum of its own. XLA computes two sums in one pass.
"""

import itertools
from typing import Any

import jax.numpy as jnp

from jconv.ir.program import Op, Value
from jconv.transforms.fusion import affine, steps
from jconv.transforms.fusion.graph import Fused, Graph, Rewrite
from jconv.transforms.fusion.moments import moments_of
from jconv.transforms.fusion.pattern import Pattern
from jconv.transforms.fusion.steps import Channels

_MOST_USERS = 64  # A norm's input has a few. Each may start a search of all the others.


def _match(graph: Graph, op: Op) -> Rewrite | str | None:
    x, mean = op.inputs
    axes = [axis for axis, extent in enumerate(mean.aval.shape) if extent != 1]
    if len(axes) != 1 or not x.aval.shape:
        return None
    channels, half = Channels.of(x.aval.shape, axes[0]), graph.before_widening(x)
    first = steps.as_step(graph, op, x, channels)
    if len(graph.users[half]) + len(graph.users[x]) > _MOST_USERS:
        return None
    if first is None or first.kind != "shift" or not (moments := moments_of(graph, half, channels)):
        return None
    if graph.dtypes.stored(half).itemsize != 2 or graph.dtypes.stored(first.result) != jnp.float32:
        return "it does not normalise a half array in float32"
    if all(moment.power == 1 or moment.is_centred for moment in moments):
        return "its squares are not summed beside its mean: any variance takes a second pass"
    run = [first]
    for step in itertools.takewhile(lambda step: step.is_affine, steps.after(graph, first.result, channels)):
        if affine.why_not(graph, [*run, step]):
            break
        run.append(step)
    if len(run) < 2:
        return "no scale or bias of its own follows the centring"

    def compute(arrays: dict[Value, Any]) -> list[Any]:
        spread = lambda vector: vector.reshape([channels.extent if i in axes else 1 for i in range(x.aval.ndim)])
        centre, scale, bias = map(spread, affine.with_a_fixed_centre(affine.fold(run, arrays, channels.extent)))
        return [(arrays[x] - centre) * scale + bias]

    ops = steps.ops_of(run)
    eqn = next((inner.eqn for inner in ops if inner.name in ("mul", "div")), op.eqn)
    inputs = list(dict.fromkeys([x, *steps.operands_of(run)]))
    fused = Fused(eqn, inputs, op.parent, outputs=[run[-1].result], compute=compute, is_elementwise=True)
    return Rewrite(fused, ops, ops)


PATTERN = Pattern("batch norm", ("sub",), _match)
