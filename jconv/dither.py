"""Keeps a small share of a gradient from being rounded away.

The gradient through a mean of `n` values is about `1 / sqrt(n)` of that through the values themselves. Where a kernel
has written the latter in half, their sum mostly rounds back to it, although the small share is alike in all `n` values,
and so weighs as much in a filter's gradient. Moved off half's grid first, a value is tipped to its neighbour as often
as the share's size calls for.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

# In units of `eps`. Narrower, and values with small mantissas are never tipped; wider, and they are tipped too often.
# It is the width at which a share that is added to normal random values, and rounded, moves their mean by its own size.
_WIDTH = 0.765
_LEVELS = 64  # The rows of a tensor-core instruction, so that a thread meets the same two factors in every tile.
_STRIDE = 39  # The golden section of the levels, so that any few rows are balanced too.


def factors(rows: jax.Array, half: DTypeLike) -> jax.Array:
    """A float32 number near 1 for each index in `rows`."""
    step = _WIDTH * float(jnp.finfo(half).eps) / _LEVELS
    return ((rows * _STRIDE) & (_LEVELS - 1)).astype(jnp.float32) * step + (1 - step * (_LEVELS - 1) / 2)


def applied(wide: jax.Array, axis: int, dtype: DTypeLike) -> jax.Array:
    """`wide` holds values of `dtype`, and is dithered if that is half. A row is all the channels, along `axis`."""
    if jnp.dtype(dtype).itemsize > 2:
        return wide
    shape = [1 if i == axis else extent for i, extent in enumerate(wide.shape)]
    return wide * factors(lax.iota(jnp.int32, math.prod(shape)).reshape(shape), dtype)
