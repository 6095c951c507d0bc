"""Convolution of quantized arrays: exact int32 sums, then one float32 step to the output's scale."""

import dataclasses
import math
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jconv import activations
from jconv.activations import ActivationLike
from jconv.layout import Role
from jconv.ops.quantize import Quantized, checked_scale, checked_zero_point, quantize, quantized_dtype, settled
from jconv.ops.shared import arguments
from jconv.ops.shared.arguments import Keywords
from jconv.ops.shared.call import ConvCall, activate
from jconv.ops.shared.checks import check_call
from jconv.ops.shared.integers import saturate, saturating_add
from jconv.rounding import FULL_PRECISION_SCOPE
from jconv.spec import ROLES, ConvSpec, Pass

Operand = ArrayLike | Quantized

_INT32 = np.iinfo(np.int32)
_MOST_STEPS = 2.0**31
_TINY = np.finfo(np.float32).tiny


@arguments.checks_keywords
def quantized_conv(
    x: Quantized,
    w: Quantized,
    bias: Operand | None = None,
    *,
    residual: Operand | None = None,
    activation: ActivationLike = None,
    out_scale: ArrayLike | None = None,
    out_zero_point: ArrayLike = 0,
    groups: int = 1,
    **keywords: Unpack[Keywords],
) -> Any:
    """`activation(conv(x, w) + bias + residual)` of quantized arrays. Takes `conv`'s keywords.

    The products of `values - zero_point`, and the bias, are summed exactly in int32. The rest is float32, and is
    quantized once. Padding stands for the real value 0. Everything saturates, and nothing wraps.

    Args:
      x: of 4 or 8 bits, with one scale and zero point.
      w: of 4 or 8 bits, with one scale and zero point, or one for each output channel.
      bias: (out,). Integers, plain or `Quantized`, are at the scale `x.scale * w.scale`; floats are quantized to it
        where int32 holds them, and else added in float32.
      residual: `Quantized` or float, of the output's shape.
      activation: as in `fused_conv`; it sees real values.
      out_scale: the result's scale: a number, or (out,).
      out_zero_point: the result's zero point.
      **keywords: as in `conv`. With `out_scale`, `out_dtype` is `x`'s by default. Without, it is a float dtype, or
        int32 at the scale `x.scale * w.scale`: a coarser one if a float bias, the residual or the activation would not
        fit that.

    Returns:
      A `Quantized`; a plain array for a float `out_dtype`. That has gradients by the scales, a float residual and a
      float bias, whose rounding they ignore.

    Examples:
      >>> x, w = jconv.quantize(jnp.full((1, 3, 1), 50.0), 0.5), jconv.quantize(jnp.ones((3, 1, 1)), 0.01)
      >>> jconv.quantized_conv(x, w).values.item(), jconv.quantized_conv(x, w, out_scale=2.0).values.item()
      (30000, 75)
    """
    if not isinstance(x, Quantized) and not isinstance(w, Quantized):
        raise TypeError("x and w must be Quantized; make them with quantize, or call conv for plain arrays")
    layer = QuantizedLayer.of(x, w, bias, residual, activation, out_scale, out_zero_point, keywords)
    return layer.run(check_call(x.shape, w.shape, layer.dtypes, groups=groups, **layer.keywords), "forward")


