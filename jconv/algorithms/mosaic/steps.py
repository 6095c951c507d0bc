"""A kernel's prologue and epilogue: what happens to a value as it enters, and to a sum as it leaves.

Without a fusion both are the identity. All of it is float32 arithmetic on registers.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jconv.algorithms.mosaic import activations
from jconv.algorithms.mosaic.activations import masked
from jconv.squeezes import Squeezing
from jconv.work import SQUEEZE, Work

Cells = dict[str, jax.Array]
"""One position, or one tile, of some arrays, by the names of `jconv.work`."""


@dataclasses.dataclass(frozen=True)
class Steps:
    """`vectors` go by name and `m`, the index along a depthwise multiplier. `wanted` gives a mask, if there is one."""

    work: Work
    vectors: dict[tuple[str, int], jax.Array]

    def enter(self, cells: Cells, wanted: Callable[[], jax.Array | None]) -> jax.Array:
        """An operand of the convolution: `h`, or `dy` taken back to the convolution's output."""
        if "dy" in cells:
            dy = cells["dy"]
            if "y" in cells:
                dy = lax.add(dy, self.vectors["dsum", 0] + cells["y"] * (2 * self.vectors["dsquares", 0]))
            return self.activation(self.work.activation).pull_back(cells["gate"], dy) if "gate" in cells else dy
        if "h" in cells or not self.work.has_prologue:
            return cells.get("h", cells["x"])
        h = self.activation(self.work.input_activation).apply(self.affine(self.centred(cells["x"]), cells))
        h = _maybe(lax.mul, _maybe(lax.mul, h, cells.get("input_factor")), cells.get("excitation"))
        return masked(wanted(), h)  # Padding comes after the activation, so the copy engine's zeros will not do.

    def leave(self, total: jax.Array, cells: Cells, m: int, wanted: Callable[[], jax.Array | None]) -> Cells:
        """From a finished sum, the values of the outputs and the terms of the sums over each channel."""
        if "y" in self.work.results:
            return self.leave_as_y(total, cells, m, wanted)
        return self.leave_as_dx(total, cells, wanted)

    def leave_as_y(self, total: jax.Array, cells: Cells, m: int, wanted: Callable[[], jax.Array | None]) -> Cells:
        u = _maybe(lax.add, total, self.vectors.get(("bias", m)))
        z = _maybe(lax.add, _maybe(lax.mul, u, self.vectors.get(("gain", m))), cells.get("residual"))
        y = self.activation(self.work.activation).apply(z)
        if "pooled" in self.work.results:
            return {"y": y, "pooled": masked(wanted(), self.squeezed(self.rounded(y)))}
        if "sum" not in self.work.results:
            return {"y": y, "z": z, "u": u}
        stored = masked(wanted(), self.rounded(y))
        return {"y": y, "z": z, "u": u, "sum": stored, "squares": lax.mul(stored, stored)}

    def leave_as_dx(self, grad: jax.Array, cells: Cells, wanted: Callable[[], jax.Array | None]) -> Cells:
        grad = _maybe(lax.mul, grad, self.vectors.get(("row_scale", 0)))
        if not self.work.has_prologue:
            return {"dx": grad}
        x, activation, found = self.centred(cells["x"]), self.activation(self.work.input_activation), {}
        activated, grad = cells["h"] if "h" in cells else self.affine(x, cells), _maybe(lax.add, grad, cells.get("dh"))
        if "input_factor" in cells:
            found["dinput_factor"] = lax.mul(grad, activation.apply(activated))
            grad = lax.mul(grad, cells["input_factor"])
        grad = masked(wanted(), activation.pull_back(activated, grad))
        dx = _maybe(lax.mul, grad, self.vectors.get(("input_scale", 0)))
        return found | {"dx": dx, "dinput_scale": lax.mul(grad, x), "dinput_bias": grad, "dinput_residual": grad}

    def squeezed(self, y: jax.Array) -> jax.Array:
        assert isinstance(self.work, Squeezing)
        centre, scale, bias = (self.vectors.get((name, 0)) for name in SQUEEZE)
        z = _maybe(lax.add, _maybe(lax.mul, _maybe(lax.sub, y, centre), scale), bias)
        return self.activation(self.work.squeeze_activation).apply(z)

    def centred(self, x: jax.Array) -> jax.Array:
        return _maybe(lax.sub, x, self.vectors.get(("input_centre", 0)))

    def affine(self, x: jax.Array, cells: Cells) -> jax.Array:
        x = _maybe(lax.mul, x, self.vectors.get(("input_scale", 0)))
        return _maybe(lax.add, _maybe(lax.add, x, self.vectors.get(("input_bias", 0))), cells.get("input_residual"))

    def activation(self, name: str | None) -> activations.Activation:
        return activations.of(name, self.work.spec.compute_dtype)

    def rounded(self, value: jax.Array) -> jax.Array:
        return lax.convert_element_type(lax.convert_element_type(value, self.work.spec.compute_dtype), jnp.float32)


def _maybe(op: Callable[..., jax.Array], value: jax.Array, operand: jax.Array | None) -> jax.Array:
    return value if operand is None else op(value, operand)
