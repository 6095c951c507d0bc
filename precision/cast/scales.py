"""Follows large constants into products and out of them, which round their operands and results whatever came before.

It differs from `magnitudes` in leaving out what would grow with a network's depth alone. A sum is as large as its
largest term, ordinary weights keep the size of what they multiply, and a norm undoes any scale.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jconv.ir.program import Op, Program, Value
from jconv.transforms import products
from precision.cast.magnitudes import UNKNOWN, Interval, Magnitudes, is_known, result_of

_LARGE = 16  # Weights, and the gains of activations, are smaller.
_LARGEST_GAIN = 1024  # A norm's factor for a dead channel is up to 1 / sqrt(epsilon), and meets only zeros.
_ENDLESS = 1e38  # Such a constant stands for infinity, as in `nan_to_num`, and half has that too.

_FUNCTIONS: dict[str, Callable[..., Any]] = {"sqrt": np.sqrt, "exp": np.exp, "exp2": np.exp2, "pow": np.power}
_SUMS = ("reduce_sum", "reduce_window_sum", "cumsum")


class Scales(Magnitudes):
    """The size that constants give to each float32 value of a program, through the ops that it is told to follow."""

    def __init__(self, program: Program, constants: Magnitudes, is_followed: Callable[[Op], bool]) -> None:
        super().__init__()
        self._constants, self._is_followed = constants, is_followed
        self._reciprocals: set[Value] = set()  # Each has a factor that may be one over a norm.
        self._fixed: set[Value] = set()  # Each is made of constants alone.
        self._visit(program)

    def __getitem__(self, value: Value) -> Interval:
        if value not in self._intervals and is_known(value):
            self._intervals[value] = self._of_constant(value)
        return super().__getitem__(value)

    def exceed(self, limit: float, values: Sequence[Value]) -> bool:
        return any(self[value].magnitude > limit for value in _floats(values))

    def _of_constant(self, value: Value) -> Interval:
        size = self._constants[value]
        if size.magnitude > _ENDLESS:
            return UNKNOWN
        if value.aval.size > 1 and _LARGE < size.magnitude <= _LARGEST_GAIN:
            sizes = _sizes(value)
            usual = max(float(np.median(sizes[sizes > 0])), 1)
            return Interval(*np.clip(size, -usual, usual).tolist())
        return size

    def _is_fixed(self, value: Value) -> bool:
        return value in self._fixed or is_known(value)

    def _visit(self, program: Program) -> None:
        for op in program.ops:
            if op.bodies:
                self._enter(op)
            elif op.name in products.PRODUCTS:
                self.note(op, self._of_product(op))
            elif _floats(op.outputs):
                if self._is_followed(op) and _floats(op.inputs):
                    self._follow(op, _floats(op.inputs))
                elif found := self._of_function(op):
                    self.note(op, found)
                if all(map(self._is_fixed, op.inputs)) and op.outputs[0] in self._intervals:
                    self._fixed.update(op.outputs)

    def _enter(self, op: Op) -> None:
        for program, operands in op.bodies:
            for value, i in zip(program.inputs, operands):
                if _floats([value]):
                    self.join(value, [op.inputs[i]])
            self._visit(program)
        branches = op.bodies if op.name == "cond" else op.bodies[:1]
        for value, *sources in zip(op.outputs, *(program.outputs for program, _ in branches)):
            if _floats([value]):
                self.join(value, sources)

    def _follow(self, op: Op, operands: Sequence[Value]) -> None:
        sizes = [self[value] for value in operands]
        is_fixed = list(map(self._is_fixed, operands))
        if not self._reciprocals.isdisjoint(operands):
            self._reciprocals.update(op.outputs)
        if op.name == "div" and not is_fixed[1]:
            self._reciprocals.update(op.outputs)
        elif op.name == "div":
            divisor = max(sizes[1], key=abs)  # The least may be a dead channel's.
            self.note(op, result_of(op, [sizes[0], Interval(divisor, divisor)]))
        elif op.name == "mul":
            is_undone = [b in self._reciprocals and not fixed for b, fixed in zip(operands[::-1], is_fixed)]
            self.note(op, result_of(op, [UNKNOWN if undone else size for size, undone in zip(sizes, is_undone)]))
        elif op.name in ("add", "add_any", "sub") and not any(size.low == size.high for size in sizes):
            self.note(op, _up_to(max(size.magnitude for size in sizes)))
        elif len(op.outputs) == len(op.inputs) > 1:
            for result, operand in zip(op.outputs, op.inputs):
                if operand in operands:
                    self.join(result, [operand])
        else:
            self.follow(op, operands)

    def _of_function(self, op: Op) -> Interval | None:
        """For an op that always runs in float32."""
        if op.name == "iota" and not jax.export.is_symbolic_dim(count := op.params["shape"][op.params["dimension"]]):
            return Interval(0, count)
        if op.name == "convert_element_type" and is_known(op.inputs[0]):
            return self[op.inputs[0]]
        is_power = op.name == "pow" and not all(map(self._is_fixed, op.inputs))
        if is_power or op.name == "rsqrt" or (op.name == "integer_pow" and op.params["y"] < 0):
            self._reciprocals.update(op.outputs)
            return None
        is_large = self.exceed(_LARGE, op.inputs)
        with np.errstate(all="ignore"):
            if op.name in _FUNCTIONS and all(self._is_fixed(v) and len({*self[v]}) == 1 for v in op.inputs):
                number = float(_FUNCTIONS[op.name](*(self[value].low for value in op.inputs)))
                return Interval(number, number) if abs(number) <= _ENDLESS else None
            if op.name in ("square", "integer_pow") and (is_large or self._is_fixed(op.inputs[0])):
                return _up_to(float(np.power(self[op.inputs[0]].magnitude, float(op.params.get("y", 2)))))
        if op.name in _SUMS and is_large and not jax.export.is_symbolic_dim(n := _terms(op)):
            return _up_to(self[op.inputs[0]].magnitude * n)
        return None

    def _of_product(self, op: Op) -> Interval:
        factors = products.factors(op)
        if not self.exceed(_LARGE, factors) or len(_floats(factors)) < len(factors):
            return UNKNOWN
        gains = sorted(self._gain(value, _summed_axes(op, i)) for i, value in enumerate(factors))
        return _up_to(max(gains[-1] * gains[-2], 1))

    def _gain(self, factor: Value, axes: Sequence[int]) -> float:
        """By how much a factor that is summed over `axes` multiplies the other."""
        size, terms = self[factor], math.prod(factor.aval.shape[axis] for axis in axes)
        if not is_known(factor) or not factor.aval.size:
            least = 0 if jax.export.is_symbolic_dim(terms) else terms * max(size.low, -size.high)
            return max(size.magnitude, least)
        size, weights = self._constants[factor], _sizes(factor)
        most = weights.sum(tuple(axes)).max()
        if size.low >= 0 or size.high <= 0 or weights.mean() > _LARGE:
            return most
        # Terms of both signs mostly cancel. He's weights, which keep the size of their input, have a norm of 1.4.
        norm = math.sqrt(terms * np.square(weights).mean())
        return min(norm, max(norm / 2, 1))


def _up_to(magnitude: float) -> Interval:
    return Interval(-magnitude, magnitude)


def _sizes(constant: Value) -> np.ndarray:
    return np.abs(np.nan_to_num(np.asarray(constant.constant, np.float64), posinf=0, neginf=0))


def _terms(op: Op) -> Any:
    """How many values each result of a sum adds up, at most."""
    axes = op.params.get("axes", [op.params.get("axis")])
    return math.prod(op.params.get("window_dimensions") or [op.inputs[0].aval.shape[axis] for axis in axes])


def _floats(values: Sequence[Value]) -> list[Value]:
    return [value for value in values if isinstance(value.aval, jax.core.ShapedArray) and value.dtype == jnp.float32]


def _summed_axes(op: Op, index: int) -> Sequence[int]:
    """Those of a matrix or a filter. Nothing is said of a convolution's other operands."""
    if op.name == "dot_general":
        return op.params["dimension_numbers"][0][index]
    if index not in products.FILTER_OPERANDS.get(op.name, ()):
        return ()
    if "spec" not in op.params:
        return op.params["dimension_numbers"].rhs_spec[1:]
    spec = op.params["spec"]
    out, inputs, *taps = spec.layout.w
    return [out if op.name == "jconv_input_grad" and spec.groups == 1 else inputs, *taps]