@dataclasses.dataclass(frozen=True)
class QuantizedLayer:
    """The operands of a variant that takes plain and `Quantized` ones alike."""

    x: Any
    w: Any
    bias: Any
    residual: Any
    activation: ActivationLike
    out_scale: Any
    out_zero_point: Any
    out_dtype: DTypeLike | None
    keywords: Keywords  # For `check_call`.

    @classmethod
    def of(
        cls,
        x: Operand,
        w: Operand,
        bias: Operand | None,
        residual: Operand | None,
        activation: ActivationLike,
        out_scale: ArrayLike | None,
        out_zero_point: ArrayLike,
        keywords: Keywords,
    ) -> "QuantizedLayer":
        out_dtype = keywords.get("out_dtype")
        if out_scale is None and not _is_known_zero(out_zero_point):
            raise ValueError("out_zero_point means nothing without out_scale; pass both")
        if isinstance(x, Quantized) or isinstance(w, Quantized):
            x, w = _checked("x", x), _checked("w", w)
            if (given := keywords.get("compute_dtype")) is not None and not arguments.is_integer(given):
                raise TypeError("Quantized operands are summed in int32; leave compute_dtype unset, or dequantize them")
            keywords = {**keywords, "compute_dtype": None, "out_dtype": None}
        elif out_scale is not None:
            raise TypeError("out_scale is for Quantized x and w; quantize them, or quantize the result")
        else:
            x, w = arguments.array("x", x), arguments.array("w", w)
        return cls(x, w, bias, residual, activation, out_scale, out_zero_point, out_dtype, keywords)

    @property
    def dtypes(self) -> tuple[np.dtype, ...]:
        return (np.dtype(np.int8),) if isinstance(self.x, Quantized) else (self.x.dtype, self.w.dtype)

    def run(self, call: ConvCall, pass_name: Pass) -> Any:
        """The forward pass, or for a transposed layer the input gradient, with its epilogue."""
        if not isinstance(self.x, Quantized):
            return call.run(pass_name, self.x, self.w, self.bias, self.residual, self.activation)
        role = ROLES[pass_name][2]
        with jax.named_scope(FULL_PRECISION_SCOPE):
            scale = self.x.scale.reshape(()) * _placed(call, role, self.w.scale)
            bias = None if self.bias is None else _bias(call, role, self.bias, scale, self.w)
            return self._output(call, role, *_sums(call, pass_name, self.x, self.w), scale, bias)

    def _output(
        self, call: ConvCall, role: Role, sums: jax.Array, unbounded: jax.Array, scale: Any, bias: "_Bias | None"
    ) -> Any:
        dtype = None if self.out_dtype is None else arguments.dtype("out_dtype", self.out_dtype)
        is_float = dtype is not None and not arguments.is_integer(dtype)
        if self.out_scale is None and not is_float and dtype not in (None, jnp.int32):
            raise ValueError(f"out_dtype={dtype} needs an out_scale; without one the result is int32")
        if bias is not None:
            sums, before = saturating_add(sums, bias.steps), sums
            fits = (sums == before + bias.steps) & (unbounded == before.astype(jnp.float32))
            unbounded = jnp.where(fits, sums.astype(jnp.float32), unbounded + bias.steps.astype(jnp.float32))
        real = settled(unbounded * scale)
        if bias is not None:  # Where the bias is in the sums, this adds zero, and gives its gradients unrounded.
            real += jnp.where(bias.apart, bias.rest, bias.rest - lax.stop_gradient(bias.rest))
        if self.residual is not None:
            real += _real_residual(self.residual, real.shape)
        real = activate("activation", self.activation, real)
        if is_float and self.out_scale is None:
            return real.astype(dtype)
        if self.out_scale is None:
            if self.residual is not None or not activations.is_among(self.activation, "relu"):
                return quantize(real, _scale_that_holds(real, scale), 0, jnp.int32)
            sums = activate("activation", self.activation, sums)  # float32 would lose bits.
            if bias is None or bias.apart is False:
                return Quantized(sums, scale)
            wide = quantize(real, _scale_that_holds(real, scale), 0, jnp.int32)
            return Quantized(jnp.where(bias.apart | (wide.scale != scale), wide.values, sums), wide.scale)
        if is_float:
            raise ValueError("out_scale asks for integers, and out_dtype for floats; pass only one of them")
        dtype = quantized_dtype("out_dtype", self.x.dtype if dtype is None else dtype)
        out_scale = checked_scale("out_scale", self.out_scale)
        out_zero_point = checked_zero_point("out_zero_point", self.out_zero_point, dtype)
        if out_zero_point.size != 1:
            raise ValueError(f"out_zero_point has shape {out_zero_point.shape}, but all channels share one number")
        out_scale = out_scale.reshape(()) if out_scale.size == 1 else call.place(role, "out_scale", out_scale)
        return quantize(real, out_scale, out_zero_point.reshape(()), dtype)


def _checked(name: str, operand: Operand) -> Quantized:
    if not isinstance(operand, Quantized):
        raise TypeError(f"x and w must both be Quantized, but {name} is not; pass quantize({name})")
    operand = Quantized(*operand)  # A pytree is rebuilt without its checks.
    if jnp.iinfo(operand.dtype).bits > 8:
        raise TypeError(
            f"{name} holds {operand.dtype.name} values, whose products would overflow int32; quantize it to 8 bits or "
            "fewer, as out_scale does for the result of a layer"
        )
    if name == "x" and (operand.scale.size != 1 or operand.zero_point.size != 1):
        raise ValueError("x must have one scale and one zero point; only w may have one for each channel")
    return operand


