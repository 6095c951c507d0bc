"""Depthwise convolutions with filters up to about 9x9, 1-D to 3-D, as one family of Mosaic GPU kernels.

`tiling` derives a block's products from the layer, `cost` and `search` choose the block's shape, and `kernel` runs it,
with the fused work of `rider` on either side.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jconv.algorithms.mosaic import launch
from jconv.algorithms.mosaic.rows import cost, search
from jconv.algorithms.mosaic.rows.task import Side, Task
from jconv.algorithms.mosaic.rows.tiling import Config, Tiling
from jconv.algorithms.portable import common
from jconv.algorithms.protocol import Problem
from jconv.errors import by
from jconv.layout import Layout
from jconv.work import ROLE_OF, Fusion, gradients_among

_DTYPES = ("float16", "bfloat16", "float32")
_TUNING_CANDIDATES = 8
_NAMES = {"forward": ("x", "w", "y"), "input_grad": ("dy", "w", "dx"), "filter_grad": ("x", "dy", "dw")}


def why_not(problem: Problem) -> str | None:
    spec = problem.spec
    if reason := common.why_not_depthwise(spec) or launch.why_no_kernels(problem):
        return reason
    for dtype in (spec.compute_dtype, problem.out_dtype):
        if dtype.name not in _DTYPES:
            return f"takes float16, bfloat16 and float32, not {dtype.name}"
    itemsize = min(spec.compute_dtype.itemsize, problem.out_dtype.itemsize)
    if spec.in_channels % (multiple := launch.STRIDE_BYTES // itemsize):
        return f"the copy engine's 16-byte strides need a multiple of {multiple} channels, not {spec.in_channels}"
    if not _ranked(problem):
        return f"{by(spec.taps)} taps at this stride, dilation and multiplier do not fit in a thread's registers"
    return None


def configs(problem: Problem) -> list[Config]:
    return [config for _, config in _ranked(problem)[:_TUNING_CANDIDATES]]


def workspace_bytes(problem: Problem, config: Config) -> int:
    return _workspace_bytes(problem, Tiling(_task(problem), config))


def run(problem: Problem, config: Config, a: jax.Array, b: jax.Array) -> jax.Array:
    first, second, result = _NAMES[problem.pass_name]
    return _launch(Tiling(_task(problem), config), problem, {first: a, second: b})[result].astype(problem.out_dtype)


def both_grads_configs(dx: Problem, dw: Problem) -> list[Config]:
    return [config for _, config in _ranked(dx, with_filter_grad=True)[:_TUNING_CANDIDATES]]


def both_grads(dx: Problem, dw: Problem, config: Config | None = None) -> Callable[..., list[jax.Array]] | None:
    """A function of `(x, w, dy)` that takes both gradients from one kernel; with no config, only if it is faster."""
    if config is None:
        joint = _ranked(dx, with_filter_grad=True)
        if not joint or joint[0][0] >= _ranked(dx)[0][0] + _ranked(dw)[0][0]:
            return None
        config = joint[0][1]
    tiling = Tiling(_task(dx, with_filter_grad=True), config)

    def program(x: jax.Array, w: jax.Array, dy: jax.Array) -> list[jax.Array]:
        grads = _launch(tiling, dx, {"x": x, "w": w, "dy": dy})
        return [grads["dx"], grads["dw"].astype(dw.out_dtype)]

    return program


@dataclasses.dataclass(frozen=True)
class FusedConfig:
    """One kernel's config, or where the two gradients are taken apart, one for each."""

    kernels: tuple[Config, ...]


def fused_configs(problem: Problem, fusion: Fusion) -> list[FusedConfig]:
    """Best guess first, and none unless kernels can do all of the fusion. `problem` is of any of its passes."""
    timed = []
    for tasks in _fused_plans(problem, fusion):
        rankings = [_ranked_on(problem, task)[:_TUNING_CANDIDATES] for task in tasks]
        for rank, kernels in enumerate(zip(*rankings)):
            times, configs = zip(*kernels)
            timed.append(((rank > 0, sum(times)), FusedConfig(configs)))  # The best of each plan comes first.
    return [config for _, config in sorted(timed, key=lambda pair: pair[0])[:_TUNING_CANDIDATES]]


