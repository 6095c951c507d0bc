"""The fusion pass, against the same functions as they were written, on lax."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jconv
import precision
from jconv import activations
from jconv.ir import spellings
from jconv.testing import assert_close
from tests.transforms.fusions import (
    NORMED,
    C,
    FusionTestCase,
    conv,
    fused,
    operands,
    results,
    statistics,
    straight_through,
    under_a_mesh,
    unpacked,
    walk,
)


@jax.custom_jvp
def relu(x):
    """Has the name and the value of JAX's, and another derivative."""
    return jnp.maximum(x, 0)


relu.defjvp(lambda primals, tangents: (relu(*primals), tangents[0]))

thresholded = jax.custom_jvp(jax.nn.relu.fun)
thresholded.defjvps(lambda g, _, x: lax.select(x > 1, g, lax.full_like(g, 0)))


def in_both_spellings(name):
    stock = {"gelu": functools.partial(jax.nn.gelu, approximate=False), "gelu_tanh": jax.nn.gelu}
    before, after = stock.get(name) or getattr(jax.nn, name), activations.NAMED[name]
    return unpacked(lambda x, w: after(conv(before(x), w)))


# Each changes the ops that a function traces to.
SETTINGS = {
    "an explicit mesh": lambda: under_a_mesh(AxisType.Explicit),
    "an automatic mesh": lambda: under_a_mesh(AxisType.Auto),
    "64-bit mode": jax.enable_x64,
    "no jit": jax.disable_jit,
    "none": contextlib.nullcontext,
}

PATTERNS = {
    "everything": (
        lambda x, w, s, b, r: jax.nn.silu(r + (conv(jax.nn.relu(x * s + b), w) + b)),
        "input_scale input_bias relu conv bias residual silu",
    ),
    "a broadcast operand": (lambda x, w, s: conv(x * jnp.broadcast_to(s, x.shape), w), "input_scale conv"),
    "an input with other users": (lambda x, w: (conv(jax.nn.relu(x), w), x.max()), "relu conv"),
    "an activation with another user": (lambda x, w, b: (conv(a := jax.nn.relu(x + b), w), a), []),
    "a sum with another user": (lambda x, w, b: (conv(jax.nn.relu(a := x + b), w), a), "relu conv"),
    "half an activation with another user": (lambda x, w: (conv(x * (a := jax.nn.sigmoid(x)), w), a), []),
    "an output with another user": (lambda x, w, b: (jax.nn.relu(y := conv(x, w) + b), y), "conv bias"),
    "a prologue that XLA fuses": (lambda x, w, b: conv(jax.nn.relu(jnp.sin(x) + b), w), []),
    "an epilogue that XLA fuses": (lambda x, w, b, r: jnp.sin(jax.nn.relu(conv(x, w) + b + r)), []),
    "a scale after the activation": (lambda x, w, s: conv(jax.nn.relu(x) * s, w), []),
    "a bias after the activation": (lambda x, w, b: jax.nn.relu(conv(x, w)) + b, []),
    "a second bias": (lambda x, w, b, s: jconv.conv(x, w, b, groups=C) + s, "conv bias"),
    "a bias after the residual": (lambda x, w, b, r: conv(x, w) + r + b, []),
    "a reshape after the bias": (lambda x, w, b: jnp.sin((conv(x, w) + b).reshape(-1, C)), []),
    "a scale for each column": (lambda x, w, s: conv(x * s[:6, None], w), []),
    "a division by the input": (lambda x, w, s: conv(s / x, w), []),
    "a reshape that mixes channels": (lambda x, w, s: conv((x.reshape(2, C, 30) * s[:, None]).reshape(x.shape), w), []),
    "a reshape that keeps them": (lambda x, w, s: conv((x.reshape(60, C) * s).reshape(x.shape), w), "input_scale conv"),
    "a maximum, whose slope at 0 differs": (lambda x, w: conv(jnp.maximum(x, 0), w), "elementwise conv"),
    "the user's derivative": (lambda x, w: conv(relu(x), w), "elementwise conv"),
    "JAX's function with the user's derivative": (lambda x, w: conv(straight_through(x), w), "elementwise conv"),
    "JAX's derivative with another constant": (lambda x, w: conv(thresholded(x), w), "elementwise conv"),
    "a cast that rounds": (lambda x, w, s: conv((x * s).astype(jnp.bfloat16).astype(x.dtype), w), []),
    "a doubled output": (lambda x, w: (y := conv(x, w)) + y, []),
    "a dense layer": (lambda x, v, b: jax.nn.relu(conv(x + b, v)), []),
    "two layers in a row": (lambda x, w, b: conv(jax.nn.relu(conv(x, w) + b), w), "input_bias relu conv"),
    "two branches": (lambda x, w, b, r: conv(x, w) + (conv(r, w) + b), ["conv bias", "conv residual"]),
    "moments": (lambda x, w, b: statistics(conv(x, w) + b), "conv bias moments"),
    "moments of each image": (lambda x, w: conv(x, w).sum((1, 2)), []),
    "a full_precision region": (lambda x, w, s: conv(precision.full_precision(jnp.multiply)(x, s), w), []),
    "a multiplier": (lambda x, w, s: statistics(conv(x * s, jnp.tile(w, 2))), "input_scale conv moments"),
    "one pixel": (lambda s, w: conv((x := s.reshape(1, 1, 1, C)) * x, w), "elementwise conv"),
    "more around a jconv layer": (
        lambda x, w, s, b: statistics(jax.nn.silu(jconv.conv(jax.nn.relu6(x * s), w, groups=C) - b)),
        "input_scale relu6 conv bias silu moments",
    ),
    "more around a fused layer": (
        lambda x, w, s, b: jconv.fused_conv(x * s, w, input_bias=b, activation="relu", groups=C) + b,
        "input_bias conv relu",
    ),
    "an input that is the residual too": (
        lambda x, w, b: jconv.fused_conv(a := jax.nn.relu(x), w, b, residual=a, groups=C, padding=1),
        "conv bias residual",
    ),
    "a jconv layer in a loop": (
        lambda x, w, b: lax.fori_loop(0, 2, lambda _, x: jconv.conv(x, w, b, groups=C, padding=1) + x, x),
        "conv bias residual",
    ),
}


