"""A checked call under autocast, with every rounding on a switch.

The rewritten program is differentiated, and then run in float32, with each half value rounded explicitly. What a
rounding does is an argument, for each op and each kind of harm. So one compilation answers any number of questions of
the form "what if only these ops could overflow?". It is not fused, since each op needs its own switch, but it leaves
out the roundings that fusion spares the real run.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import ad_checkpoint, lax

from jconv.ir.program import Op, Program, Value
from jconv.transforms.fusion.graph import Fused
from precision.cast.casting import Caster, Held
from precision.cast.painting import CUSTOM_CALLS, Painting
from precision.check.checked_call import CheckedCall, jit_for_a_few_runs
from precision.check.corners import Corners, Holder, Tape
from precision.check.lifting import as_written, can_lift, halves_used, has_half, is_float, is_half, multiplies_in
from precision.policy import PRODUCTS, Policy

Phase = Literal["forward", "backward"]
Effect = Literal["overflow", "underflow", "rounding"]

PHASES: tuple[Phase, ...] = ("forward", "backward")
EFFECTS: tuple[Effect, ...] = ("overflow", "underflow", "rounding")

_TAG = "precision_site_"
_EXACT = Policy().clear - {"scatter"}  # These ops only move or compare values.
# In half, these may round after each term, and a long sum then stops growing. That is up to the back end.
_RUNNING_SUMS = ("scatter-add", "reduce_window_sum", "reduce_sum", "cumsum")


class Switch(NamedTuple):
    """The roundings that `site`, an op of the user's program, causes in one phase at one line."""

    site: Op
    phase: Phase
    source: str


def phase_of(op: Op) -> Phase:
    return "backward" if op.is_backward and "rematted_computation" not in op.scopes else "forward"


def _holds_half(site: Op) -> bool:
    return any(map(has_half, site.walk()))


class Simulation:
    """A program with a `Switch` on each rounding.

    Attributes:
      switches: in the order of execution.
      rows: the switch of each op of `program` that rounds.
      sites: the op of the user's that each op of `program` came from.
      by_hand: the sites that are in half as the user wrote them, so that no pin can take them out.
      fused_away: the sites whose results are not rounded where `painting` has run fused.
    """

    def __init__(self, checked: CheckedCall, painting: Painting) -> None:
        self.checked, self.painting = checked, painting
        tagger = _Tagger(checked.program, painting)
        self.program = program = checked.staged(tagger, checked.program)
        indices: dict[Switch, int] = {}
        self.rows: dict[Op, int] = {}
        self.sites: dict[Op, Op] = {}
        for op in program.walk():
            if tags := [scope for scope in op.scopes if scope.startswith(_TAG)]:
                self.sites[op] = site = tagger.sites[int(tags[-1].removeprefix(_TAG))]
                if not op.bodies and has_half(op):
                    switch = Switch(site, phase_of(op), op.source if site.bodies else site.source)
                    self.rows[op] = indices.setdefault(switch, len(indices))
        self.switches = list(indices)
        # A derivative's rule is no part of its site's body, but its ops have their own lines.
        lines = {op.source for op in checked.plain.walk() if op.is_backward and has_half(op)}
        self.by_hand = {
            site
            for site, phase, source in self.switches
            if _holds_half(site) or (site.bodies and phase == "backward" and source in lines)
        }
        self.fused_away = {site for op in painting.choices if isinstance(op, Fused) for site in op.unrounded}
        self.corners = Corners(program)
        self._compiled = jit_for_a_few_runs(
            lambda inputs, *options: _Simulator(self, *options).record(program, inputs), program
        )

    @property
    def unrounded(self) -> list[np.ndarray]:
        """The results with every switch off."""
        return self._exact[0]

    def run(
        self, rows: Sequence[int], scale: float, effects: Sequence[Effect] = EFFECTS, gain: float = 1, held: bool = True
    ) -> list[np.ndarray]:
        """The results with `effects` on in `rows`, and each rounding error multiplied by `gain`."""
        setting = self._setting()
        rounding = gain * ("rounding" in effects)
        setting[list(rows)] = "overflow" in effects, "underflow" in effects, rounding, rounding
        radii = abs(gain) * self._radii if held else self.corners.radii(0)
        return self.checked.fetch(self._run(self._exact[1], radii, setting, scale)[0], scale)

    @functools.cached_property
    def _exact(self) -> tuple[list[np.ndarray], Tape]:
        results, tape = self._run(self.corners.blank(), self.corners.radii(0), self._setting(), 1)
        return self.checked.fetch(results, 1), jax.device_get(tape)

    @functools.cached_property
    def _radii(self) -> np.ndarray:
        """Rounding the operands of products is what half precision cannot do without. Ties that near are held."""
        if not self.corners.ops:
            return self.corners.radii(0)
        setting, tape = self._setting(), self._exact[1]
        setting[:, -1] = 1
        rounded = jax.device_get(self._run(tape, self.corners.radii(np.inf), setting, 1)[1])
        eps = max(float(jnp.finfo(dtype).eps) for dtype in (self.painting.policy.dtype, *self.checked.own_dtypes))
        return self.corners.explained(tape, rounded, eps)

    def _setting(self) -> np.ndarray:
        """Overflow, underflow, and the gains on the rounding errors of results and of products' operands."""
        return np.zeros((len(self.switches), 4), np.float32)

    def _run(self, tape: Tape, radii: np.ndarray, setting: np.ndarray, scale: float) -> tuple[list[Any], Tape]:
        # With an argument for each row, like layers have the same kernels, and XLA compiles those once.
        return self._compiled([*self.checked.inputs, np.float32(scale)], tape, list(radii), list(setting))


