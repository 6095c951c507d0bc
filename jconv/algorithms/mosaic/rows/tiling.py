"""How a depthwise layer is cut into blocks, and which products each block computes.

A block *owns* a piece of one activation, `x` or `y`, and reads the piece of the other that touches it, the *halo*.
A *link* is a halo position, an owned position and the tap that joins them. Every pass is a sum over links:

    forward          owns y    owned += halo * tap
    input gradient   owns x    owned += halo * tap
    filter gradient  either    tap   += halo * owned

Stride, dilation, padding, `flip` and the multiplier only change the list of links. In particular a strided input
gradient lists just the products that exist, which is the split by output phase.
"""

import dataclasses
import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from jconv.algorithms.mosaic.launch import THREADS
from jconv.algorithms.mosaic.rows.task import Task
from jconv.algorithms.portable.common import cdiv

Index = tuple[int, ...]

OUT_STAGES = 2  # Steps whose output is in flight.


@dataclasses.dataclass(frozen=True)
class Config:
    """A block's share of the work. Spatial sizes count positions of `y`."""

    images: int  # One value in the kernel is (images, channels), spread over the block's threads.
    channels: int
    rows: int  # Along the first spatial axis, per step.
    tile: tuple[int, ...]  # Along the other spatial axes.
    chunks: int = 1  # Blocks that share the first spatial axis.
    repeats: int = 1  # Groups of images that one block takes in turn; at most as many as there are.
    stages: int = 4  # Steps whose input is in flight; with plain loads, always one.
    phased: bool = False  # Whether a block takes only every `dilation`-th row, which undoes the dilation.


class Link(NamedTuple):
    halo: int
    owned: int
    tap: int


@dataclasses.dataclass(frozen=True)
class Axis:
    """One spatial axis as a sequence of pieces: a step's rows, or a block's tile."""

    pieces: int
    owned: int  # Owned positions in a piece.
    halo: int  # Halo positions read for a piece,
    start: int  # from this one on for the first piece,
    advance: int  # and so many further for each next.
    links: tuple[Link, ...]  # Relative to the piece.
    carry: int = 0  # Owned positions past the piece that its links reach already.
    warm_up: int = 0  # Steps before a piece that reach into it.
    pitch: int = 1  # The distance in memory between neighbouring positions.


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Everything about a kernel that follows from its task and config."""

    task: Task
    config: Config

    @functools.cached_property
    def axes(self) -> tuple[Axis, ...]:
        task, config = self.task, self.config
        lines = [_Line.of(task, i) for i in range(task.spec.rank)]
        axes = _streamed(lines[0], config.rows, config.phased), *map(_tiled, lines[1:], config.tile)
        return tuple(map(_with_bounds, lines, axes))

    @functools.cached_property
    def stream(self) -> Axis:
        return self.axes[0]

    @functools.cached_property
    def width(self) -> int:
        """Registers that one value takes in each thread."""
        return self.config.images * self.config.channels // THREADS

    @property
    def vector(self) -> int:
        """How many of them are neighbours in memory, to be moved by one instruction."""
        return math.gcd(self.width, 4)

    @property
    def chunk_steps(self) -> int:
        return cdiv(self.stream.pieces, self.config.chunks)

    @functools.cached_property
    def schedule(self) -> tuple[range, range, range]:
        """A chunk's steps: those that only take in owned rows, those that multiply, and those that only write.

        Step `n` completes piece `n`. The first and last kind are steps whose halo rows are all padding.
        """
        stream, line = self.stream, _Line.of(self.task, 0)
        first, last = -stream.warm_up, self.chunk_steps
        begin, end = first, last
        if self.config.chunks == 1:
            jump, span = stream.advance * stream.pitch, stream.halo * stream.pitch
            begin = min(max((-stream.start - span) // jump + 1, first), last)
            end = min(max(cdiv(line.halo_size - stream.start, jump), begin), last)
        head = range(first if self.task.filter_grad else min(begin, 0), begin)
        return head, range(begin, end), range(end, last if self.task.convolves else end)

    @property
    def steps(self) -> range:
        head, _, tail = self.schedule
        return range(head.start, tail.stop)

    @property
    def duration(self) -> int:
        """A block's steps, over all its groups of images."""
        return self.config.repeats * len(self.steps)

    @functools.cached_property
    def grid(self) -> tuple[int, ...]:
        """(image groups, chunks, phases, *tiles, channel blocks). The last runs fastest, for the sake of the cache."""
        spec, config = self.task.spec, self.config
        return (
            cdiv(spec.batch, config.images * config.repeats),
            cdiv(self.stream.pieces, self.chunk_steps),
            self.stream.pitch,
            *(axis.pieces for axis in self.axes[1:]),
            cdiv(spec.in_channels, config.channels),
        )

    @functools.cached_property
    def halo_box(self) -> tuple[int, ...]:
        return tuple(axis.halo for axis in self.axes)

    @functools.cached_property
    def owned_box(self) -> tuple[int, ...]:
        return tuple(axis.owned for axis in self.axes)

    @functools.cached_property
    def halo_values(self) -> int:
        """That a step brings in. The copy engine moves the whole box, and plain loads only what has a link."""
        linked = (len({link.halo for link in axis.links}) for axis in self.axes)
        return math.prod(linked if self.task.plain else self.halo_box) * self.task.halo_multiplier

    @functools.cached_property
    def owned_values(self) -> int:
        return math.prod(self.owned_box) * self.task.owned_multiplier

    @functools.cached_property
    def products(self) -> int:
        """The number of links in a step."""
        return math.prod(len(axis.links) for axis in self.axes) * self.task.spec.multiplier

    def owned_indices(self, rows: range) -> list[Index]:
        rest = list(np.ndindex(*self.owned_box[1:], self.task.owned_multiplier))
        return [(row, *index) for row in rows for index in rest]

    def padded(self, rows: int) -> int:
        """Rounds up the rows of a table, such as the filter's taps, so that it divides among a block's threads."""
        multiple = THREADS // math.gcd(THREADS, self.config.channels)
        return cdiv(rows, multiple) * multiple

    @property
    def shares_shape(self) -> tuple[int, int, int]:
        """The blocks' float32 shares of the sums over positions: (blocks per channel, rows or images, channels)."""
        channels = self.grid[-1] * self.config.channels * self.task.spec.multiplier
        rows = self.config.repeats * self.config.images if self.task.pools else self.padded(self.task.sum_rows)
        return math.prod(self.grid[:-1]), rows, channels

    def ring_shape(self, stages: int, box: tuple[int, ...], multiplier: int) -> tuple[int, ...]:
        """(stages, copies, images, *box, channels). Rows that are apart in memory take a copy each."""
        rows = (box[0], self.config.images, 1) if self.stream.pitch > 1 else (1, self.config.images, box[0])
        return stages, *rows, *box[1:], self.config.channels * multiplier

    def links(self) -> dict[Index, list[tuple[Index, Index]]]:
        """One step's links, as {halo: [(owned, tap)]}. Each index ends with the multiplier's, and taps are flat."""
        task = self.task
        by_halo: dict[Index, list[tuple[Index, Index]]] = {}
        every_link = itertools.product(*(axis.links for axis in self.axes))
        for spatial, m in itertools.product(every_link, range(task.spec.multiplier)):
            halo, owned, tap = zip(*spatial)
            link = ((*owned, m % task.owned_multiplier), (int(np.ravel_multi_index(tap, task.spec.taps)), m))
            by_halo.setdefault((*halo, m % task.halo_multiplier), []).append(link)
        return dict(sorted(by_halo.items()))


