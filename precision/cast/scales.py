"""Follows large constants into products and out of them, which round their operands and results whatever came before.

It differs from `magnitudes` in leaving out what would grow with a network's depth alone. A sum is as large as its
largest term, ordinary weights keep the size of what they multiply, and a norm undoes any scale.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jconv.ir.program import Op, Program, Value
from jconv.transforms import products
from precision.cast.magnitudes import UNKNOWN, Interval, Magnitudes, is_known, result_of

_LARGE = 16  # Weights, and the gains of activations, are smaller.
_ENDLESS = 1e38  # Such a constant stands for infinity, as in `nan_to_num`, and half has that too.


class Scales(Magnitudes):
    """The size that constants give to each float32 value of a program, through the ops that it is told to follow."""

    def __init__(self, program: Program, constants: Magnitudes, is_followed: Callable[[Op], bool]) -> None:
        super().__init__()
        self._constants, self._is_followed = constants, is_followed
        self._reciprocals: set[Value] = set()  # Each has a factor that may be one over a norm.
        self._visit(program)

    def __getitem__(self, value: Value) -> Interval:
        found = self._constants[value] if is_known(value) else super().__getitem__(value)
        return UNKNOWN if is_known(value) and found.magnitude > _ENDLESS else found

    def exceed(self, limit: float, values: Sequence[Value]) -> bool:
        return any(self[value].magnitude > limit for value in _floats(values))

    def _visit(self, program: Program) -> None:
        for op in program.ops:
            if op.bodies:
                self._enter(op)
            elif op.name in products.PRODUCTS:
                self.note(op, self._of_product(op))
            elif op.name in ("rsqrt", "pow", "integer_pow"):
                self._reciprocals.update(op.outputs)
            elif op.name == "convert_element_type" and is_known(op.inputs[0]) and _floats(op.outputs):
                self.note(op, self[op.inputs[0]])
            elif self._is_followed(op) and _floats(op.inputs):
                self._follow(op, _floats(op.inputs))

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
        is_number = [size.low == size.high for size in sizes]
        if not self._reciprocals.isdisjoint(operands):
            self._reciprocals.update(op.outputs)
        if op.name == "div" and not is_number[1]:
            self._reciprocals.update(op.outputs)
        elif op.name == "mul":
            is_undone = [b in self._reciprocals and not fixed for b, fixed in zip(operands[::-1], is_number)]
            self.note(op, result_of(op, [UNKNOWN if undone else size for size, undone in zip(sizes, is_undone)]))
        elif op.name in ("add", "add_any", "sub") and not all(is_number):
            largest = max(size.magnitude for size in sizes)
            self.note(op, Interval(-largest, largest))
        elif len(op.outputs) == len(op.inputs) > 1:
            for result, operand in zip(op.outputs, op.inputs):
                if operand in operands:
                    self.join(result, [operand])
        else:
            self.follow(op, operands)

    def _of_product(self, op: Op) -> Interval:
        factors = products.factors(op)
        if not self.exceed(_LARGE, factors) or len(_floats(factors)) < len(factors):
            return UNKNOWN
        gains = sorted(self._gain(value, _summed_axes(op, i)) for i, value in enumerate(factors))
        size = max(gains[-1] * gains[-2], 1)
        return Interval(-size, size)

    def _gain(self, factor: Value, axes: Sequence[int]) -> float:
        """By how much a factor that is summed over `axes` multiplies the other."""
        size, terms = self[factor], math.prod(factor.aval.shape[axis] for axis in axes)
        if not is_known(factor) or not factor.aval.size:
            least = 0 if jax.export.is_symbolic_dim(terms) else terms * max(size.low, -size.high)
            return max(size.magnitude, least)
        weights = np.abs(np.nan_to_num(np.asarray(factor.constant), posinf=0, neginf=0), dtype=np.float64)
        most = weights.sum(tuple(axes)).max()
        if size.low >= 0 or size.high <= 0 or weights.mean() > _LARGE:
            return most
        # Terms of both signs mostly cancel. He's weights, which keep the size of their input, have a norm of 1.4.
        return min(most, max(math.sqrt(terms * np.square(weights).mean()) / 2, 1))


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
