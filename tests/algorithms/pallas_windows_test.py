"""The tensor-core kernels for dense and grouped windows: run on a GPU, interpreted elsewhere."""

import contextlib
import functools
import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jconv
from jconv import testing
from jconv.algorithms.mosaic import launch, windows
from jconv.algorithms.mosaic.arch import Arch
from jconv.algorithms.mosaic.windows import search
from jconv.ops.shared.checks import check_call
from jconv.primitives.requests import takes_steps
from jconv.work import Work
from tests.algorithms import layers
from tests.algorithms import pallas_pointwise_test as pointwise
from tests.algorithms.pallas_rows_test import needs_gpu
from tests.cases import ON_GPU, Case, random, sample, three_passes

WINDOWS = "pallas_windows"


def random_layer(seed, dtypes=("float16", "bfloat16")):
    """On a GPU, some have enough boxes for every block to take several turns."""
    rng = np.random.default_rng(seed)
    pick = lambda *choices: choices[rng.integers(len(choices))]
    while True:
        rank, groups = pick(1, 2, 2, 2, 3), pick(1, 1, 1, 2, 3, 8, *[32] * ON_GPU)
        each = lambda *choices: tuple(pick(*choices) for _ in range(rank))  # noqa: B023
        widths = (8, 11, 24, 64, 72, *(128, 144, 512) * ON_GPU) if groups == 1 else (4, 8, 12, 16, 24, 40, 56, 64)
        inputs = pick(*widths)
        case = Case(
            x=(pick(1, 2, 3, *(8, 33) * ON_GPU), *each(1, 4, 7, 8, 14, *(28, 56, 157) * ON_GPU), groups * inputs),
            taps=each(1, 2, 3, 3, *(3, 5, 7) * ON_GPU),
            out=groups * pick(inputs, pick(*widths)),
            groups=groups,
            stride=pick(1, 1, 2, each(1, 2, 3)),
            padding=pick("SAME", "SAME", tuple(zip(each(-1, 0, 1, 4), each(-1, 0, 1, 4)))),
            dilation=pick(1, 1, each(1, 2, 3)),
            flip=pick(False, True),
            dtype=pick(*dtypes),
            layout=pick(None, None, None, "NC" + "DHW"[3 - rank :]),
        )
        edges = [(0, math.inf)] * rank if case.padding == "SAME" else case.padding
        axes = zip(case.x[1:], edges, case.taps, np.broadcast_to(case.dilation, rank))
        if not all(n + sum(pair) > (k - 1) * d for n, pair, k, d in axes):
            continue
        rows, summed = math.prod(case.x[:-1]), math.prod(case.taps) * inputs
        if ON_GPU and rows * max(case.x[-1], case.out, 40) < 8e6 and rows * summed * case.out < 4e9:
            return case
        if not ON_GPU and max(rows, 128) * math.prod(case.taps) * max(case.x[-1], 64) * max(case.out, 64) < 3e7:
            return case


