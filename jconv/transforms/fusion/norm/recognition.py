"""Tells whether a value is `(x - mean) / deviation * scale + bias`, and along which axes."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jconv.ir.program import Op, Value
from jconv.transforms.fusion import moments, steps
from jconv.transforms.fusion.graph import VIEWS, Graph, holds
from jconv.transforms.fusion.norm import indexing, polynomials
from jconv.transforms.fusion.norm.indexing import Index, LostError
from jconv.transforms.fusion.norm.polynomials import Deviation, Mean, Polynomial, Reading, Symbol

MOVES = (*VIEWS, "transpose", "convert_element_type", "pvary")


class Normalised(NamedTuple):
    """A value that is `(x - mean) / deviation * scale + bias`. The indices are its own."""

    value: Value
    x: Symbol
    deviation: Deviation
    first: Index  # For each element, the first of those that share its statistics.
    vectors: dict[str, Polynomial]  # The scale and the bias, where they do anything.


class Axes(NamedTuple):
    """How a value is to be seen, for the statistics to be of an image's groups, or without `groups` of a position."""

    shape: tuple[int, ...]  # The value's, with an axis for the batch if it has none.
    channel: int
    groups: int | None


def input_of(graph: Graph, root: Op) -> Value | None:
    """What the nearest sum before a root is of: behind any square, centring, view or widening."""
    waiting, op = [root], None
    for op in waiting:
        if op.name == "reduce_sum" or len(waiting) > steps.MOST_STEPS:
            break
        waiting += [maker for value in op.inputs if (maker := graph.producers.get(value)) and graph.is_free(maker)]
    if op is None or op.name != "reduce_sum":
        return None
    x, is_squared = op.inputs[0], False
    while (maker := graph.producers.get(x)) and graph.is_free(maker) and maker.inputs:
        source = maker.inputs[0]
        is_move = maker.name in MOVES and source.aval.size == x.aval.size and holds(x.dtype, source.dtype)
        is_centring = is_squared and maker.name == "sub" and _is_a_statistic(graph, maker.inputs[1])
        is_square = moments.is_square(graph, maker)
        if not (is_move or is_centring or is_square) or source.aval.size != x.aval.size:
            break
        x, is_squared = source, (is_squared and is_move) or is_square
    return x if polynomials.can_follow(x) else None


def _is_a_statistic(graph: Graph, value: Value) -> bool:
    while (op := graph.producers.get(value)) and op.name in (*MOVES, "div", "mul"):
        value = max(op.inputs, key=lambda operand: operand not in graph.constants)
    return op is not None and op.name == "reduce_sum"


def as_normalised(reading: Reading, value: Value, root: Op) -> Normalised | None:
    polynomial = reading.found[value]
    symbols = polynomials.symbols(polynomial)
    xs = [symbol for symbol in symbols if symbol.name is reading.x]
    deviations = [(symbol, symbol.name) for symbol in symbols if isinstance(symbol.name, Deviation)]
    if len(xs) != 1 or len(deviations) != 1 or value.aval.size != reading.x.aval.size:
        return None
    x, (deviation, statistic) = xs[0], deviations[0]
    mean = polynomials.of(Symbol(Mean(1, statistic.over), deviation.index)) if statistic.is_centred else {}
    n = polynomials.product(polynomials.difference(polynomials.of(x), mean), polynomials.of(deviation, -1))
    leading = {(x, 1), (deviation, -1)}
    scale = {monomial - leading: c for monomial, c in polynomial.items() if monomial >= leading}
    bias = polynomials.difference(polynomial, polynomials.product(n, scale))
    is_operand = lambda symbol: isinstance(symbol.name, Value) and symbol.name is not reading.x
    if statistic.op is not root or not scale or not all(map(is_operand, polynomials.symbols(scale | bias))):
        return None
    vectors = {"scale": {} if scale == {frozenset(): 1} else scale, "bias": bias}
    return Normalised(value, x, statistic, deviation.index, {name: each for name, each in vectors.items() if each})


def spans_the_batch(found: Normalised) -> bool:
    """Whether there is one statistic for each channel, and no more, though the value has further axes."""
    shape = found.value.aval.shape
    count = math.prod(extent for extent, stride in found.first if stride)
    return len(shape) > 1 and shape[0] > 1 and count in shape[1:] and found.first[0][1] == 0


def _candidates(found: Normalised) -> Iterator[Axes]:
    shape = found.value.aval.shape
    count = math.prod(extent for extent, _ in found.deviation.over)
    for whole in shape, (1, *shape):
        for channel in range(len(whole) - 1, 0, -1):
            yield Axes(whole, channel, None)
            groups, rest = divmod(math.prod(whole[1:]), count)
            if not rest and groups and whole[channel] % groups == 0:
                yield Axes(whole, channel, groups)


def _suits(found: Normalised, axes: Axes) -> bool:
    """Whether each element meets the statistic that these axes would give it, and vectors that vary as they may."""
    along, (shape, channel, groups) = indexing.by_axis(found.x.index, axes.shape), axes
    group, within = indexing.by_axis(along[channel], (groups or 1, shape[channel] // (groups or 1)))
    parts = [(axis, bool(groups and i)) for i, axis in enumerate(along)]
    parts[channel : channel + 1] = (group, False), (within, True)
    over = indexing.in_order(pair for part, is_summed in parts if is_summed for pair in part)
    first = indexing.merged([(n, 0 if is_summed else stride) for n, stride in part] for part, is_summed in parts)
    if (over, first) != (found.deviation.over, found.first):
        return False
    return all(varying(vector, shape) <= {0, channel} for vector in found.vectors.values())


def varying(vector: Polynomial, shape: Sequence[int]) -> set[int]:
    alongs = (indexing.by_axis(symbol.index, shape) for symbol in polynomials.symbols(vector))
    return {i for along in alongs for i, axis in enumerate(along) if not indexing.is_constant(axis)}


def axes_of(found: Normalised) -> Axes | None:
    for axes in _candidates(found):
        try:
            if _suits(found, axes):
                return axes
        except LostError:
            continue
    return None
