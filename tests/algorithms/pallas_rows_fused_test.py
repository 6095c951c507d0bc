"""Fusion inside the row-streaming kernels: run on a GPU, interpreted elsewhere."""

import contextlib
import dataclasses
import unittest
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jconv
from jconv import activations, compat, primitives, testing
from jconv.ops.shared.checks import check_call
from jconv.primitives import sharding
from jconv.work import SQUEEZE
from tests.algorithms.pallas_rows_test import ROWS, needs_gpu, random_layers, random_ranking, structs
from tests.cases import ON_GPU, ConvTestCase, depthwise, random, sample

# The activated input, `y` and `dz` are each rounded once at most.
RTOL = {"float32": 2e-5, "float16": 1.5e-3, "bfloat16": 1.2e-2}
SMOOTH = [None, "sigmoid", "silu", "gelu", "gelu_tanh"]
# Three blocks just fit in the registers. With more images, the filter's gradient would leave float16's range.
CROWDED = depthwise((32, 14, 14, 1536), (7, 7), padding=3, dtype="float16")


def operands(case, names):
    x, w = case.operands()
    y = jax.eval_shape(lambda: jconv.conv(x, w, **case.keywords))
    arrays = {
        "input_centre": random(case.x[-1:], seed=7),
        "input_scale": 1 + 0.5 * random(case.x[-1:], seed=3),
        "input_bias": 1 + np.abs(random(case.x[-1:], seed=4)),  # Positive, so that wrong padding shows.
        "bias": random((case.out,), seed=5),
        "residual": random(y.shape, case.dtype, seed=6),
    }
    return {"x": x, "w": (w / np.sqrt(np.prod(case.taps))).astype(w.dtype)} | {name: arrays[name] for name in names}


def fused(case, arrays, **steps):
    x, w = arrays["x"], arrays["w"]
    call = check_call(x.shape, w.shape, (x.dtype, w.dtype), **case.keywords, algorithm=ROWS)
    return primitives.convolve_fused(**arrays, spec=call.spec, options=call.options, **steps)


def unfused(case, arrays, input_activation=None, activation=None, moments=False):
    """In float32, on an algorithm that shares nothing with the kernels."""
    arrays = jax.tree.map(lambda a: a.astype("float32"), arrays)
    channel = 1 if case.layout else -1
    term = lambda name, default: jnp.reshape(
        arrays.get(name, default), (-1, *(1,) * len(case.taps) * bool(case.layout))
    )
    x = activations.resolve("", input_activation)(
        (arrays["x"] - term("input_centre", 0)) * term("input_scale", 1) + term("input_bias", 0)
    )
    z = jconv.conv(x, arrays["w"], **case.keywords, algorithm="shifts") + term("bias", 0) + arrays.get("residual", 0)
    y = activations.resolve("", activation)(z)
    by_channel = jnp.moveaxis(y, channel, 0).reshape(case.out, -1)
    return [y, by_channel.sum(1), (by_channel**2).sum(1)] if moments else [y]


def outputs_and_gradients(layer, case, arrays, **steps):
    @jax.jit
    def both(arrays, dy):  # As a constant, `dy` would have XLA fold the reference's shifts for minutes.
        (y, *moments), pull_back = jax.vjp(lambda arrays: layer(case, arrays, **steps), arrays)
        return {"y": y, "moments": moments} | pull_back([dy.astype(y.dtype), *map(jnp.zeros_like, moments)])[0]

    y = jax.eval_shape(lambda x, w: jconv.conv(x, w, **case.keywords), arrays["x"], arrays["w"])
    return both(arrays, (1 + random(y.shape, seed=2)).astype(case.dtype))  # With a mean, the sums do not cancel.


def random_fusion(case, seed):
    rng = np.random.default_rng(seed)
    pick = lambda choices: choices[rng.integers(len(choices))]
    names = [name for name in ("input_scale", "input_bias", "bias", "residual") if rng.random() < 0.6]
    names += ["input_centre"] * ("input_bias" in names and seed % 2)
    # In half precision, rounding would move some sums to the other side of a kink.
    activation = pick([None, *activations.NAMED] if case.dtype == "float32" else SMOOTH)
    return names, dict(input_activation=pick([None, *activations.NAMED]), activation=activation, moments=seed % 3 == 0)


@contextlib.contextmanager
def recording_fused_kernels():
    """Yields a True for each fused primitive that kernels take as it is lowered."""
    taken, real = [], sharding.on_shards

    def spy(plan, *args):
        taken.extend(True for kernel in plan.kernels if kernel.problem.work.is_fused)
        return real(plan, *args)

    with mock.patch.object(sharding, "on_shards", spy):
        yield taken


