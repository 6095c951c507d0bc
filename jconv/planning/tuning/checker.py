"""Compares a kernel with `xla` before a program gets it, if it was never tried on that kind of card."""

from jconv import errors, store
from jconv.algorithms import Device
from jconv.planning import planner
from jconv.planning.candidates import Request
from jconv.planning.plans import Kernel, Plan
from jconv.planning.tuning import checks, profiler, tuner

_warned: set[tuple[str, Device]] = set()  # A kernel that a card cannot run fails in every layer.


def trusted_plan(request: Request) -> Plan:
    """The planner's choice, once its kernels have passed. It passes over one that fails, or raises if that is named."""
    plan, failures = planner.decide(request).plan, dict[Kernel, str]()
    while unchecked := [kernel for kernel in plan.kernels if is_unchecked(kernel, request)]:
        failures |= {kernel: why for kernel in unchecked if (why := _check(kernel, request))}
        plan = planner.decide(request).plan
    for kernel, why in failures.items():
        if (kernel.algorithm, device := kernel.problem.device) not in _warned:
            _warned.add((kernel.algorithm, device))
            errors.warn(
                f"{kernel.algorithm} failed its check on this {device.kind}, for {kernel.problem.spec}: {why}. "
                "Wherever it fails, the next algorithm runs instead; jconv.explain lists those layers."
            )
    return plan


def is_unchecked(kernel: Kernel, request: Request) -> bool:
    if not (kernel.traits.opaque and checks.applies(kernel.problem)):
        return False
    return Plan(kernel.problem, (kernel,)).label not in checks.lookup(kernel.problem, request.options)


def warn_of_unchecked_export(plan: Plan, target: str | None) -> None:
    device = plan.problem.device
    if plan.is_opaque and device.is_absent_target and checks.is_untried(device):
        store.warn_once(
            f"jconv's kernels were only compiled for {target!r}, never run, and cannot be checked without the card. "
            "Export on that card, or for target='portable', or check the export's results there."
        )


def _check(kernel: Kernel, request: Request) -> str | None:
    alone = Plan(kernel.problem, (kernel,))
    with tuner.measuring:
        if is_unchecked(kernel, request):  # Another thread may have checked it meanwhile.
            why, is_lasting = tuner.on_a_fresh_thread(lambda advance: profiler.check(alone, advance), lambda _: None)
            checks.record(kernel.problem, request.options, {alone.label: why}, are_lasting=is_lasting)
            return why
    return None
