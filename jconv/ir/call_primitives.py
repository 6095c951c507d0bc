"""The primitives that hold programs: how to find each one's bodies, and how to rebuild it around rewritten ones.

An op that holds a program and is not in this table is bound as it was. `Op.hidden` shows what that leaves out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from jconv import compat
from jconv.ir import control_flow, custom_rules

if TYPE_CHECKING:
    from jconv.ir.interpreter import Rule
    from jconv.ir.program import Op

Bodies = Sequence[tuple[Any, Sequence[int]]]
"""Jaxprs, each with the operands of the op that it takes. The first gives the op's results."""


class CallPrimitive(NamedTuple):
    bodies: Callable[[Op], Bodies]  # None are found for an op that cannot be entered after all.
    rebuild: Rule | None = None
    only_calls: Callable[[Op], bool] = lambda _: False  # Then its body is inlined, and it needs no rebuilding.
    carries: Callable[[Op], range] = lambda _: range(0)
    has_rules: bool = False  # Whether it also holds Python functions, which are traced only once they are needed.
    fixed_types: bool = False  # Whether its operands and results must keep their dtypes.


def _at(*keys: str) -> Callable[[Op], Bodies]:
    """One body that takes every operand. JAX's versions differ in its key."""

    def bodies(op: Op) -> Bodies:
        jaxpr = next((op.params[key] for key in keys if key in op.params), None) or compat.expansion(op.eqn)
        return [(jaxpr, range(len(op.inputs)))] if jaxpr else []

    return bodies


def _inlined(*keys: str) -> CallPrimitive:
    return CallPrimitive(_at(*keys), only_calls=lambda _: True)


def _places_nothing(op: Op) -> bool:
    shardings = (*op.params["in_shardings"], *op.params["out_shardings"])
    return not any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)


def _branches(op: Op) -> Bodies:
    return [(branch, range(1, len(op.inputs))) for branch in op.params["branches"]]


def _body_and_test(op: Op) -> Bodies:
    split, every = op.params["cond_nconsts"], range(len(op.inputs))
    tested = [*every[:split], *control_flow.while_carries(op)]
    return [(op.params["body_jaxpr"], every[split:]), (op.params["cond_jaxpr"], tested)]


def _solver_parts(op: Op) -> Bodies:
    return [(getattr(op.params["jaxprs"], part), [*own, *b]) for part, own, b in control_flow.solver_parts(op)]


def _on_the_device(op: Op) -> Bodies:
    """What is rewritten for the device may not run on its host."""
    kind = op.params["compute_type"]
    return _at("jaxpr")(op) if kind == "device" or kind.startswith("gpu_stream") else []


def _from_arrays(op: Op) -> Bodies:
    from_arrays = all(isinstance(value.aval, jax.core.ShapedArray) for value in op.inputs)
    return _at("jaxpr")(op) if from_arrays and all(op.params["is_initialized"]) else []


TABLE: dict[str, CallPrimitive] = {
    "jit": CallPrimitive(_at("jaxpr"), control_flow.placing_jit, only_calls=_places_nothing),
    "call": _inlined("call_jaxpr"),
    "closed_call": _inlined("call_jaxpr"),
    "eval_jaxpr": _inlined("call_jaxpr", "jaxpr"),
    "remat_opt": _inlined("fwd_jaxpr"),
    "scan": CallPrimitive(_at("jaxpr"), control_flow.scan, carries=control_flow.scan_carries),
    "while": CallPrimitive(_body_and_test, control_flow.while_loop, carries=control_flow.while_carries),
    "cond": CallPrimitive(_branches, control_flow.cond),
    "remat2": CallPrimitive(_at("jaxpr"), control_flow.checkpoint),
    "shard_map": CallPrimitive(_at("jaxpr"), control_flow.shard_map),
    "composite": CallPrimitive(_at("call_jaxpr", "jaxpr"), control_flow.annotated_call, fixed_types=True),
    "xla_metadata_call": CallPrimitive(_at("jaxpr"), control_flow.annotated_call),
    "compute_on": CallPrimitive(_on_the_device, control_flow.annotated_call, fixed_types=True),
    "run_state": CallPrimitive(_from_arrays, control_flow.run_state, fixed_types=True),
    "custom_linear_solve": CallPrimitive(_solver_parts, control_flow.linear_solve, fixed_types=True),
    "custom_jvp_call": CallPrimitive(_at("call_jaxpr"), custom_rules.custom_jvp, has_rules=True),
    "custom_vjp_call": CallPrimitive(_at("call_jaxpr"), custom_rules.custom_vjp, has_rules=True),
    "custom_vmap_call": CallPrimitive(_at("call"), custom_rules.custom_vmap, has_rules=True, fixed_types=True),
    "linear_call": CallPrimitive(_at("callee"), custom_rules.linear_call, has_rules=True, fixed_types=True),
}
WITH_RULES = frozenset(name for name, primitive in TABLE.items() if primitive.has_rules)
