"""A gated unit, `value * activation(gate)` of the two halves of one array, has its gradient written in one pass.

As it is traced, XLA writes each half's gradient, reads both for a bias's gradient, and then copies them together. Here
the halves lie along an axis of their own, and a select tells them apart, so all of that is one loop.
"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jconv import activations
from jconv.ir.program import Op, Value
from jconv.transforms.fusion import card, steps
from jconv.transforms.fusion.graph import Fused, Graph, Rewrite
from jconv.transforms.fusion.pattern import Pattern
from jconv.transforms.fusion.steps import Channels


def _match(graph: Graph, op: Op) -> Rewrite | str | None:
    (x,), halves = op.inputs, op.outputs
    shape, dtype = x.aval.shape, graph.dtypes.stored(x)
    if not card.current() or not graph.is_free(op) or op.is_backward or dtype.itemsize != 2 or len(halves) != 2:
        return None
    if op.params["axis"] != len(shape) - 1 or not all(isinstance(n, int) and n for n in shape):
        return None
    for gate, half in enumerate(halves):
        run = list(itertools.islice(steps.after(graph, half, Channels(shape[-1] // 2, 1)), 2))
        if [step.kind for step in run] == ["activation", "factor"] and run[1].operand is halves[1 - gate]:
            break
    else:
        return None
    if x.aval.sharding.spec[-1]:
        return "a mesh splits the axis that it halves"
    if not graph.only_feeds(halves[1 - gate], run[1].ops):
        return "its value has another user"
    for why in filter(None, (steps.why_not_in_kernel(graph, step, dtype) for step in run)):
        return why
    activation, result = activations.resolve("activation", run[0].name), run[1].result

    def compute(arrays: dict[Value, Any]) -> list[Any]:
        return [_gated(activation, gate, arrays[x]).astype(graph.dtypes.stored(result))]

    ops = [op, *steps.ops_of(run)]
    fused = Fused(op.eqn, [x], op.parent, outputs=[result], compute=compute, unrounded=run[0].ops)
    return Rewrite(fused, ops, ops)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _gated(activation: Any, gate: int, x: jax.Array) -> jax.Array:
    halves = jnp.split(x.astype(jnp.float32), 2, -1)
    return halves[1 - gate] * activation(halves[gate])


@_gated.defjvp
def _gated_jvp(activation: Any, gate: int, primals: Any, tangents: Any) -> Any:
    @functools.partial(jax.checkpoint, prevent_cse=False)  # Or a loop would save the slopes of each step.
    def tangent(*arrays: jax.Array) -> jax.Array:
        own, moved = (each.reshape(*each.shape[:-1], 2, -1).astype(jnp.float32) for each in arrays)
        other, is_gate = jnp.flip(own, -2), _is_half(gate, own)
        # Each half takes the activation anew. XLA would write out one that they shared.
        opening, slope = jax.jvp(activation, [jnp.where(is_gate, own, other)], [jnp.ones_like(own)])
        return (jnp.where(is_gate, other * slope, opening) * moved).sum(-2)

    return _gated(activation, gate, *primals), tangent(*primals, *tangents)


def _is_half(which: int, pairs: jax.Array) -> jax.Array:
    """The signs cancel. Without them all units would share one small mask, and XLA would merge their bias's sums."""
    signs = jnp.signbit(pairs).astype(jnp.int32)
    return signs + lax.broadcasted_iota(jnp.int32, pairs.shape, pairs.ndim - 2) == signs + which


PATTERN = Pattern("gated unit", ("split",), _match)
