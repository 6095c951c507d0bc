"""Quantized arrays: integers that stand for `(values - zero_point) * scale`."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jconv.errors import dtype_or_none, warn
from jconv.ops.shared import arguments
from jconv.ops.shared.integers import saturating_add
from jconv.rounding import FULL_PRECISION_SCOPE, divide, settled

_DTYPES = ("int4", "uint4", "int8", "uint8", "int16", "uint16", "int32")


class _Fields(NamedTuple):
    # These names are the keys in users' checkpoints.
    values: Any
    scale: Any
    zero_point: Any


# A named tuple, because flax.serialization accepts those unregistered, and registering would import Flax.
@jax.tree_util.register_pytree_with_keys_class
class Quantized(_Fields):
    """An array of the real numbers `(values - zero_point) * scale`. An immutable pytree of its three fields.

    Args:
      values: int4, uint4, int8, uint8, int16, uint16 or int32.
      scale: positive, held as float32. It broadcasts against `values`.
      zero_point: within the range of `values`, held as int32. It broadcasts likewise.

    Examples:
      >>> jconv.Quantized(jnp.array([0, 128, 255], jnp.uint8), 0.5, 128).dequantize().tolist()
      [-64.0, 0.0, 63.5]
    """

    __slots__ = ()

    def __new__(cls, values: Any, scale: Any, zero_point: Any = 0) -> Quantized:
        if values is None or isinstance(values, int | jax.ShapeDtypeStruct | jax.P | jax.sharding.Sharding):
            return cls._make((values, scale, zero_point))  # Describes a Quantized, as `vmap`'s `in_axes` does.
        values = arguments.any_array("values", values)
        dtype = quantized_dtype("the dtype of values", values.dtype)
        scale, zero_point = checked_scale("scale", scale), checked_zero_point("zero_point", zero_point, dtype)
        for name, field in (("scale", scale), ("zero_point", zero_point)):
            _check_broadcasts(name, field, values.shape)
        return cls._make((values, scale, zero_point))

    @property
    def shape(self) -> tuple[int, ...]:
        """That of `values`."""
        return self.values.shape

    @property
    def ndim(self) -> int:
        """That of `values`."""
        return self.values.ndim

    @property
    def dtype(self) -> np.dtype:
        """That of `values`."""
        return self.values.dtype

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The real numbers, computed in float32."""
        with jax.named_scope(FULL_PRECISION_SCOPE):
            steps = saturating_add(jnp.asarray(self.values).astype(jnp.int32), -jnp.asarray(self.zero_point))
            return settled(steps.astype(jnp.float32) * self.scale).astype(dtype)

    def _no_arithmetic(self, _: Any) -> NoReturn:
        """A tuple's `+` and `*` would join and repeat the fields."""
        raise TypeError("a Quantized has no arithmetic; dequantize() it, or pass it to quantized_conv as residual=")

    __add__ = __mul__ = __rmul__ = _no_arithmetic

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        return [(jax.tree_util.GetAttrKey(name), leaf) for name, leaf in self._asdict().items()], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Any) -> Quantized:
        return cls._make(leaves)


jax.export.register_pytree_node_serialization(
    Quantized,
    serialized_name="jconv.Quantized.v1",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: None,
)


@arguments.checks_keywords
def quantize(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    zero_point: ArrayLike = 0,
    dtype: DTypeLike = jnp.int8,
    axis: int | None = None,
) -> Quantized:
    """`clip(round(x / scale) + zero_point)`, dividing in float32, with ties to even. A NaN gives the zero point.

    Args:
      x: any shape.
      scale: a positive number, or an array that broadcasts against `x`. By default, the least that fits `x`; for a
        signed dtype with a zero point of 0 that is `abs(x).max()` over the dtype's largest value. An unsigned
        dtype holds negative numbers only with a zero point above 0.
      zero_point: the integer that stands for 0, or an array of them.
      dtype: int4, uint4, int8, uint8, int16, uint16 or int32. Values saturate at the ends of its range.
      axis: the axis that has a scale for each index, such as a filter's output channels. A 1-D `scale` or
        `zero_point` lies along it.

    Examples:
      >>> jconv.quantize(jnp.array([0.25, 0.75, -100.0]), 0.5).values.tolist()
      [0, 2, -128]
      >>> jconv.quantize(jnp.ones((3, 3, 4, 8)), axis=-1).scale.shape
      (1, 1, 1, 8)
    """
    x, dtype = arguments.array("x", x).astype(jnp.float32), quantized_dtype("dtype", dtype)
    if axis is not None and not (isinstance(axis, int | np.integer) and -x.ndim <= axis < x.ndim):
        raise ValueError(f"axis is the one axis of x {x.shape} that has a scale for each index, but is {axis!r}")
    others = tuple(i for i in range(x.ndim) if axis is None or i != axis % x.ndim)

    def along_axis(name: str, field: Any) -> Any:
        if axis is not None and field.ndim == 1:
            field = field.reshape([1 if i in others else len(field) for i in range(x.ndim)])
        _check_broadcasts(name, field, x.shape)
        return field

    zero_point = along_axis("zero_point", checked_zero_point("zero_point", zero_point, dtype))
    with jax.named_scope(FULL_PRECISION_SCOPE):
        if scale is None:
            scale = _fitting_scale(x, zero_point, dtype, None if axis is None else others)
        scale = along_axis("scale", checked_scale("scale", scale))
        steps = jnp.round(divide(lax.stop_gradient(x), lax.stop_gradient(scale)))
        values = _to_integers(jnp.where(jnp.isnan(steps), 0, steps), zero_point, dtype)
    return Quantized(values, scale, zero_point)


