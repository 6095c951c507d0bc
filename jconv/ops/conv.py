"""The convolution, its depthwise form, and its two gradients."""

from collections.abc import Sequence
from typing import Unpack

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jconv.activations import ActivationLike
from jconv.ops.shared import arguments, steps
from jconv.ops.shared.arguments import IntsLike, Keywords, LayoutLike, PaddingLike, PrecisionLike
from jconv.ops.shared.call import ConvCall
from jconv.ops.shared.checks import check_call
from jconv.ops.shared.hints import triple
from jconv.ops.shared.packing import Packing
from jconv.ops.shared.steps import Epilogue, Prologue
from jconv.planning.options import AlgorithmLike


@arguments.checks_keywords
def conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: IntsLike = 1,
    padding: PaddingLike = "VALID",
    dilation: IntsLike = 1,
    groups: int = 1,
    layout: LayoutLike = None,
    padding_mode: str = "zeros",
    flip: bool = False,
    compute_dtype: DTypeLike | None = None,
    out_dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    algorithm: AlgorithmLike = None,
) -> jax.Array:
    """Convolves `x` with `w` along 1 to 3 spatial axes, and adds `bias`.

    Along each axis, `y[o] = sum over t of w[t] * x[o * stride - low + t * dilation]`, where `low` is the padding.

    Args:
      x: (batch, *size, in). The batch axis may be left out.
      w: (*taps, in / groups, out).
      bias: (out,), or that with size-1 axes placed as in the output, or the output's shape.
      stride: an int, or one per axis.
      padding: "VALID", "SAME", "SAME_LOWER", "FULL" or "CAUSAL"; an int; or an int or (low, high) pair per axis.
        Negative padding crops.
      dilation: the distance between taps: an int, or one per axis.
      groups: the channels of input and output split into this many consecutive runs, each convolved on its own.
      layout: None for the shapes above. "NCW", "NCHW" or "NCDHW" for PyTorch's, with `w` as
        (out, in / groups, *taps). Or a triple as in lax, such as ("NHWC", "OHWI", "NHWC"). Or "NCHW4", "NCHW32"
        or "NCHW64" for arrays from `to_blocked`.
      padding_mode: "zeros", "reflect", "replicate" or "circular".
      flip: reverse the taps, which makes this the mathematical convolution and not a cross-correlation.
      compute_dtype: the operands, and their tangents and cotangents, are rounded to it; by default, their promoted
        dtype. Sums are float32 (float64 for float64, int32 for integers). Each gradient has its operand's dtype.
      out_dtype: by default `compute_dtype`, or int32 for integers. A narrower integer saturates. Sums past int32's
        range wrap around, unless this has 64 bits.
      precision: as in lax, for float32 on tensor cores.
      algorithm: a name, or a dict from "forward", "input_grad" and "filter_grad" to names. A named algorithm runs or
        raises `UnsupportedError`.

    Returns:
      (batch, *out_size, out), in the layout of the call.

    Examples:
      >>> x, w = jnp.arange(1.0, 6.0).reshape(1, 5, 1), jnp.array([1.0, 10.0]).reshape(2, 1, 1)
      >>> jconv.conv(x, w, padding="SAME").ravel().tolist()
      [21.0, 32.0, 43.0, 54.0, 5.0]
    """
    x, w = arguments.array("x", x), arguments.array("w", w)
    call = check_call(
        x.shape,
        w.shape,
        (x.dtype, w.dtype),
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        layout=layout,
        padding_mode=padding_mode,
        flip=flip,
        compute_dtype=compute_dtype,
        out_dtype=out_dtype,
        precision=precision,
        algorithm=algorithm,
    )
    return steps.forward(call, x, w, Prologue(), Epilogue(bias))


@arguments.checks_keywords
def depthwise_conv(
    x: ArrayLike, w: ArrayLike, bias: ArrayLike | None = None, **keywords: Unpack[Keywords]
) -> jax.Array:
    """Convolves each channel of `x` with its own filters. Takes `conv`'s keywords, except `groups`.

    Filter `m` of channel `c` gives output channel `c * multiplier + m`.

    Args:
      x: (batch, *size, channels).
      w: (*taps, channels, multiplier). In a layout that has `out` before `in`, such as "NCHW", it is
        (channels * multiplier, 1, *taps), as in PyTorch.
      bias: (channels * multiplier,).

    Examples:
      >>> jconv.depthwise_conv(jnp.ones((2, 8, 8, 16)), jnp.ones((3, 3, 16, 2)), padding="SAME").shape
      (2, 8, 8, 32)
    """
    x, w = arguments.array("x", x), arguments.array("w", w)
    if arguments.block(keywords.get("layout")):
        raise ValueError("a depthwise filter has no input channels to block; pass from_blocked(x) and layout='NCHW'")
    if w.ndim == x.ndim - 1 and keywords.get("layout") is None:
        raise ValueError(
            f"x has shape {x.shape}, so w must be (*taps, channels, multiplier), but is {w.shape}; pass w[..., None]"
        )
    packing = Packing.of(x.shape, w.shape, keywords.get("layout"))
    layout = packing.layout
    channels = packing.inner_shape("x", x.shape)[layout.x[1]]
    out, held = layout.pick("w", w.shape)[:2]
    if layout.w[0] < layout.w[1]:
        if held != 1 or out % max(channels, 1):
            raise ValueError(
                f"x has {channels} channels, so w must be ({channels} * multiplier, 1, *taps), but is {w.shape}"
            )
        return conv(x, w, bias, groups=max(channels, 1), **keywords)
    if held != channels:
        hint = f"for channels-first x, pass layout='NC{'DHW'[3 - layout.rank :]}'"
        if held == 1 and out % max(channels, 1) == 0:
            hint = f"for Flax's (*taps, 1, out), call conv with groups={channels}"
        elif w.shape[1] == 1 and w.shape[0] % max(channels, 1) == 0:
            hint = f"for PyTorch's (out, 1, *taps), pass layout={triple(layout.rank, x_first=False, w_first=True)}"
        raise ValueError(
            f"x has {channels} channels, so w must be (*taps, {channels}, multiplier), but is {w.shape}; {hint}"
        )
    pairs = (layout.w[1], layout.w[0])
    w = jnp.moveaxis(w, pairs, (-2, -1))
    w = jnp.moveaxis(w.reshape(*w.shape[:-2], min(channels, 1), channels * out), (-2, -1), pairs)
    return conv(x, w, bias, groups=max(channels, 1), **keywords)


