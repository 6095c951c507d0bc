"""Max pooling gives what lax's does, to the bit, with no scatter in its gradient."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jconv
import precision
from tests import cases
from tests.transforms.fusions import conv, fused, results, under_a_mesh, walk
from tests.transforms.programs import normal, relative_error

# The shape, and the window, strides and padding of its last axes.
POOLS = {
    "ResNet's": ((2, 8, 9, 4), (3, 3, 1), (2, 2, 1), ((1, 1), (1, 1), (0, 0))),
    "VGG's, with a row to spare": ((2, 7, 8, 4), (2, 2, 1), (2, 2, 1), "VALID"),
    "Inception's": ((2, 5, 6, 4), (3, 3, 1), (1, 1, 1), "SAME"),
    "channels first": ((2, 4, 8, 9), (3, 2), (2, 3), "SAME"),
    "one axis, windows of padding alone": ((2, 9), (4,), (3,), ((5, 4),)),
    "three axes": ((2, 4, 5, 6), (3, 3, 3), (2, 2, 2), "SAME"),
    "an axis that is only strided": ((2, 7, 6), (1, 2), (3, 1), "VALID"),
}


def _pool(window, strides, padding, **keywords):
    def pool(x):
        ones = (1,) * (x.ndim - len(window))
        edges = padding if isinstance(padding, str) else ((0, 0),) * len(ones) + padding
        return lax.reduce_window(x, -np.inf, lax.max, ones + window, ones + strides, edges, **keywords)

    return pool


_resnets = _pool(*POOLS["ResNet's"][1:])


def _integers(seed, shape, dtype="float32"):
    """They tie often, and their sums are exact."""
    return jnp.asarray(np.random.default_rng(seed).integers(-2, 3, shape), dtype)


def _scatters(f, x):
    return any(op.name == "select_and_scatter_add" for op in walk(jax.grad(lambda x: f(x).sum()), x))


def _with_gradient(f):
    def run(x):
        y, pull_back = jax.vjp(f, x)
        return y, *pull_back(jnp.zeros_like(y) + _integers(1, y.shape, y.dtype))

    return run


class PoolingTest(parameterized.TestCase):
    def setUp(self):
        self.enterContext(jconv.options(target=None if cases.ON_GPU else "sm_90"))
        self.enterContext(jax.default_matmul_precision("highest"))  # Or a card computes the reference in TF32.

    @parameterized.parameters(0, 1)
    def test_ties_fall_as_in_lax_when_scan_has_dropped_the_rule(self, by):
        def second(pool):
            loss = lambda s, x: lax.scan(lambda total, x: (total + (pool(x) ** 2 * s).sum(), None), 0.0, x[None])[0]
            return jax.jit(jax.grad(lambda x: jax.grad(loss, by)(1.0, x).sum()))(_integers(0, (2, 8, 9, 4)))

        np.testing.assert_array_equal(second(jconv.accelerate(_resnets)), second(_resnets))

    def test_the_steps_before_it_go_to_a_frozen_layer(self):
        x, w, b = normal(0, 2, 8, 9, 8), normal(1, 3, 3, 1, 8), normal(2, 8)
        f = lambda x: conv(_resnets(jax.nn.relu(conv(x, w, None) * b + b)), w, None)
        frozen = jconv.freeze(precision.autocast(f), x)
        self.assertEqual(fused(frozen, x)[0], "conv bias relu")
        self.assertLess(relative_error(frozen(x), f(x)), 2e-3)

    def test_to_lax_gives_a_pooling_back(self):
        names = [op.name for op in walk(jconv.to_lax(jconv.accelerate(_resnets)), _integers(0, (2, 8, 9, 4)))]
        self.assertIn("reduce_window_max", names)

    def assert_same(self, transform, f, x):
        got, want = (jax.tree.leaves(jax.jit(transform(g))(x)) for g in (jconv.accelerate(f), f))
        for a, b in zip(got, want, strict=True):
            self.assertEqual(jax.typeof(a), jax.typeof(b))
            np.testing.assert_array_equal(np.float32(a), np.float32(b))

    @parameterized.parameters(*POOLS)
    def test_ties_infinities_and_nans(self, name):
        shape, *window = POOLS[name]
        x = _integers(0, shape, "float16")
        self.assertFalse(_scatters(jconv.accelerate(_pool(*window)), x))
        odd = np.random.default_rng(2).choice([0, 0, 0, 0, -np.inf, -np.inf, np.inf, np.nan], shape[1:])
        self.assert_same(_with_gradient, _pool(*window), x.at[1].add(odd.astype(x.dtype)))

    def test_a_nan_in_the_cotangent_reaches_only_its_winner(self):
        dy = jnp.ones((2, 4, 5, 4)).at[0, 1, 1].set(np.nan)
        self.assert_same(lambda f: lambda x: jax.vjp(f, x)[1](dy), _resnets, _integers(0, (2, 8, 9, 4)))

    def test_other_derivatives_and_vmap(self):
        x = _integers(0, (2, 8, 9, 4))
        along = lambda f: lambda x: jax.jvp(f, [x], [_integers(3, x.shape)])
        grad = lambda f: jax.grad(lambda x: (f(x) ** 3).sum())
        mapped = lambda f: jax.vmap(_with_gradient(f))
        every = lambda f: (
            lambda x: [t(f)(x) for t in (along, lambda f: along(grad(f)), lambda f: grad(grad(f)), mapped)]
        )
        self.assert_same(every, _resnets, x)

    @parameterized.parameters("Explicit", "Auto", "Manual")
    def test_a_split_batch(self, kind):
        with under_a_mesh(getattr(jax.sharding.AxisType, "Explicit" if kind == "Manual" else kind)):
            x = jax.device_put(np.asarray(_integers(0, (2, 8, 9, 4))), jax.P("data"))
            f = (
                jax.shard_map(_resnets, in_specs=jax.P("data"), out_specs=jax.P("data"))
                if kind == "Manual"
                else _resnets
            )
            self.assertFalse(_scatters(jconv.accelerate(f), x))
            self.assert_same(_with_gradient, f, x)

    def test_a_symbolic_batch(self):
        step = lambda f: jax.jit(jax.grad(lambda x: (f(x) ** 2).sum()))
        like, x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8, 9, 4"), "float32"), _integers(0, (3, 8, 9, 4))
        exported = jax.export.export(step(jconv.accelerate(_resnets)))(like)
        self.assertNotIn("select_and_scatter", exported.mlir_module())
        np.testing.assert_array_equal(exported.call(x), step(_resnets)(x))

    def test_a_stem_under_autocast(self):
        def stem(w, x):
            h, _ = nn.BatchNorm(False).init_with_output(jax.random.key(0), conv(x, w))
            return conv(nn.max_pool(nn.relu(h), (3, 3), (2, 2), "SAME"), w)

        w, x = normal(0, 3, 3, 4, 4), normal(1, 2, 8, 8, 4)
        self.assertFalse(_scatters(lambda w: precision.autocast(stem)(w, x), w))
        self.assertLess(relative_error(results(precision.autocast(stem), w, x), results(stem, w, x)), 3e-3)

    @parameterized.parameters(
        (_pool((6, 6, 1), (6, 6, 1), "VALID"), "more than 27"),
        (_pool((5, 5, 1), (1, 1, 1), "SAME"), "more than 9 windows"),
        (_pool((2, 2, 1), (2, 2, 1), "VALID", base_dilation=(1, 2, 2, 1)), "dilated"),
        (precision.full_precision(_resnets), "pinned"),
    )
    def test_a_near_miss_is_left_and_explained(self, f, reason):
        x = _integers(0, (2, 8, 9, 4))
        self.assertTrue(_scatters(jconv.accelerate(f), x))
        self.assertIn(reason, jconv.explain(jconv.accelerate(f), x).misses[0].reason)

    def test_a_cpu_keeps_laxs(self):
        with jconv.options(target=None), jax.default_device(jax.devices("cpu")[0]):
            self.assertTrue(_scatters(jconv.accelerate(_resnets), jnp.ones((2, 8, 9, 4))))


def _normed(pool, activation=nn.relu, axis=-1, dtype="float32"):
    def stem(arrays):
        x, (gain, bias) = arrays["x"].astype("float32"), arrays["vectors"]
        others = [i for i in range(x.ndim) if i != axis % x.ndim]
        mean, squares = (each.mean(others, keepdims=True) for each in (x, x * x))
        scale = lax.rsqrt(squares - mean * mean + 1e-5) * gain.reshape(mean.shape)
        return pool(activation(((x - mean) * scale + bias.reshape(mean.shape)).astype(dtype)))

    return stem


class PooledNormTest(cases.ConvTestCase):
    def setUp(self):
        self.enterContext(jconv.options(target=None if cases.ON_GPU else "sm_90"))

    def arrays(self, shape):
        """The inputs tie often, and a gain of zero ties them all."""
        return {"x": _integers(0, shape, "float16"), "vectors": jnp.array([[1.5, -2, 0, 4], [0.3, 0.4, 0.5, 2]])}

    def pools_first(self, f, arrays):
        return any(op.name == "sign" for op in walk(jconv.accelerate(f), arrays))

    @parameterized.parameters(
        ("ResNet's", nn.relu, -1), ("VGG's, with a row to spare", nn.relu6, -1), ("channels first", nn.relu, 1)
    )
    def test_a_gain_of_any_sign(self, name, activation, axis):
        shape, *window = POOLS[name]
        f, arrays = _normed(_pool(*window), activation, axis), self.arrays(shape)
        self.assertTrue(self.pools_first(f, arrays))
        grad = lambda f: jax.grad(lambda arrays: (f(arrays) ** 3).sum() / 64)
        every = lambda f: jax.jit(lambda arrays: (_with_gradient(f)(arrays), jax.jvp(grad(f), [arrays], [arrays])))
        got, want = (jax.tree.leaves(every(g)(arrays)) for g in (jconv.accelerate(f), f))
        for a, b in zip(got, want, strict=True):
            self.assertLess(relative_error(a, b), 2e-3)

    def test_in_each_shard(self):
        f, arrays = _normed(_resnets), self.arrays((8, 8, 9, 4))
        specs = {"x": jax.P("data"), "vectors": jax.P()}
        grad = lambda f: jax.shard_map(jax.grad(lambda a: (f(a) ** 2).sum()), in_specs=(specs,), out_specs=specs)
        with under_a_mesh(jax.sharding.AxisType.Explicit):
            arrays = jax.device_put(jax.tree.map(np.asarray, arrays), specs)
            got, want = (jax.device_get(jax.jit(grad(g))(arrays)) for g in (jconv.accelerate(f), f))
        self.assertLess(relative_error(got, want), 2e-3)

    def test_a_symbolic_batch(self):
        f, arrays = _normed(_resnets), self.arrays((3, 8, 9, 4))
        grad = lambda f: jax.jit(jax.grad(lambda arrays: (f(arrays) ** 2).sum()))
        like = arrays | {"x": jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8, 9, 4"), "float16")}
        got = jax.export.export(grad(jconv.accelerate(f)))(like).call(arrays)
        self.assertLess(relative_error(got, grad(f)(arrays)), 2e-3)

    def test_a_nan_spoils_only_its_channel(self):
        f, arrays = _normed(_resnets), self.arrays((2, 8, 9, 4))
        arrays["x"] = arrays["x"].at[0, 3, 3, 2].set(np.nan)
        np.testing.assert_array_equal(np.isnan(jconv.accelerate(f)(arrays)), np.isnan(f(arrays)))

    @parameterized.parameters(
        [_normed(_resnets, nn.silu)],
        [_normed(_resnets, dtype="float16")],
        [_normed(_pool((2, 2, 1), (2, 2, 1), ((2, 2), (0, 0), (0, 0))))],
        [_normed(_pool((1, 1, 2), (1, 1, 2), "VALID"))],
    )
    def test_a_near_miss_pools_last(self, f):
        self.assertFalse(self.pools_first(f, self.arrays((2, 8, 9, 4))))


if __name__ == "__main__":
    absltest.main()
