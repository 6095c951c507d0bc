import contextlib
import inspect
import io
import math
from unittest import mock

import cloudpickle
import jax
import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import optax
import pytest
from absl.testing import absltest, parameterized
from jax import lax

import jconv
import precision
from precision.check import simulation
from tests.cases import sample
from tests.libraries import import_nnx
from tests.transforms.programs import WRAPPERS, normal, relative_error


def unforeseen(gain):
    """As if it were data: `autocast` keeps a product in float32 if a constant shows that it may overflow."""
    return jnp.exp(jnp.log(gain))


# Each is close to `h @ w` in float32. The marked line breaks it in half.
def overflow_forward(h, w):
    large = (h * unforeseen(1e3)) @ (w * unforeseen(1e3))  # fault
    return jnp.tanh(large / 1e6)


def underflow_forward(h, w):
    small = (h * 1e-4) @ (w * 1e-4)  # fault
    return jnp.tanh(small * 1e8)


def rounding_forward(h, w):
    offset = h @ w + 3000  # fault
    return jnp.sin(offset) @ w


def _gradient_times(factor):
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, dy: (dy * factor,))
    return precision.full_precision(f)


def overflow_backward(h, w):
    h, w = map(_gradient_times(1e-13), (h, w))
    product = h @ w  # fault
    return jnp.tanh(_gradient_times(1e13)(product))


def underflow_backward(h, w):
    h, w = map(_gradient_times(1e13), (h, w))
    product = h @ w  # fault
    return jnp.tanh(_gradient_times(1e-13)(product))


def sound(h, w):
    return jnp.tanh(h @ w)


PLANTED = overflow_forward, underflow_forward, rounding_forward, overflow_backward, underflow_backward


def marked_line(layer):
    lines, first = inspect.getsourcelines(layer)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if '# fault' in line)}"


def network(*layers):
    def f(w, x):
        for i, layer in enumerate(layers):
            x = layer(x, w[i % len(w)])
        return x

    return f


def scanned(layer):
    return lambda h, w: lax.scan(lambda h, w: (layer(sound(h, w), w), None), h, jnp.stack([w, w.T]))[0]


def operands():
    return np.linalg.qr(normal(0, 2, 8, 8))[0], normal(1, 16, 8)


def overflows(w, x):
    return x @ w  # fault


def large_operands():
    return 1e3 * normal(0, 8, 8), 1e3 * normal(1, 16, 8)


