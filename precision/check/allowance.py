"""How much error a model's own sensitivity excuses.

TF32 is what a float32 run gets on an NVIDIA card, and has float16's digits. An error within twice TF32's is the model's
own, and no fault of float16's. bfloat16 gets eight times that.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from jconv.ir.program import Program
from precision.check import comparing
from precision.check.reference import Reference
from precision.policy import PRODUCTS

# A deep network amplifies rounding a little in each layer, and trains all the same: TF32 moves the gradient of a fresh
# MobileNetV2 by 30% on two small images. The same error from a product or two is a wrong result.
_MOST_FOR_A_PRODUCT, _MOST_IF_SHALLOW, _MOST = 0.02, 0.1, 0.8
_MOST_BY_CHANCE = 0.07  # So that a layer that is 10% off never passes as a bad draw.
_CANCELS = 3  # A leaf does if TF32 moves it this many times further than most gradients, or than its own size.


@dataclasses.dataclass(frozen=True)
class Allowance:
    """For each leaf, with near ties held.

    Attributes:
      baseline: the usual error in TF32.
      limits: the largest error that passes.
      excused: the largest that is not put down to an op.
      is_sensitive: whether TF32 itself moves it too far for a verdict on half precision.
    """

    baseline: np.ndarray
    limits: np.ndarray
    excused: np.ndarray
    is_sensitive: np.ndarray


def allowance(reference: Reference, draws: int) -> Allowance:
    errors, coarseness = np.minimum(reference.held_baselines(draws), 1e30), reference.coarseness
    usual = np.sqrt(np.square(errors).mean(0))
    # The error of a few numbers varies from run to run. So does one that a few cause, such as the logits.
    twice = 2 * usual * [1 + 2 / np.sqrt(max(want.size, 1)) for want in reference.want]
    twice = np.maximum(twice, np.minimum(errors.mean(0) + 6 * errors.std(0, ddof=1), _MOST_BY_CHANCE))

    by_depth = min(_MOST_FOR_A_PRODUCT * _depth(reference.checked.program), _MOST)
    most = np.where(coarseness > 1, by_depth, max(by_depth, _MOST_IF_SHALLOW))
    allowed = np.minimum(coarseness * twice, most)
    if (cancels := _cancels(reference, usual)).any():
        # What is left is noise in any dtype, and need only be small beside the other gradients.
        wholes = comparing.wholes(reference.sizes, reference.checked.is_gradient, reference.checked.is_float)
        noise = np.minimum(4 * coarseness * twice, most * comparing.relative(wholes, reference.sizes))
        allowed = np.where(cancels, np.maximum(allowed, noise), allowed)

    limits = np.maximum(reference.tolerances, np.where(reference.is_lenient, allowed, 0))
    excused = np.maximum(limits, np.where(coarseness > 1, usual, twice))
    return Allowance(usual, limits, excused, reference.is_lenient & (twice > limits))


def _cancels(reference: Reference, errors: np.ndarray) -> np.ndarray:
    """The gradients that are what little is left of a long sum, as is that of a gain that the next norm undoes."""
    is_gradient = reference.checked.is_gradient
    is_vector = np.array([want.squeeze().ndim <= 1 for want in reference.want])
    usual = np.median(errors[is_gradient]) if is_gradient.any() else 0
    return is_gradient & (errors > np.where(is_vector, min(_CANCELS * usual, _MOST / 2), _CANCELS))


def _depth(program: Program) -> int:
    """How many products a run goes through."""
    inside = lambda op: max((_depth(body.program) for body in op.bodies), default=0)
    return sum(
        (op.name in PRODUCTS) + inside(op) * (op.params["length"] if op.name == "scan" else 1) for op in program.ops
    )
