"""The norms' kernels, and their plain form, against float64: run on a GPU, interpreted elsewhere."""

import unittest
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from scipy import special

import jconv
from jconv import compat
from jconv.algorithms import Device, Problem
from jconv.algorithms.mosaic import launch
from jconv.algorithms.mosaic.arch import Arch
from jconv.algorithms.mosaic.norm import search, tiling
from jconv.norms import VECTORS, Norm, NormSpec
from jconv.planning import options
from jconv.planning.plans import Plan
from jconv.planning.tuning import profiler
from jconv.primitives.norm import normalise, normalise_and_hand_on
from tests.cases import ON_GPU, RTOL, ConvTestCase, random, sample

NORM = "pallas_norm"
EVERY_STEP = (*VECTORS, "residual")

# Each with its slope.
ACTIVATIONS = {
    None: lambda z: (z, 1),
    "silu": lambda z: (z * (s := special.expit(z)), s + z * s * (1 - s)),
    "sigmoid": lambda z: (s := special.expit(z), s * (1 - s)),
}


def norm_of(shape, groups=None, steps=("scale", "bias"), activation=None, dtypes=("float16", "float16"), **fields):
    fields = dict(is_centred=True, epsilon=1e-5, is_modulated=False) | fields
    in_dtype, compute_dtype = map(jnp.dtype, dtypes)
    spec = NormSpec(shape[0], shape[1:-1], shape[-1], groups, in_dtype=in_dtype, compute_dtype=compute_dtype, **fields)
    return Norm(spec, ("x", *steps), activation)


