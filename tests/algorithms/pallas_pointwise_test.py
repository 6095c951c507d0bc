"""The tensor-core kernels for 1x1 layers: run on a GPU, interpreted elsewhere."""

import contextlib
import math
import unittest
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jconv
from jconv import activations, compat, primitives, testing
from jconv.algorithms.mosaic.pointwise import tiling
from jconv.ops.shared.checks import check_call
from tests.algorithms.pallas_rows_fused_test import RTOL, SMOOTH, operands, recording_fused_kernels
from tests.algorithms.pallas_rows_test import needs_gpu
from tests.cases import ON_GPU, Case, ConvTestCase, random, sample, three_passes

POINTWISE = "pallas_pointwise"
NORM = ["input_centre", "input_scale", "input_bias"]


def layer(x, out, dtype="float16", **fields):
    return Case(x, (1,) * (len(x) - 2), out, dtype=dtype, **fields)


def random_layer(seed):
    """On a GPU, some have enough rows for every block to take several turns."""
    rng = np.random.default_rng(seed)
    pick = lambda *choices: choices[rng.integers(len(choices))]
    widths = (8, 16, 24, 40, 64, 96, 144, 256, 728) if ON_GPU else (8, 24, 40, 72)
    size = pick((1,), (77,), (8, 16), (3, 5, 7), *[(56, 56), (61, 157)] * 2 * ON_GPU)
    layout = pick(None, None, None, "NC" + "DHW"[3 - len(size) :])
    batch = pick(1, 3, 8 if ON_GPU else 2)
    widths = [width for width in widths if batch * math.prod(size) * width < 8e6]
    x = batch, *size, pick(*widths)
    return layer(x, pick(*widths), pick("float16", "bfloat16"), layout=layout)


@contextlib.contextmanager
def random_tilings(seed):
    """Any tiling that fits, whatever it costs."""
    shuffled = lambda real: lambda *args: list(np.random.default_rng(seed).permutation(np.array(real(*args), object)))
    jax.clear_caches()
    with mock.patch.multiple(tiling, products=shuffled(tiling.products), filter_grads=shuffled(tiling.filter_grads)):
        yield


def in_kernels(case, arrays, dy, **steps):
    x, w = arrays["x"], arrays["w"]
    call = check_call(x.shape, w.shape, (x.dtype, w.dtype), **case.keywords, algorithm=POINTWISE)

    @jax.jit
    def both(arrays):
        fused = lambda arrays: primitives.convolve_fused(**arrays, spec=call.spec, options=call.options, **steps)
        (y, *moments), pull_back = jax.vjp(fused, arrays)
        return {"y": y, "moments": moments} | pull_back([dy, *map(jnp.zeros_like, moments)])[0]

    return both(arrays)


def in_float32(case, arrays, dy, input_activation=None, activation=None, moments=False):
    last = lambda a: jnp.moveaxis(a, 1, -1) if case.layout else a
    back = lambda a: jnp.moveaxis(a, -1, 1) if case.layout else a

    def plain(a):
        x = (last(a["x"]) - a.get("input_centre", 0)) * a.get("input_scale", 1) + a.get("input_bias", 0)
        w = a["w"].reshape(case.out, -1).T if case.layout else a["w"].reshape(-1, case.out)
        z = jnp.matmul(activations.resolve("", input_activation)(x), w, precision="highest") + a.get("bias", 0)
        return back(activations.resolve("", activation)(z + (last(a["residual"]) if "residual" in a else 0)))

    @jax.jit
    def both(arrays, dy):
        y, pull_back = jax.vjp(plain, arrays)
        return {"y": y} | pull_back(dy)[0]

    return both(*jax.tree.map(lambda a: a.astype("float32"), (arrays, dy)))


