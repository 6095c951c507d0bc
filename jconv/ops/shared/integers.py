"""Integer arithmetic that stops at the ends of a range instead of wrapping."""

import jax
import jax.numpy as jnp
import numpy as np


def saturate(array: jax.Array, dtype: np.dtype) -> jax.Array:
    """Casts, clipping integers that would wrap."""
    if array.dtype != dtype and jnp.issubdtype(dtype, jnp.integer):
        have, want = jnp.iinfo(array.dtype), jnp.iinfo(dtype)
        low, high = np.array([max(have.min, want.min), min(have.max, want.max)], array.dtype)
        array = jnp.clip(array, low, high)
    return array.astype(dtype)


def saturating_add(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a + b`, of one signed dtype."""
    limits = jnp.iinfo(a.dtype)
    return jnp.clip(a, limits.min - jnp.minimum(b, 0), limits.max - jnp.maximum(b, 0)) + b
