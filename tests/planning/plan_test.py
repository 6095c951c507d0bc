"""`plan`, `explain`, `options` and `build_info`."""

import collections
import concurrent.futures
import inspect
import json
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jconv
from jconv import algorithms, compat
from jconv.planning import options
from jconv.planning.tuning import cache
from jconv.spec import PASSES
from tests import cases
from tests.planning import fakes
from tests.planning.fakes import KERNEL, Tile, gradients, layer, loss


def shapes(case):
    w = (*case.taps, case.x[-1] // case.groups, case.out)
    return jax.ShapeDtypeStruct(case.x, case.dtype), jax.ShapeDtypeStruct(w, case.dtype)


def summed_with_a_custom_rule(x, w):
    f = jax.custom_vjp(lambda x: layer(x, w))
    f.defvjp(lambda x: (f(x), None), lambda _, dy: (layer(dy, w),))
    return jax.value_and_grad(lambda x: f(x).sum())(x)


PROGRAMS = {
    "forward": layer,
    "gradients": gradients,
    "one_gradient": jax.grad(loss, 1),
    "one_gradient_unused": lambda x, w: gradients(x, w)[0],
    "forward_unused": jax.grad(lambda x, w: layer(x, w).sum(), (0, 1)),
    "jvp": lambda x, w: jax.jvp(layer, (x, w), (x + 1, w + 1)),
    "vmap": lambda x, w: jax.vmap(layer, (0, None))(x, w),
    "checkpoint": jax.grad(jax.checkpoint(loss), (0, 1)),
    "unused_in_a_scan": lambda x, w: lax.map(lambda x: gradients(x, w), x[None])[1],
    "custom_vjp": summed_with_a_custom_rule,
}


class AgreementTest(fakes.FakeKernelTestCase):
    @parameterized.parameters(list(PROGRAMS))
    def test_explain_lists_what_is_launched(self, name):
        self.kernel.fuses = True
        rows = [row for row in jconv.explain(PROGRAMS[name], self.x, self.w) if "not compiled" not in row.reason]
        self.assertEmpty(self.kernel.launches)
        listed = collections.Counter("both_grads" if "both gradients" in row.reason else row.op for row in rows)
        listed["both_grads"] //= 2
        launched = self.launches(jax.jit(PROGRAMS[name]), self.x, self.w)
        self.assertEqual(+listed, collections.Counter(name for name, *_ in launched))

    def test_each_pass_can_be_forced_on_its_own(self):
        self.kernel.fuses = True
        with jconv.options(algorithm={"input_grad": "xla"}):
            plan = jconv.plan(self.x, self.w, **fakes.LAYER.keywords)
            self.assertEqual([getattr(plan, name).algorithm for name in PASSES], [KERNEL, "xla", KERNEL])
            self.assertEqual(plan.input_grad.rejected[KERNEL], "'xla' was asked for by name")
            self.assertEqual(self.launches(gradients, self.x, self.w), [("filter_grad", 1, 4), ("forward", 1, 4)])

    def test_workspace_limit_picks_a_smaller_tiling_and_then_another_algorithm(self):
        self.assertEqual(self.forward_plan().workspace_bytes, 1000)
        with jconv.options(workspace_limit=500):
            self.assertEqual((self.forward_plan().config, self.forward_plan().workspace_bytes), (Tile(2), 500))
            self.assertEqual(self.launches(layer, self.x, self.w), [("forward", 2, 4)])
        with jconv.options(workspace_limit=499):
            self.assertIn("needs 500 bytes of workspace, above workspace_limit=499", self.forward_plan().reason)
            self.assertEqual(self.launches(layer, self.x, self.w), [])

    def test_a_named_algorithm_over_the_limit_raises_alike_everywhere(self):
        uses = [self.forward_plan, lambda: jconv.explain(layer, self.x, self.w), lambda: layer(self.x, self.w)]
        for use in [*uses, lambda: jconv.tune(layer, self.x, self.w)]:
            refusal = self.assertRaisesRegex(jconv.UnsupportedError, "above workspace_limit=0")
            with jconv.options(algorithm=KERNEL, workspace_limit=0), refusal:
                use()

    def test_options_are_part_of_jits_key_and_derivatives_inherit_them(self):
        jitted = jax.jit(layer)
        self.assertLen(self.launches(jitted, self.x, self.w), 1)
        with jconv.options(algorithm="xla"):
            self.assertEmpty(self.launches(jitted, self.x, self.w))
            y, pull_back = jax.vjp(layer, self.x, self.w)
        self.assertEmpty(self.launches(pull_back, y))


class PlanTest(fakes.CacheTestCase):
    @parameterized.product(
        case=[
            cases.Case((8, 56, 56, 64), (3, 3), 64, dtype="float16"),
            cases.Case((8, 56, 56, 64), (3, 3), 64, dtype="int8"),
            cases.depthwise((128, 56, 56, 96), (7, 7), padding="SAME", dtype="bfloat16"),
        ],
        platform=["cpu", "cuda"],
    )
    def test_every_other_algorithm_has_a_reason_and_the_plan_repeats(self, case, platform):
        plan = jconv.plan(*shapes(case), **case.keywords, platform=platform)
        self.assertEqual(plan, jconv.plan(*shapes(case), **case.keywords, platform=platform))
        for chosen in (plan.forward, plan.input_grad, plan.filter_grad):
            self.assertCountEqual([chosen.algorithm, *chosen.rejected], algorithms.NAMES)
            self.assertTrue(all(chosen.rejected.values()))
            self.assertIsInstance(chosen.workspace_bytes, int)
        self.assertLessEqual(max(map(len, str(plan).splitlines())), 80)

    @parameterized.parameters(
        (1, "float16", "cuda", None, "matmul"),
        (1, "bfloat16", "cuda", None, "matmul"),
        (1, "float16", "cuda", "xla", "xla"),
        (3, "float16", "cuda", None, "xla"),
        (1, "float32", "cuda", None, "xla"),
        (1, "float16", "cpu", None, "xla"),
    )
    def test_a_half_1x1_layer_is_a_matrix_product_on_a_gpu(self, taps, dtype, platform, named, algorithm):
        x, w = shapes(cases.Case((8, 56, 56, 8), (taps, taps), 32, dtype=dtype))
        with jconv.options(target="portable"):
            plan = jconv.plan(x, w, algorithm=named, platform=platform)
        self.assertEqual([getattr(plan, name).algorithm for name in PASSES], [algorithm] * 3)

    @parameterized.parameters(
        (1, 10.0, "matmul", {"xla": "it took 3.0 µs plus about 15 to launch, and matmul 10.0 µs"}),
        (1, 30.0, "xla", {"matmul": "it took 30.0 µs, and xla 3.0 µs plus about 15 to launch"}),
        (3, 2.0, "matmul", {"xla": "it took 3.0 µs, and matmul 2.0 µs"}),
        (3, 10.0, "xla", {"matmul": "it took 10.0 µs, and xla 3.0 µs"}),
    )
    def test_measurements_of_a_1x1_layer_count_cudnns_launch(self, taps, matmul_us, algorithm, rejected):
        x, w = shapes(cases.Case((1, 56, 56, 8), (taps, taps), 32, dtype="float16"))
        timings = {("xla", "null"): 3.0, ("matmul", '{"images": null}'): matmul_us}
        with mock.patch.object(cache, "lookup", return_value=timings), jconv.options(target="portable"):
            forward = jconv.plan(x, w, platform="cuda").forward
        self.assertEqual(forward.algorithm, algorithm)
        self.assertDictContainsSubset(rejected, forward.rejected)

    def test_an_approximate_algorithm_runs_only_if_it_is_allowed_however_fast_it_was(self):
        case = cases.depthwise((1, 40, 40, 2), (15, 15), padding="SAME")
        forward = lambda **named: jconv.plan(*shapes(case), **case.keywords, **named, platform="cpu").forward
        timings = {(name, '{"images": null}'): 9.0 for name in algorithms.NAMES} | {("fft", '{"images": null}'): 1.0}
        for measured in ({}, timings):
            with mock.patch.object(cache, "lookup", return_value=measured):
                self.assertIn("options(approximate=True)", forward().rejected["fft"])
                self.assertEqual(forward(algorithm="fft").algorithm, "fft")
        with jconv.options(approximate=True), mock.patch.object(cache, "lookup", return_value=timings):
            self.assertEqual(forward().algorithm, "fft")

    def test_a_refusal_is_the_plans_sentence(self):
        x, w = cases.Case((2, 6, 3), (3,), 4).operands()
        with self.assertRaises(jconv.UnsupportedError) as raised:
            jconv.conv(x, w, algorithm="shifts")
        self.assertIn(jconv.plan(x, w).forward.rejected["shifts"], str(raised.exception))

    def test_the_compiled_program_keeps_to_the_workspace_limit(self):
        x, w = shapes(cases.Case((64, 16, 16, 8), (5, 5), 8))

        def scratch_bytes(limit):
            with jconv.options(algorithm="matmul", workspace_limit=limit), jax.default_device(jax.devices("cpu")[0]):
                return jax.jit(jconv.conv).lower(x, w).compile().memory_analysis().temp_size_in_bytes

        self.assertLessEqual(scratch_bytes(2**20), 2**20)
        self.assertGreater(scratch_bytes(None), 2**20)

    def test_an_empty_batch(self):
        self.assertEqual(jconv.plan(np.ones((0, 4, 1)), np.ones((3, 1, 1))).filter_grad.algorithm, "none")

    def test_rows_name_the_users_line_and_what_jconv_does_not_see(self):
        def model(x, w, train):
            y = jconv.conv(x, w, algorithm="matmul")
            return lax.conv(y, w, (1,), "SAME") if train else y

        first = inspect.getsourcelines(model)[1]
        ours, theirs = jconv.explain(model, np.ones((3, 5, 3)), np.ones((3, 3, 3)), True)
        self.assertEqual((ours.source, ours.algorithm), (f"{__file__}:{first + 1}", "matmul"))
        self.assertEqual((theirs.source, theirs.algorithm), (f"{__file__}:{first + 2}", "xla"))
        self.assertIn("jconv.accelerate would use", theirs.reason)

    def test_mistakes(self):
        with self.assertRaisesRegex(TypeError, "pass the function"):
            jconv.explain(jnp.ones(3))
        with self.assertRaisesRegex(ValueError, "platform must be one of.*'cuda'"):
            jconv.plan(*shapes(fakes.LAYER), groups=4, platform="nvidia")
        with self.assertRaisesRegex(ValueError, "did you mean 'cuda'"):
            jconv.plan(*shapes(fakes.LAYER), groups=4, platform="gpu")
        with self.assertRaisesRegex(TypeError, "jax.ShapeDtypeStruct"):
            jconv.plan((1, 8, 4), (3, 4, 4))
        with self.assertRaisesRegex(TypeError, "call explain"):
            jconv.plan(jconv.conv, *shapes(fakes.LAYER))
        with self.assertRaisesRegex(ValueError, "pass groups=4"):
            jconv.plan(*shapes(fakes.LAYER))

    def test_build_info(self):
        info = jconv.build_info()
        self.assertEqual(json.loads(json.dumps(info)), info)
        self.assertEqual((info["jconv"], info["jax"]), (jconv.__version__, jax.__version__))
        self.assertContainsSubset({"xla", "shifts", "matmul"}, info["algorithms"])
        for key in ("cuda", "cudnn", "compute_capability"):
            self.assertEqual(info[key] is not None, cases.ON_GPU)
        if not cases.ON_GPU:
            self.assertNotIn("pallas_rows", info["algorithms"])
        if compat.HAS_GPU_INTERPRETER:
            with jconv.options(interpret=True):
                self.assertCountEqual(jconv.build_info()["algorithms"], algorithms.NAMES)


class OptionsTest(fakes.CacheTestCase):
    def test_blocks_nest_and_belong_to_their_thread(self):
        with jconv.options(deterministic=True, algorithm="xla"):
            with jconv.options(algorithm={"forward": "matmul"}), concurrent.futures.ThreadPoolExecutor(1) as pool:
                self.assertEqual(options.current().algorithm, ("matmul", "xla", "xla"))
                self.assertTrue(options.current().deterministic)
                self.assertEqual(pool.submit(options.current).result(), options.Options())
            self.assertEqual(options.current().algorithm, ("xla",) * 3)
            with jconv.options(algorithm={"forward": None}):
                self.assertEqual(options.current().algorithm, (None, "xla", "xla"))

    @parameterized.parameters(
        (dict(tuning="profil"), "did you mean 'profile'"),
        (dict(algorithm="XLA"), "did you mean 'xla'"),
        (dict(algorithm={"backward": "xla"}), "a key of algorithm"),
        (dict(workspace_limit=-1), "whole number of bytes"),
        (dict(workspace_limit="1GB"), "whole number of bytes"),
        (dict(workspace_limit=True), "whole number of bytes"),
        (dict(deterministic="yes"), "True or False"),
        (dict(accumulate="int8"), "accumulate must be one of"),
        (dict(accumulate="halfish"), "accumulate must be one of"),
        (dict(cache_dir=3), "cache_dir must be a path"),
    )
    def test_a_bad_value_is_named(self, settings, message):
        with self.assertRaisesRegex((ValueError, TypeError), message), jconv.options(**settings):
            pass

    def test_determinism_contradicts_cudnns_gradients(self):
        x, w = shapes(cases.Case((8, 16, 16, 8), (3, 3), 8))
        with jconv.options(deterministic=True):
            self.assertIn("atomics", jconv.plan(x, w, platform="cuda").filter_grad.rejected["xla"])
            with self.assertRaisesRegex(jconv.UnsupportedError, "deterministic=True"):
                jconv.plan(x, w, algorithm="xla", platform="cuda")

    @parameterized.parameters((4, "matmul"), (5, "xla"))
    def test_determinism_avoids_a_forward_pass_that_xla_takes_for_a_filter_gradient(self, size, algorithm):
        x, w = shapes(cases.Case((8, size, size, 8), (3, 3), 8))
        with jconv.options(deterministic=True):
            self.assertEqual(jconv.plan(x, w, platform="cuda").forward.algorithm, algorithm)

    @parameterized.product(depthwise=[False, True], dtype=["float16", "float32"] if cases.ON_GPU else ["float32"])
    def test_deterministic_gradients_of_a_tree_of_layers_are_bit_equal(self, depthwise, dtype):
        shape = (32, 28, 28, 64) if cases.ON_GPU else (2, 6, 4)
        taps, channels = (3,) * (len(shape) - 2), shape[-1]
        groups = channels if depthwise else 1
        x = cases.random(shape, dtype)
        w = (cases.random((14, *taps, channels // groups, channels)) / np.sqrt(9 * channels / groups)).astype(dtype)

        def tree(x, w):
            nodes = [x]
            for i in range(14):
                nodes.append(jconv.conv(nodes[i // 2], w[i], padding="SAME", groups=groups))
            return jnp.sin(sum(nodes[7:])).astype("float32").sum() / 64

        with jconv.options(deterministic=True):
            jitted = jax.jit(jax.grad(tree, (0, 1)))
            runs = [jax.device_get(jitted(x, w)) for _ in range(5)]
        self.assertTrue(all(np.isfinite(grad).all() and grad.any() for grad in runs[0]))
        self.assertLen({b"".join(grad.tobytes() for grad in run) for run in runs}, 1)


if __name__ == "__main__":
    absltest.main()
