"""Finds the activations that have no name: connected elementwise ops from one array to one result.

Only the longest run at a value counts. A shorter one would end beside an op with which XLA fuses it for nothing.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jconv.formulas import Formula
from jconv.ir import elementwise, misses
from jconv.ir.program import Op, Value
from jconv.transforms.fusion.graph import Graph

_CASTS = ("convert_element_type", "copy")


class Run(NamedTuple):
    """Nothing else reads its intermediates. Its ops are in an order in which they can run."""

    source: Value
    result: Value
    ops: tuple[Op, ...]


def starting_at(graph: Graph, source: Value) -> Run | None:
    """Nothing else reads `source` either."""
    values, ops, runs = [source], list[Op](), list[Run]()
    for value in values:
        for op in graph.users[value][: elementwise.MOST_OPS]:
            is_new = op not in ops and len(ops) < elementwise.MOST_OPS
            if is_new and _is_elementwise(graph, op) and {*values}.issuperset(_arrays(graph, op)):
                ops.append(op)
                taken = frozenset(ops)
                if all(graph.only_feeds(each, taken) for each in values):
                    runs.append(Run(source, op.outputs[0], tuple(ops)))
                values += op.outputs
    return _longest(graph, runs)


def ending_at(graph: Graph, result: Value) -> Run | None:
    sources, ops, runs = [result], list[Op](), list[Run]()
    while len(ops) < elementwise.MOST_OPS:
        taken = frozenset(ops)
        inner = (value for value in sources if value is result or graph.only_feeds(value, taken))
        makers = (graph.producers[value] for value in inner if value in graph.producers)
        if (op := next((op for op in makers if _is_elementwise(graph, op)), None)) is None:
            break
        ops.insert(0, op)
        sources = [value for value in dict.fromkeys([*sources, *_arrays(graph, op)]) if value is not op.outputs[0]]
        if len(sources) == 1:
            runs.append(Run(sources[0], result, tuple(ops)))
    return _longest(graph, runs)


def formula_of(graph: Graph, run: Run) -> Formula | None:
    """None if no kernel can have it, for a reason that `explain` shows once."""
    if (key := frozenset(run.ops)) not in graph.formulas:
        try:
            graph.formulas[key] = elementwise.between(run.source, run.result, graph.producers)
        except elementwise.UnfitError as error:
            if not any(key <= tried for tried in graph.formulas):
                misses.note("activation", str(error), run.ops[0])
            graph.formulas[key] = None
    return graph.formulas[key]


def _arrays(graph: Graph, op: Op) -> list[Value]:
    return [value for value in op.inputs if value not in graph.constants]


def _is_elementwise(graph: Graph, op: Op) -> bool:
    if op.name not in elementwise.OPS or len(op.outputs) != 1 or not graph.is_free(op):
        return False
    arrays = _arrays(graph, op)
    return bool(arrays) and all(value.aval.shape == op.outputs[0].aval.shape for value in arrays)


def _longest(graph: Graph, runs: Sequence[Run]) -> Run | None:
    """Without the casts at its ends, which are steps of their own."""
    run = next(filter(_has_plain_ends, reversed(runs)), None)
    return None if run is None or _is_other_steps(graph, run) else run


def _has_plain_ends(run: Run) -> bool:
    floats = all(jnp.issubdtype(value.dtype, jnp.floating) for value in (run.source, run.result))
    starts_with_a_cast = run.ops[0].name in _CASTS and not any(run.source in op.inputs for op in run.ops[1:])
    has_casts = starts_with_a_cast or run.ops[-1].name in _CASTS
    return floats and not has_casts and run.source.aval.sharding == run.result.aval.sharding


def _is_other_steps(graph: Graph, run: Run) -> bool:
    """Whether it is shifts and scales, with at most a named activation after them."""
    ops, source = list(run.ops), run.source
    while ops and _is_affine(graph, ops[0]) and not any(source in op.inputs for op in ops[1:]):
        source = ops.pop(0).outputs[0]
    return not ops or any(
        match.source is source and match.ops.issuperset(ops) for match, _ in graph.activations[source]
    )


def _is_affine(graph: Graph, op: Op) -> bool:
    if op.name in ("mul", "div"):
        return not graph.constants.isdisjoint(op.inputs[op.name == "div" :])
    return op.name in (*_CASTS, "add", "sub", "neg")
