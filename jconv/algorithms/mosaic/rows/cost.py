"""What a tiling needs from a multiprocessor, and how long it should take.

The model counts instructions and bytes. It only has to rank. Its constants are a least-squares fit to the times that
`benchmarks.tilings` measures on an H100.
"""

import math
from collections.abc import Callable

from jconv.algorithms.mosaic import launch
from jconv.algorithms.mosaic.rows.tiling import OUT_STAGES, Tiling
from jconv.algorithms.portable.common import cdiv
from jconv.work import Work

MAX_REGISTERS = 247  # Per thread, 8 short of the hardware's limit: a kernel that spills runs several times slower.
_REGISTERS_OF_THREE = 168  # The most with which three blocks share a multiprocessor.


def registers(tiling: Tiling) -> int:
    """Per thread: the filter and the open rows, for the convolution and for the filter gradient each."""
    task, stream = tiling.task, tiling.stream
    taps = math.prod(task.spec.taps) * task.spec.multiplier
    open_rows = tiling.owned_values // stream.owned * (stream.owned + stream.carry)
    riding = sum(map(task.multiplier, task.vectors + task.totals)) * tiling.width
    return math.ceil((taps + open_rows) * _words(tiling)) + riding + 16


def register_limit(tiling: Tiling) -> int | None:
    """What the assembler must be held to, for as many blocks to run together as `timer` expects.

    It finds room for three blocks by itself, unless rows are read late. Then it takes up to 255 registers, a third of
    the blocks wait for a second wave, and a 7x7 kernel takes 1.4 times as long. Kernels that need 128 or fewer
    gain nothing from the limit.
    """
    late = any(use == "late" for use, _ in tiling.task.streams)
    return _REGISTERS_OF_THREE if late and registers(tiling) > 128 and _resident_blocks(tiling) == 3 else None


def smem_bytes(tiling: Tiling, stages: int) -> int:
    task, itemsize = tiling.task, tiling.task.spec.compute_dtype.itemsize
    incoming = stages * sum(_values(tiling, use) for use, _ in task.streams) * itemsize
    out_itemsize = 0 if task.out_dtype is None else task.out_dtype.itemsize
    outgoing = OUT_STAGES * len(task.outputs) * tiling.owned_values * out_itemsize
    tables = task.convolves * tiling.padded(math.prod(task.spec.taps)) + len(task.vectors) * tiling.padded(1)
    tables = 4 * task.spec.multiplier * max(tables, tiling.padded(task.sum_rows))
    return tiling.width * launch.THREADS * (incoming + max(outgoing, tables)) + 4096  # Alignment and barriers.


def timer(tiling: Tiling) -> Callable[[int, int], float]:
    """The expected microseconds, as a function of `chunks` and `repeats`. The tiling has one of each.

    The search asks this of thousands of configs for each layer, so all that they share is worked out first.
    """
    task, stream, stages = tiling.task, tiling.stream, tiling.config.stages
    arch, cores, resident = task.arch, task.arch.cores, _resident_blocks(tiling)
    groups, blocks_per_group = tiling.grid[0], math.prod(tiling.grid[1:])
    once, every_step, multiplying = _instructions(tiling)
    moved_bytes, halo_bytes = _bytes(tiling)
    share_us = 2.4 * math.prod(tiling.shares_shape[1:]) / tiling.grid[-1] / arch.bytes_per_us
    whole = len(tiling.steps), len(tiling.schedule[1])

    def time_us(chunks: int, repeats: int) -> float:
        chunk_steps = cdiv(stream.pieces, chunks)
        steps, multiplies = whole if chunks == 1 else (chunk_steps + stream.warm_up,) * 2
        blocks = cdiv(groups, repeats) * cdiv(stream.pieces, chunk_steps) * blocks_per_group
        per_core = cdiv(blocks, cores)
        waves = cdiv(per_core, resident)
        block_us = (once + repeats * (steps * every_step + multiplies * multiplying)) / arch.cycles_per_us
        issue_us = (per_core + 0.39 * waves) * block_us  # Blocks that run together hide each other's stalls.
        latency_us = waves * (2.4 + max(0.8 * block_us, repeats * steps / stages))
        warming_bytes = 0.25 * halo_bytes * (chunks > 1) * stream.warm_up / chunk_steps
        idle = per_core * cores / blocks - 1  # Idle cores fetch nothing.
        memory_us = (moved_bytes + warming_bytes) / arch.bytes_per_us * (1 + 0.19 * idle)
        shares_us = 1.7 + share_us * blocks if task.sum_rows else 0
        return 1 + (issue_us**5 + latency_us**5 + memory_us**5) ** 0.2 + shares_us

    return time_us


