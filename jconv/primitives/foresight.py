"""The planned primitives' rule for removing dead code. By what it keeps, lowering knows which equations are coming.

JAX lowers one equation at a time, and shows a rule no other. But between tracing a program and lowering it, JAX asks
whether each is dead. What is noted then is a hint. It has the branches for other platforms too, and lacks what JAX
does not ask about: a `while` loop's body, a body that it has pruned before, and a program with symbolic shapes.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive

from jconv import compat

PRUNING: dict[Primitive, Callable[[list[bool], JaxprEqn], tuple[list[bool], JaxprEqn]]] = {}
"""For primitives that can drop results: from those that are used, to the operands that are and a new equation."""

_TRACING = "/jax/core/compile/jaxpr_trace_duration"
_LOWERING = "/jax/core/compile/jaxpr_to_mlir_module_duration"  # JAX reports its start as a scalar.


class _Equations(threading.local):
    def __init__(self) -> None:
        self.kept: list[JaxprEqn] = []  # Since the last trace ended, from the last to the first.
        self.coming: list[JaxprEqn] = []


_equations = _Equations()


def watch(primitive: Primitive) -> None:
    compat.register_dce(primitive, _prune)


def take() -> list[JaxprEqn]:
    """The watched equations of the program that this thread is lowering, in order. It gives them once."""
    coming, _equations.coming = _equations.coming, []
    return coming


def _prune(used: list[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    if not any(used):
        return [False] * len(eqn.invars), None
    read, kept = PRUNING[eqn.primitive](used, eqn) if eqn.primitive in PRUNING else ([True] * len(eqn.invars), eqn)
    _listen()
    _equations.kept.append(kept)
    return read, kept


@functools.cache
def _listen() -> None:
    jax.monitoring.register_scalar_listener(_on_start)
    jax.monitoring.register_event_duration_secs_listener(_on_end)


def _on_start(event: str, value: float | int, **kwargs: Any) -> None:
    if event == _LOWERING:
        _equations.kept, _equations.coming = [], _equations.kept[::-1]


def _on_end(event: str, duration_secs: float, **kwargs: Any) -> None:
    if event == _TRACING:  # Differentiation removes dead code too, from programs that are never lowered.
        _equations.kept = []
