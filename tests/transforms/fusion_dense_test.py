"""Residual joins, gates and `Dense` layers, as for an H100. On any other machine the work runs as its reference."""

import functools
import math
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from absl.testing import absltest, parameterized
from jax import lax
from jax.nn import relu, sigmoid, silu
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jconv
import precision
from benchmarks import models
from jconv import compat
from jconv.testing import assert_close
from tests.cases import ON_GPU, sample
from tests.libraries import import_nnx
from tests.transforms.fusions import C, FusionTestCase, at_any_size, conv, fused, operands, under_a_mesh, unpacked, walk
from tests.transforms.programs import normal

JOIN = "input_scale input_bias input_residual relu conv"
MLP = "input_bias silu conv bias gain residual"
GATE = "silu input_factor conv"


def arrays_of(dtype=jnp.float32, batch=2):
    arrays = operands(batch) | {"m": normal(6, C, C) / 3, "n": normal(7, C, C) / 3, "t": normal(8, 2, C, 5, 6)}
    return jax.tree.map(lambda array: array.astype(dtype), arrays)


def join(x, r, v, s, b):
    h = relu(conv(x, v) * s + b + r)
    return conv(h, v), h


def mlp(x, m, n, s, b):
    return x + s * (silu(x @ m + b) @ n + b)


def gate(x, m, n):
    return (silu(x @ m) * (x @ n)) @ m


def excite(h):
    return h * sigmoid(h.mean((1, 2), keepdims=True))


def everything(x, r, v, m, n, s, b):
    """Under `autocast`, what leads to an output stays in float32, so a layer comes last."""
    h = silu(conv(x, v) * s + b + conv(r, v))
    return conv(excite(silu(conv(gate(mlp(conv(h, v), m, n, s, b), m, n) / 8 + h, v) * s + b)), v)


