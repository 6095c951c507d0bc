"""A depthwise convolution as a sum of shifted slices, which XLA fuses into one loop.

A CPU takes a few images at a time, so that every tap finds them in its cache. A strided input gradient is split by
phase. Nothing is summed by atomics, so reruns are bit-equal.
"""

import functools
import math
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jconv.algorithms.portable import common, compact, phases
from jconv.algorithms.portable.common import Config, cdiv
from jconv.algorithms.protocol import Problem, Traits
from jconv.spec import ConvSpec

_STEP_BYTES = 2**22  # Of one array in one step: enough to share among cores, and little enough to stay in the cache.
_UNROLLED_TAPS = 64  # Compile time grows with every tap that is written out; longer filters loop over this many.
_UNROLLED_PHASES = 16

TRAITS = Traits()


def why_not(problem: Problem) -> str | None:
    return common.why_not_depthwise(problem.spec) or common.why_not_symbolic(problem.spec)


@compact.planned
def configs(problem: Problem) -> list[Config]:
    if problem.device.platform != "cpu":
        return [Config()]
    budgets = (_STEP_BYTES, _STEP_BYTES // 8, _STEP_BYTES * 8, 0)
    return list(dict.fromkeys(common.images_within(problem.spec, _image_bytes(problem.spec), n) for n in budgets))


@compact.planned
def workspace_bytes(problem: Problem, config: Config) -> int:
    """A padded operand, and the products or phases made from it. On a GPU XLA often fuses both away."""
    return 2 * common.images_per_step(problem.spec, config) * _image_bytes(problem.spec)


@compact.gathered
def run(problem: Problem, config: Config, a: jax.Array, b: jax.Array) -> jax.Array:
    compute = {"forward": _forward, "input_grad": _input_grad, "filter_grad": _filter_grad}[problem.pass_name]
    on_cpu = problem.device.platform == "cpu"
    a, b = common.rounded(problem, a), common.rounded(problem, b)
    return common.in_steps(functools.partial(compute, on_cpu=on_cpu), problem, config, a, b)


def _image_bytes(spec: ConvSpec) -> int:
    return common.padded_elements(spec) * spec.out_channels * spec.sum_dtype.itemsize


def _forward(spec: ConvSpec, x: jax.Array, w: jax.Array, *, on_cpu: bool) -> jax.Array:
    """Also takes groups of several inputs, as the input gradient of a layer with a multiplier has."""
    layout, per_group = spec.layout, spec.in_channels // spec.groups
    x = _spread(spec, x, on_cpu)
    w = jnp.transpose(w, (*layout.w[2:], *layout.w[:2])).astype(spec.sum_dtype)
    w = w.reshape(-1, *layout.place("x", (1, spec.out_channels * per_group, *(1,) * spec.rank)))
    starts, axes = _window_starts(spec), layout.x[2:]

    def total(starts: np.ndarray | jax.Array, w: jax.Array) -> jax.Array:
        return functools.reduce(operator.add, (_window(spec, x, starts[i], axes) * w[i] for i in range(len(w))))

    looped = (len(starts) - 1) // _UNROLLED_TAPS * _UNROLLED_TAPS
    y = total(starts[looped:], w[looped:])
    if looped:
        blocks = [jnp.reshape(a[:looped], (-1, _UNROLLED_TAPS, *a.shape[1:])) for a in (starts, w)]
        y, _ = lax.scan(lambda y, block: (y + total(*block), None), y, blocks)
    if per_group > 1:
        axis = layout.x[1]
        y = y.reshape(*y.shape[:axis], spec.out_channels, per_group, *y.shape[axis + 1 :]).sum(axis + 1, y.dtype)
    return jnp.transpose(y, layout.place("y", layout.x))


def _input_grad(spec: ConvSpec, dy: jax.Array, w: jax.Array, *, on_cpu: bool) -> jax.Array:
    forward = functools.partial(_forward, on_cpu=on_cpu)
    return phases.input_grad(forward, spec, dy, w, merge=math.prod(spec.stride) > _UNROLLED_PHASES)


def _filter_grad(spec: ConvSpec, x: jax.Array, dy: jax.Array, *, on_cpu: bool) -> jax.Array:
    layout, starts = spec.layout, _window_starts(spec)
    x = _spread(spec, x, on_cpu)
    dy = jnp.transpose(dy, layout.place("x", layout.y)).astype(spec.sum_dtype)
    summed = [axis for axis in range(dy.ndim) if axis != layout.x[1]]

    def one_tap(start: np.ndarray | jax.Array) -> jax.Array:
        products = _window(spec, x, start, layout.x[2:]) * dy
        return products.sum(summed, products.dtype)

    if on_cpu:
        dw = _sums_along_rows(spec, *(jnp.transpose(a, (layout.x[0], *layout.x[2:], layout.x[1])) for a in (x, dy)))
    elif len(starts) > _UNROLLED_TAPS:
        dw = lax.map(one_tap, starts)
    else:  # XLA fuses sums that share `dy` into few passes over it.
        dw = jnp.stack([one_tap(start) for start in starts])
    dw = dw.T.reshape(spec.out_channels, 1, *spec.taps)
    return jnp.transpose(dw, layout.place("w", range(dw.ndim)))


def _sums_along_rows(spec: ConvSpec, x: jax.Array, dy: jax.Array) -> jax.Array:
    """The filter gradient as (tap, channel), from a padded `x` and `dy`, both channels last.

    A CPU stores products before it reduces them. So the sum along each row is written out, as a forward pass's is.
    """
    columns, stride, reach, dilation = spec.out_size[-1], spec.stride[-1], spec.reach[-1], spec.dilation[-1]
    count = cdiv(columns, cdiv(columns, _UNROLLED_TAPS))  # Of equal blocks.
    cut = functools.partial(lax.dynamic_slice_in_dim, axis=spec.rank, allow_negative_indices=False)

    def filter_row(start: jax.Array) -> jax.Array:
        rows = _window(spec, x, start, range(1, spec.rank))

        def block(first: int | jax.Array, count: int) -> jax.Array:
            xs, dys = cut(rows, first * stride, (count - 1) * stride + reach), cut(dy, first, count)
            terms = (
                xs[..., j * stride : j * stride + reach : dilation, :] * dys[..., j, None, :] for j in range(count)
            )
            return functools.reduce(operator.add, terms)

        looped = (columns - 1) // count
        total = block(looped * count, columns - looped * count)
        if looped:
            total = lax.fori_loop(0, looped, lambda i, total: total + block(i * count, count), total)
        return lax.optimization_barrier(total).sum(range(spec.rank), total.dtype)

    dw = lax.map(filter_row, _window_starts(spec.replace(flip=False))[:: spec.taps[-1]]).reshape(-1, spec.out_channels)
    return dw[::-1] if spec.flip else dw


def _spread(spec: ConvSpec, x: jax.Array, on_cpu: bool) -> jax.Array:
    """`x` padded, with each group repeated for each of its output channels."""
    axis = spec.layout.x[1]
    if spec.multiplier > 1:
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        x = jnp.repeat(x.reshape(*before, spec.groups, 1, -1, *after), spec.multiplier, axis + 1)
        x = x.reshape(*before, spec.in_channels * spec.multiplier, *after)
    x = common.pad(spec, x)
    # Fused into the taps, padding is a test on every load, which keeps a CPU from using vectors.
    return lax.optimization_barrier(x) if on_cpu else x


def _window_starts(spec: ConvSpec) -> np.ndarray:
    """For each tap, in the filter's order, the cell of the padded input that it meets first."""
    starts = (np.array(list(np.ndindex(*spec.taps))) * spec.dilation).astype(np.int32)
    return starts[::-1] if spec.flip else starts


def _window(spec: ConvSpec, padded: jax.Array, start: np.ndarray | jax.Array, axes: Sequence[int]) -> jax.Array:
    """The cell that one tap meets at each output. `axes` are `padded`'s spatial axes, or the first few of them."""
    for i, (axis, n, stride) in enumerate(zip(axes, spec.out_size, spec.stride)):
        span = (n - 1) * stride + 1
        if isinstance(start, np.ndarray):
            padded = lax.slice_in_dim(padded, int(start[i]), int(start[i]) + span, stride, axis)
        else:
            padded = lax.dynamic_slice_in_dim(padded, start[i], span, axis, allow_negative_indices=False)
            padded = lax.slice_in_dim(padded, 0, span, stride, axis)
    return padded.astype(spec.sum_dtype)
