"""Activations that the user writes, in the kernels: run on a GPU, interpreted elsewhere. The judge is the function."""

import functools
import pickle
import subprocess
import sys
import tempfile
import unittest

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax, nn
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jconv
import precision
from jconv import compat, formulas
from jconv.algorithms.mosaic import activations
from jconv.ir import elementwise
from tests.algorithms.pallas_rows_fused_test import RTOL, recording_fused_kernels
from tests.cases import LONG, ON_GPU, ConvTestCase, random
from tests.transforms.fusions import C, FusionTestCase, conv, fused, operands, straight_through, unpacked, walk


def with_slope(f, slope):
    f = jax.custom_jvp(f)
    f.defjvps(lambda dx, y, x: dx * slope(x, y))
    return f


def with_vjp(x):
    f = jax.custom_vjp(jnp.tanh)
    f.defvjp(lambda x: (jnp.tanh(x), None), lambda _, grad: (2 * grad,))
    return f(x)


two_results = jax.custom_jvp(lambda x: (jnp.tanh(x), x))
two_results.defjvp(lambda primals, tangents: (two_results(*primals), (*tangents, *tangents)))

STOCK = ["leaky_relu", "elu", "celu", "selu", "mish", "softplus", "log_sigmoid", "tanh", "hard_tanh", "hard_sigmoid"]
STOCK += ["soft_sign", "squareplus"] * (jax.__version_info__ < (0, 12))  # Later, their rules have several results.
# Far below zero, `squareplus` is the difference of two large terms, which a GPU does not give to its last digits.
FUNCTIONS = {name: getattr(nn, name) for name in STOCK if not (ON_GPU and name == "squareplus")} | {
    "maximum": lambda x: jnp.maximum(x, 0),
    "clip": lambda x: jnp.clip(x, -1, 6),
    "clamp": lambda x: lax.clamp(x.dtype.type(-1), x, x.dtype.type(3)),
    "squared relu": lambda x: nn.relu(x) ** 2,
    "quick gelu": lambda x: x * nn.sigmoid(1.702 * x),
    "erf": lambda x: x * (2 + lax.erf(x)),
    "erfc": lambda x: 2 * nn.gelu(x, approximate=False),
    "signed log": lambda x: jnp.sign(x) * jnp.log1p(jnp.abs(x)),
    "log": lambda x: jnp.log(x + 3),
    "powers": lambda x: (x + 1) ** -3 + (jnp.abs(x) + 2) ** 0.3 + jnp.exp2(-jnp.square(x)) * lax.rsqrt(x + 6),
    "a root": lambda x: jnp.sqrt(jnp.abs(x) + 4),
    "a pole": lambda x: 1 / -(x - 1),
    "logic": lambda x: x * (((x > 1) | ~(x >= -1)) ^ ((x != 3) & (x <= 0.5) & jnp.isfinite(x))),
    "straight through": straight_through,
    "stopped": lambda x: x + lax.stop_gradient(jnp.sign(x) - x),
    "a slope from its own result": with_slope(lambda x: 2 * jnp.tanh(x), lambda x, y: 4 - y),
}
REFUSED = {
    "no kernel computes its sin": lambda x: x + jnp.sin(x),
    "no kernel computes its round": lambda x: x + lax.stop_gradient(jnp.round(x) - x),
    "no kernel computes its custom_vjp": with_vjp,
    "no kernel computes its cos": with_slope(jnp.tanh, lambda x, y: jnp.cos(x)),
    "rounds to bfloat16": lambda x: jnp.tanh(jnp.tanh(x).astype(jnp.bfloat16).astype(x.dtype)),
    "slope at zero is not finite": lambda x: jnp.sqrt(jnp.abs(x)),
    "not finite in float16": lambda x: jnp.exp(x + 12),
    "passes no gradient back": jnp.sign,
    "more than 64 ops": lambda x: functools.reduce(lambda x, _: nn.mish(x), range(8), x),
}
NOT_OF_ONE_NUMBER = {
    "no kernel computes its": nn.softmax,
    "of several results": lambda x: two_results(x)[0],
    "reads a second array": lambda x: jnp.where(x > 0, x, x * jnp.asarray(random(x.shape))),
}

