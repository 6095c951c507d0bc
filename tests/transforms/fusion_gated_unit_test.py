"""A gated unit gives what it did, and its gradient is no concatenation."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jconv
import precision
from tests import cases
from tests.transforms.fusions import under_a_mesh, walk
from tests.transforms.programs import normal, relative_error


def of_halves(f, axis=-1):
    return lambda x: f(*jnp.split(x, 2, axis))


UNITS = {
    "glu": jax.nn.glu,
    "swiglu": of_halves(lambda a, b: jax.nn.silu(a) * b),
    "geglu": of_halves(lambda a, b: a * jax.nn.gelu(b)),
    "reglu": of_halves(lambda a, b: a * jax.nn.relu(b)),
}
X = normal(0, 4, 5, 12).astype("float16")


def gradient(f):
    return jax.grad(lambda x: jnp.sin(f(x).astype("float32")).sum())


def concatenates(f, x=X):
    return any(op.name == "concatenate" for op in walk(gradient(f), x))


class GatedUnitTest(parameterized.TestCase):
    def setUp(self):
        self.enterContext(jconv.options(target=None if cases.ON_GPU else "sm_90"))

    def assert_right(self, transform, f, x=X):
        """Against float32."""
        got, want = jax.jit(transform(jconv.accelerate(f)))(x), jax.jit(transform(f))(x.astype("float32"))
        self.assertLess(relative_error(np.asarray(got), np.asarray(want)), 2e-3)

    @parameterized.parameters(*UNITS)
    def test_values_and_gradients(self, name):
        self.assertFalse(concatenates(jconv.accelerate(UNITS[name])))
        for transform in lambda f: f, gradient:
            self.assert_right(transform, UNITS[name])

    def test_other_derivatives_and_vmap(self):
        self.assert_right(lambda f: jax.jacfwd(gradient(f)), jax.nn.glu, X[0])

    def test_under_autocast(self):
        self.assertFalse(concatenates(precision.autocast(lambda x: jax.nn.glu(x @ jnp.eye(12))), X.astype("float32")))

    @parameterized.parameters("Explicit", "Auto")
    def test_a_split_batch(self, kind):
        with under_a_mesh(getattr(jax.sharding.AxisType, kind)):
            self.assert_right(gradient, jax.nn.glu, jax.device_put(X, jax.P("data")))

    def test_halves_on_different_devices(self):
        with under_a_mesh(jax.sharding.AxisType.Explicit):
            self.assert_right(gradient, jax.nn.glu, jax.device_put(X, jax.P(None, None, "data")))

    def test_a_nan_reaches_what_it_did(self):
        x = jnp.asarray(X).at[0, 0, 0].set(np.nan).at[1, 1, 7].set(np.nan)
        np.testing.assert_array_equal(*(np.isnan(gradient(f)(x)) for f in (jconv.accelerate(jax.nn.glu), jax.nn.glu)))

    @parameterized.named_parameters(
        ("another axis", of_halves(lambda a, b: a * jax.nn.sigmoid(b), 0)),
        ("a value that is read again", of_halves(lambda a, b: a * jax.nn.sigmoid(b) + a)),
        ("a gate that is read again", of_halves(lambda a, b: a * jax.nn.sigmoid(b) + b)),
        ("a sum", of_halves(lambda a, b: a + jax.nn.sigmoid(b))),
        ("float32", lambda x: jax.nn.glu(x.astype("float32"))),
    )
    def test_a_near_miss(self, f):
        self.assertTrue(concatenates(jconv.accelerate(f)))


if __name__ == "__main__":
    absltest.main()
