"""A program that is being rewritten: who makes and who reads each value, and in which dtype."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jconv import primitives
from jconv.formulas import Formula
from jconv.ir import elementwise, spellings
from jconv.ir.program import Op, Program, Value
from jconv.rounding import FULL_PRECISION_SCOPE

VIEWS = ("reshape", "squeeze", "broadcast_in_dim", "copy")

# Ops whose operands and results are arrays in memory, because XLA fuses nothing into them.
OPAQUE = frozenset(
    ["conv_general_dilated", "dot_general", "pallas_call", "scan", "while", "cond", "fused"]
    + [primitive.name for primitive in (*primitives.PRIMITIVES.values(), *primitives.COMPOSITES)]
)


@dataclasses.dataclass(eq=False)
class Fused(Op):
    """Stands for several ops, and has `eqn`'s source. Its results are in their stored dtypes.

    It takes operands in any dtype. An elementwise one has `eqn`'s name, so that other passes know it for cheap.
    It holds the results of the `unrounded` ops in float32, whatever their dtypes.
    """

    compute: Callable[[dict[Value, Any]], Sequence[Any]] = dataclasses.field(kw_only=True)
    is_elementwise: bool = dataclasses.field(default=False, kw_only=True)
    unrounded: Collection[Op] = dataclasses.field(default=(), kw_only=True)

    @property
    def name(self) -> str:
        return super().name if self.is_elementwise else "fused"

    def bind(self, args: Sequence[Any], **changes: Any) -> Sequence[Any]:
        return self.compute(dict(zip(self.inputs, args)))


class Rewrite(NamedTuple):
    """`op` in place of the ops that it `replaces`. It runs after all of `after`; its results' readers wait."""

    op: Fused
    replaces: Collection[Op]
    after: Collection[Op]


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


