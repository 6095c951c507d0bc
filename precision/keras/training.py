"""Puts a model's `fit`, `evaluate` and `predict` under `autocast`.

All three reach the model through its `stateless_call`, as a `train_step` of the user's does. So that is the method
that is replaced, on the instance: the class, the config and the saved file stay Keras's own.
"""

import functools
import inspect
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import keras
from jax.typing import DTypeLike

from jconv import errors
from jconv.ir import keras_state, retracing
from precision.cast import autocast as casting
from precision.keras import attributes, overflows, scaling
from precision.policy import Policy, resolve

M = TypeVar("M")


def autocast(model: M, policy: Policy | None = None, *, dtype: DTypeLike | None = None) -> M:
    """Makes `model.fit`, `evaluate` and `predict` run under `precision.autocast`. Changes `model`, and returns it.

    The model may be compiled before or after. For float16, its optimiser is wrapped in Keras's `LossScaleOptimizer`.
    The weights, the outputs and the loss keep their dtypes. A saved model is plain Keras: call this again on loading.

    Args:
      model: a `keras.Model`, on the JAX back end.
      policy: which ops run in half; by default `Policy()`.
      dtype: float16 or bfloat16, in place of the policy's. With neither, that of the model's own mixed dtype policy,
        and otherwise float16.

    Examples:
      >>> import keras
      >>> model = precision.keras.autocast(keras.Sequential([keras.Input((8,)), keras.layers.Dense(2)]))
      >>> model.compile("adam", "mse")
      >>> type(model.optimizer).__name__
      'LossScaleOptimizer'
    """
    check_model(model)
    _install(model, resolve(policy, own_dtype(model) if policy is None and dtype is None else dtype))
    return model


def check_model(model: Any) -> None:
    keras_state.check_back_end()
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"model must be a keras.Model, but is a {type(model).__name__}; "
            "for a function or a single layer, use precision.autocast and precision.verify"
        )


def policy_of(model: Any) -> Policy | None:
    """The policy that `autocast` gave to `model`, if it did."""
    call = vars(model).get("stateless_call")
    return call.policy if isinstance(call, _StatelessCall) else None


def own_dtype(model: Any) -> str | None:
    """The half dtype that Keras's dtype policies give to the model or its layers, if there is just one."""
    halves = {layer.compute_dtype for layer in model._flatten_layers()} & {"float16", "bfloat16"}
    return halves.pop() if len(halves) == 1 else None


class _StatelessCall:
    """A model's `stateless_call`, under `autocast`."""

    def __init__(self, model: Any, policy: Policy) -> None:
        self._model, self.policy, self.was_called = model, policy, False
        self._settings: attributes.Settings | None = None  # As the last eager call left them.
        self.forget()

    def forget(self) -> None:
        """Drops the traces, in which the layers' settings are fixed."""
        layer, is_float16 = self._model, self.policy.dtype == jnp.float16

        # The argument's name and the scope are those that `verify` sees, so its pins hold here.
        def call(model: Any, *args: Any, **kwargs: Any) -> Any:
            run = functools.partial(type(layer).stateless_call, layer, *model, *args, **kwargs)
            with jax.named_scope(layer.name):
                results = run()
            tensors = attributes.take_tensors(layer)
            return results, tensors, overflows.guards(layer, results[1], lambda: run()[1]) if is_float16 else None

        self._cast = casting.autocast(call, self.policy)

    def __call__(self, trainable_variables: Any, non_trainable_variables: Any, *args: Any, **kwargs: Any) -> Any:
        self.was_called = True
        is_staged = retracing.is_being_staged()  # Keras caches the step, and traces it again only after a change.
        if is_staged or attributes.Settings(self._model) != self._settings:
            self.forget()
        own = self._model.trainable_variables, self._model.non_trainable_variables
        given = trainable_variables, non_trainable_variables
        if not self._model.built or list(map(len, own)) != list(map(len, given)):
            return type(self._model).stateless_call(self._model, *given, *args, **kwargs)  # It has errors for these.
        with keras.StatelessScope([pair for each in zip(own, given) for pair in zip(*each)]) as scope:
            (outputs, others, *losses), tensors, guards = self._cast(own, *args, **kwargs)
        attributes.put_tensors(self._model, tensors)  # As `compute_loss` may read them.
        self._settings = None if is_staged else attributes.Settings(self._model)
        for i, guard in enumerate(guards or ()):
            if guard:
                others[i] = jnp.where(guard(others[i]), others[i], scope.get_current_value(own[1][i]))
        return outputs, others, *losses


def _install(model: Any, policy: Policy) -> None:
    model.stateless_call = call = _StatelessCall(model, policy)
    model.train_function = model.test_function = model.predict_function = None
    own_compile = type(model).compile.__get__(model)

    @functools.wraps(own_compile)
    def compile(*args: Any, **kwargs: Any) -> Any:
        result = own_compile(*args, **kwargs)
        call.forget()
        given = inspect.signature(own_compile).bind(*args, **kwargs).arguments | kwargs
        if policy.dtype == jnp.float16 and given.get("auto_scale_loss", True):
            scaling.wrap_optimizer(model)
        return result

    checked_step = scaling.checked_train_step(model)

    def train_step(*args: Any, **kwargs: Any) -> Any:
        result = checked_step(*args, **kwargs)
        if not call.was_called:
            errors.warn(
                f"{type(model).__name__}.train_step does not call self.stateless_call, so autocast does not reach it; "
                "call precision.keras.autocast on the models that it does call"
            )
        return result

    model.compile, model.train_step = compile, train_step
    compute_loss = overflows.guarded_compute_loss if policy.dtype == jnp.float16 else type(model).stateless_compute_loss
    model.stateless_compute_loss = functools.partial(compute_loss, model)
    (scaling.wrap_optimizer if policy.dtype == jnp.float16 else scaling.unwrap_optimizer)(model)
