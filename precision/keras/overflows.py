"""The optimiser skips a step that overflows, but its NaN would stay for good in the state that the model wrote."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from jconv.ir import calls
from jconv.ir.program import Program, Value

# An infinity that is meant to go into one of these, as a mask's does into a softmax, is not meant to come out.
_ENDING = {"exp", "exp2", "expm1", "logistic", "tanh", "erf", "dot_general", "conv_general_dilated"}

Guard = Callable[[Any], Any] | None  # Which elements of a variable's new value are taken. Without one, all are.


def guards(model: Any, old: Sequence[Any], new: Sequence[Any], trace: Callable[[], Any]) -> list[Guard]:
    """One for each non-trainable variable. `trace` gives a jaxpr of the call that made `new` of `old`."""
    variables = model.non_trainable_variables
    written = [jnp.issubdtype(after.dtype, jnp.floating) and after is not before for before, after in zip(old, new)]
    norms = (layer for layer in model._flatten_layers() if isinstance(layer, keras.layers.BatchNormalization))
    statistics = {id(variable) for norm in norms for variable in norm.non_trainable_variables}
    meant = [False] * len(new)
    if any(is_written and id(variable) not in statistics for variable, is_written in zip(variables, written)):
        meant = _written_infinities(Program.from_jaxpr(trace()))
    return [(_is_number if may else jnp.isfinite) if is_written else None for is_written, may in zip(written, meant)]


def guarded(guards: Sequence[Guard], old: Sequence[Any], new: Sequence[Any]) -> list[Any]:
    return [
        jnp.where(guard(after), after, before) if guard else after for guard, before, after in zip(guards, old, new)
    ]


def guarded_compute_loss(model: Any, trainable: Any, others: Any, *args: Any, **kwargs: Any) -> Any:
    """The model's `stateless_compute_loss`, which sees an overflow in the outputs that it is given."""
    others = list(map(keras.ops.convert_to_tensor, others))
    leaves, tree = jax.tree.flatten(((trainable, others, *args), kwargs))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if calls.is_array(leaf)}

    def run(arrays: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(tree, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
        return type(model).stateless_compute_loss(model, *args, **kwargs)

    _, (_, new, _) = result = run(arrays)
    found = guards(model, others, new, lambda: jax.make_jaxpr(lambda arrays: run(arrays)[1][1])(arrays))
    if not any(found):
        return result
    loss, (trainable, new, metrics) = run(arrays)  # Any tensor that the model now keeps is of that other trace.
    return loss, (trainable, guarded(found, others, new), metrics)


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
