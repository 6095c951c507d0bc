"""How boxes cover a layer, and what the two kernels' tiles take of a multiprocessor.

The rows of a product are a box of output positions: (images, *cells), each a power of two. At one tap, the left operand
is the same box of the input, moved by that tap, and the copy engine's zeros are the padding. In shared memory the first
spatial axis lies outermost. So a move along it is a whole number of rows, and its taps can share one taller box.

A strided input gradient falls into phases: along an axis, the inputs with one value of `i % stride` all meet the same
taps. There a box counts whole strides, and is computed once for each phase, from that phase's taps alone.
"""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from jconv.algorithms.mosaic import launch
from jconv.algorithms.mosaic.arch import Arch
from jconv.algorithms.mosaic.pointwise import tiling as pointwise
from jconv.algorithms.mosaic.pointwise.tiling import CONSUMERS, FILTER_GRAD_BLOCKS, PANEL, Arrays
from jconv.algorithms.mosaic.windows import cells
from jconv.algorithms.portable.common import cdiv
from jconv.quantized_work import QuantizedWork
from jconv.spec import ConvSpec
from jconv.work import BEFORE, Work

_ROWS_OF_A_SWIZZLE = 8
_LEAST_SWIZZLE = 32  # In bytes.
_SECTOR_BYTES = 32  # Of the cache. A copy whose runs start within one takes half as long again.
_MOST_SUMS = 5  # Tiles of the filter gradient, at 32 registers each.


def of_product(work: Work) -> Work:
    """The product kernel's share: all but the filter gradient, and the steps on its left operand."""
    without = lambda names, *dropped: tuple(name for name in names if name not in dropped)
    if "y" in work.results:
        return work.replace(operands=without(work.operands, *BEFORE), input_activation=None)
    operands = without(work.operands, "gate", "y", "dsum", "dsquares")
    return work.replace(operands=operands, results=without(work.results, "dw", "dbias"), activation=None)


def as_forward(work: Work) -> ConvSpec:
    """The layer of a work's first pass. An input gradient of stride 1 is a forward pass with the filter reversed.

    That of a strided one has an output for each whole stride, and a tap for each cell of `dy` that any phase reads.
    """
    spec = work.spec
    if work.passes[0] != "input_grad":
        return cells.layer(spec)
    turned = spec.replace(size=spec.out_size, in_channels=spec.out_channels, out_channels=spec.in_channels)
    if not has_phases(work):
        padding = tuple((reach - 1 - low, reach - 1 - high) for reach, (low, high) in zip(spec.reach, spec.padding))
        return turned.replace(padding=padding, flip=not spec.flip)
    backs, counts, ones = [back for back, _ in _meetings(spec)], map(cdiv, spec.size, spec.stride), (1,) * spec.rank
    padding = tuple((int(back[-1]), q - int(back[0]) - n) for back, q, n in zip(backs, counts, spec.out_size))
    taps = tuple(int(back[-1] - back[0]) + 1 for back in backs)
    return turned.replace(taps=taps, stride=ones, dilation=ones, padding=padding, flip=False)


def has_phases(work: Work) -> bool:
    return work.passes[0] == "input_grad" and max(work.spec.stride) > 1


