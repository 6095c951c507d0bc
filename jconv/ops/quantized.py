"""Convolution of quantized arrays: exact int32 sums, then one float32 step to the output's scale."""

import dataclasses
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jconv import activations
from jconv.activations import ActivationLike
from jconv.layout import Role
from jconv.ops import quantized_steps
from jconv.ops.quantize import Quantized, checked_scale, checked_zero_point, quantize, quantized_dtype
from jconv.ops.quantized_steps import Steps
from jconv.ops.quantized_sums import exact_sums, for_each_output, is_known_zero
from jconv.ops.shared import arguments
from jconv.ops.shared.arguments import Keywords
from jconv.ops.shared.call import ConvCall, activate
from jconv.ops.shared.checks import check_call
from jconv.ops.shared.integers import saturate, saturating_add
from jconv.rounding import FULL_PRECISION_SCOPE, settled
from jconv.spec import ROLES, Pass

Operand = ArrayLike | Quantized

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
        int32 at the scale `x.scale * w.scale`: another if a float bias, the residual or the activation would not fit
        that.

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
        if out_scale is None and not is_known_zero(out_zero_point):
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
            bias = None if self.bias is None else _bias(call, role, self.bias, scale, self.x, self.w)
            steps = self._steps(call, role, scale, bias)
            is_int32 = steps.out_scale is None and steps.out_dtype == jnp.int32
            y = None if is_int32 or pass_name != "forward" else quantized_steps.forward(call, self.x, self.w, steps)
            if y is None:
                sums, y = _real_values(*exact_sums(call, pass_name, self.x, self.w), steps)
                if is_int32:
                    is_arbitrary = _is_blank(self.x).reshape(()) | _placed(call, role, _is_blank(self.w))
                    return _in_int32(sums, y, steps, bias, is_arbitrary)
            if isinstance(y, Quantized):
                return y
            if steps.out_scale is None:
                return y.astype(steps.out_dtype)
            return quantize(y, steps.out_scale, steps.out_zero_point, steps.out_dtype)

    def _steps(self, call: ConvCall, role: Role, scale: Any, bias: "_Bias | None") -> Steps:
        dtype = None if self.out_dtype is None else arguments.dtype("out_dtype", self.out_dtype)
        is_float = dtype is not None and not arguments.is_integer(dtype)
        rest = None
        if bias and bias.apart is not False:
            # Where the bias is in the sums, its rest adds zero, and gives its gradients unrounded.
            rest = jnp.where(bias.apart, bias.rest, bias.rest - lax.stop_gradient(bias.rest))
        residual = None if self.residual is None else _checked_residual(self.residual, call.shape(role))
        before = scale, bias and bias.steps, rest, residual, self.activation
        if self.out_scale is None:
            if not is_float and dtype not in (None, jnp.int32):
                raise ValueError(f"out_dtype={dtype} needs an out_scale; without one the result is int32")
            return Steps(*before, None, None, np.dtype(np.int32) if dtype is None else dtype)
        if is_float:
            raise ValueError("out_scale asks for integers, and out_dtype for floats; pass only one of them")
        dtype = quantized_dtype("out_dtype", self.x.dtype if dtype is None else dtype)
        out_scale = checked_scale("out_scale", self.out_scale)
        out_zero_point = checked_zero_point("out_zero_point", self.out_zero_point, dtype)
        if out_zero_point.size != 1:
            raise ValueError(f"out_zero_point has shape {out_zero_point.shape}, but all channels share one number")
        out_scale = out_scale.reshape(()) if out_scale.size == 1 else call.place(role, "out_scale", out_scale)
        return Steps(*before, out_scale, out_zero_point.reshape(()), dtype)


def _real_values(sums: jax.Array, unbounded: jax.Array, steps: Steps) -> tuple[jax.Array, jax.Array]:
    """The sums with the bias, and the layer's result in float32."""
    if steps.bias_steps is not None:
        sums, before = saturating_add(sums, steps.bias_steps), sums
        fits = (sums == before + steps.bias_steps) & (unbounded == before.astype(jnp.float32))
        unbounded = jnp.where(fits, sums.astype(jnp.float32), unbounded + steps.bias_steps.astype(jnp.float32))
    real = settled(unbounded * steps.scale)
    if steps.bias_rest is not None:
        real += steps.bias_rest
    if (residual := steps.residual) is not None:
        real += residual.dequantize() if isinstance(residual, Quantized) else residual.astype(jnp.float32)
    return sums, activate("activation", steps.activation, real)


