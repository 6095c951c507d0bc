"""A checked call under autocast, with every rounding on a switch.

The rewritten program is differentiated, and then run in float32, with each half value rounded explicitly. What a
rounding does is an argument, for each op and each kind of harm. So one compilation answers any number of questions of
the form "what if only these ops could overflow?".
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jconv import primitives
from jconv.ir.program import Op, Program, Value
from precision.cast.casting import Caster, Held, at_highest_precision
from precision.cast.painting import CUSTOM_CALLS, Painting
from precision.check.checked_call import CheckedCall, Differentiated, halves_made, is_half
from precision.policy import LISTS, PRODUCTS, Policy

Phase = Literal["forward", "backward"]
Kind = Literal["overflow", "underflow", "rounding", "nonfinite"]

PHASES: tuple[Phase, ...] = ("forward", "backward")
EFFECTS: tuple[Kind, ...] = ("overflow", "underflow", "rounding")

_TAG = "precision_site_"


class Switch(NamedTuple):
    """The roundings that `site`, an op of the user's program, causes in one phase at one line."""

    site: Op
    phase: Phase
    source: str


def phase_of(op: Op) -> Phase:
    return "backward" if op.is_backward and "rematted_computation" not in op.scopes else "forward"


class Simulation:
    """`switches` are in the order of execution. A setting has a row for each, and a column for each of `EFFECTS`."""

    def __init__(self, checked: CheckedCall, painting: Painting) -> None:
        self.checked, self.policy = checked, painting.policy
        tagger = _Tagger(checked.program, painting)
        self.program = checked.staged(tagger, checked.program)
        indices: dict[Switch, int] = {}
        self.rows: dict[Op, int] = {}
        for op in self.program.walk():
            tags = [scope for scope in op.scopes if scope.startswith(_TAG)]
            if tags and not op.bodies and _has_half(op):
                site = tagger.sites[int(tags[-1].removeprefix(_TAG))]
                switch = Switch(site, phase_of(op), op.source if site.bodies else site.source)
                self.rows[op] = indices.setdefault(switch, len(indices))
        self.switches = list(indices)
        self._compiled = jax.jit(lambda inputs, setting: Simulator(self, setting).simulate(inputs))

    def setting(self, on: Sequence[int] = (), effects: Sequence[Kind] = EFFECTS) -> np.ndarray:
        setting = np.zeros((len(self.switches), len(EFFECTS)), bool)
        setting[list(on)] = [effect in effects for effect in EFFECTS]
        return setting

    def run(self, setting: np.ndarray, scale: float) -> list[np.ndarray]:
        return self.checked.fetch(self._compiled([*self.checked.inputs, np.float32(scale)], setting), scale)


class _Tagger(Caster):
    """Puts each op's work in a name scope of its own, which its derivatives inherit."""

    def __init__(self, program: Program, painting: Painting) -> None:
        super().__init__(painting, recompute=False)
        self.sites: list[Op] = []
        self._tags: dict[Op | Value, str] = {}
        self._number(program)

    def _number(self, program: Program) -> None:
        """A site is an op that a pin can hold: a custom derivative counts as one, and control flow does not."""
        for op in program.ops:
            if op.bodies and op.name not in CUSTOM_CALLS:
                for body in op.bodies:
                    self._inherit(body.program.inputs, [op.inputs[i] for i in body.operands])
                    self._number(body.program)
                self._inherit(op.outputs, op.bodies[0].program.outputs)
            elif any(map(self._painting.touches_half, op.walk())):
                self._tags.update(dict.fromkeys([op, *op.outputs], f"{_TAG}{len(self.sites)}"))
                self.sites.append(op)

    def _inherit(self, values: Sequence[Value], sources: Sequence[Value]) -> None:
        self._tags.update((value, self._tags[source]) for value, source in zip(values, sources) if source in self._tags)

    def _scope(self, key: Op | Value) -> Any:
        return jax.named_scope(self._tags[key]) if key in self._tags else contextlib.nullcontext()

    def _run_op(self, op: Op, arrays: dict[Held, Any]) -> None:
        with self._scope(op):
            super()._run_op(op, arrays)

    def _read(self, arrays: dict[Held, Any], value: Value, half: bool) -> Any:
        """No cast is shared. One to float32 rounds the cotangent, which only a pin on the value's maker prevents."""
        forms = {form: arrays[form] for form in ((value, False), (value, True)) if form in arrays}
        with self._scope(value) if not half and self._painting.is_half(value) else contextlib.nullcontext():
            return super()._read(forms, value, half)


