"""Holds a program's near ties as they fell in another run of it.

A corner is an op that chooses: the comparison in a ReLU's derivative, a pooling, an argmax, a floor. When rounding
moves its operand across a tie, gradients and integers jump, however sound the arithmetic. So a run writes the operands
of its corners on a tape. A later run chooses by the tape wherever its own operand lies within a radius of the taped
one. Further off, it chooses for itself, and the harm shows.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jconv.ir import spellings
from jconv.ir.program import Op, Program, Value, carries
from precision.check.lifting import Lifted, is_float, widened

Tape = Sequence[Any]
"""An array for each of `Corners.values`, with a leading axis for each loop and `shard_map` around it."""

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_STEPS = ("floor", "ceil", "round", "convert_element_type")
_RANKINGS = ("sort", "top_k")  # Their values move smoothly; only their indices jump.
_DECIDING_OPERANDS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(_COMPARISONS, (0, 1)),
    **dict.fromkeys((*_STEPS, *_RANKINGS, "sign", "argmax", "argmin"), (0,)),
    **dict.fromkeys(("select_and_scatter_add", "select_and_gather_add"), (1,)),
}
_SAMPLE = 4096


@dataclasses.dataclass(frozen=True)
class _Corner:
    index: int
    operands: Mapping[int, Value]  # By position.
    threshold: float | None  # The constant that the operand is compared with.


class Corners:
    """The corners of a staged program, whose last input is the loss scale.

    Those inside a `while` loop are left out, since a tape needs a length; such a loop has no gradient to disturb.
    """

    def __init__(self, program: Program) -> None:
        self.ops: dict[Op, _Corner] = {}
        self._shapes: dict[Value, tuple[int, ...]] = {}
        self._find(program, (), {program.inputs[-1]})
        self.values = list(self._shapes)

    def blank(self) -> Tape:
        return [np.zeros(shape, _wide(value)) for value, shape in self._shapes.items()]

    def radii(self, radius: float) -> np.ndarray:
        """The same for each corner: 0 holds none, and infinity all."""
        return np.full(len(self.ops), radius, np.float32)

    def explained(self, exact: Tape, rounded: Tape, eps: float) -> np.ndarray:
        """How far rounding may move each corner's operands, given a run in which only products' operands rounded."""
        before, after = (dict(zip(self.values, tape)) for tape in (exact, rounded))
        with np.errstate(invalid="ignore", over="ignore"):
            moves = {value: _largest(np.abs(after[value] - before[value])) for value in self.values}
            radii = []
            for op, corner in self.ops.items():
                operands = corner.operands.values()
                margin = _margin(op, corner, [before[value] for value in operands])
                radius = 3 * sum(moves[value] for value in operands) + 16 * eps * margin
                # A move as large as the usual distance from a tie is no near tie, whatever its cause.
                radii.append(min(radius, 0.5 if _is_step(op) else 8 * margin))
        return np.array(radii, np.float32)

    def _find(self, program: Program, stacked: tuple[int, ...], scaled: set[Value]) -> None:
        """A value in `scaled` depends on the loss scale, which differs between runs."""
        producers = program.producers()
        for op in program.ops:
            is_scaled = not scaled.isdisjoint(op.inputs)
            for body in op.bodies if _is_entered(op) else ():
                reached = (i for i in body.operands if op.inputs[i] in scaled or (is_scaled and i in carries(op)))
                scaled.update(body.program.inputs[list(body.operands).index(i)] for i in reached)
                self._find(body.program, (*stacked, *([op.params["length"]] if op.name == "scan" else [])), scaled)
            if op.name == "shard_map":
                for value in _values_in(op, self._shapes):
                    shards = math.prod(op.params["mesh"].shape[axis] for axis in _split_over(op, value))
                    self._shapes[value] = (*stacked, shards, *self._shapes[value][len(stacked) :])
            if is_scaled:
                scaled.update(op.outputs)
            if (corner := self._corner(op, producers)) and scaled.isdisjoint(corner.operands.values()):
                self.ops[op] = corner
                self._shapes.update((value, (*stacked, *value.aval.shape)) for value in corner.operands.values())

    def _corner(self, op: Op, producers: Mapping[Value, Op]) -> _Corner | None:
        deciding = {i: op.inputs[i] for i in _DECIDING_OPERANDS.get(op.name, ()) if is_float(op.inputs[i].aval)}
        if op.name == "convert_element_type" and jnp.issubdtype(op.outputs[0].aval.dtype, jnp.inexact):
            return None
        numbers = {i: spellings.scalar(value, producers) for i, value in deciding.items()}
        operands = {i: v for i, v in deciding.items() if numbers[i] is None and v.constant is None and v.aval.size}
        threshold = 0.0 if op.name == "sign" else next((x for x in numbers.values() if x is not None), None)
        return _Corner(len(self.ops), operands, threshold) if operands else None


class Holder(Lifted):
    """Runs a program against a tape, and writes a new one."""

    def __init__(self, corners: Corners, tape: Tape, radii: Any) -> None:
        self._corners, self._radii = corners, radii
        self._tape = dict(zip(corners.values, tape))
        self._seen: dict[Value, Any] = {}

    def record(self, program: Program, args: Sequence[Any]) -> tuple[list[Any], Tape]:
        results = self.run(program, args)
        return results, [self._seen[value] for value in self._corners.values]

    def apply(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        if op in self._corners.ops:
            return self._choose(op, list(map(widened, args)))
        if op.bodies and (inside := _values_in(op, self._tape)):
            enter = {"scan": self._scan, "cond": self._cond, "shard_map": self._shard_map}.get(op.name, self._body)
            results, seen = enter(op, list(map(widened, args)), {value: self._tape[value] for value in inside})
            self._seen.update(zip(inside, seen))
            return results
        return super().apply(op, args)

    def _choose(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        corner = self._corners.ops[op]
        self._seen.update((value, args[i]) for i, value in corner.operands.items())
        taped = {i: self._tape[value] for i, value in corner.operands.items()}
        is_near = sum(jnp.abs(args[i] - old) for i, old in taped.items()) < self._radii[corner.index]
        held = super().apply(
            op, [jnp.where(is_near, taped[i], arg) if i in taped else arg for i, arg in enumerate(args)]
        )
        if op.name in _RANKINGS:
            return [super().apply(op, args)[0], *held[1:]]
        return held

    def _body(self, op: Op, args: Sequence[Any], tape: Mapping[Value, Any], index: int = 0) -> Any:
        """The results of one body, and what it saw of the values on `tape`: the old ones for another branch's."""
        outer = self._tape, self._seen
        self._tape, self._seen = dict(tape), {}
        results = self.run(op.bodies[index].program, args)
        seen = [self._seen.get(value, old) for value, old in tape.items()]
        self._tape, self._seen = outer
        return tuple(results), [
            _typed_like(new, value) for new, value in zip(seen, tape)
        ] if op.name == "cond" else seen

    def _scan(self, op: Op, args: Sequence[Any], tape: Mapping[Value, Any]) -> Any:
        carried = carries(op)

        def step(carry: Any, sliced: Any) -> Any:
            results, seen = self._body(op, [*args[: carried.start], *carry, *sliced[0]], dict(zip(tape, sliced[1])))
            return results[: len(carried)], (results[len(carried) :], seen)

        initial, xs = tuple(args[carried.start : carried.stop]), (args[carried.stop :], list(tape.values()))
        final, (ys, seen) = lax.scan(step, initial, xs, length=op.params["length"], reverse=op.params["reverse"])
        return [*final, *ys], seen

    def _cond(self, op: Op, args: Sequence[Any], tape: Mapping[Value, Any]) -> Any:
        branch = lambda index: lambda: self._body(op, args[1:], tape, index)
        return lax.switch(args[0], [branch(index) for index in range(len(op.bodies))])

    def _shard_map(self, op: Op, args: Sequence[Any], tape: Mapping[Value, Any]) -> Any:
        def shard(args: Sequence[Any], shards: Sequence[Any]) -> Any:
            results, seen = self._body(op, args, {value: array[0] for value, array in zip(tape, shards)})
            return results, [array[None] for array in seen]

        params, specs = op.params, [jax.P(_split_over(op, value) or None) for value in tape]
        explicit = set(params["mesh"].explicit_axes)
        shards = [jax.reshard(a, spec) if explicit else a for a, spec in zip(tape.values(), specs)]
        mapped = jax.shard_map(
            shard,
            mesh=params["mesh"],
            in_specs=(tuple(params["in_specs"]), specs),
            out_specs=(tuple(params["out_specs"]), specs),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )
        return mapped(tuple(args), shards)


