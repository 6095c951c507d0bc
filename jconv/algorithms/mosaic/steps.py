"""A kernel's prologue and epilogue: what happens to a value as it enters, and to a sum as it leaves.

Without a fusion both are the identity. All of it is float32 arithmetic on registers.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jconv.work import Work

Cells = dict[str, jax.Array]
"""One position, or one tile, of some arrays, by the names of `jconv.work`."""


@dataclasses.dataclass(frozen=True)
class Steps:
    """`vectors` go by name and `m`, the index along a depthwise multiplier. `wanted` gives a mask, if there is one."""

    work: Work
    vectors: dict[tuple[str, int], jax.Array]

    def enter(self, cells: Cells, wanted: Callable[[], jax.Array | None]) -> jax.Array:
        """An operand of the convolution: the activated `x`, or `dy` taken back through the activation."""
        work = self.work
        if "gate" in cells:
            return _ACTIVATIONS[work.activation].pull_back(cells["gate"], cells["dy"])
        if "dy" in cells or not work.has_prologue:
            (value,) = cells.values()
            return value
        # Padding comes after the activation, so the copy engine's zeros will not do.
        return masked(wanted(), _ACTIVATIONS[work.input_activation].apply(self.affine(self.centred(cells["x"]))))

    def leave(self, total: jax.Array, cells: Cells, m: int, wanted: Callable[[], jax.Array | None]) -> Cells:
        """From a finished sum, the values of the outputs and the terms of the sums over each channel."""
        if "y" in self.work.results:
            return self.leave_as_y(total, cells, m, wanted)
        return self.leave_as_dx(total, cells, wanted)

    def leave_as_y(self, z: jax.Array, cells: Cells, m: int, wanted: Callable[[], jax.Array | None]) -> Cells:
        for term in (self.vectors.get(("bias", m)), cells.get("residual")):
            z = z if term is None else lax.add(z, term)
        y = _ACTIVATIONS[self.work.activation].apply(z)
        if "sum" not in self.work.results:
            return {"y": y, "z": z}
        stored = masked(wanted(), self.rounded(y))
        return {"y": y, "z": z, "sum": stored, "squares": lax.mul(stored, stored)}

    def leave_as_dx(self, grad: jax.Array, cells: Cells, wanted: Callable[[], jax.Array | None]) -> Cells:
        if not self.work.has_prologue:
            return {"dx": grad}
        x, scale = self.centred(cells["x"]), self.vectors.get(("input_scale", 0))
        grad = masked(wanted(), _ACTIVATIONS[self.work.input_activation].pull_back(self.affine(x), grad))
        dx = grad if scale is None else lax.mul(grad, scale)
        return {"dx": dx, "dinput_scale": lax.mul(grad, x), "dinput_bias": grad}

    def centred(self, x: jax.Array) -> jax.Array:
        centre = self.vectors.get(("input_centre", 0))
        return x if centre is None else lax.sub(x, centre)

    def affine(self, x: jax.Array) -> jax.Array:
        scale, bias = self.vectors.get(("input_scale", 0)), self.vectors.get(("input_bias", 0))
        x = x if scale is None else lax.mul(x, scale)
        return x if bias is None else lax.add(x, bias)

    def rounded(self, value: jax.Array) -> jax.Array:
        return lax.convert_element_type(lax.convert_element_type(value, self.work.spec.compute_dtype), jnp.float32)


def masked(wanted: jax.Array | None, value: jax.Array) -> jax.Array:
    return value if wanted is None else lax.select(wanted, value, lax.full_like(value, 0))


class _Activation(NamedTuple):
    """An entry of `activations.NAMED`, in the few instructions that a kernel bound by memory has to spare."""

    apply: Callable[[jax.Array], jax.Array]
    pull_back: Callable[[jax.Array, jax.Array], jax.Array]  # Of (input, gradient by the output).


def _relu(x: jax.Array) -> jax.Array:
    return lax.max(x, np.float32(0))  # Mosaic's maximum and minimum keep a NaN.


def _relu6(x: jax.Array) -> jax.Array:
    return lax.min(_relu(x), np.float32(6))


def _relu6_pull_back(x: jax.Array, grad: jax.Array) -> jax.Array:
    return masked((x > 0) & (x < 6), grad)


def _sigmoid(x: jax.Array) -> jax.Array:
    root = lax.rsqrt(1 + lax.exp(-x))  # One instruction, within 2 ulp. A division takes ten and a branch.
    return root * root


def _sigmoid_slope(x: jax.Array) -> jax.Array:
    return (s := _sigmoid(x)) * (1 - s)


def _normal_cdf(x: jax.Array) -> jax.Array:
    return 0.5 + 0.5 * lax.erf(x * math.sqrt(0.5))


def _gated(gate: Callable[[jax.Array], jax.Array], slope: Callable[[jax.Array], jax.Array]) -> _Activation:
    """`x * gate(x)`, from the gate and its slope."""
    return _Activation(lambda x: x * gate(x), lambda x, grad: grad * (gate(x) + x * slope(x)))


_A, _B = math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2u).

_ACTIVATIONS: dict[str | None, _Activation] = {
    None: _Activation(lambda x: x, lambda x, grad: grad),
    "relu": _Activation(_relu, lambda x, grad: masked(x > 0, grad)),
    "relu6": _Activation(_relu6, _relu6_pull_back),
    "sigmoid": _Activation(_sigmoid, lambda x, grad: grad * _sigmoid_slope(x)),
    "silu": _gated(_sigmoid, _sigmoid_slope),
    "gelu": _gated(_normal_cdf, lambda x: lax.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))),
    "gelu_tanh": _gated(
        lambda x: _sigmoid(x * (_A + _B * x * x)),
        lambda x: _sigmoid_slope(x * (_A + _B * x * x)) * (_A + 3 * _B * x * x),
    ),
    "hard_swish": _gated(lambda x: _relu6(x + 3) * (1 / 6), lambda x: _relu6_pull_back(x + 3, 0 * x + 1 / 6)),
}
