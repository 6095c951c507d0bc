"""Rearranges arrays: into and out of blocked layouts, and filters between libraries."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jconv.errors import check_name
from jconv.layout import Layout
from jconv.ops.lax_conv import move_groups
from jconv.ops.quantize import Quantized
from jconv.ops.shared import arguments
from jconv.ops.shared.packing import merge_blocks, split_blocks

_LIBRARIES = ("jconv", "torch", "flax", "equinox")


def to_blocked(x: ArrayLike | Quantized, n: int) -> Any:
    """(batch, channels, height, width) to (batch, channels / n, height, width, n), for the layout `f"NCHW{n}"`.

    It serves (out, in, kh, kw) filters and (1, out, 1, 1) biases too, and `Quantized` arrays.

    Examples:
      >>> jconv.to_blocked(jnp.ones((2, 8, 5, 5)), 4).shape
      (2, 2, 5, 5, 4)
    """
    x, n = x if isinstance(x, Quantized) else arguments.any_array("x", x), arguments.integer("n", n)
    if n not in arguments.BLOCKED_LAYOUTS.values():
        raise ValueError(f"n must be 4, 32 or 64, but is {n}")
    if x.ndim != 4:
        raise ValueError(
            f"to_blocked takes (batch, channels, height, width), but x has shape {x.shape}; vmap over more"
        )
    if x.shape[1] % n:
        raise ValueError(
            f"x has {x.shape[1]} channels on axis 1, not a multiple of {n}; pad them with zeros, or is x channels last?"
        )
    return _rearrange(x, lambda array: split_blocks(array, n if array.shape[1] != 1 else 1))


def from_blocked(x: ArrayLike | Quantized) -> Any:
    """Undoes `to_blocked`.

    Examples:
      >>> jconv.from_blocked(jnp.ones((2, 2, 5, 5, 4))).shape
      (2, 8, 5, 5)
    """
    x = x if isinstance(x, Quantized) else arguments.any_array("x", x)
    if x.ndim != 5 or x.shape[-1] not in arguments.BLOCKED_LAYOUTS.values():
        raise ValueError(
            f"from_blocked takes (batch, channels / n, height, width, n) with n 4, 32 or 64, but x has shape {x.shape}"
        )
    every_channel = np.ones((x.shape[1], 1, 1, x.shape[-1]), np.int8)

    def merge(array: Any) -> Any:
        partly_broadcast = array.shape[1] * array.shape[-1] not in (1, every_channel.size)
        return merge_blocks(array * every_channel if partly_broadcast else array)

    return _rearrange(x, merge)


def _rearrange(x: jax.Array | Quantized, move: Callable[[Any], Any]) -> Any:
    if not isinstance(x, Quantized):
        return move(x)
    return Quantized(*(move(a.reshape((1,) * (x.ndim - a.ndim) + a.shape)) if a.ndim else a for a in Quantized(*x)))


@arguments.checks_keywords
def convert_filter(w: ArrayLike, source: str, target: str, transposed: bool = False, *, groups: int = 1) -> jax.Array:
    """A filter of one library as that of another: "jconv" (channels last), "torch", "flax" or "equinox".

    With a channels-first `layout`, jconv takes the "torch" form.

    Args:
      w: the weight of a 1-D to 3-D layer.
      transposed: whether it is a transposed layer's. Flax's and Equinox's have their taps reversed, and their two
        channel axes swapped. A Flax layer with `transpose_kernel=True` already has jconv's form.
      groups: the layer's. It matters only for a transposed one.

    Examples:
      >>> jconv.convert_filter(jnp.ones((16, 3, 5, 5)), "torch", "jconv").shape
      (5, 5, 3, 16)
    """
    if isinstance(w, Quantized):
        raise TypeError("w is Quantized; convert w.values, and put each scale and zero point on its channel's new axis")
    if not isinstance(transposed, bool | np.bool_):
        raise TypeError(f"transposed must be True or False, but is {transposed!r}; pass groups by keyword")
    w = arguments.any_array("w", w)
    check_name("source", source, _LIBRARIES)
    check_name("target", target, _LIBRARIES)
    groups = arguments.integer("groups", groups, minimum=1)
    if not 3 <= w.ndim <= 5:
        raise ValueError(f"w has shape {w.shape}, but a filter has 1 to 3 axes of taps and two of channels")
    first, last = Layout.channels_first(w.ndim - 2), Layout.channels_last(w.ndim - 2)
    layouts = {"jconv": last, "flax": last, "torch": first, "equinox": first}
    w = layouts[source].convert("w", w, first)
    if w.shape[0] % groups:
        raise ValueError(f"groups={groups} does not divide the {w.shape[0]} channels of this {source} filter")
    # Flax and Equinox slide their filter over an input stuffed with zeros; jconv and PyTorch take an adjoint.
    if transposed and (source in ("flax", "equinox")) != (target in ("flax", "equinox")):
        w = jnp.flip(move_groups(w, groups, 0, 1).swapaxes(0, 1), range(2, w.ndim))
    return first.convert("w", w, layouts[target])
