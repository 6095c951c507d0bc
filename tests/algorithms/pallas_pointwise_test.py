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
from jconv.algorithms.mosaic.pointwise import search
from jconv.ops.shared.checks import check_call
from jconv.work import BESIDE_X
from tests.algorithms import pallas_rows_fused_test
from tests.algorithms.pallas_rows_fused_test import RTOL, SMOOTH, recording_fused_kernels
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
    case = layer((batch, *size, pick(*widths)), pick(*widths), pick("float16", "bfloat16"), layout=layout)
    if min(size) < 3 or rng.random() < 0.75:
        return case
    return case.replace(stride=2, taps=(pick(1, 2),) * len(size), flip=pick(False, True))


def random_steps(case, seed):
    rng = np.random.default_rng(seed)
    pick = lambda choices: choices[rng.integers(len(choices))]
    odds = dict(input_scale=0.6, input_bias=0.6, input_residual=0.3, input_factor=0.2, bias=0.4, gain=0.2, residual=0.3)
    names = [name for name, odd in odds.items() if rng.random() < odd]
    names += ["input_centre"] * ("input_bias" in names and seed % 2)
    steps = dict(input_activation=pick([None, *activations.NAMED]), activation=pick([None] * 3 + SMOOTH))
    return names, steps | dict(moments=rng.random() < 0.5, gives_input=case.stride == 1 and rng.random() < 0.3)


@contextlib.contextmanager
def random_tilings(seed):
    """Any tiling that fits, whatever it costs, and each way to take two gradients as often as another."""

    def ranked(work, *args, real=search.ranked):
        rng, ways = np.random.default_rng(seed), {}
        for config in real(work, *args):
            ways.setdefault((bool(config.filter_grad), config.product and config.product.is_joint), []).append(config)
        of_a_way = list(ways.values())[rng.integers(len(ways))]
        return [of_a_way[rng.integers(len(of_a_way))]]

    jax.clear_caches()
    with mock.patch.object(search, "ranked", ranked):
        yield


def operands(case, names):
    arrays = pallas_rows_fused_test.operands(case, set(names) - {*BESIDE_X, "excitation", "gain"})
    arrays["w"] = (arrays["w"] / np.sqrt(case.x[-1])).astype(case.dtype)
    x = arrays["x"]
    more = {name: (i + random(x.shape, seed=8 + i) / 2).astype(x.dtype) for i, name in enumerate(BESIDE_X)}
    more["gain"] = 1 + random((case.out,), seed=10) / 4
    gates, ones = 1 + random((case.x[0], case.x[-1]), seed=11) / 4, (1,) * len(case.taps)
    more["excitation"] = gates.reshape(*gates.shape, *ones) if case.layout else gates.reshape(len(gates), *ones, -1)
    return arrays | {name: array for name, array in more.items() if name in names}


def with_gradients(f, case, arrays):
    """The results of `f` and its gradients, by name. With a mean in the cotangents, their sums do not cancel."""
    results = jax.eval_shape(f, arrays)
    draw = lambda i, like: (1 + random(like.shape, seed=20 + i)) / (64 if like.ndim > 1 else 1024)
    cotangents = {n: draw(i, like).astype(case.dtype).astype(like.dtype) for i, (n, like) in enumerate(results.items())}

    @jax.jit
    def both(arrays, cotangents):
        results, pull_back = jax.vjp(f, arrays)
        return results | {f"d{name}": grad for name, grad in pull_back(cotangents)[0].items()}

    return both(arrays, cotangents)


def in_kernels(case, algorithm=POINTWISE, **steps):
    def fused(arrays):
        x, w = arrays["x"], arrays["w"]
        call = check_call(x.shape, w.shape, (x.dtype, w.dtype), **case.keywords, algorithm=algorithm)
        names = ["y", *["sum", "squares"] * steps.get("moments", 0), "h"]
        return dict(zip(names, primitives.convolve_fused(**arrays, spec=call.spec, options=call.options, **steps)))

    return fused


def by_xla(case, x, w):
    return jconv.conv(x, w, **case.keywords, precision="highest", algorithm="xla")


