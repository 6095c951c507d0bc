"""Moves rows with plain loads and stores, for cards without the copy engine and channel counts that it refuses.

Each thread loads its own lanes from global memory into registers, and stores them from there, so threads never wait for
each other. A step first asks for the next step's rows, which arrive while it multiplies. What neighbouring blocks both
read comes from the cache.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jconv.algorithms.mosaic.rows import predicated
from jconv.algorithms.mosaic.rows.coordinates import Coordinates, Mask, Scalar, divide
from jconv.algorithms.mosaic.rows.predicated import Box, Cell
from jconv.algorithms.mosaic.rows.thread_layout import Ref, ThreadLayout
from jconv.algorithms.mosaic.rows.tiling import Index, Tiling
from jconv.algorithms.mosaic.rows.transfers import ReadTable, Rows, Step, T
from jconv.algorithms.portable.common import cdiv

_Loaded = dict[tuple[str, str, Index], jax.Array]
"""By use, name and index, in the arrays' own dtype: a conversion would wait for the value."""


def operand(tiling: Tiling, layout: ThreadLayout, name: str, array: jax.Array) -> jax.Array:
    is_table = name in tiling.task.tables
    array = array.reshape(*(1,) * is_table, *array.shape[:-1], -1, tiling.task.multiplier(name))
    wanted = _in_whole_blocks(array.shape, layout)
    return jnp.pad(array, [(0, new - old) for new, old in zip(wanted, array.shape)]) if layout.interpret else array


def output_shape(tiling: Tiling, layout: ThreadLayout) -> tuple[int, ...]:
    task, spec = tiling.task, tiling.task.spec
    shape = spec.batch, *task.sizes[task.owns], spec.in_channels, task.owned_multiplier
    return _in_whole_blocks(shape, layout) if layout.interpret else shape


def output(tiling: Tiling, array: jax.Array) -> jax.Array:
    return array[: tiling.task.spec.batch, ..., : tiling.task.spec.in_channels, :]


def scratch_types(tiling: Tiling, layout: ThreadLayout) -> dict[str, Ref]:
    return {}


@dataclasses.dataclass(frozen=True)
class Transfers:
    tiling: Tiling
    layout: ThreadLayout
    at: Coordinates
    refs: dict[str, Ref]

    def start(self) -> _Loaded:
        return self.fetch(np.int32(0)) if self.tiling.duration else {}

    def with_tables(self, body: Callable[[ReadTable], T]) -> T:
        values = {}
        for name in self.tiling.task.tables:
            _, rows, _, multiplier = self.refs[name].shape
            indices = list(np.ndindex(rows, multiplier))
            table = Box(self.layout, self.refs[name], (0, 0, self.at.channels * self.layout.channels), is_table=True)
            values[name] = dict(zip(indices, table.load([Cell(index, None) for index in indices])))
        return body(lambda name, row, m: values[name][row, m])

    def with_outputs(self, body: Callable[["Transfers"], T]) -> T:
        return body(self)

    @contextlib.contextmanager
    def step(self, step: Step, ahead: _Loaded) -> Iterator[Rows]:
        image, starts = self.at.first_image(step.repeat), self.at.owned_starts(step.n)
        finished = self.at.finished_mask(step.n, step.steps)

        def write(name: str, index: Index, value: jax.Array) -> None:
            self.box(name, image, starts).store(self.cell(index, finished), value)

        following = self.fetch(step.t + 1) if self.tiling.duration > 1 else ahead
        yield Rows(lambda *key: ahead[key], write, following)

    def barrier(self) -> None:
        predicated.barrier(self.layout)

    def fetch(self, t: Scalar) -> _Loaded:
        """After the last step it asks for images past the batch, which loads nothing."""
        tiling, at, carry = self.tiling, self.at, self.tiling.stream.carry
        repeat, n = divide(t, len(tiling.steps)) if tiling.config.repeats > 1 else (0, t)
        image = lax.select(t < tiling.duration, at.first_image(repeat), np.int32(tiling.task.spec.batch))
        n += tiling.steps.start
        return (
            self.load("halo", image, at.halo_starts(n), at.halo_mask(n, tiling.steps))
            | self.load("window", image, at.owned_starts(n), at.window_mask(n, tiling.steps), carry)
            | self.load("late", image, at.owned_starts(n), at.finished_mask(n, tiling.steps))
        )

    def load(self, use: str, image: Scalar, starts: list[Scalar], mask: Mask, rows_ahead: int = 0) -> _Loaded:
        names = [name for its_use, name in self.tiling.task.streams if its_use == use]
        owned = self.tiling.owned_indices(range(self.tiling.stream.owned))
        indices = (self.halo_indices if use == "halo" else owned) if names else []
        cells = [self.cell((row + rows_ahead, *rest), mask) for row, *rest in indices]
        loaded = {name: self.box(name, image, starts).load(cells) for name in names if cells}
        return {(use, name, index): value for name in loaded for index, value in zip(indices, loaded[name])}

    @functools.cached_property
    def halo_indices(self) -> list[Index]:
        """A stride or a dilation may leave out some of the box."""
        return list(self.tiling.links())

    def box(self, name: str, image: Scalar, starts: list[Scalar]) -> Box:
        return Box(self.layout, self.refs[name], (image, *starts, self.at.channels * self.layout.channels))

    def cell(self, index: Index, mask: Mask) -> Cell:
        return Cell((index[0] * self.tiling.stream.pitch, *index[1:]), mask(index[:-1]))


def _in_whole_blocks(shape: tuple[int, ...], layout: ThreadLayout) -> tuple[int, ...]:
    batch, *size, channels, multiplier = shape
    whole = lambda count, block: cdiv(count, block) * block
    return whole(batch, layout.images), *size, whole(channels, layout.channels), multiplier
