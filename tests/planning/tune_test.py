"""Tuning: what is measured, what wins, and that the winner is what runs."""

import concurrent.futures
import contextlib
import io
import operator
import threading
import unittest
from unittest import mock

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized

import jconv
from jconv import algorithms, compat, testing
from jconv.planning import heuristic, options
from jconv.planning.tuning import checks, entries, stopwatch, tuner
from tests import cases
from tests.planning import fakes
from tests.planning.fakes import KERNEL, Tile


class ChoosingTest(fakes.FakeKernelTestCase):
    @parameterized.named_parameters(("jitted", jax.jit), ("eager", lambda f: f), ("accelerated", jconv.accelerate))
    def test_the_next_call_runs_the_winner(self, wrap):
        f = wrap(fakes.layer)
        self.assertEqual(self.launches(f, self.x, self.w), [("forward", 1, 4)])
        self.times = {2: 50}
        (row,) = jconv.tune(f, self.x, self.w)
        self.assertEqual((row.op, row.algorithm, row.time_us, row.heuristic_time_us), ("forward", KERNEL, 50, 100))
        self.assertEqual(self.launches(f, self.x, self.w), [("forward", 2, 4)])
        self.assertEqual(self.forward_plan().config, Tile(2))
        self.assertEqual(self.forward_plan().rejected["xla"], f"it took 100.0 µs, and {KERNEL} 50.0 µs")

    def test_a_gain_within_the_noise_does_not_displace_the_heuristic(self):
        self.times = {2: 99, "xla": 98}
        jconv.tune(fakes.layer, self.x, self.w)
        self.assertEqual(self.forward_plan().config, Tile(1))

    def test_one_slow_round_does_not_displace_the_heuristic(self):
        self.times, hiccups = {2: 150, "xla": 150}, [5000.0]
        clock = lambda run, *rest: hiccups.pop() if hiccups else self._clock(run, *rest)
        with mock.patch.object(stopwatch, "for_platform", lambda platform: clock):
            jconv.tune(fakes.layer, self.x, self.w)
        self.assertEqual(self.forward_plan().config, Tile(1))

    @parameterized.parameters(
        ("compile", "failed to compile: RuntimeError: too many registers"),
        ("memory", "ran out of memory"),
        ("one wrong cell", "differs from xla's"),
        ("nan", "differs from xla's"),
    )
    def test_a_faulty_candidate_cannot_win(self, fault, reason):
        self.kernel.sizes, self.kernel.faults, self.times = [1], {1: fault}, {1: 1}
        with self.assertLogs("absl", "WARNING"):
            timings = jconv.tune(fakes.layer, self.x, self.w)
        self.assertIn(reason, timings[0].trials[0].failure)
        self.assertIn(f"Skipped {KERNEL}", str(timings))
        self.assertIn(reason, self.forward_plan().rejected[KERNEL])
        self.assertEqual(self.launches(fakes.layer, self.x, self.w), [])

    @parameterized.parameters(
        (dict(joint=100, xla=60), ["both_grads"], 100),  # Each pass is faster on xla, but not the two together.
        (dict(joint=100, xla=30), [], 60),
    )
    def test_tuning_is_never_slower_than_the_joint_kernel(self, times, launched, time_us):
        self.kernel.fuses, self.times = True, times
        row = jconv.tune(fakes.gradients, self.x, self.w)[-1]
        self.assertEqual((row.op, row.time_us, row.heuristic_time_us), ("both_grads", time_us, 100))
        self.assertEqual([name for name, *_ in self.launches(fakes.gradients, self.x, self.w)], launched)
        for got, want in zip(fakes.gradients(self.x, self.w), fakes.true_gradients(self.x, self.w)):
            self.assert_close(got, want)

    def test_a_pass_tuned_alone_does_not_break_up_the_joint_kernel(self):
        self.kernel.fuses, self.times = True, dict(xla=50)
        jconv.tune(jax.grad(fakes.loss), self.x, self.w)
        self.assertEqual(self.launches(fakes.gradients, self.x, self.w), [("both_grads", None, 4)])

    @parameterized.parameters((True, KERNEL), (False, "xla"))
    def test_a_kernel_that_the_heuristic_puts_last_is_timed_on_an_untried_card(self, is_untried, winner):
        self.enter_context(mock.patch.object(checks, "is_untried", return_value=is_untried))
        self.enter_context(mock.patch.object(heuristic, "ranking", lambda problem: ["xla", "shifts", KERNEL]))
        self.times[2] = 10
        jconv.tune(fakes.layer, self.x, self.w)
        self.assertEqual(self.forward_plan().algorithm, winner)

    def test_a_named_algorithm_has_its_tiles_tuned(self):
        self.times = {2: 50, "xla": 1}
        with jconv.options(algorithm=KERNEL):
            (row,) = jconv.tune(fakes.layer, self.x, self.w)
            self.assertEqual({trial.algorithm for trial in row.trials}, {KERNEL})
            self.assertEqual(self.forward_plan().config, Tile(2))

    def test_a_stored_winner_yields_to_later_options(self):
        self.kernel.sizes, self.times = [2, 1], {1: 10, "xla": 50}
        jconv.tune(fakes.layer, self.x, self.w)
        self.assertEqual(self.forward_plan().workspace_bytes, 1000)
        with jconv.options(workspace_limit=999):
            self.assertEqual(self.forward_plan().algorithm, "xla")
        with jconv.options(algorithm="shifts"):
            self.assertEqual(self.forward_plan().algorithm, "shifts")

    def test_equal_layers_are_measured_once_and_f_never_runs(self):
        def f(x, w):
            jax.debug.callback(self.fail)
            return fakes.layer(fakes.layer(x, w), w)

        shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (self.x, self.w)]
        with contextlib.redirect_stderr(io.StringIO()) as stderr:
            self.assertLen(jconv.tune(f, *shapes), 1)
        self.assertIn("100%", stderr.getvalue())
        self.timed.clear()
        self.assertEqual(jconv.tune(f, *shapes, reuse=True)[0].time_us, 100)
        self.assertEmpty(self.timed)

    def test_a_lax_convolution_is_tuned_as_accelerate_runs_it(self):
        f = lambda x, w: jax.lax.conv_general_dilated(x, w, (1,), "SAME", None, None, ("NWC", "WIO", "NWC"), 4)
        self.times = {2: 50}
        jconv.tune(f, self.x, self.w)
        self.assertEqual(self.launches(jconv.accelerate(f), self.x, self.w), [("forward", 2, 4)])