def _is_known_zero(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer) and not np.any(value)


def _placed(call: ConvCall, role: Role, scale: Any) -> Any:
    """The filter's scale, or another array of its shape, to broadcast against the output."""
    scale = _per_output(call, role, "scale", scale)
    return call.place(role, "scale", scale) if scale.ndim else scale


def _per_output(call: ConvCall, role: Role, name: str, field: Any) -> Any:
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


def _sums(call: ConvCall, pass_name: Pass, x: Quantized, w: Quantized) -> tuple[jax.Array, jax.Array]:
    """The sums of `(x - x.zero_point) * (w - w.zero_point)`, in the user's form: saturated in int32, and in float32."""
    spec, (role_in, _, role_out) = call.spec, ROLES[pass_name]
    (x_values, x_zero), (w_values, w_zero) = _as_int8(x), _as_int8(w)
    x_zero, per_output = x_zero.reshape(()), _per_output(call, role_out, "zero_point", w_zero)
    inner_x, inner_w = call.enter(role_in, x_values), call.enter("w", w_values)

    def centred(call: ConvCall, dtype: DTypeLike) -> jax.Array:
        """The definition, which needs operands wider than int8."""
        wide_x = inner_x.astype(dtype) - x_zero.astype(dtype)
        wide_w = call.packing.inner("w", w_values.astype(dtype) - w_zero.astype(dtype))
        return call.convolve(pass_name, spec.replace(compute_dtype=np.dtype(dtype)), wide_x, wide_w)

    def with_centred_w(spec: ConvSpec, x: jax.Array) -> jax.Array:
        sums = call.convolve(pass_name, spec, x, inner_w)
        if _is_known_zero(per_output):
            return sums
        zeros = per_output.reshape(spec.layout.place(role_out, (1, -1, *(1,) * spec.rank)))
        return sums - zeros * _window_sums(_unnamed(call), pass_name, spec, x)

    if spec.is_depthwise and spec.groups > 1:  # Tensor cores are of no use to it.
        sums = centred(call, jnp.int16)
    elif pass_name == "forward" and not _is_known_zero(x_zero) and _has_a_thin_border(spec):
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
        if not _is_known_zero(x_zero):
            image = spec.replace(batch=1)
            sums -= x_zero * with_centred_w(image, jnp.ones(image.shape(role_in), jnp.int8))
    products = math.prod(spec.taps) * call.channels(role_in) // spec.groups
    if products * _largest_step(x) * _largest_step(w) <= _INT32.max:
        sums = call.leave(role_out, sums)
        return sums, sums.astype(jnp.float32)
    # A sum that wrapped is a multiple of 2**32 away from its float32 estimate.
    sums, estimate = call.leave(role_out, sums), call.leave(role_out, centred(_unnamed(call), jnp.float32))
    wrapped = jnp.abs(estimate - sums) > 2.0**31
    limit = jnp.where(estimate > 0, np.int32(_INT32.max), np.int32(_INT32.min))
    return jnp.where(wrapped, limit, sums), jnp.where(wrapped, estimate, sums.astype(jnp.float32))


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


def _as_int8(operand: Quantized) -> tuple[jax.Array, Any]:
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
    return max(-limits.min, limits.max) if _is_known_zero(operand.zero_point) else limits.max - limits.min


