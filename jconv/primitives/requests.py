"""What an equation asks of the planner. Lowering, `explain` and `tune` all read equations through this."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import Primitive

from jconv.algorithms import Device
from jconv.algorithms.mosaic import launch
from jconv.algorithms.portable import xla
from jconv.norms import Norm
from jconv.planning import candidates, placement, targets
from jconv.planning.candidates import Request
from jconv.planning.options import Options
from jconv.primitives import norm
from jconv.primitives.fused import fused_grads_p, fused_p, fused_tangent_p
from jconv.primitives.passes import PRIMITIVES, both_grads_p, spec_of, tangent_p
from jconv.primitives.quantized import quantized_p
from jconv.primitives.squeeze import squeeze_p
from jconv.spec import ROLES, ConvSpec
from jconv.work import BESIDE_X, DENSE_ONLY, ROLE_OF, Work, gradients_among

_PASSES = {primitive: (name,) for name, primitive in PRIMITIVES.items()} | {both_grads_p: ("input_grad", "filter_grad")}
_NORMS = (norm.norm_p, norm.grads_p)
PLANNED = (*_PASSES, fused_p, fused_grads_p, quantized_p, squeeze_p, *_NORMS)
"""The primitives that are one piece of work each. A tangent is lowered as the forward passes that it is made of."""


def requests(
    primitive: Primitive, avals: Sequence[Any], params: dict[str, Any], device: Device, device_count: int
) -> list[Request]:
    """One for each piece of work with a convolution or a norm in it, for an equation of any primitive.

    `device` is the default one of the program's platform. The equation's mesh or its target may mean another.
    """
    if primitive in _NORMS:
        is_backward = primitive is norm.grads_p
        works = [params["work"].replace(is_backward=is_backward, adds=is_backward and params.get("hands_on", False))]
    elif primitive in PLANNED:
        works = [params.get("work") or Work.of(params["spec"], *_PASSES[primitive])]
    elif primitive in (tangent_p, fused_tangent_p):
        moving = params["work"].operands if "work" in params else ("dx", "dw")
        works = [Work.of(spec_of(params), "forward")] * (len(gradients_among(moving)) + ("dgain" in moving))
    else:
        return []

    def pose(work: Work) -> Request:
        operands = {ROLE_OF[name]: aval for name, aval in zip(work.operands, avals) if name in ("x", "w", "dy")}
        # Without a dtype of its own, a gradient has that of what it is the gradient of, and `y` that of `x`.
        like = lambda name: operands["w" if ROLES[name][2] == "w" else "x"].dtype
        dtypes = [params.get("out_dtype") or like(name) for name in work.passes]
        dtypes = [work.spec.sum_dtype] if primitive is quantized_p else dtypes
        card = targets.device_for(device, placement.visible_mesh(*operands.values()), params["options"].target)
        return Request.pose(work, dtypes, params["options"], card, placement.find(work.spec, operands, device_count))

    return [pose(work) for work in works if work.passes]


def takes_steps(work: Work, options: Options) -> bool:
    """Whether to hand the fused primitives the steps of a forward pass, as a program is traced.

    XLA has good forms of its own for the work around a dense layer, so that is left as it is unless a kernel wants it.
    But moments mean training, where a prologue is worth recomputing on any card, and the gradients may have a kernel.
    """
    if "pooled" in work.results:  # A plan in parts would give XLA the layer's other steps too.
        return candidates.has_a_kernel(request := _as_traced(work, options)) and candidates.guess(request).is_whole
    if not work.spec.is_dense and not work.spec.is_integer:
        return DENSE_ONLY.isdisjoint([*work.operands, *work.results])
    if work.spec.is_empty:
        return False
    if "excitation" in work.operands and "sum" in work.results:  # Its filter gradient will read `h`.
        return candidates.has_a_kernel(_as_traced(work.replace(results=("y", "sum", "squares", "h")), options))
    request = _as_traced(work, options)
    if "sum" not in work.results or not work.has_prologue:
        return candidates.has_a_kernel(request)
    if set(BESIDE_X).isdisjoint(work.operands):
        return request.problem.device.compute_capability is not None or candidates.has_a_kernel(request)
    return candidates.may_have_a_kernel(request)  # XLA takes more passes over a join's gradients than it would unfused.


def may_take_steps(spec: ConvSpec, options: Options, moments: bool) -> bool:
    """False if `takes_steps` would be for all steps. It is much the cheaper."""
    if not spec.is_dense:
        return True
    request = _as_traced(Work(spec, ("x", "w", "bias"), ("y",)), options)
    return bool(moments and request.problem.device.compute_capability) or candidates.may_have_a_kernel(request)


def is_left_to_cudnn(spec: ConvSpec, options: Options) -> bool:
    """Whether a depthwise layer is, for want of kernels. For a float32 filter gradient it needs float32 operands."""
    work = Work.of(spec, "filter_grad")
    if not xla.has_fast_depthwise_kernel(spec) or options.deterministic or options.named_for(work):
        return False
    problem = _as_traced(work, options).problem
    has_no_kernels = options.target == targets.PORTABLE or launch.why_no_kernels(problem) is not None
    return problem.device.platform == "cuda" and has_no_kernels


def why_no_kernel_for(forward: Norm, options: Options) -> str | None:
    """As a program is traced. XLA is better left to fuse a norm with its neighbours than given it alone."""
    for work in forward, forward.replace(is_backward=True):
        request = _as_traced(work, options)
        if isinstance(found := candidates.tilings("pallas_norm", request), str):
            return f"pallas_norm does not take it, as {found}"
        if not candidates.guess(request).is_opaque:
            return "XLA is expected to be faster"
    return None


def _as_traced(work: Any, options: Options) -> Request:
    default = Device.of("cuda" if options.target in targets.CAPABILITIES else None)
    card = targets.device_for(default, placement.visible_mesh(), options.target)
    out_dtype = work.spec.sum_dtype if work.spec.is_integer else work.spec.compute_dtype
    return Request.pose(work, [out_dtype], options, card, placement.Placement())
