import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas

import jconv
import precision
from jconv.primitives import spec_of
from precision.policy import PRODUCTS
from tests.transforms.programs import WRAPPERS, normal, ops, relative_error, with_derivative


def depthwise(x, w):
    return lax.conv_general_dilated(x, w, (1,), "SAME", None, None, ("NWC", "WIO", "NWC"), x.shape[-1])


def layer(x, w):
    return jnp.tanh(depthwise(x, w)) + x


def mlp(x, w):
    return jax.nn.gelu(jax.nn.relu(x @ w + 1) @ w) @ w


def operands():
    return normal(0, 4, 16, 8), normal(1, 3, 1, 8) / 2


def matrices():
    return normal(0, 16, 8), normal(1, 8, 8) / 3


def product_dtypes(f, *args):
    """The dtype that each convolution and matrix product computes in."""
    dtype = lambda op: spec_of(op.params).compute_dtype if "options" in op.params else op.inputs[0].aval.dtype
    return [dtype(op).name for op in ops(f, *args, named=PRODUCTS)]


def exactly(f, *args):
    with jax.default_matmul_precision("highest"):
        return jax.jit(f)(*args)


class Case(parameterized.TestCase):
    def assert_in_half_and_close(self, fast, want, args, dtype="float16", rtol=2e-3):
        self.assertEqual(set(product_dtypes(fast, *args)), {dtype})
        got = jax.jit(fast)(*args)
        self.assertEqual(*(jax.tree.map(lambda leaf: leaf.dtype, tree) for tree in (got, want)))
        for got_leaf, want_leaf in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
            self.assertLess(relative_error(got_leaf, want_leaf), rtol)


