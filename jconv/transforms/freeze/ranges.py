"""What a program shows of the range of its values, which decides whether a float16 product can take a scale."""

import enum
import math

import jax.numpy as jnp

from jconv.ir.program import Value
from jconv.transforms.fusion import steps
from jconv.transforms.fusion.graph import VIEWS, Graph, fits_float32

_BOUNDS = {"relu6": 6.0, "sigmoid": 1.0}


class Fate(enum.IntEnum):
    """What becomes of a value that is too large for float16."""

    LOST = enum.auto()  # It overflows anyway, after nothing but ReLUs and reshapes.
    SUMMED = enum.auto()  # Likewise, unless a residual sum brings it back.
    KEPT = enum.auto()


def fates(graph: Graph) -> dict[Value, Fate]:
    """Of each op's results, by one sweep from the outputs."""
    found: dict[Value, Fate] = {}
    for value in (value for op in reversed(graph.ops) for value in op.outputs):
        if value.dtype == jnp.float16 or value in graph.returned:
            found[value] = Fate.LOST if value.dtype == jnp.float16 else Fate.KEPT
            continue
        relus = [s for s in steps.activations(graph, value) if s.source is value and s.name in ("relu", "relu6")]
        relus = sorted(relus, key=lambda step: len(step.ops))[-1:]  # A ReLU6 may be written around a ReLU.
        reached = [found[step.result] for step in relus]
        for op in set(graph.users[value]).difference(steps.ops_of(relus)):
            if op.name in VIEWS or (op.name == "convert_element_type" and fits_float32(op.outputs[0].dtype)):
                reached.append(found[op.outputs[0]])
            else:
                reached.append(max(Fate.SUMMED, found[op.outputs[0]]) if op.name == "add" else Fate.KEPT)
        found[value] = max(reached, default=Fate.LOST)
    return found


def bound(graph: Graph, value: Value) -> float:
    """The largest magnitude that `value` can have."""
    while (op := graph.producers.get(value)) and op.name in (*VIEWS, "convert_element_type"):
        value = op.inputs[0]
    names = (match.name for match, result in graph.activations[value] if result is value)
    return min((_BOUNDS.get(name, math.inf) for name in names), default=math.inf)
