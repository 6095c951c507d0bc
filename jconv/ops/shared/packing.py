"""How the user's arrays differ from the primitives': they may lack a batch axis, and may hold channels in blocks."""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

import jax
import numpy as np

from jconv.layout import Layout, Role
from jconv.ops.shared import arguments
from jconv.ops.shared.arguments import LayoutLike

AnyArray = TypeVar("AnyArray", jax.Array, np.ndarray)


@dataclasses.dataclass(frozen=True)
class Packing:
    """Converts between the user's, outer, arrays and the inner ones, which are batched and in `layout`."""

    layout: Layout
    batched: bool
    block: int | None

    @classmethod
    def of(cls, x_shape: Sequence[int], w_shape: Sequence[int], layout: LayoutLike) -> "Packing":
        x_shape, w_shape = tuple(x_shape), tuple(w_shape)
        if block := arguments.block(layout):
            for name, shape, ranks in (("x", x_shape, (4, 5)), ("w", w_shape, (5,))):
                if len(shape) not in ranks or shape[-1] != block:
                    raise ValueError(
                        f"layout={layout!r} takes 5 axes, the last a block of {block} channels, but {name} has shape "
                        f"{shape}; pass to_blocked({name}, {block})"
                    )
            return cls(Layout.channels_first(2), len(x_shape) == 5, block)
        if not 3 <= len(w_shape) <= 5:
            raise ValueError(
                f"w has shape {w_shape}, but needs 1 to 3 axes of taps and two of channels, such as (3, 3, in, out)"
            )
        if len(x_shape) not in (len(w_shape), len(w_shape) - 1):
            raise ValueError(
                f"w of shape {w_shape} is a {len(w_shape) - 2}-D filter, so x needs {len(w_shape)} axes, or "
                f"{len(w_shape) - 1} without a batch, but has shape {x_shape}; reshape x, or vmap over its extra axes"
            )
        return cls(arguments.layout(layout, len(w_shape) - 2), len(x_shape) == len(w_shape), None)

    def inner_shape(self, role: Role, outer: Sequence[int]) -> tuple[int, ...]:
        shape = [*outer[:-4], outer[-4] * outer[-1], *outer[-3:-1]] if self.block else list(outer)
        if role != "w" and not self.batched:
            shape.insert(self.layout.axes(role)[0], 1)
        return tuple(shape)

    def outer_shape(self, role: Role, inner: Sequence[int]) -> tuple[int, ...]:
        shape = [*inner[:-3], inner[-3] // self.block, *inner[-2:], self.block] if self.block else list(inner)
        if role != "w" and not self.batched:
            del shape[self.layout.axes(role)[0]]
        return tuple(shape)

    def inner(self, role: Role, array: AnyArray) -> AnyArray:
        """A filter may have extra leading axes."""
        return (merge_blocks(array) if self.block else array).reshape(self.inner_shape(role, array.shape))

    def outer(self, role: Role, array: AnyArray) -> AnyArray:
        return (split_blocks(array, self.block) if self.block else array).reshape(self.outer_shape(role, array.shape))

    def per_channel_shape(self, role: Role, channels: int) -> tuple[int, ...]:
        """The shape in which one value for each channel broadcasts against the user's `x` or `y`."""
        return self.outer_shape(role, self.layout.place(role, (1, channels, *(1,) * self.layout.rank)))


def split_blocks(array: AnyArray, block: int) -> AnyArray:
    """(..., channels, height, width) to (..., channels / block, height, width, block)."""
    *leading, channels, height, width = array.shape
    return array.reshape(*leading, channels // block, block, height, width).swapaxes(-3, -2).swapaxes(-2, -1)


def merge_blocks(array: AnyArray) -> AnyArray:
    """The inverse of `split_blocks`."""
    *leading, blocks, height, width, block = array.shape
    return array.swapaxes(-2, -1).swapaxes(-3, -2).reshape(*leading, blocks * block, height, width)
