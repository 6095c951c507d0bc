import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jconv
import precision
from jconv.primitives import spec_of
from tests.precision.autocast_test import matrices, product_dtypes
from tests.transforms.programs import WRAPPERS, normal, ops, relative_error, with_derivative

PRODUCTS = {
    "dot": jnp.dot,
    "lax": lambda x, w, precision: lax.conv(x[..., None], w[..., None], (1,), "SAME", precision)[..., 0],
    "jconv": lambda x, w, precision: jconv.conv(x[None], w[None], precision=precision)[0],
    "depthwise": lambda x, w, precision: jconv.conv(x[None], w[:1, None], groups=8, precision=precision)[0],
}


def in_a_block(f):
    def blocked(*args):
        with jax.default_matmul_precision("highest"):
            return f(*args)

    return blocked


class RequestTest(parameterized.TestCase):
    def assert_products_in(self, dtype, f):
        for fast in with_derivative("", precision.autocast(f)), precision.autocast(with_derivative("", f)):
            self.assertEqual(set(product_dtypes(fast, *matrices())), {dtype})

    def test_a_matrix_exponential(self):
        a = normal(0, 16, 16) / 2
        self.assertLess(relative_error(precision.autocast(jax.scipy.linalg.expm)(a), jax.scipy.linalg.expm(a)), 1e-5)

    def test_angles(self):
        f = lambda rates: jnp.sin(jnp.einsum("t,k->tk", jnp.arange(4096.0), rates, precision="highest"))
        rates = normal(0, 4)
        np.testing.assert_allclose(precision.autocast(f)(rates), f(rates), atol=1e-6)
        (row,) = (row for row in precision.explain(f, rates) if row.op == "dot_general")
        self.assertEqual((row.compute_dtype, row.reason), (jnp.float32, "asks for precision"))

    @parameterized.product(
        [
            dict(ambient=None, asked="high", dtype="float32"),
            dict(ambient=None, asked="default", dtype="float16"),
            dict(ambient="tensorfloat32", asked="highest", dtype="float32"),
            dict(ambient="highest", asked="highest", dtype="float16"),
            dict(ambient="F32_F32_F32", asked=None, dtype="float16"),
            dict(ambient="TF32_TF32_F32", asked=None, dtype="float16"),
            dict(ambient="TF32_TF32_F32", asked="highest", dtype="float32"),
            dict(ambient="BF16_BF16_F32", asked="high", dtype="float32"),
        ],
        product=list(PRODUCTS),
    )
    def test_only_more_than_the_default_is_a_request(self, ambient, asked, dtype, product):
        with jax.default_matmul_precision(ambient):
            self.assert_products_in(dtype, functools.partial(PRODUCTS[product], precision=asked))

    @parameterized.parameters((None, "float16"), ("highest", "float32"))
    def test_a_routed_layer_under_an_ambient_algorithm(self, asked, dtype):
        with jax.default_matmul_precision("TF32_TF32_F32"):
            self.assert_products_in(dtype, jconv.accelerate(functools.partial(PRODUCTS["lax"], precision=asked)))

    @parameterized.parameters(
        ("F32_F32_F32",), ("BF16_BF16_F32",), (lax.DotAlgorithm(*[jnp.float32] * 3),), (("default", "highest"),)
    )
    def test_a_request_reaches_xla_as_it_was_made(self, asked):
        f = functools.partial(jnp.dot, precision=asked)
        got, want = (ops(g, *matrices(), named={"dot_general"})[0].params for g in (precision.autocast(f), f))
        self.assertEqual(got, want)

    @parameterized.parameters("plain", "scan", "custom_jvp")
    def test_a_block_inside_the_function_is_a_request(self, name):
        self.assert_products_in("float32", in_a_block(WRAPPERS[name](lambda x, w: x @ w)))

    def test_a_block_around_a_custom_vjp_holds_its_rule(self):
        fast = precision.autocast(in_a_block(WRAPPERS["custom_vjp"](lambda x, w: x @ w)))
        self.assertEqual(set(product_dtypes(with_derivative("", fast), *matrices())), {"float32"})

    def test_its_neighbours_still_run_in_half(self):
        f = WRAPPERS["custom_jvp"](lambda x, w: jnp.dot(x @ w, w, precision="highest") @ w)
        self.assertEqual(product_dtypes(precision.autocast(f), *matrices()), ["float16", "float32", "float16"])

    @parameterized.parameters(jconv.accelerate, precision.autocast, lambda f: jconv.freeze(f, *matrices()))
    def test_a_fused_layer_keeps_its_request(self, rewrite):
        f = lambda x, w: jax.nn.relu(PRODUCTS["depthwise"](x, w, "highest") + w[0])
        (spec,) = (spec_of(op.params) for op in ops(rewrite(f), *matrices()) if op.name.startswith("jconv"))
        self.assertEqual((spec.compute_dtype, spec.precision), (jnp.float32, lax.Precision.HIGHEST))


if __name__ == "__main__":
    absltest.main()