def _is_entered(op: Op) -> bool:
    if op.name == "cond":
        return op.params.get("branches_platforms") is None
    if len(op.bodies) != 1 or op.name in ("scan", "shard_map"):
        return len(op.bodies) == 1
    program = op.bodies[0].program  # Anything else can be replaced by its body, if that has the same type.
    return [v.aval for v in program.inputs + program.outputs] == [v.aval for v in op.inputs + op.outputs]


def _values_in(op: Op, taped: Iterable[Value]) -> list[Value]:
    read = {value for body in op.bodies for inner in body.program.walk() for value in inner.inputs}
    return [value for value in taped if value in read]


def _split_over(op: Op, value: Value) -> tuple[Any, ...]:
    """The mesh axes of a `shard_map` along which a value inside it differs."""
    axes = [axis for axis in op.params["mesh"].axis_names if axis in op.params["newly_manual_axes"]]
    return tuple(axis for axis in axes if not op.params["check_vma"] or axis in value.aval.manual_axis_type.varying)


def _typed_like(array: Any, value: Value) -> Any:
    """The branches of a `cond` must agree on shardings, and the tape has none of its own."""
    is_sharded = any(value.aval.sharding.spec)
    return array + jnp.zeros(value.aval.shape, array.dtype, out_sharding=value.aval.sharding) if is_sharded else array


def _wide(value: Value) -> np.dtype:
    return np.dtype(np.float32) if value.aval.dtype.itemsize == 2 else value.aval.dtype


def _is_step(op: Op) -> bool:
    return op.name in _STEPS and op.outputs[0].aval.dtype != bool


def _largest(moves: np.ndarray) -> float:
    largest = float(moves.max(initial=0))
    return largest if math.isfinite(largest) else float(moves.max(initial=0, where=np.isfinite(moves)))


def _margin(op: Op, corner: _Corner, operands: Sequence[np.ndarray]) -> float:
    """The usual distance from a tie. It is the lower quartile, which masks and other outliers do not move."""
    if _is_step(op):
        return 1.0
    if len(operands) == 2 and operands[0].ndim == operands[1].ndim:
        operands = np.broadcast_arrays(*operands)
    first, *others = (x.flat[np.random.default_rng(0).integers(x.size, size=_SAMPLE)] for x in operands)
    tie = others[0] if others else first[::-1] if corner.threshold is None else corner.threshold
    distances = np.abs(first - tie)
    distances = distances[np.isfinite(distances) & (distances > 0)]
    return float(np.quantile(distances, 0.25)) if distances.size else 0.0
