"""Reads a program as chains of steps, each of which treats all the elements of a channel alike."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jconv.ir import spellings
from jconv.ir.program import Op, Program, Value
from jconv.rounding import FULL_PRECISION_SCOPE

VIEWS = ("reshape", "squeeze", "broadcast_in_dim", "copy")
_ARITHMETIC = ("add", "sub", "mul", "div")


class Dtypes:
    """The dtypes in which a program will run: as it was traced. `autocast` has a subclass."""

    def stored(self, value: Value) -> np.dtype:
        return value.aval.dtype

    def read(self, op: Op, index: int) -> np.dtype:
        """The dtype in which `op` takes an operand."""
        return op.inputs[index].aval.dtype

    def computed(self, op: Op, traced: np.dtype) -> np.dtype:
        """The compute dtype of a convolution that was traced with this one."""
        return traced

    def is_pinned(self, op: Op) -> bool:
        return FULL_PRECISION_SCOPE in op.scopes


class Channels(NamedTuple):
    """A channel axis, told by what no reshape of the other axes changes."""

    extent: Any
    stride: Any

    @classmethod
    def of(cls, shape: Sequence[Any], axis: int) -> Channels:
        return cls(shape[axis], math.prod(shape[axis + 1 :]))

    def axis(self, value: Value) -> int | None:
        shape = value.aval.shape
        return next((axis for axis in range(len(shape)) if Channels.of(shape, axis) == self), None)


class Step(NamedTuple):
    """`result` from `source`. `name` is an op's or an activation's, and `operand` is the op's other one."""

    kind: Literal["view", "cast", "affine", "residual", "activation"]
    name: str
    source: Value
    result: Value
    ops: frozenset[Op]
    operand: Value | None = None


class Graph:
    """Who makes and who reads each value of one program. Steps avoid the ops that are `taken`."""

    def __init__(self, program: Program, dtypes: Dtypes) -> None:
        self.dtypes, self.returned = dtypes, set(program.outputs)
        self.producers = program.producers()
        self.users: dict[Value, list[Op]] = collections.defaultdict(list)
        for op in program.ops:
            for value in dict.fromkeys(op.inputs):
                self.users[value].append(op)
        self.taken: set[Op] = set()
        self._activations = {
            value: Step("activation", match.name, match.source, value, match.ops)
            for value in self.producers
            if (match := spellings.ending_at(value, self.producers)) and self._is_closed(match.ops, value)
        }
        self._activations_of: dict[Value, list[Step]] = collections.defaultdict(list)
        for step in self._activations.values():
            self._activations_of[step.source].append(step)

    def only_feeds(self, value: Value, ops: frozenset[Op]) -> bool:
        return value not in self.returned and ops.issuperset(self.users[value])

    def before(self, op: Op, value: Value, channels: Channels) -> Iterator[Step]:
        """The steps that lead to `op`'s operand `value`, last first, as long as nothing else reads their results."""
        readers = frozenset([op])
        while value in self.producers and self.only_feeds(value, readers):
            producer = self.producers[value]
            steps = [self._activations.get(value), *(self.step(producer, v, channels) for v in producer.inputs)]
            if (step := next((step for step in steps if step and self.is_free(step)), None)) is None:
                return
            yield step
            value, readers = step.source, step.ops

    def after(self, value: Value, channels: Channels) -> Iterator[Step]:
        """The steps that follow `value`, as long as nothing else reads their sources."""
        while self.users[value]:
            steps = [*self._activations_of[value], self.step(self.users[value][0], value, channels)]
            fits = (step for step in steps if step and self.is_free(step) and self.only_feeds(value, step.ops))
            if (step := next(fits, None)) is None:
                return
            yield step
            value = step.result

    def step(self, op: Op, source: Value, channels: Channels) -> Step | None:
        """`op` as a step from one of its operands."""
        if op.name not in (*VIEWS, *_ARITHMETIC, "convert_element_type"):
            return None
        (result,), ops = op.outputs, frozenset([op])
        floats = all(jnp.issubdtype(value.aval.dtype, jnp.floating) for value in (source, result))
        axis = channels.axis(result)
        if not floats or axis is None or channels.axis(source) is None or source.aval.size != result.aval.size:
            return None
        if op.name in VIEWS:
            moves = op.params.get("dimensions") if op.name == "reshape" else op.params.get("broadcast_dimensions")
            plain = list(moves or ()) == sorted(moves or ()) and not is_split(source) and not is_split(result)
            return Step("view", op.name, source, result, ops) if plain else None
        if source.aval.sharding != result.aval.sharding:
            return None
        if op.name == "convert_element_type":
            return Step("cast", op.name, source, result, ops)
        is_first = op.inputs[0] is source
        other = op.inputs[is_first]
        if other is source or source.aval.dtype != result.aval.dtype:
            return None
        if (operand := self._per_channel(other, axis)) is not None and (is_first or op.name != "div"):
            return Step("affine", op.name if is_first or op.name != "sub" else "rsub", source, result, ops, operand)
        if op.name == "add" and other.aval.shape == result.aval.shape and other.aval.sharding == result.aval.sharding:
            return Step("residual", op.name, source, result, ops, self.before_widening(other))
        return None

    def _per_channel(self, value: Value, axis: int) -> Value | None:
        """`value`, or what it is a broadcast of, if that has one number or one for each channel."""
        if all(extent == 1 for i, extent in enumerate(value.aval.shape) if i != axis):
            return None if is_split(value) else value
        op = self.producers.get(value)
        if op is None or op.name != "broadcast_in_dim":
            return None
        axes = list(op.params["broadcast_dimensions"])
        return self._per_channel(op.inputs[0], axes.index(axis) if axis in axes else -1)

    def before_widening(self, value: Value) -> Value:
        op = self.producers.get(value)
        if op is not None and op.name == "convert_element_type" and holds(value.aval.dtype, op.inputs[0].aval.dtype):
            return op.inputs[0]
        return value

    def _is_closed(self, ops: frozenset[Op], result: Value) -> bool:
        return all(value is result or self.only_feeds(value, ops) for op in ops for value in op.outputs)

    def is_free(self, step: Step) -> bool:
        return self.taken.isdisjoint(step.ops) and not any(map(self.dtypes.is_pinned, step.ops))