def fused_workspace_bytes(problem: Problem, fusion: Fusion, config: FusedConfig) -> int:
    return sum(_workspace_bytes(problem, tiling) for tiling in _fused_tilings(problem, fusion, config))


def fused(problem: Problem, fusion: Fusion, config: FusedConfig, *operands: jax.Array) -> list[jax.Array]:
    """From the fusion's operands to its results."""
    arrays, tilings = dict(zip(fusion.operands, operands)), _fused_tilings(problem, fusion, config)
    results = {name: array for tiling in tilings for name, array in _launch(tiling, problem, arrays).items()}
    return [results[name] for name in fusion.results]


def _fused_plans(problem: Problem, fusion: Fusion) -> list[list[Task]]:
    """The ways to divide a fusion among kernels."""
    whole = dataclasses.replace(_task(problem), out_dtype=problem.spec.compute_dtype, fusion=fusion)
    if "y" in fusion.results:
        return [[whole]]
    by_input, by_filter = gradients_among(fusion.results)
    joint = dataclasses.replace(whole, owns="x", filter_grad=True)
    if "dbias" in fusion.results and not (by_filter and joint.live_tap is not None):
        return []
    apart = [dataclasses.replace(joint, filter_grad=False)] * by_input
    apart += [dataclasses.replace(joint, out_dtype=None)] * by_filter
    return [apart, [joint]] if by_input and by_filter else [apart]


def _fused_tilings(problem: Problem, fusion: Fusion, config: FusedConfig) -> list[Tiling]:
    (tasks,) = (tasks for tasks in _fused_plans(problem, fusion) if len(tasks) == len(config.kernels))
    return list(map(Tiling, tasks, config.kernels))


def _task(problem: Problem, with_filter_grad: bool = False) -> Task:
    spec = problem.spec.replace(layout=Layout.channels_last(problem.spec.rank))
    if problem.pass_name == "filter_grad":
        return Task(spec, "y", None, filter_grad=True)
    owns: Side = "y" if problem.pass_name == "forward" else "x"
    return Task(spec, owns, problem.out_dtype, with_filter_grad, problem.half_sums)


def _ranked(problem: Problem, with_filter_grad: bool = False) -> list[tuple[float, Config]]:
    return _ranked_on(problem, _task(problem, with_filter_grad))


def _ranked_on(problem: Problem, task: Task) -> list[tuple[float, Config]]:
    """The task's configs that fit the problem's device."""
    cores = 1 if problem.interpret else problem.device.cores  # The interpreter runs one block at a time.
    ranked, limit = search.ranked(task, cores), launch.smem_limit(problem.device)
    if limit == launch.SMEM_BYTES:
        return ranked
    return [(us, config) for us, config in ranked if cost.smem_bytes(Tiling(task, config), config.stages) <= limit]


def _workspace_bytes(problem: Problem, tiling: Tiling) -> int:
    """The blocks' shares of the sums, and channels-last copies of activations that are not."""
    spec, last = problem.spec, tiling.task.spec.layout
    moved = math.prod(spec.x_shape) * (spec.layout.x != last.x) + math.prod(spec.y_shape) * (spec.layout.y != last.y)
    return 4 * math.prod(tiling.shares_shape) + spec.compute_dtype.itemsize * moved


def _launch(tiling: Tiling, problem: Problem, arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """Takes and gives arrays in the problem's layout. XLA cancels the transposes between two layers."""
    from jconv.algorithms.mosaic.rows import launcher  # Planning should not pay for importing Pallas.

    def convert(arrays: dict[str, jax.Array], source: Layout, target: Layout) -> dict[str, jax.Array]:
        return {name: source.convert(ROLE_OF[name], a, target) if name in ROLE_OF else a for name, a in arrays.items()}

    task, dtype = tiling.task, problem.spec.compute_dtype
    operands = {name: arrays[name].astype(dtype) for _, name in task.streams}
    # The kernel rounds a float32 filter itself, which saves a launch. float64 has to be rounded in one go.
    operands |= {name: a if (a := arrays[name]).dtype == jnp.float32 else a.astype(dtype) for name in task.tables}
    operands = convert(operands, problem.spec.layout, task.spec.layout)
    results = launcher.run(operands, tiling=tiling, interpret=problem.interpret)
    return convert(results, task.spec.layout, problem.spec.layout)
