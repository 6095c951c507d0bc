"""The tiles of the two kernels, and what they take of a multiprocessor. Every block lasts as long as its kernel."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from jconv.algorithms.mosaic.arch import Arch
from jconv.algorithms.mosaic.launch import THREADS
from jconv.algorithms.portable.common import cdiv
from jconv.work import BESIDE_X, CHANNELS_OF, ROLE_OF, Work

ROWS = 64  # Of one tensor-core instruction.
PANEL = 64  # The most columns that one swizzled copy takes.
CONSUMERS = 2  # The warpgroups of a product's block that compute. Each fills the other's waits.
FILTER_GRAD_BLOCKS = 2  # On a multiprocessor, for the same reason.
_MOST_STAGES = 8
_SMEM_PER_BLOCK = 4096  # The driver's, the barriers, and the scratch of a sum across warps.
_TILE_REGISTERS = 192  # Of a thread's. The rest are for addresses, and a panel on its way through the steps.


def sources(work: Work, side: str) -> tuple[str, ...]:
    """The arrays that the steps make an operand of: `h` on the side of "x", and `dz` on that of "dy"."""
    others = BESIDE_X if side == "x" else ("gate", "y")
    return side, *(name for name in others if name in work.operands)


def has_steps(work: Work, side: str) -> bool:
    return work.has_prologue if side == "x" else len(sources(work, side)) > 1


def sizes(work: Work) -> tuple[int, int, int]:
    """Rows, input channels and output channels."""
    spec = work.spec
    return spec.batch * math.prod(spec.size), spec.in_channels, spec.out_channels


def _panel(width: int, itemsize: int = 2) -> int:
    return math.gcd(width, 2 * PANEL // itemsize)


def stages(smem_bytes: int, stage_bytes: int) -> int:
    return min((smem_bytes - _SMEM_PER_BLOCK) // stage_bytes, _MOST_STAGES)


@dataclasses.dataclass(frozen=True)
class ProductConfig:
    rows: int  # Of each consumer.
    depth: int  # Summed channels in a stage of the pipeline.
    columns: int
    keeps_filter: bool  # In shared memory. Otherwise it streams with the rows.
    buffers: int  # Panels of each result that may be on their way out.
    slots: int  # Panels of each array that the epilogue reads, that may be on their way in.
    is_joint: bool = False  # An input gradient sums the filter's too.
    writes_operands: bool = False  # It writes the filter gradient's operands instead, where steps make them.


@dataclasses.dataclass(frozen=True)
class Product:
    """The forward pass or the input gradient: (rows, depth) times (depth, columns)."""

    work: Work
    out_dtype: np.dtype
    arch: Arch
    config: ProductConfig

    producer_registers = 24
    consumer_registers = 240

    @property
    def tables(self) -> tuple[str, ...]:
        """What it reads beside the rows and the steps' vectors."""
        return "w", *("excitation",) * ("excitation" in self.work.operands)

    @property
    def images(self) -> int:
        """The most whose excitations one consumer's rows need."""
        positions, rows = math.prod(self.work.spec.size), self.config.rows
        return cdiv(positions - math.gcd(positions, rows) + rows, positions) * ("excitation" in self.tables)

    @property
    def is_forward(self) -> bool:
        return "y" in self.work.results

    @functools.cached_property
    def shape(self) -> tuple[int, int, int]:
        rows, inputs, outputs = sizes(self.work)
        return (rows, inputs, outputs) if self.is_forward else (rows, outputs, inputs)

    @functools.cached_property
    def counts(self) -> tuple[int, ...]:
        """Of a block's tiles, along each axis of `shape`."""
        return tuple(map(cdiv, self.shape, (CONSUMERS * self.config.rows, self.config.depth, self.config.columns)))

    @property
    def lanes(self) -> int:
        """The blocks that take turns at the rows of one tile of columns."""
        return min(max(self.arch.cores // self.counts[2], 1), self.counts[0])

    @property
    def left_panel(self) -> int:
        return _panel(self.config.depth, self.itemsize)

    @property
    def itemsize(self) -> int:
        return self.work.spec.compute_dtype.itemsize

    @property
    def parts(self) -> int:
        """The products of a stage, each of which has its own part of the filter."""
        return self.config.depth // self.left_panel

    @property
    def left_rows(self) -> int:
        """That a stage holds for each consumer."""
        return self.config.rows

    @property
    def out_panel(self) -> int:
        return _panel(self.config.columns, max(self.dtype(name).itemsize for name in ("y", *self.arrays.tiles)))

    @property
    def filter_is_transposed(self) -> bool:
        """The filter is copied as it lies, so in the forward pass its runs go along the columns."""
        return not self.is_forward

    @property
    def filter_panel(self) -> int:
        return self.left_panel if self.filter_is_transposed else min(self.left_panel, _panel(self.config.columns))

    @property
    def has_prologue(self) -> bool:
        return has_steps(self.work, self.arrays.lefts[0])

    def dtype(self, name: str) -> np.dtype:
        """Of an array that the epilogue reads or writes."""
        return self.out_dtype if name in ("y", "dx") else self.work.dtype(name)

    @functools.cached_property
    def arrays(self) -> "Arrays":
        return arrays(self.work, self.config.is_joint, self.config.writes_operands)

    @property
    def joint_shape(self) -> tuple[int, int]:
        """A block's part of `dw`, as (columns, depth) and padded: the tensor cores want whole `ROWS` along one axis."""
        columns, depth = self.config.columns, self.counts[1] * self.config.depth
        return min((cdiv(columns, ROWS) * ROWS, depth), (columns, cdiv(depth, ROWS) * ROWS), key=math.prod)

    @property
    def joint_is_transposed(self) -> bool:
        return self.joint_shape[0] % ROWS != 0

    @property
    def joint_accumulator(self) -> tuple[int, int]:
        columns, depth = self.joint_shape
        return (depth, columns) if self.joint_is_transposed else (columns, depth)

    @functools.cached_property
    def stages(self) -> int:
        config, (lefts, entered, tiles, outputs, _) = self.config, self.arrays
        filter_bytes = self.itemsize * self.parts * self.left_panel * config.columns
        each_in, each_out = (sum(self.dtype(name).itemsize for name in names) for names in (tiles, outputs))
        each_row = config.buffers * (self.out_panel * each_out + 2 * self.left_panel * len(entered))
        each_row += config.slots * self.out_panel * each_in + 2 * sum(self.joint_shape) * config.is_joint
        fixed = CONSUMERS * config.rows * each_row + config.keeps_filter * self.counts[1] * filter_bytes
        stage = self.itemsize * CONSUMERS * self.left_rows * config.depth * len(lefts)
        return stages(self.arch.smem_bytes - fixed, stage + (not config.keeps_filter) * filter_bytes)

    @property
    def registers(self) -> int:
        """Of a thread, for its tiles. Twice the rows take twice the panel through the steps."""
        config = self.config
        cells = config.rows * (config.columns + config.depth // 2) + (config.rows - ROWS) * self.out_panel
        cells += len(self.arrays.totals) * ROWS * config.columns // 2
        return (cells + (math.prod(self.joint_shape) if config.is_joint else 0)) // THREADS

    @property
    def fits(self) -> bool:
        if self.config.is_joint and (min(self.left_panel, self.out_panel) < 32 or self.joint_accumulator[1] > 256):
            return False
        return self.registers <= _TILE_REGISTERS and self.stages >= 2


class Arrays(NamedTuple):
    """What a product reads and writes, by name."""

    lefts: tuple[str, ...]  # What the steps make the left operand of.
    entered: tuple[str, ...]  # That operand, if it is written.
    tiles: tuple[str, ...]  # What the epilogue reads.
    outputs: tuple[str, ...]  # What it writes.
    totals: tuple[str, ...]  # What it sums over the rows.


@functools.cache
def arrays(work: Work, is_joint: bool, writes_operands: bool) -> Arrays:
    among = lambda names, *wanted: tuple(name for name in wanted if name in names)
    totals = tuple(name for name in work.results if name in CHANNELS_OF and name != "dbias")
    if "y" in work.results:
        outputs = among(work.results, "y", "z", "u")
        return Arrays(sources(work, "x"), among(work.results, "h"), among(work.operands, "residual"), outputs, totals)
    written = lambda side, name: (name,) * (writes_operands and has_steps(work, side) and name not in work.operands)
    tiles = sources(work, "x") if work.has_prologue or is_joint else ()
    tiles += ("h",) * work.slope_shows_in_h + among(work.operands, "dh")
    outputs = tuple(name for name in work.results if ROLE_OF.get(name) == "x") or ("dx",)
    return Arrays(sources(work, "dy"), written("dy", "dz"), tiles, outputs + written("x", "h"), totals)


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
        return sizes(self.work)

    @functools.cached_property
    def counts(self) -> tuple[int, ...]:
        return tuple(map(cdiv, self.shape, (self.config.rows, self.config.inputs, self.config.outputs)))

    @functools.cached_property
    def widths(self) -> dict[str, int]:
        """Of each array that streams in."""
        sides = {"x": self.config.inputs, "dy": self.config.outputs}
        return {name: width for side, width in sides.items() for name in sources(self.work, side)}

    @property
    def lanes(self) -> int:
        """The blocks that take turns at the rows of one tile of the filter. Each writes its share of the sum."""
        return min(max(self.arch.cores * FILTER_GRAD_BLOCKS // math.prod(self.counts[1:]), 1), self.counts[0])

    @functools.cached_property
    def stages(self) -> int:
        return stages(self.arch.smem_bytes // FILTER_GRAD_BLOCKS, 2 * self.config.rows * sum(self.widths.values()))

    @property
    def fits(self) -> bool:
        config = self.config
        return self.stages >= 2 and config.inputs * config.outputs + config.rows * PANEL <= THREADS * _TILE_REGISTERS
