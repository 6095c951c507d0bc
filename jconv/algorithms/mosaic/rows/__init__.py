"""Depthwise convolutions with filters up to about 9x9, 1-D to 3-D, as one family of Mosaic GPU kernels.

`tiling` derives a block's products from the layer, `cost` and `search` choose the block's shape, and `kernel` runs it,
with the fused work of `mosaic.steps` on either side. Its rows move by `copies`, or else by `plain` loads and stores.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp

from jconv.algorithms.mosaic import launch
from jconv.algorithms.mosaic.arch import Arch, is_untried
from jconv.algorithms.mosaic.rows import search
from jconv.algorithms.mosaic.rows.task import Task
from jconv.algorithms.mosaic.rows.tiling import Config, Tiling
from jconv.algorithms.portable import common
from jconv.algorithms.protocol import Problem, Traits
from jconv.errors import by
from jconv.layout import Layout
from jconv.quantized_work import largest_sum, result_dtype
from jconv.work import DENSE_ONLY, RESULT_OF, ROLE_OF

_DTYPES = ("float16", "bfloat16", "float32")
_TUNING_CANDIDATES = 8
_FEW_CHANNELS = 8


@dataclasses.dataclass(frozen=True)
class FusedConfig:
    """One kernel's config, or where the two gradients are taken apart, one for each."""

    kernels: tuple[Config, ...]


def _priority(problem: Problem) -> int:
    """Few channels would idle the threads of plain loads."""
    spec = problem.spec
    return 0 if spec.is_dense or (_is_plain(problem) and spec.in_channels < _FEW_CHANNELS) else 2


TRAITS = Traits(
    fuses=True,
    opaque=True,
    priority=_priority,
    # The interpreter's one multiprocessor would make any step look dearer than XLA's pass over memory. So would
    # counting int32 sums as int8, as the model does.
    expected_us=lambda problem, config: (
        None
        if (problem.interpret or problem.spec.is_integer) and problem.work.is_fused
        else _ranked(problem).get(config)
    ),
)


def why_not(problem: Problem) -> str | None:
    spec = problem.spec
    if reason := common.why_not_depthwise(spec) or launch.why_no_kernels(problem):
        return reason
    if others := DENSE_ONLY & {*problem.work.operands, *problem.work.results}:
        return f"it has no step for {min(others)}"
    if reason := _why_not_dtypes(problem):
        return reason
    if "pooled" in problem.work.results and spec.multiplier > 1:
        return "it takes no squeeze with a multiplier"
    if spec.in_channels == 1:
        return "its threads take a channel each, and this layer has one"
    if not _divisions(problem):
        return "it sums a bias's gradient only beside the filter's, along a tap that never meets padding"
    if not _ranked(problem):
        return f"{by(spec.taps)} taps at this stride, dilation and multiplier do not fit in a thread's registers"
    return None


def configs(problem: Problem) -> list[Config | FusedConfig]:
    return list(_ranked(problem))


def workspace_bytes(problem: Problem, config: Config | FusedConfig) -> int:
    """The blocks' shares of the sums, and channels-last copies of activations that are not."""
    spec, last = problem.spec, Layout.channels_last(problem.spec.rank)
    moved = math.prod(spec.x_shape) * (spec.layout.x != last.x) + math.prod(spec.y_shape) * (spec.layout.y != last.y)
    return sum(4 * math.prod(t.shares_shape) + spec.compute_dtype.itemsize * moved for t in _tilings(problem, config))


def run(problem: Problem, config: Config | FusedConfig, *operands: jax.Array) -> list[jax.Array]:
    work, results = problem.work, dict[str, jax.Array]()
    for tiling in _tilings(problem, config):
        results |= _launch(tiling, problem, dict(zip(work.operands, operands)))
    dtypes = {} if work.spec.is_integer else dict(zip(map(RESULT_OF.get, work.passes), problem.out_dtypes))
    return [results[name].astype(dtypes[name]) if name in dtypes else results[name] for name in work.results]


