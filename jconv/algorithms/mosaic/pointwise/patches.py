"""A layer as a product of matrices. Where no two windows overlap, XLA copies each out as a row."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jconv.layout import Layout
from jconv.spec import ConvSpec
from jconv.work import CHANNELS_OF, ROLE_OF, Work


def why_not(work: Work) -> str | None:
    spec = work.spec
    are_apart = all(
        taps == 1 or taps == stride == reach for taps, stride, reach in zip(spec.taps, spec.stride, spec.reach)
    )
    if spec.groups != 1 or set(spec.padding) != {(0, 0)} or not are_apart:
        return "it is for 1x1 layers, and those whose stride equals their taps, without groups or padding"
    if not spec.is_pointwise and {"h", "dh"} & {*work.operands, *work.results}:
        return "with a stride it may not see all of its input, and so cannot write that"
    return None


def flattened(work: Work) -> Work:
    """The same work on rows: 1x1, and channels last."""
    spec = work.spec
    ones = dict.fromkeys(("taps", "stride", "dilation"), (1,) * spec.rank)
    channels, last = spec.in_channels * math.prod(spec.taps), Layout.channels_last(spec.rank)
    return work.replace(spec=spec.replace(size=spec.out_size, in_channels=channels, layout=last, flip=False, **ones))


def as_matrix(spec: ConvSpec, name: str, array: jax.Array) -> jax.Array:
    """An operand of `flattened`, from the layer's."""
    if name in CHANNELS_OF:
        return jnp.tile(array, math.prod(spec.taps)) if CHANNELS_OF[name] == "x" else array
    role = ROLE_OF[name]
    array = spec.layout.convert(role, array, Layout.channels_last(spec.rank))
    if role == "w" and spec.flip:
        array = jnp.flip(array, range(spec.rank))
    if role != "x" or spec.is_pointwise:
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