class PatternTest(FusionTestCase):
    @parameterized.parameters(*PATTERNS)
    def test_pattern(self, name):
        f, into = PATTERNS[name]
        self.assert_fuses(unpacked(f), operands(), into=into, rtol=1e-2 if "rounds" in name else 2e-5)

    @parameterized.parameters(*activations.NAMED)
    def test_finds_each_activation_in_both_spellings_and_in_half(self, name):
        f = in_both_spellings(name)
        self.assert_fuses(f, operands(), into=f"{name} conv {name}")
        half = jax.tree.map(lambda array: array.astype(jnp.bfloat16), operands())
        self.assertEqual(fused(jconv.accelerate(f), half), [f"{name} conv {name}"])

    @parameterized.parameters(*SETTINGS.values(), jax.ensure_compile_time_eval)
    def test_finds_each_activation_whatever_the_settings_are_or_were(self, first):
        def found(name):
            arrays = operands()
            if jax.sharding.get_abstract_mesh().explicit_axes:
                arrays["x"] = jax.device_put(arrays["x"], P("data"))
            return fused(jconv.accelerate(in_both_spellings(name)), arrays)

        spellings._traced_templates.cache_clear()
        with first():
            found("silu")  # This traces what all the others are compared with too.
        for later, setting in SETTINGS.items():
            with setting():
                got = {name: found(name) for name in activations.NAMED}
            self.assertEqual(got, {name: [f"{name} conv {name}"] for name in activations.NAMED}, later)

    @parameterized.parameters(AxisType.Explicit, AxisType.Auto)
    def test_finds_an_activation_of_an_array_that_is_not_on_the_mesh(self, kind):
        f, arrays = unpacked(lambda x, w: conv(activations.relu6(x), w)), jax.device_get(operands())
        with under_a_mesh(kind):
            self.assert_fuses(f, arrays, into="relu6 conv")

    @parameterized.parameters(range(6))
    def test_any_affine_chain_agrees(self, seed):
        rng = np.random.default_rng(seed)
        kinds = [jnp.add, jnp.subtract, jnp.multiply, jnp.divide, lambda x, a: a - x, lambda x, a: a * x]
        chain = [kinds[i] for i in rng.integers(len(kinds), size=2 + seed % 3)]
        terms = [rng.uniform(0.5, 2, [(), (C,), (1, 1, 1, C)][rng.integers(3)]).astype(np.float32) for _ in chain]

        def f(arrays):
            x = arrays["x"]
            for step, term in zip(chain, arrays["terms"]):
                x = step(x, term)
            return conv(x, arrays["w"])

        self.assert_agree(jconv.accelerate(f), f, operands() | {"terms": terms})

    @parameterized.parameters(
        (lambda x, s, b: (x - b) * s + b,),
        (lambda x, s, b: (x + b) / s,),
        (lambda x, s, b: b - (b - x) / jnp.sqrt(b) * s * 2,),
        (lambda x, s, b: x - b + s,),
    )
    def test_a_shift_scales_and_a_shift_are_all_in_the_kernel(self, steps):
        f = unpacked(lambda x, w, s, b: conv(steps(x, s, b), w))
        self.assertEmpty([op for op in walk(jconv.accelerate(f), operands()) if op.outputs[0].aval.size > C][1:])
        self.assert_agree(jconv.accelerate(f), f, operands())

    @parameterized.product(
        steps=[
            lambda x, mean, tiny: (x - mean) / tiny,
            lambda x, mean, tiny: (mean - x) * (1 / tiny) + 0 * mean,
            lambda x, mean, tiny: (x * 2 - 2 * mean) / tiny,
            lambda x, mean, tiny: (x - mean - tiny) / tiny + 1,
            lambda x, mean, tiny: (x - mean) / tiny**3 / tiny**3,
            lambda x, mean, tiny: (x - mean) / (root := jnp.sqrt(tiny**4)) / root / root,
        ],
        wrap=[jconv.accelerate, precision.autocast],
    )
    def test_a_constant_channel_is_centred_exactly(self, steps, wrap):
        f = lambda x, mean, tiny: conv(steps(x, mean, tiny), jnp.ones((3, 3, 1, C)))
        args = jnp.full((1, 4, 4, C), 0.7), jnp.full(C, 0.7), jnp.full(C, 1e-8)
        np.testing.assert_allclose(wrap(f)(*args), 0, atol=1e-5)

    def test_a_mean_far_above_the_spread_costs_no_digits(self):
        f = unpacked(lambda x, w, s, b: conv((x - b) * s, w))
        self.assert_agree(jconv.accelerate(f), f, (a := operands()) | {"x": a["x"] + 1e5, "b": a["b"] + 1e5})

    @parameterized.parameters(jconv.accelerate, precision.autocast, lambda f: jconv.freeze(f, jnp.ones((2, 1, 4, C))))
    def test_a_division_that_broadcasts_is_no_mean(self, wrap):
        f = lambda x: (conv(x, jnp.ones((1, 1, 1, C))).sum(2) / jnp.full((2, 5, C), 4.0)).sum((0, 1))
        np.testing.assert_array_equal(wrap(f)(jnp.ones((2, 1, 4, C))), np.full(C, 10))

    @parameterized.parameters(jconv.accelerate, precision.autocast, lambda f: jconv.freeze(f, jnp.ones((1, 2, 2, C))))
    def test_a_long_chain_of_reshapes(self, wrap):
        def reshaped(x):
            return functools.reduce(lambda x, _: x.reshape(4, C).reshape(x.shape), range(600), x)

        f = lambda x: reshaped(conv(reshaped(x) * 2, jnp.ones((1, 1, 1, C))) + 1).sum((0, 1, 2))
        np.testing.assert_array_equal(wrap(f)(jnp.ones((1, 2, 2, C))), np.full(C, 12))

    @parameterized.parameters(
        ("an activation with another user", "prologue", "another user"),
        ("a prologue that XLA fuses", "prologue", "XLA fuses them for nothing"),
        ("an epilogue that XLA fuses", "epilogue", "XLA fuses them for nothing"),
        ("a scale after the activation", "prologue", "steps after the activation"),
        ("a scale for each column", "prologue", "the mul beside it is neither"),
        ("a cast that rounds", "prologue", "a step is in bfloat16"),
        ("a full_precision region", "prologue", "pinned"),
        ("a second bias", "epilogue", "one bias"),
        ("a reshape after the bias", "epilogue", "XLA fuses them for nothing"),
        ("a dense layer", "epilogue", "no kernel for this card gains"),
    )
    def test_explain_gives_the_reason_for_a_miss(self, name, pattern, reason):
        fast = jconv.accelerate(unpacked(PATTERNS[name][0]))
        jax.eval_shape(fast, operands())  # A trace that is cached must hide nothing.
        rows = jconv.explain(fast, operands())
        (miss,) = (miss for miss in rows.misses if miss.pattern == pattern)
        self.assertIn(reason, miss.reason)
        self.assertEqual(miss.source, rows[0].source)
        self.assertIn(reason, " ".join(str(rows).split()))

    def test_explain_says_when_the_next_layer_has_taken_the_steps(self):
        misses = jconv.explain(jconv.accelerate(unpacked(PATTERNS["two layers in a row"][0])), operands()).misses
        self.assertIn("another fusion", next(miss.reason for miss in misses if miss.pattern == "epilogue"))

    def test_only_the_nearest_steps_of_a_long_chain_are_read(self):
        casts = lambda y: functools.reduce(lambda y, _: y.astype(jnp.float32).astype(y.dtype), range(20), y)
        f = jconv.accelerate(unpacked(lambda x, w: casts(conv(x, w))))
        misses = jconv.explain(f, jax.tree.map(jnp.float16, operands())).misses
        self.assertIn("more than 32 steps", next(miss.reason for miss in misses if miss.pattern == "epilogue"))

    def test_a_bias_keeps_its_digits_after_a_term_that_cancels(self):
        x, w = jnp.full((1, 2, 2, C), 1e4), jnp.ones((1, 1, 1, C))
        f = lambda x, mean, minus_x: (conv(x, w) - mean + 1e-4, conv(x, w) + minus_x + 1e-4)
        np.testing.assert_array_equal(jconv.accelerate(f)(x, x[0, 0, 0], -x), np.float32(1e-4))

    def test_a_nan_reaches_the_same_outputs(self):
        f, arrays = unpacked(lambda x, w, s, b: jax.nn.relu6(conv(jax.nn.relu(x * s + b), w) + b)), operands()
        arrays["x"] = jnp.asarray(arrays["x"]).at[1, 0, 2, 3].set(np.nan)
        want = np.zeros(arrays["x"].shape, bool)
        want[1, :2, 1:4, 3] = True
        np.testing.assert_array_equal(np.isnan(jconv.accelerate(f)(arrays)), want)

    @parameterized.parameters("relu", "relu6", "hard_swish")
    def test_a_nan_has_the_same_gradients(self, name):
        activation = getattr(jax.nn, name)
        f, arrays = unpacked(lambda x, w, s, b: activation(conv(activation(x * s + b), w) + b)), operands()
        arrays["x"] = jnp.asarray(arrays["x"]).at[1, 0, 2, 3].set(np.nan)
        agree = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)
        jax.tree.map(agree, results(jconv.accelerate(f), arrays), results(f, arrays))

    def test_composes_with_forward_mode_vmap_and_second_derivatives(self):
        f, arrays = unpacked(PATTERNS["everything"][0]), operands()

        def derived(f):
            grad = jax.grad(lambda arrays: (f(arrays) ** 2).sum())
            return jax.vmap(lambda k: jax.jvp(grad, [arrays | {"s": k * arrays["s"]}], [arrays])[1])(jnp.arange(1.0, 3))

        got, want = (jax.jit(functools.partial(derived, g))() for g in (jconv.accelerate(f), f))
        for name in "xwsbr":
            assert_close(got[name], want[name], 2e-5, name)

    def test_a_symbolic_batch(self):
        f, arrays = unpacked(lambda x, w, s: statistics(conv(x * s, w))), operands()
        fast = jax.jit(lambda x: jconv.accelerate(f)(arrays | {"x": x}))
        x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"n, 5, 6, {C}"), jnp.float32)
        self.assertEqual(fused(fast, x), ["input_scale conv moments"])
        for got, want in zip(jax.export.export(fast, platforms=[self.platform])(x).call(arrays["x"]), f(arrays)):
            assert_close(got, want, 2e-5)

    @parameterized.parameters("explicit", "manual")
    def test_a_sharded_batch(self, mode):
        if jax.device_count() < 2:
            self.skipTest("needs two devices")
        arrays = operands(batch=4)

        def f(arrays, x):
            y, mean, squares = statistics(conv(jax.nn.relu6(x * arrays["s"] + arrays["b"]), arrays["w"]))
            return y / jnp.sqrt(squares) + mean / 8

        # In a shard, the statistics are those of its half of the batch.
        halves = lambda arrays, x: jnp.concatenate([f(arrays, half) for half in jnp.split(x, 2)])
        mapped = jax.shard_map(f, in_specs=(P(), P("data")), out_specs=P("data"))
        whole, split = (halves, mapped) if mode == "manual" else (f, f)
        grad = lambda f: jax.jit(jax.grad(lambda arrays, x: jnp.sin(f(arrays, x)).sum()))
        want = grad(whole)(arrays, arrays["x"])
        with jax.set_mesh(jax.make_mesh((2,), ("data",), (AxisType.Explicit,), devices=jax.devices()[:2])):
            x = jax.device_put(arrays["x"], P("data"))
            self.assertEqual(fused(jconv.accelerate(split), arrays, x), [NORMED])
            got = grad(jconv.accelerate(split))(arrays, x)
        for name in "wsb":
            assert_close(got[name], want[name], 2e-5, name)


if __name__ == "__main__":
    absltest.main()