@unittest.skipUnless(ON_GPU or compat.HAS_GPU_INTERPRETER, "interpreting kernels needs JAX 0.11")
class ResultsTest(ConvTestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jconv.options(interpret=not ON_GPU))
        self.taken = self.enter_context(recording_fused_kernels())

    def check_fused(self, case, names, **steps):
        arrays = operands(case, names)
        arrays["w"] = (arrays["w"] / np.sqrt(case.x[-1])).astype(case.dtype)
        shape = jax.eval_shape(lambda: jconv.conv(arrays["x"], arrays["w"], **case.keywords)).shape
        dy = ((1 + random(shape, seed=2)) / 64).astype(case.dtype)  # With a mean, the sums do not cancel.
        got, want = (run(case, arrays, dy, **steps) for run in (in_kernels, in_float32))
        for name in want:
            self.assert_close(got[name], want[name], f"{name} of {case}, {names}, {steps}", RTOL[case.dtype])
        y = np.moveaxis(np.asarray(got["y"], float), 1 if case.layout else -1, 0).reshape(case.out, -1)
        for moment, terms in zip(got["moments"], (y, y * y)):  # They are of the very values that were written.
            np.testing.assert_array_less(np.abs(moment - terms.sum(1)), 1e-5 * np.abs(terms).sum(1) + 1e-30)

    @parameterized.parameters(sample(range(24), 8 if ON_GPU else 1))
    def test_random_layers(self, seed):
        with random_tilings(seed):
            self.check(random_layer(seed), POINTWISE)

    @parameterized.parameters(sample(range(100, 148), 20 if ON_GPU else 1))
    def test_random_fusions(self, seed):
        rng = np.random.default_rng(seed)
        pick = lambda choices: choices[rng.integers(len(choices))]
        names = [name for name in ("input_scale", "input_bias", "bias", "residual") if rng.random() < 0.6]
        names += ["input_centre"] * ("input_bias" in names and seed % 2)
        steps = dict(input_activation=pick([None, *activations.NAMED]), activation=pick(SMOOTH), moments=seed % 3 == 0)
        with random_tilings(seed) if seed % 4 else contextlib.nullcontext():
            self.check_fused(random_layer(seed), names, **steps)

    def test_between_two_batch_norms(self):
        case = layer((13, 56, 57, 144) if ON_GPU else (3, 11, 13, 24), 24)
        self.check_fused(case, NORM, input_activation="relu6", moments=True)
        self.assertEqual(self.taken, [True, True])

    def test_what_the_steps_make_of_the_padding_reaches_no_result(self):
        """The input is centred to zero, and scaled so that a zero past its edge would overflow."""
        case = layer((1, 5, 8), 8)
        arrays = {"x": np.full(case.x, 8, "float16"), "w": case.operands()[1]}
        arrays |= {name: np.full(8, value, "float32") for name, value in zip(NORM, (8, 1e4, 1))}
        got = in_kernels(case, arrays, np.full((1, 5, 8), 2**-10, "float16"), moments=True)
        self.assert_close(got["w"], np.full((1, 8, 8), 5 * 2**-10))
        self.assert_close(got["moments"][0], np.asarray(got["y"], float).sum((0, 1)))

    @needs_gpu
    def test_float32_arrays_with_half_products(self):
        case = layer((4, 30, 30, 40), 72)
        x, w = (a.astype("float32") for a in case.operands())
        conv = lambda x, w: jconv.conv(x, w, compute_dtype="float16", algorithm=POINTWISE)
        y, pull_back = jax.vjp(conv, x, w)
        dy = random(y.shape, "float16", seed=2)
        dx, dw = pull_back(dy.astype(y.dtype))
        self.assert_close(dx, testing.conv_input_grad(dy, w, x.shape))
        self.assert_close(dw, testing.conv_filter_grad(x, dy, w.shape))

    @needs_gpu
    def test_reruns_are_bit_equal(self):
        case = layer((64, 28, 28, 192), 32)
        arrays, dy = operands(case, NORM), random((64, 28, 28, 32), "float16", seed=2) / 64
        call = check_call(case.x, arrays["w"].shape, ("float16",) * 2, algorithm=POINTWISE)
        steps = dict(spec=call.spec, options=call.options, input_activation="silu", moments=True)

        @jax.jit
        def run(arrays):
            out, pull_back = jax.vjp(lambda arrays: primitives.convolve_fused(**arrays, **steps), arrays)
            return out, pull_back([dy, *map(jnp.zeros_like, out[1:])])

        arrays = jax.device_put(arrays)
        same = jax.jit(lambda a, b: jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, a, b))).all())
        first = run(arrays)
        self.assertTrue(all(same(first, run(arrays)) for _ in range(2000)))


class PlanningTest(parameterized.TestCase):
    @parameterized.parameters(
        (Case((1, 8, 8, 16), (3, 3), 16, dtype="float16"), "1x1 layers"),
        (layer((1, 8, 8, 16), 16, stride=2), "without groups, stride or padding"),
        (layer((1, 8, 8, 16), 16, "float32"), "not float32"),
        (layer((1, 8, 8, 16), 58), "multiple of 8 channels, not 58"),
    )
    def test_refusals(self, case, reason):
        conv = jax.jit(lambda x, w: jconv.conv(x, w, **case.keywords, algorithm=POINTWISE))
        with self.assertRaisesRegex(jconv.UnsupportedError, reason):
            conv.trace(*case.operands()).lower(lowering_platforms=("cuda",))


class LoweringTest(parameterized.TestCase):
    def test_three_passes_are_three_kernels(self):
        case = layer((3, 7, 7, 144), 24, "bfloat16")
        structs = [jax.ShapeDtypeStruct(s, case.dtype) for s in (case.x, (1, 1, 144, 24), (3, 7, 7, 24))]
        passes = jax.jit(lambda *arrays: three_passes(case, POINTWISE, *arrays))
        text = passes.trace(*structs).lower(lowering_platforms=("cuda",)).as_text()
        self.assertEqual(text.count("stablehlo.custom_call @mosaic_gpu"), 3)


if __name__ == "__main__":
    absltest.main()
