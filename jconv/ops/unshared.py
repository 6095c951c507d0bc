"""Convolutions with many filters: one for each sample, or for each region.

Both are a `vmap` of the primitive over its two operands, which makes one convolution with that many times the groups.
"""

import dataclasses
import functools
import math
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jconv.activations import ActivationLike
from jconv.algorithms.portable.common import cdiv
from jconv.errors import by
from jconv.layout import Layout
from jconv.ops.quantized import Operand, QuantizedLayer
from jconv.ops.shared import arguments
from jconv.ops.shared.arguments import Keywords
from jconv.ops.shared.call import ConvCall
from jconv.ops.shared.checks import check_call, check_copy
from jconv.primitives import sharding
from jconv.spec import ConvSpec, Pass


@arguments.checks_keywords
def per_sample_conv(
    x: Operand,
    w: Operand,
    bias: Operand | None = None,
    *,
    residual: Operand | None = None,
    activation: ActivationLike = None,
    groups: int = 1,
    out_scale: ArrayLike | None = None,
    out_zero_point: ArrayLike = 0,
    **keywords: Unpack[Keywords],
) -> Any:
    """Convolves sample `b` of `x` with `w[b]`. Takes `conv`'s keywords.

    Args:
      x: (batch, *size, in).
      w: (batch, *taps, in / groups, out): a batch axis in front of `conv`'s filter, in any layout.
      bias: (out,), for all samples.
      residual: of the output's shape, added after the bias.
      activation: as in `fused_conv`.
      out_scale: for `Quantized` operands, which follow `quantized_conv`. The samples share `w`'s scale.
      out_zero_point: likewise.

    Examples:
      >>> w = jnp.array([1.0, 10.0]).reshape(2, 1, 1, 1)
      >>> jconv.per_sample_conv(jnp.ones((2, 3, 1)), w)[..., 0].tolist()
      [[1.0, 1.0, 1.0], [10.0, 10.0, 10.0]]
    """
    layer = QuantizedLayer.of(x, w, bias, residual, activation, out_scale, out_zero_point, keywords)
    x_shape, w_shape = layer.x.shape, layer.w.shape
    if len(w_shape) != len(x_shape) + 1:
        raise ValueError(
            f"x has shape {x_shape}, so w needs {len(x_shape) + 1} axes, a batch of filters, but has shape {w_shape}; "
            "for one filter, call conv"
        )
    call = check_call(x_shape, w_shape[1:], layer.dtypes, groups=groups, **layer.keywords)
    if w_shape[0] != call.spec.batch:
        raise ValueError(f"x has {call.spec.batch} samples but w has {w_shape[0]} filters; give each sample one")
    return layer.run(_PerSample(**vars(call)), "forward")


@arguments.checks_keywords
def local_share_conv(
    x: ArrayLike, w: ArrayLike, bias: ArrayLike | None = None, *, groups: int = 1, **keywords: Unpack[Keywords]
) -> jax.Array:
    """`conv` with a filter for each of the equal regions that tile the output. Takes `conv`'s keywords.

    Windows read across the borders between regions. One region is `conv`; one to each output is a locally connected
    layer.

    Args:
      x: (batch, *size, in).
      w: (*regions, *taps, in / groups, out): an axis for each spatial one in front of `conv`'s filter, in any layout.
      bias: (out,).

    Examples:
      >>> w = jnp.array([1.0, 10.0]).reshape(2, 1, 1, 1)
      >>> jconv.local_share_conv(jnp.ones((1, 4, 1)), w).ravel().tolist()
      [1.0, 1.0, 10.0, 10.0]
    """
    x, w = arguments.array("x", x), arguments.array("w", w)
    rank, odd = divmod(w.ndim - 2 - bool(arguments.block(keywords.get("layout"))), 2)
    if odd or not 1 <= rank <= 3 or w.ndim - rank - x.ndim not in (0, 1):
        raise ValueError(
            f"w has shape {w.shape}, but for x {x.shape} needs a count of regions for each spatial axis and then a "
            "filter, such as (2, 2, 3, 3, in, out) in 2-D"
        )
    call = check_call(x.shape, w.shape[rank:], (x.dtype, w.dtype), groups=groups, **keywords)
    regions, out_size = w.shape[:rank], call.spec.out_size
    if any(map(jax.export.is_symbolic_dim, out_size)):
        raise ValueError(f"regions need an output of known size, not {by(out_size)}; only the batch may be symbolic")
    if 0 in regions or any(n % count for n, count in zip(out_size, regions)):
        raise ValueError(
            f"w's {by(regions)} regions do not divide the {by(out_size)} output; change their number, or the padding"
        )
    return _PerRegion(**vars(call)).run("forward", x, w, bias)


