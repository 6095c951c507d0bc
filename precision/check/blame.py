"""Finds the ops that are to blame for a failed check, by experiment.

An op is a culprit if one effect of half precision, in that op alone, breaks the results. Bisection over the switches
of a `Simulation` finds each in a number of runs that grows with the logarithm of the number of ops. It is then pinned,
which takes the ops that merely follow it out of half too, and the hunt goes on until the rest are harmless.
"""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jconv.ir.program import Op
from precision.cast.painting import paint
from precision.check import comparing, ranges
from precision.check.reference import Outcome, Reference
from precision.check.simulation import EFFECTS, PHASES, Kind, Phase, Simulation
from precision.loss_scale import is_float_array
from precision.policy import Policy

# An error is the model's own, and no op's, until it is this many times the TF32 baseline's.
_ABOVE_BASELINE = 4
# Any rounding in the forward pass may put a ReLU on the other side of its kink, which moves a small model's gradients
# by several percent. Only a multiple of their tolerance points to a fault.
_KINK_ALLOWANCE = 4

_CAUSES: dict[tuple[Kind, Phase], str] = {
    ("overflow", "forward"): "Its values exceed {dtype}'s largest, 65504. Scale them down, use bfloat16, or {keep}.",
    ("overflow", "backward"): "Its scaled gradient exceeds {dtype}'s range. Lower the loss scale, or {keep}.",
    ("underflow", "forward"): "Its values are too small for {dtype}. Scale them up, use bfloat16, or {keep}.",
    ("underflow", "backward"): "Its gradient is too small for {dtype} at this loss scale. Use bfloat16, or {keep}.",
    ("rounding", "forward"): "What follows needs more digits than {dtype} has; {keep}.",
    ("rounding", "backward"): "Its gradient needs more digits than {dtype} has; {keep}.",
}


@dataclasses.dataclass(frozen=True)
class Fault:
    """One thing that broke.

    Attributes:
      kind: "overflow", "underflow" or "rounding"; "nonfinite" if the inputs or the float32 run are bad already.
      phase: "forward" or "backward".
      source: `file:line` in the user's code.
      op: the primitive.
      remedy: what happened, and what to do.
      pin: the entry for `Policy(keep=...)` that keeps the op in float32; None where that would not help.
    """

    kind: Kind
    phase: Phase
    source: str
    op: str
    remedy: str
    pin: str | None = None


class _Culprit(NamedTuple):
    row: int  # Of its switch.
    kind: Kind


