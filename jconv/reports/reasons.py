"""Puts the planner's choices into words."""

import itertools

from jconv import algorithms
from jconv.algorithms import Device
from jconv.planning import candidates, heuristic
from jconv.planning.candidates import Request
from jconv.planning.planner import Choice
from jconv.planning.plans import Kernel, Plan
from jconv.planning.tuning import cache, checker, checks


def reason(choice: Choice, kernel: Kernel, request: Request) -> str:
    """Why `kernel`, of the chosen plan, runs the one pass that `request` is about."""
    parts = ["asked for by name"] if request.named else []
    if choice.time_us is not None:
        parts.append(f"tuned: {choice.time_us:.1f} µs")
    elif not request.named:
        parts.append("the heuristic's choice")
        # What the heuristic would rather have had, but for the options and the devices.
        for preferred in itertools.takewhile(kernel.algorithm.__ne__, heuristic.ranking(request.problem)):
            if algorithms.load(preferred, request.problem.work).why_not(request.problem) is None:
                parts.append(f"not {preferred}, as {rejection(preferred, choice, kernel, request)}")
                break
    if steps := kernel.problem.work.fused_steps:
        parts.append(f"fused: {' > '.join(steps)}")
    elif not kernel.problem.is_one_pass:
        parts.append("one kernel for both gradients")
    if request.placement.batch_axes:
        parts.append(f"a batch of {request.problem.spec.batch} on each device")
    elif request.placement.obstacle and not any(request.placement.obstacle in part for part in parts):
        parts.append(f"XLA partitions it, as {request.placement.obstacle}")
    if choice.time_us is None and request.options.tuning in ("profile", "exhaustive") and request.is_measurable:
        parts.append("not measured yet")
    if checker.is_unchecked(kernel, request):
        parts.append("not checked on this card yet")
    return "; ".join(parts)


def rejection(name: str, choice: Choice, kernel: Kernel, request: Request) -> str:
    """Why the algorithm `name` does not run that pass."""
    winner, problem = kernel.algorithm, request.problem
    if isinstance(found := candidates.tilings(name, request), str):
        return found
    if algorithms.load(name, problem.work).TRAITS.opaque and problem.device == Device("cuda") and not problem.interpret:
        if Device.local("cuda"):
            return "it is not known which card will run this, so kernels are used only by name; set jax.default_device"
        return "the card is absent and might be too old, so kernels are used only by name; set options(target=)"
    if kernel.problem.work.is_fused:
        return f"it would not fuse the steps around the convolution, as {winner} does"
    timings = cache.lookup(problem, request.options)
    results = [timings[plan.label] for plan in found if plan.label in timings]
    times = [result for result in results if isinstance(result, float)]
    if results and not times:
        return str(results[0])
    if times and choice.time_us is not None:
        both = "" if kernel.problem.is_one_pass else " for both gradients"
        return f"it took {_cost(found[0], min(times))}, and {winner} {_cost(choice.plan, choice.time_us)}{both}"
    return f"the heuristic expects {winner} to be faster"


def why_unfused(request: Request) -> str:
    """For fused work whose steps the chosen plan leaves to XLA."""
    steps = " > ".join(request.problem.work.steps)
    if next(candidates.by_algorithm(request), None):
        return f"a kernel that fuses {steps} would be slower, so the steps around it are left to XLA"
    for failure in filter(None, checks.lookup(request.problem, request.options).values()):
        return f"the kernel that fuses {steps} failed its check on this card ({failure}), so the steps are left to XLA"
    return f"no kernel here fuses {steps}, so the steps around it are left to XLA"


def _cost(plan: Plan, time_us: float) -> str:
    return f"{time_us:.1f} µs" + (f" plus about {plan.launch_us:.0f} to launch" if plan.launch_us else "")