KINKS = [0, 0.5, -1, 1, -3, 3, 6, -6]
ENDS = [np.nan, np.inf, -np.inf]
SIZES = np.exp2(np.linspace(-12, 4, 250).round(2))
# Half precision holds them all, so a layer that copies its input keeps them as they are.
POINTS = np.concatenate([KINKS, ENDS, [0], SIZES, -SIZES]).astype(jnp.bfloat16).astype(np.float32)


def formula_of(f):
    return elementwise.of_callable(f, (4,))


def value_and_slope(f, x):
    y, pull_back = jax.vjp(f, x)
    return y, *pull_back(jnp.ones_like(y))


@functools.cache
def exactly(name):
    with jax.enable_x64():
        return jax.device_get(jax.jit(value_and_slope, static_argnums=0)(FUNCTIONS[name], np.float64(POINTS)))


def assert_at_points(got, want, rtol):
    """A slope is a sum of terms that may cancel, as is a value that crosses zero elsewhere than at zero."""
    np.testing.assert_allclose(np.float64(got[0]), want[0], rtol, atol=2e-7, err_msg="value")
    np.testing.assert_allclose(np.float64(got[1]), want[1], rtol, atol=4e-6, err_msg="slope")


class FormulaTest(parameterized.TestCase):
    @parameterized.parameters(*FUNCTIONS)
    def test_the_kernels_form_has_the_value_and_the_slope(self, name):
        activation = activations.of(formula_of(FUNCTIONS[name]), np.dtype("float32"))
        got = jax.jit(lambda x: (activation.apply(x), activation.pull_back(x, jnp.ones_like(x))))(POINTS)
        assert_at_points(got, exactly(name), 4e-6)

    @parameterized.parameters(jnp.tanh, jnp.expm1, jnp.log1p)
    def test_a_small_result_keeps_its_digits(self, f):
        x = np.float32(np.geomspace(1e-30, 0.9, 2000) * [[1], [-1]])
        got = jax.jit(activations.of(formula_of(f), np.dtype("float32")).apply)(x)
        np.testing.assert_allclose(got, getattr(np, f.__name__)(np.float64(x)), 1e-6)

    @parameterized.parameters("mish", "elu", "squared relu", "stopped", "a slope from its own result")
    def test_derivatives_of_higher_orders(self, name):
        def orders(f):
            third = jax.grad(second := jax.jacfwd(jax.grad(f)))
            return jax.jit(jax.vmap(lambda x: (second(x), third(x))))(POINTS)

        np.testing.assert_allclose(orders(formula_of(FUNCTIONS[name])), orders(FUNCTIONS[name]), 1e-5, 1e-5)

    def test_every_op_is_among_the_functions(self):
        parts = [part for f in FUNCTIONS.values() for part in elementwise.in_kernel(formula_of(f).function)]
        only_in_some_versions = {"log2", "one_minus_square"}
        self.assertContainsSubset(
            formulas.IN_LAX.keys() - only_in_some_versions, [op for p in parts for op, _ in p.lines]
        )

    def test_it_is_told_by_what_it_computes(self):
        leaky = lambda slope: formula_of(lambda x: nn.leaky_relu(x, slope))
        self.assertLen({leaky(0.1), leaky(0.1), leaky(0.2)}, 2)
        self.assertLen({formula_of(with_slope(jnp.tanh, lambda x, y, k=k: k * y)) for k in (2, 2, 3)}, 2)
        self.assertEqual(formula_of(lambda x: nn.relu(x)), "relu")
        for name in STOCK:
            self.assertEqual(formula_of(getattr(nn, name)).label, name)

    def test_it_is_the_same_in_another_process(self):
        code = "import jax, pickle, sys; from jconv.ir import elementwise as e\n"
        code += "sys.stdout.buffer.write(pickle.dumps(e.of_callable(jax.nn.mish, (2, 3))))"
        there = pickle.loads(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)
        self.assertEqual((type(there), there), (formulas.Formula, formula_of(nn.mish)))


LAYERS = {
    "pallas_rows": dict(w=(3, 3, 1, 16), groups=16, padding=1),
    "pallas_pointwise": dict(w=(1, 1, 16, 24), groups=1, padding=0),
}
_INTERPRETED = list(LAYERS)[0 if ON_GPU or LONG else -1 :]  # The first takes the interpreter five times as long.


