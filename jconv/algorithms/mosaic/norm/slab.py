"""A block's view of its arrays, and its loop over their rows."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jconv.algorithms.mosaic.activations import masked
from jconv.algorithms.mosaic.norm.tiles import COLUMNS, ROWS, Tiles
from jconv.algorithms.mosaic.norm.tiling import Tiling
from jconv.norms import STATISTICS

Cells = dict[str, jax.Array]
"""One tile of some arrays, in float32, by the names of `jconv.norms`."""


@dataclasses.dataclass(frozen=True)
class Slab:
    """The channels of one image that a block works on. It takes turns at their steps with the other `lanes`."""

    tiling: Tiling
    tiles: Tiles
    refs: Mapping[str, Any]
    image: Any
    left: Any
    lane: Any
    turns: Any

    @property
    def channels(self) -> Any:
        return pl.ds(self.left, self.tiling.config.channels)

    def vectors(self, *names: str) -> Cells:
        """Those of the arrays that have a number for each channel."""
        refs = {name: self.refs[name] for name in names if name in self.refs}
        own = lambda ref: ref.at[self.image if ref.shape[0] > 1 else 0, self.channels]
        return {name: self.tiles.load(own(ref), ROWS) for name, ref in refs.items()}

    def store_vectors(self, vectors: Cells, *lane: Any) -> None:
        for name in filter(self.refs.__contains__, vectors):
            self.tiles.store(self.refs[name].at[self.image, *lane, self.channels], vectors[name], ROWS)

    def spread(self, vectors: Cells, along: int = ROWS) -> Cells:
        return {name: self.tiles.spread(vector, along) for name, vector in vectors.items()}

    def at(self, name: str, top: Any, depth: int = 1) -> Any:
        rows = pl.ds(top, depth * self.tiling.config.rows)
        return self.refs[name].at[(self.image, rows) if name in STATISTICS else (self.image, rows, self.channels)]

    def top(self, turn: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        """A step that would cross the last row is moved up. This gives its first row, and how many it repeats."""
        count, rows = self.tiling.shape[1], self.tiling.config.step_rows
        first = (turn * self.tiling.lanes + self.lane) * rows
        if count % (rows * self.tiling.config.cluster) == 0:
            return first, None
        return (top := lax.min(first, jnp.int32(count - rows))), first - top

    def sweep(
        self,
        visit: Callable[[Cells], Cells],
        reads: Sequence[str],
        *,
        writes: Sequence[str] = (),
        sums: Sequence[str] = (),
        begin: Callable[[jax.Array], None] = lambda turn: None,
        reverse: bool = False,
    ) -> Cells:
        """Stores some of what `visit` makes of each tile, and gives the sums of some in each channel.

        Rows that are repeated are stored again, but summed once. What the block has kept is read from shared memory.
        """
        config, tiles, kept = self.tiling.config, self.tiles, self.refs.get("kept", {})
        along = lambda name: COLUMNS if name in STATISTICS else None
        offsets = range(0, config.step_rows, config.rows)

        def step(count: jax.Array, totals: Cells) -> Cells:
            turn = self.turns - 1 - count if reverse else count
            top, repeated = self.top(turn)

            def load(name: str, offset: int) -> jax.Array:
                ref = kept[name].at[turn, pl.ds(offset, config.rows)] if name in kept else self.at(name, top + offset)
                return tiles.load(ref, along(name))

            begin(turn)
            loaded = [{name: load(name, offset) for name in reads} for offset in offsets]  # No load may pass a store.
            for offset, cells in zip(offsets, loaded):
                found = visit({name: value.astype(jnp.float32) for name, value in cells.items()})
                is_new = tiles.iota(ROWS) >= repeated - offset if repeated is not None and sums else None
                totals = {name: total + masked(is_new, found[name]) for name, total in totals.items()}
                for name in filter(self.refs.__contains__, writes):
                    tiles.store(self.at(name, top + offset), found[name], along(name))
            return totals

        totals = lax.fori_loop(jnp.int32(0), jnp.int32(self.turns), step, {name: tiles.zeros() for name in sums})
        return {name: total.sum(ROWS) for name, total in totals.items()}


def plus(value: jax.Array, cells: Cells, *names: str) -> jax.Array:
    """Adds those that the norm has."""
    return sum((cells[name] for name in names if name in cells), value)
