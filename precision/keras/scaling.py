"""Loss scaling by Keras's own `LossScaleOptimizer`, and a check that the training step takes its part in that.

What is added to the wrapper is added to the instance, so its class, its config and its variables stay Keras's own.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import keras
from keras.optimizers import LossScaleOptimizer

from jconv import errors
from jconv.ir import keras_state, retracing

_OURS: weakref.WeakSet[Any] = weakref.WeakSet()
_FLOOR, _LONG_RUN = 2.0**-24, 8  # As in `LossScale`.


def wrap_optimizer(model: Any) -> None:
    optimizer = getattr(model, "optimizer", None)
    if not isinstance(optimizer, keras.Optimizer):
        return
    if not isinstance(wrapper := optimizer, LossScaleOptimizer):
        wrapper = LossScaleOptimizer(optimizer, name="loss_scale_optimizer")
        if optimizer.built:
            wrapper.build(model.trainable_variables)
        _OURS.add(wrapper)
        _set_optimizer(model, wrapper)
    elif wrapper.built:
        count, scale = wrapper.step_counter, wrapper.dynamic_scale
        if scale._value is not None and _has_collapsed(count.numpy(), scale.numpy()):  # `fit` empties them as it runs.
            count.assign(0)
            scale.assign(wrapper.initial_scale)
    _adopt(wrapper)


def unwrap_optimizer(model: Any) -> None:
    """Undoes `wrap_optimizer`. A wrapper of the user's, or of Keras's, stays."""
    if getattr(model, "optimizer", None) in _OURS:
        _set_optimizer(model, model.optimizer.inner_optimizer)


def _set_optimizer(model: Any, optimizer: Any) -> None:
    model.optimizer = optimizer
    if hasattr(model, "_compile_config"):  # Loading compiles from this, and must find the variables that were saved.
        model._compile_config.config["optimizer"] = optimizer


def _adopt(wrapper: Any) -> None:
    if "exclude_from_weight_decay" not in vars(wrapper):
        vars(wrapper).update(_watched(wrapper, "the training loop", set(), may_scale_by_hand=True))
        vars(wrapper)["exclude_from_weight_decay"] = wrapper.inner_optimizer.exclude_from_weight_decay


def _watched(wrapper: Any, owner: str, used: set[str], may_scale_by_hand: bool = False) -> dict[str, Any]:
    """The wrapper's methods, for `owner`. It divides the gradients by its scale, whether or not the loss was
    multiplied. `used` holds the names that were called in any step so far: a part that is jitted runs only once."""
    methods = {"scale_loss": _scale_loss, "stateless_apply": _stateless_apply, "apply": type(wrapper).apply}

    def watching(name: str, *args: Any, **kwargs: Any) -> Any:
        used.add(name)
        if "scale_loss" not in used:
            fix = "Call the optimiser's scale_loss(loss) under a StatelessScope of its variables, or use bfloat16"
            if not may_scale_by_hand:
                raise ValueError(f"{owner} does not scale its loss, so its gradients would be far too small. {fix}")
            errors.warn(f"Unless {owner} scales its loss by hand, its gradients are far too small. {fix}")
        return methods[name](wrapper, *args, **kwargs)

    return {name: functools.partial(watching, name) for name in methods}


def _scale_loss(wrapper: Any, loss: Any) -> Any:
    if wrapper.built and keras_state.value_in_scope(wrapper.dynamic_scale) is None:
        fault = "scale_loss is called outside a StatelessScope of the optimiser's variables"
        fix = "call it under keras.StatelessScope(list(zip(optimizer.variables, optimizer_variables)))"
        if wrapper.dynamic_scale._value is None:
            raise ValueError(f"{fault}, which hold no values during fit; {fix}")
        if retracing.is_being_staged():
            errors.warn(f"{fault}, so jit fixes the loss's scale, while the gradients' moves on; {fix}")
    return type(wrapper).scale_loss(wrapper, loss)


def _has_collapsed(count: Any, scale: Any) -> Any:
    return (count <= -_LONG_RUN) | (scale <= _FLOOR)


def _stateless_apply(wrapper: Any, optimizer_variables: Any, grads: Any, trainable_variables: Any) -> Any:
    """Keras's, with a floor under the scale, and a quick way back up from a long run of skipped steps.

    A further variable would not load in plain Keras. So its count of finite steps also counts skipped ones, below zero.
    """
    own = functools.partial(type(wrapper).stateless_apply, wrapper)
    if not wrapper.built:
        return own(optimizer_variables, grads, trainable_variables)  # It has an error for this.
    ids, values = list(map(id, wrapper.variables)), list(optimizer_variables)
    i, j = ids.index(id(wrapper.step_counter)), ids.index(id(wrapper.dynamic_scale))
    floor = min(_FLOOR, wrapper.initial_scale)
    count, scale = keras.ops.convert_to_tensor(values[i]), keras.ops.maximum(values[j], floor)
    values[i], values[j] = jnp.maximum(count, 0), scale
    weights, new = own(values, grads, trainable_variables)
    climbs = (_has_collapsed(count, scale) | (new[j] > scale)) & (new[j] < wrapper.initial_scale)
    due = int(min(wrapper.dynamic_growth_steps, jnp.iinfo(count.dtype).max)) - 1  # A finite step then doubles it.
    streak = jnp.where(climbs, due, new[i])
    new[i], new[j] = jnp.where(new[j] < scale, jnp.minimum(count, 0) - 1, streak), jnp.maximum(new[j], floor)
    return weights, new


def checked_train_step(model: Any) -> Callable[..., Any]:
    """The model's step, any part of which may be the user's. That it scales its loss does not excuse a loop outside."""
    owner = f"{type(model).__name__}.train_step"
    used: set[str] = set()

    def train_step(*args: Any, **kwargs: Any) -> Any:
        optimizer = model.optimizer
        wrappers = [each for each in vars(model).values() if isinstance(each, LossScaleOptimizer)]
        for wrapper in wrappers:  # Such as a GAN's, which `wrap_optimizer` has not seen.
            vars(wrapper).setdefault("stateless_apply", functools.partial(_stateless_apply, wrapper))
        attributes, watched = (vars(optimizer), _watched(optimizer, owner, used)) if optimizer in wrappers else ({}, {})
        outside = {name: getattr(optimizer, name) for name in watched}
        attributes.update(watched)
        try:
            result = type(model).train_step(model, *args, **kwargs)
        finally:
            attributes.update(outside)
        if watched and not used and len(wrappers) == 1:
            errors.warn(
                f"{owner} does not use self.optimizer, so nothing scales its loss, and small gradients vanish in "
                "float16; wrap its own optimisers in keras.optimizers.LossScaleOptimizer, or use bfloat16"
            )
        return result

    return train_step