class FusedTest(fakes.FakeKernelTestCase):
    def setUp(self):
        super().setUp()
        self.kernel.fused_sizes = [8, 9]
        self.operands, self.keywords = (self.x, self.w, jnp.arange(4.0) / 8), fakes.LAYER.keywords
        self.f = lambda *operands: jconv.conv(*operands, **self.keywords)

    def assert_all_say(self, algorithm, size, fused=("conv", "bias")):
        forward, (row,) = jconv.plan(*self.operands, **self.keywords).forward, jconv.explain(self.f, *self.operands)
        self.assertEqual((forward.algorithm, forward.config, forward.fused), (algorithm, size and Tile(size), fused))
        self.assertEqual((row.algorithm, row.workspace_bytes, row.fused), (algorithm, forward.workspace_bytes, fused))
        self.assertEqual(self.launches(self.f, *self.operands), [("forward", size, 4)] if size else [])

    def test_tilings_are_tuned_apart_from_those_of_the_bare_pass(self):
        self.times = {"xla": 10, 9: 50}
        self.assertEqual(jconv.tune(self.f, self.x, self.w)[0].algorithm, "xla")
        self.assert_all_say(KERNEL, 8)
        (row,) = jconv.tune(self.f, *self.operands)
        self.assertEqual((row.time_us, row.heuristic_time_us, row.fused), (50, 100, ("conv", "bias")))
        self.assert_all_say(KERNEL, 9)
        with jconv.options(workspace_limit=500):
            self.assert_all_say(KERNEL, 9)

    def test_a_fused_kernel_that_loses_to_the_unfused_plan_is_not_taken(self):
        self.times = {"unfused xla": 60}
        (row,) = jconv.tune(self.f, *self.operands)
        self.assertEqual((row.algorithm, row.time_us, row.heuristic_time_us, row.fused), ("xla", 60, 100, ()))
        self.assert_all_say("xla", None, fused=())
        self.assertIn("fuses conv > bias would be slower", jconv.explain(self.f, *self.operands)[0].reason)
        self.assert_close(
            self.f(*self.operands), testing.conv(self.x, self.w, **self.keywords) + self.operands[2], rtol=1e-3
        )

    def test_a_fused_kernel_that_its_model_expects_to_lose_is_not_taken(self):
        for fused_us, size in [(100.5, 8), (150, 1)]:
            expected_us = lambda problem, config, us=fused_us: us if problem.work.is_fused else 100
            self.kernel.TRAITS = algorithms.Traits(fuses=True, expected_us=expected_us)
            self.assertEqual(jconv.plan(*self.operands, **self.keywords).forward.config, Tile(size))

    def test_profile_measures_them_while_compiling(self):
        self.times = {9: 50}
        with jconv.options(tuning="profile"):
            self.f(*self.operands)
            self.assert_all_say(KERNEL, 9)

    def test_profile_measures_no_pass_that_a_composition_does_not_use(self):
        with jconv.options(tuning="profile"):
            jconv.conv_filter_grad(self.x, self.x, self.w.shape, input_activation="relu", **self.keywords)
        self.assertEqual({plan.problem.pass_name for plan in self.timed}, {"filter_grad"})

    def test_wrong_kernels_give_way_to_the_bare_pass(self):
        self.kernel.faults = {8: "one wrong cell", 9: "compile"}
        with self.assertLogs("absl", "WARNING"):
            (row,) = jconv.tune(self.f, *self.operands)
        self.assertLen([trial for trial in row.trials if trial.failure], 2)
        self.assert_all_say(KERNEL, 1, fused=())

    def test_a_tuned_bare_winner_is_not_fused_behind_the_plans_back(self):
        self.times = {1: 50}
        with mock.patch.object(heuristic, "ranking", lambda problem: ["xla", KERNEL, "shifts"]):
            jconv.tune(self.f, *self.operands)
            self.assert_all_say(KERNEL, 1, fused=())


