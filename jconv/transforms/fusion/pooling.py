"""Max pooling whose gradient is a gather.

lax's reads the input again to find each window's winner, zeroes an array as large, and scatters into it with atomics.
Here the forward pass saves the winner's tap in a byte. XLA fuses that pass with the norm and the activation before it.
In the backward pass, each input looks at the few windows that hold it.
"""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jconv.ir.program import Op, Value
from jconv.primitives.pooling import Axis, max_pool_p, tap_of, taps_of
from jconv.transforms.fusion import card
from jconv.transforms.fusion.graph import Fused, Graph, Rewrite
from jconv.transforms.fusion.pattern import Pattern

_MOST_TAPS = 27  # Both passes are unrolled: the forward over a window's taps,
_MOST_WINDOWS = 9  # and the backward over the windows that reach one cell.


def _match(graph: Graph, op: Op) -> Rewrite | str | None:
    if not isinstance(axes := axes_of(graph, op), tuple):
        return axes
    (x,), dtype = op.inputs, graph.dtypes.read(op, 0)

    def compute(arrays: dict[Value, Any]) -> list[Any]:
        return [_pool(axes, jnp.asarray(arrays[x], dtype))]

    return Rewrite(Fused(op.eqn, [x], op.parent, outputs=op.outputs, compute=compute), [op], [op])


def axes_of(graph: Graph, op: Op) -> tuple[Axis, ...] | str | None:
    """Those of a pooling that can take this form, or as for a pattern, why not."""
    (x,), (y,), params = op.inputs, op.outputs, op.params
    axes = tuple(map(Axis, params["window_dimensions"], params["window_strides"], params["padding"]))
    if not card.current() or not jnp.issubdtype(x.dtype, jnp.floating) or op.is_backward or 0 in y.aval.shape:
        return None
    if not graph.is_free(op):
        return "it is pinned"
    if any(n != 1 for n in (*params["base_dilation"], *params["window_dilation"])):
        return "it is dilated"
    busy = [(axis, n, split) for axis, n, split in zip(axes, x.aval.shape, x.aval.sharding.spec) if not axis.is_idle]
    if any(split or not isinstance(n, int) or not n or min(axis.padding) < 0 for axis, n, split in busy):
        return "an axis that it pools is split over the mesh, symbolic, empty or cropped"
    if not 1 < math.prod(axis.taps for axis in axes) <= _MOST_TAPS:
        return f"its window has one tap, or more than {_MOST_TAPS}"
    if math.prod(len(axis.shifts) for axis in axes) > _MOST_WINDOWS:
        return f"more than {_MOST_WINDOWS} windows overlap"
    return axes


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _pool(axes: tuple[Axis, ...], x: jax.Array) -> jax.Array:
    return max_pool_p.bind(x, axes=axes)[0]


@_pool.defjvp
def _pool_jvp(axes: tuple[Axis, ...], primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x,) = primals
    # XLA would compute `x` anew for each tap, and not always to the same bits. Short of a rounding, that breaks ties.
    y, winners = with_winners(axes, x if x.dtype.itemsize == 2 else lax.optimization_barrier(x), None)
    return y, _pick(axes, winners, tangents[0], is_alone=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_winners(axes: tuple[Axis, ...], x: jax.Array, sign: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """The elements of `x` at which `sign * x` is largest, and their taps. A window has one `sign`: -1, 0 or 1.

    As in lax, the taps are met in order, and each takes the lead unless the leader is at least as large.
    """
    y, *others = taps_of(axes, x if sign is None else x * sign)
    leader, winners = y, jnp.zeros_like(y, jnp.int8)
    for index, other in enumerate(others, 1):
        stays = leader >= other
        y, leader, winners = lax.max(y, other), lax.select(stays, leader, other), jnp.where(stays, winners, index)
    y = lax.select(y == leader, leader, y)  # Only a NaN is missing from `leader`, whose derivative splits no tie.
    if sign is not None:  # Under a sign of zero the first element wins, and `y` is zero, or a NaN to hand on.
        first = x
        for i, axis in enumerate(axes):
            first = first if axis.is_idle else tap_of(first, i, axis, 0, is_padded=False)
        y = jnp.where(sign == 0, first + y, y * sign)
    return lax.optimization_barrier((y, winners))  # Or XLA finds the winners again in the backward pass.


@with_winners.defjvp
def _winners_jvp(axes: tuple[Axis, ...], primals: Any, tangents: Any) -> Any:
    y, winners = with_winners(axes, *primals)
    is_normed_after = primals[1] is not None  # The gradient through that norm's moments reads `x`, in this pass.
    picked = _pick(axes, winners, tangents[0], is_alone=not is_normed_after)
    return (y, winners), (picked, jax.custom_derivatives.zero_from_primal(winners))


def _pick(axes: tuple[Axis, ...], winners: jax.Array, dx: jax.Array, is_alone: bool) -> jax.Array:
    """The winners' elements of `dx`, written for the sake of its transpose.

    That shifts `dy` by whole cells, broadcasts it over each, and selects. The barriers keep the pads out of that pass,
    and if it `is_alone` its neighbours' operands too: XLA would otherwise read the input once more.
    """
    cells = [-(-n // axis.stride) for n, axis in zip(dx.shape, axes)]
    margins = [(-axis.shifts[0], n + axis.shifts[-1] - count, 0) for axis, n, count in zip(axes, cells, winners.shape)]
    winners = lax.optimization_barrier(lax.pad(winners, np.int8(-1), margins))
    zero, spec = np.zeros((), dx.dtype), jax.typeof(dx).sharding.spec
    dx = lax.pad(dx, zero, [(0, n * axis.stride - size, 0) for axis, n, size in zip(axes, cells, dx.shape)])
    shape, phases = [n for pair in zip(cells, axes) for n in (pair[0], pair[1].stride)], range(1, 2 * len(axes), 2)
    dx = lax.reshape(dx, shape, out_sharding=jax.P(*(e for each in spec for e in (each, None))) if any(spec) else None)
    dx = lax.optimization_barrier(dx) if is_alone else dx
    picked = []
    for shifts in itertools.product(*(axis.shifts for axis in axes)):
        taps = np.ix_(*(np.arange(a.stride) + a.padding[0] - shift * a.stride for a, shift in zip(axes, shifts)))
        index, is_inside = np.zeros((), int), np.ones((), bool)
        for axis, tap in zip(axes, taps):
            index, is_inside = index * axis.taps + tap, is_inside & (tap >= 0) & (tap < axis.taps)
        index = np.where(is_inside, index, -2).astype(np.int8).reshape([n for axis in axes for n in (1, axis.stride)])
        around = [(shift - axis.shifts[0], axis.shifts[-1] - shift, 0) for axis, shift in zip(axes, shifts)]
        near = lax.slice(winners, [low for low, _, _ in around], [low + n for (low, _, _), n in zip(around, cells)])
        chosen = jnp.where(jnp.expand_dims(near, phases) == index, dx, 0)
        picked.append(lax.pad(lax.reduce_sum(chosen, phases), zero, around))
    total = lax.optimization_barrier(functools.reduce(lax.add, picked))
    return lax.pad(total, zero, [(-low, -high, 0) for low, high, _ in margins])


PATTERN = Pattern("max pooling", ("reduce_window_max",), _match)