PATTERNS = {
    "a join that the next shortcut reads": (join, JOIN),
    "a join with no other reader": (lambda x, r, v, s, b: join(x, r, v, s, b)[0], JOIN),
    "a join with the shortcut first": (lambda x, r, v, s, b: conv(relu(r + (conv(x, v) * s + b)), v), JOIN),
    "a join with a projection": (
        lambda x, r, v, s, b: conv(relu((conv(x, v) - b) * s + b + ((conv(r, v) - s) * b + s)), v),
        JOIN,
    ),
    "a join whose reader comes first": (
        lambda x, r, v: ((h := relu(x + r)).max(), conv(h, v)),
        "input_residual relu conv",
    ),
    "a join that two layers read": (lambda x, r, v, m: (conv(h := relu(x + r), v), h @ m), "input_residual relu conv"),
    "a join that the layer adds again": (lambda x, r, v: conv(h := relu(x + r), v) + h, "input_residual relu conv"),
    "a join that the filter needs": (lambda x, r, v: conv(h := relu(x + r), v * h.mean()), []),
    "a join whose sum has another user": (lambda x, r, v: (conv(relu(a := x + r), v), a), "relu conv"),
    "a join before a depthwise layer": (lambda x, r, w: conv(relu(x + r), w), []),
    "a join with a computed shortcut": (lambda x, r, v: conv(relu(x + jnp.cumsum(r, axis=1)), v), []),
    "a join that the layer before takes": (
        lambda x, r, v, b: conv(relu(conv(x, v) + b + r), v),
        "conv bias residual relu",
    ),
    "a scale after a sum": (lambda x, r, v, s: conv((x + r) * s, v), []),
    "a sum of three": (lambda x, r, v: conv(relu(x + r + x[::-1]), v), []),
    "a difference": (lambda x, r, v: conv(relu(x - r), v), []),
    "an MLP": (mlp, MLP),
    "a gain that is a number": (lambda x, m, b: x + 0.5 * (x @ m + b), "conv bias gain residual"),
    "a gain after the residual": (lambda x, r, m, s: (x @ m + r) * s, []),
    "a bias after the gain": (lambda x, m, s, b: (x @ m) * s + b, []),
    "a gain for each row": (lambda x, m, s: (x @ m) * s[:6, None], []),
    "a bare product": (lambda x, m: x @ m, []),
    "a product and its bias": (lambda x, m, b: (x @ m + b) @ m + b, []),
    "a matrix of rows": (lambda x, m: relu(x.reshape(-1, C)) @ m, "relu conv"),
    "six axes": (lambda x, m: relu(x.reshape(2, 5, 1, 2, 3, C)) @ m, "relu conv"),
    "transposed weights": (lambda x, m: jnp.einsum("nhwi,oi->nhwo", relu(x), m), "relu conv"),
    "weights on the left": (
        lambda x, m, b: jax.vmap(lambda x: silu(m @ relu(x) + b))(x.reshape(-1, C)),
        "relu conv bias silu",
    ),
    "channels in the middle": (lambda t, m: jnp.einsum("nihw,io->nohw", relu(t), m), "relu conv"),
    "heads": (
        lambda x, r, m: jnp.einsum("nhwab,abo->nhwo", x.reshape(2, 5, 6, 2, 4), m.reshape(2, 4, C)) + r,
        "conv residual",
    ),
    "a matrix for each image": (lambda x, m, n: jnp.einsum("nhwi,nio->nhwo", relu(x), jnp.stack([m, n])), []),
    "a product with itself": (lambda m: relu(m @ m), []),
    "a product in a loop": (lambda x, m: lax.fori_loop(0, 2, lambda _, x: relu(x) @ m + x, x), "relu conv residual"),
    "a gate": (gate, GATE),
    "a gate, the other way round": (lambda x, m, n: ((x @ n) * silu(x @ m)) @ m, GATE),
    "a gate with biases": (
        lambda x, m, n, b: (sigmoid(x @ m + b) * (x @ n + b)) @ m,
        "input_bias sigmoid input_factor conv",
    ),
    "a gate of two halves": (lambda x, m, n: jax.nn.glu(x @ jnp.hstack([m, n])) @ m, []),
    "an activation after a gate": (lambda x, r, m: relu(x * r) @ m, []),
    "a square": (lambda x, m: (x * x) @ m, "elementwise conv"),
    "a gated output": (lambda x, r, m: (x @ m) * r, []),
    "an excitation": (lambda x, v: conv(excite(x), v), "excitation conv"),
    "an excitation after a norm": (
        lambda x, m, s, b: excite(silu((x - b) * s + b)) @ m,
        "input_scale input_bias silu excitation conv",
    ),
    "an excitation, channels first": (
        lambda t, m: jnp.einsum("nihw,io->nohw", t.max((2, 3), keepdims=True) * t, m),
        "excitation conv",
    ),
    "an excitation of a sum": (lambda x, r, v: conv(relu(x + r) * r[:, :1, :1], v), []),
    "an excitation that is read again": (lambda x, v: (conv(h := excite(x), v), h), []),
    "an activation after an excitation": (lambda x, v: conv(relu(excite(x)), v), []),
    "a gate for each row": (lambda x, r, v: conv(x * r[:, :, :1], v), []),
}


class DenseTestCase(FusionTestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jconv.options(target="sm_90"))
        self.enter_context(at_any_size())

    def assert_fuses_in_half(self, f, arrays, into):
        """Cast by hand, against the same function of the same numbers in float32."""
        cast = lambda tree, dtype: jax.tree.map(lambda array: array.astype(dtype), tree)
        fast = lambda arrays: cast(jconv.accelerate(f)(cast(arrays, jnp.float16)), jnp.float32)
        self.assertEqual(fused(fast, arrays), [into] if isinstance(into, str) else into)
        if into:
            self.assert_agree(fast, f, cast(cast(arrays, jnp.float16), jnp.float32), rtol=3e-3)


