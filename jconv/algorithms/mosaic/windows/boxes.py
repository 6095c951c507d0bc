"""Where a box lies: in an array, as XLA lays that out for the copy engine, and in shared memory."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jconv.algorithms.mosaic import launch
from jconv.algorithms.mosaic.pointwise import panels
from jconv.algorithms.mosaic.pointwise.panels import LAYOUT, Index, Ref
from jconv.algorithms.mosaic.windows.cells import phases_last
from jconv.algorithms.mosaic.windows.tiling import Cover, folded_size
from jconv.algorithms.portable.common import cdiv
from jconv.spec import ConvSpec

Box = tuple[int, ...]


def folded(x: jax.Array, layer: ConvSpec, channels: int, interpret: bool) -> jax.Array:
    """The input, in whole strides."""
    x = panels.padded(x, layer.batch, *folded_size(layer), channels)
    if interpret:  # It misreads from before an array's start.
        widths = [(margin * stride, 0) for margin, stride in zip(_margins(layer), layer.stride)]
        x = jnp.pad(x, [(0, 0), *widths, (0, 0)])
    return _in_cells(x, layer.stride)


def _in_cells(x: jax.Array, strides: Box) -> jax.Array:
    """As (batch, cell, phase, *cells, phases and channels), since the copy engine takes no strides.

    That is how it lies anyway. But a copy has five axes at most, so in 3-D all the phases move to the last.
    """
    if len(strides) == 3:
        return phases_last(x, strides)
    first, *rest = (n // stride for n, stride in zip(x.shape[1:], strides))
    return x.reshape(len(x), first, *strides[: _has_phase_axis(strides)], *rest, -1)


def as_output(array: jax.Array, cover: Cover) -> jax.Array:
    """With channels that the copy engine's strides can step over. On an axis of their own, it clips a tile's."""
    array = panels.padded(array, *cover.stored)
    if max(cover.phases) > 1:
        return _in_cells(array, cover.phases)
    return array.reshape(*cover.extent, cover.tiles, cover.pitch) if cover.clips else array


def from_output(array: jax.Array, cover: Cover) -> jax.Array:
    """The inverse of `as_output`."""
    if cover.layer.rank == 3:
        array = array.reshape(*cover.extent, *cover.phases, -1).transpose(0, 1, 4, 2, 5, 3, 6, 7)
    return array.reshape(cover.stored)[*map(slice, (*cover.written, cover.layer.out_channels))]


def spaced(array: jax.Array, cover: Cover) -> jax.Array:
    """From outputs along the last axis to the columns of the tiles."""
    leading = array.shape[:-1]
    array = panels.padded(array, *leading, cover.tiles * cover.pitch).reshape(*leading, cover.tiles, cover.pitch)
    return panels.padded(array, *leading, cover.tiles, cover.columns).reshape(*leading, -1)


def packed(array: jax.Array, cover: Cover) -> jax.Array:
    """The inverse of `spaced`."""
    leading = array.shape[:-1]
    array = array.reshape(*leading, cover.tiles, cover.columns)[..., : cover.pitch]
    return array.reshape(*leading, -1)[..., : cover.layer.out_channels]


def banded_filter(w: jax.Array, cover: Cover) -> jax.Array:
    """From (tap, input of a group, output) to `cover.filter_shape`, with zeros for the inputs of other groups."""
    if cover.layer.groups > 1:
        inputs = jnp.arange(cover.span)[:, None] - _own_inputs(cover)
        is_own = (inputs >= 0) & (inputs < cover.inputs)
        w = jnp.where(is_own, jnp.take_along_axis(w, inputs[None], 1, mode="clip"), 0)
    return panels.padded(spaced(w, cover), *cover.filter_shape)


def unbanded_filter(w: jax.Array, cover: Cover) -> jax.Array:
    """The inverse of `banded_filter`."""
    outputs = np.arange(cover.layer.out_channels)
    columns = outputs // cover.pitch * cover.columns + outputs - cover.first_output(outputs // cover.pitch)
    if cover.layer.groups == 1 and np.array_equal(columns, outputs):
        return w[:, : cover.inputs, : len(outputs)]
    return w.at[:, jnp.arange(cover.inputs)[:, None] + _own_inputs(cover), columns].get(mode="promise_in_bounds")


def _own_inputs(cover: Cover) -> jax.Array:
    """For each output, where its group starts among the inputs of its tile."""
    outputs = jnp.arange(cover.layer.out_channels)
    return outputs // cover.layer.multiplier * cover.inputs - cover.first_input(outputs // cover.pitch)


def corner(cover: Cover, index: jax.Array) -> list[jax.Array]:
    """The first output position of a box. One past the last box lies past the last image."""
    return [i * cells for i, cells in zip(launch.unravel(index, cover.boxes), cover.box)]


def step(cover: Cover, k: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    """A step's first tap along each axis, and its first input among those of the tile."""
    first, *rest, chunk = launch.unravel(k, cover.steps)
    return [first * cover.shared, *rest], chunk * cover.depth


