"""The dynamic loss scale: a factor that keeps half-precision gradients inside half's range."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jconv import promotion

# An overflow is cured by a halving or two, so a run of this many skipped steps is put down to bad batches instead.
_LONG_RUN = 8
_SMALL_LEAF, _FEW_FLAGS = 2**16, 2**14


def is_float_array(leaf: Any) -> bool:
    """Whether `leaf` is an array that can have a gradient."""
    return isinstance(leaf, jax.Array | np.ndarray | np.generic) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, float) or is_float_array(leaf)


def all_finite(tree: Any, axis_name: Hashable | None = None) -> jax.Array:
    """Whether no float leaf of `tree` holds an infinity or a NaN, on any device along `axis_name`."""
    # Each reduction is a kernel or two, and a model has hundreds of leaves: those of one shape and sharding share one.
    alike: dict[Any, jax.Array] = {}
    for leaf in filter(_is_float, jax.tree.leaves(tree)):
        flags = jnp.isfinite(leaf)
        kind = jax.typeof(flags)
        alike[kind] = alike[kind] & flags if kind in alike else flags
    joined = jnp.concatenate([*map(_few_flags, alike.values())] or [np.ones(1, bool)])
    finite = lax.optimization_barrier(joined).all()  # Or XLA reduces each part alone.
    return finite if axis_name is None else lax.psum((~finite).astype(jnp.int32), axis_name) == 0


def _few_flags(flags: jax.Array) -> jax.Array:
    """A vector that is all true if `flags` is, in one kernel at most. A single flag would take XLA two."""
    meshes = jax.typeof(flags).sharding.mesh, jax.sharding.get_abstract_mesh()
    if not isinstance(flags.size, int) or any(mesh.size > 1 for mesh in meshes):  # Devices would gather each vector.
        return flags.all()[None]
    return (flags.all(-1) if flags.size > _FEW_FLAGS else flags).ravel()


def select_tree(take_new: jax.Array, new: Any, old: Any) -> Any:
    """`new` if `take_new`, else `old`. Leaves that are the same object or not numbers pass through."""
    mask = functools.cache(lambda: lax.optimization_barrier(jnp.full(_SMALL_LEAF, take_new, bool)))
    conditions: dict[Any, jax.Array] = {}

    def condition(leaf: Any) -> jax.Array:
        """XLA gives each leaf a kernel, unless they read one array. For a small leaf, the launch is all the cost."""
        if not isinstance(leaf, jax.core.Tracer) or not isinstance(leaf.size, int) or not 1 < leaf.size <= _SMALL_LEAF:
            return take_new
        if (kind := jax.typeof(leaf)) not in conditions:
            conditions[kind] = jnp.zeros_like(leaf, bool) | mask()[: leaf.size].reshape(leaf.shape)
        return conditions[kind]

    def pick(a: Any, b: Any) -> Any:
        numeric = isinstance(a, jax.Array | np.ndarray | np.generic | numbers.Number)
        return jnp.where(condition(a), a, b) if numeric and a is not b else a

    return jax.tree.map(pick, new, old)


class _Fields(NamedTuple):
    # These names are the keys in users' checkpoints.
    value: jax.Array
    finite: jax.Array
    skipped: jax.Array
    streak: jax.Array  # finite steps since the last skipped step, or since the period last ran out
    regain: jax.Array  # the value to climb back to after a long run of skipped steps, or 0
    period: jax.Array  # 0: never change
    minimum: jax.Array
    maximum: jax.Array


# A named tuple, because flax.serialization accepts those unregistered, and registering would import Flax.
@jax.tree_util.register_pytree_with_keys_class
class LossScale(_Fields):
    """The factor on the loss, and the state that adapts it. An immutable pytree of scalars.

    A step with an infinite or NaN gradient halves the scale, and `period` finite steps in a row double it. After
    eight or more skipped steps in a row it does not wait for the period: once eight steps have been finite, it doubles
    on every step until it is back where it was, or overflows.

    Args:
      initial: The first scale. A power of two adds no rounding error.
      period: Finite steps between doublings. `None` fixes the scale; bad steps are still reported.
      minimum: The lowest scale. Default: 2**-24, or `initial` if that is lower.
      maximum: The highest scale. Default: 2**24, or `initial` if that is higher.

    Attributes:
      value: The scale for the next step, float32.
      finite: Whether the last step's gradients were finite.
      skipped: How many steps in a row were not.

    Examples:
      >>> scale = precision.LossScale(initial=8).update({"w": jnp.array([1.0, jnp.inf])})
      >>> float(scale.value), bool(scale.finite), int(scale.skipped)
      (4.0, False, 1)
    """

    __slots__ = ()

    def __new__(
        cls,
        initial: ArrayLike = 2**15,
        period: int | None = 2000,
        minimum: float | None = None,
        maximum: float | None = None,
        **restored: Any,
    ) -> LossScale:
        if restored:  # Checkpoint libraries rebuild a named tuple by passing every field by name.
            if restored.keys() | {"period", "minimum", "maximum"} != set(cls._fields):
                raise TypeError(f"LossScale takes initial, period, minimum and maximum, but got {', '.join(restored)}")
            return cls._make(_Fields(period=period, minimum=minimum, maximum=maximum, **restored))  # type: ignore[arg-type]
        first = _positive("initial", initial)
        low = min(2.0**-24, first) if minimum is None else _positive("minimum", minimum)
        high = max(2.0**24, first) if maximum is None else _positive("maximum", maximum)
        if not low <= first <= high:
            raise ValueError(f"initial={first:g} must lie between minimum={low:g} and maximum={high:g}")
        if period is not None and not (isinstance(period, int | np.integer) and 0 < period < 2**31):
            raise ValueError(f"period must be a positive number of steps, or None for a fixed scale; got {period!r}")
        return cls._make(
            _Fields(
                value=jnp.float32(first),
                finite=jnp.bool_(True),
                skipped=jnp.int32(0),
                streak=jnp.int32(0),
                regain=jnp.float32(0),
                period=jnp.int32(period or 0),
                minimum=jnp.float32(low),
                maximum=jnp.float32(high),
            )
        )

    @promotion.standard()
    def scale(self, loss: Any) -> Any:
        """`loss` times the scale, in float32 or wider."""
        return jax.tree.map(lambda leaf: leaf * self.value if _is_float(leaf) else leaf, loss)

    @promotion.standard()
    def unscale(self, grads: Any) -> Any:
        """`grads` divided by the scale. The division is in float32 or wider, and each leaf keeps its dtype."""

        def divide(leaf: Any) -> Any:
            return (jnp.asarray(leaf) / self.value).astype(jnp.result_type(leaf)) if _is_float(leaf) else leaf

        return jax.tree.map(divide, grads)

    def update(self, grads: Any, axis_name: Hashable | None = None) -> LossScale:
        """The state after a step that gave `grads`.

        Inside `shard_map` or `pmap`, pass the mapped axis (or a tuple of them) as `axis_name`, so that all devices
        reach the same decision.
        """
        if (leaves := jax.tree.leaves(grads)) and not any(map(_is_float, leaves)):
            raise TypeError("update takes the gradients themselves, not a flag, but grads holds no float array")
        finite = all_finite(grads, axis_name)
        streak = jnp.where(finite, self.streak + 1, 0)
        was_overflow = (self.skipped > 0) & (self.skipped < _LONG_RUN)
        regain = jnp.where(finite, jnp.where(was_overflow, 0, self.regain), jnp.maximum(self.regain, self.value))
        due = streak >= self.period
        climbing = (self.value < regain) & (streak >= _LONG_RUN)
        factor = jnp.where(finite, jnp.where(due | climbing, 2, 1), 0.5).astype(jnp.float32)
        return self._replace(
            value=jnp.where(self.period > 0, jnp.clip(self.value * factor, self.minimum, self.maximum), self.value),
            finite=finite,
            skipped=jnp.where(finite, 0, self.skipped + 1),
            streak=jnp.where(due, 0, streak),
            regain=regain,
        )

    def select(self, new: Any, old: Any) -> Any:
        """`new` if the last step was finite, else `old`: two pytrees of the same structure."""
        return select_tree(self.finite, new, old)

    def __repr__(self) -> str:
        return f"LossScale(value={self.value}, finite={self.finite}, skipped={self.skipped})"

    def __getnewargs_ex__(self) -> tuple[tuple[()], dict[str, Any]]:
        return (), self._asdict()

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        return [(jax.tree_util.GetAttrKey(name), leaf) for name, leaf in self._asdict().items()], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Any) -> LossScale:
        return cls._make(leaves)


def _positive(name: str, number: Any) -> float:
    limits = np.finfo(np.float32)
    value = float(number)
    if not (math.isfinite(value) and float(limits.tiny) <= value <= float(limits.max)):
        raise ValueError(f"{name} must be a positive number in float32's range, such as 2**15; got {number!r}")
    return value


jax.export.register_pytree_node_serialization(
    LossScale,
    serialized_name="precision.LossScale.v1",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: None,
)