def _meetings(spec: ConvSpec) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each axis and tap: how many cells back it reads `dy`, and the phase that it adds to."""
    axes = zip(spec.taps, spec.dilation, spec.padding, spec.stride)
    return [np.divmod(np.arange(taps) * dilation - low, stride) for taps, dilation, (low, _), stride in axes]


def folded_size(layer: ConvSpec) -> tuple[int, ...]:
    """The input's size in whole strides, which `boxes.folded` makes its cells.

    Mosaic ignores the index along an axis of one cell, and would give that cell for the zeros beside it.
    """
    strays = [low != 0 or k > 1 or n > 1 for (low, _), k, n in zip(layer.padding, layer.taps, layer.out_size)]
    return tuple(max(cdiv(n, stride), 1 + does) * stride for n, stride, does in zip(layer.size, layer.stride, strays))


@dataclasses.dataclass(frozen=True)
class Cover:
    """A forward pass in boxes, tiles of `columns` outputs, and steps of `depth` inputs at `shared` taps."""

    layer: ConvSpec
    box: tuple[int, ...]
    shared: int
    depth: int
    columns: int

    @functools.cached_property
    def extent(self) -> tuple[int, ...]:
        return self.layer.batch, *self.layer.out_size

    @property
    def phases(self) -> tuple[int, ...]:
        """Of the result, along each axis."""
        return (1,) * self.layer.rank

    @property
    def written(self) -> tuple[int, ...]:
        """The result's images and size."""
        return self.extent

    @functools.cached_property
    def boxes(self) -> tuple[int, ...]:
        """How many along each axis."""
        return tuple(map(cdiv, self.extent, self.box))

    @property
    def is_written_in_place(self) -> bool:
        """Whether the result lies as the copy engine writes it. Otherwise XLA copies it."""
        return self.layer.out_channels % self.alignment == 0

    @property
    def stored(self) -> tuple[int, ...]:
        """The result's shape as the copy engine writes it. Past a phase's channels lie the next's, so nothing clips."""
        if max(self.phases) == 1:
            return *self.extent, cdiv(self.layer.out_channels, self.alignment) * self.alignment
        return *(n * phases for n, phases in zip(self.extent, (1, *self.phases))), self.tiles * self.columns

    @property
    def is_ragged(self) -> bool:
        """Whether a box may reach past the last output of an image."""
        return any(n % side for n, side in zip(self.extent[1:], self.box[1:]))

    @functools.cached_property
    def halo(self) -> tuple[int, ...]:
        """The box that the shared taps read."""
        images, first, *rest = self.box
        return images, first + (self.shared - 1) * self.layer.dilation[0], *rest

    @property
    def shift(self) -> int:
        """The rows of the halo from one shared tap to the next."""
        return self.layer.dilation[0] * math.prod(self.box) // self.box[1]

    @property
    def fits(self) -> bool:
        is_whole = self.shift % _ROWS_OF_A_SWIZZLE == 0 and self.layer.stride[0] == 1
        return self.shared == 1 or (is_whole and self.halo[1] <= launch.BOX_LIMIT)

    @functools.cached_property
    def pitch(self) -> int:
        """The outputs of a tile. Whole groups sum over fewer inputs, but take one of a copy's five axes."""
        outputs, unit = self.layer.out_channels, math.lcm(self.layer.multiplier, self.alignment)
        whole = [n for n in range(unit, min(self.columns + 1, outputs), unit) if outputs % n == 0]
        has_an_axis = self.layer.rank < 3 and max(self.phases) == 1
        return whole[-1] if whole and 2 * whole[-1] > self.columns and has_an_axis else self.columns

    @property
    def clips(self) -> bool:
        """Whether a copy of a tile's outputs stops short of its columns."""
        return self.pitch < self.columns

    def first_output(self, tile: Any) -> Any:
        """That of a tile's first column."""
        return tile * self.pitch

    @property
    def tiles(self) -> int:
        return cdiv(self.layer.out_channels, self.pitch)

    @property
    def inputs(self) -> int:
        """Of a group."""
        return self.layer.in_channels // self.layer.groups

    @property
    def alignment(self) -> int:
        """Of a copy's first channel, and of its strides."""
        return launch.STRIDE_BYTES // self.layer.compute_dtype.itemsize

    @property
    def sector(self) -> int:
        return _SECTOR_BYTES // self.layer.compute_dtype.itemsize

    @property
    def aligned_inputs(self) -> int:
        return cdiv(self.layer.in_channels, self.alignment) * self.alignment

    def first_input(self, tile: Any) -> Any:
        """A tile of outputs sums over the inputs of the groups that it touches, which start here."""
        if self.layer.groups == 1:
            return 0 * tile
        return tile * self.pitch // self.layer.multiplier * self.inputs // self.input_unit * self.input_unit

    @functools.cached_property
    def input_unit(self) -> int:
        """Tiles start at a whole sector, unless that takes another step."""
        return min(self.sector, self.alignment, key=self._span)

    @functools.cached_property
    def span(self) -> int:
        """The inputs that each tile sums over, in whole steps. The filter has zeros for those of other groups."""
        return self._span(self.alignment)

    def _span(self, unit: int) -> int:
        starts, width = np.arange(self.tiles) * self.pitch, self.layer.multiplier
        ends = ((np.minimum(starts + self.pitch, self.layer.out_channels) - 1) // width + 1) * self.inputs
        return cdiv(int((ends - starts // width * self.inputs // unit * unit).max()), self.depth) * self.depth

    @property
    def covered(self) -> int:
        """The inputs that any tile reads, which may be more than there are."""
        return self.first_input(self.tiles - 1) + self.span

    @functools.cached_property
    def steps(self) -> tuple[int, ...]:
        """How many along each axis of the taps, and along the inputs."""
        first, *rest = self.layer.taps
        return first // self.shared, *rest, self.span // self.depth

    @property
    def filter_shape(self) -> tuple[int, int, int]:
        return math.prod(self.steps[:-1]) * self.shared, self.span, self.tiles * self.columns

    @property
    def mixes_groups(self) -> bool:
        """Whether the filter's zeros meet the inputs of other groups."""
        is_aligned = self.layer.multiplier % self.pitch == 0 and self.inputs % self.depth == 0
        return self.layer.groups > 1 and not is_aligned and not self.layer.is_integer


@dataclasses.dataclass(frozen=True)
class PhasedCover(Cover):
    """The input gradient of `strided`. Its steps take that layer's taps, in the order of their phases."""

    strided: ConvSpec

    @property
    def phases(self) -> tuple[int, ...]:
        return self.strided.stride

    @property
    def written(self) -> tuple[int, ...]:
        return self.strided.batch, *self.strided.size

    @functools.cached_property
    def steps(self) -> tuple[int, ...]:
        return math.prod(self.strided.taps), self.span // self.depth

    @property
    def is_written_in_place(self) -> bool:
        sizes = zip((*self.strided.size, self.layer.out_channels), (*self.phases, self.columns))
        return self.layer.rank < 3 and not any(size % unit for size, unit in sizes)

    def schedule(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The filter's taps in their order, the tap of `layer` that each is, and the step that starts each phase."""
        spec, (backs, phases) = self.strided, zip(*_meetings(self.strided))
        phase = np.ravel_multi_index(np.ix_(*phases), spec.stride).ravel()
        order = np.argsort(phase, kind="stable")
        taps = np.stack([back[-1] - back[i] for back, i in zip(backs, np.unravel_index(order, spec.taps))], 1)
        starts = np.searchsorted(phase[order], np.arange(math.prod(spec.stride) + 1)) * self.steps[-1]
        return len(order) - 1 - order if spec.flip else order, taps.astype(np.int32), starts.astype(np.int32)


class ReadCover(Cover):
    """That of a filter gradient, which only reads its outputs. A tile may then start early, at a whole sector."""

    @property
    def clips(self) -> bool:
        return False

    def first_output(self, tile: Any) -> Any:
        return tile * self.pitch // self.sector * self.sector


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProductConfig(pointwise.ProductConfig):
    box: tuple[int, ...]  # Of each consumer's rows.
    shared: int  # Taps in a stage: all those of the first axis, or one.


@dataclasses.dataclass(frozen=True)
class Product(pointwise.Product):
    """The forward pass or the input gradient. A stage is one panel deep, and has had its prologue already."""

    config: ProductConfig

    producer_registers = 40  # A box has more coordinates than a run of rows.
    consumer_registers = 232

    @functools.cached_property
    def cover(self) -> Cover:
        fields = as_forward(self.work), self.config.box, self.config.shared, self.config.depth, self.config.columns
        return PhasedCover(*fields, self.work.spec) if has_phases(self.work) else Cover(*fields)

    @property
    def tables(self) -> tuple[str, ...]:
        return "w", *("taps", "starts") * has_phases(self.work), *("table",) * self.is_quantized

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.work, QuantizedWork)

    @property
    def out_panel(self) -> int:
        """A copy would take twice as many bytes, but the steps' vectors would not fit the registers."""
        return min(super().out_panel, PANEL)

    @functools.cached_property
    def shape(self) -> tuple[int, int, int]:
        cover = self.cover
        return math.prod(cover.extent), math.prod(cover.filter_shape[:2]), cover.filter_shape[2]

    @functools.cached_property
    def counts(self) -> tuple[int, ...]:
        return cdiv(math.prod(self.cover.boxes), CONSUMERS), math.prod(self.cover.steps), self.cover.tiles

    @property
    def parts(self) -> int:
        return self.config.shared

    @property
    def left_rows(self) -> int:
        return math.prod(self.cover.halo)

    @property
    def filter_is_transposed(self) -> bool:
        """Only halves may lie along the columns, and only with the swizzle of the left operand."""
        return not self.is_forward or self.itemsize == 1 or self.config.columns % self.config.depth != 0

    @property
    def adds_zeros(self) -> bool:
        """Whether its filter has zeros that the layer's lacks, which would spread an infinity or a NaN."""
        return self.cover.mixes_groups or (self.is_forward and cells.has_zero_taps(self.work.spec))

    @functools.cached_property
    def arrays(self) -> Arrays:
        """The sum of the bare products, `total`, shows whether any of them was not finite."""
        names = pointwise.arrays(self.work, False, self.config.writes_operands)
        return names._replace(totals=names.totals + ("total",) * self.adds_zeros)

    @property
    def bare(self) -> "Product":
        """The same sums in float32, without the steps."""
        config = dataclasses.replace(self.config, buffers=1, writes_operands=False)
        return Product(self.work.bare, np.dtype("float32"), self.arch, config)

    @property
    def left_channels(self) -> int:
        """A stride lays cells side by side, and past one's last channel a step must find zeros, not the next cell."""
        cover = self.cover
        return cover.covered if max(cover.layer.stride) > 1 and cover.layer.groups == 1 else cover.aligned_inputs

    @property
    def registers(self) -> int:
        """The left operand does not pass through them. A quantized layer's residual is widened there."""
        widened = self.out_panel * len(self.arrays.tiles) * self.is_quantized
        return super().registers + self.config.rows * (widened - self.config.depth // 2) // launch.THREADS

    @property
    def fits(self) -> bool:
        if any(self.out_panel * self.dtype(name).itemsize < _LEAST_SWIZZLE for name in ("y", *self.arrays.tiles)):
            return False
        return self.cover.fits and super().fits and (not self.adds_zeros or self.bare.stages >= 2)


@dataclasses.dataclass(frozen=True)
class FilterGradConfig:
    box: tuple[int, ...]  # In a stage of the pipeline.
    shared: int


@dataclasses.dataclass(frozen=True)
class FilterGrad:
    """A block owns one step of one tile of the forward pass's filter."""

    spec: ConvSpec
    arch: Arch
    config: FilterGradConfig

    @functools.cached_property
    def cover(self) -> Cover:
        return ReadCover(cells.layer(self.spec), self.config.box, self.config.shared, PANEL, PANEL)

    @property
    def owners(self) -> int:
        return math.prod(self.cover.steps) * self.cover.tiles

    @property
    def lanes(self) -> int:
        """The blocks that take turns at the boxes of one part of the filter. Each writes its share of the sum."""
        return min(max(self.arch.cores * FILTER_GRAD_BLOCKS // self.owners, 1), math.prod(self.cover.boxes))

    @property
    def stage_rows(self) -> int:
        return math.prod(self.cover.halo) + math.prod(self.cover.box)

    @property
    def stages(self) -> int:
        return pointwise.stages(self.arch.smem_bytes // FILTER_GRAD_BLOCKS, 2 * PANEL * self.stage_rows)

    @property
    def fits(self) -> bool:
        return self.cover.fits and self.stages >= 2 and self.config.shared <= _MOST_SUMS
