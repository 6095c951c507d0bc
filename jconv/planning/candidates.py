"""What could run: the plans that a problem, the options and the placement allow, and the heuristic's among them."""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jconv import algorithms, promotion
from jconv.algorithms import Device, Problem
from jconv.algorithms.portable import common
from jconv.errors import UnsupportedError
from jconv.planning import heuristic, targets
from jconv.planning.options import Options
from jconv.planning.placement import Placement
from jconv.planning.plans import Plan
from jconv.planning.tuning import checks
from jconv.work import Work


@dataclasses.dataclass(frozen=True)
class Request:
    """Some work on one device, and all that restricts the choice for it."""

    problem: Problem
    options: Options
    placement: Placement

    @classmethod
    @promotion.standard()
    def pose(
        cls, work: Work, out_dtypes: Sequence[np.dtype], options: Options, device: Device, placement: Placement
    ) -> "Request":
        spec = work.spec
        if placement.batch_axes and "filter_grad" in work.passes:  # The shards' sums are rounded once they are added.
            out_dtypes = [*out_dtypes[:-1], jnp.promote_types(out_dtypes[-1], spec.sum_dtype)]
        half_sums = spec.compute_dtype.itemsize == 2 and options.accumulate == spec.compute_dtype.name
        settings = half_sums, options.deterministic, options.interpret, placement.obstacle is not None
        problem = Problem(work.replace(spec=placement.shard(spec)), tuple(out_dtypes), device, *settings)
        return cls(problem, options, placement)

    def about(self, problem: Problem) -> "Request":
        return dataclasses.replace(self, problem=problem)

    @property
    def parts(self) -> list["Request"]:
        return [self.about(part) for part in self.problem.parts]

    @property
    def named(self) -> list[str]:
        return self.options.named_for(self.problem.work)

    @property
    def is_measurable(self) -> bool:
        """Whether the device is here, and will compute just this problem."""
        spec, present = self.problem.spec, self.problem.device.kind is not None
        return present and not (self.placement.obstacle or spec.is_symbolic or spec.is_empty)


def tilings(name: str, request: Request) -> list[Plan] | str:
    """The plans in which an algorithm takes the work whole, best guess first, or the reason that there is none."""
    problem, limit, obstacle = request.problem, request.options.workspace_limit, request.placement.obstacle
    algorithm, is_named = algorithms.load(name, problem.work), name in request.named
    if not problem.is_one_pass and not algorithm.TRAITS.fuses:
        return "it takes one bare pass at a time"
    if algorithm.TRAITS.opaque and request.options.target == targets.PORTABLE:
        return "it is a kernel, and the target is 'portable'"
    if (reason := algorithm.why_not(problem)) is not None:
        return reason
    if other := next(filter(name.__ne__, request.named), None):
        return f"{other!r} was asked for by name"
    if algorithm.TRAITS.approximate and not (is_named or request.options.approximate):
        return "it keeps zeros, signs and causality only roughly; name it, or set options(approximate=True)"
    if not is_named and (reason := algorithm.TRAITS.why_only_by_name(problem)):
        return f"{reason}, so it is used only by name"
    configs = algorithm.configs(problem)
    if obstacle is not None:
        if algorithm.TRAITS.opaque:
            return f"XLA cannot partition a kernel, and {obstacle}"
        if algorithm.TRAITS.gathers_batch and not is_named:
            return f"XLA would gather the whole batch for it, and {obstacle}"
        configs = list(dict.fromkeys(map(_whole_batch, configs)))
    found = [Plan.whole(problem, name, config) for config in configs]
    if algorithm.TRAITS.opaque and (checked := checks.lookup(problem, request.options)):
        for why in filter(None, (checked.get(plan.label) for plan in found)):
            return f"it failed its check on this card: {why}"
    if limit is None:
        return found
    needs = [plan.kernels[0].workspace_bytes for plan in found]
    fitting = [plan for plan, need in zip(found, needs) if need <= limit]
    return fitting or f"it needs {min(needs)} bytes of workspace, above workspace_limit={limit}"


def by_algorithm(request: Request) -> Iterator[list[Plan]]:
    """The `tilings` of each algorithm that has some, in the heuristic's order."""
    for name in dict.fromkeys(request.named or heuristic.ranking(request.problem)):
        if not isinstance(found := tilings(name, request), str):
            yield found


def guess(request: Request) -> Plan:
    """The heuristic's choice. Raises if nothing can run one of the passes."""
    if request.problem.is_one_pass:
        for first, *_ in by_algorithm(request):
            return first
        raise _refusal(request)
    apart = in_parts(request)
    for name in heuristic.ranking(request.problem) if apart.kernels else ():
        if not isinstance(found := tilings(name, request), str):
            whole_us, apart_us = found[0].expected_us, apart.expected_us
            return found[0] if whole_us is None or apart_us is None or whole_us < apart_us else apart
        if any(kernel.algorithm == name for kernel in apart.kernels):  # It is ahead of any that could take it whole.
            break
    return apart


def has_a_kernel(request: Request) -> bool:
    """Whether one is named or preferred for some fused work, and takes it whole."""
    return may_have_a_kernel(request) and any(
        not isinstance(tilings(name, request), str) for name in request.named or heuristic.kernels(request.problem)
    )


def may_have_a_kernel(request: Request) -> bool:
    """Whether any could run some fused work, at whatever speed. This searches no tilings."""
    problem = request.problem
    if not (problem.interpret or problem.device.compute_capability) or problem.spec.is_symbolic:
        return False
    allowed = map(algorithms.load, request.named or algorithms.NAMES)
    return any(algorithm.TRAITS.fuses and algorithm.why_not(problem) is None for algorithm in allowed)


def in_parts(request: Request) -> Plan:
    """The heuristic's choice for each of the request's parts."""
    return Plan(request.problem, tuple(kernel for part in request.parts for kernel in guess(part).kernels))


def unfused(request: Request) -> list[Plan]:
    """A fused kernel's rivals: the steps left to XLA, around the heuristic's passes or around XLA's own."""
    if not request.problem.work.is_fused:
        return []
    by_xla = [tilings("xla", request.about(each)) for each in request.problem.passes]
    kernels = tuple(found[0].kernels[0] for found in by_xla if not isinstance(found, str))
    return list(dict.fromkeys([in_parts(request), *[Plan(request.problem, kernels)] * (len(kernels) == len(by_xla))]))


def _refusal(request: Request) -> UnsupportedError:
    what = f"the {request.problem.pass_name} pass of {request.problem.spec}"
    if request.named:
        (name,) = request.named
        return UnsupportedError(
            f"{name!r} cannot run {what}: {tilings(name, request)}. Leave algorithm unset to let jconv choose"
        )
    reasons = "; ".join(f"{name}: {tilings(name, request)}" for name in heuristic.ranking(request.problem))
    return UnsupportedError(f"no algorithm can run {what}: {reasons}")


def _whole_batch(config: Any) -> Hashable:
    """XLA would gather a batch that a portable algorithm took in steps."""
    return dataclasses.replace(config, images=None) if isinstance(config, common.Config) else config
