"""The fusion pass under `autocast`, against the same functions in float32."""

from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jconv
import precision
from jconv.primitives import spec_of
from jconv.testing import assert_close
from jconv.transforms.fusion import moments
from tests.transforms.fusions import (
    NORMED,
    C,
    FusionTestCase,
    conv,
    fused,
    mobilenet,
    operands,
    statistics,
    straight_through,
    unpacked,
    walk,
)
from tests.transforms.programs import normal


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

    @mock.patch.object(moments, "_LEAST_BYTES", 0)
    def test_a_widening_layer_has_its_moments_from_its_input(self):
        f, params = mobilenet()
        sums = [op.inputs[0].aval for op in walk(precision.autocast(f), params) if op.name == "reduce_sum"]
        self.assertNotIn((4, 6, 6, 32), [aval.shape for aval in sums])
        self.assert_agree(precision.autocast(f), f, params, rtol=2e-2)

    @parameterized.parameters((jnp.float16, 2e-3), (jnp.bfloat16, 2e-2))
    @mock.patch.object(moments, "_LEAST_BYTES", 0)
    def test_moments_from_an_input_with_a_mean(self, dtype, rtol):
        f = unpacked(lambda x, v: statistics(conv(x.astype(dtype), v.astype(dtype)).astype(jnp.float32)))
        arrays = dict(x=3 + normal(0, 2, 5, 6, C), v=normal(1, 1, 1, C, 4 * C))
        self.assertIn("dot_general", [op.name for op in walk(jconv.accelerate(f), arrays)])
        self.assert_agree(jconv.accelerate(f), f, arrays, rtol=rtol)

    @mock.patch.object(moments, "_LEAST_BYTES", 0)
    def test_moments_from_the_input_count_subnormal_weights(self):
        f = unpacked(lambda x, v: statistics(conv(x, v)))
        arrays = dict(x=3 + normal(0, 2, 5, 6, C), v=1e-4 * normal(1, 1, 1, C, 4 * C))
        for got, want in zip(precision.autocast(f)(arrays), f(arrays)):
            assert_close(got, want, 2e-3)


if __name__ == "__main__":
    absltest.main()
