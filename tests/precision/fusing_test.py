"""The fusion pass under `autocast`, against the same functions in float32."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jconv
import precision
from jconv.primitives import spec_of
from tests.transforms.fusions import (
    NORMED,
    C,
    FusionTestCase,
    conv,
    fused,
    mobilenet,
    operands,
    straight_through,
    unpacked,
    walk,
)
from tests.transforms.programs import normal, relative_error


class AutocastTest(FusionTestCase):
    def test_mobilenet(self):
        self.assert_fuses(*mobilenet(), into=NORMED, wrap=precision.autocast, rtol=2e-2)

    def test_a_relu_keeps_the_users_derivative(self):
        f = unpacked(lambda x, v: conv(straight_through(conv(x, v)), v))
        self.assert_agree(precision.autocast(f), f, operands(), rtol=2e-3)

    def test_the_activated_input_is_not_saved(self):
        f, arrays = unpacked(lambda x, v, w, s, b: conv(jax.nn.relu6(conv(x, v) * s + b), w)), operands()
        saved = jax.tree.leaves(jax.eval_shape(lambda arrays: jax.vjp(precision.autocast(f), arrays)[1], arrays))
        self.assertEqual([leaf.dtype for leaf in saved if leaf.shape == arrays["x"].shape], [jnp.float16] * 2)

    @parameterized.parameters(lambda f: f, jconv.accelerate)
    def test_what_was_fused_in_float32_is_fused_in_half(self, wrap):
        @unpacked
        def f(x, v, w, s, b):
            layer = dict(input_scale=s, input_bias=b, input_activation="silu", activation="relu", padding=1, groups=C)
            return conv(jconv.fused_conv(conv(x, v), w, b, **layer), v)

        fast = precision.autocast(wrap(f))
        self.assertEqual(fused(fast, operands()), ["input_scale input_bias silu conv bias relu"])
        dtypes = {spec_of(op.params).compute_dtype.name for op in walk(fast, operands()) if "options" in op.params}
        self.assertEqual(dtypes, {"float16"})
        self.assert_agree(fast, f, operands(), rtol=2e-2)

    def test_a_float32_input_is_not_rounded_before_it_is_centred(self):
        f, arrays = unpacked(lambda x, w: conv(x - 1e4, w)), operands()
        self.assert_fuses(f, arrays | {"x": arrays["x"] + 1e4}, into=[], wrap=precision.autocast, rtol=2e-3)

    def test_a_constant_channel_between_two_layers_is_centred_exactly(self):
        w, mean = jnp.ones((1, 1, 1, C)), jnp.full(C, -3.3)
        f = precision.autocast(lambda x, mean, std: conv((conv(x, w) - mean) / (std + 1e-8), w))
        args = jnp.broadcast_to(mean, (1, 2, 2, C)), mean, jnp.zeros(C)
        self.assertEqual(fused(f, *args), ["input_scale input_bias conv"])
        np.testing.assert_array_equal(f(*args), 0)

    def test_a_float32_output_is_not_rounded_after_its_bias(self):
        f, arrays = unpacked(lambda x, w, b: conv(x, w) + b), operands()
        arrays["b"] = 3e4 * arrays["b"]
        np.testing.assert_allclose(precision.autocast(f)(arrays), f(arrays), atol=5e-2)

    @parameterized.parameters("norm", "layer")
    def test_pinned_ops_stay_out(self, pin):
        @unpacked
        def f(x, v, w, s):
            return jax.named_scope("layer")(conv)(jax.nn.relu(jax.named_scope("norm")(jnp.multiply)(conv(x, v), s)), w)

        self.assertEqual(fused(precision.autocast(f), operands()), ["input_scale relu conv"])
        self.assertEmpty(fused(precision.autocast(f, precision.Policy(keep=[pin])), operands()))

    def test_a_norm_elsewhere_has_two_sums_in_its_gradient(self):
        norm, arrays = nn.BatchNorm(use_running_average=False), operands()

        @unpacked
        def f(x, v, s, b):
            stats = {"params": {"scale": s, "bias": b}, "batch_stats": {"mean": b, "var": b}}
            return norm.apply(stats, conv(x, v), mutable=["batch_stats"])[0]

        backward = [op for op in walk(lambda a: jax.vjp(precision.autocast(f), a)[1](a["x"]), arrays) if op.is_backward]
        self.assertLen([op for op in backward if op.name == "reduce_sum" and op.inputs[0].aval.size > C], 2)
        self.assert_agree(precision.autocast(f), f, arrays, rtol=2e-3)


class WideningTest(FusionTestCase):
    def block(self, dtype=jnp.float32):
        """A widening 1x1 layer, a batch norm and a depthwise layer, and their first variables."""
        layers = [nn.Conv(4 * C, (1, 1), use_bias=False, dtype=dtype), nn.BatchNorm(False, dtype=dtype)]
        model = nn.Sequential([*layers, nn.Conv(4 * C, (1, 1), feature_group_count=4 * C, use_bias=False, dtype=dtype)])
        variables = model.init(jax.random.key(0), jnp.ones((1, 1, 1, C)))
        apply = lambda params, x: model.apply(variables | {"params": params}, x, mutable=["batch_stats"])
        return lambda a: apply(a["params"], a["x"])[0].astype(jnp.float32), variables["params"]

    def test_mobilenet(self):
        f, params = mobilenet()
        self.assert_agree(precision.autocast(f), f, params, rtol=2e-2)

    @parameterized.parameters((jnp.float16, 1, 1e-2), (jnp.bfloat16, 1, 8e-2), (jnp.float16, 1e-3, 1e-2))
    def test_gradients_of_an_input_with_a_mean(self, dtype, gain, rtol):
        (f, params), (half, _) = self.block(), self.block(dtype)
        params["layers_0"]["kernel"] *= gain  # Some weights are then subnormal.
        arrays = dict(params=params, x=3 + normal(0, 2, 5, 6, C))
        for fast in precision.autocast(f, dtype=dtype), jconv.accelerate(half):
            self.assert_agree(fast, f, arrays, rtol=rtol)

    def test_a_constant_image_is_normalised_to_zero(self):
        f, params = self.block()
        arrays = dict(params=params, x=jnp.full((2, 16, 16, C), 0.7))
        np.testing.assert_allclose(precision.autocast(f)(arrays), 0, atol=2e-3)

    def test_a_gradient_of_which_the_norm_cancels_most(self):
        """Rounded before the norm's share is taken from it, the filter's gradient would be 7% off."""
        (f, params), x = self.block(), 1 + normal(0, 64, 128, 128, C)
        loss = lambda params, x: ((jax.nn.silu(f(dict(params=params, x=x))) - 1) ** 2).sum() / 256
        grad = lambda loss: jax.jit(jax.grad(loss))(params, x)["layers_0"]["kernel"]
        self.assertLess(relative_error(grad(precision.autocast(loss)), grad(loss)), 2e-2)


class LargeLayerTest(FusionTestCase):
    def test_a_constant_image_is_normalised_to_zero(self):
        model, x = (
            nn.Sequential([nn.Conv(64, (1, 1), use_bias=False), nn.BatchNorm(False)]),
            jnp.full((8, 256, 256, 4), 0.7),
        )
        variables = model.init(jax.random.key(0), x[:1, :1, :1])
        largest = precision.autocast(lambda x: abs(model.apply(variables, x, mutable=["batch_stats"])[0]).max())
        self.assertLess(largest(x), 0.02)


if __name__ == "__main__":
    absltest.main()
