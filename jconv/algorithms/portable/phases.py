"""An input gradient as forward convolutions of stride 1, with no zeros stuffed between the cells of `dy`.

Along an axis, input `i` meets tap `t` at output `(i + low - t * dilation) / stride`, where that is a whole number. So
the inputs of one phase, `i % stride`, all meet the same taps, and are a plain convolution of `dy` with those.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jconv.algorithms.portable.common import cdiv
from jconv.layout import Layout
from jconv.spec import ConvSpec

Forward = Callable[[ConvSpec, jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class _Phases:
    """Consecutive phases of one axis that read the same cells of `dy`."""

    offsets: tuple[int, ...]  # Cell q of each phase reads dy[q + offset]. Ascending.
    taps: np.ndarray  # The tap for each offset and phase.


@dataclasses.dataclass(frozen=True)
class _Axis:
    runs: list[_Phases]
    cells: int  # Per phase.
    surplus: int  # Cells that come before input 0 once the phases are interleaved.


def input_grad(forward: Forward, spec: ConvSpec, dy: jax.Array, w: jax.Array, *, merge: bool) -> jax.Array:
    """Computes `spec`'s input gradient with `forward`.

    With `merge`, phases that read the same cells become the output channels of one convolution. That makes a few wide
    matrix products of many thin ones: without dilation, at most two per axis.
    """
    given, last = spec.layout, Layout.channels_last(spec.rank)
    w = given.convert("w", w, last)
    axes = [_split(spec, axis, merge) for axis in range(spec.rank)]
    cells = tuple(axis.cells for axis in axes)
    parts = {}
    for index in np.ndindex(*(len(axis.runs) for axis in axes)):
        runs = [axis.runs[i] for axis, i in zip(axes, index)]
        if all(run.offsets for run in runs):
            parts[index] = _convolve(forward, spec, runs, cells, dy, w)
    dtype = next(iter(parts.values())).dtype

    def interleave(index: tuple[int, ...]) -> jax.Array:
        if len(index) < spec.rank:
            pieces = [interleave((*index, i)) for i in range(len(axes[len(index)].runs))]
            return jnp.concatenate(pieces, 2 * len(index) + 2)
        if index in parts:
            return parts[index]
        size = itertools.chain(*((axis.cells, axis.runs[i].taps.shape[1]) for axis, i in zip(axes, index)))
        return jnp.zeros((spec.batch, *size, spec.in_channels), dtype)

    dx = interleave(()).reshape(spec.batch, *(n * s for n, s in zip(cells, spec.stride)), spec.in_channels)
    dx = dx[:, *(slice(axis.surplus, axis.surplus + n) for axis, n in zip(axes, spec.size))]
    return last.convert("x", dx, given)


def _split(spec: ConvSpec, axis: int, merge: bool) -> _Axis:
    taps, stride, dilation, low = spec.taps[axis], spec.stride[axis], spec.dilation[axis], spec.padding[axis][0]
    surplus = low % stride if merge else 0  # Phases counted from the padded edge have more in common.
    met: list[dict[int, int]] = [{} for _ in range(stride)]
    for tap in reversed(range(taps)):
        cell, phase = divmod(tap * dilation - low + surplus, stride)
        met[phase][-cell] = taps - 1 - tap if spec.flip else tap
    alike = [list(run) for _, run in itertools.groupby(met, tuple)] if merge else [[phase] for phase in met]
    runs = [_Phases(tuple(run[0]), np.array([list(phase.values()) for phase in run], int).T) for run in alike]
    return _Axis(runs, cdiv(spec.size[axis] + surplus, stride), surplus)


def _convolve(
    forward: Forward, spec: ConvSpec, runs: list[_Phases], cells: tuple[int, ...], dy: jax.Array, w: jax.Array
) -> jax.Array:
    """One run of phases from each axis, as (batch, cell, phase, cell, phase, ..., channel)."""
    rank, groups, per_group = spec.rank, spec.groups, spec.in_channels // spec.groups
    taps, phases = zip(*(run.taps.shape for run in runs))
    for axis, run in enumerate(runs):
        w = jnp.take(w, run.taps, axis=2 * axis, mode="clip")
    w = w.reshape(*w.shape[:-1], groups, spec.multiplier)
    tap_axes, phase_axes = range(0, 2 * rank, 2), range(1, 2 * rank, 2)
    w = lax.transpose(w, (*tap_axes, 2 * rank + 2, 2 * rank + 1, *phase_axes, 2 * rank))
    part = spec.replace(
        size=spec.out_size,
        taps=taps,
        in_channels=spec.out_channels,
        out_channels=spec.in_channels * math.prod(phases),
        stride=(1,) * rank,
        padding=tuple((-run.offsets[0], q + run.offsets[-1] - n) for run, q, n in zip(runs, cells, spec.out_size)),
        dilation=tuple(d // math.gcd(d, s) if k > 1 else 1 for k, d, s in zip(taps, spec.dilation, spec.stride)),
        flip=False,
        layout=dataclasses.replace(Layout.channels_last(rank), x=spec.layout.y),
    )
    out = forward(part, dy, w.reshape(part.w_shape)).reshape(spec.batch, *cells, groups, *phases, per_group)
    interleaved = itertools.chain(*((1 + axis, rank + 2 + axis) for axis in range(rank)))
    out = lax.transpose(out, (0, *interleaved, rank + 1, 2 * rank + 2))
    return out.reshape(*out.shape[:-2], spec.in_channels)
