"""The benchmarks' networks, and their PyTorch twins."""

import dataclasses
import math

import jax
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from flax import traverse_util

from benchmarks import models, runners, trainers
from jconv import testing
from tests import libraries
from tests.cases import sample

# Those of torchvision's models.
PUBLISHED = dict(
    resnet50=25_557_032, resnext50=25_028_904, convnext_t=28_589_128, mobilenet_v2=3_504_872, efficientnet_b0=5_288_548
)


@dataclasses.dataclass(frozen=True)
class Varied(models.Network):
    """No two vectors are alike, so that a twin which mixes them up differs."""

    def variables(self, train):
        rng = np.random.default_rng(1)
        shift = lambda path, leaf: rng.uniform(0, 0.3 * (path[-1] != "kernel"), leaf.shape).astype(np.float32)
        return traverse_util.path_aware_map(lambda path, leaf: leaf + shift(path, leaf), super().variables(train))


class ModelsTest(parameterized.TestCase):
    @parameterized.parameters(*PUBLISHED.items())
    def test_has_as_many_parameters_as_the_published_network(self, name, count):
        shapes = jax.eval_shape(models.MODELS[name].init, jax.random.key(0), np.zeros((1, 32, 32, 3), np.float32))
        self.assertEqual(sum(leaf.size for leaf in jax.tree.leaves(shapes["params"])), count)


class TwinsTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        torch = libraries.require("torch")
        self.enter_context(torch.enable_grad())  # A runner turns gradients off for its process.

    def small(self, name):
        return Varied(**vars(models.NETWORKS[name].shrunk()))

    @parameterized.parameters(sample(list(models.NETWORKS), 3))
    def test_gives_the_same_loss_and_gradients(self, name):
        (loss, grads), (want_loss, want) = (
            make(self.small(name)).first_step() for make in trainers.REFERENCES.values()
        )
        self.assertTrue(math.isclose(loss, want_loss, rel_tol=1e-5), (loss, want_loss))
        self.assertCountEqual(grads, want)
        self.assertLess(trainers.grad_error(grads, want), 1e-3)
        largest = max(np.abs(grad).max() for grad in want.values())  # Some vectors have no gradient but noise.
        for path, grad in want.items():
            np.testing.assert_allclose(grads[path], grad, atol=1e-4 * largest, err_msg=path)

    @parameterized.parameters(sample(list(models.NETWORKS), 4, seed=1))
    def test_gives_the_same_logits_in_inference(self, name):
        made = [make(self.small(name)) for make in runners.REFERENCES.values()]
        testing.assert_close(*(runner.fetch(runner.call()) for runner in made), 1e-5)

    @parameterized.parameters(*models.NETWORKS)
    @pytest.mark.long
    def test_compiles_as_one_graph(self, name):
        """A break in the graph would slow the peer down."""
        import torch

        from benchmarks.models import twins

        network = self.small(name)
        twin, x = twins.twin(network, network.variables(train=True)), torch.tensor(network.inputs())
        torch.compiler.reset()
        torch.testing.assert_close(torch.compile(twin, fullgraph=True, backend="eager")(x), twin(x))

    def test_weights_that_do_not_fit_are_refused(self):
        from benchmarks.models import twins

        variables = models.NETWORKS["resnext50"].shrunk().variables(train=True)
        with self.assertRaisesRegex(ValueError, r"Conv_0/kernel is \(3, 3, 4, 8\), but the twin has \(3, 3, 8, 8\)"):
            twins.twin(models.NETWORKS["resnet50"].shrunk(), variables)


if __name__ == "__main__":
    absltest.main()
