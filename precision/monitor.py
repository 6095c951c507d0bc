"""Watches a training run: warns before float16 overflows, and stops a run that skips every step."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jconv import errors
from jconv.ir import calls, tracing
from precision.cast.autocast import unwrapped
from precision.check import faults
from precision.check.reference import Settings
from precision.check.report import Report
from precision.check.verify import experimenting, verify
from precision.health import Gauge, Health
from precision.loss_scale import LossScale

_LEAST_HEADROOM = 4


class HeadroomWarning(UserWarning):
    """A forward value is within a factor of 4 of the largest that its half dtype holds."""


class StalledError(RuntimeError):
    """A `Monitor` saw `patience` steps in a row skipped.

    Attributes:
      report: `verify`'s report on the arguments of the last of them.
    """

    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message)
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (*self.args, self.report)


class Monitor:
    """Watches a training run. Call it on each step, outside `jit`, as `monitor(step, scale, *args)`.

    Every `every` steps it measures how near `f(*args)` comes to overflow and returns a `Health`, with a
    `HeadroomWarning` if the headroom is under 4. That costs a forward pass, which is compiled once. On other steps it
    returns None, and does not wait for the device. Once `patience` steps in a row have been skipped, it raises a
    `StalledError` with `verify`'s report.

    Args:
      f: the loss, with or without its `autocast`.
      every: the steps between measurements.
      patience: how many skipped steps in a row make a stall.
      **verify_keywords: for `verify`, such as `policy` and `has_aux`.

    Examples:
      >>> monitor = precision.Monitor(lambda w, x: (x @ w).sum(), every=100)
      >>> w, x, scale = jnp.eye(2), jnp.array([[3.0, 16.0]]), precision.LossScale()
      >>> monitor(0, scale, w, x).headroom, monitor(1, scale, w, x)
      (4094.0, None)
    """

    def __init__(self, f: Callable[..., Any], *, every: int = 500, patience: int = 50, **verify_keywords: Any) -> None:
        tracing.check_callable(f)
        self._f, self._keywords = f, verify_keywords
        self._every, self._patience = _count("every", every), _count("patience", patience)
        known = [name for name, p in inspect.signature(verify).parameters.items() if p.kind is p.KEYWORD_ONLY]
        for keyword in verify_keywords.keys() - known:
            raise TypeError(
                f"Monitor has no keyword {keyword!r}; it takes every, patience, {', '.join(known)}. "
                f"If it is meant for f, pass functools.partial(f, {keyword}=...)"
            )
        # A mistake in these should show now, and not when the run has stalled.
        Settings(**{name: value for name, value in verify_keywords.items() if name in Settings.__annotations__})
        self._choice = verify_keywords.get("policy"), verify_keywords.get("dtype")
        self._inner = unwrapped(f, *self._choice)[0]
        self._gauges: dict[Any, Gauge] = {}
        self._step: int | None = None
        self._due = 0  # The first step on which the run could be stalled.
        self._awaited: tuple[int, jax.Array] | None = None  # A step, and its count of skipped steps on the way.

    def __call__(self, step: int | jax.Array, scale: LossScale | None, *args: Any) -> Health | None:
        """Takes the step's number, its `LossScale` (None if the run has none), and the arguments of `f`."""
        if not (scale is None or isinstance(scale, LossScale)):
            raise TypeError(f"call it as monitor(step, scale, *args); scale must be a LossScale, not {type(scale)}")
        if isinstance(step, jax.core.Tracer) or isinstance(scale and scale.skipped, jax.core.Tracer):
            raise TypeError("a Monitor reads values and raises errors, so it must be called outside jit")
        step = self._number(step)
        if step % self._every == 0:
            health = self._measure(step, scale, args)
            self._note(step, health.skipped, scale, args, health)
            return health
        if scale is not None and step >= self._due:
            self._poll(step, scale, args)
        return None

    def _number(self, step: Any) -> int:
        """A counter on the device is read once. Reading it on every step would wait for that step."""
        if isinstance(step, jax.Array):
            step = _read(step) if self._step is None else self._step + 1
        try:
            step = operator.index(step)
        except TypeError:
            raise TypeError(f"call it as monitor(step, scale, *args); step must be an integer, not {step!r}") from None
        if self._step is None or step <= self._step:
            self._due, self._awaited = step, None
        self._step = step
        return step

    def _poll(self, step: int, scale: LossScale, args: Sequence[Any]) -> None:
        """Reads the count of skipped steps if it is there, or else keeps a copy, which no later step can donate."""
        if _is_ready(scale.skipped):
            self._note(step, _read(scale.skipped), scale, args)
        elif self._awaited is None:
            self._awaited = step, _copy(scale.skipped)
        elif _is_ready(self._awaited[1]):
            self._note(self._awaited[0], _read(self._awaited[1]), scale, args)

    def _note(
        self, step: int, skipped: int, scale: LossScale | None, args: Sequence[Any], health: Health | None = None
    ) -> None:
        self._due, self._awaited = step + self._patience - skipped, None
        if scale is None or skipped < self._patience:
            return
        health = health or self._measure(self._step or step, scale, args)
        if health.skipped < self._patience:  # It has recovered since the count was taken.
            return
        # A scale that adapts has fallen to nothing by now, and is not the cause. One that cannot fall may be.
        is_stuck = _read(scale.period) == 0 or _read(scale.value) == _read(scale.minimum) >= 1
        keywords: dict[str, Any] = {"scale": health.scale} if is_stuck else {}
        report = verify(self._f, *args, **keywords | self._keywords)
        cause = " These arguments pass, so look for NaN in other batches or in the rest of the step." * report.ok
        stall = f"{health.skipped} steps in a row were skipped, up to step {health.step}."
        raise StalledError(f"{stall}{cause}\n{report}", report)

    def _measure(self, step: int, scale: LossScale | None, args: Sequence[Any]) -> Health:
        with experimenting():
            call = calls.Call(self._inner, args, {})
            if (key := (call.skeleton, tuple(map(jax.typeof, call.arrays)))) not in self._gauges:
                self._gauges[key] = Gauge(self._f, args, *self._choice)
            arrays = [jax.new_ref(x[...]) if isinstance(x, jax.Ref) else x for x in call.arrays]
            state = (None, 0) if scale is None else (_read(scale.value), _read(scale.skipped))
            health = self._gauges[key].read(arrays, step, *state)
        if health.headroom < _LEAST_HEADROOM:
            place = faults.place(health.source, health.layer)
            errors.warn(
                f"on step {step}, the headroom is {health.headroom:.2g} at {place}; under 1, its values overflow. "
                "Hold them down with weight decay or a norm, keep that op in float32, or use bfloat16",
                HeadroomWarning,
            )
        return health


_copy = jax.jit(lambda count: count + 0)


def _is_ready(number: Any) -> bool:
    return not hasattr(number, "is_ready") or number.is_ready()


def _read(number: Any) -> Any:
    """A scalar as Python's. Under `pmap` there is one for each device, and they agree."""
    if isinstance(number, jax.Array):
        number = jax.device_get(number.addressable_data(0))
    return number.ravel()[0].item() if hasattr(number, "ravel") else number


def _count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name} must be a positive number of steps, but is {value!r}")
    return operator.index(value)