@unittest.skipUnless(ON_GPU or compat.HAS_GPU_INTERPRETER, "interpreting kernels needs JAX 0.11")
class ResultsTest(ConvTestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jconv.options(interpret=not ON_GPU))
        self.taken = self.enter_context(recording_fused_kernels())

    def check_fused(self, case, names, **steps):
        arrays = operands(case, names)
        got, want = (outputs_and_gradients(layer, case, arrays, **steps) for layer in (fused, unfused))
        for name in got:
            for a, b in zip(jax.tree.leaves(got[name]), jax.tree.leaves(want[name])):
                self.assert_close(a, b, f"{name} of {case}, {names}, {steps}", RTOL[case.dtype])

    @parameterized.parameters(
        (depthwise((2, 7, 6, channels), (k, k), stride=stride, padding=k // 2, dtype="float16"),)
        for channels, k, stride in [(64, 3, 1), *sample([(144, 3, 2), (64, 7, 1)], 2 * ON_GPU)]
    )
    def test_between_two_batch_norms(self, case):
        self.check_fused(case, ["input_centre", "input_scale", "input_bias"], input_activation="relu6", moments=True)
        self.assertEqual(self.taken, [True, True])

    @needs_gpu
    def test_kernels_held_to_a_register_limit(self):
        self.check_fused(CROWDED, ["input_scale", "input_bias", "bias", "residual"], input_activation="silu")

    @parameterized.parameters(sample(list(activations.NAMED), 1))
    def test_each_activation(self, name):
        case = depthwise((1, 9, 128), (4,), padding="CAUSAL")
        self.check_fused(case, ["input_scale", "bias"], input_activation=name, activation=name)
        self.assertEqual(self.taken, [True, True])

    @parameterized.parameters(sample(list(enumerate(random_layers(60 if ON_GPU else 5, seed=2))), 20 if ON_GPU else 1))
    def test_random_fusions_under_random_tilings(self, seed, case):
        names, steps = random_fusion(case, seed)
        with random_ranking(seed):
            self.check_fused(case, names, **steps)

    @parameterized.parameters(sample(list(enumerate(random_layers(60 if ON_GPU else 6, seed=3))), 20 if ON_GPU else 2))
    def test_random_squeezes_under_random_tilings(self, seed, case):
        case = dataclasses.replace(case, out=case.groups)
        names, steps = random_fusion(case, seed)
        arrays, activation = operands(case, names), SMOOTH[seed % len(SMOOTH)]
        del steps["moments"]
        squeeze = {name: 0.5 + random((case.out,), seed=8 + i) for i, name in enumerate(SQUEEZE) if activation}
        arrays["x"].flat[seed % arrays["x"].size] = np.nan if seed % 4 == 0 else 1
        with random_ranking(seed):
            layer = lambda arrays: fused(case, arrays, **steps, pools=True, squeeze_activation=activation)
            y, pooled = jax.jit(layer)(arrays | squeeze)
        self.assertEqual(self.taken, [True])
        (want,) = jax.jit(lambda arrays: unfused(case, arrays, **steps))(arrays)
        np.testing.assert_array_equal(np.isnan(y), np.isnan(want))
        self.assert_close(np.nan_to_num(np.float32(y)), np.nan_to_num(want), f"y of {case}", RTOL[case.dtype])
        terms, pooled = (np.moveaxis(np.float32(a), 1 if case.layout else -1, -1) for a in (y, pooled))
        if activation:
            centre, scale, bias = squeeze.values()
            terms = np.asarray(activations.NAMED[activation]((terms - centre) * scale + bias))
        total = lambda terms: terms.sum(tuple(range(1, y.ndim - 1)), np.float64, keepdims=True)
        np.testing.assert_array_equal(np.isnan(pooled), np.isnan(total(terms)))
        errors = np.nan_to_num((pooled - total(terms)) / total(1 + np.abs(terms)))
        self.assertLess(np.abs(errors).max(), RTOL[case.dtype] / 2 if activation else 1e-6)

    def test_nan_reaches_the_same_outputs_and_gradients(self):
        case, steps = depthwise((1, 6, 6, 128), (3, 3), padding=1), dict(input_activation="relu6", activation="relu")
        arrays = operands(case, ["input_scale", "input_bias", "bias"])
        arrays["x"][0, 0, 5, 3] = np.nan
        got, want = (outputs_and_gradients(layer, case, arrays, **steps) for layer in (fused, unfused))
        self.assertEqual(np.isnan(got["y"]).sum(), 4)
        for grads in (got, want):  # Products with the padding of `dy` may reach the channel's other taps.
            grads["w"] = np.where(np.isnan(grads["w"]).any((0, 1)), np.nan, grads["w"])
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-4, equal_nan=True), got, want)

    def test_filter_grad_of_an_activated_input(self):
        case = depthwise((2, 6, 6, 64), (3, 3), padding=1, dtype="float16")
        arrays, dy = operands(case, ["input_scale", "input_bias"]), random(case.x, "float16", seed=2)
        x, w = arrays.pop("x"), arrays.pop("w")
        dw = jconv.conv_filter_grad(x, dy, w.shape, **case.keywords, **arrays, input_activation="relu", algorithm=ROWS)
        activated = np.maximum(x * arrays["input_scale"] + arrays["input_bias"], 0)
        self.assert_close(dw, testing.conv_filter_grad(activated, dy, w.shape, **case.keywords))
        self.assertEqual(self.taken, [True])


class LoweringTest(parameterized.TestCase):
    @parameterized.parameters("relu6", "gelu", "silu")
    def test_a_fused_layer_is_kernels_alone(self, activation):
        case = depthwise((16, 4, 4, 64), (3, 3), padding=1, dtype="float16")
        arrays = operands(case, ["input_scale", "input_bias", "bias"])
        steps = dict(input_activation=activation, activation=activation, algorithm=ROWS)

        def both(arrays, dy):
            y, pull_back = jax.vjp(lambda arrays: jconv.fused_conv(**arrays, **case.keywords, **steps), arrays)
            return y, pull_back(dy)

        text = jax.jit(both).trace(arrays, structs(case)[0]).lower(lowering_platforms=("cuda",)).as_text()
        self.assertIn("mosaic_gpu", text)
        self.assertNotIn("16x4x4x64xf32", text)

    def test_a_crowded_kernel_is_held_to_a_register_limit(self):
        layer = jax.jit(lambda x, w: jconv.fused_conv(x, w, **CROWDED.keywords, residual=x, algorithm=ROWS))
        text = layer.trace(*structs(CROWDED)).lower(lowering_platforms=("cuda",)).as_text()
        self.assertRegex(text, "setmax(nreg|register)")


if __name__ == "__main__":
    absltest.main()
