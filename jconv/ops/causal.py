"""The causal depthwise convolution of sequence models, whole or in chunks."""

import dataclasses
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jconv.activations import ActivationLike
from jconv.layout import Layout
from jconv.ops.shared import arguments, steps
from jconv.ops.shared.arguments import ArithmeticKeywords, IntsLike
from jconv.ops.shared.call import ConvCall, repeat_edges
from jconv.ops.shared.checks import check_call, check_copy
from jconv.ops.shared.packing import Packing
from jconv.ops.shared.steps import Epilogue, Prologue
from jconv.primitives import sharding
from jconv.rounding import FULL_PRECISION_SCOPE, round_operand

_LAST = Layout.channels_last(1)


@arguments.checks_keywords
def causal_conv1d(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    state: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    activation: ActivationLike = None,
    dilation: IntsLike = 1,
    **keywords: Unpack[ArithmeticKeywords],
) -> tuple[jax.Array, jax.Array]:
    """`y[i] = activation(bias + sum over t of w[t] * x[i - (taps - 1 - t) * dilation])`, for each channel.

    Passing each call's state to the next gives the same `y` for any split into chunks. Takes `conv`'s `layout`, `flip`,
    `compute_dtype`, `out_dtype`, `precision` and `algorithm`.

    Args:
      x: (batch, time, channels); with layout="NCW", (batch, channels, time).
      w: (taps, channels); with layout="NCW", (channels, taps). `conv`'s filter, with its axis of size 1, will also do.
      bias: (channels,).
      state: the `(taps - 1) * dilation` inputs before `x`, oldest first, laid out like `x`. None is zeros.
      segment_ids: (batch, time), integers. An output reads only inputs with its own id. `state` counts as part of the
        first segment, and the new state is zero outside the last.
      activation: as in `fused_conv`.

    Returns:
      `y`, of `x`'s shape, and the new state, in `x`'s dtype.

    Examples:
      >>> x, w = jnp.array([1.0, 2.0, 3.0]).reshape(1, 3, 1), jnp.array([[10.0], [1.0]])
      >>> y, state = jconv.causal_conv1d(x[:, :2], w)
      >>> y.ravel().tolist(), jconv.causal_conv1d(x[:, 2:], w, state=state)[0].ravel().tolist()
      ([1.0, 12.0], [23.0])
    """
    x, w = arguments.array("x", x), arguments.array("w", w)
    if x.ndim not in (2, 3):
        raise ValueError(f"x must be (batch, time, channels), but has shape {x.shape}; vmap over any other axes")
    packing = Packing(arguments.layout(keywords.get("layout"), 1), x.ndim == 3, None)
    layout, time_axis = packing.layout, packing.layout.x[2]
    inner = packing.inner("x", x)
    batch, channels, time = layout.pick("x", inner.shape)
    w = _checked_filter(w, channels, layout)
    # An empty chunk is allowed, though conv would refuse it.
    longer = packing.outer_shape("x", layout.place("x", (batch, channels, time + 1)))
    call = check_call(
        longer, w.shape, (x.dtype, w.dtype), groups=max(channels, 1), padding="CAUSAL", dilation=dilation, **keywords
    )
    call = dataclasses.replace(call, spec=call.spec.replace(size=(time,)))
    halo = call.spec.reach[0] - 1

    state_shape = packing.outer_shape("x", layout.place("x", (batch, channels, halo)))
    if state is None:
        check_copy("the state", state_shape, call.spec)
    past = jnp.zeros(state_shape, x.dtype) if state is None else state
    past = arguments.shaped("state", past, state_shape, f"like x, with the last (taps - 1) * dilation = {halo} inputs")
    if arguments.is_integer(x.dtype) and not np.can_cast(past.dtype, x.dtype):
        raise TypeError(f"state has dtype {past.dtype}, which x's {x.dtype} cannot hold; cast one of them")
    past = packing.inner("x", past).astype(x.dtype)
    history = jnp.concatenate([sharding.sharded_like(past, jax.typeof(inner)), inner], time_axis)
    new_state = lax.slice_in_dim(history, time, None, axis=time_axis)
    history = packing.outer("x", history)
    if segment_ids is None:
        if state is not None:  # Without one, padding saves the copy that joins x to it.
            x, call = history, dataclasses.replace(call, spec=call.spec.replace(size=(halo + time,), padding=((0, 0),)))
        return steps.forward(call, x, w, Prologue(), Epilogue(bias, None, activation)), packing.outer("x", new_state)

    ids = _checked_ids(segment_ids, (batch, time) if packing.batched else (time,)).reshape(batch, 1, time)
    widths = (0, 0), (0, 0), (halo, 0)
    ids = jnp.pad(ids, widths) if time == 0 else repeat_edges(ids, widths)
    ids = ids.transpose(layout.place("x", range(3)))
    y = _within_segments(call, call.enter("x", history), ids, call.enter("w", w))
    if halo:
        kept, last = (lax.slice_in_dim(ids, -n, None, axis=time_axis) for n in (halo, 1))
        new_state = jnp.where(kept == last, new_state, 0)
    return call.epilogue("y", call.leave("y", y), bias, activation=activation), packing.outer("x", new_state)


