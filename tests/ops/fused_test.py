import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jconv
from jconv import activations, testing
from tests import cases
from tests.ops import checks
from tests.ops.checks import arrays, row, taps


class FusedTest(checks.VariantTestCase):
    @parameterized.parameters(cases.sample(list(enumerate(activations.NAMED)), 3))
    def test_every_operand_has_its_gradient(self, i, name):
        groups = 4 if i % 2 else 1
        shapes = dict(x=(2, 5, 6, 4), w=(3, 3, 4 // groups, 4), residual=(2, 3, 3, 4))
        operands = arrays(i, **shapes, bias=(4,), input_scale=(4,), input_bias=(4,))
        function = checks.channels_first(jconv.fused_conv, 2) if i % 3 else jconv.fused_conv
        keywords = dict(input_activation=name, activation=name, padding=1, stride=2, groups=groups)
        self.check_variant(function, testing.fused_conv, operands, **keywords)

    @parameterized.parameters(("relu", 10), ("relu6", 6), (jax.nn.relu, 10))
    def test_an_activation_keeps_a_nan(self, activation, last):
        layer = lambda x, w: jconv.fused_conv(x, w, activation=activation)
        self.assert_values(jax.jit(layer)(row(1, np.nan, -3, 1, 9), taps(1, 1)), [np.nan, np.nan, 0, last])

    @parameterized.parameters(False, True)
    def test_a_half_filter_gradient_pads_after_the_input_activation(self, fused):
        x, dy = arrays(dtype="float16", x=(4, 16, 16, 64), dy=(4, 16, 16, 64)).values()
        scale, bias = cases.random(64), np.full(64, 2, "float32")
        keywords = dict(input_scale=scale, input_bias=bias, input_activation="relu") if fused else {}
        dw = jax.jit(lambda x, dy: jconv.conv_filter_grad(x, dy, (3, 3, 64, 64), padding=1, **keywords))(x, dy)
        seen = np.maximum(x * scale + bias, 0).astype("float16") if fused else x
        self.assertEqual(dw.dtype, jnp.float16)
        self.assert_close(dw, testing.conv_filter_grad(seen, dy, dw.shape, padding=1))

    @parameterized.parameters(cases.sample(cases.grid(k=(2, 3), case=((2, 3), ((3, 2), (1, 2)), ((2, 3), 2))), 1))
    def test_a_large_image_with_bias_and_residual(self, k, case):
        keywords, operands = dict(zip(("stride", "padding"), case)), arrays(x=(1, 224, 223, 2), w=(k, k, 2, 3))
        operands |= arrays(1, bias=(3,), residual=testing.conv(**operands, **keywords).shape)
        self.check_variant(jconv.fused_conv, testing.fused_conv, operands, **keywords)

    def test_an_empty_batch_with_a_kernel_named(self):
        x, w = np.ones((0, 4, 8), np.float16), np.ones((1, 8, 16), np.float16)
        with jconv.options(target="sm_90", algorithm="pallas_pointwise"):
            self.assertEqual(jconv.fused_conv(x, w, activation="relu").shape, (0, 4, 16))

    def test_integers(self):
        x, w = row(1, -3, 100, dtype="int8"), taps(100, dtype="int8")
        self.assert_values(jconv.fused_conv(x, w, residual=x, activation="relu"), [101, 0, 10100])
        clipped = jconv.fused_conv(x, w, activation=jax.nn.relu6)
        np.testing.assert_array_equal(clipped, row(6, 0, 6, dtype="int32"), strict=True)
        with self.assertRaisesRegex(TypeError, "pass out_dtype=float32"):
            jconv.fused_conv(x, w, activation="silu")
        with self.assertRaisesRegex(TypeError, "pass compute_dtype=float32"):
            jconv.fused_conv(x, w, input_scale=np.ones(1))

    @parameterized.parameters(
        (dict(activation="hardswish"), "activation must be one of .* did you mean 'hard_swish'"),
        (dict(activation="swish"), "did you mean 'silu'"),
        (dict(input_activation=jnp.sum), "input_activation must be elementwise"),
        (dict(residual=np.ones(3)), r"residual has shape \(3,\), but must be \(1, 4, 3\)"),
        (dict(input_scale=np.ones(3)), r"input_scale has shape \(3,\).*pass shape \(2,\)"),
    )
    def test_errors(self, keywords, message):
        with self.assertRaisesRegex(ValueError, message):
            jax.eval_shape(lambda: jconv.fused_conv(np.ones((1, 5, 2)), np.ones((2, 2, 3)), **keywords))


if __name__ == "__main__":
    absltest.main()
