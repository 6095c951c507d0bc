"""The exact sums of a quantized layer. Zero points are multiplied out, so that the large product stays in int8."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jconv.layout import Role
from jconv.ops.quantize import Quantized
from jconv.ops.shared.call import ConvCall
from jconv.spec import ROLES, ConvSpec, Pass

_INT32 = np.iinfo(np.int32)


def exact_sums(call: ConvCall, pass_name: Pass, x: Quantized, w: Quantized) -> tuple[jax.Array, jax.Array]:
    """The sums of `(x - x.zero_point) * (w - w.zero_point)`, in the user's form: saturated in int32, and in float32."""
    spec, (role_in, _, role_out) = call.spec, ROLES[pass_name]
    (x_values, x_zero), (w_values, w_zero) = as_int8(x), as_int8(w)
    x_zero, per_output = x_zero.reshape(()), for_each_output(call, role_out, "zero_point", w_zero)
    inner_x, inner_w = call.enter(role_in, x_values), call.enter("w", w_values)

    def centred(call: ConvCall, dtype: DTypeLike) -> jax.Array:
        """The definition, which needs operands wider than int8."""
        wide_x = inner_x.astype(dtype) - x_zero.astype(dtype)
        wide_w = call.packing.inner("w", w_values.astype(dtype) - w_zero.astype(dtype))
        return call.convolve(pass_name, spec.replace(compute_dtype=np.dtype(dtype)), wide_x, wide_w)

    def with_centred_w(spec: ConvSpec, x: jax.Array) -> jax.Array:
        sums = call.convolve(pass_name, spec, x, inner_w)
        if is_known_zero(per_output):
            return sums
        zeros = per_output.reshape(spec.layout.place(role_out, (1, -1, *(1,) * spec.rank)))
        return sums - zeros * _window_sums(_unnamed(call), pass_name, spec, x)

    if spec.is_depthwise and spec.groups > 1:  # Tensor cores are of no use to it.
        sums = centred(call, jnp.int16)
    elif pass_name == "forward" and not is_known_zero(x_zero) and _has_a_thin_border(spec):
        # Padded with its zero point, x needs one correction for each channel, where `freeze` would store an image.
        widths = spec.layout.place("x", [(0, 0, 0)] * 2 + [(*edges, 0) for edges in spec.padding])
        padded = lax.pad(inner_x, x_zero.astype(np.int8), widths)
        sums = with_centred_w(
            spec.replace(size=spec.layout.pick("x", padded.shape)[2:], padding=((0, 0),) * spec.rank), padded
        )
        sums -= x_zero * _filter_sums(spec, inner_w, per_output)
    else:
        # Multiplied out, the large product stays in int8. Terms may wrap; their total is right if it fits.
        sums = with_centred_w(spec, inner_x)
        if not is_known_zero(x_zero):
            image = spec.replace(batch=1)
            sums -= x_zero * with_centred_w(image, jnp.ones(image.shape(role_in), jnp.int8))
    if largest_sum(call, role_in, x, w) <= _INT32.max:
        sums = call.leave(role_out, sums)
        return sums, sums.astype(jnp.float32)
    # A sum that wrapped is a multiple of 2**32 away from its float32 estimate.
    sums, estimate = call.leave(role_out, sums), call.leave(role_out, centred(_unnamed(call), jnp.float32))
    wrapped = jnp.abs(estimate - sums) > 2.0**31
    limit = jnp.where(estimate > 0, np.int32(_INT32.max), np.int32(_INT32.min))
    return jnp.where(wrapped, limit, sums), jnp.where(wrapped, estimate, sums.astype(jnp.float32))


def largest_sum(call: ConvCall, role: Role, x: Quantized, w: Quantized) -> int:
    """A bound on their size, if `x` has this role."""
    return math.prod(call.spec.taps) * call.channels(role) // call.spec.groups * _largest_step(x) * _largest_step(w)


def _has_a_thin_border(spec: ConvSpec) -> bool:
    """Whether the padding is cheap to write out."""
    if spec.replace(batch=1).is_symbolic:
        return False
    return all(0 <= edge <= max(n, k) for n, k, edges in zip(spec.size, spec.taps, spec.padding) for edge in edges)


