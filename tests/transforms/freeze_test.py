"""`freeze`, against the same functions as they were written."""

import functools
import gc
import unittest
import weakref
from unittest import mock

import cloudpickle
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jconv
import precision
from benchmarks import models
from jconv import compat
from jconv.ir.program import Program
from jconv.testing import assert_close
from jconv.transforms.freeze import pipeline
from tests.cases import ON_GPU
from tests.libraries import import_nnx
from tests.transforms.programs import WRAPPERS, RewriteTestCase, normal


def traced(f, *args):
    return Program.from_jaxpr(jax.make_jaxpr(f)(*args))


def names(f, *args):
    return [op.name for op in traced(f, *args).walk()]


def weight_only(f, *args):
    """The ops that no argument reaches, broadcasts aside."""
    program, found = traced(f, *args), []
    reached = set(program.inputs)
    for op in program.ops:
        if not reached.isdisjoint(op.inputs):
            reached.update(op.outputs)
        elif op.name != "broadcast_in_dim":
            found.append(op.name)
    return found


def trained(variables):
    """As if: no scale is one, and no mean or bias zero."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: x + rng.uniform(0, 0.5, x.shape).astype(x.dtype) * (x.ndim == 1), variables)


NETWORKS = models.SMALL_MODELS | {
    "mobilenet_v2": models.SMALL_MODELS["mobilenet_v2"].clone(head_width=16),
    "one block": models.MobileNetV2(stages=((2, 8, 1, 1),), stem_width=8, head_width=8, classes=4),
}


@functools.cache
def weights(name):
    return trained(models.initial_variables(NETWORKS[name]))


def network(name):
    variables = weights(name)
    return lambda x: NETWORKS[name].apply(variables, x, train=False)


def with_a_rule(kind, state):
    """`x @ w`, whose derivative reads `w` and weights of its own."""
    layer = lambda x: x @ state["w"]
    back = lambda dy: layer(dy) * state["back"] * state["gain"] * state["number"]
    if kind == "transpose":
        return lambda x: jax.custom_derivatives.linear_call(lambda _, x: layer(x), lambda _, dy: back(dy), (), x)
    if kind == "jvp":
        f = jax.custom_jvp(layer)
        f.defjvp(lambda primals, tangents: (f(*primals), back(*tangents)))
    else:
        f = jax.custom_vjp(layer)
        f.defvjp(lambda x: (f(x), None), lambda _, dy: (back(dy),))
    return f


class Case(RewriteTestCase):
    def frozen(self, f, x, rtol=1e-5, wrap=lambda f: f):
        frozen = jconv.freeze(wrap(f), jax.ShapeDtypeStruct(x.shape, x.dtype))
        got, want = frozen(x), jax.jit(lambda x: f(x))(x)
        self.assertEqual(got.dtype, want.dtype)
        assert_close(got, want, rtol)
        self.assertEmpty(weight_only(frozen, x))
        return frozen


class ModelTest(Case):
    @parameterized.parameters((lambda f: f, 1e-5, []), (precision.autocast, 2e-3, ["sub", "mul"]))
    def test_mobilenet_keeps_no_batch_norm(self, wrap, rtol, kept):
        """Under `autocast` the last one stays, since the mean reads it in float32."""
        x = normal(0, 2, 16, 16, 3)
        frozen = self.frozen(network("mobilenet_v2"), x, rtol, wrap)
        self.assertEqual([name for name in names(frozen, x) if name in ("sub", "mul", "rsqrt", "remat2")], kept)
        fusions = [op.params["work"].steps for op in traced(frozen, x).ops if "work" in op.params]
        self.assertEqual(fusions, [["input_bias", "relu6", "conv", "bias", "relu6"]] * 3)

    def test_convnext_keeps_its_weights_in_half(self):
        x = normal(0, 2, 16, 16, 3)
        frozen = self.frozen(network("convnext_t"), x, 3e-3, precision.autocast)
        products = [op for op in traced(frozen, x).ops if op.name in ("dot_general", "jconv_forward")]
        self.assertEqual({op.inputs[1].constant.dtype.name for op in products}, {"float16"})

    def test_a_gelu_is_computed_in_one_dtype(self):
        w, x = normal(1, 4, 4), normal(0, 3, 4)
        frozen = self.frozen(lambda x: jax.nn.gelu(x @ w, approximate=False) @ w, x, 2e-3, precision.autocast)
        arithmetic = [op for op in traced(frozen, x).ops if op.name in ("neg", "mul", "erfc")]
        self.assertEqual({op.outputs[0].aval.dtype.name for op in arithmetic}, {"float32"})

    def test_an_nnx_module(self):
        nnx = import_nnx()
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.ConvTranspose(3, 4, (3, 3), 2, rngs=rngs), nnx.BatchNorm(4, rngs=rngs))
        model.eval()
        nnx.update(model, trained(nnx.state(model)))
        x = normal(0, 2, 4, 4, 3)
        self.assertNotIn("mul", names(self.frozen(model, x), x))

    @parameterized.product(transform=["scan", "remat", "jit"], half=[False, True])
    def test_an_nnx_module_with_a_transform_inside(self, transform, half):
        nnx = import_nnx()

        class Model(nnx.Module):
            def __init__(self):
                make = lambda key: nnx.Sequential(nnx.Linear(4, 4, rngs=(r := nnx.Rngs(key))), nnx.BatchNorm(4, rngs=r))
                keys = jax.random.split(jax.random.key(0))
                self.block = nnx.vmap(make)(keys) if transform == "scan" else make(keys[0])

            def __call__(self, x):
                axes = dict(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry) if transform == "scan" else {}
                return getattr(nnx, transform)(lambda x, block: block(x), **axes)(x, self.block)

        model, x = Model(), normal(0, 3, 4)
        f = precision.autocast(model) if half else model
        with self.assertRaisesRegex(ValueError, r"call model.eval\(\) first"):
            jconv.freeze(f, x)
        model.eval()
        frozen = jconv.freeze(f, x)
        assert_close(frozen(x), model(x), 2e-3 if half else 1e-5)
        self.assertNotIn("rsqrt", names(frozen, x))

    def test_an_equinox_module(self):
        layer, gain = eqx.nn.Linear(4, 4, key=jax.random.key(0)), normal(1, 4)
        model, x = eqx.nn.Sequential([layer, eqx.nn.Lambda(lambda x: x * gain)]), normal(0, 4)
        self.assertNotIn("mul", names(self.frozen(model, x), x))

    def test_a_norm_before_a_layer_keeps_no_work_on_its_statistics(self):
        model, x = nn.Sequential([nn.BatchNorm(use_running_average=True), nn.relu, nn.Conv(4, 3)]), normal(0, 2, 6, 4)
        variables = trained(model.init(jax.random.key(0), x))
        self.assertNotIn("rsqrt", names(self.frozen(lambda x: model.apply(variables, x), x), x))

    def test_quantized_layers_give_the_same_integers(self):
        w, bias, x = normal(1, 3, 3, 4, 8), normal(2, 8), normal(0, 2, 6, 6, 4)

        def f(x):
            x, filters = jconv.quantize(x, 0.03, 5), jconv.quantize(w, axis=-1)
            return jconv.quantized_conv(x, filters, bias, padding="SAME", activation="relu", out_scale=0.1).values

        self.frozen(f, x, rtol=0)


class ScaleTest(Case):
    @parameterized.parameters(
        (1e-6, False), (1e5, False), (np.float32([1, 1e-30, 1, 1]), False), (np.float32([1, 0.1, 0, -2]), True)
    )
    def test_a_scale_is_folded_only_if_float16_holds_the_result(self, scale, is_folded):
        w, x = normal(1, 8, 4), normal(0, 3, 8) / np.float32(np.sqrt(np.max(scale)))
        f = lambda x: (x @ w) * (lax.rsqrt(jnp.ones(4)) * scale) @ np.eye(4, dtype=np.float32)
        frozen = self.frozen(f, x, 2e-3, precision.autocast)
        self.assertEqual("mul" not in names(frozen, x), is_folded)

    def test_no_fold_makes_a_layer_write_float32(self):
        x = normal(0, 2, 16, 16, 3)
        frozen = self.frozen(network("efficientnet_b0"), x, 3e-3, precision.autocast)
        layers = [op for op in traced(frozen, x).ops if op.name.startswith("jconv")]
        self.assertEqual({op.outputs[0].aval.dtype.name for op in layers}, {"float16"})
        self.assertEqual(sum("input_scale" in op.params["work"].steps for op in layers if "work" in op.params), 3)

    @parameterized.parameters((1, 1e4), (1e-3, 1e-3))
    def test_a_float32_result_keeps_its_range(self, size, scale):
        w = normal(1, 64, 8)
        self.frozen(lambda x: (x @ w) * scale, size * normal(0, 4, 64), 1e-3, precision.autocast)

    @parameterized.parameters(
        (lambda y: y * jnp.sqrt(1024.0), 80000),
        (lambda y: jax.nn.relu((y - 1) * lax.rsqrt(jnp.full(4, 2.0**-10))), 79968),
        (lambda y: jax.nn.silu(y * jnp.sqrt(jnp.full(4, 1024.0)) * -1), 0),
        (lambda y: y * jnp.sqrt(1024.0) - 79000, 1000),
    )
    def test_what_autocast_keeps_in_range_stays_in_range(self, steps, want):
        x, w = jnp.full((1, 4, 4), 50.0), 50 * np.eye(4, dtype=np.float32)
        for layer in (
            lambda x: x @ w,
            lambda x: jconv.conv(x, w[None]),
            lambda x: jconv.conv(x, w[:1, None] * 0 + 50, groups=4),
        ):
            frozen = jconv.freeze(precision.autocast(lambda x, layer=layer: steps(layer(x))), x)
            np.testing.assert_allclose(frozen(x), np.full(x.shape, want), rtol=1e-3)

    @parameterized.parameters(lambda x: x, jax.nn.relu6)
    def test_a_residual_may_bring_a_scaled_product_back_into_range(self, activation):
        w, identity = 500 * np.eye(4, dtype=np.float32), np.eye(4, dtype=np.float32)
        f = lambda x, r: ((activation(x) @ w) * jnp.sqrt(1024.0) + r) @ identity
        x, r = jnp.full((2, 4), 5.0), jnp.full((2, 4), -79000.0)
        np.testing.assert_array_equal(jconv.freeze(precision.autocast(f), x, r)(x, r), 1000)

    def test_a_scale_before_a_residual_is_folded_if_the_input_is_bounded(self):
        w, x = normal(1, 4, 4), normal(0, 3, 4)
        f = lambda x: ((jax.nn.relu6(h := x @ w) @ w) * jnp.sqrt(9.0) + h) @ w
        self.assertNotIn("mul", names(self.frozen(f, x, 3e-3, precision.autocast), x))

    @parameterized.parameters((False, 2), (True, 3))
    def test_two_normed_layers_that_are_summed_share_one_bias(self, is_read_again, adds):
        x, (v, w), (a, b, c, d) = normal(0, 2, 5, 8), normal(1, 2, 1, 8, 4), jnp.asarray(normal(2, 4, 4))

        def f(x):
            skip = jconv.conv(x, w) * jnp.tanh(c) + d
            return jax.nn.relu(jconv.conv(x, v) * jnp.tanh(a) + b + skip), [skip] * is_read_again

        frozen = jconv.freeze(precision.autocast(f, dtype="bfloat16"), x)
        jax.tree.map(lambda got, want: assert_close(got, want, 1e-2), frozen(x), f(x))
        self.assertEqual(names(frozen, x).count("add"), adds)

    def test_a_small_weight_that_meets_a_large_input_keeps_its_digits(self):
        w, x = np.float32([[1.1e-4, 1.1e-4], [1.1, 1.1]]), jnp.array([[1e4, 0], [2e4, 1]])
        self.frozen(lambda x: (x @ w) * jnp.sqrt(1e-8), x, 1e-3, precision.autocast)

    def test_weights_that_cancel_exactly_in_half_still_do(self):
        w, x = np.float32([[1, 1], [2, 2], [-3, -3]]), jnp.full((2, 3), 1000.0)
        np.testing.assert_array_equal(jconv.freeze(precision.autocast(lambda x: (x @ w) * jnp.sqrt(0.1)), x)(x), 0)

    def test_a_mean_that_would_cancel_is_not_folded(self):
        x, w, mean, std = (
            jnp.full((1, 4, 2), 0.7),
            np.ones((1, 1, 2), np.float32),
            np.float32([0.7, 0.2]),
            np.float32([0, 1]),
        )
        frozen = jconv.freeze(lambda x: (jconv.conv(x, w, groups=2) - mean) / (std + 1e-8), x)
        np.testing.assert_allclose(frozen(x), np.broadcast_to([0, 0.5], x.shape), rtol=1e-6)

    def test_half_weights_in_a_float32_layer_are_not_rounded_again(self):
        w, s, x = jnp.asarray(normal(1, 1, 8, 4)), normal(2, 4), normal(0, 2, 3, 8)
        self.frozen(lambda x: (x @ w[0].astype(jnp.bfloat16)) * s, x)
        self.frozen(lambda x: jconv.conv(x, w.astype(jnp.bfloat16)) * s, x)

    def test_what_is_not_a_constant_for_each_channel_stays(self):
        w, s, x = normal(1, 4, 4), normal(2, 4), normal(0, 4, 4)
        for f in lambda x: (x @ w) * s[:, None], lambda x: (x @ w) * x[0], lambda x: (y := x @ w) * s + y:
            self.assertIn("mul", names(self.frozen(f, x), x))

    def test_shared_weights_take_a_scale_for_each_use(self):
        w, s, x = normal(1, 4, 4), normal(2, 4), normal(0, 4, 4)
        self.assertNotIn("mul", names(self.frozen(lambda x: (1 - (w @ x) * s[:, None]) @ w / s, x), x))


class PreparationTest(Case):
    platform = None

    def test_a_filter_is_transformed_once(self):
        w, x = normal(1, 9, 1, 4), normal(0, 2, 20, 4)
        frozen = jconv.freeze(lambda x: jconv.conv(x, w, groups=4, algorithm="fft"), x)
        assert_close(frozen(x), jconv.testing.conv(x, w, groups=4), 1e-5)
        self.assertEqual(names(frozen, x).count("fft"), 2)

    def test_the_input_of_a_prepared_layer_has_its_gradient(self):
        w, x = normal(1, 9, 1, 4), np.maximum(normal(0, 2, 20, 4), 0)
        f = lambda x: jconv.conv(x, w, groups=4, algorithm="fft")
        grad = lambda f: jax.jit(jax.grad(lambda x: (f(x) ** 2).sum()))(x)
        assert_close(grad(jconv.freeze(precision.autocast(f), x)), grad(f), 2e-3)

    def test_a_prepared_layer_goes_under_the_other_wrappers(self):
        w, xs = normal(1, 9, 1, 4), normal(0, 3, 2, 20, 4)
        f = lambda x: jconv.conv(x, w, groups=4, algorithm="fft")
        frozen, grad = jconv.freeze(f, xs[0]), lambda f: jax.grad(lambda xs: (jax.vmap(f)(xs) ** 2).sum())(xs)
        for wrap in jconv.to_lax, jconv.accelerate, precision.autocast:
            assert_close(wrap(frozen)(xs[0]), jconv.testing.conv(xs[0], w, groups=4), 2e-3)
        self.assertFalse([name for name in names(jconv.to_lax(frozen), xs[0]) if name.startswith("jconv")])
        assert_close(grad(frozen), grad(f), 1e-5)

    @unittest.skipUnless(ON_GPU or compat.HAS_GPU_INTERPRETER, "interpreting kernels needs JAX 0.11")
    def test_a_prepared_layer_keeps_its_steps_in_its_kernel(self):
        w, bias, x = normal(1, 3, 8, 16).astype("float16"), normal(2, 16), normal(0, 2, 20, 8).astype("float16")
        f = lambda x: jax.nn.relu(jconv.conv(x, w, algorithm="pallas_windows") + bias).astype(x.dtype)
        with jconv.options(interpret=not ON_GPU):
            frozen = jconv.freeze(f, x)
            assert_close(frozen(x), np.maximum(jconv.testing.conv(x, w) + bias, 0), 1e-3)
        self.assertContainsSubset(["jconv_fused", "platform_index"], names(frozen, x))

    def test_band_matrices_are_built_once(self):
        if not ON_GPU:
            self.skipTest("needs a GPU")
        w, x = jnp.asarray(normal(1, 13, 13, 1, 8), jnp.float16), normal(0, 2, 16, 16, 8).astype(np.float16)
        f = lambda x: jconv.conv(x, w, groups=8, padding=6, algorithm="pallas_banded")
        frozen = jconv.freeze(f, x)
        assert_close(frozen(x), jconv.testing.conv(x, w, groups=8, padding=6), 1e-3)
        self.assertNotIn("gather", names(frozen, x))

    def test_weights_inside_control_flow(self):
        stack, w, x = normal(1, 3, 4, 4), normal(2, 4, 4), normal(0, 2, 4)

        def f(x):
            x, ys = lax.scan(lambda x, pair: (x @ jnp.sin(pair[0] + w) + pair[1], jnp.sin(w)), x, (stack, stack[:, 0]))
            x = lax.cond(x.sum() > 0, lambda: x @ jnp.sin(w), lambda: x + ys[0, 0])
            return lax.while_loop(lambda x: x.sum() < -1e9, lambda x: x @ jnp.sin(w), x)

        self.assertNotIn("sin", names(self.frozen(f, x), x))


class CallTest(Case):
    def test_weights_are_prepared_once(self):
        w, x, traces = normal(1, 4, 4), normal(0, 2, 4), []
        frozen = jconv.freeze(lambda x: traces.append(1) or x @ w, x)
        self.assertLen(traces, 1)
        frozen(x), frozen(x + 1), jax.jit(frozen)(x)
        self.assertLen(traces, 1)

    def test_keeps_the_weights_and_options_of_its_moment(self):
        w, bias, x = np.ones((3, 1, 4), np.float32), np.ones((1, 1, 4), np.float32), np.ones((1, 3, 4), np.float32)
        with jconv.options(algorithm="fft"):
            frozen = jconv.freeze(lambda x: jconv.conv(x, w, groups=4) + bias, x)
        w[:] = bias[:] = 0
        self.assertIn("fft", names(frozen, x))
        assert_close(frozen(x), np.full((1, 1, 4), 4), 1e-5)

    @parameterized.parameters(lambda f: f, jax.jit, precision.autocast)
    def test_never_thaws(self, wrap):
        params = {"w": jnp.eye(2), "bias": np.ones(2, np.float32), "gain": 2.0}
        looped = lambda x: lax.fori_loop(0, 1, lambda _, x: x * params["gain"], x)
        f = lambda x: looped(x @ params["w"] + params["bias"]) + np.zeros(x.shape, np.float32)
        x = jnp.ones((3, 2))
        frozen = jconv.freeze(wrap(f), x)
        params["w"], params["bias"][:], params["gain"] = 5 * jnp.eye(2), 7, 3.0
        self.enter_context(mock.patch.object(pipeline, "_KINDS_KEPT", 1))
        for use in frozen, precision.autocast(frozen), cloudpickle.loads(cloudpickle.dumps(frozen)):
            for other in jnp.full((3, 2), 1.0), jnp.ones((1, 2)), jnp.ones((5, 2)), x:
                np.testing.assert_array_equal(use(other), np.full(other.shape, 4))
        self.assertTrue(precision.verify(frozen, x, argnums=None).ok)

    def test_keeps_and_pickles_its_scalars(self):
        gain = np.array(2, np.float32)
        frozen = jconv.freeze(lambda x: jax.nn.relu(x * gain + 0.5), jnp.ones(2))
        gain[...] = 7
        for use in frozen, cloudpickle.loads(cloudpickle.dumps(frozen)):
            np.testing.assert_array_equal(use(jnp.ones(3)), 2.5)

    @parameterized.parameters("scan", "cond", "shard_map")
    def test_keeps_a_scalar_inside_control_flow(self, name):
        gain, x = np.array(2, np.float32), jnp.ones((2, 2))
        f = lambda x: WRAPPERS[name](lambda x, _: x * gain)(x, x[0])
        want, frozen = f(x).tolist(), jconv.freeze(f, x)
        gain[...] = 7
        self.assertEqual(frozen(x).tolist(), want)

    def test_keeps_the_constant_of_a_fused_activation(self):
        state, w = dict(slope=0.25), np.ones((1, 1, 2), np.float32)
        f = lambda x: jconv.conv(jax.nn.leaky_relu(x, state["slope"]), w, groups=2)
        frozen = jconv.freeze(jconv.accelerate(f), jnp.ones((1, 3, 2)))
        state["slope"] = 0.75
        np.testing.assert_array_equal(frozen(-jnp.ones((2, 3, 2))), -0.25)

    @parameterized.parameters(
        ("jvp", "plain", lambda f: f),
        ("jvp", "scan", precision.autocast),
        ("vjp", "plain", precision.autocast),
        ("vjp", "checkpoint", lambda f: f),
        ("vjp", "shard_map", jax.jit),
        ("transpose", "cond", lambda f: f),
    )
    def test_keeps_the_weights_of_a_rule(self, kind, name, wrap):
        def derivatives(f, x):
            slope = jax.grad(lambda x: (f(x) ** 2).sum())
            if kind == "transpose":  # JAX has no second derivative of one that closes over arrays.
                return jax.jit(slope)(x)
            return jax.jit(lambda x: (slope(x), jax.grad(lambda x: slope(x).sum())(x)))(x)

        def make():
            state = dict(w=2 * jnp.eye(2), back=np.float32([1, 3]), gain=np.array(2, np.float32), number=0.25)
            layer = with_a_rule(kind, state)
            return state, lambda x: WRAPPERS[name](lambda x, _: layer(x))(x, x[0])

        (state, f), (_, unchanged) = make(), make()
        frozen = jconv.freeze(wrap(f), jnp.ones((2, 2)))
        state["w"], state["back"][:], state["gain"][...], state["number"] = 5 * jnp.eye(2), 7, 9, 0.75
        for x in jnp.ones((2, 2)), jnp.ones((4, 2)):
            np.testing.assert_array_equal(derivatives(frozen, x), derivatives(unchanged, x))

    def test_a_rule_that_refuses_does_so_only_when_it_is_used(self):
        f = jax.custom_jvp(jnp.sin)
        f.defjvp(mock.Mock(side_effect=NotImplementedError("no slope"), __name__="rule"))
        frozen = jconv.freeze(f, jnp.zeros(()))
        self.assertEqual(frozen(jnp.zeros(())), 0)
        with self.assertRaisesRegex(NotImplementedError, "no slope"):
            jax.grad(frozen)(jnp.zeros(()))

    def test_a_rule_is_differentiated_by_either_argument(self):
        f = jax.custom_jvp(jnp.multiply)
        f.defjvps(lambda dx, _, x, y: 3 * dx, lambda dy, _, x, y: 5 * dy)
        frozen = jconv.freeze(f, x := jnp.ones(()), x)
        self.assertEqual([jax.grad(frozen, i)(x, x) for i in (0, 1)], [3, 5])

    def test_a_function_that_has_changed_in_kind_is_not_frozen_again(self):
        layers = [2 * jnp.eye(2)]
        frozen = jconv.freeze(lambda x: functools.reduce(jnp.matmul, layers, x), jnp.ones((3, 2)))
        layers[:] = [jnp.eye(2), 3 * jnp.eye(2)]
        np.testing.assert_array_equal(frozen(jnp.ones((3, 2))), np.full((3, 2), 2))
        with self.assertRaisesRegex(ValueError, "f has changed since it was frozen.*call freeze again"):
            frozen(jnp.ones((4, 2)))

    @parameterized.parameters(
        lambda state: state.update(a=state["b"], b=state["a"]),
        lambda state: state.update(dict.fromkeys("ab", jnp.zeros(2))),
        lambda state: state.update(a=jax.jit(jnp.negative, donate_argnums=0)(state["a"])),
    )
    def test_weights_may_be_swapped_tied_or_donated(self, change):
        state = dict(a=jnp.array([3.0, 3.0]), b=jnp.array([5.0, 5.0]))
        frozen = jconv.freeze(lambda x: (x + state["a"]) * state["b"], jnp.ones(2))
        change(state)
        for x in jnp.ones(2), jnp.ones((3, 2)):
            np.testing.assert_array_equal(frozen(x), 20)

    @parameterized.parameters(({"activation": jnp.cos},), ({"axis": 1},), ({"w": np.ones(1, np.float32)},))
    def test_a_change_that_is_not_of_values_is_refused(self, change):
        state = dict(activation=jnp.sin, axis=0, w=np.ones(2, np.float32))
        frozen = jconv.freeze(lambda x: state["activation"](x * state["w"]).sum(state["axis"]), jnp.ones((2, 2)))
        state.update(change)
        with self.assertRaisesRegex(ValueError, "f has changed since it was frozen"):
            frozen(jnp.ones((3, 2)))

    @parameterized.parameters(
        lambda x, n: lax.fori_loop(0, n, lambda _, x: 2 * x, x),
        lambda x, n: x.at[jnp.array([0, 9])].get(mode="fill", fill_value=n / 2),
        lambda x, n: pl.pallas_call(
            lambda x, y: y.set(x[...] * n), jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True
        )(x),
    )
    def test_a_number_that_is_no_operand_cannot_change_unseen(self, f):
        state, x = dict(n=2), jnp.ones(3)
        frozen = jconv.freeze(lambda x: f(x, state["n"]), jnp.ones(2))
        np.testing.assert_array_equal(frozen(x), f(x, 2))
        state["n"] = 3
        with self.assertRaisesRegex(ValueError, "f has changed since it was frozen"):
            frozen(jnp.ones(4))

    def test_what_f_closes_over_goes_with_it(self):
        def use(w):
            frozen = jconv.freeze(precision.autocast(lambda x: x @ w * 2), w)
            frozen(w), frozen(w[:1])
            return weakref.ref(w)

        held = use(jnp.ones((4, 4)))
        gc.collect()
        self.assertIsNone(held())

    @parameterized.parameters(
        (jax.debug_nans, True), (jax.debug_infs, True), (jax.transfer_guard, "disallow"), (jax.disable_jit, True)
    )
    def test_debugging_modes_see_only_the_call(self, mode, setting):
        w, s, inputs = np.ones((3, 3), np.float32), np.float32([0, 1, 2]), (jnp.ones((2, 3)), jnp.ones((4, 3)))
        f = lambda x: jnp.tanh(x @ w / s) + jax.nn.softmax(x + jnp.log(s))
        with mode(setting):
            frozen = jconv.freeze(f, inputs[0])
            results = list(map(frozen, inputs))
        for x, y in zip(inputs, results):
            assert_close(y, f(x), 1e-6)

    def test_other_shapes_and_arguments_that_are_not_arrays(self):
        w = normal(1, 4, 4)
        f = lambda batch, mode: {"y": batch["x"] @ w * 2, "mode": mode}
        frozen, x = jconv.freeze(f, {"x": normal(0, 2, 4)}, "eval"), normal(0, 5, 4)
        assert_close(frozen({"x": x}, mode="test")["y"], 2 * x @ w, 1e-5)
        self.assertEqual(frozen({"x": x}, "eval")["mode"], "eval")

    def test_effects_and_named_axes_stay(self):
        counter, x = jax.new_ref(jnp.zeros(())), normal(0, 3, 4)

        def count(x):
            counter[...] += 1
            return x * counter[...]

        frozen = jconv.freeze(count, x)
        for calls in 1, 2:
            assert_close(frozen(x), calls * x, 1e-6)
        indexed = lambda x: jconv.freeze(lambda x: x + lax.axis_index("i"), x)(x)
        assert_close(jax.vmap(indexed, axis_name="i")(x), x + np.arange(3)[:, None], 1e-6)

    def test_export_with_a_symbolic_batch(self):
        f, x = network("one block"), normal(0, 3, 8, 8, 3)
        shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 8, 8, 3"), jnp.float32)
        frozen = jax.jit(jconv.freeze(precision.autocast(f), shape))
        exported = jax.export.export(frozen, platforms=[self.platform])(shape)
        self.assertNotIn("rsqrt", exported.mlir_module())
        assert_close(exported.call(x), jax.jit(f)(x), 2e-3)

    def test_export_of_a_kernel_for_an_absent_card(self):
        w, x = normal(1, 3, 3, 1, 8), normal(0, 2, 8, 8, 8)
        frozen = jconv.freeze(lambda x: jconv.conv(x, w, groups=8, algorithm="pallas_rows") * 2, x)
        self.assertIn("mosaic_gpu", jax.jit(frozen).trace(x).lower(lowering_platforms=("cuda",)).as_text())

    def test_a_sharded_batch(self):
        if jax.device_count() < 2:
            self.skipTest("needs two devices")
        f, x = network("one block"), normal(0, 4, 8, 8, 3)
        want = jax.jit(f)(x)
        with jax.set_mesh(jax.make_mesh((2,), ("data",), (AxisType.Explicit,), devices=jax.devices()[:2])):
            x = jax.device_put(x, P("data"))
            assert_close(jconv.freeze(f, x)(x), want, 1e-5)
            mapped = jax.shard_map(jconv.freeze(f, x), out_specs=P("data"))
            assert_close(jax.jit(mapped)(x), want, 1e-5)

    def test_a_mesh_that_was_set_once_does_not_stick(self):
        f, x = network("one block"), np.asarray(normal(0, 4, 8, 8, 3))
        with jax.set_mesh(jax.make_mesh((2,), ("data",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])):
            frozen = jconv.freeze(f, x)
        assert_close(frozen(x), jax.jit(f)(x), 1e-5)

    def test_a_split_batch_in_half_keeps_no_constant_as_large_as_an_activation(self):
        (w, bias), x = (normal(0, 3, 8), normal(1, 8)), normal(2, 64, 3)
        mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
        f, split = lambda x: jnp.tanh(x @ w + bias) @ w.T, jax.device_put(x, jax.NamedSharding(mesh, P("data")))
        frozen = jconv.freeze(precision.autocast(f), split)
        assert_close(frozen(split), f(x), 2e-3)
        constants = [v for op in traced(frozen, split).walk() for v in op.inputs if v.constant is not None]
        self.assertLessEqual(max(value.aval.size for value in constants), w.size)

    def test_a_result_in_place_of_a_function(self):
        with self.assertRaisesRegex(TypeError, "pass the function, not its result"):
            jconv.freeze(jnp.ones(3))


if __name__ == "__main__":
    absltest.main()
