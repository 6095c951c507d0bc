"""The state that Keras keeps beside a call's arrays: variables, masks and added losses.

A trace would take the variables for constants, and lose the rest. So they go in as further arrays, under a
`StatelessScope`, and what changed comes out as further results. Keras is never imported here.
"""

from __future__ import annotations

import collections
import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax

# These take the variables as arguments. Meanwhile the model's own may have been donated.
_STATELESS = ("stateless_", "compute_loss_and_updates", "train_step", "test_step", "predict_step")


def holds_variables(leaf: Any) -> bool:
    """Whether `leaf` is a Keras variable, layer, model, metric or optimiser."""
    keras = sys.modules.get("keras")
    return hasattr(keras, "StatelessScope") and isinstance(
        leaf,
        (keras.Variable, keras.Layer, keras.Metric, keras.Optimizer),  # type: ignore[union-attr]
    )


def is_stateful_method(f: Any) -> bool:
    return inspect.ismethod(f) and holds_variables(f.__self__) and not f.__name__.startswith(_STATELESS)


def check_back_end() -> None:
    if (name := sys.modules["keras"].backend.backend()) != "jax":
        raise RuntimeError(
            f"jconv needs Keras's JAX back end, but Keras runs on {name!r}; set KERAS_BACKEND=jax before importing it"
        )


@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands for a Keras object. A variable cannot key a cache: it compares like an array."""

    index: int


class Held(NamedTuple):
    """A variable, and the index of the object that it was found in."""

    variable: Any
    holder: int
    name: str


class Objects:
    """The Keras objects of a call. Two are equal if a trace of one serves for the other."""

    def __init__(self, holders: Sequence[Any]) -> None:
        check_back_end()
        self.holders = holders
        # A variable that is found twice belongs to an argument rather than to `f`, which comes first.
        found = {id(variable): (variable, i) for i, each in enumerate(holders) for variable in _variables_of(each)}
        present = [(variable, i) for variable, i in found.values() if _value(variable) is not None]
        names = _distinct(variable.path for variable, _ in present)
        self.held = [Held(variable, i, name) for (variable, i), name in zip(present, names)]
        # Held, so that no later layer gets the id of one that was dropped.
        self._layers = [layer for each in holders for layer in getattr(each, "_flatten_layers", list)()]
        self._key = (
            tuple((id(each), getattr(each, "trainable", None)) for each in (*holders, *self._layers)),
            tuple((id(variable), variable.trainable) for variable, _ in present),
            _inherited_arguments(),
        )

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Objects) and self._key == other._key

    def __repr__(self) -> str:
        return ", ".join(each.name for each in self.holders)


class State(NamedTuple):
    """What goes in. `masks` are by their tensor's index among the leaves of the arguments."""

    objects: Objects
    values: list[Any]
    masks: dict[int, Any]

    @classmethod
    def of(cls, holders: Sequence[Any], arguments: Any) -> State:
        objects = Objects(holders)
        return cls(objects, [_value(each.variable) for each in objects.held], _masks(arguments))

    def run(self, f: Callable[[Any], Any], arguments: Any) -> tuple[Any, dict[str, Any]]:
        """`f(arguments)`, with the objects back in their slots, and what it changed. No variable changes."""
        holders, held = self.objects.holders, self.objects.held
        _attach(self.masks, arguments)
        count = sum(len(_variables_of(each)) for each in holders)
        mapping = [(each.variable, value) for each, value in zip(held, self.values)]
        scope = sys.modules["keras"].StatelessScope(mapping, collect_losses=True).__enter__()
        before = dict(scope.state_mapping)
        try:
            output = f(jax.tree.map(lambda leaf: holders[leaf.index] if isinstance(leaf, Slot) else leaf, arguments))
            losses = {i: found for i, each in enumerate(holders) if (found := _added_losses(each, scope))}
        finally:
            with jax.ensure_compile_time_eval():  # Variables that were made meanwhile get their values here.
                scope.__exit__(None, None, None)
        if sum(len(_variables_of(each)) for each in holders) != count:
            raise TypeError(
                f"{self.objects} made variables inside the wrapped function; build it first, with its build method "
                "or by calling it once"
            )
        if scope.state_mapping.keys() != before.keys():
            raise TypeError(
                "the wrapped function assigns to a Keras variable that it closes over; "
                "pass that variable, or its layer, metric or optimiser, as an argument"
            )
        after = [(each, scope.get_current_value(each.variable)) for each in held]
        changes = {each.name: value for each, value in after if value is not before[id(each.variable)]}
        return output, {"variables": changes, "losses": losses, "masks": _masks(output)}

    def update(self, output: Any, changes: dict[str, Any]) -> None:
        """Does to the caller's objects what `run` kept from them."""
        for each in self.objects.held:
            if each.name in changes["variables"]:
                each.variable.assign(changes["variables"][each.name])
        for i, losses in changes["losses"].items():
            if _call_context() is None:  # As at the start of any outermost call.
                self.objects.holders[i]._clear_losses()
            sys.modules["keras"].Layer.add_loss(self.objects.holders[i], losses)  # A Functional model's own refuses.
        _attach(changes["masks"], output)


def _variables_of(holder: Any) -> list[Any]:
    if isinstance(holder, sys.modules["keras"].Variable):
        return [holder]
    return [*holder.variables, *getattr(holder, "metrics_variables", ())]


def _value(variable: Any) -> Any:
    """`variable.value` would be rounded inside a mixed layer's call, and fails on those that `fit` has emptied."""
    given = value_in_scope(variable)
    return variable._value if given is None else given


def value_in_scope(variable: Any) -> Any:
    """What the innermost `StatelessScope` has for `variable`, or None."""
    scope = _internal("stateless_scope").get_stateless_scope()
    return scope and scope.get_current_value(variable)


def _distinct(names: Iterable[str]) -> Iterable[str]:
    seen: collections.Counter[str] = collections.Counter()
    for name in names:
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name}#{seen[name]}"


def _added_losses(holder: Any, scope: Any) -> list[Any]:
    added = set(map(id, scope.losses))
    return [loss for loss in getattr(holder, "losses", ()) if id(loss) in added] if added else []


def _masks(tree: Any) -> dict[int, Any]:
    masks = enumerate(map(_internal("masking").get_keras_mask, jax.tree.leaves(tree)))
    return {i: mask for i, mask in masks if mask is not None}


def _attach(masks: dict[int, Any], tree: Any) -> None:
    leaves = jax.tree.leaves(tree) if masks else []
    for i, mask in masks.items():
        _internal("masking").set_keras_mask(leaves[i], mask)


def _inherited_arguments() -> tuple[tuple[str, str], ...]:
    """Inside another layer's call, a layer takes `training` from that."""
    given = getattr(_call_context(), "__dict__", {})
    return tuple((name, repr(value)) for name, value in given.items() if name != "entry_layer")


def _call_context() -> Any:
    return _internal("global_state").get_global_attribute("current_call_ctx")


def _internal(module: str) -> Any:
    """Keras has no public names for masks, or for the scopes that are open."""
    return sys.modules[f"keras.src.backend.common.{module}"]
