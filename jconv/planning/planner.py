"""Picks what runs, from the heuristic and from what was measured. It compiles and runs nothing.

Lowering, `plan` and `explain` all ask `decide`, which is why they agree.
"""

import dataclasses
import itertools
from collections.abc import Iterator

from jconv.planning import candidates
from jconv.planning.candidates import Request
from jconv.planning.plans import Plan
from jconv.planning.tuning import cache

# To displace the heuristic's choice a plan must take less than this share of its time. Any closer is noise.
_GPU_MARGIN = 0.97
_CPU_MARGIN = 0.9


@dataclasses.dataclass(frozen=True)
class Choice:
    request: Request
    plan: Plan
    time_us: float | None = None  # None unless it was chosen by measurement.
    parts: tuple["Choice", ...] = ()  # If the plan is put together from choices for the request's parts.

    def leaves(self) -> Iterator["Choice"]:
        """The choices that were not put together from others."""
        if not self.parts:
            yield self
        for part in self.parts:
            yield from part.leaves()


def decide(request: Request) -> Choice:
    """The heuristic's choice stands, unless it was measured, and failed or clearly lost."""
    guess, timings = candidates.guess(request), cache.lookup(request.problem, request.options)
    if guess.is_whole and guess.label not in timings:
        return Choice(request, guess)
    rivals = [*itertools.chain(*candidates.by_algorithm(request)), *candidates.unfused(request)] if timings else []
    timed = [Choice(request, plan, us) for plan in rivals if isinstance(us := timings.get(plan.label), float)]
    if request.problem.is_one_pass:  # If all that was measured failed, that may have been for want of memory.
        fallback = Choice(request, next((plan for plan in rivals if plan.label not in timings), guess))
    else:
        fallback = _in_parts(request)
        if fallback.time_us is not None:
            timed.append(fallback)
    # Tuning its parts only improves the heuristic's way to divide the work.
    is_guess = lambda choice: choice.plan == guess or (not guess.is_whole and choice is fallback)
    if not guess.is_whole and not any(map(is_guess, timed)):
        return fallback
    margin = _CPU_MARGIN if request.problem.device.platform == "cpu" else _GPU_MARGIN
    cost = lambda choice: (choice.time_us + choice.plan.launch_us) * (margin if is_guess(choice) else 1)
    winner = min(timed, key=cost, default=fallback)
    return winner if guess.is_whole or winner.plan.is_whole else fallback


def _in_parts(request: Request) -> Choice:
    """The steps of fused work take time of their own, so only a bare plan's time is the sum of its parts'."""
    parts = tuple(map(decide, request.parts))
    plan = Plan(request.problem, tuple(kernel for part in parts for kernel in part.plan.kernels))
    times = [part.time_us for part in parts if part.time_us is not None and not request.problem.work.is_fused]
    return Choice(request, plan, sum(times) if times and len(times) == len(parts) else None, parts)
