"""A program's kernels are foreseen, and lowered in other processes to the same text."""

import multiprocessing
import os
from unittest import mock

import jax
import jax.numpy as jnp
import loky
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jconv
import precision
from benchmarks import models
from jconv import store
from jconv.primitives import forms, workers
from tests.planning.targets_test import lowered_for_cuda
from tests.transforms.fusions import at_any_size, under_a_mesh


def layers(x):
    """Three kernels, of which one comes twice."""
    for taps in 2, 3, 2, 4:
        x = jconv.conv(x, x[0, :taps, None] * 1.0, groups=128, padding="SAME", algorithm="pallas_rows")
    return x


def training(name):
    network = models.NETWORKS[name].shrunk()
    variables = jax.eval_shape(network.model.init, jax.random.key(0), x := np.ones(network.shape, "float32"))
    f = precision.autocast(lambda variables: network.model.apply(variables, x, mutable=True)[0].sum())
    return jax.grad(f), variables


def fail(*_, **__):
    raise ValueError


def crash(*_, **__):
    os._exit(1)


class WorkersTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.x = np.ones((2, 6, 128), "float32")
        self.enter_context(mock.patch.object(store, "folder", return_value=None))
        self.enter_context(mock.patch.object(loky, "cpu_count", return_value=3))
        self.enter_context(mock.patch.multiple(workers, _LEAST=2, _LEAST_JOBS=2))
        self.lower = self.enter_context(
            mock.patch.object(forms.Order, "lower", autospec=True, side_effect=forms.Order.lower)
        )

    def lowered(self):
        """The program, and how many of its kernels this process lowered."""
        self.lower.reset_mock()
        jax.clear_caches()
        return lowered_for_cuda(layers, self.x), self.lower.call_count

    @pytest.mark.every_jax
    def test_workers_give_the_text_that_one_process_does(self):
        name = "jax_hlo_source_file_canonicalization_regex"
        self.addCleanup(jax.config.update, name, getattr(jax.config, name))
        jax.config.update(name, ".*/")
        with jax.enable_x64(), jax.numpy_rank_promotion("raise"):
            by_workers = self.lowered()
            with mock.patch.object(loky, "cpu_count", return_value=2):
                alone = self.lowered()
        self.assertEqual((by_workers[1], alone[1]), (0, 3))
        self.assertTrue(by_workers[0] == alone[0])

    @parameterized.parameters(
        (forms, "lower_for_another", fail, False),
        (forms, "lower_for_another", crash, True),
        (store, "versions", lambda: ("edited since",), False),
        (multiprocessing.current_process(), "_config", multiprocessing.current_process()._config | {"daemon": 1}, True),
    )
    def test_what_they_cannot_do_is_done_here(self, owner, name, value, warns):
        with mock.patch.object(owner, name, value), mock.patch.object(store, "warn_once") as warn:
            text, count = self.lowered()
        self.assertEqual((text.count("@mosaic_gpu"), count, warn.called), (3, 3, warns))

    def test_none_is_started_for_few_kernels_or_stored_ones(self):
        for patch in mock.patch.object(workers, "_LEAST_JOBS", 4), mock.patch.object(store, "has", return_value=True):
            with patch, mock.patch.object(loky, "ProcessPoolExecutor") as pool:
                self.assertEqual(self.lowered()[1], 3)
            pool.assert_not_called()

    def assert_foreseen(self, f, *args):
        foreseen, lowered = [], []

        def lower(order):
            lowered.append(order)
            stand_in = jax.jit(lambda *_: [jnp.zeros(out.shape, out.dtype) for out in results], keep_unused=True)
            results = jax.eval_shape(order.kernel.run, *(types := [jax.ShapeDtypeStruct(*t) for t in order.types]))
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                return stand_in.lower(*types).as_text(), [(out.shape, out.dtype.name) for out in results]

        self.lower.side_effect = lower
        with mock.patch.object(workers, "start", lambda _, jobs: foreseen.extend(jobs) or {}):
            lowered_for_cuda(f, *args)
        self.assertGreater(len(foreseen), 2)
        self.assertEqual(foreseen, list(dict.fromkeys(lowered)))

    @parameterized.parameters("efficientnet_b0", "convnext_t")
    def test_just_the_kernels_of_a_training_step_are_foreseen(self, name):
        with jconv.options(target="sm_90"), at_any_size():
            self.assert_foreseen(*training(name))

    @pytest.mark.every_jax
    def test_they_are_foreseen_inside_calls_and_on_shards(self):
        loop = lambda x: jax.lax.scan(lambda x, _: (jax.checkpoint(layers)(x), None), x, length=2)[0]
        self.assert_foreseen(jax.grad(lambda x: loop(x).sum()), self.x)
        with under_a_mesh(jax.sharding.AxisType.Auto):
            self.assert_foreseen(layers, jax.device_put(self.x, jax.P("data")))


if __name__ == "__main__":
    absltest.main()
