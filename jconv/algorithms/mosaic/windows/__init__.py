"""Dense and grouped layers as implicit matrix products on the tensor cores, in half precision or int8.

The pipelines and the steps are those of `pointwise`. `tiling` says how a layer becomes a product, `boxes` where its
operands lie, and `search` which tiles to try. Groups share tiles of a filter with zeros between them. Those would
spread an infinity or a NaN, so a result that shows one is computed again, as `nonfinite` describes.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jconv.algorithms.mosaic import launch
from jconv.algorithms.mosaic.windows import search
from jconv.algorithms.mosaic.windows.tiling import FilterGrad, FilterGradConfig, Product, ProductConfig, folded_size
from jconv.algorithms.portable import nonfinite, phases
from jconv.algorithms.protocol import Problem, Traits
from jconv.layout import Layout
from jconv.spec import ConvSpec
from jconv.work import ROLE_OF, Arrays, Work

_TUNING_CANDIDATES = 8
_SUMS_AGAIN = 3  # The runs of `_exactly`.

TRAITS = Traits(fuses=True, opaque=True, prepares_filter=True, is_untried=True)


@dataclasses.dataclass(frozen=True)
class Config:
    """One for each kernel. A strided input gradient has none: each of its phases takes its own best guess."""

    product: ProductConfig | None = None
    filter_grad: FilterGradConfig | None = None


def why_not(problem: Problem) -> str | None:
    work, spec = problem.work, problem.spec
    if spec.compute_dtype.name not in ("float16", "bfloat16", "int8"):
        return f"it multiplies in float16, bfloat16 and int8, not {spec.compute_dtype.name}"
    if reason := launch.why_no_wgmma(problem):
        return reason
    if spec.is_integer and (work.is_fused or "filter_grad" in work.passes):
        return "in int8 it takes only a bare forward pass or input gradient"
    gives = [spec.sum_dtype] if spec.is_integer else [spec.compute_dtype, spec.sum_dtype]
    if problem.pass_name != "filter_grad" and problem.out_dtype not in gives:
        return f"it gives {' or '.join(dtype.name for dtype in gives)}, not {problem.out_dtype.name}"
    if "h" in work.results:
        return "its windows overlap, so it does not write their input"
    if not problem.is_one_pass and (problem.pass_name == "filter_grad" or _is_by_phases(problem)):
        return "it takes a filter gradient alone, or a strided input gradient, only as a bare pass"
    if spec.dwarfed_by((spec.batch, *folded_size(spec), spec.in_channels)):
        return "padding its input to whole strides would take too much memory"
    if spec.batch * max(map(math.prod, (spec.size, spec.out_size))) >= 2**30:
        return "it counts positions in an int32"
    return None


def configs(problem: Problem) -> list[Config]:
    problem, arch = _channels_last(problem), launch.arch_for(problem)
    if _is_by_phases(problem):
        return [Config()]
    grads = search.filter_grads(problem.spec, arch) if "filter_grad" in problem.work.passes else [None]
    if problem.pass_name == "filter_grad":
        return [Config(None, each) for each in grads[:_TUNING_CANDIDATES]]
    products = search.products(_of_product(problem.work), problem.out_dtype, arch)
    return [Config(each, grads[0]) for each in products[:_TUNING_CANDIDATES]]


def workspace_bytes(problem: Problem, config: Config) -> int:
    """Copies of arrays that do not lie as the kernels read them, the filter's tiles, and any second computation."""
    spec, last, arch = problem.spec, _channels_last(problem), launch.arch_for(problem)
    x, y, size = math.prod(spec.x_shape), math.prod(spec.y_shape), spec.compute_dtype.itemsize
    writes_operands = problem.work.is_fused and bool(config.filter_grad)
    total = size * (x + y) * (writes_operands + (spec.layout != last.spec.layout))

    def copy(layer: ConvSpec, channels: int) -> int:
        shape = layer.batch, *folded_size(layer), channels
        return size * math.prod(shape) * (shape != layer.x_shape or (layer.rank == 3 and max(layer.stride) > 1))

    if config.product:
        product = Product(_of_product(last.work), problem.out_dtype, arch, config.product)
        total += copy(product.cover.layer, product.left_channels) + size * math.prod(product.cover.filter_shape)
        total += product.cover.mixes_groups * _SUMS_AGAIN * 4 * max(x, y)
    if config.filter_grad:
        cover = (grad := FilterGrad(last.spec, arch, config.filter_grad)).cover
        total += copy(cover.layer, cover.aligned_inputs) + 4 * grad.lanes * math.prod(cover.filter_shape)
        total += cover.is_ragged * size * (x + y)
    return total + _is_by_phases(problem) * (problem.out_dtype.itemsize + _SUMS_AGAIN * 4 * (spec.groups > 1)) * x


