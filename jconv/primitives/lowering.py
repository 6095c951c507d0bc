"""Running the primitives. The algorithm is chosen here, at lowering, because only here is the platform known."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir

from jconv import compat, promotion
from jconv.algorithms import Device
from jconv.layout import Role
from jconv.planning import planner
from jconv.planning.tuning import tuner
from jconv.primitives import sharding
from jconv.primitives.fused import FUSED, fused_tangent_p
from jconv.primitives.passes import COMPOSITES, PRIMITIVES, tangent_p
from jconv.primitives.requests import all_requests, operand_roles
from jconv.spec import ConvSpec


@promotion.standard()
def _lower(
    primitive: Primitive, platform: str | None, ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any
) -> Any:
    spec = params["spec"]
    if primitive is tangent_p or primitive is fused_tangent_p or (primitive in FUSED and spec.is_empty):
        return _lower_composition(primitive, ctx, operands, params)
    if spec.is_empty:
        return mlir.lower_fun(lambda: [jnp.zeros(a.shape, a.dtype) for a in ctx.avals_out])(ctx.replace(avals_in=()))

    choices = _decide(primitive, platform, ctx, params)
    program: Callable[..., list[jax.Array]]
    if primitive not in FUSED:
        program = functools.partial(_run, choices, spec, operand_roles(primitive), _device_count(ctx))
    elif choices and (fusion := choices[0].candidate.fusion):
        program = sharding.fused_on_shards(choices[0].candidate.run, fusion, choices[0].request.placement, spec)
    else:
        return _lower_composition(primitive, ctx, operands, params)

    def typed(*arrays: jax.Array) -> list[jax.Array]:
        return [sharding.pinned(result.astype(a.dtype), a) for result, a in zip(program(*arrays), ctx.avals_out)]

    with sharding.untyped(ctx.avals_in) as avals:
        return mlir.lower_fun(typed)(ctx.replace(avals_in=avals), *operands)


def _lower_composition(primitive: Primitive, ctx: mlir.LoweringRuleContext, operands: Any, params: Any) -> Any:
    def composition(*arrays: jax.Array) -> Any:
        # Those of derivatives hold a forward pass that nothing reads. It must not be planned, or refused, or tuned.
        closed = jax.make_jaxpr(functools.partial(COMPOSITES[primitive], **params))(*arrays)
        return jaxpr_as_fun(compat.without_dead_code(closed))(*arrays)

    return mlir.lower_fun(composition)(ctx, *operands)


def _decide(
    primitive: Primitive, platform: str | None, ctx: mlir.LoweringRuleContext, params: Any
) -> list[planner.Choice]:
    module, choices = ctx.module_context, []
    device = Device.of(platform or (ctx.platforms or module.platforms)[0])
    for asked in all_requests(primitive, ctx.avals_in, params, device, _device_count(ctx)):
        if not module.lowering_parameters.for_export:
            tuner.measure_on_a_miss(asked)
        choices += planner.decide(asked)
    return choices


def _device_count(ctx: mlir.LoweringRuleContext) -> int:
    return getattr(ctx.module_context.axis_context, "num_devices", 1)


def _run(
    choices: Sequence[planner.Choice], spec: ConvSpec, roles: Sequence[Role], device_count: int, *arrays: jax.Array
) -> list[jax.Array]:
    by_role, results = dict(zip(roles, arrays)), []
    # A joint kernel is the choice for both of its passes, and runs once.
    for choice in {choice.candidate: choice for choice in choices}.values():
        results += sharding.on_shards(choice, spec, device_count)(*(by_role[role] for role in choice.candidate.roles))
    return results


def _register(primitive: Primitive) -> None:
    @functools.partial(jax.jit, static_argnums=0)
    def compiled(params: tuple[tuple[str, Any], ...], *operands: jax.Array) -> Any:
        return primitive.bind(*operands, **dict(params))

    def run_eagerly(*operands: jax.Array, **params: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(tuple(params.items()), *operands)

    primitive.def_impl(run_eagerly)
    # A rule of its own for each platform lets one export hold a different choice for each.
    for platform in (None, "cpu", "cuda", "tpu"):
        mlir.register_lowering(primitive, functools.partial(_lower, primitive, platform), platform=platform)


for _primitive in (*PRIMITIVES.values(), *COMPOSITES):
    _register(_primitive)
