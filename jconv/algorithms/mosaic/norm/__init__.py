"""Layer, RMS, group and instance norms with their steps, reading each array from memory once where they can.

`tiling` sizes the kernels, `search` ranks the sizes, and `positions`, `groups` and `squeeze` are the bodies.
Any card runs them.
"""

import dataclasses
import math
from typing import cast

import jax

from jconv.algorithms.mosaic import launch
from jconv.algorithms.mosaic.arch import Arch
from jconv.algorithms.mosaic.norm import search
from jconv.algorithms.mosaic.norm.tiling import Config, Tiling, summed
from jconv.algorithms.protocol import Problem, Traits
from jconv.norms import Norm

_TUNING_CANDIDATES = 8
_LEAST_ELEMENTS = 2**14  # Below this a kernel saves a launch at most, and adds more than that is worth to compiling.
_SHORT_ELEMENTS = 2**15  # One block takes about as long over these as XLA's several launches do.
_LEAST_BLOCKS = 1.5  # For each multiprocessor.


def _priority(problem: Problem) -> int:
    """XLA reads each array at least twice, but it does so with whole sectors and with the whole card."""
    spec = _norm(problem).spec
    if why_not(problem) or math.prod(spec.x_shape) < _LEAST_ELEMENTS:
        return 0
    tiled = _tiling(problem, configs(problem)[0])
    fills_the_card = not spec.groups or tiled.slabs * tiled.lanes >= _LEAST_BLOCKS * tiled.arch.cores
    return int((fills_the_card or tiled.block_elements <= _SHORT_ELEMENTS) and search.streams_well(tiled))


TRAITS = Traits(opaque=True, priority=_priority)


def why_not(problem: Problem) -> str | None:
    spec = _norm(problem).spec
    if reason := launch.why_no_kernels(problem):
        return reason
    if math.prod(spec.x_shape) >= 2**31:
        return "it counts elements in an int32"
    if spec.groups and _norm(problem).has_branch:
        return "it adds a branch only before the statistics of a position"
    return None if configs(problem) else search.why_none(_norm(problem))


def configs(problem: Problem) -> list[Config]:
    return search.ranked(_norm(problem), _arch(problem))[:_TUNING_CANDIDATES]


def workspace_bytes(problem: Problem, config: Config) -> int:
    """The blocks' shares of the sums over each channel: those that are results, and two that a cluster exchanges."""
    tiled = _tiling(problem, config)
    count = len(summed(tiled.norm)) + 2 * (config.cluster > 1)
    return 4 * math.prod(tiled.shares_shape) * count


def run(problem: Problem, config: Config, *operands: jax.Array) -> list[jax.Array]:
    from jconv.algorithms.mosaic.norm import kernels  # Planning should not pay for importing Pallas.

    norm = _norm(problem)
    arrays = {name: array.astype(norm.dtype(name)) for name, array in zip(norm.operands, operands)}
    results = kernels.run(arrays, _tiling(problem, config), problem.interpret)
    return [results[name].reshape(norm.shape(name)) for name in norm.results]


def _norm(problem: Problem) -> Norm:
    return cast(Norm, problem.work)


def _tiling(problem: Problem, config: Config) -> Tiling:
    return Tiling(_norm(problem), config, _arch(problem))


def _arch(problem: Problem) -> Arch:
    return dataclasses.replace(launch.arch_for(problem), has_copy_engine=launch.has_fast_copies(problem.device))
