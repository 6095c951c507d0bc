"""Kernels that do the work of a `Fusion` along with its passes. They are planned and tuned as a whole.

Where the heuristic's algorithm has such kernels, only their tilings compete: a rival that wins a bare pass would still
lose by the trips to memory that fusion saves.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jconv import algorithms
from jconv.algorithms import Problem
from jconv.errors import UnsupportedError
from jconv.planning import candidates
from jconv.planning.candidates import Candidate, Request
from jconv.planning.options import Options
from jconv.work import CHANNELS_OF, ROLE_OF, Fusion

Composition = Callable[..., list[jax.Array]]
"""A fused primitive's meaning in bare passes. It takes the operands, and `fusion`, `spec` and `options`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class FusedProblem(Problem):
    fusion: Fusion
    composition: Composition


@dataclasses.dataclass(frozen=True)
class FusedCandidate(Candidate):
    """With the algorithm "xla", it is the composition."""

    problems: tuple[FusedProblem, ...]

    @property
    def fusion(self) -> Fusion:
        return self.problems[0].fusion

    @property
    def operands(self) -> dict[str, jax.ShapeDtypeStruct]:
        spec = self.problems[0].spec

        def typed(name: str) -> jax.ShapeDtypeStruct:
            if name in CHANNELS_OF:
                channels = spec.in_channels if CHANNELS_OF[name] == "x" else spec.out_channels
                return jax.ShapeDtypeStruct((channels,), spec.sum_dtype)
            return jax.ShapeDtypeStruct(
                spec.shape(ROLE_OF[name]), spec.sum_dtype if name == "w" else spec.compute_dtype
            )

        return {name: typed(name) for name in self.fusion.operands}

    @property
    def references(self) -> list[Candidate]:
        return [FusedCandidate(self.problems, "xla", None)]

    def run(self, *operands: jax.Array) -> list[jax.Array]:
        problem = self.problems[0]
        if self.algorithm == "xla":
            options = Options(tuning="heuristic").forcing("xla")
            return problem.composition(*operands, fusion=self.fusion, spec=problem.spec, options=options)
        return list(_module(self.algorithm).fused(problem, self.fusion, self.config, *operands))

    def workspace_bytes(self, problem: Problem) -> int:
        """Its last pass is charged with all of it."""
        if problem != self.problems[-1]:
            return 0
        return int(_module(self.algorithm).fused_workspace_bytes(self.problems[0], self.fusion, self.config))


def posed(requests: Sequence[Request], fusion: Fusion, composition: Composition) -> list[Request]:
    """The requests for a fusion's passes: marked as fused if kernels can take it, and else as they are."""
    fuse = functools.partial(FusedProblem, fusion=fusion, composition=composition)
    fused = [dataclasses.replace(request, problem=fuse(**_fields(request.problem))) for request in requests]
    try:
        return fused if tilings(fused) else list(requests)
    except UnsupportedError:  # It is raised again if the pass is compiled.
        return list(requests)


def is_fused(requests: Sequence[Request]) -> bool:
    return isinstance(requests[0].problem, FusedProblem)


def bare(requests: Sequence[Request]) -> list[Request]:
    return [dataclasses.replace(request, problem=Problem(**_fields(request.problem))) for request in requests]


def tilings(requests: Sequence[Any]) -> list[Candidate]:
    """The candidates for fused requests, best guess first."""
    name, *others = {candidates.guess(request).algorithm for request in bare(requests)}
    if others or not hasattr(_module(name), "fused"):
        return []
    problems, limit = tuple(request.problem for request in requests), requests[0].options.workspace_limit
    found = [FusedCandidate(problems, name, c) for c in _module(name).fused_configs(problems[0], problems[0].fusion)]
    return [candidate for candidate in found if limit is None or candidate.workspace_bytes(problems[-1]) <= limit]


def _fields(problem: Problem) -> dict[str, Any]:
    return {field.name: getattr(problem, field.name) for field in dataclasses.fields(Problem)}


def _module(name: str) -> Any:
    return algorithms.load(name)
