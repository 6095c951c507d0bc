"""A layer as a product of matrices. Where no two windows overlap, or they are thin, XLA copies each out as a row."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jconv.algorithms.mosaic import launch
from jconv.layout import Layout
from jconv.spec import ConvSpec
from jconv.work import CHANNELS_OF, ROLE_OF, Work

_THINNEST = 64  # Values in a window.


def is_thin(spec: ConvSpec) -> bool:
    is_small = spec.in_channels * math.prod(spec.taps) <= _THINNEST and math.prod(spec.x_shape) < 2**31
    return launch.has_few_channels(spec) and is_small


def are_apart(spec: ConvSpec) -> bool:
    """Whether its windows are solid, and neither overlap nor reach past the input."""
    axes = zip(spec.taps, spec.stride, spec.reach)
    return set(spec.padding) == {(0, 0)} and all(taps == 1 or taps == stride == reach for taps, stride, reach in axes)


def why_not(work: Work) -> str | None:
    spec = work.spec
    if spec.is_symbolic:
        return "kernels need concrete shapes"
    if is_thin(spec) and not (are_apart(spec) and spec.in_channels * math.prod(spec.taps) == _row_length(spec)):
        is_plain = not work.has_prologue and "input_grad" not in work.passes and "h" not in work.results
        return None if is_plain else "of so thin a layer it takes no prologue and no input gradient"
    if spec.groups != 1 or not are_apart(spec):
        return "it is for 1x1 layers, and those whose stride equals their taps, without groups or padding"
    if not spec.is_pointwise and {"h", "dh"} & {*work.operands, *work.results}:
        return "with a stride it may not see all of its input, and so cannot write that"
    return None


def flattened(work: Work) -> Work:
    """The same work on rows: 1x1, and channels last."""
    spec = work.spec
    ones = dict.fromkeys(("taps", "stride", "dilation"), (1,) * spec.rank)
    plain = dict(padding=((0, 0),) * spec.rank, layout=Layout.channels_last(spec.rank), flip=False, **ones)
    return work.replace(spec=spec.replace(size=spec.out_size, in_channels=_row_length(spec), **plain))


def _row_length(spec: ConvSpec) -> int:
    values = spec.in_channels * math.prod(spec.taps)
    return values + (-values % launch.STRIDE_HALVES if is_thin(spec) else 0)


def _gathered(spec: ConvSpec, x: jax.Array) -> jax.Array:
    """Thin windows. XLA would write slices of so few channels at a third of this speed."""
    shape = spec.batch, *spec.out_size, _row_length(spec)
    image, *cells = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in range(len(shape) - 1))
    # Were these made from an iota too, XLA would take seconds to compile it, and more for each image.
    columns = np.unravel_index(range(shape[-1]), (shape[-1], *spec.taps[1:], spec.in_channels))
    *taps, channel = (jnp.broadcast_to(each.astype(np.int32), shape) for each in columns)
    axes = zip(cells, taps, spec.stride, spec.dilation, spec.padding)
    places = [cell * stride + tap * dilation - low for cell, tap, stride, dilation, (low, _) in axes]
    tests = ((place >= 0) & (place < size) for place, size in zip(places, spec.size))
    is_real = functools.reduce(lax.bitwise_and, tests, taps[0] < spec.taps[0])
    index = sum(i * math.prod(x.shape[axis + 1 :]) for i, axis in zip((image, channel, *places), spec.layout.x))
    values = x.ravel().at[index].get(mode="clip", wrap_negative_indices=False)
    return jnp.where(is_real, values, 0).reshape(-1, shape[-1])


def as_matrix(spec: ConvSpec, name: str, array: jax.Array) -> jax.Array:
    """An operand of `flattened`, from the layer's."""
    if name in CHANNELS_OF:
        return jnp.tile(array, math.prod(spec.taps)) if CHANNELS_OF[name] == "x" else array
    role = ROLE_OF[name]
    if role == "x" and is_thin(spec):
        return _gathered(spec, array)
    array = spec.layout.convert(role, array, Layout.channels_last(spec.rank))
    if role == "w" and spec.flip:
        array = jnp.flip(array, range(spec.rank))
    if role == "w":
        array = array.reshape(-1, array.shape[-1])
        return jnp.pad(array, [(0, _row_length(spec) - len(array)), (0, 0)])
    if role == "y" or spec.is_pointwise:
        return array.reshape(-1, array.shape[-1])
    for i, (count, taps, stride) in enumerate(zip(spec.out_size, spec.taps, spec.stride)):
        axis = 1 + 2 * i
        array = lax.slice_in_dim(array, 0, (count - 1) * stride + taps, stride // taps, axis)
        array = array.reshape(*array.shape[:axis], count, taps, *array.shape[axis + 1 :])
    array = array.transpose(0, *range(1, 2 * spec.rank, 2), *range(2, 2 * spec.rank + 1, 2), 2 * spec.rank + 1)
    return array.reshape(spec.batch * math.prod(spec.out_size), -1)


def as_array(work: Work, name: str, matrix: jax.Array) -> jax.Array:
    """A result of the layer, from that of `flattened`."""
    like = jax.ShapeDtypeStruct(work.shape(name), matrix.dtype)
    return jax.linear_transpose(lambda array: as_matrix(work.spec, name, array), like)(matrix)[0]
