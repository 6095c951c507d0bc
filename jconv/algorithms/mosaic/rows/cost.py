"""What a tiling needs from a multiprocessor, and how long it should take.

The model counts instructions and bytes. It only has to rank. Its constants are a least-squares fit to the times that
`benchmarks.tilings` measures on an H100; `benchmarks.fit_costs` fits them. Plain loads take the same constants, as the
case of one stage.
"""

import dataclasses
import math
from collections.abc import Callable

from jconv.algorithms.mosaic import launch
from jconv.algorithms.mosaic.rows.tiling import OUT_STAGES, Tiling
from jconv.algorithms.portable.common import cdiv
from jconv.squeezes import Squeezing
from jconv.work import Work

MAX_REGISTERS = 247  # Per thread, 8 short of the hardware's limit: a kernel that spills runs several times slower.
_REGISTERS_OF_THREE = 168  # The most with which three blocks share a multiprocessor.
_QUANTIZED_INSTRUCTIONS = 17  # For a value on its way through the steps of a quantized layer.
_PER_LOADED_WORD = 2  # Instructions that a plain load adds: a zero for the padding, and a move to the next step.


@dataclasses.dataclass(frozen=True)
class Constants:
    """All that the model takes from the fit."""

    launch_us: float = 1
    sharpness: float = 5  # The norm that blends the bounds by issue, latency and memory into one time.
    # Instructions.
    per_block: float = 200
    per_table_row: float = 22
    per_step: float = 38
    per_access: float = 2.1
    per_conversion: float = 1.3
    per_shift: float = 2.1
    # Stalls and latency.
    stalls: float = 0.39  # That a wave cannot hide, in blocks.
    wave_us: float = 2.4
    alone: float = 0.8  # The least share of its instructions' time that a block lasts.
    # Memory. Costs are relative to a copy's bytes.
    read: float = 0.97
    write: float = 1.09
    missed: float = 0.25  # The share of what neighbouring blocks both read that misses the cache.
    idle: float = 0.19
    run_bytes: float = 8.6  # Added to each short run.
    misaligned_read: float = 0.04
    misaligned_write: float = 0.21
    # Adding up the blocks' shares of the sums.
    sum_us: float = 1.7
    share_bytes: float = 2.4  # For each number of a share.


H100 = Constants()


def registers(tiling: Tiling) -> int:
    """Per thread: the filter and the open rows, for the convolution and for the filter gradient each."""
    task, stream = tiling.task, tiling.stream
    taps = math.prod(task.spec.taps) * task.spec.multiplier
    open_rows = tiling.owned_values // stream.owned * (stream.owned + stream.carry)
    riding = sum(map(task.multiplier, task.vectors + task.totals)) * tiling.width
    return math.ceil((taps + open_rows) * _words(tiling)) + riding + 16 + task.plain * _registers_for_loads(tiling)


def _registers_for_loads(tiling: Tiling) -> int:
    """Plain loads hold this step's rows and the next one's, and their addresses. A window's rows move on at once."""
    task = tiling.task
    values = sum(_values(tiling, use) * (1 + (use != "window")) for use, _ in task.streams)
    return values * _loaded_words(tiling) + 4 * (len(task.streams) + len(task.outputs))


def _loaded_words(tiling: Tiling) -> int:
    """Registers per value, before it is converted."""
    return cdiv(tiling.width * tiling.task.spec.compute_dtype.itemsize, 4)


def register_limit(tiling: Tiling) -> int | None:
    """What the assembler must be held to, for as many blocks to run together as `timer` expects.

    It finds room for three blocks by itself, unless rows are read late. Then it takes up to 255 registers, a third of
    the blocks wait for a second wave, and a 7x7 kernel takes 1.4 times as long. Kernels that need 128 or fewer
    gain nothing from the limit. Only Hopper is held to it: where the request is not met, a kernel waits for ever.
    """
    task = tiling.task
    late = task.arch.has_wgmma and not task.plain and any(use == "late" for use, _ in task.streams)
    return _REGISTERS_OF_THREE if late and registers(tiling) > 128 and _resident_blocks(tiling) == 3 else None


def smem_bytes(tiling: Tiling, stages: int) -> int:
    task, itemsize = tiling.task, tiling.task.spec.compute_dtype.itemsize
    if task.plain:
        return tiling.width * launch.THREADS * 4 * task.spec.multiplier * tiling.padded(task.sum_rows) + 2048
    incoming = stages * sum(_values(tiling, use) for use, _ in task.streams) * itemsize
    out_itemsize = 0 if task.out_dtype is None else task.out_dtype.itemsize
    outgoing = OUT_STAGES * len(task.outputs) * tiling.owned_values * out_itemsize
    tables = task.convolves * tiling.padded(math.prod(task.spec.taps)) + len(task.vectors) * tiling.padded(1)
    tables = 4 * task.spec.multiplier * max(tables, tiling.padded(task.sum_rows))
    return tiling.width * launch.THREADS * (incoming + max(outgoing, tables)) + 4096  # Alignment, barriers, CUDA's.


