"""Loss scaling by Keras's own `LossScaleOptimizer`, and a check that the training step takes its part in that."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import keras
from keras.optimizers import LossScaleOptimizer

from jconv import errors

_OURS: weakref.WeakSet[Any] = weakref.WeakSet()
_WATCHED = ("scale_loss", "stateless_apply", "apply")


def wrap_optimizer(model: Any) -> None:
    optimizer = getattr(model, "optimizer", None)
    if not isinstance(optimizer, keras.Optimizer) or isinstance(optimizer, LossScaleOptimizer):
        return
    wrapper = LossScaleOptimizer(optimizer, name="loss_scale_optimizer")
    if optimizer.built:
        wrapper.build(model.trainable_variables)
    _OURS.add(wrapper)
    _set_optimizer(model, wrapper)


def unwrap_optimizer(model: Any) -> None:
    """Undoes `wrap_optimizer`. A wrapper of the user's, or of Keras's, stays."""
    if getattr(model, "optimizer", None) in _OURS:
        _set_optimizer(model, model.optimizer.inner_optimizer)


def _set_optimizer(model: Any, optimizer: Any) -> None:
    model.optimizer = optimizer
    if hasattr(model, "_compile_config"):  # Loading compiles from this, and must find the variables that were saved.
        model._compile_config.config["optimizer"] = optimizer


def checked_train_step(model: Any) -> Callable[..., Any]:
    """The model's step, any part of which may be the user's. The wrapper divides the gradients by its scale, whether
    or not the loss was multiplied."""
    owner = f"{type(model).__name__}.train_step"
    used: set[str] = set()  # In any step so far: a part that is jitted runs only once.

    def watching(optimizer: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        used.add(name)
        if "scale_loss" not in used:
            raise ValueError(
                f"{owner} does not scale its loss, so its gradients would be far too small. Call "
                "self.optimizer.scale_loss(loss) under a StatelessScope of the optimiser's variables, or use bfloat16"
            )
        return getattr(type(optimizer), name)(optimizer, *args, **kwargs)

    def train_step(*args: Any, **kwargs: Any) -> Any:
        optimizer = model.optimizer
        watched = _WATCHED if isinstance(optimizer, LossScaleOptimizer) else ()
        for name in watched:
            vars(optimizer)[name] = functools.partial(watching, optimizer, name)
        try:
            result = type(model).train_step(model, *args, **kwargs)
        finally:
            for name in watched:
                del vars(optimizer)[name]
        if watched and not used and sum(isinstance(each, LossScaleOptimizer) for each in vars(model).values()) == 1:
            errors.warn(
                f"{owner} does not use self.optimizer, so nothing scales its loss, and small gradients vanish in "
                "float16; wrap its own optimisers in keras.optimizers.LossScaleOptimizer, or use bfloat16"
            )
        return result

    return train_step
