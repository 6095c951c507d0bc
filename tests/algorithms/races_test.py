"""The kernels' waits, fences and bounds, under the interpreter's race detector.

The interpreter finishes a copy as soon as it starts, so its results need not show a missing wait.
"""

import contextlib
import io
import logging
import unittest
from unittest import mock

import jax
from absl.testing import absltest, parameterized
from jax.experimental.pallas import mosaic_gpu as plgpu

import jconv
from jconv import compat
from jconv.algorithms.mosaic.norm.tiling import Config
from tests.algorithms import pallas_norm_test as norms
from tests.algorithms import pallas_pointwise_test as pointwise
from tests.algorithms import pallas_windows_test as windows
from tests.algorithms.pallas_rows_fused_test import fused, operands, outputs_and_gradients
from tests.algorithms.pallas_rows_test import ROWS, random_ranking
from tests.cases import ON_GPU, Case, ConvTestCase, depthwise, sample

LONG = depthwise((1, 24, 3, 8), (3, 3), padding=1)  # Enough rows to go round every ring.


@contextlib.contextmanager
def finding_races(**patches):
    """Yields a list that gets the detector's reports. The keywords replace functions of Pallas meanwhile."""
    go_on = {"on_race": "warn"} if compat.INTERPRETER_RAISES_ON_RACE else {}
    strict = plgpu.InterpretGPUParams(detect_races=True, out_of_bounds_reads="raise", **go_on)
    patches["InterpretGPUParams"] = lambda **_: strict
    reports, printed = [], io.StringIO()
    jax.clear_caches()  # No kernel that was traced under other patches may serve.
    try:
        with (
            mock.patch.multiple(plgpu, **patches),
            contextlib.redirect_stdout(printed),
            mock.patch.object(logging.root, "handlers", [logging.StreamHandler(printed)]),
            jconv.options(interpret=True),
        ):
            yield reports
    finally:
        jax.clear_caches()
    # Warm-up steps all store past the array's end, and the detector does not know that those stores are dropped.
    reports += [r for r in printed.getvalue().split("RACE DETECTED")[1:] if "read of" in r or r.count(".emit") < 2]


@unittest.skipIf(ON_GPU or not compat.HAS_GPU_INTERPRETER, "needs the interpreter of JAX 0.11, on a CPU")
class RacesTest(ConvTestCase):
    @parameterized.parameters(
        (ROWS, LONG),
        (ROWS, depthwise((3, 5, 3, 3), (3, 3), stride=(2, 1), padding=2)),  # With plain loads.
        ("pallas_banded", depthwise((3, 20, 20, 1), (13, 13), padding="SAME", dtype="float16")),
    )
    def test_three_passes(self, algorithm, case):
        with finding_races() as reports, random_ranking(0):
            self.check(case, algorithm)
        self.assertEmpty(reports)

    def test_fused_passes(self):
        arrays = operands(LONG, ["input_scale", "bias", "residual"])
        with finding_races() as reports, random_ranking(1):
            jax.block_until_ready(outputs_and_gradients(fused, LONG, arrays, activation="relu", moments=True))
        self.assertEmpty(reports)

    def test_a_squeeze(self):
        case = depthwise((5, 4, 3, 8), (3, 3), padding=1)
        with finding_races() as reports, random_ranking(1):
            jax.block_until_ready(fused(case, operands(case, ["bias"]), pools=True))
        self.assertEmpty(reports)

    @parameterized.parameters(
        (1, None), *sample([*((seed, None) for seed in range(2, 8)), (0, "wait_smem_to_gmem")], 0)
    )
    def test_fused_products(self, seed, dropped):
        """The detector takes no copy past an array's edge, so whole tiles cover this layer."""
        case = pointwise.layer((1, 32, 40, 64), 64)
        arrays = pointwise.operands(case, [*pointwise.NORM, "input_residual"])
        layer = pointwise.in_kernels(case, input_activation="relu", moments=True, gives_input=True)
        patches = {dropped: lambda *_, **__: None} if dropped else {}
        with finding_races(**patches) as reports, pointwise.random_tilings(seed):
            jax.block_until_ready(pointwise.with_gradients(layer, case, arrays))
        self.assertEqual(bool(reports), bool(dropped), reports[:1])

    @parameterized.parameters(sample([*((seed, None) for seed in range(6)), (0, "commit_smem")], 1))
    def test_fused_windows(self, seed, dropped):
        """Whole boxes cover both its input and its output, and the padding is on the side that the interpreter adds."""
        case = Case((2, 16, 16, 64), (2, 1), 64, groups=(1, 4)[seed % 2], padding=((1, 0), (0, 0)), dtype="float16")
        arrays = pointwise.operands(case, ["input_scale", "residual"][seed % 3 :])
        layer = pointwise.in_kernels(case, windows.WINDOWS, moments=True)
        patches = {dropped: lambda *_, **__: None} if dropped else {}
        with finding_races(**patches) as reports, windows.random_tilings(seed):
            jax.block_until_ready(pointwise.with_gradients(layer, case, arrays))
        self.assertEqual(bool(reports), bool(dropped), reports[:1])

    @parameterized.parameters(sample([None, 4], 1))
    def test_norms(self, groups):
        """Whole tiles cover these rows. A last tile that is moved up stores what another block may."""
        norm = norms.norm_of((2, 256, 16), groups, norms.EVERY_STEP, "silu")
        with finding_races() as reports:
            jax.block_until_ready(norms.with_gradients(norm, norms.operands(norm)))
        self.assertEmpty(reports)

    @parameterized.parameters([False, *sample([True], 0)])
    def test_a_cluster_of_a_group_norm(self, dropped):
        norm = norms.norm_of((1, 128, 32), 4, norms.EVERY_STEP, "silu")
        patches = {"barrier_wait": lambda _: None, "barrier_arrive": lambda _: None} if dropped else {}
        with finding_races(**patches) as reports, norms.with_tiling(Config(32, 4, 8, 2, 4, 2, keeps=not dropped)):
            jax.block_until_ready(norms.with_gradients(norm, norms.operands(norm)))
        self.assertEqual(bool(reports), bool(dropped), reports[:1])

    @parameterized.named_parameters(
        ("fence", dict(commit_smem=lambda: None)),
        ("wait", dict(wait_smem_to_gmem=lambda n, wait=plgpu.wait_smem_to_gmem, **how: None if n else wait(n, **how))),
    )
    def test_finds_a_missing(self, patches):
        with finding_races(**patches) as reports, random_ranking(0):
            jconv.conv(*LONG.operands(), **LONG.keywords, algorithm=ROWS).block_until_ready()
        self.assertNotEmpty(reports)


if __name__ == "__main__":
    absltest.main()
