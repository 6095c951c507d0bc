"""Rebuilds calls that have rules of the user's, such as `custom_vjp`, so that those survive and are rewritten too.

A derivative's rule is reached by differentiating the original equation, which needs nothing of how JAX stores it. Only
the operands that are really perturbed are differentiated: a rule may refuse the others.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jconv import compat

if TYPE_CHECKING:
    from jconv.ir.interpreter import Interpreter
    from jconv.ir.program import Op, Program


class Traced(NamedTuple):
    """A rule's programs, for a derivative by the operands at `moving`."""

    moving: Sequence[int]
    programs: Sequence[Program]


def custom_jvp(interpreter: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        moving, (rule,) = _rule(op, [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)])
        floats, wanted = _float_outputs(op), interpreter.result_dtypes(op)
        operands = [*primals, *(_instantiated(tangents[i]) for i in moving)]
        results = interpreter.run_rule(rule(), operands, wanted + [wanted[i] for i in floats])
        zeros = [SymbolicZero(value.aval.to_tangent_aval()) for value in op.outputs]
        return results[: len(wanted)], _replaced(zeros, floats, results[len(wanted) :])

    call = jax.custom_jvp(lambda *args: interpreter.run(op.bodies[0].program, args))
    call.defjvp(jvp, symbolic_zeros=True)
    return call(*args)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Saved:
    """What the forward rule leaves for the backward rule. JAX's caches keep a pytree's static parts for good."""

    residuals: list[Any]
    index: int = dataclasses.field(metadata={"static": True})  # Of the trace of the forward rule.


def custom_vjp(interpreter: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    floats = _float_outputs(op)
    backwards: list[Callable[..., Any]] = []

    def forward(*boxed: Any) -> Any:
        moving, (forward_rule, backward_rule) = _rule(op, [i for i, box in enumerate(boxed) if box.perturbed])
        primals, program, wanted = [box.value for box in boxed], forward_rule(), interpreter.result_dtypes(op)
        count, gradient_dtypes = len(primals), [jax.typeof(primals[i]).dtype for i in moving]
        results = interpreter.run_rule(program, primals, wanted + [None] * (len(program.outputs) - len(wanted)))

        def backward(residuals: Any, cotangents: Any) -> Any:
            operands = [*residuals, *(_instantiated(cotangents[i]) for i in floats)]
            gradients = interpreter.run_rule(backward_rule(), operands, gradient_dtypes)
            return tuple(_replaced([None] * count, moving, gradients))

        backwards.append(backward)
        return results[: len(wanted)], _Saved(results[len(wanted) :], len(backwards) - 1)

    call = compat.custom_vjp(lambda *args: interpreter.run(op.bodies[0].program, args))
    call.defvjp(forward, lambda saved, dy: backwards[saved.index](saved.residuals, dy), symbolic_zeros=True)
    return call(*args)


def custom_vmap(interpreter: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    def rule(axis_size: int, in_batched: Sequence[bool], *args: Any) -> Any:
        out_batched: list[bool] = []

        def original(*args: Any) -> Any:
            tree = op.params["in_tree"]
            results, batched = op.params["rule"](axis_size, list(tree.unflatten(in_batched)), *tree.unflatten(args))
            out_batched.extend(jax.tree.leaves(batched))
            return jax.tree.leaves(results)

        program, _ = op.trace(original, *map(jax.typeof, args))
        return interpreter.run_rule(program, args, interpreter.result_dtypes(op)), out_batched

    call = jax.custom_batching.custom_vmap(lambda *args: interpreter.run(op.bodies[0].program, args))
    call.def_vmap(rule)
    return call(*args)


def linear_call(interpreter: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    split = _fixed_count(op)

    def transposed(residuals: Any, cotangents: Any) -> Any:
        _, (rule,) = _rule(op, ())
        return interpreter.run_rule(rule(), [*residuals, *cotangents], [value.dtype for value in op.inputs[split:]])

    forward = lambda residuals, args: interpreter.run(op.bodies[0].program, [*residuals, *args])
    return jax.custom_derivatives.linear_call(forward, transposed, list(args[:split]), list(args[split:]))


def _rule(op: Op, moving: Sequence[int]) -> tuple[Sequence[int], Sequence[Callable[[], Program]]]:
    """The operands to differentiate by, and what gives the rule's programs. One that was traced ahead may take more."""
    if op.rule and set(moving) <= set(op.rule.moving):
        return op.rule.moving, [lambda program=program: program for program in op.rule.programs]
    return moving, TRACERS[op.name](op, moving)


def _jvp_tracers(op: Op, moving: Sequence[int]) -> list[Callable[[], Program]]:
    def original(primals: Any, tangents: Any) -> Any:
        inputs = [primals[i] for i in moving]
        _, tangents, results = jax.jvp(_restricted(op, primals, moving), inputs, tangents, has_aux=True)
        return results, tangents

    avals = [value.aval for value in op.inputs]
    return [lambda: op.trace(original, avals, [avals[i].to_tangent_aval() for i in moving])[0]]


def _vjp_tracers(op: Op, moving: Sequence[int]) -> list[Callable[[], Program]]:
    pullback_tree: Any = None

    def original(primals: Any) -> Any:
        nonlocal pullback_tree
        inputs = [primals[i] for i in moving]
        _, pullback, results = jax.vjp(_restricted(op, primals, moving), *inputs, has_aux=True)
        residuals, pullback_tree = jax.tree.flatten(pullback)
        return results, residuals

    def pull(residuals: Any, cotangents: Any) -> Any:
        return pullback_tree.unflatten(residuals)(cotangents)

    forward, _ = op.trace(original, [value.aval for value in op.inputs])
    saved = [value.aval for value in forward.outputs[len(op.outputs) :]]
    cotangents = [op.outputs[i].aval.to_ct_aval() for i in _float_outputs(op)]
    return [lambda: forward, lambda: op.trace(pull, saved, cotangents)[0]]


def _transpose_tracers(op: Op, _: Sequence[int]) -> list[Callable[[], Program]]:
    avals, split = [value.aval for value in op.inputs], _fixed_count(op)

    def original(residuals: Any, cotangents: Any) -> Any:
        return jax.linear_transpose(lambda *args: list(op.bind([*residuals, *args])), *avals[split:])(cotangents)

    return [lambda: op.trace(original, avals[:split], [value.aval for value in op.outputs])[0]]


TRACERS = {"custom_jvp_call": _jvp_tracers, "custom_vjp_call": _vjp_tracers, "linear_call": _transpose_tracers}
"""For an op and its moving operands, a function that traces each program of its rule."""


def _fixed_count(op: Op) -> int:
    return op.params["num_callee_consts"] + op.params["num_res"]


def _restricted(op: Op, primals: Sequence[Any], moving: Sequence[int]) -> Callable[..., Any]:
    """`op` as a function of the operands at `moving`. It returns the float results, and then all of them."""

    def call(*inputs: Any) -> Any:
        results = list(op.bind(_replaced(primals, moving, inputs)))
        return [results[i] for i in _float_outputs(op)], results

    return call


def _float_outputs(op: Op) -> list[int]:
    return [i for i, value in enumerate(op.outputs) if jnp.issubdtype(value.dtype, jnp.inexact)]


def _replaced(items: Sequence[Any], indices: Sequence[int], replacements: Sequence[Any]) -> list[Any]:
    new = dict(zip(indices, replacements))
    return [new.get(i, item) for i, item in enumerate(items)]


def _instantiated(array: Any) -> Any:
    return jax.interpreters.ad.zeros_like_aval(array.aval) if isinstance(array, SymbolicZero) else array
