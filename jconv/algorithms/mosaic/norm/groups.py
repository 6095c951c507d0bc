"""The kernel for statistics of each image and group: one sweep takes the sums, and a second uses them.

The blocks of a cluster divide a slab's rows, and exchange their sums. A block that `keeps` its rows has the copy engine
fetch them all at once. Any other reads them twice, the second time in reverse, so as to find some in the L2 cache.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from jconv.algorithms.mosaic import activations
from jconv.algorithms.mosaic.norm.slab import Cells, Slab, plus
from jconv.algorithms.mosaic.norm.tiles import ROWS, Tiles
from jconv.algorithms.mosaic.norm.tiling import Tiling, keepable, streamed
from jconv.norms import STATISTICS, VECTORS


def launch_options(tiling: Tiling, interpret: bool) -> dict[str, Any]:
    config, scratch = tiling.config, dict[str, Any]()
    if config.keeps:
        shape = tiling.turns, config.step_rows, config.channels
        scratch["kept"] = {name: plgpu.SMEM(shape, tiling.norm.dtype(name)) for name in keepable(tiling.norm)}
        scratch["arrived"] = plgpu.Barrier(num_arrivals=len(scratch["kept"]), num_barriers=tiling.turns)
    if config.cluster > 1 and interpret:
        scratch["met"] = plgpu.ClusterBarrier(collective_axes=("lane",))
    cluster = dict(cluster=(config.cluster,), cluster_names=("lane",)) if config.cluster > 1 else {}
    return dict(grid=(tiling.slabs,), grid_names=("slab",), scratch_types=scratch, **cluster)


def body(tiling: Tiling, tiles: Tiles, refs: Mapping[str, Any]) -> None:
    config, index = tiling.config, lax.axis_index("slab")
    across, lane = jnp.int32(tiling.shape[2] // config.channels), lax.axis_index("lane") if config.cluster > 1 else 0
    slab = Slab(
        tiling, tiles, refs, lax.div(index, across), lax.rem(index, across) * config.channels, lane, tiling.turns
    )
    (_backward if tiling.norm.is_backward else _forward)(slab, _fetch(slab))


def _fetch(slab: Slab) -> Callable[[jax.Array], None]:
    """Starts the copies of all that the block keeps, and gives the wait for a turn's."""
    if not slab.tiling.config.keeps:
        return lambda turn: None
    arrived = slab.refs["arrived"]

    @pl.loop(jnp.int32(0), jnp.int32(slab.turns))
    def each(turn: jax.Array) -> None:
        for name, kept in slab.refs["kept"].items():
            rows = slab.at(name, slab.top(turn)[0], slab.tiling.config.depth)
            plgpu.copy_gmem_to_smem(rows, kept.at[turn], arrived.at[turn])

    return lambda turn: plgpu.barrier_wait(arrived.at[turn])


