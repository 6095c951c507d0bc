"""An elementwise function of one array, with its custom derivatives, as plain data. `ir.elementwise` writes these."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

Term = int | str
"""An index among a function's inputs and then its lines, or the `repr` of a float. 1 and 0 stand for true and false."""

AGAIN = "again"
"""In a rule's tangent, a call of the very function that has the rule."""


class Function(NamedTuple):
    inputs: int
    lines: tuple[tuple[str | Rule, tuple[Term, ...]], ...]  # Each is an op and its operands, not all constants.
    result: Term


class Rule(NamedTuple):
    """A function with a custom derivative. `tangent` takes its inputs, and then their tangents."""

    value: Function
    tangent: Function


class Formula(str):
    """A function of one float array. Its text is all of it, so it is compared, stored and pickled as that."""

    __slots__ = ()

    @classmethod
    def of(cls, label: str, function: Function) -> Formula:
        return cls(f"{label} {json.dumps(function, separators=(',', ':'))}")

    @property
    def label(self) -> str:
        return self.partition(" ")[0]

    @property
    def function(self) -> Function:
        return _parsed(self)

    def __call__(self, x: jax.Array) -> jax.Array:
        return evaluate(self.function, IN_LAX, x)


def _on_arrays(op: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """For an op that does not broadcast constants."""

    def call(*operands: Any) -> jax.Array:
        like = next(each for each in operands if not isinstance(each, np.floating))
        return op(
            *(lax.full_like(like, each, each.dtype) if isinstance(each, np.floating) else each for each in operands)
        )

    return call


def _from(module: Any, names: str, prefix: str = "") -> dict[str, Callable[..., Any]]:
    return {name: getattr(module, prefix + name) for name in names.split()}


IN_LAX: dict[str, Callable[..., jax.Array]] = {
    **_from(lax, "add sub mul div neg abs sign max min square sqrt rsqrt pow stop_gradient"),
    **_from(lax, "exp exp2 expm1 log log1p logistic tanh erf erfc eq ne lt le gt ge is_finite"),
    **_from(lax, "and or xor not", "bitwise_"),
    "select_n": _on_arrays(lax.select_n),
    "clamp": _on_arrays(lax.clamp),
    "integer_pow": lambda x, y: lax.integer_pow(x, int(y)),
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "log2": lambda x: lax.log(x) * math.log2(math.e),
}
"""The ops that a formula may have, by the names of their primitives."""

IN_NUMPY: dict[str, Callable[..., Any]] = {
    **_from(np, "abs sign square sqrt exp exp2 expm1 log log1p log2 tanh"),
    **dict(add=np.add, sub=np.subtract, mul=np.multiply, div=np.divide, pow=np.power, integer_pow=np.power),
    **dict(eq=np.equal, ne=np.not_equal, lt=np.less, le=np.less_equal, gt=np.greater, ge=np.greater_equal),
    **dict(neg=np.negative, max=np.maximum, min=np.minimum, is_finite=np.isfinite, erf=math.erf, erfc=math.erfc),
    **_from(np, "and or xor not", "logical_"),
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda which, *cases: cases[int(which)],
    "stop_gradient": lambda x: x,
}
"""The same, of numbers."""


def evaluate(function: Function, ops: Mapping[str, Callable[..., Any]], *inputs: Any) -> Any:
    """`function` of inputs of one dtype. The ops are given its constants as NumPy's scalars."""
    values = list(inputs)
    read = lambda term: values[term] if isinstance(term, int) else inputs[0].dtype.type(float(term))
    for op, operands in function.lines:
        values.append((ops[op] if isinstance(op, str) else _with_rule(op))(*map(read, operands)))
    result = read(function.result)
    return result if isinstance(function.result, int) else lax.full_like(inputs[0], result)


@functools.cache
def _with_rule(rule: Rule) -> Callable[..., jax.Array]:
    call = jax.custom_jvp(lambda *inputs: evaluate(rule.value, IN_LAX, *inputs))

    @call.defjvp
    def _(inputs: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        return call(*inputs), evaluate(rule.tangent, IN_LAX | {AGAIN: call}, *inputs, *tangents)

    return call


@functools.cache
def _parsed(formula: Formula) -> Function:
    def function(inputs: int, lines: Any, result: Term) -> Function:
        op = lambda op: op if isinstance(op, str) else Rule(*(function(*part) for part in op))
        return Function(inputs, tuple((op(name), tuple(operands)) for name, operands in lines), result)

    return function(*json.loads(formula.partition(" ")[2]))


def labels(activation: str | None) -> list[str]:
    """An activation as a list of steps, in a user's words."""
    return [activation.label if isinstance(activation, Formula) else activation] if activation else []
