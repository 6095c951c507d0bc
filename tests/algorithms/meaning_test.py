"""Unasked, an algorithm keeps lax's meaning: zeros, signs, and which inputs reach which outputs."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jconv
from jconv import compat, testing
from jconv.algorithms import Device
from tests import cases
from tests.cases import depthwise

ON_HOPPER = (Device.of().compute_capability or (0, 0))[0] == 9


class MeaningTest(cases.ConvTestCase):
    def test_zeros_stay_zero_and_sums_of_squares_have_a_root(self):
        x, w = np.zeros((1, 40, 40, 2), "float32"), np.ones((15, 15, 1, 2), "float32")
        x[:, 10:15, 10:15] = 1
        layout = "NHWC", "HWIO", "NHWC"
        f = lambda x: jnp.sqrt(lax.conv_general_dilated(x * x, w, (1, 1), "SAME", None, None, layout, 2))
        want = np.sqrt(testing.conv(x, w, groups=2, padding="SAME"))
        np.testing.assert_allclose(jax.jit(jconv.accelerate(f))(x), want, rtol=1e-6, atol=0)

    def test_the_future_does_not_reach_the_past(self):
        x, w = cases.random((1, 512, 2)), cases.random((256, 2), seed=1)
        layer = jax.jit(lambda x: jconv.causal_conv1d(x, w)[0])
        before = np.asarray(layer(x))
        self.assert_close(before, testing.causal_conv1d(x, w))
        for value in (1e8, np.inf, np.nan):
            after = np.asarray(layer(np.where(np.arange(512)[:, None] == 500, np.float32(value), x)))
            np.testing.assert_array_equal(after[:, :500], before[:, :500])
            np.testing.assert_allclose(after[0, 500:], value * w[:-13:-1], rtol=1e-2)

    @parameterized.parameters(
        ("banded", depthwise((2, 13, 19, 2), (3, 5), stride=(1, 2))),
        ("pallas_banded", depthwise((2, 11, 19, 1), (3, 5), dtype="float16")),
    )
    def test_infinities_and_nans_stay_in_their_windows(self, algorithm, case):
        if algorithm == "pallas_banded":
            if not ON_HOPPER and not compat.HAS_GPU_INTERPRETER:
                self.skipTest("needs a Hopper card, or the interpreter of JAX 0.11")
            self.enter_context(jconv.options(interpret=not ON_HOPPER))
        (x, w), keywords = case.operands(), case.keywords
        dy = cases.random(testing.conv(x, w, **keywords).shape, case.dtype, seed=2)
        bad_x, bad_dy = x.copy(), dy.copy()
        bad_x[0, 0, :2, 0], bad_x[1, -1, -1, 0] = np.inf, np.nan
        bad_dy[0, 4, 2:4, 0], bad_dy[1, 0, -1, 0] = -np.inf, np.nan
        with jconv.options(algorithm=algorithm), np.errstate(invalid="ignore"):
            for name, arrays, shape in [
                ("conv", (bad_x, w), ()),
                ("conv_input_grad", (bad_dy, w), (x.shape,)),
                ("conv_filter_grad", (bad_x, dy), (w.shape,)),
            ]:
                got = np.asarray(getattr(jconv, name)(*arrays, *shape, **keywords, precision="highest"))
                want = getattr(testing, name)(*arrays, *shape, **keywords)
                finite = np.isfinite(want)
                self.assertTrue(finite.any() and np.isinf(want).any() and np.isnan(want).any())
                np.testing.assert_array_equal(got[~finite], want[~finite], name)
                self.assert_close(got[finite], want[finite], name)


class ComparisonTest(cases.ConvTestCase):
    @parameterized.parameters("float32", "float16", "bfloat16")
    def test_four_zeroed_values_among_half_a_million_fail(self, dtype):
        want = cases.random(2**19, "float64")
        got = want.astype(jnp.dtype(dtype))
        self.assert_close(got, want)
        got[np.flatnonzero(abs(abs(want) - 70 * cases.RTOL[dtype]) < 10 * cases.RTOL[dtype])[:4]] = 0
        testing.assert_close(got, want, cases.RTOL[dtype])  # Their norm does not show them.
        with self.assertRaisesRegex(AssertionError, "has 4 wrong values"):
            self.assert_close(got, want)


if __name__ == "__main__":
    absltest.main()
