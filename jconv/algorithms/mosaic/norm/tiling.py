"""How a norm is divided among blocks and threads. A tile is as many rows as one load of a block's threads covers."""

import dataclasses
import math

from jconv.algorithms.mosaic.arch import Arch
from jconv.algorithms.mosaic.launch import THREADS
from jconv.algorithms.portable.common import cdiv
from jconv.norms import VECTORS, Norm
from jconv.squeezes import SUMS, Squeeze

LINE_BYTES = 128  # Of the caches.
_SHARE_ROWS = 256  # A squeeze's block takes so many: its share is then small beside them, and the last block ends soon.


@dataclasses.dataclass(frozen=True)
class Config:
    channels: int  # Of a block.
    vector: int  # Neighbouring channels that a thread loads at once.
    threads: int  # Along a row.
    depth: int  # Tiles in a step, which are loaded before any is used.
    blocks: int  # That a multiprocessor is meant to hold.
    cluster: int = 1  # With groups: the blocks that divide an image's rows.
    keeps: bool = False  # With groups: a block's rows wait in shared memory between their sums and their use.

    @property
    def rows(self) -> int:
        return THREADS // self.threads

    @property
    def step_rows(self) -> int:
        return self.rows * self.depth

    @property
    def elements(self) -> int:
        """A thread's share of a tile."""
        return self.channels // self.threads


@dataclasses.dataclass(frozen=True)
class Tiling:
    norm: Norm
    config: Config
    arch: Arch

    def __post_init__(self) -> None:
        config, (_, rows, channels) = self.config, self.shape
        width = 1 if isinstance(self.norm, Squeeze) else channels // (self.norm.spec.groups or 1)
        has_whole_runs = config.channels % math.lcm(width, config.vector * config.threads) == 0
        if channels % config.channels or not has_whole_runs or config.step_rows > rows:
            raise ValueError(f"{config} does not tile {self.norm.spec.brief}")

    @property
    def shape(self) -> tuple[int, int, int]:
        return shape_of(self.norm)

    @property
    def steps(self) -> int:
        """In an image."""
        return cdiv(self.shape[1], self.config.step_rows)

    @property
    def slabs(self) -> int:
        """Runs of a block's channels, in all the images."""
        return self.shape[0] * self.shape[2] // self.config.channels

    @property
    def lanes(self) -> int:
        """The blocks that take turns at a slab's steps."""
        if self.norm.spec.groups:
            return self.config.cluster
        if isinstance(self.norm, Squeeze):
            return cdiv(self.steps, cdiv(_SHARE_ROWS, self.config.step_rows))
        return min(max(self.arch.cores * self.config.blocks // self.shape[0], 1), self.steps)

    @property
    def turns(self) -> int:
        """The most that a block takes. In a cluster all take as many."""
        return cdiv(self.steps, self.lanes)

    @property
    def block_elements(self) -> int:
        return self.turns * self.config.step_rows * self.config.channels

    @property
    def shares_shape(self) -> tuple[int, int, int]:
        return self.shape[0], self.lanes, self.shape[2]


def shape_of(norm: Norm) -> tuple[int, int, int]:
    """(images, rows, channels). Where nothing tells its images apart, all its rows are one image's."""
    spec = norm.spec
    if isinstance(norm, Squeeze):  # Its rows are of several positions, so that any width makes whole lines.
        line, positions = LINE_BYTES // spec.in_dtype.itemsize, math.prod(spec.size)
        joined = math.gcd(positions, line // math.gcd(line, spec.channels))
        return spec.batch, positions // joined, spec.channels * joined
    images = spec.batch if spec.groups or spec.is_modulated else 1
    return images, spec.batch * math.prod(spec.size) // images, spec.channels


def streamed(norm: Norm) -> list[str]:
    """The full arrays that a kernel reads. A residual's gradient needs the residual only for an activation's slope."""
    has_residual = "residual" in norm.given and not (norm.is_backward and norm.activation is None)
    of_its_pass = ["dy", *["dstream"] * norm.adds] if norm.is_backward else ["branch"] * norm.has_branch
    return ["x", *["residual"] * has_residual, *of_its_pass]


def summed(norm: Norm) -> list[str]:
    """The results of which each block stores a share."""
    return [name for name in norm.results if name in SUMS or name.removeprefix("d") in VECTORS]


def keepable(norm: Norm) -> list[str]:
    """Those that a group's sums are taken of, and `dstream`, whose loads a short step could not hide."""
    return streamed(norm) if norm.is_backward else ["x"]
