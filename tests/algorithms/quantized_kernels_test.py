"""Quantized layers with their steps in a kernel, against the bits of XLA's steps. On a CPU they are interpreted."""

import contextlib
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jconv
from jconv import Quantized, compat, testing
from jconv.ir import tracing
from jconv.planning.plans import Plan
from jconv.planning.tuning import profiler
from jconv.reports import sites
from tests.algorithms.pallas_rows_test import needs_gpu
from tests.algorithms.pallas_windows_test import WINDOWS, random_layer, random_tilings
from tests.cases import ON_GPU, Case, depthwise, sample

ROWS = "pallas_rows"
SMALL = Case(x=(2, 5, 6, 16), taps=(3, 3), out=16, padding="SAME")


def integers(rng, shape, dtype="int8"):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def random_operands(case, seed, **fixed):
    """Those of `quantized_conv`, by name. Real values are about 1, and some results saturate."""
    rng = np.random.default_rng(seed)
    pick = lambda name, *choices: fixed.get(name, choices[rng.integers(len(choices))])
    rank, first = len(case.taps), bool(case.layout)
    inputs, dtype = case.x[-1] // case.groups, pick("dtype", "int8", "int8", "int8", "uint8")
    x = integers(rng, case.x, dtype)
    x, w_shape = (
        (np.moveaxis(x, -1, 1), (case.out, inputs, *case.taps)) if first else (x, (*case.taps, inputs, case.out))
    )
    scales = lambda usual: (usual * rng.uniform(0.5, 2, pick("scales", case.out, case.out, 1))).astype("float32")
    along = lambda vector: vector.reshape(-1, *(1,) * rank * first)
    zero_point = lambda dtype: int(pick("zero_point", np.iinfo(dtype).min, 0, integers(rng, (), dtype)))
    w_scale = scales(1 / 74 / math.sqrt(math.prod(case.taps) * inputs))
    found = {
        "x": Quantized(x, 1 / 74, zero_point(dtype)),
        "w": Quantized(integers(rng, w_shape), along(w_scale)[..., None] if first else w_scale),
        "bias": pick(
            "bias", None, *[rng.normal(size=case.out).astype("float32")] * 2, integers(rng, case.out, "int16")
        ),
        "activation": pick("activation", None, "relu", "relu", "relu6"),
    }
    shape = jax.eval_shape(functools.partial(jconv.conv, **case.keywords), x, found["w"].values.astype(dtype)).shape
    if (kind := pick("residual", None, "int8", "int8", "uint8", "float16", "float32")) in ("int8", "uint8"):
        found["residual"] = Quantized(integers(rng, shape, kind), along(scales(1 / 74)), zero_point(kind))
    elif kind:
        found["residual"] = rng.normal(size=shape).astype(kind)
        found["residual"].flat[:3] = [np.nan, np.inf, -np.inf][: math.prod(shape)]
    found["out_dtype"] = kind = pick("out_dtype", *["int8"] * 5, "uint8", "int4", "float16", "bfloat16", "float32")
    if "int" in kind:
        found |= {"out_scale": scales(1 / 40), "out_zero_point": zero_point(kind) if "8" in kind else 0}
    return found


def layer_of(case, operands, algorithm):
    """A function of the arrays, and those. Zero points of 0 stay known."""
    leaves, tree = jax.tree.flatten(operands)
    traced = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray | jax.Array) and np.any(leaf)}

    def layer(traced):
        given = tree.unflatten(traced.get(i, leaf) for i, leaf in enumerate(leaves))
        with jconv.options(interpret=not ON_GPU and algorithm in (WINDOWS, ROWS)):
            y = jconv.quantized_conv(**given, **case.keywords, algorithm=algorithm)
        return y.values if isinstance(y, Quantized) else y

    return layer, traced


def bits(array):
    array = np.asarray(array).astype("float32")
    return np.where(np.isnan(array), np.float32(np.nan), array).view("int32")


def primitives_of(f, *args):
    return str(jax.make_jaxpr(f)(*args))


