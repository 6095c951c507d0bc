"""The two kernels. Each block owns a tile of sums in registers, and streams operands through shared memory.

Forward, for each filter row `a` and each chunk of the window:

    sums[(row, image), column] += x[(row + a, image), chunk] @ band[a, chunk]

The pixels are the left operand, whose height must be a multiple of 64, so that a narrow image wastes no columns.

Filter gradient, for each row of `dy` and each chunk of `x`:

    sums[(a, x column), dy column] += x[images, (row + a, chunk)].T @ dy[(row, images), window]

Four filter rows fill an instruction's 64 rows. All chunks add to the same sums, whose diagonals are the taps.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jconv.algorithms.mosaic import launch
from jconv.algorithms.mosaic.banded import planes
from jconv.algorithms.mosaic.banded.planes import CHUNK
from jconv.algorithms.mosaic.banded.tiling import FilterGradConfig, ForwardConfig
from jconv.algorithms.portable.common import cdiv
from jconv.spec import ConvSpec

Ref = Any
Corner = tuple[int, int]


@functools.partial(jax.jit, static_argnames=("spec", "config", "dtype", "interpret"))
def forward(
    x: jax.Array, w: jax.Array, *, spec: ConvSpec, config: ForwardConfig, dtype: np.dtype, interpret: bool
) -> jax.Array:
    """`x` is (batch, row, column, channel), `w` is (row, column, channel). Returns planes."""
    window = planes.window(spec, config.columns)
    corner = -spec.padding[0][0] * config.images, window.start
    x = _two_chunks_if_needed(planes.to_planes(x, config.images), window, tiles=config.grid(spec)[-1])
    x, corner = _readable_from(x, corner, interpret)
    (y,) = launch.run_kernel(
        functools.partial(_forward_body, spec=spec, config=config, corner=corner),
        (x, planes.bands(w, spec, window)),
        out_type=[jax.ShapeDtypeStruct(planes.shape(spec, spec.out_size, config.images), dtype)],
        grid=(math.prod(config.grid(spec)),),
        grid_names=("block",),
        interpret=interpret,
        kernel_name="banded_forward",
    )
    return y


def _forward_body(
    x_gmem: Ref, bands_gmem: Ref, y_gmem: Ref, *, spec: ConvSpec, config: ForwardConfig, corner: Corner
) -> None:
    grid, window, images = config.grid(spec), planes.window(spec, config.columns), config.images
    channel, group, row_tile, column_tile = launch.unravel(lax.axis_index("block"), grid)
    plane, height = channel * grid[1] + group, config.rows * images
    top, left = row_tile * height, column_tile * config.columns

    def sources(step: jax.Array) -> list[tuple[Ref, Any, Any, Any]]:
        tap = step * config.taps
        x = x_gmem, plane, corner[0] + top + tap * images, corner[1] + left
        return [x, (bands_gmem, channel, tap * window.band_rows, 0)]

    def multiply(step: jax.Array, sums: Ref, x_smem: Ref, bands_smem: Ref) -> None:
        @pl.loop(0, jnp.minimum(config.taps, spec.taps[0] - step * config.taps))
        def _(tap: jax.Array) -> None:
            for chunk in range(window.chunks):
                pixels = x_smem.at[pl.ds(tap * images, height), pl.ds(chunk * CHUNK, CHUNK)]
                band_row = tap * window.band_rows + (window.chunks - 1 - chunk) * CHUNK
                plgpu.wgmma(sums, pixels, bands_smem.at[pl.ds(band_row, config.columns)].transpose((1, 0)))

    shape, steps = (height, config.columns), cdiv(spec.taps[0], config.taps)
    y = _accumulate(shape, steps, 1, config.stage_shapes(spec), x_gmem.dtype, sources, multiply)

    def store(y_smem: Ref) -> None:  # Into the memory that the operands have left.
        y_smem[...] = y.astype(y_smem.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(y_smem, y_gmem.at[plane, pl.ds(top, height), pl.ds(left, config.columns)])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    pl.run_scoped(store, _tiled(shape, y_gmem.dtype))


@functools.partial(jax.jit, static_argnames=("spec", "config", "interpret"))
def filter_grad(x: jax.Array, dy: jax.Array, *, spec: ConvSpec, config: FilterGradConfig, interpret: bool) -> jax.Array:
    """Both are (batch, row, column, channel). Returns float32 `diagonal_sums`."""
    window = planes.dy_window(spec)
    x, x_corner = _readable_from(planes.to_strips(x, config.images), (0, -spec.padding[0][0] * CHUNK), interpret)
    dy = _two_chunks_if_needed(planes.to_planes(dy, config.images), window, tiles=config.steps(spec)[1])
    dy, dy_corner = _readable_from(dy, (0, window.start), interpret)
    (blocks,) = launch.run_kernel(
        functools.partial(_filter_grad_body, spec=spec, config=config, x_left=x_corner[1], dy_left=dy_corner[1]),
        (x, dy),
        out_type=[jax.ShapeDtypeStruct(config.blocks_shape(spec), jnp.float32)],
        grid=(math.prod(config.grid(spec)),),
        grid_names=("block",),
        interpret=interpret,
        kernel_name="banded_filter_grad",
    )
    return planes.diagonal_sums(blocks, spec, window)


def _filter_grad_body(
    x_gmem: Ref, dy_gmem: Ref, blocks_gmem: Ref, *, spec: ConvSpec, config: FilterGradConfig, x_left: int, dy_left: int
) -> None:
    channel, part, tap_tile = launch.unravel(lax.axis_index("block"), config.grid(spec))
    groups, chunks, _ = all_steps = config.steps(spec)
    height, images = config.taps * CHUNK, config.images

    def sources(step: jax.Array) -> list[tuple[Ref, Any, Any, Any]]:
        # Parts take turns, so that those running together find each other's halos in the cache.
        group, chunk, row_tile = launch.unravel(step * config.parts + part, all_steps)
        plane, row = channel * groups + group, row_tile * config.rows
        x = x_gmem, plane * chunks + chunk, 0, x_left + row * CHUNK + tap_tile * height
        return [x, (dy_gmem, plane, row * images, dy_left + chunk * CHUNK)]

    def multiply(step: jax.Array, sums: Ref, x_smem: Ref, dy_smem: Ref) -> None:
        @pl.loop(0, config.rows)
        def _(row: jax.Array) -> None:
            pixels = x_smem.at[:, pl.ds(row * CHUNK, height)].transpose((1, 0))
            plgpu.wgmma(sums, pixels, dy_smem.at[pl.ds(row * images, images)])

    steps = lax.div(math.prod(all_steps) + config.parts - 1 - part, jnp.int32(config.parts))
    shape, stage_shapes = (height, blocks_gmem.shape[-1]), config.stage_shapes(spec)
    sums = _accumulate(shape, steps, config.stages, stage_shapes, x_gmem.dtype, sources, multiply)
    blocks_gmem[channel, part, pl.ds(tap_tile * height, height)] = sums


def _accumulate(
    shape: tuple[int, int],
    steps: int | jax.Array,
    stages: int,
    stage_shapes: tuple[tuple[int, int], ...],
    dtype: np.dtype,
    sources: Callable[[jax.Array], list[tuple[Ref, Any, Any, Any]]],
    multiply: Callable[..., None],
) -> jax.Array:
    """The float32 sums of `multiply(step, sums, *operands)` over the steps, loading `stages` steps ahead.

    `sources(step)` gives each operand's place in global memory, as (array, matrix, top, left).
    """

    def scoped(arrived: Ref, buffers: tuple[Ref, ...], sums: Ref) -> jax.Array:
        def fetch(step: jax.Array, slot: int | jax.Array) -> None:
            @pl.when(step < steps)
            def _() -> None:
                for (gmem, matrix, top, left), smem in zip(sources(step), buffers):
                    source = gmem.at[matrix, pl.ds(top, smem.shape[1]), pl.ds(left, smem.shape[2])]
                    plgpu.copy_gmem_to_smem(source, smem.at[slot], arrived.at[slot])

        pl.loop(0, stages)(lambda slot: fetch(slot, slot))

        @pl.loop(0, steps)
        def _(step: jax.Array) -> None:
            slot = lax.rem(step, jnp.asarray(stages, step.dtype))
            plgpu.barrier_wait(arrived.at[slot])
            multiply(step, sums, *(smem.at[slot] for smem in buffers))
            plgpu.wgmma_wait(0)
            fetch(step + stages, slot)

        return sums[...]

    arrived = plgpu.Barrier(num_arrivals=len(stage_shapes), num_barriers=stages)
    buffers = tuple(_tiled((stages, *stage), dtype) for stage in stage_shapes)
    sums = plgpu.ACC(shape, jnp.float32)  # The interpreter wants registers in a scope of their own.
    return pl.run_scoped(lambda *smem: pl.run_scoped(functools.partial(scoped, *smem), sums), arrived, buffers)


def _tiled(shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """Shared memory in the narrowest tiles that tensor cores read, 8 rows of 32 bytes, so any chunk can be sliced."""
    tile = 8, 32 // jnp.dtype(dtype).itemsize
    transforms = plgpu.TilingTransform(tile), plgpu.SwizzleTransform(32)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def _two_chunks_if_needed(array: jax.Array, window: planes.Window, tiles: int) -> jax.Array:
    """Mosaic ignores the index of a one-chunk copy from a one-chunk plane, and would give that chunk for zeros."""
    strays = window.start != 0 or tiles > 1
    return jnp.pad(array, ((0, 0), (0, 0), (0, CHUNK))) if strays and array.shape[2] == window.width == CHUNK else array


def _readable_from(array: jax.Array, corner: Corner, interpret: bool) -> tuple[jax.Array, Corner]:
    """The interpreter misreads from before a matrix's first row or column, so it gets real zeros there."""
    if not interpret:
        return array, corner
    top, left = (max(-start, 0) for start in corner)
    return jnp.pad(array, ((0, 0), (top, 0), (left, 0))), (corner[0] + top, corner[1] + left)
