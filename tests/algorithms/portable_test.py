"""The same layers on every algorithm that is written in plain JAX.

Each takes a sample. `JCONV_LONG_TESTS=1` runs the whole lists, which takes about ten core-minutes.
"""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jconv
from jconv import testing
from jconv.algorithms import Device, Problem
from jconv.algorithms.portable import banded, common, xla
from jconv.layout import Layout
from jconv.spec import ConvSpec
from tests import cases
from tests.algorithms import layers
from tests.cases import Case, depthwise

GENERAL = ("xla", "matmul", "fft")
ALL = (*GENERAL, "shifts", "banded")


def on(algorithms, all_cases, count):
    """Each algorithm with a seeded sample of its own, so that together they cover more."""
    pairs = []
    for seed, name in enumerate(algorithms):
        accepted = [case for case in all_cases if name in GENERAL or case.groups == case.x[-1]]
        pairs += [(name, case) for case in cases.sample(accepted, count, seed)]
    return pairs


class LayersTest(cases.ConvTestCase):
    @parameterized.parameters(
        on(GENERAL, layers.DENSE_RANDOM, 3)
        + on(GENERAL, layers.DENSE_3D, 1)
        + on(GENERAL, layers.POINTWISE, 1)
        + on(GENERAL, layers.DENSE_ODD, 1)
    )
    def test_dense(self, algorithm, case):
        self.check(case, algorithm)

    @parameterized.parameters(
        on(ALL, layers.DEPTHWISE_GRID + layers.DEPTHWISE_WIDE[::5], 1)
        + on(ALL, layers.DEPTHWISE_ODD, 1)
        + on(ALL, layers.DEPTHWISE_FEATURES, 1)
    )
    def test_depthwise(self, algorithm, case):
        self.check(case, algorithm)

    @parameterized.parameters(on(ALL, layers.CROPPED, 2))
    def test_negative_padding(self, algorithm, case):
        self.check(case, algorithm)

    @parameterized.parameters(
        on(("matmul", "shifts") if cases.ON_GPU else ("xla", "matmul", "shifts"), layers.INTEGER, 2)
    )
    def test_integer_sums_are_exact(self, algorithm, case):
        x, w = case.operands()
        y = jconv.conv(x, w, **case.keywords, algorithm=algorithm)
        self.assertEqual(y.dtype, np.int32)
        np.testing.assert_array_equal(y, testing.conv(x, w, **case.keywords))

    @parameterized.parameters(7, 1024, 2500)
    def test_long_int8_sums_are_exact_as_a_gpu_holds_them(self, length):
        x, w = np.full((length, 3, length), -128, "int8"), np.full((1, length, 5), -128, "int8")
        x[0, :, 0], w[0, 0] = 127, 127  # An odd term, which a float32 beyond 2**24 would lose.
        dy = np.resize(x[:, :, :1], (length, 3, 1)).repeat(5, -1)
        with mock.patch.object(common, "operand_dtype", lambda problem: problem.spec.compute_dtype):
            y = jconv.conv(x, w, algorithm="matmul")
            dw = jconv.conv_filter_grad(x, dy, w.shape, algorithm="matmul")
        np.testing.assert_array_equal(y, testing.conv(x, w))
        np.testing.assert_array_equal(dw, testing.conv_filter_grad(x, dy, w.shape))

    @parameterized.parameters(((1, 5, 2), 3), ((8, 600, 4), 1))
    def test_thin_half_products_do_not_overflow(self, shape, out):
        x, w = np.full(shape, 300, "float16"), np.full((3, shape[-1], out), 300, "float16")
        with mock.patch.object(common, "operand_dtype", lambda problem: problem.spec.compute_dtype):
            y = jconv.conv(x, w, algorithm="matmul", out_dtype="float32")
        np.testing.assert_array_equal(y, testing.conv(x, w))

    def test_a_symbolic_batch_may_be_thin_too(self):
        x = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("n"), 1, 16), "float16")
        layer = jax.jit(lambda x: jconv.conv(x, np.ones((1, 16, 4), "float16"), algorithm="matmul"))
        product = re.search("stablehlo.dot_general.*", jax.export.export(layer, platforms=["cuda"])(x).mlir_module())[0]
        self.assertNotIn("f16", product)

    @parameterized.parameters(*ALL)
    def test_float64(self, algorithm):
        with jax.enable_x64():
            self.check(depthwise((2, 9, 8, 3), (3, 2), 2, stride=(2, 1), padding=1, dtype="float64"), algorithm)

    @parameterized.parameters(layers.DEPTHWISE_LARGE)
    @absltest.skipUnless(cases.ON_GPU, "too large for a CPU")
    def test_large_layers_agree(self, case):
        """Too large for the reference too, so lax in float32 stands in for it."""
        x_key, w_key, dy_key = jax.random.split(jax.random.key(0), 3)
        x = jax.random.normal(x_key, case.x, case.dtype)
        w = jax.random.normal(w_key, (*case.taps, 1, case.out), case.dtype)
        dy = jax.random.normal(dy_key, jax.eval_shape(lambda: jconv.conv(x, w, **case.keywords)).shape, case.dtype)
        wanted = cases.three_passes(case, "xla", *(a.astype(jnp.float32) for a in (x, w, dy)))
        for got, want in zip(cases.three_passes(case, "shifts", x, w, dy), wanted):
            self.assert_close(got, want, rtol=max(cases.RTOL[case.dtype], 1e-4))

    def test_depthwise_equals_dense_with_a_block_diagonal_filter(self):
        x, w = depthwise((64, 50, 50, 60) if cases.ON_GPU else (2, 50, 50, 60), (3, 3)).operands()
        dense = jconv.conv(x, w * np.eye(60, dtype=np.float32), precision="highest")
        self.assert_close(jconv.conv(x, w, groups=60, precision="highest", algorithm="shifts"), dense)


