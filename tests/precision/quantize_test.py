"""`quantize_model` against the float32 function, always on other data than it was calibrated on."""

import functools
import itertools
import warnings
from unittest import mock

import cloudpickle
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import lax

import jconv
import precision
from jconv.ir import tracing
from precision.quantize import measuring
from tests.precision import quantize_models as models
from tests.precision.quantize_models import normal

# One rounding to 8 bits of a normal array errs by about 0.8%, and a layer has two. These networks are a few deep.
ERROR = 0.03
W = {name: normal(seed, 16, 16) / 4 for seed, name in enumerate("abc")}
FILTER, ROWS, IMAGES = normal(4, 3, 3, 16, 16) / 12, normal(5, 64, 16), normal(6, 16, 6, 6, 16)


def error(got, want):
    return np.linalg.norm(np.asarray(got, float) - want) / np.linalg.norm(np.asarray(want, float))


def exact(f, x):
    with jax.default_matmul_precision("highest"):
        return np.asarray(jax.jit(lambda x: f(x))(x))


def census(f, x):
    """How many products have int8 operands, and how many arrays are rounded to int8. A CPU widens depthwise ones."""
    with jconv.options(target="portable"):  # A kernel would hide both.
        ops = list(tracing.trace(lambda x: f(x), [x]).program.walk())
    products = [op for op in ops if op.name == "jconv_forward" and {v.dtype.name for v in op.inputs} == {"int8"}]
    return len(products), sum(op.name == "round" for op in ops)


def dtypes(quantized):
    return [layer.dtype.name for layer in quantized.report.layers]


def conv(x, w=FILTER, **keywords):
    return jconv.conv(x, w, **{"padding": "SAME"} | keywords)


def pool(x, window=(1, 2, 2, 1)):
    return lax.reduce_window(x, -jnp.inf, lax.max, window, window, "SAME")


def mlp(w, x):
    return jax.nn.relu(jax.nn.relu(x @ w["a"]) @ w["b"]) @ w["c"]


class QuantizeTestCase(parameterized.TestCase):
    def check(self, f, shape, batch=3, **keywords):
        quantized = precision.quantize_model(f, [normal(7, 32, *shape)], **keywords)
        x = normal(8, batch, *shape)
        y, want = quantized(x), exact(f, x)
        self.assertEqual((y.shape, y.dtype), (want.shape, want.dtype))
        self.assertLess(error(y, want), ERROR)
        return quantized, x


class BlockTest(parameterized.TestCase):
    """One model, quantized once."""

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.weights, cls.batch = models.block_weights(), normal(1, 16, 16, 4, 4)
        cls.f = functools.partial(models.block, models.block_weights())
        cls.quantized = precision.quantize_model(functools.partial(models.block, cls.weights), iter([cls.batch]))

    def test_int8_passes_from_layer_to_layer(self):
        self.assertEqual(census(self.quantized, self.batch), (3, 3))

    def test_the_report_has_the_real_error(self):
        report = self.quantized.report
        self.assertAlmostEqual(report.error, error(self.quantized(self.batch), exact(self.f, self.batch)), places=5)
        self.assertEqual([layer.name for layer in report.layers], ["first", "second", "third"])
        self.assertAlmostEqual(sum(layer.share for layer in report.layers), 1)
        self.assertRegex(str(report), r"(?s)^3 of 3 layers are in int8.*second +int8 +\d+\.\d%")

    def test_another_batch_size_has_the_frozen_weights(self):
        self.weights["second"][:] = 0
        x = normal(2, 1, 16, 4, 4)
        self.assertLess(error(self.quantized(x), exact(self.f, x)), ERROR)

    @pytest.mark.every_jax
    def test_an_export_has_int8_weights_and_any_batch_size(self):
        shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 16, 4, 4"), jnp.float32)
        exported = jax.export.export(jax.jit(self.quantized), platforms=["cpu", "cuda"])(shape)
        self.assertNotRegex(exported.mlir_module(), r"constant .* tensor<16x16x3x3xf32>")
        self.assertRegex(exported.mlir_module(), r"constant .* tensor<16x16x3x3xi8>")
        y = jax.export.deserialize(exported.serialize()).call(self.batch)
        self.assertLess(error(y, self.quantized(self.batch)), 1e-3)

    @pytest.mark.long
    def test_another_image_size(self):
        x = normal(2, 2, 16, 7, 5)
        self.assertLess(error(self.quantized(x), exact(self.f, x)), ERROR)

    @pytest.mark.long
    def test_a_batch_that_is_split_over_a_mesh(self):
        mesh = jax.make_mesh((min(jax.device_count(), 2),), ("data",), axis_types=(jax.sharding.AxisType.Explicit,))
        with jax.set_mesh(mesh):
            y = self.quantized(jax.device_put(self.batch, jax.P("data")))
        self.assertLess(error(y, np.asarray(self.quantized(self.batch))), 1e-3)

    @pytest.mark.long
    def test_pickles(self):
        copy = cloudpickle.loads(cloudpickle.dumps(self.quantized))
        np.testing.assert_array_equal(copy(self.batch), self.quantized(self.batch))
        self.assertEqual(copy.report, self.quantized.report)