def _why_not_dtypes(problem: Problem) -> str | None:
    work, spec = problem.work, problem.spec
    if spec.compute_dtype != jnp.int8 or work.passes != ("forward",) or problem.out_dtype != spec.sum_dtype:
        others = (dtype.name for dtype in (spec.compute_dtype, *problem.out_dtypes) if dtype.name not in _DTYPES)
        return next((f"takes float16, bfloat16 and float32, not {name}, for this pass" for name in others), None)
    if _is_plain(problem):
        return f"in int8 it needs the copy engine, and a multiple of {launch.STRIDE_BYTES} channels"
    if spec.multiplier > 1 or ("residual" in work.operands and work.dtype("residual") != jnp.int8):
        return "in int8 it takes neither a multiplier nor a residual of floats"
    return "its float32 sums would not be exact" if largest_sum(spec) > 2**24 else None


def _is_plain(problem: Problem) -> bool:
    """Whether the card's copy engine is missing or slow, or the channels do not make up its 16-byte strides."""
    itemsize = min(dtype.itemsize for dtype in (problem.spec.compute_dtype, *problem.out_dtypes))
    return not launch.has_fast_copies(problem.device) or problem.spec.in_channels * itemsize % launch.STRIDE_BYTES > 0


def _divisions(problem: Problem) -> list[list[Task]]:
    """The ways to divide the work among kernels."""
    work = problem.work.replace(spec=problem.spec.replace(layout=Layout.channels_last(problem.spec.rank)))
    arch = Arch.of(problem.device)
    arch = dataclasses.replace(arch, cores=1) if problem.interpret else arch  # It runs one block at a time.
    task = functools.partial(Task, work, half_sums=problem.half_sums, arch=arch, plain=_is_plain(problem))
    if work.passes == ("filter_grad",) and not work.is_fused:
        return [[task("y", None, True, half_sums=False)]]
    if work.passes == ("forward",):
        return [[task("y", result_dtype(work, problem.out_dtype), False)]]
    by_input, by_filter = "input_grad" in work.passes, "filter_grad" in work.passes
    joint = task("x", problem.out_dtype if by_input else None, by_filter)
    if "dbias" in work.results and not (by_filter and joint.live_tap is not None):
        return []
    # Apart, two fused gradients still have their steps inside. Bare ones are the planner's to take apart.
    apart = [[task("x", problem.out_dtype, False), task("x", None, True)]]
    return [*apart * (by_input and by_filter and work.is_fused), [joint]]


def _ranked(problem: Problem) -> dict[Config | FusedConfig, float]:
    """The expected microseconds of the best configs. The best of each division comes first."""
    timed = []
    for tasks in _divisions(problem):
        for rank, kernels in enumerate(zip(*(search.best(task, _TUNING_CANDIDATES) for task in tasks))):
            times, chosen = zip(*kernels)
            timed.append((rank > 0, sum(times), FusedConfig(chosen) if problem.work.is_fused else chosen[0]))
    return {config: us for _, us, config in sorted(timed, key=lambda entry: entry[:2])[:_TUNING_CANDIDATES]}


def _tilings(problem: Problem, config: Config | FusedConfig) -> list[Tiling]:
    kernels = config.kernels if isinstance(config, FusedConfig) else (config,)
    (tasks,) = (tasks for tasks in _divisions(problem) if len(tasks) == len(kernels))
    return list(map(Tiling, tasks, kernels))


def _launch(tiling: Tiling, problem: Problem, arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """Takes and gives arrays in the problem's layout. XLA cancels the transposes between two layers."""
    from jconv.algorithms.mosaic.rows import launcher, quantized  # Planning should not pay for importing Pallas.

    def convert(arrays: dict[str, jax.Array], source: Layout, target: Layout) -> dict[str, jax.Array]:
        return {name: source.convert(ROLE_OF[name], a, target) if name in ROLE_OF else a for name, a in arrays.items()}

    task, dtype = tiling.task, problem.spec.compute_dtype
    operands = {name: arrays[name].astype(dtype) for _, name in task.streams}
    if task.spec.is_integer:
        operands |= {"w": arrays["w"].astype(dtype), **quantized.vectors(arrays)}
    else:  # The kernel rounds a float32 filter itself, which saves a launch. float64 has to be rounded in one go.
        operands |= {name: a if (a := arrays[name]).dtype == jnp.float32 else a.astype(dtype) for name in task.tables}
    if task.convolves and is_untried(problem.device):
        operands["w"] = operands["w"].astype(dtype)  # What runs must be what the check of its first use compiled.
    operands = convert(operands, problem.spec.layout, task.spec.layout)
    results = launcher.run(operands, tiling=tiling, interpret=problem.interpret)
    return convert(results, task.spec.layout, problem.spec.layout)