class FaultsTest(parameterized.TestCase):
    @parameterized.product(layer=PLANTED, place=["second", *sample(["deep", "scan"], 0)])
    def test_names_the_kind_the_phase_and_the_line(self, layer, place):
        layers = {"second": [sound, layer], "deep": [sound, sound, layer, sound], "scan": [sound, scanned(layer)]}
        report = precision.verify(network(*layers[place]), *operands())
        self.assertFalse(report.ok)
        first = report.faults[0]
        self.assertEqual((f"{first.kind}_{first.phase}", first.source), (layer.__name__, marked_line(layer)), report)
        self.assertIn(first.pin, first.remedy)

    @parameterized.parameters(sample(["while", "cond", "checkpoint", "shard_map", "custom_jvp", "custom_vjp"], 1))
    def test_finds_and_pins_a_fault_inside(self, name):
        def f(w, x):
            return WRAPPERS[name](overflow_forward)(x, w[0])  # fault, for a custom derivative: it is pinned as a whole

        argnums = None if name == "while" else 0
        (fault, *_) = precision.verify(f, *operands(), argnums=argnums).faults
        self.assertEqual(
            (fault.kind, fault.source), ("overflow", marked_line(f if "custom" in name else overflow_forward))
        )
        self.assertTrue(precision.verify(f, *operands(), argnums=argnums, policy=precision.Policy(keep=fault.pin)))

    @pytest.mark.long
    def test_the_pin_for_a_line_that_breaks_twice_mends_both(self):
        def f(w, x):
            return sum(jnp.sqrt((x * gain) @ w).sum() for gain in (1, 2))

        w, x = jnp.full((4, 3), 200.0), jnp.full((2, 4), 200.0)
        (fault,) = precision.verify(f, w, x, argnums=None).faults
        self.assertTrue(precision.verify(f, w, x, argnums=None, policy=precision.Policy(keep=fault.pin)))

    def test_a_fault_in_a_stock_nnx_layer_has_the_users_line_and_no_state_changes(self):
        def loss(model, x):
            h = model[0](x * unforeseen(1e5))  # fault
            return model[1](h)

        nnx = import_nnx()
        model = nnx.Linear(8, 8, rngs=nnx.Rngs(0)), nnx.BatchNorm(8, rngs=nnx.Rngs(0))
        report = precision.verify(loss, model, operands()[1], argnums=None)
        self.assertEqual((report.faults[0].kind, report.faults[0].source), ("overflow", marked_line(loss)))
        np.testing.assert_array_equal(model[1].mean[...], 0)
        report = precision.verify(lambda model, x: model[0](x), model[:1], operands()[1])
        self.assertIn("grad/model/0/kernel", [leaf.path for leaf in report.leaves])

    def test_a_jitted_autocast_has_its_faults(self):
        (fault, *_) = precision.verify(
            jax.jit(precision.autocast(network(rounding_forward))), *operands(), argnums=None
        ).faults
        self.assertEqual((fault.kind, fault.source), ("rounding", marked_line(rounding_forward)))

    @parameterized.named_parameters(
        ("after_a_sound_layer", lambda f: lambda w, x: f(w, sound(x, w[0]))),
        *sample([("in_a_step", lambda f: lambda w, x: w - jax.grad(lambda w: f(w, x).sum())(w))], 0),
        ("frozen", lambda f: jconv.freeze(f, *operands())),
    )
    def test_an_autocast_inside_is_not_taken_for_the_reference_and_no_other_op_is_blamed(self, around):
        report = precision.verify(around(precision.autocast(network(rounding_forward))), *operands(), argnums=None)
        self.assertEqual((report.ok, report.faults), (False, ()))
        self.assertRegex(
            " ".join(str(report).split()), "holds an autocast of its own.*verify the function that it wraps"
        )

    def test_an_autocast_inside_sets_the_dtype(self):
        fast = precision.autocast(network(sound), dtype=jnp.bfloat16)
        report = precision.verify(lambda w, x: fast(w, x), *operands(), argnums=None)
        self.assertEqual((report.ok, report.dtype), (True, jnp.bfloat16))

    def test_jaxs_debugging_and_promotion_settings_do_not_stop_it(self):
        f, args = overflows, large_operands()
        with jax.debug_nans(True), jax.debug_infs(True), jax.numpy_dtype_promotion("strict"):
            with jax.transfer_guard("disallow"):
                report = precision.verify(f, *args)
                report.plot(matplotlib.figure.Figure().subplots())
                with self.assertWarnsRegex(UserWarning, "only float32 can pass"):
                    policy = precision.search(f, *args, argnums=None, progress=False)
            fast = precision.autocast(f, policy)(*args)
        self.assertEqual(report.faults[0].source, marked_line(overflows))
        self.assertLess(relative_error(fast, f(*args)), 2e-3)

    @parameterized.parameters([1e5, *sample([1e10], 0)])  # The first moves the weights by far less than rtol.
    def test_a_whole_step_whose_gradient_underflows_fails(self, rate):
        def step(w, x):
            return w - rate * jax.grad(lambda w: 1e-10 * sound(x, w[0]).sum())(w)

        report = precision.verify(step, *operands(), argnums=None)
        self.assertEqual((report.faults[0].kind, report.faults[0].phase), ("underflow", "backward"))

    def test_a_given_scale_that_is_too_large(self):
        (fault, *_) = precision.verify(network(sound), *operands(), scale=precision.LossScale(2.0**20)).faults
        self.assertEqual((fault.kind, fault.phase), ("overflow", "backward"))
        self.assertIn("Lower the loss scale", fault.remedy)

    @pytest.mark.long
    def test_the_first_cause_comes_first(self):
        report = precision.verify(network(rounding_forward, sound, overflow_forward), *operands(), argnums=None)
        sources = list(dict.fromkeys(fault.source for fault in report.faults))
        self.assertEqual(sources[0], marked_line(rounding_forward))
        self.assertIn(marked_line(overflow_forward), sources)

    def test_bad_inputs_and_a_bad_model_are_not_blamed_on_half(self):
        w, x = operands()
        (fault,) = precision.verify(network(sound), w, x.at[0, 0].set(jnp.nan), argnums=None).faults
        self.assertEqual(fault.kind, "nonfinite")
        self.assertIn("The input x holds NaN", fault.remedy)
        f = network(lambda h, w: jnp.log(h @ w))
        (fault,) = precision.verify(f, w, x, argnums=None).faults
        self.assertEqual((fault.kind, fault.op, fault.pin), ("nonfinite", "log", None))
        with self.assertRaisesRegex(ValueError, "no policy can pass: log"):
            precision.search(f, w, x, argnums=None, progress=False)

    @parameterized.parameters([(None,), *sample([(0,)], 0)])
    def test_a_sensitive_model_has_no_fault_and_is_not_ok(self, argnums):
        f = network(lambda h, w: lax.scan(lambda h, _: (jnp.sin(3 * h @ w), None), h, length=10)[0])
        report = precision.verify(f, *operands(), argnums=argnums)
        self.assertEqual((report.ok, report.faults, report.sensitive), (False, (), True))
        self.assertStartsWith(str(report), "NOT SHOWN: the model is too sensitive")
        self.assertRegex(
            " ".join(str(report).split()), r"Most of the error is the rounding at verify_test.py:\d+, in w"
        )
        with self.assertWarnsRegex(UserWarning, "only float32 can pass"):
            policy = precision.search(f, *operands(), argnums=argnums, progress=False)
        precision.verify(f, *operands(), argnums=argnums, policy=policy).raise_if_failed()


