"""The optimiser skips a step that overflows, but its NaN would stay for good in the state that the model wrote."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from jconv.ir import calls, keras_state
from jconv.ir.program import Program, Value

# An infinity that is meant to go into one of these, as a mask's does into a softmax, is not meant to come out.
_ENDING = {"exp", "exp2", "expm1", "logistic", "tanh", "erf", "dot_general", "conv_general_dilated"}

Guard = Callable[[Any], Any] | None  # Which elements of a variable's new value are taken. Without one, all are.


def guards(model: Any, new: list[Any], again: Callable[[], list[Any]]) -> list[Guard]:
    """One for each non-trainable variable. It runs in the trace of the call that gave `new`, which `again` repeats."""
    variables = model.non_trainable_variables
    written = [_is_written(value, keras_state.value_in_scope(variable)) for variable, value in zip(variables, new)]
    norms = (layer for layer in model._flatten_layers() if isinstance(layer, keras.layers.BatchNormalization))
    statistics = {id(variable) for norm in norms for variable in norm.non_trainable_variables}
    meant = [False] * len(new)
    if any(is_written and id(variable) not in statistics for variable, is_written in zip(variables, written)):
        meant = _written_infinities(Program.from_jaxpr(jax.make_jaxpr(again)()))
    return [(_is_number if may else jnp.isfinite) if is_written else None for is_written, may in zip(written, meant)]


def guarded_compute_loss(
    model: Any,
    trainable_variables: Any,
    non_trainable_variables: Any,
    metrics_variables: Any,
    x: Any = None,
    y: Any = None,
    y_pred: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The model's `stateless_compute_loss`. It runs in float32, so an overflow shows in `y_pred` or in the loss.

    That code is not traced to see which infinities it means: it often has side effects, and may be run eagerly.
    """
    old = list(map(keras.ops.convert_to_tensor, non_trainable_variables))
    loss, (trainable, new, metrics) = type(model).stateless_compute_loss(
        model, trainable_variables, old, metrics_variables, x, y, y_pred, *args, **kwargs
    )
    if written := [i for i, value in enumerate(new) if _is_written(value, old[i])]:
        seen = filter(calls.is_array, jax.tree.leaves((y_pred, loss)))
        is_clean = jnp.array([jnp.isfinite(array).all() for array in seen]).all()
        for i in written:
            new[i] = jnp.where(jnp.where(is_clean, _is_number(new[i]), jnp.isfinite(new[i])), new[i], old[i])
    return loss, (trainable, new, metrics)


def _is_written(new: Any, old: Any) -> bool:
    """Only floats count, since nothing else can hold an overflow."""
    return new is not old and jnp.issubdtype(new.dtype, jnp.floating)


def _is_number(value: Any) -> Any:
    return ~jnp.isnan(value)


def _written_infinities(program: Program) -> list[bool]:
    """Which outputs can get an infinity that the code spells out, as where it resets a running maximum."""
    found: set[Value] = set()

    def is_infinite(value: Value) -> bool:
        if value.constant is None or isinstance(value.constant, jax.core.Tracer):
            return value in found
        return jnp.issubdtype(value.dtype, jnp.floating) and bool(np.isinf(value.constant).any())

    for op in program.ops:
        inside = any(any(_written_infinities(body.program)) for body in op.bodies)
        if op.name not in _ENDING and (inside or any(map(is_infinite, op.inputs))):
            found.update(value for value in op.outputs if jnp.issubdtype(value.dtype, jnp.floating))
    return list(map(is_infinite, program.outputs))
