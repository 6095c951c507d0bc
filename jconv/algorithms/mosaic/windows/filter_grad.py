"""The filter gradient, in float32, on the pipeline of `pointwise.filter_grad`.

A block owns 64 inputs and 64 outputs at the taps that share a box, and takes turns with its like at the boxes. XLA adds
their shares, so reruns are bit-equal, and picks each group's part out of the tiles.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jconv.algorithms.mosaic import launch
from jconv.algorithms.mosaic.pointwise import panels
from jconv.algorithms.mosaic.pointwise.filter_grad import sum_products
from jconv.algorithms.mosaic.pointwise.panels import Ref
from jconv.algorithms.mosaic.pointwise.tiling import PANEL
from jconv.algorithms.mosaic.windows import boxes, cells
from jconv.algorithms.mosaic.windows.tiling import FilterGrad


@functools.partial(jax.jit, static_argnames=("tiling", "interpret"))
def run(x: jax.Array, dy: jax.Array, *, tiling: FilterGrad, interpret: bool) -> jax.Array:
    """All three arrays are channels last."""
    spec, cover = tiling.spec, tiling.cover
    x = boxes.folded(cells.of_input(spec, x), cover.layer, cover.aligned_inputs, interpret)
    rings = [boxes.ring((tiling.stages,), box, PANEL, spec.compute_dtype, interpret) for box in (cover.halo, cover.box)]
    (shares,) = launch.run_kernel(
        functools.partial(_body, tiling=tiling, interpret=interpret),
        [x, boxes.as_output(dy, cover)],
        out_type=[jax.ShapeDtypeStruct((tiling.lanes, *cover.filter_shape), jnp.float32)],
        scratch_types=[rings, plgpu.Barrier(num_arrivals=len(rings), num_barriers=tiling.stages)],
        grid=(tiling.lanes * tiling.owners,),
        grid_names=("block",),
        interpret=interpret,
        auto_barriers=False,
        kernel_name="windows_filter_grad",
    )
    dw = boxes.unbanded_filter(shares.sum(0), cover).reshape(cover.layer.w_shape)
    like = jax.ShapeDtypeStruct(spec.w_shape, dw.dtype)
    return jax.linear_transpose(functools.partial(cells.of_filter, spec), like)(dw)[0]


def _body(x: Ref, dy: Ref, shares: Ref, rings: list[Ref], arrived: Ref, *, tiling: FilterGrad, interpret: bool) -> None:
    cover, ((x_boxes, x_panels), (dy_boxes, dy_panels)) = tiling.cover, rings
    lane, k, tile = launch.unravel(lax.axis_index("block"), (tiling.lanes, math.prod(cover.steps), cover.tiles))
    (taps, summed), first = boxes.step(cover, k), cover.first_input(tile)

    def fetch(turn: jax.Array, slot: jax.Array) -> None:
        at = boxes.corner(cover, turn * tiling.lanes + lane)
        x_window = boxes.input_window(x, cover, at, taps, first + summed, interpret)
        for window, ring in (x_window, x_boxes), (boxes.output_window(dy, cover, at, tile, 0, PANEL), dy_boxes):
            plgpu.copy_gmem_to_smem(window, boxes.as_copied(ring.at[slot]), arrived.at[slot])

    def enter(_: jax.Array, slot: jax.Array) -> None:
        for ring in rings if interpret else ():
            boxes.mirror(ring, slot)

    def operands(slot: jax.Array) -> list[tuple[Ref, Ref]]:
        tops = (i * cover.shift for i in range(cover.shared))
        return [(x_panels.at[slot, pl.ds(top, math.prod(cover.box))], dy_panels.at[slot]) for top in tops]

    part = lambda i: shares.at[lane, boxes.filter_tap(cover, taps, i), pl.ds(summed, PANEL), pl.ds(tile * PANEL, PANEL)]
    turns = panels.turns(math.prod(cover.boxes), lane, tiling.lanes)
    sum_products(turns, tiling.stages, arrived, fetch, enter, operands, cover.shared, part)
