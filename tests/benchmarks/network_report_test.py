"""The tables of whole networks on the page on performance."""

import math

from absl.testing import absltest, parameterized

from benchmarks import models, network_report


def row(contender, ms=1, **fields):
    defaults = dict(model="unet", shape=[64, 32, 32, 3], platform="H100, JAX", right=True, error=0.01, peak_bytes=2e9)
    return defaults | dict(contender=contender, ms=ms) | fields


class NetworkReportTest(parameterized.TestCase):
    @parameterized.parameters(
        ([row("hand_cast", 30), row("torch_compile", 40, kernels_ms=20)], ["3.00×", "2.00×"]),
        ([row("hand_cast", 15, kernels_ms=5), row("torch_compile", 40, kernels_ms=20)], ["1.50×", "1.50×"]),
        ([row("hand_cast", 15), row("hand_cast_buffers", 9), row("torch_compile", 40)], ["0.90×", "0.90×"]),
        ([row("hand_cast", 15)], ["1.50×", "–"]),
        ([row("hand_cast", 15), row("torch_compile", 1, right=False)], ["1.50×", "–"]),
    )
    def test_the_best_peer_is_jax_by_the_clock_or_the_kernels_of_pytorch(self, peers, ratios):
        self.assertEqual(network_report.speed_ups([row("jconv", 10), *peers]), ratios)

    @parameterized.parameters((0.9, "WRONG"), (math.nan, "unchecked"))
    def test_a_result_that_is_not_right_is_marked_and_has_no_ratio(self, error, mark):
        rows = [row("jconv", 10, right=False, error=error), row("hand_cast", 20), row("torch_compile", 30)]
        self.assertIn(f"| U-Net | 64 of 32×32 | 10.0 ({mark}) | 20.0 | 30.0 | – | – |", network_report.steps(rows))

    def test_a_first_start_has_a_ratio_and_a_restart_a_difference(self):
        times = [("jconv", "cold", 50), ("jconv", "warm", 9), ("hand_cast", "cold", 40), ("hand_cast", "warm", 3)]
        table = network_report.restart([row(name, cache=cache, s=s) for name, cache, s in times])
        self.assertIn("| 50.0 | 40.0 | 1.25× | 9.0 | 3.0 | +6.0 |", table)

    def test_a_later_run_replaces_only_its_own_rows(self):
        runs = [{"steps": [row("jconv", 1), row("hand_cast", 2)]}, {"steps": [row("jconv", 3)]}, {"inference": []}]
        want = {"steps": [row("jconv", 3), row("hand_cast", 2)], "inference": []}
        self.assertEqual(network_report.merged(runs), want)

    def test_runs_of_two_cards_are_not_merged(self):
        with self.assertRaisesRegex(ValueError, "one card.*H100.*H200"):
            network_report.merged([{"steps": [row("jconv")]}, {"steps": [row("hand_cast", platform="H200, JAX")]}])

    def test_only_a_run_of_every_network_replaces_a_table(self):
        page, rows = "<!-- steps -->\nold\n<!-- end -->\n", [row("jconv", model=name) for name in models.NETWORKS]
        written = network_report.with_tables(page, {"steps": rows})
        self.assertEqual(written, page.replace("old\n", network_report.steps(rows)))
        with self.assertRaisesRegex(ValueError, "'steps' would lose .*resnet50"):
            network_report.with_tables(page, {"steps": rows[1:]})


if __name__ == "__main__":
    absltest.main()
