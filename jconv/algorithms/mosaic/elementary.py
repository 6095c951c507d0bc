"""The ops of a formula as kernels compute them, on float32 tiles: each within 1e-6 of itself, or as `exp` allows.

Mosaic lacks some of them. Of others it has the card's approximations, which would not do: its `tanh` has 11 bits, and
its logarithm's error is absolute.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jconv import erfc
from jconv.formulas import IN_LAX

LOG2_E = math.log2(math.e)
_TINY = float(np.finfo(np.float32).tiny)  # The card's root takes anything less for zero.
_LOG1P_NEAR, _EXPM1_NEAR, _TANH_NEAR = 0.3, 0.5, 0.55  # Within these of zero, each is a polynomial.

_select = IN_LAX["select_n"]


def polynomial(coefficients: Sequence[float], x: jax.Array) -> jax.Array:
    """The highest power's is first."""
    total = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total


def sigmoid(x: jax.Array) -> jax.Array:
    # The root is one instruction, within 2 ulp. A division takes ten and a branch.
    root = lax.rsqrt(1 + lax.exp2(x * -LOG2_E))
    return root * root


def _fit(f: Callable[[Any], Any], low: float, high: float, degree: int) -> list[float]:
    """An even number of Chebyshev's points leaves out the middle, where `f` may be 0 / 0."""
    series = np.polynomial.Chebyshev.interpolate(f, degree, (low, high))
    return series.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist()


_LOG1P = _fit(lambda x: (np.log1p(x) - x) / x**2, -_LOG1P_NEAR, _LOG1P_NEAR, 7)
_EXPM1 = _fit(lambda x: (np.expm1(x) - x) / x**2, -_EXPM1_NEAR, _EXPM1_NEAR, 5)
_TANH = _fit(lambda u: (np.tanh(u**0.5) / u**0.5 - 1) / u, 0, _TANH_NEAR**2, 3)


def _log_of(x: jax.Array, less_one: jax.Array) -> jax.Array:
    return _select(lax.abs(less_one) < _LOG1P_NEAR, lax.log(x), less_one * polynomial([*_LOG1P, 1], less_one))


def _log(x: jax.Array) -> jax.Array:
    return _log_of(x, x - 1)


def _expm1(x: jax.Array) -> jax.Array:
    return _select(lax.abs(x) < _EXPM1_NEAR, lax.exp(x) - 1, x * polynomial([*_EXPM1, 1], x))


def _tanh(x: jax.Array) -> jax.Array:
    far = 1 - 2 * sigmoid(-2 * (size := lax.abs(x)))
    return _select(size < _TANH_NEAR, _select(x < 0, far, -far), x * polynomial([*_TANH, 1], x * x))


def _sqrt(x: jax.Array) -> jax.Array:
    return _select((lax.abs(x) < _TINY) | (x == np.inf), x * lax.rsqrt(x), x)


def _div(x: Any, y: Any) -> jax.Array:
    """Mosaic's own has a branch to a subroutine."""
    if isinstance(y, np.floating):
        return x * np.float32(1 / y) if 2**-100 < abs(y) < 2**100 else lax.div(x, y)
    root = lax.rsqrt(_select(y < 0, y, -y))  # That of -0 is -inf.
    return lax.mul(x, lax.abs(root)) * _select(y < 0, root, -root)


def _pow(x: jax.Array, y: Any) -> jax.Array:
    if not float(y).is_integer():
        return _sqrt(x) if y == 0.5 else lax.exp(_log(x) * y)
    if y <= 0:
        return _div(np.float32(1), _pow(x, -y)) if y else lax.full_like(x, 1)
    return lax.integer_pow(x, int(y)) if y > 1 else x


OPS: dict[str, Callable[..., jax.Array]] = IN_LAX | {
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "div": _div,
    "erfc": erfc.value,
    "expm1": _expm1,
    "integer_pow": _pow,
    "is_finite": lambda x: lax.abs(x) < np.inf,
    "log": _log,
    "log1p": lambda x: _log_of(1 + x, x),
    "log2": lambda x: _log(x) * LOG2_E,
    "logistic": sigmoid,
    "pow": _pow,
    "sign": lambda x: _select(x > 0, _select(x < 0, x, np.float32(-1)), np.float32(1)),  # Mosaic's loses a NaN.
    "sqrt": _sqrt,
    "stop_gradient": lambda x: x,
    "tanh": _tanh,
}