def layer(algorithm, before, after, by=None):
    """In the kernel, or `by` another algorithm with the steps written out."""
    keywords = {name: LAYERS[algorithm][name] for name in ("groups", "padding")}
    if by:
        return lambda x, w, s, b: after(jconv.conv(before(x * s + b), w, **keywords, algorithm=by, precision="highest"))
    steps = dict(input_activation=before, activation=after, algorithm=algorithm)
    return lambda x, w, s, b: jconv.fused_conv(x, w, input_scale=s, input_bias=b, **steps, **keywords)


def arrays_of(algorithm, dtype="float16"):
    w = random(LAYERS[algorithm]["w"], seed=1) / 4
    return random((2, 5, 7, 16), dtype), w.astype(dtype), 1 + random((16,), seed=2) / 4, random((16,), seed=3)


def with_gradients(f):
    def run(*arrays):
        y, pull_back = jax.vjp(f, *arrays)
        return y, *pull_back(jnp.asarray(1 + random(y.shape, "float16", 4), y.dtype))

    return jax.jit(run)


@unittest.skipUnless(ON_GPU or compat.HAS_GPU_INTERPRETER, "interpreting kernels needs JAX 0.11")
class KernelTest(ConvTestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jconv.options(interpret=not ON_GPU))
        self.taken = self.enter_context(recording_fused_kernels())

    def check(self, algorithm, before, after, arrays):
        got = with_gradients(layer(algorithm, before, after))(*arrays)
        self.assertLen(self.taken, 2)
        want = with_gradients(layer(algorithm, before, after, by="xla"))(*map(np.float32, arrays))
        for name, a, b in zip(("y", "dx", "dw", "dscale", "dbias"), got, want):
            self.assert_close(a, b, name, RTOL["float16"])

    @parameterized.parameters(list(FUNCTIONS) if ON_GPU else ["logic"])
    def test_a_layer_that_copies_gives_the_function(self, name):
        """Only a card shows what its own approximations and comparisons do."""
        keywords = dict(groups=32, algorithm="pallas_rows", input_activation=FUNCTIONS[name])
        f = lambda x: jconv.fused_conv(x.reshape(1, -1, 32), jnp.ones((1, 1, 32)), **keywords).ravel()
        assert_at_points(jax.jit(functools.partial(value_and_slope, f))(POINTS), exactly(name), 4e-6)
        self.assertLen(self.taken, 2)

    @parameterized.product(algorithm=_INTERPRETED, name=STOCK if ON_GPU else ["leaky_relu"])
    def test_at_both_ends_of_a_layer(self, algorithm, name):
        self.check(algorithm, getattr(nn, name), nn.mish, arrays_of(algorithm))

    @parameterized.parameters(_INTERPRETED)
    def test_what_it_makes_of_the_zeros_beyond_an_edge_stays_out(self, algorithm):
        x, w, s, b = arrays_of(algorithm)
        self.check(algorithm, lambda x: jnp.sqrt(x + 1), nn.elu, (np.abs(x) + 20, w, np.abs(s), b - 4))


def by_hand(before, after):
    keywords = dict(input_activation=before, activation=after, groups=C, padding=1, precision="highest")
    return unpacked(lambda x, w, s, b: jconv.fused_conv(x, w, b, input_scale=s, **keywords))


def written_out(before, after):
    return unpacked(lambda x, w, s, b: after(conv(before(x * s.astype(x.dtype)), w) + b.astype(x.dtype)))


