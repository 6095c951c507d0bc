"""Constants that fit half one by one, and not together."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jconv
import precision
from tests.transforms.programs import WRAPPERS, normal, relative_error

ROW = np.array([[1], [0], [0], [0]], np.float32)


@jax.custom_jvp
def masked(h):
    return h - 4e4 * ROW


masked.defjvp(lambda primals, tangents: (primals[0] - 4e4 * ROW, tangents[0]))

# Each masks the first row of the logits `h` with about -8e4, where `m` is 1.
MASKINGS = {
    "sum": lambda h, m: h + (m * -4e4 + m * -4e4),
    "difference": lambda h, m: h + (m * -4e4 - m * 4e4),
    "one_after_the_other": lambda h, m: h + m * -4e4 + m * -4e4,
    "many_small": lambda h, m: sum([m * -1e4] * 8, h),
    "scaled_later": lambda h, m: (h + m * -4e4) * 2,
    "divided_later": lambda h, m: (h + m * -4e4) / 0.5,
    "selected": lambda h, m: jnp.where(m > 0, -4e4, h) + jnp.where(m > 0, -4e4, 0.0),
    "boolean": lambda h, m: h - (m > 0) * 4e4 - (m > 0) * 4e4,
    "integer": lambda h, m: h + m * -40000 + m * np.int32(-40000),
    "arrays": lambda h, m: h + ROW * -4e4 + ROW * -4e4,
    "array_times_scalar": lambda h, m: h + m * (ROW * -400) * 200,
    "concatenated": lambda h, m: h + jnp.concatenate([m[:1] * -4e4, m[1:]]) + m * -4e4,
    "padded": lambda h, m: lax.pad(h[1:], -4e4, [(1, 0, 0), (0, 0, 0)]) + m * -4e4,
    "filled": lambda h, m: h.at[jnp.array([9, 1, 2, 3])].get(mode="fill", fill_value=-8e4),
    "least": lambda h, m: jnp.minimum(h, m * -4e4) + m * -4e4,
    "barrier": lambda h, m: sum(lax.optimization_barrier([h + m * -4e4, m * -4e4])),
    "out_of_a_branch": lambda h, m: h + lax.cond(m.any(), lambda: m * -4e4, lambda: m) + m * -4e4,
    "into_a_checkpoint": lambda h, m: jax.checkpoint(lambda h, a: h + a + a)(h, m * -4e4),
    "into_a_scan": lambda h, m: lax.map(lambda pair: pair[0] + pair[1] + pair[1], (h, m * -4e4)),
    "into_a_custom_derivative": lambda h, m: masked(h + m * -4e4),
}


EYE, SIGNS = np.eye(4, dtype=np.float32), np.float32([[1, -1, 1, -1]] * 2 + [[1, 1, -1, -1]] * 2)


def lax_conv(x, w):
    return lax.conv_general_dilated(x[None], w[None], (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))[0]


# For `x` of ones and `w = I`, each passes 65504 by its constants alone.
THROUGH_PRODUCTS = {
    "both_factors": lambda x, w: (x * 300) @ (w * 300),
    "before_and_after": lambda x, w: ((x * 300) @ w * 300) @ w,
    "two_products_on": lambda x, w: (jax.nn.relu((x * 300) @ w) @ w * 300) @ w,
    "masks": lambda x, w: ((x * -4e4) @ w + (x * -4e4) @ w) @ w,
    "matrices": lambda x, w: x @ (50 * EYE) @ (50 * jnp.eye(4)) @ (50 * EYE),
    "sum_of_terms": lambda x, w: x @ jnp.full((4, 4), 2e4),
    "sum_of_a_mask": lambda x, w: np.ones((4, 4), np.float32) @ (x * -2e4),
    "both_signs": lambda x, w: x @ (2e4 * SIGNS),
    "out_of_range_before": lambda x, w: (x * 1e5) @ w @ w,
    "a_root": lambda x, w: (x * jnp.sqrt(1e10)) @ w,
    "a_square": lambda x, w: (x * 300) ** 2 @ w,
    "a_sum": lambda x, w: (x * 2e4).sum(0, keepdims=True) @ w,
    "a_range": lambda x, w: (x * jnp.arange(4.0) * 3e4) @ w,
    "small_divisors": lambda x, w: (x / np.float32([1e-5, 1e-5, 1e-6, 1e-5])) @ w,
    "after_a_float32_op": lambda x, w: (jnp.tanh(x @ w) * 400) @ (w * 400),
    "after_a_norm": lambda x, w: (x * lax.rsqrt((x * x).mean()) * 1e5) @ w,
    "after_a_request": lambda x, w: jnp.dot(x * 300, w * 300, precision="highest") @ w,
    "residual": lambda x, w: ((h := jnp.tanh(x @ w) * 1e5) + h @ w) @ w,
    "lax_conv": lambda x, w: lax_conv(x, np.full((4, 4), 2e4, np.float32)),
    "jconv": lambda x, w: jconv.conv(x[None] * 300, w[None] * 300),
    "transposed": lambda x, w: jconv.conv_transpose(x[None], np.full((1, 1, 4), 2e4, np.float32)),
    "out_of_a_branch": lambda x, w: lax.cond(x.any(), lambda: (x * 300) @ w, lambda: x) @ (w * 300),
    "into_a_scan": lambda x, w: lax.map(lambda rows: rows @ (w * 300), x[None] * 300),
    "custom_derivative": lambda x, w: WRAPPERS["custom_vjp"](jnp.matmul)(x * 300, w * 300),
}


def deep(block):
    return lambda x, w: functools.reduce(lambda h, _: block(h, w), range(20), x * 255 - 128)


HE = np.asarray(normal(0, 16, 16)) / 8**0.5
HARMLESS = {
    "residual": deep(lambda h, w: h + jax.nn.relu(h @ w) @ w),
    "known_weights": deep(lambda h, w: jax.nn.relu(h @ HE)),
    "norms": deep(lambda h, w: 20 * (h * lax.rsqrt((h * h).mean())) @ w),
    "divisions": deep(lambda h, w: 20 * (h / jnp.linalg.norm(h)) @ w),
    "dead_channels": deep(lambda h, w: (h @ (HE / 8)) * np.float32([300] + [5] * 15)),
    "guarded_divisions": deep(lambda h, w: 20 * (h / jnp.maximum(jnp.linalg.norm(h), 1e-12)) @ w),
    "gains": lambda x, w: functools.reduce(lambda h, _: jax.nn.relu(h @ w) * 2, range(20), x),
    "undone": lambda x, w: (x * 1e4) @ (HE * 1e-4) @ (w * 1e4),
    "clipped": lambda x, w: jax.nn.relu6((x * 1e4) @ w) @ (w * 1e3),
    "nan_to_num": lambda x, w: jnp.nan_to_num(x) @ w,
}


def attention(masking):
    return lambda q, m: jax.nn.softmax(masking(q @ q.T, m)) @ q


class ConstantsTest(parameterized.TestCase):
    @parameterized.parameters(*MASKINGS)
    def test_masks_do_not_overflow(self, name):
        f, args = attention(MASKINGS[name]), (jnp.eye(4), jnp.asarray(ROW))
        got, want = (
            jax.jit(lambda *args, g=g: jax.jvp(g, args, (args[0], 0 * ROW)))(*args) for g in (precision.autocast(f), f)
        )
        self.assertTrue(np.isfinite(got).all())
        # Next to 4e4, half keeps nothing of the masked row's logits. The other rows are unharmed.
        self.assertLess(relative_error(np.array(got)[:, 1:], np.array(want)[:, 1:]), 2e-3)

    def test_nor_when_frozen(self):
        f = lambda q: attention(MASKINGS["sum"])(q, jnp.asarray(ROW))
        self.assertLess(
            relative_error(jconv.freeze(precision.autocast(f), jnp.eye(4))(jnp.eye(4)), f(jnp.eye(4))), 2e-3
        )

    @parameterized.parameters((300, 1e-3), (1e-4, 1e3))
    def test_factors_that_leave_the_range_before_a_product(self, factor, weight):
        f = lambda x, w: ((x @ x) * factor * factor) @ w
        args = jnp.eye(4), weight * jnp.eye(4)
        self.assertLess(relative_error(precision.autocast(f)(*args), f(*args)), 1e-3)

    @parameterized.parameters(
        lambda h, m: h + m * -4e4,
        lambda h, m: h + m * -1e4 + m * -1e4,
        lambda h, m: jnp.clip(h, -6e4, 6e4) * 2,
    )
    def test_what_fits_stays_in_half(self, masking):
        rows = precision.explain(lambda q, m: masking(q @ q.T, m) @ q, jnp.eye(4), ROW)
        self.assertEqual([row.compute_dtype for row in rows][-2:], [jnp.float16] * 2)

    @parameterized.parameters(*THROUGH_PRODUCTS)
    def test_constants_are_followed_through_products(self, name):
        f, args = THROUGH_PRODUCTS[name], (jnp.ones((4, 4)), jnp.eye(4))
        got, want = jax.jit(lambda *args: (jax.vjp(precision.autocast(f), *args)[0], f(*args)))(*args)
        self.assertGreater(np.abs(want).max(), 65504)
        self.assertLess(relative_error(got, want), 2e-3)

    @parameterized.parameters(*HARMLESS)
    def test_depth_alone_keeps_nothing_from_half(self, name):
        rows = precision.explain(HARMLESS[name], HE, HE)
        self.assertEqual({row.compute_dtype.name for row in rows if row.op == "dot_general"}, {"float16"})


if __name__ == "__main__":
    absltest.main()
