"""What `verify` must pass although float32 differs, and what it must fail although the difference is well hidden."""

import functools
import inspect
import math
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import lax
from jax.extend import core
from jax.interpreters import ad, mlir

import jconv
import precision
from precision.check import verdict
from tests.cases import sample
from tests.transforms.programs import WRAPPERS, normal, relative_error

I = np.eye(2, dtype=np.float32)  # noqa: E741


def line_of(function, mark="# fault"):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if mark in line)}"


def text(report):
    return " ".join(str(report).split())


def tied():
    """`x @ w` is 1e-4 in one place, which float16 rounds to 0. Its ReLU then loses a third of the gradient."""
    x = np.array([[1.0001, 1], [0.3, -0.8], [-0.6, 0.7]], np.float32)
    return np.array([[1, 0.4], [-1, 0.3]], np.float32), x


CORNERS = {
    "relu": jax.nn.relu,
    "maximum": lambda h: jnp.maximum(h, 0),
    "abs": lambda h: abs(-h),
    "max": lambda h: jnp.stack([0 * h, h]).max(0),
    "pool": lambda h: lax.reduce_window(jnp.stack([0 * h, h]), -jnp.inf, lax.max, (2, 1, 1), (2, 1, 1), "VALID"),
    "top_k": lambda h: lax.top_k(jnp.stack([0 * h, h], -1), 1)[0],
}


class TiesTest(parameterized.TestCase):
    def assert_passes_by_its_ties(self, report):
        report.raise_if_failed()
        self.assertGreater(report.leaves[-1].error, 0.05)
        self.assertLess(report.leaves[-1].held_error, 2e-3)
        self.assertIn("but for near ties", text(report))

    @parameterized.parameters(["pool", *sample([name for name in CORNERS if name != "pool"], 0)])
    def test_a_near_tie_is_no_fault(self, name):
        self.assert_passes_by_its_ties(precision.verify(lambda w, x: CORNERS[name](x @ w).sum(), *tied()))

    @parameterized.parameters("scan", "shard_map", *sample(["cond", "checkpoint", "placing_jit", "custom_vjp"], 0))
    @pytest.mark.every_jax
    def test_a_near_tie_is_held_inside(self, name):
        layer = WRAPPERS[name](lambda x, w: jax.nn.relu(x @ w))
        self.assert_passes_by_its_ties(precision.verify(lambda w, x: layer(x, w).sum(), *tied()))

    @parameterized.named_parameters(
        ("rounding", lambda h: h + 3000 > 3000),
        ("underflow", lambda h: (h * 1e-4) @ (1e-4 * np.eye(8, dtype=np.float32)) > 0),
    )
    def test_more_flips_than_rounding_explains_are_a_fault(self, is_on):
        def f(w, x):
            h = x @ w
            return jnp.where(is_on(h), h, 0)

        (fault, *_) = precision.verify(f, normal(0, 8, 8) / 3, normal(1, 32, 8)).faults
        self.assertEqual((fault.kind, fault.source), (self._testMethodName.rpartition("_")[2], line_of(is_on, "h")))

    def test_the_real_run_must_be_as_close_as_the_simulated(self):
        class Wrong(verdict.Caster):
            def run(self, program, args):
                return [1.5 * result for result in super().run(program, args)]

        with mock.patch.object(verdict, "Caster", Wrong):
            report = precision.verify(lambda w, x: jax.nn.relu(x @ w), normal(0, 8, 8), normal(1, 32, 8))
        self.assertEqual((report.ok, report.faults), (False, ()))
        self.assertIn("Rounding does not explain it", text(report))

    def test_ties_do_not_hide_a_primitive_that_is_wrong_in_half(self):
        kernel = core.Primitive("my_kernel")
        kernel.def_abstract_eval(lambda x: x)
        mlir.register_lowering(kernel, mlir.lower_fun(lambda x: x if x.dtype == jnp.float32 else 1.1 * x, False))
        ad.deflinear2(kernel, lambda dy, _: [kernel.bind(dy)])

        def f(w, x):
            h = kernel.bind(x @ w)  # fault
            return jax.nn.relu(h).sum()

        report = precision.verify(f, *tied(), policy=precision.Policy(infer=precision.Policy().infer | {kernel}))
        self.assertEqual((report.faults[0].op, report.faults[0].source), ("my_kernel", line_of(f)))

    def test_an_error_within_twice_tf32s_passes_unless_less_is_asked(self):
        f = lambda w, x: jnp.sin(10 * x @ w)
        check = functools.partial(precision.verify, f, normal(0, 8, 8), normal(1, 64, 8), argnums=None)
        report = check()
        report.raise_if_failed()
        self.assertGreater(report.leaves[0].error, 2e-3)
        self.assertIn("not twice the error of TF32", text(report))
        self.assertEqual([check(rtol=1e-3).ok, check(dtype=jnp.bfloat16).ok], [False, False])

    def test_tf32_leaves_a_product_that_asks_for_precision_alone(self):
        def f(frequencies):
            return jnp.sin(jnp.einsum("t,k->tk", jnp.arange(4096.0), frequencies, precision="highest")) @ I

        report = precision.verify(f, normal(0, 2), argnums=None)
        report.raise_if_failed()
        self.assertLess(report.leaves[0].baseline_error, 1e-3)