def _window_sums(call: ConvCall, pass_name: Pass, spec: ConvSpec, x: jax.Array) -> jax.Array:
    """The pass with a filter of ones. All outputs of a group are equal, so this is a small depthwise layer."""
    role_in, _, role_out = ROLES[pass_name]
    axis = spec.layout.axes(role_in)[1]
    by_group = x.reshape(*x.shape[:axis], spec.groups, x.shape[axis] // spec.groups, *x.shape[axis + 1 :])
    small = spec.replace(in_channels=spec.groups, out_channels=spec.groups, compute_dtype=np.dtype(np.int32))
    ones = jnp.ones(small.w_shape, jnp.int32)
    sums = ConvCall.convolve(call, pass_name, small, by_group.sum(axis + 1, jnp.int32), ones)  # One filter serves all.
    return jnp.repeat(sums, call.channels(role_out) // spec.groups, spec.layout.axes(role_out)[1])


class _Bias(NamedTuple):
    steps: jax.Array  # Of the sums' scale, in int32.
    rest: jax.Array  # The real value that those leave out.
    apart: jax.Array | bool  # Where there are no steps, and the rest is all of it.


def _bias(call: ConvCall, role: Role, bias: Operand, scale: Any, w: Quantized) -> _Bias:
    """A bias joins the sums in whole steps of `scale`, unless they cannot stand for it."""
    placed = lambda array: call.place(role, "bias", arguments.array("bias", array))
    if isinstance(bias, Quantized):
        bias = Quantized(*bias)
        steps, apart = placed(bias.values), _is_off_scale(call, role, bias, scale)
        real = placed(bias.dequantize())
    elif arguments.is_integer((given := placed(bias)).dtype):
        steps, real = saturate(given, np.dtype(np.int32)), given.astype(jnp.float32) * scale
        apart = False if np.can_cast(given.dtype, np.int32) else steps.astype(given.dtype) != given
    else:
        real = given.astype(jnp.float32)
        steps = quantize(real, jnp.maximum(scale, _TINY), 0, jnp.int32).values
        # A filter of zeros has a scale that nothing was fitted to, and that may be far too coarse.
        spread = tuple(i for i in range(-w.ndim, 0) if i < -w.scale.ndim or w.scale.shape[i] == 1)
        unused = (w.values.astype(jnp.int32) == w.zero_point).all(spread).reshape(w.scale.shape)
        apart = ~(jnp.abs(real) < _MOST_STEPS * scale) | _placed(call, role, unused)
    steps = jnp.where(apart, 0, steps.astype(jnp.int32))
    return _Bias(steps, real - steps.astype(jnp.float32) * scale, apart)


def _is_off_scale(call: ConvCall, role: Role, bias: Quantized, scale: Any) -> jax.Array | bool:
    """Where a bias has another scale than the sums, or a zero point. That is an error, if it is known when tracing."""
    if not isinstance(bias.zero_point, jax.core.Tracer) and np.any(bias.zero_point):
        raise ValueError("a Quantized bias must have a zero point of 0; quantize it so, or pass it as floats")
    if not any(isinstance(value, jax.core.Tracer) for value in (bias.scale, scale)):
        have, want = np.broadcast_arrays(call.place(role, "bias", np.broadcast_to(bias.scale, bias.shape)), scale)
        if (wrong := ~np.isclose(have, want, rtol=1e-5, atol=0)).any():
            raise ValueError(
                f"bias has scale {have[wrong][0]:g}, but is added to sums of scale x.scale * w.scale = "
                f"{want[wrong][0]:g}; quantize it to that scale, or pass it as floats"
            )
        if not isinstance(bias.zero_point, jax.core.Tracer):
            return False
    own, zero = (call.place(role, "bias", jnp.broadcast_to(field, bias.shape)) for field in bias[1:])
    return ~jnp.isclose(own, scale, rtol=1e-5, atol=0) | (zero != 0)


def _scale_that_holds(real: jax.Array, scale: Any) -> jax.Array:
    """`scale`, but coarser where int32 would not reach the largest finite value at it."""
    spread = None if scale.ndim == 0 else tuple(i for i in range(-real.ndim, 0) if scale.shape[i] == 1)
    real = lax.stop_gradient(jnp.where(jnp.isfinite(real), jnp.abs(real), 0))
    largest = real.max(spread, keepdims=spread is not None, initial=0)
    return jnp.maximum(jnp.where(largest <= _MOST_STEPS * scale, scale, largest * 2.0**-30), _TINY)


def _real_residual(residual: Operand, shape: tuple[int, ...]) -> jax.Array:
    real = Quantized(*residual).dequantize() if isinstance(residual, Quantized) else residual
    real = arguments.shaped("residual", real, shape, "the output's")
    if arguments.is_integer(real.dtype):
        raise TypeError(f"residual holds {real.dtype} values of no known scale; pass it as a Quantized, or as floats")
    return real.astype(jnp.float32)
