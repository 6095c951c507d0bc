"""The kernel: rows stream through shared memory, and all the reuse happens in registers.

One value is (images, channels), spread over the threads, so all arithmetic is elementwise and the loops over links
are plain Python. The copy engine (TMA) keeps a ring of halo rows filled. Each step reads each new halo value once
and applies all its links. Owned rows that later steps will still add to, or multiply with, are carried in registers;
finished ones leave through a second ring. The copy engine reads zeros outside an array and drops writes there, which
gives padding and ragged edges for free. Every value enters and leaves through a `Steps`, which is all of fusion.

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
from jax.experimental.pallas import mosaic_gpu as plgpu

from jconv.algorithms.mosaic.activations import masked
from jconv.algorithms.mosaic.rows.coordinates import Coordinates, divide
from jconv.algorithms.mosaic.rows.thread_layout import Ref, ThreadLayout
from jconv.algorithms.mosaic.rows.tiling import OUT_STAGES, Index, Tiling
from jconv.algorithms.mosaic.steps import Cells, Steps

Values = dict[Index, jax.Array]


class _Carry(NamedTuple):
    rows: Values  # Unfinished owned rows.
    window: Values  # Owned rows that halo rows still to come will be multiplied with.
    sums: Values  # The filter gradient by (tap, m), and in the rows after its taps the task's totals.


@dataclasses.dataclass(frozen=True)
class Block:
    """The body of the kernel, over one block's refs. Time `t` counts steps across the block's groups of images."""

    tiling: Tiling
    layout: ThreadLayout
    at: Coordinates
    margins: tuple[int, ...]
    gmem: dict[str, Ref]
    rings: dict[str, Ref]
    arrived: dict[str, Ref]

    def run(self) -> None:
        """The tables, the outgoing rows and the sums use the same shared memory, one after the other."""
        tiling, task = self.tiling, self.tiling.task
        pl.loop(0, min(tiling.config.stages, self.duration))(self.fetch)
        tables = [self.table(self.gmem[name].shape[0], name, self.gmem[name].dtype) for name in task.tables]
        taps, vectors = pl.run_scoped(self.load_tables, *tables) if tables else ({}, {})
        shape = tiling.ring_shape(OUT_STAGES, tiling.owned_box, task.owned_multiplier)
        rings = [
            plgpu.SMEM(self.layout.shape(shape, task.owned_multiplier), self.gmem[name].dtype) for name in task.outputs
        ]
        stream = functools.partial(self.stream, taps, Steps(task.work, vectors))
        sums = pl.run_scoped(stream, *rings) if rings else stream()
        if sums:
            pl.run_scoped(functools.partial(self.store_sums, sums), self.table(task.sum_rows, "dw", jnp.float32))

    @property
    def duration(self) -> int:
        return self.tiling.config.repeats * len(self.tiling.steps)

    @property
    def row_dtype(self) -> Any:
        task = self.tiling.task
        return task.spec.compute_dtype if task.half_sums else jnp.float32

    def owned_indices(self, rows: range) -> list[Index]:
        rest = list(np.ndindex(*self.tiling.owned_box[1:], self.tiling.task.owned_multiplier))
        return [(row, *index) for row in rows for index in rest]

    def table(self, rows: int, name: str, dtype: Any) -> Any:
        """Shared memory for some rows of channels, once for each image."""
        multiplier = self.tiling.task.multiplier(name)
        shape = (self.layout.images, self.tiling.padded(rows), self.layout.channels * multiplier)
        return plgpu.SMEM(self.layout.shape(shape, multiplier), dtype)

    def load_tables(self, *smem: Ref) -> tuple[Values, dict[tuple[str, int], jax.Array]]:
        """Returns the filter by (tap, m), and the fusion's vectors by (name, m)."""
        task = self.tiling.task
        tables = dict(zip(task.tables, smem))

        @pl.loop(0, self.layout.images)
        def _(image: jax.Array) -> None:
            for name, table in tables.items():
                rows = pl.ds(0 * self.at.channels, table.shape[1])  # Only a traced start may run past the end.
                source = self.gmem[name].at[rows, self.layout.block(self.at.channels, task.multiplier(name))]
                plgpu.copy_gmem_to_smem(source, table.at[image], self.arrived["tables"])

        plgpu.barrier_wait(self.arrived["tables"])
        read = lambda name, row, m: self.layout.read(tables[name], (slice(None), row), m, task.multiplier(name))
        indices = np.ndindex(math.prod(task.spec.taps) * task.convolves, task.spec.multiplier)
        taps = {index: read("w", *index).astype(task.spec.compute_dtype).astype(self.row_dtype) for index in indices}
        return taps, {(name, m): read(name, 0, m) for name in task.vectors for m in range(task.multiplier(name))}

    def stream(self, taps: Values, fused: Steps, *out_rings: Ref) -> Values:
        tiling, task = self.tiling, self.tiling.task
        zeros = lambda indices, dtype, needed=True: dict.fromkeys(indices if needed else (), self.layout.zeros(dtype))
        carried, outputs = self.owned_indices(range(tiling.stream.carry)), dict(zip(task.outputs, out_rings))

        def one_group(repeat: jax.Array, sums: Values) -> Values:
            rows, window = zeros(carried, self.row_dtype, task.convolves), zeros(carried, jnp.float32, task.filter_grad)
            carry = _Carry(rows, window, sums)
            for steps, multiply in zip(tiling.schedule, (False, True, False)):
                step = functools.partial(self.step, taps, fused, outputs, repeat, steps, multiply)
                carry = _loop(steps, step, carry)
            return carry.sums

        sums = zeros(np.ndindex(task.sum_rows, task.spec.multiplier), jnp.float32)
        sums = _loop(range(tiling.config.repeats), one_group, sums)
        if outputs:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        return sums

    def step(
        self,
        taps: Values,
        fused: Steps,
        outputs: dict[str, Ref],
        repeat: jax.Array,
        steps: range,
        multiply: bool,
        n: jax.Array,
        carry: _Carry,
    ) -> _Carry:
        tiling, task, stream = self.tiling, self.tiling.task, self.tiling.stream
        t = repeat * len(tiling.steps) + (n - tiling.steps.start)
        slot, out_slot = divide(t, tiling.config.stages)[1], divide(t, OUT_STAGES)[1]
        rows, window, sums = map(dict, carry)
        in_halo, in_window = self.at.halo_mask(n), self.at.window_mask(n, steps)
        finished = self.at.finished_mask(n, steps)
        if outputs:  # Also the barrier between reading the tables and writing over them.
            plgpu.wait_smem_to_gmem(OUT_STAGES - 1, wait_read_only=True)
        plgpu.barrier_wait(self.arrived["rows"].at[slot])

        for row, *rest in self.owned_indices(range(stream.owned)) if task.filter_grad else ():
            index = (row + stream.carry, *rest)
            cells = self.cells("window", slot, (row, *rest))
            window[index] = fused.enter(cells, functools.partial(in_window, index[:-1]))

        for index, links in tiling.links().items() if multiply else ():
            value = fused.enter(self.cells("halo", slot, index), functools.partial(in_halo, index[:-1]))
            operand = lax.convert_element_type(value, self.row_dtype)
            for owned, tap in links if task.convolves else ():
                product = lax.mul(operand, taps[tap])
                rows[owned] = lax.add(rows[owned], product) if owned in rows else product
            for owned, tap in links if task.filter_grad else ():
                sums[tap] = lax.add(sums[tap], lax.mul(value, window[owned]))
                if "dbias" in task.totals and tap[0] == task.live_tap:
                    key = (task.row_of("dbias"), tap[1])
                    sums[key] = lax.add(sums[key], masked(in_window(owned[:-1]), value))

        if outputs:
            zero = self.layout.zeros(self.row_dtype)
            rows = dict.fromkeys(self.owned_indices(range(stream.owned + stream.carry)), zero) | rows
        # All reads come before the first write, which the compiler would take for a possible overwrite.
        leaving = {i: self.cells("late", slot, i) for i in self.owned_indices(range(stream.owned)) if outputs}
        for index, late in leaving.items():
            total = lax.convert_element_type(rows[index], jnp.float32)
            for name, value in fused.leave(total, late, index[-1], functools.partial(finished, index[:-1])).items():
                if name in outputs:
                    self.cell(outputs[name], out_slot, index, name)[...] = value.astype(task.out_dtype)
                elif name in task.totals:
                    key = (task.row_of(name), index[-1])
                    sums[key] = lax.add(sums[key], value)

        plgpu.commit_smem()  # Also the barrier that frees this step's slot.
        if outputs:
            self.emit({name: ring.at[out_slot] for name, ring in outputs.items()}, repeat, n)
        if self.duration > tiling.config.stages:
            pl.when(t + tiling.config.stages < self.duration)(lambda: self.fetch(t + tiling.config.stages))
        shift = lambda old: {(row - stream.owned, *rest): v for (row, *rest), v in old.items() if row >= stream.owned}
        return _Carry(shift(rows), shift(window), sums)

    def cell(self, ring: Ref, slot: jax.Array, index: Index, name: str) -> Ref:
        row, *tile, m = index
        copy, row = (row, 0) if self.tiling.stream.pitch > 1 else (0, row)
        return self.layout.at(ring, (slot, copy, slice(None), row, *tile), m, self.tiling.task.multiplier(name))

    def cells(self, use: str, slot: jax.Array, index: Index) -> Cells:
        """One position of each array that streams in for this use, as float32."""
        names = [name for its_use, name in self.tiling.task.streams if its_use == use]
        read = lambda name: self.layout.spread(self.cell(self.rings[f"{use} {name}"], slot, index, name)[...])
        return {name: lax.convert_element_type(read(name), jnp.float32) for name in names}

    def fetch(self, t: jax.Array) -> None:
        tiling, at = self.tiling, self.at
        slot = divide(t, tiling.config.stages)[1]
        repeat, n = divide(t, len(tiling.steps))
        starts_for = {"halo": at.halo_starts, "window": at.window_starts, "late": at.finished_starts}
        for use, name in tiling.task.streams:
            starts = [start + margin for start, margin in zip(starts_for[use](n + tiling.steps.start), self.margins)]
            for source, target in self.boxes(name, self.rings[f"{use} {name}"].at[slot], repeat, starts):
                plgpu.copy_gmem_to_smem(source, target, self.arrived["rows"].at[slot])

    def emit(self, outputs: dict[str, Ref], repeat: jax.Array, n: jax.Array) -> None:
        for name, rows in outputs.items():
            for target, source in self.boxes(name, rows, repeat, self.at.finished_starts(n)):
                plgpu.copy_smem_to_gmem(source, target, commit_group=False)
        plgpu.commit_smem_to_gmem_group()

    def boxes(self, name: str, smem: Ref, repeat: jax.Array, starts: list[jax.Array]) -> list[tuple[Ref, Ref]]:
        """The pairs of a box in global memory and its place in one slot of a ring."""
        copies, images, *box = smem.shape[: 2 + len(starts)]
        batch = pl.ds((self.at.images * self.tiling.config.repeats + repeat) * images, images)
        channels = self.layout.block(self.at.channels, self.tiling.task.multiplier(name))
        pairs = []
        for copy in range(copies):
            spatial = map(pl.ds, [starts[0] + copy * self.tiling.stream.pitch, *starts[1:]], box)
            pairs.append((self.gmem[name].at[batch, *spatial, channels], smem.at[copy]))
        return pairs

    def store_sums(self, sums: Values, smem: Ref) -> None:
        """Adds up the block's images through shared memory, which divides the shares that XLA must add."""
        multiplier = self.tiling.task.spec.multiplier
        for (row, m), value in sums.items():
            self.layout.at(smem, (slice(None), row), m, multiplier)[...] = value
        plgpu.commit_smem()
        shape = (smem.shape[1], self.layout.channels * multiplier)
        total = _loop(range(1, self.layout.images), lambda image, total: total + smem[image], smem[0])
        share = divide(lax.axis_index("block"), self.tiling.grid[-1])[0]
        self.gmem["shares"][share, :, pl.ds(self.at.channels * shape[1], shape[1])] = total.reshape(shape)


def _loop(steps: range, body: Callable[[jax.Array, Any], Any], carry: Any) -> Any:
    if len(steps) <= 1:
        return body(np.int32(steps.start), carry) if steps else carry  # type: ignore[arg-type]
    return lax.fori_loop(np.int32(steps.start), np.int32(steps.stop), body, carry)
