"""Reads a graph as chains of steps, each of which treats all the elements of a channel alike."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from jconv.ir.program import Op, Value
from jconv.transforms.fusion import traced
from jconv.transforms.fusion.graph import VIEWS, Graph, fits_float32, holds, is_split

_ARITHMETIC = ("add", "sub", "mul", "div")
MOST_STEPS = 32  # Each step is judged with all those before it, so an endless chain would take quadratic time.


class Channels(NamedTuple):
    """A channel axis, told by what no reshape of the other axes changes."""

    extent: Any
    stride: Any

    @classmethod
    def of(cls, shape: Sequence[Any], axis: int) -> Channels:
        return cls(shape[axis], math.prod(shape[axis + 1 :]))

    def axis(self, value: Value) -> int | None:
        shape = value.aval.shape
        return next((axis for axis in range(len(shape)) if Channels.of(shape, axis) == self), None)


class Step(NamedTuple):
    """`result` from `source`. `name` is an op's or an activation's, and `operand` is the op's other one."""

    kind: Literal["view", "cast", "shift", "scale", "residual", "factor", "excitation", "activation"]
    name: str
    source: Value
    result: Value
    ops: frozenset[Op]
    operand: Value | None = None

    @property
    def computes(self) -> bool:
        return self.kind not in ("view", "cast")

    @property
    def is_affine(self) -> bool:
        return self.kind in ("shift", "scale")


def before(graph: Graph, readers: frozenset[Op], value: Value, channels: Channels) -> Iterator[Step]:
    """The steps that lead to an operand of `readers`, last first, as long as nothing else reads their results."""
    for _ in range(MOST_STEPS):
        if not graph.only_feeds(value, readers) or not (found := into(graph, value, channels)):
            return
        yield found[0]
        value, readers = found[0].source, found[0].ops


def into(graph: Graph, value: Value, channels: Channels) -> list[Step]:
    """The step whose result `value` is. A sum or a product of two arrays is one from each."""
    if (producer := graph.producers.get(value)) is None:
        return []
    if unnamed := _traced(graph, traced.ending_at(graph, value)):
        return [unnamed]
    activation = [step for step in activations(graph, value) if step.result is value][:1]
    return activation or [step for v in producer.inputs if (step := as_step(graph, producer, v, channels))]


def excitation(graph: Graph, value: Value, shape: Sequence[int]) -> list[Step]:
    """The step whose result `value` is, if that multiplies by an array of this smaller `shape`."""
    op = graph.producers.get(value)
    if op is None or op.name != "mul" or not graph.is_free(op):
        return []
    source, gate = whole_first(op)
    is_alike = source.aval.shape == value.aval.shape != tuple(shape) and source.aval.sharding == value.aval.sharding
    is_gate = gate.aval.shape == tuple(shape) and is_alike and source.aval.dtype == value.aval.dtype
    return [Step("excitation", op.name, source, value, frozenset([op]), gate)] * is_gate


def whole_first(op: Op) -> list[Value]:
    """Its operands, with those that it broadcasts last."""
    return sorted(op.inputs, key=lambda each: each.aval.shape != op.outputs[0].aval.shape)


def norm_and_activation(graph: Graph, h: Value, axes: Iterable[int]) -> tuple[int, list[Step]]:
    """The one of `axes` along which most shifts and scales and an activation give `h`, and those steps. Or none."""
    found: list[tuple[int, list[Step]]] = [(0, [])]
    for axis in axes:
        channels = Channels.of(h.aval.shape, axis)
        for last in [step for step in into(graph, h, channels) if step.kind == "activation"]:
            earlier = before(graph, last.ops, last.source, channels)
            run = [*itertools.takewhile(lambda step: step.is_affine or step.kind == "cast", earlier)][::-1]
            if any(step.is_affine for step in run):
                found.append((axis, [*run, last]))
    return max(found, key=lambda pair: len(pair[1]))


def before_views(graph: Graph, value: Value) -> Value:
    """The array whose elements `value` has, in their order."""
    while (op := graph.producers.get(value)) and op.name in VIEWS and graph.is_free(op) and _only_reshapes(op):
        value = op.inputs[0]
    return value


def behind_moves(graph: Graph, reader: Op, value: Value, dtype: np.dtype | None = None) -> tuple[Value, list[Op]]:
    """`value` before the views and the casts to `dtype` that only `reader` needs; and those ops, `reader` last."""
    ops = [reader]
    while (op := graph.producers.get(value)) and graph.is_free(op) and graph.only_feeds(value, frozenset(ops)):
        is_cast = op.name == "convert_element_type" and dtype is not None and value.dtype == dtype
        if not (fits_float32(op.inputs[0].dtype) if is_cast else op.name in VIEWS and _only_reshapes(op)):
            break
        value, ops = op.inputs[0], [op, *ops]
    return value, ops


def _only_reshapes(view: Op) -> bool:
    source, result = view.inputs[0], view.outputs[0]
    moves = view.params.get("dimensions" if view.name == "reshape" else "broadcast_dimensions") or ()
    is_whole = not is_split(source) and not is_split(result)
    return is_whole and source.aval.size == result.aval.size and list(moves) == sorted(moves)


