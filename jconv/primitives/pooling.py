"""Max pooling that means lax's, and is lowered as the largest of its taps. XLA's own loop takes a third longer."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jconv import promotion
from jconv.primitives import trio

max_pool_p = Primitive("jconv_max_pool")


class Axis(NamedTuple):
    taps: int
    stride: int
    padding: tuple[int, int]

    @property
    def is_idle(self) -> bool:
        return self == _IDLE

    @property
    def shifts(self) -> range:
        """Cut the input into cells of one stride: these are the windows that reach cell 0."""
        return range(-((self.taps - 1 - self.padding[0]) // self.stride), -(-self.padding[0] // self.stride) + 1)


_IDLE = Axis(1, 1, (0, 0))


def taps_of(axes: tuple[Axis, ...], x: jax.Array) -> list[jax.Array]:
    taps = [x]
    for i, axis in enumerate(axes):
        taps = taps if axis.is_idle else [tap_of(each, i, axis, tap) for each in taps for tap in range(axis.taps)]
    return taps


def tap_of(x: jax.Array, i: int, axis: Axis, tap: int, is_padded: bool = True) -> jax.Array:
    """What a tap reads along axis `i`. XLA would branch around each load from under a pad, so indices are clamped."""
    n, start = x.shape[i], tap - axis.padding[0]
    rows = range(start, start + n + sum(axis.padding) - axis.taps + 1, axis.stride)
    if rows[0] >= 0 and rows[-1] < n:
        return lax.slice_in_dim(x, start, rows[-1] + 1, axis.stride, i)
    indices = start + axis.stride * jnp.arange(len(rows), dtype=jnp.int32)
    is_inside = jnp.expand_dims((indices >= 0) & (indices < n), range(1, x.ndim - i))
    nearest = jnp.take(x, indices.clip(0, n - 1), axis=i, mode="clip")  # `checkify` ignores the mode.
    return jnp.where(is_inside, nearest, -np.inf) if is_padded else nearest


def _meaning(x: jax.Array, *, axes: tuple[Axis, ...]) -> list[jax.Array]:
    return [lax.reduce_window(x, np.array(-np.inf, x.dtype), lax.max, *zip(*axes))]


@promotion.standard()
def _by_taps(x: jax.Array, *, axes: tuple[Axis, ...]) -> list[jax.Array]:
    return [functools.reduce(lax.max, taps_of(axes, x))]


def _batch(_: Any, operands: Sequence[jax.Array], mapped: Sequence[int | None], *, axes: tuple[Axis, ...]) -> Any:
    (at,) = mapped
    return max_pool_p.bind(*operands, axes=axes if at is None else (*axes[:at], _IDLE, *axes[at:])), [at]


trio.give_meaning(max_pool_p, _meaning)
max_pool_p.def_abstract_eval(lambda x, *, axes: jax.make_jaxpr(functools.partial(_meaning, axes=axes))(x).out_avals)
batching.fancy_primitive_batchers[max_pool_p] = _batch
mlir.register_lowering(max_pool_p, mlir.lower_fun(_by_taps))
