"""The filter gradient: `prologue(x).T @ dz`, in float32.

A block owns a tile of the filter, and takes turns with its like at the rows. Tensor cores read both operands from
shared memory, so the steps are done there, in place. XLA adds the blocks' shares, so reruns are bit-equal.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jconv.algorithms.mosaic import launch
from jconv.algorithms.mosaic.pointwise import panels
from jconv.algorithms.mosaic.pointwise.panels import Ref
from jconv.algorithms.mosaic.pointwise.tiling import PANEL, FilterGrad, has_steps, sources
from jconv.algorithms.mosaic.steps import Steps
from jconv.work import CHANNELS_OF


@functools.partial(jax.jit, static_argnames=("tiling", "interpret"))
def run(arrays: dict[str, jax.Array], *, tiling: FilterGrad, interpret: bool) -> jax.Array:
    """From matrices and vectors by the names of `jconv.work`, to (input channel, output channel)."""
    config, (_, inputs, outputs), (_, *tiles) = tiling.config, tiling.shape, tiling.counts
    covered = tiles[0] * config.inputs, tiles[1] * config.outputs
    vectors = {
        side: {name: panels.padded(array, width) for name, array in arrays.items() if CHANNELS_OF.get(name) == role}
        for side, role, width in zip(("x", "dy"), "xy", covered)
    }

    def ring(width: int) -> Any:
        """The same memory, as it is copied and as it is multiplied. The interpreter would take them for two."""
        shape, dtype = (tiling.stages, width // PANEL, config.rows, PANEL), tiling.work.spec.compute_dtype
        views = [panels.smem(shape, dtype, tiled) for tiled in (0, PANEL)]
        return views[1:] if interpret else plgpu.RefUnion(*views)

    copies = sum(tiling.widths.values()) // PANEL
    (shares,) = launch.run_kernel(
        functools.partial(pointwise_filter_grad, tiling=tiling),
        [{name: arrays[name] for name in tiling.widths}, vectors],
        out_type=[jax.ShapeDtypeStruct((tiling.lanes, *covered), jnp.float32)],
        scratch_types=[
            {name: ring(width) for name, width in tiling.widths.items()},
            plgpu.Barrier(num_arrivals=copies, num_barriers=tiling.stages),
        ],
        grid=(tiling.lanes * math.prod(tiles),),
        grid_names=("block",),
        interpret=interpret,
        auto_barriers=False,
        kernel_name="pointwise_filter_grad",
    )
    return shares[:, :inputs, :outputs].sum(0)


def pointwise_filter_grad(
    gmem: dict[str, Ref],
    vectors: dict[str, dict[str, Ref]],
    shares: Ref,
    rings: dict[str, Ref],
    arrived: Ref,
    *,
    tiling: FilterGrad,
) -> None:
    config, work = tiling.config, tiling.work
    copied, smem = ({name: list(ring)[view] for name, ring in rings.items()} for view in (0, -1))
    rest, output_tile = panels.divided(lax.axis_index("block"), tiling.counts[2])
    lane, input_tile = panels.divided(rest, tiling.counts[1])
    lefts = dict.fromkeys(gmem, output_tile * config.outputs)
    lefts |= dict.fromkeys(sources(work, "x"), input_tile * config.inputs)
    turns = panels.turns(tiling.counts[0], lane, tiling.lanes)
    top = lambda turn: (turn * tiling.lanes + lane) * config.rows
    pairs = list(itertools.product(range(config.inputs // PANEL), range(config.outputs // PANEL)))

    def fetch(turn: jax.Array, slot: jax.Array) -> None:
        for name, ring in copied.items():
            for i in range(ring.shape[1]):
                panels.fetch(gmem[name], top(turn), lefts[name] + i * PANEL, ring.at[slot, i], arrived.at[slot])

    def enter(turn: jax.Array, slot: jax.Array) -> None:
        for side in filter(functools.partial(has_steps, work), ("x", "dy")):
            ring, shape = smem[side], (config.rows, PANEL)
            wanted = panels.rows_within(tiling.shape[0], config.rows, top(turn), shape)
            for i in range(ring.shape[1]):
                cells = panels.widened(work, {n: panels.read(smem[n].at[slot, i]) for n in sources(work, side)})
                steps = Steps(work, panels.spread(vectors[side], lefts[side] + i * PANEL, shape))
                ring[slot, i] = steps.enter(cells, wanted).astype(ring.dtype)

    operands = lambda slot: [(smem["x"].at[slot, i], smem["dy"].at[slot, j]) for i, j in pairs]
    part = lambda i, j: shares.at[lane, pl.ds(lefts["x"] + i * PANEL, PANEL), pl.ds(lefts["dy"] + j * PANEL, PANEL)]
    sum_products(turns, tiling.stages, arrived, fetch, enter, operands, len(pairs), lambda n: part(*pairs[n]))


def sum_products(
    turns: jax.Array,
    stages: int,
    arrived: Ref,
    fetch: Callable[[jax.Array, jax.Array], None],
    enter: Callable[[jax.Array, jax.Array], None],
    operands: Callable[[jax.Array], list[tuple[Ref, Ref]]],
    count: int,
    target: Callable[[int], Ref],
) -> None:
    """Sums `a.T @ b` over the turns, for each of the `count` pairs of panels in `operands(slot)`, into its `target`.

    `fetch(turn, slot)` starts a turn's copies, and `enter(turn, slot)` may rewrite them once they have arrived.
    """

    def start(turn: jax.Array) -> None:
        _, slot = panels.divided(turn, stages)
        pl.when(turn < turns)(lambda: fetch(turn, slot))

    def accumulate(*totals: Ref) -> None:
        @pl.loop(0, turns)
        def _(turn: jax.Array) -> None:
            _, slot = panels.divided(turn, stages)
            plgpu.barrier_wait(arrived.at[slot])
            enter(turn, slot)
            plgpu.commit_smem()
            for total, (a, b) in zip(totals, operands(slot), strict=True):
                plgpu.wgmma(total, a.transpose((1, 0)), b)
            plgpu.wgmma_wait(0)
            plgpu.commit_smem()  # The barrier that frees this turn's slot.
            start(turn + stages)

        for n, total in enumerate(totals):
            panels.store(target(n), total[...])

    panels.repeat(stages, start)
    pl.run_scoped(accumulate, *[plgpu.ACC((PANEL, PANEL), jnp.float32)] * count)
