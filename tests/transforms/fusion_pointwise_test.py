"""The fusion pass around 1x1 layers, as for an H100. On any other machine the fused work then runs as its reference."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import absltest, parameterized

import jconv
import precision
from benchmarks import models
from tests.transforms.fusions import C, FusionTestCase, at_any_size, conv, fused, operands, unpacked
from tests.transforms.programs import normal, relative_error


def norm(y, gain=1.0, bias=1.0):
    mean, squares = y.mean((0, 1, 2)), (y * y).mean((0, 1, 2))
    return (y - mean) * (jax.lax.rsqrt(squares - mean * mean + 1e-5) * gain) + bias


@unpacked
def inverted_residual(x, v, s, b, widen, w, narrow):
    h = conv(norm(conv(x, v), s, b), widen)
    h = conv(jax.nn.silu(norm(h)), w)
    return norm(conv(jax.nn.silu(norm(h)), narrow), s, b)


def block_operands():
    shapes = dict(widen=(1, 1, C, 4 * C), w=(3, 3, 1, 4 * C), narrow=(1, 1, 4 * C, C))
    return operands() | {name: normal(i, *shape) / 3 for i, (name, shape) in enumerate(shapes.items())}


class SmallLayerTest(FusionTestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jconv.options(target="sm_90"))
        self.enter_context(at_any_size())

    def test_every_norm_of_a_block_but_the_last_is_inside_kernels(self):
        fast, arrays = precision.autocast(inverted_residual), block_operands()
        middle = "input_scale input_bias silu conv moments"
        into = ["conv moments", "input_scale input_bias conv moments", middle, middle]
        self.assertEqual(fused(fast, arrays), into)
        self.assert_agree(fast, inverted_residual, arrays, rtol=1e-2)

    def test_second_derivatives_through_the_norms(self):
        arrays, dy = block_operands(), normal(7, 2, 5, 6, C)

        def curvature(f):
            slope = jax.grad(lambda widen: (f(arrays | {"widen": widen}) * dy).sum())
            return jax.jit(lambda w: jax.jvp(slope, [w], [jnp.flip(w)])[1])(arrays["widen"])

        jconv.testing.assert_close(curvature(precision.autocast(inverted_residual)), curvature(inverted_residual), 2e-2)

    def test_a_constant_image_is_normalised_to_zero(self):
        arrays = block_operands()
        f = precision.autocast(lambda x: conv(norm(conv(x, arrays["widen"]), bias=0.0), arrays["w"][:1, :1]))
        np.testing.assert_allclose(f(jnp.full((2, 16, 16, C), 0.7)), 0, atol=2e-2)

    @parameterized.parameters((0.3, "conv bias residual relu"), (1, "input_scale input_bias input_residual relu conv"))
    def test_a_frozen_bottleneck(self, factor, join):
        """A scale above 1 is not folded ahead of a sum, and then the next layer takes both."""
        v, s, b, x = map(operands().get, "vsbx")
        s *= factor

        def f(x):
            h = jax.nn.relu(conv(x, v) * s + b)
            return conv(jax.nn.relu(conv(h, v) * s + b + h), v)

        frozen = jconv.freeze(precision.autocast(f), x)
        self.assertEqual(fused(frozen, x), ["conv bias relu", join])
        jconv.testing.assert_close(frozen(x), f(x), 3e-3)

    def test_a_depthwise_layer_keeps_its_bias_and_activation(self):
        f = unpacked(lambda x, w, v, b: conv(jax.nn.relu6(conv(x, w) + b), v) + b + x)
        self.assertEqual(fused(precision.autocast(f), operands())[0], "conv bias relu6")


@pytest.mark.long
@at_any_size()
class TrainingTest(FusionTestCase):
    platform = None  # On an H100, the kernels themselves.

    def test_a_small_resnet_trains_as_in_float32(self):
        self.enter_context(jconv.options(target="sm_90"))
        network = models.NETWORKS["resnet50"].shrunk().resized(batch=64)
        model, variables, optimizer = network.model, network.variables(train=True), optax.sgd(3e-3, 0.9)
        start = variables.pop("params"), variables
        x, labels = network.inputs(), np.arange(64) % 10

        def loss(params, stats):
            logits, stats = model.apply({"params": params, **stats}, x, mutable=list(stats))
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), stats

        def train(loss):
            @jax.jit
            def step(state):
                params, stats, momentum, scale = state
                (value, stats), grads, scale = precision.value_and_grad(loss, has_aux=True)(scale, params, stats)
                updates, momentum = optimizer.update(grads, momentum)
                return (optax.apply_updates(params, updates), stats, momentum, scale), value

            state, losses = (*start, optimizer.init(start[0]), precision.LossScale(256)), []
            for _ in range(300):
                state, value = step(state)
                losses.append(value)
            return np.array(losses), state[1]

        kernels = [f"input_scale input_bias {steps} conv moments" for steps in ("relu", "input_residual relu")]
        self.assertContainsSubset(kernels, fused(precision.autocast(loss), *start))
        with jax.default_matmul_precision("highest"):
            want, want_stats = train(loss)
        got, stats = train(precision.autocast(loss))
        self.assertLess(want[-1], want[0] / 2)
        np.testing.assert_allclose(got, want, rtol=0.02, atol=2e-3)
        self.assertLess(relative_error(stats, want_stats), 0.02)


class PlanningTest(parameterized.TestCase):
    @parameterized.parameters(
        ("sm_90", (128, 56, 56, 144), 24, True),
        ("sm_80", (128, 56, 56, 144), 24, False),
        ("portable", (128, 56, 56, 144), 24, False),
        ("sm_90", (1, 56, 56, 144), 24, False),  # Too small to pay for a launch.
        ("sm_90", (128, 14, 14, 64), 384, False),  # Its steps are on the narrow side.
        ("sm_90", (128, 56, 56, 2048), 2048, False),  # Bound by its products.
        ("sm_90", (128, 56, 56, 58), 24, False),
    )
    def test_only_layers_that_gain_are_fused(self, target, shape, out, gains):
        x, w = (jax.ShapeDtypeStruct(s, "float16") for s in (shape, (1, 1, shape[-1], out)))
        by_pass = jconv.accelerate(lambda x, w: conv(jax.nn.relu(x), w))
        by_hand = lambda x, w: jconv.fused_conv(x, w, input_activation="relu")
        for f in by_pass, by_hand:
            with jconv.options(target=target):
                rows = jconv.explain(jax.value_and_grad(lambda x, w, f=f: f(x, w).sum(), (0, 1)), x, w)
            self.assertLen(rows, 3)
            self.assertEqual({row.algorithm == "pallas_pointwise" for row in rows}, {gains})
            self.assertEqual({row.fused for row in rows}, {("relu", "conv") if gains else ()})

    def test_training_saves_no_activated_input_and_no_shortcut(self):
        def block(x, shortcut, v, w):
            h = jax.nn.relu(norm(x) + shortcut)
            return norm(conv(jax.nn.relu(norm(conv(h, v))), w)).sum() + h.sum()

        arrays = [jnp.ones(s, "float16") for s in ((4, 6, 6, 32), (4, 6, 6, 32), (1, 1, 32, 16), (3, 3, 16, 8))]
        with jconv.options(target="sm_90"):
            saved = jax.tree.leaves(jax.eval_shape(lambda *a: jax.vjp(precision.autocast(block), *a)[1], *arrays))
        widths = [leaf.shape[-1] for leaf in saved if leaf.shape[:1] == (4,) and leaf.dtype == "float16"]
        self.assertEqual((widths.count(32), widths.count(16)), (2, 1))  # `x` and `h`, and the first layer's output.

    def test_a_join_is_fused_for_its_gradients_alone(self):
        x, w = (jax.ShapeDtypeStruct(s, "float16") for s in ((128, 7, 7, 2048), (1, 1, 2048, 512)))
        f = precision.autocast(lambda x, r, w: norm(conv(h := jax.nn.relu(2 * x + r), w)).max() + h.max())
        with jconv.options(target="sm_90"):
            rows = jconv.explain(jax.value_and_grad(f, (0, 1, 2)), x, x, w)
        self.assertEqual([row.algorithm for row in rows], ["matmul", "pallas_pointwise", "pallas_pointwise"])

    def test_a_kernel_that_gains_by_its_prologue_takes_the_moments_too(self):
        x, w = (jax.ShapeDtypeStruct(s, "float16") for s in ((128, 7, 7, 576), (1, 1, 576, 160)))
        for activation, want in (jax.nn.relu, ("relu", "conv", "moments")), (lambda x: x, ()):
            f = precision.autocast(lambda x, w, activation=activation: norm(conv(activation(x), w)))
            with jconv.options(target="sm_90"):
                self.assertEqual(jconv.explain(f, x, w)[0].fused, want)


if __name__ == "__main__":
    absltest.main()