def _filter_sums(spec: ConvSpec, w: jax.Array, zero_point: Any) -> jax.Array:
    """Each filter's sum of `w - zero_point`, to broadcast against `y`. Each sample may have filters of its own."""
    ndim = spec.rank + 2
    sums = w.sum([axis - ndim for axis in spec.layout.w[1:]], jnp.int32)
    sums -= zero_point * (math.prod(spec.taps) * (spec.in_channels // spec.groups))
    sums = jnp.expand_dims(jnp.atleast_2d(sums), range(2, ndim))
    return sums.transpose(spec.layout.place("y", range(ndim)))


def as_int8(operand: Quantized) -> tuple[jax.Array, Any]:
    """Values and a zero point with the same difference."""
    if operand.dtype == jnp.uint8:
        return (operand.values.astype(jnp.int16) - 128).astype(jnp.int8), operand.zero_point - np.int32(128)
    values = operand.values.astype(jnp.int8)
    # On a GPU, XLA fails to compile a sum that reads 4-bit values itself.
    return lax.optimization_barrier(values) if jnp.iinfo(operand.dtype).bits < 8 else values, operand.zero_point


def _unnamed(call: ConvCall) -> ConvCall:
    """For the passes beside the layer's own, whose dtypes an algorithm that was named for int8 need not take."""
    return dataclasses.replace(call, options=dataclasses.replace(call.options, algorithm=(None,) * len(ROLES)))


def _largest_step(operand: Quantized) -> int:
    """A bound on `abs(values - zero_point)`."""
    limits = jnp.iinfo(operand.dtype)
    return max(-limits.min, limits.max) if is_known_zero(operand.zero_point) else limits.max - limits.min


def _window_sums(call: ConvCall, pass_name: Pass, spec: ConvSpec, x: jax.Array) -> jax.Array:
    """The pass with a filter of ones. All outputs of a group are equal, so this is a small depthwise layer."""
    role_in, _, role_out = ROLES[pass_name]
    axis = spec.layout.axes(role_in)[1]
    by_group = x.reshape(*x.shape[:axis], spec.groups, x.shape[axis] // spec.groups, *x.shape[axis + 1 :])
    small = spec.replace(in_channels=spec.groups, out_channels=spec.groups, compute_dtype=np.dtype(np.int32))
    ones = jnp.ones(small.w_shape, jnp.int32)
    sums = ConvCall.convolve(call, pass_name, small, by_group.sum(axis + 1, jnp.int32), ones)  # One filter serves all.
    return jnp.repeat(sums, call.channels(role_out) // spec.groups, spec.layout.axes(role_out)[1])


def is_known_zero(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer) and not np.any(value)


def for_each_output(call: ConvCall, role: Role, name: str, field: Any) -> Any:
    """The filter's scale or zero point as a scalar, or as (out,)."""
    if field.size == 1:
        return field.reshape(())
    spec, given, rank = call.spec, field.shape, len(call.shape("w"))
    field = field.reshape((1,) * (rank - field.ndim) + given[-rank:]) if math.prod(given[:-rank]) == 1 else field
    if field.ndim == rank and (not call.packing.block or field.shape[-4] * field.shape[-1] in (1, spec.w_shape[1])):
        field = call.packing.inner("w", field).transpose(spec.layout.w)
        filters, inputs = field.shape[:2]
        if field.size == filters * inputs:
            if role == "y" and inputs == 1:
                return field.reshape(filters)
            # Transposed, the filter's first axis tells outputs apart only where each group has one input.
            if role == "x" and (filters == 1 or spec.multiplier == 1):
                per_group = np.ones((spec.groups, spec.in_channels // spec.groups), field.dtype)
                return (field.reshape(filters, inputs) * per_group).reshape(-1)
    axis = spec.layout.w[role == "x"] - (0 if call.packing.block else rank)
    remedy = f"quantize(w, axis={axis - 4}), then block it" if call.packing.block else f"quantize(w, axis={axis})"
    raise ValueError(
        f"w's {name} has shape {given}, but may differ only between output channels; make it with {remedy}"
    )
