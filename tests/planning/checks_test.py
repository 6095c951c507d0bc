"""On a card that the kernels were never tried on, each is compared with `xla` before it is used."""

import concurrent.futures
import json
import pathlib
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized

import jconv
from jconv import store, testing, versions
from jconv.algorithms import Device
from jconv.planning.tuning import checker, checks, profiler
from tests import cases
from tests.planning import fakes
from tests.planning.fakes import KERNEL

SAMPLES = pathlib.Path(__file__).with_name("checks_v1")


class WhichCardsTest(parameterized.TestCase):
    @parameterized.parameters(((9, 0), False), (None, False), ((8, 0), True), ((10, 0), True), ((13, 0), True))
    def test_only_hopper_is_trusted(self, capability, is_untried):
        self.assertEqual(checks.is_untried(Device("cuda", "a card", capability)), is_untried)


class UntriedCardTest(fakes.FakeKernelTestCase):
    """The CPU stands for the card."""

    def setUp(self):
        super().setUp()
        self.untried = self.enter_context(mock.patch.object(checks, "is_untried", return_value=True))
        self.check = self.enter_context(mock.patch.object(profiler, "check", wraps=profiler.check))
        self.warnings = self.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always", UserWarning)
        self.restart()

    def restart(self):
        """Forgets all but the disk."""
        checks._unshared.clear(), checker._warned.clear(), store.warn_once.cache_clear(), self.check.reset_mock()

    def run_layer(self, **keywords):
        """Lowers it afresh, checks its result, and tells whether the program holds the kernel."""
        layer = lambda x, w: jconv.conv(x, w, **fakes.LAYER.keywords, precision="highest", **keywords)
        compiled = jax.jit(layer).lower(self.x, self.w).compile()
        self.kernel.launches.clear()
        self.assert_close(compiled(self.x, self.w), testing.conv(self.x, self.w, **fakes.LAYER.keywords))
        return bool(self.kernel.launches)

    def files(self):
        return list(self.folder.rglob("*.json"))

    def test_a_good_kernel_is_checked_once_and_for_all(self):
        self.assertIn("not checked on this card yet", self.forward_plan().reason)
        self.assertTrue(self.run_layer())
        self.assertEqual(self.check.call_count, 1)
        self.restart()
        self.assertTrue(self.run_layer())
        self.assertEqual((self.check.call_count, self.warnings), (0, []))
        self.assertEqual(self.forward_plan().reason, "the heuristic's choice")
        with mock.patch.object(versions, "__version__", "99.0"):
            self.assertIn("not checked", self.forward_plan().reason)

    def test_a_tried_card_checks_nothing(self):
        self.untried.return_value = False
        self.assertTrue(self.run_layer())
        self.assertEqual((self.check.call_count, self.files()), (0, []))

    @parameterized.parameters(
        ("compile", "failed to compile: RuntimeError: too many registers"),
        ("one wrong cell", "differs from xla's"),
        ("nan", "differs from xla's"),
    )
    def test_a_faulty_kernel_gives_way_with_a_warning_unless_it_is_named(self, fault, reason):
        self.kernel.faults = {1: fault}
        self.assertFalse(self.run_layer())
        (warning,) = self.warnings
        self.assertRegex(str(warning.message), f"{KERNEL} failed its check.*{reason}")
        self.restart()
        self.assertFalse(self.run_layer())
        self.assertIn(reason, self.forward_plan().rejected[KERNEL])
        with self.assertRaisesRegex(jconv.UnsupportedError, reason):
            self.run_layer(algorithm=KERNEL)
        self.assertEqual((self.check.call_count, len(self.warnings)), (0, 1))

    def test_a_named_kernel_raises_at_its_first_use(self):
        self.kernel.faults = {1: "one wrong cell"}
        with self.assertRaisesRegex(jconv.UnsupportedError, "failed its check on this card"):
            self.run_layer(algorithm=KERNEL)
        self.assertEmpty(self.warnings)

    def test_every_pass_fails_with_one_warning_between_them(self):
        self.kernel.fuses, self.kernel.faults = True, dict.fromkeys((None, 1), "compile")
        for got, want in zip(jax.jit(fakes.gradients)(self.x, self.w), fakes.true_gradients(self.x, self.w)):
            self.assert_close(got, want)
        self.assertEqual((self.check.call_count, len(self.warnings)), (4, 1))

    def test_a_faulty_fusion_leaves_the_bare_kernel(self):
        self.kernel.fused_sizes, self.kernel.faults = [8], {8: "nan"}
        layer = lambda x, w: jconv.conv(x, w, jnp.ones(4), **fakes.LAYER.keywords)
        self.assert_close(layer(self.x, self.w), testing.conv(self.x, self.w, **fakes.LAYER.keywords) + 1)
        self.assertEqual(self.launches(layer, self.x, self.w), [("forward", 1, 4)])
        self.assertIn("failed its check", jconv.explain(layer, self.x, self.w)[0].reason)

    def test_want_of_memory_is_not_held_against_a_kernel_for_ever(self):
        self.kernel.faults = {1: "memory"}
        self.assertFalse(self.run_layer())
        self.restart()
        self.kernel.faults = {}
        self.assertTrue(self.run_layer())

    def test_a_kernel_is_not_trusted_without_xlas_result(self):
        with mock.patch.object(profiler, "_operands", side_effect=MemoryError):
            self.assertFalse(self.run_layer())
        self.assertEqual((len(self.warnings), self.files()), (1, []))

    def test_the_heuristic_mode_checks_without_the_disk(self):
        self.kernel.faults = {1: "nan"}
        with jconv.options(tuning="heuristic"):
            self.assertFalse(self.run_layer() or self.run_layer())
        self.assertEqual((self.check.call_count, self.files()), (1, []))

    def test_threads_that_lower_at_once_check_once(self):
        def lower(_):
            with jconv.options(cache_dir=self.folder), jax.default_device("cpu"):
                jax.jit(lambda x, w: fakes.layer(x, w)).lower(self.x, self.w)

        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            list(pool.map(lower, range(3)))
        self.assertEqual((self.check.call_count, len(self.files())), (1, 1))

    def test_a_damaged_file_trusts_nothing_and_is_replaced(self):
        self.kernel.faults = {1: "nan"}
        self.run_layer()
        (path,) = self.files()
        whole = path.read_text()
        entry = json.loads(whole)
        failures = [{"checks": [entry["checks"][0] | {"failure": value}]} for value in (0, "", [])]
        edits = {"format": 2}, {"key": {}}, {"checks": None}, {"checks": [{"algorithm": KERNEL}]}, *failures
        for damaged in "", whole[:200], *(json.dumps(entry | edit) for edit in edits):
            self.restart()
            path.write_text(damaged)
            with self.subTest(damaged), self.assertLogs("absl", "WARNING"):
                self.assertIn("not checked", self.forward_plan().reason)
        self.assertFalse(self.run_layer())
        self.assertEqual(path.read_text(), whole)

    def test_the_sample_of_format_1_is_still_read(self):
        written_with = json.loads(next(SAMPLES.rglob("*.json")).read_text())["key"]["versions"]
        with jconv.options(cache_dir=SAMPLES), mock.patch.object(versions, "of_libraries", return_value=written_with):
            plan = jconv.plan(self.x, self.w, **fakes.LAYER.keywords, precision="highest")
        self.assertEqual((plan.forward.algorithm, plan.forward.reason), (KERNEL, "the heuristic's choice"))
        self.assertIn("too many registers", plan.input_grad.rejected[KERNEL])


class RealKernelTest(fakes.CacheTestCase):
    def test_a_kernel_that_its_device_cannot_compile_does_not_take_the_program_down(self):
        """A CPU that passes for a card of the future."""
        card, cpu = Device("cuda", "X100", (13, 0)), jax.devices("cpu")[0]
        case = cases.depthwise((2, 6, 128), (2,))
        x, w = jax.device_put(case.operands(), cpu)
        self.enter_context(mock.patch.object(Device, "of", return_value=card))
        self.enter_context(mock.patch.object(Device, "local", return_value={card: cpu}))
        with self.assertWarnsRegex(UserWarning, "pallas_rows failed its check on this X100.*failed to compile"):
            self.assert_close(jconv.conv(x, w, **case.keywords), testing.conv(x, w, **case.keywords))


if __name__ == "__main__":
    absltest.main()
