"""Measures the range of the values that each op gives in float32."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jconv.ir.program import Op
from precision.check.lifting import is_float, is_half
from precision.check.probe import Probe
from precision.check.simulation import Phase, Simulation, phase_of


@dataclasses.dataclass(frozen=True)
class Range:
    """The magnitudes of an op's finite results other than zero, over all the steps of any loop around it."""

    op: str
    source: str
    layer: str
    phase: Phase
    half: bool  # Whether autocast stores them in half.
    smallest: float
    typical: float  # Their geometric mean.
    largest: float
    spoils: bool  # Whether it made an infinity or a NaN from finite operands.
    spoilt: bool  # Whether it gave one at all.


def measure(simulation: Simulation, scale: float) -> list[Range]:
    """A range for each op that computes floats, in the order of execution."""
    checked, clear = simulation.checked, simulation.painting.policy.clear

    def statistics(op: Op, args: Sequence[Any], results: Sequence[Any]) -> jax.Array | None:
        only_widens = op.name == "convert_element_type" and is_half(op.inputs[0].aval)
        computes = op.name not in clear and not only_widens and results and is_float(results[0])
        return _statistics(results[0], list(filter(is_float, args))) if computes else None

    merge = lambda old, new: np.r_[np.maximum(old[:4], new[:4]), old[4:] + new[4:]]
    found = []
    for op, row in Probe(simulation.program, statistics, merge)([*checked.inputs, np.float32(scale)]).items():
        smallest, largest, spoils, spoilt, log_sum, count = row.tolist()
        sizes: tuple[float, float, float] = (-smallest, 2 ** (log_sum / count), largest) if count else (0, 0, 0)
        layer = checked.layers[simulation.sites[op]] if op in simulation.sites else ""
        half = is_half(op.outputs[0].aval)
        found.append(Range(op.name, op.source, layer, phase_of(op), half, *sizes, bool(spoils), bool(spoilt)))
    return found


@jax.jit
def _statistics(result: jax.Array, operands: Sequence[jax.Array]) -> jax.Array:
    size = jnp.abs(result).astype(jnp.float32)
    counted, spoilt = jnp.isfinite(size) & (size > 0), ~jnp.isfinite(size).all()
    spoils = spoilt & jnp.array([jnp.isfinite(operand).all() for operand in operands], bool).all()
    extremes = [jnp.max(signed, where=counted, initial=-jnp.inf) for signed in (-size, size)]
    sums = [jnp.sum(term, where=counted) for term in (jnp.log2(size), jnp.ones_like(size))]
    return jnp.array([*extremes, spoils, spoilt, *sums], jnp.float32)