class ReachTest(Case):
    @parameterized.parameters(*WRAPPERS)
    def test_a_convolution_and_its_gradients_run_in_half_inside(self, name):
        f = WRAPPERS[name](layer)
        want = exactly(with_derivative(name, f), *operands())
        for fast in with_derivative(name, precision.autocast(f)), precision.autocast(with_derivative(name, f)):
            self.assertEmpty(ops(fast, *operands(), named={"conv_general_dilated"}))
            self.assert_in_half_and_close(fast, want, operands())

    @parameterized.parameters(*WRAPPERS)
    def test_half_values_cross_into_and_out_of(self, name):
        inner = WRAPPERS[name](lambda h, w: jnp.maximum(h @ w + h, h / 2))
        f = lambda x, w: inner(x @ w, w) @ w
        want = exactly(with_derivative(name, f), *matrices())
        for fast in with_derivative(name, precision.autocast(f)), precision.autocast(with_derivative(name, f)):
            self.assert_in_half_and_close(fast, want, matrices(), rtol=4e-3)

    @parameterized.parameters(*sorted(set(WRAPPERS) - {"while"}))
    def test_may_stand_inside(self, name):
        fast = with_derivative(name, WRAPPERS[name](precision.autocast(mlp)))
        want = exactly(with_derivative(name, WRAPPERS[name](mlp)), *matrices())
        self.assert_in_half_and_close(fast, want, matrices(), rtol=1e-2)

    def test_outputs_keep_their_dtype(self):
        outputs = jax.eval_shape(precision.autocast(lambda x, w: (h := x @ w, h.T, h @ w, x)), *matrices())
        self.assertEqual([output.dtype for output in outputs], [jnp.float32] * 4)

    def test_deep_nesting(self):
        f = layer
        for name in "custom_vjp", "cond", "checkpoint", "scan", "shard_map":
            f = WRAPPERS[name](f)
        want = exactly(with_derivative("", f), *operands())
        self.assert_in_half_and_close(with_derivative("", precision.autocast(f)), want, operands())

    @parameterized.parameters(((0, None),), ((None, 0),))
    def test_inside_and_outside_vmap(self, axes):
        args = [jnp.stack([a, -a / 2]) if axis == 0 else a for a, axis in zip(operands(), axes)]
        mapped = lambda f: jax.vmap(with_derivative("", f), axes)
        for fast in mapped(precision.autocast(layer)), precision.autocast(mapped(layer)):
            self.assert_in_half_and_close(fast, exactly(mapped(layer), *args), args)

    def test_second_derivatives(self):
        penalty = lambda f: with_derivative("", lambda x, w: jax.grad(lambda x: f(x, w).sum())(x))
        want = exactly(penalty(layer), *operands())
        self.assert_in_half_and_close(penalty(precision.autocast(layer)), want, operands())

    def test_a_sharded_step_sums_its_gradients_over_the_devices(self):
        mesh = jax.sharding.Mesh(jax.devices()[:4], ("data",))

        @functools.partial(jax.shard_map, mesh=mesh, in_specs=(jax.P("data"), jax.P()), out_specs=jax.P())
        def f(x, w):
            return lax.pmean((layer(x, w) + w[0]).mean(0), "data")

        want = exactly(with_derivative("", f), *operands())
        for fast in with_derivative("", precision.autocast(f)), precision.autocast(with_derivative("", f)):
            self.assert_in_half_and_close(fast, want, operands())

    def test_explicit_mesh_axes(self):
        f = lambda x, w: jax.nn.gelu(x @ w + w[0]) @ w
        want = exactly(with_derivative("", f), *matrices())
        with jax.set_mesh(jax.make_mesh((min(4, jax.device_count()),), ("data",))):
            args = jax.device_put(matrices(), (jax.P("data"), jax.P()))
            self.assert_in_half_and_close(with_derivative("", precision.autocast(f)), want, args)

    def test_jconvs_own_convolutions_in_bfloat16(self):
        f = lambda x, w: jconv.conv(x, w, padding="SAME", groups=8)
        want, cast = exactly(with_derivative("", f), *operands()), precision.autocast(dtype=jnp.bfloat16)
        for fast in with_derivative("", cast(f)), cast(with_derivative("", f)):
            self.assert_in_half_and_close(fast, want, operands(), "bfloat16", rtol=1.6e-2)

    def test_exports_with_a_symbolic_batch(self):
        x, w = matrices()
        batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 8"), jnp.float32)
        exported = jax.export.export(jax.jit(jax.grad(precision.autocast(lambda *a: mlp(*a).sum()))))(batch, w)
        self.assertLess(relative_error(exported.call(x, w), exactly(jax.grad(lambda *a: mlp(*a).sum()), x, w)), 2e-3)

    def test_nested_in_itself_it_changes_nothing_more(self):
        once = precision.autocast(mlp)
        got, want = (jax.jit(with_derivative("", f))(*matrices()) for f in (precision.autocast(once), once))
        self.assertLess(relative_error(got, want), 1e-6)

    def test_an_inner_autocast_keeps_its_dtype_and_its_pins(self):
        inner = precision.autocast(lambda x, w: jax.named_call(jnp.dot, name="head")(x @ w, w), keeping("head"))
        outer = precision.autocast(lambda x, w: inner(x, w) @ w, dtype=jnp.bfloat16)
        self.assertEqual(product_dtypes(outer, *matrices()), ["float16", "float32", "bfloat16"])


def keeping(*pins):
    return precision.Policy(keep=pins)


class LeftAloneTest(Case):
    def test_callbacks_kernels_and_unknown_primitives_get_float32(self):
        seen = []

        def kernel(x_ref, y_ref):
            seen.append(x_ref.dtype)
            y_ref[...] = 2 * x_ref[...]

        def f(x, w):
            h = x @ w
            like = jax.ShapeDtypeStruct(h.shape, h.dtype)
            jax.debug.callback(lambda h: seen.append(h.dtype), h)
            h = jax.pure_callback(lambda h: seen.append(h.dtype) or h, like, h) @ w
            h = pallas.pallas_call(kernel, like, interpret=True)(h) @ w
            return jnp.fft.rfft(h).real @ w[:5]

        self.assert_in_half_and_close(precision.autocast(f), exactly(f, *matrices()), matrices())
        jax.effects_barrier()
        self.assertGreaterEqual(len(seen), 5)
        self.assertEqual(set(seen), {np.dtype(np.float32)})

    @parameterized.parameters("int32", "bfloat16", "complex64", "float64")
    def test_other_dtypes(self, dtype):
        with jax.enable_x64(dtype == "float64"):
            x, w = (np.asarray(10 * a).astype(jnp.dtype(dtype)) for a in matrices())
            fast = precision.autocast(lambda x, w: x @ w + x)
            self.assertEqual(product_dtypes(fast, x, w), [dtype])
            np.testing.assert_array_equal(fast(x, w), jax.jit(lambda x, w: x @ w + x)(x, w))

    def test_full_precision_holds_a_region_and_its_gradients(self):
        f = lambda x, w: precision.full_precision(WRAPPERS["scan"](jnp.dot))(x @ w, w)
        for fast in with_derivative("", precision.autocast(f)), precision.autocast(with_derivative("", f)):
            self.assertCountEqual(product_dtypes(fast, *matrices()), ["float16", "float32"] * 3)

    def test_an_empty_batch(self):
        x, w = matrices()
        np.testing.assert_array_equal(jax.grad(precision.autocast(lambda w: mlp(x[:0], w).sum()))(w), 0 * w)

    def test_bad_arguments(self):
        with self.assertRaisesRegex(ValueError, "float16 or bfloat16, but is 'float32'"):
            precision.autocast(mlp, dtype=jnp.float32)
        with self.assertRaisesRegex(TypeError, "did you mean to pass dtype="):
            precision.autocast(mlp, jnp.bfloat16)
        with self.assertRaisesRegex(TypeError, r"Policy.load\(path\)"):
            precision.autocast(mlp, "policy.json")
        with self.assertRaisesRegex(TypeError, "pass the function, not its result"):
            precision.autocast(jnp.ones(3))
        for dtype in jnp.bfloat16, np.float16, "float16":
            with self.assertRaisesRegex(TypeError, r"write autocast\(dtype="):
                precision.autocast(dtype)
        with self.assertRaisesRegex(TypeError, "not a context manager"), precision.autocast(dtype=jnp.float16):
            pass