def _checked_filter(w: jax.Array, channels: int, layout: Layout) -> jax.Array:
    """`w` as `conv` takes it."""
    out_axis, in_axis, tap_axis = layout.w
    full = jnp.expand_dims(w, in_axis) if w.ndim == 2 else w
    if full.ndim != 3 or layout.pick("w", full.shape)[:2] != (channels, 1):
        wanted = f"(taps, {channels})" if tap_axis < out_axis else f"({channels}, taps)"
        hint = "transpose it, or check the layout" if channels in w.shape else "check the layout"
        if channels not in w.shape and tap_axis < out_axis:
            hint = "is x (batch, channels, time)? pass layout='NCW'"
        raise ValueError(f"x has {channels} channels, so w must be {wanted}, but is {w.shape}; {hint}")
    return full


def _checked_ids(segment_ids: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    ids = arguments.shaped("segment_ids", segment_ids, shape, "x's batch and time")
    if not arguments.is_integer(ids.dtype):
        raise TypeError(f"segment_ids must be integers, but has dtype {ids.dtype}; cast it")
    return ids


def _within_segments(call: ConvCall, history: jax.Array, ids: jax.Array, w: jax.Array) -> jax.Array:
    """The sums, where each tap selects the inputs of its output's segment: a product would let a NaN cross over."""
    spec, axis = call.spec, call.spec.layout.x[2]
    (taps,), (dilation,), (time,) = spec.taps, spec.dilation, spec.size

    def at_tap(array: jax.Array, tap: int) -> jax.Array:
        return lax.slice_in_dim(array, tap * dilation, tap * dilation + time, axis=axis)

    def windows(history: jax.Array) -> list[jax.Array]:
        return [jnp.where(at_tap(ids, t) == at_tap(ids, taps - 1), at_tap(history, t), 0) for t in range(taps)]

    if any(call.options.algorithm) or spec.is_integer:
        # The primitive can take the windows laid end to end, at the cost of a copy for each tap.
        apart = spec.replace(size=(time * taps,), stride=(taps,), dilation=(1,), padding=((0, 0),))
        x = jnp.stack(windows(history), axis + 1).reshape(apart.x_shape)
        return call.convolve("forward", apart, x, w)
    history, w = (round_operand(a, spec.compute_dtype, spec.sum_dtype) for a in (history, w))
    w = spec.layout.convert("w", w, _LAST).reshape(taps, *spec.layout.place("x", (1, spec.in_channels, 1)))
    with jax.named_scope(FULL_PRECISION_SCOPE):
        terms = [x * tap for x, tap in zip(windows(history), w[::-1] if spec.flip else w)]
        return sum(terms[1:], terms[0]).transpose(spec.layout.place("y", spec.layout.x))
