"""A checked call, and the steps on either side of the primitive."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jconv import activations, primitives
from jconv.activations import ActivationLike
from jconv.layout import Role
from jconv.ops.shared import arguments
from jconv.ops.shared.integers import saturate, saturating_add
from jconv.ops.shared.packing import AnyArray, Packing
from jconv.planning.options import Options
from jconv.spec import ROLES, ConvSpec, Pass

PADDING_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
"""NumPy's name for each."""


@dataclasses.dataclass(frozen=True)
class ConvCall:
    """One convolution as the user sees it. A variant with filters of its own kind overrides `convolve`."""

    spec: ConvSpec
    out_dtype: np.dtype
    options: Options
    packing: Packing
    padding_mode: str
    border: tuple[tuple[int, int], ...]  # What `padding_mode` adds to x before the primitive sees it.

    def shape(self, role: Role) -> tuple[int, ...]:
        """The shape of the user's array."""
        return self.packing.outer_shape(role, (self._bare_spec if role == "x" else self.spec).shape(role))

    def channels(self, role: Role) -> int:
        return self.spec.in_channels if role == "x" else self.spec.out_channels

    def run(
        self,
        pass_name: Pass,
        a: jax.Array,
        b: jax.Array,
        bias: ArrayLike | None = None,
        residual: ArrayLike | None = None,
        activation: ActivationLike = None,
    ) -> jax.Array:
        """Computes a pass from the user's arrays, and its epilogue."""
        role_a, role_b, role_out = ROLES[pass_name]
        out = self.convolve(pass_name, self.spec, self.enter(role_a, a), self.enter(role_b, b))
        return self.epilogue(role_out, self.leave(role_out, out), bias, residual, activation)

    def convolve(self, pass_name: Pass, spec: ConvSpec, a: jax.Array, b: jax.Array) -> jax.Array:
        """Binds the primitive, for this call's spec or one derived from it."""
        out_dtype = spec.sum_dtype if self.spec.is_integer else self.out_dtype
        return primitives.convolve(pass_name, a, b, spec=spec, out_dtype=out_dtype, options=self.options)

    def enter(self, role: Role, array: jax.Array) -> jax.Array:
        """The user's array as the primitive takes it."""
        if self.spec.is_integer or arguments.is_integer(array.dtype):
            array = array.astype(self.spec.compute_dtype)
        array = self.packing.inner(role, array)
        return self._add_border(array) if role == "x" and self.padding_mode != "zeros" else array

    def leave(self, role: Role, array: jax.Array) -> jax.Array:
        """The adjoint of `enter`."""
        if role == "x" and self.padding_mode != "zeros":
            bare = jax.ShapeDtypeStruct(self._bare_spec.x_shape, array.dtype)
            (array,) = jax.linear_transpose(self._add_border, bare)(array)
        return self.packing.outer(role, array)

    def prologue(
        self, x: jax.Array, scale: ArrayLike | None, bias: ArrayLike | None, activation: ActivationLike
    ) -> jax.Array:
        """`activation(x * scale + bias)`, for the user's `x`."""
        if scale is None and bias is None and activation is None:
            return x
        if self.spec.is_integer:
            raise TypeError("input_scale, input_bias and input_activation need floats; pass compute_dtype=float32")
        dtype = jnp.promote_types(x.dtype, self.spec.compute_dtype)
        x = x.astype(jnp.promote_types(dtype, self.spec.sum_dtype))
        if scale is not None:
            x *= self.place("x", "input_scale", arguments.array("input_scale", scale)).astype(x.dtype)
        if bias is not None:
            x += self.place("x", "input_bias", arguments.array("input_bias", bias)).astype(x.dtype)
        return activate("input_activation", activation, x).astype(dtype)

    def epilogue(
        self,
        role: Role,
        out: jax.Array,
        bias: ArrayLike | None = None,
        residual: ArrayLike | None = None,
        activation: ActivationLike = None,
    ) -> jax.Array:
        """`activation(out + bias + residual)` in `out_dtype`, for a result in the user's form."""
        terms = {}
        if bias is not None:
            terms["bias"] = self.place(role, "bias", arguments.array("bias", bias))
        if residual is not None:
            terms["residual"] = arguments.shaped("residual", residual, out.shape, "the output's")
        if not arguments.is_integer(self.out_dtype):
            if terms or activation is not None:
                # Adding in the dtype of the sums means that the bias's gradient is summed in it too.
                dtype = jnp.result_type(jnp.float32, self.spec.sum_dtype, self.out_dtype)
                out = sum((term.astype(dtype) for term in terms.values()), out.astype(dtype))
            return activate("activation", activation, out).astype(self.out_dtype)
        for name, term in terms.items():
            if not arguments.is_integer(term.dtype):
                raise TypeError(
                    f"a {term.dtype} {name} cannot be added to integer sums; pass an integer one, or out_dtype=float32"
                )
            out = saturating_add(out, saturate(term, out.dtype))
        if not activations.is_among(activation, "relu", "relu6"):
            raise TypeError(f"integer results take 'relu' or 'relu6', not {activation!r}; pass out_dtype=float32")
        named = activations.name_of(activation) if callable(activation) else activation  # jax.nn.relu6 gives floats.
        return saturate(activate("activation", named, out), self.out_dtype)

    def place(self, role: Role, name: str, array: AnyArray) -> AnyArray:
        """Reshapes a value for each channel, or for each element, to broadcast against the user's `x` or `y`."""
        channels, whole = self.channels(role), self.shape(role)
        per_channel = self.packing.per_channel_shape(role, channels)
        if array.shape == (channels,):
            return array.reshape(per_channel)
        placed = (1,) * (len(whole) - array.ndim) + array.shape
        if array.ndim < 2 or placed not in (per_channel, whole):
            raise ValueError(
                f"{name} has shape {array.shape}, but goes with an array {whole} of {channels} channels; "
                f"pass shape ({channels},)"
            )
        return array.reshape(placed)

    @property
    def _bare_spec(self) -> ConvSpec:
        return self.spec.replace(size=tuple(n - low - high for n, (low, high) in zip(self.spec.size, self.border)))

    def _add_border(self, x: jax.Array) -> jax.Array:
        widths = self.spec.layout.place("x", [(0, 0), (0, 0), *self.border])
        if self.padding_mode == "replicate":
            return repeat_edges(x, widths)
        return jnp.pad(x, widths, PADDING_MODES[self.padding_mode])


def repeat_edges(array: jax.Array, widths: Sequence[tuple[int, int]]) -> jax.Array:
    """`jnp.pad(array, widths, "edge")`. That slices even the axes that it leaves alone, which a split batch refuses."""
    for axis, counts in enumerate(widths):
        if any(counts):
            low, high = (jnp.repeat(lax.index_in_dim(array, i, axis), n, axis) for i, n in zip((0, -1), counts))
            array = lax.concatenate([low, array, high], axis)
    return array


def activate(argument: str, activation: ActivationLike, x: jax.Array) -> jax.Array:
    y = activations.resolve(argument, activation)(x)
    if jnp.shape(y) != x.shape:
        raise ValueError(f"{argument} must be elementwise, but turned shape {x.shape} into {jnp.shape(y)}")
    return y
