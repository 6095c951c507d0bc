"""The tiles of the two kernels, what they take of a multiprocessor, and which to try first.

Each block is one warpgroup that does everything in turn, and lasts as long as the kernel. Two share a multiprocessor,
so that one's steps overlap the other's products. Three or four are no faster, and leave too few registers for sums.
"""

import dataclasses
import functools
import itertools
import math

import numpy as np

from jconv.algorithms.mosaic.arch import Arch
from jconv.algorithms.mosaic.launch import THREADS
from jconv.algorithms.portable.common import cdiv
from jconv.work import CHANNELS_OF, Work

ROWS = 64  # Of one tensor-core instruction.
PANEL = 64  # The most columns that one swizzled copy takes.
TILE_STAGES = 2
_BLOCKS = 2
_MOST_STAGES = 8
_SMEM_PER_BLOCK = 4096  # The driver's, the barriers, and the scratch of a sum across warps.
_TILE_REGISTERS = 192  # Of a thread's 255. The rest are for addresses, and a panel on its way through the steps.


def _panel(width: int, itemsize: int = 2) -> int:
    return math.gcd(width, 2 * PANEL // itemsize)


def _stages(arch: Arch, stage_bytes: int, other_bytes: int = 0) -> int:
    return min((arch.smem_bytes // _BLOCKS - _SMEM_PER_BLOCK - other_bytes) // stage_bytes, _MOST_STAGES)


def _lanes(arch: Arch, row_tiles: int, other_tiles: int) -> int:
    return min(max(arch.cores * _BLOCKS // other_tiles, 1), row_tiles)


@dataclasses.dataclass(frozen=True)
class ProductConfig:
    rows: int
    depth: int  # Summed channels in a stage of the pipeline.
    columns: int
    keeps_filter: bool = True  # In shared memory. Otherwise it streams with the rows.


@dataclasses.dataclass(frozen=True)
class Product:
    """The forward pass or the input gradient: (rows, depth) times (depth, columns)."""

    work: Work
    out_dtype: np.dtype
    arch: Arch
    config: ProductConfig

    @property
    def is_forward(self) -> bool:
        return "y" in self.work.results

    @functools.cached_property
    def shape(self) -> tuple[int, int, int]:
        spec = self.work.spec
        channels = spec.in_channels, spec.out_channels
        return spec.batch * math.prod(spec.size), *(channels if self.is_forward else channels[::-1])

    @functools.cached_property
    def counts(self) -> tuple[int, ...]:
        """Of tiles, along each axis of `shape`."""
        return tuple(map(cdiv, self.shape, (self.config.rows, self.config.depth, self.config.columns)))

    @property
    def lefts(self) -> tuple[str, ...]:
        """The arrays that the prologue makes the left operand of."""
        return ("x",) if self.is_forward else ("dy", "gate") if self.work.activation else ("dy",)

    @property
    def has_prologue(self) -> bool:
        return self.work.has_prologue if self.is_forward else self.work.activation is not None

    @property
    def tiles(self) -> tuple[str, ...]:
        """The arrays that the epilogue reads."""
        if self.is_forward:
            return ("residual",) * ("residual" in self.work.operands)
        return ("x",) * self.work.has_prologue

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(name for name in self.work.results if name in ("y", "z")) or ("dx",)

    @property
    def totals(self) -> tuple[str, ...]:
        return tuple(name for name in self.work.results if name in CHANNELS_OF and name != "dbias")

    @property
    def left_panel(self) -> int:
        return _panel(self.config.depth)

    @property
    def out_panel(self) -> int:
        return _panel(self.config.columns, self.out_dtype.itemsize)

    @property
    def lanes(self) -> int:
        """The blocks that take turns at the rows of one tile of columns."""
        return _lanes(self.arch, self.counts[0], self.counts[2])

    @functools.cached_property
    def stages(self) -> int:
        config = self.config
        filter_bytes = 2 * config.depth * config.columns
        per_cell = len(self.outputs) * self.out_dtype.itemsize + 2 * TILE_STAGES * len(self.tiles)
        fixed = config.rows * config.columns * per_cell + config.keeps_filter * self.counts[1] * filter_bytes
        stage = 2 * config.rows * config.depth * len(self.lefts) + (not config.keeps_filter) * filter_bytes
        return _stages(self.arch, stage, fixed)

    @property
    def fits(self) -> bool:
        config = self.config
        cells = config.rows * (config.columns + config.depth // 2) + len(self.totals) * ROWS * config.columns
        return self.stages >= 2 and cells <= THREADS * _TILE_REGISTERS

    @property
    def cost(self) -> float:
        """A multiprocessor's cycles for each row, if memory did not bind. Padding counts, as do repeated prologues.

        The constants are a least-squares fit to the times of `python -m benchmarks.pointwise --tilings`.
        """
        config, (_, steps, tiles) = self.config, self.counts
        depth, columns = steps * config.depth * tiles, tiles * config.columns
        instructions = 7 * depth * self.has_prologue + 2.4 * columns * (1 + len(self.totals) + 2 * len(self.tiles))
        loads = depth / self.left_panel * (len(self.lefts) + (not config.keeps_filter) * config.columns / config.rows)
        others = columns / self.out_panel * (len(self.outputs) + len(self.tiles))
        return instructions / THREADS + 2 * loads + 1.6 * others + 185 * steps * tiles / config.rows


@dataclasses.dataclass(frozen=True)
class FilterGradConfig:
    rows: int  # In a stage of the pipeline.
    inputs: int
    outputs: int


@dataclasses.dataclass(frozen=True)
class FilterGrad:
    """(input channels, rows) times (rows, output channels)."""

    work: Work
    arch: Arch
    config: FilterGradConfig

    @functools.cached_property
    def shape(self) -> tuple[int, int, int]:
        spec = self.work.spec
        return spec.batch * math.prod(spec.size), spec.in_channels, spec.out_channels

    @functools.cached_property
    def counts(self) -> tuple[int, ...]:
        return tuple(map(cdiv, self.shape, (self.config.rows, self.config.inputs, self.config.outputs)))

    @property
    def widths(self) -> dict[str, int]:
        """Of each array that streams in."""
        of_y = ("dy", "gate") if self.work.activation else ("dy",)
        return {"x": self.config.inputs, **dict.fromkeys(of_y, self.config.outputs)}

    @property
    def lanes(self) -> int:
        """The blocks that take turns at the rows of one tile of the filter. Each writes its share of the sum."""
        return _lanes(self.arch, self.counts[0], math.prod(self.counts[1:]))

    @functools.cached_property
    def stages(self) -> int:
        return _stages(self.arch, 2 * self.config.rows * sum(self.widths.values()))

    @property
    def fits(self) -> bool:
        config = self.config
        return self.stages >= 2 and config.inputs * config.outputs + config.rows * PANEL <= THREADS * _TILE_REGISTERS

    @property
    def cost(self) -> float:
        config, tiles = self.config, math.prod(self.counts[1:])
        stepped = config.inputs * self.work.has_prologue + config.outputs * (self.work.activation is not None)
        width = sum(self.widths.values())
        instructions = 8 * stepped / THREADS + (40 * width / PANEL + 100) / config.rows
        shares = self.arch.cores * config.inputs * config.outputs / self.shape[0]
        return tiles * (instructions + width / 32) + shares / 2


def _even_tiles(size: int, largest: int, units: tuple[int, ...]) -> set[int]:
    """Tiles that cover `size` with little to spare."""
    fewest = cdiv(size, largest)
    return {cdiv(size, count * unit) * unit for count in range(fewest, 4 * fewest + 2) for unit in units}


@functools.cache
def products(work: Work, out_dtype: np.dtype, arch: Arch) -> list[ProductConfig]:
    """Those that fit, best guess first."""
    spec = work.spec
    depth, columns = (spec.in_channels, spec.out_channels)[:: 1 if "y" in work.results else -1]
    depths, widths = (sorted(_even_tiles(n, 128, (32, PANEL) if n > 16 else (16,))) for n in (depth, columns))
    configs = itertools.product((ROWS, 2 * ROWS), depths, widths, (True, False))
    tilings = [Product(work, out_dtype, arch, ProductConfig(*config)) for config in configs]
    return [tiling.config for tiling in sorted(tilings, key=lambda tiling: tiling.cost) if tiling.fits]


@functools.cache
def filter_grads(work: Work, arch: Arch) -> list[FilterGradConfig]:
    sizes = (_even_tiles(channels, 256, (PANEL,)) for channels in (work.spec.in_channels, work.spec.out_channels))
    configs = itertools.product((ROWS, 2 * ROWS), *map(sorted, sizes))
    tilings = [FilterGrad(work, arch, FilterGradConfig(*config)) for config in configs]
    return [tiling.config for tiling in sorted(tilings, key=lambda tiling: tiling.cost) if tiling.fits]
