import importlib.util
import pickle
import tempfile
import unittest

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jconv
import precision
from jconv import testing
from tests import cases
from tests.ops import checks


def random_quantized(shape, dtype, scale, zero_point=0, seed=0):
    limits = jnp.iinfo(dtype)
    values = np.random.default_rng(seed).integers(limits.min, limits.max + 1, shape)
    return jconv.Quantized(values.astype(jnp.dtype(dtype)), scale, zero_point)


def quantized(x, *args, **keywords):
    """In one compilation, where the subject is not `quantize`. Its scale is known, as after an eager call."""
    return jax.device_get(jax.jit(lambda x: jconv.quantize(x, *args, **keywords))(x))


def steps(q):
    return np.asarray(q.values).astype(np.int64) - np.asarray(q.zero_point)


def requantized(real, scale, zero_point=0, dtype="int8"):
    """The definition, in NumPy's IEEE float32."""
    whole = np.rint(real.astype("float32") / np.float32(scale)).astype(float) + zero_point
    return np.clip(whole, jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)


def real(sums, x, w):
    return sums.astype("float32") * (np.float32(x.scale) * np.float32(w.scale).ravel())


def to_layout(layout, q, axes=(0, 3, 1, 2)):
    """A channels-last Quantized with scalar scales, in a layout."""
    q = q._replace(values=np.transpose(q.values, axes)) if layout else q
    return jconv.to_blocked(q, int(layout[4:])) if layout and layout[4:] else q


def channels_last(layout, q):
    values = (jconv.from_blocked(q) if layout and layout[4:] else q).values
    return np.moveaxis(values, 1, -1) if layout else values


OIHW = (3, 2, 0, 1)


class QuantizeTest(checks.VariantTestCase):
    @parameterized.parameters("int4", "uint4", "int8", "uint8", "int32")
    def test_ties_go_to_even_and_the_ends_saturate(self, dtype):
        x = np.array([0.25, 0.75, 1.25, -0.25, -0.75, 1e30, -1e30, np.inf, -np.inf, np.nan], "float32")
        q = jax.jit(lambda x: jconv.quantize(x, 0.5, 3, dtype))(x)
        low, high = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
        self.assertEqual(q.dtype, jnp.dtype(dtype))
        self.assert_values(q.values, [3, 5, 5, 3, 1, high, low, high, low, 3])

    @parameterized.parameters(-(2**31), -5, 2**31 - 1)
    def test_an_int32_zero_point_is_added_before_clipping(self, zero_point):
        x = np.array([1, 2**31 - 128, 2**31, 2**32 - 256, 2**32, 1e30], "float32") * np.float32([[1], [-1]])
        q = jax.jit(lambda x: jconv.quantize(x, 1.0, zero_point, "int32"))(x)
        self.assert_values(q.values, requantized(x, 1, zero_point, "int32"))

    def test_divides_as_ieee_does_beside_a_tie(self):
        scales = np.exp(3 * cases.random((300, 1)))
        ties = (np.arange(-128, 128, dtype="float32") + 0.5) * scales
        x = np.stack([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
        self.assert_values(jax.jit(jconv.quantize)(x, scales).values, requantized(x, scales))
        self.assert_values(jax.jit(lambda x: jconv.quantize(x, scales))(x).values, requantized(x, scales))

    def test_the_default_scale_fits_the_values(self):
        x = np.array([[-254, 0, 1], [100, 0, 63.5]], "float32")
        fitted = lambda **keywords: jax.jit(lambda x: jconv.quantize(x, **keywords))(x)
        self.assert_values(fitted().scale, [2])
        np.testing.assert_array_equal(fitted(axis=-1).scale, np.array([[2, 1, 0.5]], "float32"), strict=True)
        self.assert_values(fitted(axis=-1).dequantize(), x)
        self.assert_values(fitted(zero_point=254, dtype="uint8").scale, [100])
        self.assert_values(fitted(scale=[2, 0.5], axis=0).values, [-127, 0, 0, 127, 0, 127])

    def test_warns_when_no_scale_can_fit_negative_values(self):
        with self.assertWarnsRegex(UserWarning, "pass a higher zero_point"):
            self.assert_values(jconv.quantize(np.array([-1.0, 2.0]), dtype="uint8").values, [0, 255])

    def test_it_is_a_pytree(self):
        q = random_quantized((3, 4), "uint8", np.array([[1], [2], [4]]), 7)
        rows = jax.vmap(jconv.Quantized.dequantize, (jconv.Quantized(0, 0, None),))(q)
        self.assert_values(rows, steps(q) * q.scale)

    def test_survives_checkpoints(self):
        from flax import serialization

        q = random_quantized((3, 4), "int4", np.array([[1], [2], [4]]), -3)
        blank = jconv.Quantized(jnp.zeros((3, 4), "int4"), np.ones((3, 1)))
        copies = [serialization.from_bytes(blank, serialization.to_bytes(q)), pickle.loads(pickle.dumps(q))]
        for copy in copies:
            self.assertIsInstance(copy, jconv.Quantized)
            jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), copy, q)

    @unittest.skipUnless(importlib.util.find_spec("orbax"), "needs Orbax")
    def test_survives_orbax(self):
        import orbax.checkpoint as ocp

        q = random_quantized((3, 4), "uint8", 0.5, 3)
        with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(f"{folder}/q", {"w": q})
            checkpointer.wait_until_finished()
            copy = checkpointer.restore(f"{folder}/q", {"w": jax.tree.map(np.zeros_like, q)})["w"]
        self.assert_values(copy.dequantize(), steps(q) / 2)

    @parameterized.parameters(
        (dict(scale=0.0), "scale must be positive and finite in float32, but holds 0"),
        (dict(scale=[1, np.nan, 1]), "holds nan"),
        (dict(scale=[1, 2]), "does not broadcast .* pass axis="),
        (dict(zero_point=128), "in int8's range, -128 to 127"),
        (dict(zero_point=jnp.int8), "pass a dtype by keyword"),
        (dict(zero_point=0.5), "whole number"),
        (dict(dtype="float16"), "dtype must be one of int4"),
        (dict(axis=(0, 1)), "the one axis"),
        (dict(x=np.array([np.inf])), "no scale fits it"),
    )
    def test_errors(self, changes, message):
        with self.assertRaisesRegex((ValueError, TypeError), message):
            jconv.quantize(**dict(x=np.ones((2, 3))) | changes)


