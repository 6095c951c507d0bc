"""Running the primitives. The algorithm is chosen here, at lowering, because only here is the platform known."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import layout
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir

from jconv import compat, promotion
from jconv.algorithms import Device
from jconv.planning import planner, targets
from jconv.planning.plans import Kernel
from jconv.planning.tuning import checker, tuner
from jconv.primitives import eager, foresight, norm, sharding, squeeze, stored, trio
from jconv.primitives.passes import COMPOSITES, PRIMITIVES, spec_of
from jconv.primitives.requests import PLANNED, requests


@promotion.standard()
def _lower(
    primitive: Primitive, platform: str | None, ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any
) -> Any:
    if primitive is norm.norm_p and not params["work"].has_branch and params.pop("hands_on", False):
        y, _, *saved = ctx.avals_out
        results = _lower(primitive, platform, ctx.replace(avals_out=[y, *saved]), *operands, **params)
        return trio.with_handed(results, operands[0])
    module, spec = ctx.module_context, spec_of(params)
    device, count = Device.of(platform or (ctx.platforms or module.platforms)[0]), device_count(ctx)
    asked = requests(primitive, ctx.avals_in, params, device, count) if primitive in PLANNED else []
    if primitive in COMPOSITES and (spec.is_empty or not asked):
        return _lower_composition(primitive, ctx, operands, params)
    if spec.is_empty:
        return mlir.lower_fun(lambda: [jnp.zeros(a.shape, a.dtype) for a in ctx.avals_out])(ctx.replace(avals_in=()))

    (request,) = asked
    for_export, target = module.lowering_parameters.for_export, request.options.target
    if for_export and target in targets.CAPABILITIES and "cuda" not in module.platforms:
        raise ValueError(
            f"the target {target!r} is an NVIDIA card, but this export is for {', '.join(module.platforms)}; "
            "pass platforms=['cuda'] to jax.export.export"
        )
    if not for_export:
        tuner.measure_on_a_miss(request)
    plan = checker.trusted_plan(request)
    if for_export:
        checker.warn_of_unchecked_export(plan, target)
    elif plan.is_opaque and request.problem.device.is_absent_target and Device.local("cuda"):
        # It will be compiled for a card that is here, on which the target's kernels would fail.
        here = dataclasses.replace(request.options, target=None)
        return _lower(primitive, platform, ctx, *operands, **params | {"options": here})
    launch = functools.partial(stored.run, program=module.module, for_export=for_export, coming=_coming(device, count))
    program = sharding.on_shards(plan, launch, request.placement, spec, count)

    def typed(*arrays: jax.Array) -> list[jax.Array]:
        results = program(*arrays)
        if device.platform == "cuda" and count == 1 and not for_export:
            results = [_row_major(a) if name == "dw" else a for name, a in zip(plan.problem.work.results, results)]
        return [sharding.pinned(result.astype(a.dtype), a) for result, a in zip(results, ctx.avals_out)]

    with sharding.untyped(ctx.avals_in) as avals:
        return mlir.lower_fun(typed)(ctx.replace(avals_in=avals), *operands)


def _coming(device: Device, count: int) -> Iterator[tuple[Kernel, list[Any]]]:
    """The kernels that this program is likely to launch, each with its operands' types on one device."""
    for eqn in foresight.take():
        avals: list[Any] = [var.aval for var in eqn.invars]
        try:
            with eqn.ctx.manager:
                asked = (
                    [] if spec_of(eqn.params).is_empty else requests(eqn.primitive, avals, eqn.params, device, count)
                )
                plans = [planner.decide(request).plan for request in asked]
        except ValueError:  # Its own rule will raise that, unless it is in a branch for another platform.
            continue
        for plan in plans:
            dtypes = {name: aval.dtype for name, aval in zip(plan.problem.work.operands, avals)}
            for kernel in plan.kernels:
                work = kernel.problem.work
                yield kernel, [jax.ShapeDtypeStruct(work.shape(name), dtypes[name]) for name in work.operands]


def _row_major(dw: jax.Array) -> jax.Array:
    """Given a transposed gradient, XLA would transpose the weights and their optimiser's state, and copy them back."""
    return layout.with_layout_constraint(dw, layout.Layout(tuple(range(dw.ndim))))


def _lower_composition(primitive: Primitive, ctx: mlir.LoweringRuleContext, operands: Any, params: Any) -> Any:
    def composition(*arrays: jax.Array) -> Any:
        # That of a tangent holds a forward pass that nothing reads. It must not be planned, or refused, or tuned.
        closed = jax.make_jaxpr(functools.partial(COMPOSITES[primitive], **params))(*arrays)
        return jaxpr_as_fun(compat.without_dead_code(closed))(*arrays)

    return mlir.lower_fun(composition)(ctx, *operands)


def device_count(ctx: mlir.LoweringRuleContext) -> int:
    return getattr(ctx.module_context.axis_context, "num_devices", 1)


def _register(primitive: Primitive) -> None:
    eager.compile_when_eager(primitive)
    # A rule of its own for each platform lets one export hold a different choice for each.
    for platform in (None, "cpu", "cuda", "tpu"):
        mlir.register_lowering(primitive, functools.partial(_lower, primitive, platform), platform=platform)


for _primitive in (*PRIMITIVES.values(), *COMPOSITES, norm.norm_p, norm.grads_p, squeeze.squeeze_p):
    _register(_primitive)
for _primitive in PLANNED:
    foresight.watch(_primitive)
