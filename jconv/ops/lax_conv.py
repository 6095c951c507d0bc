"""lax's convolution, which writes all three passes as one operation, mapped back to the pass that it is."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jconv import primitives
from jconv.layout import Layout
from jconv.ops.shared import arguments
from jconv.planning import options
from jconv.spec import ConvSpec, Pass


def conv_general_dilated(
    lhs: jax.Array,
    rhs: jax.Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
) -> jax.Array:
    """`jax.lax.conv_general_dilated`, with its signature and meaning, on jconv's algorithms.

    It fits the `conv_general_dilated=` hook of Flax's layers.

    Examples:
      >>> x, w = jnp.ones((1, 4, 8, 8)), jnp.ones((4, 1, 3, 3))
      >>> jconv.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=4).shape
      (1, 4, 8, 8)
    """
    lhs, rhs = jnp.asarray(lhs), jnp.asarray(rhs)
    with_lax = functools.partial(
        lax.conv_general_dilated,
        window_strides=window_strides,
        padding=padding,
        lhs_dilation=lhs_dilation,
        rhs_dilation=rhs_dilation,
        dimension_numbers=dimension_numbers,
        feature_group_count=feature_group_count,
        batch_group_count=batch_group_count,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )
    # Tracing lax's function checks and normalises the arguments exactly as it does.
    (eqn,) = (e for e in jax.make_jaxpr(with_lax)(lhs, rhs).eqns if e.primitive is lax.conv_general_dilated_p)
    return route(lhs, rhs, eqn.params)


def route(
    lhs: jax.Array,
    rhs: jax.Array,
    params: Mapping[str, Any],
    *,
    compute_dtype: DTypeLike | None = None,
    out_dtype: DTypeLike | None = None,
) -> jax.Array:
    """Computes a lax convolution equation with jconv's primitives, in its own dtypes unless others are given."""
    compute_dtype = jnp.dtype(compute_dtype or lhs.dtype)
    out_dtype = jnp.dtype(out_dtype or params["preferred_element_type"] or lhs.dtype)
    found = recognise(lhs.shape, rhs.shape, params, compute_dtype)
    if found is None:
        lhs, rhs = lhs.astype(compute_dtype), rhs.astype(compute_dtype)
        return lax.conv_general_dilated_p.bind(lhs, rhs, **params).astype(out_dtype)
    pass_name, spec, adjoint, stuffing = found
    if max(stuffing) > 1:
        gaps = [(0, 0, step - 1) for step in (1, 1, *stuffing)]
        lhs = lax.pad(lhs, jnp.zeros((), lhs.dtype), Layout(*params["dimension_numbers"]).place("x", gaps))
    convolve = functools.partial(
        primitives.convolve, pass_name, spec=spec, out_dtype=out_dtype, options=options.current()
    )
    out_axis, in_axis = spec.layout.w[:2]
    if not adjoint:
        out = convolve(lhs, rhs)
    elif pass_name == "input_grad":
        out = convolve(lhs, move_groups(rhs, spec.groups, in_axis, out_axis))
    else:
        out = move_groups(convolve(rhs, lhs), spec.groups, out_axis, in_axis)
    return out if params.get("out_sharding") is None else jax.reshard(out, params["out_sharding"])


class Recognised(NamedTuple):
    """A lax convolution as one of the three passes."""

    pass_name: Pass
    spec: ConvSpec
    adjoint: bool  # Whether lax's input is the pass's `y`, so that the filter's two channel axes trade places.
    stuffing: tuple[int, ...]  # What remains of lhs_dilation, to be applied to lhs first.


