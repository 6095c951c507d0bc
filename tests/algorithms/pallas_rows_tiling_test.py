"""The index arithmetic of the row-streaming kernels, run by a NumPy model of a block on one channel of one image.

The interpreter takes seconds for a layer, and this takes milliseconds. It also copies as the card does, which the
interpreter does not. `JCONV_LONG_TESTS=1` tries thousands of tilings.
"""

import collections
import math
from unittest import mock

import jax
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental.mosaic.gpu import core as mosaic_core

from jconv import compat, testing
from jconv.algorithms import Device, Problem
from jconv.algorithms.mosaic import rows
from jconv.algorithms.mosaic.rows import coordinates
from jconv.algorithms.mosaic.rows.task import Task
from jconv.algorithms.mosaic.rows.tiling import Config, Tiling
from jconv.layout import Layout
from jconv.spec import PASSES, ConvSpec
from jconv.work import Work
from tests.cases import LONG

COUNT = 1500 if LONG else 50
FLOAT32 = np.dtype("float32")
INPUT_BIAS = 100  # Fused work makes something of the copy engine's zeros, so that a missing mask shows.


def random_tiling(rng, owns, convolves, filter_grad):
    rank = int(rng.choice([1, 1, 2, 2, 3]))
    draw = lambda *choices: tuple(rng.choice(choices, rank).tolist())
    sizes = (1, 1, 2, *range(3, (40, 12, 5)[rank - 1]))
    while True:
        multiplier, padding = draw(1, 1, 2)[0], tuple(zip(draw(*range(-2, 8)), draw(*range(-2, 8))))
        spec = ConvSpec(
            *(1, draw(*sizes), draw(*range(1, 7 - rank)), 1, multiplier, 1),
            *(draw(1, 1, 1, 2, 3, 5), padding, draw(1, 1, 2, 3, 4), draw(False, True)[0]),
            *(Layout.channels_last(rank), FLOAT32),
        )
        if min(spec.out_size) > 0 and math.prod(spec.out_size) < 200:
            break
    may_phase = spec.dilation[0] > 1 and spec.stride[0] == 1 and min(spec.size[0], spec.out_size[0]) > 1
    rows, *tile = draw(1, 1, 2, 3, 4, 8)
    config = Config(1, 128, rows, tuple(tile), chunks=draw(1, 1, 2, 3, 7)[0], phased=may_phase and draw(False, True)[0])
    return Tiling(Task(Work.of(spec, "forward"), owns, FLOAT32 if convolves else None, filter_grad), config)


class Model:
    """Follows `kernel.Block.step`. Arrays are (*size, multiplier)."""

    def __init__(self, tiling, x, w, dy):
        self.tiling, self.task, self.arrays = tiling, tiling.task, {"x": x, "y": dy}
        self.w = w.reshape(-1, w.shape[-1])
        self.out, self.writes = (np.zeros_like(self.arrays[self.task.owns]) for _ in range(2))
        self.dw, self.dbias, self.total = np.zeros_like(self.w), np.zeros_like(self.w[0]), 0
        self.links = tiling.links()

    def run(self):
        for block in range(math.prod(self.tiling.grid)):
            rows, window = collections.Counter(), collections.Counter()
            for steps, multiply in zip(self.tiling.schedule, (False, True, False)):
                for n in steps:
                    self.step(coordinates.Coordinates.of(self.tiling, block), n, steps, multiply, rows, window)
                    rows, window = self.shifted(rows), self.shifted(window)

    def step(self, at, n, steps, multiply, rows, window):
        tiling, task = self.tiling, self.task
        in_halo, in_window, finished = at.halo_mask(n, steps), at.window_mask(n, steps), at.finished_mask(n, steps)
        owned_indices = list(np.ndindex(*tiling.owned_box, task.owned_multiplier))
        self.check_plain_loads(at, n, steps, owned_indices)
        starts = at.window_starts(n)
        for row, *rest in owned_indices if task.filter_grad else ():
            index = (row + tiling.stream.carry, *rest)
            window[index] = self.enter(task.owns, starts, (row, *rest), kept(in_window, index))

        starts = at.halo_starts(n)
        for index, links in self.links.items() if multiply else ():
            value = self.enter(task.reads, starts, index, kept(in_halo, index))
            for owned, tap in links:
                rows[owned] += value * self.w[tap]
                self.dw[tap] += value * window[owned]
                if tap[0] == task.live_tap:
                    self.dbias[tap[1]] += value * kept(in_window, owned)

        starts = at.finished_starts(n)
        for index in owned_indices if task.convolves else ():
            self.total += (rows[index] + 1) * kept(finished, index)
            if cell := self.cell(task.owns, starts, index):
                self.out[cell] = rows[index]
                self.writes[cell] += 1

    def check_plain_loads(self, at, n, steps, owned_indices):
        """Their masks must let through just the cells that the copy engine finds inside the arrays."""
        tiling, task, owned = self.tiling, self.task, at.owned_starts(n)

        def check(side, copy_starts, indices, starts, mask, rows_ahead=0):
            for index in indices:
                moved = (index[0] + rows_ahead, *index[1:])
                position = (start + i * axis.pitch for start, i, axis in zip(starts, moved, tiling.axes))
                cell = (*position, index[-1]) if kept(mask, moved) else None
                assert cell == self.cell(side, copy_starts, index), (tiling, n, side, index)

        check(task.reads, at.halo_starts(n), self.links, at.halo_starts(n), at.halo_mask(n, tiling.steps))
        if task.filter_grad:
            in_window = at.window_mask(n, tiling.steps)
            check(task.owns, at.window_starts(n), owned_indices, owned, in_window, tiling.stream.carry)
        if task.convolves:
            for among in steps, tiling.steps:  # Of stores, and of late rows.
                check(task.owns, at.finished_starts(n), owned_indices, owned, at.finished_mask(n, among))

    def enter(self, side, starts, index, wanted):
        value = self.arrays[side][cell] if (cell := self.cell(side, starts, index)) else 0
        return (value + INPUT_BIAS) * wanted if side == "x" else value

    def cell(self, side, starts, index):
        """Where a box's cell is in its array, if inside. Mosaic ignores an axis on which both have length 1."""
        box = list(self.tiling.owned_box if side == self.task.owns else self.tiling.halo_box)
        box[0] = 1 if self.tiling.stream.pitch > 1 else box[0]
        size, cell = self.task.sizes[side], []
        for start, i, axis, length, n in zip(starts, index, self.tiling.axes, box, size):
            cell.append(0 if length == n == 1 else start + i * axis.pitch)
        return (*cell, index[-1]) if all(0 <= i < n for i, n in zip(cell, size)) else None

    def shifted(self, values):
        stream = self.tiling.stream
        moved = {(row - stream.owned, *rest): value for (row, *rest), value in values.items()}
        return collections.Counter({index: value for index, value in moved.items() if 0 <= index[0] < stream.carry})