class _Line(NamedTuple):
    """One spatial axis of a task."""

    owns_y: bool
    owned_size: int
    halo_size: int
    taps: int
    stride: int
    dilation: int
    low: int
    flip: bool

    @classmethod
    def of(cls, task: Task, axis: int) -> "_Line":
        spec = task.spec
        return cls(
            task.owns == "y",
            task.sizes[task.owns][axis],
            task.sizes[task.reads][axis],
            spec.taps[axis],
            spec.stride[axis],
            spec.dilation[axis],
            spec.padding[axis][0],
            spec.flip,
        )

    def piece(self, outputs: int) -> tuple[int, int]:
        """The owned and halo positions that go with so many positions of `y`."""
        return (outputs, outputs * self.stride) if self.owns_y else (outputs * self.stride, outputs)

    def links(self, owned: int) -> list[Link]:
        """All links of the first `owned` positions, from `input = output * stride - low + tap * dilation`."""
        links = []
        for position, t in itertools.product(range(owned), range(self.taps)):
            offset = t * self.dilation - self.low
            halo, rest = (position * self.stride + offset, 0) if self.owns_y else divmod(position - offset, self.stride)
            if not rest:
                links.append(Link(halo, position, self.taps - 1 - t if self.flip else t))
        return links


@functools.lru_cache(4096)
def _tiled(line: _Line, outputs: int) -> Axis:
    """Pieces that each read their whole halo. A piece that is the whole axis leaves out its products with padding."""
    owned, advance = line.piece(outputs)
    whole = owned >= line.owned_size
    owned = min(owned, line.owned_size)
    links = [link for link in line.links(owned) if not whole or 0 <= link.halo < line.halo_size]
    halos = [link.halo for link in links] or [0]
    start = min(halos)
    return Axis(cdiv(line.owned_size, owned), owned, max(halos) + 1 - start, start, advance, _from(start, links))


@functools.lru_cache(4096)
def _streamed(line: _Line, outputs: int, phased: bool) -> Axis:
    """Pieces that read each halo row once: a step takes the last rows that its piece needs, and carries the rest."""
    if phased:
        undilated = line._replace(owned_size=cdiv(line.owned_size, line.dilation), dilation=1, low=0)
        axis, origin = _carrying(undilated, outputs), -line.low if line.owns_y else line.low
        return dataclasses.replace(axis, start=origin + axis.start * line.dilation, pitch=line.dilation)
    return _tiled(line, outputs) if line.piece(outputs)[0] >= line.owned_size else _carrying(line, outputs)


def _carrying(line: _Line, outputs: int) -> Axis:
    owned, advance = line.piece(outputs)
    halos = [link.halo for link in line.links(owned)]
    start, warm_up = max(halos) + 1 - advance, (max(halos) - min(halos)) // advance
    links = [link for link in line.links(owned * (warm_up + 1)) if start <= link.halo < start + advance]
    carry = max(max(link.owned for link in links) + 1 - owned, 0)
    return Axis(cdiv(line.owned_size, owned), owned, advance, start, advance, _from(start, links), carry, warm_up)


def _with_bounds(line: _Line, axis: Axis) -> Axis:
    """Mosaic drops an axis on which the array and the box both have length 1, and with it the zeros outside."""
    dropped = line.halo_size == axis.halo == 1 and axis.pieces > 1
    return dataclasses.replace(axis, halo=2) if dropped else axis


def _from(start: int, links: list[Link]) -> tuple[Link, ...]:
    return tuple(link._replace(halo=link.halo - start) for link in links)
