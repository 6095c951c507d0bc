"""The forward pass and the input gradient, on the pipeline and the steps of `pointwise.product`.

The tensor cores read the left operand where the copy engine put it.
"""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jconv.algorithms.mosaic import launch
from jconv.algorithms.mosaic.pointwise import panels, warpgroups
from jconv.algorithms.mosaic.pointwise import product as pointwise
from jconv.algorithms.mosaic.pointwise.panels import Index, Ref
from jconv.algorithms.mosaic.pointwise.tiling import CONSUMERS
from jconv.algorithms.mosaic.pointwise.warpgroups import Mask
from jconv.algorithms.mosaic.steps import Cells
from jconv.algorithms.mosaic.windows import boxes, cells, quantized
from jconv.algorithms.mosaic.windows.tiling import PhasedCover, Product
from jconv.work import CHANNELS_OF


@functools.partial(jax.jit, static_argnames=("tiling", "interpret"))
def run(arrays: dict[str, jax.Array], *, tiling: Product, interpret: bool) -> dict[str, jax.Array]:
    """Takes and gives arrays by the names of `jconv.work`, channels last. `x` is `cells.of_input`."""
    cover, names, layer = tiling.cover, tiling.arrays, tiling.cover.layer
    laid = {name: boxes.folded(arrays[name], layer, tiling.left_channels, interpret) for name in names.lefts}
    laid |= {name: boxes.as_output(arrays[name], cover) for name in names.tiles} | {"w": _filter(arrays["w"], tiling)}
    after = "y" if tiling.is_forward else "x"
    laid |= {name: boxes.spaced(array, cover) for name, array in arrays.items() if CHANNELS_OF.get(name) == after}
    roles: tuple[type[Producer], type[Consumer]] = Producer, Consumer
    if isinstance(cover, PhasedCover):
        order, taps, starts = cover.schedule()
        laid |= {"w": laid["w"][order], "taps": jnp.asarray(taps), "starts": jnp.asarray(starts)}
        roles = PhasedProducer, PhasedConsumer
    if tiling.is_quantized:
        laid["table"], roles = quantized.table(tiling, arrays), (Producer, QuantizedConsumer)
    laid["w"] = laid["w"].reshape(-1, laid["w"].shape[-1])
    output = jax.eval_shape(lambda: boxes.as_output(jnp.zeros((*cover.written, layer.out_channels)), cover))
    shapes, smem = dict.fromkeys(names.outputs, output.shape), _buffers(tiling, interpret)
    given = pointwise.run_blocks(arrays | laid, shapes, cover.covered, tiling, smem, *roles, "windows", interpret)
    outputs = {name: boxes.from_output(given[name], cover) for name in names.outputs}
    return outputs | {name: boxes.packed(given[name], cover) for name in names.totals}


def _filter(w: jax.Array, tiling: Product) -> jax.Array:
    """A matrix for each tap. A dense filter that whole tiles cover lies so already, for either pass."""
    spec = tiling.work.spec
    w = cells.of_filter(spec, w) if tiling.is_forward else w
    w = w.reshape(math.prod(w.shape[:-2]), -1, spec.groups, spec.multiplier)
    w = (w if tiling.is_forward else w.swapaxes(1, 3)).reshape(len(w), tiling.cover.inputs, -1)
    w = boxes.banded_filter(w, tiling.cover)
    return w.swapaxes(1, 2) if tiling.filter_is_transposed else w


def _buffers(tiling: Product, interpret: bool) -> dict[str, Any]:
    cover, names, dtype = tiling.cover, tiling.arrays, tiling.work.spec.compute_dtype
    smem = pointwise.buffers(tiling, interpret)
    smem |= {n: boxes.ring((tiling.stages, CONSUMERS), cover.halo, cover.depth, dtype, interpret) for n in names.lefts}
    for name in (*names.tiles, *names.outputs) if interpret else ():  # It cannot reshape a panel into a box.
        smem[name] = boxes.smem(smem[name].shape[:2], cover.box, tiling.out_panel, smem[name].dtype)
    return smem


class _InBoxes(warpgroups.Warpgroup):
    tiling: Product

    def top(self, turn: jax.Array, consumer: Index) -> list[jax.Array]:
        return boxes.corner(self.tiling.cover, (turn * self.tiling.lanes + self.lane) * CONSUMERS + consumer)


