"""Hands a quantized layer and its steps to one primitive, where a kernel takes them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jconv import activations, primitives
from jconv.activations import ActivationLike
from jconv.ops.quantize import Quantized
from jconv.ops.quantized_sums import as_int8, is_known_zero, largest_sum
from jconv.ops.shared.call import ConvCall, activate
from jconv.primitives.requests import takes_steps
from jconv.quantized_work import EXACT_ACTIVATIONS, QuantizedWork

_IN_KERNELS = ("float16", "bfloat16", "float32")


class Steps(NamedTuple):
    """All are checked, and broadcast against the user's result."""

    scale: Any
    bias_steps: jax.Array | None
    bias_rest: jax.Array | None
    residual: jax.Array | Quantized | None
    activation: ActivationLike
    out_scale: Any  # None for a result of floats.
    out_zero_point: Any
    out_dtype: np.dtype


def forward(call: ConvCall, x: Quantized, w: Quantized, steps: Steps) -> jax.Array | Quantized | None:
    """The layer's result, or its real values in float32 if XLA must round them. None if no kernel takes it."""
    spec, vectors = call.spec, {name: getattr(steps, name) for name in ("scale", "bias_steps", "bias_rest")}
    if type(call) is not ConvCall or spec.is_symbolic or not _is_symmetric(w) or largest_sum(call, "x", x, w) >= 2**31:
        return None
    (x_values, x_zero), arrays = as_int8(x), _residual(call, steps.residual)
    name = activations.name_of(steps.activation) if callable(steps.activation) else steps.activation
    activation = name if name in EXACT_ACTIVATIONS else None
    is_whole = steps.activation is None or activation is not None
    quantizes = is_whole and steps.out_dtype.name in ("int8", "uint8") and _is_a_vector(call, steps.out_scale)
    if quantizes:
        vectors["out_scale"] = steps.out_scale
        arrays["out_zero_point"] = jnp.reshape(steps.out_zero_point - 128 * (steps.out_dtype == np.uint8), 1)
    vectors = {name: array for name, array in vectors.items() if array is not None}
    if not all(_is_a_vector(call, array) for array in vectors.values()):
        return None
    arrays |= {name: _vector(call, array) for name, array in vectors.items()}
    arrays |= {} if is_known_zero(x_zero) else {"x_zero_point": jnp.ravel(x_zero)}
    work = QuantizedWork(
        spec,
        ("x", "w", *arrays),
        ("y",),
        activation=activation,
        out_dtype="int8" if quantizes else _kept(steps.out_dtype) if is_whole else "float32",
        residual_dtype=arrays["residual"].dtype.name if "residual" in arrays else None,
    )
    if not takes_steps(work, call.options):
        return None

    arrays |= {"x": call.enter("x", x_values), "w": call.enter("w", as_int8(w)[0])}
    y = call.leave("y", primitives.convolve_quantized(work, arrays, call.options))
    if quantizes:
        y = y if steps.out_dtype == np.int8 else (y.astype(jnp.int16) + 128).astype(jnp.uint8)
        return Quantized(y, steps.out_scale, steps.out_zero_point)
    return y if is_whole else activate("activation", steps.activation, y)


def _residual(call: ConvCall, residual: jax.Array | Quantized | None) -> dict[str, jax.Array]:
    if isinstance(residual, Quantized):
        if jnp.iinfo(residual.dtype).bits <= 8 and residual.zero_point.size == 1 and _is_a_vector(call, residual.scale):
            values, zero_point = as_int8(residual)
            fields = {"residual_scale": _vector(call, residual.scale), "residual_zero_point": jnp.ravel(zero_point)}
            return {"residual": call.packing.inner("y", values), **fields}
        residual = residual.dequantize()
    return {} if residual is None else {"residual": call.packing.inner("y", residual.astype(_kept(residual.dtype)))}


def _is_symmetric(w: Quantized) -> bool:
    return is_known_zero(w.zero_point - np.int32(128) if w.dtype == np.uint8 else w.zero_point)


def _kept(dtype: np.dtype) -> str:
    return dtype.name if dtype.name in _IN_KERNELS else "float32"


def _is_a_vector(call: ConvCall, array: Any) -> bool:
    """Whether it differs only between channels."""
    shape = call.packing.per_channel_shape("y", call.spec.out_channels)
    return all(n in (1, channels) for n, channels in zip(array.shape[::-1], shape[::-1]))


def _vector(call: ConvCall, array: Any) -> jax.Array:
    return jnp.broadcast_to(array, call.packing.per_channel_shape("y", call.spec.out_channels)).ravel()
