"""The kernel for statistics of each position, which stays in registers between its sums and its use."""

from collections.abc import Mapping
from typing import Any

import jax
from jax import lax

from jconv.algorithms.mosaic import activations
from jconv.algorithms.mosaic.norm.slab import Cells, Slab, plus
from jconv.algorithms.mosaic.norm.tiles import COLUMNS, Tiles
from jconv.algorithms.mosaic.norm.tiling import Tiling, streamed, summed
from jconv.algorithms.mosaic.pointwise import panels
from jconv.norms import STATISTICS, VECTORS


def launch_options(tiling: Tiling, interpret: bool) -> dict[str, Any]:
    return dict(grid=(tiling.lanes, tiling.shape[0]), grid_names=("lane", "image"))  # Only the last may exceed 65,535.


def body(tiling: Tiling, tiles: Tiles, refs: Mapping[str, Any]) -> None:
    norm, spec, lane = tiling.norm, tiling.norm.spec, lax.axis_index("lane")
    slab = Slab(tiling, tiles, refs, lax.axis_index("image"), 0, lane, panels.turns(tiling.steps, lane, tiling.lanes))
    vectors, activation = slab.spread(slab.vectors(*VECTORS)), activations.of(norm.activation, spec.compute_dtype)
    averaged, spread = lambda tile: tiles.mean(tile, COLUMNS), lambda vector: tiles.spread(vector, COLUMNS)
    scaled = lambda tile: tile * vectors["scale"] if "scale" in vectors else tile
    centred = lambda tile, mean: tile - spread(mean) if spec.is_centred else tile

    def before_activation(n: jax.Array, cells: Cells) -> jax.Array:
        return plus(scaled(n), vectors | cells, "bias", "residual")

    def with_addends(cells: Cells) -> jax.Array:
        """A stream is rounded as it will be stored, for the backward pass to find the same."""
        if "branch" not in cells:
            return plus(cells["x"], vectors, "input_bias")
        stream = cells["x"] + norm.gain * plus(cells["branch"], vectors, "input_bias")
        return stream.astype(spec.in_dtype).astype(stream.dtype)

    def forward(cells: Cells) -> Cells:
        stream = with_addends(cells)
        x = centred(stream, mean := averaged(stream) if spec.is_centred else tiles.zeros(COLUMNS))
        factor = lax.rsqrt(averaged(x * x) + spec.epsilon)
        y = activation.apply(before_activation(x * spread(factor), cells))
        return {"y": y, "stream": stream, "mean": mean, "factor": factor}

    def backward(cells: Cells) -> Cells:
        factor = spread(cells["factor"])
        n = centred(with_addends(cells), cells["mean"]) * factor
        dn = scaled(dz := activation.pull_back(before_activation(n, cells), cells["dy"]))
        dx = factor * (centred(dn, averaged(dn)) - n * spread(averaged(dn * n)))
        whole = plus(dx, cells, "dstream")
        by_addends = dict.fromkeys(("dbranch", "dinput_bias"), norm.gain * whole if norm.has_branch else dx)
        return by_addends | {"dx": whole, "dscale": dz * n, "dbias": dz, "dresidual": dz}

    sums = summed(norm)
    totals = slab.sweep(
        backward if norm.is_backward else forward,
        [*streamed(norm), *STATISTICS * norm.is_backward],
        writes=[name for name in norm.results if name not in sums],
        sums=sums,
    )
    slab.store_vectors(totals, lane)
