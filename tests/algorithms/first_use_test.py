"""The check of a kernel's first use, on real kernels: run on a GPU, interpreted elsewhere."""

import unittest
import warnings
from unittest import mock

import jax
import pytest
from absl.testing import absltest

import jconv
from jconv import compat, testing
from jconv.algorithms.mosaic.rows import predicated
from jconv.planning.plans import Plan
from jconv.planning.tuning import checker, checks, profiler
from tests.algorithms import pallas_pointwise_test as pointwise
from tests.algorithms import pallas_rows_fused_test
from tests.algorithms.pallas_rows_test import ROWS
from tests.algorithms.pallas_windows_test import WINDOWS
from tests.cases import ON_GPU, Case, ConvTestCase, depthwise, random

PLAIN = depthwise((2, 5, 4, 58), (3, 2), padding="SAME", dilation=2, dtype="float16")


@pytest.mark.long
@unittest.skipUnless(ON_GPU or compat.HAS_GPU_INTERPRETER, "interpreting kernels needs JAX 0.11")
class FirstUseTest(ConvTestCase):
    check_fused = pallas_rows_fused_test.ResultsTest.check_fused

    def setUp(self):
        super().setUp()
        self.enter_context(jconv.options(interpret=not ON_GPU))
        self.enter_context(mock.patch.object(Plan, "expected_us", None))  # It would leave these small layers unfused.
        self.enter_context(mock.patch.object(checks, "_unshared", {}))
        self.enter_context(mock.patch.object(checker, "_warned", set()))
        self.enter_context(mock.patch.object(checks, "applies", return_value=True))
        self.checked = self.enter_context(mock.patch.object(profiler, "check", wraps=profiler.check))
        self.warnings = self.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always", UserWarning)
        jax.clear_caches()
        self.addCleanup(jax.clear_caches)

    def assert_passed(self, *passes, fused):
        works = [call.args[0].problem.work for call in self.checked.call_args_list]
        self.assertCountEqual([(work.passes, work.is_fused) for work in works], [(each, fused) for each in passes])
        self.assertEqual({why for found in checks._unshared.values() for why in found.values()}, {None})

    def test_fused_plain_loads_pass(self):
        names = ["input_scale", "input_bias", "residual"]
        self.check_fused(PLAIN, names, input_activation="relu6", activation="silu", moments=True)
        self.assert_passed(("forward",), ("input_grad", "filter_grad"), fused=True)

    def test_fused_windows_pass(self):
        case = Case((2, 5, 4, 32), (3, 2), 32, groups=2, padding="SAME", dtype="float16")
        layer = pointwise.in_kernels(case, WINDOWS, input_activation="relu", moments=True)
        pointwise.with_gradients(layer, case, pointwise.operands(case, [*pointwise.NORM, "bias"]))
        self.assert_passed(("forward",), ("input_grad", "filter_grad"), fused=True)

    def test_int8_windows_pass(self):
        x, w = Case((2, 5, 4, 32), (3, 2), 32, dtype="int8").operands()
        self.assert_close(jconv.conv(x, w, algorithm=WINDOWS), testing.conv(x, w))
        self.assert_passed(("forward",), fused=False)

    def test_plain_loads_that_are_wrong_give_way_or_raise(self):
        def halved(box, cell, value, store=predicated.Box.store):
            store(box, cell, value / 2)

        (x, w), bias = PLAIN.operands(), random((58,), seed=2)
        self.enter_context(mock.patch.object(predicated.Box, "store", halved))
        y = jconv.conv(x, w, bias, **PLAIN.keywords)
        self.assert_close(y, testing.conv(x, w, **PLAIN.keywords) + bias, rtol=1e-3)
        (warning,) = self.warnings
        self.assertRegex(str(warning.message), "pallas_rows failed its check .* differs from xla's")
        with self.assertRaisesRegex(jconv.UnsupportedError, "failed its check"):
            jconv.conv(x, w, bias, **PLAIN.keywords, algorithm=ROWS)


if __name__ == "__main__":
    absltest.main()
