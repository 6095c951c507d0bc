"""The benchmark of `pallas_windows`, on layers small enough to interpret, with a stand-in for the card's clock."""

import unittest
from unittest import mock

import pytest
from absl.testing import absltest, parameterized

from benchmarks import timing, windows
from jconv import compat
from jconv.algorithms import Device, load
from tests.cases import ON_GPU


class WindowsTest(parameterized.TestCase):
    def test_a_hopper_card_takes_every_row(self):
        for row in windows.ROWS:
            problem = row.problem().replace(device=Device("cuda", None, (9, 0)), interpret=False)
            self.assertIsNone(load("pallas_windows").why_not(problem), row)

    @parameterized.parameters(
        ("bias, residual, ReLU", "0 / 7 / 7 | – | – |"), ("filter gradient", "– | – | 0 / 7 / 7 |")
    )
    @pytest.mark.long
    @unittest.skipUnless(ON_GPU or compat.HAS_GPU_INTERPRETER, "interpreting kernels needs JAX 0.11")
    def test_a_row_is_compared_and_printed(self, work, cells):
        row = windows.Row((1, 4, 4, 16), work)
        clock = dict(copies_needed=lambda _: 1, kernel_time=lambda *_: timing.Timing(7.0, {}))
        with mock.patch.multiple(timing, **clock):
            table = windows.table([windows.prepare((row, 1))()], bytes_per_us=1e9)
        self.assertIn(f"| (1, 4x4, 16) | {cells}", table.splitlines())


if __name__ == "__main__":
    absltest.main()
