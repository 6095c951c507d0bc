"""The forward pass and the input gradient, on the pipeline and the steps of `pointwise.product`.

Without a prologue the tensor cores read the left operand where the copy engine put it. With one, each tap's rows pass
through registers, where those of the padding are set to zero again.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jconv.algorithms.mosaic.pointwise import panels, warpgroups
from jconv.algorithms.mosaic.pointwise import product as pointwise
from jconv.algorithms.mosaic.pointwise.panels import Index, Ref
from jconv.algorithms.mosaic.pointwise.tiling import CONSUMERS
from jconv.algorithms.mosaic.pointwise.warpgroups import Mask
from jconv.algorithms.mosaic.steps import Cells
from jconv.algorithms.mosaic.windows import boxes
from jconv.algorithms.mosaic.windows.tiling import Product
from jconv.work import CHANNELS_OF


@functools.partial(jax.jit, static_argnames=("tiling", "interpret"))
def run(arrays: dict[str, jax.Array], *, tiling: Product, interpret: bool) -> dict[str, jax.Array]:
    """Takes and gives arrays by the names of `jconv.work`, channels last."""
    cover, names, layer = tiling.cover, tiling.arrays, tiling.cover.layer
    laid = {name: boxes.folded(arrays[name], layer, tiling.left_channels, interpret) for name in names.lefts}
    laid |= {name: boxes.as_output(arrays[name], cover) for name in names.tiles} | {"w": _filter(arrays["w"], tiling)}
    after = "y" if tiling.is_forward else "x"
    laid |= {name: boxes.spaced(array, cover) for name, array in arrays.items() if CHANNELS_OF.get(name) == after}
    output = jax.eval_shape(lambda: boxes.as_output(jnp.zeros(layer.y_shape), cover))
    shapes, smem, roles = dict.fromkeys(names.outputs, output.shape), _buffers(tiling, interpret), (Producer, Consumer)
    given = pointwise.run_blocks(arrays | laid, shapes, cover.covered, tiling, smem, *roles, "windows", interpret)
    outputs = {name: given[name].reshape(*cover.extent, -1)[..., : layer.out_channels] for name in names.outputs}
    return outputs | {name: boxes.packed(given[name], cover) for name in names.totals}


def _filter(w: jax.Array, tiling: Product) -> jax.Array:
    """One matrix, tap under tap. A dense filter that whole tiles cover lies so already, for either pass."""
    spec = tiling.work.spec
    w = w.reshape(math.prod(spec.taps), -1, spec.groups, spec.multiplier)
    w = (w if tiling.is_forward else w.swapaxes(1, 3)).reshape(len(w), tiling.cover.inputs, -1)
    w = boxes.banded_filter(w, tiling.cover)
    w = w.swapaxes(1, 2) if tiling.filter_is_transposed else w
    return w.reshape(-1, w.shape[-1])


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
    def fetch_lefts(self, turn: jax.Array, k: jax.Array, slot: jax.Array, arrived: Ref) -> None:
        cover = self.tiling.cover
        (taps, summed), first = boxes.step(cover, k), cover.first_input(self.tile)
        for consumer in range(CONSUMERS):
            at = self.top(turn, consumer)
            for name in self.tiling.arrays.lefts:
                copied, _ = self.smem[name]
                window = boxes.input_window(self.gmem[name], cover, at, taps, first + summed, self.interpret)
                plgpu.copy_gmem_to_smem(window, boxes.as_copied(copied.at[slot, consumer]), arrived)

    def fetch_filter(self, k: jax.Array, slot: jax.Array, arrived: Ref) -> None:
        cover = self.tiling.cover
        (taps, summed), (_, span, width) = boxes.step(cover, k), cover.filter_shape
        for i in range(cover.shared):
            tap = boxes.filter_tap(cover, taps, i)
            is_transposed = self.tiling.filter_is_transposed
            top, left = (tap * width + self.left, summed) if is_transposed else (tap * span + summed, self.left)
            panels.fetch(self.gmem["w"], top, left, self.smem["w"].at[slot, i], arrived)


class Consumer(_InBoxes, warpgroups.Consumer):
    def multiply_stage(self, totals: Ref, turn: jax.Array, k: Index, step: jax.Array, slot: jax.Array) -> None:
        tiling, cover, names = self.tiling, self.tiling.cover, self.tiling.arrays.lefts
        for name in names if self.interpret else ():
            boxes.mirror(self.smem[name], slot, self.index)
            plgpu.commit_smem()
        for i in range(cover.shared):
            rows = pl.ds(i * cover.shift, tiling.config.rows)
            lefts = {name: list(self.smem[name])[1].at[slot, self.index, rows] for name in names}
            if tiling.has_prologue:
                (first, *rest), summed = boxes.step(cover, k)
                is_real = functools.partial(self.is_real, self.top(turn, self.index), [first + i, *rest])
                operand = self.entered(lefts, cover.first_input(self.tile) + summed, is_real)
                self.multiply(totals, operand, self.filter_part(k, slot, i))
            else:
                plgpu.wgmma(totals, lefts[names[0]], self.filter_part(k, slot, i))

    def is_real(self, at: Sequence[Index], taps: Sequence[Index]) -> jax.Array:
        """Which rows read the input at these taps, and not its padding."""
        cover, layer = self.tiling.cover, self.tiling.cover.layer
        lows = [tap * d - low for tap, d, (low, _) in zip(taps, layer.dilation, layer.padding)]
        starts = [at[0], *(cell * stride + low for cell, stride, low in zip(at[1:], layer.stride, lows))]
        shape = self.tiling.config.rows, cover.depth
        return boxes.inside(cover.box, starts, (1, *layer.stride), (layer.batch, *layer.size), shape)

    def wanted(self, top: Index, shape: tuple[int, int]) -> Mask:
        cover = self.tiling.cover
        if self.tiling.counts[0] * CONSUMERS * shape[0] == self.tiling.shape[0]:
            return lambda: None
        return lambda: boxes.inside(cover.box, top, (1,) * len(top), cover.extent, shape)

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