@arguments.checks_keywords
def fused_conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    input_scale: ArrayLike | None = None,
    input_bias: ArrayLike | None = None,
    input_activation: ActivationLike = None,
    residual: ArrayLike | None = None,
    activation: ActivationLike = None,
    groups: int = 1,
    **keywords: Unpack[Keywords],
) -> jax.Array:
    """`activation(conv(input_activation(x * input_scale + input_bias), w) + bias + residual)`. Takes `conv`'s keywords.

    Padding is added after `input_activation`. The steps around the convolution are computed in float32 or wider. Where
    a kernel takes a depthwise or a large 1x1 layer, they run inside it, and the backward pass recomputes the activated
    input. `explain` shows where.

    Args:
      x: (batch, *size, in).
      w: (*taps, in / groups, out).
      bias: as in `conv`.
      input_scale: (in,).
      input_bias: (in,).
      input_activation: like `activation`.
      residual: of the output's shape.
      activation: an elementwise function, or one of "relu", "relu6", "sigmoid", "silu", "gelu" (with erf),
        "gelu_tanh" and "hard_swish". A function that no kernel can compute runs unfused, and `explain` says why.

    Examples:
      >>> x, w = jnp.array([1.0, -3.0, 1.0, 9.0]).reshape(1, 4, 1), jnp.ones((2, 1, 1))
      >>> jconv.fused_conv(x, w, input_activation="relu", activation="relu6").ravel().tolist()
      [1.0, 1.0, 6.0]
    """
    x, w = arguments.array("x", x), arguments.array("w", w)
    call = check_call(x.shape, w.shape, (x.dtype, w.dtype), groups=groups, **keywords)
    before = Prologue(input_scale, input_bias, input_activation)
    return steps.forward(call, x, w, before, Epilogue(bias, residual, activation))


@arguments.checks_keywords
def conv_input_grad(
    dy: ArrayLike, w: ArrayLike, input_shape: Sequence[int], *, groups: int = 1, **keywords: Unpack[Keywords]
) -> jax.Array:
    """The gradient of `sum(dy * conv(x, w, ...))` by an `x` of `input_shape`. Takes `conv`'s keywords.

    It is differentiable in turn. Inputs that no window reads get exactly zero.

    Examples:
      >>> jconv.conv_input_grad(jnp.ones((1, 3, 1)), jnp.ones((2, 1, 1)), (1, 4, 1)).ravel().tolist()
      [1.0, 2.0, 2.0, 1.0]
    """
    dy, w = arguments.array("dy", dy), arguments.array("w", w)
    call = check_call(
        arguments.shape("input_shape", input_shape, w.ndim - 1), w.shape, (dy.dtype, w.dtype), groups=groups, **keywords
    )
    _check_dy(dy, call)
    return call.run("input_grad", dy, w)


@arguments.checks_keywords
def conv_filter_grad(
    x: ArrayLike,
    dy: ArrayLike,
    filter_shape: Sequence[int],
    *,
    groups: int = 1,
    input_scale: ArrayLike | None = None,
    input_bias: ArrayLike | None = None,
    input_activation: ActivationLike = None,
    **keywords: Unpack[Keywords],
) -> jax.Array:
    """The gradient of `sum(dy * conv(x, w, ...))` by a `w` of `filter_shape`. Takes `conv`'s keywords.

    It is differentiable in turn. Taps that only ever meet padding get exactly zero. With the `input_*` keywords it is
    the gradient of `fused_conv`: `x` stands for `input_activation(x * input_scale + input_bias)`, padded afterwards.
    The kernels for depthwise and 1x1 layers compute that as they read `x`.

    Examples:
      >>> jconv.conv_filter_grad(jnp.arange(4.0).reshape(1, 4, 1), jnp.ones((1, 3, 1)), (2, 1, 1)).ravel().tolist()
      [3.0, 6.0]
    """
    x, dy = arguments.array("x", x), arguments.array("dy", dy)
    call = check_call(
        x.shape,
        arguments.shape("filter_shape", filter_shape, max(x.ndim, 3)),
        (x.dtype, dy.dtype),
        groups=groups,
        **keywords,
    )
    _check_dy(dy, call)
    return steps.filter_grad(call, x, dy, Prologue(input_scale, input_bias, input_activation))


def _check_dy(dy: jax.Array, call: ConvCall) -> None:
    if dy.shape != call.shape("y"):
        raise ValueError(
            f"dy has shape {dy.shape}, but an input {call.shape('x')} and a filter {call.shape('w')} give an output "
            f"{call.shape('y')}; pass the same stride, padding, dilation and layout as to conv"
        )