def after(graph: Graph, value: Value, channels: Channels) -> Iterator[Step]:
    """The steps that follow `value`, as long as nothing else reads their sources."""
    for _ in range(MOST_STEPS):
        if not graph.users[value]:
            return
        steps = [_traced(graph, traced.starting_at(graph, value)), *activations(graph, value)]
        steps += [as_step(graph, graph.users[value][0], value, channels)]
        fits = (step for step in steps if step and step.source is value and graph.only_feeds(value, step.ops))
        if (step := next(fits, None)) is None:
            return
        yield step
        value = step.result


def activations(graph: Graph, value: Value) -> Iterator[Step]:
    """Those that start or end at `value`, and whose intermediates nothing else reads."""
    for (name, source, ops), result in graph.activations[value]:
        inner = (each for op in ops for each in op.outputs if each is not result)
        if all(map(graph.is_free, ops)) and all(graph.only_feeds(each, ops) for each in inner):
            yield Step("activation", name, source, result, ops)


def _traced(graph: Graph, run: traced.Run | None) -> Step | None:
    formula = traced.formula_of(graph, run) if run else None
    return Step("activation", formula, run.source, run.result, frozenset(run.ops)) if run and formula else None


def as_step(graph: Graph, op: Op, source: Value, channels: Channels) -> Step | None:
    """`op` as a step from one of its operands."""
    if op.name not in (*VIEWS, *_ARITHMETIC, "convert_element_type") or not graph.is_free(op):
        return None
    (result,), ops = op.outputs, frozenset([op])
    floats = all(jnp.issubdtype(value.aval.dtype, jnp.floating) for value in (source, result))
    axis = channels.axis(result)
    if not floats or axis is None or channels.axis(source) is None or source.aval.size != result.aval.size:
        return None
    if op.name in VIEWS:
        return Step("view", op.name, source, result, ops) if _only_reshapes(op) else None
    if source.aval.sharding != result.aval.sharding:
        return None
    if op.name == "convert_element_type":
        return Step("cast", op.name, source, result, ops)
    is_first = op.inputs[0] is source
    other = op.inputs[is_first]
    if other is source or source.aval.dtype != result.aval.dtype:
        return None
    if (operand := _per_channel(graph, other, axis)) is not None and (is_first or op.name != "div"):
        name = op.name if is_first or op.name != "sub" else "rsub"
        return Step("scale" if op.name in ("mul", "div") else "shift", name, source, result, ops, operand)
    is_alike = other.aval.shape == result.aval.shape and other.aval.sharding == result.aval.sharding
    if is_alike and op.name in ("add", "mul"):
        operand = graph.before_widening(other)
        return Step("residual" if op.name == "add" else "factor", op.name, source, result, ops, operand)
    return None


def _per_channel(graph: Graph, value: Value, axis: int) -> Value | None:
    """`value`, or what it is a broadcast of, if that has one number or one for each channel."""
    while any(extent != 1 for i, extent in enumerate(value.aval.shape) if i != axis):
        op = graph.producers.get(value)
        if op is None or op.name != "broadcast_in_dim":
            return None
        axes = list(op.params["broadcast_dimensions"])
        value, axis = op.inputs[0], axes.index(axis) if axis in axes else -1
    return None if is_split(value) else value


def why_not_in_kernel(graph: Graph, step: Step, dtype: np.dtype) -> str | None:
    """A kernel computes a step in float32. A cast to a coarser dtype than the kernel's own is meant to round."""
    stored = [graph.dtypes.stored(value) for value in (step.source, step.result)]
    unfit = [each.name for each in stored if not (fits_float32(each) and holds(each, dtype))]
    return f"a step is in {unfit[0]}, and the layer in {dtype.name}" if unfit else None


def why_none_beyond(graph: Graph, run: Sequence[Step], neighbours: Sequence[Op], is_shared: bool) -> str:
    """Why a chain ends after `run`, given the ops on its far side."""
    if len(run) == MOST_STEPS:
        return f"it has more than {MOST_STEPS} steps"
    if is_shared:
        return "an intermediate has another user, so it is written anyway"
    if not neighbours:
        return "no op lies on that side"
    if graph.dtypes.is_pinned(neighbours[0]):
        return f"the {neighbours[0].name} beside it is pinned"
    if not graph.is_free(neighbours[0]):
        return "what lies on that side is part of another fusion"
    if any(map(is_split, neighbours[0].inputs)):
        return f"the {neighbours[0].name} beside it is no step that a kernel takes of an array split over a mesh"
    return f"the {neighbours[0].name} beside it is neither a whole activation nor one number for each channel"


def is_a_bias(steps: Iterable[Step]) -> bool:
    return [step.kind for step in steps if step.computes] == ["shift"]


def operands_of(steps: Iterable[Step]) -> list[Value]:
    return [step.operand for step in steps if step.operand is not None]


def ops_of(steps: Iterable[Step]) -> list[Op]:
    return [op for step in steps for op in step.ops]