class _Tagger(Caster):
    """Puts each op's work in a name scope of its own, which its derivatives inherit."""

    def __init__(self, program: Program, painting: Painting) -> None:
        super().__init__(painting, recompute=False)
        self.sites: list[Op] = []
        self._tags: dict[Op | Value, str] = {}
        self._number(program)

    def _number(self, program: Program) -> None:
        """A site is an op that a pin can hold: a custom derivative counts as one, and so does a sealed loop."""
        for op in program.ops:
            if op.bodies and op.name not in CUSTOM_CALLS and op.bodies[0].program in self._painting.returns:
                for body in op.bodies:
                    self._inherit(body.program.inputs, [op.inputs[i] for i in body.operands])
                    self._number(body.program)
                self._inherit(op.outputs, op.bodies[0].program.outputs)
            else:
                self._tags.update(dict.fromkeys([op, *op.outputs], f"{_TAG}{len(self.sites)}"))
                self.sites.append(op)

    def enters(self, op: Op) -> bool:
        return super().enters(op) or (op.name not in CUSTOM_CALLS and _holds_half(op))

    def _inherit(self, values: Sequence[Value], sources: Sequence[Value]) -> None:
        self._tags.update((value, self._tags[source]) for value, source in zip(values, sources) if source in self._tags)

    def _scope(self, key: Op | Value) -> Any:
        return jax.named_scope(self._tags[key]) if key in self._tags else contextlib.nullcontext()

    def _run_op(self, op: Op, arrays: dict[Held, Any]) -> None:
        with self._scope(op):
            super()._run_op(op, arrays)

    def _read(self, arrays: dict[Held, Any], value: Value, half: bool) -> Any:
        """No cast is shared. One to float32 rounds the cotangent, which only a pin on the value's maker prevents."""
        if half and value.constant is not None and not _fits(value.constant, self._half):
            # JAX would round a bare constant now, where no switch can undo it.
            return ad_checkpoint.checkpoint_name(jnp.asarray(value.constant), "constant").astype(self._half)
        forms = {form: arrays[form] for form in ((value, False), (value, True)) if form in arrays}
        with self._scope(value) if not half and self._painting.is_half(value) else contextlib.nullcontext():
            return super()._read(forms, value, half)


def _fits(constant: Any, dtype: np.dtype) -> bool:
    with np.errstate(over="ignore"):
        return np.ndim(constant) == 0 and float(np.asarray(constant).astype(dtype)) == float(constant)


class _Simulator(Holder):
    def __init__(self, simulation: Simulation, tape: Tape, radii: Any, setting: Any) -> None:
        super().__init__(simulation.corners, tape, radii)
        self._setting, self._rows, self._sites = setting, simulation.rows, simulation.sites
        self._by_hand, self._fused_away = simulation.by_hand, simulation.fused_away

    def compute(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        if op not in self._rows or op.name in _EXACT:
            return super().compute(op, args)
        setting = self._setting[self._rows[op]]
        if not can_lift(op) and self._sites[op] not in self._by_hand:
            # A primitive of the user's that the policy lists. What half does to it is known only by running it so.
            is_on = setting[EFFECTS.index("rounding")] != 0
            return [jnp.where(is_on, *both) for both in zip(super().compute(op, args), op.bind(args))]
        rounded = functools.partial(_rounded, setting=setting)
        dtypes = [value.aval.dtype if is_half(value.aval) else None for value in op.outputs]
        if op.name in PRODUCTS:
            half = multiplies_in(op) or op.inputs[0].aval.dtype
            if half in halves_used(op):
                args = [rounded(arg, dtype=half, is_operand=True) if is_float(arg) else arg for arg in args]
                # cuDNN returns a dense filter gradient in half, whatever the filter's dtype.
                if op.name == "jconv_filter_grad" and not op.params["spec"].is_depthwise:
                    dtypes = [half]
        results = super().compute(op, args)
        if self._sites[op] in self._fused_away and phase_of(op) == "forward":
            return results
        if op.name in _RUNNING_SUMS:
            gain, (real,) = setting[EFFECTS.index("rounding")], as_written(op, args)
            results = [results[0] + gain * jnp.nan_to_num(real - results[0], posinf=0, neginf=0)]
        return [y if dtype is None else rounded(y, dtype=dtype) for y, dtype in zip(results, dtypes)]


@functools.partial(jax.jit, static_argnames=("dtype", "is_operand"))
def _rounded(x: jax.Array, setting: jax.Array, dtype: np.dtype, is_operand: bool = False) -> jax.Array:
    overflow, underflow, *gains = (setting[i] for i in range(len(setting)))
    half, size = jnp.finfo(dtype), jnp.abs(x)
    y = jnp.where(size < 1e38, x + gains[is_operand] * (lax.reduce_precision(x, 8, half.nmant) - x), x)
    if dtype == jnp.bfloat16:
        return y
    # Near 0.75, float32's steps are those of float16's subnormals. 16 is half a step at float16's largest value.
    y = jnp.where(size < underflow * float(half.tiny), (x + 0.75 * underflow) - 0.75 * underflow, y)
    return jnp.where(size * overflow >= float(half.max) + 16, x * jnp.inf, y)
