"""Runs a program in float32, and gathers a few numbers about each op's values."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jconv.ir.program import Op, Program
from precision.check.lifting import Lifted

Statistics = Callable[[Op, Sequence[Any], Sequence[Any]], jax.Array | None]
"""From an op, its operands and its results to a row of numbers, or None to leave the op out."""


class Probe:
    """Compiles once, and can be called on any number of arguments. `merge` joins the rows of an op that runs again."""

    def __init__(self, program: Program, statistics: Statistics, merge: Callable[[Any, Any], np.ndarray]) -> None:
        self._program, self._merge, self._lock = program, merge, threading.Lock()
        self._rows: dict[Op, np.ndarray] = {}
        self._outermost: list[Op] = []

        def run(args: Sequence[Any]) -> jax.Array:
            self._outermost, rows = _Watcher(statistics, self._add).watch(program, args)[1:]
            return rows

        self._compiled = jax.jit(run)

    def __call__(self, args: Sequence[Any]) -> dict[Op, np.ndarray]:
        """A row for each op that ran, in the order of execution."""
        self._rows = {}
        rows = jax.device_get(self._compiled(list(args)))
        jax.effects_barrier()
        self._add(self._outermost, rows)
        return {op: self._rows[op] for op in self._program.walk() if op in self._rows}

    def _add(self, ops: Sequence[Op], rows: Any) -> None:
        with self._lock:
            for op, row in zip(ops, np.asarray(rows, np.float64)):
                self._rows[op] = self._merge(self._rows[op], row) if op in self._rows else row


class _Watcher(Lifted):
    """Each run of an inner body sends its rows to the host, which works inside any control flow."""

    multiplies_exactly = False  # A size needs few digits, and the highest precision would leave the tensor cores idle.

    def __init__(self, statistics: Statistics, send: Callable[[Sequence[Op], Any], None]) -> None:
        self._statistics, self._send = statistics, send
        self._pending: dict[Op, jax.Array] = {}

    def watch(self, program: Program, args: Sequence[Any]) -> tuple[list[Any], list[Op], jax.Array]:
        outer, self._pending = self._pending, {}
        results = super().run(program, args)
        ops, rows = list(self._pending), list(self._pending.values())
        self._pending = outer
        return results, ops, jnp.stack(rows) if rows else jnp.zeros(0)

    def run(self, program: Program, args: Sequence[Any]) -> list[Any]:
        results, ops, rows = self.watch(program, args)
        if ops:
            jax.debug.callback(functools.partial(self._send, ops), rows)
        return results

    def call(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        return super().run(op.bodies[0].program, args)

    def compute(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        results = super().compute(op, args)
        if (row := self._statistics(op, args, results)) is not None:
            self._pending[op] = row
        return results