class PatternTest(DenseTestCase):
    @parameterized.parameters(*PATTERNS)
    def test_pattern(self, name):
        f, into = PATTERNS[name]
        self.assert_fuses_in_half(unpacked(f), arrays_of(), into)

    @parameterized.parameters(
        ("a join before a depthwise layer", "prologue", "its input is a sum of two arrays"),
        ("a join with a computed shortcut", "prologue", "XLA fuses"),
        ("a join that the filter needs", "prologue", "must wait"),
        ("a join that the layer before takes", "prologue", "cost less in the layer before"),
        ("a scale after a sum", "prologue", "not in a kernel's order"),
        ("a gain after the residual", "epilogue", "gain is ahead of the residual"),
        ("a bias after the gain", "epilogue", "one bias"),
        ("a product and its bias", "epilogue", "adds a bias for nothing"),
        ("a gate of two halves", "prologue", "XLA fuses"),
        ("a gated output", "epilogue", "cannot multiply its output by an array"),
    )
    def test_explain_gives_the_reason_for_a_miss(self, name, pattern, reason):
        misses = jconv.explain(jconv.accelerate(unpacked(PATTERNS[name][0])), arrays_of(jnp.float16)).misses
        self.assertIn(reason, " ".join(miss.reason for miss in misses if miss.pattern == pattern))

    def test_a_product_with_no_steps_is_no_miss(self):
        self.assertEmpty(jconv.explain(jconv.accelerate(unpacked(lambda x, m: x @ m)), arrays_of(jnp.float16)).misses)

    @parameterized.parameters(("sm_80", jnp.float16), ("sm_90", jnp.float32))
    def test_products_that_no_kernel_takes_stay_as_they_were(self, target, dtype):
        f, arrays = unpacked(mlp), arrays_of(dtype)
        with jconv.options(target=target):
            self.assertEqual(*([op.name for op in walk(g, arrays)] for g in (jconv.accelerate(f), f)))

    @parameterized.parameters(("NHWC", "HWIO", "NHWC"), ("NCHW", "HWIO", "NCHW"))
    def test_a_filters_gradient_that_fits_float16_only_with_its_gain(self, *layout):
        def f(a):
            y = lax.conv_general_dilated(a["x"], a["v"], (1, 1), "SAME", None, None, layout, precision="highest")
            return y * (a["s"] if layout[0] == "NHWC" else a["s"][:, None, None]) + a["x"]

        arrays = dict(x=abs(normal(0, C, C, C, C)), v=normal(1, 1, 1, C, C) / 100, s=jnp.full(C, 0.01))
        half = jax.tree.map(jnp.float16, arrays)
        self.assertEqual(fused(jconv.accelerate(f), half), ["conv gain residual"])
        grads = lambda f, a: jax.jit(jax.grad(lambda a: 256 * f(a).astype("float32").sum()))(a)
        got, want = grads(jconv.accelerate(f), half), grads(f, jax.tree.map(jnp.float32, half))
        for name in arrays:
            assert_close(got[name], want[name], 2e-3, name)

    def test_an_excitation_under_a_symbolic_vmap_exports_its_gradient(self):
        fast, v = jconv.accelerate(lambda x, v: conv(excite(x), v)), arrays_of(jnp.float16)["v"]
        grad = jax.jit(jax.grad(lambda x: jax.vmap(fast, (0, None))(x, v).astype("float32").sum()))
        x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"n, 2, 5, 6, {C}"), "float16")
        self.assertEqual(jax.export.export(grad, platforms=["cuda"])(x).out_avals[0].shape, x.shape)

    def test_a_join_is_written_once(self):
        large = [
            op.name
            for op in walk(jconv.accelerate(unpacked(join)), arrays_of(jnp.float16))
            if op.outputs[0].aval.size > C * C
        ]
        self.assertEqual(large, ["jconv_forward", "jconv_fused"])

    def test_a_join_that_is_read_in_float32_is_not_rounded(self):
        f = unpacked(lambda x, r, v, b: (conv(h := relu((conv(x, v) - b) * lax.rsqrt(b) + conv(r, v)), v), h))
        arrays = arrays_of()
        arrays["b"] *= 1e-12
        misses = jconv.explain(precision.autocast(f), arrays).misses
        self.assertIn("another op reads its input in float32", " ".join(miss.reason for miss in misses))
        assert_close(precision.autocast(f)(arrays)[1], f(arrays)[1], 2e-3)


