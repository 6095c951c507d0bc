"""Panels: runs of 16 to 64 columns of a matrix, which is how both kernels copy, read and multiply.

Mosaic copies to its tiled shared memory only from arrays that whole tiles cover. A panel is copied untiled, so the copy
engine fills and clips at any edge, and it lies in shared memory just as a column of tiles would.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jconv import compat, dither
from jconv.algorithms.mosaic.steps import Cells
from jconv.work import Work

Ref = Any
Index = Any

LAYOUT = plgpu.Layout.WGMMA


def smem(shape: tuple[int, ...], dtype: np.dtype, tiled: int = 0) -> Any:
    """Panels, which are the last two axes. Tensor cores want them declared `tiled`, in runs of that many columns."""
    swizzle = plgpu.SwizzleTransform((tiled or shape[-1]) * jnp.dtype(dtype).itemsize)  # type: ignore[abstract]
    tiling = [plgpu.TilingTransform((8, tiled))] if tiled else []  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(*tiling, swizzle))


def window(gmem: Ref, top: Index, left: Index, panel: Ref) -> Ref:
    return gmem.at[pl.ds(top, panel.shape[0]), pl.ds(left, panel.shape[1])]


def fetch(gmem: Ref, top: Index, left: Index, panel: Ref, arrived: Ref) -> None:
    plgpu.copy_gmem_to_smem(window(gmem, top, left, panel), panel, arrived)


def read(panel: Ref) -> jax.Array:
    return plgpu.load(panel, *compat.WHOLE_LOAD, layout=LAYOUT)


def store(gmem: Ref, value: jax.Array) -> None:
    """Straight from registers, for the little that a block leaves at its end."""
    if compat.STORES_MUST_FILL_LINES:
        plgpu.store(gmem, value, optimized=False)  # type: ignore[attr-defined, unused-ignore]
    else:
        gmem[...] = value


def spread(vectors: Mapping[str, Ref], left: Index, shape: tuple[int, ...]) -> dict[tuple[str, int], jax.Array]:
    """A panel's share of vectors with one number for each channel, as `Steps` takes them. They stay in the L1 cache."""

    def one(gmem: Ref) -> jax.Array:
        row = plgpu.load(gmem.at[pl.ds(left, shape[1])], *compat.WHOLE_LOAD, layout=LAYOUT.reduce(0), optimized=False)
        return plgpu.layout_cast(lax.broadcast_in_dim(row, shape, (1,)), LAYOUT)

    return {(name, 0): one(gmem) for name, gmem in vectors.items()}


def rows_within(count: int, tile: int, top: Index, shape: tuple[int, int]) -> Callable[[], jax.Array | None]:
    """The steps turn the zeros past the last of `count` rows into values, which must stay out of sums."""
    if count % tile == 0:
        return lambda: None
    return lambda: plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=LAYOUT) < count - top


def widened(work: Work, cells: Cells) -> Cells:
    """Panels as `Steps.enter` takes them: in float32, and with `dy` dithered as in `Work.dz`."""
    cells = {name: cell.astype(jnp.float32) for name, cell in cells.items()}
    if "y" not in cells:
        return cells
    rows = plgpu.broadcasted_iota(jnp.int32, cells["y"].shape, 0, layout=LAYOUT)
    return cells | {"dy": cells["dy"] * dither.factors(rows, work.spec.compute_dtype)}


def padded(array: jax.Array, *shape: int) -> jax.Array:
    return jnp.pad(array, [(0, new - old) for new, old in zip(shape, array.shape)])


def divided(index: jax.Array, by: int) -> tuple[jax.Array, jax.Array]:
    """`divmod` of an index that is not negative."""
    return lax.div(index, jnp.int32(by)), lax.rem(index, jnp.int32(by))


def turns(tiles: int, lane: jax.Array, lanes: int) -> jax.Array:
    """How many of `tiles` fall to a block that takes every `lanes`th."""
    return divided(tiles + lanes - 1 - lane, lanes)[0]


def repeat(count: int, body: Callable[[jax.Array], None]) -> None:
    """A loop that counts in int32, like a block's index, in JAX's 64-bit mode too."""
    pl.loop(0, count)(lambda i: body(i.astype(jnp.int32)))
