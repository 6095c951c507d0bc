"""Dense 1x1 layers on the tensor cores, with the fused work of `mosaic.steps` inside the product.

`product` is the forward pass and the input gradient, `filter_grad` the third pass, and `tiling` sizes both. They are
built for layers that memory binds. Where the products bind, cuBLAS has the better pipeline.
"""

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp

from jconv.algorithms.mosaic import launch
from jconv.algorithms.mosaic.arch import Arch
from jconv.algorithms.mosaic.pointwise import tiling
from jconv.algorithms.mosaic.pointwise.tiling import FilterGrad, FilterGradConfig, Product, ProductConfig
from jconv.algorithms.protocol import Problem, Traits
from jconv.layout import Layout
from jconv.work import ROLE_OF

_TUNING_CANDIDATES = 8
# On an H100. The steps' own passes would move the first, at least; with less, cuBLAS's quicker start makes up for them.
# Above the second, its products do: that counts the multiply-adds for each value that is read or written.
_LEAST_BYTES = 2**24
_MOST_PRODUCTS = 128


@dataclasses.dataclass(frozen=True)
class Config:
    """One for each kernel that the work needs."""

    product: ProductConfig | None
    filter_grad: FilterGradConfig | None


def _priority(problem: Problem) -> int:
    """cuBLAS is as fast as memory on a bare layer, so all the gain is in the passes that the steps would take."""
    work, spec = problem.work, problem.spec
    if not spec.is_plain_product or (work.activation and "y" not in work.results):
        return 0
    rewrites_y = "y" in work.results and bool(work.activation or {"bias", "residual"} & {*work.operands})
    saved = 2 * spec.in_channels * work.has_prologue + spec.out_channels * max(2 * rewrites_y, "sum" in work.results)
    moved = spec.in_channels + spec.out_channels * (1 + ("residual" in work.operands))
    saves_enough = saved and 2 * spec.batch * math.prod(spec.size) * saved >= _LEAST_BYTES
    return int(saves_enough and spec.in_channels * spec.out_channels <= _MOST_PRODUCTS * moved)


TRAITS = Traits(fuses=True, opaque=True, priority=_priority)


def why_not(problem: Problem) -> str | None:
    spec = problem.spec
    if not spec.is_pointwise or spec.groups != 1:
        return "it is for 1x1 layers without groups, stride or padding"
    if reason := launch.why_no_wgmma(problem):
        return reason
    if spec.compute_dtype.name not in ("float16", "bfloat16"):
        return f"multiplies in float16 and bfloat16, not {spec.compute_dtype.name}"
    for dtype in problem.out_dtypes:
        if dtype not in (spec.compute_dtype, jnp.float32):
            return f"gives {spec.compute_dtype.name} or float32, not {dtype.name}"
    for channels in (spec.in_channels, spec.out_channels):
        if channels % (multiple := launch.STRIDE_BYTES // 2):
            return f"the copy engine's 16-byte strides need a multiple of {multiple} channels, not {channels}"
    if spec.batch * math.prod(spec.size) >= 2**31 - 2**20:
        return "it counts positions in an int32"
    return None


def configs(problem: Problem) -> list[Config]:
    work, arch = problem.work, _arch(problem)
    products = tiling.products(work, problem.out_dtype, arch) if work.passes != ("filter_grad",) else [None]
    filter_grads = tiling.filter_grads(work, arch) if "filter_grad" in work.passes else [None]
    count = min(max(len(products), len(filter_grads)), _TUNING_CANDIDATES)
    return list(itertools.islice(map(Config, itertools.cycle(products), itertools.cycle(filter_grads)), count))


def workspace_bytes(problem: Problem, config: Config) -> int:
    """The blocks' shares of the filter gradient, and channels-last copies of activations that are not."""
    spec, last, shares = problem.spec, Layout.channels_last(problem.spec.rank), 0
    if config.filter_grad:
        tiled = FilterGrad(problem.work, _arch(problem), config.filter_grad)
        shares = tiled.lanes * math.prod(tiled.counts[1:]) * tiled.config.inputs * tiled.config.outputs
    moved = math.prod(spec.x_shape) * (spec.layout.x != last.x) + math.prod(spec.y_shape) * (spec.layout.y != last.y)
    return 4 * shares + 2 * moved


def run(problem: Problem, config: Config, *operands: jax.Array) -> list[jax.Array]:
    from jconv.algorithms.mosaic.pointwise import filter_grad, product  # Planning should not pay for importing Pallas.

    work, spec, last = problem.work, problem.spec, Layout.channels_last(problem.spec.rank)
    given = dict(zip(work.operands, operands))

    def as_matrix(name: str, array: jax.Array) -> jax.Array:
        array = spec.layout.convert(ROLE_OF[name], array.astype(spec.compute_dtype), last)
        return array.reshape(-1, array.shape[-1])

    def as_array(name: str, matrix: jax.Array) -> jax.Array:
        return last.convert(ROLE_OF[name], matrix.reshape(spec.replace(layout=last).shape(ROLE_OF[name])), spec.layout)

    arrays = {name: as_matrix(name, a) if name in ROLE_OF else a for name, a in given.items()}
    results, arch = dict[str, jax.Array](), _arch(problem)
    if config.product:
        tiled = Product(work, problem.out_dtype, arch, config.product)
        results |= product.run(arrays, tiling=tiled, interpret=problem.interpret)
    if config.filter_grad:
        dw = filter_grad.run(arrays, tiling=FilterGrad(work, arch, config.filter_grad), interpret=problem.interpret)
        results["dw"] = dw.astype(problem.out_dtypes[-1])
    if "dbias" in work.results:
        results["dbias"] = work.channel_sums(work.times_slope(given["dy"].astype(spec.sum_dtype), given))
    return [as_array(name, results[name]) if name in ROLE_OF else results[name] for name in work.results]


def _arch(problem: Problem) -> Arch:
    return Arch(cores=1) if problem.interpret else Arch.of(problem.device)  # It runs one block at a time.
