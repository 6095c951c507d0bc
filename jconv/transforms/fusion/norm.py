"""A layer, RMS, group or instance norm, with the steps around it, goes to `pallas_norm`.

It is known by what it computes: `(x - mean) / deviation * scale + bias`, in whichever order, dtypes and views.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jconv.ir.program import Op, Value
from jconv.norms import VECTORS, Norm, NormSpec
from jconv.planning import options
from jconv.primitives.norm import normalise
from jconv.primitives.requests import why_no_kernel_for
from jconv.transforms.fusion import card, epilogue, indexing, moments, polynomials, steps
from jconv.transforms.fusion.graph import VIEWS, Fused, Graph, Rewrite, fits_float32, holds, is_split
from jconv.transforms.fusion.indexing import Index, LostError
from jconv.transforms.fusion.pattern import Pattern
from jconv.transforms.fusion.polynomials import Deviation, Mean, Polynomial, Reading, Symbol
from jconv.transforms.fusion.steps import Channels, Step

_MOVES = (*VIEWS, "transpose", "convert_element_type", "pvary")
_HALF = (np.dtype("float16"), np.dtype(jnp.bfloat16))


class Normalised(NamedTuple):
    """A value that is `(x - mean) / deviation * scale + bias`. The indices are its own."""

    value: Value
    x: Symbol
    deviation: Symbol
    vectors: dict[str, Polynomial]  # The scale and the bias, where they do anything.


class Axes(NamedTuple):
    """How a value is to be seen, for the statistics to be of an image's groups, or without `groups` of a position."""

    shape: tuple[int, ...]  # The value's, with an axis for the batch if it has none.
    channel: int
    groups: int | None


def _match(graph: Graph, op: Op) -> Rewrite | str | None:
    wanted = card.current() or options.current().interpret
    if not wanted or op.is_backward or (x := _input_of(graph, op)) is None:
        return None
    reading, why = Reading(graph, x), None
    for value in reversed(reading.found):
        if (found := _as_normalised(reading, value, op)) is None:
            continue
        if _spans_the_batch(found):  # A batch norm has other patterns.
            return None
        rewrite = _rewrite(reading, found, op)
        if isinstance(rewrite, Rewrite):
            return rewrite
        why = why or rewrite
    return why


def _input_of(graph: Graph, root: Op) -> Value | None:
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
        is_move = maker.name in _MOVES and source.aval.size == x.aval.size and holds(x.dtype, source.dtype)
        is_centring = is_squared and maker.name == "sub" and _is_a_statistic(graph, maker.inputs[1])
        if not (is_move or is_centring or moments.is_square(maker)) or source.aval.size != x.aval.size:
            break
        x, is_squared = source, (is_squared and is_move) or moments.is_square(maker)
    return x if fits_float32(x.dtype) and isinstance(x.aval.size, int) and x.aval.size else None


def _is_a_statistic(graph: Graph, value: Value) -> bool:
    while (op := graph.producers.get(value)) and op.name in (*_MOVES, "div", "mul"):
        value = max(op.inputs, key=lambda operand: operand not in graph.constants)
    return op is not None and op.name == "reduce_sum"


def _as_normalised(reading: Reading, value: Value, root: Op) -> Normalised | None:
    polynomial = reading.found[value]
    symbols = polynomials.symbols(polynomial)
    xs = [symbol for symbol in symbols if symbol.name is reading.x]
    deviations = [symbol for symbol in symbols if isinstance(symbol.name, Deviation)]
    if len(xs) != 1 or len(deviations) != 1 or value.aval.size != reading.x.aval.size:
        return None
    x, deviation, statistic = xs[0], deviations[0], _statistic(deviations[0])
    mean = polynomials.of(Symbol(Mean(1, statistic.over), deviation.index)) if statistic.is_centred else {}
    n = polynomials.product(polynomials.difference(polynomials.of(x), mean), polynomials.of(deviation, -1))
    leading = {(x, 1), (deviation, -1)}
    scale = {monomial - leading: c for monomial, c in polynomial.items() if monomial >= leading}
    bias = polynomials.difference(polynomial, polynomials.product(n, scale))
    is_operand = lambda symbol: isinstance(symbol.name, Value) and symbol.name is not reading.x
    if statistic.op is not root or not scale or not all(map(is_operand, polynomials.symbols(scale | bias))):
        return None
    vectors = {"scale": {} if scale == {frozenset(): 1} else scale, "bias": bias}
    return Normalised(value, x, deviation, {name: each for name, each in vectors.items() if each})


