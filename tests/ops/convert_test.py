import functools
import itertools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jconv
from jconv import testing
from tests import cases
from tests.ops import checks
from tests.ops.checks import arrays


class ConvertFilterTest(cases.ConvTestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.default_matmul_precision("highest"))

    @parameterized.parameters(
        (dict(kernel_size=(4, 3), strides=2), dict(stride=2, padding="SAME")),
        (dict(kernel_size=(2,), strides=(3,)), dict(stride=3, padding="SAME")),
        (dict(kernel_size=(2, 4), strides=3, padding="VALID"), dict(stride=3, output_padding=(1, 0))),
        (dict(kernel_size=(3,), kernel_dilation=(2,), padding=[(1, 4)]), dict(dilation=2, padding=(3, 0))),
        (dict(kernel_size=(4, 3), strides=2, transpose_kernel=True), dict(stride=2, padding="SAME")),
    )
    def test_flax_transposed(self, fields, keywords):
        # With as many channels out as in, no shape check can catch a wrong conversion.
        layer, taps = nn.ConvTranspose(4, **fields), fields["kernel_size"]
        x, kernel, bias = arrays(x=(2, *(5,) * len(taps), 4), kernel=(*taps, 4, 4), bias=(4,)).values()
        w = kernel if layer.transpose_kernel else jconv.convert_filter(kernel, "flax", "jconv", transposed=True)
        want = layer.apply({"params": dict(kernel=kernel, bias=bias)}, x)
        self.assert_close(jconv.conv_transpose(x, w, bias, **keywords), want)

    def test_flax(self):
        x, kernel = arrays(x=(2, 6, 5, 4), kernel=(3, 2, 2, 6)).values()
        want = nn.Conv(6, (3, 2), 2, feature_group_count=2, use_bias=False).apply({"params": dict(kernel=kernel)}, x)
        w = jconv.convert_filter(kernel, "flax", "torch")
        y = jconv.conv(x.transpose(0, 3, 1, 2), w, stride=2, padding="SAME", groups=2, layout="NCHW")
        self.assert_close(y.transpose(0, 2, 3, 1), want)

    @parameterized.parameters((False, 1, 2), (False, 2, 1), (True, 1, 1), (True, 2, 2))
    def test_equinox(self, transposed, rank, groups):
        keywords = dict(stride=2, padding=1, dilation=2, groups=groups) | (dict(output_padding=1) if transposed else {})
        layer = (eqx.nn.ConvTranspose if transposed else eqx.nn.Conv)(rank, 4, 6, 3, **keywords, key=jax.random.key(0))
        x, w = (
            cases.random((4, *(6,) * rank)),
            jconv.convert_filter(layer.weight, "equinox", "jconv", transposed, groups=groups),
        )
        y = (jconv.conv_transpose if transposed else jconv.conv)(
            np.moveaxis(x, 0, -1), w, layer.bias.ravel(), **keywords
        )
        self.assert_close(jnp.moveaxis(y, -1, 0), layer(x))

    def test_every_round_trip_is_exact(self):
        w, libraries = cases.random((2, 4, 6, 8)), ("jconv", "torch", "flax", "equinox")
        for source, target, transposed in itertools.product(libraries, libraries, (False, True)):
            there = jconv.convert_filter(w, source, target, transposed, groups=2)
            np.testing.assert_array_equal(jconv.convert_filter(there, target, source, transposed, groups=2), w)

    def test_errors(self):
        with self.assertRaisesRegex(ValueError, "did you mean 'torch'"):
            jconv.convert_filter(np.ones((4, 2, 3)), "pytorch", "jconv")
        with self.assertRaisesRegex(ValueError, "groups=3 does not divide the 4 channels"):
            jconv.convert_filter(np.ones((4, 2, 3)), "torch", "flax", True, groups=3)
        with self.assertRaisesRegex(TypeError, "pass groups by keyword"):
            jconv.convert_filter(np.ones((4, 2, 3)), "torch", "flax", 2)
        with self.assertRaisesRegex(TypeError, "convert w.values"):
            jconv.convert_filter(jconv.Quantized(np.ones((4, 2, 3), "int8"), 1.0), "torch", "jconv")


