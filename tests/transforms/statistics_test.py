"""The pattern that takes a batch norm's two sums in one pass, against the same function in float32."""

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized

import jconv
import precision
from jconv.testing import assert_close
from tests.transforms.fusions import FusionTestCase, conv, operands, statistics, walk


def normalised(arrays, dtype=jnp.float32):
    y, mean, squares = statistics(conv(arrays["x"].astype(dtype), arrays["v"].astype(dtype)).astype(jnp.float32))
    return jnp.sin((y - mean) * jax.lax.rsqrt(squares - mean**2 + 1e-5) * arrays["s"])


def behind_a_barrier(f, *args):
    return [op.inputs[0].aval.dtype for op in walk(f, *args) if op.name == "optimization_barrier"]


class StatisticsTest(FusionTestCase):
    @parameterized.parameters(precision.autocast(normalised), jconv.accelerate(lambda a: normalised(a, jnp.float16)))
    def test_both_sums_read_one_half_array(self, fast):
        self.assertEqual(behind_a_barrier(fast, operands()), [jnp.float16])
        self.assert_agree(fast, normalised, operands(), rtol=3e-3)

    def test_second_derivatives(self):
        arrays = operands()
        second = lambda f: jax.jit(lambda a: jax.jvp(jax.grad(lambda a: f(a).sum()), [a], [a | {"v": a["v"] ** 2}])[1])
        assert_close(second(precision.autocast(normalised))(arrays)["v"], second(normalised)(arrays)["v"], 1e-2)

    def test_a_division_between_two_stages_is_made_once(self):
        def f(arrays):
            y = conv(arrays["x"], arrays["v"])
            return (y[None].sum(0) / 2).sum((0, 1, 2)), (y * y).sum((0, 1, 2))

        assert_close(precision.autocast(f)(operands())[0], f(operands())[0], 3e-3)

    def test_float32_is_left_alone(self):
        self.assertEmpty(behind_a_barrier(jconv.accelerate(normalised), operands()))


if __name__ == "__main__":
    absltest.main()
