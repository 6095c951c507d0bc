"""Rebuilds calls that have rules of the user's, such as `custom_vjp`, so that those survive and are rewritten too.

A derivative's rule is reached by differentiating the original equation, which needs nothing of how JAX stores it. Only
the operands that are really perturbed are differentiated: a rule may refuse the others.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jconv import compat

if TYPE_CHECKING:
    from jconv.ir.interpreter import Interpreter
    from jconv.ir.program import Op


def custom_jvp(interpreter: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        floats = _float_outputs(op)

        def original(primals: Any, tangents: Any) -> Any:
            inputs = [primals[i] for i in moving]
            _, tangents, results = jax.jvp(_restricted(op, primals, moving), inputs, tangents, has_aux=True)
            return results, tangents

        avals = [value.aval for value in op.inputs]
        program, _ = op.trace(original, avals, [avals[i].to_tangent_aval() for i in moving])
        wanted = interpreter.result_dtypes(op)
        operands = [*primals, *(tangents[i] for i in moving)]
        results = interpreter.run_rule(program, operands, wanted + [wanted[i] for i in floats])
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
        primals, moving = [box.value for box in boxed], [i for i, box in enumerate(boxed) if box.perturbed]
        count, gradient_dtypes = len(primals), [jax.typeof(primals[i]).dtype for i in moving]
        pullback_tree: Any = None

        def original(primals: Any) -> Any:
            nonlocal pullback_tree
            inputs = [primals[i] for i in moving]
            _, pullback, results = jax.vjp(_restricted(op, primals, moving), *inputs, has_aux=True)
            residuals, pullback_tree = jax.tree.flatten(pullback)
            return results, residuals

        program, _ = op.trace(original, [value.aval for value in op.inputs])
        wanted = interpreter.result_dtypes(op)
        saved_avals = [value.aval for value in program.outputs[len(wanted) :]]
        results = interpreter.run_rule(program, primals, wanted + [None] * len(saved_avals))

        def pull(residuals: Any, cotangents: Any) -> Any:
            return pullback_tree.unflatten(residuals)(cotangents)

        def backward(residuals: Any, cotangents: Any) -> Any:
            program, _ = op.trace(pull, saved_avals, [op.outputs[i].aval.to_ct_aval() for i in floats])
            operands = [*residuals, *(_instantiated(cotangents[i]) for i in floats)]
            return tuple(_replaced([None] * count, moving, interpreter.run_rule(program, operands, gradient_dtypes)))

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
    split = op.params["num_callee_consts"] + op.params["num_res"]
    fixed, linear = ([value.aval for value in values] for values in (op.inputs[:split], op.inputs[split:]))

    def original(residuals: Any, cotangents: Any) -> Any:
        return jax.linear_transpose(lambda *args: list(op.bind([*residuals, *args])), *linear)(cotangents)

    def transposed(residuals: Any, cotangents: Any) -> Any:
        program, _ = op.trace(original, fixed, [value.aval for value in op.outputs])
        return interpreter.run_rule(program, [*residuals, *cotangents], [aval.dtype for aval in linear])

    forward = lambda residuals, args: interpreter.run(op.bodies[0].program, [*residuals, *args])
    return jax.custom_derivatives.linear_call(forward, transposed, list(args[:split]), list(args[split:]))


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


def _instantiated(cotangent: Any) -> Any:
    return jax.interpreters.ad.zeros_like_aval(cotangent.aval) if isinstance(cotangent, SymbolicZero) else cotangent