@unittest.skipUnless(cases.ON_GPU or compat.HAS_GPU_INTERPRETER, "interpreting kernels needs JAX 0.11")
class RealFusedKernelsTest(fakes.CacheTestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jconv.options(interpret=not cases.ON_GPU))
        case = cases.depthwise((1, 4, 128), (2,), dtype="float16")
        self.operands = (*case.operands(), *(cases.random((128,), seed=seed) for seed in (2, 3)))
        steps = dict(input_activation="relu6", activation="silu", **case.keywords)
        layer = lambda x, w, bias, scale: jconv.fused_conv(x, w, bias, input_scale=scale, **steps)
        self.gradients = jax.grad(lambda *operands: layer(*operands).sum(), range(4))

    def test_they_pass_the_check_against_the_composition(self):
        untimed = mock.patch.object(stopwatch, "for_platform", lambda platform: lambda *_: 1.0)
        with mock.patch.object(tuner, "_PROMISING", (2, 1)), untimed:
            rows = jconv.tune(self.gradients, *self.operands)
        self.assertEqual([(row.op, bool(row.fused)) for row in rows], [("forward", True), ("both_grads", True)])
        self.assertEqual([trial.failure for row in rows for trial in row.trials], [None] * 8)
        self.assertCountEqual([len(trial.config.kernels) for trial in rows[1].trials if trial.config], [1, 2])

    def test_explain_follows_a_fusion_that_loses_unused_gradients(self):
        for kept, ops in [([1], ["filter_grad"]), ([0, 1], ["input_grad", "filter_grad"])]:
            rows = jconv.explain(lambda *a, kept=kept: operator.itemgetter(*kept)(self.gradients(*a)), *self.operands)
            self.assertEqual([row.op for row in rows if row.fused], ["forward", *ops])