def _forward(slab: Slab, wait: Callable[[jax.Array], None]) -> None:
    tiling, tiles, norm, spec = slab.tiling, slab.tiles, slab.tiling.norm, slab.tiling.norm.spec
    vectors = slab.vectors(*VECTORS)
    # About a point near the mean, a variance from two sums keeps its digits. An image's edges are a poor guide.
    tops = [(tiling.shape[1] - tiling.config.rows) * tenths // 10 for tenths in (1, 4, 6, 9)]
    sample = functools.reduce(jnp.add, (tiles.load(slab.at("x", top)).astype(jnp.float32) for top in tops))
    pivot = tiles.mean(sample, ROWS) / len(tops)

    def moments(cells: Cells) -> Cells:
        return {"sum": (x := cells["x"] - tiles.spread(pivot, ROWS)), "squares": x * x}

    means = _over_all_rows(slab, slab.sweep(moments, ["x"], sums=["sum", "squares"], begin=wait))
    offset, shifted = means["sum"], plus(pivot, vectors, "input_bias")
    mean = _pooled(slab, shifted + offset) if spec.is_centred else tiles.zeros(ROWS)
    variance = lax.max(means["squares"] - offset * offset, 0.0) + lax.square(shifted - mean + offset)
    statistics = {"mean": mean, "factor": lax.rsqrt(_pooled(slab, variance) + spec.epsilon)}
    pl.when(slab.lane == 0)(lambda: slab.store_vectors(statistics))
    line, apply = (
        slab.spread(_line(slab, vectors | statistics)),
        activations.of(norm.activation, spec.compute_dtype).apply,
    )
    slab.sweep(lambda cells: {"y": apply(_along(line | cells)[1])}, streamed(norm), writes=["y"], reverse=True)


def _backward(slab: Slab, wait: Callable[[jax.Array], None]) -> None:
    norm, spec, vectors = slab.tiling.norm, slab.tiling.norm.spec, slab.vectors(*VECTORS, *STATISTICS)
    factor, scale = vectors["factor"], vectors.get("scale", 1)
    line, pull_back = slab.spread(_line(slab, vectors)), activations.of(norm.activation, spec.compute_dtype).pull_back

    def terms(cells: Cells) -> Cells:
        centred, z = _along(line | cells)
        return {"centred": centred, "dbias": (dz := pull_back(z, cells["dy"])), "dscale": dz * centred}

    shares = slab.sweep(terms, streamed(norm.replace(adds=False)), sums=["dbias", "dscale"], begin=wait)
    shares["dscale"] *= factor
    means = _over_all_rows(slab, shares)
    slab.store_vectors(shares, slab.lane)
    # What passes through the statistics is a line in `x` too.
    through = lambda name: -factor * _pooled(slab, scale * means[name])
    slope = slab.tiles.spread(factor * through("dscale"), ROWS)
    level = slab.spread({"level": through("dbias")} if spec.is_centred else {})

    def gradients(cells: Cells) -> Cells:
        found = terms(cells)
        dx = found["dbias"] * line["gain"] + plus(found["centred"] * slope, level, "level")
        return {"dx": plus(dx, cells, "dstream"), "dinput_bias": dx, "dresidual": found["dbias"]}

    sums = ["dinput_bias"] * ("input_bias" in norm.given)
    shares = slab.sweep(gradients, streamed(norm), writes=["dx", "dresidual"], sums=sums, reverse=True)
    slab.store_vectors(shares, slab.lane)


def _line(slab: Slab, vectors: Cells) -> Cells:
    """The activation takes `(x + shift) * gain + bias`. To fold the shift into the bias would lose digits."""
    line = {"gain": vectors["factor"] * vectors["scale"] if "scale" in vectors else vectors["factor"]}
    line |= {"bias": vectors["bias"]} if "bias" in vectors else {}
    if slab.tiling.norm.spec.is_centred:
        return line | {"shift": plus(-vectors["mean"], vectors, "input_bias")}
    return line | ({"shift": vectors["input_bias"]} if "input_bias" in vectors else {})


def _along(cells: Cells) -> tuple[jax.Array, jax.Array]:
    """`x` less its mean, and what the activation takes."""
    centred = plus(cells["x"], cells, "shift")
    return centred, plus(centred * cells["gain"], cells, "bias", "residual")


def _pooled(slab: Slab, vector: jax.Array) -> jax.Array:
    spec = slab.tiling.norm.spec
    return slab.tiles.pooled(vector, spec.channels // (spec.groups or 1))


def _over_all_rows(slab: Slab, sums: Cells) -> Cells:
    """The means, from two sums of the block's own rows. All blocks add in one order, and so get the same bits."""
    if (lanes := slab.tiling.lanes) > 1:
        slot = lambda i, lane: slab.refs["exchange"].at[i, slab.image, lane, slab.channels]
        for i, share in enumerate(sums.values()):
            slab.tiles.store(slot(i, slab.lane), share, ROWS)
        _meet(slab)
        shares = lambda i: (slab.tiles.load(slot(i, lane), ROWS) for lane in range(lanes))
        sums = {name: functools.reduce(jnp.add, shares(i)) for i, name in enumerate(sums)}
    return {name: total * (1 / slab.tiling.shape[1]) for name, total in sums.items()}


def _meet(slab: Slab) -> None:
    """Waits for the whole cluster. Every thread must come here, so no loop or branch may hold it."""
    if slab.tiles.interpret:
        plgpu.barrier_arrive(slab.refs["met"])
        plgpu.barrier_wait(slab.refs["met"])
        return

    # Pallas's `ClusterBarrier` does not make one block's stores to global memory visible to another.
    @plgpu.inline_mgpu()
    def meet(_: Any) -> None:
        ptx = "barrier.cluster.arrive.release; barrier.cluster.wait.acquire;"
        llvm.inline_asm(ir.Type.parse("!llvm.void"), [], ptx, "~{memory}", has_side_effects=True)

    meet()