def _statistic(deviation: Symbol) -> Deviation:
    assert isinstance(deviation.name, Deviation)
    return deviation.name


def _spans_the_batch(found: Normalised) -> bool:
    """Whether there is one statistic for each channel, and no more, though the value has further axes."""
    shape = found.value.aval.shape
    count = math.prod(extent for extent, stride in found.deviation.index if stride)
    return len(shape) > 1 and shape[0] > 1 and count in shape[1:] and found.deviation.index[0][1] == 0


def _candidates(found: Normalised) -> Iterator[Axes]:
    shape = found.value.aval.shape
    count = math.prod(extent for extent, _ in _statistic(found.deviation).over)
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
    over = sorted((pair for part, is_summed in parts if is_summed for pair in part), key=lambda pair: -pair[1])
    first = indexing.merged([(n, 0 if is_summed else stride) for n, stride in part] for part, is_summed in parts)
    if (indexing.merged([over]), first) != (_statistic(found.deviation).over, found.deviation.index):
        return False
    return all(_varying(vector, shape) <= {0, channel} for vector in found.vectors.values())


def _varying(vector: Polynomial, shape: Sequence[int]) -> set[int]:
    alongs = (indexing.by_axis(symbol.index, shape) for symbol in polynomials.symbols(vector))
    return {i for along in alongs for i, axis in enumerate(along) if not indexing.is_constant(axis)}


def _axes(found: Normalised) -> Axes | None:
    for axes in _candidates(found):
        try:
            if _suits(found, axes):
                return axes
        except LostError:
            continue
    return None


def _ops_between(reading: Reading, value: Value) -> set[Op] | None:
    """Those that make `value` from `x`, less any views of `x` that others read. None if others read anything else."""
    graph, ops, waiting = reading.graph, set[Op](), [value]
    for each in waiting:
        if each is not reading.x and each in reading.found and (op := graph.producers[each]) not in ops:
            ops.add(op)
            waiting += op.inputs
    for op in sorted(ops, key=graph.position, reverse=True)[1:]:
        if not graph.only_feeds(op.outputs[0], frozenset(ops)):
            if not _is_a_view(reading, op.outputs[0]):
                return None
            ops.remove(op)
    return ops


def _is_a_view(reading: Reading, value: Value) -> bool:
    """Whether it is `x`, with every digit."""
    dtypes = reading.graph.dtypes
    while value is not reading.x and (op := reading.graph.producers[value]).name in _MOVES:
        if not holds(dtypes.stored(value), dtypes.stored(reading.x)):
            break
        value = op.inputs[0]
    return value is reading.x


def _steps_after(graph: Graph, value: Value, channels: Channels) -> list[Step]:
    """A residual and an activation, with the views and the casts to half around them."""
    run, order = list[Step](), ["residual", "activation"]
    for step in steps.after(graph, value, channels):
        widens = not holds(*map(graph.dtypes.stored, (step.source, step.result)))
        if widens or (step.computes and step.kind not in order):
            break
        order = order[order.index(step.kind) + 1 :] if step.computes else order
        run.append(step)
    return run


def _bias_before(graph: Graph, x: Symbol, ops: set[Op], axes: Axes) -> tuple[Op, Value, Polynomial] | None:
    """The op that adds a vector to make `x`, its other operand, and that vector; if only the norm reads `x`."""
    assert isinstance(x.name, Value)
    op, shape = graph.producers.get(x.name), x.name.aval.shape
    if op is None or op.name != "add" or not graph.is_free(op) or not graph.only_feeds(x.name, frozenset(ops)):
        return None
    small, large = sorted(op.inputs, key=lambda value: value.aval.size)
    if small.aval.size == large.aval.size or large.aval.shape != shape or x.index != indexing.of(shape):
        return None
    index = indexing.broadcast(indexing.of(small.aval.shape), small.aval.shape, shape, range(small.aval.ndim))
    vector = polynomials.of(Symbol(small, index))
    try:
        return (op, graph.before_widening(large), vector) if _varying(vector, axes.shape) <= {0, axes.channel} else None
    except LostError:
        return None