def _resident_blocks(tiling: Tiling) -> int:
    arch = tiling.task.arch
    by_registers = arch.register_file // (launch.THREADS * cdiv(registers(tiling), 8) * 8)
    return min(by_registers, arch.smem_bytes // smem_bytes(tiling, tiling.config.stages))


def _words(tiling: Tiling) -> float:
    """Registers per value, over all of the task's sums. Half sums pack two lanes into one."""
    task = tiling.task
    packed = task.half_sums and tiling.vector > 1
    return tiling.width * (task.convolves * (0.5 if packed else 1) + task.filter_grad)


def _instructions(tiling: Tiling) -> tuple[float, float, float]:
    """That one warp issues: once, in every step, and on top of that in a step that multiplies."""
    task, stream, width = tiling.task, tiling.stream, tiling.width
    access = 2.1 * width / tiling.vector + 1.3 * width * (task.spec.compute_dtype.itemsize == 2)  # Move and convert.
    moves = task.filter_grad * tiling.owned_values // stream.owned * stream.carry * width  # The window shifts.
    by_use = dict.fromkeys(("halo", "window", "late"), 0.0)
    for use, name in task.streams:
        by_use[use] += _values(tiling, use) * (access + width * _riding_instructions(task.work, name))
    leaving = tiling.owned_values * (len(task.outputs) * access + 2 * len(task.totals) * width)
    multiplying = tiling.products * _words(tiling) + by_use["halo"]
    every_step = by_use["window"] + by_use["late"] + leaving + 2.1 * moves + 38
    table_rows = task.convolves * math.prod(task.spec.taps) + len(task.vectors) + task.sum_rows
    return 200 + 22 * table_rows * task.spec.multiplier * width, every_step, multiplying


def _values(tiling: Tiling, use: str) -> int:
    return tiling.halo_values if use == "halo" else tiling.owned_values


def _riding_instructions(work: Work, name: str) -> int:
    """For one element of an array that streams in. These are rough counts, not a fit."""
    activation = lambda name: {None: 0, "relu": 1, "relu6": 2}.get(name, 12)
    if name == "x":
        return work.has_prologue * (5 + activation(work.input_activation))
    return 1 + activation(work.activation) if name == "gate" else 0


def _bytes(tiling: Tiling) -> tuple[float, float]:
    """Through device memory, and of halos. A quarter of what neighbouring blocks both read misses the cache."""
    task, spec = tiling.task, tiling.task.spec
    read, written = 0.97, 1.09
    if tiling.grid[-1] > 1:
        # Blocks that share a position's channels move short runs, which cost more if they straddle the cache's lines.
        run_bytes = tiling.config.channels * spec.compute_dtype.itemsize
        alignment = math.gcd(run_bytes, spec.in_channels * spec.compute_dtype.itemsize, 128)
        read *= (1 + 8.6 / run_bytes) * (1 + 0.04 * (alignment < 128))
        written *= (1 + 8.6 / run_bytes) * (1 + 0.21 * (alignment < 64))
    halo_bytes, owned_bytes, out_bytes = task.traffic_bytes
    overlap = math.prod(axis.halo / axis.advance for axis in tiling.axes[1:] if axis.pieces > 1)
    moved = read * (owned_bytes + halo_bytes * (0.75 + 0.25 * overlap)) + written * out_bytes
    return moved, read * halo_bytes * overlap
