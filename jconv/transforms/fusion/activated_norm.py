"""A batch, group or instance norm and a smooth activation, in a form whose backward pass writes only its result.

That pass first sums the gradient before the activation, and then uses it again. XLA finds an exponential too dear to
compute twice, so it writes that gradient out in float32 and reads it back twice. Here each use has its own copy of the
small operands, behind a barrier, and XLA sees nothing to share. The value is computed as it was written.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jconv import activations
from jconv.formulas import Formula
from jconv.ir.program import Op, Value
from jconv.transforms.fusion import card, steps
from jconv.transforms.fusion.graph import VIEWS, Fused, Graph, Rewrite, fits_float32, holds
from jconv.transforms.fusion.pattern import Pattern

_ARITHMETIC: dict[str, Callable[..., jax.Array]] = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
}
_CHEAP = ("relu", "relu6", "hard_swish")  # XLA repeats these of its own accord.
_SUMS, _LEAST_TERMS = 2**16, 512  # XLA gives a block 128 sums, and 32 terms of each at a time.
_LEAST_SHARING = 16  # The elements to each scale and bias.


def _match(graph: Graph, op: Op) -> Rewrite | str | None:
    x = op.inputs[0]
    half = graph.before_widening(x)
    if x.dtype != jnp.float32 or graph.dtypes.stored(half).itemsize != 2 or not _is_summed(graph, half):
        return None
    ops, terms, value = list[Op](), list[Value](), x
    while len(ops) < steps.MOST_STEPS and (term := _term(graph, op, value)):
        ops, terms, value = [*ops, op], [*terms, term], op.outputs[0]
        if len(graph.users[value]) != 1 or value in graph.returned:
            break
        (op,) = graph.users[value]
    scale, run = next((each for each in ops if each.name in ("mul", "div")), None), []
    for step in steps.after(graph, value, steps.Channels.of(value.aval.shape, value.aval.ndim - 1)) if scale else ():
        run.append(step)
        if step.kind != "cast":
            break
    if not scale or not run or run[-1].kind != "activation" or run[-1].name in _CHEAP or not card.current():
        return None
    stored = [graph.dtypes.stored(step.result) for step in run]
    if not all(fits_float32(dtype) and holds(dtype, graph.dtypes.stored(half)) for dtype in stored):
        return "a cast before its activation is meant to round, or is to float64"
    varying = [any(term.aval.shape and term.aval.shape[i] != 1 for term in terms) for i in range(x.aval.ndim)]
    shared = math.prod(n for n, varies in zip(x.aval.shape, varying) if not varies)
    if isinstance(shared, int) and shared < _LEAST_SHARING:
        return f"each of its scales and biases serves fewer than {_LEAST_SHARING} elements"
    names, name = tuple(each.name for each in ops), run[-1].name
    activation = name if isinstance(name, Formula) else activations.NAMED[name]

    def compute(arrays: dict[Value, Any]) -> list[Any]:
        small = [lax.broadcast_to_rank(jnp.asarray(arrays[term], jnp.float32), x.aval.ndim) for term in terms]
        return [_activated(names, activation, arrays[x], jnp.broadcast_arrays(*small)).astype(stored[-1])]

    inputs, replaced = list(dict.fromkeys([x, *terms])), [*ops, *steps.ops_of(run)]
    # With the name of its exponential, it would be recomputed behind a barrier on `x`, which it does not need.
    fused = Fused(scale.eqn, inputs, scale.parent, outputs=[run[-1].result], compute=compute, is_elementwise=True)
    return Rewrite(fused, replaced, replaced)


def _is_summed(graph: Graph, value: Value) -> bool:
    return any(
        op.name == "reduce_sum" or (op.name in (*VIEWS, "convert_element_type") and _is_summed(graph, op.outputs[0]))
        for op in graph.users[value]
    )


def _term(graph: Graph, op: Op, value: Value) -> Value | None:
    """What `op` shifts or scales `value` by, in float32, if that is a smaller array."""
    if op.name not in _ARITHMETIC or not graph.is_free(op) or graph.dtypes.stored(op.outputs[0]) != jnp.float32:
        return None
    is_first = op.inputs[0] is value
    term, shape = op.inputs[is_first], value.aval.shape
    fits = op.outputs[0].aval.shape == shape and term.aval.shape != shape
    return term if fits and (is_first or op.name in ("add", "mul")) else None


def _affine(names: Sequence[str], x: jax.Array, terms: Sequence[jax.Array]) -> jax.Array:
    for name, term in zip(names, terms):
        x = _ARITHMETIC[name](x, term)
    return x


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _activated(names: tuple[str, ...], activation: Any, x: jax.Array, terms: Sequence[jax.Array]) -> jax.Array:
    return activation(_affine(names, x, terms))


@_activated.defjvp
def _activated_jvp(names: tuple[str, ...], activation: Any, primals: Any, tangents: Any) -> Any:
    """However many the terms, they make one scale and one bias, so the transpose takes two sums."""
    (x, terms), (dx, d_terms) = primals, tangents
    centre = terms[0] if names[0] == "sub" else jnp.zeros_like(terms[0])

    def line(terms: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        return jax.jvp(lambda x: _affine(names, x, terms), [centre], [jnp.ones_like(centre)])

    (_, scale), (d_bias, d_scale) = jax.jvp(line, [terms], [d_terms])

    @functools.partial(jax.checkpoint, prevent_cse=False)  # Or a loop would save the slopes of each step.
    def tangent(x: jax.Array, terms: Any, centre: Any, scale: Any, dx: Any, d_scale: Any, d_bias: Any) -> jax.Array:
        first = lax.optimization_barrier(terms)
        second = lax.optimization_barrier(first)
        through = lambda terms, dz: jax.jvp(activation, [_affine(names, x, terms)], [dz])[1]
        return through(first, dx * scale) + through(second, _line(x - centre, d_scale, d_bias))

    return _activated(names, activation, x, terms), tangent(x, terms, centre, scale, dx, d_scale, d_bias)


def _line(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    """`x * scale + bias`, whose transpose takes each image's sums in parts.

    Whole, they would not fill a card, and XLA would write out their terms first. It splits a batch's sums itself.
    """
    axis = next((i for i, n in enumerate(x.shape) if n != scale.shape[i]), 0)
    if not axis or not isinstance(x.size, int) or not x.size or any(jax.typeof(x).sharding.spec[1:]):
        return x * scale + bias
    most = min(_SUMS // scale.size, x.size // scale.size // _LEAST_TERMS)
    parts = max(n for n in range(1, max(most, 1) + 1) if x.shape[axis] % n == 0)
    split = lambda shape, rest: (*shape[:axis], parts, rest, *shape[axis + 1 :])
    spread = lambda term: jnp.broadcast_to(jnp.expand_dims(term, axis), split(term.shape, 1))
    scale, bias = lax.optimization_barrier((spread(scale), spread(bias)))
    return (x.reshape(split(x.shape, x.shape[axis] // parts)) * scale + bias).reshape(x.shape)


PATTERN = Pattern("activated norm", ("sub", "mul", "div"), _match)