def blocked(function, n, leading=0):
    """`function` in a blocked layout, behind a channels-last front."""

    def in_blocks(layout, **arguments):
        for name in {"x", "w", "residual"} & set(arguments):
            split = functools.partial(jconv.to_blocked, n=n)
            for _ in range(leading if name == "w" else 0):
                split = jax.vmap(split)
            arguments[name] = split(arguments[name])
        arguments["bias"] = jconv.to_blocked(arguments["bias"].reshape(1, -1, 1, 1), n)
        return jconv.from_blocked(function(**arguments, layout=f"NCHW{n}"))

    return checks.channels_first(in_blocks, 2, leading)


class BlockedTest(checks.VariantTestCase):
    def test_a_channel_lies_at_its_block_and_its_place_in_it(self):
        x = cases.random((2, 8, 3, 5))
        in_blocks = jconv.to_blocked(x, 4)
        np.testing.assert_array_equal(in_blocks[:, 1, :, :, 2], x[:, 6])
        np.testing.assert_array_equal(jconv.from_blocked(in_blocks), x)

    @parameterized.parameters(0, 1)
    def test_scales_move_with_their_channels(self, axis):
        q = jax.jit(lambda x: jconv.quantize(x, axis=axis))(cases.random((3, 8, 2, 2)))
        in_blocks = jconv.to_blocked(q, 4)
        np.testing.assert_array_equal(in_blocks.dequantize(), jconv.to_blocked(q.dequantize(), 4))
        np.testing.assert_array_equal(jconv.from_blocked(in_blocks).dequantize(), q.dequantize())

    @parameterized.parameters(
        ("fused_conv", 32, dict(x=(2, 4, 4, 64), w=(2, 2, 32, 64), residual=(2, 3, 3, 64)), dict(groups=2)),
        ("conv_transpose", 4, dict(x=(2, 3, 4, 8), w=(2, 3, 64, 8)), dict(stride=2)),
        ("masked_conv", 64, dict(x=(1, 4, 4, 64), w=(2, 2, 64, 64)), dict(mask=np.eye(3, dtype=bool))),
        ("per_sample_conv", 4, dict(x=(2, 4, 4, 8), w=(2, 2, 2, 8, 64)), {}),
        ("local_share_conv", 4, dict(x=(1, 5, 5, 8), w=(2, 2, 2, 2, 8, 64)), {}),
        ("deform_conv", 4, dict(x=(1, 4, 4, 8), w=(2, 2, 8, 64), offset=(1, 3, 3, 8)), {}),
    )
    def test_matches_the_reference(self, name, n, shapes, keywords):
        function = blocked(getattr(jconv, name), n, leading=len(shapes["w"]) - 4)
        self.check_variant(function, getattr(testing, name), arrays(**shapes, bias=(64,)), **keywords)

    def test_errors(self):
        x = np.ones((1, 2, 5, 5, 4))
        with self.assertRaisesRegex(ValueError, "6 channels on axis 1, not a multiple of 4"):
            jconv.to_blocked(np.ones((1, 6, 5, 5)), 4)
        with self.assertRaisesRegex(ValueError, "n must be 4, 32 or 64"):
            jconv.to_blocked(np.ones((1, 8, 5, 5)), 8)
        with self.assertRaisesRegex(ValueError, r"pass to_blocked\(w, 4\)"):
            jconv.conv(x, np.ones((4, 8, 3, 3)), layout="NCHW4")
        with self.assertRaisesRegex(ValueError, "needs a multiple of 4 channels, but w's first axis has 6"):
            jconv.conv(x, np.ones((6, 2, 3, 3, 4)), layout="NCHW4")


if __name__ == "__main__":
    absltest.main()
