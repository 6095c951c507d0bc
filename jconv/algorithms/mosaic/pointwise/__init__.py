"""Dense 1x1 layers on the tensor cores, with the fused work of `mosaic.steps` inside the product.

`product` is the forward pass and the input gradient, or both gradients, and `filter_grad` the third pass alone.
`tiling` sizes them, and `cost` and `search` choose among the sizes.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jconv.algorithms.mosaic import launch
from jconv.algorithms.mosaic.arch import Arch
from jconv.algorithms.mosaic.pointwise import cost, patches, search, tiling
from jconv.algorithms.mosaic.pointwise.search import Config
from jconv.algorithms.mosaic.pointwise.tiling import CONSUMERS, FilterGrad, Product
from jconv.algorithms.protocol import Problem, Traits
from jconv.layout import Layout
from jconv.work import ROLE_OF, Work

_TUNING_CANDIDATES = 8
_LARGEST_WEIGHT = 2.0**14
_LEAST_EXCITED = 32  # Positions of an image. A tile loads the excitation of each image that it may touch.
_LEAST_US, _LEAST_GAIN_US = 16, 1  # Of `cost.unfused_us`, which is the least that XLA could take.


def is_small(work: Work, arch: Arch) -> bool:
    """Whether its time goes to launches more than to passes over memory."""
    return cost.unfused_us(work, arch) < _LEAST_US


def _priority(problem: Problem) -> int:
    """cuBLAS is as fast as can be on a bare layer, so all the gain is in the passes that the steps would take."""
    work, spec, arch = problem.work, problem.spec, Arch.of(problem.device)
    if why_not(problem):
        return 0
    if patches.is_thin(spec):  # Overlapping windows repay their copy only in training, whose filter gradient reads it.
        pays = "dx" not in work.results and (patches.are_apart(spec) or bool({"sum", "dw"} & {*work.results}))
        return 2 * (pays and not is_small(patches.flattened(work), arch))
    if not spec.is_pointwise or not work.is_fused:
        return 0
    if (work.activation and "y" not in work.results) or is_small(work, arch):
        return 0
    flat = patches.flattened(work)
    us = search.expected_us(flat, problem.out_dtype, arch, search.ranked(flat, problem.out_dtype, arch)[0])
    return int(us + _LEAST_GAIN_US < cost.unfused_us(work, arch))


TRAITS = Traits(fuses=True, opaque=True, priority=_priority)


def why_not(problem: Problem) -> str | None:
    if reason := patches.why_not(problem.work) or launch.why_no_wgmma(problem):
        return reason
    if "h" in problem.work.operands and problem.work.passes == ("filter_grad",):
        return "its prologue is done already"
    is_gated = "excitation" in problem.work.operands
    if is_gated and not (problem.spec.is_pointwise and math.prod(problem.spec.size) >= _LEAST_EXCITED):
        return f"it takes an excitation only in a 1x1 layer, on images of {_LEAST_EXCITED} positions or more"
    spec = patches.flattened(problem.work).spec
    if spec.compute_dtype.name not in ("float16", "bfloat16"):
        return f"multiplies in float16 and bfloat16, not {spec.compute_dtype.name}"
    for dtype in problem.out_dtypes:
        if dtype not in (spec.compute_dtype, jnp.float32):
            return f"gives {spec.compute_dtype.name} or float32, not {dtype.name}"
    for channels in (spec.in_channels, spec.out_channels):
        if channels % (multiple := launch.STRIDE_HALVES):
            return f"the copy engine's 16-byte strides need a multiple of {multiple} channels, not {channels}"
    if spec.batch * math.prod(spec.size) >= 2**31 - 2**20:
        return "it counts positions in an int32"
    return None


def configs(problem: Problem) -> list[Config]:
    ranked = search.ranked(patches.flattened(problem.work), problem.out_dtype, launch.arch_for(problem))
    return ranked[:_TUNING_CANDIDATES]


def workspace_bytes(problem: Problem, config: Config) -> int:
    """The shares of the filter gradient or its operands, and copies of activations that do not lie as matrices."""
    spec, last, work = problem.spec, Layout.channels_last(problem.spec.rank), patches.flattened(problem.work)
    rows, inputs, outputs = tiling.sizes(work)
    shares, writes = 0, bool(config.product and config.product.writes_operands)
    if config.filter_grad:
        apart = FilterGrad(work, launch.arch_for(problem), config.filter_grad)
        shares = apart.lanes * math.prod(apart.counts[1:]) * apart.config.inputs * apart.config.outputs
    elif config.product and config.product.is_joint:
        joint = Product(work, problem.out_dtype, launch.arch_for(problem), config.product)
        shares = CONSUMERS * joint.lanes * joint.counts[2] * math.prod(joint.joint_shape)
    of_x = (spec.layout.x != last.x or not spec.is_pointwise or patches.is_thin(spec)) + (
        writes and work.has_prologue and "h" not in work.operands
    )
    of_y = (spec.layout.y != last.y) + (writes and tiling.has_steps(work, "dy"))
    return 4 * shares + 2 * rows * (inputs * of_x + outputs * of_y)


def run(problem: Problem, config: Config, *operands: jax.Array) -> list[jax.Array]:
    from jconv.algorithms.mosaic.pointwise import filter_grad, product  # Planning should not pay for importing Pallas.

    work, flat, arch = problem.work, patches.flattened(problem.work), launch.arch_for(problem)
    given, results = dict(zip(work.operands, operands)), dict[str, jax.Array]()
    rounded = {name: a.astype(work.dtype(name)) if name in ROLE_OF else a for name, a in given.items()}
    arrays = {name: patches.as_matrix(work.spec, name, array) for name, array in rounded.items()}
    folded = _with_gain(work, given["w"], arrays.pop("gain")) if "gain" in given and "dy" in given else {}
    if config.product:
        tiled = Product(flat, problem.out_dtype, arch, config.product)
        results |= product.run(arrays | folded, tiling=tiled, interpret=problem.interpret)
    if config.filter_grad:
        tiled_grad = FilterGrad(flat, arch, config.filter_grad)
        results["dw"] = filter_grad.run(arrays, tiling=tiled_grad, interpret=problem.interpret)
    if "dw" in work.results:
        if "dw" not in results:
            h, dz = (arrays | results).get("h", arrays["x"]), results.get("dz", arrays["dy"])
            results["dw"] = lax.dot(h.T, dz, precision=lax.Precision.DEFAULT, preferred_element_type=jnp.float32)
        results["dw"] = results["dw"].astype(problem.out_dtypes[-1])
    if "dbias" in work.results:
        results["dbias"] = work.channel_sums(work.dz(given))
    return [patches.as_array(work, name, results[name]) for name in work.results]


def _with_gain(work: Work, w: jax.Array, gain: jax.Array) -> dict[str, jax.Array]:
    """An input gradient's filter. In float16 a small gain would flush it to zero, so each row has a scale apart."""
    w, dtype = patches.as_matrix(work.spec, "w", w) * gain, work.spec.compute_dtype
    if dtype != jnp.float16:
        return {"w": w.astype(dtype)}
    largest = jnp.abs(w).max(1)
    scale = jnp.where(jnp.isfinite(largest), jnp.maximum(largest / _LARGEST_WEIGHT, jnp.finfo(w.dtype).tiny), 1)
    return {"w": (w / scale[:, None]).astype(dtype), "row_scale": scale}