def in_float32(case, conv, input_activation=None, activation=None, moments=False, gives_input=False):
    spread = lambda a: a.reshape(-1, *(1,) * len(case.taps)) if case.layout and a.ndim == 1 else a

    def plain(arrays):
        a = jax.tree.map(spread, arrays)
        h = (a["x"] - a.get("input_centre", 0)) * a.get("input_scale", 1) + a.get("input_bias", 0)
        h = activations.resolve("", input_activation)(h + a.get("input_residual", 0)) * a.get("input_factor", 1)
        h *= a.get("excitation", 1)
        u = conv(case, h, a["w"]) + a.get("bias", 0)
        y = activations.resolve("", activation)(u * a.get("gain", 1) + a.get("residual", 0))
        sums = {"sum": by_channel(case, y).sum(1), "squares": by_channel(case, y * y).sum(1)}
        return {"y": y} | (sums if moments else {}) | ({"h": h} if gives_input else {})

    return plain


def by_channel(case, y):
    return y.swapaxes(0, 1 if case.layout else -1).reshape(case.out, -1)


@unittest.skipUnless(ON_GPU or compat.HAS_GPU_INTERPRETER, "interpreting kernels needs JAX 0.11")
class ProductTestCase(ConvTestCase):
    algorithm, reference = POINTWISE, staticmethod(by_xla)

    def setUp(self):
        super().setUp()
        self.enter_context(jconv.options(interpret=not ON_GPU))
        self.taken = self.enter_context(recording_fused_kernels())

    def check_fused(self, case, names, has_nan=False, **steps):
        arrays, where = operands(case, names), f"of {case}, {names}, {steps}"
        if has_nan:
            arrays["x"].flat[0] = np.nan
        got = with_gradients(in_kernels(case, self.algorithm, **steps), case, arrays)
        wide = {name: array.astype("float32") for name, array in arrays.items()}
        want = with_gradients(in_float32(case, self.reference, **steps), case, wide)
        for name in want:
            np.testing.assert_array_equal(np.isnan(got[name]), np.isnan(want[name]), f"NaN in {name} {where}")
        for name in want.keys() - {"sum", "squares"}:
            known = [np.nan_to_num(np.asarray(each[name], float), posinf=np.inf) for each in (got, want)]
            self.assert_close(*known, f"{name} {where}", RTOL[case.dtype])
        y = by_channel(case, np.asarray(got["y"], float))
        for name, terms in {"sum": y, "squares": y * y}.items() if "sum" in got else ():  # Of the values as written.
            np.testing.assert_array_less(np.abs(got[name] - terms.sum(1)), 1e-5 * np.abs(terms).sum(1) + 1e-30)


