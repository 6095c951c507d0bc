"""Works out what a program computes from an array, as polynomials in it, its statistics and smaller operands.

Every way to write a norm then comes out alike: the mean of `(x - mean)**2`, for one, is `mean(x**2) - mean**2`.
"""

import collections
import dataclasses
import heapq
import itertools
import math
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from jconv.ir import elementwise
from jconv.ir.program import Op, Value
from jconv.transforms.fusion.graph import VIEWS, Graph, fits_float32
from jconv.transforms.fusion.norm import indexing
from jconv.transforms.fusion.norm.indexing import Index, LostError

_MOST_OPS, _MOST_TERMS = 96, 24
_MOST_BITS = 256  # Of a coefficient's two parts. Each square doubles them.


class Mean(NamedTuple):
    """Of a power of the array, over the elements that `over` reaches from one."""

    power: int
    over: Index


class Deviation(NamedTuple):
    """The root of `epsilon` plus the mean square: about the mean, or else about zero. `op` took the root."""

    op: Op
    over: Index
    is_centred: bool
    epsilon: float


@dataclasses.dataclass(frozen=True)
class Symbol:
    """A statistic's `index` gives the first of its elements."""

    name: Value | Mean | Deviation
    index: Index


Monomial = frozenset[tuple[Symbol, int]]
Polynomial = dict[Monomial, Fraction]


def of(symbol: Symbol, power: int = 1, times: Fraction = Fraction(1)) -> Polynomial:
    return {frozenset([(symbol, power)]): times}


def added(terms: Iterable[tuple[Monomial, Fraction]]) -> Polynomial:
    total: Polynomial = collections.defaultdict(Fraction)
    for monomial, coefficient in terms:
        total[monomial] += coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def product(a: Polynomial, b: Polynomial) -> Polynomial:
    def times(*monomials: Monomial) -> Monomial:
        powers: dict[Symbol, int] = collections.defaultdict(int)
        for symbol, power in itertools.chain(*monomials):
            powers[symbol] += power
        return frozenset(pair for pair in powers.items() if pair[1])

    return added((times(m, n), a[m] * b[n]) for m in a for n in b)


def difference(a: Polynomial, b: Polynomial) -> Polynomial:
    return added([*a.items(), *((monomial, -coefficient) for monomial, coefficient in b.items())])


def symbols(polynomial: Polynomial) -> set[Symbol]:
    return {symbol for monomial in polynomial for symbol, _ in monomial}


def can_follow(value: Value) -> bool:
    return fits_float32(value.dtype) and all(isinstance(n, int) and n for n in value.aval.shape)


