"""`vmap` of the primitives: the mapped axis folds into an axis of one larger convolution, which keeps the kernels."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching

from jconv.layout import Role
from jconv.planning.options import Options
from jconv.primitives import sharding
from jconv.primitives.fused import fused_p
from jconv.primitives.passes import COMPOSITES, PRIMITIVES, convolve
from jconv.primitives.quantized import quantized_p
from jconv.spec import ROLES, ConvSpec, Pass
from jconv.work import ROLE_OF, Work


def _batch(
    pass_name: Pass,
    operands: Sequence[jax.Array],
    mapped_axes: Sequence[int | None],
    *,
    spec: ConvSpec,
    out_dtype: np.dtype,
    options: Options,
) -> tuple[jax.Array, int]:
    *roles, result = ROLES[pass_name]
    count = next(operand.shape[axis] for operand, axis in zip(operands, mapped_axes) if axis is not None)
    if count == 0:
        return jnp.zeros((0, *spec.shape(result)), out_dtype), 0
    mapped = {result, *(role for role, axis in zip(roles, mapped_axes) if axis is not None)}
    stacks = {role: jnp.moveaxis(a, axis, 0) for role, a, axis in zip(roles, operands, mapped_axes) if axis is not None}
    mapped_is_split = any(sharding.split_along(stack, 0) for stack in stacks.values())
    larger, into, runs = _enlarge(spec, mapped, count, mapped_is_split)
    # Of two axes that merge, explicit mesh axes may split only the outer one.
    batch_split = sharding.split_along(stacks[roles[0]], 1 + into[roles[0]]) if mapped == {"x", "y"} else ()
    batch_is_outer = bool(batch_split) and not mapped_is_split and spec.batch != 0
    runs = spec.batch if batch_is_outer else runs

    def fold(role: Role, operand: jax.Array) -> jax.Array:
        if role not in into:
            return operand
        operand = stacks[role] if role in stacks else jnp.broadcast_to(operand, (count, *operand.shape))
        operand = operand if batch_is_outer else sharding.resplit(operand, 1 + into[role], ())
        operand = operand.reshape(count, *_split(spec.shape(role), into[role], runs))
        operand = jnp.moveaxis(operand, 0, into[role] + 1)
        # JAX 0.10 takes a single run for the outer axis.
        return (operand.squeeze(into[role]) if runs == 1 else operand).reshape(larger.shape(role))

    a, b = map(fold, roles, operands)
    out = convolve(pass_name, a, b, spec=larger, out_dtype=out_dtype, options=options)
    axis, split = into[result], _split(spec.shape(result), into[result], runs)
    outer = split[: axis + (runs > 1)]
    out = jnp.moveaxis(out.reshape(*outer, count, *split[axis + 1 :]), len(outer), 0)
    out = out.reshape(count, *spec.shape(result))
    return sharding.resplit(out, 1 + axis, batch_split) if batch_split else out, 0


def _enlarge(spec: ConvSpec, mapped: set[Role], count: int, is_split: bool) -> tuple[ConvSpec, dict[Role, int], int]:
    """The larger convolution, the axis of each array that takes the mapped one, and into how many runs of it."""
    x, w, y = spec.layout.x, spec.layout.w, spec.layout.y
    if mapped == {"x", "y"}:
        return spec.replace(batch=count * spec.batch), {"x": x[0], "y": y[0]}, 1
    more_filters = spec.replace(out_channels=count * spec.out_channels)
    if mapped == {"w", "y"} and (spec.groups == 1 or not (spec.is_depthwise or is_split)):
        return more_filters, {"w": w[0], "y": y[1]}, spec.groups
    more_groups = more_filters.replace(in_channels=count * spec.in_channels, groups=count * spec.groups)
    return more_groups, {"x": x[1], "w": w[0], "y": y[1]}, 1


def _split(shape: tuple[int, ...], axis: int, runs: int) -> tuple[int, ...]:
    return (*shape[:axis], runs, shape[axis] // runs, *shape[axis + 1 :])


def _batch_fused(
    primitive: Primitive, operands: Sequence[jax.Array], mapped_axes: Sequence[int | None], *, work: Work, **params: Any
) -> tuple[Any, Any]:
    """Stays fused where only activations are mapped, and nothing is summed over the batch."""
    roles = [ROLE_OF.get(name, "w") for name in work.operands]
    counts = {role: a.shape[axis] for role, a, axis in zip(roles, operands, mapped_axes) if axis is not None}
    count, explicit = next(iter(counts.values())), any(jax.typeof(a).sharding.mesh.explicit_axes for a in operands)
    if "w" in counts or "sum" in work.results or explicit:
        return _batch_composite(primitive, operands, mapped_axes, work=work, **params)
    spec = work.spec
    larger = work.replace(spec=spec.replace(batch=count * spec.batch))

    def fold(name: str, role: Role, array: jax.Array, axis: int | None) -> jax.Array:
        if role == "w":
            return array
        stack = batching.bdim_at_front(array, axis, count)
        return jnp.moveaxis(stack, 0, spec.layout.axes(role)[0]).reshape(larger.shape(name))

    results = primitive.bind(*map(fold, work.operands, roles, operands, mapped_axes), work=larger, **params)
    places = [(work.shape(name), spec.layout.axes(ROLE_OF[name])[0]) for name in work.results]
    unfolded = [array.reshape(*shape[:at], count, *shape[at:]) for array, (shape, at) in zip(results, places)]
    return unfolded, [at for _, at in places]


def _batch_composite(
    primitive: Primitive, operands: Sequence[jax.Array], mapped_axes: Sequence[int | None], **params: Any
) -> tuple[Any, Any]:
    out = jax.vmap(functools.partial(COMPOSITES[primitive], **params), tuple(mapped_axes))(*operands)
    return out, [0] * len(out) if primitive.multiple_results else 0


def _register(primitive: Primitive, rule: Any) -> None:
    def batcher(axis_data: Any, operands: Sequence[jax.Array], mapped_axes: Sequence[int | None], **params: Any) -> Any:
        if any(axis is not None for axis in mapped_axes):
            return rule(operands, mapped_axes, **params)
        out = primitive.bind(*operands, **params)
        return out, [None] * len(out) if primitive.multiple_results else None

    batching.fancy_primitive_batchers[primitive] = batcher


for _name, _primitive in PRIMITIVES.items():
    _register(_primitive, functools.partial(_batch, _name))
for _primitive in COMPOSITES:
    _rule = _batch_fused if _primitive in (fused_p, quantized_p) else _batch_composite
    _register(_primitive, functools.partial(_rule, _primitive))
