"""Rules that rebuild `custom_jvp` and `custom_vjp` calls, so that the user's derivative survives and is rewritten too.

The user's rule is reached by differentiating the original equation, which needs nothing of how JAX stores it. Only
the operands that are really perturbed are differentiated: a rule may refuse the others.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend import source_info_util

from jconv.ir.program import Op, Program

if TYPE_CHECKING:
    from jconv.ir.interpreter import Interpreter, Rule


def _custom_jvp(interpreter: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        floats = _float_outputs(op)

        def original(primals: Any, tangents: Any) -> Any:
            inputs = [primals[i] for i in moving]
            _, tangents, results = jax.jvp(_restricted(op, primals, moving), inputs, tangents, has_aux=True)
            return results, tangents

        avals = [value.aval for value in op.inputs]
        program, _ = _trace(op, original, avals, [avals[i].to_tangent_aval() for i in moving])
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
    """What the forward rule leaves for the backward rule."""

    residuals: list[Any]
    backward: Callable[..., Any] = dataclasses.field(metadata={"static": True})


def _custom_vjp(interpreter: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    floats = _float_outputs(op)

    def forward(*boxed: Any) -> Any:
        primals, moving = [box.value for box in boxed], [i for i, box in enumerate(boxed) if box.perturbed]
        count, gradient_dtypes = len(primals), [jax.typeof(primals[i]).dtype for i in moving]

        def original(primals: Any) -> Any:
            inputs = [primals[i] for i in moving]
            _, pullback, results = jax.vjp(_restricted(op, primals, moving), *inputs, has_aux=True)
            return results, pullback

        program, (_, pullback) = _trace(op, original, [value.aval for value in op.inputs])
        wanted = interpreter.result_dtypes(op)
        saved_avals = [value.aval for value in program.outputs[len(wanted) :]]
        results = interpreter.run_rule(program, primals, wanted + [None] * len(saved_avals))

        def pull(residuals: Any, cotangents: Any) -> Any:
            return jax.tree.unflatten(jax.tree.structure(pullback), residuals)(cotangents)

        def backward(residuals: Any, cotangents: Any) -> Any:
            program, _ = _trace(op, pull, saved_avals, [op.outputs[i].aval.to_ct_aval() for i in floats])
            operands = [*residuals, *(_instantiated(cotangents[i]) for i in floats)]
            return tuple(_replaced([None] * count, moving, interpreter.run_rule(program, operands, gradient_dtypes)))

        return results[: len(wanted)], _Saved(results[len(wanted) :], backward)

    call = jax.custom_vjp(lambda *args: interpreter.run(op.bodies[0].program, args))
    call.defvjp(forward, lambda saved, cotangents: saved.backward(saved.residuals, cotangents), symbolic_zeros=True)
    return call(*args)


def _restricted(op: Op, primals: Sequence[Any], moving: Sequence[int]) -> Callable[..., Any]:
    """`op` as a function of the operands at `moving`. It returns the float results, and then all of them."""

    def call(*inputs: Any) -> Any:
        results = list(op.bind(_replaced(primals, moving, inputs)))
        return [results[i] for i in _float_outputs(op)], results

    return call


def _trace(op: Op, f: Callable[..., Any], *avals: Any) -> tuple[Program, Any]:
    with source_info_util.reset_name_stack():
        jaxpr, shapes = jax.make_jaxpr(f, return_shape=True)(*avals)
    return Program.from_jaxpr(jaxpr, op), shapes


def _float_outputs(op: Op) -> list[int]:
    return [i for i, value in enumerate(op.outputs) if jnp.issubdtype(value.aval.dtype, jnp.inexact)]


def _replaced(items: Sequence[Any], indices: Sequence[int], replacements: Sequence[Any]) -> list[Any]:
    new = dict(zip(indices, replacements))
    return [new.get(i, item) for i, item in enumerate(items)]


def _instantiated(cotangent: Any) -> Any:
    return jax.interpreters.ad.zeros_like_aval(cotangent.aval) if isinstance(cotangent, SymbolicZero) else cotangent


RULES: dict[str, Rule] = {"custom_jvp_call": _custom_jvp, "custom_vjp_call": _custom_vjp}
