"""The body of the product kernel. One warpgroup of a block loads, and the others each multiply rows of their own.

A turn is one tile of rows, and a step is one stage of the summed channels. Steps count on across turns, and so do
panels. The left operand passes through registers, where the prologue meets it. `windows.product` overrides where the
rows lie, and what a stage holds.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jconv.algorithms.mosaic.pointwise import panels, sums
from jconv.algorithms.mosaic.pointwise.panels import Index, Ref
from jconv.algorithms.mosaic.pointwise.tiling import CONSUMERS, Product
from jconv.algorithms.mosaic.steps import Cells, Steps

Mask = Callable[[], jax.Array | None]


@dataclasses.dataclass(frozen=True)
class Warpgroup:
    tiling: Product
    lane: jax.Array
    tile: jax.Array  # Of columns.
    gmem: dict[str, Ref]
    smem: dict[str, Ref]
    barriers: dict[str, Ref]
    interpret: bool

    @property
    def turns(self) -> jax.Array:
        return panels.turns(self.tiling.counts[0], self.lane, self.tiling.lanes)

    @property
    def steps(self) -> jax.Array:
        """In all of the block's turns."""
        return panels.turns(self.tiling.counts[0], self.lane, self.tiling.lanes) * self.tiling.counts[1]

    @property
    def left(self) -> jax.Array:
        return self.tile * self.tiling.config.columns

    def top(self, turn: jax.Array, consumer: Index) -> Index:
        return ((turn * self.tiling.lanes + self.lane) * CONSUMERS + consumer) * self.tiling.config.rows


class Producer(Warpgroup):
    def run(self) -> None:
        if self.tiling.config.keeps_filter:
            panels.repeat(self.tiling.counts[1], lambda k: self.fetch_filter(k, k, self.barriers["w"]))
        pl.loop(0, self.steps)(self.fetch)

    def fetch(self, step: jax.Array) -> None:
        tiling = self.tiling
        (turn, k), (_, slot) = panels.divided(step, tiling.counts[1]), panels.divided(step, tiling.stages)
        pl.when(step >= tiling.stages)(lambda: plgpu.barrier_wait(self.barriers["freed"].at[slot]))
        filled = self.barriers["filled"].at[slot]
        self.fetch_lefts(turn, k, slot, filled)
        if not tiling.config.keeps_filter:
            self.fetch_filter(k, slot, filled)

    def fetch_lefts(self, turn: jax.Array, k: jax.Array, slot: jax.Array, arrived: Ref) -> None:
        tiling = self.tiling
        for consumer in range(CONSUMERS):
            for name in tiling.arrays.lefts:
                for i, start in enumerate(range(0, tiling.config.depth, tiling.left_panel)):
                    panel, left = self.smem[name].at[slot, consumer, i], k * tiling.config.depth + start
                    panels.fetch(self.gmem[name], self.top(turn, consumer), left, panel, arrived)

    def fetch_filter(self, k: jax.Array, slot: jax.Array, arrived: Ref) -> None:
        tiling, count = self.tiling, self.smem["w"].shape[1]
        for i in range(count):
            summed = (k * count + i) * tiling.left_panel
            top, left = (summed, self.left) if tiling.is_forward else (self.left, summed)
            panels.fetch(self.gmem["w"], top, left, self.smem["w"].at[slot, i], arrived)


