"""Where a block's steps are in the arrays, and which of their positions are inside them."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jconv.algorithms.mosaic.rows.tiling import Index, Tiling

Scalar = Any  # A traced int32, or an int.
Mask = Callable[[Index], jax.Array | None]
"""Whether a spatial index of a step's box is wanted; None if it is in every step of every block."""


@dataclasses.dataclass(frozen=True)
class Coordinates:
    """A block's coordinates in `Tiling.grid`. `n` numbers the steps of its chunk."""

    tiling: Tiling
    images: Scalar
    chunk: Scalar
    phase: Scalar
    tile: list[Scalar]
    channels: Scalar

    @classmethod
    def of(cls, tiling: Tiling, block: Scalar) -> "Coordinates":
        digits: list[Scalar] = []
        for size in reversed(tiling.grid):
            block, digit = divide(block, size)
            digits.insert(0, digit)
        return cls(tiling, digits[0], digits[1], digits[2], digits[3:-1], digits[-1])

    def first_image(self, repeat: Scalar) -> Scalar:
        return (self.images * self.tiling.config.repeats + repeat) * self.tiling.config.images

    def halo_starts(self, n: Scalar) -> list[Scalar]:
        stream, *axes = self.tiling.axes
        return [
            stream.start + self._row(n, stream.advance),
            *(a.start + i * a.advance for a, i in zip(axes, self.tile)),
        ]

    def owned_starts(self, n: Scalar) -> list[Scalar]:
        stream, *axes = self.tiling.axes
        return [self._row(n, stream.owned), *(i * axis.owned for axis, i in zip(axes, self.tile))]

    def finished_starts(self, n: Scalar) -> list[Scalar]:
        """Of the rows that step `n` completes. Warm-up steps complete none."""
        return self._owned_starts_if(n >= 0, n, 0)

    def window_starts(self, n: Scalar) -> list[Scalar]:
        """Of the rows that enter the window, which runs ahead of the step."""
        carry = self.tiling.stream.carry
        return self._owned_starts_if(self._before_next_chunk(n, carry), n, carry)

    def halo_mask(self, n: Scalar, steps: range) -> Mask:
        task = self.tiling.task
        return self._mask(n, steps, Coordinates.halo_starts, task.sizes[task.reads])

    def finished_mask(self, n: Scalar, steps: range) -> Mask:
        task = self.tiling.task
        started = lambda row: [n >= 0] if steps[0] < 0 else []
        return self._mask(n, steps, Coordinates.owned_starts, task.sizes[task.owns], started)

    def window_mask(self, n: Scalar, steps: range) -> Mask:
        """Each row is in the window of one chunk. Indices count from the step's first row."""
        task, stream = self.tiling.task, self.tiling.stream

        def own(row: int) -> list[Any]:
            entered = (n + stream.warm_up) * stream.owned + row >= stream.carry
            return [entered, self._before_next_chunk(n, row)] if self.tiling.grid[1] > 1 else []

        return self._mask(n, steps, Coordinates.owned_starts, task.sizes[task.owns], own)

    def _row(self, n: Scalar, rows_per_step: int) -> Scalar:
        return self.phase + (self.chunk * self.tiling.chunk_steps + n) * (rows_per_step * self.tiling.stream.pitch)

    def _before_next_chunk(self, n: Scalar, row: int) -> Any:
        """Whether a row comes before those that the next chunk takes into its window as it warms up."""
        tiling, stream = self.tiling, self.tiling.stream
        before = (n + stream.warm_up - tiling.chunk_steps) * stream.owned + row < stream.carry
        return before | (self.chunk == tiling.grid[1] - 1)

    def _owned_starts_if(self, wanted: Any, n: Scalar, ahead: int) -> list[Scalar]:
        """Rows that are not wanted are put past the end, to be read as zeros or dropped."""
        stream, (row, *rest) = self.tiling.stream, self.owned_starts(n)
        past_end = np.int32(stream.pieces * stream.owned * stream.pitch)
        return [jnp.where(wanted, row + ahead * stream.pitch, past_end), *rest]

    def _mask(
        self,
        n: Scalar,
        steps: range,
        starts: Callable[["Coordinates", Scalar], list[Scalar]],
        size: tuple[int, ...],
        row_tests: Callable[[int], list[Any]] = lambda row: [],
    ) -> Mask:
        @functools.cache
        def tests(axis: int, i: int) -> list[Any]:
            offset = i * self.tiling.axes[axis].pitch
            # Positions grow with every coordinate, so the first block's first step and the last's last bound them.
            first, last = (
                Coordinates.of(self.tiling, 0),
                Coordinates.of(self.tiling, int(np.prod(self.tiling.grid)) - 1),
            )
            found = row_tests(i) if axis == 0 else []
            if starts(first, steps[0])[axis] + offset < 0:
                found.append(starts(self, n)[axis] >= -offset)
            if starts(last, steps[-1])[axis] + offset >= size[axis]:
                found.append(starts(self, n)[axis] < size[axis] - offset)
            return [functools.reduce(operator.and_, found)] if found else []

        def mask(index: Index) -> jax.Array | None:
            found = [test for axis, i in enumerate(index) for test in tests(axis, i)]
            return functools.reduce(operator.and_, found) if found else None

        return mask


def divide(index: Scalar, size: int) -> tuple[Scalar, Scalar]:
    """`divmod` of a non-negative index. Unsigned division by a constant takes the fewest instructions."""
    if isinstance(index, int):
        return divmod(index, size)
    unsigned, divisor = lax.convert_element_type(index, jnp.uint32), np.uint32(size)
    return lax.div(unsigned, divisor).astype(jnp.int32), lax.rem(unsigned, divisor).astype(jnp.int32)
