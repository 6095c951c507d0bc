"""The fit of the row kernel's cost model, on times that the model itself made from planted constants."""

import dataclasses
import functools
import json
import pathlib
import tempfile

import numpy as np
from absl.testing import absltest

from benchmarks import fit_costs
from benchmarks.catalog import Layer
from jconv.algorithms.mosaic.rows import cost, search

# Bound by memory, by instructions and by latency, with channels that are and are not aligned.
LAYERS = (
    Layer("", (128, 56, 56, 144), (3, 3)),
    Layer("", (64, 14, 14, 384), (7, 7), dtype="float32"),
    Layer("", (32, 28, 28, 72), (5, 5), stride=2),
    Layer("", (1, 14, 14, 128), (3, 3)),
    Layer("", (8, 4096, 512), (4,), causal=True),
)
_FACTORS = np.exp(np.random.default_rng(0).uniform(-0.4, 0.4, len(dataclasses.fields(cost.Constants))))
PLANTED = cost.Constants(*(_FACTORS * dataclasses.astuple(cost.H100)).tolist())


@functools.cache
def rows():
    """As `benchmarks.tilings` writes them."""
    rng, found = np.random.default_rng(1), []
    for layer in LAYERS:
        for kind in "forward", "both_grads":
            tilings = list(search.block_shapes(fit_costs.task_of(layer, kind)))
            for tiling in (tilings[i] for i in rng.integers(len(tilings), size=25)):
                chunks, repeats = rng.choice(search.shares(tiling)).tolist()
                config = vars(tiling.config) | dict(chunks=chunks, repeats=repeats)
                us = cost.timer(tiling, PLANTED)(chunks, repeats)
                found.append(dict(layer=dataclasses.asdict(layer), kind=kind, config=config, error=1e-4, us=us))
    return found


class FitTest(absltest.TestCase):
    def read(self, rows):
        path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "tilings.jsonl")
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return fit_costs.read(path)

    def test_recovers_the_planted_constants(self):
        fitted = fit_costs.fit(self.read(rows()))
        for name, planted in vars(PLANTED).items():
            self.assertAlmostEqual(getattr(fitted, name) / planted, 1, delta=0.01, msg=name)

    def test_sees_through_noise(self):
        exact = self.read(rows())
        noise = np.exp(0.03 * np.random.default_rng(2).standard_normal(len(exact)))
        fitted = fit_costs.fit([each._replace(us=each.us * factor) for each, factor in zip(exact, noise)])
        rms = lambda constants: np.sqrt(np.mean(fit_costs.log_errors(exact, constants) ** 2))
        self.assertGreater(rms(cost.H100), 0.05)
        self.assertLess(rms(fitted), 0.015)

    def test_regret_is_the_picks_time_over_the_best(self):
        measured = self.read(rows()[:25])
        self.assertEqual(fit_costs.regret(measured, PLANTED), 1)
        inverted = [each._replace(us=1 / each.us) for each in measured]
        times = [each.us for each in measured]
        self.assertAlmostEqual(fit_costs.regret(inverted, PLANTED), max(times) / min(times))

    def test_a_tiling_with_a_wrong_result_is_left_out(self):
        self.assertLen(self.read([rows()[0], rows()[1] | dict(error=float("inf"))]), 1)

    def test_too_few_measurements_are_refused(self):
        with self.assertRaisesRegex(ValueError, "3 measurements cannot settle 20 constants"):
            fit_costs.fit(self.read(rows()[:3]))


if __name__ == "__main__":
    absltest.main()