class IntegersTest(parameterized.TestCase):
    @parameterized.named_parameters(
        *sample([("all", [30001, 30003], lambda y: y.astype(jnp.int32))], 0),
        ("one_of_many", [*range(999), 2049], lambda y: y.astype(jnp.int32)),
        ("booleans", [30001, 30003], lambda y: y - 30000 > 2),
    )
    def test_wrong_ones_fail_with_the_line(self, ids, read):
        def f(w, x, ids):
            return read((x @ w)[:, 0] + ids)  # fault

        x, ids = np.zeros((len(ids), 2), np.float32), np.array(ids, np.float32)
        report = precision.verify(f, I, x, ids, argnums=None)
        self.assertEqual(report.faults[0].source, line_of(f), report)
        self.assertRegex(text(report), r"In output, \d of \d+ entries differ")

    def test_ids_beside_features_are_right_or_fail_with_the_line(self):
        def f(x, ids):
            return jnp.concatenate([x @ I, ids[:, None]], -1)[:, -1].astype(jnp.int32)  # fault

        args = normal(0, 2, 2), np.array([30001, 30003], np.float32)
        report = precision.verify(f, *args, argnums=None)
        is_right = precision.autocast(f)(*args).tolist() == [30001, 30003]
        self.assertEqual((report.ok, [x.source for x in report.faults]), (is_right, [] if is_right else [line_of(f)]))

    @parameterized.parameters(sample(["float16", "bfloat16"], 1))
    def test_near_ties_pass_and_their_share_is_shown(self, dtype):
        def f(w, x):
            logits = x @ w
            return logits, (logits.argmax(-1), logits[:, 0] > 0)

        args = normal(0, 16, 10) / 4, normal(1, 8192, 16)
        report = precision.verify(f, *args, has_aux=True, dtype=dtype, argnums=None)
        report.raise_if_failed()
        strict = jax.jit(precision.autocast(f, dtype=dtype), compiler_options=verdict.STRICT)
        with jax.default_matmul_precision("highest"):  # Or a card would take TF32.
            _, (classes, _) = f(*args)
        flips = int((strict(*args)[1][0] != classes).sum())
        self.assertGreater(flips, 0)
        self.assertEqual(report.leaves[1].error, flips / 8192)
        self.assertIn(f"In aux/0, {flips} of 8192 entries differ ({flips / 8192:.2%}), all near ties", text(report))

    @pytest.mark.long
    def test_a_long_ranking_shows_nothing_and_the_advice_says_why(self):
        w, x = np.ones(2, np.float32), normal(0, 64, 2) / 2e3 + 1
        report = precision.verify(lambda w, x: jnp.argsort(x @ w), w, x, argnums=None)
        self.assertRegex(text(report), "^NOT SHOWN.*Return the floats that decide them")


MASK = np.arange(8) % 4 == 0
MASKINGS = {
    "small": lambda y: jnp.where(MASK, y, -50.0),
    "usual": lambda y: jnp.where(MASK, y, -1e4),
    "positive": lambda y: jnp.where(MASK, y, 3e38),
    "infinite": lambda y: jnp.where(MASK, y, jnp.inf * np.array([1, -1] * 4)),
    "added": lambda y: y + np.where(MASK, 0, -1e4).astype(np.float32),
}