class ResultsTest(ProductTestCase):
    @parameterized.parameters(sample(range(24), 8 if ON_GPU else 1))
    def test_random_layers(self, seed):
        with random_tilings(seed):
            self.check(random_layer(seed), POINTWISE)

    @parameterized.parameters(sample(range(100, 300), 20 if ON_GPU else 1))
    def test_random_fusions(self, seed):
        case = random_layer(seed)
        names, steps = random_steps(case, seed)
        with random_tilings(seed) if seed % 4 else contextlib.nullcontext():
            self.check_fused(case, names, has_nan=seed % 5 == 0, **steps)

    @parameterized.parameters(
        sample(
            [
                Case((9, 56, 57, 3) if ON_GPU else (2, 9, 8, 3), (3, 3), 32, stride=2, padding=1, flip=True),
                Case((2, 8, 13, 3), (4, 4), 24, stride=4, layout="NCHW"),
                Case((3, 40, 1), (7,), 8, dilation=3, padding=((9, -2),)),
                Case((1, 5, 4, 6, 2), (2, 3, 2), 16, stride=(1, 2, 3), padding="SAME", layout="NCDHW"),
            ],
            4 * ON_GPU or 1,
        )
    )
    def test_thin_layers(self, case):
        case = case.replace(dtype="float16")
        (x, w), keywords = case.operands(), case.keywords
        x.flat[-1] = np.nan
        y, want = jconv.conv(x, w, **keywords, algorithm=POINTWISE), testing.conv(x, w, **keywords)
        np.testing.assert_array_equal(np.isnan(y), np.isnan(want))
        self.assert_close(jnp.nan_to_num(y), np.nan_to_num(want))
        x, dy = np.nan_to_num(x), random(y.shape, case.dtype, seed=2)
        dw = jconv.conv_filter_grad(x, dy, w.shape, **keywords, algorithm=POINTWISE)
        self.assert_close(dw, testing.conv_filter_grad(x, dy, w.shape, **keywords))

    def test_a_thin_layer_before_a_batch_norm(self):
        case = Case((9, 56, 57, 3) if ON_GPU else (2, 9, 8, 3), (3, 3), 16, stride=2, padding=1, dtype="float16")
        x, w = case.operands()
        of_w = lambda layer, x: lambda arrays: layer(arrays | {"x": x})
        got = with_gradients(of_w(in_kernels(case, moments=True), x), case, {"w": w})
        wide = of_w(in_float32(case, by_xla, moments=True), x.astype("float32"))
        want = with_gradients(wide, case, {"w": w.astype("float32")})
        for name in "y", "squares", "dw":
            self.assert_close(got[name], want[name], name, RTOL[case.dtype])
        self.assertEqual(self.taken, [True, True])

    def test_a_join_between_two_batch_norms(self):
        case = layer((13, 56, 57, 144) if ON_GPU else (3, 11, 13, 24), 24)
        self.check_fused(case, [*NORM, "input_residual"], input_activation="relu6", moments=True, gives_input=True)
        self.assertEqual(self.taken, [True, True])

    @parameterized.parameters(
        sample(
            [
                (layer((5, 7, 7, 72), 24), NORM, "silu"),
                (layer((9, 56, 56, 144) if ON_GPU else (3, 8, 8, 24), 24, "bfloat16"), NORM, "hard_swish"),
                (layer((37, 28, 28, 240) if ON_GPU else (3, 9, 9, 40), 40, layout="NCHW"), [], None),
                (layer((70, 33, 728) if ON_GPU else (7, 33, 8), 320 if ON_GPU else 8), ["input_scale", "bias"], "relu"),
            ],
            4 * ON_GPU or 1,
        )
    )
    def test_an_excitation(self, case, names, activation):
        with random_tilings(case.out) if case.layout else contextlib.nullcontext():
            self.check_fused(case, [*names, "excitation"], True, input_activation=activation, moments=bool(names))
        self.assertTrue(self.taken[0])

    @parameterized.parameters(sample([(1e-6, 1e3), (1e-7, 1e4), (300.0, 1e-3)], 3 * ON_GPU or 1))
    def test_gains_of_any_size_keep_their_digits(self, gain, cotangent):
        """The other channels have a gain of 1 and no gradient."""
        jax.clear_caches()  # Or `taken` would miss what another case has lowered.
        case = layer((2, 77, 40), 24)
        (x, w), gains = case.operands(), np.where(np.arange(24) % 2, gain, 1).astype("float32")
        dy = (random((2, 77, 24), seed=2) * cotangent * (gains != 1)).astype("float16")
        _, pull_back = jax.vjp(in_kernels(case), {"x": x, "w": w, "gain": gains})
        (grads,), wide = pull_back({"y": dy}), dy.astype(float)
        self.assertEqual(self.taken, [True, True])
        self.assert_close(grads["x"], testing.conv_input_grad(wide * gains, w, x.shape), rtol=RTOL[case.dtype])
        self.assert_close(grads["w"], testing.conv_filter_grad(x, wide * gains, w.shape), rtol=RTOL[case.dtype])
        self.assert_close(grads["gain"], (testing.conv(x, w) * wide).sum((0, 1)))

    @parameterized.parameters(sample(["xw", "x", "w"], 3 * ON_GPU or 1))
    def test_a_correction_below_the_last_digit_of_dy_reaches_the_gradients(self, names):
        """With ones for `x` and the identity for `w`, each gradient sums to a multiple of the corrected `dy`'s sum."""
        jax.clear_caches()
        case, correction = layer((4, 64, 64, 64) if ON_GPU else (1, 1, 1024, 64), 64, "bfloat16"), 2**-12
        arrays = {"x": jnp.ones(case.x, case.dtype), "w": jnp.eye(64, dtype=case.dtype)[None, None]}
        moving, dy = {name: arrays[name] for name in names}, random(case.x, case.dtype, seed=2)
        _, pull_back = jax.vjp(lambda moving: in_kernels(case, moments=True)(arrays | moving), moving)
        (grads,), (uncorrected,) = (
            pull_back({"y": dy, "sum": jnp.full(64, dsum), "squares": jnp.zeros(64)}) for dsum in (correction, 0.0)
        )
        self.assertEqual(set(self.taken), {True})
        for name in names:
            added = np.sum(np.asarray(grads[name], float) - np.asarray(uncorrected[name], float))
            np.testing.assert_allclose(added, correction * dy.size * {"x": 1, "w": 64}[name], 0.1, err_msg=name)

    def test_what_the_steps_make_of_the_padding_reaches_no_result(self):
        """The input is centred to zero, and scaled so that a zero past its edge would overflow."""
        case = layer((1, 5, 8), 8)
        arrays = {"x": np.full(case.x, 8, "float16"), "w": case.operands()[1]}
        arrays |= {name: np.full(8, value, "float32") for name, value in zip(NORM, (8, 1e4, 1))}
        results, pull_back = jax.vjp(in_kernels(case, moments=True), arrays)
        (grads,) = pull_back(jax.tree.map(lambda a: np.full(a.shape, 2**-10 * (a.ndim > 1), a.dtype), results))
        self.assert_close(grads["w"], np.full((1, 8, 8), 5 * 2**-10))
        self.assert_close(results["sum"], np.asarray(results["y"], float).sum((0, 1)))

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

    @parameterized.parameters((192, 32), (128, 512))
    @needs_gpu
    def test_reruns_are_bit_equal(self, inputs, outputs):
        case = layer((64, 28, 28, inputs), outputs)

        @jax.jit
        def run(arrays):
            results, pull_back = jax.vjp(in_kernels(case, input_activation="silu", moments=True), arrays)
            return results, pull_back(jax.tree.map(lambda a: jnp.sin(a) / 1024, results))

        arrays = jax.device_put(operands(case, NORM))
        same = jax.jit(lambda a, b: jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, a, b))).all())
        first = run(arrays)
        self.assertTrue(all(same(first, run(arrays)) for _ in range(2000)))


