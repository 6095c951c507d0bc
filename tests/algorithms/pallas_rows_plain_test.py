"""The row-streaming kernels with plain loads: run on a GPU, even one with a copy engine, and else interpreted."""

import contextlib
import unittest
from unittest import mock

import jax
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jconv
from jconv import compat, testing
from jconv.algorithms.mosaic import launch
from jconv.planning.plans import Plan
from tests.algorithms import layers, pallas_rows_fused_test, pallas_rows_test
from tests.algorithms.pallas_rows_test import ROWS, lower_for_cuda, random_layers, random_ranking, structs
from tests.cases import LONG, ON_GPU, ConvTestCase, depthwise, sample, three_passes

needs_time = unittest.skipUnless(ON_GPU or LONG, "needs a GPU, or JCONV_LONG_TESTS=1")


@contextlib.contextmanager
def plain_loads():
    """Gives every layer plain loads. No program that was compiled with the other kind may serve."""
    jax.clear_caches()
    with mock.patch.object(launch, "has_fast_copies", return_value=False):
        yield
    jax.clear_caches()


class _WithPlainLoads(absltest.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.enterClassContext(plain_loads())


@needs_time
class BareTest(_WithPlainLoads, pallas_rows_test.ResultsTest):
    pass


@needs_time
class FusedTest(_WithPlainLoads, pallas_rows_fused_test.ResultsTest):
    def setUp(self):
        super().setUp()
        self.enter_context(mock.patch.object(Plan, "expected_us", None))  # It would leave some small layers unfused.


def with_odd_channels(cases):
    """Counts that the copy engine refuses. They allow vectors of one, two and, in half precision, four."""
    for i, case in enumerate(cases):
        counts = (3, 58, 130) if case.dtype == "float32" else (3, 58, 12)
        yield i, layers.with_channels(case, counts[i % 3])


@unittest.skipUnless(ON_GPU or compat.HAS_GPU_INTERPRETER, "interpreting kernels needs JAX 0.11")
class OddChannelsTest(ConvTestCase):
    check_fused = pallas_rows_fused_test.ResultsTest.check_fused

    def setUp(self):
        super().setUp()
        self.enter_context(jconv.options(interpret=not ON_GPU))

    @parameterized.parameters(sample(list(with_odd_channels(random_layers(45, seed=3))), 12 if ON_GPU else 1))
    def test_random_layers_under_random_tilings(self, seed, case):
        with random_ranking(seed):
            self.check(case, ROWS)

    @needs_time
    @parameterized.parameters(sample(list(with_odd_channels(random_layers(24, seed=4))), 6))
    def test_random_fusions_under_random_tilings(self, seed, case):
        names, steps = pallas_rows_fused_test.random_fusion(case, seed)
        with random_ranking(seed):
            self.check_fused(case, names, **steps)

    def test_between_two_batch_norms(self):
        case = depthwise((3, 5, 3, 58), (3, 2), padding="SAME", dtype="float16")
        with pallas_rows_fused_test.recording_fused_kernels() as taken:
            self.check_fused(case, ["input_scale", "input_bias"], input_activation="relu6", moments=True)
        self.assertEqual(taken, [True, True])

    @parameterized.parameters((-5, 4), (4, -5))
    def test_a_layer_that_reads_only_padding(self, low, high):
        case = depthwise((2, 4, 3), (2,), padding=((low, high),))
        x, w = case.operands()
        for result in three_passes(case, ROWS, x, w, np.ones((2, 2, 3), "float32")):
            np.testing.assert_array_equal(result, 0)

    def test_nans_beside_an_edge_in_memory_stay_out(self):
        """Past a row's end lies the next row's start, past an image the next image, and past a channel the first."""
        case = depthwise((3, 4, 5, 3), (3, 3), padding=1)
        x, w = case.operands()
        x[1, 2, 0, 1] = x[0, -1, -1, 2] = x[2, 0, 2, 0] = np.nan
        y, want = jconv.conv(x, w, **case.keywords, algorithm=ROWS), testing.conv(x, w, **case.keywords)
        self.assertEqual(np.isnan(want).sum(), 6 + 4 + 6)
        np.testing.assert_allclose(y, want, atol=1e-5, equal_nan=True)


class ChoiceTest(parameterized.TestCase):
    def plan(self, case, target, **options):
        with jconv.options(target=target, tuning="heuristic", **options):
            return jconv.plan(*structs(case), **case.keywords)

    @unittest.skipIf(compat.MOSAIC_NEEDS_HOPPER, "needs JAX 0.11")
    @parameterized.parameters(
        (depthwise((32, 28, 28, 192), (7, 7), padding=3, dtype="float16"), ROWS),
        (depthwise((32, 28, 28, 58), (7, 7), stride=2), ROWS),
        (depthwise((4, 512, 256), (4,), padding="CAUSAL", dtype="bfloat16"), ROWS),
        (depthwise((32, 28, 28, 192), (3, 3), dilation=2), ROWS),
        (depthwise((32, 28, 28, 192), (3, 3), 2), ROWS),
        (depthwise((2, 8, 28, 28, 64), (3, 3, 3)), ROWS),
        (depthwise((32, 28, 28, 192), (3, 3), dtype="float16"), ROWS),
        (depthwise((32, 28, 28, 192), (5, 5), stride=2), ROWS),
        (depthwise((1, 256, 256, 3), (7, 7), dtype="float16"), "xla"),
    )
    def test_an_a100_takes_all_but_the_thinnest_layers(self, case, algorithm):
        plan = self.plan(case, "sm_80")
        self.assertEqual({each.algorithm for each in (plan.forward, plan.input_grad, plan.filter_grad)}, {algorithm})

    def test_an_h100_uses_them_for_what_its_copy_engine_refuses(self):
        case = depthwise((32, 28, 28, 58), (3, 3), dtype="float16")
        self.assertEqual(self.plan(case, "sm_90").forward.algorithm, ROWS)

    def test_an_old_card_or_an_old_jax_is_refused_with_the_reason(self):
        case = depthwise((32, 28, 28, 192), (7, 7))
        self.assertIn("this card has 7.5", self.plan(case, "sm_75").forward.rejected[ROWS])
        with mock.patch.object(compat, "MOSAIC_NEEDS_HOPPER", True):
            self.assertIn("JAX 0.11", self.plan(case, "sm_86").forward.rejected[ROWS])


@pytest.mark.every_jax
@unittest.skipIf(ON_GPU, "a program is lowered for the card that is here")
class LoweringTest(parameterized.TestCase):
    @parameterized.parameters(("sm_80", 1, "ld.global.nc.v2.b32"), ("sm_120", 2, "ld.global.nc.b16"))
    def test_it_has_nothing_of_the_copy_engine(self, target, multiplier, load):
        if target == "sm_80" and compat.MOSAIC_NEEDS_HOPPER:
            self.skipTest("needs JAX 0.11")
        case = depthwise((8, 4096, 2048), (2,), multiplier, padding="CAUSAL", dtype="bfloat16")
        with mock.patch.object(compat, "COPIES_CALL_THE_DRIVER_ON_12", True):
            text = lower_for_cuda(case, target=target)
        self.assertIn(load, text)
        self.assertNotRegex(text, r"cp\.async|mbarrier\.(arrive|try_wait)|fence\.proxy|setmax")

    @parameterized.parameters(("sm_90", 64, "f32"), ("sm_90", 58, "f32"), ("sm_100", 64, "f16"))
    def test_a_kernel_that_is_checked_gets_its_filter_as_in_the_check(self, target, channels, dtype):
        x, w = np.ones((8, 64, channels), "float16"), np.ones((7, 1, channels), "float32")
        layer = jax.jit(lambda x, w: jconv.conv(x, w, groups=channels, compute_dtype="float16", algorithm=ROWS))
        with jconv.options(target=target):
            text = layer.trace(x, w).lower(lowering_platforms=("cuda",)).as_text()
        self.assertRegex(text, rf"@mosaic_gpu.*: \(tensor<\w+f16>, tensor<\w+x{dtype}>")


if __name__ == "__main__":
    absltest.main()
