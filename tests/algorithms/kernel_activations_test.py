"""The kernels' own forms of the activations, run in lax, against float64."""

import jax
import numpy as np
from absl.testing import absltest, parameterized
from scipy import special

from jconv.algorithms.mosaic import activations

EVERY_FLOAT16 = np.arange(2**16, dtype="uint16").view("float16")
FINITE = EVERY_FLOAT16[np.isfinite(EVERY_FLOAT16)].astype(float)


def value_and_slope(name, x, dtype="float16"):
    activation = activations.of(name, np.dtype(dtype))
    both = jax.jit(lambda x: (activation.apply(x), activation.pull_back(x, jax.lax.full_like(x, 1))))
    return tuple(np.asarray(result, float) for result in both(np.asarray(x, "float32")))


class NamedTest(parameterized.TestCase):
    def test_half_gelu_is_well_inside_float16s_rounding(self):
        x = FINITE
        value, slope = value_and_slope("gelu", x)
        want = x * special.ndtr(x)
        np.testing.assert_array_less(np.abs(value - want), np.maximum(1e-4 * np.abs(want), 6e-9))
        want = special.ndtr(x) + x * np.exp(-x * x / 2) / np.sqrt(2 * np.pi)
        np.testing.assert_array_less(np.abs(slope - want), 1e-4 * special.ndtr(x) + 2e-9)

    def test_half_gelu_at_the_ends(self):
        ends = [np.nan, np.inf, 3e38, 14, 0, -15, -3e38]  # At -14 the slope is subnormal, which a GPU keeps.
        value, slope = value_and_slope("gelu", ends)
        np.testing.assert_array_equal(value, np.float32([np.nan, np.inf, 3e38, 14, 0, 0, 0]))
        np.testing.assert_array_equal(slope, [np.nan, 1, 1, 1, 0.5, 0, 0])

    def test_sigmoid_and_silu(self):
        x, s = FINITE, special.expit(FINITE)
        for name, want in ("sigmoid", (s, s * (1 - s))), ("silu", (x * s, s + x * s * (1 - s))):
            value, slope = value_and_slope(name, x)
            np.testing.assert_allclose(value, want[0], rtol=2e-6, atol=1e-9)
            np.testing.assert_allclose(slope, want[1], atol=5e-6)


if __name__ == "__main__":
    absltest.main()
