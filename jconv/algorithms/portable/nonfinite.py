"""Keeps infinities and NaNs in their own windows, for algorithms that multiply by zeros which the layer lacks.

Zero times either is a NaN, which would reach outputs that never read the value: in a causal layer, earlier ones. So
such an algorithm runs with those values of its first operand `zeroed`, and two more runs find the outputs that read
one. All others keep every bit that they would have had. The second operand needs no care: each of its values takes
part in every sum of its channel.

Direct sums in a loop would do too. But XLA leaves a condition in the CUDA graph only if no branch has a loop, and
otherwise makes the host wait for the card on every call.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax


def zeroed(a: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(a), a, 0)


def restored(run: Callable[[jax.Array, jax.Array], jax.Array], a: jax.Array, b: jax.Array, out: jax.Array) -> jax.Array:
    """What `run(a, b)` should give, from `out = run(zeroed(a), b)`. The barriers let the runs share their memory."""
    out, a, b = lax.optimization_barrier((out, a, b))
    count = run((~jnp.isfinite(a)).astype(a.dtype), lax.optimization_barrier(jnp.ones_like(b)))
    count, a, b = lax.optimization_barrier((count, a, b))
    signs = run(jnp.where(jnp.isinf(a), jnp.sign(a), 0), jnp.sign(b))
    # The sum is infinite if all the terms that are not finite are infinities of one sign.
    return jnp.where(count == 0, out, out + jnp.where(jnp.abs(signs) == count, signs * jnp.inf, jnp.nan))
