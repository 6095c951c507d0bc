"""Measures the range of the values that each op gives in float32."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jconv.ir.program import Op, Program
from precision.check.checked_call import is_half
from precision.check.simulation import Phase, Simulation, Simulator, phase_of


@dataclasses.dataclass(frozen=True)
class Range:
    """The magnitudes of an op's finite results other than zero, over all the steps of any loop around it."""

    op: str
    source: str
    phase: Phase
    half: bool  # Whether autocast stores them in half.
    smallest: float
    typical: float  # Their geometric mean.
    largest: float
    spoils: bool  # Whether it made an infinity or a NaN from finite operands.
    spoilt: bool  # Whether it gave one at all.


def measure(simulation: Simulation, scale: float) -> list[Range]:
    """A range for each op that computes floats, in the order of execution."""
    log = _Log()
    inputs = [*simulation.checked.inputs, np.float32(scale)]
    jax.block_until_ready(jax.jit(_Probe(simulation, log).simulate)(inputs))
    jax.effects_barrier()
    found = []
    for op in filter(log.rows.__contains__, simulation.program.walk()):
        smallest, largest, spoils, spoilt, log_sum, count = log.rows[op].tolist()
        smallest, typical, largest = (-smallest, 2 ** (log_sum / count), largest) if count else (0.0, 0.0, 0.0)
        half = is_half(op.outputs[0].aval)
        found.append(
            Range(op.name, op.source, phase_of(op), half, smallest, typical, largest, bool(spoils), bool(spoilt))
        )
    return found


class _Log:
    """Adds up what the devices send: the first four columns by their maximum, the others by their sum."""

    def __init__(self) -> None:
        self.rows: dict[Op, np.ndarray] = {}
        self._lock = threading.Lock()

    def add(self, ops: Sequence[Op], rows: Any) -> None:
        with self._lock:
            for op, new in zip(ops, np.asarray(rows, np.float64)):
                old = self.rows.get(op)
                self.rows[op] = new if old is None else np.r_[np.maximum(old[:4], new[:4]), old[4:] + new[4:]]


class _Probe(Simulator):
    """Sends one message to the host for each run of a body, which works inside any control flow."""

    def __init__(self, simulation: Simulation, log: _Log) -> None:
        super().__init__(simulation, jnp.asarray(simulation.setting()))
        self._log = log
        self._pending: dict[Op, jax.Array] = {}

    def run(self, program: Program, args: Sequence[Any]) -> list[Any]:
        outer, self._pending = self._pending, {}
        results = super().run(program, args)
        if self._pending:
            send = functools.partial(self._log.add, list(self._pending))
            jax.debug.callback(send, jnp.stack(list(self._pending.values())))
        self._pending = outer
        return results

    def apply(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        results = super().apply(op, args)
        only_widens = op.name == "convert_element_type" and is_half(op.inputs[0].aval)
        computes = not op.bodies and op.name not in self._simulation.policy.clear and not only_widens
        if computes and results and _is_float(results[0]):
            self._pending[op] = _statistics(results[0], list(filter(_is_float, args)))
        return results


@jax.jit
def _statistics(result: jax.Array, operands: Sequence[jax.Array]) -> jax.Array:
    size = jnp.abs(result).astype(jnp.float32)
    counted, spoilt = jnp.isfinite(size) & (size > 0), ~jnp.isfinite(size).all()
    spoils = spoilt & jnp.array([jnp.isfinite(operand).all() for operand in operands], bool).all()
    extremes = [jnp.max(signed, where=counted, initial=-jnp.inf) for signed in (-size, size)]
    sums = [jnp.sum(term, where=counted) for term in (jnp.log2(size), jnp.ones_like(size))]
    return jnp.array([*extremes, spoils, spoilt, *sums], jnp.float32)


def _is_float(array: Any) -> bool:
    return not isinstance(array, jax.Ref) and jnp.issubdtype(getattr(array, "dtype", bool), jnp.floating)