def _rewrite(reading: Reading, found: Normalised, root: Op) -> Rewrite | str:
    graph, statistic = reading.graph, _statistic(found.deviation)
    if (axes := _axes(found)) is None:
        return "its statistics are not of a position's channels or an image's groups, or its scale varies by position"
    if (ops := _ops_between(reading, found.value)) is None:
        return "its statistics or an intermediate have another user"
    run = _steps_after(graph, found.value, Channels.of(axes.shape, axes.channel))
    y = run[-1].result if run else found.value
    dtype = next((half for half in _HALF if epilogue.is_rounded(graph, y, half)), graph.dtypes.stored(y))
    x, vectors, residuals = reading.x, dict(found.vectors), [step.operand for step in run if step.kind == "residual"]
    if before := _bias_before(graph, found.x, ops, axes):
        adding, x, vectors["input_bias"] = before
        ops.add(adding)
    ops.update(steps.ops_of(run))
    cast = [op.outputs[0] for op in ops if op.name == "convert_element_type"]
    if not all(holds(graph.dtypes.stored(value), dtype) or _is_a_view(reading, value) for value in cast):
        return "a cast inside it is meant to round"
    if not all(holds(dtype, graph.dtypes.stored(residual)) for residual in residuals if residual):
        return f"its residual is finer than its result, in {dtype.name}"
    if is_split(x) and (x.aval.shape, found.x.index) != (axes.shape, indexing.of(axes.shape)):
        return "it would reshape an array that is split over a mesh"

    batch, *size = (n for i, n in enumerate(axes.shape) if i != axes.channel)
    spec = NormSpec(
        batch=batch,
        size=tuple(size),
        channels=axes.shape[axes.channel],
        groups=axes.groups,
        is_centred=statistic.is_centred,
        epsilon=statistic.epsilon,
        is_modulated=any(0 in _varying(vector, axes.shape) for vector in vectors.values()),
        in_dtype=graph.dtypes.stored(x),
        compute_dtype=dtype,
    )
    given = ("x", *filter(vectors.__contains__, VECTORS), *["residual"] * len(residuals))
    norm = Norm(spec, given, next((step.name for step in run if step.kind == "activation"), None))
    if why := why_no_kernel_for(norm, options.current()):
        return why

    def compute(arrays: dict[Value, Any]) -> list[Any]:
        named = {name: _evaluated(vector, arrays, axes.shape) for name, vector in vectors.items()}
        named["x"] = indexing.arranged(arrays[x], found.x.index, axes.shape)
        named |= {"residual": arrays[residual].reshape(axes.shape) for residual in residuals if residual}
        last = {name: jnp.moveaxis(array, axes.channel, -1) for name, array in named.items()}
        result = jnp.moveaxis(normalise(norm, last, options.current()), -1, axes.channel)
        return [result.reshape(y.aval.shape).astype(graph.dtypes.stored(y))]

    small = {symbol.name for vector in vectors.values() for symbol in polynomials.symbols(vector)}
    in_order = [*reading.operands, *(adding.inputs if before else ())]
    inputs = list(dict.fromkeys([x, *filter(small.__contains__, in_order), *filter(None, residuals)]))
    fused = Fused(root.eqn, inputs, root.parent, outputs=[y], compute=compute, unrounded=ops - {graph.producers[y]})
    return Rewrite(fused, ops, ops)


def _evaluated(vector: Polynomial, arrays: dict[Any, Any], shape: Sequence[int]) -> Any:
    """With an axis of length 1 wherever it does not vary."""

    def factor(name: Any, index: Index) -> Any:
        along = [() if indexing.is_constant(axis) else axis for axis in indexing.by_axis(index, shape)]
        own = [n if axis else 1 for n, axis in zip(shape, along)]
        return indexing.arranged(jnp.asarray(arrays[name], jnp.float32), indexing.merged(along), own)

    number = lambda coefficient: jnp.full((1,) * len(shape), float(coefficient), jnp.float32)
    place = lambda pair: (list(arrays).index(pair[0].name), pair[0].index)  # Every process must trace one program.
    factors = lambda monomial: (factor(*symbol) ** power for symbol, power in sorted(monomial, key=place))
    terms = (math.prod(factors(monomial), start=number(coefficient)) for monomial, coefficient in vector.items())
    return functools.reduce(jnp.add, terms)


PATTERN = Pattern("norm", ("rsqrt", "sqrt", "pow"), _match)