@parameterized.parameters(*ALL)
class ExactValuesTest(cases.ConvTestCase):
    def test_dead_taps_get_exactly_zero(self, algorithm):
        case = depthwise((32, 1, 1, 6), (5, 7), 2, padding=(2, 3), stride=(2, 3))
        *_, dw = cases.three_passes(case, algorithm, *case.operands(), cases.random((32, 1, 1, 12)))
        np.testing.assert_array_equal(np.argwhere(np.any(dw, (2, 3))), [[2, 3]])

    def test_unread_inputs_get_exactly_zero(self, algorithm):
        case = depthwise((2, 10, 3), (2,), stride=3)
        _, dx, _ = cases.three_passes(case, algorithm, *case.operands(), cases.random((2, 3, 3)))
        np.testing.assert_array_equal(np.flatnonzero(np.any(dx, (0, 2))), [0, 1, 3, 4, 6, 7])

    def test_rounding_is_not_optimised_away(self, algorithm):
        layer = lambda x, w: jconv.conv(x, w, compute_dtype=jnp.float16, out_dtype=jnp.float32, algorithm=algorithm)
        self.assertEqual(jax.jit(layer)(jnp.full((1, 1, 1), 1 + 2**-12), jnp.ones((1, 1, 1))).item(), 1)

    def test_filter_gradient_beyond_the_range_of_half(self, algorithm):
        keywords = dict(padding="SAME", compute_dtype=jnp.float16, out_dtype=jnp.float32, algorithm=algorithm)
        loss = lambda w, x: jconv.depthwise_conv(x, w, **keywords).sum()
        dw = jax.jit(jax.grad(loss))(jnp.ones((3, 3, 2, 1)), jnp.ones((8, 96, 96, 2)))
        np.testing.assert_allclose(dw[:, :, 0, 0], 8 * np.outer([95, 96, 95], [95, 96, 95]), rtol=1e-6)

    def test_a_symbolic_batch(self, algorithm):
        case = depthwise((3, 6, 5, 2), (3, 2), stride=(2, 1), padding=1)
        x, w = case.operands()
        layer = lambda x, w: jconv.conv(x, w, **case.keywords, precision="highest", algorithm=algorithm)
        gradients = jax.jit(jax.grad(lambda x, w: (layer(x, w) ** 2).sum() / 2, (0, 1)))
        any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 6, 5, 2"), x.dtype)
        dx, dw = jax.export.export(gradients)(any_batch, w).call(x, w)
        y = testing.conv(x, w, **case.keywords)
        self.assert_close(dx, testing.conv_input_grad(y, w, x.shape, **case.keywords))
        self.assert_close(dw, testing.conv_filter_grad(x, y, w.shape, **case.keywords))


