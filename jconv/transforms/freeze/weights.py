"""Keeps a function's weights as they were when it was frozen, whenever it has to be traced again.

The weights are the constants of its program. One that has changed since is found by tracing the first call once more.
"""

import collections
import dataclasses
import functools
import hashlib
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jconv.ir.interpreter import Interpreter
from jconv.ir.program import Op, Program, Value
from jconv.ir.spellings import is_better_left
from jconv.transforms.freeze.constants import ahead_of_time, is_concrete

# These come and go with a mesh, and with weak types.
_INCIDENTAL = ("broadcast_in_dim", "convert_element_type", "pvary", "reshard")


class Snapshot(NamedTuple):
    """What a program does, and a copy of the constant for each read of one."""

    outline: list[Any]
    weights: list[Any]

    @classmethod
    def of(cls, program: Program) -> "Snapshot":
        return cls(_outline(program), _copies(_reads(program)))

    def put_into(self, program: Program) -> Program:
        """The very program that this was taken of, reading the copies."""
        return _reading(program, zip(_reads(program), self.weights))

    def restore(self, program: Program, first: Program) -> Program:
        """`program` with the weights that have changed put back. `first` is this one's call, traced again."""
        content, reads = functools.cache(lambda value: _content(value.constant)), collections.defaultdict(list)
        for read in _reads(program):
            reads[content(read.value)].append(read)
        now, then = [content(read.value) for read in _reads(first)], list(map(_content, self.weights))
        originals = collections.defaultdict(list)
        for new, weight in zip(now, self.weights):
            originals[new].append(weight)
        changed = {new for old, new in zip(then, now) if old != new}
        is_alike = _outline(first) == self.outline and [new[:2] for new in now] == [old[:2] for old in then]
        if not is_alike or any(len(reads[new]) != len(originals[new]) for new in changed):
            raise ValueError(
                "f has changed since it was frozen, in more than the values of its weights, so it cannot be frozen for "
                "these other arguments; call freeze again, or freeze a function whose closure nothing else writes to"
            )
        known = [new for new in reads if new in originals]
        frozen = [pair for new in changed for pair in zip(reads[new], originals[new])]
        frozen += [(read, originals[new][0]) for new in known if new not in changed for read in reads[new]]
        unseen = [read for new in reads if new not in originals for read in reads[new]]
        return _reading(program, [*frozen, *zip(unseen, _copies(unseen))])


class _Read(NamedTuple):
    """An op's operand or a program's result. One array may be read twice where once there were two."""

    values: list[Value]
    position: int

    @property
    def value(self) -> Value:
        return self.values[self.position]


def _reads(program: Program) -> Iterator[_Read]:
    ops = list(_walk(program))
    for values in *(op.inputs for op in ops), program.outputs, *(inner.outputs for op in ops for inner in _inside(op)):
        yield from (_Read(values, i) for i, value in enumerate(values) if is_concrete(value.constant))


def _inside(op: Op) -> list[Program]:
    return [*(body.program for body in op.bodies), *(op.rule.programs if op.rule else ())]


def _walk(program: Program) -> Iterator[Op]:
    """Unlike `Program.walk`, through rules too."""
    for op in program.ops:
        yield op
        for inner in _inside(op):
            yield from _walk(inner)


def _reading(program: Program, weights: Iterable[tuple[_Read, Any]]) -> Program:
    new: dict[Hashable, Value] = {}
    for read, weight in weights:
        aval = read.value.aval
        # A weak scalar came from a Python number, which nothing can write to.
        if aval.shape or not aval.weak_type or _content(weight) != _content(read.value.constant):
            read.values[read.position] = new.setdefault((id(weight), aval), Value(aval, weight))
    rebuilder = _Rebuilder(set(new.values()))
    return rebuilder.rewrite(program) if any(map(rebuilder.enters, program.ops)) else program


@dataclasses.dataclass
class _Rebuilder(Interpreter):
    """An op that is bound as it was would keep the old constants of its bodies, and trace its rule anew."""

    changed: set[Value]

    def enters(self, op: Op) -> bool:
        if is_better_left(op):
            return False
        reads = (read for body in op.bodies for read in _reads(body.program))
        return any(inner.rule for inner in op.walk()) or any(read.value in self.changed for read in reads)


def _copies(reads: Iterable[_Read]) -> list[Any]:
    """One for each array, which a function and its rules may all read."""
    constants = [read.value.constant for read in reads]
    copies = {key: _copy(constant) for key, constant in {id(constant): constant for constant in constants}.items()}
    return [copies[id(constant)] for constant in constants]


def _copy(constant: Any) -> Any:
    """The owner of a NumPy array may yet write to it, and that of JAX's may donate it to a training step."""
    if isinstance(constant, jax.Array):
        with ahead_of_time():
            return jax.device_put(constant, may_alias=False)
    # A plain array: JAX's own subclass does not survive pickling.
    return np.array(constant) if isinstance(constant, np.ndarray) else constant


def _outline(program: Program) -> list[Any]:
    """Its ops, with what cannot be put back: their axes, strides and the like, and the constants inside kernels."""
    outline: list[Any] = []
    for op in _walk(program):
        if op.name not in _INCIDENTAL:
            sealed = [value.constant for inner in op.hidden for value in inner.inputs if is_concrete(value.constant)]
            outline.append((op.name, _numbers(op), list(map(_content, sealed))))
    return outline


def _numbers(op: Op) -> list[str]:
    """As text, in which a NaN equals itself. A call's other parameters only count its operands."""
    is_plain = lambda param: all(isinstance(leaf, int | float | np.number) for leaf in jax.tree.leaves(param))
    keys = [key for key in op.params if not op.bodies or key in ("length", "reverse")]
    return list(map(str, jax.tree.leaves({key: op.params[key] for key in keys if is_plain(op.params[key])})))


def _content(array: Any) -> tuple[Hashable, ...]:
    """Its shape, its dtype, and a digest of the part that this process holds."""
    with ahead_of_time():
        is_key = isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
        array = jax.random.key_data(array) if is_key else array
        is_whole = getattr(array, "is_fully_addressable", True)
        parts = [np.asarray(part) for part in ([array] if is_whole else (s.data for s in array.addressable_shards))]
    return np.shape(array), parts[0].dtype, hashlib.sha256(b"".join(part.tobytes() for part in parts)).digest()