class PlanningTest(parameterized.TestCase):
    @parameterized.parameters(
        (Case((1, 8, 8, 16), (3, 3), 16, dtype="float16"), "1x1 layers"),
        (layer((1, 8, 8, 16), 16, padding=1), "without groups or padding"),
        (layer((1, 8, 8, 16), 16, "float32"), "not float32"),
        (layer((1, 8, 8, 16), 58), "multiple of 8 channels, not 58"),
    )
    def test_refusals(self, case, reason):
        conv = jax.jit(lambda x, w: jconv.conv(x, w, **case.keywords, algorithm=POINTWISE))
        with self.assertRaisesRegex(jconv.UnsupportedError, reason):
            conv.trace(*case.operands()).lower(lowering_platforms=("cuda",))


class LoweringTest(parameterized.TestCase):
    @parameterized.parameters(False, True)
    def test_three_passes_lower_to_kernels(self, x64):
        self.enter_context(jax.enable_x64(x64))
        case = layer((3, 7, 7, 144), 24, "bfloat16")
        structs = [jax.ShapeDtypeStruct(s, case.dtype) for s in (case.x, (1, 1, 144, 24), (3, 7, 7, 24))]
        passes = jax.jit(lambda *arrays: three_passes(case, POINTWISE, *arrays))
        text = passes.trace(*structs).lower(lowering_platforms=("cuda",)).as_text()
        self.assertEqual(text.count("stablehlo.custom_call @mosaic_gpu"), 3)


if __name__ == "__main__":
    absltest.main()
