"""The forward pass and the input gradient: `epilogue(prologue(lefts) @ w)`.

A block keeps to one tile of columns, and takes turns with its like at the tiles of rows. So its part of the filter is
loaded once, its sums over the rows stay in each thread's registers until the end, and the pipeline runs on from one
tile into the next. The left operand passes through registers, where the prologue meets it.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jconv.algorithms.mosaic import launch
from jconv.algorithms.mosaic.pointwise import panels
from jconv.algorithms.mosaic.pointwise.panels import Ref
from jconv.algorithms.mosaic.pointwise.tiling import ROWS, TILE_STAGES, Product
from jconv.algorithms.mosaic.steps import Steps
from jconv.work import CHANNELS_OF

Sums = list[dict[str, jax.Array]]
"""For each panel of columns, `ROWS` shares of each of the totals."""


@functools.partial(jax.jit, static_argnames=("tiling", "interpret"))
def run(arrays: dict[str, jax.Array], *, tiling: Product, interpret: bool) -> dict[str, jax.Array]:
    """Takes and gives matrices and vectors by the names of `jconv.work`. `w` is (input channel, output channel)."""
    config, dtype = tiling.config, tiling.work.spec.compute_dtype
    (rows, _, columns), (_, steps, tiles) = tiling.shape, tiling.counts
    depth, width, left, out = steps * config.depth, tiles * config.columns, tiling.left_panel, tiling.out_panel

    w = panels.padded(arrays["w"].T if tiling.is_forward else arrays["w"], width, depth)
    operands: dict[str, Any] = {name: arrays[name] for name in (*tiling.lefts, *tiling.tiles)}
    operands["w"] = w.reshape(width, -1, left).swapaxes(0, 1)
    operands["before"], operands["after"] = {}, {}
    for name in filter(CHANNELS_OF.get, arrays):
        is_before = tiling.is_forward and CHANNELS_OF[name] == "x"
        operands["before" if is_before else "after"][name] = panels.padded(arrays[name], depth if is_before else width)
    results = {name: jax.ShapeDtypeStruct((rows, columns), tiling.out_dtype) for name in tiling.outputs}
    results |= {name: jax.ShapeDtypeStruct((tiling.lanes, width), jnp.float32) for name in tiling.totals}

    in_stage, in_tile = config.depth // left, config.columns // out
    smem = {name: panels.smem((tiling.stages, in_stage, config.rows, left), dtype) for name in tiling.lefts}
    smem |= {name: panels.smem((TILE_STAGES, in_tile, config.rows, out), dtype) for name in tiling.tiles}
    smem |= {name: panels.smem((in_tile, config.rows, out), tiling.out_dtype) for name in tiling.outputs}
    slots = steps if config.keeps_filter else tiling.stages
    smem["w"] = panels.smem((slots, in_stage, config.columns, left), dtype, tiled=True)
    copies = in_stage * (len(tiling.lefts) + (not config.keeps_filter))
    barriers = {"lefts": plgpu.Barrier(num_arrivals=copies, num_barriers=tiling.stages)}
    if tiling.tiles:
        barriers["tiles"] = plgpu.Barrier(num_arrivals=in_tile * len(tiling.tiles), num_barriers=TILE_STAGES)
    if config.keeps_filter:
        barriers["w"] = plgpu.Barrier(num_arrivals=in_stage * steps)

    def pointwise_product(inputs: dict[str, Ref], outputs: dict[str, Ref], *scratch: dict[str, Ref]) -> None:
        lane, tile = panels.divided(lax.axis_index("block"), tiles)
        _Block(tiling, interpret, lane, tile * config.columns, inputs | outputs, *scratch).run()

    (given,) = launch.run_kernel(
        pointwise_product,
        [operands],
        out_type=[results],
        scratch_types=[smem, barriers],
        grid=(tiling.lanes * tiles,),
        grid_names=("block",),
        interpret=interpret,
        auto_barriers=False,
    )
    return {name: array.sum(0)[:columns] if name in tiling.totals else array for name, array in given.items()}


@dataclasses.dataclass(frozen=True)
class _Block:
    """A turn is one tile of rows, and a step is one stage of the summed channels. Steps count on across turns."""

    tiling: Product
    interpret: bool
    lane: jax.Array
    left: jax.Array  # Its first column.
    gmem: dict[str, Ref]
    smem: dict[str, Ref]
    arrived: dict[str, Ref]

    @functools.cached_property
    def turns(self) -> jax.Array:
        return panels.turns(self.tiling.counts[0], self.lane, self.tiling.lanes)

    def top(self, turn: jax.Array) -> jax.Array:
        return (turn * self.tiling.lanes + self.lane) * self.tiling.config.rows

    def run(self) -> None:
        tiling, panel, turns = self.tiling, self.tiling.out_panel, self.turns
        if tiling.config.keeps_filter:
            pl.loop(0, tiling.counts[1])(lambda k: self.fetch_filter(k, k, self.arrived["w"]))
        pl.loop(0, tiling.stages)(self.fetch_lefts)
        pl.loop(0, TILE_STAGES)(self.fetch_tiles)
        if tiling.config.keeps_filter:
            plgpu.barrier_wait(self.arrived["w"])

        starts = range(0, tiling.config.columns, panel)
        sums = [{name: panels.zeros((ROWS, panel)) for name in tiling.totals} for _ in starts]
        sums = lax.fori_loop(jnp.int32(0), turns, self.turn, sums)
        for start, shares in zip(starts, sums):
            for name, share in shares.items():
                self.gmem[name][self.lane, pl.ds(self.left + start, panel)] = share.sum(0)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def fetch_filter(self, k: jax.Array, slot: jax.Array, arrived: Ref) -> None:
        _, count, columns, _ = self.smem["w"].shape
        for i in range(count):
            source = self.gmem["w"].at[k * count + i, pl.ds(self.left, columns)]
            plgpu.copy_gmem_to_smem(source, self.smem["w"].at[slot, i], arrived)

    def fetch_lefts(self, step: jax.Array) -> None:
        tiling = self.tiling
        (turn, k), (_, slot) = panels.divided(step, tiling.counts[1]), panels.divided(step, tiling.stages)

        @pl.when(turn < self.turns)
        def start() -> None:
            arrived = self.arrived["lefts"].at[slot]
            for name in tiling.lefts:
                panels.fetch(
                    self.gmem[name], self.top(turn), k * tiling.config.depth, self.smem[name].at[slot], arrived
                )
            if not tiling.config.keeps_filter:
                self.fetch_filter(k, slot, arrived)

    def fetch_tiles(self, turn: jax.Array) -> None:
        _, slot = panels.divided(turn, TILE_STAGES)

        @pl.when(turn < self.turns)
        def start() -> None:
            for name in self.tiling.tiles:
                arrived = self.arrived["tiles"].at[slot]
                panels.fetch(self.gmem[name], self.top(turn), self.left, self.smem[name].at[slot], arrived)

    def turn(self, turn: jax.Array, sums: Sums) -> Sums:
        config = self.tiling.config

        def product(totals: Ref) -> jax.Array:
            pl.loop(0, self.tiling.counts[1])(functools.partial(self.step, totals, turn))
            return totals[...]

        totals = pl.run_scoped(product, plgpu.ACC((config.rows, config.columns), jnp.float32))
        return self.finish(turn, totals, sums)

    def step(self, totals: Ref, turn: jax.Array, k: jax.Array) -> None:
        tiling, config = self.tiling, self.tiling.config
        step = turn * tiling.counts[1] + k
        _, slot = panels.divided(step, tiling.stages)
        plgpu.barrier_wait(self.arrived["lefts"].at[slot])
        for i in range(config.depth // tiling.left_panel):
            operand = self.entered(slot, i, k * config.depth + i * tiling.left_panel)
            self.multiply(totals, operand, self.smem["w"].at[k if config.keeps_filter else slot, i].transpose((1, 0)))
        plgpu.wgmma_wait(0)
        plgpu.commit_smem()  # The barrier that frees this step's slot.
        self.fetch_lefts(step + tiling.stages)

    def entered(self, slot: jax.Array, i: int, channel: jax.Array) -> jax.Array:
        """Channels past the last meet zeros in the filter, and rows past the last are never stored."""
        cells = {name: panels.read(self.smem[name].at[slot, i]) for name in self.tiling.lefts}
        first = cells[self.tiling.lefts[0]]
        if not self.tiling.has_prologue:
            return first
        steps = Steps(self.tiling.work, panels.spread(self.gmem["before"], channel, first.shape))
        return steps.enter(jax.tree.map(lambda a: a.astype(jnp.float32), cells), lambda: None).astype(first.dtype)

    def multiply(self, totals: Ref, operand: jax.Array, w: Ref) -> None:
        if not self.interpret:
            return plgpu.wgmma(totals, operand, w)

        def through_memory(panel: Ref) -> None:  # The interpreter takes no operand from registers.
            panel[...] = operand
            plgpu.commit_smem()
            plgpu.wgmma(totals, panel, w)
            plgpu.wgmma_wait(0)

        pl.run_scoped(through_memory, panels.smem(operand.shape, operand.dtype, tiled=True))

    def finish(self, turn: jax.Array, totals: jax.Array, sums: Sums) -> Sums:
        tiling, top, (_, slot) = self.tiling, self.top(turn), panels.divided(turn, TILE_STAGES)
        shape = rows, width = tiling.config.rows, tiling.out_panel
        if tiling.tiles:
            plgpu.barrier_wait(self.arrived["tiles"].at[slot])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for i, shares in enumerate(sums):
            cells = {name: panels.read(self.smem[name].at[slot, i]).astype(jnp.float32) for name in tiling.tiles}
            steps = Steps(tiling.work, panels.spread(self.gmem["after"], self.left + i * width, shape))
            wanted = panels.rows_within(tiling.shape[0], top, shape)
            values = steps.leave(totals[:, i * width : (i + 1) * width], cells, 0, wanted)
            for name in tiling.outputs:
                self.smem[name][i] = values[name].astype(tiling.out_dtype)
            for name in shares:
                shares[name] = sum((values[name][row : row + ROWS] for row in range(0, rows, ROWS)), shares[name])
        plgpu.commit_smem()
        for name in tiling.outputs:
            for i in range(len(sums)):
                panel = self.smem[name].at[i]
                target = panels.window(self.gmem[name], top, self.left + i * width, panel)
                plgpu.copy_smem_to_gmem(panel, target, commit_group=False)
        plgpu.commit_smem_to_gmem_group()
        self.fetch_tiles(turn + TILE_STAGES)
        return sums
