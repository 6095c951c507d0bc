"""Runs a checked call in float32 and in TF32, and sets the tolerances that other runs are held to."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jconv.ir.program import Op
from precision.cast.requests import asks_for_precision
from precision.check import comparing
from precision.check.checked_call import CheckedCall, jit_for_a_few_runs
from precision.check.corners import Corners, Holder, Tape
from precision.check.lifting import is_float
from precision.loss_scale import LossScale, is_float_array
from precision.policy import PRODUCTS

_RTOL, _GRAD_RTOL = 2e-3, 2e-2
_COARSER = 8  # bfloat16 has three bits fewer than float16 and TF32.
_DISTURBANCES = 1 + 2**-20, 1 - 3 * 2**-21  # Two, since noise of a few bits may repeat by chance.
_GOLDEN_RATIO = 1.618  # Its multiples spread evenly.


@dataclasses.dataclass(frozen=True)
class Settings:
    """What the user asked of a check."""

    scale: ArrayLike | LossScale | None = None
    rtol: float | None = None
    grad_rtol: float | None = None
    atol: float = 0

    def __post_init__(self) -> None:
        if self.given_scale is not None and not 0 < self.given_scale < math.inf:
            raise ValueError(f"scale must be a positive number or a LossScale, but is {self.scale!r}")
        for name in "rtol", "grad_rtol", "atol":
            if (value := getattr(self, name)) is not None and not (
                isinstance(value, numbers.Real) and float(value) >= 0
            ):
                raise ValueError(f"{name} must be a number that is not negative, but is {value!r}")

    @functools.cached_property
    def given_scale(self) -> float | None:
        value: Any = getattr(self.scale, "value", self.scale)
        return None if value is None else float(jax.device_get(value))


class Reference:
    """The float32 results of a checked call. Whatever `f` itself does in half is lifted to float32.

    Attributes:
      nonfinite: whether they are bad already.
      baseline: each leaf's error in TF32.
      tolerances: as they were asked for. Integers have none.
      is_lenient: which of them are no tighter than usual. Who asks for less means it, and gets no allowance.
      coarseness: how many times TF32's rounding error each leaf's half dtype has.
      sizes: what each leaf's error is relative to.
    """

    def __init__(self, checked: CheckedCall, dtype: np.dtype, settings: Settings) -> None:
        self.checked, self.given_scale = checked, settings.given_scale
        self.needs_scale = checked.is_gradient.any() and jnp.float16 in (dtype, *checked.own_dtypes)
        program = checked.plain
        self._corners = corners = Corners(program)
        self._compiled = jit_for_a_few_runs(
            lambda inputs, *options: _Float32(corners, *options).record(program, inputs), program
        )
        self._tape = corners.blank()
        self._draws: list[np.ndarray] = []
        self.want, tape = self._run()
        self._tape = jax.device_get(tape)
        self._measure()

        is_coarse = checked.is_bfloat16 | (jnp.bfloat16 in (dtype, *checked.own_dtypes))
        self.coarseness = np.where(is_coarse, _COARSER, 1)
        usual = self.coarseness * np.where(checked.is_gradient, _GRAD_RTOL, _RTOL)
        given = [settings.grad_rtol if is_gradient else settings.rtol for is_gradient in checked.is_gradient]
        asked = np.array([default if value is None else value for value, default in zip(given, usual)])
        self.is_lenient = checked.is_float & (asked >= usual)
        if settings.rtol is None and not self.nonfinite and any(op.is_backward for op in checked.program.walk()):
            grad_rtol = _GRAD_RTOL * self.coarseness.min() if settings.grad_rtol is None else settings.grad_rtol
            asked = np.minimum(asked, self._update_tolerances(grad_rtol))
        slack = comparing.relative([settings.atol * math.sqrt(want.size) for want in self.want], self.sizes)
        self.tolerances = np.where(checked.is_float, asked + slack, 0)

    def held_baselines(self, draws: int) -> np.ndarray:
        """Each leaf's error in TF32 with the corners held, once for each of several ways to round."""
        for draw in range(len(self._draws), draws):
            grid = 2 ** (draw * _GOLDEN_RATIO % 1)
            self._draws.append(self.errors(self._run(tf32=True, grid=grid, radius=np.inf)[0]))
        return np.array(self._draws[:draws])

    def errors(self, got: Sequence[np.ndarray], want: Sequence[np.ndarray] | None = None) -> np.ndarray:
        return comparing.errors(self._yardsticks, got, self.want if want is None else want)

    def errors_at(self, scale: float) -> np.ndarray:
        """What a loss scale alone does to the float32 results."""
        return self.errors(self._run(scale=scale)[0])

    def _run(
        self, tf32: bool = False, grid: float = 1, factor: float = 1, radius: float = 0, scale: float = 1
    ) -> tuple[list[np.ndarray], Tape]:
        options = self._tape, list(self._corners.radii(radius)), tf32, np.float32(grid), np.float32(factor)
        results, tape = self._compiled([*self.checked.inputs, np.float32(scale)], *options)
        return self.checked.fetch(results, scale), tape

    def _measure(self) -> None:
        """Finds what each leaf's error is relative to."""
        checked, in_tf32 = self.checked, self._run(tf32=True)[0]
        # A loss that is infinite is no mask, but a scalar beside it may be, as the best loss so far is at the start.
        may_mask = ~checked.is_gradient & [
            want.size > 1 or not path.startswith("output") for want, path in zip(self.want, checked.paths)
        ]
        # TF32 alone is exact for small integers.
        has_entries = (may_mask & checked.is_float & [want.size > 1 for want in self.want]).any()
        rounded = self._run(tf32=True, factor=1 + 2**-11)[0] if has_entries else in_tf32
        # With no product, an added mask is all that is left. A loop might then never end.
        can_zero = has_entries and all(op.name != "while" for op in checked.plain.walk())
        bare = self._run(factor=0)[0] if can_zero else rounded
        infinities = [-np.inf, np.inf] if self._is_given_infinity() else [-np.inf]
        self._yardsticks = [
            comparing.yardstick(want, other if can else None, rest if can_zero else None, infinities)
            for want, other, rest, can in zip(self.want, rounded, bare, may_mask)
        ]
        self.nonfinite = not np.isfinite(self.sizes).all()
        wholes = comparing.wholes(self.sizes, checked.is_gradient, checked.is_float)
        if not self.nonfinite and (checked.is_float & comparing.may_be_zero(self.sizes, wholes)).any():
            # TF32 can scramble a leaf that is not zero, so it counts only where it moves one by many times its size.
            noises = [self.errors(self._run(factor=factor, radius=np.inf)[0]) for factor in _DISTURBANCES]
            is_zero = comparing.is_zero(self.sizes, np.max([*noises, self.errors(in_tf32) / 256], axis=0), wholes)
            self._yardsticks = [
                dataclasses.replace(yardstick, size=whole) if zero else yardstick
                for yardstick, whole, zero in zip(self._yardsticks, wholes, is_zero)
            ]
        self.baseline = self.errors(in_tf32)

    @property
    def sizes(self) -> np.ndarray:
        return np.array([yardstick.size for yardstick in self._yardsticks])

    def _is_given_infinity(self) -> bool:
        """Whether +inf in an output may be a mask, rather than an overflow or a division by zero."""
        if not any(is_float(want) and np.isposinf(want).any() for want in self.want):
            return False
        constants = (value.constant for op in self.checked.plain.walk() for value in op.inputs)
        given = *constants, *(value.constant for value in self.checked.plain.outputs), *self.checked.inputs
        return any(np.isinf(np.asarray(x)).any() for x in given if is_float(x))

    def _update_tolerances(self, grad_rtol: float) -> np.ndarray:
        """A training step changes a weight by less than `rtol`, which would pass even if the change were lost.

        The bound is loose for one leaf, because Adam turns the rounding of a tiny gradient into a full step.
        """
        checked = self.checked
        inputs = [np.asarray(array) for array in checked.inputs if is_float_array(array)]
        is_output = checked.is_float & ~checked.is_gradient
        updates = np.array([comparing.update(want, inputs if out else []) for want, out in zip(self.want, is_output)])
        allowed = comparing.relative(updates / 2 + grad_rtol * comparing.norm(updates), self.sizes)
        return np.where(updates > 0, allowed + 4 * self.baseline + np.finfo(np.float32).eps, np.inf)


class _Float32(Holder):
    """The reference, the TF32 baseline and a slightly disturbed reference, as one program that is compiled once.

    `options` are `_disturbed`'s, for the operands of each product.
    """

    def __init__(self, corners: Corners, tape: Tape, radii: Any, *options: jax.Array) -> None:
        super().__init__(corners, tape, radii)
        self._options = options

    def compute(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        if op.name in PRODUCTS:
            rounds = not asks_for_precision(op)  # No card rounds a product that does.
            is_float32 = lambda arg: getattr(arg, "dtype", None) == jnp.float32
            args = [_disturbed(arg, *self._options, rounds=rounds) if is_float32(arg) else arg for arg in args]
        return super().compute(op, args)


@functools.partial(jax.jit, static_argnames="rounds")
def _disturbed(x: jax.Array, tf32: jax.Array, grid: jax.Array, factor: jax.Array, rounds: bool) -> jax.Array:
    """Each `grid` gives another rounding error of TF32's size, to the values that TF32 would round."""
    if rounds:
        x = jnp.where(tf32 & (lax.reduce_precision(x, 8, 10) != x), lax.reduce_precision(x * grid, 8, 10) / grid, x)
    return x * factor
