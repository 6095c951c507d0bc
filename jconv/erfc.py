"""A float32 `erfc`. XLA computes its own more slowly than a GPU can stream half activations, and Mosaic has none."""

import math

import jax
import jax.numpy as jnp

# A minimax fit of erfc(a) = exp(-a²) t P(t), t = 1 / (1 + 3a/8), on [0, 10], beyond which float32 has only zero.
# Its relative error is 7e-7.
_ERFC = (-0.135099726, 0.387950397, -0.129613268, 0.283071281, 0.166661742, 0.215689482, 0.211339451)


def value(x: jax.Array) -> jax.Array:
    """`lax.erfc`, which is most of an exact GELU, by one polynomial. XLA evaluates three and selects among them."""
    t = 1 / (1 + 0.375 * jnp.abs(x))
    series = _ERFC[0] * t
    for coefficient in _ERFC[1:]:
        series = (series + coefficient) * t
    tail = _gaussian(x) * series
    return jnp.where(x < 0, 2 - tail, tail)


erfc = jax.custom_jvp(value)
erfc.defjvps(lambda dx, _, x: dx * (-2 / math.sqrt(math.pi) * _gaussian(x)))


def _gaussian(x: jax.Array) -> jax.Array:
    return jnp.exp(-jnp.square(x))