def timer(tiling: Tiling, fit: Constants = H100) -> Callable[[int, int], float]:
    """The expected microseconds, as a function of `chunks` and `repeats`. The tiling has one of each.

    The search asks this of thousands of configs for each layer, so all that they share is worked out first.
    """
    task, stream, stages = tiling.task, tiling.stream, tiling.config.stages
    arch, cores, resident = task.arch, task.arch.cores, _resident_blocks(tiling)
    groups, blocks_per_group = tiling.grid[0], math.prod(tiling.grid[1:])
    once, every_step, multiplying = _instructions(tiling, fit)
    moved_bytes, halo_bytes = _bytes(tiling, fit)
    share_us = fit.share_bytes * math.prod(tiling.shares_shape[1:]) / tiling.grid[-1] / arch.bytes_per_us
    whole, p = (len(tiling.steps), len(tiling.schedule[1])), fit.sharpness

    def time_us(chunks: int, repeats: int) -> float:
        chunk_steps = cdiv(stream.pieces, chunks)
        steps, multiplies = whole if chunks == 1 else (chunk_steps + stream.warm_up,) * 2
        blocks = cdiv(groups, repeats) * cdiv(stream.pieces, chunk_steps) * blocks_per_group
        per_core = cdiv(blocks, cores)
        waves = cdiv(per_core, resident)
        block_us = (once + repeats * (steps * every_step + multiplies * multiplying)) / arch.cycles_per_us
        issue_us = (per_core + fit.stalls * waves) * block_us  # Blocks that run together hide each other's stalls.
        latency_us = waves * (fit.wave_us + max(fit.alone * block_us, repeats * steps / stages))
        warming_bytes = fit.missed * halo_bytes * (chunks > 1) * stream.warm_up / chunk_steps
        idle = per_core * cores / blocks - 1  # Idle cores fetch nothing.
        memory_us = (moved_bytes + warming_bytes) / arch.bytes_per_us * (1 + fit.idle * idle)
        shares_us = fit.sum_us + share_us * blocks if task.sum_rows else 0
        return fit.launch_us + (issue_us**p + latency_us**p + memory_us**p) ** (1 / p) + shares_us

    return time_us


def _resident_blocks(tiling: Tiling) -> int:
    arch = tiling.task.arch
    by_registers = arch.register_file // (launch.THREADS * cdiv(registers(tiling), 8) * 8)
    return min(by_registers, arch.pooled_smem_bytes // smem_bytes(tiling, tiling.config.stages))


def _words(tiling: Tiling) -> float:
    """Registers per value, over all of the task's sums. Half sums pack two lanes into one."""
    task = tiling.task
    packed = task.half_sums and tiling.vector > 1
    return tiling.width * (task.convolves * (0.5 if packed else 1) + task.filter_grad)


def _instructions(tiling: Tiling, fit: Constants) -> tuple[float, float, float]:
    """That one warp issues: once, in every step, and on top of that in a step that multiplies."""
    task, stream, width = tiling.task, tiling.stream, tiling.width
    converts = task.spec.compute_dtype.itemsize <= 2
    access = fit.per_access * width / tiling.vector + fit.per_conversion * width * converts
    loading = access + task.plain * _PER_LOADED_WORD * _loaded_words(tiling)
    moves = task.filter_grad * tiling.owned_values // stream.owned * stream.carry * width  # The window shifts.
    by_use = dict.fromkeys(("halo", "window", "late"), 0.0)
    for use, name in task.streams:
        by_use[use] += _values(tiling, use) * (loading + width * _riding_instructions(task.work, name))
    leaving = tiling.owned_values * (len(task.outputs) * access + 2 * len(task.totals) * width)
    leaving += tiling.owned_values * width * _QUANTIZED_INSTRUCTIONS * task.spec.is_integer
    leaving += tiling.owned_values * width * _riding_instructions(task.work, "pooled") * task.pools
    products = tiling.products * _words(tiling)
    multiplying = max(products + by_use["halo"], products * task.arch.cycles_per_product)
    every_step = by_use["window"] + by_use["late"] + leaving + fit.per_shift * moves + fit.per_step
    table_rows = task.convolves * math.prod(task.spec.taps) + len(task.vectors) + task.sum_rows
    return fit.per_block + fit.per_table_row * table_rows * task.spec.multiplier * width, every_step, multiplying


def _values(tiling: Tiling, use: str) -> int:
    return tiling.halo_values if use == "halo" else tiling.owned_values


def _riding_instructions(work: Work, name: str) -> int:
    """For one element of an array that streams in, or for a term of a sum. These are rough counts, not a fit."""
    activation = lambda name: {None: 0, "relu": 1, "relu6": 2}.get(name, 12)
    if name == "x":
        return work.has_prologue * (5 + activation(work.input_activation)) + 2 * ("x_zero_point" in work.operands)
    if isinstance(work, Squeezing) and name == "pooled":
        return 4 + activation(work.squeeze_activation)
    return 1 + activation(work.activation) if name == "gate" else 0


def _bytes(tiling: Tiling, fit: Constants) -> tuple[float, float]:
    """Through device memory, and of halos."""
    task, spec = tiling.task, tiling.task.spec
    read, written = fit.read, fit.write
    if tiling.grid[-1] > 1:
        # Blocks that share a position's channels move short runs, which cost more if they straddle the cache's lines.
        run_bytes = tiling.config.channels * spec.compute_dtype.itemsize
        alignment = math.gcd(run_bytes, spec.in_channels * spec.compute_dtype.itemsize, 128)
        read *= (1 + fit.run_bytes / run_bytes) * (1 + fit.misaligned_read * (alignment < 128))
        written *= (1 + fit.run_bytes / run_bytes) * (1 + fit.misaligned_write * (alignment < 64))
    halo_bytes, owned_bytes, out_bytes = task.traffic_bytes
    overlap = math.prod(axis.halo / axis.advance for axis in tiling.axes[1:] if axis.pieces > 1)
    moved = read * (owned_bytes + halo_bytes * (1 - fit.missed + fit.missed * overlap)) + written * out_bytes
    return moved, read * halo_bytes * overlap
