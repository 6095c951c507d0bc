"""The tensor-core kernels: compiled on a Hopper card, interpreted and cross-lowered elsewhere."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jconv
from jconv import compat, testing
from jconv.algorithms import Device, Problem
from jconv.algorithms.mosaic import banded
from jconv.layout import Layout
from jconv.spec import PASSES, ConvSpec
from tests import cases
from tests.algorithms import layers
from tests.cases import Case, depthwise

ON_HOPPER = (Device.of().compute_capability or (0, 0))[0] == 9

# Few channels, because the interpreter takes a block at a time.
FEATURES = [
    depthwise((3, 14, 14, 2), (13, 13), padding="SAME", dtype="float16"),
    depthwise((17, 9, 21, 1), (11, 12), padding=((7, 2), (3, 9)), flip=True, dtype="bfloat16"),
    depthwise((2, 75, 6, 1), (51, 5), padding="SAME", dtype="float16", layout="NCHW"),
    depthwise((1, 12, 13, 1), (4, 5), 2, stride=(2, 3), dilation=(3, 2), padding=(4, 5), dtype="float16"),
    depthwise((1, 7, 40, 1), (3, 3), padding=((-2, 9), (-18, 35)), dtype="float16"),
    depthwise((1, 3, 10, 1), (1, 1), padding=((0, 0), (0, 70)), dtype="float16"),  # Windows beyond a lone chunk.
]

PUBLISHED = [
    depthwise((n, size, size, channels), taps, padding="SAME", dtype="float16")
    for n, size, channels, taps in [
        (64, 14, 8, (13, 13)),
        (16, 56, 3, (31, 31)),
        (16, 56, 2, (51, 51)),
        (32, 56, 8, (51, 5)),
        (32, 56, 8, (5, 51)),
        (20, 28, 8, (29, 29)),
        (33, 7, 144, (13, 13)),
        (1, 200, 2, (31, 31)),
        (1, 20, 1, (193, 193)),
    ]
]


def random_layers(count, seed=0):
    rng, found = np.random.default_rng(seed), []
    draw = lambda low, high, shape=(): rng.integers(low, high, shape, endpoint=True).tolist()
    rarely = lambda high: tuple(draw(1, high, 2)) if rng.random() < 0.2 else (1, 1)
    while len(found) < count:
        taps, dilation = tuple(draw(1, 51, 2)), rarely(3)
        case = depthwise(
            (draw(1, 40), *draw(1, 100, 2), draw(1, 9)),
            taps,
            multiplier=rarely(3)[0],
            stride=rarely(3),
            dilation=dilation,
            padding=tuple(tuple(draw(-2, k + 2, 2)) for k in taps),
            flip=bool(draw(0, 1)),
            dtype=("float16", "bfloat16")[draw(0, 1)],
            layout=(None, "NCHW")[draw(0, 1)],
        )
        fits = all(n + sum(p) > (k - 1) * d for n, p, k, d in zip(case.x[1:], case.padding, taps, dilation))
        if fits and np.prod(case.x) * np.prod(taps) < 1e8:  # The reference must keep up.
            found.append(case)
    return found


def problem(pass_name="forward", batch=2, size=(9, 9), taps=(5, 5), dtype=jnp.float16, out_dtype=None, **fields):
    ones, padding = (1,) * len(size), tuple((k // 2, k // 2) for k in taps)
    layout = Layout.channels_last(len(size))
    spec = ConvSpec(batch, size, taps, 1, 1, 1, ones, padding, ones, False, layout, np.dtype(dtype))
    return Problem.of(pass_name, spec, np.dtype(out_dtype or dtype), **{"device": Device("cuda"), **fields})


class KernelTest(cases.ConvTestCase):
    def setUp(self):
        super().setUp()
        if not ON_HOPPER and not compat.HAS_GPU_INTERPRETER:
            self.skipTest("needs a Hopper card, or the interpreter of JAX 0.11")
        self.enter_context(jconv.options(interpret=not ON_HOPPER))

    @parameterized.parameters(FEATURES if ON_HOPPER else cases.sample(FEATURES, 2))
    def test_features(self, case):
        self.check(case, "pallas_banded")

    @parameterized.parameters(PUBLISHED + random_layers(50))
    @absltest.skipUnless(ON_HOPPER, "too slow to interpret")
    def test_sweep(self, case):
        self.check(case, "pallas_banded")

    @parameterized.parameters(
        [case for case in layers.DEPTHWISE + layers.DEPTHWISE_FEATURES if case.dtype == "float16"][::11]
    )
    @absltest.skipUnless(ON_HOPPER, "too slow to interpret")
    def test_small_filters(self, case):
        self.check(case, "pallas_banded")

    @parameterized.parameters("forward", "filter_grad")
    def test_every_tiling_sums_in_float32(self, pass_name):
        posed = problem(pass_name, 9, (20, 35), (9, 19), out_dtype=jnp.float32, interpret=not ON_HOPPER)
        a, b = (cases.random(shape, "float16", seed) for seed, shape in enumerate(posed.operand_shapes))
        if pass_name == "forward":
            want = testing.conv(a, b, padding="SAME")
        else:
            want = testing.conv_filter_grad(a, b, posed.out_shape, padding="SAME")
        for config in cases.sample(banded.configs(posed), 8 if ON_HOPPER else 1):
            self.assert_close(banded.run(posed, config, jnp.asarray(a), jnp.asarray(b)), want, str(config))

    @absltest.skipUnless(ON_HOPPER, "too large to interpret")
    def test_more_elements_than_an_int32_counts(self):
        """The last channels, whose planes lie beyond 2**31, come out as they do alone."""
        case = depthwise((256, 128, 128, 520), (11, 11), padding="SAME", dtype="float16")
        x = jax.jit(lambda key: jax.random.uniform(key, case.x, jnp.float16, -0.1, 0.1))(jax.random.key(0, impl="rbg"))
        w = cases.random((11, 11, 1, 520), "float16")
        last = [array[..., -2:] for array in cases.three_passes(case, "pallas_banded", x, w, x[::-1])]
        x, w = x[..., -2:].astype(jnp.float32), w[..., -2:].astype(jnp.float32)
        for got, want in zip(last, cases.three_passes(layers.with_channels(case, 2), "fft", x, w, x[::-1])):
            self.assert_close(got, want)

    def test_a_nan_stays_in_its_image_and_channel(self):
        x, w = depthwise((3, 6, 6, 2), (5, 5), dtype="float16").operands()
        x[1, 3, 3, 0] = np.nan
        y = jconv.conv(x, w, groups=2, padding="SAME", algorithm="pallas_banded")
        np.testing.assert_array_equal(np.isnan(y).any((1, 2)), [[False, False], [True, False], [False, False]])


class PlanningTest(parameterized.TestCase):
    @parameterized.parameters(PUBLISHED[1], PUBLISHED[3], FEATURES[3])
    def test_lowers_for_an_absent_card(self, case):
        def gradients(x, w):
            y, pull_back = jax.vjp(lambda x, w: jconv.conv(x, w, **case.keywords, algorithm="pallas_banded"), x, w)
            return pull_back(y)

        text = jax.jit(gradients).trace(*case.operands()).lower(lowering_platforms=("cuda",)).as_text()
        self.assertIn("custom_call @mosaic_gpu", text)
        self.assertNotIn("stablehlo.convolution", text)

    @parameterized.product(pass_name=PASSES, batch=[1, 300], size=[(1, 1), (3, 4000), (900, 900)], k=[1, 51, 193])
    def test_every_accepted_layer_has_a_tiling(self, pass_name, batch, size, k):
        posed = problem(pass_name, batch, size, (k, k))
        self.assertIsNone(banded.why_not(posed))
        self.assertNotEmpty(banded.configs(posed))

    @parameterized.parameters(
        (problem(dtype=jnp.float32), "float16 or bfloat16, not in float32"),
        (problem(size=(9,), taps=(5,)), "this one is 1-D"),
        (problem(size=(300, 300), taps=(3, 201)), "this one spans 201"),
        (problem(device=Device("cuda", "A100", (8, 0))), "compute capability 8.0 lacks"),
        (problem(device=Device("cuda", "B200", (10, 0))), "compute capability 10.0 lacks"),
    )
    def test_says_why_not(self, posed, reason):
        self.assertIn(reason, banded.why_not(posed))

    def test_refuses_a_dense_layer(self):
        x, w = Case((1, 9, 9, 4), (5, 5), 4, dtype="float16").operands()
        with self.assertRaisesRegex(jconv.UnsupportedError, "depthwise layers only"):
            jconv.conv(x, w, algorithm="pallas_banded")


if __name__ == "__main__":
    absltest.main()
