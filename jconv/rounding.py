"""Rounding that survives XLA's optimiser."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

FULL_PRECISION_SCOPE = "full_precision"
"""`precision.autocast` leaves the ops in a name scope of this name as they are."""


def round_to(x: jax.Array, dtype: DTypeLike, held_in: DTypeLike | None = None) -> jax.Array:
    """The values of `x.astype(dtype)`, held in the dtype `held_in` (by default `x`'s own).

    XLA may drop a cast to half and back as excess precision, so the rounding is spelled out. `reduce_precision` alone
    would not do: it flushes float16's subnormals, where many gradients live, to zero. Not for differentiating.
    """
    held_in = x.dtype if held_in is None else held_in
    if jnp.dtype(held_in) == jnp.dtype(dtype) or not jnp.issubdtype(dtype, jnp.floating):
        return x.astype(dtype).astype(held_in)
    target = jnp.finfo(dtype)
    # Even an `x` that has the dtype already may be the near end of such a round trip.
    wide = x if x.dtype == jnp.float64 else x.astype(jnp.float32)
    if target.bits >= jnp.finfo(wide.dtype).bits:
        return wide.astype(held_in)
    rounded = lax.reduce_precision(wide, target.nexp, target.nmant)
    if target.nexp < jnp.finfo(jnp.float32).nexp:
        step = float(target.smallest_subnormal)
        rounded = jnp.where(jnp.abs(wide) < float(target.tiny), jnp.round(wide * (1 / step)) * step, rounded)
    return rounded.astype(held_in)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def round_operand(x: jax.Array, dtype: DTypeLike, held_in: DTypeLike) -> jax.Array:
    """`round_to` with the derivative of the identity, so that a float32 operand's gradient stays float32."""
    rounded = round_to(x, dtype, held_in)
    if jnp.dtype(dtype) != jnp.float16 or rounded.dtype == dtype:
        return rounded
    # This adds zero. Where `scan` has dropped the rule, it is the derivative that subnormals and zeros would lack.
    return rounded + jnp.where(jnp.abs(x) < jnp.finfo(dtype).tiny, x - lax.stop_gradient(x), 0).astype(held_in)


@round_operand.defjvp
def _round_operand_jvp(
    dtype: DTypeLike, held_in: DTypeLike, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return round_operand(primals[0], dtype, held_in), tangents[0].astype(held_in)


def settled(product: jax.Array) -> jax.Array:
    """The same values. It keeps a compiler from merging a product into the next sum, with one rounding for both."""
    return jnp.where(jnp.isnan(product), jnp.nan, product)


@functools.partial(jax.jit, inline=True)
def divide(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a / b` as IEEE rounds it, on which a tie depends.

    XLA multiplies by a reciprocal, or on a GPU divides approximately. This corrects its quotient by the remainder,
    which is found exactly from halves of 12 bits, since their products fit float32.
    """

    def halves(value: jax.Array) -> tuple[jax.Array, jax.Array]:
        high = lax.reduce_precision(value, 8, 11)
        return high, value - high

    a, quotient = settled(a), settled(a / b)
    (q_high, q_low), (b_high, b_low) = halves(quotient), halves(b)
    remainder = a - q_high * b_high - q_high * b_low - q_low * b_high - q_low * b_low
    return jnp.where(jnp.isfinite(remainder), quotient + remainder / b, quotient)
