"""The description of one convolution, which everything below `ops` takes and trusts."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jconv.errors import by, in_brief
from jconv.layout import Layout, Role

Pass = Literal["forward", "input_grad", "filter_grad"]

PASSES: tuple[Pass, ...] = ("forward", "input_grad", "filter_grad")

ROLES: dict[Pass, tuple[Role, Role, Role]] = {
    "forward": ("x", "w", "y"),
    "input_grad": ("y", "w", "x"),
    "filter_grad": ("x", "y", "w"),
}
"""Each pass's first operand, second operand and result."""

LONGEST_AXIS = 2**31 - 1
"""The most cells that padding may bring an axis to. Positions along it are int32."""

LARGEST_COPY, COPY_FACTOR = 2**26, 16
"""An array that an op makes may have so many values, or else so many for each of the layer's products and inputs."""


@dataclasses.dataclass(frozen=True, repr=False)
class ConvSpec:
    """A convolution's shapes and arithmetic, shared by its three passes.

    Along each axis, output `o` at tap `t` reads input `o * stride - low + t * dilation`, or zero outside the input.
    With `flip` that input meets tap `taps - 1 - t`. Padding may be negative. `batch` and `size` may be symbolic.
    """

    batch: int
    size: tuple[int, ...]
    taps: tuple[int, ...]
    in_channels: int
    out_channels: int
    groups: int
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    flip: bool
    layout: Layout
    compute_dtype: np.dtype
    precision: lax.Precision = lax.Precision.DEFAULT

    def replace(self, **changes: Any) -> "ConvSpec":
        return dataclasses.replace(self, **changes)

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def reach(self) -> tuple[int, ...]:
        """How many inputs a window spans along each axis."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.taps, self.dilation))

    @property
    def out_size(self) -> tuple[int, ...]:
        axes = zip(self.size, self.padding, self.reach, self.stride)
        return tuple((n + low + high - reach) // s + 1 for n, (low, high), reach, s in axes)

    @property
    def x_shape(self) -> tuple[int, ...]:
        return self.layout.place("x", (self.batch, self.in_channels, *self.size))

    @property
    def w_shape(self) -> tuple[int, ...]:
        return self.layout.place("w", (self.out_channels, self.in_channels // self.groups, *self.taps))

    @property
    def y_shape(self) -> tuple[int, ...]:
        return self.layout.place("y", (self.batch, self.out_channels, *self.out_size))

    def shape(self, role: Role) -> tuple[int, ...]:
        return getattr(self, f"{role}_shape")

    @property
    def is_depthwise(self) -> bool:
        """Whether each output channel reads one input channel. A layer with a single input channel does."""
        return self.groups == self.in_channels

    @property
    def is_dense(self) -> bool:
        """A layer with one input channel is depthwise in form, but a matrix product in substance."""
        return not self.is_depthwise or self.groups == 1

    @property
    def is_pointwise(self) -> bool:
        """Whether each output cell reads just the input cell in its own place."""
        return set(self.taps) == set(self.stride) == {1} and set(self.padding) == {(0, 0)}

    @property
    def is_plain_product(self) -> bool:
        """Whether the layer is `x @ w` on its operands as they lie: 1x1, dense, and channels last."""
        return self.is_pointwise and self.groups == 1 and self.layout.x[1] == self.layout.y[1] == self.rank + 1

    @property
    def multiplier(self) -> int:
        """Output channels per group."""
        return self.out_channels // self.groups

    @property
    def is_symbolic(self) -> bool:
        return any(map(jax.export.is_symbolic_dim, (*self.x_shape, *self.w_shape)))

    @property
    def is_too_long(self) -> bool:
        """Whether padding, or cropping, takes an axis past `LONGEST_AXIS`."""
        axes = [
            axis
            for n, edges in zip(self.size, self.padding)
            if not any(map(jax.export.is_symbolic_dim, axis := (n, *edges)))
        ]
        return any((low or high) and n + abs(low) + abs(high) > LONGEST_AXIS for n, low, high in axes)

    @property
    def is_empty(self) -> bool:
        return any(n == 0 for n in (*self.x_shape, *self.w_shape, *self.y_shape))

    @property
    def is_integer(self) -> bool:
        return bool(jnp.issubdtype(self.compute_dtype, jnp.integer))

    @property
    def sum_dtype(self) -> np.dtype:
        """The dtype that products are summed in: 32 bits, or 64 where the operands have as many."""
        bits = 64 if self.compute_dtype.itemsize == 8 else 32
        return np.dtype(f"int{bits}" if self.is_integer else f"float{bits}")

    @property
    def multiply_adds(self) -> int:
        """The arithmetic of any one pass, counting products with padding."""
        return math.prod(self.y_shape) * math.prod(self.taps) * (self.in_channels // self.groups)

    def dwarfed_by(self, shape: Sequence[int]) -> bool:
        """Whether an array is too large to make for this layer. A symbolic batch counts as one image."""
        if self.replace(batch=1).is_symbolic:
            return False
        spec = self.replace(batch=1) if self.is_symbolic else self
        values = math.prod(n for n in shape if not jax.export.is_symbolic_dim(n))
        return values > max(LARGEST_COPY, COPY_FACTOR * (spec.multiply_adds + math.prod(spec.x_shape)))

    def with_out_size(self, out_size: tuple[int, ...]) -> "ConvSpec":
        """Sets the high padding to give `out_size`. A stride leaves a choice; this takes the most symmetric."""
        padding = []
        for n, (low, _), reach, s, out in zip(self.size, self.padding, self.reach, self.stride, out_size):
            least = (out - 1) * s + reach - n - low
            high = least if jax.export.is_symbolic_dim(least) else min(max(low, least), least + s - 1)
            padding.append((low, high))
        return self.replace(padding=tuple(padding))

    @property
    def brief(self) -> str:
        """As in "f16 8x56x56x96 dw7x7/2": the input channels last, the taps, and the stride."""
        kind = "" if self.groups == 1 else "dw" if self.is_depthwise else f"g{self.groups}:"
        strides = self.stride[:1] if len(set(self.stride)) == 1 else self.stride
        taps = by(self.taps) + ("" if max(strides) == 1 else f"/{by(strides)}")
        return f"{in_brief(self.compute_dtype)} {by((self.batch, *self.size, self.in_channels))} {kind}{taps}"

    def __repr__(self) -> str:
        parts = [f"{self.compute_dtype.name} x{list(self.x_shape)} w{list(self.w_shape)}"]
        if self.groups != 1:
            parts.append(f"groups={self.groups}")
        parts += [f"{name}={by(v)}" for name in ("stride", "dilation") if set(v := getattr(self, name)) != {1}]
        if any(pair != (0, 0) for pair in self.padding):
            parts.append(f"padding={self.padding}".replace(" ", ""))
        if self.flip:
            parts.append("flip")
        return f"ConvSpec({' '.join(parts)})"