class Simulator(Differentiated):
    """Holds every half value in float32."""

    def __init__(self, simulation: Simulation, setting: Any) -> None:
        self._simulation, self._setting = simulation, setting

    def simulate(self, inputs: Sequence[Any]) -> list[Any]:
        return self.run(self._simulation.program, inputs)

    def enters(self, op: Op) -> bool:
        return True

    def run(self, program: Program, args: Sequence[Any]) -> list[Any]:
        return list(map(_widened, super().run(program, args)))

    def apply(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        args = list(map(_widened, args))
        if op.bodies:
            return super().apply(op, args)
        policy, row = self._simulation.policy, self._simulation.rows.get(op)
        if row is None or not _can_widen(op, policy):
            own = [arg.astype(value.aval.dtype) if is_half(value.aval) else arg for arg, value in zip(args, op.inputs)]
            changes = at_highest_precision(op) if op.name in PRODUCTS and not _has_half(op) else {}
            return list(map(_widened, op.bind(own, **changes)))
        rounded = functools.partial(_rounded, setting=self._setting, row=row, dtype=policy.dtype)
        changes = {key: np.dtype(np.float32) for key, value in op.params.items() if _is_half_dtype(value)}
        if op.name in PRODUCTS:
            args, changes = list(map(rounded, args)), changes | at_highest_precision(op)
            if "spec" in changes:
                changes["spec"] = changes["spec"].replace(compute_dtype=np.dtype(np.float32))
        results = op.bind(args, **changes)
        if op.name in policy.clear:
            return results
        # cuDNN returns a dense filter gradient in half, whatever the filter's dtype.
        in_half = op.name == primitives.filter_grad_p.name and not op.params["spec"].is_depthwise
        return [rounded(result) if in_half or is_half(v.aval) else result for result, v in zip(results, op.outputs)]


@functools.partial(jax.jit, static_argnames="dtype")
def _rounded(x: jax.Array, setting: jax.Array, row: int, dtype: np.dtype) -> jax.Array:
    overflow, underflow, rounding = lax.dynamic_index_in_dim(setting, row, keepdims=False)
    half = jnp.finfo(dtype)
    y = jnp.where(rounding, lax.reduce_precision(x, 8, half.nmant), x)
    if dtype == jnp.bfloat16:
        return y
    step = float(half.smallest_subnormal)
    y = jnp.where(underflow & (jnp.abs(x) < float(half.tiny)), jnp.round(x / step) * step, y)
    return jnp.where(overflow & (jnp.abs(x) >= float(half.max) + 16), x * jnp.inf, y)  # 16 is half a step there.


def _widened(array: Any) -> Any:
    return jnp.asarray(array, jnp.float32) if is_half(array) and not isinstance(array, jax.Ref) else array


def _is_half_dtype(parameter: Any) -> bool:
    return isinstance(parameter, np.dtype) and parameter in (jnp.float16, jnp.bfloat16)


def _has_half(op: Op) -> bool:
    return bool(halves_made(op)) or any(is_half(value.aval) for value in op.inputs)


def _can_widen(op: Op, policy: Policy) -> bool:
    """An unknown primitive may be tied to its dtypes, as a kernel or a callback is."""
    return op.name == "convert_element_type" or any(op.name in getattr(policy, name) for name in LISTS)
