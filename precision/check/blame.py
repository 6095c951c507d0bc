"""Finds the ops that are to blame for a failed check, by experiment.

An op is a culprit if one effect of half precision, in that op alone, breaks the results. Bisection over the switches
of a `Simulation` finds it. It is then pinned, which takes the ops that merely follow it out of half too, and the hunt
goes on until the rest are harmless. Near ties are held throughout, so that they put no blame on sound ops.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jconv.ir.program import Op
from precision.cast.painting import CUSTOM_CALLS, paint
from precision.check import faults, ranges, scaling
from precision.check.bisection import most_harmful
from precision.check.comparing import excess
from precision.check.faults import Fault
from precision.check.lifting import halves_used, is_float
from precision.check.scaling import Outcome
from precision.check.simulation import EFFECTS, PHASES, Effect, Phase
from precision.check.verdict import Verdict

_MOST_CULPRITS, _MOST_CASTS = 8, 4


class _Culprit(NamedTuple):
    row: int  # Of its switch.
    effect: Effect


class Blame:
    """The hunt under one policy. `pinned` grows as it goes on: the ops that are taken to run in float32."""

    def __init__(self, verdict: Verdict) -> None:
        self._verdict, self._policy, self._simulation = verdict, verdict.policy, verdict.simulation
        self._reference, self._by_hand = verdict.reference, verdict.simulation.by_hand
        self._limits, self._excused = verdict.allowance.limits, verdict.allowance.excused
        # These are in half whatever comes before them: by the user's own cast, or in a derivative's rule alone.
        rules = {site for site, *_ in self._simulation.switches if site.name in CUSTOM_CALLS} - self._painted([])
        self._independent = self._by_hand | rules
        self._outcomes: dict[frozenset[Op], Outcome] = {}
        self._runs: dict[tuple[tuple[int, ...], tuple[Effect, ...], float], np.ndarray] = {}
        self._culprits: list[_Culprit] = []
        self.pinned: list[Op] = []

    def passes_unrounded(self) -> bool:
        """Whether the rewritten program is right with no rounding at all. If not, no rounding is to blame."""
        reference = self._reference
        errors = reference.errors(self._simulation.unrounded)
        return excess(errors, np.maximum(self._excused, reference.baseline)) <= 1

    def is_harmless(self) -> bool:
        """Whether all the roundings together come nowhere near the real run's error."""
        simulated = self._outcome([]).errors
        return bool((2 * simulated < self._verdict.outcome.errors)[self._verdict.failing].all()) and self._excess() <= 1

    def faults(self) -> tuple[Fault, ...]:
        """The culprits whose remedy removes most of the error, in the order of execution, one for each line."""
        # What an autocast inside f does cannot be pinned from here. If that fails alone, the rest would look guilty.
        is_nested = bool(self._reference.checked.inner_policies)
        if not self.passes_unrounded() or (is_nested and self._harm(self._rows(self._by_hand)) > 1):
            return ()
        left, proven, pinned = self._excess(), 0, 0
        for site in itertools.islice(self.hunt(by_hand=not is_nested), _MOST_CULPRITS):
            self.pinned += self._siblings(site)
            now, (row, effect) = self._excess(), self._culprits[-1]
            # While other ops still overflow, the error cannot show that this one was mended.
            if now <= max(1, left / 2) and (now < math.inf or self._harm([row], [effect]) == math.inf):
                left, proven, pinned = now, len(self._culprits), len(self.pinned)
        del self._culprits[proven:], self.pinned[pinned:]
        return tuple(self._describe())

    def hunt(self, by_hand: bool = False) -> Iterator[Op]:
        """Pins and yields one culprit after another. With `by_hand`, an op that the user cast may be one."""
        while self._excess() > 1 and (culprit := self._next_culprit(self._candidates(by_hand))):
            self._culprits.append(culprit)
            self.pinned.append(self._simulation.switches[culprit.row].site)
            yield self.pinned[-1]

    def pin_the_worst(self, margin: float = 1, by_hand: bool = False) -> Op | None:
        """Pins the op that adds most to the error, unless the rest is within `margin` times the limits already."""
        outcome, limits = self._outcome(self.pinned), margin * self._limits
        if excess(outcome.errors, limits) <= 1 or not (rows := self._candidates(by_hand)):
            return None
        worst = most_harmful(rows, lambda rows: excess(self._errors(rows, EFFECTS, outcome.scale), limits))
        self.pinned.append(self._simulation.switches[worst].site)
        return self.pinned[-1]

    def pin_a_stretch(self, margin: float) -> list[Op]:
        """For an error that is spread thin: pins the fewest of the first products, or of the last, that will do."""
        sites = dict.fromkeys(self._simulation.switches[row].site for row in self._candidates(by_hand=False))
        products = [site for site in sites if any(op.name in self._policy.allow for op in site.walk())]
        will_do = lambda more: excess(self._outcome(self.pinned + more).errors, margin * self._limits) <= 1

        def shortest(order: list[Op]) -> list[Op]:
            return order[: bisect.bisect_left(range(len(order)), True, key=lambda count: will_do(order[:count]))]

        stretch = [] if will_do([]) else min(shortest(products), shortest(products[::-1]), key=len)
        self.pinned += stretch
        return stretch

    def origin(self) -> str | None:
        """Where the rounding is that accounts for most of the error, if it is in one place.

        A product that is cast by hand is rounded in several: at each operand's cast, and at its result.
        """
        before, places = excess(self._outcome(self.pinned).errors, self._limits), dict[str, str]()
        for _ in range(_MOST_CASTS if self._by_hand else 1):
            if not (site := self.pin_the_worst(by_hand=True)):
                break
            self.pinned += [other for other in self._live(self.pinned) if self._place(other) == self._place(site)]
            places.setdefault(site.source, faults.place(*self._place(site)))
            if 2 * excess(self._outcome(self.pinned).errors, self._limits) <= before:
                return " and ".join(places.values())
        return None

    def needed(self) -> list[Op]:
        """`pinned`, without the ops that are in float32 anyway because they follow another of them."""
        needed = list(self.pinned)
        for site in self.pinned:
            others = [other for other in needed if other is not site]
            if site.name not in self._policy.allow and site not in self._live(others):
                needed = others
        return needed

    def _siblings(self, site: Op) -> list[Op]:
        """What one remedy mends with `site`: the rest of a layer cast by hand, or a line that keeps breaking."""
        live, earlier = self._live(self.pinned), self.pinned[:-1]
        found = [other for other in live if {site, other} <= self._by_hand and self._place(other) == self._place(site)]
        is_alike = lambda other: (other.source, other.name) == (site.source, site.name)
        return found + list(filter(is_alike, live)) if sum(map(is_alike, earlier)) >= 2 else found

    def _describe(self) -> Iterator[Fault]:
        switches, checked = self._simulation.switches, self._reference.checked
        needed = self.needed() if self._culprits else []
        lines: dict[tuple[Effect, Phase, str, str | None, bool], list[Op]] = {}
        for row, effect in sorted(self._culprits, key=lambda found: (switches[found.row].phase != "forward", found)):
            site, phase, source = switches[row]
            # A cast that was moved ahead of a reshape belongs to the product behind it.
            if site in needed or site.name not in self._policy.clear or phase == "backward":
                # One line of a library serves all its layers, and a pin of it would hold them all.
                layer = None if any(frame.is_user for frame in site.frames) else checked.layers[site]
                lines.setdefault((effect, phase, source, layer, site in self._by_hand), []).append(site)

        def holder(site: Op) -> Op:
            return site if site in needed else next((op for op in needed if site not in self._live([op])), site)

        for (effect, phase, source, _, by_hand), sites in lines.items():
            pin = None if by_hand else checked.pins.covering(list(map(holder, sites)))
            made = (op for op in self._simulation.rows if self._simulation.sites[op] is sites[0])
            dtype = next(half for op in made for half in halves_used(op))
            remedy = faults.remedy(effect, phase, dtype, pin, bool(self._reference.given_scale))
            yield Fault(effect, phase, source, sites[0].name, remedy, pin, checked.layers[sites[0]])

    def _next_culprit(self, rows: Sequence[int]) -> _Culprit | None:
        scale = self._outcome(self.pinned).scale
        for phase, effect in itertools.product(PHASES, EFFECTS):
            find = functools.partial(self._find, [row for row in rows if self._simulation.switches[row].phase == phase])
            if (effect, phase) != ("overflow", "backward") or self._reference.given_scale:
                culprit = find(effect, scale)
            elif low := find("underflow", scale):
                # No scale suits all the gradients. Either this op is the outlier, or one that holds the scale down.
                high = find("overflow", 2 * scale)
                is_outlier = high and (scale < 1 or max(1, 2 * self._without(high)) < self._without(low))
                culprit = high if is_outlier else low
            else:
                culprit = find("overflow", scale)
            if culprit:
                return culprit
        return None

    def _find(self, rows: Sequence[int], effect: Effect, scale: float) -> _Culprit | None:
        harm = functools.partial(self._harm, effects=[effect], scale=scale)
        if rows and harm(rows) > 1 and harm([row := most_harmful(rows, harm)]) > 1:
            return _Culprit(row, effect)
        return None

    def _without(self, culprit: _Culprit) -> float:
        return self._excess([self._simulation.switches[culprit.row].site])

    def _excess(self, more: Sequence[Op] = ()) -> float:
        return excess(self._outcome([*self.pinned, *more]).errors, self._excused)

    def _harm(self, rows: Sequence[int], effects: Sequence[Effect] = EFFECTS, scale: float | None = None) -> float:
        return excess(self._errors(rows, effects, scale or self._verdict.outcome.scale), self._excused)

    def _errors(self, rows: Sequence[int], effects: Sequence[Effect], scale: float) -> np.ndarray:
        if (key := (tuple(rows), tuple(effects), scale)) not in self._runs:
            results = self._simulation.run(rows, scale, effects)
            self._runs[key] = self._reference.errors(results, self._simulation.unrounded)
        return self._runs[key]

    def _outcome(self, pinned: Sequence[Op]) -> Outcome:
        if (key := frozenset(pinned)) not in self._outcomes:
            errors_at = functools.partial(self._errors, self._rows(self._live(pinned)), EFFECTS)
            self._outcomes[key] = scaling.at_best_scale(self._reference, errors_at, self._limits / 2)
        return self._outcomes[key]

    def _candidates(self, by_hand: bool) -> list[int]:
        live = self._live(self.pinned)
        return self._rows(live if by_hand else live - self._by_hand)

    def _rows(self, sites: set[Op]) -> list[int]:
        return [row for row, switch in enumerate(self._simulation.switches) if switch.site in sites]

    def _live(self, pinned: Sequence[Op]) -> set[Op]:
        """The ops that are still in half."""
        return self._painted(pinned) | self._independent.difference(pinned)

    def _painted(self, pinned: Sequence[Op]) -> set[Op]:
        program = self._reference.checked.program
        painting = paint(program, self._policy, {**self._verdict.painting.kept, **dict.fromkeys(pinned, "")})
        return {op for op in program.walk() if any(map(painting.touches_half, op.walk()))}

    def _place(self, site: Op) -> tuple[str, str]:
        return site.source, self._reference.checked.layers[site]


def nonfinite(verdict: Verdict) -> Fault:
    """Why the float32 run is bad."""
    checked = verdict.reference.checked
    spoilt = [found for found in ranges.measure(verdict.simulation, 1.0) if found.spoilt]
    floats = [(leaf.path, np.asarray(x)) for leaf, x in zip(checked.arguments, checked.inputs) if is_float(x)]
    bad = [path for path, x in floats if np.isnan(x).any()]
    first = next(itertools.chain((found for found in spoilt if found.spoils and not bad), spoilt), None)
    if not (first and first.spoils):  # Otherwise an infinite input may well be a mask.
        bad = bad or [path for path, x in floats if np.isposinf(x).any() or (x.size and np.isinf(x).all())]
    if bad:
        remedy = f"The input {bad[0]} holds NaN or infinity. Mend the data or the weights."
    else:
        remedy = "It gives NaN or infinity in float32 too, so half precision is not the cause. Mend the model."
    if first is None:
        return Fault("nonfinite", "forward", "?", "input", remedy)
    return Fault("nonfinite", first.phase, first.source, first.op, remedy, layer=first.layer)
