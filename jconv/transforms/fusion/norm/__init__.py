"""A layer, RMS, group or instance norm, with the steps around it, goes to `pallas_norm`.

It is known by what it computes, in whichever order, dtypes and views: `polynomials` works that out, with `indexing`
for the views, and `recognition` judges the result.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jconv.ir.program import Op, Value
from jconv.norms import VECTORS, Norm, NormSpec
from jconv.planning import options
from jconv.primitives.norm import normalise, normalise_and_hand_on
from jconv.primitives.requests import why_no_kernel_for
from jconv.transforms.fusion import card, epilogue, steps
from jconv.transforms.fusion.graph import Fused, Graph, Rewrite, holds, is_split
from jconv.transforms.fusion.norm import indexing, polynomials, recognition
from jconv.transforms.fusion.norm.indexing import LostError
from jconv.transforms.fusion.norm.polynomials import Polynomial, Reading, Symbol
from jconv.transforms.fusion.norm.recognition import MOVES, Axes, Normalised, varying
from jconv.transforms.fusion.pattern import Pattern
from jconv.transforms.fusion.steps import Channels, Step

_HALF = (np.dtype("float16"), np.dtype(jnp.bfloat16))


@dataclasses.dataclass(eq=False)
class FusedNorm(Fused):
    """Its first input is `x`, which `hand_on` may make its second output. `operands` have their channels last."""

    norm: Norm = dataclasses.field(kw_only=True)
    operands: Callable[[dict[Value, Any]], dict[str, Any]] = dataclasses.field(kw_only=True)
    can_hand_on: bool = dataclasses.field(kw_only=True)
    is_channels_last: bool = dataclasses.field(kw_only=True)


def hand_on(graph: Graph) -> None:
    """Has each norm give its input anew to the ops after it, so that its backward pass adds their gradient to its own.

    That value then has two makers, so no pattern may follow.
    """
    for op in graph.ops:
        if isinstance(op, FusedNorm) and op.can_hand_on:
            x = op.inputs[0]
            if x in graph.returned or any(graph.position(user) > graph.position(op) for user in graph.users[x]):
                op.outputs.append(x)


def may_start(op: Op) -> bool:
    """Whether a body that holds `op` is worth rewriting for this pattern alone."""
    return op.name in PATTERN.roots and _has_kernels()


def _has_kernels() -> bool:
    return bool(card.current() or options.current().interpret)


def _match(graph: Graph, op: Op) -> Rewrite | str | None:
    if not _has_kernels() or op.is_backward or (x := recognition.input_of(graph, op)) is None:
        return None
    reading, outcome = Reading(graph, x), None
    for value in reversed(reading.found):  # The most steps first.
        if (found := recognition.as_normalised(reading, value, op)) is None:
            continue
        if recognition.spans_the_batch(found):  # A batch norm has other patterns.
            return None
        if isinstance(outcome := _rewrite(reading, found, op), Rewrite):
            break
    (root,) = op.outputs
    is_shifted = op.name == "sqrt" and root in reading.found and any(user.name == "add" for user in graph.users[root])
    return outcome or ("its epsilon lies outside the root" if is_shifted else None)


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
    while value is not reading.x and (op := reading.graph.producers.get(value)) and op.name in MOVES:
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
        return (op, graph.before_widening(large), vector) if varying(vector, axes.shape) <= {0, axes.channel} else None
    except LostError:
        return None


def _rewrite(reading: Reading, found: Normalised, root: Op) -> Rewrite | str:
    graph, statistic = reading.graph, found.deviation
    if (axes := recognition.axes_of(found)) is None:
        return "its statistics are not of a position's channels or an image's groups, or its scale varies by position"
    if (ops := _ops_between(reading, found.value)) is None:
        return "its statistics or an intermediate have another user"
    run = _steps_after(graph, found.value, Channels.of(axes.shape, axes.channel))
    y = run[-1].result if run else found.value
    dtype = next((half for half in _HALF if epilogue.is_rounded(graph, y, half)), graph.dtypes.stored(y))
    x, vectors, residuals = reading.x, dict(found.vectors), steps.operands_of(run)
    if before := _bias_before(graph, found.x, ops, axes):
        adding, x, vectors["input_bias"] = before
        ops.add(adding)
    ops.update(steps.ops_of(run))
    cast = [op.outputs[0] for op in ops if op.name == "convert_element_type"]
    if not all(holds(graph.dtypes.stored(value), dtype) or _is_a_view(reading, value) for value in cast):
        return "a cast inside it is meant to round"
    if not all(holds(dtype, graph.dtypes.stored(residual)) for residual in residuals):
        return f"its residual is finer than its result, in {dtype.name}"
    is_as_it_lies = (x.aval.shape, found.x.index) == (axes.shape, indexing.of(axes.shape))
    if is_split(x) or is_split(y):
        if not is_as_it_lies:
            return "it would reshape an array that is split over a mesh"
        if x.aval.sharding != y.aval.sharding or any(x.aval.sharding.spec.partitions[1:]):
            return "a mesh splits more than its batch, or splits its input and its result differently"

    batch, *size = (n for i, n in enumerate(axes.shape) if i != axes.channel)
    spec = NormSpec(
        batch=batch,
        size=tuple(size),
        channels=axes.shape[axes.channel],
        groups=axes.groups,
        is_centred=statistic.is_centred,
        epsilon=statistic.epsilon,
        is_modulated=any(0 in varying(vector, axes.shape) for vector in vectors.values()),
        in_dtype=graph.dtypes.stored(x),
        compute_dtype=dtype,
    )
    given = ("x", *filter(vectors.__contains__, VECTORS), *["residual"] * len(residuals))
    norm = Norm(spec, given, next((step.name for step in run if step.kind == "activation"), None))
    if why := why_no_kernel_for(norm, options.current()):
        return why

    def operands(arrays: dict[Value, Any]) -> dict[str, Any]:
        named = {name: _evaluated(vector, arrays, axes.shape) for name, vector in vectors.items()}
        named["x"] = indexing.arranged(arrays[x], found.x.index, axes.shape)
        named.update(("residual", arrays[residual].reshape(axes.shape)) for residual in residuals)
        return {name: jnp.moveaxis(array, axes.channel, -1) for name, array in named.items()}

    def compute(arrays: dict[Value, Any]) -> list[Any]:
        last, hands_on, chosen = operands(arrays), x in fused.outputs, options.current()
        results = normalise_and_hand_on(norm, last, chosen) if hands_on else [normalise(norm, last, chosen)]
        result, *handed = (jnp.moveaxis(each, -1, axes.channel) for each in results)
        return [result.reshape(y.aval.shape).astype(graph.dtypes.stored(y)), *handed]

    small = {symbol.name for vector in vectors.values() for symbol in polynomials.symbols(vector)}
    in_order = [*reading.operands, *(adding.inputs if before else ())]
    inputs = list(dict.fromkeys([x, *filter(small.__contains__, in_order), *residuals]))
    can_hand_on = is_as_it_lies and not why_no_kernel_for(norm.replace(adds=True), options.current())
    fields: dict[str, Any] = dict(compute=compute, unrounded=ops - {graph.producers[y]}, can_hand_on=can_hand_on)
    fields.update(norm=norm, operands=operands, is_channels_last=axes.channel == len(axes.shape) - 1)
    fused = FusedNorm(root.eqn, inputs, root.parent, outputs=[y], **fields)
    return Rewrite(fused, ops, ops)


def _evaluated(vector: Polynomial, arrays: dict[Any, Any], shape: Sequence[int]) -> Any:
    """With an axis of length 1 wherever it does not vary."""

    def factor(symbol: Symbol) -> Any:
        along = [() if indexing.is_constant(axis) else axis for axis in indexing.by_axis(symbol.index, shape)]
        own = [n if axis else 1 for n, axis in zip(shape, along)]
        return indexing.arranged(jnp.asarray(arrays[symbol.name], jnp.float32), indexing.merged(along), own)

    number = lambda coefficient: jnp.full((1,) * len(shape), float(coefficient), jnp.float32)
    place = lambda pair: (list(arrays).index(pair[0].name), pair[0].index)  # Every process must trace one program.
    factors = lambda monomial: (factor(symbol) ** power for symbol, power in sorted(monomial, key=place))
    terms = (math.prod(factors(monomial), start=number(coefficient)) for monomial, coefficient in vector.items())
    return functools.reduce(jnp.add, terms)


PATTERN = Pattern("norm", ("rsqrt", "sqrt", "pow"), _match)
