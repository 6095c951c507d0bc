"""Deformable convolution: each tap samples the input where it is told to, and a 1x1 convolution sums the samples."""

import dataclasses
import math
from typing import Unpack

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jconv.errors import by
from jconv.layout import Layout
from jconv.ops.sampling import sample
from jconv.ops.shared import arguments
from jconv.ops.shared.arguments import Keywords
from jconv.ops.shared.call import ConvCall
from jconv.ops.shared.checks import check_call
from jconv.ops.shared.packing import Packing
from jconv.spec import ConvSpec


@arguments.checks_keywords
def deform_conv(
    x: ArrayLike,
    w: ArrayLike,
    offset: ArrayLike,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    groups: int = 1,
    **keywords: Unpack[Keywords],
) -> jax.Array:
    """`conv`, with every tap of every output moved by an offset and weighted by a mask. Takes `conv`'s keywords.

    A tap between cells is interpolated linearly, and cells outside the image count as zero. An infinite offset is
    outside; a NaN makes its output NaN. At a whole-number position an offset's gradient is the slope towards the next
    higher cell.

    Args:
      x: (batch, *size, in).
      w: (*taps, in / groups, out).
      bias: as in `conv`.
      offset: (batch, *out_size, 2 * offset_groups * taps), in input cells, where `taps` counts the whole filter's.
        Channels run over offset groups, then taps, then (row, column), as in torchvision and ONNX; 1-D and 3-D have
        1 and 3 shifts to a tap. Each offset group moves an equal run of `x`'s channels.
      mask: (batch, *out_size, offset_groups * taps), which multiplies the samples. Like `offset`, it has its channels
        where the output has.

    Examples:
      >>> x, w = jnp.array([2.0, 4.0, 8.0]).reshape(1, 1, 3, 1), jnp.ones((1, 1, 1, 1))
      >>> jconv.deform_conv(x, w, jnp.tile(jnp.array([0.0, 0.5]), (1, 1, 3, 1))).ravel().tolist()
      [3.0, 6.0, 4.0]
    """
    x, w, offset = arguments.array("x", x), arguments.array("w", w), arguments.array("offset", offset)
    try:
        call = check_call(x.shape, w.shape, (x.dtype, w.dtype), groups=groups, **keywords)
    except ValueError as error:
        try:
            check_call(x.shape, offset.shape, (x.dtype, w.dtype), groups=groups, **keywords)
        except ValueError:
            raise error from None
        raise ValueError("w and offset seem swapped: jconv takes (x, w, offset), torchvision (x, offset, w)") from None
    spec, last = call.spec, Layout.channels_last(call.spec.rank)
    if spec.is_integer:
        raise TypeError("deform_conv interpolates, which integers cannot; pass compute_dtype=float32")
    if 0 in spec.size:
        raise ValueError(f"x is {by(spec.size)}, with no cells to sample; only the batch may be empty")
    # A blocked layout's offsets and mask stay NCHW: their channels seldom fill blocks.
    packing = dataclasses.replace(call.packing, block=None)
    offset_groups = _count_offset_groups(spec, packing, offset, w)
    taps = math.prod(spec.taps)

    def by_sample(array: jax.Array, *each: int) -> jax.Array:
        array = spec.layout.convert("y", packing.inner("y", array), last)
        return array.reshape(spec.batch, *spec.out_size, offset_groups, taps, *each).swapaxes(
            spec.rank + 1, spec.rank + 2
        )

    if mask is not None:
        mask = arguments.any_array("mask", mask)
        shape = _shape_with_channels(spec, packing, offset_groups * taps)
        mask = mask.astype(spec.sum_dtype) if mask.dtype == bool else mask
        mask = by_sample(arguments.shaped("mask", mask, shape, f"one channel to each {spec.rank} of offset's"))
    x = spec.layout.convert("x", call.enter("x", x), last)
    samples = sample(spec, x, by_sample(offset, spec.rank), mask, call.options.deterministic)
    y = _sum_samples(call, samples, spec.layout.convert("w", call.enter("w", w), last))
    return call.epilogue("y", call.leave("y", last.convert("y", y, spec.layout)), bias)


def _shape_with_channels(spec: ConvSpec, packing: Packing, channels: int) -> tuple[int, ...]:
    return packing.outer_shape("y", spec.replace(out_channels=channels).y_shape)


def _count_offset_groups(spec: ConvSpec, packing: Packing, offset: jax.Array, w: jax.Array) -> int:
    per_group = spec.rank * math.prod(spec.taps)
    with_one = _shape_with_channels(spec, packing, per_group)
    channels = packing.inner_shape("y", offset.shape)[spec.layout.y[1]] if offset.ndim == len(with_one) else 0
    count, left_over = divmod(channels, per_group)
    if not count or left_over or offset.shape != _shape_with_channels(spec, packing, channels):
        raise ValueError(
            f"offset has shape {offset.shape}, but must be {with_one}: the output's size, with {spec.rank} channels "
            f"for each of the {by(spec.taps)} taps of w {w.shape}, or a multiple of that for several offset groups"
        )
    if spec.in_channels % count:
        raise ValueError(
            f"offset's {channels} channels make {count} offset groups, which do not divide x's {spec.in_channels} "
            "channels; give each group as many"
        )
    return count


def _sum_samples(call: ConvCall, samples: jax.Array, w: jax.Array) -> jax.Array:
    """Applies the filter as a 1x1 convolution, whose input channels are the (group, tap, channel) of the samples."""
    spec, ones = call.spec, (1,) * call.spec.rank
    taps, per_group = math.prod(spec.taps), spec.in_channels // spec.groups
    pointwise = spec.replace(
        size=spec.out_size,
        taps=ones,
        in_channels=taps * spec.in_channels,
        stride=ones,
        padding=((0, 0),) * spec.rank,
        dilation=ones,
        flip=False,
        layout=Layout.channels_last(spec.rank),
    )
    samples = (
        lax.collapse(samples, -2).reshape(spec.batch, *spec.out_size, taps, spec.groups, per_group).swapaxes(-3, -2)
    )
    w = jnp.flip(w, range(spec.rank)) if spec.flip else w
    return call.convolve("forward", pointwise, samples.reshape(pointwise.x_shape), w.reshape(pointwise.w_shape))