@absltest.skipUnless(ON_GPU or compat.HAS_GPU_INTERPRETER, "JAX 0.10 cannot interpret kernels")
class BitsTest(parameterized.TestCase):
    def check(self, case, operands, kernel=WINDOWS):
        names = kernel, "shifts" if kernel == ROWS else "matmul"
        (ours, arrays), (exact, _) = (layer_of(case, operands, name) for name in names)
        self.assertIn("jconv_quantized", primitives_of(ours, arrays))
        self.assertNotIn("jconv_quantized", primitives_of(exact, arrays))
        got, want = jax.jit(ours)(arrays), jax.jit(exact)(arrays)
        self.assertEqual(got.dtype, want.dtype)
        np.testing.assert_array_equal(bits(got), bits(want))
        return np.asarray(got)

    @parameterized.parameters(sample(range(40), 40 if ON_GPU else 1))
    def test_random_layers(self, seed):
        case = random_layer(seed)
        with random_tilings(seed) if seed % 2 else contextlib.nullcontext():
            self.check(case, random_operands(case, seed))

    @parameterized.parameters(sample(range(16), 16 if ON_GPU else 1))
    def test_random_depthwise_layers(self, seed):
        rng = np.random.default_rng(seed)
        pick = lambda *choices: choices[rng.integers(len(choices))]
        size = [pick(7, 9, *(14, 28, 57) * ON_GPU) for _ in range(pick(1, 2, 2))]
        x, taps = (pick(2, 3, *(16, 33) * ON_GPU), *size, pick(32, 48, *(144, 256) * ON_GPU)), (pick(3, 5),) * len(size)
        case = depthwise(x, taps, stride=pick(1, 1, 2), padding=pick("SAME", "SAME", "VALID"), flip=pick(False, True))
        self.check(case, random_operands(case, seed, residual=pick(None, "int8")), ROWS)

    @pytest.mark.long
    def test_bare_depthwise_sums_are_exact(self):
        case = depthwise((2, 9, 9, 32), (5, 5), padding="SAME", dtype="int8")
        with jconv.options(interpret=not ON_GPU):
            got = jconv.conv(*case.operands(), **case.keywords, algorithm=ROWS)
        np.testing.assert_array_equal(got, testing.conv(*case.operands(), **case.keywords))

    def test_a_zero_point_with_padding_and_every_step(self):
        fixed = dict(dtype="int8", out_dtype="int8", residual="int8", activation="relu", zero_point=-127)
        self.check(SMALL, random_operands(SMALL, 0, **fixed, bias=np.linspace(-1, 1, 16, dtype="float32")))

    @needs_gpu
    @parameterized.parameters(
        (56, 64, 64, 3, 1, None), (56, 64, 256, 1, 1, "int8"), (56, 256, 512, 1, 2, None), (28, 256, 256, 3, 2, None)
    )
    def test_resnet_layers(self, side, inputs, out, taps, stride, residual):
        case = Case(x=(32, side, side, inputs), taps=(taps, taps), out=out, stride=stride, padding="SAME")
        fixed = dict(dtype="int8", out_dtype="int8", residual=residual, activation="relu", zero_point=-128)
        self.check(case, random_operands(case, 1, **fixed))

    @parameterized.parameters((None, 3), ("relu", -128))
    def test_quotients_at_and_beside_ties(self, activation, zero_point):
        """The residual is the real value. It lies within a few units in the last place of half a step."""
        case, rng = Case(x=(1, 64, 16), taps=(1,), out=1024 if ON_GPU else 32), np.random.default_rng(0)
        scale = np.exp2(rng.uniform(-40, 40, case.out)).astype("float32")
        scale[:2] = 1, np.nextafter(np.float32(2), np.float32(0))
        ties = (rng.integers(-140, 260, (1, 64, case.out)) + np.float32(0.5)).astype("float32") * scale
        real = (ties.view("int32") + rng.integers(-2, 3, ties.shape, "int32")).view("float32")
        x, w = Quantized(np.zeros(case.x, "int8"), 1.0), Quantized(np.ones((1, 16, case.out), "int8"), 1.0)
        steps = dict(residual=real, activation=activation, out_scale=scale, out_zero_point=zero_point)
        want = np.round((np.maximum(real, 0) if activation else real) / scale) + zero_point
        np.testing.assert_array_equal(self.check(case, dict(x=x, w=w, **steps)), want.clip(-128, 127))

    @pytest.mark.long
    def test_a_bias_that_takes_sums_past_int32(self):
        bias = np.resize(np.array([2**31 - 1, -(2**31), 2**31 - 30_000, 30_000 - 2**31, 7], "int32"), 16)
        self.check(SMALL, random_operands(SMALL, 2, bias=bias, out_dtype="float32", activation=None, residual=None))

    @pytest.mark.long
    def test_a_smooth_activation_follows_the_kernel(self):
        operands = random_operands(SMALL, 3, activation="silu", out_dtype="float32", residual="int8")
        (ours, arrays), (exact, _) = (layer_of(SMALL, operands, name) for name in (WINDOWS, "matmul"))
        testing.assert_close(jax.jit(ours)(arrays), jax.jit(exact)(arrays), 1e-6)