class ShiftsTest(cases.ConvTestCase):
    @parameterized.parameters((None, 0), (0, None), (0, 0))
    def test_under_jit_and_vmap(self, *in_axes):
        """XLA's CPU fusion once returned garbage for such a chain of pad, slice, multiply and reduce."""
        case = depthwise((2, 5, 4, 6, 4), (2, 3, 2), 2, padding=1)
        samples = [(*case.operands(seed), cases.random((2, 6, 4, 7, 8), seed=seed)) for seed in (0, 10, 20)]
        samples = [
            [own if axis == 0 else shared for own, shared, axis in zip(s, samples[0], (*in_axes, 0))] for s in samples
        ]
        stacked = [np.stack(arrays) if axis == 0 else arrays[0] for arrays, axis in zip(zip(*samples), (*in_axes, 0))]
        y, dx, dw = jax.jit(jax.vmap(lambda *arrays: cases.three_passes(case, "shifts", *arrays), (*in_axes, 0)))(
            *stacked
        )
        for i, (x, w, dy) in enumerate(samples):
            self.assert_close(y[i], testing.conv(x, w, **case.keywords))
            self.assert_close(dx[i], testing.conv_input_grad(dy, w, x.shape, **case.keywords))
            self.assert_close(dw[i], testing.conv_filter_grad(x, dy, w.shape, **case.keywords))

    def test_a_batch_taken_in_steps(self):
        self.check(depthwise((6, 67, 67, 64), (2, 2), padding=1), "shifts")


class BandedTest(cases.ConvTestCase):
    LARGE = (
        depthwise((2, 20, 37, 2), (13, 11), 2, stride=(1, 2), padding=((9, 2), (-1, 14)), flip=True),
        depthwise((3, 700, 3), (300,), padding="CAUSAL", dtype="float16"),
        depthwise((1, 9, 10, 11, 2), (5, 4, 3), dilation=(1, 2, 3), stride=(1, 2, 2), padding="SAME", layout="NCDHW"),
        depthwise((2, 40, 9, 2), (51, 5), padding="SAME", dtype="bfloat16"),
    )

    @parameterized.parameters(cases.sample(list(enumerate(LARGE)), 2, seed=1))
    def test_large_filters(self, seed, case):
        """Every other layer is cut as for a GPU, and the last two a channel at a time."""
        config = banded.Config(4 ** (seed + 1), 2 ** (30 - 15 * (seed // 2)), on_cpu=seed % 2 == 1)
        with mock.patch.object(banded, "configs", lambda problem: [config]):
            self.check(case, "banded")

    def test_float32_products_are_never_tf32(self):
        layer = jax.jit(lambda x, w: jconv.conv(x, w, groups=2, algorithm="banded"))
        text = jax.export.export(layer, platforms=["cuda"])(*depthwise((2, 30, 2), (9,)).operands()).mlir_module()
        products = re.findall("stablehlo.dot_general.*", text)
        self.assertNotEmpty(products)
        self.assertTrue(all("[HIGHEST, HIGHEST]" in product for product in products))


class XlaTest(cases.ConvTestCase):
    @parameterized.parameters(((7, 7), ((3, 3), (3, 3))), ((4, 9), ((5, 1), (0, 2))), ((9, 2), ((1, -1), (2, 3))))
    def test_the_filter_gradient_of_a_tiny_image_as_on_a_gpu(self, size, padding):
        x = cases.random((2, *size, 8))
        ones, layout = (1, 1), Layout.channels_last(2)
        spec = ConvSpec(2, size, (7, 7), 8, 8, 8, ones, padding, ones, False, layout, x.dtype, lax.Precision.HIGHEST)
        dy = cases.random(spec.y_shape, seed=1)
        dw = xla.run(Problem.of("filter_grad", spec, x.dtype, Device("cuda")), None, jnp.asarray(x), jnp.asarray(dy))
        self.assert_close(dw, testing.conv_filter_grad(x, dy, spec.w_shape, groups=8, padding=padding))


class MatmulTest(cases.ConvTestCase):
    @parameterized.parameters(
        Case((2, 9, 12, 4), (3, 4), 32, 2, (2, 3), ((-1, 4), (5, 0)), (3, 1), flip=True),
        Case((1, 70, 1), (16,), 9, stride=4, padding=3, layout="NCW", dtype="float16"),
        Case((2, 7, 6, 5, 3), (2, 2, 1), 2, stride=(3, 2, 2)),
    )
    def test_an_input_gradient_from_overlapping_windows(self, case):
        self.check(case, "matmul")


class RefusalTest(parameterized.TestCase):
    @parameterized.parameters(
        ("shifts", Case((1, 5, 4), (3,), 4, groups=2), "depthwise layers only, and this one has 2 inputs per group"),
        ("banded", Case((1, 5, 4), (3,), 4, groups=2), "depthwise layers only"),
        ("banded", depthwise((1, 5, 4), (3,), dtype="int8"), "must be exact"),
        ("fft", Case((1, 5, 4), (3,), 4, dtype="int8"), "not exact"),
    )
    def test_says_why(self, algorithm, case, reason):
        with self.assertRaisesRegex(jconv.UnsupportedError, reason):
            jconv.conv(*case.operands(), **case.keywords, algorithm=algorithm)


if __name__ == "__main__":
    absltest.main()
