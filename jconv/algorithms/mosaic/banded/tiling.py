"""The kernels' block sizes, ranked by an estimate of their time."""

import dataclasses
import functools
import itertools
import math
from typing import ClassVar

from jconv.algorithms.mosaic import launch
from jconv.algorithms.mosaic.arch import Arch
from jconv.algorithms.mosaic.banded import planes
from jconv.algorithms.mosaic.banded.planes import CHUNK
from jconv.algorithms.portable.common import cdiv
from jconv.spec import ConvSpec

PRODUCT_ROWS = 64  # Of one tensor-core instruction's result.

_CANDIDATES = 8
_SUMS = 192 * launch.THREADS  # Per block. That leaves each thread 63 registers for all else.
_BYTES_PER_CYCLE = 20  # From the second-level cache to one multiprocessor, while all of them read.
_LATENCY_CYCLES = 1500  # Of a load that a block must wait for.


@dataclasses.dataclass(frozen=True)
class ForwardConfig:
    """A block computes `rows` x `columns` outputs of one plane of `images` images, `taps` filter rows a step."""

    images: int
    rows: int
    columns: int
    taps: int

    def grid(self, spec: ConvSpec) -> tuple[int, ...]:
        """(channel, group of images, tile of rows, tile of columns)."""
        rows, columns = spec.out_size
        return spec.groups, cdiv(spec.batch, self.images), cdiv(rows, self.rows), cdiv(columns, self.columns)

    def stage_shapes(self, spec: ConvSpec) -> tuple[tuple[int, int], ...]:
        """What one step loads: inputs and bands."""
        window = planes.window(spec, self.columns)
        return ((self.rows + self.taps - 1) * self.images, window.width), (self.taps * window.band_rows, CHUNK)


@dataclasses.dataclass(frozen=True)
class FilterGradConfig:
    """A block sums `taps` filter rows over one of a channel's `parts`, `rows` rows of one chunk a step."""

    images: ClassVar[int] = 16  # They are what a tensor-core instruction sums over.
    stages: ClassVar[int] = 2
    rows: int
    taps: int
    parts: int

    def grid(self, spec: ConvSpec) -> tuple[int, ...]:
        """(channel, part, tile of filter rows)."""
        return spec.groups, self.parts, cdiv(spec.taps[0], self.taps)

    def steps(self, spec: ConvSpec) -> tuple[int, ...]:
        """Of a whole channel: (group of images, chunk, tile of rows)."""
        return cdiv(spec.batch, self.images), cdiv(spec.size[1], CHUNK), cdiv(spec.out_size[0], self.rows)

    def stage_shapes(self, spec: ConvSpec) -> tuple[tuple[int, int], ...]:
        """What one step loads: `x` and `dy`."""
        x = self.images, (self.rows + self.taps - 1) * CHUNK
        return x, (self.rows * self.images, planes.dy_window(spec).width)

    def blocks_shape(self, spec: ConvSpec) -> tuple[int, ...]:
        channels, parts, tiles = self.grid(spec)
        return channels, parts, tiles * self.taps * CHUNK, planes.dy_window(spec).width


@functools.lru_cache(1024)
def forward_configs(spec: ConvSpec, arch: Arch) -> list[ForwardConfig]:
    cycles = {}
    # Planes of 16 images serve the filter gradient too, and XLA then transposes `dy` once for both.
    images = 8 if spec.batch <= 8 else 16
    for products, columns, taps in itertools.product(range(1, 9), (16, 32, 48, 64), _even_splits(spec.taps[0])):
        config = ForwardConfig(images, products * PRODUCT_ROWS // images, columns, taps)
        window, shapes = planes.window(spec, columns), config.stage_shapes(spec)
        sums, loaded, steps = products * PRODUCT_ROWS * columns, _bytes(shapes), cdiv(spec.taps[0], taps)
        if sums <= _SUMS and loaded <= _block_bytes(arch) and max(rows for rows, _ in shapes) <= 8 * launch.BOX_LIMIT:
            multiplying = spec.taps[0] * window.chunks * products * _product_cycles(columns)
            blocks = math.prod(config.grid(spec))
            cycles[config] = _cycles(arch, blocks, multiplying, steps * loaded + 2 * sums, steps + 1, loaded, sums)
    return sorted(cycles, key=cycles.__getitem__)[:_CANDIDATES]


@functools.lru_cache(1024)
def filter_grad_configs(spec: ConvSpec, arch: Arch) -> list[FilterGradConfig]:
    cycles = {}
    width, per_product = planes.dy_window(spec).width, PRODUCT_ROWS // CHUNK
    choices = _even_splits(spec.out_size[0], most=64), _even_splits(cdiv(spec.taps[0], per_product), most=8)
    for rows, products, parts in itertools.product(*choices, (1, 2, 4, 8, 16, 32, 64)):
        config = FilterGradConfig(rows, products * per_product, parts)
        sums, loaded = products * PRODUCT_ROWS * width, _bytes(config.stage_shapes(spec))
        steps = math.prod(config.steps(spec))
        if sums <= _SUMS and config.stages * loaded <= _block_bytes(arch) and parts <= steps:
            steps, blocks = cdiv(steps, parts), math.prod(config.grid(spec))
            multiplying = steps * rows * products * _product_cycles(width)
            moved = steps * loaded + 3 * 4 * sums  # XLA reads the sums back, and slowly.
            cycles[config] = _cycles(arch, blocks, multiplying, moved, 2 + steps / 4, config.stages * loaded, sums)
    return sorted(cycles, key=cycles.__getitem__)[:_CANDIDATES]


def _even_splits(n: int, most: int = 64) -> list[int]:
    """The sizes that cover `n` with the least left over, one for each number of pieces."""
    return sorted({cdiv(n, cdiv(n, limit)) for limit in range(1, most + 1)}, reverse=True)


def _block_bytes(arch: Arch) -> int:
    """Two blocks share a multiprocessor: one multiplies while the other waits."""
    return arch.pooled_smem_bytes // 2 - 1024


def _bytes(shapes: tuple[tuple[int, int], ...]) -> int:
    return 2 * sum(map(math.prod, shapes))


def _product_cycles(columns: int) -> int:
    """One instruction takes as long as its arithmetic, or as reading its operands from shared memory."""
    return max(columns // 2, 16 + columns // 4)


def _cycles(
    arch: Arch, blocks: float, multiplying: int, moved_bytes: int, waits: float, smem_bytes: int, sums: int
) -> float:
    """For one multiprocessor's share of `blocks`. Those resident together hide each other's loads and waits."""
    blocks, registers = blocks / arch.cores, sums + 40 * launch.THREADS
    resident = min(arch.pooled_smem_bytes // (smem_bytes + 1024), arch.register_file // registers, math.ceil(blocks))
    moving = moved_bytes / _BYTES_PER_CYCLE
    alone = multiplying + moving / 2 + waits * _LATENCY_CYCLES
    return math.ceil(blocks) * (max(multiplying, moving) + alone / resident) / 2