@absltest.skipUnless(ON_GPU or compat.HAS_GPU_INTERPRETER, "JAX 0.10 cannot interpret kernels")
class TransformsTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        fixed = dict(dtype="int8", out_dtype="float32", residual="float32", activation="relu", zero_point=5)
        self.operands = random_operands(SMALL, 0, **fixed, bias=np.linspace(-1, 1, 16, dtype="float32"))
        self.x, self.residual = self.operands.pop("x"), np.nan_to_num(self.operands.pop("residual"), posinf=0, neginf=0)
        self.ours, self.exact = (functools.partial(self.layer, name) for name in (WINDOWS, "matmul"))

    def layer(self, algorithm, values, residual):
        with jconv.options(interpret=not ON_GPU and algorithm == WINDOWS):
            x = Quantized(values, *self.x[1:])
            return jconv.quantized_conv(x, **self.operands, residual=residual, padding="SAME", algorithm=algorithm)

    @parameterized.named_parameters(
        ("vmap", lambda f: lambda x, r: jax.vmap(f, (0, None))(jnp.stack([x, ~x]), r)),
        ("grad", lambda f: jax.grad(lambda x, r: f(x, r).sum(), 1)),
        ("to_lax", jconv.to_lax),
        ("freeze", lambda f: lambda *args: jconv.freeze(f, *args)(*args)),
        ("grad_of_frozen", lambda f: lambda x, r: jax.grad(lambda r, f=jconv.freeze(f, x, r): f(x, r).sum())(r)),  # noqa: B008
    )
    @pytest.mark.long
    def test_it_gives_the_same_bits_under(self, transform):
        got, want = (transform(f)(self.x.values, self.residual) for f in (self.ours, self.exact))
        np.testing.assert_array_equal(bits(got), bits(want))

    @parameterized.parameters((WINDOWS, SMALL), (ROWS, depthwise((2, 9, 9, 32), (3, 3), padding="SAME")))
    @pytest.mark.long
    def test_a_frozen_layer_launches_only_its_kernel(self, kernel, case):
        fixed = dict(dtype="int8", out_dtype="int8", residual=None, zero_point=-128, scales=1)
        operands = random_operands(case, 0, **fixed, bias=np.arange(case.out, dtype="int32"))
        x = operands.pop("x")
        conv = functools.partial(jconv.quantized_conv, **operands, **case.keywords)
        layer = lambda name, values: conv(Quantized(values, *x[1:]), algorithm=name).values
        with jconv.options(interpret=not ON_GPU):
            frozen = jconv.freeze(functools.partial(layer, kernel), x.values)
        choice = next(op for op in tracing.trace(frozen, [x.values]).program.walk() if op.name == "cond")
        launched = {op.name for op in choice.bodies[0].program.ops if op.outputs[0].aval.size < x.values.size}
        self.assertEmpty(launched)
        np.testing.assert_array_equal(frozen(x.values), layer("matmul", x.values))

    def test_explain_lists_the_steps(self):
        (site,) = sites.of_call(self.ours, (self.x.values, self.residual))[1]
        self.assertEqual(site.request.problem.work.steps, ["conv", "scale", "bias", "residual", "relu"])
        self.assertIn(WINDOWS, str(jconv.explain(self.ours, self.x.values, self.residual)))

    @pytest.mark.long
    def test_tuning_finds_that_the_kernel_agrees_with_the_reference(self):
        layer, arrays = layer_of(SMALL, random_operands(SMALL, 0, out_dtype="int8", residual="int8"), WINDOWS)
        (site,) = sites.of_call(layer, [arrays])[1]
        config = jconv.algorithms.load(WINDOWS).configs(site.request.problem)[0]
        self.assertIsNone(profiler.check(Plan.whole(site.request.problem, WINDOWS, config), lambda _: None)[0])


class WithoutTheKernelTest(parameterized.TestCase):
    @parameterized.parameters(sample(range(40), 3))
    def test_a_layer_that_was_traced_for_hopper_has_the_same_bits_in_lax(self, seed):
        case = random_layer(seed)
        operands = random_operands(case, seed)
        (ours, arrays), (exact, _) = (layer_of(case, operands, name) for name in (None, "matmul"))
        with jconv.options(target="sm_90"):
            self.assertIn("jconv_quantized", primitives_of(ours, arrays))
            program = jax.make_jaxpr(jconv.to_lax(ours))(arrays)
        with jax.default_device(jax.devices("cpu")[0]):
            (got,) = jax.jit(jax.extend.core.jaxpr_as_fun(program))(*jax.tree.leaves(arrays))
        np.testing.assert_array_equal(bits(got), bits(jax.jit(exact)(arrays)))

    @pytest.mark.every_jax
    def test_an_export_for_hopper_is_one_kernel(self):
        fixed = dict(dtype="int8", out_dtype="int8", residual="int8", zero_point=-128)
        layer, arrays = layer_of(SMALL, random_operands(SMALL, 0, **fixed, bias=np.ones(16, "float32")), None)
        unchecked = [jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]
        with jconv.options(target="sm_90", interpret=False):
            exported = jax.export.export(jax.jit(layer), platforms=["cuda"], disabled_checks=unchecked)(arrays)
        self.assertEqual(exported.mlir_module().count("custom_call @mosaic_gpu"), 1)


if __name__ == "__main__":
    absltest.main()