class LibraryTest(DenseTestCase):
    def linen(self, model, x):
        """Its function of the parameters, and those."""
        variables = models.initial_variables(model, shape=x.shape)
        apply = lambda params: model.apply(variables | {"params": params}, x, mutable=["batch_stats"])[0]
        return apply, variables["params"]

    @parameterized.parameters(
        sample(
            [
                ("resnet50", f"{JOIN} moments", 2),
                ("convnext_t", "input_bias gelu conv bias gain residual", 1),
                ("conformer", MLP, 2),
            ],
            1,
        )
    )
    def test_linen_in_float32_and_cast_by_hand(self, name, work, count):
        network = models.NETWORKS[name].shrunk()
        f, params = self.linen(network.model, network.inputs())
        half, _ = self.linen(network.model.clone(dtype=jnp.float16), network.inputs())
        for fast in precision.autocast(f), jconv.accelerate(half):
            self.assertEqual(fused(fast, params).count(work), count)
        self.assert_agree(precision.autocast(f), f, params, rtol=network.grad_rtol / 3)

    def test_nnx(self):
        nnx = import_nnx()

        class Block(nnx.Module):
            def __init__(self):
                rngs = nnx.Rngs(0)
                self.first, self.second = (nnx.Conv(C, C, (1, 1), use_bias=False, rngs=rngs) for _ in range(2))
                self.norm = nnx.BatchNorm(C, rngs=rngs)
                self.up, self.gate, self.down = (nnx.Linear(C, C, rngs=rngs) for _ in range(3))

            def __call__(self, x):
                shortcut = self.first(x)
                x = self.second(silu(self.norm(self.first(shortcut)) + shortcut))
                return self.first(self.down(silu(self.gate(x)) * self.up(x)) + x)

        graph, state = nnx.split(Block())
        f = lambda state, x: nnx.merge(graph, state, copy=True)(x)
        into = ["conv moments", JOIN.replace("relu", "silu"), f"input_bias {GATE} bias residual"]
        self.assert_fuses(f, state, operands()["x"], into=into, wrap=precision.autocast, rtol=5e-3)

    def test_an_equinox_mlp_under_vmap(self):
        params, static = eqx.partition(eqx.nn.MLP(C, C, 2 * C, 1, silu, key=jax.random.key(0)), eqx.is_array)
        f = lambda a: jax.vmap(jax.vmap(lambda x: x + eqx.combine(a["params"], static)(x)))(a["x"])
        self.assert_fuses_in_half(f, dict(params=params, x=normal(0, 3, 5, C)), "input_bias silu conv bias residual")

    def test_an_equinox_join_has_its_channels_first(self):
        norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(C, "batch", mode="batch")
        layer = eqx.nn.Conv2d(C, C, 1, use_bias=False, key=jax.random.key(0))
        params, static = eqx.partition((norm, layer), eqx.is_inexact_array)

        def f(params, x):
            norm, layer = eqx.combine(params, static)

            normed = lambda x: norm(layer(x), jax.tree.map(lambda leaf: leaf, state))[0]  # A state serves once.

            def example(x):
                h = relu(normed(x) + normed(x * x))
                return layer(layer(layer(h)) + h)

            return jax.vmap(example, axis_name="batch")(x)

        into = ["conv moments", "conv moments", JOIN, "conv residual"]
        self.assert_fuses(f, params, normal(0, 3, C, 5, 5), into=into, wrap=precision.autocast, rtol=5e-3)


