"""Gradients through means of so many values that their share is below the last digit of the rest."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jconv
import precision
from jconv import dither
from jconv.primitives import dithered
from jconv.testing import assert_close
from tests.transforms.fusions import at_any_size, conv, fused, statistics, under_a_mesh
from tests.transforms.programs import normal

IMAGES, DEPTHWISE = (32, 128, 128), (3, 3, 1, 8)
BOUND = 0.08  # A share survives within a few percent, and here it is several times the whole gradient.


def batch_norm(y):
    y, mean, squares = statistics(y)
    return (y - mean) * jax.lax.rsqrt(squares - mean**2 + 1e-5) * 0.75 + 1


def over_an_axis(y, name):
    mean = lambda array: jax.lax.pmean(array.mean(tuple(range(y.ndim - 1))), name)
    centre = mean(y)
    return (y - centre) / jnp.sqrt(mean((y - centre) * (y - centre)) + 1e-5) * 0.75 + 1


as_in_equinox = jax.vmap(functools.partial(over_an_axis, name="batch"), axis_name="batch")


def gated(h):
    return h * jax.nn.sigmoid(h.mean((1, 2), keepdims=True))


BLOCKS = {
    "widening": ((1, 1, 4, 8), lambda x, y: jax.nn.silu(batch_norm(y))),
    "narrowing": ((1, 1, 16, 8), lambda x, y: jax.nn.silu(batch_norm(y))),
    "depthwise": (DEPTHWISE, lambda x, y: jax.nn.silu(batch_norm(y))),
    "two passes": ((1, 1, 8, 8), lambda x, y: jax.nn.silu(jax.nn.standardize(y, (0, 1, 2), algorithm="stable") * 0.75)),
    "after a sum": ((1, 1, 8, 8), lambda x, y: jax.nn.silu(batch_norm(x + y))),
    "after a join": ((1, 1, 4, 4), lambda x, y: jax.nn.silu(batch_norm(jnp.concatenate([x, y], -1)))),
    "as in Equinox": ((1, 1, 4, 4), lambda x, y: jax.nn.silu(as_in_equinox(jnp.concatenate([x, y], -1)))),
    "gated": ((1, 1, 8, 8), lambda x, y: gated(jax.nn.silu(batch_norm(y)))),
}


def gradient(loss, *args):
    """A CPU would otherwise skip roundings that a card makes."""
    return jax.jit(jax.grad(loss), compiler_options={"xla_allow_excess_precision": False})(*args)


def loss_and_args(name, after=DEPTHWISE):
    shape, block = BLOCKS[name]
    x = 2 + normal(1, *IMAGES, 8 if shape is DEPTHWISE else shape[2])

    def loss(w, x, weights, precision=None):
        return jnp.sum(conv(block(x, conv(x, w, precision)), normal(2, *after), precision) * weights)

    return loss, (normal(0, *shape), x, normal(3, *IMAGES, 8))


class CorrectionTest(parameterized.TestCase):
    """The input has a mean. With the share lost, these filters' gradients in bfloat16 are off by 60% or more."""

    def assert_keeps_the_share(self, fast, loss, args):
        assert_close(gradient(fast, *args), gradient(functools.partial(loss, precision="highest"), *args), BOUND)

    @parameterized.parameters(*((name, "sm_90") for name in BLOCKS), ("widening", "sm_80"))
    def test_before_a_kernel(self, name, target):
        self.enter_context(jconv.options(target=target))
        self.enter_context(at_any_size())
        loss, args = loss_and_args(name)
        fast = precision.autocast(loss, dtype="bfloat16")
        self.assertNotEmpty(fused(fast, *args))
        self.assert_keeps_the_share(fast, loss, args)

    def test_statistics_over_vmaps_axis_without_kernels(self):
        self.enter_context(jconv.options(target="portable"))
        loss, args = loss_and_args("as in Equinox", after=(1, 1, 8, 8))
        self.assert_keeps_the_share(precision.autocast(loss, dtype="bfloat16"), loss, args)

    def test_statistics_over_devices_without_kernels(self):
        self.enter_context(jconv.options(target="portable"))
        self.enter_context(under_a_mesh(jax.sharding.AxisType.Auto))

        @jax.shard_map(in_specs=(jax.P(), jax.P("data"), jax.P("data")), out_specs=jax.P())
        def loss(w, x, weights):
            h = jax.nn.silu(over_an_axis(conv(x, w, None), "data"))
            return jax.lax.psum(jnp.sum(conv(h, normal(2, 1, 1, 8, 8), None) * weights), "data")

        args = loss_and_args("gated")[1]
        assert_close(gradient(precision.autocast(loss, dtype="bfloat16"), *args), gradient(loss, *args), BOUND)

    @parameterized.parameters(jconv.accelerate, functools.partial(precision.autocast, dtype="bfloat16"))
    def test_an_array_that_is_closed_over(self, wrap):
        self.enter_context(jconv.options(target="sm_90"))

        def loss(w, x, weights, precision=None):
            dtype = "float32" if precision else "bfloat16"
            y = conv(x.astype(dtype), w.astype(dtype), precision)

            def rest(after, x):
                other = conv(x, after, precision).astype("float32")
                h, beside = jax.nn.silu(batch_norm(y.astype("float32"))), jnp.exp(other / 9).mean()
                return conv(h.astype(dtype), after, precision), beside

            out, _ = (rest if precision else wrap(rest))(normal(2, *DEPTHWISE).astype(dtype), x.astype(dtype))
            return jnp.sum(out * weights)

        self.assert_keeps_the_share(loss, loss, loss_and_args("gated")[1])


@pytest.mark.every_jax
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

    def test_a_fork_saves_nothing(self):
        _, pull_back = jax.vjp(dithered.forked, jnp.ones((4, 5, 6), jnp.float16))
        self.assertEmpty(jax.tree.leaves(pull_back))

    def test_tangents_are_not_dithered(self):
        x = jnp.asarray(normal(0, 3, 64, 64), jnp.bfloat16)
        tangents = jax.vmap(lambda x: jax.jvp(dithered.forked, [x], [x])[1])
        for f in jax.jit(tangents), jconv.to_lax(tangents):
            np.testing.assert_array_equal(np.float32(f(x)), np.float32([x, x]))
        self.assertNotIn("jconv", str(jax.make_jaxpr(jconv.to_lax(tangents))(x)))

    def test_float32_is_not_dithered(self):
        values = normal(0, 64, 2)
        np.testing.assert_array_equal(dither.applied(values, 1, jnp.float32), values)


if __name__ == "__main__":
    absltest.main()
