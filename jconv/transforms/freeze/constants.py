"""Computes the part of a program that depends on its constants alone, and runs the rest on the results."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax import lax

from jconv.ir.interpreter import Interpreter
from jconv.ir.program import Body, Op, Program, Value, carries


class Constants:
    """The values of `program` that depend only on its constants, and on the inputs that are `given`."""

    def __init__(self, program: Program, given: Mapping[Value, Any]) -> None:
        self._program, self._given = program, dict(given)
        read = [*program.outputs, *(value for op in program.ops for value in op.inputs)]
        self._given.update((value, value.constant) for value in read if is_concrete(value.constant))
        self.values = set(self._given)
        for op in program.ops:
            if self.values.issuperset(op.inputs) and _can_run_now(op):
                self.values.update(op.outputs)

    @classmethod
    def of_call(cls, program: Program, args: Sequence[Any]) -> "Constants":
        return cls(program, {value: arg for value, arg in zip(program.inputs, args) if is_concrete(arg)})

    def remainder(self) -> tuple[list[Op], list[Value]]:
        """The ops that must run on each call, and what they need to have been computed."""
        ops, frontier = _split(self._program, self.values)
        return ops, [value for value in frontier if value.constant is None and value not in self._program.inputs]

    def compute(self, values: Sequence[Value], then: Callable[[list[Any]], Any] = list) -> Any:
        """`then(arrays of values)`, run now, as one compiled program."""
        ops, sources = needed(self._program.ops, values, self._given)
        # An array that is closed over would be compiled in, and folded by XLA's slow evaluator.
        passed = [value for value in sources if value.aval.shape or value.constant is None]
        fresh = {value: Value(value.aval) for value in passed}
        program = Program(passed, ops, list(values)).substituted(fresh)
        return _run_once(lambda args: then(Interpreter().run(program, args)), [self._given[v] for v in passed])


class ConstantReader(Interpreter):
    """Enters every body but a derivative rule's or a shard's, and lets it see which of its operands are constant."""

    def enters(self, op: Op) -> bool:
        return op.name in ("scan", "while", "cond", "jit")

    def apply(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        if op.name in ("cond", "jit"):  # A loop's rule closes over its constants; these two would trace them.
            bodies = []
            for program, operands in op.bodies:
                known = {v: Value(v.aval, args[i]) for v, i in zip(program.inputs, operands) if is_concrete(args[i])}
                bodies.append(Body(program.substituted(known), operands))
            op = dataclasses.replace(op, bodies=tuple(bodies))
        return super().apply(op, args)


class Precomputer(ConstantReader):
    def run(self, program: Program, args: Sequence[Any]) -> list[Any]:
        constants = Constants.of_call(program, args)
        ops, made = constants.remainder()
        computed = {value: Value(value.aval, a) for value, a in zip(made, constants.compute(made) if made else ())}
        return super().run(Program(program.inputs, ops, program.outputs).substituted(computed), args)

    def apply(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        return super().apply(*_hoisted(op, args)) if op.name == "scan" else super().apply(op, args)


@contextlib.contextmanager
def ahead_of_time() -> Iterator[None]:
    """Computes at once, unseen by JAX's debugging modes: a mask of infinities, or a fold that fails, is no result."""
    # `ensure_compile_time_eval` would reach into a jitted function, and compile each op of known operands on its own.
    with jax.core.eval_context(), jax.debug_nans(False), jax.debug_infs(False), jax.transfer_guard("allow"):
        yield


def untuned_jit(f: Callable[..., Any]) -> Callable[..., Any]:
    """For a program that runs a few times at most. On a GPU, XLA's tuning would be most of the time."""
    return jax.jit(f, compiler_options={"xla_gpu_autotune_level": 0})


def _run_once(f: Callable[..., Any], *args: Any) -> Any:
    with ahead_of_time():
        return untuned_jit(f)(*args)


def is_concrete(array: Any) -> bool:
    return array is not None and not isinstance(array, jax.core.Tracer | jax.Ref)


def needed(ops: Sequence[Op], results: Iterable[Value], known: Collection[Value]) -> tuple[list[Op], list[Value]]:
    """The ops that give `results` from `known` values, and those of the known values that they read."""
    wanted, kept = dict.fromkeys(results), []
    for op in reversed(ops):
        if any(value in wanted and value not in known for value in op.outputs):
            wanted.update(dict.fromkeys(op.inputs))
            kept.append(op)
    return kept[::-1], [value for value in wanted if value in known]


def _split(program: Program, constant: Collection[Value]) -> tuple[list[Op], list[Value]]:
    """The ops that must run on each call, and the constant values that they read. A broadcast is cheaper redone."""
    wanted, kept = dict.fromkeys(program.outputs), []
    for op in reversed(program.ops):
        is_read = any(value in wanted for value in op.outputs)
        if op.eqn.effects or (is_read and (op.outputs[0] not in constant or spreads(op))):
            wanted.update(dict.fromkeys(op.inputs))
            kept.append(op)
    redone = {value for op in kept for value in op.outputs}
    return kept[::-1], [value for value in wanted if value in constant and value not in redone]


def _hoisted(op: Op, args: Sequence[Any]) -> tuple[Op, list[Any]]:
    """A `scan` over stacked weights, as one over what its body computes from them."""
    body, carried = op.bodies[0].program, carries(op)
    fixed = {value: arg for value, arg in zip(body.inputs[: carried.start], args) if is_concrete(arg)}
    stacks = {value: arg for value, arg in zip(body.inputs[carried.stop :], args[carried.stop :]) if is_concrete(arg)}
    varying = Constants(body, fixed | stacks).values - Constants(body, fixed).values
    ops, frontier = _split(body, varying)
    if set(frontier) <= set(stacks):
        return op, list(args)
    step = Program([*fixed, *stacks], needed(body.ops, frontier, [*fixed, *stacks])[0], frontier)
    over_steps = lambda fixed, stacks: lax.map(lambda slices: Interpreter().run(step, [*fixed, *slices]), stacks)
    results = _run_once(over_steps, list(fixed.values()), list(stacks.values()))
    operands = [arg for value, arg in zip(body.inputs, args) if value not in stacks] + results
    rest = Program([value for value in body.inputs if value not in stacks] + frontier, ops, body.outputs)
    return dataclasses.replace(op, bodies=(Body(rest, range(len(operands))),)), operands


def spreads(op: Op) -> bool:
    return op.name == "broadcast_in_dim" and op.outputs[0].aval.size != op.inputs[0].aval.size


def _can_run_now(op: Op) -> bool:
    """Whether `op` needs nothing but its operands: no effect, no named axis, no size that is known only later."""
    for inner in op.walk():
        axes = inner.params.get("axes") or ()
        if inner.eqn.effects or "axis_name" in inner.params or any(isinstance(axis, str) for axis in axes):
            return False
        shapes = (getattr(value.aval, "shape", None) for value in inner.outputs)
        if inner.name == "dim_as_value" or any(s is None or any(map(jax.export.is_symbolic_dim, s)) for s in shapes):
            return False
    return True