@dataclasses.dataclass(frozen=True)
class _PerSample(ConvCall):
    def convolve(self, pass_name: Pass, spec: ConvSpec, x: jax.Array, w: jax.Array) -> jax.Array:
        one = spec.replace(batch=1)
        convolve = functools.partial(super().convolve, pass_name, one)
        # The broadcast is for a quantized layer's zero point, which is one image that meets every filter.
        samples = jnp.broadcast_to(x[None].swapaxes(0, spec.layout.x[0] + 1), (w.shape[0], *one.x_shape))
        if jax.export.is_symbolic_dim(w.shape[0]):  # The number of groups cannot be symbolic.
            y = lax.map(lambda pair: convolve(*pair), (samples, w))
        else:
            y = sharding.vmap_on_shards(convolve, samples, w)
        return y.swapaxes(0, spec.layout.y[0] + 1)[0]


@dataclasses.dataclass(frozen=True)
class _PerRegion(ConvCall):
    def convolve(self, pass_name: Pass, spec: ConvSpec, x: jax.Array, w: jax.Array) -> jax.Array:
        # Channels last keeps the chain of transposes short. JAX 0.11's CPU fails to compile some long ones.
        rank, layout, last = spec.rank, spec.layout, Layout.channels_last(spec.rank)
        regions, count = w.shape[:rank], math.prod(w.shape[:rank])
        x = layout.convert("x", x, last)
        w = jax.vmap(lambda w: layout.convert("w", w, last))(w.reshape(count, *spec.w_shape))
        outputs = [n // count for n, count in zip(spec.out_size, regions)]
        spans = tuple((n - 1) * s + reach for n, s, reach in zip(outputs, spec.stride, spec.reach))
        padded = [(count + 1) * n * s + reach for count, n, s, reach in zip(regions, outputs, spec.stride, spec.reach)]
        check_copy("local_share_conv", (spec.batch, *padded, spec.in_channels), spec)
        for i in range(rank):
            x = _windows(x, 2 * i + 1, regions[i], outputs[i] * spec.stride[i], spans[i], spec.padding[i][0])
            x = jnp.moveaxis(x, 2 * i + 1, i)
        region = spec.replace(size=spans, padding=((0, 0),) * rank, layout=last)
        convolve = jax.vmap(functools.partial(super().convolve, pass_name, region))
        y = convolve(x.reshape(count, *region.x_shape), w)
        # Each axis of regions goes just ahead of the axis that it tiles.
        y = jnp.moveaxis(y.reshape(*regions, *region.y_shape), range(rank), range(1, 2 * rank, 2))
        for i in range(rank):  # Explicit sharding follows only one merge at a time.
            y = lax.collapse(y, i + 1, i + 3)
        return last.convert("y", y, layout)


def _windows(x: jax.Array, axis: int, count: int, step: int, span: int, low: int) -> jax.Array:
    """Splits an axis in two: `count` windows, `step` apart and the first at `-low`, of `span` cells each.

    They are put together from shifted slices. A gather's gradient would be a scatter, which a GPU sums in any order.
    """
    pieces = cdiv(span, step)
    length = (count + pieces - 1) * step
    widths = [(max(low, 0), max(length - low - n, 0)) if i == axis else (0, 0) for i, n in enumerate(x.shape)]
    x = lax.slice_in_dim(jnp.pad(x, widths), max(-low, 0), max(-low, 0) + length, axis=axis)
    x = x.reshape(*x.shape[:axis], count + pieces - 1, step, *x.shape[axis + 1 :])
    x = jnp.concatenate([lax.slice_in_dim(x, i, i + count, axis=axis) for i in range(pieces)], axis + 1)
    return lax.slice_in_dim(x, 0, span, axis=axis + 1)