def holds(wide: np.dtype, narrow: np.dtype) -> bool:
    """Whether a cast from `narrow` to `wide` is one between floats that rounds nothing."""
    floats = jnp.issubdtype(wide, jnp.floating) and jnp.issubdtype(narrow, jnp.floating)
    return floats and (wide == narrow or wide.itemsize > narrow.itemsize >= 2)


def fits_float32(dtype: np.dtype) -> bool:
    return holds(jnp.dtype(jnp.float32), dtype)


def operands_of(steps: Sequence[Step]) -> list[Value]:
    return [step.operand for step in steps if step.operand is not None]


def scale_and_bias(steps: Sequence[Step], arrays: dict[Value, Any], channels: int) -> tuple[Any, Any]:
    """The affine steps among `steps` as one `x * scale + bias`: float32 `(channels,)`, or None where there is none."""
    scale = bias = None
    for step in steps:
        if step.kind != "affine" or step.operand is None:
            continue
        term = jnp.broadcast_to(jnp.asarray(arrays[step.operand], jnp.float32).reshape(-1), (channels,))
        if step.name in ("mul", "div"):
            apply = jax.lax.mul if step.name == "mul" else jax.lax.div
            scale = apply(jnp.ones_like(term) if scale is None else scale, term)
            bias = None if bias is None else apply(bias, term)
        elif step.name == "rsub":
            scale, bias = -(jnp.ones_like(term) if scale is None else scale), term if bias is None else term - bias
        else:
            term = term if step.name == "add" else -term
            bias = term if bias is None else bias + term
    return scale, bias


def is_split(value: Value) -> bool:
    """Whether explicit mesh axes split `value`, which a reshape must then be told of."""
    return any(value.aval.sharding.spec)
