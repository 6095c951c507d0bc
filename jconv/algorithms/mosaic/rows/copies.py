"""Moves rows with the copy engine (TMA), which cards have from compute capability 9.0 on.

It keeps a ring of incoming rows in shared memory filled, and finished rows leave through a second ring. It reads zeros
outside an array and drops writes there, which gives padding and ragged edges for free. The tables and the outgoing rows
use the same shared memory, one after the other, and so do the body's sums.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jconv.algorithms.mosaic.rows.coordinates import Coordinates, divide
from jconv.algorithms.mosaic.rows.thread_layout import Ref, ThreadLayout
from jconv.algorithms.mosaic.rows.tiling import OUT_STAGES, Index, Tiling
from jconv.algorithms.mosaic.rows.transfers import ReadTable, Rows, Step, T


def operand(tiling: Tiling, layout: ThreadLayout, name: str, array: jax.Array) -> jax.Array:
    if layout.interpret and name not in tiling.task.tables:
        array = jnp.pad(array, [(0, 0), *((margin, 0) for margin in _margins(tiling, layout)), (0, 0)])
    return array.reshape(layout.shape(array.shape, tiling.task.multiplier(name)))


def output_shape(tiling: Tiling, layout: ThreadLayout) -> tuple[int, ...]:
    return layout.shape(tiling.task.spec.shape(tiling.task.owns), tiling.task.owned_multiplier)


def output(tiling: Tiling, array: jax.Array) -> jax.Array:
    return array


def scratch_types(tiling: Tiling, layout: ThreadLayout) -> dict[str, Ref]:
    """A ring for each stream, and the barriers on which rows and tables arrive."""
    task, config, types, copies = tiling.task, tiling.config, dict[str, Ref](), 0
    for use, name in task.streams:
        box = tiling.halo_box if use == "halo" else tiling.owned_box
        shape = layout.shape(tiling.ring_shape(config.stages, box, task.multiplier(name)), task.multiplier(name))
        types[f"{use} {name}"] = plgpu.SMEM(shape, task.spec.compute_dtype)
        copies += shape[1]
    types["rows"] = plgpu.Barrier(num_arrivals=copies, num_barriers=config.stages)
    if task.tables:
        types["tables"] = plgpu.Barrier(num_arrivals=config.images * len(task.tables))
    return types


@dataclasses.dataclass(frozen=True)
class Transfers:
    tiling: Tiling
    layout: ThreadLayout
    at: Coordinates
    refs: dict[str, Ref]
    out_rings: dict[str, Ref] = dataclasses.field(default_factory=dict)

    def start(self) -> None:
        pl.loop(0, min(self.tiling.config.stages, self.tiling.duration))(self.fetch)

    def with_tables(self, body: Callable[[ReadTable], T]) -> T:
        task = self.tiling.task

        def load(*smem: Ref) -> T:
            tables = dict(zip(task.tables, smem))

            @pl.loop(0, self.layout.images)
            def _(image: jax.Array) -> None:
                for name, table in tables.items():
                    rows = pl.ds(0 * self.at.channels, table.shape[1])  # Only a traced start may run past the end.
                    source = self.refs[name].at[rows, self.layout.block(self.at.channels, task.multiplier(name))]
                    plgpu.copy_gmem_to_smem(source, table.at[image], self.refs["tables"])

            plgpu.barrier_wait(self.refs["tables"])
            return body(
                lambda name, row, m: self.layout.read(tables[name], (slice(None), row), m, task.multiplier(name))
            )

        table = lambda ref, name: self.layout.table(self.tiling.padded(ref.shape[0]), task.multiplier(name), ref.dtype)
        return pl.run_scoped(load, *(table(self.refs[name], name) for name in task.tables))

    def with_outputs(self, body: Callable[["Transfers"], T]) -> T:
        tiling, task = self.tiling, self.tiling.task

        def drained(*rings: Ref) -> T:
            result = body(dataclasses.replace(self, out_rings=dict(zip(task.outputs, rings))))
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            return result

        shape = tiling.ring_shape(OUT_STAGES, tiling.owned_box, task.owned_multiplier)
        shape = self.layout.shape(shape, task.owned_multiplier)
        rings = [plgpu.SMEM(shape, self.refs[name].dtype) for name in task.outputs]
        return pl.run_scoped(drained, *rings) if rings else body(self)

    @contextlib.contextmanager
    def step(self, step: Step, ahead: None) -> Iterator[Rows]:
        stages, duration = self.tiling.config.stages, self.tiling.duration
        slot, out_slot = divide(step.t, stages)[1], divide(step.t, OUT_STAGES)[1]
        if self.out_rings:  # Also the barrier between reading the tables and writing over them.
            plgpu.wait_smem_to_gmem(OUT_STAGES - 1, wait_read_only=True)
        plgpu.barrier_wait(self.refs["rows"].at[slot])

        def read(use: str, name: str, index: Index) -> jax.Array:
            return self.layout.spread(self.cell(self.refs[f"{use} {name}"], slot, index, name)[...])

        def write(name: str, index: Index, value: jax.Array) -> None:
            self.cell(self.out_rings[name], out_slot, index, name)[...] = value

        yield Rows(read, write, None)
        self.barrier()  # It also frees this step's slot.
        if self.out_rings:
            self.emit({name: ring.at[out_slot] for name, ring in self.out_rings.items()}, step.repeat, step.n)
        if duration > stages:
            pl.when(step.t + stages < duration)(lambda: self.fetch(step.t + stages))

    def barrier(self) -> None:
        plgpu.commit_smem()

    def cell(self, ring: Ref, slot: jax.Array, index: Index, name: str) -> Ref:
        row, *tile, m = index
        copy, row = (row, 0) if self.tiling.stream.pitch > 1 else (0, row)
        return self.layout.at(ring, (slot, copy, slice(None), row, *tile), m, self.tiling.task.multiplier(name))

    def fetch(self, t: jax.Array) -> None:
        tiling, at = self.tiling, self.at
        slot = divide(t, tiling.config.stages)[1]
        repeat, n = divide(t, len(tiling.steps))
        starts_for = {"halo": at.halo_starts, "window": at.window_starts, "late": at.finished_starts}
        margins = _margins(tiling, self.layout)
        for use, name in tiling.task.streams:
            starts = [start + margin for start, margin in zip(starts_for[use](n + tiling.steps.start), margins)]
            for source, target in self.boxes(name, self.refs[f"{use} {name}"].at[slot], repeat, starts):
                plgpu.copy_gmem_to_smem(source, target, self.refs["rows"].at[slot])

    def emit(self, outputs: dict[str, Ref], repeat: jax.Array, n: jax.Array) -> None:
        for name, rows in outputs.items():
            for target, source in self.boxes(name, rows, repeat, self.at.finished_starts(n)):
                plgpu.copy_smem_to_gmem(source, target, commit_group=False)
        plgpu.commit_smem_to_gmem_group()

    def boxes(self, name: str, smem: Ref, repeat: jax.Array, starts: list[jax.Array]) -> list[tuple[Ref, Ref]]:
        """The pairs of a box in global memory and its place in one slot of a ring."""
        copies, images, *box = smem.shape[: 2 + len(starts)]
        batch = pl.ds(self.at.first_image(repeat), images)
        channels = self.layout.block(self.at.channels, self.tiling.task.multiplier(name))
        pairs = []
        for copy in range(copies):
            spatial = map(pl.ds, [starts[0] + copy * self.tiling.stream.pitch, *starts[1:]], box)
            pairs.append((self.refs[name].at[batch, *spatial, channels], smem.at[copy]))
        return pairs


def _margins(tiling: Tiling, layout: ThreadLayout) -> tuple[int, ...]:
    """Zeros to put before each spatial axis, since the interpreter cannot start a copy at a negative index."""
    stream, *axes = tiling.axes
    back = stream.warm_up * max(stream.advance, stream.owned) * stream.pitch
    margins = max(-stream.start, 0) + back, *(max(-axis.start, 0) for axis in axes)
    return margins if layout.interpret else (0,) * len(margins)
