"""The kernel for the sums of squeeze and excitation. Each block stores its share, and none waits for another."""

import math
from collections.abc import Mapping
from typing import Any

from jax import lax
from jax.experimental import pallas as pl

from jconv.algorithms.mosaic import activations, launch
from jconv.algorithms.mosaic.norm.slab import Cells, Slab
from jconv.algorithms.mosaic.norm.tiles import Tiles
from jconv.algorithms.mosaic.norm.tiling import Tiling, streamed
from jconv.algorithms.mosaic.pointwise import panels
from jconv.norms import VECTORS
from jconv.squeezes import SUMS


def launch_options(tiling: Tiling, interpret: bool) -> dict[str, Any]:
    return dict(grid=(math.prod(_blocks(tiling)),), grid_names=("block",))


def _blocks(tiling: Tiling) -> tuple[int, int, int]:
    """(images, lanes, slabs). Those that start together read neighbouring memory."""
    return tiling.shape[0], tiling.lanes, tiling.shape[2] // tiling.config.channels


def body(tiling: Tiling, tiles: Tiles, refs: Mapping[str, Any]) -> None:
    norm, (image, lane, across) = tiling.norm, launch.unravel(lax.axis_index("block"), _blocks(tiling))
    if "vectors" in refs:
        refs = {**refs, **{name: refs["vectors"].at[pl.ds(i, 1)] for i, name in enumerate(VECTORS)}}
    turns = panels.turns(tiling.steps, lane, tiling.lanes)
    slab = Slab(tiling, tiles, refs, image, across * tiling.config.channels, lane, turns)
    vectors, activation = slab.spread(slab.vectors(*VECTORS)), activations.of(norm.activation, norm.dtype("y"))

    def terms(cells: Cells) -> Cells:
        centred = cells["x"] + vectors["input_bias"]
        z = centred * vectors["scale"] + vectors["bias"]
        dy = cells["dy"] if norm.is_backward else tiles.zeros() + 1
        dz = activation.pull_back(z, dy)
        return {"total": activation.apply(z) * dy, "by_scale": dz * centred, "by_bias": dz}

    slab.store_vectors(slab.sweep(terms, streamed(norm), sums=SUMS), lane)
