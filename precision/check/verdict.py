"""Runs a checked call under one policy, and judges the results.

Most pass as they are, or within twice TF32's error. A gradient through many ReLUs does not, because rounding moves
values across their corners. Then the arithmetic is judged in a simulation that holds the near ties, and the real run
is allowed what those ties add.
"""

from __future__ import annotations

import functools

import jax
import numpy as np

from jconv.ir.program import Program
from precision.cast.casting import Caster
from precision.cast.painting import paint
from precision.check import comparing, scaling
from precision.check.allowance import allowance
from precision.check.comparing import Leaf
from precision.check.faults import Fault
from precision.check.lifting import halves_made
from precision.check.reference import Reference
from precision.check.scaling import Outcome
from precision.check.simulation import Simulation
from precision.policy import Policy

# XLA may skip roundings, but need not. What passes without that help passes however the program is later fused.
STRICT = {"xla_allow_excess_precision": False}

# Gains on the simulated rounding errors, each with the margin on what its ties add. The real run rounds in its own way,
# and in a small model may flip a tie that the first does not.
_GAINS = (1, 2.0), (4, 1.25), (-4, 1.25), (-6, 1.0), (6, 1.0)
_DRAWS = 3, 10  # Of TF32's error. A few settle most cases; more are taken before anything fails.
# Ties turn a large gradient, at worst by more than its own length, but hardly change that length. A bad kernel does.
_MOST_DRIFT, _LARGE = 0.3, 256
_MOST_TIES = 0.25  # Of a large array of integers. If more are near ties, agreeing on the rest shows little.


class Verdict:
    """The judgement on exactly what `autocast` would run.

    Attributes:
      outcome: the real run's errors, and its loss scale.
      has_half: whether any op of it ran in half.
      tolerances: what each error is held to.
      allowance: what the model's own sensitivity excuses; set unless the tolerances alone gave the verdict.
      held_errors: the simulation's errors with near ties held, if they were needed.
      scale_fault: the backward rule whose result the loss scale changes, if any.
    """

    def __init__(self, reference: Reference, policy: Policy, *, warn: bool = False) -> None:
        self.reference, self.policy, checked = reference, policy, reference.checked
        self.painting = paint(checked.program, policy, checked.pins.kept(policy, warn=warn))
        self.tolerances = reference.tolerances
        self.held_errors: np.ndarray | None = None
        self.scale_fault: Fault | None = None
        self._simulated: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self.outcome, self.has_half, self._drift = self._run()
        if reference.nonfinite:
            return
        if found := scaling.dependence(reference, self.outcome.scale):
            self.scale_fault, self.outcome = found
            return
        for draws in _DRAWS:
            if not self.ok:
                self._judge(draws)

    @functools.cached_property
    def simulation(self) -> Simulation:
        return Simulation(self.reference.checked, self.painting)

    @property
    def failing(self) -> np.ndarray:
        return ~(np.isfinite(self.outcome.errors) & (self.outcome.errors <= self.tolerances))

    @property
    def ok(self) -> bool:
        return not self.failing.any()

    @property
    def is_sensitive(self) -> bool:
        """Whether all that fails is what TF32 moves too far as well."""
        reference = self.reference
        if self.ok or reference.nonfinite or self.scale_fault or not np.isfinite(self.outcome.errors).all():
            return False
        too_many_ties = ~reference.checked.is_float & (2 * reference.baseline > _MOST_TIES)
        return bool((self.allowance.is_sensitive | too_many_ties)[self.failing].all())

    def leaves(self) -> tuple[Leaf, ...]:
        columns = [self.outcome.errors, self.reference.baseline, self.tolerances]
        if self.held_errors is not None:
            columns += [self.held_errors, self.allowance.limits]
        return tuple(map(Leaf, self.reference.checked.paths, *(column.tolist() for column in columns)))

    def _run(self) -> tuple[Outcome, bool, np.ndarray]:
        """The outcome, whether any op was in half, and how far the length of each large gradient is off."""
        reference, checked = self.reference, self.reference.checked
        compiled = jax.jit(checked.differentiate(Caster(self.painting), checked.program), compiler_options=STRICT)
        is_large = checked.is_gradient & [want.size >= _LARGE for want in reference.want]
        drifts = {}

        def errors_at(scale: float) -> np.ndarray:
            got = checked.fetch(compiled(*checked.inputs, np.float32(scale)), scale)
            changes = [
                abs(comparing.norm(a) - comparing.norm(b)) if large else 0
                for a, b, large in zip(got, reference.want, is_large)
            ]
            drifts[scale] = comparing.relative(changes, reference.sizes)
            return reference.errors(got)

        # The painting would not show what the rules of custom derivatives do.
        program = Program.from_jaxpr(compiled.trace(*checked.inputs, np.float32(1)).jaxpr)
        if has_half := any(map(halves_made, program.walk())):
            outcome = scaling.at_best_scale(reference, errors_at, reference.tolerances / 8)
        else:
            outcome = Outcome(errors_at(scale := reference.given_scale or 1.0), scale)
        return outcome, has_half, drifts[outcome.scale]

    def _judge(self, draws: int) -> None:
        self.allowance = allowance(self.reference, draws)
        self.tolerances = limits = self.allowance.limits
        if self.ok or not np.isfinite(self.outcome.errors).all() or not self.simulation.corners.ops:
            return
        reference = self.reference
        self.held_errors = self._simulate(1)[0]
        is_sound = self.held_errors <= limits
        if not reference.checked.inner_policies:  # What `freeze` has rounded stays rounded.
            is_sound &= reference.errors(self.simulation.unrounded) <= limits
        most = [max(_MOST_TIES, 8 / max(want.size, 1)) for want in reference.want]
        added = 2 * np.maximum(reference.baseline - self.allowance.baseline, 0)
        for gain, margin in _GAINS:
            added = np.maximum(added, margin * self._simulate(gain)[1])
            added = np.where(reference.checked.is_float, added, np.minimum(added, most))
            keeps_length = self._drift <= limits + np.minimum(added / 2, _MOST_DRIFT)
            self.tolerances = limits + np.where(is_sound & keeps_length, added, 0)
            if self.ok or (self.failing & ~is_sound).any():
                return

    def _simulate(self, gain: int) -> tuple[np.ndarray, np.ndarray]:
        """The errors with near ties held, and how far letting go of them moves each leaf."""
        if gain not in self._simulated:
            reference, simulation = self.reference, self.simulation
            run = functools.partial(simulation.run, range(len(simulation.switches)), gain=gain)
            # The real run is finite, but perhaps only just: its kernels keep more in float32.
            for scale in self.outcome.scale, self.outcome.scale / 4:
                if np.isfinite(errors := reference.errors(held := run(scale), simulation.unrounded)).all():
                    break
            ties = reference.errors(run(scale, held=False), held)
            self._simulated[gain] = errors, np.where(np.isfinite(ties), ties, 0)
        return self._simulated[gain]
