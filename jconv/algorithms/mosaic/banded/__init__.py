"""Large depthwise filters on Hopper's tensor cores.

One row of a filter acts on a row of pixels as a banded matrix, so a channel's convolution is a sum of matrix products,
one per filter row. `planes` lays the arrays out for that, `tiling` picks the blocks, and `kernels` has the products.
This module reduces a layer to what they take: stride 1, no dilation, one output channel per input channel.

The zeros of a band would spread an infinity or a NaN, so a result that shows one is computed again, as `nonfinite`
describes. Nothing is summed by atomics, so reruns are bit-equal.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jconv.algorithms.mosaic import launch
from jconv.algorithms.mosaic.arch import Arch
from jconv.algorithms.mosaic.banded import planes, tiling
from jconv.algorithms.mosaic.banded.tiling import FilterGradConfig, ForwardConfig
from jconv.algorithms.portable import common, compact, nonfinite
from jconv.algorithms.protocol import Problem, Traits, in_channels_last
from jconv.spec import ConvSpec

Config = ForwardConfig | FilterGradConfig

_MAX_REACH = 193  # Its window of whole chunks stays within the 256 columns of one tensor-core instruction.
_BREAK_EVEN_PRODUCTS = 120  # Bands cost much the same for any filter: as much as so many products per input cell.
_FEW_PRODUCTS = 4  # Windows that hardly overlap, as in pooling: the copies into planes would outweigh the sums.


def _priority(problem: Problem) -> int:
    """Above the row kernel's where it is faster, and below where it serves only if that refuses."""
    spec, products = problem.spec, max(each.products_per_cell for each in problem.passes)
    if spec.is_dense or math.prod(spec.taps) <= 81 or products <= _FEW_PRODUCTS:
        return 0
    # Tensor cores take 16 images and 16 columns at a time, whether or not there are so many.
    counts = [spec.size[-1]] if spec.is_symbolic else [spec.size[-1], spec.batch]
    return 3 if products * math.prod(n / (n + -n % 16) for n in counts) > _BREAK_EVEN_PRODUCTS else 1


TRAITS = Traits(opaque=True, prepares_filter=True, priority=_priority)


def why_not(problem: Problem) -> str | None:
    spec = problem.spec
    if reason := common.why_not_depthwise(spec):
        return reason
    if spec.rank != 2:
        return f"it takes 2-D layers only, and this one is {spec.rank}-D"
    if spec.compute_dtype not in (jnp.float16, jnp.bfloat16):
        return f"it multiplies in float16 or bfloat16, not in {spec.compute_dtype}; pass compute_dtype"
    if max(spec.reach) > _MAX_REACH:
        return f"it takes filters that span up to {_MAX_REACH} cells, and this one spans {max(spec.reach)}"
    return launch.why_no_wgmma(problem)


@compact.planned
def configs(problem: Problem) -> list[ForwardConfig] | list[FilterGradConfig]:
    if problem.pass_name == "filter_grad":
        return tiling.filter_grad_configs(_kernel_spec(problem), Arch.of(problem.device))
    return tiling.forward_configs(_kernel_spec(problem), Arch.of(problem.device))


@compact.planned
def workspace_bytes(problem: Problem, config: Config) -> int:
    """Both activations as planes, and the bands or the filter gradient's blocks."""
    spec = _kernel_spec(problem)
    x, y = (math.prod(planes.shape(spec, size, config.images)) for size in (spec.size, spec.out_size))
    if isinstance(config, FilterGradConfig):
        return 2 * (x + y) + 4 * math.prod(config.blocks_shape(spec))
    bands = spec.groups * spec.taps[0] * planes.window(spec, config.columns).band_rows * planes.CHUNK
    return 2 * (x + bands) + _kernel_dtype(problem).itemsize * y


@compact.gathered
@in_channels_last
def run(problem: Problem, config: Config, a: jax.Array, b: jax.Array) -> jax.Array:
    spec = problem.spec
    a, b = a.astype(spec.compute_dtype), b.astype(spec.compute_dtype)

    def whole(a: jax.Array, b: jax.Array) -> jax.Array:
        return _finished(problem, _sums(problem, config, a, b))

    def again() -> jax.Array:
        return nonfinite.restored(whole, a, b, whole(nonfinite.zeroed(a), b)).astype(problem.out_dtype)

    # Testing the operands instead would read them all once more.
    sums = _sums(problem, config, a, b)
    probes = planes.probes(sums, _kernel_spec(problem), config.columns) if isinstance(config, ForwardConfig) else sums
    return lax.cond(jnp.isfinite(probes).all(), lambda: _finished(problem, sums).astype(problem.out_dtype), again)