class LeavesTest(parameterized.TestCase):
    def test_errors_are_those_of_autocast_and_of_tf32(self):
        w, x = np.ones((1, 1), np.float32), np.array([[1 + 2**-12]], np.float32)
        report = precision.verify(lambda w, x: ((x @ w).sum(), {"x": x}), w, x, has_aux=True, dtype=jnp.bfloat16)
        self.assertEqual([leaf.path for leaf in report.leaves], ["output", "aux/x", "grad/w"])
        lost = 2**-12 / (1 + 2**-12)
        for leaf, want in zip(report.leaves, (lost, 0, lost)):
            np.testing.assert_allclose([leaf.error, leaf.baseline_error], want, rtol=1e-3)
        self.assertEqual([leaf.tolerance for leaf in report.leaves], [1.6e-2, 1.6e-2, 0.16])

    def test_a_zero_gradient_passes_and_one_that_underflows_fails(self):
        def f(params, x):
            normed = jax.nn.standardize(x @ params["w"] + params["bias"], 0)
            return normed + 1e-20 * (x @ params["faint"])

        w, x = operands()
        report = precision.verify(f, {"w": w[0], "bias": w[1, 0], "faint": w[1], "steps": np.int32(3)}, x)
        self.assertEqual([leaf.path for leaf in report.leaves if not leaf.ok], ["grad/params/faint"])
        self.assertIn("grad/params/bias", [leaf.path for leaf in report.leaves])

    @parameterized.parameters(sample([1e-4, 1e-5, 1e-6, 1e-12], 1))
    def test_a_small_gradient_that_tf32_scrambles_too_does_not_pass(self, weight):
        f = lambda params, x: x @ params["plain"] + weight * jnp.cos(x @ params["chaotic"])
        w, x = operands()
        report = precision.verify(f, {"plain": w[0], "chaotic": 4000 * w[1]}, x)
        self.assertEqual([leaf.path for leaf in report.leaves if not leaf.ok], ["grad/params/chaotic"])

    def test_a_product_in_a_backward_rule_alone_gets_a_loss_scale(self):
        w, x = operands()
        f = jax.custom_vjp(lambda x: x)
        f.defvjp(lambda x: (x, None), lambda _, dy: ((1e-3 * (1e-4 * dy) @ w[0]) @ w[1],))
        report = precision.verify(f, x)
        self.assertTrue(report.ok, report)
        self.assertGreater(report.scale, 1)

    def test_says_if_nothing_was_cast(self):
        with jax.enable_x64(True):
            report = precision.verify(network(sound), *(jnp.asarray(array, "float64") for array in operands()))
        self.assertStartsWith(str(report), "OK, but no op ran in float16")
        self.assertEqual(report.scale, 1)

    @parameterized.named_parameters(
        ("masks", lambda wrong: jnp.where(np.arange(8) < 6, wrong, -1e9)),
        ("a_counter", lambda wrong: (wrong, jnp.int32(10**9))),
        ("a_large_leaf", lambda wrong: (wrong, jnp.float32(1e9))),
    )
    def test_a_wrong_output_does_not_hide_behind(self, beside):
        self.assertFalse(precision.verify(lambda w, x: beside(jnp.sin(x @ w[0] * 1e4)), *operands(), argnums=None).ok)

    def test_large_results_are_not_taken_for_masks(self):
        precision.verify(lambda w, x: -1e9 * jax.nn.relu(x @ w[0]), *operands(), argnums=None).raise_if_failed()

    @parameterized.parameters(sample(["sgd", "adam"], 1))
    def test_a_sound_step_passes(self, name):
        optimizer, (w, x) = optax.chain(optax.clip_by_global_norm(1), getattr(optax, name)(1e-4)), operands()

        def step(w, x):
            grads = jax.grad(lambda w: jnp.square(network(sound, sound)(w, x) - x).mean())(w)
            return w + optimizer.update(grads, optimizer.init(w))[0]

        precision.verify(step, w, x, argnums=None).raise_if_failed()

    @pytest.mark.long
    def test_a_cotangent_of_ones_would_hide_this(self):
        f = lambda w, x: jax.nn.softmax(underflow_backward(x, w[0]))
        self.assertFalse(precision.verify(f, *operands(), scale=1).ok)

    def test_the_reference_uses_custom_derivatives(self):
        rounded = jax.custom_jvp(lambda x: jnp.round(x))
        rounded.defjvps(lambda dx, *_: dx)
        straight_through_and_reversed = lambda w, x: _gradient_times(-1)(x @ rounded(4 * w[0]))
        precision.verify(straight_through_and_reversed, *operands()).raise_if_failed()

    def test_tolerances(self):
        check = lambda **tolerances: precision.verify(network(sound), *operands(), argnums=None, **tolerances).ok
        self.assertEqual([check(rtol=1e-6), check(rtol=0, atol=1e-2)], [False, True])

    @parameterized.parameters(
        (dict(argnums=2), TypeError, "f was given 2 arguments"),
        (dict(train=True), TypeError, r"pass functools.partial\(f, train=...\)"),
        (dict(has_aux=True), TypeError, "must return a pair"),
        (dict(scale=0), ValueError, "scale must be a positive number"),
        (dict(rtol=-1), ValueError, "rtol must be a number that is not negative"),
    )
    def test_bad_arguments(self, keywords, error, message):
        with self.assertRaisesRegex(error, message):
            precision.verify(network(sound), *operands(), **keywords)

    def test_an_nnx_filter_is_not_argnums(self):
        nnx = import_nnx()
        with self.assertRaisesRegex(TypeError, "argnums takes an int or a tuple of ints"):
            precision.verify(network(sound), *operands(), argnums=nnx.DiffState(0, nnx.Param))


