"""Traces the rules of custom derivatives ahead of their use, since they too may close over weights."""

import contextlib
from collections.abc import Collection

import jax
import jax.numpy as jnp

from jconv.ir import custom_rules
from jconv.ir.interpreter import located
from jconv.ir.program import Op, Program, Value, carries
from jconv.ir.spellings import is_better_left

_ORDERS = 2  # Most rules call their own function, so there is no last one.


def trace_rules(program: Program, moving: Collection[Value], orders: int = _ORDERS) -> None:
    """Fills in `Op.rule` wherever a derivative by the inputs that are `moving` would need it."""
    moving = set(moving)
    for op in program.ops:
        moving.update(value for value in op.inputs if isinstance(value.constant, jax.core.Tracer))
        operands = [i for i, v in enumerate(op.inputs) if v in moving and jnp.issubdtype(v.dtype, jnp.inexact)]
        if not operands or op.name == "stop_gradient":
            continue
        moving.update(op.outputs)
        if op.name not in custom_rules.TRACERS:
            for body, taken in op.bodies:
                trace_rules(body, [v for v, i in zip(body.inputs, taken) if i in operands or i in carries(op)], orders)
        elif op.bodies and not is_better_left(op):
            _trace_rule(op, operands, orders)


def _trace_rule(op: Op, moving: list[int], orders: int) -> None:
    def trace() -> None:
        op.rule = custom_rules.Traced(moving, [tracer() for tracer in custom_rules.TRACERS[op.name](op, moving)])

    # A rule may refuse to run. That is no fault until something is differentiated, and it will say so again then.
    with contextlib.suppress(Exception), located(op):
        mesh = jax.sharding.get_abstract_mesh()
        jax.make_jaxpr(trace, axis_env=[(axis, mesh.shape[axis]) for axis in mesh.manual_axes])()
    for program in op.rule.programs if op.rule and orders > 1 else ():
        trace_rules(program, program.inputs, orders - 1)
