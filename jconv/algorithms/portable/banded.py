"""Large depthwise filters as one banded matrix product for each channel.

The outputs are cut into tiles. The inputs that a tile reads, its window, are copied out as a row, and the filter is
written as a band: a matrix with a shifted copy of the taps for each output of a tile. A larger tile copies fewer
inputs, and multiplies more of the band's zeros. The filter gradient is the band's gradient, summed along its diagonals.

Each output is the sum of its own products and of exact zeros, so its error is local, as in a direct sum.
"""

import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jconv.algorithms.portable import bands, common, compact, nonfinite, phases
from jconv.algorithms.portable.bands import Config
from jconv.algorithms.portable.common import cdiv
from jconv.algorithms.protocol import Problem, Traits, in_channels_last
from jconv.spec import ConvSpec

_STEP_BYTES = 2**30
_CPU_STEP_BYTES = 2**16  # Mostly one channel, whose matrices then stay in the cache.

TRAITS = Traits(gathers_batch=True)


def why_not(problem: Problem) -> str | None:
    if problem.spec.is_integer:
        return "it multiplies floats, and integer sums must be exact"
    return common.why_not_depthwise(problem.spec) or common.why_not_symbolic(problem.spec)


@compact.planned
def configs(problem: Problem) -> list[Config]:
    on_cpu = problem.device.platform == "cpu"
    usual = 32 if on_cpu else 256 if problem.spec.compute_dtype.itemsize == 2 else 64
    by_tiles: dict[tuple[bands.Axis, ...], Config] = {}
    for balance in (usual, usual // 4, usual * 4):
        config = Config(balance, _CPU_STEP_BYTES if on_cpu else _STEP_BYTES, on_cpu)
        by_tiles.setdefault(bands.cut(_plain(problem.spec), config), config)
    return list(by_tiles.values())


@compact.planned
def workspace_bytes(problem: Problem, config: Config) -> int:
    """One step's matrices, and both activations with their channels first."""
    spec = problem.spec
    if jax.export.is_symbolic_dim(spec.batch):
        spec = spec.replace(batch=1)
    plain = _plain(spec)
    step = _groups_per_step(plain, config) * _group_bytes(plain, config)
    return step + (math.prod(spec.x_shape) + math.prod(spec.y_shape)) * spec.sum_dtype.itemsize


@compact.gathered
@in_channels_last
def run(problem: Problem, config: Config, a: jax.Array, b: jax.Array) -> jax.Array:
    spec, a, b = problem.spec, common.rounded(problem, a), common.rounded(problem, b)
    # A product of half operands is summed in float32 anyway. Asking for half saves writing the wider result.
    forward = functools.partial(_forward, config, a.dtype if a.dtype == problem.out_dtype else spec.sum_dtype)
    compute = {
        "forward": forward,
        "input_grad": functools.partial(phases.input_grad, forward, merge=True),
        "filter_grad": functools.partial(_filter_grad, config),
    }[problem.pass_name]
    products = jax.jit(functools.partial(compute, spec))  # Traced once for its three calls.
    out = products(nonfinite.zeroed(a), b)
    out = lax.cond(jnp.isfinite(a).all(), lambda: out, lambda: nonfinite.restored(products, a, b, out))
    return out.astype(problem.out_dtype)


def _forward(config: Config, dtype: np.dtype, spec: ConvSpec, x: jax.Array, w: jax.Array) -> jax.Array:
    """Also takes groups of several inputs, as the input gradient of a layer with a multiplier has."""
    plain, order, rank = _plain(spec), _order(spec), spec.rank
    axes = bands.cut(plain, config)
    w = jnp.flip(w, range(rank)) if spec.flip else w
    w = w.reshape(*w.shape[:-1], spec.groups, -1).transpose(rank + 1, rank + 2, rank, *order)

    def step(x: jax.Array, w: jax.Array) -> jax.Array:
        return config.stored(
            _product("gpk,gok->gpo", bands.patches(x, axes, config), bands.band(w, axes, config), dtype)
        )

    y = _in_steps(step, _groups_per_step(plain, config), config.stored(_by_group(spec, x)), w)
    y = y.reshape(spec.groups, *(a.tiles for a in axes), plain.batch, *(a.tile for a in axes), spec.multiplier)
    y = y.transpose(0, rank + 1, 2 * rank + 2, *itertools.chain(*((1 + i, rank + 2 + i) for i in range(rank))))
    y = config.stored(y).reshape(*y.shape[:3], *(a.tiles * a.tile for a in axes))[..., *map(slice, plain.out_size)]
    y = y.transpose(1, *(3 + order.index(i) for i in range(rank)), 0, 2)
    return _interleaved(spec, y.reshape(*y.shape[:-2], spec.out_channels))


def _filter_grad(config: Config, spec: ConvSpec, x: jax.Array, dy: jax.Array) -> jax.Array:
    plain, order, rank = _plain(spec), _order(spec), spec.rank
    axes = bands.cut(plain, config)
    for i, (count, _) in enumerate(_phases(spec)):
        dy = _split(dy, 1 + i, count, 1, count, cdiv(spec.out_size[i], count), 0)

    def step(x: jax.Array, dy: jax.Array) -> jax.Array:
        band = _product("gpo,gpk->gok", bands.tiled(dy, axes, config), bands.patches(x, axes, config), spec.sum_dtype)
        return bands.diagonal_sums(config.stored(band), axes, plain.taps, config)

    dw = _in_steps(
        step, _groups_per_step(plain, config), *map(config.stored, (_by_group(spec, x), _groups_first(spec, dy)))
    )
    dw = dw.transpose(*(2 + order.index(i) for i in range(rank)), 0, 1).reshape(spec.w_shape)
    return jnp.flip(dw, range(rank)) if spec.flip else dw


def _order(spec: ConvSpec) -> list[int]:
    """The spatial axes, the one with most taps last: copies are fastest in long runs."""
    return sorted(range(spec.rank), key=spec.taps.__getitem__)


def _phases(spec: ConvSpec) -> list[tuple[int, int]]:
    """For each axis, how many sets of outputs read inputs of their own, a dilation apart, and the stride there."""
    shared = map(math.gcd, spec.stride, spec.dilation)
    return [(min(d // g, n), s // g) for g, s, d, n in zip(shared, spec.stride, spec.dilation, spec.out_size)]


def _plain(spec: ConvSpec) -> ConvSpec:
    """The layer that the bands compute: its axes in `_order`, and the phases of a dilation as further images."""
    lines = []
    for i, (count, stride) in enumerate(_phases(spec)):
        size, padding = spec.size[i], spec.padding[i]
        if spec.dilation[i] > 1:
            size, padding = (cdiv(spec.out_size[i], count) - 1) * stride + spec.taps[i], (0, 0)
        lines.append((size, spec.taps[i], stride, padding, 1))
    fields = zip(("size", "taps", "stride", "padding", "dilation"), zip(*(lines[i] for i in _order(spec))))
    return spec.replace(batch=spec.batch * math.prod(count for count, _ in _phases(spec)), **dict(fields))


def _by_group(spec: ConvSpec, x: jax.Array) -> jax.Array:
    """The input of the `_plain` layer."""
    sizes = dict(zip(_order(spec), _plain(spec).size))
    for i, (count, _) in enumerate(_phases(spec)):
        if spec.dilation[i] > 1:
            x = _split(x, 1 + i, count, spec.stride[i], spec.dilation[i], sizes[i], -spec.padding[i][0])
    return _groups_first(spec, x)


def _groups_first(spec: ConvSpec, array: jax.Array) -> jax.Array:
    """From channels last to (group, image, channel of the group, *size)."""
    array = array.reshape(*array.shape[:-1], spec.groups, array.shape[-1] // spec.groups)
    return array.transpose(spec.rank + 1, 0, spec.rank + 2, *(1 + i for i in _order(spec)))


def _split(array: jax.Array, axis: int, count: int, step: int, pitch: int, length: int, first: int) -> jax.Array:
    """Makes `count` images of each. Cell `i` of image `p` is the array's `first + p * step + i * pitch`, or zero."""
    if pitch == 1:
        return array
    cells = first + step * jnp.arange(count)[:, None] + pitch * jnp.arange(length)
    array = array.at[(slice(None),) * axis + (cells,)].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return lax.collapse(jnp.moveaxis(array, axis, 1), 0, 2)


def _interleaved(spec: ConvSpec, y: jax.Array) -> jax.Array:
    """Puts the phases' outputs back in their places."""
    for i, (count, _) in reversed(list(enumerate(_phases(spec)))):
        y = jnp.moveaxis(y.reshape(y.shape[0] // count, count, *y.shape[1:]), 1, 2 + i)
        y = lax.slice_in_dim(lax.collapse(y, 1 + i, 3 + i), 0, spec.out_size[i], axis=1 + i)
    return y


def _group_bytes(spec: ConvSpec, config: Config) -> int:
    rows, depth, columns = bands.matrix_sizes(spec, bands.cut(spec, config))
    return rows * depth * spec.compute_dtype.itemsize + (rows + depth) * columns * spec.sum_dtype.itemsize


def _groups_per_step(spec: ConvSpec, config: Config) -> int:
    return common.largest_divisor(spec.groups, config.step_bytes // _group_bytes(spec, config))


def _in_steps(step: Callable[..., jax.Array], groups: int, *arrays: jax.Array) -> jax.Array:
    if groups == len(arrays[0]):
        return step(*arrays)
    parts = [array.reshape(len(array) // groups, groups, *array.shape[1:]) for array in arrays]
    return lax.collapse(lax.map(lambda part: step(*part), parts), 0, 2)


def _product(subscripts: str, a: jax.Array, b: jax.Array, dtype: np.dtype) -> jax.Array:
    """Never in TF32, which lax's depthwise layers do not use either."""
    (summed,) = set(subscripts[:3]) - set(subscripts[-3:])
    a, b = common.widened_if_thin(a, b, len(a), a.shape[subscripts.index(summed)])
    wide = jnp.promote_types(a.dtype, dtype)
    return jnp.einsum(subscripts, a, b, precision="highest", preferred_element_type=wide).astype(dtype)
