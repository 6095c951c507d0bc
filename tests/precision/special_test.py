import math

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest

import precision
from jconv import erfc
from tests.transforms.programs import ops


class ErfcTest(absltest.TestCase):
    def test_is_accurate_far_into_the_tail(self):
        x = np.arange(-9, 9, 2**-8, dtype=np.float32)  # Their squares are exact.
        value, slope = jax.jit(lambda x: jax.jvp(erfc.erfc, (x,), (jnp.ones_like(x),)))(x)
        np.testing.assert_allclose(value, np.vectorize(math.erfc)(x), rtol=1e-5)
        np.testing.assert_allclose(slope, -2 / math.sqrt(math.pi) * np.exp(-np.square(x, dtype=float)), rtol=1e-5)

    def test_limits(self):
        x = np.array([-np.inf, -1e30, 1e30, np.inf, np.nan], np.float32)
        np.testing.assert_array_equal(jax.jit(erfc.erfc)(x), [2, 2, 0, 0, np.nan])

    def test_replaces_only_the_erfc_of_an_activation(self):
        def f(w):
            return jax.lax.erfc(w @ w), jax.lax.erfc(w), precision.full_precision(jax.lax.erfc)(w @ w)

        self.assertLen(ops(precision.autocast(f), np.eye(2, dtype=np.float32), named={"erfc"}), 2)


if __name__ == "__main__":
    absltest.main()
