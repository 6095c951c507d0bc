"""The matrices of `banded`: how an undilated layer is cut into tiles, and the copies that lay its arrays out so."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jconv.algorithms.portable import common
from jconv.algorithms.portable.common import cdiv
from jconv.spec import ConvSpec

_TILES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_ROWS_AT_ONCE = 16  # Of a band, in one written-out sum.


@dataclasses.dataclass(frozen=True)
class Config:
    balance: int  # Multiply-adds that take as long as copying one value. The higher, the larger the tiles.
    step_bytes: int  # Of the matrices in one step of a loop over the channels.
    on_cpu: bool

    def stored(self, array: jax.Array) -> jax.Array:
        """Makes XLA write an array out. Flattened, which fixes a GPU's layout, a CPU would copy it without vectors."""
        return lax.optimization_barrier(array) if self.on_cpu else common.stored(array)


class Axis(NamedTuple):
    """How one spatial axis is cut."""

    tiles: int
    tile: int  # Outputs in each.
    stride: int
    window: int  # Inputs that a tile reads,
    first: int  # from this one on for the first tile.
    lead: int  # Taps of a tile's first output that lie before its window.


@functools.lru_cache(1024)
def cut(spec: ConvSpec, config: Config) -> tuple[Axis, ...]:
    """The tiles for which copying and multiplying should take the least time."""

    def choices(i: int) -> list[Axis]:
        align = 8 if i == spec.rank - 1 and not config.on_cpu else 1  # Tensor cores read rows of 16 bytes.
        outputs, stride, (low, _), found = spec.out_size[i], spec.stride[i], spec.padding[i], []
        even = {cdiv(cdiv(outputs, cdiv(outputs, most)), align) * align for most in _TILES}
        for tile in sorted(set(map(_in_equal_runs, even))):
            first, end = -low, (min(tile, outputs) - 1) * stride + spec.taps[i] - low
            # Cells that are padding in every tile's window are left out.
            tiles = cdiv(outputs, tile)
            first, end = max(first, -(tiles - 1) * tile * stride), min(end, spec.size[i])
            found.append(Axis(tiles, tile, stride, cdiv(max(end - first, 1), align) * align, first, first + low))
        return found

    def cost(axes: Sequence[Axis]) -> float:
        rows, depth, columns = matrix_sizes(spec, axes)
        copied = rows * depth + depth * columns + rows * columns
        return copied + rows * depth * cdiv(columns, 16) * 16 / config.balance

    return min(itertools.product(*map(choices, range(spec.rank))), key=cost)


def matrix_sizes(spec: ConvSpec, axes: Sequence[Axis]) -> tuple[int, int, int]:
    """One group's tiles, the inputs of a tile, and its outputs. A symbolic batch is taken to be a small one."""
    tiles, tile, _, window, *_ = map(math.prod, zip(*axes))
    images = 8 if jax.export.is_symbolic_dim(spec.batch) else spec.batch
    return images * tiles, window * spec.in_channels // spec.groups, tile * spec.multiplier


def patches(x: jax.Array, axes: Sequence[Axis], config: Config) -> jax.Array:
    """From (group, image, input, *size) to (group, tile and image, input and cell of the window)."""
    return _windows(x, [(a.tiles, a.tile * a.stride, a.window, a.first) for a in axes], config)


def tiled(y: jax.Array, axes: Sequence[Axis], config: Config) -> jax.Array:
    """From (group, image, output, *size) to (group, tile and image, output and cell of the tile)."""
    return _windows(y, [(a.tiles, a.tile, a.tile, 0) for a in axes], config)


def band(w: jax.Array, axes: Sequence[Axis], config: Config) -> jax.Array:
    """From (group, output, input, *taps) to (group, cell of the tile and output, input and cell of the window).

    Each cell of a tile meets the taps a stride further on, which is a window that moves backwards over them.
    """
    return _windows(w, [(a.tile, -a.stride, a.window, a.lead) for a in axes], config)


def diagonal_sums(band: jax.Array, axes: Sequence[Axis], taps: Sequence[int], config: Config) -> jax.Array:
    """From (group, output and cell of the tile, cell of the window) to (group, output, *taps)."""

    def sums(band: jax.Array, rows: int, cells: int, stride: int, length: int) -> jax.Array:
        count = band.shape[rows]
        if count > _ROWS_AT_ONCE:  # Neighbouring rows are summed first, which leaves a band with a longer stride.
            few = common.largest_divisor(count, _ROWS_AT_ONCE)
            band = band.reshape(*band.shape[:rows], count // few, few, *band.shape[rows + 1 :])
            band = sums(band, rows + 1, cells + 1, stride, (count - few) * stride + length)
            return sums(band, rows, cells, few * stride, length)
        shifted = (lax.slice_in_dim(band, j * stride, j * stride + length, axis=cells) for j in range(count))
        terms = (lax.index_in_dim(array, j, rows, keepdims=False) for j, array in enumerate(shifted))
        return config.stored(functools.reduce(operator.add, terms))

    band, cells = band.reshape(len(band), -1, *(a.tile for a in axes), *(a.window for a in axes)), 2 + len(axes)
    for axis, length in zip(axes, taps):
        # Once padded, row j holds the taps from cell j * stride on.
        band = _pad(band, cells, axis.lead, (axis.tile - 1) * axis.stride + length - axis.lead - axis.window)
        band = sums(config.stored(band) if config.on_cpu else band, 2, cells, axis.stride, length)
    return band


def _in_equal_runs(tile: int) -> int:
    """Rounds a tile up, so that `diagonal_sums` can take its rows in a few equal runs."""
    run = 1 if tile <= _ROWS_AT_ONCE else 4 if tile <= 4 * _ROWS_AT_ONCE else _ROWS_AT_ONCE
    return cdiv(tile, run) * run


def _windows(array: jax.Array, axes: Sequence[tuple[int, int, int, int]], config: Config) -> jax.Array:
    """From (group, row, column, *size) to (group, window and row, column and cell of the window).

    An axis has `count` windows of `length` cells, `step` apart from cell `first` on. Cells outside the array are zero.
    The last axis goes first, so that the later and larger copies move long runs.
    """
    groups, rows, columns, *sizes = array.shape
    run = 1
    for size, (count, step, length, first) in reversed(list(zip(sizes, axes))):
        start, span = first + min((count - 1) * step, 0), (count - 1) * abs(step) + length
        array = array.reshape(groups, rows, -1, size * run)
        array = config.stored(_pad(array, 3, -start * run, (start + span - size) * run))
        starts = (first - start + step * jnp.arange(count)) * run
        rows, run = rows * count, run * length
        if count > 1:
            one = functools.partial(lax.dynamic_slice_in_dim, slice_size=run, axis=3, allow_negative_indices=False)
            array = config.stored(jax.vmap(one, (None, 0), 1)(array, starts))
    return array.reshape(groups, rows, columns * run)


def _pad(array: jax.Array, axis: int, low: int, high: int) -> jax.Array:
    return common.pad_edges(array, tuple((low, high) if i == axis else (0, 0) for i in range(array.ndim)))
