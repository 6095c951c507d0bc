"""Tiles of (rows, channels) in a block's registers, and the vectors that their sums along either axis are."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu

from jconv import compat
from jconv.algorithms.mosaic.activations import masked
from jconv.algorithms.mosaic.norm.tiling import Config

ROWS, COLUMNS = 0, 1


@dataclasses.dataclass(frozen=True)
class Tiles:
    config: Config
    interpret: bool

    @property
    def shape(self) -> tuple[int, int]:
        return self.config.rows, self.config.channels

    @functools.cached_property
    def layout(self) -> Any:
        """Neighbouring threads hold neighbouring vectors of a row. A warp that outnumbers them takes several rows."""
        threads, vector, lanes = self.config.threads, self.config.vector, min(self.config.threads, 32)
        tiles = plgpu.Tiling(((self.config.rows, threads * vector), (32 // lanes, lanes * vector), (vector,)))
        found = mosaic.TiledLayout(tiles, (-5, -4), (-3, -2), -1, _check_canonical=False).canonicalize()
        return plgpu.Layout.TILED(found.tiling, found.warp_dims, found.lane_dims, found.vector_dim)

    def zeros(self, along: int | None = None) -> jax.Array:
        shape = self.shape if along is None else (self.shape[1 - along],)
        return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), self._layout_without(along))

    def iota(self, axis: int) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, self.shape, axis, layout=self.layout)

    def load(self, ref: Any, along: int | None = None) -> jax.Array:
        """A tile, or a vector that lies as its sums `along` an axis would."""
        return plgpu.load(ref, *compat.WHOLE_LOAD, layout=self._layout_without(along), optimized=False)

    def store(self, ref: Any, value: jax.Array, along: int | None = None) -> None:
        if self.interpret:
            ref[...] = value.astype(ref.dtype)
            return

        # Pallas's own refuses a vector of one element and, from JAX 0.12, parts of cache lines.
        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), self._layout_without(along)))
        def store(_: Any, ref: Any, value: Any) -> None:
            value.store_untiled(ref, optimized=False)

        store(ref, value.astype(ref.dtype))

    def spread(self, vector: jax.Array, along: int) -> jax.Array:
        """A tile of copies. That takes no register, since each thread that had a term of a sum has the sum."""
        if vector.size == 1:  # Pallas loads one as a scalar.
            vector = plgpu.layout_cast(vector, self._layout_without(along))
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, self.shape, (1 - along,)), self.layout)

    def mean(self, tile: jax.Array, axis: int) -> jax.Array:
        return tile.sum(axis) * (1 / self.shape[axis])  # A division takes ten instructions and a branch.

    def pooled(self, vector: jax.Array, width: int) -> jax.Array:
        """For each channel, the mean of its run of `width`. In a round, each row of a tile sums one run."""
        if width == 1:
            return vector

        def sums_from(left: int) -> jax.Array:
            from_start = self.iota(COLUMNS) - width * self.iota(ROWS) - left
            is_own = (from_start >= 0) & (from_start < width)
            return masked(is_own, self.spread(masked(is_own, self.spread(vector, ROWS)).sum(COLUMNS), COLUMNS))

        lefts = range(0, self.config.channels, width * self.config.rows)
        return functools.reduce(jnp.add, map(sums_from, lefts)).sum(ROWS) * (1 / width)

    def _layout_without(self, axis: int | None) -> Any:
        return self.layout if axis is None else self.layout.reduce(axis)
