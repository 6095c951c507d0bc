"""Recognises the named activations in a program, by comparing its ops with traces of the usual ways to write them.

A match has the activation's derivative as well as its value. So `maximum(x, 0)`, whose slope at zero is a half, is
not a ReLU, and neither is a function that computes one under a custom derivative of the user's.
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jconv import activations, compat
from jconv.ir.program import Op, Program, Value

_SPELLINGS: tuple[tuple[str, Callable[[jax.Array], jax.Array]], ...] = (
    *activations.NAMED.items(),
    ("relu", jax.nn.relu),
    ("relu6", jax.nn.relu6),
    ("hard_swish", jax.nn.hard_swish),
)
_KEEP_A_CONSTANT = ("broadcast_in_dim", "convert_element_type", "copy", "pvary")
_RULES: weakref.WeakKeyDictionary[Op, list[tuple[str, list[float | None]]]] = weakref.WeakKeyDictionary()

Producers = Mapping[Value, Op]


class Match(NamedTuple):
    name: str
    source: Value
    ops: frozenset[Op]


def ending_at(value: Value, producers: Producers) -> Match | None:
    """The activation whose result `value` is."""
    if value in producers and jnp.issubdtype(value.dtype, jnp.floating):
        for name, template in _templates(value.aval.dtype).get(producers[value].name, ()):
            if found := _match(template, value, producers):
                return Match(name, *found)
    return None


def stock_relu(op: Op) -> Callable[[jax.Array], jax.Array] | None:
    """`jax.nn.relu` or `relu6`, if `op` calls it. Rebuilt around its rule, it could no longer be recognised."""
    match = ending_at(op.outputs[0], {op.outputs[0]: op}) if looks_like_relu(op) else None
    return getattr(jax.nn, match.name) if match else None


def looks_like_relu(op: Op) -> bool:
    """Whether `op` is a custom derivative of `jax.nn.relu`'s or `relu6`'s function. The rule is not traced."""
    is_custom = op.name == "custom_jvp_call" and op.bodies and op.outputs
    if not is_custom or not jnp.issubdtype(op.outputs[0].dtype, jnp.floating):
        return False
    return any(_origin(relu.ops[-1]) == _origin(op) for _, relu in _templates(op.outputs[0].aval.dtype)[op.name])


def is_stock_softmax(op: Op) -> bool:
    """Whether `op` is `jax.nn.softmax` under JAX's own derivative rule, which is the default from 0.12."""
    is_custom = op.name == "custom_jvp_call" and op.bodies
    return bool(is_custom) and compat.custom_jvp_origin(op.eqn) == _softmax_origin(compat.has_new_custom_jvp())


def is_better_left(op: Op) -> bool:
    """Whether `op` is a call of JAX's own that holds no weight or product, and that patterns know only as it is."""
    return looks_like_relu(op) or is_stock_softmax(op)


def scalar(value: Value, producers: Producers) -> float | None:
    """The number that fills `value`, if it is known."""
    dtypes = [value.aval.dtype]
    while value in producers and producers[value].name in _KEEP_A_CONSTANT:
        value = producers[value].inputs[0]
        dtypes.append(value.aval.dtype)
    if value.constant is None or value.aval.shape or isinstance(value.constant, jax.core.Tracer):
        return None
    if not all(jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer) for dtype in dtypes):
        return None
    return float(functools.reduce(np.asarray, reversed(dtypes), value.constant))


def _templates(dtype: np.dtype) -> dict[str, list[tuple[str, Program]]]:
    """By the name of their last op."""
    return _traced_templates(dtype, compat.has_new_custom_jvp())


