"""Keeps a function's weights as they were when it was frozen, whenever it has to be traced again.

The weights are the constants of its program. One that has changed since is found by tracing the first call once more.
"""

import collections
import dataclasses
import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jconv.ir.interpreter import Interpreter
from jconv.ir.program import Op, Program, Value
from jconv.transforms.freeze.constants import is_concrete


def snapshot(program: Program) -> list[Any]:
    """Its weights. The owner of a NumPy array may yet write to it, so that is copied."""
    return [np.array(v.constant) if isinstance(v.constant, np.ndarray) else v.constant for v in _constants(program)]


def restored(program: Program, frozen: Sequence[Any], first_call: Callable[[], Program]) -> Program:
    """`program`, reading the `frozen` weights. `first_call` traces again the call that those are from."""
    values, then = _constants(program), list(map(_content, frozen))
    places = collections.defaultdict(list)
    for value in values:
        places[_content(value.constant)].append(value)
    if all(len(places[content]) >= count for content, count in collections.Counter(then).items()):
        return program
    now = [_content(value.constant) for value in _constants(first_call())]
    changed = {new for old, new in zip(then, now) if old != new}
    if len(now) != len(then) or any(len(places[content]) != now.count(content) for content in changed):
        raise ValueError(
            "f has changed since it was frozen, in more than the values of its weights, so it cannot be frozen for "
            "these other arguments; call freeze again, or freeze a function whose closure nothing else writes to"
        )
    for content in changed:
        for value, weight in zip(places[content], (w for w, its in zip(frozen, now) if its == content)):
            value.constant = weight
    return _Rebuilder({v for content in changed for v in places[content]}).rewrite(program) if changed else program


@dataclasses.dataclass
class _Rebuilder(Interpreter):
    """An op that is bound as it was would keep the old constants of its bodies."""

    changed: set[Value]

    def enters(self, op: Op) -> bool:
        return any(not self.changed.isdisjoint(_constants(body.program)) for body in op.bodies)


def _constants(program: Program) -> list[Value]:
    bodies = [program, *(body.program for op in program.walk() for body in op.bodies)]
    read = [*(value for op in program.walk() for value in op.inputs), *(v for body in bodies for v in body.outputs)]
    return [value for value in dict.fromkeys(read) if is_concrete(value.constant)]


def _content(array: Any) -> Hashable:
    if not getattr(array, "is_fully_addressable", True):
        return id(array)
    is_key = isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    array = np.asarray(jax.device_get(jax.random.key_data(array) if is_key else array))
    return array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()
