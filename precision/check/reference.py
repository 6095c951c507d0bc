"""Runs a checked call in float32, once, and then under any number of policies."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jconv.ir.interpreter import Interpreter, Rule
from jconv.ir.program import Op, Program
from precision.cast.casting import Caster, at_highest_precision
from precision.cast.painting import Painting, is_float32, paint
from precision.check import comparing
from precision.check.checked_call import CheckedCall, Differentiated, halves_made
from precision.check.comparing import Leaf
from precision.loss_scale import LossScale, is_float_array
from precision.policy import PRODUCTS, Policy

_RTOL, _GRAD_RTOL = 2e-3, 2e-2
_FIRST_EXPONENT, _EXPONENTS = 15, range(-40, 61)
_DISTURBANCES = 1 + 2**-20, 1 - 3 * 2**-21  # Two, since noise of a few bits may repeat by chance.
# XLA may skip roundings, but need not. What passes without that help passes however the program is later fused.
STRICT = {"xla_allow_excess_precision": False}

Run = Callable[[float], list[np.ndarray]]
"""From a loss scale to a checked call's results."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    errors: np.ndarray
    scale: float
    has_half: bool = True  # Whether any op used the half dtype.


class Reference:
    """The float32 results of a checked call, and the tolerances that other results are held to."""

    def __init__(
        self,
        checked: CheckedCall,
        dtype: np.dtype,
        scale: ArrayLike | LossScale | None,
        rtol: float | None,
        grad_rtol: float | None,
        atol: float,
    ) -> None:
        self.checked, self._dtype = checked, dtype
        self.given_scale = None if scale is None else float(getattr(scale, "value", scale))  # type: ignore[arg-type]
        if self.given_scale is not None and not 0 < self.given_scale < math.inf:
            raise ValueError(f"scale must be a positive number or a LossScale, but is {scale!r}")
        for name, value in {"rtol": rtol, "grad_rtol": grad_rtol, "atol": atol}.items():
            if value is not None and not (isinstance(value, numbers.Real) and float(value) >= 0):
                raise ValueError(f"{name} must be a number that is not negative, but is {value!r}")
        usual = [tolerance * (8 if dtype == jnp.bfloat16 else 1) for tolerance in (_RTOL, _GRAD_RTOL)]
        asked = [default if given is None else given for given, default in zip((rtol, grad_rtol), usual)]

        program = checked.staged(Interpreter(), checked.in_float32)
        compiled = jax.jit(lambda inputs, *settings: _Float32(*settings).run(program, inputs))
        inputs = [*checked.inputs, np.float32(1)]
        run = lambda tf32, factor: checked.fetch(compiled(inputs, tf32, np.float32(factor)), 1)
        self._want, rounded = run(False, 1), run(True, 1)
        self._sizes = np.array([comparing.norm(comparing.unmasked(*pair)) for pair in zip(self._want, rounded)])
        self.nonfinite = not np.isfinite(self._sizes).all()
        in_tf32 = self._distances(rounded)
        del rounded
        wholes = comparing.wholes(self._sizes, checked.is_gradient, checked.is_float)
        if not self.nonfinite and comparing.may_be_zero(self._sizes, wholes).any():
            # TF32 can scramble a leaf that is not zero, so it counts only where it moves one by many times its size.
            noises = [self._distances(run(False, factor)) for factor in _DISTURBANCES] + [np.divide(in_tf32, 256)]
            self._sizes = comparing.yardsticks(self._sizes, np.max(noises, axis=0), wholes)
        self.baseline = comparing.relative(in_tf32, list(self._sizes))

        slack = comparing.relative([atol * math.sqrt(want.size) for want in self._want], list(self._sizes))
        self.tolerances = np.where(checked.is_gradient, asked[1], asked[0])
        if rtol is None and not self.nonfinite and any(op.is_backward for op in checked.program.walk()):
            self.tolerances = np.minimum(self.tolerances, self._update_tolerances(asked[1]))
        self.tolerances = self.tolerances + slack
        # A tolerance that is tighter than usual says nothing about the model.
        limits = np.maximum(self.tolerances, np.where(checked.is_gradient, usual[1], usual[0]))
        self.sensitive = not self.nonfinite and bool((self.baseline > limits).any())

    def _update_tolerances(self, grad_rtol: float) -> np.ndarray:
        """A training step changes a weight by less than `rtol`, which would pass even if the change were lost.

        The bound is loose for one leaf, because Adam turns the rounding of a tiny gradient into a full step.
        """
        checked = self.checked
        inputs = [np.asarray(array) for array in checked.inputs if is_float_array(array)]
        is_output = checked.is_float & ~checked.is_gradient
        updates = np.array([comparing.update(want, inputs if out else []) for want, out in zip(self._want, is_output)])
        allowed = comparing.relative(list(updates / 2 + grad_rtol * comparing.norm(updates)), list(self._sizes))
        return np.where(updates > 0, allowed + 4 * self.baseline + np.finfo(np.float32).eps, np.inf)

    def paint(self, policy: Policy, *, warn: bool = False) -> Painting:
        return paint(self.checked.program, policy, self.checked.pins.kept(policy, warn=warn))

    def run(self, policy: Policy, *, warn: bool = False) -> Outcome:
        """Runs exactly what `autocast` would."""
        checked = self.checked
        results = checked.differentiate(Caster(self.paint(policy, warn=warn)), checked.program)
        compiled = jax.jit(results, compiler_options=STRICT)
        run = lambda scale: checked.fetch(compiled(*checked.inputs, np.float32(scale)), scale)
        # The painting would not show what the rules of custom derivatives do.
        program = Program.from_jaxpr(compiled.trace(*checked.inputs, np.float32(1)).jaxpr)
        if checked.inner_policies or any(policy.dtype in halves_made(op) for op in program.walk()):
            return self.at_best_scale(run)
        scale = self.given_scale or 1.0
        return Outcome(self.errors(run(scale)), scale, has_half=False)

    def at_best_scale(self, run: Run) -> Outcome:
        """The outcome at the given scale, or else at the largest power of two that leaves the gradients finite."""
        is_gradient = self.checked.is_gradient
        at = functools.cache(lambda scale: Outcome(self.errors(run(scale)), scale))
        if self.given_scale or self._dtype == jnp.bfloat16 or self.nonfinite or not is_gradient.any():
            return at(self.given_scale or 1.0)
        first = at(2.0**_FIRST_EXPONENT)
        # No scale mends the forward pass, and a larger one cannot matter to gradients that are well within tolerance.
        if np.isinf(first.errors[~is_gradient]).any() or (8 * first.errors <= self.tolerances)[is_gradient].all():
            return first
        finite, overflows, exponent = _EXPONENTS.start - 1, _EXPONENTS.stop, _FIRST_EXPONENT
        while overflows - finite > 1:
            if np.isfinite(at(2.0**exponent).errors[is_gradient]).all():
                finite = exponent
            else:
                overflows = exponent
            exponent = (finite + overflows) // 2
        return at(2.0**finite if finite in _EXPONENTS else 1.0)

    def errors(self, results: Sequence[np.ndarray]) -> np.ndarray:
        return comparing.relative(self._distances(results), list(self._sizes))

    def leaves(self, outcome: Outcome) -> tuple[Leaf, ...]:
        columns = (column.tolist() for column in (outcome.errors, self.baseline, self.tolerances))
        return tuple(map(Leaf, self.checked.paths, *columns))

    def passes(self, outcome: Outcome) -> bool:
        return all(leaf.ok for leaf in self.leaves(outcome))

    def _distances(self, results: Sequence[np.ndarray]) -> list[float]:
        return list(map(comparing.distance, results, self._want))


def _product(interpreter: _Float32, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    if not all(map(is_float32, op.inputs)):
        return op.bind(args)
    tf32, factor = interpreter.tf32, interpreter.factor
    args = [jnp.where(tf32, lax.reduce_precision(arg, 8, 10), arg) * factor for arg in args]
    return op.bind(args, **at_highest_precision(op))


@dataclasses.dataclass
class _Float32(Differentiated):
    """The reference, the TF32 baseline and a slightly disturbed reference, as one program that is compiled once."""

    tf32: jax.Array
    factor: jax.Array
    rules: ClassVar[Mapping[str, Rule]] = dict.fromkeys(PRODUCTS, _product)
