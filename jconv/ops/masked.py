"""Convolution that keeps only some outputs, and how a mask moves through a layer."""

from typing import Unpack

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jconv.ops.shared import arguments
from jconv.ops.shared.arguments import IntsLike, Keywords, PaddingLike
from jconv.ops.shared.checks import check_call


@arguments.checks_keywords
def masked_conv(
    x: ArrayLike,
    w: ArrayLike,
    mask: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    groups: int = 1,
    **keywords: Unpack[Keywords],
) -> jax.Array:
    """`conv` where `mask` is not zero, and elsewhere exactly 0, even in place of a NaN. Takes `conv`'s keywords.

    Args:
      x: (batch, *size, in).
      w: (*taps, in / groups, out).
      bias: as in `conv`.
      mask: (*out_size,), bool or integer, for all samples and channels.

    Examples:
      >>> jconv.masked_conv(jnp.ones((1, 4, 1)), jnp.ones((2, 1, 1)), jnp.array([1, 0, 1])).ravel().tolist()
      [2.0, 0.0, 2.0]
    """
    x, w, mask = arguments.array("x", x), arguments.array("w", w), _checked(mask)
    call = check_call(x.shape, w.shape, (x.dtype, w.dtype), groups=groups, **keywords)
    spec = call.spec
    if mask.shape != spec.out_size:
        hint = "; propagate_mask makes that from a mask of the input" if mask.shape == spec.size else ""
        raise ValueError(
            f"mask has shape {mask.shape}, but must have the output's spatial shape, {spec.out_size}{hint}"
        )
    keep = (mask != 0)[None, None].transpose(spec.layout.place("y", range(spec.rank + 2)))
    keep = keep[..., None] if call.packing.block else keep
    keep = keep if call.packing.batched else keep.squeeze(spec.layout.y[0])
    return jnp.where(keep, call.run("forward", x, w, bias), 0)


@arguments.checks_keywords
def propagate_mask(
    mask: ArrayLike,
    filter_size: IntsLike,
    *,
    stride: IntsLike = 1,
    padding: PaddingLike = "VALID",
    dilation: IntsLike = 1,
) -> jax.Array:
    """Which outputs of a convolution have a tap on a non-zero cell of `mask`: 1 or 0, in `mask`'s dtype.

    Args:
      mask: (*size,), the input's spatial shape, bool or integer.
      filter_size: the taps: an int, or one per axis.
      stride: as in `conv`.
      padding: likewise.
      dilation: likewise.

    Examples:
      >>> jconv.propagate_mask(jnp.array([0, 0, 7, 0, 0, 0]), 3, padding="SAME").tolist()
      [0, 1, 1, 1, 0, 0]
    """
    mask = _checked(mask)
    if not 1 <= mask.ndim <= 3:
        raise ValueError(f"mask has shape {mask.shape}, but takes only 1 to 3 spatial axes; vmap over any others")
    taps = arguments.per_axis("filter_size", filter_size, mask.ndim)
    spec = check_call(
        (*mask.shape, 1), (*taps, 1, 1), [jnp.dtype("int8")], stride=stride, padding=padding, dilation=dilation
    ).spec
    met = mask != 0
    for i in range(mask.ndim):
        starts = jnp.arange(spec.out_size[i]) * spec.stride[i] - spec.padding[i][0]
        cells = (*[slice(None)] * i, starts[:, None] + jnp.arange(taps[i]) * spec.dilation[i])
        met = met.at[cells].get(mode="fill", fill_value=False, wrap_negative_indices=False).any(i + 1)
    return met.astype(mask.dtype)


def _checked(mask: ArrayLike) -> jax.Array:
    mask = arguments.any_array("mask", mask)
    if mask.dtype != bool and not arguments.is_integer(mask.dtype):
        raise TypeError(f"mask has dtype {mask.dtype}, but selects and does not weigh; pass mask != 0")
    return mask
