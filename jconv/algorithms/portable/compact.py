"""Keeps a layer's cost to its work, however large its stride, dilation or padding.

Algorithms pad their input to the span of all the windows. Along an axis where little of that span is ever read, taps
that meet only padding are dropped, and the cells that are read are gathered into a short axis. Other layers, which is
nearly all, pass through untouched.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import lax

from jconv.algorithms.portable.common import cdiv
from jconv.algorithms.protocol import Problem
from jconv.layout import Role
from jconv.spec import LONGEST_AXIS, ROLES, ConvSpec

F = TypeVar("F", bound=Callable[..., Any])

_WASTE = 4  # How many times longer than what is read an axis may be,
_SLACK = 32  # and how many cells more.


class _Line(NamedTuple):
    """One axis of the compact layer, and where its taps and cells come from."""

    size: int
    taps: int
    stride: int
    dilation: int
    low: int
    first_tap: int = 0
    first_cell: int = 0
    lattice: tuple[tuple[int, int], ...] = ()  # Cells are `first_cell` plus multiples of these (count, step); or all.


def planned(function: F) -> F:
    """Gives one of an algorithm's functions the compact problem."""

    @functools.wraps(function)
    def planning(problem: Problem, *rest: Any) -> Any:
        return function(problem.replace(spec=_compact(problem.spec)[0]), *rest)

    return cast(F, planning)


def gathered(run: F) -> F:
    """Gives an algorithm's `run` the compact problem and its operands, and puts the result back in place."""

    @functools.wraps(run)
    def gathering(problem: Problem, config: Any, a: jax.Array, b: jax.Array) -> jax.Array:
        spec, (role_a, role_b, role_out) = problem.spec, ROLES[problem.pass_name]
        compact, lines = _compact(spec)
        for i, line in lines.items():
            a, b = _take(spec, role_a, i, line, a), _take(spec, role_b, i, line, b)
        out = run(problem.replace(spec=compact), config, a, b)
        for i, line in lines.items():
            out = _put(spec, role_out, i, line, out)
        return out

    return cast(F, gathering)


def drops_taps(spec: ConvSpec) -> bool:
    return _compact(spec)[0].taps != spec.taps


def _compact(spec: ConvSpec) -> tuple[ConvSpec, dict[int, _Line]]:
    """The compact layer, and its axes that differ."""
    given = map(_Line, spec.size, spec.taps, spec.stride, spec.dilation, (low for low, _ in spec.padding))
    lines, changed = [], {}
    for i, (line, outputs) in enumerate(zip(given, spec.out_size)):
        known = not any(map(jax.export.is_symbolic_dim, (*line[:5], outputs))) and line.size <= LONGEST_AXIS
        lines.append(_regrouped(_without_dead_taps(line, outputs), outputs) if known else line)
        if lines[i] is not line:
            changed[i] = lines[i]
    if not changed:
        return spec, changed
    size, taps, stride, dilation, lows, *_ = zip(*lines)
    compact = spec.replace(size=size, taps=taps, stride=stride, dilation=dilation, padding=tuple((n, 0) for n in lows))
    return compact.with_out_size(spec.out_size), changed


def _without_dead_taps(line: _Line, outputs: int) -> _Line:
    if (line.taps - 1) * line.dilation < _WASTE * (line.size + outputs):
        return line
    first = min(max(cdiv(line.low - (outputs - 1) * line.stride, line.dilation), 0), line.taps - 1)
    last = min(max((line.size - 1 + line.low) // line.dilation, first), line.taps - 1)
    return line._replace(taps=last + 1 - first, low=line.low - first * line.dilation, first_tap=first)


def _regrouped(line: _Line, outputs: int) -> _Line:
    size, taps, stride, dilation, low = line[:5]
    extent = outputs * stride + taps * dilation + abs(low) - _SLACK
    if extent <= _WASTE * outputs * taps or (extent <= _WASTE * size and stride <= _SLACK):
        return line
    stride, dilation = stride * (outputs > 1), dilation * (taps > 1)  # A step that is never taken does not count.
    pitch = math.gcd(stride, dilation) or 1
    size = ((outputs - 1) * stride + (taps - 1) * dilation) // pitch + 1
    if size <= 2 * outputs * taps:
        return _Line(
            size, taps, stride // pitch or 1, dilation // pitch or 1, 0, line.first_tap, -low, ((size, pitch),)
        )
    # Windows that share a cell would have made the span shorter than this. So they can be laid end to end.
    return _Line(outputs * taps, taps, taps, 1, 0, line.first_tap, -low, ((outputs, stride), (taps, dilation)))


def _take(spec: ConvSpec, role: Role, i: int, line: _Line, array: jax.Array) -> jax.Array:
    axis = spec.layout.axes(role)[2 + i]
    if role == "w":
        first = _first_tap(spec, i, line)
        return lax.slice_in_dim(array, first, first + line.taps, axis=axis)
    if role == "x" and line.lattice:
        return array.at[_cells(axis, line)].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return array


def _put(spec: ConvSpec, role: Role, i: int, line: _Line, array: jax.Array) -> jax.Array:
    """The adjoint of `_take`."""
    axis = spec.layout.axes(role)[2 + i]
    if role == "w":
        first = _first_tap(spec, i, line)
        return jnp.pad(
            array, [(first, spec.taps[i] - first - line.taps) if a == axis else (0, 0) for a in range(array.ndim)]
        )
    if role == "x" and line.lattice:
        whole = jnp.zeros((*array.shape[:axis], spec.size[i], *array.shape[axis + 1 :]), array.dtype)
        return whole.at[_cells(axis, line)].set(array, mode="drop", unique_indices=True, wrap_negative_indices=False)
    return array


def _first_tap(spec: ConvSpec, i: int, line: _Line) -> int:
    return spec.taps[i] - line.first_tap - line.taps if spec.flip else line.first_tap


def _cells(axis: int, line: _Line) -> tuple[Any, ...]:
    cells = jnp.full(1, line.first_cell)
    for count, step in line.lattice:
        cells = (cells[:, None] + step * jnp.arange(count)).ravel()
    return (*[slice(None)] * axis, cells)
