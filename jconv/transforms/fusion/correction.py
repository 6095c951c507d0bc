"""Where a kernel reads a half array and statistics of it, their share of its gradient is kept: see `jconv.dither`.

The array is made anew twice. The ops that lead to the statistics read one copy, and the kernel and all after it the
other. No spelling of a statistic needs a case, but the value then has several makers, so no pattern may follow.
"""

import jax.numpy as jnp

from jconv.ir.program import Op, Program, Value
from jconv.primitives import dithered
from jconv.transforms.fusion.graph import Dtypes, Fused


def kept(program: Program, dtypes: Dtypes) -> Program:
    ops = list[Op]()
    for op in program.ops:
        if isinstance(op, Fused) and not op.is_elementwise and dtypes.stored(x := op.inputs[0]).itemsize == 2:
            first = _first_reader(ops, x, {value for value in op.inputs if _is_smaller(value, x)})
            if first is not None:
                fork, rejoin = _forked(op, x, Value(x.aval.update(dtype=dtypes.stored(x))))
                ops[first:] = [fork, *ops[first:], rejoin]
        ops.append(op)
    return Program(program.inputs, ops, program.outputs) if len(ops) > len(program.ops) else program


def _is_smaller(value: Value, x: Value) -> bool:
    is_broadcast = any(own == 1 and whole != 1 for own, whole in zip(value.aval.shape, x.aval.shape))
    return is_broadcast or value.aval.ndim < x.aval.ndim


def _first_reader(ops: list[Op], x: Value, wanted: set[Value]) -> int | None:
    """The place of the first op since `x` was made that reads it, and leads to one of `wanted`."""
    first = None
    for place in reversed(range(len(ops))):
        if x in ops[place].outputs:
            break
        if not wanted.isdisjoint(ops[place].outputs):
            wanted.update(ops[place].inputs)
            first = place if x in ops[place].inputs else first
    return first


def _forked(reader: Op, x: Value, spare: Value) -> tuple[Fused, Fused]:
    """Between these two ops, `x` is the statistics' copy, and the reader's waits in `spare`."""
    fork = lambda arrays: dithered.forked(jnp.asarray(arrays[x], spare.dtype))
    return (
        Fused(reader.eqn, [x], reader.parent, outputs=[spare, x], compute=fork),
        Fused(reader.eqn, [spare], reader.parent, outputs=[x], compute=lambda arrays: [arrays[spare]]),
    )
