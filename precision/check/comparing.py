"""Measures results against float32, leaf by leaf."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

# A leaf is taken for zero if it is this small beside its fellows, and float32 cannot reproduce it to this accuracy.
_NEGLIGIBLE, _IRREPRODUCIBLE = 1e-4, 0.03
_HIGHEST_MASK = -1e6


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One output or gradient.

    Attributes:
      path: starts with "output", "aux", "state" (of Flax NNX modules) or "grad".
      error: ‖got − want‖ / ‖want‖ under autocast; infinite if either is not finite. Where the true value is zero, the
        divisor is the norm of all the outputs, or of all the gradients.
      baseline_error: the same for float32 with the operands of products rounded to TF32.
      tolerance: the largest error that passes.
    """

    path: str
    error: float
    baseline_error: float
    tolerance: float

    @property
    def ok(self) -> bool:
        """Whether the error is finite and within the tolerance."""
        return self.error <= self.tolerance and math.isfinite(self.error)


def norm(array: np.ndarray) -> float:
    """In float64, which holds the square of any float32."""
    return float(np.linalg.norm(array.astype(np.result_type(array.dtype, np.float64)).ravel()))


def unmasked(array: np.ndarray, disturbed: np.ndarray | None = None) -> np.ndarray:
    """`array` without its masked entries, as in logits. -inf is no fault there, and -1e9 would hide any error.

    A finite mask differs from a large result in being the same in a `disturbed` run.
    """
    masked = array == -np.inf
    if disturbed is not None:
        masked |= (array <= _HIGHEST_MASK) & (array == disturbed)
    return array[~masked] if masked.any() and not masked.all() else array


def distance(got: np.ndarray, want: np.ndarray) -> float:
    with np.errstate(invalid="ignore", over="ignore"):
        same_mask = (want == -np.inf) & (got == want) & np.isfinite(want).any()
        result = norm(np.where(same_mask, 0, got - want))
    return result if math.isfinite(result) else math.inf


def relative(distances: Sequence[float], sizes: Sequence[float]) -> np.ndarray:
    """Each distance over its size, where 0 / 0 is 0."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.nan_to_num(
            np.where(np.equal(distances, 0), 0, np.divide(distances, sizes)), nan=np.inf, posinf=np.inf
        )


def wholes(sizes: np.ndarray, is_gradient: np.ndarray, is_float: np.ndarray) -> np.ndarray:
    """The norm of each leaf's fellows: all the float outputs, or all the gradients."""
    outputs, gradients = norm(sizes[~is_gradient & is_float]), norm(sizes[is_gradient])
    # If every gradient is as small as float32's noise in the outputs, only those can tell what is negligible.
    return np.where(is_gradient & (gradients > 1e-6 * outputs), gradients, outputs)


def may_be_zero(sizes: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    """Which leaves are so small that they may be float32's noise."""
    return sizes <= _NEGLIGIBLE * wholes


def yardsticks(sizes: np.ndarray, noise: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    """What each leaf's error is relative to, given how far it moves when float32's last bits are disturbed.

    The gradient of a bias before a batch norm is zero, and what float32 gives for it is noise. The gradient behind a
    gain of 1e-6 is as small, but it is reproducible, and half precision must get it right.
    """
    return np.where(may_be_zero(sizes, wholes) & (noise >= _IRREPRODUCIBLE * sizes), wholes, sizes)


def update(after: np.ndarray, inputs: Sequence[np.ndarray]) -> float:
    """How far `after` is from the input that it is a slightly changed copy of; 0 if there is none."""
    alike = [before for before in inputs if before.shape == after.shape]
    if not alike:
        return 0.0
    change = distance(after, min(alike, key=lambda before: distance(before.flat[:64], after.flat[:64])))
    return change if 10 * change <= norm(after) else 0.0