@pytest.mark.long
class ModelsTest(QuantizeTestCase):
    @parameterized.parameters(("linen", 4, 5), ("flax_nnx", 3, 3), ("equinox", 4, 4), ("keras_model", 4, 4))
    def test_unchanged_models(self, name, products, roundings):
        quantized, x = self.check(*models.MODELS[name](), batch=1)
        self.assertEqual(census(quantized, x), (products, roundings))

    def test_what_int8_would_not_speed_up_stays_in_half(self):
        quantized, _ = self.check(*models.linen(), keep="project")
        self.assertEqual(
            [(layer.name, layer.reason) for layer in quantized.report.layers if layer.dtype == jnp.float16],
            [
                ("LinenNet/stem", "under 16 input channels"),
                ("LinenNet/depthwise", "depthwise, beside floats"),
                ("LinenNet/project", "kept by project"),
                ("LinenNet/hidden", "its activation would take a pass of its own"),
                ("LinenNet/head", "under 16 output channels"),
            ],
        )

    @parameterized.parameters((0, None, "int8"), (0, 6, "int8"), (0, 1, "float16"), (None, 6, "float16"))
    def test_a_clip_is_taken_if_it_is_a_relu(self, low, high, dtype):
        quantized, _ = self.check(lambda x: conv(jnp.clip(conv(4 * x), low, high)), IMAGES.shape[1:])
        self.assertEqual(dtypes(quantized), [dtype, "int8"])

    def test_a_depthwise_layer_is_int8_only_between_int8_layers(self):
        depthwise = lambda x: conv(x, normal(0, 3, 3, 1, 16) / 3, groups=16)
        quantized, x = self.check(lambda x: depthwise(conv(depthwise(conv(depthwise(x))))), IMAGES.shape[1:])
        self.assertEqual(dtypes(quantized), ["float16", "int8", "int8", "int8", "float16"])
        self.assertEqual(quantized.report.layers[0].reason, "depthwise, beside floats")
        self.assertEqual(census(quantized, x)[1], 3)

    @parameterized.parameters((1, "float16"), (1e-9, "float32"), (1e9, "float32"))
    def test_floats_are_pooled_in_half_if_that_holds_their_grid(self, gain, dtype):
        quantized, x = self.check(lambda x: conv(pool(jax.nn.relu(x * gain))) / gain, IMAGES.shape[1:])
        (pooling,) = (op for op in tracing.trace(quantized, [x]).program.walk() if op.name == "reduce_window_max")
        self.assertEqual(pooling.inputs[0].dtype.name, dtype)

    def test_a_filter_of_zeros_keeps_its_bias(self):
        w, bias = FILTER * (np.arange(16) > 1), np.float32([1e-3, 0] + [1] * 14)
        y = precision.quantize_model(lambda x: conv(x, w) + bias, [IMAGES])(IMAGES)
        np.testing.assert_allclose(y[..., :2], np.broadcast_to(bias[:2], y[..., :2].shape), 1e-6)

    def test_with_an_example_nothing_runs_until_the_report_is_read(self):
        w, x = FILTER.copy(), normal(0, 3, *IMAGES.shape[1:])
        want = precision.quantize_model(lambda x: conv(conv(x), w), [IMAGES])
        with mock.patch.object(measuring, "output_error", side_effect=AssertionError):
            example = jax.ShapeDtypeStruct(x.shape, x.dtype)
            got = precision.quantize_model(lambda x: conv(conv(x), w), [IMAGES], example=example)
        np.testing.assert_array_equal(got(x), want(x))
        w[:] = 0
        numbers = lambda report: [report.error, *(layer.share for layer in report.layers)]
        self.assertEqual(numbers(got.report), numbers(want.report))
        self.assertBetween(got.report.layers[1].share, 0.2, 0.8)

    def test_an_input_that_would_be_padded_stays_in_half(self):
        f = lambda x: x @ normal(0, 24, 32) @ normal(1, 32, 16)
        reasons = [layer.reason for layer in precision.quantize_model(f, [normal(2, 8, 24)]).report.layers]
        self.assertEqual(reasons, ["its input channels are no multiple of 16", ""])

    @parameterized.parameters("bi,oi->bo", "bi,oi->ob", "bit,io->bto", "bti,io->bto", "btij,jio->bto", "bi,iop->bop")
    def test_matrix_products(self, subscripts):
        of_x, of_w, of_y = subscripts.replace("->", ",").split(",")
        shape = lambda letters: [dict(i=16, j=2, o=24, p=3, t=9)[letter] for letter in letters]
        w = normal(0, *shape(of_w))
        for f in lambda x: jnp.einsum(subscripts, x, w), lambda x: jnp.einsum(f"{of_w},{of_x}->{of_y}", w, x):
            self.assertEqual(dtypes(self.check(f, shape(of_x[1:]))[0]), ["int8"])

    @parameterized.named_parameters(
        ("pooled", pool, 2),
        ("pooled_over_channels", lambda h: jnp.tile(pool(h, (1, 1, 1, 2)), 2), None),
        ("padded", lambda h: jnp.pad(h, ((0, 0), (1, 2), (0, 1), (0, 0))), 2),
        ("padded_with_ones", lambda h: jnp.pad(h, ((0, 0), (1, 2), (0, 1), (0, 0)), constant_values=1), 2),
        ("reflected", lambda h: jnp.pad(h, ((0, 0), (1, 1), (1, 1), (0, 0)), "reflect"), 2),
        ("upsampled", lambda h: h.repeat(2, 1), 2),
        ("transposed", lambda h: h.swapaxes(1, 2), 2),
        ("reversed_channels", lambda h: h[..., ::-1], 2),
        ("shuffled", lambda h: h.reshape(-1, 6, 6, 4, 4).swapaxes(3, 4).reshape(h.shape), 2),
        ("halves_swapped", lambda h: jnp.concatenate(jnp.split(h, 2, -1)[::-1], -1), 2),
        ("joined_to_floats", lambda h: jnp.concatenate([h, jnp.ones_like(h)], 1), 2),
        ("gated", lambda h: h * jax.nn.sigmoid(h.mean((1, 2), keepdims=True)), 2),
    )
    def test_between_two_layers(self, between, roundings):
        gains = np.float32([4, 2, 3] + [1] * 13)  # So that the channels' scales differ.
        quantized, x = self.check(lambda x: conv(between(jax.nn.relu(conv(x) * gains))), IMAGES.shape[1:])
        self.assertEqual(census(quantized, x)[0], 2)
        if roundings:
            self.assertEqual(census(quantized, x)[1], roundings)

    def test_a_skip_connection_by_concatenation(self):
        def f(x):
            skip = jax.nn.relu(conv(x))
            inner = conv(pool(skip)).repeat(2, 1).repeat(2, 2)
            return conv(jnp.concatenate([skip, inner], -1), normal(0, 1, 1, 32, 16))

        self.assertEqual(census(*self.check(f, IMAGES.shape[1:])), (3, 3))

    def test_shared_weights_and_batches_of_unlike_sizes(self):
        f = lambda x: conv(jax.nn.relu(conv(x) * 5))
        quantized = precision.quantize_model(f, (normal(n, n, 20 // n, 6, 16) for n in (2, 5)))
        self.assertLess(error(quantized(IMAGES), exact(f, IMAGES)), ERROR)
        self.assertEqual(census(quantized, IMAGES), (2, 2))

    def test_windows(self):
        keywords = dict(stride=(2, 1), dilation=(1, 2), padding=((2, 0), (-1, 3)), groups=4, flip=True)
        self.check(
            lambda x: conv(x * np.float32([1, 4] + [1] * 13 + [3]), normal(0, 3, 2, 4, 24), **keywords),
            IMAGES.shape[1:],
        )

    @parameterized.named_parameters(
        ("subtracted", lambda y, x: 1 - y / 2),
        ("scaled_after_the_residual", lambda y, x: (y + x + 1) * W["a"][0]),
        ("two_residuals", lambda y, x: y + x + jnp.sin(x)),
        ("norm_after_the_activation", lambda y, x: jax.nn.relu(y) * W["a"][0] + 1),
        ("zero_gain", lambda y, x: y * 0 + W["a"][0] + x),
    )
    def test_steps_after_a_layer(self, steps):
        self.check(lambda x: steps(x @ W["b"], x), (16,), batch=1)

    def test_a_result_that_is_also_returned_stays_float(self):
        f = lambda batch: {"h": (h := batch["x"] @ W["a"]), "y": h @ W["b"], "class": h.argmax(-1)}
        quantized = precision.quantize_model(f, [{"x": ROWS}, {"x": ROWS[:5] * 0.5}])
        got, want = quantized({"x": ROWS[::-1]}), f({"x": ROWS[::-1]})
        self.assertLess(max(error(got[name], want[name]) for name in "hy"), ERROR)
        self.assertGreater(np.mean(got["class"] == want["class"]), 0.9)

    def test_layers_that_it_cannot_take(self):
        def f(x):
            x = jax.checkpoint(lambda x: x @ W["a"])(x)
            x, _ = lax.scan(lambda x, w: (x @ w, None), x, np.stack([W["b"], W["c"]]))
            x = precision.full_precision(lambda x: x @ W["a"])(x)
            x = jconv.conv_transpose(x, FILTER[0], stride=2)
            return x @ x.mT

        self.assertEqual(
            [(layer.dtype.name, layer.reason) for layer in self.check(f, (4, 16))[0].report.layers],
            [
                ("int8", ""),
                ("float16", "inside a loop, a branch or a shard"),
                ("float32", "inside full_precision"),
                ("float16", "transposed"),
                ("float16", "neither operand is a weight"),
            ],
        )

    def test_autocast_chooses_the_half_dtype(self):
        f = precision.autocast(functools.partial(mlp, W | {"c": W["c"][:, :4]}), dtype=jnp.bfloat16)
        self.assertEqual(dtypes(self.check(f, (16,))[0]), ["int8", "int8", "bfloat16"])

    def test_bilinear_resizing_of_other_image_sizes(self):
        """It multiplies by matrices as large as the image, which look like a `Dense` layer's at 16 cells."""
        f = lambda x: jax.image.resize(x @ W["a"], (len(x), 2 * x.shape[1], 16), "bilinear") @ W["b"]
        quantized = precision.quantize_model(f, [normal(0, 16, 16, 16), normal(1, 16, 12, 16)])
        x = normal(2, 2, 32, 16)
        self.assertLess(error(quantized(x), exact(f, x)), ERROR)

    def test_a_batch_of_one_in_which_a_state_passes_for_a_bias(self):
        f = lambda x: jnp.tanh(x @ W["a"] / 4 + jnp.cos(jnp.zeros_like(x) + W["b"][0]))
        self.assertEqual(census(*self.check(f, (16,), batch=1))[0], 1)

    def test_learned_queries_in_an_export_for_any_batch_size(self):
        f = lambda x: (jnp.tile(W["c"][:1], (x.shape[0], 1)) @ W["a"] + x) @ W["b"]
        shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 16"), jnp.float32)
        exported = jax.export.export(jax.jit(precision.quantize_model(f, [ROWS])))(shape)
        self.assertLess(error(exported.call(-ROWS[:5]), exact(f, -ROWS[:5])), ERROR)

    def test_a_further_product_after_all_the_layers(self):
        self.check(lambda x: x @ W["a"] if len(x) > 3 else x @ W["a"] @ W["b"][:, :4], (16,))

    def test_another_network_for_another_shape(self):
        quantized = precision.quantize_model(lambda x: x @ W["a"] if len(x) > 1 else x @ W["a"] @ W["b"], [ROWS])
        with self.assertRaisesRegex(ValueError, r"other layers for a batch of shape \(1, 16\)"):
            quantized(ROWS[:1])


class CalibrationTest(QuantizeTestCase):
    def assert_survives(self, batch):
        f, x = lambda x: conv(jax.nn.relu(conv(x))), normal(8, *batch.shape)
        self.assertLess(error(precision.quantize_model(f, [batch])(x), exact(f, x)), ERROR)

    def test_a_wild_example(self):
        with self.assertWarnsRegex(UserWarning, r"output is \d+% off on the calibration batches"):
            self.assert_survives(IMAGES * np.float32([1, 1, 1, 1000] + [1] * 12).reshape(-1, 1, 1, 1))

    @pytest.mark.long
    def test_a_spike_in_every_example(self):
        batch, x = normal(0, 8, 40, 40, 16), normal(1, 8, 40, 40, 16)
        batch[:, 7, 7, 3] = 5000
        with self.assertWarnsRegex(UserWarning, "off on the calibration batches"):
            quantized = precision.quantize_model(conv, [batch])
        self.assertLess(error(quantized(x), exact(conv, x)), 0.1)  # Else it is 1.

    @pytest.mark.long
    def test_a_loud_channel(self):
        gains = np.where(np.arange(16) == 5, 30, 1).astype("float32")
        f = lambda x: conv(x * gains, FILTER / gains[:, None])
        self.assertLess(error(precision.quantize_model(f, [IMAGES])(-IMAGES), exact(f, -IMAGES)), 0.06)  # Else 0.2.

    @pytest.mark.long
    def test_quiet_channels_get_finer_scales_once_much_of_them_was_seen(self):
        gains = np.float32([30] * 8 + [1] * 8)
        f, x = lambda x: (x * gains) @ (W["a"] / gains[:, None]), normal(1, 2, 2048, 16)
        little, much = (precision.quantize_model(f, [normal(0, n, 2048, 16)])(x) for n in (2, 32))
        self.assertLess(error(much, exact(f, x)), ERROR)
        self.assertGreater(error(little, exact(f, x)), 2 * ERROR)

    @pytest.mark.long
    def test_a_quiet_branch_that_is_joined_to_a_loud_one(self):
        gains = np.float32([1] * 16 + [30] * 16)
        w = normal(0, 1, 1, 32, 16) / gains[:, None]
        f = lambda x: conv(jnp.concatenate([conv(x), conv(x, FILTER[::-1]) * 30], -1), w)
        self.assertLess(error(precision.quantize_model(f, [IMAGES])(-IMAGES), exact(f, -IMAGES)), 0.1)  # Else 0.2.

    @parameterized.parameters(("NWC", "WIO", 1, 592), ("NCW", "OIW", 2, 64), ("NWC", "IWO", 4, 128))
    @pytest.mark.long
    def test_the_errors_of_channels_that_move_together_cancel(self, of_x, of_w, groups, channels):
        """All channels are equal, and lie on their grid, so all of the error is the filter's."""
        ordered = lambda array, letters, to: np.einsum(f"{letters}->{to}", array)
        levels = lambda seed: np.random.default_rng(seed).integers(0, 256, (8, 300, 1)).astype("float32")
        batch, x = (ordered(levels(seed).repeat(channels, 2), "NWC", of_x) for seed in (1, 2))
        w = ordered(normal(3, 3, channels // groups, 32), "WIO", of_w)
        f = lambda x, w=w: jconv.conv(x, w, groups=groups, layout=(of_x, of_w, of_x))
        nearest = np.asarray(f(x, jconv.quantize(w, axis=of_w.index("O")).dequantize())) - exact(f, x)
        ours = np.asarray(precision.quantize_model(f, [batch])(x)) - exact(f, x)
        spread = lambda errors: np.linalg.norm(errors.std((0, of_x.index("W"))))
        self.assertLess(spread(ours), spread(nearest) / 2)

    @pytest.mark.long
    def test_the_bias_makes_up_for_rounded_weights(self):
        x = normal(0, 1000, 16) / 20 + 1
        mean_error = (precision.quantize_model(lambda x: x @ W["a"], [x])(x) - x @ W["a"]).mean(0)
        uncorrected = x.mean(0) @ (jconv.quantize(W["a"], axis=1).dequantize() - W["a"])
        self.assertLess(np.linalg.norm(mean_error), np.linalg.norm(uncorrected) / 10)

    @pytest.mark.long
    def test_a_layer_that_saw_only_zeros_stays_in_half(self):
        quantized = precision.quantize_model(lambda x: x @ W["a"] + jax.nn.relu(x - 9) @ W["b"], [ROWS])
        self.assertEqual([layer.reason for layer in quantized.report.layers], ["", "its input was zero in every batch"])


class MaxErrorTest(parameterized.TestCase):
    @staticmethod
    def f(x):
        """The second layer's input has an offset, which takes up most of its grid."""
        return ((x @ W["a"] + 40) @ W["b"] - 40 * W["b"].sum(0)) @ W["c"]

    @pytest.mark.long
    def test_keeps_the_fewest_layers(self):
        report = precision.quantize_model(self.f, [ROWS]).report
        self.assertGreater(report.layers[1].share, 0.8)
        self.assertEqual(precision.quantize_model(self.f, [ROWS], max_error=report.error).report, report)
        quantized = precision.quantize_model(self.f, [ROWS], max_error=report.error * 0.9)
        self.assertEqual(dtypes(quantized), ["int8", "float16", "int8"])
        self.assertLess(error(quantized(ROWS), exact(self.f, ROWS)), report.error * 0.9)
        self.assertEqual(census(quantized, ROWS)[0], 2)
        by_name = precision.quantize_model(self.f, [ROWS], keep=[report.layers[1].name])
        self.assertEqual(by_name.report.error, quantized.report.error)

    @pytest.mark.long
    def test_out_of_reach(self):
        with self.assertRaisesRegex(ValueError, "max_error=1e-06 is out of reach.* float16 alone"):
            precision.quantize_model(lambda x: x @ W["a"], [ROWS], max_error=1e-6)

    def test_the_search_finds_the_least_from_any_guess(self):
        for needed in range(12):
            found = {measuring.least(needed.__le__, guess, 10) for guess in range(11)}
            self.assertEqual(found, {needed if needed <= 10 else None})


class ErrorsTest(parameterized.TestCase):
    @parameterized.parameters(
        (dict(batches=[]), "batches is empty"),
        (dict(batches=ROWS), r"pass \[batch\]"),
        (dict(batches=[ROWS[:0]]), "batch 0 is empty"),
        (dict(batches=[ROWS, np.where(ROWS > 2, np.nan, ROWS)]), "batch 1 holds a NaN"),
        (dict(batches=[{"x": ROWS + np.inf}]), "batch 0 holds an infinity in x"),
        (dict(batches=[jax.ShapeDtypeStruct((2, 16), "float32")]), "no values"),
        (dict(batches=itertools.repeat(ROWS[:1])), "has not ended after 1000, and may be endless.* itertools.islice"),
        (dict(keep=["d"]), "keep must be one of 'a', 'b', 'c', but is 'd'"),
        (dict(max_error=0), "max_error must be a positive number"),
        (dict(max_error=np.nan), "max_error must be a positive number"),
        (dict(example=(4, 16)), r"example must be a batch, but is \(4, 16\); pass jax.ShapeDtypeStruct"),
        (dict(f=ROWS), "f must be a function"),
        (dict(f=lambda x: x @ (W["a"] * np.nan)), "f computes a NaN or an infinity from batch 0"),
    )
    def test_arguments(self, changes, message):
        with self.assertRaisesRegex((ValueError, TypeError), message):
            precision.quantize_model(**dict(f=functools.partial(mlp, W), batches=[ROWS]) | changes)

    def test_a_batch_with_labels(self):
        with self.assertRaises(TypeError) as caught:
            precision.quantize_model(conv, [(IMAGES, np.arange(16))])
        self.assertRegex(str(caught.exception.__notes__), r"batch = .*float32\[16,6,6,16\].*leave out any labels")

    def assert_in_training(self, sign, f, shape):
        with self.assertRaisesRegex(ValueError, f"f is in training mode: it {sign}.* model.eval"):
            precision.quantize_model(f, [normal(0, 4, *shape)])

    def test_linen_in_training(self):
        self.assert_in_training("updates its variables", *models.linen(train=True))
        self.assert_in_training("normalises by the batch's own", *models.linen(train=True, mutable=["batch_stats"]))
        dropout = lambda **rngs: lambda x: nn.Dropout(0.5, deterministic=False).apply({}, x @ W["a"], rngs=rngs)
        self.assert_in_training("asks for random numbers", dropout(), (16,))
        self.assert_in_training("draws a dropout mask", dropout(dropout=jax.random.key(0)), (16,))

    def test_dropout_wherever_its_key_comes_from(self):
        dropout = lambda x, key=None: eqx.nn.Dropout()(x @ W["a"], key=key)
        self.assert_in_training("asks for random numbers", dropout, (16,))
        keys = jax.random.split(jax.random.key(0))
        in_a_loop = lambda x: lax.scan(lambda x, key: (dropout(x, key), None), x, keys)[0]
        self.assert_in_training("draws a dropout mask", in_a_loop, (16,))
        with self.assertRaisesRegex(ValueError, "it draws a dropout mask"):
            precision.quantize_model(lambda batch: dropout(*batch), [(ROWS, keys[0])])

    def test_nnx_in_training(self):
        model, shape = models.flax_nnx()
        model.train()
        self.assert_in_training("updates its variables", model, shape)
        self.assert_in_training("updates its variables", lambda x: model(x), shape)

    def test_plain_jax_in_training(self):
        f = lambda x: ((h := conv(x)) - h.mean((0, 1, 2))) / h.std((0, 1, 2))
        self.assert_in_training("normalises by the batch's own statistics at quantize_test.py", f, (2, 2, 16))

    @pytest.mark.long
    def test_equinox_in_training(self):
        norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(16, "batch", mode="batch")
        f = jax.vmap(lambda x: norm(conv(x, FILTER[0].T, layout="NCW"), state)[0], axis_name="batch")
        self.assert_in_training("normalises by the batch's own", f, (16, 3))

    @pytest.mark.long
    def test_keras_in_training(self):
        model, shape = models.keras_model()
        self.assert_in_training("updates its variables", functools.partial(model, training=True), shape)

    @pytest.mark.long
    def test_other_norms_are_not_training(self):
        f = lambda x: jax.nn.standardize(jax.nn.standardize(conv(x), (1, 2)), -1)
        self.assertEqual(dtypes(precision.quantize_model(f, [IMAGES[:1]])), ["int8"])
        by_row = jax.vmap(lambda x: (h := W["a"] @ x) / jnp.sqrt(jnp.mean(h**2)))
        self.assertEqual(dtypes(precision.quantize_model(by_row, [ROWS[:16]])), ["int8"])

    @pytest.mark.long
    def test_float16_overflows(self):
        with self.assertRaisesRegex(ValueError, "not finite .* float16; pass autocast"):
            precision.quantize_model(lambda x: x @ W["a"] @ W["b"][:, :2], [ROWS * 1e6])

    @pytest.mark.long
    def test_warnings(self):
        with warnings.catch_warnings(record=True, action="always") as caught:
            precision.quantize_model(lambda x: x @ W["a"][:, :2], [np.ones((2, 16), "float32")])
        self.assertRegex(str([each.message for each in caught]), "one number all over.*no layer of f is in int8")


if __name__ == "__main__":
    absltest.main()
