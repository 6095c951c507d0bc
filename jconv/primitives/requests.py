"""What an equation asks of the planner. Lowering, `explain` and `tune` all read equations through this."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import Primitive

from jconv.algorithms import Device
from jconv.layout import Role
from jconv.planning import fused, placement
from jconv.planning.candidates import Request
from jconv.primitives.fused import fused_grads_p, fused_p, fused_tangent_p
from jconv.primitives.passes import (
    COMPOSITES,
    PRIMITIVES,
    both_grads_p,
    filter_grad_p,
    forward_p,
    input_grad_p,
    tangent_p,
)
from jconv.spec import ROLES, Pass
from jconv.work import gradients_among

PASS_OF: dict[Primitive, Pass] = {primitive: name for name, primitive in PRIMITIVES.items()}


def operand_roles(primitive: Primitive) -> tuple[Role, ...]:
    return ("x", "w", "y") if primitive is both_grads_p else ROLES[PASS_OF[primitive]][:2]


def requests(
    primitive: Primitive, avals: Sequence[Any], params: dict[str, Any], device: Device, device_count: int
) -> list[Request]:
    """One for each result of a pass or of `both_grads_p`."""
    spec = params["spec"]
    where = placement.find(spec, dict(zip(operand_roles(primitive), avals)), device_count)
    results: dict[Pass, Any]
    if primitive is both_grads_p:
        results = {"input_grad": avals[0].dtype, "filter_grad": avals[1].dtype}
    else:
        results = {PASS_OF[primitive]: params["out_dtype"]}
    return [Request.pose(name, spec, dtype, params["options"], device, where) for name, dtype in results.items()]


def all_requests(
    primitive: Primitive, avals: Sequence[Any], params: dict[str, Any], device: Device, device_count: int
) -> list[list[Request]]:
    """Those of an equation of any primitive, in the groups that are decided together."""
    parts = [requests(*part, device, device_count) for part in _plain_parts(primitive, avals, params)]
    if primitive in (fused_p, fused_grads_p) and not params["spec"].is_empty:
        return [fused.posed(part, params["fusion"], COMPOSITES[primitive]) for part in parts]
    return parts


def _plain_parts(
    primitive: Primitive, avals: Sequence[Any], params: dict[str, Any]
) -> list[tuple[Primitive, Sequence[Any], dict[str, Any]]]:
    """The passes and joint gradients in an equation of any primitive, each as the arguments of `requests`."""
    if primitive in PASS_OF or primitive is both_grads_p:
        return [(primitive, avals, params)]
    if primitive is tangent_p:
        x, w, dx, dw = avals
        return [(forward_p, [dx, w], params), (forward_p, [x, dw], params)]
    if primitive not in (fused_p, fused_tangent_p, fused_grads_p):
        return []
    fusion = params["fusion"]
    x, w, dy = (dict(zip(fusion.operands, avals)).get(name) for name in ("x", "w", "dy"))
    like_x, like_w = (params | {"out_dtype": aval.dtype} for aval in avals[:2])
    if primitive is fused_p:
        return [(forward_p, [x, w], like_x)]
    if primitive is fused_tangent_p:
        return [(forward_p, [x, w], like_x)] * sum(gradients_among(fusion.operands))
    by_input, by_filter = gradients_among(fusion.results)
    if by_input and by_filter:
        return [(both_grads_p, [x, w, dy], params)]
    return [(input_grad_p, [dy, w], like_x)] * by_input + [(filter_grad_p, [x, dy], like_w)] * by_filter
