"""Splits a call into its arrays, which are traced, and the rest, which is not.

Equinox modules and flags such as `train=True` then pass through. Flax NNX objects are mutable, and a trace would
silently lose their updates: their state goes in as arrays, and what changed comes out as further results.
`keras_state` does the same for Keras's.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jconv import errors
from jconv.ir import keras_state


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | jax.Ref | core.Token)


def path_name(path: Sequence[Any]) -> str:
    """A pytree key path as `params/Dense_0/kernel`."""
    return jax.tree_util.keystr(tuple(path), simple=True, separator="/")


def positions(argnums: Any, count: int, too_few: str) -> tuple[int, ...]:
    """`argnums` as indices from the start of `count` arguments. `too_few` ends the error for one that is missing."""
    given = argnums if isinstance(argnums, Sequence) else [argnums]
    if not all(isinstance(position, int | np.integer) for position in given):
        raise TypeError(
            f"argnums takes an int or a tuple of ints, but is {argnums!r}; to differentiate part of a model, "
            "split it off and pass it as an argument of its own"
        )
    if not all(-count <= position < count for position in given):
        raise TypeError(f"argnums={argnums}, but {too_few}")
    return tuple(int(position) % count for position in given)


class _Hole:
    """Stands for an array. Unlike an instance, a class is still itself once pickled."""


@jax.tree_util.register_static
class Skeleton:
    """A pytree without its arrays. It can key a cache: one with an unhashable leaf equals only itself."""

    def __init__(self, tree: Any) -> None:
        self._treedef: Any
        leaves, self._treedef = jax.tree.flatten(tree)
        self._leaves = tuple(_Hole if is_array(leaf) else leaf for leaf in leaves)
        # 1, 1.0 and True are equal, but do not trace alike.
        self._key: Any = (self._treedef, self._leaves, tuple(map(type, self._leaves)))
        self.unhashable: list[Any] = []
        if not _is_hashable(self._key):
            self.unhashable = [part for part in (*self._leaves, self._treedef) if not _is_hashable(part)]
            self._key = object()

    def fill(self, arrays: Iterable[Any]) -> Any:
        remaining = iter(arrays)
        return jax.tree.unflatten(self._treedef, [next(remaining) if x is _Hole else x for x in self._leaves])

    def changed_since(self, earlier: Skeleton) -> list[Any]:
        """The leaves that differ from those of an `earlier` skeleton, if it has the same structure."""
        pairs = zip(self._leaves, earlier._leaves) if self._treedef == earlier._treedef else ()
        return [new for new, old in pairs if new is not old and new is not _Hole and old is not _Hole and new != old]

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Skeleton) and self._key == other._key


class Result(NamedTuple):
    """What a call gave: `skeleton.fill(arrays)` is its output, then what it changed of NNX's state and of Keras's."""

    arrays: list[Any]
    skeleton: Skeleton


class Argument(NamedTuple):
    """One array among the arguments."""

    path: str  # Starts with the argument's name.
    position: int | None  # Which positional argument holds it.
    is_state: bool  # Whether it is an NNX or a Keras variable that is not trained.


@dataclasses.dataclass(frozen=True)
class _Slot:
    """Stands for an NNX object."""

    index: int


class Call:
    """`f(*args, **kwargs)`, not yet made. `f` counts as an argument, since a module that is called holds arrays."""

    def __init__(self, f: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._f = f
        self._objects: list[Any] = []
        self._holders: list[Any] = []  # Of Keras variables.
        self._scopes: list[tuple[Any, list[Any]]] = []  # Of Linen modules, each with the variables that it had.
        self._tree = jax.tree.map(self._take_object, (_opened(f), tuple(args), dict(kwargs)), is_leaf=_is_nnx)
        self._state: Any
        graph, self._state = _nnx().split(self._objects) if self._objects else (None, None)
        self._keras = keras_state.State.of(self._holders, self._tree) if self._holders else None
        whole = (self._tree, self._state, graph, self._keras)
        self.arrays = [leaf for leaf in jax.tree.leaves(whole) if is_array(leaf)]
        self.skeleton = Skeleton(whole)

    @property
    def has_modules(self) -> bool:
        """Whether there are NNX objects in it."""
        return bool(self._objects)

    def _take_object(self, leaf: Any) -> Any:
        if scope := _linen_scope(leaf):
            self._scopes.append((scope, jax.tree.leaves(scope.mutable_variables())))
        if _is_nnx(leaf):
            self._objects.append(leaf)
            return _Slot(len(self._objects) - 1)
        if keras_state.holds_variables(leaf):
            self._holders.append(leaf)
            return keras_state.Slot(len(self._holders) - 1)
        return leaf

    def finish(self, result: Result) -> Any:
        """Writes the result's updates to the caller's NNX and Keras objects, and returns its output."""
        for scope, before in self._scopes:
            if list(map(id, before)) != list(map(id, jax.tree.leaves(scope.mutable_variables()))):
                raise TypeError(
                    "a Flax Linen module wrote variables inside the wrapped function, which they cannot leave; "
                    "wrap model.apply or the loss instead, and use full_precision for parts of the model"
                )
        output, updates, changes = result.skeleton.fill(result.arrays)
        if updates:
            _nnx().update(self._objects, updates)
        if self._keras:
            self._keras.update(output, changes)
        return output

    def warn_of_hidden_arrays(self) -> None:
        """An argument that equals only itself is traced once, so arrays that are later put in it go unseen."""
        for leaf in jax.tree.leaves(self._tree[1:]):
            is_opaque = type(leaf).__hash__ is object.__hash__ and not is_array(leaf)
            if is_opaque and _holds_arrays(getattr(leaf, "__dict__", None), depth=4):
                errors.warn(
                    f"the {type(leaf).__name__} among the arguments is no pytree, so its arrays are read once, as "
                    "constants; if they change, register it as a pytree or pass them as arguments"
                )

    def leaves(self) -> list[Argument]:
        """Describes each of `arrays`."""
        found, slots, holders = [], {}, {}
        names = _positional_names(self._f, len(self._tree[1]))
        for (part, *path), leaf in jax.tree.leaves_with_path(self._tree):
            position = path[0].idx if part.idx == 1 else None
            head = [] if position is None else [names[position]]
            described = Argument("/".join(filter(None, [*head, path_name(path[len(head) :])])), position, False)
            if isinstance(leaf, _Slot):
                slots[leaf.index] = described
            elif isinstance(leaf, keras_state.Slot):  # A Keras variable has a path of its own.
                holders[leaf.index] = described._replace(path=described.path.partition("/")[0] if part.idx else "")
            elif is_array(leaf):
                found.append(described)
        for (slot, *path), variable in jax.tree.leaves_with_path(self._state, is_leaf=_is_nnx):
            owner = slots[slot.key]
            name = "/".join(filter(None, [owner.path, path_name(path)]))
            described = Argument(name, owner.position, not isinstance(variable, _nnx().Param))
            found += [described for leaf in jax.tree.leaves(variable) if is_array(leaf)]
        if self._keras:
            for variable, holder, name in self._keras.objects.held:
                owner = holders[holder]
                found.append(Argument(f"{owner.path}/{name}".lstrip("/"), owner.position, not variable.trainable))
            found += [Argument("mask", None, True)] * len(jax.tree.leaves(self._keras.masks))
        return found


def invoke(skeleton: Skeleton, arrays: Sequence[Any]) -> Result:
    """Makes a `Call` with other arrays, on copies of its NNX objects."""
    tree, state, graph, keras = skeleton.fill(arrays)
    objects = _nnx().merge(graph, state, copy=True) if graph is not None else []

    def call(tree: Any) -> Any:
        f, args, kwargs = jax.tree.map(lambda leaf: objects[leaf.index] if isinstance(leaf, _Slot) else leaf, tree)
        return f(*args, **kwargs)

    output, changes = keras.run(call, tree) if keras else (call(tree), {})
    whole: Any = (output, _changes(state, objects) if graph is not None else {}, changes)
    return Result([leaf for leaf in jax.tree.leaves(whole) if is_array(leaf)], Skeleton(whole))


def _changes(before: Any, objects: list[Any]) -> Any:
    nnx = _nnx()
    old = {path: list(map(id, jax.tree.leaves(variable))) for path, variable in nnx.to_flat_state(before)}
    after = nnx.to_flat_state(nnx.state(objects))
    return nnx.from_flat_state([(p, new) for p, new in after if old.get(p) != list(map(id, jax.tree.leaves(new)))])


def without_round_trips(call: Skeleton, result: Skeleton, sources: Sequence[int | None]) -> tuple[list[int], Skeleton]:
    """The result's arrays that matter, by index, and its skeleton without the others.

    `nnx.jit` and `nnx.remat` hand back every variable, changed or not. `sources` says which of the call's arrays
    each of the result's is, if any.
    """
    output, updates, changes = result.fill(map(np.int64, itertools.count()))
    if not updates:
        return list(range(len(sources))), result
    nnx, state = _nnx(), call.fill(map(np.int64, itertools.count()))[1]
    old = {path: jax.tree.leaves(variable) for path, variable in nnx.to_flat_state(state)}
    traced = lambda variable: [sources[leaf] if is_array(leaf) else None for leaf in jax.tree.leaves(variable)]
    updates = nnx.from_flat_state([(p, v) for p, v in nnx.to_flat_state(updates) if old.get(p) != traced(v)])
    whole = (output, updates, changes)
    return [int(leaf) for leaf in jax.tree.leaves(whole) if is_array(leaf)], Skeleton(whole)


def _opened(f: Any) -> Any:
    """`f` as a pytree that shows the arguments that are bound to it."""
    if type(f) is functools.partial:
        return _Bound(_opened(f.func), f.args, f.keywords)
    if (inspect.ismethod(f) and _is_nnx(f.__self__)) or keras_state.is_stateful_method(f):
        return _Bound(f.__func__, (f.__self__,), {})
    # `functools.wraps` copies the mark to others' wrappers. Those may cache a trace, as `jax.checkpoint` does.
    inner = vars(f).get("_rewrites") if inspect.isfunction(f) else None
    if inner is None or inner is not getattr(f, "__wrapped__", None):
        return f
    holders = list(filter(keras_state.holds_variables, jax.tree.leaves(_opened(inner))))
    return _Wrapping(f, holders) if holders else f


class _Wrapping(NamedTuple):
    """Such as `autocast(model)`. It finds the model's variables in the scope of the call around it."""

    f: Any
    holders: list[Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.f(*args, **kwargs)


class _Bound(NamedTuple):
    f: Any
    args: tuple[Any, ...]
    keywords: dict[str, Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.f(*self.args, *args, **{**self.keywords, **kwargs})


def _positional_names(f: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(f).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[i] if i < len(names) else f"arg{i}" for i in range(count)]


def _nnx() -> Any:
    """Flax NNX, if the user has imported it."""
    return sys.modules.get("flax.nnx")


def _linen_scope(leaf: Any) -> Any:
    """What holds the variables of a Flax Linen module, or of a method's module, that is being applied."""
    linen, owner = sys.modules.get("flax.linen"), leaf.__self__ if inspect.ismethod(leaf) else leaf
    return owner.scope.root if linen and isinstance(owner, linen.Module) and owner.scope else None


def _holds_arrays(container: Any, depth: int) -> bool:
    """A glance at the first few items, since an object may hold anything."""
    if not depth or not isinstance(container, dict | list | tuple):
        return is_array(container)
    items = container.values() if isinstance(container, dict) else container
    return any(_holds_arrays(item, depth - 1) for item in itertools.islice(items, 16))


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _is_nnx(leaf: Any) -> bool:
    nnx = _nnx()
    return nnx is not None and isinstance(leaf, nnx.Pytree | nnx.Variable)