def random_norm(seed):
    rng = np.random.default_rng(seed)
    pick = lambda *choices: choices[rng.integers(len(choices))]
    channels = pick(16, 24, 64, 96, 320, *[384, 768, 2048] * ON_GPU)
    size = pick((131,), (16, 8), (5, 6, 5), *[(56, 56), (61, 37)] * ON_GPU * (channels < 400))
    groups = pick(None, None, None, channels, 8, channels // 4) if seed > 1 else (None, 8)[seed]
    half = pick("float16", "bfloat16")
    return norm_of(
        (pick(1, 2, 9 if ON_GPU else 3), *size, channels),
        groups,
        [name for name in EVERY_STEP if rng.random() < 0.6],
        pick(*ACTIVATIONS),
        pick((half, half), (half, half), ("float32", half), ("float32", "float32")),
        is_centred=pick(True, True, False),
        is_modulated=pick(False, False, True),
    )


def random_residual_norm(seed):
    return random_norm(seed).replace(adds=True)


def random_norm_with_a_branch(seed):
    """Its stream's gradient is left out of every third."""
    norm, rng = random_norm(seed), np.random.default_rng([seed, 1])
    norm = norm.replace(spec=norm.spec.replace(groups=None), adds=seed % 3 != 2)
    dtype = norm.dtype("x") if norm.dtype("x").itemsize == 2 else jnp.dtype(("float16", "bfloat16")[seed % 2])
    return norm.with_a_branch(dtype, (1.0, 0.5, -0.3)[rng.integers(3)], rng.random() < 0.7)


def operands(norm, offset=1):
    """No gain is near zero. Such a channel's `dx` is one mean alone, whose terms may cancel beyond float32's digits."""
    arrays = {name: random(norm.shape(name), seed=i) for i, name in enumerate(norm.given)}
    arrays["x"] += offset
    if "scale" in arrays:
        arrays["scale"] += np.copysign(0.1, arrays["scale"])
    return {name: array.astype(norm.dtype(name)) for name, array in arrays.items()}


def cotangent(norm):
    return (1 + random(norm.shape("y"), seed=9)).astype(norm.dtype("y"))


def stream_cotangent(norm):
    return random(norm.shape("x"), seed=10).astype(norm.dtype("x"))


def reference(norm, arrays, stream=None):
    """`y` and the gradients, in float64 NumPy. A norm with a branch is of its stream, as that was rounded."""
    spec, a = norm.spec, {name: np.asarray(array, float) for name, array in arrays.items()}
    grouped = (spec.batch, -1, spec.groups, spec.channels // spec.groups) if spec.groups else (-1, 1, 1, spec.channels)

    def mean(v):
        return np.broadcast_to(v.reshape(grouped).mean((1, 3), keepdims=True), v.reshape(grouped).shape).reshape(
            v.shape
        )

    x = np.asarray(stream, float) if norm.has_branch else a["x"] + a.get("input_bias", 0)
    x = x - spec.is_centred * mean(x)
    factor = (mean(x * x) + spec.epsilon) ** -0.5
    y, slope = ACTIVATIONS[norm.activation](
        (n := x * factor) * a.get("scale", 1) + a.get("bias", 0) + a.get("residual", 0)
    )
    dz = np.asarray(cotangent(norm), float) * slope
    dn = dz * a.get("scale", 1)
    dx = factor * (dn - spec.is_centred * mean(dn) - n * mean(dn * n))
    whole = dx + norm.adds * np.asarray(stream_cotangent(norm), float)
    terms = dict(x=whole, input_bias=dx, scale=dz * n, bias=dz, residual=dz)
    terms |= dict.fromkeys(("branch", "input_bias"), norm.gain * whole) if norm.has_branch else {}
    shared = lambda name: tuple(i for i, extent in enumerate(a[name].shape) if extent != x.shape[i])
    sums = {name: (terms[name].sum(shared(name), keepdims=True), np.abs(terms[name]).sum(shared(name))) for name in a}
    return y, sums


def with_gradients(norm, arrays, algorithm=NORM):
    def results(arrays):
        given = norm.replace(adds=False), arrays, options.current()
        found = normalise_and_hand_on(*given) if norm.adds or norm.has_branch else (normalise(*given),)
        return found[: 1 + norm.adds], found[-1]

    @jax.jit
    def both(arrays, *cotangents):
        (y, *_), pull_back, stream = jax.vjp(results, arrays, has_aux=True)
        return y, pull_back(cotangents)[0], stream

    with jconv.options(algorithm=algorithm, interpret=not ON_GPU, tuning="heuristic"):
        return both(arrays, cotangent(norm), *[stream_cotangent(norm)] * norm.adds)


def random_tilings(seed):
    def ranked(norm, arch, real=search.ranked):
        return [(found := real(norm, arch))[np.random.default_rng(seed).integers(len(found))]]

    return mock.patch.object(search, "ranked", ranked)


def with_tiling(config):
    return mock.patch.object(search, "ranked", lambda *_: [config])


class NormTestCase(ConvTestCase):
    def check_norm(self, norm, algorithm=NORM, offset=1):
        arrays = operands(norm, offset)
        y, grads, stream = with_gradients(norm, arrays, algorithm)
        if norm.has_branch:
            x, branch, *bias = (np.asarray(arrays[name], float) for name in ("x", *norm.addends))
            self.assert_close(stream, x + norm.gain * (branch + sum(bias)), f"the stream of {norm}")
        want, sums = reference(norm, arrays, stream)
        self.assert_close(y, want, f"y of {norm}")
        for name, (want, size) in sums.items():
            self.assertEqual(grads[name].dtype, norm.dtype(name))
            if name in VECTORS:  # Their terms may cancel.
                np.testing.assert_array_less(np.abs(grads[name] - want).ravel(), RTOL["float32"] * size.ravel(), name)
            else:
                coarsest = max(RTOL[norm.dtype(each).name] for each in (name, "y"))
                self.assert_close(grads[name], want, f"d{name} of {norm}", coarsest)


class PlainTest(NormTestCase):
    @parameterized.parameters(sample(range(40), 4))
    def test_random_norms(self, seed):
        self.check_norm(random_norm(seed), "xla")

    @parameterized.parameters(sample(range(10), 1))
    def test_random_norms_that_add_the_streams_gradient(self, seed):
        self.check_norm(random_residual_norm(seed), "xla")

    @parameterized.parameters(sample(range(12), 2))
    def test_random_norms_with_a_branch(self, seed):
        self.check_norm(random_norm_with_a_branch(seed), "xla")


@unittest.skipUnless(ON_GPU or compat.HAS_GPU_INTERPRETER, "needs a GPU, or the interpreter of JAX 0.11")
class KernelTest(NormTestCase):
    @parameterized.parameters(range(200) if ON_GPU else sample(range(40), 2))
    def test_random_norms(self, seed):
        with random_tilings(seed):
            self.check_norm(random_norm(seed))

    @parameterized.parameters(range(30) if ON_GPU else sample(range(2), 1, seed=1))
    def test_random_norms_that_add_the_streams_gradient(self, seed):
        with random_tilings(seed):
            self.check_norm(random_residual_norm(seed))

    @parameterized.parameters(range(30) if ON_GPU else sample(range(12), 1))
    def test_random_norms_with_a_branch(self, seed):
        with random_tilings(seed):
            self.check_norm(random_norm_with_a_branch(seed))

    @parameterized.parameters(False, True)
    def test_a_branch_passes_the_first_use_check(self, is_backward):
        """That draws any `branch` and `input_bias`, which the backward pass must ignore."""
        norm = norm_of((2, 32, 16), dtypes=("float32", "float16")).with_a_branch(jnp.dtype("float16"), 0.5, True)
        self.check_first_use(norm.replace(is_backward=is_backward, adds=is_backward))

    @parameterized.parameters(None, 4)
    def test_every_step_with_a_mean_far_above_the_spread(self, groups):
        self.check_norm(norm_of((2, 70, 16), groups, EVERY_STEP, "silu", is_modulated=True), offset=30)

    @parameterized.parameters(sample([(2, True, 70), (4, False, 70), (8, True, 150), (8, True, 256), (1, True, 70)], 1))
    def test_a_cluster_divides_an_image(self, cluster, keeps, rows):
        """With 150 rows, the last three blocks only repeat the work of others."""
        if not launch.has_fast_copies(Device.of()):
            self.skipTest("needs clusters and the copy engine")
        with with_tiling(tiling.Config(32, 4, 8, 2, 4, cluster, keeps)):
            norm = norm_of((2, rows, 64), 8, EVERY_STEP, "silu", is_modulated=True)
            self.check_norm(norm.replace(adds=cluster < 8), offset=30)

    def test_a_block_with_more_groups_than_a_tile_has_rows(self):
        with with_tiling(tiling.Config(64, 4, 16, 2, 4)):
            self.check_norm(norm_of((1, 20, 64), 16))

    @parameterized.product(groups=[None, 4], is_centred=[False, True])
    def test_the_backward_pass_passes_the_first_use_check(self, groups, is_centred):
        """That draws any `mean`, which a norm that is not centred must ignore."""
        self.check_first_use(norm_of((2, 32, 16), groups, EVERY_STEP, is_centred=is_centred).replace(is_backward=True))

    def check_first_use(self, norm):
        problem = Problem(norm, (norm.dtype("x"),), Device.of(), interpret=not ON_GPU)
        plan = Plan.whole(problem, NORM, search.ranked(norm, Arch.of(problem.device))[0])
        self.assertEqual(profiler.check(plan, lambda _: None), (None, True))

    def test_a_flat_image_whose_first_rows_stand_out(self):
        """As padding makes them. Sums about their mean would lose the variance's digits."""
        norm, one_row = norm_of((1, 256, 128), 128, (), dtypes=("float32",) * 2), tiling.Config(128, 1, 128, 4, 1)
        x = np.zeros(norm.shape("x"), np.float32)
        x[0, 0] = 10 + random((128,), seed=0)
        self.enter_context(with_tiling(one_row))
        with jconv.options(algorithm=NORM, interpret=not ON_GPU, tuning="heuristic"):
            self.assert_close(normalise(norm, {"x": x}, options.current()), reference(norm, {"x": x})[0], "y")

    @parameterized.parameters(None, 2)
    def test_a_nan_stays_with_its_statistic(self, groups):
        norm = norm_of((2, 70, 24), groups, ())
        x = operands(norm)["x"]
        x[0, 69, 20] = np.nan
        y, grads, _ = with_gradients(norm, {"x": x})
        spoilt = np.zeros(x.shape, bool)
        spoilt[np.s_[0, :, 12:] if groups else np.s_[0, 69]] = True
        for result in y, grads["x"]:
            np.testing.assert_array_equal(np.isnan(result), spoilt)

    @unittest.skipUnless(ON_GPU, "needs a GPU")
    @parameterized.parameters(None, 32)
    def test_reruns_are_bit_equal(self, groups):
        norm = norm_of((32, 28, 28, 384), groups, EVERY_STEP, "silu")
        jax.tree.map(np.testing.assert_array_equal, *(with_gradients(norm, operands(norm)) for _ in range(2)))

    @unittest.skipUnless(ON_GPU, "needs a GPU")
    def test_more_images_than_a_grids_second_axis_holds(self):
        self.check_norm(norm_of((2**16 + 1, 4, 128), is_modulated=True))

    def test_a_width_that_no_tile_suits_is_refused(self):
        norm = norm_of((256, 1001))
        with self.assertRaisesRegex(jconv.UnsupportedError, "no tile suits 256 rows of 1001 channels"):
            with_gradients(norm, operands(norm))


class TilingTest(parameterized.TestCase):
    @parameterized.parameters(
        ((64, 16, 16, 512), (64, 4, 1), (64, 4, 1)),
        ((64, 32, 32, 256), (32, 4, 1), (32, 4, 2)),
        ((64, 64, 64, 128), (64, 4, 8), (32, 4, 8)),
        ((32, 64, 64, 384), (48, 2, 8), (48, 2, 8)),
        ((8, 256, 256, 128), (32, 4, 8), (16, 4, 8)),
    )
    def test_the_first_guess_for_groups_is_what_was_fastest_on_an_h100(self, shape, *fastest):
        norm = norm_of(shape, 32, activation="silu")
        firsts = (search.ranked(norm.replace(is_backward=each), Arch())[0] for each in (False, True))
        self.assertEqual(tuple((each.channels, each.vector, each.cluster) for each in firsts), fastest)

    @parameterized.parameters((32, 4, 8, 1), (72, 2, 4, 1), (24, 4, 4, 1), (48, 4, 4, 3))
    def test_a_config_that_does_not_suit_is_refused(self, *fields):
        with self.assertRaisesRegex(ValueError, "does not tile"):
            tiling.Tiling(norm_of((2, 70, 96), 8), tiling.Config(*fields, blocks=4), Arch())


@pytest.mark.every_jax
class LoweringTest(parameterized.TestCase):
    @parameterized.parameters(None, 32)
    def test_both_passes_lower_to_kernels(self, groups):
        norm = norm_of((4, 12, 12, 256), groups, EVERY_STEP, "silu")
        total = lambda arrays: normalise(norm, arrays, options.current()).sum()
        with jconv.options(algorithm=NORM, tuning="heuristic"):
            lowered = jax.jit(jax.value_and_grad(total)).trace(operands(norm)).lower(lowering_platforms=("cuda",))
        self.assertEqual(lowered.as_text().count("custom_call @mosaic_gpu"), 2)


if __name__ == "__main__":
    absltest.main()
