"""Any convolution as a matrix product: each output's window, copied out as a row, times the filter.

A 1x1 filter needs no copy. An input gradient is either such a product for each phase, or one product that gives every
window, after which the windows are added where they overlap. Integer sums are exact and reruns are bit-equal, neither
of which cuDNN promises.
"""

import functools
import math
import operator
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jconv.algorithms.portable import common, compact, phases
from jconv.algorithms.portable.common import Config, cdiv
from jconv.algorithms.protocol import Problem, Traits, in_channels_last
from jconv.spec import ConvSpec

# Patches are a filter's worth of copies of the input, so a large batch is taken in steps of about this much.
_STEP_BYTES = 2**30
_CPU_STEP_BYTES = 2**23
_EXACT_PRODUCTS = 1024  # Of two int8s. They sum to at most 2**24.
_MOST_OVERLAPS = 16  # Along one axis. Each is written out, and costs compile time.

TRAITS = Traits()


def why_not(problem: Problem) -> str | None:
    return common.why_not_symbolic(problem.spec)


@compact.planned
def configs(problem: Problem) -> list[Config]:
    spec, image_bytes = problem.spec, _image_bytes(problem)
    if not image_bytes or spec.is_symbolic:
        return [Config()]
    first = _CPU_STEP_BYTES if problem.device.platform == "cpu" else _STEP_BYTES
    return list(dict.fromkeys(common.images_within(spec, image_bytes, n) for n in (first, first // 16, 0)))


@compact.planned
def workspace_bytes(problem: Problem, config: Config) -> int:
    return common.images_per_step(problem.spec, config) * _image_bytes(problem)


@compact.gathered
@in_channels_last
def run(problem: Problem, config: Config, a: jax.Array, b: jax.Array) -> jax.Array:
    a, b = common.rounded(problem, a), common.rounded(problem, b)
    if problem.spec.is_integer:  # The barrier keeps the narrow integers out of XLA's product.
        a, b = lax.optimization_barrier((a.astype(_held_in(problem)), b.astype(_held_in(problem))))
    if problem.pass_name == "filter_grad":
        return common.in_steps(_filter_grad, problem, config, a, b)
    if problem.pass_name == "input_grad" and _adds_windows(problem.spec):
        return common.in_steps(_added_windows, problem, config, a, b)
    # A product of half operands is summed in float32 anyway. Asking for half saves writing the wider result.
    narrow = a.dtype == problem.out_dtype and not problem.spec.is_integer
    compute = functools.partial(_forward, dtype=a.dtype if narrow else problem.spec.sum_dtype)
    if problem.pass_name == "input_grad" and (spec := problem.spec).is_plain_product:
        back = spec.replace(in_channels=spec.out_channels, out_channels=spec.in_channels)
        return compute(back, a, b.mT).astype(problem.out_dtype)  # As its one phase would be, but quicker to trace.
    if problem.pass_name == "input_grad":
        compute = functools.partial(phases.input_grad, compute, merge=True)
    return common.in_steps(compute, problem, config, a, b)


def _held_in(problem: Problem) -> np.dtype:
    """XLA's GPU product of int8 matrices doubles its sums at some tile sizes (JAX 0.11), so bfloat16 holds them."""
    dtype, spec = common.operand_dtype(problem), problem.spec
    if dtype == jnp.int8 and not spec.is_symbolic:
        return np.dtype(jnp.bfloat16)
    return spec.sum_dtype if spec.is_integer else dtype


def _image_bytes(problem: Problem) -> int:
    """One image's patches and its padded copy, and for a strided input gradient its phases."""
    spec = problem.spec
    if spec.is_pointwise:
        return 0
    cells = common.padded_elements(spec)
    if problem.pass_name == "input_grad" and _adds_windows(spec):
        return (math.prod(spec.out_size) * math.prod(spec.taps) + cells) * spec.in_channels * spec.sum_dtype.itemsize
    if problem.pass_name == "input_grad":
        windows = math.prod(cdiv(n, s) + 1 for n, s in zip(spec.size, spec.stride)) * math.prod(spec.taps)
        elements = (windows + cells // math.prod(spec.stride)) * spec.out_channels + cells * spec.in_channels
    else:
        elements = (math.prod(spec.out_size) * math.prod(spec.taps) + cells) * spec.in_channels
    return elements * _held_in(problem).itemsize


def _forward(spec: ConvSpec, x: jax.Array, w: jax.Array, *, dtype: np.dtype) -> jax.Array:
    w = w.reshape(-1, spec.groups, spec.multiplier)
    return _product(spec, "pgk,kgo->pgo", _patches(spec, x), w, dtype).reshape(spec.y_shape)


def _filter_grad(spec: ConvSpec, x: jax.Array, dy: jax.Array) -> jax.Array:
    patches, dy = _patches(spec, x), dy.reshape(-1, spec.groups, spec.multiplier)
    return _product(spec, "pgk,pgo->kgo", patches, dy, spec.sum_dtype).reshape(spec.w_shape)


def _product(spec: ConvSpec, subscripts: str, a: jax.Array, b: jax.Array, dtype: np.dtype) -> jax.Array:
    """An einsum over one axis. Integers that are held as floats are summed in runs that float32 keeps exact."""
    *inputs, output = re.split(",|->", subscripts)
    (summed,) = set(inputs[0]) - set(output)
    size, held_in = a.shape[inputs[0].index(summed)], a.dtype
    a, b = common.widened_if_thin(a, b, spec.groups, size)
    if not spec.is_integer or held_in == dtype:
        wide = jnp.promote_types(a.dtype, dtype)
        return jnp.einsum(subscripts, a, b, precision=spec.precision, preferred_element_type=wide).astype(dtype)
    runs = cdiv(size, _EXACT_PRODUCTS)
    length = size if runs == 1 else cdiv(size, 16 * runs) * 16

    def in_runs(array: jax.Array, axis: int) -> jax.Array:
        array = jnp.pad(array, [(0, (runs * length - size) * (i == axis)) for i in range(array.ndim)])
        return array.reshape(*array.shape[:axis], runs, length, *array.shape[axis + 1 :])

    a, b = (in_runs(array, letters.index(summed)) for array, letters in zip((a, b), inputs))
    by_run = subscripts.replace(summed, f"r{summed}").replace("->", "->r")
    return jnp.einsum(by_run, a, b, preferred_element_type=jnp.float32).astype(dtype).sum(0, dtype)


def _adds_windows(spec: ConvSpec) -> bool:
    """Whether the windows of a strided `dx` are less to move than the patches of `dy` for its phases."""
    overlaps, phase_count = max(cdiv(reach, s) for reach, s in zip(spec.reach, spec.stride)), math.prod(spec.stride)
    few = overlaps == 1 or spec.in_channels * phase_count <= 2 * spec.out_channels
    return phase_count > 1 and overlaps <= _MOST_OVERLAPS and few


def _added_windows(spec: ConvSpec, dy: jax.Array, w: jax.Array) -> jax.Array:
    dy, w = dy.reshape(-1, spec.groups, spec.multiplier), w.reshape(-1, spec.groups, spec.multiplier)
    if spec.is_integer:
        dy, w = dy.astype(spec.sum_dtype), w.astype(spec.sum_dtype)
    dy, w = common.widened_if_thin(dy, w, spec.groups, spec.multiplier)
    product = functools.partial(jnp.inner, precision=spec.precision, preferred_element_type=spec.sum_dtype)
    # A CPU would copy an operand for a batch of products, even for a batch of one.
    dx = product(dy[:, 0], w[:, 0]) if spec.groups == 1 else jax.vmap(product, 1)(dy, w)
    dx = jnp.moveaxis(dx.reshape(spec.groups, spec.batch, *spec.out_size, *spec.taps, -1), 0, -2)
    for i in range(spec.rank):
        dx = _overlap_add(spec, i, jnp.moveaxis(dx, 1 + spec.rank, 2 + i))
    return dx.reshape(spec.x_shape)


def _overlap_add(spec: ConvSpec, i: int, windows: jax.Array) -> jax.Array:
    """Turns axes `1 + i` and `2 + i`, the outputs and the taps along spatial axis `i`, into its inputs."""
    axis, stride, (low, _) = 1 + i, spec.stride[i], spec.padding[i]
    before, after, overlaps = windows.shape[:axis], windows.shape[axis + 2 :], cdiv(spec.reach[i], stride)

    def pad(array: jax.Array, axis: int, low: int, high: int, between: int = 0) -> jax.Array:
        edges = [(low, high, between) if a == axis else (0, 0, 0) for a in range(array.ndim)]
        return lax.pad(array, jnp.zeros((), array.dtype), edges)

    windows = jnp.flip(windows, axis + 1) if spec.flip else windows
    windows = pad(windows, axis + 1, 0, overlaps * stride - spec.reach[i], spec.dilation[i] - 1)
    # Piece j of a window, a stride long, falls on the first piece of the window j outputs later.
    pieces = jnp.split(windows, overlaps, axis + 1)
    total = functools.reduce(operator.add, (pad(piece, axis, j, overlaps - 1 - j) for j, piece in enumerate(pieces)))
    total = total.reshape(*before, total.shape[axis] * stride, *after)
    return pad(total, axis, -low, low + spec.size[i] - total.shape[axis])


def _patches(spec: ConvSpec, x: jax.Array) -> jax.Array:
    """(output cell of any image, group, tap and input channel of that group)."""
    x, rank = common.pad(spec, x), spec.rank
    for i, (n, taps, stride, dilation) in enumerate(zip(spec.out_size, spec.taps, spec.stride, spec.dilation)):
        axis = 1 + 2 * i
        if taps == 1:
            x = jnp.expand_dims(lax.slice_in_dim(x, 0, None, stride, axis), axis + 1)
        else:
            offsets = dilation * jnp.arange(taps)
            cells = stride * jnp.arange(n)[:, None] + (offsets[::-1] if spec.flip else offsets)
            x = jnp.take(x, cells, axis=axis, mode="clip")
    x = x.reshape(*x.shape[:-1], spec.groups, spec.in_channels // spec.groups)
    x = lax.transpose(x, (0, *range(1, 2 * rank, 2), 2 * rank + 1, *range(2, 2 * rank + 1, 2), 2 * rank + 2))
    return x.reshape(-1, spec.groups, math.prod(x.shape[rank + 2 :]))