def _in_int32(sums: jax.Array, real: jax.Array, steps: Steps, bias: "_Bias | None", is_arbitrary: Any) -> Quantized:
    scale = steps.scale
    if steps.residual is not None or not activations.is_among(steps.activation, "relu"):
        return quantize(real, _scale_that_holds(real, scale, is_arbitrary), 0, jnp.int32)
    sums = activate("activation", steps.activation, sums)  # float32 would lose bits.
    if bias is None or bias.apart is False:
        return Quantized(sums, scale)
    wide = quantize(real, _scale_that_holds(real, scale, is_arbitrary), 0, jnp.int32)
    return Quantized(jnp.where(bias.apart | (wide.scale != scale), wide.values, sums), wide.scale)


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


def _placed(call: ConvCall, role: Role, scale: Any) -> Any:
    """The filter's scale, or another array of its shape, to broadcast against the output."""
    scale = for_each_output(call, role, "scale", scale)
    return call.place(role, "scale", scale) if scale.ndim else scale


class _Bias(NamedTuple):
    steps: jax.Array  # Of the sums' scale, in int32.
    rest: jax.Array  # The real value that those leave out.
    apart: jax.Array | bool  # Where there are no steps, and the rest is all of it.


def _bias(call: ConvCall, role: Role, bias: Operand, scale: Any, x: Quantized, w: Quantized) -> _Bias:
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
        # Zeros have a scale that nothing was fitted to, and that may be far too coarse.
        apart = ~(jnp.abs(real) < _MOST_STEPS * scale) | _placed(call, role, _is_zero(w)) | _is_blank(x).reshape(())
    steps = jnp.where(apart, 0, steps.astype(jnp.int32))
    return _Bias(steps, real - steps.astype(jnp.float32) * scale, apart)


def _is_zero(operand: Quantized) -> jax.Array:
    """For each scale, whether all its values stand for 0."""
    scale = operand.scale
    spread = tuple(i for i in range(-operand.ndim, 0) if i < -scale.ndim or scale.shape[i] == 1)
    return (operand.values.astype(jnp.int32) == operand.zero_point).all(spread).reshape(scale.shape)


def _is_blank(operand: Quantized) -> Any:
    """For each scale, whether it is the 1 that `quantize` gives to zeros. Any other known scale spares the pass."""
    is_one = operand.scale == 1
    return is_one if is_known_zero(is_one) else is_one & _is_zero(operand)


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


def _scale_that_holds(real: jax.Array, scale: Any, is_arbitrary: Any) -> jax.Array:
    """`scale`, unless int32 would not reach the largest finite value at it, or it is arbitrary and would round one."""
    spread = None if scale.ndim == 0 else tuple(i for i in range(-real.ndim, 0) if scale.shape[i] == 1)
    real = lax.stop_gradient(jnp.where(jnp.isfinite(real), jnp.abs(real), 0))
    largest = real.max(spread, keepdims=spread is not None, initial=0)
    holds = largest <= _MOST_STEPS * scale
    if not is_known_zero(is_arbitrary):
        holds &= ~is_arbitrary | (jnp.round(real / scale) * scale == real).all(spread, keepdims=spread is not None)
    return jnp.maximum(jnp.where(holds, scale, largest * 2.0**-30), _TINY)


def _checked_residual(residual: Operand, shape: tuple[int, ...]) -> jax.Array | Quantized:
    if isinstance(residual, Quantized):
        residual = Quantized(*residual)
        arguments.shaped("residual", residual.values, shape, "the output's")
        return residual
    real = arguments.shaped("residual", residual, shape, "the output's")
    if arguments.is_integer(real.dtype):
        raise TypeError(f"residual holds {real.dtype} values of no known scale; pass it as a Quantized, or as floats")
    return real
