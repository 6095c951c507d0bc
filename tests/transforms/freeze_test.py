"""`freeze`, against the same functions as they were written."""

import functools
import unittest

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jconv
import precision
from benchmarks import models
from jconv import compat
from jconv.ir.program import Program
from jconv.testing import assert_close
from tests.cases import ON_GPU
from tests.libraries import import_nnx
from tests.transforms.programs import RewriteTestCase, normal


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
        ops = names(frozen, x)
        self.assertNotIn("gather", ops[: ops.index("custom_vmap_call")])  # That is the kernel.

    def test_weights_inside_control_flow(self):
        stack, w, x = normal(1, 3, 4, 4), normal(2, 4, 4), normal(0, 2, 4)

        def f(x):
            x, ys = lax.scan(lambda x, pair: (x @ jnp.sin(pair[0] + w) + pair[1], jnp.sin(w)), x, (stack, stack[:, 0]))
            x = lax.cond(x.sum() > 0, lambda: x @ jnp.sin(w), lambda: x + ys[0, 0])
            return lax.while_loop(lambda x: x.sum() < -1e9, lambda x: x @ jnp.sin(w), x)

        self.assertNotIn("sin", names(self.frozen(f, x), x))


if __name__ == "__main__":
    absltest.main()
