"""Decides which arrays stay in int8 between layers: those that only int8 layers read, as they are or moved about."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from jconv.ir import spellings
from jconv.ir.program import Op, Value
from jconv.transforms.fusion.graph import Graph, fits_float32
from jconv.transforms.fusion.steps import Channels
from precision.quantize.layers import Layer, Read

STRANDED = "depthwise, beside floats"


class Coding(NamedTuple):
    """How an array is held in int8. `axis` is that of its channels, if the grid has a scale for each."""

    grid: Any
    axis: int | None


def _reshaped(op: Op, axis: int) -> int | None:
    is_plain = op.name != "reshape" or op.params["dimensions"] is None
    return Channels.of(op.outputs[0].aval.shape, axis).axis(op.inputs[0]) if is_plain else None


def _broadcast(op: Op, axis: int) -> int | None:
    return next((i for i, each in enumerate(op.params["broadcast_dimensions"]) if each == axis), None)


def _pooled(op: Op, axis: int) -> int | None:
    return axis if op.params["window_dimensions"][axis] == 1 and not any(op.params["padding"][axis]) else None


MOVES: dict[str, Callable[[Op, int], int | None]] = {
    **dict.fromkeys(["concatenate", "slice", "split", "copy", "convert_element_type"], lambda _, axis: axis),
    **dict.fromkeys(["reshape", "squeeze"], _reshaped),
    "broadcast_in_dim": _broadcast,
    "pad": lambda op, axis: None if any(op.params["padding_config"][axis]) else axis,
    "reduce_window_max": _pooled,
    "rev": lambda op, axis: None if axis in op.params["dimensions"] else axis,
    "transpose": lambda op, axis: op.params["permutation"][axis],
}
"""The ops that commute with rounding. Each gives the operand's axis that becomes this one of its result."""


def moved(op: Op) -> list[Value]:
    """The operands whose values are in a move's results."""
    return op.inputs if op.name == "concatenate" else op.inputs[:1]


def before(op: Op, coding: Coding) -> Coding | None:
    """The coding of a move's operands that gives its results this one. None if it mixes their channels."""
    if coding.axis is None:
        return coding
    axis, extent = MOVES[op.name](op, coding.axis), op.outputs[0].aval.shape[coding.axis]
    if axis is None or any(value.aval.shape[axis] != extent for value in moved(op)):
        return None
    return Coding(coding.grid, axis)


def held(graph: Graph, layers: Iterable[Layer], codings: Mapping[Read, Coding | None]) -> dict[Value, Coding]:
    """The results of `layers`, and of moves after them, whose readers all want one and the same of these codings."""
    asked = {(read.op, read.value): each for read, each in codings.items()}

    def wanted(*values: Value) -> Coding | None:
        wishes = {asked.get((op, value)) for value in values for op in graph.users[value]}
        return wishes.pop() if len(wishes) == 1 and graph.returned.isdisjoint(values) else None

    moves = [op for op in graph.ops if _is_a_move(graph, op)]
    for op in reversed(moves):
        if coding := wanted(*op.outputs):
            asked.update(((op, value), before(op, coding)) for value in moved(op))
    found = {}
    for layer in layers:
        if (coding := wanted(layer.result)) and coding.axis in (None, layer.channels.axis(layer.result)):
            found[layer.result] = coding
    for op in moves:
        if any(value in found for value in moved(op)) and (coding := wanted(*op.outputs)):
            found.update(dict.fromkeys(op.outputs, coding))
    return found


def unstranded(graph: Graph, layers: Mapping[int, Layer]) -> dict[int, Layer]:
    """`layers` but the depthwise ones that would read or write floats. int8 saves those only their conversions."""
    in_int8 = _at_most_held(graph, layers.values()).keys()
    gains = lambda layer: not layer.spec.is_depthwise or {layer.x.value, layer.result} <= in_int8
    rest = {number: layer for number, layer in layers.items() if gains(layer)}
    return rest if len(rest) == len(layers) else unstranded(graph, rest)


def _at_most_held(graph: Graph, layers: Collection[Layer]) -> dict[Value, Coding]:
    return held(graph, layers, dict.fromkeys(_reads(layers), Coding(None, None)))


def _reads(layers: Iterable[Layer]) -> list[Read]:
    return [read for layer in layers for read in (layer.x, layer.residual) if read]


class Group(NamedTuple):
    """Reads that must share a grid, because int8 values pass between them unchanged."""

    reads: list[Read]
    keeps_channels: bool  # Whether the grid can have a scale for each.


def groups(graph: Graph, layers: Collection[Layer]) -> list[Group]:
    """Every input of `layers`, and each residual that can reach its layer in int8."""
    joined = {value: {value} for value in _at_most_held(graph, layers)}
    for op in graph.ops:
        if op.name in MOVES and any(value in joined for value in moved(op)):
            merged = set[Value]().union(*(joined.get(value, ()) for value in (*moved(op), *op.outputs)))
            joined.update(dict.fromkeys(merged, merged))
    found: dict[Hashable, list[Read]] = {}
    for read in _reads(layers):
        if read.value in joined:
            found.setdefault(frozenset(joined[read.value]), []).append(read)
        elif read.role == "x":
            found.setdefault((read.value, read.channels), []).append(read)
    by_channel = {read: Coding(key, read.channels.axis(read.value)) for key in found for read in found[key]}
    kept = held(graph, layers, {read: coding for read, coding in by_channel.items() if coding.axis is not None})
    return [Group(reads, not isinstance(key, frozenset) or key <= kept.keys()) for key, reads in found.items()]


def _is_a_move(graph: Graph, op: Op) -> bool:
    if op.name not in MOVES or not graph.is_free(op):
        return False
    floats = all(fits_float32(value.dtype) for value in (*moved(op), *op.outputs))
    return floats and (op.name != "pad" or spellings.scalar(op.inputs[1], graph.producers) == 0)
