"""Picks what runs, from the heuristic and from what was measured. It compiles and runs nothing.

Lowering, `plan` and `explain` all ask `decide`, which is why they agree.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

from jconv import algorithms
from jconv.planning import candidates, fused, heuristic
from jconv.planning.candidates import Candidate, Request
from jconv.planning.tuning import cache
from jconv.planning.tuning.cache import Timings

# To displace the heuristic's choice a candidate must take less than this share of its time. Any closer is noise.
_GPU_MARGIN = 0.97
_CPU_MARGIN = 0.9
# The host's time for a call to cuDNN that cuts a CUDA graph in two. Measurements are the card's, and leave it out.
_CUDNN_LAUNCH_US = 15.0


@dataclasses.dataclass(frozen=True)
class Choice:
    """What runs one pass. Where one kernel gives both gradients, their two choices hold the same candidate."""

    request: Request
    candidate: Candidate
    time_us: float | None = None  # None unless it was chosen by measurement.

    @property
    def workspace_bytes(self) -> int:
        return self.candidate.workspace_bytes(self.request.problem)


def decide(requests: Sequence[Request]) -> list[Choice]:
    """A choice for each request. They are one pass, or an input gradient and a filter gradient that come together."""
    if fused.is_fused(requests):
        found = fused.tilings(requests)
        winner, time_us = _fastest(found[0], [found], cache.lookup(found[0].problems, requests[0].options))
        return [Choice(request, winner, time_us) for request in requests] if winner else decide(fused.bare(requests))
    apart = [_choose(request) for request in requests]
    if len(requests) == 1:
        return apart
    dx, dw = requests
    guess = candidates.joint_guess(dx, dw)
    timings = cache.lookup((dx.problem, dw.problem), dx.options)
    joint, joint_us = _fastest(guess, candidates.joint_by_algorithm(dx, dw), timings) if timings else (guess, None)
    if joint is None:
        return apart
    apart_us = [choice.time_us for choice in apart if choice.time_us is not None]
    if joint_us is None or len(apart_us) < 2:
        joint_wins = guess is not None
    elif guess is not None:
        joint_wins = joint_us * _margin(joint) <= sum(apart_us)
    else:
        joint_wins = joint_us < sum(apart_us) * _margin(joint)
    return [Choice(request, joint, joint_us) for request in requests] if joint_wins else apart


def untuned(requests: Sequence[Request]) -> list[Choice]:
    """What `decide` gives with an empty cache."""
    heuristic_only = dataclasses.replace(requests[0].options, tuning="heuristic")
    return decide([dataclasses.replace(request, options=heuristic_only) for request in requests])


def _choose(request: Request) -> Choice:
    guess, timings = candidates.guess(request), cache.lookup((request.problem,), request.options)
    if not timings:
        return Choice(request, guess)
    winner, time_us = _fastest(guess, candidates.by_algorithm(request), timings)
    if winner is None:  # All that was measured failed, perhaps for want of memory at the time.
        every = itertools.chain(*candidates.by_algorithm(request))
        return Choice(request, next((candidate for candidate in every if candidate.label not in timings), guess))
    return Choice(request, winner, time_us)


def _fastest(
    guess: Candidate | None, groups: Iterable[list[Candidate]], timings: Timings
) -> tuple[Candidate | None, float | None]:
    """The winner and its time. The heuristic's guess stands unless it was measured, and failed or clearly lost."""
    if guess is not None and guess.label not in timings:
        return guess, None
    times = {c: time for c in itertools.chain(*groups) if isinstance(time := timings.get(c.label), float)}
    winner = min(times, key=lambda c: (times[c] + _launch_us(c)) * (_margin(c) if c == guess else 1), default=None)
    return winner, None if winner is None else times[winner]


def _launch_us(candidate: Candidate) -> float:
    return _CUDNN_LAUNCH_US if candidate.algorithm == "xla" and candidate.problems[0].avoids_cudnn else 0.0


def _margin(candidate: Candidate) -> float:
    return _CPU_MARGIN if candidate.problems[0].device.platform == "cpu" else _GPU_MARGIN


def reason(choice: Choice) -> str:
    """Why this was chosen, in a few words."""
    request, name = choice.request, choice.candidate.algorithm
    parts = ["asked for by name"] if request.named else []
    if choice.time_us is not None:
        parts.append(f"tuned: {choice.time_us:.1f} µs")
    elif not request.named:
        parts.append("the heuristic's choice")
        # What the heuristic would rather have had, but for the options and the devices.
        for preferred in itertools.takewhile(name.__ne__, heuristic.ranking(request.problem)):
            if algorithms.load(preferred).why_not(request.problem) is None:
                parts.append(f"not {preferred}, as {_rejection(preferred, choice)}")
                break
    if fusion := choice.candidate.fusion:
        parts.append(f"fused: {' > '.join(fusion.steps)}")
    elif choice.candidate.is_joint:
        parts.append("one kernel for both gradients")
    if request.placement.batch_axes:
        parts.append(f"a batch of {request.problem.spec.batch} on each device")
    elif request.placement.obstacle and not any(request.placement.obstacle in part for part in parts):
        parts.append(f"XLA partitions it, as {request.placement.obstacle}")
    if choice.time_us is None and request.options.tuning in ("profile", "exhaustive") and request.is_measurable:
        parts.append("not measured yet")
    return "; ".join(parts)


def rejected(choice: Choice) -> dict[str, str]:
    """Why each other algorithm was not chosen."""
    return {name: _rejection(name, choice) for name in algorithms.NAMES if name != choice.candidate.algorithm}


def _rejection(name: str, choice: Choice) -> str:
    request, winner = choice.request, choice.candidate.algorithm
    if isinstance(found := candidates.tilings(name, request), str):
        return found
    if request.named:
        return f"{request.named!r} was asked for by name"
    if name.startswith("pallas_") and request.problem.device.kind is None and not request.problem.interpret:
        return "the card is absent and might be too old for kernels, so they are used only by name"
    if choice.candidate.fusion:
        return f"it would not fuse the steps around the convolution, as {winner} does"
    timings = cache.lookup((request.problem,), request.options)
    results = [timings[candidate.label] for candidate in found if candidate.label in timings]
    times = [result for result in results if isinstance(result, float)]
    if results and not times:
        return str(results[0])
    if times and choice.time_us is not None:
        both = " for both gradients" if choice.candidate.is_joint else ""
        return f"it took {_cost(found[0], min(times))}, and {winner} {_cost(choice.candidate, choice.time_us)}{both}"
    return f"the heuristic expects {winner} to be faster"


def _cost(candidate: Candidate, time_us: float) -> str:
    launch_us = _launch_us(candidate)
    return f"{time_us:.1f} µs" + (f" plus about {launch_us:.0f} to launch" if launch_us else "")