class Producer(_InBoxes, warpgroups.Producer):
    def reads(self, k: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        """A step's first tap along each axis, and its first input among those of the tile."""
        return boxes.step(self.tiling.cover, k)

    def filter_tap(self, k: jax.Array, i: int) -> Index:
        return boxes.filter_tap(self.tiling.cover, self.reads(k)[0], i)

    def fetch_lefts(self, turn: jax.Array, k: jax.Array, slot: jax.Array, arrived: Ref) -> None:
        cover = self.tiling.cover
        (taps, summed), first = self.reads(k), cover.first_input(self.tile)
        for consumer in range(CONSUMERS):
            at = self.top(turn, consumer)
            for name in self.tiling.arrays.lefts:
                copied, _ = self.smem[name]
                window = boxes.input_window(self.gmem[name], cover, at, taps, first + summed, self.interpret)
                plgpu.copy_gmem_to_smem(window, boxes.as_copied(copied.at[slot, consumer]), arrived)

    def fetch_filter(self, k: jax.Array, slot: jax.Array, arrived: Ref) -> None:
        cover = self.tiling.cover
        (_, summed), (_, span, width) = self.reads(k), cover.filter_shape
        for i in range(cover.shared):
            tap, is_transposed = self.filter_tap(k, i), self.tiling.filter_is_transposed
            top, left = (tap * width + self.left, summed) if is_transposed else (tap * span + summed, self.left)
            panels.fetch(self.gmem["w"], top, left, self.smem["w"].at[slot, i], arrived)


class Consumer(_InBoxes, warpgroups.Consumer):
    def multiply_stage(self, totals: Ref, turn: jax.Array, k: Index, step: jax.Array, slot: jax.Array) -> None:
        cover, views = self.tiling.cover, self.smem[self.tiling.arrays.lefts[0]]
        if self.interpret:
            boxes.mirror(views, slot, self.index)
            plgpu.commit_smem()
        for i in range(cover.shared):
            rows = list(views)[1].at[slot, self.index, pl.ds(i * cover.shift, self.tiling.config.rows)]
            plgpu.wgmma(totals, rows, self.filter_part(k, slot, i))

    def wanted(self, top: Index, shape: tuple[int, int]) -> Mask:
        cover, strides = self.tiling.cover, (1, *self.tiling.cover.phases)
        if self.tiling.counts[0] * CONSUMERS * shape[0] * math.prod(strides) == math.prod(cover.written):
            return lambda: None
        phases = itertools.chain([0], top[len(strides) :], itertools.repeat(0))
        starts = [cell * stride + phase for stride, cell, phase in zip(strides, top, phases)]
        return lambda: boxes.inside(cover.box, starts, strides, cover.written, shape)

    def write(self, values: Cells, count: jax.Array, turn: jax.Array, left: Index, is_mine: Index = True) -> None:
        """Mosaic ignores the index into a batch of one image, so it would not drop a box past the last."""
        super().write(values, count, turn, left, self.top(turn, self.index)[0] < self.tiling.cover.layer.batch)

    def ends(self, name: str, top: Index, left: Index, panel: Ref) -> tuple[Ref, Ref]:
        cover, width = self.tiling.cover, panel.shape[-1]
        box = panel if self.interpret else panel.reshape(*boxes.swapped(cover.box), width)
        window = boxes.output_window(self.gmem[name], cover, top, self.tile, left - self.left, width)
        return window, boxes.as_copied(box)

    def read(self, panel: Ref) -> jax.Array:
        return panel[...].reshape(-1, panel.shape[-1]) if self.interpret else panels.read(panel)

    def put(self, panel: Ref, value: jax.Array) -> None:
        panel[...] = value.reshape(panel.shape)


class QuantizedConsumer(Consumer):
    def leave(self, total: jax.Array, tiles: dict[str, Ref], turn: jax.Array, left: Index) -> Cells:
        values = {name: self.read(panel) for name, panel in tiles.items()}
        return {"y": quantized.leave(self, total, values, self.top(turn, self.index), left)}


class PhasedProducer(Producer):
    def reads(self, k: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        (tap,), summed = super().reads(k)
        return [self.gmem["taps"][tap, axis] for axis in range(self.tiling.cover.layer.rank)], summed

    def filter_tap(self, k: jax.Array, i: int) -> Index:
        return super().reads(k)[0][0]


class PhasedConsumer(Consumer):
    """Takes a turn for each phase of a box, in which the producer takes one."""

    @property
    def turns(self) -> jax.Array:
        return super().turns * math.prod(self.tiling.cover.phases)

    def top(self, turn: jax.Array, consumer: Index) -> list[jax.Array]:
        box, *phases = launch.unravel(turn, (-1, *self.tiling.cover.phases))
        return [*super().top(box, consumer), *phases]

    def take_steps(self, totals: Ref, turn: jax.Array) -> None:
        (box, phase), starts = panels.divided(turn, math.prod(self.tiling.cover.phases)), self.gmem["starts"]
        pl.loop(starts[phase], starts[phase + 1])(functools.partial(self.step, totals, box))
