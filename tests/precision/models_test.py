import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import absltest, parameterized

import precision
from precision.policy import PRODUCTS
from tests.cases import sample
from tests.libraries import import_nnx
from tests.precision import networks
from tests.transforms.programs import normal, relative_error

MODELS = ["mobilenet", *sample([name for name in networks.LOSSES if name != "mobilenet"], 0)]


class ModelsTest(parameterized.TestCase):
    @parameterized.parameters(MODELS)
    def test_a_sound_model_runs_in_half_and_has_no_fault(self, name):
        loss, args = networks.LOSSES[name]()
        products = [row for row in precision.explain(loss, *args) if row.op in PRODUCTS]
        self.assertEqual({row.compute_dtype.name for row in products}, {"float16"})
        precision.verify(loss, *args, has_aux=True).raise_if_failed()

    @pytest.mark.long
    def test_a_whole_step_updates_weights_and_statistics_as_float32_does(self):
        loss, (params, stats, x) = networks.mobilenet()
        optimizer = optax.sgd(1e-4, momentum=0.9)

        def step(params, stats, opt_state):
            grads, stats = jax.grad(loss, has_aux=True)(params, stats, x)
            updates, opt_state = optimizer.update(grads, opt_state)
            return optax.apply_updates(params, updates), stats, opt_state

        before = params, stats, optimizer.init(params)
        change = lambda after: jax.tree.map(np.subtract, after, before)
        with jax.default_matmul_precision("highest"):
            want = change(jax.jit(step)(*before))
        for got_part, want_part in zip(change(precision.autocast(step)(*before)), want):
            self.assertLess(relative_error(got_part, want_part), 2e-2)

    def test_nnx_batch_norm_and_dropout_state_survive(self):
        nnx = import_nnx()

        def make():
            rngs = nnx.Rngs(0)
            layers = nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
            return nnx.Sequential(*layers)

        loss = lambda model, x: jnp.square(model(x) - x).mean()
        step = nnx.jit(lambda model, x: precision.value_and_grad(precision.autocast(loss))(scale, model, x)[:2])
        model, twin, x, scale = make(), make(), normal(0, 16, 4), precision.LossScale(256)
        plain, values = nnx.jit(nnx.value_and_grad(loss)), []
        for _ in range(2):
            got = step(model, x)
            self.assertLess(relative_error(got, plain(twin, x)), 4e-3)
            values.append(got[0])
        self.assertNotEqual(*values)
        self.assertLess(relative_error(model.layers[1].mean[...], twin.layers[1].mean[...]), 4e-3)

    def test_the_pass_takes_steps_in_proportion_to_the_ops(self):
        def calls(depth):
            def f(x, w):
                for _ in range(depth):
                    x = x + jnp.tanh(x @ w) * w[0]
                return x

            fast, count = precision.autocast(f, precision.Policy(keep=["w:mul"])), iter(range(10**9))
            sys.setprofile(lambda *_: next(count))
            try:
                jax.eval_shape(fast, normal(0, 4, 4), normal(1, 4, 4))
            finally:
                sys.setprofile(None)
            return next(count)

        calls(1)
        self.assertLess(calls(100), 11 * calls(10))


if __name__ == "__main__":
    absltest.main()
