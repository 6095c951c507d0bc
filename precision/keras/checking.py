"""`verify` and `search` for a Keras model and its compiled loss."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import keras

from precision.cast.autocast import full_precision
from precision.check import search as searching
from precision.check import verify as checking
from precision.check.report import Report
from precision.keras.training import check_model, own_dtype, policy_of
from precision.policy import Policy


def verify(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    training: bool | None = None,
    **verify_keywords: Any,
) -> Report:
    """Checks a model's compiled loss and its gradients on one batch, as `precision.verify` does. No weight changes.

    Args:
      model: a `keras.Model`, with its present weights.
      x: the inputs of one real batch.
      y: its targets. Without them, the model's outputs are checked, and it need not be compiled.
      sample_weight: as for `fit`.
      training: the mode of dropout and batch norms. By default, that of `fit` with `y`, and of `predict` without.
      **verify_keywords: for `precision.verify`. The policy is by default the one that `autocast` gave to the model.

    Examples:
      >>> import keras
      >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="ones", name="head")])
      >>> model.compile("sgd", "mse")
      >>> precision.keras.verify(model, jnp.ones((4, 2)), jnp.zeros((4, 1))).ok
      True
    """
    f, args, keywords = Check.of(model, x, y, sample_weight, training, verify_keywords)
    report = checking.verify(f, *args, **keywords)
    notes = tuple(note.replace("precision.search", "precision.keras.search") for note in report._findings.notes)
    return dataclasses.replace(report, _findings=dataclasses.replace(report._findings, notes=notes))


def search(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    training: bool | None = None,
    **search_keywords: Any,
) -> Policy:
    """A policy for `precision.keras.autocast` under which `precision.keras.verify` passes with the same arguments.

    `search_keywords` are for `precision.search`. The model does not change.

    Examples:
      >>> import keras
      >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="ones")])
      >>> policy = precision.keras.search(model, jnp.ones((4, 2)), progress=False)
      >>> precision.keras.autocast(model, policy) is model
      True
    """
    f, args, keywords = Check.of(model, x, y, sample_weight, training, search_keywords)
    return searching.search(f, *args, **keywords)


class Check(NamedTuple):
    """What `precision.verify`, `search` or `Monitor` is given."""

    f: Callable[..., Any]
    args: tuple[Any, ...]
    keywords: dict[str, Any]

    @classmethod
    def of(
        cls, model: Any, x: Any, y: Any, sample_weight: Any, training: bool | None, keywords: dict[str, Any]
    ) -> "Check":
        check_model(model)
        if y is not None and not model.compiled:
            raise ValueError("y was given, but the model has no loss; compile it first, or leave y out")
        batch = keras.tree.map_structure(_as_tensor, (x,) if y is None else (x, y, sample_weight))
        f = functools.partial(
            _outputs if y is None else _loss, training=y is not None if training is None else training
        )
        # A model and its loss are built by their first call. A regulariser needs its weight in the scope.
        with keras.StatelessScope():
            jax.eval_shape(functools.partial(_outputs, model, **f.keywords), batch[0])
        if y is not None:
            with keras.StatelessScope([(weight, weight) for weight in model.weights], collect_losses=True):
                jax.eval_shape(functools.partial(f, model), *batch)
        keywords = {"argnums": None if y is None or not model.trainable_variables else 0} | keywords
        if keywords.get("policy") is None:
            keywords["policy"] = policy_of(model)
        if keywords["policy"] is None and keywords.get("dtype") is None:
            keywords["dtype"] = own_dtype(model)
        return cls(f, (model, *batch), keywords)


def _outputs(model: Any, x: Any, *, training: bool) -> Any:
    return model(x, training=training)


def _loss(model: Any, x: Any, y: Any, sample_weight: Any, *, training: bool) -> Any:
    """As in `fit`, the loss itself is not cast."""
    return full_precision(model._compute_loss)(x, y, model(x, training=training), sample_weight, training)


def _as_tensor(array: Any) -> Any:
    return None if array is None else keras.ops.convert_to_tensor(array)