class Graph:
    def __init__(self, program: Program, dtypes: Dtypes) -> None:
        self.dtypes, self.returned, self.producers = dtypes, set(program.outputs), program.producers()
        self.users: dict[Value, list[Op]] = collections.defaultdict(list)
        self.formulas: dict[frozenset[Op], Formula | None] = {}  # Of the runs that `traced` has tried.
        self._original, self._order = program, {op: (i, 0) for i, op in enumerate(program.ops)}
        for op in program.ops:
            self._link(op)

    def __contains__(self, op: Op) -> bool:
        return op in self._order

    @property
    def ops(self) -> list[Op]:
        return sorted(self._order, key=self._order.__getitem__)

    def position(self, op: Op) -> tuple[int, int]:
        return self._order[op]

    def apply(self, rewrite: Rewrite) -> None:
        position, turn = max(self._order[op] for op in rewrite.after)
        for op in rewrite.replaces:
            del self._order[op]
            for value in dict.fromkeys(op.inputs):
                self.users[value].remove(op)
        self._order[rewrite.op] = position, turn + 1
        early = self._early_readers(rewrite.op.outputs, position)
        turn = max([turn + 1, *(self._order[op][1] for op in early)])
        self._order.update((op, (position, turn + i)) for i, op in enumerate(early, 1))
        self.producers.update(dict.fromkeys(rewrite.op.outputs, rewrite.op))
        self._link(rewrite.op)

    def can_apply(self, rewrite: Rewrite) -> bool:
        """Whether the ops that read its results too early can wait: it needs none of them, and none has an effect."""
        position, _ = max(self._order[op] for op in rewrite.after)
        early = self._early_readers(rewrite.op.outputs, position, rewrite.replaces)
        made = {value for op in (rewrite.op, *early) for value in op.outputs}
        return made.isdisjoint(rewrite.op.inputs) and not any(op.eqn.effects for op in early)

    def opening(self, call: Op) -> tuple[Graph, list[Op]]:
        """A graph to match in, in which copies of the ops that `call` holds stand in its place, and those copies."""
        body = call.bodies[0].program
        ops = body.substituted(dict(zip([*body.inputs, *body.outputs], [*call.inputs, *call.outputs]))).ops
        opened = copy.copy(self)
        opened.producers = self.producers | {value: op for op in ops for value in op.outputs}
        opened._order = self._order | dict.fromkeys(ops, self._order[call])
        opened.users = self.users.copy()
        for value in (value for op in ops for value in op.inputs):
            opened.users[value] = [user for user in self.users.get(value, ()) if user is not call]
        for op in ops:
            opened._link(op)
        return opened, ops

    def program(self) -> Program:
        """Without the ops that had users at first and have none now, such as the squares that moments summed."""
        if not any(isinstance(op, Fused) for op in self._order):
            return self._original
        was_read = {value for op in self._original.ops for value in op.inputs}
        read, kept = set(self.returned), []
        for op in reversed(self.ops):
            if op.eqn.effects or op.bodies or was_read.isdisjoint(op.outputs) or not read.isdisjoint(op.outputs):
                read.update(op.inputs)
                kept.append(op)
        return Program(self._original.inputs, kept[::-1], self._original.outputs)

    @functools.cached_property
    def activations(self) -> dict[Value, list[tuple[spellings.Match, Value]]]:
        """Each activation of the original program, with its result, under both its source and its result."""
        found, producers = collections.defaultdict(list), self._original.producers()
        for result in producers:
            if match := spellings.ending_at(result, producers):
                found[match.source].append((match, result))
                found[result].append((match, result))
        return found

    @functools.cached_property
    def constants(self) -> set[Value]:
        return elementwise.constants(self._original.ops)

    def only_feeds(self, value: Value, ops: frozenset[Op]) -> bool:
        return value not in self.returned and ops.issuperset(self.users[value])

    def is_free(self, op: Op) -> bool:
        """Whether a pattern may take `op`."""
        return op in self and not isinstance(op, Fused) and not self.dtypes.is_pinned(op)

    def readers(self, value: Value) -> Iterator[tuple[Op, int] | None]:
        """Each op that reads `value` as it is or reshaped, with the operand's index. None is the program's caller."""
        waiting = [value]
        while waiting:
            value = waiting.pop()
            yield from [None] * (value in self.returned)
            for op in self.users[value]:
                if op.name in VIEWS:
                    waiting += op.outputs
                else:
                    yield from ((op, i) for i, operand in enumerate(op.inputs) if operand is value)

    def before_widening(self, value: Value) -> Value:
        op = self.producers.get(value)
        if op is not None and op.name == "convert_element_type" and holds(value.aval.dtype, op.inputs[0].aval.dtype):
            return op.inputs[0]
        return value

    def _early_readers(self, values: Sequence[Value], position: int, but: Collection[Op] = ()) -> list[Op]:
        """The ops up to `position` that need any of `values`, in order."""
        found, waiting = set[Op](), list(values)
        for value in waiting:
            for op in self.users[value]:
                if op not in found and op not in but and self._order[op][0] <= position:
                    found.add(op)
                    waiting += op.outputs
        return sorted(found, key=self._order.__getitem__)

    def _link(self, op: Op) -> None:
        for value in dict.fromkeys(op.inputs):
            self.users[value].append(op)


def holds(wide: np.dtype, narrow: np.dtype) -> bool:
    """Whether a cast from `narrow` to `wide` is one between floats that rounds nothing."""
    floats = jnp.issubdtype(wide, jnp.floating) and jnp.issubdtype(narrow, jnp.floating)
    return floats and (wide == narrow or wide.itemsize > narrow.itemsize >= 2)


def fits_float32(dtype: np.dtype) -> bool:
    return holds(jnp.dtype(jnp.float32), dtype)


def is_split(value: Value) -> bool:
    """Whether explicit mesh axes split `value`, which a reshape must then be told of."""
    return isinstance(value.aval, jax.core.ShapedArray) and any(value.aval.sharding.spec)
