"""The kernels' bodies: one for statistics of each position, and one for those of each image and group.

A position stays in registers between its sums and its use. An image's group is read again, from the L2 cache.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jconv.algorithms.mosaic import activations, launch
from jconv.algorithms.mosaic.activations import masked
from jconv.algorithms.mosaic.norm import tiling as tilings
from jconv.algorithms.mosaic.norm.tiles import COLUMNS, ROWS, Tiles
from jconv.algorithms.mosaic.norm.tiling import Tiling
from jconv.algorithms.mosaic.pointwise import panels
from jconv.norms import STATISTICS, VECTORS, Norm

Cells = dict[str, jax.Array]
"""One tile of some arrays, in float32, by the names of `jconv.norms`."""


def run(arrays: Mapping[str, jax.Array], tiling: Tiling, interpret: bool) -> dict[str, jax.Array]:
    norm, (images, rows, channels) = tiling.norm, tiling.shape

    def shape(name: str) -> tuple[int, ...]:
        if name in STATISTICS:
            return images, channels if norm.spec.groups else rows
        if name.removeprefix("d") in VECTORS:
            return (len(arrays[name]), channels) if name in VECTORS else tiling.shares_shape
        return tiling.shape

    read = [name for name in arrays if name != "residual" or name in tilings.streamed(norm)]
    written = [name for name in norm.results if name != "dresidual" or norm.activation]
    body = _by_group if norm.spec.groups else _by_position
    outputs = launch.run_kernel(
        lambda *refs: body(tiling, Tiles(tiling.config, interpret), dict(zip([*read, *written], refs))),
        [arrays[name].reshape(shape(name)) for name in read],
        out_type=[jax.ShapeDtypeStruct(shape(name), norm.dtype(name)) for name in written],
        interpret=interpret,
        auto_barriers=False,  # No thread reads what another wrote, but in a sum across warps, which has its own.
        grid=(tiling.lanes, 1 if norm.spec.groups else images),  # Only the last axis may exceed 65,535.
        grid_names=("lane", "image"),
    )
    results = dict(zip(written, outputs))
    shared = (1,) if norm.spec.is_modulated else (0, 1)
    sums = {name: results[name].sum(shared) for name in written if name.removeprefix("d") in VECTORS}
    return results | sums | ({"dresidual": results.get("dresidual", arrays["dy"])} if norm.is_backward else {})


@dataclasses.dataclass(frozen=True)
class _Slab:
    """The channels of one image that a block works on."""

    tiling: Tiling
    tiles: Tiles
    refs: Mapping[str, Any]
    image: Any
    left: Any

    @property
    def channels(self) -> Any:
        return pl.ds(self.left, self.tiling.config.channels)

    def vectors(self, *names: str) -> Cells:
        """Those of the arrays that have a number for each channel."""
        refs = {name: self.refs[name] for name in names if name in self.refs}
        own = lambda ref: ref.at[self.image if ref.shape[0] > 1 else 0, self.channels]
        return {name: self.tiles.load(own(ref), ROWS) for name, ref in refs.items()}

    def spread(self, vectors: Cells, along: int = ROWS) -> Cells:
        return {name: self.tiles.spread(vector, along) for name, vector in vectors.items()}

    def at(self, name: str, top: Any) -> Any:
        rows = pl.ds(top, self.tiling.config.rows)
        return self.refs[name].at[(self.image, rows) if name in STATISTICS else (self.image, rows, self.channels)]

    def store_vectors(self, vectors: Cells, *lane: Any) -> None:
        for name in filter(self.refs.__contains__, vectors):
            self.tiles.store(self.refs[name].at[self.image, *lane, self.channels], vectors[name], ROWS)

    def sweep(
        self,
        visit: Callable[[Cells], Cells],
        reads: Sequence[str],
        *,
        writes: Sequence[str] = (),
        sums: Sequence[str] = (),
        turns: Any = None,
        step_at: Callable[[Any], Any] = lambda turn: turn,
    ) -> Cells:
        """Stores some of what `visit` makes of each tile, and gives the sums of some in each channel.

        A tile that would cross the last row is moved up. The rows that it repeats are stored again, but summed once.
        """
        config, tiles, count = self.tiling.config, self.tiles, self.tiling.shape[1]
        is_ragged = count % (config.rows * config.depth) != 0
        along = lambda name: COLUMNS if name in STATISTICS else None
        load = lambda name, top: tiles.load(self.at(name, top), along(name))

        def step(turn: jax.Array, totals: Cells) -> Cells:
            firsts = [(step_at(turn) * config.depth + i) * config.rows for i in range(config.depth)]
            tops = [lax.min(first, jnp.int32(count - config.rows)) if is_ragged else first for first in firsts]
            loaded = [{name: load(name, top) for name in reads} for top in tops]  # No load may pass a store.
            for first, top, cells in zip(firsts, tops, loaded):
                found = visit({name: value.astype(jnp.float32) for name, value in cells.items()})
                is_new = tiles.iota(ROWS) >= first - top if is_ragged and sums else None
                totals = {name: total + masked(is_new, found[name]) for name, total in totals.items()}
                for name in filter(self.refs.__contains__, writes):
                    tiles.store(self.at(name, top), found[name], along(name))
            return totals

        last = jnp.int32(self.tiling.steps if turns is None else turns)
        totals = lax.fori_loop(jnp.int32(0), last, step, {name: tiles.zeros() for name in sums})
        return {name: total.sum(ROWS) for name, total in totals.items()}


def _by_position(tiling: Tiling, tiles: Tiles, refs: Mapping[str, Any]) -> None:
    norm, lane = tiling.norm, lax.axis_index("lane")
    slab = _Slab(tiling, tiles, refs, lax.axis_index("image"), 0)
    vectors, averaged = slab.spread(slab.vectors(*VECTORS)), lambda tile: tiles.mean(tile, COLUMNS)

    def forward(cells: Cells) -> Cells:
        x = _shifted(cells | vectors)
        mean = averaged(x) if norm.spec.is_centred else tiles.zeros(COLUMNS)
        variance = averaged(lax.square(x - tiles.spread(mean, COLUMNS)))
        statistics = {"mean": mean, "factor": lax.rsqrt(variance + norm.spec.epsilon)}
        return _output(norm, cells | vectors | slab.spread(statistics, COLUMNS)) | statistics

    def backward(cells: Cells) -> Cells:
        cells = cells | vectors | slab.spread({name: cells[name] for name in STATISTICS}, COLUMNS)
        found = _before_the_sums(norm, cells)
        means = {"mean_dn": averaged(found["dn"]), "mean_dn_n": averaged(found["dn"] * found["n"])}
        return found | _after_the_sums(norm, cells | found | slab.spread(means, COLUMNS))

    sums = [name for name in norm.results if name.removeprefix("d") in VECTORS]
    totals = slab.sweep(
        backward if norm.is_backward else forward,
        [*tilings.streamed(norm), *STATISTICS * norm.is_backward],
        writes=[name for name in norm.results if name not in sums],
        sums=sums,
        turns=panels.turns(tiling.steps, lane, tiling.lanes),
        step_at=lambda turn: turn * tiling.lanes + lane,
    )
    slab.store_vectors(totals, lane)


def _by_group(tiling: Tiling, tiles: Tiles, refs: Mapping[str, Any]) -> None:
    norm, (_, rows, channels), lane = tiling.norm, tiling.shape, lax.axis_index("lane")
    reads, across = tilings.streamed(norm), jnp.int32(channels // tiling.config.channels)
    pooled = functools.partial(tiles.pooled, width=channels // (norm.spec.groups or 1))
    backwards = lambda turn: tiling.steps - 1 - turn  # What was read last is the likeliest to be in the cache.

    def forward(slab: _Slab) -> None:
        vectors = slab.spread(slab.vectors(*VECTORS))
        # About a point near the mean, a variance from two sums keeps its digits. An image's edges are a poor guide.
        tops = [(rows - tiling.config.rows) * tenths // 10 for tenths in (1, 4, 6, 9)]
        sample = functools.reduce(jnp.add, (tiles.load(slab.at("x", top)).astype(jnp.float32) for top in tops))
        pivot = tiles.mean(_shifted(vectors | {"x": sample / len(tops)}), ROWS)

        def moments(cells: Cells) -> Cells:
            return {"sum": (x := _shifted(cells | vectors) - tiles.spread(pivot, ROWS)), "squares": x * x}

        totals = slab.sweep(moments, ["x"], sums=["sum", "squares"])
        offset = totals["sum"] / rows
        mean = pooled(pivot + offset) if norm.spec.is_centred else tiles.zeros(ROWS)
        variance = lax.max(totals["squares"] / rows - offset * offset, 0.0) + lax.square(pivot - mean + offset)
        statistics = {"mean": mean, "factor": lax.rsqrt(pooled(variance) + norm.spec.epsilon)}
        slab.store_vectors(statistics)
        known = vectors | slab.spread(statistics)
        slab.sweep(lambda cells: _output(norm, cells | known), reads, writes=["y"], step_at=backwards)

    def backward(slab: _Slab) -> None:
        vectors = slab.vectors(*VECTORS, *STATISTICS)
        known = slab.spread(vectors)
        terms = lambda cells: _before_the_sums(norm, cells | known)
        totals = slab.sweep(terms, reads, writes=["dresidual"], sums=["dbias", "dscale"])
        slab.store_vectors(totals, 0)
        averaged = lambda name: pooled(totals[name] * vectors.get("scale", 1) / rows)
        means = slab.spread({"mean_dn": averaged("dbias"), "mean_dn_n": averaged("dscale")})
        gradients = lambda cells: _after_the_sums(norm, known | means | terms(cells))
        sums = ["dinput_bias"] * ("dinput_bias" in refs)
        slab.store_vectors(slab.sweep(gradients, reads, writes=["dx"], sums=sums, step_at=backwards), 0)

    @pl.loop(jnp.int32(0), panels.turns(tiling.slabs, lane, tiling.lanes))
    def each_slab(turn: jax.Array) -> None:
        index = turn * tiling.lanes + lane
        slab = _Slab(tiling, tiles, refs, lax.div(index, across), lax.rem(index, across) * tiling.config.channels)
        (backward if norm.is_backward else forward)(slab)


def _shifted(cells: Cells) -> jax.Array:
    return cells["x"] + cells["input_bias"] if "input_bias" in cells else cells["x"]


def _normalised(norm: Norm, cells: Cells) -> tuple[jax.Array, jax.Array]:
    """`n`, and what the activation takes."""
    n = (_shifted(cells) - cells["mean"] if norm.spec.is_centred else _shifted(cells)) * cells["factor"]
    z = n * cells["scale"] if "scale" in cells else n
    return n, sum((cells[name] for name in ("bias", "residual") if name in cells), z)


def _output(norm: Norm, cells: Cells) -> Cells:
    return {"y": activations.of(norm.activation, norm.spec.compute_dtype).apply(_normalised(norm, cells)[1])}


def _before_the_sums(norm: Norm, cells: Cells) -> Cells:
    """`n`, the gradient by it, and the terms of those gradients that do not pass through the statistics."""
    n, z = _normalised(norm, cells)
    dz = activations.of(norm.activation, norm.spec.compute_dtype).pull_back(z, cells["dy"])
    dn = dz * cells["scale"] if "scale" in cells else dz
    return {"n": n, "dn": dn, "dbias": dz, "dscale": dz * n, "dresidual": dz}


def _after_the_sums(norm: Norm, cells: Cells) -> Cells:
    dn = cells["dn"] - cells["mean_dn"] if norm.spec.is_centred else cells["dn"]
    return dict.fromkeys(("dx", "dinput_bias"), cells["factor"] * (dn - cells["n"] * cells["mean_dn_n"]))
