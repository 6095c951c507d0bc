"""Gradients through means of so many values that their share is below the last digit of the rest."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jconv
import precision
from jconv import dither
from jconv.testing import assert_close
from tests.transforms.fusions import at_any_size, conv, fused, statistics
from tests.transforms.programs import normal

IMAGES, DEPTHWISE = (32, 128, 128), (3, 3, 1, 8)


def batch_norm(y):
    y, mean, squares = statistics(y)
    return (y - mean) * jax.lax.rsqrt(squares - mean**2 + 1e-5) * 0.75 + 1


def gated(h):
    return h * jax.nn.sigmoid(h.mean((1, 2), keepdims=True))


BLOCKS = {
    "widening": ((1, 1, 4, 8), lambda x, y: jax.nn.silu(batch_norm(y))),
    "narrowing": ((1, 1, 16, 8), lambda x, y: jax.nn.silu(batch_norm(y))),
    "depthwise": (DEPTHWISE, lambda x, y: jax.nn.silu(batch_norm(y))),
    "two passes": ((1, 1, 8, 8), lambda x, y: jax.nn.silu(jax.nn.standardize(y, (0, 1, 2), algorithm="stable") * 0.75)),
    "after a sum": ((1, 1, 8, 8), lambda x, y: jax.nn.silu(batch_norm(x + y))),
    "after a join": ((1, 1, 4, 4), lambda x, y: jax.nn.silu(batch_norm(jnp.concatenate([x, y], -1)))),
    "gated": ((1, 1, 8, 8), lambda x, y: gated(jax.nn.silu(batch_norm(y)))),
}


class CorrectionTest(parameterized.TestCase):
    @parameterized.parameters(*((name, "sm_90") for name in BLOCKS), ("widening", "sm_80"))
    def test_an_inputs_mean_stays_out_of_the_filters_gradient(self, name, target):
        """With the share lost, these are off by 15% to 99%."""
        self.enter_context(jconv.options(target=target))
        self.enter_context(at_any_size())
        shape, block = BLOCKS[name]
        x = 2 + normal(1, *IMAGES, 8 if shape is DEPTHWISE else shape[2])
        args = normal(0, *shape), x, normal(2, *DEPTHWISE), normal(3, *IMAGES, 8)

        def loss(w, x, after, weights, precision=None):
            return jnp.sum(conv(block(x, conv(x, w, precision)), after, precision) * weights)

        fast = precision.autocast(loss, dtype="bfloat16")
        self.assertNotEmpty(fused(fast, *args))
        want = jax.jit(jax.grad(lambda *args: loss(*args, "highest")))(*args)
        assert_close(jax.jit(jax.grad(fast))(*args), want, 0.05)


class DitherTest(parameterized.TestCase):
    @parameterized.product(dtype=[jnp.float16, jnp.bfloat16], share=[1 / 64, 1 / 8, 1])
    def test_a_share_survives_at_its_own_size(self, dtype, share):
        values, share = np.asarray(normal(0, 2**20, 2), dtype), np.float32(share * float(jnp.finfo(dtype).eps))
        moved = np.asarray(dither.applied(jnp.float32(values), 1, dtype))
        added = (moved + share).astype(dtype).astype(float) - moved.astype(dtype).astype(float)
        np.testing.assert_allclose(added.mean(), share, 0.05)

    @parameterized.parameters(jnp.float16, jnp.bfloat16)
    def test_no_value_moves_by_a_whole_digit(self, dtype):
        factors = np.asarray(dither.factors(jnp.arange(64), dtype), float)
        np.testing.assert_array_less(abs(factors - 1), float(jnp.finfo(dtype).eps) / 2)
        np.testing.assert_allclose(factors.mean(), 1, 1e-7)

    def test_float32_is_not_dithered(self):
        values = normal(0, 64, 2)
        np.testing.assert_array_equal(dither.applied(values, 1, jnp.float32), values)


if __name__ == "__main__":
    absltest.main()
