"""A norm whose statistics lie within each image, as a unit that is planned: layer, RMS, group and instance norm.

    n = (x + input_bias - mean) * factor
    y = activation(n * scale + bias + residual)

`factor` is one over the deviation. The forward pass also gives it and `mean`, and the backward pass takes them.

With a branch, the forward pass gives `stream = x + gain * (branch + input_bias)`, and normalises that. The backward
pass takes the stream as `x`, and takes `branch` and `input_bias` for zeros without reading them.

`NormSpec` and `Norm` have those members of `ConvSpec` and `Work` that planning and lowering read.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jconv import activations, formulas
from jconv.errors import by, in_brief
from jconv.layout import Layout, Role
from jconv.spec import Pass
from jconv.work import Arrays

VECTORS = ("input_bias", "scale", "bias")
STATISTICS = ("mean", "factor")


@dataclasses.dataclass(frozen=True)
class NormSpec:
    """Channels are last. With `groups`, a statistic is of one group in one image; without, of one position."""

    batch: int
    size: tuple[int, ...]
    channels: int
    groups: int | None
    is_centred: bool
    epsilon: float
    is_modulated: bool  # Each image has `VECTORS` of its own.
    in_dtype: np.dtype
    compute_dtype: np.dtype  # Of `y` and the residual. The arithmetic is float32.

    is_empty = is_integer = False
    sum_dtype = np.dtype("float32")
    precision = lax.Precision.HIGHEST

    @property
    def is_symbolic(self) -> bool:
        return any(map(jax.export.is_symbolic_dim, self.x_shape))

    def replace(self, **changes: Any) -> NormSpec:
        return dataclasses.replace(self, **changes)

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def layout(self) -> Layout:
        return Layout.channels_last(self.rank)

    @property
    def x_shape(self) -> tuple[int, ...]:
        return self.batch, *self.size, self.channels

    y_shape = x_shape

    @property
    def kind(self) -> str:
        if self.groups is None:
            return "layer_norm" if self.is_centred else "rms_norm"
        return "instance_norm" if self.groups == self.channels else "group_norm"

    @property
    def brief(self) -> str:
        return f"{in_brief(self.in_dtype)} {by(self.x_shape)} {self.kind}"

    def averaged(self, value: jax.Array) -> jax.Array:
        """The mean over each statistic's elements, in the shape of the statistics."""
        if self.groups is None:
            return value.mean(-1, keepdims=True)
        grouped = value.reshape(*value.shape[:-1], self.groups, -1)
        by_group = grouped.mean((*range(1, self.rank + 1), -1), keepdims=True)
        by_channel = jnp.broadcast_to(by_group, (*by_group.shape[:-1], grouped.shape[-1]))
        return by_channel.reshape(*by_group.shape[:-2], self.channels)

    def __repr__(self) -> str:
        return f"NormSpec({self.brief})"


@dataclasses.dataclass(frozen=True)
class Norm:
    """One pass of a norm. `given` are `x`, and those of `branch`, `VECTORS` and `residual` that it has."""

    spec: NormSpec
    given: tuple[str, ...]
    activation: str | None = None
    is_backward: bool = False
    adds: bool = False  # The backward pass adds `dstream` to `dx`: the gradient from the other readers of `x`.
    branch_dtype: np.dtype | None = None
    gain: float = 1.0  # Of the branch.

    is_fused = False  # It is not taken apart.

    def replace(self, **changes: Any) -> Norm:
        return dataclasses.replace(self, **changes)

    def with_a_branch(self, dtype: np.dtype, gain: float, has_bias: bool) -> Norm:
        given = "x", "branch", *["input_bias"] * has_bias, *(name for name in self.given[1:] if name != "input_bias")
        return self.replace(given=given, branch_dtype=dtype, gain=gain)

    @property
    def has_branch(self) -> bool:
        return "branch" in self.given

    @property
    def addends(self) -> tuple[str, ...]:
        """What is added to `x` before its statistics are taken."""
        return tuple(name for name in self.given if name in ("branch", "input_bias"))

    @property
    def operands(self) -> tuple[str, ...]:
        return (*self.given, *STATISTICS, "dy", *["dstream"] * self.adds) if self.is_backward else self.given

    @property
    def results(self) -> tuple[str, ...]:
        if self.is_backward:
            return tuple(f"d{name}" for name in self.given)
        return "y", *["stream"] * self.has_branch, *STATISTICS

    @property
    def passes(self) -> tuple[Pass, ...]:
        return ("input_grad",) if self.is_backward else ("forward",)

    @property
    def fused_steps(self) -> tuple[str, ...]:
        after = [name for name in self.given if name not in ("x", *self.addends)]
        return *self.addends, self.spec.kind, *after, *formulas.labels(self.activation)

    @property
    def description(self) -> dict[str, Any]:
        return {"norm": dataclasses.asdict(self)}

    def role(self, name: str) -> Role:
        """That of a convolution's array which is split over devices in the same way."""
        return "w" if name.removeprefix("d") in VECTORS and not self.spec.is_modulated else "x"

    def shape(self, name: str) -> tuple[int, ...]:
        spec, by_channel = self.spec, (*(1,) * self.spec.rank, self.spec.channels)
        if name in STATISTICS:
            return (spec.batch, *by_channel) if spec.groups else (*spec.x_shape[:-1], 1)
        if name.removeprefix("d") in VECTORS:
            return spec.batch if spec.is_modulated else 1, *by_channel
        return spec.x_shape

    def dtype(self, name: str) -> np.dtype:
        spec = self.spec
        dtypes = {"x": spec.in_dtype, "stream": spec.in_dtype, "y": spec.compute_dtype, "residual": spec.compute_dtype}
        dtypes["branch"] = spec.in_dtype if self.branch_dtype is None else self.branch_dtype
        return dtypes.get(name.removeprefix("d"), spec.sum_dtype)

    def stream(self, arrays: Arrays) -> jax.Array:
        """`x`, with any branch."""
        if not self.has_branch:
            return arrays["x"]
        x, branch, *bias = (arrays[name].astype(jnp.float32) for name in ("x", *self.addends))
        return (x + self.gain * sum(bias, branch)).astype(self.spec.in_dtype)

    def centred(self, arrays: Arrays) -> tuple[jax.Array, jax.Array]:
        """The input less its mean, and that mean. With a branch, `x` must be the stream."""
        x = arrays["x"].astype(jnp.float32)
        x = x + arrays["input_bias"] if self.addends == ("input_bias",) else x
        mean = arrays["mean"] if "mean" in arrays else self.spec.averaged(x)
        return (x - mean, mean) if self.spec.is_centred else (x, jnp.zeros_like(mean))

    def finished(self, n: jax.Array, arrays: Arrays) -> jax.Array:
        """`y`, from the normalised input."""
        z = n * arrays["scale"] if "scale" in arrays else n
        z = sum((arrays[name].astype(z.dtype) for name in ("bias", "residual") if name in arrays), z)
        return activations.resolve("activation", self.activation)(z).astype(self.spec.compute_dtype)

    def forward(self, stream: jax.Array, *others: jax.Array) -> list[jax.Array]:
        """The norm's meaning, in lax's ops. The fusion pass must know it again, after another has written it out."""
        arrays = dict(zip(self.given, (stream, *others)))
        x, mean = self.centred(arrays)
        factor = lax.rsqrt(self.spec.averaged(x * x) + self.spec.epsilon)
        return [self.finished(x * factor, arrays), mean, factor]
