"""Writes fused primitives out as their compositions, for a pass that must see every op."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from jconv import primitives
from jconv.ir.interpreter import Interpreter, Rule
from jconv.ir.program import Op, Program
from jconv.primitives import trio
from jconv.transforms.routing import Router

MEANINGS = primitives.COMPOSITES | trio.MEANINGS


def unfused(program: Program) -> Program:
    """`program` with the same inputs and outputs, and bare passes in place of fused ones."""
    return _Unfuser().rewrite(program) if any(op.name in _Unfuser.rules for op in program.walk()) else program


def _write_out(_: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    return MEANINGS[op.eqn.primitive](*args, **op.params)


class _Unfuser(Router):
    rules: ClassVar[Mapping[str, Rule]] = {
        primitive.name: _write_out for primitive in (*primitives.FUSED, *trio.MEANINGS)
    }
