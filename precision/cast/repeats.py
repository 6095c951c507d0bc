"""Ops that may copy one value to many places, so that their gradient is a long sum: `gather`, `tile` and the like."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jconv.ir.program import Op

_NAMES = frozenset(["gather", "tile", "cummax", "cummin", "all_gather", "all_gather_invariant"])


def may_repeat(op: Op) -> bool:
    return op.name in _NAMES and not op.params.get("unique_indices")


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def summing_in_float32(op: Op, x: jax.Array, *indices: Any) -> jax.Array:
    """`op` on a half `x`. Its tangent moves in float32, so that the transpose adds in float32."""
    return op.bind([x, *indices])[0]


@summing_in_float32.defjvp
def _jvp(op: Op, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
    x, *indices = primals
    _, tangent = jax.jvp(
        lambda x: op.bind([x, *indices])[0], [x.astype(jnp.float32)], [tangents[0].astype(jnp.float32)]
    )
    return summing_in_float32(op, *primals), tangent.astype(x.dtype)
