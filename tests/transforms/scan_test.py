"""Second derivatives through `scan`, which drops the rules of custom derivatives while it takes the first."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import lax

import jconv
import precision
from jconv.testing import assert_close
from tests.transforms import fusions
from tests.transforms.fusions import C
from tests.transforms.programs import normal

conv = functools.partial(fusions.conv, precision=None)  # Or `autocast` would keep it in float32.


def twice(f, x):
    return lax.scan(lambda h, _: (f(h), None), x, length=2)[0]


def curvature(f, x):
    """The Hessian of a loss of `f` in a scan, along one direction."""
    loss = lambda x: (twice(f, x) * normal(8, *x.shape)).sum()
    return jax.jit(lambda x: jax.jvp(jax.grad(loss), [x], [normal(9, *x.shape)])[1])(x)


def mixed_derivative(f, x):
    """The gradient is by another array, so it does not meet `f`, and its derivative by `x` does."""
    step = lambda pair: (jnp.sin(pair[0] * (h := f(pair[1]))), h)
    loss = lambda other, x: twice(step, (other, x))[0].sum()
    return jax.jit(lambda x: jax.jvp(lambda x: jax.grad(loss)(normal(8, *x.shape), x), [x], [x])[1])(x)


def in_two_passes(y):
    return (y - y.mean((0, 1, 2))) * lax.rsqrt(y.var((0, 1, 2)) + 1e-3)


def in_one_pass(y):
    mean = y.mean((0, 1, 2))
    return (y - mean) * lax.rsqrt((y * y).mean((0, 1, 2)) - mean * mean + 1e-3)


@pytest.mark.every_jax
class ScanTest(parameterized.TestCase):
    def test_a_variance_in_two_passes(self):
        f, x = lambda x: in_two_passes(conv(x, normal(1, 3, 3, 1, C))), normal(0, 2, 5, 6, C)
        self.assertIn("_centred", str(jax.make_jaxpr(precision.autocast(f))(x)))
        assert_close(curvature(precision.autocast(f), x), curvature(f, x), 1e-2)

    def test_the_moments_of_a_1x1_layer(self):
        wide, depthwise, x = normal(1, 1, 1, C, 4 * C), normal(2, 3, 3, 1, 4 * C) / 3, normal(0, 2, 5, 6, C)
        f = lambda x: conv(in_one_pass(conv(x, wide)), depthwise)[..., :C]
        self.assertIn("_sums_of_wide", str(jax.make_jaxpr(precision.autocast(f))(x)))
        assert_close(curvature(precision.autocast(f), x), curvature(f, x), 1e-2)

    @parameterized.parameters(curvature, mixed_derivative)
    def test_a_frozen_layer_whose_filter_is_prepared(self, derivative):
        w, x = normal(1, 9, 1, 4) / 3, normal(0, 2, 20, 4)
        f = lambda x: jnp.sin(jconv.conv(x, w, groups=4, padding=4, algorithm="fft"))
        assert_close(derivative(jconv.freeze(f, x), x), derivative(f, x), 1e-5)

    def test_zeros_that_are_rounded_to_half(self):
        w, x = normal(1, 3, 1, 4) / 2, np.maximum(normal(0, 2, 8, 4), 0)
        ids = np.broadcast_to(np.arange(8) // 5, (2, 8))
        f = lambda dtype: (
            lambda x: jnp.sin(jconv.causal_conv1d(x, w, segment_ids=ids, compute_dtype=dtype, out_dtype="float32")[0])
        )
        assert_close(curvature(f("float16"), x), curvature(f("float32"), x), 1e-2)


if __name__ == "__main__":
    absltest.main()