class Blame:
    """The hunt under one policy. `pinned` grows as it goes on."""

    def __init__(self, reference: Reference, policy: Policy) -> None:
        self._reference, self._policy = reference, policy
        self._painting = reference.paint(policy)
        self._limits = np.maximum(reference.tolerances, _ABOVE_BASELINE * reference.baseline)
        self._culprits: list[_Culprit] = []
        self.pinned: list[Op] = []

    @functools.cached_property
    def simulation(self) -> Simulation:
        return Simulation(self._reference.checked, self._painting)

    def hunt(self, outcome: Outcome) -> Iterator[Op]:
        """Pins and yields one culprit after another, if the real run's `outcome` is worse than the model explains."""
        while _excess(outcome.errors, self._limits) > 1:
            # An autocast inside f has no switches. If it fails alone, every other op would look guilty.
            if (
                self._reference.checked.inner_policies
                and _excess(self._errors([], EFFECTS, outcome.scale), self._limits) > 1
            ):
                return
            outcome = self._outcome(self.pinned)
            if _excess(outcome.errors, self._limits) <= 1 or not (culprit := self._next_culprit(outcome.scale)):
                return
            self._culprits.append(culprit)
            self.pinned.append(self.simulation.switches[culprit.row].site)
            yield self.pinned[-1]

    def pin_the_worst(self, margin: float) -> Op | None:
        """Pins the op that adds most to the error, unless the rest is within `margin` times the tolerance already."""
        outcome, limits = self._outcome(self.pinned), margin * self._reference.tolerances
        if _excess(outcome.errors, limits) <= 1 or not (rows := self._live(self.pinned)):
            return None
        worst = _bisect(rows, lambda rows: _excess(self._errors(rows, EFFECTS, outcome.scale), limits))
        self.pinned.append(self.simulation.switches[worst].site)
        return self.pinned[-1]

    def pin_a_stretch(self, margin: float) -> list[Op]:
        """For an error that is spread thin: pins the fewest of the first products, or of the last, that will do."""
        sites = dict.fromkeys(self.simulation.switches[row].site for row in self._live(self.pinned))
        products = [site for site in sites if site.name in self._policy.allow]

        def shortest(order: list[Op]) -> list[Op]:
            def will_do(count: int) -> bool:
                return (
                    _excess(self._outcome(self.pinned + order[:count]).errors, margin * self._reference.tolerances) <= 1
                )

            return order[: bisect.bisect_left(range(len(order)), True, key=will_do)]

        if _excess(self._outcome(self.pinned).errors, margin * self._reference.tolerances) <= 1:
            return []
        stretch = min(shortest(products), shortest(products[::-1]), key=len)
        self.pinned += stretch
        return stretch

    def is_hopeless(self) -> bool:
        """Whether the pins so far fail, or pass only by leaving no product in half."""
        is_left = any(op.name in self._policy.allow for op in self._in_half(self.pinned))
        return not is_left or not self._reference.passes(self._outcome(self.pinned))

    def needed(self) -> list[Op]:
        """`pinned`, without the ops that are in float32 anyway because they follow another of them."""
        needed = list(self.pinned)
        for site in self.pinned:
            others = [other for other in needed if other is not site]
            if site.name not in self._policy.allow and site not in self._in_half(others):
                needed = others
        return needed

    def faults(self) -> tuple[Fault, ...]:
        """The culprits so far, in the order of execution, with one fault for each line."""
        needed = self.needed()
        lines: dict[tuple[Kind, Phase, str], list[tuple[Op, Op]]] = {}
        switches = self.simulation.switches if self._culprits else []
        for row, kind in sorted(self._culprits, key=lambda found: (switches[found.row].phase != "forward", found.row)):
            site, phase, source = switches[row]
            # A cast that was moved ahead of a reshape belongs to the product behind it.
            if site in needed or site.name not in self._policy.clear or phase == "backward":
                covering = (other for other in needed if site not in self._in_half([other]))
                lines.setdefault((kind, phase, source), []).append(
                    (site, site if site in needed else next(covering, site))
                )

        faults = []
        for (kind, phase, source), found in lines.items():
            sites, to_pin = zip(*found)
            pin = self._reference.checked.pins.covering(to_pin)
            keep = f"keep it in float32 with full_precision or Policy(keep=[{pin!r}])"
            remedy = _CAUSES[kind, phase].format(dtype=self._policy.dtype.name, keep=keep)
            if (kind, phase) == ("underflow", "backward") and self._reference.given_scale:
                remedy = remedy.replace("Use bfloat16", "Raise the scale, use bfloat16")
            if (kind, phase) == ("overflow", "backward") and not self._reference.given_scale:
                remedy = remedy.replace(". Lower the loss scale", " at any scale that suits the rest. Use bfloat16")
            faults.append(Fault(kind, phase, source, sites[0].name, remedy, pin))
        return tuple(faults)

    def nonfinite(self) -> Fault:
        """Why the float32 run is bad."""
        checked = self._reference.checked
        spoilt = [found for found in ranges.measure(self.simulation, 1.0) if found.spoilt]
        floats = [(leaf, x) for leaf, x in zip(checked.arguments, checked.inputs) if is_float_array(x)]
        bad = [leaf.path for leaf, x in floats if not np.isfinite(comparing.unmasked(np.asarray(x))).all()]
        first = next(itertools.chain((found for found in spoilt if found.spoils and not bad), spoilt), None)
        if bad:
            remedy = f"The input {bad[0]} holds NaN or infinity. Mend the data or the weights."
        else:
            remedy = "It gives NaN or infinity in float32 too, so half precision is not the cause. Mend the model."
        if first is None:
            return Fault("nonfinite", "forward", "?", "input", remedy)
        return Fault("nonfinite", first.phase, first.source, first.op, remedy)

    def _next_culprit(self, scale: float) -> _Culprit | None:
        for phase, kind in itertools.product(PHASES, EFFECTS):
            if (kind, phase) == ("overflow", "backward") and not self._reference.given_scale:
                culprit = self._range_culprit(scale)
            else:
                culprit = self._find(kind, phase, scale)
            if culprit:
                return culprit
        return None

    def _range_culprit(self, scale: float) -> _Culprit | None:
        """If no scale suits all the gradients, the outlier: an op that underflows, or one that holds the scale down."""
        if not (low := self._find("underflow", "backward", scale)):
            return self._find("overflow", "backward", scale)
        if not (high := self._find("overflow", "backward", 2 * scale)):
            return low

        def without(culprit: _Culprit) -> float:
            return _excess(
                self._outcome([*self.pinned, self.simulation.switches[culprit.row].site]).errors, self._limits
            )

        return high if scale < 1 or 2 * without(high) < without(low) else low

    def _find(self, kind: Kind, phase: Phase, scale: float) -> _Culprit | None:
        limits = self._limits
        if (kind, phase) == ("rounding", "forward"):
            limits = np.where(self._reference.checked.is_gradient, _KINK_ALLOWANCE * limits, limits)
        harm = lambda rows: _excess(self._errors(rows, [kind], scale), limits)
        rows = [row for row in self._live(self.pinned) if self.simulation.switches[row].phase == phase]
        if rows and harm(rows) > 1 and harm([row := _bisect(rows, harm)]) > 1:
            return _Culprit(row, kind)
        return None

    def _errors(self, rows: Sequence[int], effects: Sequence[Kind], scale: float) -> np.ndarray:
        return self._reference.errors(self.simulation.run(self.simulation.setting(rows, effects), scale))

    def _outcome(self, pinned: Sequence[Op]) -> Outcome:
        setting = self.simulation.setting(self._live(pinned))
        return self._reference.at_best_scale(functools.partial(self.simulation.run, setting))

    def _live(self, pinned: Sequence[Op]) -> list[int]:
        in_half = self._in_half(pinned)
        return [row for row, switch in enumerate(self.simulation.switches) if switch.site in in_half]

    def _in_half(self, pinned: Sequence[Op]) -> set[Op]:
        program = self._reference.checked.program
        painting = paint(program, self._policy, {**self._painting.kept, **dict.fromkeys(pinned, "")})
        return {op for op in program.walk() if any(map(painting.touches_half, op.walk()))}


def _excess(errors: np.ndarray, limits: np.ndarray) -> float:
    """The largest error, in units of its limit."""
    return float(comparing.relative(list(errors), list(limits)).max())


def _bisect(rows: Sequence[int], harm: Callable[[Sequence[int]], float]) -> int:
    """The row that does the most harm. Of two that both break the results, the earlier is the cause."""
    while len(rows) > 1:
        early, late = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        first = harm(early)
        rows = early if first == np.inf or first * (2 if first > 1 else 1) >= harm(late) else late
    return rows[0]