class MasksTest(parameterized.TestCase):
    @parameterized.parameters(sample(list(MASKINGS), 2))
    def test_hide_no_error(self, name):
        f = lambda w, x: MASKINGS[name]((x @ w) * 1e4 * 1e3)
        report = precision.verify(f, normal(0, 8, 8) * 1e-4, normal(1, 16, 8) * 1e-3, argnums=None)
        self.assertEqual(report.faults[0].kind, "underflow", report)

    @parameterized.parameters(sample(list(MASKINGS), 1))
    def test_cause_none(self, name):
        def f(w, x):
            masked = MASKINGS[name](x @ w)
            return masked, jnp.where(MASK, masked, 0) @ w

        report = precision.verify(f, normal(0, 8, 8), normal(1, 16, 8), argnums=None, dtype=jnp.bfloat16)
        report.raise_if_failed()

    def test_an_added_mask_hides_no_error_although_rounding_moves_it(self):
        f = lambda w, x: jnp.sin(30 * (x @ w)) + np.where(MASK, 0, -100).astype(np.float32)
        args = normal(0, 8, 8) / 3, normal(1, 16, 8)
        report = precision.verify(f, *args, argnums=None, dtype=jnp.bfloat16)
        strict = jax.jit(precision.autocast(f, dtype=jnp.bfloat16), compiler_options=verdict.STRICT)
        self.assertFalse(report.ok)
        self.assertAlmostEqual(report.leaves[0].error, relative_error(strict(*args)[:, MASK], f(*args)[:, MASK]), 2)

    def test_an_infinite_scalar_may_stand_beside_the_loss_but_not_be_it(self):
        self.assertTrue(precision.verify(lambda w, x: (x @ w, jnp.inf), *tied(), has_aux=True, argnums=None))
        self.assertFalse(precision.verify(lambda w, x: (x @ w).sum() - jnp.inf, *tied(), argnums=None))

    def test_an_overflow_in_float32_is_no_mask(self):
        report = precision.verify(lambda w, x: jnp.exp(100 * (x @ w)), normal(0, 8, 8), normal(1, 16, 8), argnums=None)
        self.assertEqual((report.faults[0].kind, report.faults[0].op), ("nonfinite", "exp"))


class ByHand(nn.Module):
    gain: float
    dtype: str = "bfloat16"

    @nn.compact
    def __call__(self, x):
        h = nn.Conv(8, (3, 3), dtype=self.dtype)(x)  # the layer
        h = jnp.sin(self.gain * h)  # fault
        return nn.Dense(2)(h.astype(jnp.float32).mean((1, 2))).sum()


