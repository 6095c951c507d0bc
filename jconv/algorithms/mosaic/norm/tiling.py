"""How a norm is divided among blocks and threads. A tile is as many rows as one load of a block's threads covers."""

import dataclasses
import functools
import itertools
import math

from jconv.algorithms.mosaic.launch import THREADS
from jconv.algorithms.portable.common import cdiv
from jconv.norms import VECTORS, Norm

_WARP = 32
_SECTOR_BYTES = 32  # The least that memory moves.
_VECTORS = (4, 2, 1)  # Mosaic sums no longer ones of float32 across warps.
_REGISTERS = 200  # What a thread may hold in values, of its 255.
_BYTES_IN_FLIGHT = 48 * 1024  # Loads that a multiprocessor must have waiting to keep memory busy, with a margin.
_MOST_DEPTH = 16
_FEW_ELEMENTS = 12  # With more in a thread, a backward pass loses more to its registers than it would to a barrier.


@dataclasses.dataclass(frozen=True)
class Config:
    channels: int  # Of a block.
    vector: int  # Neighbouring channels that a thread loads at once.
    threads: int  # Along a row.
    depth: int  # Tiles that are loaded before any is used.
    blocks: int  # For each multiprocessor.

    @property
    def rows(self) -> int:
        return THREADS // self.threads

    @property
    def elements(self) -> int:
        """A thread's share of a tile."""
        return self.channels // self.threads


@dataclasses.dataclass(frozen=True)
class Tiling:
    """An array is (images, rows, channels). Where nothing tells its images apart, all its rows are one image's."""

    norm: Norm
    config: Config
    cores: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return _shape(self.norm)

    @property
    def steps(self) -> int:
        """Runs of `depth` tiles in an image."""
        return cdiv(self.shape[1], self.config.rows * self.config.depth)

    @property
    def slabs(self) -> int:
        """Runs of a block's channels, in all the images."""
        return self.shape[0] * self.shape[2] // self.config.channels

    @property
    def lanes(self) -> int:
        """The blocks that take turns: with groups at the slabs, and else at each image's steps."""
        blocks = self.cores * self.config.blocks
        return min(blocks, self.slabs) if self.norm.spec.groups else min(max(blocks // self.shape[0], 1), self.steps)

    @property
    def shares_shape(self) -> tuple[int, int, int]:
        return self.shape[0], 1 if self.norm.spec.groups else self.lanes, self.shape[2]


def _shape(norm: Norm) -> tuple[int, int, int]:
    spec = norm.spec
    images = spec.batch if spec.groups or spec.is_modulated else 1
    return images, spec.batch * math.prod(spec.size) // images, spec.channels


def streamed(norm: Norm) -> list[str]:
    """The full arrays that a kernel reads. A residual's gradient needs the residual only for an activation's slope."""
    has_residual = "residual" in norm.given and not (norm.is_backward and norm.activation is None)
    return ["x", *["residual"] * has_residual, *["dy"] * norm.is_backward]


@functools.cache
def ranked(norm: Norm) -> list[Config]:
    """Best guess first: few barriers, wide loads, and enough of them waiting."""
    spec, (_, rows, channels), found = norm.spec, _shape(norm), list[Config]()
    sizes = [norm.dtype(name).itemsize for name in (*streamed(norm), *norm.results[:1])]
    width = channels // spec.groups if spec.groups else channels
    slabs = [n for n in range(width, channels + 1, width) if channels % n == 0]
    for slab, vector, threads in itertools.product(slabs, _VECTORS, (2**n for n in range(8))):
        tile = Config(slab, vector, threads, 1, 1)
        if slab % (vector * threads) or rows < tile.rows:
            continue
        if width > 1 and slab // width > tile.rows:  # A tile's rows serve to pool channels into groups.
            continue
        # A block's slab is read twice, and stays in the L2 cache only if few are read at once.
        for blocks in (2, 1, 4) if spec.groups else (4, 2):
            depth = cdiv(_BYTES_IN_FLIGHT, blocks * THREADS * tile.elements * sum(sizes[:-1]))
            depths = range(min(depth, _MOST_DEPTH, cdiv(rows, tile.rows)), 0, -1)
            configs = (dataclasses.replace(tile, depth=depth, blocks=blocks) for depth in depths)
            found += itertools.islice((each for each in configs if _fits(norm, each, sum(sizes[:-1]))), 1)

    def cost(config: Config) -> tuple[float, ...]:
        is_poor = not streams_well(norm, config)
        if spec.groups:
            is_narrow = config.channels * min(sizes) < 2 * _SECTOR_BYTES
            return is_poor, is_narrow, -config.vector, config.elements, config.channels, -config.blocks
        is_crowded = norm.is_backward and config.elements > _FEW_ELEMENTS
        return is_poor, -config.vector, is_crowded, config.threads > _WARP, config.depth == 1, -config.blocks

    return sorted(found, key=cost)


def streams_well(norm: Norm, config: Config) -> bool:
    """Whether its loads and stores are of whole sectors, and enough of them wait at once."""
    *loaded, stored = (norm.dtype(name).itemsize for name in (*streamed(norm), *norm.results[:1]))
    waiting = config.blocks * THREADS * config.depth * config.elements * sum(loaded)
    is_shallow = 2 * waiting < _BYTES_IN_FLIGHT and config.rows * config.depth < _shape(norm)[1]
    return config.threads * config.vector * min(*loaded, stored) >= _SECTOR_BYTES and not is_shallow


def _fits(norm: Norm, config: Config, loaded_bytes: int) -> bool:
    """Whether a thread's registers hold its vectors and sums, the tile that it works on, and those that wait."""
    vectors = sum(name in norm.given for name in VECTORS) * (1 + norm.is_backward)
    working = 2 + norm.is_backward + (3 + norm.is_backward) * bool(norm.spec.groups)
    registers = config.elements * (vectors + working + config.depth * loaded_bytes / 4)
    return registers <= min(_REGISTERS, 2**16 // (THREADS * config.blocks) - 32)


def why_none(norm: Norm) -> str:
    _, rows, channels = _shape(norm)
    return (
        f"no tile suits {rows} rows of {channels} channels: too few of the channels divide among a block's threads "
        "for the rest to fit their registers, or there are fewer rows than a tile has"
    )
