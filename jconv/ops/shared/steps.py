"""Hands the steps around a convolution to the fused primitives, where those take them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jconv import activations, primitives
from jconv.activations import ActivationLike
from jconv.ir import elementwise, misses
from jconv.layout import Role
from jconv.ops.shared import arguments
from jconv.ops.shared.call import ConvCall
from jconv.primitives.requests import takes_steps
from jconv.work import Work


class Prologue(NamedTuple):
    scale: ArrayLike | None = None
    bias: ArrayLike | None = None
    activation: ActivationLike = None


class Epilogue(NamedTuple):
    bias: ArrayLike | None = None
    residual: ArrayLike | None = None
    activation: ActivationLike = None


def forward(call: ConvCall, x: jax.Array, w: jax.Array, before: Prologue, after: Epilogue) -> jax.Array:
    """The forward pass from the user's arrays."""
    prologue, epilogue = _prologue(call, x, before), _epilogue(call, after)
    x = x if prologue else call.prologue(x, *before)
    if not prologue and not epilogue:
        return call.run("forward", x, w, *after)
    x, w = call.enter("x", x).astype(call.spec.compute_dtype), call.enter("w", w)
    (y,) = primitives.convolve_fused(x, w, spec=call.spec, options=call.options, **prologue, **epilogue)
    return call.leave("y", y) if epilogue else call.epilogue("y", call.leave("y", y), *after)


def filter_grad(call: ConvCall, x: jax.Array, dy: jax.Array, before: Prologue) -> jax.Array:
    """The filter gradient from the user's arrays."""
    prologue = _prologue(call, x, before, any_out_dtype=True) if dy.dtype == x.dtype else {}
    if not prologue:
        return call.run("filter_grad", call.prologue(x, *before), dy)
    x, dy = call.enter("x", x), call.enter("y", dy)
    dw = primitives.fused_filter_grad(x, dy, spec=call.spec, out_dtype=call.out_dtype, options=call.options, **prologue)
    return call.leave("w", dw)


def _prologue(call: ConvCall, x: jax.Array, steps: Prologue, any_out_dtype: bool = False) -> dict[str, Any]:
    """As the primitive's keywords; none if it cannot take all of it. XLA fuses that with the cast of a wider `x`."""
    if not _is_fusible(call, "input_bias", x.dtype) or not (any_out_dtype or call.out_dtype == x.dtype):
        return {}
    vectors = {"input_scale": steps.scale, "input_bias": steps.bias}
    return _keywords(call, "x", vectors, "input_activation", steps.activation) or {}


def _epilogue(call: ConvCall, steps: Epilogue) -> dict[str, Any]:
    if not _is_fusible(call, "bias" if steps.residual is None else "residual", call.out_dtype):
        return {}
    keywords = _keywords(call, "y", {"bias": steps.bias}, "activation", steps.activation)
    if keywords is None or steps.residual is None:
        return keywords or {}
    residual = arguments.shaped("residual", steps.residual, call.shape("y"), "the output's")
    return keywords | {"residual": call.enter("y", residual)} if residual.dtype == call.out_dtype else {}


def _is_fusible(call: ConvCall, step: str, dtype: Any) -> bool:
    spec, work = call.spec, Work(call.spec, ("x", "w", step), ("y",))
    return not spec.is_integer and dtype == spec.compute_dtype and takes_steps(work, call.options)


def _keywords(
    call: ConvCall, role: Role, vectors: dict[str, ArrayLike | None], keyword: str, activation: ActivationLike
) -> dict[str, Any] | None:
    """None for an activation that no kernel takes, or a term with more than a value for each channel."""
    keywords: dict[str, Any] = {}
    if activation is not None:
        keywords[keyword] = _name_or_formula(call, role, keyword, activation)
        if keywords[keyword] is None:
            return None
    for name, vector in vectors.items():
        if vector is not None:
            placed = call.place(role, name, arguments.array(name, vector))
            if placed.shape != call.packing.per_channel_shape(role, call.channels(role)):
                return None
            keywords[name] = jnp.ravel(placed).astype(call.spec.sum_dtype)
    return keywords


def _name_or_formula(call: ConvCall, role: Role, keyword: str, activation: ActivationLike) -> str | None:
    function = activations.resolve(keyword, activation)
    if (name := activations.name_of(function)) or call.spec.sum_dtype != jnp.float32:
        return name
    try:
        return elementwise.of_callable(function, call.shape(role))
    except elementwise.UnfitError as error:
        misses.note("activation", str(error))
        return None