def quantized_dtype(name: str, value: DTypeLike) -> np.dtype:
    dtype = dtype_or_none(value)
    if dtype is None or dtype.name not in _DTYPES:
        raise TypeError(f"{name} must be one of {', '.join(_DTYPES)}, but is {value if dtype is None else dtype.name}")
    return dtype


def checked_scale(name: str, value: Any) -> Any:
    """A float32 scale. One that is known is held in NumPy, so that it can still be checked inside `jit`."""
    if isinstance(value, jax.core.Tracer):
        return jnp.asarray(value, jnp.float32)
    if value is None or isinstance(value, str | type | np.dtype):
        raise TypeError(f"{name} must be a positive number or an array, but is {value!r}; pass a dtype by keyword")
    scale = np.asarray(value, np.float32)
    bad = ~(np.isfinite(scale) & (scale >= np.finfo(np.float32).tiny))
    if bad.any():
        raise ValueError(f"{name} must be positive and finite in float32, but holds {scale[bad][0]}")
    return scale


def checked_zero_point(name: str, value: Any, dtype: np.dtype) -> Any:
    """An int32 zero point, held like a scale."""
    if isinstance(value, jax.core.Tracer):
        if not arguments.is_integer(value.dtype):
            raise TypeError(f"{name} must be an integer, but has dtype {value.dtype}; round and cast it")
        return jnp.asarray(value).astype(jnp.int32)
    if value is None or isinstance(value, str | type | np.dtype):
        raise TypeError(f"{name} must be an integer, but is {value!r}; pass a dtype by keyword")
    zero_point, limits = np.asarray(value).astype(np.float64), jnp.iinfo(dtype)
    bad = ~((limits.min <= zero_point) & (zero_point <= limits.max) & (zero_point == np.round(zero_point)))
    if bad.any():
        raise ValueError(
            f"{name} must be a whole number in {dtype.name}'s range, {limits.min} to {limits.max}, but holds "
            f"{zero_point[bad][0]:g}; is the dtype the one you meant?"
        )
    return zero_point.astype(np.int32)


@functools.partial(jax.jit, static_argnames="dtype", inline=True)
def _to_integers(steps: jax.Array, zero_point: Any, dtype: np.dtype) -> jax.Array:
    """`clip(steps + zero_point)`, exactly, for whole float32 `steps`."""
    limits = jnp.iinfo(dtype)
    if limits.bits < 32:
        return jnp.clip(steps + zero_point.astype(np.float32), limits.min, limits.max).astype(dtype)
    # float32 cannot hold these sums, so the steps are added in pieces that both it and int32 hold. Three cross the
    # whole range.
    total = jnp.asarray(zero_point)
    for _ in range(3):
        piece = jnp.clip(steps, -(2.0**31), 1.5 * 2.0**30)
        total, steps = saturating_add(total, piece.astype(jnp.int32)), steps - piece
    return total


def _check_broadcasts(name: str, field: Any, shape: tuple[int, ...]) -> None:
    if field.ndim > len(shape) or any(n not in (1, size) for n, size in zip(field.shape[::-1], shape[::-1])):
        raise ValueError(
            f"{name} has shape {field.shape}, which does not broadcast against the values' {shape}; "
            "give it size-1 axes, or pass axis= to quantize"
        )


def _fitting_scale(x: jax.Array, zero_point: Any, dtype: np.dtype, over: tuple[int, ...] | None) -> jax.Array:
    limits = jnp.iinfo(dtype)
    lowest = max(limits.min, -limits.max)  # Without int8's -128, x and -x get the same scale.

    def needed(x: jax.Array, room: jax.Array) -> jax.Array:
        largest = x.max(over, keepdims=over is not None, initial=0)
        return jnp.where(room > 0, divide(largest, jnp.maximum(room, 1)), 0)

    zero = jnp.asarray(zero_point, jnp.float32)
    scale = jnp.maximum(needed(x, float(limits.max) - zero), needed(-x, zero - float(lowest)))
    if not isinstance(scale, jax.core.Tracer) and not jnp.isfinite(scale).all():
        raise ValueError("x holds an infinity or a NaN, so no scale fits it; remove them, or pass a scale")
    if not isinstance(scale, jax.core.Tracer) and ((x < 0) & (zero == limits.min)).any():
        warn(f"x's negative values become 0 in {dtype.name} with this zero point; pass a higher zero_point")
    return jnp.where(scale < np.finfo(np.float32).tiny, 1, scale)
