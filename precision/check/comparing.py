"""Measures results against float32, leaf by leaf."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

# A leaf is taken for zero if it is this small beside its fellows, and float32 cannot reproduce it to this accuracy.
_NEGLIGIBLE, _IRREPRODUCIBLE = 1e-4, 0.03
# A mask that is added to a value is at least this large, and rounding moves the sum by less than this share of it.
_LEAST_ADDED_MASK, _STILL = 16, 2.0**-15
_MASK_RATIO = 4  # A mask any smaller beside the other entries hides little.


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One output or gradient.

    Attributes:
      path: starts with "output", "aux", "state" (of Flax NNX modules) or "grad".
      error: ‖got − want‖ / ‖want‖ under autocast; infinite if either is not finite. Where the true value is zero, the
        divisor is the norm of all the outputs, or of all the gradients. For integers and booleans, the share that
        differs.
      baseline_error: the same for float32 with the operands of products rounded to TF32.
      tolerance: the largest error that passes. It includes what near ties add, if the arithmetic is sound.
      held_error: the error of the arithmetic alone, with near ties held as in float32; None if that was not needed.
      held_tolerance: the largest such error that passes.
    """

    path: str
    error: float
    baseline_error: float
    tolerance: float
    held_error: float | None = None
    held_tolerance: float | None = None

    @property
    def ok(self) -> bool:
        """Whether the error is finite and within the tolerance."""
        return self.error <= self.tolerance and math.isfinite(self.error)


@dataclasses.dataclass(frozen=True)
class Yardstick:
    """What one leaf's error is relative to."""

    size: float  # The norm of its entries that are not masked.
    masked: np.ndarray | None = None

    def error(self, got: np.ndarray, want: np.ndarray) -> float:
        if not np.issubdtype(want.dtype, np.inexact):
            return float(np.mean(got != want)) if want.size else 0.0
        if self.masked is None:
            return _ratio(distance(got, want), self.size)
        # A mask is measured by its own size, and may become infinite.
        kept = self.masked & (got != np.copysign(np.inf, want))
        of_mask = _ratio(distance(got[kept], want[kept]), norm(want[kept]))
        return max(of_mask, _ratio(distance(got[~self.masked], want[~self.masked]), self.size))


def yardstick(
    want: np.ndarray, rounded: np.ndarray | None, bare: np.ndarray | None, infinities: Sequence[float]
) -> Yardstick:
    """Finds the masks in an output, which would hide its error: `infinities`, and large entries that rounding spares.

    `rounded` is the leaf from a run with some rounding, or None for a leaf that can hold no mask. `bare` is from
    a run in which every product is zero, if there was one: what is added to a mask may move too much for `rounded`.
    """
    if not np.issubdtype(want.dtype, np.inexact):
        return Yardstick(1.0)
    if rounded is None or np.iscomplexobj(want):
        return Yardstick(norm(want))
    masked, sizes = np.isin(want, infinities), np.abs(want)
    with np.errstate(invalid="ignore", over="ignore"):
        still = np.abs(rounded - want) <= np.where(sizes >= _LEAST_ADDED_MASK, _STILL * sizes, 0)
        if bare is not None:
            still |= (sizes >= _LEAST_ADDED_MASK) & (_MASK_RATIO * np.abs(bare - want) < sizes)
    if (others := want[~still & ~masked]).size:
        masked |= still & (sizes > _MASK_RATIO * norm(others) / math.sqrt(others.size))
    return Yardstick(norm(want[~masked]), masked) if masked.any() else Yardstick(norm(want))


def errors(yardsticks: Sequence[Yardstick], got: Sequence[np.ndarray], want: Sequence[np.ndarray]) -> np.ndarray:
    return np.array(list(map(Yardstick.error, yardsticks, got, want)))


def excess(errors: np.ndarray, limits: np.ndarray) -> float:
    """The largest error, in units of its limit. An integer has no tolerance, and counts for the share that is wrong."""
    return max(_ratio(error, limit) if limit or not error else 1 + 100 * error for error, limit in zip(errors, limits))


def norm(array: np.ndarray) -> float:
    flat = array.ravel()
    with np.errstate(over="ignore", invalid="ignore"):
        squares = float(np.vdot(flat, flat).real)
    if 1e-20 < squares < math.inf:
        return math.sqrt(squares)
    wide = flat.astype(np.result_type(flat.dtype, np.float64))  # That holds any float32's square.
    return float(np.linalg.norm(wide))


def distance(got: np.ndarray, want: np.ndarray) -> float:
    with np.errstate(invalid="ignore", over="ignore"):
        result = norm(np.asarray(got - want))
    return result if math.isfinite(result) else math.inf


def relative(distances: Sequence[float] | np.ndarray, sizes: Sequence[float] | np.ndarray) -> np.ndarray:
    return np.array(list(map(_ratio, distances, sizes)))


def _ratio(distance: float, size: float) -> float:
    """0 / 0 is 0, and what is not a number is infinite."""
    ratio = float(distance) / float(size) if size else math.inf
    return 0.0 if distance == 0 else math.inf if math.isnan(ratio) else ratio


def wholes(sizes: np.ndarray, is_gradient: np.ndarray, is_float: np.ndarray) -> np.ndarray:
    """The norm of each leaf's fellows: all the float outputs, or all the gradients."""
    outputs, gradients = norm(sizes[~is_gradient & is_float]), norm(sizes[is_gradient])
    # If every gradient is as small as float32's noise in the outputs, only those can tell what is negligible.
    return np.where(is_gradient & (gradients > 1e-6 * outputs), gradients, outputs)


def may_be_zero(sizes: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    """Which leaves are so small that they may be float32's noise."""
    return sizes <= _NEGLIGIBLE * wholes


def is_zero(sizes: np.ndarray, noise: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    """Which leaves are, given their relative error when float32's last bits are disturbed.

    The gradient of a bias before a batch norm is zero, and what float32 gives for it is noise. The gradient behind a
    gain of 1e-6 is as small, but it is reproducible, and half precision must get it right.
    """
    return may_be_zero(sizes, wholes) & ((noise >= _IRREPRODUCIBLE) | (sizes == 0))


def update(after: np.ndarray, inputs: Sequence[np.ndarray]) -> float:
    """How far `after` is from the input that it is a slightly changed copy of; 0 if there is none."""
    alike = [before for before in inputs if before.shape == after.shape]
    if not alike:
        return 0.0
    change = distance(after, min(alike, key=lambda before: distance(before.flat[:64], after.flat[:64])))
    return change if 10 * change <= norm(after) else 0.0
