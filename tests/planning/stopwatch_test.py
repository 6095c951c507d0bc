"""The card's clock, with JAX's profiler around a stand-in for CUPTI."""

from unittest import mock

from absl.testing import absltest
from jax.experimental.mosaic.gpu import profiler

import jconv
from benchmarks import timing
from jconv import store
from jconv.planning.tuning import stopwatch
from tests.planning import fakes

FOR_PLATFORM = stopwatch.for_platform


class KernelTimeTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.launched = []
        cupti = self.enter_context(mock.patch.object(profiler, "mosaic_gpu_lib"))._mosaic_gpu_ext
        cupti._cupti_init.side_effect = self.launched.clear
        cupti._cupti_get_timings.side_effect = lambda finalize: list(self.launched)

    def launch(self, ms):
        self.launched += [("convolve", ms), ("add", 0.002)]

    def test_the_tuner_takes_the_mean_and_counts_the_gaps(self):
        clock = stopwatch.for_platform("cuda")
        self.assertAlmostEqual(clock(lambda i: self.launch([0.01, 0.02, 0.06][i]), 3, 2), 30 + 2 + 2 * 1)

    def test_a_benchmark_takes_the_median_over_its_inputs_in_turn(self):
        us, kernels = timing.kernel_time(self.launch, [(0.01,), (0.02,), (0.06,)], calls=6)
        self.assertAlmostEqual(us, 20 + 2)
        self.assertEqual({name: round(us, 6) for name, us in kernels.items()}, {"convolve": 30, "add": 2})


class BusyCuptiTest(fakes.FakeKernelTestCase):
    def tune_by_the_wall_clock(self):
        store.warn_once.cache_clear()
        with (
            mock.patch.object(profiler, "mosaic_gpu_lib") as library,
            mock.patch.object(stopwatch, "for_platform", lambda platform: FOR_PLATFORM("cuda")),
            mock.patch.object(stopwatch, "_wall_time", self._clock),
            self.assertLogs("absl", "WARNING") as logs,
        ):
            library._mosaic_gpu_ext._cupti_init.side_effect = RuntimeError("CUPTI has another subscriber")
            jconv.tune(fakes.layer, self.x, self.w)
        self.assertIn("not stored", logs.output[0])

    def test_wall_times_serve_the_process_but_never_reach_the_disk(self):
        self.times = {"xla": 7}
        self.tune_by_the_wall_clock()
        self.assertEqual((self.forward_plan().reason, self.entries()), ("tuned: 7.0 µs", {}))
        with jconv.options(algorithm=fakes.KERNEL):
            jconv.tune(fakes.layer, self.x, self.w)
        (entry,) = self.entries().values()
        self.assertEqual({record["algorithm"] for record in entry["timings"]}, {fakes.KERNEL})

    def test_wall_times_do_not_displace_the_cards(self):
        jconv.tune(fakes.layer, self.x, self.w)
        before, self.times = self.entries(), {"xla": 7}
        self.tune_by_the_wall_clock()
        self.assertEqual((self.forward_plan().reason, self.entries()), ("tuned: 100.0 µs", before))


if __name__ == "__main__":
    absltest.main()
