"""The card's clock, with JAX's profiler around a stand-in for CUPTI."""

from unittest import mock

from absl.testing import absltest
from jax.experimental.mosaic.gpu import profiler

from benchmarks import timing
from jconv.planning.tuning import stopwatch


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


if __name__ == "__main__":
    absltest.main()
