"""One way to do some work: the kernels that it launches, with any steps that they leave done by XLA."""

import dataclasses
import json
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax

from jconv import algorithms
from jconv.algorithms import Algorithm, Problem, Traits
from jconv.algorithms.mosaic.arch import Arch
from jconv.work import ROLE_OF, Arrays

Launch = Callable[..., list[jax.Array]]
"""Runs a kernel on its operands, as `Kernel.run` does."""


@dataclasses.dataclass(frozen=True)
class Kernel:
    """An algorithm and its tiling, for one problem."""

    problem: Problem
    algorithm: str
    config: Hashable

    @property
    def module(self) -> Algorithm:
        return algorithms.load(self.algorithm, self.problem.work)

    @property
    def traits(self) -> Traits:
        return self.module.TRAITS

    @property
    def workspace_bytes(self) -> int:
        return int(self.module.workspace_bytes(self.problem, self.config))

    def run(self, *operands: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(self.module.run(self.problem, self.config, *operands))


@dataclasses.dataclass(frozen=True)
class Plan:
    """Fused, joint and apart are all plans, and compete as such."""

    problem: Problem
    kernels: tuple[Kernel, ...]

    @classmethod
    def whole(cls, problem: Problem, algorithm: str, config: Hashable) -> "Plan":
        return cls(problem, (Kernel(problem, algorithm, config),))

    @classmethod
    def reference(cls, problem: Problem) -> "Plan":
        """What other plans must match: XLA's convolution, or for integers on a GPU the matrix product."""
        problem, kernels = problem.replace(deterministic=False), []
        for each in problem.passes:
            name = "xla" if algorithms.load("xla", each.work).why_not(each) is None else "matmul"
            kernels.append(Kernel(each, name, algorithms.load(name, each.work).configs(each)[0]))
        return cls(problem, tuple(kernels))

    @property
    def is_whole(self) -> bool:
        """Whether one kernel does it all."""
        return [kernel.problem for kernel in self.kernels] == [self.problem]

    @property
    def is_opaque(self) -> bool:
        """Whether it has a kernel of ours, which serves only one kind of card."""
        return any(kernel.traits.opaque for kernel in self.kernels)

    @property
    def name(self) -> str:
        return "+".join(dict.fromkeys(kernel.algorithm for kernel in self.kernels))

    @property
    def label(self) -> tuple[str, str]:
        """What identifies it in the cache: the algorithms, and the tiling as JSON, or a list of them if not whole."""
        configs: list[Any] = [kernel.config for kernel in self.kernels]
        configs = [config and dataclasses.asdict(config) for config in configs]
        return self.name, json.dumps(configs[0] if self.is_whole else configs, sort_keys=True, default=str)

    @property
    def launch_us(self) -> float:
        return sum(kernel.traits.launch_us(kernel.problem) for kernel in self.kernels)

    @property
    def expected_us(self) -> float | None:
        """None unless each of its algorithms has a model."""
        times: list[Any] = [kernel.traits.expected_us(kernel.problem, kernel.config) for kernel in self.kernels]
        return None if None in times else sum(times) + (0 if self.is_whole else _steps_us(self.problem))

    def run(self, *operands: jax.Array, launch: Launch = Kernel.run) -> list[jax.Array]:
        """From the work's operands to its results."""

        def run_kernels(arrays: Arrays) -> Arrays:
            results: dict[str, jax.Array] = {}
            for kernel in self.kernels:
                work = kernel.problem.work
                results.update(zip(work.results, launch(kernel, *(arrays[name] for name in work.operands))))
            return results

        work = self.problem.work
        arrays = dict(zip(work.operands, operands))
        results = run_kernels(arrays) if self.is_whole else work.reference(arrays, run_kernels)
        if "h" in work.results and not self.is_whole:  # Or XLA would write it in float32 too, for the next sum.
            results = {**results, "h": jax.lax.optimization_barrier(results["h"])}
        return [results[name] for name in work.results]


def _steps_us(problem: Problem) -> float:
    """XLA's time for the steps: on each side that has some, it reads an array and writes one, for each pass."""
    work, steps = problem.work, problem.work.steps
    sides = [name for name, step in (("x", steps[0]), ("y", steps[-1])) if step != "conv"]
    moved = 2 * len(work.passes) * sum(math.prod(work.spec.shape(ROLE_OF[name])) for name in sides)
    arch = Arch.of(problem.device)
    return len(sides) * arch.launch_us + moved * work.spec.compute_dtype.itemsize / arch.bytes_per_us