class ReportTest(absltest.TestCase):
    def test_prints_escapes_raises_and_plots(self):
        w, x = large_operands()
        params = {f"<b>{'long_name/' * 9}{i}": w for i in range(6)}
        report = precision.verify(lambda params, x: overflows(next(iter(params.values())), x), params, x)
        lines = str(report).splitlines()
        self.assertLessEqual(max(map(len, lines)), 80)
        self.assertLess(len(lines), 45)
        self.assertStartsWith(lines[0], "FAILED: overflow at verify_test.py:")
        self.assertIn("&lt;b&gt;", report._repr_html_())
        self.assertNotIn("<b>", report._repr_html_())
        with self.assertRaisesWithLiteralMatch(AssertionError, str(report)):
            report.raise_if_failed()
        (ax,) = report.plot(matplotlib.figure.Figure().subplots()).axes
        (mark,) = (text for text in ax.texts if text.get_text().startswith("overflow"))
        self.assertGreater(mark.xy[1], 65504)
        copy = cloudpickle.loads(cloudpickle.dumps(report))
        self.assertEqual((copy, str(copy)), (report, str(report)))
        with self.assertRaisesRegex(ValueError, "pickled.*plot the original"):
            copy.plot()


class SearchTest(parameterized.TestCase):
    @parameterized.parameters([(overflow_forward, None), *sample([(layer, 0) for layer in PLANTED], 0)])
    def test_mends_a_fault_with_at_most_three_pins(self, layer, argnums):
        f = network(sound, scanned(layer))
        policy = precision.search(f, *operands(), argnums=argnums, progress=False)
        precision.verify(f, *operands(), argnums=argnums, policy=policy).raise_if_failed()
        rows = precision.explain(f, *operands(), policy=policy)
        self.assertBetween(sum(row.reason.startswith("pinned") for row in rows), 1, 3)
        self.assertEqual({row.source for row in rows if row.reason.startswith("pinned")}, {marked_line(layer)})

    @pytest.mark.long
    def test_runs_grow_with_the_logarithm_of_the_ops(self):
        def runs(depth):
            f = network(*[sound] * depth, overflow_forward, *[sound] * depth)
            with mock.patch.object(simulation.Simulation, "run", autospec=True, side_effect=run) as counted:
                self.assertLen(precision.search(f, *operands(), argnums=None, rtol=1e-2, progress=False).keep, 1)
            return counted.call_count

        run = simulation.Simulation.run
        self.assertLessEqual(runs(16) - runs(1), 2 * math.log2(16) + 2)

    def test_a_sound_function_keeps_its_policy_and_progress_is_shown(self):
        policy = precision.Policy(jnp.bfloat16)
        with contextlib.redirect_stderr(io.StringIO()) as shown:
            self.assertEqual(
                precision.search(precision.autocast(network(sound), policy), *operands(), argnums=None), policy
            )
        self.assertIn("bfloat16 with 0 pins passes", shown.getvalue())


if __name__ == "__main__":
    absltest.main()
