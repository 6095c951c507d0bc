"""The activations as kernels compute them, on float32 tiles."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from jconv import formulas
from jconv.algorithms.mosaic import elementary
from jconv.algorithms.mosaic.elementary import LOG2_E, polynomial, sigmoid
from jconv.ir import elementwise


def masked(wanted: jax.Array | None, value: jax.Array) -> jax.Array:
    return value if wanted is None else lax.select(wanted, value, lax.full_like(value, 0))


class Activation(NamedTuple):
    """Those with a name take the few instructions that a kernel bound by memory has to spare."""

    apply: Callable[[jax.Array], jax.Array]
    pull_back: Callable[[jax.Array, jax.Array], jax.Array]  # Of (input, gradient by the output).


def _relu(x: jax.Array) -> jax.Array:
    return lax.max(x, np.float32(0))  # Mosaic's maximum and minimum keep a NaN.


def _relu6(x: jax.Array) -> jax.Array:
    return lax.min(_relu(x), np.float32(6))


def _relu6_pull_back(x: jax.Array, grad: jax.Array) -> jax.Array:
    return masked((x > 0) & (x < 6), grad)


def _sigmoid_slope(x: jax.Array) -> jax.Array:
    return (s := sigmoid(x)) * (1 - s)


def _sigmoid_pull_back(x: jax.Array, grad: jax.Array) -> jax.Array:
    """The slope is even, and `1 - s` keeps its digits only on the low side."""
    return grad * _sigmoid_slope(-lax.abs(x))


def _silu_pull_back(x: jax.Array, grad: jax.Array) -> jax.Array:
    return grad * ((s := sigmoid(x)) + (x * s) * (1 - s))


def _normal_cdf(x: jax.Array) -> jax.Array:
    return 0.5 + 0.5 * lax.erf(x * math.sqrt(0.5))


def _gated(gate: Callable[[jax.Array], jax.Array], slope: Callable[[jax.Array], jax.Array]) -> Activation:
    """`x * gate(x)`, from the gate and its slope."""
    return Activation(lambda x: x * gate(x), lambda x, grad: grad * (gate(x) + x * slope(x)))


_A, _B = math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2u).

_NAMED: dict[str | None, Activation] = {
    None: Activation(lambda x: x, lambda x, grad: grad),
    "relu": Activation(_relu, lambda x, grad: masked(x > 0, grad)),
    "relu6": Activation(_relu6, _relu6_pull_back),
    "sigmoid": Activation(sigmoid, _sigmoid_pull_back),
    "silu": Activation(lambda x: x * sigmoid(x), _silu_pull_back),
    "gelu": _gated(_normal_cdf, lambda x: lax.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))),
    "gelu_tanh": _gated(
        lambda x: sigmoid(x * (_A + _B * x * x)),
        lambda x: _sigmoid_slope(x * (_A + _B * x * x)) * (_A + 3 * _B * x * x),
    ),
    "hard_swish": _gated(lambda x: _relu6(x + 3) * (1 / 6), lambda x: _relu6_pull_back(x + 3, 0 * x + 1 / 6)),
}

# A minimax fit of log2 of the normal distribution's tail, highest power first. It falls all the way, and gives exactly
# zero from 14 on. The GELU is within 1e-4 of itself, a fifth of float16's rounding, or else within 6e-9.
_LOG2_TAIL = (-0.000328537909, 0.00592281952, -0.0486495089, -0.463346474, -1.14976339, -1.0)


def _normal_tail(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`a`, which is `|x|` but finite, and the probability beyond it."""
    a = lax.min(lax.abs(x), np.float32(16))
    return a, lax.exp2(polynomial(_LOG2_TAIL, a))


def _half_gelu(x: jax.Array) -> jax.Array:
    a, tail = _normal_tail(x)
    return _relu(x) - a * tail


def _half_gelu_pull_back(x: jax.Array, grad: jax.Array) -> jax.Array:
    a, tail = _normal_tail(x)
    below = tail - a * lax.exp2(a * a * (-LOG2_E / 2) - math.log2(2 * math.pi) / 2)  # The slope at `-a`.
    return grad * lax.select(x > 0, 1 - below, below)


_IN_HALF = _NAMED | {"gelu": Activation(_half_gelu, _half_gelu_pull_back)}


def of(name: str | None, dtype: np.dtype) -> Activation:
    """For a kernel that computes in `dtype`."""
    if isinstance(name, formulas.Formula):
        parts = elementwise.in_kernel(name.function)
        return Activation(*(functools.partial(formulas.evaluate, part, elementary.OPS) for part in parts))
    return (_IN_HALF if np.dtype(dtype).itemsize == 2 else _NAMED)[name]