def recognise(
    lhs_shape: Sequence[int], rhs_shape: Sequence[int], params: Mapping[str, Any], compute_dtype: DTypeLike
) -> Recognised | None:
    """Finds the pass that a lax convolution computes. None for what only lax does: complex, 4-D, empty and the like."""
    axes = Layout(*map(tuple, params["dimension_numbers"]))
    dtypes = [jnp.dtype(compute_dtype), jnp.dtype(params["preferred_element_type"] or compute_dtype)]
    if not 1 <= axes.rank <= 3 or 0 in (*lhs_shape, *rhs_shape) or not all(map(arguments.is_supported, dtypes)):
        return None
    lhs_batch, lhs_features, *lhs_size = axes.pick("x", lhs_shape)
    rhs_out, _, *rhs_size = axes.pick("w", rhs_shape)
    lhs_dilation, ones = tuple(params["lhs_dilation"]), (1,) * axes.rank
    spec = ConvSpec(
        batch=lhs_batch,
        size=tuple((n - 1) * d + 1 for n, d in zip(lhs_size, lhs_dilation)),
        taps=tuple(rhs_size),
        in_channels=lhs_features,
        out_channels=rhs_out,
        groups=params["feature_group_count"],
        stride=tuple(params["window_strides"]),
        padding=tuple(map(tuple, params["padding"])),
        dilation=tuple(params["rhs_dilation"]),
        flip=False,
        layout=axes,
        compute_dtype=jnp.dtype(compute_dtype),
        precision=arguments.precision(params["precision"] or lax.Precision.DEFAULT),
    )
    if any(not jax.export.is_symbolic_dim(n) and n <= 0 for n in spec.out_size):
        return None
    if spec.is_too_long:
        return None
    # lax sums in the result's dtype, so it may hold what ours would overflow.
    if dtypes[1].itemsize > spec.sum_dtype.itemsize or arguments.is_integer(dtypes[1]) != spec.is_integer:
        return None

    pass_name: Pass = "forward"
    if params["batch_group_count"] > 1 or _looks_like_filter_grad(spec):
        pass_name, spec = "filter_grad", _as_filter_grad(spec, params["batch_group_count"])
    # With a dilated input this is a transposed layer or its filter gradient. A grouped layer that sums each group
    # into one channel is the input gradient of a depthwise layer with a multiplier.
    sums_groups = spec.groups > 1 and spec.multiplier == 1 and not spec.is_depthwise
    if spec.stride == ones and (lhs_dilation != ones or sums_groups):
        adjoint = adjoint_of(spec, lhs_dilation, tuple(lhs_size))
        return Recognised("input_grad" if pass_name == "forward" else pass_name, adjoint, True, ones)
    if spec.replace(size=tuple(lhs_size)).with_out_size(spec.out_size).dwarfed_by(spec.x_shape):
        return None  # lax does not store the zeros.
    return Recognised(pass_name, spec, False, lhs_dilation)


def move_groups(w: jax.Array, groups: int, source: int, target: int) -> jax.Array:
    """Moves the groups of a filter from one channel axis to the other, as between a layer and its adjoint."""
    shape = list(w.shape)
    shape[source], shape[target] = shape[source] // groups, shape[target] * groups
    split = w.reshape(*w.shape[:source], groups, shape[source], *w.shape[source + 1 :])
    return jnp.moveaxis(split, source, target).reshape(shape)


def _looks_like_filter_grad(spec: ConvSpec) -> bool:
    """JAX writes a dense filter gradient with the batch and feature axes swapped, but so does a CHWN layer.

    Either reading is correct. The wrong one has a filter as large as an activation.
    """
    if spec.groups > 1 or spec.layout.x[0] < spec.layout.x[1]:
        return False
    taps, outputs = math.prod(spec.taps), math.prod(spec.out_size)
    if jax.export.is_symbolic_dim(taps) or jax.export.is_symbolic_dim(outputs):
        return jax.export.is_symbolic_dim(taps)
    return outputs <= max(taps, 7**spec.rank)


def _as_filter_grad(spec: ConvSpec, groups: int) -> ConvSpec:
    """The layer whose filter gradient lax computes by sliding `dy` over `x`: stride and dilation trade places."""
    layout = spec.layout
    return spec.replace(
        batch=spec.in_channels,
        in_channels=spec.batch,
        groups=groups,
        taps=spec.out_size,
        stride=spec.dilation,
        dilation=spec.stride,
        layout=Layout(_swap(layout.x), _swap(layout.y), _swap(layout.w)),
    ).with_out_size(spec.taps)


def adjoint_of(spec: ConvSpec, stride: tuple[int, ...], out_size: tuple[int, ...]) -> ConvSpec:
    """The strided layer whose input gradient is `spec`, a stride-1 layer over an input stuffed with zeros."""
    return spec.replace(
        size=spec.out_size,
        in_channels=spec.out_channels,
        out_channels=spec.in_channels,
        stride=stride,
        padding=tuple((reach - 1 - low, 0) for reach, (low, _) in zip(spec.reach, spec.padding)),
        flip=True,
        layout=Layout(spec.layout.y, _swap(spec.layout.w), spec.layout.x),
    ).with_out_size(out_size)


def _swap(axes: tuple[int, ...]) -> tuple[int, ...]:
    return (axes[1], axes[0], *axes[2:])
