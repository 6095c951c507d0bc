"""A strided layer of few channels, such as a 7x7 stem, as one of stride 1 whose inputs are whole strides.

Its own channels would fill a fraction of each copy and each product. `layer`, `of_input` and `of_filter` leave
any other layer as it is.
"""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jconv.algorithms.mosaic import launch
from jconv.algorithms.portable.common import cdiv
from jconv.spec import ConvSpec


def _is_folded(spec: ConvSpec) -> bool:
    is_solid = max(spec.dilation) == 1 and all(taps >= stride for taps, stride in zip(spec.taps, spec.stride))
    return launch.has_few_channels(spec) and is_solid and max(spec.stride) > 1


def has_zero_taps(spec: ConvSpec) -> bool:
    """Whether its filter is padded, and then meets inputs beside its window."""
    return _is_folded(spec) and any(taps % stride for taps, stride in zip(spec.taps, spec.stride))


def layer(spec: ConvSpec) -> ConvSpec:
    if not _is_folded(spec):
        return spec
    taps, phases, ones = tuple(map(cdiv, spec.taps, spec.stride)), math.prod(spec.stride), (1,) * spec.rank
    size, unit = tuple(n + k - 1 for n, k in zip(spec.out_size, taps)), math.lcm(phases, launch.STRIDE_HALVES)
    plain = dict(stride=ones, padding=((0, 0),) * spec.rank, flip=False)
    return spec.replace(size=size, taps=taps, in_channels=cdiv(phases * spec.in_channels, unit) * unit, **plain)


def copied_bytes(spec: ConvSpec) -> int:
    return spec.compute_dtype.itemsize * math.prod(layer(spec).x_shape) if _is_folded(spec) else 0


def of_input(spec: ConvSpec, x: jax.Array) -> jax.Array:
    """Channels last."""
    return _folded(spec, x, layer(spec).size, [low for low, _ in spec.padding]) if _is_folded(spec) else x


def of_filter(spec: ConvSpec, w: jax.Array) -> jax.Array:
    if not _is_folded(spec):
        return w
    by_output = jnp.moveaxis(jnp.flip(w, range(spec.rank)) if spec.flip else w, -1, 0)
    return jnp.moveaxis(_folded(spec, by_output, layer(spec).taps, [0] * spec.rank), 0, -1)


def _folded(spec: ConvSpec, array: jax.Array, cells: tuple[int, ...], lows: list[int]) -> jax.Array:
    channels = layer(spec).in_channels // math.prod(spec.stride)
    axes = zip(lows, cells, spec.stride, array.shape[1:])
    edges = [(low, count * stride - low - had, 0) for low, count, stride, had in axes]
    array = lax.pad(array, jnp.zeros((), array.dtype), [(0, 0, 0), *edges, (0, channels - spec.in_channels, 0)])
    return phases_last(array, spec.stride)


def phases_last(array: jax.Array, strides: Sequence[int]) -> jax.Array:
    """As (batch, *cells, phases and channels), from whole strides with channels last."""
    cells, last = [n // stride for n, stride in zip(array.shape[1:], strides)], 2 * len(strides) + 1
    array = array.reshape(len(array), *itertools.chain(*zip(cells, strides)), -1)
    return array.transpose(0, *range(1, last, 2), *range(2, last, 2), last).reshape(len(array), *cells, -1)
