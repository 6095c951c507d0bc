"""Dense and grouped layers as implicit matrix products on the tensor cores, in half precision or int8.

The pipelines and the epilogue are those of `pointwise`. A prologue would be redone for every tap, which takes longer
than a pass over memory, so XLA writes its result first. `tiling` says how a layer becomes a product, `boxes` where its
operands lie, and `cost` and `search` which tiles to try. Groups share tiles of a filter with zeros between them, and
`cells` pads a thin layer's taps. Those zeros would spread an infinity or a NaN, so a result that shows one is computed
again, as `nonfinite` describes.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jconv.algorithms.mosaic import launch, pointwise
from jconv.algorithms.mosaic.arch import Arch
from jconv.algorithms.mosaic.windows import cells, cost, search
from jconv.algorithms.mosaic.windows.tiling import (
    FilterGrad,
    FilterGradConfig,
    Product,
    ProductConfig,
    folded_size,
    has_phases,
    of_product,
)
from jconv.algorithms.portable import compact, nonfinite, xla
from jconv.algorithms.protocol import Problem, Traits
from jconv.layout import Layout
from jconv.quantized_work import result_dtype
from jconv.work import ROLE_OF, Arrays, Work

_TUNING_CANDIDATES = 8
_SUMS_AGAIN = 3  # The runs of `_exactly`.
_MOST_PHASES = 2**12
_LEAST_ROWS = 32  # Of a 1x1 layer that is worth a kernel of its own.
_BENEFIT = 1.15  # Of the doubt, since each call to cuDNN also cuts the CUDA graph that XLA makes of a step.


@dataclasses.dataclass(frozen=True)
class Config:
    """One for each kernel. Beside a product, a filter gradient without one is left to cuDNN."""

    product: ProductConfig | None = None
    filter_grad: FilterGradConfig | None = None


def _priority(problem: Problem) -> int:
    work, spec, arch = problem.work, problem.spec, Arch.of(problem.device)
    if not spec.is_dense or why_not(problem):
        return 0
    if compact.drops_taps(spec):  # It would multiply those that meet only padding, too.
        return 0
    if spec.is_integer:
        return 1
    if work.passes == ("forward",) and work.has_prologue and "sum" not in work.results:
        return 0  # It saves nothing by those steps, and the layer before it may.
    if spec.is_pointwise and spec.groups == 1:  # Only where it spares cuBLAS a second launch, for the epilogue.
        is_small = spec.batch * math.prod(spec.size) >= _LEAST_ROWS and pointwise.is_small(work, arch)
        if not (is_small and work.is_fused and work.results == ("y",)):
            return 0
    last, best = _channels_last(problem), configs(problem)[0]
    if best.filter_grad and not _wins_filter_grad(last):
        return 0
    if not best.product:
        return 1
    tiling = _tiled(last, best.product)
    return int(cost.product_us(tiling) < _BENEFIT * (_rival_us(last.passes[0], arch) + cost.epilogue_us(tiling)))


TRAITS = Traits(
    fuses=True,
    opaque=True,
    prepares_filter=True,
    why_only_by_name=lambda problem: (
        None if problem.spec.is_dense else "a depthwise layer would be nearly all zeros to it"
    ),
    priority=_priority,
)


def why_not(problem: Problem) -> str | None:
    work, spec = problem.work, problem.spec
    if spec.compute_dtype.name not in ("float16", "bfloat16", "int8"):
        return f"it multiplies in float16, bfloat16 and int8, not {spec.compute_dtype.name}"
    if reason := launch.why_no_wgmma(problem):
        return reason
    if spec.is_integer and "filter_grad" in work.passes:
        return "in int8 it takes only a forward pass or an input gradient"
    gives = [spec.sum_dtype] if spec.is_integer else [spec.compute_dtype, spec.sum_dtype]
    if problem.pass_name != "filter_grad" and problem.out_dtype not in gives:
        return f"it gives {' or '.join(dtype.name for dtype in gives)}, not {problem.out_dtype.name}"
    if "h" in work.results or "h" in work.operands:
        return "it leaves its prologue to XLA, and so saves nothing by writing that"
    if "pooled" in work.results:
        return "it takes no squeeze"
    if "gain" in work.operands and "dy" in work.operands:
        return "it takes a gain only in a forward pass"
    if problem.pass_name == "filter_grad" and work.is_fused:
        return "it takes a filter gradient alone only as a bare pass"
    if spec.dwarfed_by((spec.batch, *folded_size(spec), spec.in_channels)):
        return "padding its input to whole strides would take too much memory"
    if has_phases(work) and math.prod(spec.stride) > _MOST_PHASES:
        return f"its strides make more than {_MOST_PHASES} phases"
    if spec.batch * max(map(math.prod, (spec.size, spec.out_size))) >= 2**30:
        return "it counts positions in an int32"
    if math.prod(spec.stride) * max(spec.in_channels, spec.out_channels) >= 2**30:
        return "it counts the channels of a whole stride in an int32"
    return None


def configs(problem: Problem) -> list[Config]:
    problem, arch = _channels_last(problem), launch.arch_for(problem)
    work, grads = problem.work, list[FilterGradConfig | None]()
    if "filter_grad" in work.passes:
        grads += search.filter_grads(problem.spec, arch)
    if problem.pass_name == "filter_grad":
        return [Config(None, each) for each in grads[:_TUNING_CANDIDATES]]
    if grads and xla.why_not(problem.passes[-1]) is None:
        grads.insert(_wins_filter_grad(problem), None)
    products = search.products(of_product(work), _written(problem), arch, bool(grads) and work.has_prologue)
    first, *others = grads[:2] or [None]
    found = [Config(products[0], first), *(Config(products[0], each) for each in others)]
    return [*found, *(Config(each, first) for each in products[1:])][:_TUNING_CANDIDATES]


def workspace_bytes(problem: Problem, config: Config) -> int:
    """Copies of arrays that do not lie as the kernels read them, the filter's tiles, and any second computation."""
    work, spec, last = problem.work, problem.spec, _channels_last(problem)
    x, y, size = math.prod(spec.x_shape), math.prod(spec.y_shape), spec.compute_dtype.itemsize
    total = size * (x * work.has_prologue + y * _has_dz(work) + (x + y) * (spec.layout != last.spec.layout))
    total += cells.copied_bytes(last.spec) * (work.passes != ("input_grad",))
    if config.product:
        cover = (product := _tiled(last, config.product)).cover
        total += cost.folded_bytes(cover.layer, product.left_channels) + size * math.prod(cover.filter_shape)
        total += product.adds_zeros * _SUMS_AGAIN * 4 * max(x, y, math.prod(cover.stored))
        total += cost.stored_bytes(cover, cost.bytes_per_result(product))
    if config.filter_grad:
        cover = (grad := FilterGrad(last.spec, launch.arch_for(problem), config.filter_grad)).cover
        total += cost.folded_bytes(cover.layer, cover.aligned_inputs) + 4 * grad.lanes * math.prod(cover.filter_shape)
        total += cover.is_ragged * size * (x + y) + cost.stored_bytes(cover, size)
    return total