class EconomyTest(Case):
    def test_a_chain_of_half_ops_is_cast_only_at_its_ends(self):
        def f(x, w):
            h = jax.nn.relu(x @ w).reshape(4, 4, 8).swapaxes(0, 1)
            h = jnp.concatenate([h, -h / 2]) @ w
            return (jnp.where(h > 0, h, 0) + h) @ w

        traced = ops(precision.autocast(f), *matrices())
        casts = [op for op in traced if op.name == "convert_element_type"]
        constants = {op.outputs[0] for op in traced if op.name == "broadcast_in_dim"}
        shapes = [op.outputs[0].aval.shape for op in casts if op.inputs[0] not in constants]
        self.assertEqual([shape for shape in shapes if shape not in ((), (8, 8))], [(16, 8), (8, 4, 8)])

    @parameterized.named_parameters(
        ("relu", jax.nn.relu),
        ("gelu", jax.nn.gelu),
        ("silu", jax.nn.silu),
        ("norm", jax.nn.standardize),
        ("softmax", jax.nn.softmax),
    )
    def test_the_activations_that_are_saved_are_half(self, between):
        f = precision.autocast(lambda x, w: between(x @ w + w[0]) @ w)
        x, w = normal(0, 64, 8), normal(1, 8, 8)
        saved = [leaf for leaf in jax.tree.leaves(jax.eval_shape(lambda: jax.vjp(f, x, w)[1])) if leaf.size >= x.size]
        self.assertNotIn(jnp.float32, [leaf.dtype for leaf in saved])
        self.assertLessEqual(len(saved), 4)


class ExplainTest(absltest.TestCase):
    def test_gives_each_ops_dtypes_and_reason(self):
        rows = precision.explain(lambda x, w: jnp.exp(abs(x @ w) * 2) + 1e-9, *matrices())
        self.assertEqual(
            [(row.op, row.compute_dtype.name, row.out_dtype.name, row.reason) for row in rows],
            [
                ("dot_general", "float16", "float16", "allow list"),
                ("abs", "float32", "float32", "leads to an output or a loop's carry"),
                ("mul", "float32", "float32", "downstream of a float32 op"),
                ("exp", "float32", "float32", "deny list"),
                ("add", "float32", "float32", "a constant is outside float16's range"),
            ],
        )
        self.assertEqual({row.source.rpartition(":")[0] for row in rows}, {__file__})

    def test_thousands_of_ops_print_as_a_summary_in_80_columns(self):
        def f(x, w):
            return functools.reduce(lambda h, _: mlp(h, w), range(200), x)

        rows = precision.explain(f, *(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in matrices()))
        lines = str(rows).splitlines()
        self.assertGreater(len(rows), 2000)
        self.assertLess(len(lines), 50)
        self.assertLessEqual(max(map(len, lines)), 80)
        self.assertIn("<table>", rows._repr_html_())


if __name__ == "__main__":
    absltest.main()