class ByHandTest(parameterized.TestCase):
    def arguments(self):
        params = {"Conv_0": {"kernel": normal(0, 3, 3, 3, 8) / 5, "bias": jnp.zeros(8)}}
        params["Dense_0"] = {"kernel": normal(1, 8, 2), "bias": jnp.zeros(2)}
        return {"params": params}, normal(2, 2, 8, 8, 3)

    @parameterized.named_parameters(sample([("plain", lambda f: f), ("accelerated", jconv.accelerate)], 1))
    def test_a_model_is_not_compared_with_itself(self, wrap):
        report = precision.verify(wrap(ByHand(1000).apply), *self.arguments())
        lines = [line_of(ByHand, "# the layer"), line_of(ByHand)]
        self.assertEqual([(x.source, x.kind, x.pin) for x in report.faults], [(x, "rounding", None) for x in lines])
        self.assertEqual((report.dtype, report.faults[0].layer), (jnp.bfloat16, "ByHand/Conv_0"))
        self.assertIn("own cast or dtype", report.faults[0].remedy)

    def test_search_says_that_no_pin_helps(self):
        with self.assertRaisesRegex(ValueError, "no policy can pass: .*ByHand/Conv_0.*own cast"):
            precision.search(ByHand(1000).apply, *self.arguments(), argnums=None, progress=False)

    @parameterized.parameters(sample(["float16", "bfloat16"], 1))
    def test_a_sound_model_passes(self, dtype):
        report = precision.verify(ByHand(1, dtype).apply, *self.arguments())
        report.raise_if_failed()
        self.assertEqual((report.dtype, report.scale > 1), (dtype, dtype == "float16"))

    def test_a_product_that_names_a_half_algorithm_is_blamed(self):
        f = lambda w, x: jnp.dot(x, w, precision="F16_F16_F16")
        self.enter_context(jax.default_device(jax.devices("cpu")[0]))  # XLA has no such product for an H100.
        (fault,) = precision.verify(f, 300 * I, 1e5 * I, argnums=None).faults
        self.assertEqual((fault.kind, fault.op, fault.pin), ("overflow", "dot_general", None))

    def test_the_advice_names_casts_that_tf32_would_round_as_badly(self):
        def f(w, x):
            h = x.astype(jnp.float16) @ w.astype(jnp.float16)  # fault
            return jnp.sin(1000 * h.astype(jnp.float32))

        report = precision.verify(f, normal(0, 8, 8) / 3, normal(1, 16, 8), argnums=None)
        self.assertRegex(text(report), f"^NOT SHOWN.*the rounding at verdict_test.py:{line_of(f).split(':')[-1]}")

    def test_a_cast_that_overflows_is_blamed(self):
        def f(w, x):
            h = (x * 1e5).astype(jnp.float16)  # fault
            return (h @ w.astype(jnp.float16)).astype(jnp.float32)

        (fault, *_) = precision.verify(f, normal(0, 8, 8) / 1e3, normal(1, 16, 8), argnums=None).faults
        self.assertEqual((fault.kind, fault.op, fault.source), ("overflow", "convert_element_type", line_of(f)))

    @parameterized.parameters(sample(["scan", "while", "cond", "checkpoint", "shard_map"], 1))
    def test_a_cast_in_control_flow_without_products_is_blamed(self, name):
        def layer(x, _):
            return jnp.sin((x + 300).astype(jnp.bfloat16).astype(jnp.float32))  # fault

        (fault,) = precision.verify(WRAPPERS[name](layer), normal(0, 4, 2), I, argnums=None).faults
        self.assertEqual((fault.kind, fault.source, fault.pin), ("rounding", line_of(layer), None))

    def test_a_sum_that_stops_growing_is_blamed(self):
        def f(table):
            return table.astype(jnp.bfloat16)[np.zeros(1024, int)].astype(jnp.float32).sum()  # fault

        report = precision.verify(f, I)
        self.assertEqual([(x.kind, x.phase, x.source) for x in report.faults], [("rounding", "backward", line_of(f))])
        self.assertAlmostEqual(report.leaves[1].error, 1 - 256 / 1024)
        self.assertEqual(report.scale, 2**15)

    @parameterized.named_parameters(sample([("a_cast", lax.convert_element_type, "f2"), ("a_product", lax.dot, I)], 1))
    @pytest.mark.every_jax
    def test_half_in_a_backward_rule_alone_is_blamed(self, op, operand):
        """The op is on the line that calls the rule: JAX's versions differ in which of the two they record."""

        def f(w, x):
            h = jnp.sin(x @ w)
            return rule(lambda _, dy: (1e13 * op(1e-13 * dy, operand).astype(dy.dtype),))(h).sum()  # fault

        (fault,) = precision.verify(f, *tied()).faults
        found = fault.kind, fault.phase, fault.source, bool(fault.pin)
        self.assertEqual(found, ("underflow", "backward", line_of(f), op is lax.dot))

    @pytest.mark.every_jax
    def test_lookups_pooling_loops_and_random_numbers_are_lifted(self):
        def f(table, ids, key):
            h = table.astype(jnp.float16)[ids] + jax.random.uniform(key, (6, 4), jnp.float16)
            h = lax.reduce_window(h, -jnp.inf, lax.max, (2, 1), (2, 1), "VALID")
            return lax.scan(lambda total, row: (total + jnp.tanh(row), None), h[0], h)[0].astype(jnp.float32).sum()

        report = precision.verify(f, normal(0, 5, 4), np.array([0, 1, 1, 4, 0, 2]), jax.random.key(0))
        report.raise_if_failed()
        self.assertGreater(report.leaves[1].error, 1e-5)


def rule(backward):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), backward)
    return identity


def clip_to_one(_, dy):
    return (jnp.clip(dy, -1, 1),)


def clipped(w, x):
    h = rule(lambda _, dy: (-dy,))(x @ w)
    h = rule(clip_to_one)(h)  # fault
    return rule(lambda _, dy: (2 * dy,))(h).mean()