def run(problem: Problem, config: Config, *operands: jax.Array) -> list[jax.Array]:
    given, problem = problem.spec.layout, _channels_last(problem)
    work, spec = problem.work, problem.spec
    arrays, results = dict(zip(work.operands, operands)), dict[str, jax.Array]()
    for name in filter(ROLE_OF.get, work.operands):
        arrays[name] = given.convert(ROLE_OF[name], arrays[name].astype(work.dtype(name)), spec.layout)
    if "y" in work.results:
        arrays["x"] = cells.of_input(spec, work.prologue(arrays))
    elif _has_dz(work):
        dz = work.dz(arrays).astype(spec.compute_dtype)
        arrays["dy"] = lax.optimization_barrier(dz) if work.gate == "z" else dz  # As in `Work.reference`.
    if "dbias" in work.results:
        results["dbias"] = work.channel_sums(arrays["dy"].astype(spec.sum_dtype))
    if config.product:
        tiled = _tiled(problem, config.product)
        results |= _product(tiled, {name: arrays[name] for name in tiled.work.operands}, problem.interpret)
    if "dw" in work.results:
        results["dw"] = _filter_grad(
            problem.passes[-1], config.filter_grad, results.get("h", arrays["x"]), arrays["dy"]
        )
    return [spec.layout.convert(ROLE_OF[n], results[n], given) if n in ROLE_OF else results[n] for n in work.results]


