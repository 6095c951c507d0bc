"""The sums of squeeze and excitation, as a unit that is planned as a norm is. Each is over one image's positions.

    z = (x + input_bias) * scale + bias
    total = sum(dy * activation(z))

`by_scale` and `by_bias` are the slopes of `total`. The forward pass has no `dy`, and its `total` is the squeeze. That
of the backward pass is the gate's gradient. Where nothing is differentiated, `Squeezing` spares that pass.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jconv import activations
from jconv.norms import VECTORS, Norm, NormSpec
from jconv.work import SQUEEZE, Arrays, Work

SUMS = ("total", "by_scale", "by_bias")


class SqueezeSpec(NormSpec):
    """It has no statistics, so its `groups` are 0, as no norm's are. `compute_dtype` is that of `dy`."""

    kind = "squeeze"


class Squeeze(Norm):
    @classmethod
    def of(cls, shape: tuple[int, ...], in_dtype: Any, dy_dtype: Any, activation: str | None) -> "Squeeze":
        """The forward pass, with channels last."""
        dtypes = jnp.dtype(in_dtype), jnp.dtype(dy_dtype)
        spec = SqueezeSpec(shape[0], shape[1:-1], shape[-1], 0, False, 0.0, False, *dtypes)
        return cls(spec, ("x", *VECTORS), activation)

    @property
    def operands(self) -> tuple[str, ...]:
        return (*self.given, "dy") if self.is_backward else self.given

    @property
    def results(self) -> tuple[str, ...]:
        return SUMS

    @property
    def fused_steps(self) -> tuple[str, ...]:
        return *(step for step in super().fused_steps if step != self.spec.kind), self.spec.kind

    @property
    def positions(self) -> tuple[int, ...]:
        """The axes that are summed."""
        return tuple(range(1, self.spec.rank + 1))

    def shape(self, name: str) -> tuple[int, ...]:
        return (self.spec.batch, *super().shape("scale")[1:]) if name in SUMS else super().shape(name)

    def activated(self, x: jax.Array, input_bias: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
        return activations.resolve("activation", self.activation)((x.astype(jnp.float32) + input_bias) * scale + bias)

    def terms(self, arrays: Arrays) -> list[jax.Array]:
        """What each of `SUMS` is the sum of."""
        centred = arrays["x"].astype(jnp.float32) + arrays["input_bias"]
        z = centred * arrays["scale"] + arrays["bias"]
        dy = arrays["dy"].astype(jnp.float32) if "dy" in arrays else jnp.ones_like(z)
        value, slope = jax.jvp(activations.resolve("activation", self.activation), [z], [dy])
        return [value * dy, slope * centred, slope]


@dataclasses.dataclass(frozen=True, repr=False)
class Squeezing(Work):
    """A forward pass that takes the squeeze of its output too. It has all of `SQUEEZE` and an activation, or none.

    pooled = sum(squeeze_activation((y - squeeze_centre) * squeeze_scale + squeeze_bias))
    """

    squeeze_activation: str | None = None

    @property
    def layer(self) -> Work:
        operands = tuple(name for name in self.operands if name not in SQUEEZE)
        return Work(self.spec, operands, ("y",), self.input_activation, self.activation)

    @property
    def steps(self) -> list[str]:
        return [*super().steps, *["squeeze"] * ("pooled" in self.results)]

    def pooled(self, y: jax.Array, arrays: Arrays) -> jax.Array:
        z = y.astype(self.spec.sum_dtype)
        if "squeeze_scale" in arrays:
            centre, scale, bias = (self.spread(arrays[name], "y") for name in SQUEEZE)
            z = activations.resolve("activation", self.squeeze_activation)((z - centre) * scale + bias)
        return z.sum(self.spec.layout.y[2:], keepdims=True)

    def _forward(self, arrays: Arrays, convolve: Callable[[Arrays], Arrays]) -> Arrays:
        if self.activation or {"bias", "gain", "residual"} & {*self.operands}:
            y = super()._forward(arrays, convolve)["y"]
        else:  # With no casts in between, so that the fusion pass knows it again.
            y = convolve({"x": self.prologue(arrays), "w": arrays["w"]})["y"].astype(self.spec.compute_dtype)
        return {"y": y, "pooled": self.pooled(y, arrays)}
