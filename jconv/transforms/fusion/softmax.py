"""Reads a softmax, and what is done to a product on the way to it: scales, biases and masks."""

import math
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp

from jconv.ir import spellings
from jconv.ir.program import Op, Value
from jconv.transforms.fusion import axes
from jconv.transforms.fusion.axes import Named, Names
from jconv.transforms.fusion.graph import Graph

MASKED = -9984.0  # What a mask writes must be this low: -1e4, as bfloat16 rounds it.
_MOST_STEPS = 8
_OF_NUMBERS: dict[str, Callable[[float], float]] = {"sqrt": math.sqrt, "rsqrt": lambda x: x**-0.5}


class Step(NamedTuple):
    """A mask keeps the logits where `term` is `keeps`, and writes `fill` elsewhere."""

    kind: Literal["mul", "div", "add", "sub", "mask"]
    term: Named
    dtype: Any  # That of the logits there.
    keeps: bool = True
    fill: float = 0
    empties: bool = False  # The weights that it hides are set to zero, so a row that it wholly hides is no NaN.


class Reader:
    """Walks back from a softmax's result, and notes the `ops` that it has passed."""

    def __init__(self, graph: Graph, names: Names) -> None:
        self._graph, self._names, self.ops = graph, names, list[Op]()

    def origin(self, named: Named, through: tuple[str, ...] = ()) -> tuple[Op | None, Named]:
        """What a value is a moved copy of, and the op that computed that."""
        while True:
            op = self._graph.producers.get(named.value)
            if found := axes.source(self._graph, named):
                named = found[1]
            elif op is not None and op.name in through:
                named = Named(op.inputs[0], named.names)
            else:
                return op, named
            self.ops.append(found[0] if found else op)  # type: ignore[arg-type]

    def operands(self, op: Op, named: Named) -> list[Named]:
        self.ops.append(op)
        return [Named.of(value, named.names) for value in op.inputs]

    def softmax(self, div: Op, named: Named) -> tuple[Named, Hashable] | None:
        """Its input, and the axis along which it runs."""
        above, below = self.operands(div, named)
        exp, powers = self.origin(above)
        total = self._reduction("reduce_sum", below)
        if exp is None or exp.name != "exp" or total is None or set(powers.long) != set(self._names):
            return None
        summed, where = self.before_mask(total[0], 0)  # `softmax(where=)` masks the sum and the maximum once more.
        op, logits = self.origin(self.operands(exp, powers)[0])
        if op is not None and op.name == "sub":
            ahead = Reader(self._graph, self._names)
            shifted, shift = ahead.operands(op, logits)
            shifted = ahead.origin(shifted)[1]
            peak = ahead._reduction("reduce_max", shift, ("stop_gradient",))
            if peak and peak[1] == total[1] and ahead.before_mask(peak[0], -math.inf) == self._hidden(shifted):
                self.ops += ahead.ops
                logits = shifted
        return (logits, total[1]) if summed == powers and where in (None, self._hidden(logits)[1]) else None

    def before_mask(self, named: Named, fill: float) -> tuple[Named, "Term | None"]:
        """What a value was before `jnp.where(mask, _, fill)`, and that mask. Or itself."""
        op = self._graph.producers.get(named.value)
        if op is None or not is_mask(self._graph, op, fill):
            return named, None
        mask, _, kept = self.operands(op, named)
        return self.origin(kept)[1], Term.of(self._graph, mask)

    def _hidden(self, logits: Named) -> tuple[Named, "Term | None"]:
        """A look ahead, which passes no op."""
        return Reader(self._graph, self._names).before_mask(logits, -math.inf)

    def product(self, logits: Named, depth: int = _MOST_STEPS) -> tuple[Op, Named, list[Step]] | None:
        """The matrix product that the logits come from, its result, and the steps from there, in order."""
        op, logits = self.origin(logits)
        if op is None or len(logits.long) != len(self._names) or not depth:
            return None
        if op.name == "dot_general":
            return op, logits, []
        passed, dtype = len(self.ops), logits.value.dtype
        for operand, step in self._readings(op, [Named.of(value, logits.names) for value in op.inputs], dtype):
            if found := self.product(operand, depth - 1):
                self.ops.append(op)
                return found[0], found[1], [*found[2], step]
            del self.ops[passed:]
        return None

    def _readings(self, op: Op, operands: list[Named], dtype: Any) -> list[tuple[Named, Step]]:
        if op.name in ("mul", "add", "div", "sub"):
            orders = [operands, operands[::-1]] if op.name in ("mul", "add") else [operands]
            return [(logits, Step(op.name, term, dtype)) for logits, term in orders]  # type: ignore[arg-type]
        if not _is_where(op):
            return []
        fills = [number(self._graph, operands[2 - kept].value) for kept in (0, 1)]
        masks = [(kept, fill) for kept, fill in enumerate(fills) if fill is not None and fill <= MASKED]
        return [(operands[1 + kept], Step("mask", operands[0], dtype, bool(kept), fill)) for kept, fill in masks]

    def _reduction(self, name: str, named: Named, through: tuple[str, ...] = ()) -> tuple[Named, Hashable] | None:
        """What `named` is a reduction of along one axis, and that axis."""
        op, reduced = self.origin(named, through)
        if op is not None and op.name == "max" and number(self._graph, op.inputs[0]) == -math.inf:
            op, reduced = self.origin(self.operands(op, reduced)[1], through)
        if op is None or op.name != name or len(op.params["axes"]) != 1:
            return None
        self.ops.append(op)
        (missing, *others), axis = [n for n in self._names if n not in reduced.names] or [None], op.params["axes"][0]
        names = (*reduced.names[:axis], missing, *reduced.names[axis:])
        return None if others or missing is None else (self.origin(Named.of(op.inputs[0], names), through)[1], missing)


def _is_where(op: Op) -> bool:
    return op.name == "select_n" and op.inputs[0].dtype == bool and len(op.inputs) == 3


def is_mask(graph: Graph, op: Op, fill: float) -> bool:
    """Whether `op` is `jnp.where(mask, _, fill)`."""
    return _is_where(op) and number(graph, op.inputs[1]) == fill


def number(graph: Graph, value: Value) -> float | None:
    """The number that fills `value`, if it is known. It may be the root of one, as in `x / jnp.sqrt(width)`."""
    if (known := spellings.scalar(value, graph.producers)) is not None:
        return known
    op = graph.producers.get(value)
    if op is None or not jnp.issubdtype(value.dtype, jnp.floating):
        return None
    if op.name in ("broadcast_in_dim", "transpose", "convert_element_type", "pvary", *_OF_NUMBERS):
        inner = number(graph, op.inputs[0])
        if inner is not None and (op.name not in _OF_NUMBERS or inner > 0):
            return float(value.dtype.type(_OF_NUMBERS.get(op.name, float)(inner)))
    return None


class Term(NamedTuple):
    """A mask, a bias or a scale before it was broadcast. `read` gives it with its axes in some order."""

    leaves: list[Named]

    @classmethod
    def of(cls, graph: Graph, named: Named) -> "Term":
        """A mask may be the conjunction of several."""
        while (found := axes.source(graph, named)) and found[0].name != "convert_element_type":
            named = found[1]
        op = graph.producers.get(named.value)
        if op is None or op.name != "and":
            return cls([named])
        return cls([leaf for value in op.inputs for leaf in cls.of(graph, Named.of(value, named.names)).leaves])

    def read(self, arrays: dict[Value, Any], order: Names) -> Any:
        first, *others = (axes.arranged(arrays[value], names, order) for value, names in self.leaves)
        for other in others:
            first &= other
        return first