def _product(tiling: Product, arrays: dict[str, jax.Array], interpret: bool) -> Arrays:
    from jconv.algorithms.mosaic.windows import product  # Planning should not pay for importing Pallas.

    work, results = tiling.work, product.run(arrays, tiling=tiling, interpret=interpret)
    if not tiling.adds_zeros:
        return results
    total, wanted = results["total"], {name: results[name] for name in work.results}
    (left, _), (out,) = work.bare.operands, work.bare.results

    def convolve(given: Arrays) -> Arrays:
        bare = lambda a, w: product.run({left: a, "w": w}, tiling=tiling.bare, interpret=interpret)[out]
        sums = _exactly(bare, given[left], given["w"])
        return {out: sums if tiling.is_forward else sums.astype(tiling.out_dtype)}

    again = lambda: {name: a.astype(wanted[name].dtype) for name, a in work.reference(arrays, convolve).items()}
    return results | lax.cond(jnp.isfinite(total).all(), lambda: wanted, again)


def _filter_grad(problem: Problem, config: FilterGradConfig | None, x: jax.Array, dy: jax.Array) -> jax.Array:
    """Past the last output, a box multiplies inputs that this tap never reads by the zeros that stand for `dy`."""
    from jconv.algorithms.mosaic.windows import filter_grad

    if config is None:
        return xla.run(problem, None, x, dy)
    tiling = FilterGrad(problem.spec, launch.arch_for(problem), config)
    bare = functools.partial(filter_grad.run, tiling=tiling, interpret=problem.interpret)
    dw = bare(x, dy)
    if tiling.cover.is_ragged:
        dw = lax.cond(jnp.isfinite(dw).all(), lambda dw: dw, lambda _: _exactly(bare, x, dy), dw)
    return dw.astype(problem.out_dtype)


def _exactly(bare: Callable[[jax.Array, jax.Array], jax.Array], a: jax.Array, b: jax.Array) -> jax.Array:
    return nonfinite.restored(bare, a, b, bare(nonfinite.zeroed(a), b))


def _wins_filter_grad(problem: Problem) -> bool:
    spec, arch = problem.spec, launch.arch_for(problem)
    ours = cost.filter_grad_us(FilterGrad(spec, arch, search.filter_grads(spec, arch)[0]))
    return problem.interpret or ours < _BENEFIT * _rival_us(problem.passes[-1], arch)


def _rival_us(problem: Problem, arch: Arch) -> float:
    """Of one pass on cuDNN, or on `matmul` where that is ruled out."""
    spec, name = problem.spec, problem.pass_name
    return cost.library_us(spec, name, arch) + (cost.patches_us(spec, name, arch) if xla.why_not(problem) else 0)


def _tiled(problem: Problem, config: ProductConfig) -> Product:
    return Product(of_product(problem.work), _written(problem), launch.arch_for(problem), config)


def _written(problem: Problem) -> np.dtype:
    return result_dtype(problem.work, problem.out_dtype)


def _has_dz(work: Work) -> bool:
    return "gate" in work.operands or "dsum" in work.operands


def _channels_last(problem: Problem) -> Problem:
    return problem.replace(spec=problem.spec.replace(layout=Layout.channels_last(problem.spec.rank)))
