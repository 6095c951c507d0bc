"""The loss scale of a check: which one suits, and whether the scale itself changes the gradients."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from jconv.ir import source
from jconv.ir.interpreter import Interpreter, Rule
from jconv.ir.program import Op, Program
from precision.check import bisection, comparing
from precision.check.faults import Fault
from precision.check.lifting import Lifted, is_float
from precision.check.reference import Reference

_FIRST_EXPONENT, _EXPONENTS = 15, range(-40, 61)
FIRST_SCALE = 2.0**_FIRST_EXPONENT  # LossScale's default.


@dataclasses.dataclass(frozen=True)
class Outcome:
    errors: np.ndarray
    scale: float


def at_best_scale(reference: Reference, errors_at: Callable[[float], np.ndarray], ample: np.ndarray) -> Outcome:
    """The outcome at the given scale, or else at the largest power of two that leaves the gradients finite.

    No larger scale than the first is sought if the gradients' errors are within `ample` there.
    """
    is_gradient = reference.checked.is_gradient
    at = functools.cache(lambda scale: Outcome(errors_at(scale), scale))
    if reference.given_scale or not reference.needs_scale or reference.nonfinite:
        return at(reference.given_scale or 1.0)
    first = at(FIRST_SCALE)
    if np.isinf(first.errors[~is_gradient]).any() or (first.errors <= ample)[is_gradient].all():
        return first  # No scale mends the forward pass.
    finite, overflows, exponent, stride = _EXPONENTS.start - 1, _EXPONENTS.stop, _FIRST_EXPONENT, 2
    while overflows - finite > 1:  # The answer is usually near the first, so the strides start short.
        if np.isfinite(at(2.0**exponent).errors[is_gradient]).all():
            finite, exponent = exponent, min(exponent + stride, (exponent + overflows) // 2)
        else:
            overflows, exponent = exponent, max(exponent - stride, (finite + exponent) // 2)
        stride *= 2
    if finite == _EXPONENTS[-1] and (first.errors <= 2 * at(2.0**finite).errors).all():
        return first  # No gradient passes through float16.
    return at(2.0**finite if finite in _EXPONENTS else 1.0)


def dependence(reference: Reference, scale: float) -> tuple[Fault, Outcome] | None:
    """The backward rule that is not linear in its cotangent, if there is one that matters at `scale`.

    Training starts from the first scale whether or not any op is in half, so that one is tried too.
    """
    checked = reference.checked
    rules = [op for op in checked.program.walk() if op.name == "custom_vjp_call"]
    usual = [FIRST_SCALE] if reference.needs_scale and not reference.given_scale else []
    for tried in sorted({scale, *usual} - {1.0}) if rules and checked.is_gradient.any() else ():
        errors = reference.errors_at(tried)
        if np.isfinite(errors).all() and (errors > reference.tolerances).any():
            op = rules[0] if len(rules) == 1 else _find_rule(reference, rules, tried)
            remedy = (
                f"Its backward rule{_rule_name(op)} is not linear in the gradient, so a loss scale of {power(tried)} "
                "changes the result, in any dtype. If it clips, clip the unscaled gradients instead, or multiply its "
                "threshold by the scale; or use bfloat16, which needs no loss scale."
            )
            fault = Fault("scale", "backward", op.source, op.name, remedy, layer=checked.layers[op])
            return fault, Outcome(errors, tried)
    return None


def power(scale: float) -> str:
    return f"2**{math.log2(scale):.0f}" if math.log2(scale).is_integer() else f"{scale:g}"


def _rule_name(op: Op) -> str:
    origin = getattr(getattr(op.params.get("bwd"), "debug_info", None), "func_src_info", None) or ""
    name, found, line = origin.partition(" at ")
    return f", {name} at {source.shorten(line)}," if found else ""


def _find_rule(reference: Reference, rules: Sequence[Op], scale: float) -> Op:
    """Lets only some rules see the scale, and bisects."""
    checked, inputs = reference.checked, [*reference.checked.inputs, np.float32(scale)]

    def results(factors: jax.Array, *inputs: Any) -> list[Any]:
        return checked.differentiate(_Unscaler(dict(zip(rules, factors))), checked.program)(*inputs)

    program = Program.from_jaxpr(jax.make_jaxpr(results)(np.ones(len(rules), np.float32), *inputs))
    compiled = jax.jit(lambda *args: Lifted().run(program, args))

    def harm(rows: Sequence[int]) -> float:
        factors = np.array([1 if row in rows else scale for row in range(len(rules))], np.float32)
        errors = reference.errors(checked.fetch(compiled(factors, *inputs), scale))
        return comparing.excess(errors, reference.tolerances)

    return rules[bisection.most_harmful(range(len(rules)), harm)]


@jax.custom_vjp
def _gradient_times(x: jax.Array, factor: jax.Array) -> jax.Array:
    return x


_gradient_times.defvjp(lambda x, factor: (x, factor), lambda factor, dy: ((dy * factor).astype(dy.dtype), None))


def _unscaled(interpreter: _Unscaler, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    factor = interpreter.factors.get(op, 1.0)
    results = op.bind([_gradient_times(arg, factor) if is_float(arg) else arg for arg in args])
    return [_gradient_times(result, 1 / factor) if is_float(result) else result for result in results]


@dataclasses.dataclass
class _Unscaler(Interpreter):
    """Divides the cotangent that each backward rule gets by a factor, and multiplies what it gives."""

    factors: Mapping[Op, Any]
    rules: ClassVar[Mapping[str, Rule]] = {"custom_vjp_call": _unscaled}
