"""The fusion pass on stock models, and on through to the kernels."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
from absl.testing import absltest

import jconv
import precision
from jconv import compat
from jconv.algorithms import Device
from tests.cases import ON_GPU
from tests.libraries import import_nnx
from tests.transforms.fusions import NORMED, C, FusionTestCase, conv, fused, mobilenet, operands, statistics, unpacked
from tests.transforms.programs import normal


class LibraryTest(FusionTestCase):
    def test_linen(self):
        self.assert_fuses(*mobilenet(), into=NORMED)

    def test_linen_cast_by_hand(self):
        (half, params), (f, _) = mobilenet(jnp.float16), mobilenet()
        self.assertEqual(fused(jconv.accelerate(half), params), [NORMED])
        self.assert_agree(jconv.accelerate(half), f, params, rtol=2e-2)

    def test_linen_in_inference(self):
        layers = [nn.BatchNorm(use_running_average=True), nn.hard_swish, nn.Conv(C, (3, 3), feature_group_count=C)]
        model, x = nn.Sequential(layers), operands()["x"]
        variables = jax.tree.map(
            lambda leaf: leaf + abs(normal(0, *leaf.shape)), jax.jit(model.init)(jax.random.key(0), x)
        )
        self.assert_fuses(model.apply, variables, x, into="input_scale input_bias hard_swish conv bias")

    def test_nnx(self):
        nnx = import_nnx()

        class Block(nnx.Module):
            def __init__(self):
                rngs = nnx.Rngs(0)
                self.conv = nnx.Conv(C, C, (3, 3), feature_group_count=C, rngs=rngs)
                self.before, self.after = nnx.BatchNorm(C, rngs=rngs), nnx.BatchNorm(C, rngs=rngs)

            def __call__(self, x):
                return self.after(self.conv(nnx.silu(self.before(x))))

        graph, state = nnx.split(Block())

        def f(state, x):
            model = nnx.merge(graph, state, copy=True)
            return model(x), nnx.state(model, nnx.BatchStat)

        self.assert_fuses(f, state, operands()["x"], into="input_scale input_bias silu conv bias moments")

    def test_equinox(self):
        norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(C, "batch", mode="batch")
        layer = eqx.nn.Conv2d(C, C, 3, padding=1, groups=C, key=jax.random.key(0))
        params, static = eqx.partition((norm, layer), eqx.is_inexact_array)

        def f(params, x):
            norm, layer = eqx.combine(params, static)
            normalise = lambda x: norm(x, jax.tree.map(lambda leaf: leaf, state))[0]  # A state serves once.
            example = lambda x: normalise(layer(jax.nn.relu(normalise(x))))
            return jax.vmap(example, axis_name="batch")(x)

        self.assert_fuses(f, params, normal(0, 3, C, 5, 5), into="input_scale input_bias relu conv bias moments")


class KernelTest(FusionTestCase):
    platform = None

    def setUp(self):
        super().setUp()
        if not ON_GPU and not compat.HAS_GPU_INTERPRETER:
            self.skipTest("needs a GPU, or the GPU interpreter of JAX 0.11")
        self.enterContext(jconv.options(interpret=not ON_GPU))

    def test_explain_shows_what_a_kernel_takes(self):
        f, params = mobilenet()
        rows = jconv.explain(jax.grad(lambda params: precision.autocast(f)(params)[0].sum()), params)
        prologue = ("input_scale", "input_bias", "relu6", "conv")
        want = [("forward", (*prologue, "moments")), ("input_grad", prologue), ("filter_grad", prologue)]
        self.assertEqual([(row.op, row.fused) for row in rows if row.algorithm == "pallas_rows"], want)
        self.assertIn("relu6 > conv > moments", " ".join(str(rows).split()))

    def test_explain_says_where_no_kernel_does(self):
        with jconv.options(algorithm="shifts"):
            (row,) = jconv.explain(jconv.accelerate(unpacked(lambda x, w, b: conv(x, w) + b)), operands())
        self.assertEqual(row.fused, ())
        self.assertIn("no kernel here fuses conv > bias", row.reason)

    def test_results_and_gradients_agree(self):
        f = unpacked(lambda x, w, s, b: statistics(conv(jax.nn.relu6(x * s + b), w)))
        self.assertTrue(jconv.explain(jconv.accelerate(f), operands())[0].fused)
        self.assert_agree(jconv.accelerate(f), f, operands())

    @absltest.skipUnless(ON_GPU, "needs a GPU, where alone the 1x1 layers become matrix products")
    def test_a_whole_model_agrees_in_half(self):
        f, params = mobilenet()
        rows = jconv.explain(precision.autocast(f), params)
        first = "pallas_windows" if Device.of().compute_capability == (9, 0) else "xla"
        self.assertEqual([row.algorithm for row in rows], [first, "matmul", "pallas_rows", "matmul", "matmul"])
        self.assert_agree(precision.autocast(f), f, params, rtol=2e-2)


if __name__ == "__main__":
    absltest.main()