class QuantizedConvTest(checks.VariantTestCase):
    def test_grouped_sums_are_exact_and_results_saturate(self):
        x = np.array([100, -50, 127, 127]).reshape(1, 1, 1, 4)
        w = np.array([[1, 2, 127, -127], [3, -4, 127, -127]]).reshape(1, 1, 2, 4)
        layer = lambda x, w, **out: jconv.quantized_conv(
            jconv.quantize(x, 1.0), jconv.quantize(w, 1.0), groups=2, **out
        )
        self.assert_values(jax.jit(layer)(x, w).values, [-50, 400, 32258, -32258])
        self.assert_values(jax.jit(layer)(x, w, out_scale=10.0).values, [-5, 40, 127, -128])

    @parameterized.parameters(("int8", 0, 0, 0), ("uint8", 123, 234, 17))
    def test_eight_bits_with_bias_residual_and_relu(self, dtype, x_zero, w_zero, out_zero):
        x = random_quantized((20 if cases.ON_GPU else 2, 50, 50, 16), dtype, 0.3, x_zero)
        w = random_quantized((3, 3, 16, 24), dtype, 0.1, w_zero, seed=1)
        residual = random_quantized((*x.shape[:-1], 24), "uint8", 7.7, 99, seed=2)
        bias = jconv.Quantized(cases.random(24, "int16").astype("int32"), 0.3 * 0.1)
        keywords = dict(padding=1, activation="relu", out_scale=30.1, out_zero_point=out_zero)
        y = jax.jit(lambda x, w, r: jconv.quantized_conv(x, w, bias, residual=r, **keywords))(x, w, residual)
        want = real(testing.conv(steps(x), steps(w), bias.values, padding=1), x, w)
        want += steps(residual).astype("float32") * residual.scale
        self.assertEqual((y.dtype, y.scale, y.zero_point), (x.dtype, np.float32(30.1), out_zero))
        self.assert_values(y.values, requantized(np.maximum(want, 0), 30.1, out_zero, dtype))

    @parameterized.parameters(
        ("uint8", "int8", dict(groups=2, stride=(2, 1), dilation=(1, 2), padding=((3, 0), (-1, 2)), flip=True)),
        ("int8", "uint8", dict(groups=4, padding="SAME")),
        ("uint4", "int4", dict(padding=2, padding_mode="reflect")),
    )
    def test_zero_points_and_scales_for_each_channel(self, x_dtype, w_dtype, keywords):
        per_channel = np.arange(8).reshape(1, 1, 1, 8)
        x = random_quantized((2, 6, 7, 4), x_dtype, 0.37, 5)
        w = random_quantized((3, 2, 4 // keywords.get("groups", 1), 8), w_dtype, 0.1 + per_channel / 7, per_channel)
        bias = 100 * cases.random(8)
        y = jax.jit(lambda x, w, bias: jconv.quantized_conv(x, w, bias, **keywords))(x, w, bias)
        np.testing.assert_array_equal(y.scale, x.scale * w.scale, strict=True)
        self.assertEqual((y.dtype, y.zero_point), (jnp.int32, 0))
        self.assert_values(y.values, testing.conv(steps(x), steps(w), np.rint(bias / y.scale).ravel(), **keywords))

    @parameterized.parameters(None, "NCHW")
    def test_an_out_scale_for_each_channel(self, layout):
        x, w = random_quantized((2, 5, 6, 4), "int8", 0.3, -128), random_quantized((3, 2, 4, 8), "int8", 0.1, seed=1)
        scales, windows = np.geomspace(9, 90, 8, dtype="float32"), dict(stride=2, dilation=(1, 3), padding=((2, 1), 1))
        layer = lambda: jconv.quantized_conv(
            to_layout(layout, x), to_layout(layout, w, OIHW), out_scale=scales, layout=layout, **windows
        )
        want = real(testing.conv(steps(x), steps(w), **windows | {"padding": ((2, 1), (1, 1))}), x, w)
        self.assert_values(channels_last(layout, y := jax.jit(layer)()), requantized(want, scales))
        self.assertEqual(y.scale.shape[1 if layout else -1], 8)

    def test_a_float_result_has_gradients_by_the_scales(self):
        x, w = random_quantized((1, 5, 2), "int8", 0.5), random_quantized((2, 2, 3), "int8", 0.25)
        layer = lambda scale: jconv.quantized_conv(x._replace(scale=scale), w, out_dtype="float32").sum()
        total = testing.conv(steps(x), steps(w)).sum()
        self.assert_values(jax.jit(jax.value_and_grad(layer))(0.5), [total / 8, total / 4])

    @parameterized.parameters(False, True)
    def test_gradients_ignore_the_rounding_of_a_float_bias(self, autocast):
        x, w = random_quantized((1, 5, 2), "int8", 0.5), random_quantized((2, 2, 3), "int8", 0.25)

        def layer(scale, bias, residual):
            return jconv.quantized_conv(x._replace(scale=scale), w, bias, residual=residual, out_dtype="float32").sum()

        both = jax.value_and_grad(precision.autocast(layer) if autocast else layer, (0, 1, 2))
        y, (by_scale, by_bias, by_residual) = jax.jit(both)(0.5, np.full(3, 100.01), np.zeros((1, 4, 3)))
        total = testing.conv(steps(x), steps(w)).sum()
        self.assert_values(
            [y, by_scale, *by_bias, *by_residual.ravel()], [total / 8 + 1200, total / 4, 4, 4, 4] + [1] * 12
        )

    @parameterized.parameters(
        dict(out_dtype="float32"), dict(out_scale=0.1), dict(), dict(activation="relu6"), dict(activation="relu")
    )
    def test_a_bias_that_does_not_fit_the_scale_of_the_sums(self, **keywords):
        x, w = quantized(np.ones((1, 3, 3, 1))), quantized(np.ones((3, 3, 1, 2)) * [1, 1e-7], axis=-1)
        y = jax.jit(lambda bias: jconv.quantized_conv(x, w, bias, **keywords))(np.array([1.0, 3.0]))
        y = y.dequantize() if isinstance(y, jconv.Quantized) else y
        np.testing.assert_allclose(y.ravel(), [6 if keywords.get("activation") == "relu6" else 10, 3], 1e-6)

    @parameterized.named_parameters(
        ("with the sums it overflows", 127, 1.0, dict(bias=np.float32([2**31 - 128])), 2**31 - 128 + 127**2),
        ("an integer", 127, 1.0, dict(bias=np.uint32([2**32 - 1]), out_dtype="float32"), 2**32 + 127**2),
        ("a filter of zeros", 0, 1.0, dict(bias=np.float32([0.25]), out_dtype="float32"), 0.25),
        ("a scale that underflows", 1, 1e-25, dict(bias=np.float32([-2])), -2),
        ("a residual", 1, 1e-8, dict(residual=np.float32([[[5]]])), 5),
        ("an activation", 1, 1e-8, dict(activation="sigmoid"), 0.5),
        ("a traced scale", 1, 0.5, dict(bias=jconv.Quantized(np.int8([3]), 10.0)), 30 + 127 / 4),
    )
    def test_nothing_real_is_lost_to_the_scale_of_the_sums(self, tap, scale, keywords, want):
        x, w = (jconv.Quantized(np.full((1, 1, 1), n, "int8"), scale) for n in (127, tap))
        y = jax.jit(lambda x, w: jconv.quantized_conv(x, w, **keywords))(x, w)
        np.testing.assert_allclose(y.dequantize() if isinstance(y, jconv.Quantized) else y, want, 2e-7)

    @parameterized.parameters(
        ("x", False, dict(out_dtype="float32")),
        ("x", True, dict(out_scale=0.01)),
        ("x", True, dict()),
        ("x", False, dict(activation="relu6")),
        ("w", True, dict()),
    )
    def test_the_scale_of_zeros_does_not_round_the_bias(self, zeros, is_traced, keywords):
        x, w = (np.full((1, 1, 2), 0.0 if name == zeros else 100.0) for name in "xw")
        x, w, bias = quantized(x), quantized(w.mT * [1, 2], axis=-1), np.float32([0.03, 1.21])
        layer = lambda x, w: jconv.quantized_conv(x, w, bias, **keywords)
        y = jax.jit(layer)(x, w) if is_traced else jax.jit(lambda: layer(x, w))()
        np.testing.assert_allclose((y.dequantize() if isinstance(y, jconv.Quantized) else y).ravel(), bias, 1e-6)

    def test_a_chosen_scale_rounds_the_bias_whatever_x_holds(self):
        w, bias = jconv.Quantized(np.ones((1, 1, 1), "int8"), 0.5), np.float32([1.2])
        layer = jax.jit(lambda x: jconv.quantized_conv(x, w, bias))
        for value, scale, want in (0, 0.5, 5), (1, 1.0, 3):
            y = layer(jconv.Quantized(np.full((1, 1, 1), value, "int8"), np.float32(scale)))
            self.assertEqual((y.values.item(), y.scale), (want, scale / 2))

    def test_a_bias_that_does_not_fit_has_its_gradient(self):
        x, w = quantized(np.ones((1, 3, 1))), quantized(np.ones((2, 2, 1)) * [[1], [1e-9]], axis=1)
        layer = lambda bias: jconv.conv_transpose(x, w, bias, out_dtype="float32").sum()
        total, by_bias = jax.jit(jax.value_and_grad(layer))(np.array([1.0, -3.0]))
        np.testing.assert_allclose([total, *by_bias], [6 + 4 - 12, 4, 4], 1e-5)

    @parameterized.parameters("relu", jax.nn.relu)
    def test_a_relu_keeps_every_bit_of_the_sums(self, activation):
        x, w = jconv.Quantized(np.ones((1, 1, 1), "int8"), 0.3), jconv.Quantized(np.ones((1, 1, 2), "int8"), 0.7)
        layer = lambda x, w: jconv.quantized_conv(x, w, np.array([2**30 + 6, -9], "int32"), activation=activation)
        self.assert_values(jax.jit(layer)(x, w).values, [2**30 + 7, 0])

    def test_sums_beyond_int32_saturate(self):
        x = jconv.Quantized(np.full((1, 1, 40000), 255, "uint8"), 1.0)
        values = np.stack([np.full(40000, 255), np.zeros(40000), np.arange(40000) % 2 * 255], -1)[None]
        y = jax.jit(jconv.quantized_conv)(x, jconv.Quantized(values.astype("uint8"), 1.0, [0, 255, 0]), np.full(3, 9))
        self.assert_values(y.values[..., ::2], [2**31 - 1, 20000 * 255 * 255 + 9])
        self.assertLess(y.values[0, 0, 1], -(2**31) + 10)
        y = jax.jit(lambda x: jconv.quantized_conv(x, x._replace(values=x.values.mT), out_dtype="float32"))(x)
        np.testing.assert_allclose(y, 40000 * 255 * 255, 1e-3)  # A float result has no need to saturate.

    def test_two_blocked_layers_chained(self):
        size = 56 if cases.ON_GPU else 9
        x, w = random_quantized((1, size, size, 64), "int8", 0.3), random_quantized((3, 3, 8, 64), "int8", 0.1, seed=1)
        layer = lambda x, w, scale: jconv.quantized_conv(x, w, groups=8, padding=1, layout="NCHW4", out_scale=scale)
        both = jax.jit(lambda x, w: (h := layer(x, w, 0.5), layer(h, w, 99.0)))
        for y, scale in zip(both(to_layout("NCHW4", x), to_layout("NCHW4", w, OIHW)), (0.5, 99.0)):
            want = requantized(real(testing.conv(steps(x), steps(w), groups=8, padding=1), x, w), scale)
            self.assert_values(channels_last("NCHW4", y), want)
            x = jconv.Quantized(want.astype("int8"), scale)

    @parameterized.parameters(cases.sample(cases.grid(layout=("NCHW", "NCHW64"), stride=(1, 2), k=(1, 3)), 2))
    def test_four_bits(self, layout, stride, k):
        x = quantized(9 * cases.random((2, 7 * stride, 7 * stride, 256)), 1.2, dtype="int4")
        w, bias = random_quantized((k, k, 256, 64), "int4", 1.21), cases.random(64, "int8")
        windows = dict(stride=stride, padding=k // 2)
        layer = lambda x, w: jconv.quantized_conv(
            x, w, bias, activation="relu", out_scale=12.0, layout=layout, **windows
        )
        y = jax.jit(layer)(to_layout(layout, x), to_layout(layout, w, OIHW))
        want = np.maximum(real(testing.conv(steps(x), steps(w), bias, **windows), x, w), 0)
        self.assertEqual(y.dtype, jnp.int4)
        self.assert_values(channels_last(layout, y), requantized(want, 12, dtype="int4"))

    def test_transposed_and_blocked(self):
        x, w = random_quantized((1, 50, 50, 16), "int8", 1.1), random_quantized((4, 4, 16, 16), "int8", 1.2, seed=1)
        layer = lambda x, w: jconv.conv_transpose(x, w, stride=2, padding=2, layout="NCHW4", out_scale=999.0)
        y = jax.jit(layer)(to_layout("NCHW4", x), to_layout("NCHW4", w, OIHW))
        self.assertEqual(y.shape, (1, 4, 98, 98, 4))
        want = real(testing.conv_transpose(steps(x), steps(w), stride=2, padding=2), x, w)
        self.assert_values(channels_last("NCHW4", y), requantized(want, 999))

    @parameterized.parameters((2, (3, 3, 4), (3, 1), [1, 2, 3, 1, 2, 3]), (4, (3, 1, 4), (4,), [1, 2, 3, 4]))
    def test_transposed_with_zero_points_for_each_channel(self, groups, shape, scale_shape, scales):
        per_channel = 1 + np.arange(np.prod(scale_shape)).reshape(scale_shape)
        x, w = random_quantized((2, 5, 4), "uint8", 1.0, 200), random_quantized(shape, "int8", per_channel, per_channel)
        keywords = dict(groups=groups, stride=2, padding=1, output_padding=1)
        y = jax.jit(lambda x, w: jconv.conv_transpose(x, w, **keywords))(x, w)
        self.assert_values(y.values, testing.conv_transpose(steps(x), steps(w), **keywords))
        self.assert_values(y.scale, scales)

    @parameterized.parameters(
        cases.sample(cases.grid(batch=(16, 32), size=(6, 12, 24), stride=(1, 2), out=(32, 64)), 1, seed=11)
    )
    def test_per_sample_and_blocked(self, batch, size, stride, out):
        x = random_quantized((batch, size, size, 16), "int8", 1.1)
        w = random_quantized((batch, 1, 1, 16, out), "int4", 1.2)
        w, bias = w._replace(values=w.values.astype("int8")), None if size == 12 else cases.random(out, "int8")

        def layer(x, w):
            filters = jax.vmap(lambda w: jconv.to_blocked(w.transpose(OIHW), 4))(w.values)
            return jconv.per_sample_conv(
                x, w._replace(values=filters), bias, stride=stride, layout="NCHW4", out_scale=1.3
            )

        want = real(testing.per_sample_conv(steps(x), steps(w), bias, stride=stride), x, w)
        self.assert_values(channels_last("NCHW4", jax.jit(layer)(to_layout("NCHW4", x), w)), requantized(want, 1.3))

    def test_per_sample_with_zero_points(self):
        x, w = random_quantized((3, 6, 4), "uint8", 1.0, 9), random_quantized((3, 3, 2, 4), "uint8", 1.0, [1, 2, 3, 4])
        y = jax.jit(lambda x, w: jconv.per_sample_conv(x, w, groups=2, padding=1))(x, w)
        self.assert_values(y.values, testing.per_sample_conv(steps(x), steps(w), groups=2, padding=1))

    @parameterized.parameters(
        (lambda x, w: dict(bias=jconv.Quantized(np.ones(3, "int32"), 0.5)), r"bias has scale 0.5.* = 0.125"),
        (lambda x, w: dict(bias=jconv.Quantized(np.ones(3, "int32"), 0.125, 1)), "zero point of 0"),
        (lambda x, w: dict(out_scale=0), "out_scale must be positive"),
        (lambda x, w: dict(out_scale=np.ones(2)), r"out_scale has shape \(2,\).* 3 channels"),
        (lambda x, w: dict(out_scale=1, out_zero_point=np.ones(3)), "all channels share one number"),
        (lambda x, w: dict(out_dtype="int8"), "needs an out_scale"),
        (lambda x, w: dict(out_zero_point=3), "without out_scale"),
        (lambda x, w: dict(out_scale=1, out_dtype="float32"), "only one of them"),
        (lambda x, w: dict(w=w.values), r"pass quantize\(w\)"),
        (lambda x, w: dict(x=x._replace(scale=0.0)), "scale must be positive"),
        (lambda x, w: dict(x=x._replace(scale=np.ones(2))), "x must have one scale"),
        (lambda x, w: dict(x=x._replace(values=x.values.astype("int32"))), "as out_scale does"),
        (lambda x, w: dict(w=w._replace(scale=np.ones((2, 1)))), r"quantize\(w, axis=-1\)"),
        (lambda x, w: dict(residual=x), r"residual has shape \(1, 5, 2\)"),
        (lambda x, w: dict(residual=x._replace(scale=0.0)), "scale must be positive"),
        (lambda x, w: dict(residual=np.ones((1, 4, 3), "int8")), "of no known scale"),
        (lambda x, w: dict(bias=jconv.Quantized(np.ones(2, "int32"), 0.125)), r"pass shape \(3,\)"),
        (lambda x, w: dict(x=x + x), "no arithmetic"),
        (lambda x, w: dict(x=2 * x), "no arithmetic"),
    )
    def test_errors(self, changes, message):
        x, w = random_quantized((1, 5, 2), "int8", 0.5), random_quantized((2, 2, 3), "int8", 0.25)
        with self.assertRaisesRegex((ValueError, TypeError), message):
            jax.eval_shape(lambda: jconv.quantized_conv(**dict(x=x, w=w) | changes(x, w)))

    def test_conv_points_to_quantized_conv(self):
        x = random_quantized((1, 1, 1), "int8", 0.5)
        with self.assertRaisesRegex(TypeError, "x is Quantized; call quantized_conv"):
            jconv.conv(x, x)


if __name__ == "__main__":
    absltest.main()