@contextlib.contextmanager
def random_tilings(seed):
    """Any of the better half of the tilings that fit. The interpreter gets several multiprocessors, too."""

    def drawn(real, *args):
        ranked = real(*args)
        return [ranked[np.random.default_rng(seed).integers(len(ranked) if ON_GPU else (len(ranked) + 1) // 2)]]

    jax.clear_caches()
    patches = {name: functools.partial(drawn, getattr(search, name)) for name in ("products", "filter_grads")}
    with mock.patch.multiple(search, **patches), contextlib.ExitStack() as stack:
        if not ON_GPU:
            stack.enter_context(mock.patch.object(launch, "arch_for", lambda _: Arch(cores=1 + seed % 3)))
        yield


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def in_float64(case, x, w):
    """The reference as a function that JAX can differentiate. cuDNN's transforms would spread a NaN."""
    return _on_the_host(testing.conv, case, jax.eval_shape(functools.partial(pointwise.by_xla, case), x, w), x, w)


def _gradients(case, saved, dy):
    x, w = saved
    dx = _on_the_host(functools.partial(testing.conv_input_grad, input_shape=x.shape), case, x, dy, w)
    dw = _on_the_host(functools.partial(testing.conv_filter_grad, filter_shape=w.shape), case, w, x, dy)
    # The reference skips the padding. In lax, a NaN of `dy` meets those zeros too, and so reaches every tap.
    nans = 0 * pointwise.by_channel(case, dy).sum(1)
    return dx, dw + (nans.reshape(-1, *(1,) * (w.ndim - 1)) if case.layout else nans)


def _on_the_host(reference, case, like, a, b):
    compute = lambda a, b: reference(np.asarray(a), np.asarray(b), **case.keywords).astype(like.dtype)
    return jax.pure_callback(compute, jax.ShapeDtypeStruct(like.shape, like.dtype), a, b)


in_float64.defvjp(lambda case, x, w: (in_float64(case, x, w), (x, w)), _gradients)


class ResultsTest(pointwise.ProductTestCase):
    algorithm, reference = WINDOWS, staticmethod(in_float64)

    def setUp(self):
        super().setUp()
        self.enter_context(mock.patch.object(windows, "_wins_filter_grad", return_value=True))

    @parameterized.parameters(sample(range(100), 100 if ON_GPU else 1))
    def test_random_layers(self, seed):
        with random_tilings(seed) if seed % 4 else contextlib.nullcontext():
            self.check(random_layer(seed), WINDOWS)

    @parameterized.parameters(sample(range(100, 180), 80 if ON_GPU else 1))
    def test_random_fusions(self, seed):
        case = random_layer(seed)
        names, steps = pointwise.random_steps(case, seed)
        with random_tilings(seed) if seed % 4 else contextlib.nullcontext():
            self.check_fused(case, names, has_nan=seed % 5 == 0, **steps)

    @parameterized.parameters(sample(range(200, 216), 16 * ON_GPU or 1))
    def test_random_thin_layers(self, seed):
        case = random_layer(seed)
        strides = tuple(min(taps, 2 + seed % 2) for taps in case.taps)
        case = case.replace(x=(*case.x[:-1], 1 + seed % 7), out=min(case.out, 72), groups=1, stride=strides, dilation=1)
        if seed % 4 == 0:
            return self.check(case, WINDOWS)
        with random_tilings(seed):
            names, steps = pointwise.random_steps(case, seed)
            self.check_fused(case, names, has_nan=seed % 5 == 0, **steps)

    @parameterized.parameters(sample(range(180, 200), 20 if ON_GPU else 1))
    def test_random_int8_layers_are_exact(self, seed):
        case = random_layer(seed, ["int8"])
        (x, w), keywords = case.operands(), case.keywords
        y = testing.conv(x, w, **keywords)
        dy = random(y.shape, "int8", seed=2)
        with random_tilings(seed), jconv.options(algorithm=WINDOWS):
            got = jconv.conv(x, w, **keywords), jconv.conv_input_grad(dy, w, x.shape, **keywords)
        for each, want in zip(got, (y, testing.conv_input_grad(dy, w, x.shape, **keywords))):
            self.assertEqual(each.dtype, jnp.int32)
            np.testing.assert_array_equal(each, want, str(case))

    @parameterized.parameters(sample([(3, 1, 0), (1, 1, 5), (3, 4, 5)], 3 * ON_GPU or 1))
    def test_quantized_layers_keep_every_bit(self, taps, groups, w_zero):
        x, w = Case((2, 6, 5, 32), (taps, taps), 16, groups, dtype="int8").operands()
        x, w = jconv.Quantized(x, 0.02, -7), jconv.Quantized(w, np.linspace(1e-3, 2e-3, 16, dtype="float32"), w_zero)
        layer = functools.partial(jconv.quantized_conv, x, w, random((16,)), groups=groups, padding="SAME")
        for steps in {}, dict(activation="relu", out_scale=0.05):
            got, want = (layer(**steps, algorithm=name).values for name in (WINDOWS, "matmul"))
            np.testing.assert_array_equal(got, want)

    @parameterized.parameters(sample([*layers.CROPPED, Case((1, 1, 9, 8), (3, 3), 8, padding=1)], 11 * ON_GPU or 1))
    def test_windows_beside_the_input_read_zeros(self, case):
        self.check(case.replace(dtype="float16"), WINDOWS)

    @parameterized.parameters(
        sample(
            [Case((2, 5, 7, 16), (2, 2), 16, groups, stride=s) for groups in (4, 1) for s in (1, 2)], 4 * ON_GPU or 1
        )
    )
    def test_infinities_and_nans_stay_in_their_windows_and_groups(self, case):
        case = case.replace(dtype="float16")
        (x, w), keywords = case.operands(), case.keywords
        dy = random(testing.conv(x, w, **keywords).shape, case.dtype, seed=2)
        bad_x, bad_dy = x.copy(), dy.copy()
        bad_x[0, 0, 1, 0], bad_x[1, -2, -2, 5], bad_x[1, -1, -1, 9] = np.inf, np.nan, np.nan
        bad_dy[0, 1, 2, 0], bad_dy[1, 0, -1, 5] = -np.inf, np.nan
        calls = {"conv": (bad_x, w), "conv_input_grad": (bad_dy, w, x.shape), "conv_filter_grad": (bad_x, dy, w.shape)}
        for name, arguments in calls.items():
            got = np.asarray(getattr(jconv, name)(*arguments, **keywords, algorithm=WINDOWS))
            with np.errstate(invalid="ignore"):
                want = getattr(testing, name)(*arguments, **keywords)
            finite = np.isfinite(want)
            self.assertTrue(finite.any() and np.isinf(want).any() and np.isnan(want).any())
            np.testing.assert_array_equal(got[~finite], want[~finite], name)
            self.assert_close(got[finite], want[finite], name)

    @parameterized.parameters(
        sample(
            [
                Case((9, 56, 57, 3) if ON_GPU else (1, 9, 8, 3), (7, 3), 16, stride=2, padding=3, flip=True),
                Case((2, 40, 35, 3), (16, 16), 24, stride=16, layout="NCHW", dtype="bfloat16"),
                Case((3, 700, 1), (10,), 72, stride=5, padding=((9, -2),)),
                Case((1, 5, 4, 9, 2), (2, 3, 4), 16, stride=(1, 2, 3), padding="SAME", layout="NCDHW"),
            ],
            4 * ON_GPU or 1,
        )
    )
    def test_a_thin_strided_layer_keeps_an_infinity_in_its_windows(self, case):
        case = case.replace(dtype="float16" if case.dtype == "float32" else case.dtype)
        (x, w), keywords = case.operands(), case.keywords
        dy = random(testing.conv(x, w, **keywords).shape, case.dtype, seed=2)
        bad_x = x.copy()
        bad_x.flat[[0, x.size // 3]] = np.inf, np.nan
        for name, others in {"conv": (w,), "conv_filter_grad": (dy, w.shape)}.items():
            layer = jax.jit(lambda x: getattr(jconv, name)(x, *others, **keywords, algorithm=WINDOWS))  # noqa: B023
            for each in x, bad_x:
                with np.errstate(invalid="ignore"):
                    got, want = np.asarray(layer(each)), getattr(testing, name)(each, *others, **keywords)
                finite = np.isfinite(want)
                np.testing.assert_array_equal(got[~finite].astype(float), want[~finite], name)
                self.assert_close(got[finite], want[finite], name)

    @parameterized.parameters(sample([(1, True), (2, True), (2, False)], 3 * ON_GPU or 1))
    def test_between_two_batch_norms(self, stride, sums_the_filter_grad):
        case = Case((33, 28, 27, 144) if ON_GPU else (1, 5, 6, 8), (3, 1), 24, 1, stride, 1, dtype="float16")
        first = lambda problem, real=windows.configs: real(problem)[
            not sums_the_filter_grad and "dw" in problem.work.results :
        ]
        with mock.patch.object(windows, "configs", first):
            self.check_fused(case, [*pointwise.NORM, "bias"], input_activation="sigmoid", moments=True)
        self.assertEqual(self.taken, [True, True])

    @parameterized.parameters(
        sample(
            [
                Case((2, 9, 8, 16), (3, 3), 8, stride=2, padding=1),
                Case((2, 8, 6, 24), (1, 1), 8, stride=2),
                Case((1, 10, 7, 32), (4, 3), 16, 4, stride=(3, 1), padding="SAME", flip=True),
                Case((3, 70, 8), (5,), 16, stride=4, dilation=2, padding=((5, -1),)),
                Case((1, 5, 4, 6, 8), (2, 3, 1), 8, stride=(2, 1, 3), padding="SAME"),
            ],
            5 * ON_GPU or 2,
        )
    )
    def test_the_phases_of_a_strided_input_gradient(self, case):
        case = case.replace(dtype="float16")
        (x, w), keywords = case.operands(), case.keywords
        dy = random(testing.conv(x, w, **keywords).shape, case.dtype, seed=2)
        got = jconv.conv_input_grad(dy, w, x.shape, **keywords, algorithm=WINDOWS)
        self.assert_close(got, testing.conv_input_grad(dy, w, x.shape, **keywords))

    @needs_gpu
    def test_float32_arrays_with_half_products(self):
        case = Case((4, 30, 30, 40), (3, 3), 72, dtype="float16")
        x, w = (a.astype("float32") for a in case.operands())
        y, pull_back = jax.vjp(lambda x, w: jconv.conv(x, w, compute_dtype="float16", algorithm=WINDOWS), x, w)
        dy = random(y.shape, "float16", seed=2)
        dx, dw = pull_back(dy.astype(y.dtype))
        self.assert_close(dx, testing.conv_input_grad(dy, w, x.shape))
        self.assert_close(dw, testing.conv_filter_grad(x, dy, w.shape))

    @parameterized.parameters(1, 8)
    @needs_gpu
    def test_reruns_are_bit_equal(self, groups):
        case = Case((32, 28, 28, 192), (3, 3), 192, groups, padding=1, dtype="float16")
        layer = pointwise.in_kernels(case, WINDOWS, activation="silu", moments=True)

        @jax.jit
        def run(arrays):
            results, pull_back = jax.vjp(layer, arrays)
            return results, pull_back(jax.tree.map(lambda a: jnp.sin(a) / 1024, results))

        arrays = jax.device_put(pointwise.operands(case, ["bias", "residual"]))
        same = jax.jit(lambda a, b: jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, a, b))).all())
        first = run(arrays)
        self.assertTrue(all(same(first, run(arrays)) for _ in range(2000)))


def planned(case, **options):
    """The three passes in float16, on an H100."""
    w = (*case.taps, case.x[-1] // case.groups, case.out)
    with jconv.options(target="sm_90", **options):
        plan = jconv.plan(*(jax.ShapeDtypeStruct(shape, "float16") for shape in (case.x, w)), **case.keywords)
    return plan.forward, plan.input_grad, plan.filter_grad


class PlanningTest(parameterized.TestCase):
    @parameterized.parameters(
        (Case((1, 8, 8, 16), (3, 3), 16), "not float32"),
        (Case((1, 8, 8, 16), (3, 3), 16, dtype="uint8"), "not uint8"),
        (Case((1, 8, 8, 16), (3, 3), 16, stride=4096, dtype="float16"), "too much memory"),
    )
    def test_refusals(self, case, reason):
        conv = jax.jit(lambda x, w: jconv.conv(x, w, **case.keywords, algorithm=WINDOWS))
        with self.assertRaisesRegex(jconv.UnsupportedError, reason):
            conv.trace(*case.operands()).lower(lowering_platforms=("cuda",))

    @parameterized.parameters(
        (Case((128, 28, 28, 128), (3, 3), 128, padding=1), [WINDOWS] * 3),
        (Case((128, 28, 28, 192), (3, 3), 192, 8, stride=2, padding=1), [WINDOWS] * 3),
        (Case((2, 32, 32, 32, 64), (3, 3, 3), 64, padding=1), [WINDOWS] * 3),
        (Case((128, 224, 224, 3), (7, 7), 64, stride=2, padding=3), [WINDOWS, "xla", "xla"]),
        (Case((128, 224, 224, 3), (3, 3), 32, stride=2, padding=1), ["xla", "xla", "pallas_pointwise"]),
        (Case((128, 28, 28, 128), (1, 1), 128), ["matmul"] * 3),
        (Case((8, 64, 64, 64), (3, 3), 64, dilation=10**6, padding="SAME"), ["xla"] * 3),
    )
    def test_what_an_h100_runs_unasked(self, case, algorithms):
        self.assertEqual([each.algorithm for each in planned(case)], algorithms)

    @parameterized.parameters(
        (Case((128, 28, 28, 128), (3, 3), 128, padding=1), [WINDOWS] * 2),
        (Case((16, 3199, 512), (3,), 512, stride=2), [WINDOWS] * 2),
        (Case((128, 224, 224, 3), (16, 16), 768, stride=16), ["matmul", WINDOWS]),
        (Case((16, 64000, 1), (1024,), 1026, stride=256), ["matmul", WINDOWS]),
        (Case((16, 64000, 1), (1024,), 1026, stride=256, dilation=2), ["matmul"] * 2),
    )
    def test_deterministic_gradients_go_to_matmul_where_tiles_would_be_mostly_zeros(self, case, algorithms):
        self.assertEqual([each.algorithm for each in planned(case, deterministic=True)[1:]], algorithms)

    @parameterized.parameters(
        (jconv.conv_input_grad, [(512, 1024, 8), (4, 1, 8)], (512, 4096, 1), 4),
        (jconv.conv_filter_grad, [(512, 4096, 8), (512, 4096, 1)], (1, 8, 1), 1),
    )
    def test_the_workspace_counts_one_channel_as_the_16_bytes_that_it_is_padded_to(self, grad, shapes, result, stride):
        layer = jax.jit(lambda a, b: grad(a, b, result, stride=stride, algorithm=WINDOWS))
        limited = jconv.options(target="sm_90", workspace_limit=16 * 512 * 4096 - 1)
        with limited, self.assertRaisesRegex(jconv.UnsupportedError, "bytes of workspace"):
            layer.trace(*(jax.ShapeDtypeStruct(s, "float16") for s in shapes)).lower(lowering_platforms=("cuda",))

    def test_it_wants_an_epilogue_but_leaves_a_prologue_to_the_layer_before(self):
        with jconv.options(target="sm_90"):
            call = check_call((128, 28, 28, 128), (3, 3, 128, 128), (np.dtype("float16"),) * 2, padding=1)
        self.assertTrue(takes_steps(Work(call.spec, ("x", "w", "bias"), ("y",), None, "relu"), call.options))
        self.assertFalse(takes_steps(Work(call.spec, ("x", "w", "input_bias"), ("y",), "relu"), call.options))


class LoweringTest(parameterized.TestCase):
    def test_three_passes_lower_to_kernels(self):
        case = Case((2, 8, 16, 24), (3, 3), 16, padding=1, dtype="bfloat16")
        structs = [jax.ShapeDtypeStruct(s, case.dtype) for s in (case.x, (3, 3, 24, 16), (2, 8, 16, 16))]
        passes = jax.jit(lambda *arrays: three_passes(case, WINDOWS, *arrays))
        text = passes.trace(*structs).lower(lowering_platforms=("cuda",)).as_text()
        self.assertEqual(text.count("stablehlo.custom_call @mosaic_gpu"), 3)


if __name__ == "__main__":
    absltest.main()
