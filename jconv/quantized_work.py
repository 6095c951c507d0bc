"""A quantized layer as one piece of work: exact int32 sums, and then float32 steps that are each rounded once.

    u = float32(conv(x - x_zero_point, w) + bias_steps) * scale + bias_rest
    z = u + (residual - residual_zero_point) * residual_scale
    y = clip(round(activation(z) / out_scale) + out_zero_point)

A residual of floats has no scale, and a result of floats no `out_scale`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jconv import activations, formulas
from jconv.rounding import divide, settled
from jconv.spec import ConvSpec
from jconv.work import ROLE_OF, Arrays, Work

EXACT_ACTIVATIONS = ("relu", "relu6")
"""Those that give the same bits wherever they are computed."""


class Border(NamedTuple):
    """Along one axis, the outputs from `first` to `last` share a row of `offsets`, and each other has its own."""

    first: int
    last: int
    size: int

    @property
    def outputs(self) -> np.ndarray:
        """One for each row."""
        return np.r_[: self.first + 1, self.last + 1 : self.size]

    def row(self, output: Any) -> Any:
        """Past the end, the last."""
        first, last, end = map(np.int32, (self.first, self.last, self.size - 1))
        return lax.min(output, first) + lax.min(lax.max(output, last), end) - last


@dataclasses.dataclass(frozen=True, repr=False)
class QuantizedWork(Work):
    """Its one pass gives int32, and `y` is in `out_dtype`."""

    out_dtype: str = "int8"
    residual_dtype: str | None = None

    @functools.cached_property
    def borders(self) -> tuple[Border, ...]:
        spec, found = self.spec, []
        for n, size, stride, reach, (low, _) in zip(spec.size, spec.out_size, spec.stride, spec.reach, spec.padding):
            first, last = max(-(-low // stride), 0), min((n + low - reach) // stride, size - 1)
            found.append(Border(first, last, size) if first <= last else Border(0, 0, size))
        return tuple(found)

    @property
    def steps(self) -> list[str]:
        given = lambda name, step: [step] * (name in self.operands)
        after = [*given("bias_steps", "bias"), *given("residual", "residual"), *formulas.labels(self.activation)]
        return ["conv", "scale", *after, *given("out_scale", "quantize")]

    def dtype(self, name: str) -> np.dtype:
        others = {"x": "int8", "w": "int8", "residual": self.residual_dtype, "y": self.out_dtype}
        return np.dtype(others.get(name, "float32" if name.endswith(("scale", "rest")) else "int32"))

    def shape(self, name: str) -> tuple[int, ...]:
        if name in ROLE_OF:
            return super().shape(name)
        return (1,) if name.endswith("zero_point") else (self.spec.out_channels,)

    def offsets(self, arrays: Arrays) -> jax.Array | None:
        """What `conv(x, w)` lacks, as (*rows of each border, channels). Padding takes no share of the zero point."""
        if "x_zero_point" not in arrays:
            return arrays.get("bias_steps")
        return arrays.get("bias_steps", 0) - arrays["x_zero_point"] * self._filter_sums(arrays["w"])

    def _filter_sums(self, w: jax.Array) -> jax.Array:
        """For each row of `offsets`, the sum over the taps that meet no padding."""
        spec = self.spec
        sums = jnp.moveaxis(w.transpose(spec.layout.w).sum(1, jnp.int32), 0, -1)
        for axis, border in enumerate(self.borders):
            meets = _meets_input(spec, axis, border.outputs).reshape(-1, spec.taps[axis], *(1,) * (spec.rank - axis))
            sums = jnp.where(meets, jnp.expand_dims(sums, axis), 0).sum(axis + 1, jnp.int32)
        return sums

    def reference(self, arrays: Arrays, convolve: Callable[[Arrays], Arrays]) -> Arrays:
        named = {name: self.spread(a, "y") for name, a in arrays.items() if a.ndim == 1}
        sums = convolve({"x": arrays["x"], "w": arrays["w"]})["y"]
        sums = sums if (offsets := self.offsets(arrays)) is None else sums + self._at_each_output(offsets)
        real = unwrapped(sums, named["bias_steps"]) if "bias_steps" in named else sums.astype(jnp.float32)
        real = settled(real * named["scale"])
        real = real + named["bias_rest"] if "bias_rest" in named else real
        if "residual_scale" in named:
            steps = arrays["residual"].astype(jnp.int32) - named["residual_zero_point"]
            real += settled(steps.astype(jnp.float32) * named["residual_scale"])
        elif "residual" in arrays:
            real += arrays["residual"].astype(jnp.float32)
        real = activations.resolve("activation", self.activation)(real)
        if "out_scale" in named:
            steps = jnp.round(divide(real, named["out_scale"]))
            steps = jnp.where(jnp.isnan(steps), 0, steps) + named["out_zero_point"].astype(jnp.float32)
            real = jnp.clip(steps, -128, 127)
        return {"y": real.astype(self.out_dtype)}

    def _at_each_output(self, offsets: jax.Array) -> jax.Array:
        if offsets.ndim == 1:
            return self.spread(offsets, "y")
        for axis, border in enumerate(self.borders):
            if len(border.outputs) > 1:
                offsets = jnp.take(offsets, border.row(lax.iota(jnp.int32, border.size)), axis=axis, mode="clip")
        rank = self.spec.rank
        return offsets[None].transpose(self.spec.layout.place("y", (0, rank + 1, *range(1, rank + 1))))


def result_dtype(work: Work, of_its_pass: np.dtype) -> np.dtype:
    return work.dtype("y") if isinstance(work, QuantizedWork) else of_its_pass


def largest_sum(spec: ConvSpec) -> int:
    """A bound on the sums of int8 products, whatever the zero point of `x`."""
    return math.prod(spec.w_shape) // spec.out_channels * 255 * 128


def unwrapped(sums: jax.Array, bias_steps: jax.Array) -> jax.Array:
    """`sums` in float32. Where the bias took one past the end of int32, its two terms are added as floats."""
    before, as_float = sums - bias_steps, lambda array: array.astype(jnp.float32)
    wrapped = (before ^ sums) & (bias_steps ^ sums) < 0
    return lax.select(wrapped, as_float(before) + as_float(bias_steps), as_float(sums))


def _meets_input(spec: ConvSpec, axis: int, outputs: np.ndarray) -> np.ndarray:
    """As (output, tap)."""
    taps = np.arange(spec.taps[axis])[:: -1 if spec.flip else 1]
    read = outputs[:, None] * spec.stride[axis] + taps * spec.dilation[axis] - spec.padding[axis][0]
    return (read >= 0) & (read < spec.size[axis])
