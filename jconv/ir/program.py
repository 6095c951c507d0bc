"""A jaxpr as a flat list of operations, each of which knows where the user wrote it.

`jit` is inlined, so that an analysis sees through `jnp.where` and its like. JAX shares one jaxpr between equal
calls; here every call has values and ops of its own, which can therefore key a dict.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core, source_info_util

from jconv import compat
from jconv.ir import call_primitives, custom_rules, source


@dataclasses.dataclass(eq=False)
class Value:
    """An array in a program. `constant` holds it if it is a literal, or was closed over (perhaps as a tracer)."""

    aval: Any
    constant: Any = None

    @property
    def dtype(self) -> Any:
        """A token has none, and gets `void`."""
        return getattr(self.aval, "dtype", np.dtype("void"))


@dataclasses.dataclass(eq=False)
class Op:
    """One equation. `parent` is the equation that encloses it, be that an inlined `jit`."""

    eqn: core.JaxprEqn
    inputs: list[Value]
    parent: Op | None = None
    inlined: bool = False
    outputs: list[Value] = dataclasses.field(default_factory=list)
    bodies: tuple[Body, ...] = ()
    rule: custom_rules.Traced | None = None  # A custom derivative's, if it was traced ahead of its use.

    @functools.cached_property
    def name(self) -> str:
        """Its primitive's. Where JAX has an old and a new form of something, both have the old one's name."""
        return compat.name(self.eqn)

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    @functools.cached_property
    def own_frames(self) -> tuple[source.Frame, ...]:
        return source.frames(self.eqn.source_info.traceback)

    @functools.cached_property
    def frames(self) -> tuple[source.Frame, ...]:
        """The calls that led here, innermost first."""
        return self.own_frames + (self.parent.frames if self.parent else ())

    @functools.cached_property
    def source(self) -> str:
        """`file:line` in the user's code; in a library's, for a model that is made of stock layers alone."""
        return source.users_line(self.frames)

    @functools.cached_property
    def name_stack(self) -> Any:
        """JAX's stack of name scopes and transformations, from the outermost program on."""
        own = self.eqn.source_info.name_stack
        return self.parent.name_stack + own if self.parent else own

    @functools.cached_property
    def scopes(self) -> tuple[str, ...]:
        return source.scopes(self.name_stack)

    @functools.cached_property
    def is_backward(self) -> bool:
        """Whether reverse-mode differentiation made this op."""
        return "transpose(" in str(self.name_stack.extend(""))

    def bind(self, args: Sequence[Any], **changes: Any) -> Sequence[Any]:
        """Runs the op on `args`, as it was but for `changes` to its parameters."""
        primitive, changes = self.eqn.primitive, compat.retyped(self.eqn, args) | changes
        results = primitive.bind(*args, **primitive.get_bind_params({**self.params, **changes}))
        return results if primitive.multiple_results else [results]

    def trace(self, f: Callable[..., Any], *avals: Any) -> tuple[Program, Any]:
        """`f` as a program inside this op, and the types of its results."""
        with source_info_util.reset_name_stack():
            jaxpr, shapes = jax.make_jaxpr(f, return_shape=True)(*avals)
        return Program.from_jaxpr(jaxpr, self), shapes

    @functools.cached_property
    def hidden(self) -> tuple[Op, ...]:
        """The ops in the programs that this op holds, if it cannot be entered, as a kernel cannot."""
        jaxprs = () if self.bodies else (*core.jaxprs_in_params(self.params), compat.expansion(self.eqn))
        ops = (op for jaxpr in jaxprs if jaxpr for op in Program.from_jaxpr(jaxpr, self).walk())
        return tuple(inner for op in ops for inner in (op, *op.hidden))

    def walk(self) -> Iterator[Op]:
        """This op, then all the ops inside it."""
        yield self
        for body in self.bodies:
            yield from body.program.walk()


class Body(NamedTuple):
    """A program inside an op. Its inputs are the op's inputs at `operands`; for a `scan`, slices of some."""

    program: Program
    operands: Sequence[int]


@dataclasses.dataclass(eq=False)
class Program:
    inputs: list[Value]
    ops: list[Op]
    outputs: list[Value]

    @classmethod
    def from_jaxpr(cls, jaxpr: Any, parent: Op | None = None) -> Program:
        inputs = [Value(var.aval) for var in compat.open_jaxpr(jaxpr)[0].invars]
        ops: list[Op] = []
        return cls(inputs, ops, _append(jaxpr, inputs, parent, ops))

    def producers(self) -> dict[Value, Op]:
        return {value: op for op in self.ops for value in op.outputs}

    def substituted(self, new: Mapping[Value, Value]) -> Program:
        """A copy whose ops read and write other values."""
        swap = lambda values: [new.get(value, value) for value in values]
        ops = [dataclasses.replace(op, inputs=swap(op.inputs), outputs=swap(op.outputs)) for op in self.ops]
        return Program(swap(self.inputs), ops, swap(self.outputs))

    def walk(self) -> Iterator[Op]:
        """Every op in order, those inside control flow included, but not those of kernels or derivative rules."""
        for op in self.ops:
            yield from op.walk()


def carries(op: Op) -> range:
    """Which of a loop's inputs it carries. They come out again as its first outputs."""
    return call_primitives.TABLE[op.name].carries(op) if op.bodies else range(0)


def _append(closed: Any, inputs: list[Value], parent: Op | None, ops: list[Op]) -> list[Value]:
    """Appends a jaxpr's equations to `ops`, and returns its outputs."""
    jaxpr, consts = compat.open_jaxpr(closed)
    values = dict(zip(jaxpr.invars, inputs))
    values.update((var, Value(var.aval, const)) for var, const in zip(jaxpr.constvars, consts))

    def read(atom: Any) -> Value:
        return Value(atom.aval, atom.val) if isinstance(atom, core.Literal) else values[atom]

    for eqn in jaxpr.eqns:
        op = Op(eqn, [read(atom) for atom in eqn.invars], parent)
        call = call_primitives.TABLE.get(op.name)
        bodies = call.bodies(op) if call else ()
        if call and bodies and call.only_calls(op):
            op.inlined = True
            op.outputs = _append(bodies[0][0], op.inputs, op, ops)
        else:
            op.outputs = [Value(var.aval) for var in eqn.outvars]
            op.bodies = tuple(Body(Program.from_jaxpr(inner, op), operands) for inner, operands in bodies)
            ops.append(op)
        values.update(zip(eqn.outvars, op.outputs))
    return [read(atom) for atom in jaxpr.outvars]
