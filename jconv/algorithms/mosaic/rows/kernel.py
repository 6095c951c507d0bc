"""The kernel: rows stream through a block, and all the reuse happens in registers.

One value is (images, channels), spread over the threads, so all arithmetic is elementwise and the loops over links
are plain Python. Each step reads each new halo value once and applies all its links. Owned rows that later steps will
still add to, or multiply with, are carried in registers. `Transfers` bring the rows and take the finished ones, with
zeros for padding and ragged edges. Every value enters and leaves through a `Steps`, which is all of fusion.

Each block writes its own share of the filter gradient, and XLA adds the shares: no atomics, so reruns are bit-equal.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jconv.algorithms.mosaic.activations import masked
from jconv.algorithms.mosaic.rows.coordinates import Coordinates, divide
from jconv.algorithms.mosaic.rows.quantized import QuantizedRowSteps
from jconv.algorithms.mosaic.rows.thread_layout import Ref, ThreadLayout
from jconv.algorithms.mosaic.rows.tiling import Index, Tiling
from jconv.algorithms.mosaic.rows.transfers import ReadTable, Rows, Step, Transfers
from jconv.algorithms.mosaic.steps import Cells, Steps
from jconv.quantized_work import QuantizedWork

Values = dict[Index, jax.Array]


class _Carry(NamedTuple):
    rows: Values  # Unfinished owned rows.
    window: Values  # Owned rows that halo rows still to come will be multiplied with.
    sums: Values  # The filter gradient by (tap, m), and in the rows after its taps the task's totals.
    ahead: Any  # The transfers' own.


@dataclasses.dataclass(frozen=True)
class Block:
    """The body of the kernel."""

    tiling: Tiling
    layout: ThreadLayout
    at: Coordinates

    def run(self, transfers: Transfers, shares: Ref) -> None:
        task, ahead = self.tiling.task, transfers.start()
        taps, vectors = transfers.with_tables(self.read_tables) if task.tables else ({}, {})
        steps = Steps(task.work, vectors)
        if isinstance(task.work, QuantizedWork):
            steps = QuantizedRowSteps(task.work, vectors, self.layout)
        sums = transfers.with_outputs(functools.partial(self.stream, taps, steps, ahead, shares))
        if sums and not task.pools:
            table = self.layout.table(self.tiling.padded(task.sum_rows), task.spec.multiplier, jnp.float32)
            pl.run_scoped(functools.partial(self.store_sums, sums, transfers, shares), table)

    @property
    def row_dtype(self) -> Any:
        task = self.tiling.task
        return task.spec.compute_dtype if task.half_sums else jnp.float32

    def read_tables(self, read: ReadTable) -> tuple[Values, dict[tuple[str, int], jax.Array]]:
        """Returns the filter by (tap, m), and the fusion's vectors by (name, m)."""
        task = self.tiling.task
        indices = np.ndindex(math.prod(task.spec.taps) * task.convolves, task.spec.multiplier)
        taps = {index: read("w", *index).astype(task.spec.compute_dtype).astype(self.row_dtype) for index in indices}
        return taps, {(name, m): read(name, 0, m) for name in task.vectors for m in range(task.multiplier(name))}

    def stream(self, taps: Values, fused: Steps, ahead: Any, shares: Ref, transfers: Transfers) -> Values:
        tiling, task = self.tiling, self.tiling.task
        zeros = lambda indices, dtype, needed=True: dict.fromkeys(indices if needed else (), self.layout.zeros(dtype))
        carried = tiling.owned_indices(range(tiling.stream.carry))

        def one_step(repeat: jax.Array, steps: range, multiply: bool, n: jax.Array, carry: _Carry) -> _Carry:
            step = Step(repeat * len(tiling.steps) + (n - tiling.steps.start), repeat, n, steps)
            with transfers.step(step, carry.ahead) as moved:
                return self.step(taps, fused, step, multiply, moved, carry)

        def one_group(repeat: jax.Array, kept: tuple[Values, Any]) -> tuple[Values, Any]:
            rows, window = zeros(carried, self.row_dtype, task.convolves), zeros(carried, jnp.float32, task.filter_grad)
            carry = _Carry(rows, window, *kept)
            for steps, multiply in zip(tiling.schedule, (False, True, False)):
                carry = _loop(steps, functools.partial(one_step, repeat, steps, multiply), carry)
            if not task.pools:
                return carry.sums, carry.ahead
            first = repeat * self.layout.images if tiling.config.repeats > 1 else 0  # Mosaic takes no NumPy offset.
            self.share(shares, pl.ds(first, self.layout.images))[...] = carry.sums[0, 0]
            return sums, carry.ahead

        sums = zeros(np.ndindex(task.sum_rows, task.spec.multiplier), jnp.float32)
        return _loop(range(tiling.config.repeats), one_group, (sums, ahead))[0]

    def step(self, taps: Values, fused: Steps, step: Step, multiply: bool, moved: Rows, carry: _Carry) -> _Carry:
        tiling, task, stream = self.tiling, self.tiling.task, self.tiling.stream
        rows, window, sums = map(dict, carry[:3])
        in_halo, in_window = self.at.halo_mask(step.n, step.steps), self.at.window_mask(step.n, step.steps)
        finished, wide = self.at.finished_mask(step.n, step.steps), task.spec.sum_dtype

        def cells(use: str, index: Index) -> Cells:
            """One position of each array that streams in for this use, as float32 or int32."""
            names = [name for its_use, name in task.streams if its_use == use]
            return {name: lax.convert_element_type(moved.read(use, name, index), wide) for name in names}

        for row, *rest in tiling.owned_indices(range(stream.owned)) if task.filter_grad else ():
            index = (row + stream.carry, *rest)
            window[index] = fused.enter(cells("window", (row, *rest)), functools.partial(in_window, index[:-1]))

        for index, links in tiling.links().items() if multiply else ():
            value = fused.enter(cells("halo", index), functools.partial(in_halo, index[:-1]))
            operand = lax.convert_element_type(value, self.row_dtype)
            for owned, tap in links if task.convolves else ():
                product = lax.mul(operand, taps[tap])
                rows[owned] = lax.add(rows[owned], product) if owned in rows else product
            for owned, tap in links if task.filter_grad else ():
                sums[tap] = lax.add(sums[tap], lax.mul(value, window[owned]))
                if "dbias" in task.totals and tap[0] == task.live_tap:
                    key = (task.row_of("dbias"), tap[1])
                    sums[key] = lax.add(sums[key], masked(in_window(owned[:-1]), value))

        if task.outputs:
            zero = self.layout.zeros(self.row_dtype)
            rows = dict.fromkeys(tiling.owned_indices(range(stream.owned + stream.carry)), zero) | rows
        # All reads come before the first write, which the compiler would take for a possible overwrite.
        leaving = {i: cells("late", i) for i in tiling.owned_indices(range(stream.owned)) if task.outputs}
        for index, late in leaving.items():
            total = lax.convert_element_type(rows[index], wide)
            for name, value in fused.leave(total, late, index[-1], functools.partial(finished, index[:-1])).items():
                if name in task.outputs:
                    moved.write(name, index, value.astype(task.out_dtype))
                elif name in task.totals:
                    key = (task.row_of(name), index[-1])
                    sums[key] = lax.add(sums[key], value)

        shift = lambda old: {(row - stream.owned, *rest): v for (row, *rest), v in old.items() if row >= stream.owned}
        return _Carry(shift(rows), shift(window), sums, moved.ahead)

    def store_sums(self, sums: Values, transfers: Transfers, shares: Ref, smem: Ref) -> None:
        """Adds up the block's images through shared memory, which divides the shares that XLA must add."""
        multiplier = self.tiling.task.spec.multiplier
        for (row, m), value in sums.items():
            self.layout.at(smem, (slice(None), row), m, multiplier)[...] = value
        transfers.barrier()
        shape = (smem.shape[1], self.layout.channels * multiplier)
        total = _loop(range(1, self.layout.images), lambda image, total: total + smem[image], smem[0])
        self.share(shares, slice(None))[...] = total.reshape(shape)

    def share(self, shares: Ref, rows: Any) -> Ref:
        """This block's."""
        width = self.layout.channels * self.tiling.task.spec.multiplier
        index = divide(lax.axis_index("block"), self.tiling.grid[-1])[0]
        return shares.at[index, rows, pl.ds(self.at.channels * width, width)]


def _loop(steps: range, body: Callable[[jax.Array, Any], Any], carry: Any) -> Any:
    if len(steps) <= 1:
        return body(np.int32(steps.start), carry) if steps else carry  # type: ignore[arg-type]
    return lax.fori_loop(np.int32(steps.start), np.int32(steps.stop), body, carry)