@functools.cache
def _traced_templates(dtype: np.dtype, _: bool) -> dict[str, list[tuple[str, Program]]]:
    """They outlast this call, so they must not depend on JAX's other settings during it."""
    found: dict[str, list[tuple[str, Program]]] = {}
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        for name, function in _SPELLINGS:
            # On a scalar, constants stay numbers even under `ensure_compile_time_eval`.
            program = Program.from_jaxpr(jax.make_jaxpr(function)(jax.ShapeDtypeStruct((), dtype)))
            found.setdefault(program.ops[-1].name, []).append((name, program))
            for op in program.ops:
                if op.name == "custom_jvp_call":
                    _rule(op)  # Or it would be traced under the settings of its first match.
    return found


@functools.cache
def _softmax_origin(_: bool) -> tuple[Any, Any]:
    with jax.softmax_custom_jvp(True):
        program = Program.from_jaxpr(jax.make_jaxpr(jax.nn.softmax)(jax.ShapeDtypeStruct((2,), jnp.float32)))
    return compat.custom_jvp_origin(program.ops[-1].eqn)


def _match(template: Program, result: Value, producers: Producers) -> tuple[Value, frozenset[Op]] | None:
    """The value to which `template` is applied to give `result`, and the ops that do it."""
    written = template.producers()

    def unify(want: Value, got: Value, bound: dict[Value, Value]) -> dict[Value, Value] | None:
        got = _off_the_mesh(got, producers)
        if want in bound:
            return bound if bound[want] is got else None
        if (number := scalar(want, written)) is not None:
            return bound if scalar(got, producers) == number else None
        if want.dtype != got.dtype or got.aval.shape != result.aval.shape:
            return None
        if want not in written:
            return bound | {want: got}
        if got not in producers or not _same_function(written[want], producers[got]):
            return None
        operands = producers[got].inputs
        for order in (operands, operands[::-1]) if written[want].name in ("add", "mul") else (operands,):
            matched: dict[Value, Value] | None = bound | {want: got}
            for pair in zip(written[want].inputs, order):
                matched = matched and unify(*pair, matched)
            if matched:
                return matched
        return None

    bound = unify(template.outputs[0], result, {})
    if bound is None:
        return None
    ops = [producers[got] for want, got in bound.items() if want in written]
    ops += [producers[value] for op in ops for value in op.inputs if _off_the_mesh(value, producers) is not value]
    return bound[template.inputs[0]], frozenset(ops)


def _off_the_mesh(value: Value, producers: Producers) -> Value:
    """Under a mesh, `jnp.where` reshards an operand that is on none. This is `value` before that."""
    op = producers.get(value)
    if op is None or op.name != "reshard" or any(value.aval.sharding.spec):
        return value
    return op.inputs[0] if op.inputs[0].aval.sharding.mesh.empty else value


def _same_function(want: Op, got: Op) -> bool:
    if (want.name, len(want.inputs), len(want.outputs)) != (got.name, len(got.inputs), len(got.outputs)):
        return False
    if want.name != "custom_jvp_call":
        return all(want.params.get(key) == got.params.get(key) for key in ("y", "accuracy"))
    return bool(got.bodies) and _origin(want) == _origin(got) and _rule(want) == _rule(got)


def _origin(op: Op) -> tuple[Any, ...]:
    """Where a function with a custom derivative was defined, and its rule."""
    inner = [inner.name for inner in op.bodies[0].program.ops if inner.name not in _KEEP_A_CONSTANT]
    return *compat.custom_jvp_origin(op.eqn), inner


def _rule(op: Op) -> list[tuple[str, list[float | None]]]:
    """The ops of a custom derivative, and their constants. All rules that `defjvps` makes have the same origin."""
    if op not in _RULES:
        derivative = lambda x: jax.jvp(lambda x: op.bind([x]), [x], [x])
        with op.eqn.ctx.manager:
            program = Program.from_jaxpr(jax.make_jaxpr(derivative)(op.inputs[0].aval))
        ops, producers = (inner for inner in program.ops if inner.name not in _KEEP_A_CONSTANT), program.producers()
        _RULES[op] = [(inner.name, [scalar(value, producers) for value in inner.inputs]) for inner in ops]
    return _RULES[op]