class LossScaleTest(parameterized.TestCase):
    @pytest.mark.every_jax
    def test_a_rule_that_sees_the_scale_is_named(self):
        report = precision.verify(clipped, normal(0, 8, 8), normal(1, 16, 8))
        (fault,) = report.faults
        self.assertEqual((fault.kind, fault.source, fault.pin), ("scale", line_of(clipped), None))
        self.assertRegex(fault.remedy, r"clip_to_one at verdict_test.py:\d+, is not linear.*loss scale of 2\*\*15")
        self.assertAlmostEqual(report.leaves[1].error, 1 - 64 / 2**15, places=4)

    @pytest.mark.long
    def test_no_policy_passes_but_a_run_without_a_scale_does(self):
        args = normal(0, 8, 8), normal(1, 16, 8)
        with self.assertRaisesRegex(ValueError, "no policy can pass.*clip_to_one"):
            precision.search(clipped, *args, progress=False)
        precision.verify(clipped, *args, scale=1).raise_if_failed()


class CancellingTest(absltest.TestCase):
    def test_a_gain_that_the_next_norm_undoes_may_have_noise_for_a_gradient(self):
        def f(params, x):
            h = (x @ params["first"] * params["gain"]) @ jnp.eye(8)
            return jnp.square(jax.nn.standardize(h, 0, epsilon=1e-5) @ params["last"] - x).mean()

        params = dict(first=normal(0, 8, 8) / 3, gain=jnp.ones(8), last=normal(1, 8, 8) / 3)
        report = precision.verify(f, params, normal(2, 64, 8))
        _, first, gain, last = report.leaves
        self.assertTrue(report.ok, report)
        self.assertGreater(gain.error, 0.2)  # Twice what any other leaf of so shallow a model could be allowed.
        self.assertEqual((first.tolerance, last.tolerance), (0.02, 0.02))  # The default: they are excused nothing.


class BlameTest(absltest.TestCase):
    def test_no_op_is_blamed_for_an_error_that_is_spread_thin(self):
        def f(w, x):
            for i in range(4):
                x = x @ w[i]
            return x

        w, x = np.linalg.qr(normal(0, 4, 8, 8))[0], normal(1, 64, 8)
        error = precision.verify(f, w, x, argnums=None, rtol=math.inf).leaves[0].error
        report = precision.verify(f, w, x, argnums=None, rtol=0.7 * error)
        self.assertEqual((report.ok, report.faults), (False, ()))
        self.assertIn("Small errors add up", text(report))

    def test_logits_that_fusion_keeps_in_float32_are_not_blamed(self):
        def f(w, x):
            keys = jnp.concatenate([x, jnp.full_like(x, 100)], -1)
            y = jax.nn.softmax(keys @ keys.T / 4) @ jnp.tile(x, 2)
            return y @ w  # fault

        w, x = 6e4 * jnp.ones((16, 8)), normal(0, 32, 8)
        with jconv.options(target="sm_90"):
            self.assertEqual([fault.source for fault in precision.verify(f, w, x, argnums=None).faults], [line_of(f)])

    def test_a_prologue_that_fusion_keeps_in_float32_is_not_blamed(self):
        def f(w, x):
            y = jconv.conv(jax.nn.relu((x + 6e4) / 1e4), w.astype(jnp.float16), groups=8)
            return y * 1e4  # fault

        x = jnp.full((2, 4, 4, 8), 3e4, jnp.float16)
        report = precision.verify(f, jnp.ones((3, 3, 1, 8)), x, argnums=None)
        self.assertEqual([fault.source for fault in report.faults], [line_of(f)])

    def test_a_stock_layer_is_named_by_its_weight(self):
        def f(params, x):
            for name in "stem", "neck", "head":
                x = x @ params[name]
            return x

        report = precision.verify(f, {"stem": I, "neck": 1e4 * I, "head": I / 1e4}, 9 * I, argnums=None)
        self.assertEqual([fault.layer for fault in report.faults][:1], ["params/neck"])
        self.assertIn("in params/neck", text(report).partition(". In")[0])

    @pytest.mark.long
    def test_search_says_at_once_that_float32_misses_the_tolerance(self):
        f = lambda w, x: lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=4)
        with jconv.options(algorithm="fft"), self.assertRaisesRegex(ValueError, "not even float32 passes"):
            precision.search(f, normal(0, 4, 1, 3, 3), normal(1, 1, 4, 8, 8), rtol=0, argnums=None, progress=False)


if __name__ == "__main__":
    absltest.main()
