"""The one jaxpr interpreter: it runs a program op by op, each through its rule or else as it was.

It binds primitives under whatever transformation is active, so a rewritten function composes with `jit`, `grad`
and `vmap` like any other.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
from jax.extend import source_info_util

from jconv import promotion
from jconv.ir import call_primitives, spellings
from jconv.ir.program import Op, Program, Value

Rule = Callable[[Any, Op, Sequence[Any]], Sequence[Any]]
"""Takes the interpreter, an op and its operands, and returns the op's results."""


class Interpreter:
    """Subclasses fill `rules`, by primitive name. Control flow and custom derivatives are entered for them."""

    rules: ClassVar[Mapping[str, Rule]] = {}

    def run(self, program: Program, args: Sequence[Any]) -> list[Any]:
        arrays = dict(zip(program.inputs, args))

        def read(value: Value) -> Any:
            """A fused op may make a constant anew, to have a say in its gradient."""
            return arrays[value] if value.constant is None else arrays.get(value, value.constant)

        for op in program.ops:
            with located(op):
                arrays.update(zip(op.outputs, self.apply(op, [read(value) for value in op.inputs])))
        return [read(value) for value in program.outputs]

    def apply(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        if op.name in self.rules:
            return self.rules[op.name](self, op, args)
        if op.bodies and (rebuild := call_primitives.TABLE[op.name].rebuild) and self.enters(op):
            return rebuild(self, op, args)
        return op.bind(args)

    def enters(self, op: Op) -> bool:
        """Whether anything inside `op` may need rewriting. A rule of the user's is unseen until it is used."""
        return any(
            inner.name in self.rules
            or (inner.name in call_primitives.WITH_RULES and not spellings.is_better_left(inner))
            for inner in op.walk()
        )

    def rewrite(self, program: Program) -> Program:
        """What `run` does, as a program."""
        return Program.from_jaxpr(
            jax.make_jaxpr(lambda *args: self.run(program, args))(*(v.aval for v in program.inputs))
        )

    def checkpoint_policy(self, policy: Callable[..., Any]) -> Callable[..., Any]:
        """The policy that saves of a rewritten body what `policy` saves of the original."""
        return policy

    def result_dtypes(self, op: Op) -> list[Any]:
        """The dtypes of `op`'s results once rewritten."""
        return [value.dtype for value in op.outputs]

    def run_rule(self, program: Program, args: Sequence[Any], dtypes: Sequence[Any]) -> list[Any]:
        """Runs a program traced from a custom derivative's rule. Results must have `dtypes`, where not None."""
        return self.run(program, args)


@contextlib.contextmanager
def located(op: Op) -> Iterator[None]:
    """Gives what is traced within `op`'s source line, name scope and settings, for errors and later passes."""
    site, names = op, op.eqn.source_info.name_stack
    caller = op.parent
    while caller is not None and caller.inlined:
        names = caller.eqn.source_info.name_stack + names
        if not any(frame.is_user for frame in site.own_frames):
            site = caller
        caller = caller.parent
    names = source_info_util.current_name_stack() + names
    origin = source_info_util.user_context(site.eqn.source_info.traceback, name_stack=names)
    with origin, op.eqn.ctx.manager, promotion.standard():
        yield