class FindingTest(FusionTestCase):
    @parameterized.parameters(*FUNCTIONS)
    def test_the_pass_finds_what_fused_conv_is_given(self, name):
        f = FUNCTIONS[name]
        for model in jconv.accelerate(written_out(f, f)), by_hand(f, f):
            (work,) = (op.params["work"] for op in walk(model, operands()) if op.name == "jconv_fused")
            self.assertEqual((work.input_activation, work.activation), (formula_of(f),) * 2)

    @parameterized.parameters(
        (jconv.accelerate, "float32", 2e-5), (jconv.accelerate, "float16", 4e-3), (precision.autocast, "float32", 4e-3)
    )
    def test_a_model_keeps_its_results(self, wrap, dtype, rtol):
        arrays, into = jax.tree.map(lambda a: a.astype(dtype), operands()), "input_scale mish conv bias elu"
        for model in written_out, by_hand:
            f = lambda a, model=model: conv(model(nn.mish, nn.elu)(a | {"x": conv(a["x"], a["v"])}), a["v"])
            self.assert_fuses(f, arrays, into=into, wrap=wrap, rtol=rtol)

    def test_second_derivatives_of_a_layer(self):
        steps, arrays = (FUNCTIONS["a slope from its own result"], nn.mish), operands()
        slopes = lambda f: lambda arrays: jax.grad(lambda arrays: f(arrays).sum())(arrays)["x"]
        self.assert_agree(slopes(by_hand(*steps)), slopes(written_out(*steps)), arrays)

    @parameterized.parameters(*REFUSED, *NOT_OF_ONE_NUMBER)
    def test_what_no_kernel_takes_runs_unfused_with_a_reason(self, reason):
        f = (REFUSED | NOT_OF_ONE_NUMBER)[reason]
        for model in by_hand(f, f), *[jconv.accelerate(written_out(f, f))] * (reason in REFUSED):
            self.assertEqual(fused(model, operands()), [])
            misses = [miss for miss in jconv.explain(model, operands()).misses if miss.pattern == "activation"]
            self.assertEqual([reason in miss.reason for miss in misses], [True, True])
            self.assertIn("traced_activations_test.py", misses[0].source)

    def test_a_slope_that_is_learnt_has_its_gradient(self):
        def prelu(model):
            return lambda a: model(*[lambda x: nn.leaky_relu(x, a["slope"])] * 2)(a)

        arrays = operands() | {"slope": np.float32(0.3)}
        for fast in prelu(by_hand), jconv.accelerate(prelu(written_out)):
            self.assert_agree(fast, prelu(written_out), arrays)

    def test_an_intermediate_with_another_user_stays(self):
        f = unpacked(lambda x, w: (conv(x * jnp.tanh(a := nn.softplus(x)), w), a))
        self.assert_fuses(f, operands(), into=[])

    @parameterized.parameters(AxisType.Explicit, AxisType.Auto, AxisType.Manual)
    def test_under_a_mesh(self, kind):
        f, arrays, is_manual = written_out(nn.mish, nn.leaky_relu), operands(), kind == AxisType.Manual
        specs = dict.fromkeys(arrays, P()) | {"x": P("data")}
        kinds = (AxisType.Explicit if is_manual else kind,)
        with jax.set_mesh(jax.make_mesh((2,), ("data",), kinds, devices=jax.devices("cpu")[:2])):
            arrays = jax.device_put(arrays, specs)
            fast = jconv.accelerate(jax.shard_map(f, in_specs=(specs,), out_specs=P("data")) if is_manual else f)
            self.assertEqual(fused(fast, arrays), ["input_scale mish conv bias leaky_relu"])
            got = jax.jit(jax.grad(lambda arrays: fast(arrays).sum()))(arrays)
        want = jax.jit(jax.grad(lambda arrays: f(arrays).sum()))(operands())
        jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), got, want)


class LoweringTest(parameterized.TestCase):
    @parameterized.parameters(*LAYERS)
    def test_an_export_has_each_op_in_its_kernels(self, algorithm):
        names = "selu", "erfc", "signed log", "powers", "logic"
        total = lambda *names: lambda x: sum(FUNCTIONS[name](x) for name in names)
        f = layer(algorithm, total(*names), total("mish", "erf", "clamp", "log", "a root", "stopped"))
        with jconv.options(target="sm_90"), recording_fused_kernels() as taken:
            exported = jax.export.export(with_gradients(f), platforms=["cuda"])(*arrays_of(algorithm))
        self.assertIn("mosaic_gpu", exported.mlir_module())
        self.assertLen(taken, 2)

    def test_a_stored_kernel_serves_only_its_own_function(self):
        def kernel(slope):
            f = layer("pallas_rows", lambda x: nn.leaky_relu(x, slope), None)
            return jax.jit(f).trace(*arrays_of("pallas_rows")).lower(lowering_platforms=("cuda",)).as_text()

        self.addCleanup(jax.config.update, "jax_compilation_cache_dir", jax.config.jax_compilation_cache_dir)
        jax.config.update("jax_compilation_cache_dir", self.enter_context(tempfile.TemporaryDirectory()))
        first, other, again = map(kernel, (0.25, 0.5, 0.25))
        self.assertEqual((again == first, other == first), (True, False))


if __name__ == "__main__":
    absltest.main()