@dataclasses.dataclass(frozen=True)
class Consumer(Warpgroup):
    index: jax.Array

    def run(self) -> None:
        tiling = self.tiling
        if tiling.arrays.tiles:
            panels.repeat(tiling.config.slots, self.fetch_tiles)
        if tiling.config.keeps_filter:
            plgpu.barrier_wait(self.barriers["w"])
        if tiling.config.is_joint:
            pl.run_scoped(self.take_turns, plgpu.ACC(tiling.joint_accumulator, jnp.float32))
        else:
            self.take_turns()
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def take_turns(self, dw: Ref | None = None) -> None:
        tiling, row = self.tiling, self.lane * CONSUMERS + self.index
        starts = range(0, tiling.config.columns, tiling.out_panel)
        shares = [{name: sums.zeros(tiling.out_panel) for name in tiling.arrays.totals} for _ in starts]
        shares = lax.fori_loop(jnp.int32(0), self.turns, functools.partial(self.turn, dw), shares)
        if dw is not None:
            panels.store(self.gmem["dw"].at[row, self.tile], dw[...])
        if tiling.arrays.totals:
            pl.when(self.index == 1)(lambda: plgpu.barrier_wait(self.barriers["summed"]))
            for start, of_a_panel in zip(starts, shares):
                for name, share in of_a_panel.items():
                    sums.store(share, self.gmem[name], row, self.left + start)
            pl.when(self.index == 0)(lambda: plgpu.barrier_arrive(self.barriers["summed"]))

    def turn(self, dw: Ref | None, turn: jax.Array, shares: list[Cells]) -> list[Cells]:
        config = self.tiling.config

        def product(totals: Ref) -> jax.Array:
            self.take_steps(totals, turn)
            return totals[...]

        totals = pl.run_scoped(product, plgpu.ACC((config.rows, config.columns), self.tiling.work.spec.sum_dtype))
        shares = [self.finish(totals, turn, i, of_a_panel) for i, of_a_panel in enumerate(shares)]
        if dw is not None:
            h, dz = (self.smem[name].at[self.index] for name in ("whole h", "whole dz"))
            first, second = (dz, h) if self.tiling.joint_is_transposed else (h, dz)
            plgpu.wgmma(dw, first.transpose((1, 0)), second)
            plgpu.wgmma_wait(0)
            plgpu.commit_smem()  # Every warp reads all the rows, so all must be done before any writes the next.
        return shares

    def take_steps(self, totals: Ref, turn: jax.Array) -> None:
        if self.tiling.config.is_joint:  # Where a step's panels go in `dz` must be known now.
            for k in range(self.tiling.counts[1]):
                self.step(totals, turn, k)
        else:
            panels.repeat(self.tiling.counts[1], functools.partial(self.step, totals, turn))

    def step(self, totals: Ref, turn: jax.Array, k: Index) -> None:
        tiling = self.tiling
        step = turn * tiling.counts[1] + k
        _, slot = panels.divided(step, tiling.stages)
        plgpu.barrier_wait(self.barriers["filled"].at[slot])
        self.multiply_stage(totals, turn, k, step, slot)
        plgpu.wgmma_wait(0)
        is_refilled = step + tiling.stages < self.steps
        pl.when(is_refilled)(lambda: plgpu.barrier_arrive(self.barriers["freed"].at[slot]))

    def multiply_stage(self, totals: Ref, turn: jax.Array, k: Index, step: jax.Array, slot: jax.Array) -> None:
        """Channels past the last meet zeros in the filter, and rows past the last are never stored."""
        tiling, config, width, in_stage = self.tiling, self.tiling.config, self.tiling.left_panel, self.tiling.parts
        for i in range(in_stage):
            left = k * config.depth + i * width
            operand = self.entered({n: self.smem[n].at[slot, self.index, i] for n in tiling.arrays.lefts}, turn, left)
            if config.is_joint:
                self.smem["whole dz"][self.index, :, left : left + width] = operand
            if written := dict.fromkeys(tiling.arrays.entered, operand):
                # Each tile of columns makes the whole operand, so they share the writing.
                is_mine = panels.divided(step * in_stage + i, tiling.counts[2])[1] == self.tile
                self.write(written, step * in_stage + i, turn, left, is_mine)
            self.multiply(totals, operand, self.filter_part(k, slot, i))

    def filter_part(self, k: Index, slot: jax.Array, i: int) -> Ref:
        w = self.smem["w"].at[k if self.tiling.config.keeps_filter else slot, i]
        return w.transpose((1, 0)) if self.tiling.filter_is_transposed else w

    def entered(self, lefts: dict[str, Ref], turn: jax.Array, left: Index) -> jax.Array:
        cells = {name: panels.read(panel) for name, panel in lefts.items()}
        first = cells[self.tiling.arrays.lefts[0]]
        if not self.tiling.has_prologue:
            return first
        if self.tiling.images:
            cells["excitation"] = self.excitation(turn, left, first.shape)
        steps = Steps(self.tiling.work, panels.spread(self.gmem["before"], left, first.shape))
        return steps.enter(panels.widened(self.tiling.work, cells), lambda: None).astype(first.dtype)

    def excitation(self, turn: jax.Array, left: Index, shape: tuple[int, ...]) -> jax.Array:
        """Each row's, from that of its image."""
        table, positions = self.gmem["excitation"], math.prod(self.tiling.work.spec.size)
        first, offset = panels.divided(self.top(turn, self.index), positions)
        rows = {str(i): table.at[lax.min(first + i, jnp.int32(table.shape[0] - 1))] for i in range(self.tiling.images)}
        value, *later = panels.spread(rows, left, shape).values()
        for i, each in enumerate(later, 1):
            is_before = plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=panels.LAYOUT) < i * positions - offset
            value = lax.select(is_before, value, each)
        return value

    def multiply(self, totals: Ref, operand: jax.Array, w: Ref) -> None:
        if not self.interpret:
            return plgpu.wgmma(totals, operand, w)
        panel = self.smem["operand"].at[self.index]  # The interpreter takes no operand from registers.
        panel[...] = operand
        plgpu.commit_smem()
        plgpu.wgmma(totals, panel, w)
        plgpu.wgmma_wait(0)

    def finish(self, totals: jax.Array, turn: jax.Array, i: int, shares: Cells) -> Cells:
        """Takes one panel through the epilogue."""
        tiling, config, names = self.tiling, self.tiling.config, self.tiling.arrays
        width = tiling.out_panel
        count, columns = turn * (config.columns // width) + i, slice(i * width, (i + 1) * width)
        slot, left = panels.divided(count, config.slots)[1], self.left + i * width
        if names.tiles:
            plgpu.barrier_wait(self.tiles_arrived(slot))
        tiles = {name: self.smem[name].at[self.index, slot] for name in names.tiles}
        values = self.leave(totals[:, columns], tiles, turn, left)
        if config.is_joint:
            self.smem["whole h"][self.index, :, columns] = values["h"]
        shares = {name: sums.added(share, values[name], self.interpret) for name, share in shares.items()}
        self.write({name: values[name].astype(tiling.dtype(name)) for name in names.outputs}, count, turn, left)
        if names.tiles:
            self.fetch_tiles(count + config.slots)
        return shares

    def leave(self, total: jax.Array, tiles: dict[str, Ref], turn: jax.Array, left: Index) -> Cells:
        tiling, cells = self.tiling, {name: self.read(panel).astype(jnp.float32) for name, panel in tiles.items()}
        steps = Steps(tiling.work, panels.spread(self.gmem["after"], left, total.shape))
        wanted = self.wanted(self.top(turn, self.index), (tiling.config.rows, tiling.out_panel))
        values = steps.leave(total, cells, 0, wanted) | {"total": total}
        if tiling.config.is_joint or "h" in tiling.arrays.outputs:
            values["h"] = steps.enter(cells, wanted).astype(tiling.dtype("h"))
        return values

    def write(self, values: Cells, count: jax.Array, turn: jax.Array, left: Index, is_mine: Index = True) -> None:
        """Starts to store a panel of each. Its fence also serves whatever this warpgroup read or wrote before."""
        buffers = self.tiling.config.buffers
        staged = {name: self.smem[name].at[self.index, panels.divided(count, buffers)[1]] for name in values}
        plgpu.wait_smem_to_gmem(buffers - 1, wait_read_only=True)
        for name, panel in staged.items():
            self.put(panel, values[name])
        plgpu.commit_smem()

        @pl.when(is_mine)
        def start() -> None:
            for name, panel in staged.items():
                target, source = self.ends(name, self.top(turn, self.index), left, panel)
                plgpu.copy_smem_to_gmem(source, target, commit_group=False)

        plgpu.commit_smem_to_gmem_group()

    def fetch_tiles(self, count: jax.Array) -> None:
        config, width = self.tiling.config, self.tiling.out_panel
        (turn, i), (_, slot) = panels.divided(count, config.columns // width), panels.divided(count, config.slots)

        @pl.when(turn < self.turns)
        def start() -> None:
            for name in self.tiling.arrays.tiles:
                corner = self.top(turn, self.index), self.left + i * width
                ends = self.ends(name, *corner, self.smem[name].at[self.index, slot])
                plgpu.copy_gmem_to_smem(*ends, self.tiles_arrived(slot))

    def tiles_arrived(self, slot: jax.Array) -> Ref:
        return self.barriers["tiles"].at[slot * CONSUMERS + self.index]

    def wanted(self, top: Index, shape: tuple[int, int]) -> Mask:
        return panels.rows_within(self.tiling.shape[0], CONSUMERS * shape[0], top, shape)

    def ends(self, name: str, top: Index, left: Index, panel: Ref) -> tuple[Ref, Ref]:
        """Of a copy between one of the epilogue's arrays and a panel."""
        return panels.window(self.gmem[name], top, left, panel), panel

    def read(self, panel: Ref) -> jax.Array:
        return panels.read(panel)

    def put(self, panel: Ref, value: jax.Array) -> None:
        panel[...] = value
