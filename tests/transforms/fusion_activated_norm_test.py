"""A norm and a smooth activation after it keep their values and derivatives."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jconv
import precision
from tests import cases
from tests.transforms.fusions import results, under_a_mesh, walk
from tests.transforms.programs import normal, relative_error


def _flax(norm, activation=nn.silu):
    def f(a):
        variables = {"params": {"scale": a["gain"], "bias": a["bias"]}, "batch_stats": {"mean": 0.0, "var": 1.0}}
        return activation(norm.apply(variables, a["x"], mutable=True)[0], *[a][: activation is _with_a_time])

    return f


def _with_a_time(h, a):
    return nn.gelu(h * (1 + a["time"][0]) + a["time"][1])


def _as_keras(a):
    x = a["x"].astype(jnp.float32)
    scale = a["gain"] * jax.lax.rsqrt(x.var((1, 2), keepdims=True) + 1e-3)
    return jax.nn.mish(x * scale + (a["bias"] - x.mean((1, 2), keepdims=True) * scale))


def _whole(a):
    x = a["x"].astype(jnp.float32)
    return nn.silu((x - x.mean()) / x.std())


_group = _flax(nn.GroupNorm(2))
NORMS = {
    "group": _group,
    "group, with a time input": _flax(nn.GroupNorm(2), _with_a_time),
    "instance, in two passes": _flax(nn.InstanceNorm(use_fast_variance=False), nn.sigmoid),
    "batch": _flax(nn.BatchNorm(False)),
    "as Keras writes it": _as_keras,
    "of the whole array": _whole,
}


def _operands(mean=0.0):
    x = (normal(0, 2, 6, 192, 8) + mean).astype(jnp.float16)
    return dict(x=x, gain=1 + normal(1, 8) / 4, bias=normal(2, 8), time=normal(3, 2, 2, 1, 1, 8) / 4)


def _is_rewritten(f, a):
    return any(op.name == "optimization_barrier" for op in walk(jax.grad(lambda a: f(a).sum()), a))


def _exact(f):
    return lambda a: f(a | {"x": a["x"].astype(jnp.float32)})


class ActivatedNormTest(parameterized.TestCase):
    def setUp(self):
        self.enterContext(jconv.options(target=None if cases.ON_GPU else "sm_90"))

    def assert_near(self, got, want):
        for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
            self.assertEqual(a.dtype, b.dtype)
            if np.any(b):
                self.assertLess(relative_error(a, b), 1e-3 if a.dtype == jnp.float16 else 2e-4)

    @parameterized.parameters(*NORMS)
    def test_values_and_gradients(self, name):
        fast = jconv.accelerate(NORMS[name])
        self.assertTrue(_is_rewritten(fast, _operands()))
        self.assert_near(results(fast, _operands()), results(_exact(NORMS[name]), _operands()))

    def test_a_mean_far_above_the_spread(self):
        f, a = NORMS["instance, in two passes"], _operands(mean=500)
        self.assert_near(results(jconv.accelerate(f), a), results(_exact(f), a))

    def test_other_derivatives_vmap_and_a_nan(self):
        a = _operands()

        def derivatives(f):
            of_gain = lambda gain, x=a["x"]: f(a | {"gain": gain, "x": x})
            hessian = jax.hessian(lambda gain: (of_gain(gain) ** 2).sum())
            each = jax.vmap(jax.grad(lambda gain, x: (of_gain(gain, x[None]) ** 2).sum()), (None, 0))
            return jax.jacfwd(of_gain)(a["gain"]), hessian(a["gain"]), each(a["gain"], a["x"])

        fast = jconv.accelerate(_group)
        self.assert_near(*(jax.jit(derivatives, static_argnums=0)(f) for f in (fast, _group)))
        spoilt = a | {"x": a["x"].at[0, 0, 0, 0].set(np.nan)}
        jax.tree.map(
            np.testing.assert_array_equal, *(jax.tree.map(np.isnan, results(f, spoilt)) for f in (fast, _group))
        )

    @parameterized.parameters(("Explicit", "batch"), ("Explicit", "as Keras writes it"), ("Manual", "group"))
    def test_a_split_batch(self, kind, name):
        a, f = jax.device_get(_operands()), NORMS[name]
        step = lambda f: jax.jit(jax.value_and_grad(lambda a: (f(a) ** 3).sum()))
        want, fast = jax.device_get(step(_exact(f))(a)), jconv.accelerate(f)
        with under_a_mesh(jax.sharding.AxisType.Explicit), jconv.options(target="sm_90"):
            specs = dict.fromkeys(a, jax.P()) | {"x": jax.P("data")}
            fast = jax.shard_map(fast, in_specs=(specs,), out_specs=jax.P("data")) if kind == "Manual" else fast
            a = jax.device_put(a, specs)
            self.assertTrue(_is_rewritten(fast, a))
            self.assert_near(jax.device_get(step(fast)(a)), want)

    def test_near_misses(self):
        relu, pinned = _flax(nn.GroupNorm(2), nn.relu), precision.full_precision(_group)
        rounded = _flax(nn.GroupNorm(2), lambda h: nn.silu(h.astype(jnp.bfloat16)))
        for f in relu, pinned, rounded, _flax(nn.LayerNorm()):
            self.assertFalse(_is_rewritten(jconv.accelerate(f), _operands()))
        misses = jconv.explain(jconv.accelerate(rounded), _operands()).misses
        self.assertIn("meant to round", next(miss.reason for miss in misses if miss.pattern == "activated norm"))


if __name__ == "__main__":
    absltest.main()