class ModesTest(fakes.FakeKernelTestCase):
    def test_heuristic_never_touches_the_disk(self):
        self.times = {2: 50}
        jconv.tune(fakes.layer, self.x, self.w)
        with jconv.options(tuning="heuristic"), mock.patch.object(entries, "folder", side_effect=AssertionError):
            self.assertEqual(self.launches(fakes.layer, self.x, self.w), [("forward", 1, 4)])
            with self.assertRaisesRegex(ValueError, "tuning='heuristic'.*another tuning mode"):
                jconv.tune(fakes.layer, self.x, self.w)

    def test_cached_never_measures(self):
        fakes.layer(self.x, self.w)
        self.assertEmpty(self.timed)
        self.assertEmpty(self.entries())

    def test_profile_measures_the_promising_and_exhaustive_all_but_only_on_a_miss(self):
        self.kernel.sizes, self.times = list(range(1, 8)), {2: 50, 7: 20}
        for mode, winner, measures in [("profile", 2, True), ("exhaustive", 7, True), ("profile", 7, False)]:
            self.timed.clear()
            with jconv.options(tuning=mode):
                compiled = jax.jit(lambda x, w: fakes.layer(x, w)).lower(self.x, self.w).compile()
            self.assertEqual(bool(self.timed), measures)
            self.assertEqual(self.launches(compiled, self.x, self.w), [("forward", winner, 4)])

    def test_reports_exports_and_absent_cards_measure_nothing(self):
        with jconv.options(tuning="exhaustive", algorithm="xla"):
            self.assertIn("not measured yet", self.forward_plan().reason)
            jconv.explain(fakes.gradients, self.x, self.w)
            jax.export.export(jax.jit(fakes.gradients))(self.x, self.w)
            jax.jit(fakes.gradients).trace(self.x, self.w).lower(lowering_platforms=("tpu",))
        self.assertEmpty(self.timed)


class RealAlgorithmsTest(fakes.CacheTestCase):
    @parameterized.product(
        case=[cases.Case((2, 6, 5, 3), (3, 2), 4, stride=2), cases.depthwise((2, 9, 8), (3,), dtype="float16")],
        tuning=options.TUNING_MODES,
    )
    def test_every_mode_gives_the_reference_results(self, case, tuning):
        with jconv.options(tuning=tuning):
            self.check(case)
        self.assertEqual(bool(self.entries()), tuning in ("profile", "exhaustive"))
        for entry in self.entries().values():
            self.assertEmpty([record for record in entry["timings"] if "failure" in record])

    @parameterized.parameters("int8", "bfloat16", "float32", "float64")
    def test_sound_candidates_pass_the_check(self, dtype):
        x, w = cases.depthwise((2, 9, 8), (3,), dtype=dtype).operands()
        with jax.enable_x64(dtype == "float64"), jconv.options(tuning="exhaustive"):
            (row,) = jconv.tune(lambda x, w: jconv.conv(x, w, groups=8), x, w)
        self.assertContainsSubset({"shifts", "matmul"}, {trial.algorithm for trial in row.trials})
        self.assertEmpty([trial for trial in row.trials if trial.failure])

    def test_two_threads_tune_and_run_a_thousand_calls_each(self):
        together = threading.Barrier(2, timeout=120)

        def work(settings, case):
            x, w = case.operands()
            f = lambda x, w: jconv.conv(x, w, **case.keywords, precision="highest")
            with jconv.options(cache_dir=self.folder, **settings):
                together.wait()
                (row,) = jconv.tune(f, x, w)
                self.assertEqual(jconv.explain(f, x, w)[0].algorithm, row.algorithm)
                operands = jnp.asarray(x), jnp.asarray(w)
                results = {jax.device_get(f(*operands)).tobytes(): None for _ in range(1000)}
                self.assert_close(f(x, w), testing.conv(x, w, **case.keywords))
            return row.algorithm, len(results)

        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            named = pool.submit(work, dict(algorithm="matmul"), cases.Case((2, 6, 3), (3,), 4))
            free = pool.submit(work, dict(tuning="profile"), fakes.LAYER)
        self.assertEqual(named.result(), ("matmul", 1))
        self.assertEqual(free.result()[1], 1)
        self.assertLen(self.entries(), 2)


if __name__ == "__main__":
    absltest.main()