def run(problem: Problem, config: Config, *operands: jax.Array) -> list[jax.Array]:
    given, problem = problem.spec.layout, _channels_last(problem)
    work, spec = problem.work, problem.spec
    arrays, results = dict(zip(work.operands, operands)), dict[str, jax.Array]()
    for name in filter(ROLE_OF.get, work.operands):
        arrays[name] = given.convert(ROLE_OF[name], arrays[name].astype(spec.compute_dtype), spec.layout)
    if "dbias" in work.results:
        results["dbias"] = work.channel_sums(work.dz(arrays))
    if config.filter_grad:
        arrays["dy"] = work.dz(arrays).astype(spec.compute_dtype) if work.is_fused else arrays["dy"]
        h = arrays["h"] if "h" in arrays else work.prologue(arrays)
        tiling = FilterGrad(spec, launch.arch_for(problem), config.filter_grad)
        results["dw"] = _filter_grad(tiling, h, arrays["dy"], problem.interpret).astype(problem.out_dtypes[-1])
    if config.product:
        tiled = Product(_of_product(work), problem.out_dtype, launch.arch_for(problem), config.product)
        results |= _product(tiled, {name: arrays[name] for name in tiled.work.operands}, problem.interpret)
    elif _is_by_phases(problem):
        results["dx"] = phases.input_grad(
            functools.partial(_phase, problem), spec, arrays["dy"], arrays["w"], merge=True
        )
    return [spec.layout.convert(ROLE_OF[n], results[n], given) if n in ROLE_OF else results[n] for n in work.results]


def _product(tiling: Product, arrays: dict[str, jax.Array], interpret: bool) -> Arrays:
    from jconv.algorithms.mosaic.windows import product  # Planning should not pay for importing Pallas.

    work, results = tiling.work, product.run(arrays, tiling=tiling, interpret=interpret)
    if not tiling.cover.mixes_groups:
        return results
    total, wanted = results["total"], {name: results[name] for name in work.results}
    (left, _), (out,) = work.bare.operands, work.bare.results

    def convolve(given: Arrays) -> Arrays:
        bare = lambda a, w: product.run({left: a, "w": w}, tiling=tiling.bare, interpret=interpret)[out]
        sums = _exactly(bare, given[left], given["w"])
        return {out: sums if tiling.is_forward else sums.astype(tiling.out_dtype)}

    again = lambda: {name: a.astype(wanted[name].dtype) for name, a in work.reference(arrays, convolve).items()}
    return lax.cond(jnp.isfinite(total).all(), lambda: wanted, again)


def _filter_grad(tiling: FilterGrad, x: jax.Array, dy: jax.Array, interpret: bool) -> jax.Array:
    """Past the last output, a box multiplies inputs that this tap never reads by the zeros that stand for `dy`."""
    from jconv.algorithms.mosaic.windows import filter_grad

    bare = functools.partial(filter_grad.run, tiling=tiling, interpret=interpret)
    dw = bare(x, dy)
    return lax.cond(jnp.isfinite(dw).all(), lambda: dw, lambda: _exactly(bare, x, dy)) if tiling.cover.is_ragged else dw


def _exactly(bare: Callable[[jax.Array, jax.Array], jax.Array], a: jax.Array, b: jax.Array) -> jax.Array:
    return nonfinite.restored(bare, a, b, bare(nonfinite.zeroed(a), b))


def _phase(problem: Problem, spec: ConvSpec, dy: jax.Array, w: jax.Array) -> jax.Array:
    problem = problem.replace(spec=spec, work=Work.of(spec, "forward"))
    return run(problem, configs(problem)[0], dy, w)[0]


def _of_product(work: Work) -> Work:
    """The product kernel's share. For the filter gradient XLA writes `dz`, which then serves as `dy` here too."""
    results = tuple(name for name in work.results if name not in ("dw", "dbias"))
    if "dw" not in work.results:
        return work.replace(results=results)
    operands = tuple(name for name in work.operands if name not in ("gate", "y", "dsum", "dsquares"))
    return work.replace(operands=operands, results=results, activation=None)


def _is_by_phases(problem: Problem) -> bool:
    return problem.pass_name == "input_grad" and max(problem.spec.stride) > 1


def _channels_last(problem: Problem) -> Problem:
    return problem.replace(spec=problem.spec.replace(layout=Layout.channels_last(problem.spec.rank)))
