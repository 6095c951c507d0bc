"""Follows axes by name through the ops that only move them, as `einsum`, `vmap` and broadcasting write many."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jconv.ir.program import Op, Value
from jconv.transforms.fusion.graph import VIEWS, Graph, is_split

Names = tuple[Hashable, ...]
"""One for each axis. An axis of length 1 has None."""


class Named(NamedTuple):
    value: Value
    names: Names

    @classmethod
    def of(cls, value: Value, names: Sequence[Hashable]) -> "Named":
        """A scalar operand takes none of its op's names."""
        return cls(value, tuple(None if n == 1 else name for n, name in zip(value.aval.shape, names)))

    @property
    def long(self) -> Names:
        return tuple(name for name in self.names if name is not None)


def source(graph: Graph, named: Named) -> tuple[Op, Named] | None:
    """The op that made a value by moving, broadcasting or casting another, and that other."""
    op = graph.producers.get(named.value)
    if op is None or not graph.is_free(op) or not op.inputs:
        return None
    x, names = op.inputs[0], named.names
    if op.name == "transpose":
        return op, Named(x, tuple(names[op.params["permutation"].index(i)] for i in range(len(names))))
    if op.name == "broadcast_in_dim":
        return op, Named.of(x, [names[i] for i in op.params["broadcast_dimensions"]])
    return (op, Named(x, _spread(named.long, x))) if _keeps_order(op) else None


def result(op: Op, named: Named) -> Named | None:
    """What `op` makes of a value, if it only moves or casts it."""
    if op.name == "transpose":
        return Named(op.outputs[0], tuple(named.names[i] for i in op.params["permutation"]))
    return Named(op.outputs[0], _spread(named.long, op.outputs[0])) if _keeps_order(op) else None


def arranged(array: Any, names: Names, order: Names) -> jax.Array:
    """`array` with its axes in `order`, and one of length 1 for each name that it lacks."""
    long = [name for name in names if name is not None]
    array = jnp.squeeze(jnp.asarray(array), [i for i, name in enumerate(names) if name is None])
    array = array.transpose([long.index(name) for name in order if name in long])
    return jnp.expand_dims(array, [i for i, name in enumerate(order) if name not in long])


def split_names(named: Named) -> dict[Hashable, Any]:
    """The explicit mesh axes that split each axis."""
    spec = named.value.aval.sharding.spec if is_split(named.value) else ()
    return {name: axes for name, axes in zip(named.names, spec) if axes}


def _keeps_order(op: Op) -> bool:
    if op.name == "convert_element_type":
        return all(jnp.issubdtype(v.dtype, jnp.floating) and v.dtype.itemsize > 1 for v in (*op.inputs, *op.outputs))
    if op.name not in (*VIEWS, "pvary") or (op.name == "reshape" and op.params["dimensions"]):
        return False
    before, after = ([n for n in value.aval.shape if n != 1] for value in (op.inputs[0], op.outputs[0]))
    moves = list(op.params.get("broadcast_dimensions", ()))
    return before == after and moves == sorted(moves)


def _spread(long: Names, value: Value) -> Names:
    names = iter(long)
    return tuple(None if n == 1 else next(names) for n in value.aval.shape)
