"""The sums of squeeze and excitation against float64: their kernel is run on a GPU, and interpreted elsewhere."""

import itertools
import unittest

import jax
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jconv
from jconv import compat
from jconv.algorithms.mosaic.arch import Arch
from jconv.algorithms.mosaic.norm import search, tiling
from jconv.planning import options
from jconv.primitives.squeeze import squeeze_p
from jconv.squeezes import SUMS, Squeeze
from tests.algorithms.pallas_norm_test import ACTIVATIONS, NORM, cotangent, operands, random_tilings
from tests.cases import ON_GPU, RTOL, sample


def squeeze_of(shape, is_backward, activation="silu", dtypes=("float16", "float16")):
    return Squeeze.of(shape, *dtypes, activation).replace(is_backward=is_backward)


def random_squeeze(seed):
    rng = np.random.default_rng(seed)
    pick = lambda *choices: choices[rng.integers(len(choices))]
    channels = pick(32, 72, 96, *[120, 144, 184, 240, 672, 1152] * ON_GPU)
    size = pick((7, 7), (14, 14), (301,), (5, 6, 5), *[(56, 56), (61, 37), (112, 112)] * ON_GPU * (channels < 200))
    half = pick("float16", "bfloat16")
    dtypes = half, pick(half, half, "float32")
    return squeeze_of((pick(1, 2, 9 if ON_GPU else 3), *size, channels), seed % 2 == 1, pick("silu", "sigmoid"), dtypes)


def arrays_of(squeeze, offset=1):
    arrays = operands(squeeze, offset)
    arrays["input_bias"] -= offset
    return arrays | ({"dy": cotangent(squeeze)} if squeeze.is_backward else {})


def sums(squeeze):
    return jax.jit(lambda a: squeeze_p.bind(*map(a.get, squeeze.operands), work=squeeze, options=options.current()))


class SqueezeTestCase(parameterized.TestCase):
    def check(self, squeeze, algorithm=NORM, arrays=None):
        arrays = arrays or arrays_of(squeeze)
        with jconv.options(algorithm=algorithm, interpret=not ON_GPU, tuning="heuristic"):
            got = sums(squeeze)(arrays)
        a = {name: np.asarray(array, float) for name, array in arrays.items()}
        value, slope = ACTIVATIONS[squeeze.activation]((centred := a["x"] + a["input_bias"]) * a["scale"] + a["bias"])
        for name, each, term in zip(SUMS, got, (value, slope * centred, slope), strict=True):
            want, size = (f(term * a.get("dy", 1)).sum(squeeze.positions, keepdims=True) for f in (np.array, np.abs))
            np.testing.assert_array_less(np.abs(each - want), RTOL["float32"] * size, f"{name} of {squeeze}")


class PlainTest(SqueezeTestCase):
    @parameterized.parameters(sample(range(30), 2))
    def test_random_squeezes(self, seed):
        self.check(random_squeeze(seed), "xla")


@unittest.skipUnless(ON_GPU or compat.HAS_GPU_INTERPRETER, "needs a GPU, or the interpreter of JAX 0.11")
class KernelTest(SqueezeTestCase):
    @parameterized.parameters(range(30) if ON_GPU else sample(range(12), 1))
    def test_random_squeezes(self, seed):
        with random_tilings(seed):
            self.check(random_squeeze(seed))

    def test_shares_of_joined_rows_with_a_mean_far_above_the_spread_and_a_nan(self):
        squeeze = squeeze_of((2, 602, 32), is_backward=True)
        arrays = arrays_of(squeeze, offset=30)
        arrays["x"][1, 600, 5] = np.nan
        self.check(squeeze, arrays=arrays)


class TilingTest(parameterized.TestCase):
    def test_the_widths_of_mobile_networks_are_read_in_whole_lines(self):
        for side, channels, is_backward in itertools.product((112, 28), (32, 72, 120, 144, 184, 240), (False, True)):
            squeeze = squeeze_of((128, side, side, channels), is_backward)
            best = tiling.Tiling(squeeze, search.ranked(squeeze, Arch())[0], Arch())
            self.assertTrue(search.streams_well(best) and 2 * best.config.channels >= tiling.LINE_BYTES, best)


@pytest.mark.every_jax
class LoweringTest(parameterized.TestCase):
    @parameterized.parameters(False, True)
    def test_it_lowers_to_a_kernel(self, is_backward):
        squeeze = squeeze_of((2, 14, 14, 72), is_backward)
        with jconv.options(algorithm=NORM, tuning="heuristic"):
            lowered = sums(squeeze).trace(arrays_of(squeeze)).lower(lowering_platforms=("cuda",))
        self.assertEqual(lowered.as_text().count("custom_call @mosaic_gpu"), 1)


if __name__ == "__main__":
    absltest.main()
