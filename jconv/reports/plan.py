"""The choice of algorithm for one layer, with the reason against each other."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from jconv import algorithms, primitives, tables
from jconv.ir.program import Op, Program
from jconv.ops.conv import conv
from jconv.planning import planner
from jconv.planning.candidates import Request
from jconv.primitives.requests import requests
from jconv.reports import reasons, sites
from jconv.spec import PASSES


@dataclasses.dataclass(frozen=True)
class PassPlan:
    """How one pass will run.

    Attributes:
      algorithm: its name, or "none" for an empty convolution.
      workspace_bytes: the scratch memory that it takes on each device. A kernel for two passes counts with the second.
      rejected: for each other algorithm, why not.
      reason: why this one.
      config: its tile sizes, if it has any.
      fused: the steps that its kernel computes, as in `("conv", "bias")`. Empty if it computes the convolution alone.
    """

    algorithm: str
    workspace_bytes: int
    rejected: dict[str, str] = dataclasses.field(hash=False)
    reason: str
    config: Hashable = None
    fused: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True, repr=False)
class LayerPlan(tables.Printable):
    """How a layer's three passes will run. It prints as a table."""

    forward: PassPlan
    input_grad: PassPlan
    filter_grad: PassPlan

    def table(self) -> tables.Table:
        rows: list[tuple[str, ...]] = []
        for name in PASSES:
            chosen: PassPlan = getattr(self, name)
            rows.append((name, chosen.algorithm, tables.format_bytes(chosen.workspace_bytes), chosen.reason))
            rows += [("", f"not {other}", "", why) for other, why in chosen.rejected.items()]
        return tables.Table(("pass", "algorithm", "workspace", "reason"), rows)


def plan(x: Any, w: Any, bias: Any = None, *, platform: str | None = None, **keywords: Any) -> LayerPlan:
    """Says how `conv(x, w, bias, **keywords)` and its gradients will run under the present options. Runs nothing.

    The gradients are planned as training takes them: both at once. A named algorithm that cannot run a pass raises
    `UnsupportedError`, as it would in `conv`.

    Args:
      x: an array or a `jax.ShapeDtypeStruct`, shaped as for `conv`, and perhaps sharded.
      w: likewise.
      bias: likewise.
      platform: "cpu", "cuda" or "tpu", to plan for other hardware than the operands'. It need not be present.
        `options(target=)` says which NVIDIA card.
      **keywords: `conv`'s.

    Examples:
      >>> x, w = jax.ShapeDtypeStruct((8, 56, 56, 64), "float32"), jax.ShapeDtypeStruct((3, 3, 64, 64), "float32")
      >>> forward = jconv.plan(x, w, padding="SAME").forward
      >>> forward.algorithm, forward.rejected["shifts"]
      ('xla', 'it takes depthwise layers only, and this one has 64 inputs per group')
    """
    if callable(x):
        raise TypeError("plan takes one layer's x and w; for a function's convolutions, call explain(f, *args)")
    if tuple in (type(x), type(w)):
        raise TypeError("plan needs dtypes as well as shapes; pass arrays, or jax.ShapeDtypeStruct(shape, dtype)")
    closed, device, count = sites.trace(lambda *operands: conv(*operands, **keywords), (x, w, bias), platform)
    (op,) = (op for op in Program.from_jaxpr(closed).walk() if "options" in op.params)
    if op.eqn.primitive is primitives.fused_p:
        asked = [site.request for site in sites.of_program(_with_gradients(op), device, count) if site.request]
    else:
        operands, sums = [value.aval for value in op.inputs], op.params["spec"].sum_dtype
        # The gradients of integers exist only as `conv_input_grad` and `conv_filter_grad`, which return their sums.
        differentiated = [a if jnp.issubdtype(a.dtype, jnp.floating) else a.update(dtype=sums) for a in operands]
        gradients = [*differentiated, op.outputs[0].aval], op.params | {"out_dtype": None}
        asked = requests(primitives.forward_p, operands, op.params, device, count)
        asked += requests(primitives.both_grads_p, *gradients, device, count)
    return LayerPlan(*(each for request in asked for each in pass_plans(request)))


def pass_plans(request: Request) -> list[PassPlan]:
    """One for each of the request's passes."""
    if request.problem.spec.is_empty:
        return [PassPlan("none", 0, {}, "an empty convolution gives zeros") for _ in request.problem.passes]
    found = []
    for choice in planner.decide(request).leaves():
        for kernel in choice.plan.kernels:
            work = kernel.problem.work
            for problem in kernel.problem.passes:
                about = choice, kernel, request.about(problem)
                others = (name for name in algorithms.names_for(work) if name != kernel.algorithm)
                reason = reasons.reason(*about)
                if request.problem.work.is_fused and not work.is_fused:
                    reason += f"; {reasons.why_unfused(request)}"
                found.append(
                    PassPlan(
                        algorithm=kernel.algorithm,
                        workspace_bytes=kernel.workspace_bytes * (problem.pass_name == work.passes[-1]),
                        rejected={name: reasons.rejection(name, *about) for name in others},
                        reason=reason,
                        config=kernel.config,
                        fused=work.fused_steps,
                    )
                )
    return found


def _with_gradients(op: Op) -> Program:
    def both(*operands: jax.Array) -> Any:
        results, pull_back = jax.vjp(lambda *arrays: op.eqn.primitive.bind(*arrays, **op.params), *operands)
        return results, pull_back(results)

    with op.eqn.ctx.manager:
        return Program.from_jaxpr(jax.make_jaxpr(both)(*(value.aval for value in op.inputs)))
