"""Sums over a tile's rows, which stay in each thread's registers until the kernel ends.

A thread holds two rows of a tile, eight apart. It adds both to one share, so the shares take half a tile's registers:
those of a panel's left half lie in the upper rows, and those of its right half in the lower.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jconv.algorithms.mosaic.activations import masked
from jconv.algorithms.mosaic.pointwise import panels
from jconv.algorithms.mosaic.pointwise.panels import LAYOUT, Index, Ref
from jconv.algorithms.mosaic.pointwise.tiling import ROWS


def zeros(width: int) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros((ROWS, width // 2), jnp.float32), LAYOUT)


def added(shares: jax.Array, terms: jax.Array, interpret: bool) -> jax.Array:
    for top in range(0, len(terms), ROWS):
        shares = sum(_upper_and_lower(terms[top : top + ROWS], interpret), shares)
    return shares


def store(shares: jax.Array, gmem: Ref, row: Index, left: Index) -> None:
    """The sum across warps goes through shared memory that all of a block's warpgroups use: one may call at a time."""
    width = shares.shape[1]
    lower = plgpu.broadcasted_iota(jnp.int32, shares.shape, 0, layout=LAYOUT) & 8
    for half in (0, 1):
        panels.store(gmem.at[row, pl.ds(left + half * width, width)], masked(lower == 8 * half, shares).sum(0))


def _upper_and_lower(terms: jax.Array, interpret: bool) -> tuple[jax.Array, ...]:
    """Each thread's two rows, laid out as shares. On a card that only renames registers."""
    shape = ROWS, terms.shape[1] // 2
    if interpret:
        by_warp = terms.reshape(4, 2, 8, 2, -1)
        return tuple(by_warp[:, row].swapaxes(1, 2).reshape(shape) for row in (0, 1))

    @plgpu.inline_mgpu(arg_types=(LAYOUT,), return_type=(plgpu.ShapeDtypeStruct(shape, jnp.float32, LAYOUT),) * 2)
    def rename(_: Any, terms: Any) -> Any:
        registers, like = terms.registers.reshape(2, -1, 2), jax.tree.structure(terms[:, : shape[1]])
        return tuple(jax.tree.unflatten(like, registers[:, :, row].T.ravel()) for row in (0, 1))

    return rename(terms)
