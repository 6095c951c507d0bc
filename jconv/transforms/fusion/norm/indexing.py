"""Follows which element of an array lies where, through reshapes, transposes and broadcasts.

An *index* maps a value's elements, in order, to the array's. It is a list of `(extent, stride)`, outermost first, as if
the value had one axis for each: a step along one moves `stride` elements in the array. So no reshape changes it.
"""

import math
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp

Index = tuple[tuple[int, int], ...]
Shape = Sequence[int]


class LostError(Exception):
    """An op is not one that can be followed."""


def merged(parts: Iterable[Iterable[tuple[int, int]]]) -> Index:
    """In the one form that equal indices share."""
    found: list[tuple[int, int]] = []
    for extent, stride in (pair for part in parts for pair in part if pair[0] != 1):
        outer = found.pop()[0] if found and found[-1][1] == extent * stride else 1
        found.append((outer * extent, stride))
    return tuple(found)


def in_order(pairs: Iterable[tuple[int, int]]) -> Index:
    """For a set of elements, in which their order does not matter."""
    return merged([sorted(pairs, key=lambda pair: -pair[1])])


def of(shape: Shape) -> Index:
    """An array's own."""
    return merged([[(math.prod(shape), 1)]])


def by_axis(index: Index, shape: Shape) -> list[Index]:
    rest, axes = list(index), []
    for length in shape:
        axis = []
        while length > 1:
            extent, stride = rest.pop(0)
            if max(extent, length) % min(extent, length):
                raise LostError
            if extent > length:
                rest.insert(0, (extent // length, stride))
                extent, stride = length, stride * extent // length
            axis.append((extent, stride))
            length //= extent
        axes.append(tuple(axis))
    return axes


def transposed(index: Index, shape: Shape, permutation: Sequence[int]) -> Index:
    axes = by_axis(index, shape)
    return merged(axes[i] for i in permutation)


def broadcast(index: Index, shape: Shape, to: Shape, dimensions: Sequence[int]) -> Index:
    axes = dict(zip(dimensions, by_axis(index, shape)))
    return merged(axes.get(i) or [(length, 0)] for i, length in enumerate(to))


def is_constant(index: Index) -> bool:
    return not any(stride for _, stride in index)


def arranged(array: jax.Array, index: Index, shape: Shape) -> jax.Array:
    """The value of that shape which `index` makes of `array`."""
    moving = sorted((pair for pair in index if pair[1]), key=lambda pair: -pair[1])
    if len(index) > 1 or not moving:
        array = jnp.reshape(array, [extent for extent, _ in moving])
        array = array.transpose([moving.index(pair) for pair in index if pair[1]])
        array = jnp.expand_dims(array, [i for i, (_, stride) in enumerate(index) if not stride])
        array = jnp.broadcast_to(array, [extent for extent, _ in index])
    return jnp.reshape(array, shape)