class CompositionTest(DenseTestCase):
    """Each transformation, of a program with every operand that only dense layers take."""

    def setUp(self):
        super().setUp()
        self.arrays, self.f = arrays_of(batch=4), unpacked(everything)
        self.fast = precision.autocast(self.f)

    def assert_takes(self, f, *args, steps=("input_residual", "input_factor", "excitation", "gain")):
        self.assertContainsSubset(steps, " ".join(fused(f, *args)).split())

    def test_second_derivatives_under_vmap(self):
        def derived(f):
            grad = jax.grad(lambda arrays: (f(arrays) ** 2).mean())
            moved = lambda x: jax.jvp(grad, [self.arrays | {"x": x}], [self.arrays])[1]
            return jax.jit(jax.vmap(moved))(jnp.stack([self.arrays["x"], self.arrays["r"]]))

        self.assert_takes(self.fast, self.arrays)
        got, want = derived(self.fast), derived(self.f)
        for name in "xrvmnsb":
            assert_close(got[name], want[name], 1e-2, name)

    def test_to_lax(self):
        self.assertEmpty([op for op in walk(jconv.to_lax(self.fast), self.arrays) if op.name.startswith("jconv")])
        assert_close(jax.jit(jconv.to_lax(self.fast))(self.arrays), self.f(self.arrays), 5e-3)

    @parameterized.parameters(precision.autocast, jconv.accelerate)
    def test_what_is_fused_can_be_rewritten_again(self, wrap):
        self.assert_takes(wrap(self.fast), self.arrays)
        assert_close(jax.jit(wrap(self.fast))(self.arrays), self.f(self.arrays), 5e-3)

    def test_freeze(self):
        frozen = jconv.freeze(lambda x: self.fast(self.arrays | {"x": x}), self.arrays["x"])
        self.assert_takes(frozen, self.arrays["x"], steps=["input_factor"])  # Gains are folded into the weights.
        assert_close(frozen(self.arrays["x"]), self.f(self.arrays), 5e-3)

    def test_verify(self):
        self.assertTrue(precision.verify(self.fast, self.arrays).ok)

    def test_an_export_holds_the_kernels(self):
        check = jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")
        exported = jax.export.export(jax.jit(self.fast), platforms=["cuda"], disabled_checks=[check])(self.arrays)
        self.assertEqual(exported.mlir_module().count("@mosaic_gpu"), len(fused(self.fast, self.arrays)))

    @parameterized.parameters("explicit", "automatic", "manual")
    def test_a_sharded_batch(self, mode):
        specs = {name: P("data") if name in "xr" else P() for name in self.arrays}
        mapped = functools.partial(jax.shard_map, in_specs=(specs,), out_specs=P("data"))
        fast, f = (mapped(self.fast), mapped(self.f)) if mode == "manual" else (self.fast, self.f)
        with under_a_mesh(AxisType.Auto if mode == "automatic" else AxisType.Explicit):
            arrays = jax.device_put(self.arrays, specs)
            if mode == "automatic":
                self.assert_takes(fast, arrays, steps=["input_residual"])
                self.assertIn(
                    "automatic sharding", " ".join(miss.reason for miss in jconv.explain(fast, arrays).misses)
                )
            else:
                self.assert_takes(fast, arrays)
            self.assert_agree(fast, f, arrays, rtol=5e-3)

    def test_split_weights_are_not_gathered(self):
        with under_a_mesh(AxisType.Explicit):
            x, m = jnp.float16(self.arrays["x"]), jax.device_put(jnp.float16(self.arrays["m"]), P(None, "data"))
            (miss, _) = jconv.explain(jconv.accelerate(lambda x, m: relu(x) @ m), x, m).misses
        self.assertIn("more than its batch is split", miss.reason)


@at_any_size()
class KernelTest(FusionTestCase):
    platform = None

    def setUp(self):
        super().setUp()
        if not ON_GPU and not compat.HAS_GPU_INTERPRETER:
            self.skipTest("needs a GPU, or the GPU interpreter of JAX 0.11")
        self.enter_context(jconv.options(interpret=not ON_GPU))

    @pytest.mark.long
    def test_results_and_gradients_agree(self):
        f = unpacked(everything)
        rows = jconv.explain(precision.autocast(f), arrays_of())
        self.assertContainsSubset(["input_residual", "input_factor", "gain"], sum((row.fused for row in rows), ()))
        self.assert_agree(precision.autocast(f), f, arrays_of(), rtol=5e-3)

    @absltest.skipUnless(ON_GPU, "needs a GPU, whose compiler chooses the layouts")
    def test_channels_first_leaves_no_transposes_between_layers(self):
        def f(x, v, w, s):
            layer = lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "SAME")
            x = layer(x, w)
            for _ in range(2):
                x = relu(layer(relu(layer(layer(x, v), w) * s), v) * s + s + x)
            return layer(x, v).astype(jnp.float32).sum()

        shapes = (8, 64, 28, 28), (64, 64, 1, 1), (64, 64, 3, 3), (1, 64, 1, 1)
        args = [jax.ShapeDtypeStruct(shape, jnp.float16) for shape in shapes]
        self.assertLen(fused(jconv.accelerate(f), *args), 4)
        text = jax.jit(jax.value_and_grad(jconv.accelerate(f), range(4))).lower(*args).compile().as_text()
        found = re.findall(r"\[([\d,]+)\]\S* transpose\(", text)
        sizes = [math.prod(map(int, shape.split(","))) for shape in found]
        self.assertLessEqual(sizes.count(math.prod(shapes[0])), 2)  # Of x, and of its gradient.


if __name__ == "__main__":
    absltest.main()
