"""Undoes what serves only a backward pass: checkpoints, and the places of some casts."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp

from jconv.ir.interpreter import Interpreter, Rule
from jconv.ir.program import Op, Program, Value
from jconv.transforms.freeze.constants import spreads
from jconv.transforms.routing import Router


def _inline(interpreter: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    return interpreter.run(op.bodies[0].program, args)


class Flattener(Router):
    """It routes convolutions too."""

    rules: ClassVar[Mapping[str, Rule]] = {**Router.rules, "remat2": _inline}

    def __init__(self) -> None:
        self._widened: set[Op] = set()

    def run(self, program: Program, args: Sequence[Any]) -> list[Any]:
        producers, ops = program.producers(), []
        for op in program.ops:
            broadcast = producers.get(op.inputs[0]) if op.name == "convert_element_type" else None
            if broadcast and spreads(broadcast):
                cast = Value(broadcast.inputs[0].aval.update(dtype=op.outputs[0].aval.dtype))
                ops.append(dataclasses.replace(op, inputs=broadcast.inputs, outputs=[cast]))
                op = dataclasses.replace(broadcast, inputs=[cast], outputs=op.outputs)
            ops.append(op)
        program = Program(program.inputs, ops, program.outputs)
        self._widened |= _scalings_before_widening(program)
        return super().run(program, args)

    def apply(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        if op in self._widened:
            return op.bind([jnp.asarray(arg, jnp.float32) for arg in args])
        return super().apply(op, args)


def _scalings_before_widening(program: Program) -> set[Op]:
    """The negations and constant factors in half whose results are only cast to float32, as at the start of a GELU.

    XLA would cut the GELU there into two kernels, which make five passes over memory instead of two.
    """
    found, read_in_half = set(), set(program.outputs)
    for op in reversed(program.ops):
        scales = op.name == "neg" or (op.name == "mul" and any(not value.aval.shape for value in op.inputs))
        dtypes = {value.aval.dtype for value in (*op.inputs, *op.outputs)} if scales else set()
        if dtypes in ({jnp.dtype(jnp.float16)}, {jnp.dtype(jnp.bfloat16)}) and op.outputs[0] not in read_in_half:
            found.add(op)
        elif op.name != "convert_element_type" or op.outputs[0].aval.dtype != jnp.float32:
            read_in_half.update(op.inputs)
    return found
