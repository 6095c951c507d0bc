"""Runs jconv's fusion pass on a painted program."""

import jax.numpy as jnp
import numpy as np

from jconv.ir.program import Op, Program, Value
from jconv.transforms.fusion import driver
from jconv.transforms.fusion.graph import Dtypes, Fused
from jconv.transforms.fusion.layer import FusedLayer
from precision.cast.painting import Decision, Painting, is_float32


def fused(program: Program, painting: Painting) -> Program:
    """`program` with its patterns fused. The new ops are added to `painting`."""
    result = driver.fuse(program, _Painted(painting))
    for op in result.ops:
        if isinstance(op, Fused):
            # An elementwise op shares the float32 form of an array with the others, so its gradient is rounded once.
            reads = tuple(painting.is_half(value) and not op.is_elementwise for value in op.inputs)
            if isinstance(op, FusedLayer):
                rounds = (is_float32(value) and op.rounds(value, painting.policy.dtype) for value in op.inputs)
                reads = tuple(map(max, reads, rounds))
            painting.choices[op] = Decision("fused", False, reads)
    return result


class _Painted(Dtypes):
    def __init__(self, painting: Painting) -> None:
        self._painting, self._half = painting, jnp.dtype(painting.policy.dtype)

    def stored(self, value: Value) -> np.dtype:
        return self._half if self._painting.is_half(value) else value.aval.dtype

    def read(self, op: Op, index: int) -> np.dtype:
        return self._half if self._painting.choices[op].reads[index] else op.inputs[index].aval.dtype

    def computed(self, op: Op, traced: np.dtype) -> np.dtype:
        return self._half if self._painting.choices[op].half else traced

    def is_pinned(self, op: Op) -> bool:
        return super().is_pinned(op) or any(inner in self._painting.kept for inner in op.walk())
