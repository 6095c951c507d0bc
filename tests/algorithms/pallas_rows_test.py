"""The row-streaming kernels: run on a GPU, interpreted elsewhere."""

import dataclasses
import math
import unittest
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jconv
from jconv import compat, testing
from jconv.algorithms.mosaic.rows import search
from tests.algorithms import layers
from tests.cases import ON_GPU, ConvTestCase, depthwise, random, sample, three_passes

ROWS = "pallas_rows"

# Layers whose natural boxes are contiguous in memory, and ragged or carried.
CONTIGUOUS = [
    depthwise((4, 400, 512), (3,), dilation=64, padding="SAME"),
    depthwise((1, 1001, 128), (4,), padding="CAUSAL", dtype="float16"),
    depthwise((64, 28, 28, 128), (3, 3), dilation=3, padding="SAME", dtype="float16"),
]

needs_gpu = unittest.skipUnless(ON_GPU, "needs a GPU: too large to interpret, or about the hardware itself")


def random_layers(count, seed=0):
    """Layers with every feature drawn at random. They are small where they will be interpreted."""
    rng, cases = np.random.default_rng(seed), []
    pick = lambda *choices: choices[rng.integers(len(choices))]
    while len(cases) < count:
        rank = pick(1, 2, 2, 2, 3)
        most_size, most_taps = {1: (700, 33), 2: (75, 9), 3: (14, 3)}[rank] if ON_GPU else (20 // rank, 4)
        per_axis = lambda low, high, rank=rank: tuple(rng.integers(low, high, rank, endpoint=True).tolist())
        taps, small = per_axis(1, most_taps), pick(True, False)
        case = depthwise(
            (pick(1, 2, 3, 5, 9) if ON_GPU else 3, *per_axis(1, most_size), pick(8, 24, 64, 144, 728) if ON_GPU else 8),
            tuple(min(k, 5) for k in taps) if small else taps,
            pick(1, 1, 2, 3) if small else 1,
            stride=pick(1, 2, per_axis(1, 3)),
            dilation=pick(1, 1, per_axis(1, 4)) if small else 1,
            padding=pick("SAME", "VALID", "CAUSAL", tuple(zip(per_axis(-1, 5), per_axis(-1, 5)))),
            flip=pick(False, True),
            dtype=pick("float16", "bfloat16", "float32"),
            layout=pick(None, None, None, "NC" + "DHW"[3 - rank :]),
        )
        if math.prod(case.x) * math.prod(case.taps) < 3e7 and accepted(case):
            cases.append(case)
    return cases


def accepted(case):
    """Whether the layer is valid. That the kernels take it is for the tests to show."""
    try:
        jax.eval_shape(lambda x, w: jconv.conv(x, w, **case.keywords), *structs(case))
    except ValueError:
        return False
    return True


def quick_to_interpret(case):
    """The interpreter's time grows with the data, and with the products that a kernel's body unrolls."""
    return case.x[0] == 2 and case.x[-1] == 8 and math.prod(case.taps) * case.out // case.groups <= 27


def structs(case):
    x, w = case.x, (*case.taps, 1, case.out)
    if case.layout:
        x, w = (x[0], x[-1], *x[1:-1]), (case.out, 1, *case.taps)
    return [jax.ShapeDtypeStruct(shape, case.dtype) for shape in (x, w)]


def random_ranking(seed):
    """Stands in for the cost model, so that every kind of tiling is run, not only the fast ones."""

    def best(task, count):
        rng, shapes = np.random.default_rng(seed), list(search.block_shapes(task))
        shapes = [tiling for tiling in shapes if ON_GPU or math.prod(tiling.grid) <= 4] or shapes
        if not shapes:
            return []
        chunks, repeats, stages = rng.integers(1, (4, 3, 4)).tolist()
        tiling = shapes[rng.integers(len(shapes))]
        config, repeats = tiling.config, min(repeats, tiling.grid[0])
        repeats = 1 if "sum" in task.totals and tiling.grid[0] % repeats else repeats
        config = dataclasses.replace(config, chunks=chunks, repeats=repeats, stages=min(config.stages, stages + 1))
        joint = task.sums_per_link == 2
        return [(3.0 if joint and seed % 2 else 1.0, config)]

    return mock.patch.object(search, "best", best)


def lower_for_cuda(case, **options):
    x, w = structs(case)
    with jconv.options(**options):
        dy = jax.eval_shape(lambda x, w: jconv.conv(x, w, **case.keywords), x, w)
        passes = jax.jit(lambda *arrays: three_passes(case, ROWS, *arrays))
        return passes.trace(x, w, dy).lower(lowering_platforms=("cuda",)).as_text()


@unittest.skipUnless(ON_GPU or compat.HAS_GPU_INTERPRETER, "interpreting kernels needs JAX 0.11")
class ResultsTest(ConvTestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jconv.options(interpret=not ON_GPU))

    @parameterized.parameters(
        (depthwise((2, 6, 5, channels), (k, k), padding="SAME", dtype=dtype),)
        for channels, k, dtype in sample([(8, 7, "float32"), (64, 3, "bfloat16"), (144, 3, "float16")], 1, seed=1)
    )
    def test_plain_layers(self, case):
        self.check(case, ROWS)

    @parameterized.parameters(
        (case,)
        for case in sample([c for c in layers.DEPTHWISE_WIDE if ON_GPU or quick_to_interpret(c)], 1)
        + sample(layers.DEPTHWISE_FEATURES[:1] + layers.DEPTHWISE_FEATURES[3:], int(ON_GPU))
    )
    def test_listed_layers(self, case):
        self.check(case, ROWS)

    @parameterized.parameters((case,) for case in sample(random_layers(100 if ON_GPU else 2), 20 if ON_GPU else 1))
    def test_random_layers(self, case):
        self.check(case, ROWS)

    @parameterized.parameters(sample(list(enumerate(random_layers(100 if ON_GPU else 8, seed=1))), 20 if ON_GPU else 2))
    def test_random_layers_under_random_tilings(self, seed, case):
        with random_ranking(seed):
            self.check(case, ROWS)

    @needs_gpu
    @parameterized.product(size=[(1, 9), (9, 1), (1, 1), (3, 3)], taps=[1, 3], seed=[0, 1])
    def test_axes_of_length_one_are_padded_with_zeros(self, size, taps, seed):
        padding = 0 if size == (3, 3) else 3
        with random_ranking(seed):
            self.check(depthwise((1, *size, 128), (taps, taps), padding=padding, dtype="float16"), ROWS)

    def test_float32_filter_is_rounded_and_its_gradient_is_not(self):
        x, w, dy = (random(shape) for shape in [(2, 5, 5, 8), (3, 3, 1, 8), (2, 3, 3, 8)])
        layer = lambda x, w: jconv.conv(x, w, groups=8, compute_dtype="float16", out_dtype="float32", algorithm=ROWS)
        y, pull_back = jax.vjp(layer, x, w)
        x, w, rounded_dy = (a.astype("float16") for a in (x, w, dy))
        dx, dw = pull_back(dy)
        self.assert_close(y, testing.conv(x, w, groups=8))
        self.assert_close(dx, testing.conv_input_grad(rounded_dy, w, x.shape, groups=8))
        self.assert_close(dw, testing.conv_filter_grad(x, rounded_dy, w.shape, groups=8))

    def test_half_sums_on_request(self):
        case = depthwise((2, 6, 6, 8), (3, 3), padding=1, dtype="float16")
        x, w = case.operands()
        in_float32 = jconv.conv(x, w, **case.keywords, algorithm=ROWS)
        with jconv.options(accumulate="float16"):
            self.check(case, ROWS, rtol=1e-3)  # Nine roundings instead of one.
            self.assertFalse(np.array_equal(jconv.conv(x, w, **case.keywords, algorithm=ROWS), in_float32))

    def test_nan_stays_in_its_windows(self):
        case = depthwise((2, 6, 6, 8), (3, 3), padding=1)
        x, w = case.operands()
        x[1, 0, 5, 3] = np.nan
        y = jconv.conv(x, w, **case.keywords, algorithm=ROWS)
        np.testing.assert_array_equal(np.argwhere(np.isnan(y)), [[1, i, j, 3] for i in (0, 1) for j in (4, 5)])

    @needs_gpu
    @parameterized.parameters((case,) for case in layers.DEPTHWISE_LARGE + CONTIGUOUS if case.x[-1] % 8 == 0)
    def test_large_layers(self, case):
        self.check(case, ROWS)

    @needs_gpu
    @parameterized.parameters(3, 7)
    def test_reruns_are_bit_equal(self, k):
        case = depthwise((32, 28, 28, 144), (k, k), padding="SAME")
        x, w = case.operands()
        first, *reruns = (three_passes(case, ROWS, x, w, x) for _ in range(3))
        for rerun in reruns:
            jax.tree.map(np.testing.assert_array_equal, rerun, first)

    @needs_gpu
    def test_more_than_2_to_the_31_elements(self):
        case = depthwise((2, 64, 64, 256), (3, 3), padding=1, dtype="float16")
        (few, w), few_dy, batch = case.operands(), random(case.x, "float16", seed=2), 2**11 + 8
        # Only the first and the last image are not zero, so the reference needs only those.
        spread = jax.jit(lambda a: jnp.concatenate([a[:1], jnp.zeros((batch - 2, *a.shape[1:]), a.dtype), a[1:]]))
        y, dx, dw = three_passes(case, ROWS, spread(few), w, spread(few_dy))
        self.assertGreater(y.size, 2**31)
        ends = lambda a: jnp.concatenate([a[:1], a[-1:]])
        self.assert_close(ends(y), testing.conv(few, w, **case.keywords))
        self.assert_close(ends(dx), testing.conv_input_grad(few_dy, w, few.shape, **case.keywords))
        self.assert_close(dw, testing.conv_filter_grad(few, few_dy, w.shape, **case.keywords))
        self.assertFalse(jax.jit(lambda y, dx: y[1:-1].any() | dx[1:-1].any())(y, dx))


class LoweringTest(parameterized.TestCase):
    @parameterized.parameters(
        (depthwise((16, 28, 28, 144), (3, 3), 2, stride=2, padding=1, dtype="float16"),),
        (depthwise((1, 4096, 256), (4,), padding="CAUSAL", dilation=2, dtype="bfloat16"),),
    )
    def test_lowers_for_cuda(self, case):
        text = lower_for_cuda(case)
        self.assertIn("mosaic_gpu", text)
        self.assertNotIn("stablehlo.convolution", text)

    @parameterized.parameters((case,) for case in CONTIGUOUS)
    def test_no_store_is_a_flat_copy(self, case):
        text = lower_for_cuda(case)
        self.assertIn("mbarrier", text)  # The kernel's instructions can be read here.
        self.assertNotIn("cp.async.bulk.global", text)

    def test_one_kernel_takes_both_gradients_of_a_layer_bound_by_memory(self):
        text = lower_for_cuda(depthwise((128, 28, 28, 192), (3, 3), padding=1, dtype="float16"))
        self.assertEqual(text.count("custom_call @mosaic_gpu"), 2)

    @parameterized.parameters(
        (depthwise((2, 8, 8, 1), (3, 3), dtype="float16"), "a channel each, and this layer has one"),
        (depthwise((2, 40, 40, 8), (31, 31)), "31x31 taps .* do not fit in a thread's registers"),
        (depthwise((2, 8, 8, 16), (3, 3), dtype="int16"), "not int16"),
    )
    def test_refuses_with_its_reason(self, case, reason):
        layer = jax.jit(lambda x, w: jconv.conv(x, w, **case.keywords, algorithm=ROWS))
        with self.assertRaisesRegex(jconv.UnsupportedError, reason):
            layer.trace(*structs(case)).lower(lowering_platforms=("cuda",))


if __name__ == "__main__":
    absltest.main()