class Reading:
    """`found` has, in the program's order, each value that `x` leads to through ops that polynomials can follow."""

    def __init__(self, graph: Graph, x: Value) -> None:
        self.graph, self.x, self.found = graph, x, {x: of(Symbol(x, indexing.of(x.aval.shape)))}
        self.operands: list[Value] = []
        waiting = sorted((graph.position(op), id(op), op) for op in graph.users[x])
        for _ in range(_MOST_OPS):
            if not waiting:
                break
            *_, op = heapq.heappop(waiting)
            if not graph.is_free(op) or len(op.outputs) != 1 or (result := op.outputs[0]) in self.found:
                continue
            try:
                if can_follow(result) and _is_small(polynomial := self._follow(op)):
                    self.found[result] = polynomial
            except LostError:
                continue
            for user in graph.users[result] if result in self.found else ():
                heapq.heappush(waiting, (graph.position(user), id(user), user))

    def _follow(self, op: Op) -> Polynomial:
        first, shape, operand = op.inputs[0], op.outputs[0].aval.shape, lambda i: self._operand(op, i)
        match op.name:
            case "broadcast_in_dim":
                axes = op.params["broadcast_dimensions"]
                return _moved(self.found[first], lambda index: indexing.broadcast(index, first.aval.shape, shape, axes))
            case "transpose":
                axes = op.params["permutation"]
                return _moved(self.found[first], lambda index: indexing.transposed(index, first.aval.shape, axes))
            case name if name in (*VIEWS, "convert_element_type", "pvary") and not _transposes(op):
                return self.found[first]
            case "add":
                return added([*operand(0).items(), *operand(1).items()])
            case "sub":
                return difference(operand(0), operand(1))
            case "neg":
                return difference({}, operand(0))
            case "mul":
                return product(operand(0), operand(1))
            case "div":
                return product(operand(0), _inverse(operand(1)))
            case "square" | "integer_pow" | "sqrt" | "rsqrt" | "pow":
                power = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}.get(op.name) or op.params.get("y")
                return self._power(op, operand(0), self._number(op.inputs[-1]) if power is None else power)
            case "reduce_sum":
                return self._summed(self.found[first], first.aval.shape, op.params["axes"])
            case "max" if not all(map(operand, (0, 1))):  # This guards a variance against rounding.
                _as_variance(polynomial := operand(0) or operand(1))
                return polynomial
            case "select_n" if (which := self._number(first)) is not None:
                return operand(1 + int(which))
        raise LostError

    def _operand(self, op: Op, position: int) -> Polynomial:
        value, shape = op.inputs[position], op.outputs[0].aval.shape
        if (number := self._number(value)) is not None:
            return added([(frozenset(), _exactly(number))])
        if (polynomial := self.found.get(value)) is None:
            return self._smaller(value, shape)
        axes = range(value.aval.ndim)
        return _moved(polynomial, lambda index: indexing.broadcast(index, value.aval.shape, shape, axes))

    def _smaller(self, value: Value, shape: indexing.Shape) -> Polynomial:
        """An operand that is no function of `x`'s elements, as the array that it was broadcast from."""
        axes = list(range(value.aval.ndim))
        while (op := self.graph.producers.get(value)) and op.name == "broadcast_in_dim":
            value, axes = op.inputs[0], [axes[i] for i in op.params["broadcast_dimensions"]]
        if value.aval.size >= self.x.aval.size:
            raise LostError
        self.operands.append(value)
        return of(Symbol(value, indexing.broadcast(indexing.of(value.aval.shape), value.aval.shape, shape, axes)))

    def _number(self, value: Value) -> float | None:
        return elementwise.number(value, self.graph.producers) if value in self.graph.constants else None

    def _power(self, op: Op, base: Polynomial, power: float | None) -> Polynomial:
        if power in (2, -1):
            return product(base, base) if power == 2 else _inverse(base)
        if power is None or abs(power) != 0.5:
            raise LostError
        epsilon, rest = base.get(frozenset(), Fraction(0)), {monomial: c for monomial, c in base.items() if monomial}
        squares, is_centred, times = _as_variance(rest)
        if epsilon and not 2.0**-126 <= epsilon / times <= 2.0**127:  # The normal numbers of float32.
            raise LostError
        deviation = Deviation(op, squares.name.over, is_centred, float(epsilon / times))  # type: ignore[union-attr]
        return of(Symbol(deviation, squares.index), int(2 * power), Fraction(float(times) ** power))

    def _summed(self, polynomial: Polynomial, shape: indexing.Shape, axes: tuple[int, ...]) -> Polynomial:
        def term(monomial: Monomial, coefficient: Fraction) -> Polynomial:
            total = {frozenset[Any](): coefficient * math.prod(shape[i] for i in axes)}
            for symbol, power in monomial:
                name, along = symbol.name, indexing.by_axis(symbol.index, shape)
                over = [pair for i in axes for pair in along[i]]
                kept = indexing.merged(axis for i, axis in enumerate(along) if i not in axes)
                if name is self.x and power in (1, 2) and all(stride for _, stride in over):
                    name, power = Mean(power, indexing.in_order(over)), 1
                elif not indexing.is_constant(tuple(over)):
                    raise LostError
                total = product(total, of(Symbol(name, kept), power))
            return total

        if any(sum(symbol.name is self.x for symbol, _ in monomial) > 1 for monomial in polynomial):
            raise LostError
        return added(pair for item in polynomial.items() for pair in term(*item).items())


def _is_small(polynomial: Polynomial) -> bool:
    parts = (part for coefficient in polynomial.values() for part in coefficient.as_integer_ratio())
    return len(polynomial) <= _MOST_TERMS and all(part.bit_length() <= _MOST_BITS for part in parts)


def _transposes(op: Op) -> bool:
    return op.name == "reshape" and op.params["dimensions"] is not None


def _moved(polynomial: Polynomial, move: Callable[[Index], Index]) -> Polynomial:
    moved = {symbol: Symbol(symbol.name, move(symbol.index)) for symbol in symbols(polynomial)}
    return {frozenset((moved[symbol], power) for symbol, power in m): c for m, c in polynomial.items()}


def _inverse(polynomial: Polynomial) -> Polynomial:
    """Only a deviation may divide. A quotient by anything else that cancelled would hide its NaN at zero."""
    if len(polynomial) != 1 or not all(isinstance(symbol.name, Deviation) for symbol in symbols(polynomial)):
        raise LostError
    return {frozenset((symbol, -power) for symbol, power in m): 1 / c for m, c in polynomial.items()}


def _as_variance(polynomial: Polynomial) -> tuple[Symbol, bool, Fraction]:
    """Its mean of squares, whether that is less the squared mean, and the positive number that multiplies both."""
    for squares in symbols(polynomial):
        if isinstance(name := squares.name, Mean) and name.power == 2:
            times, mean = polynomial.get(frozenset([(squares, 1)]), Fraction(0)), Mean(1, name.over)
            rest = difference(of(squares, 1, times), polynomial)
            if times > 0 and rest in ({}, of(Symbol(mean, squares.index), 2, times)):
                return squares, bool(rest), times
    raise LostError


def _exactly(number: float) -> Fraction:
    """A float32 that is nearest to one over a whole number stands for that."""
    if not math.isfinite(number):
        raise LostError
    whole = round(1 / number) if 2**-31 < number < 1 else 1
    return Fraction(1, whole) if np.float32(1 / whole) == number else Fraction(number)