def _sums(problem: Problem, config: Config, a: jax.Array, b: jax.Array) -> jax.Array:
    """The kernel's result."""
    from jconv.algorithms.mosaic.banded import kernels  # Planning should not pay for importing Pallas.

    spec, pass_name = problem.spec, problem.pass_name
    plain_x = lambda x: _turned(spec, jnp.repeat(x, spec.multiplier, -1), 1)
    plain_dy = lambda dy: _turned(spec, _stuffed(dy, (1, *spec.stride, 1)), 1)
    settings = dict(spec=_kernel_spec(problem), config=config, interpret=problem.interpret)
    if pass_name == "filter_grad":
        return kernels.filter_grad(plain_x(a), plain_dy(b), **settings)
    w = _turned(spec, _stuffed(_flipped(problem, b[:, :, 0]), (*spec.dilation, 1)), 0)
    a = plain_x(a) if pass_name == "forward" else plain_dy(a)
    return kernels.forward(a, w, dtype=_kernel_dtype(problem), **settings)


def _finished(problem: Problem, sums: jax.Array) -> jax.Array:
    """From the kernel's result to the pass's, but for its dtype."""
    spec = problem.spec
    if problem.pass_name == "filter_grad":
        dw = _turned(spec, sums.transpose(1, 2, 0)[:, ::-1], 0)
        return _flipped(problem, dw[:: spec.dilation[0], :: spec.dilation[1], None])
    out = _turned(spec, planes.from_planes(sums, _kernel_spec(problem)), 1)
    if problem.pass_name == "forward":
        out = lax.slice(out, (0,) * 4, out.shape, (1, *spec.stride, 1))
    elif spec.multiplier > 1:
        out = out.reshape(*spec.x_shape, spec.multiplier).sum(-1)
    return out


def _flipped(problem: Problem, w: jax.Array) -> jax.Array:
    """The input gradient is a forward pass with the filter reversed."""
    return w[::-1, ::-1] if problem.spec.flip != (problem.pass_name == "input_grad") else w


def _turned(spec: ConvSpec, array: jax.Array, axis: int) -> jax.Array:
    return jnp.swapaxes(array, axis, axis + 1) if _is_tall(spec) else array


def _is_tall(spec: ConvSpec) -> bool:
    """A filter row costs a matrix product however long it is, so a tall filter is turned on its side."""
    return spec.reach[0] > spec.reach[1]


def _kernel_spec(problem: Problem) -> ConvSpec:
    """The layer that the kernels compute. Strides skip its outputs, and dilation puts zeros between its taps."""
    spec = problem.spec
    size, taps, lows = spec.size, spec.reach, tuple(low for low, _ in spec.padding)
    out_size = tuple((n - 1) * s + 1 for n, s in zip(spec.out_size, spec.stride))
    if problem.pass_name == "input_grad":
        size, out_size, lows = out_size, size, tuple(k - 1 - low for k, low in zip(taps, lows))
    padding = tuple((low, out + k - 1 - n - low) for n, out, k, low in zip(size, out_size, taps, lows))
    order = slice(None, None, -1 if _is_tall(spec) else 1)
    return spec.replace(
        size=size[order],
        taps=taps[order],
        padding=padding[order],
        in_channels=spec.out_channels,
        groups=spec.out_channels,
        stride=(1, 1),
        dilation=(1, 1),
        flip=False,
    )


def _kernel_dtype(problem: Problem) -> jnp.dtype:
    """What the forward kernel writes. Sums that are not finished, or wanted wider, are not rounded to half."""
    unfinished = problem.pass_name == "input_grad" and problem.spec.multiplier > 1
    return problem.spec.sum_dtype if unfinished or problem.out_dtype.itemsize != 2 else problem.out_dtype


def _stuffed(array: jax.Array, steps: tuple[int, ...]) -> jax.Array:
    """`array` with its cells `steps` apart along each axis, and zeros between them."""
    return lax.pad(array, jnp.zeros((), array.dtype), [(0, 0, step - 1) for step in steps])
