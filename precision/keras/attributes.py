"""What a model's layers keep in plain attributes, which a trace does not see."""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import keras
import numpy as np

# Keras changes these as `fit`, `evaluate` and `predict` run.
_BOOKKEEPING = {
    *("_called", "_loss_ids", "_losses", "_losses_override"),
    *("_eval_epoch_iterator", "_jax_state", "_jax_state_synced", "history"),
    *("train_function", "test_function", "predict_function", "stop_training", "stop_evaluating", "stop_predicting"),
}


class Settings:
    """A model's attributes as they are now. Two are equal if no attribute has changed between them."""

    def __init__(self, model: Any) -> None:
        self._leaves = _leaves([(name, value) for _, name, value in _attributes(model)])  # They keep their ids.
        self._key = list(map(_identify, self._leaves))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Settings) and self._key == other._key


def take_tensors(model: Any) -> list[Any]:
    """The tensors of the present trace that the layers hold, as a pytree for `put_tensors` outside it."""
    # JAX has no public way to tell whether a tracer's trace has ended.
    trace = functools.cache(lambda: jax.lax.iota("int32", 1)._trace)  # type: ignore[attr-defined]
    is_tracer = lambda leaf: isinstance(leaf, jax.core.Tracer)
    has_ended = lambda leaf: is_tracer(leaf) and leaf._trace is not trace()  # That of a loop, or of an earlier call.
    kept = []
    for i, name, value in _attributes(model):
        if any(is_tracer(leaf) and not has_ended(leaf) for leaf in _leaves(value)):
            with contextlib.suppress(TypeError):  # A dict whose keys cannot be sorted is no pytree.
                pack = functools.partial(keras.tree.pack_sequence_as, keras.tree.map_structure(lambda _: 0, value))
                kept.append((i, name, pack, [None if has_ended(leaf) else leaf for leaf in keras.tree.flatten(value)]))
    return kept


def put_tensors(model: Any, kept: list[Any]) -> None:
    for i, name, pack, leaves in kept:
        setattr(model._flatten_layers()[i], name, pack(leaves))


def _attributes(model: Any) -> Iterator[tuple[int, str, Any]]:
    for i, layer in enumerate(model._flatten_layers()):
        yield from ((i, name, value) for name, value in vars(layer).items() if name not in _BOOKKEEPING)


def _leaves(value: Any, depth: int = 8) -> list[Any]:
    if isinstance(value, types.SimpleNamespace) or dataclasses.is_dataclass(type(value)):
        value = getattr(value, "__dict__", value)
    if depth and isinstance(value, Mapping | list | tuple | set):
        parts = value.items() if isinstance(value, Mapping) else value
        return [leaf for part in parts for leaf in _leaves(part, depth - 1)]
    return [value]


def _identify(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype, leaf.shape, hash(leaf.tobytes())
    return repr(leaf) if isinstance(leaf, int | float | str) else id(leaf)
