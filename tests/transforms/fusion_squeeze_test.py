"""A depthwise layer's kernel takes the squeeze of its output, and the results and derivatives are what they were."""

from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jconv
import precision
from benchmarks import models
from jconv.planning import plans
from tests.transforms.fusions import MEANS, C, FusionTestCase, conv, fused, operands, under_a_mesh
from tests.transforms.programs import normal, relative_error


def gated(h, axes=(1, 2)):
    return h * jax.nn.sigmoid(h.mean(axes, keepdims=True))


def after_a_norm(a, statistic=lambda y: 0.25, filters="w"):
    y = conv(a["x"], a[filters]).astype("float32")
    return gated(jax.nn.silu((y - statistic(y)) * a["s"] + a["b"]))


def without_a_norm(a):
    return gated(conv(a["x"], a["w"]))


def after_a_folded_norm(a):
    return gated(jax.nn.hard_swish(conv(a["x"], a["w"]) + a["b"]))


def halves(batch=2):
    return {name: array.astype("float16") if array.ndim > 1 else array for name, array in operands(batch).items()}


class SqueezeTest(FusionTestCase):
    def setUp(self):
        super().setUp()
        self.enterContext(jconv.options(target="sm_90"))
        self.enterContext(mock.patch.object(plans, "_steps_us", return_value=np.inf))  # These layers are tiny.

    @parameterized.parameters(after_a_norm, after_a_folded_norm, without_a_norm)
    def test_values_and_gradients(self, f):
        self.assert_fuses(f, halves(), into="conv squeeze", rtol=2e-3)
        self.assertLess(relative_error(jax.jit(jconv.accelerate(f))(halves()), f(halves())), 1e-3)

    @parameterized.product(name=list(MEANS), is_activated=(False, True))
    def test_other_spellings_of_the_mean(self, name, is_activated):
        def f(a):
            h = conv(a["x"], a["w"]).astype("float32")
            h = jax.nn.silu(h * a["s"] + a["b"]) if is_activated else h
            return h * jax.nn.sigmoid(MEANS[name](h))

        self.assert_fuses(f, halves(), into="conv squeeze", rtol=2e-3)

    def test_a_gradient_takes_the_sums_apart(self):
        rows = jconv.explain(jax.grad(lambda a: jconv.accelerate(after_a_norm)(a).sum()), halves(2048))
        self.assertEqual([row.algorithm for row in rows if "squeeze" in row.fused], ["pallas_norm"] * 2)

    @parameterized.parameters(
        lambda f: lambda a: jax.hessian(lambda s: (f(a | dict(s=s)) ** 2).sum())(a["s"]),
        lambda f: lambda a: jax.jvp(f, [a], [a]),
        lambda f: lambda a: jax.vmap(lambda x: f(a | dict(x=x)))(jnp.stack([a["x"], a["r"]])),
        lambda f: lambda a: jax.vmap(lambda s: f(a | dict(s=s)))(jnp.stack([a["s"], a["b"]])),
        jconv.to_lax,
    )
    def test_transformations(self, transform):
        got, want = (jax.jit(transform(f))(halves()) for f in (jconv.accelerate(after_a_norm), after_a_norm))
        self.assertLess(relative_error(got, want), 2e-3)

    @parameterized.parameters("Explicit", "Auto")
    def test_a_split_batch(self, kind):
        arrays, f = halves(4), jconv.accelerate(after_a_norm)
        want = after_a_norm(arrays)
        with under_a_mesh(getattr(jax.sharding.AxisType, kind)):
            arrays["x"] = jax.device_put(arrays["x"], jax.P("data"))
            self.assertEqual(fused(f, arrays), ["conv squeeze"])
            self.assertLess(relative_error(jax.jit(f)(arrays), want), 1e-3)

    @parameterized.parameters(
        (lambda a: after_a_norm(a, lambda y: y.mean((0, 1, 2))), "must wait for statistics"),
        (lambda a: after_a_norm(a, lambda y: y.max((0, 1, 2))), "must wait for statistics"),
        (lambda a: after_a_norm(a, filters="v"), "only a depthwise"),
        (lambda a: gated(conv(a["x"], jnp.tile(a["w"], 2), None)), "no kernel"),
        (lambda a: gated(conv(a["x"], a["w"]), (1,)), None),
        (lambda a: gated(conv(a["x"], a["w"]).reshape(2, C, 30), (2,)), None),
    )
    def test_near_misses(self, f, reason):
        fast = jconv.accelerate(f)
        self.assertNotIn("squeeze", " ".join(fused(fast, halves())))
        reasons = [miss.reason for miss in jconv.explain(fast, halves()).misses if miss.pattern == "squeeze"]
        self.assertRegex("".join(reasons), reason or "^$")

    def test_channels_first_under_vmap(self):
        first, last = (eqx.nn.Conv2d(C, C, 3, padding=1, groups=groups, key=jax.random.key(0)) for groups in (C, 1))
        x, scale, bias = normal(0, 3, C, 5, 6), normal(1, C, 1, 1), normal(2, C, 1, 1)
        f = jax.vmap(lambda x: last(gated(jax.nn.silu(first(x) * scale + bias))))
        self.assertIn("conv squeeze", fused(precision.autocast(f), x))
        self.assertLess(relative_error(precision.autocast(f)(x), f(x)), 2e-3)

    def test_it_is_found_in_a_frozen_efficientnet(self):
        network = models.NETWORKS["efficientnet_b0"].shrunk()
        variables, x = network.variables(train=False), network.inputs()
        f = lambda x: network.model.apply(variables, x, train=False)
        frozen = jconv.freeze(precision.autocast(f), x)
        self.assertEqual(sum(steps.endswith("conv squeeze") for steps in fused(frozen, x)), 3)
        self.assertLess(relative_error(np.float32(frozen(x)), jax.jit(f)(x)), 1e-2)


if __name__ == "__main__":
    absltest.main()