def filter_tap(cover: Cover, taps: Sequence[Index], i: int) -> Index:
    """Where the filter has the `i`th of the taps that a step shares."""
    sizes, tap = cover.layer.taps, taps[0] + i
    for index, size in zip(taps[1:], sizes[1:]):
        tap = tap * size + index
    return math.prod(sizes) - 1 - tap if cover.layer.flip else tap


def output_window(gmem: Ref, cover: Cover, at: Sequence[Index], tile: Index, left: Index, width: int) -> Ref:
    """Of an array `as_output`. `at` is a corner, and then any phases. `left` counts from the start of the tile."""
    if cover.clips:
        return gmem.at[*map(pl.ds, at, cover.box), tile, pl.ds(left, width)]
    return _window(gmem, cover.phases, at, at[len(cover.box) :], cover.box, cover.first_output(tile) + left, width)


def input_window(
    gmem: Ref, cover: Cover, at: Sequence[Index], taps: Sequence[Index], left: Index, interpret: bool
) -> Ref:
    """What the outputs from `at` read of a `folded` array, at the taps of a step."""
    layer, starts, phases = cover.layer, [at[0]], []
    for axis, margin in enumerate(_margins(layer)):
        stride, low = layer.stride[axis], layer.padding[axis][0]
        cell, phase = panels.divided(taps[axis] * layer.dilation[axis] + (margin * stride - low), stride)
        starts.append(at[1 + axis] + cell - (0 if interpret else margin))
        phases.append(phase)
    return _window(gmem, layer.stride, starts, phases, cover.halo, left, cover.depth)


def _window(
    gmem: Ref, strides: Box, starts: Sequence[Index], phases: Sequence[Index], box: Box, left: Index, width: int
) -> Ref:
    """Of an array `_in_cells`."""
    apart, pitch = _has_phase_axis(strides), gmem.shape[-1]
    for phase, stride in zip(phases[apart:], strides[apart:]):
        pitch //= stride
        left += phase * pitch
    images, first, *rest = map(pl.ds, starts, box)
    return gmem.at[images, first, *phases[:apart], *rest, pl.ds(left, width)]


def _has_phase_axis(strides: Box) -> bool:
    return len(strides) == 2 and strides[0] > 1


def _margins(layer: ConvSpec) -> list[int]:
    """The cells of a folded axis that its low padding takes."""
    return [cdiv(max(low, 0), stride) for (low, _), stride in zip(layer.padding, layer.stride)]


def inside(box: Box, starts: Sequence[Index], strides: Box, sizes: Box, shape: tuple[int, ...]) -> jax.Array:
    """Which of a panel's rows lie in an array of `sizes`, if its box starts at `starts` and moves by `strides`."""
    row = plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=LAYOUT)
    tests = [cell_of(row, box, axis) * strides[axis] + starts[axis] < sizes[axis] for axis in swapped(range(len(box)))]
    return functools.reduce(lax.bitwise_and, tests)


def cell_of(row: jax.Array, box: Box, axis: int) -> jax.Array:
    """Where a panel's row lies along one axis of its box."""
    below = math.prod(swapped(box)[swapped(range(len(box))).index(axis) + 1 :])
    return lax.shift_right_logical(row, np.int32(below.bit_length() - 1)) & (box[axis] - 1)


def smem(leading: Box, box: Box, width: int, dtype: np.dtype) -> Any:
    """Boxes as the copy engine writes and reads them, which is just as panels lie."""
    return panels.smem((*leading, *swapped(box), width), dtype)


def ring(leading: Box, box: Box, width: int, dtype: np.dtype, interpret: bool) -> Any:
    """The same memory as boxes, and as panels for the tensor cores. The interpreter needs two, and `mirror`."""
    views = smem(leading, box, width, dtype), panels.smem((*leading, math.prod(box), width), dtype, tiled=width)
    return views if interpret else plgpu.RefUnion(*views)


def mirror(views: Ref, *index: Index) -> None:
    """Does for the interpreter what a card has by sharing the memory."""
    boxes, matrices = views
    matrices[index] = boxes[index].reshape(matrices.shape[-2:])


def as_copied(box: Ref) -> Ref:
    """With its axes in the order of the array's."""
    return box.transpose(swapped(range(len(box.shape))))


def swapped(values: Any) -> tuple[Any, ...]:
    images, first, *rest = values
    return first, images, *rest
