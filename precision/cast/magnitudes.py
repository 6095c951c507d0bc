"""Follows the program's constants through its arithmetic.

Constants that half holds one by one may be too much together, as in `mask * -4e4 + mask * -4e4`. So each value has
the interval in which it would lie if all that is not known were between -1 and 1. That is no proof of anything:
whether the data fit is for `verify` to say.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jconv.ir.program import Op, Value


class Interval(NamedTuple):
    low: float
    high: float

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def fits(self, dtype: np.dtype) -> bool:
        limits = jnp.finfo(dtype)
        return self.magnitude == 0 or float(limits.tiny) <= self.magnitude <= float(limits.max)


UNKNOWN, _MASK = Interval(-1, 1), Interval(0, 1)


def is_known(value: Value) -> bool:
    """Whether `value` is a constant that can be read here and now."""
    constant = value.constant
    if constant is None or isinstance(constant, jax.core.Tracer) or not isinstance(value.aval, jax.core.ShapedArray):
        return False
    return getattr(constant, "is_fully_addressable", True)


class Magnitudes:
    """The intervals of one program's values, filled in as its ops are visited in order."""

    def __init__(self) -> None:
        self._intervals: dict[Value, Interval] = {}

    def __getitem__(self, value: Value) -> Interval:
        if value not in self._intervals and is_known(value):
            self._intervals[value] = _of_array(value.constant)
        return self._intervals.get(value, _MASK if value.aval.dtype == jnp.bool_ else UNKNOWN)

    def join(self, value: Value, sources: Iterable[Value]) -> None:
        """Notes that `value` is made of the values of `sources`, unchanged."""
        self._intervals[value] = _hull(*(self[source] for source in sources))

    def follow(self, op: Op, operands: Sequence[Value]) -> Interval:
        """Notes and returns the interval of `op`'s results. An op without a rule only selects among `operands`."""
        return self.note(op, result_of(op, [self[value] for value in operands]))

    def note(self, op: Op, result: Interval) -> Interval:
        self._intervals.update((value, result) for value in op.outputs if value.dtype == jnp.float32)
        return result


def result_of(op: Op, operands: Sequence[Interval]) -> Interval:
    fill = op.params.get("fill_value")
    return _RULES.get(op.name, _hull)(*operands, *([] if fill is None else [_of_array(fill)]))


def _of_array(constant: object) -> Interval:
    """Half has infinities and NaN too, so only the finite values count."""
    array = np.real(np.asarray(constant))
    finite = np.isfinite(array)
    if not finite.any():
        return UNKNOWN
    values = array if finite.all() else array[finite]
    return Interval(float(values.min()), float(values.max()))


def _hull(*parts: Iterable[float]) -> Interval:
    ends = [0.0 if math.isnan(end) else end for part in parts for end in part]
    return Interval(min(ends), max(ends))


def _add(a: Interval, b: Interval) -> Interval:
    return _hull([a.low + b.low, a.high + b.high])


def _neg(a: Interval) -> Interval:
    return Interval(-a.high, -a.low)


def _mul(a: Interval, b: Interval) -> Interval:
    return _hull(x * y for x in a for y in b)


def _div(a: Interval, b: Interval) -> Interval:
    return _mul(a, _hull(1 / (end or 1) for end in b))


def _endwise(choose: Callable[[float, float], float], a: Interval, b: Interval) -> Interval:
    return Interval(*map(choose, a, b))


_RULES: dict[str, Callable[..., Interval]] = {
    "add": _add,
    "add_any": _add,
    "sub": lambda a, b: _add(a, _neg(b)),
    "neg": _neg,
    "abs": lambda a: Interval(max(a.low, -a.high, 0), a.magnitude),
    "mul": _mul,
    "div": _div,
    "max": functools.partial(_endwise, max),
    "min": functools.partial(_endwise, min),
    "clamp": lambda low, a, high: _endwise(min, _endwise(max, a, low), high),
}