def kept(mask, index):
    wanted = mask(index[:-1])
    return wanted is None or bool(wanted)


class TilingTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("forward", "y", True, False),
        ("input_grad", "x", True, False),
        ("filter_grad", "y", False, True),
        ("fused_filter_grad", "x", False, True),
        ("both_grads", "x", True, True),
    )
    def test_random_tilings_give_exact_sums(self, owns, convolves, filter_grad):
        self.enter_context(mock.patch.object(coordinates, "jnp", np))
        rng = np.random.default_rng([ord(owns), convolves, filter_grad])
        for _ in range(COUNT):
            self.check(random_tiling(rng, owns, convolves, filter_grad), rng)

    def check(self, tiling, rng):
        task, spec = tiling.task, tiling.task.spec
        x, w, dy = (rng.integers(1, 50, spec.shape(role)).astype(float) for role in "xwy")
        model = Model(tiling, x[0], w, dy[0])
        model.run()
        x += INPUT_BIAS
        keywords = {name: getattr(spec, name) for name in ("stride", "padding", "dilation", "flip")}
        equal = lambda got, want, name: self.assertTrue(np.all(got == want), f"{name} of {tiling}")
        if task.convolves:
            (want,) = (
                testing.conv(x, w, **keywords)
                if task.owns == "y"
                else testing.conv_input_grad(dy, w, x.shape, **keywords)
            )
            equal(model.writes, 1, "writes")
            equal(model.out, want, "result")
            equal(model.total, (want + 1).sum(), "total")
        if task.filter_grad:
            equal(model.dw.reshape(w.shape), testing.conv_filter_grad(x, dy, w.shape, **keywords), "dw")
        if task.filter_grad and task.owns == "x" and task.live_tap is not None:
            equal(model.dbias, dy.reshape(-1, spec.multiplier).sum(0), "dbias")


class SharedMemoryTest(parameterized.TestCase):
    @parameterized.parameters(*PASSES)
    def test_a_card_of_compute_capability_12_gets_blocks_that_fit(self, pass_name):
        """On an H100 this layer's blocks take about 150 KiB."""
        ones, layout = (1, 1), Layout.channels_last(2)
        spec = ConvSpec(64, (112, 112), (3, 3), 96, 96, 96, (2, 2), (ones, ones), ones, False, layout, FLOAT32)
        self.enter_context(mock.patch.object(compat, "COPIES_CALL_THE_DRIVER_ON_12", False))
        problem = Problem.of(pass_name, spec, FLOAT32, Device("cuda", "RTX 5090", (12, 0), 170))
        run = jax.jit(lambda a, b: rows.run(problem, rows.configs(problem)[0], a, b))
        operands = (jax.ShapeDtypeStruct(shape, FLOAT32) for shape in problem.operand_shapes)
        with mosaic_core.artificial_shared_memory_limit(99 * 1024):
            self.assertIn("mosaic_gpu", run.trace(*operands).lower(lowering_platforms=("cuda",)).as_text())


if __name__ == "__main__":
    absltest.main()
