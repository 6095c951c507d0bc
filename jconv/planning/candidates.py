"""What could run: the algorithms and tilings that a problem, the options and the placement allow."""

import dataclasses
import json
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jconv import algorithms, promotion
from jconv.algorithms import Device, Problem
from jconv.errors import UnsupportedError
from jconv.layout import Role
from jconv.planning import heuristic
from jconv.planning.options import Options
from jconv.planning.placement import Placement
from jconv.spec import ROLES, ConvSpec, Pass
from jconv.work import Fusion


@dataclasses.dataclass(frozen=True)
class Request:
    """One pass on one device, and all that restricts the choice for it."""

    problem: Problem
    options: Options
    placement: Placement

    @classmethod
    @promotion.standard()
    def pose(
        cls,
        pass_name: Pass,
        spec: ConvSpec,
        out_dtype: np.dtype,
        options: Options,
        device: Device,
        placement: Placement,
    ) -> "Request":
        half_sums = spec.compute_dtype.itemsize == 2 and options.accumulate == spec.compute_dtype.name
        if pass_name == "filter_grad" and placement.batch_axes:  # The shards' sums are rounded once they are added up.
            out_dtype = jnp.promote_types(out_dtype, spec.sum_dtype)
        is_product = spec.is_plain_product and not placement.obstacle  # XLA cannot split a flattened image's rows.
        avoids_cudnn = options.avoids_cudnn and is_product and device.platform == "cuda"
        settings = (half_sums, options.deterministic, options.interpret, avoids_cudnn)
        return cls(Problem(pass_name, placement.shard(spec), out_dtype, device, *settings), options, placement)

    @property
    def named(self) -> str | None:
        return self.options.algorithm_for(self.problem.pass_name)

    @property
    def is_measurable(self) -> bool:
        """Whether the device is here, and will compute just this problem."""
        spec, present = self.problem.spec, self.problem.device.kind is not None
        return present and not (self.placement.obstacle or spec.is_symbolic or spec.is_empty)


@dataclasses.dataclass(frozen=True)
class Candidate:
    """An algorithm and its tiling: for one problem, or for the two gradients in one kernel."""

    problems: tuple[Problem, ...]
    algorithm: str
    config: Hashable

    @property
    def is_joint(self) -> bool:
        return len(self.problems) > 1

    @property
    def roles(self) -> tuple[Role, ...]:
        """Those of its operands."""
        return ("x", "w", "y") if self.is_joint else ROLES[self.problems[0].pass_name][:2]

    @property
    def fusion(self) -> Fusion | None:
        """The work that it does around its passes."""
        return None

    @property
    def operands(self) -> dict[str, jax.ShapeDtypeStruct]:
        """What it is measured on, in order."""
        spec = self.problems[0].spec
        return {role: jax.ShapeDtypeStruct(spec.shape(role), spec.compute_dtype) for role in self.roles}

    @property
    def references(self) -> list["Candidate"]:
        """What gives the results that it must match: XLA's convolution, or for integers on a GPU the matrix product."""
        found = []
        for problem in (problem.replace(deterministic=False) for problem in self.problems):
            name = "xla" if algorithms.load("xla").why_not(problem) is None else "matmul"
            found.append(Candidate((problem,), name, algorithms.load(name).configs(problem)[0]))
        return found

    @property
    def label(self) -> tuple[str, str]:
        """What identifies it in the cache: the algorithm, and the tiling as JSON."""
        config: Any = self.config
        return self.algorithm, json.dumps(config and dataclasses.asdict(config), sort_keys=True, default=str)

    def run(self, *operands: jax.Array) -> list[jax.Array]:
        """Gives a result for each problem."""
        algorithm: Any = algorithms.load(self.algorithm)
        if not self.is_joint:
            return [algorithm.run(*self.problems, self.config, *operands)]
        tiling = () if self.config is None else (self.config,)
        return list(algorithm.both_grads(*self.problems, *tiling)(*operands))

    def workspace_bytes(self, problem: Problem) -> int:
        """For one of its problems. A joint kernel needs what its passes need apart."""
        algorithm = algorithms.load(self.algorithm)
        return algorithm.workspace_bytes(problem, algorithm.configs(problem)[0] if self.is_joint else self.config)


def tilings(name: str, request: Request) -> list[Candidate] | str:
    """An algorithm's candidates, best guess first, or the reason that it has none."""
    problem, limit, obstacle = request.problem, request.options.workspace_limit, request.placement.obstacle
    algorithm = algorithms.load(name)
    if (reason := algorithm.why_not(problem)) is not None:
        return reason
    configs = algorithm.configs(problem)
    if obstacle is not None:
        if name.startswith("pallas_"):
            return f"XLA cannot partition a kernel, and {obstacle}"
        if name == "fft" and not request.named:
            return f"XLA would gather the whole batch for an FFT, and {obstacle}"
        configs = list(dict.fromkeys(map(_whole_batch, configs)))
    found = [Candidate((problem,), name, config) for config in configs]
    if limit is None:
        return found
    needs = [candidate.workspace_bytes(problem) for candidate in found]
    fitting = [candidate for candidate, need in zip(found, needs) if need <= limit]
    return fitting or f"it needs {min(needs)} bytes of workspace, above workspace_limit={limit}"


def by_algorithm(request: Request) -> Iterator[list[Candidate]]:
    """The candidates of each algorithm that has some, in the heuristic's order. Raises if none has."""
    problem, named, rejected = request.problem, request.named, {}
    names = [named] if named else heuristic.ranking(problem)
    for name in names:
        if isinstance(found := tilings(name, request), str):
            rejected[name] = found
        else:
            yield found
    if len(rejected) < len(names):
        return
    what = f"the {problem.pass_name} pass of {problem.spec}"
    if named:
        raise UnsupportedError(
            f"{named!r} cannot run {what}: {rejected[named]}. Leave algorithm unset to let jconv choose"
        )
    raise UnsupportedError(f"no algorithm can run {what}: " + "; ".join(f"{k}: {v}" for k, v in rejected.items()))


def guess(request: Request) -> Candidate:
    """The heuristic's choice."""
    return next(by_algorithm(request))[0]


def joint_by_algorithm(dx: Request, dw: Request) -> Iterator[list[Candidate]]:
    """Likewise for kernels that give both gradients. Config None is the algorithm's own guess, if it favours one."""
    problems, limit = (dx.problem, dw.problem), dx.options.workspace_limit
    for first, *_ in by_algorithm(dx):
        name, algorithm = first.algorithm, algorithms.load(first.algorithm)
        both_grads: Callable[..., Any] | None = getattr(algorithm, "both_grads", None)
        if both_grads is None or dw.named not in (None, name) or isinstance(tilings(name, dw), str):
            continue
        configs: Sequence[Hashable] = [None] if both_grads(*problems) else []
        if hasattr(algorithm, "both_grads_configs"):
            configs = [*configs, *algorithm.both_grads_configs(*problems)]
        found = [Candidate(problems, name, config) for config in configs]
        if found and (limit is None or sum(map(found[0].workspace_bytes, problems)) <= limit):
            yield found


def joint_guess(dx: Request, dw: Request) -> Candidate | None:
    """The heuristic's choice for both gradients, if that is one kernel."""
    name = guess(dx).algorithm
    if name != guess(dw).algorithm or not hasattr(algorithms.load(name), "both_grads"):
        return None
    wanted = Candidate((dx.problem, dw.problem), name, None)
    return wanted if wanted in next(joint_by_algorithm(dx, dw), []) else None


def _whole_batch(config: Any) -> Hashable:
    return dataclasses.replace(config, images=None) if hasattr(config, "images") else config
