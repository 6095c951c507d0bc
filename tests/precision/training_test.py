import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized

import tests  # noqa: F401  Four devices, also when this file runs alone.
from precision import LossScale, skip_nonfinite, value_and_grad
from tests.libraries import import_nnx


def half_product(w, x):
    return (x.astype(jnp.float16) @ w.astype(jnp.float16)).astype(jnp.float32)


class ValueAndGradTest(parameterized.TestCase):
    def test_matches_jax(self):
        def loss(w, x, *, power):
            return ((x * w["a"]) ** power).sum(), {"x": x}

        args = {"a": jnp.array([1.0, 2.0])}, jnp.array([3.0, 4.0])
        value, grads, scale = value_and_grad(loss, (0, 1), has_aux=True)(LossScale(), *args, power=2)
        chex.assert_trees_all_equal((value, grads), jax.value_and_grad(loss, (0, 1), has_aux=True)(*args, power=2))
        self.assertTrue(scale.finite)

    def test_rescues_a_gradient_that_underflows(self):
        step = value_and_grad(lambda w, x: 2.0**-30 * half_product(w, x).sum())
        one = jnp.ones((1, 1))
        self.assertEqual(step(LossScale(1), one, one)[1], 0)
        self.assertEqual(step(LossScale(), one, one)[1], 2.0**-30)

    def test_the_scale_falls_below_one(self):
        step = jax.jit(value_and_grad(lambda w, x: 1e6 * half_product(w, x).sum()))
        scale, w = LossScale(), jnp.ones((1, 1))
        for _ in range(25):
            _, grad, scale = step(scale, w, w)
            if not scale.finite:
                self.assertEqual(scale.select(w - grad, w), w)
        self.assertTrue(scale.finite)
        self.assertEqual(scale.value, 1 / 16)
        np.testing.assert_allclose(grad, 1e6, rtol=1e-3)

    def test_a_bad_loss_shows_in_the_gradients(self):
        _, grad, scale = value_and_grad(lambda w: w + jnp.inf)(LossScale(), 1.0)
        self.assertFalse(scale.finite)
        self.assertTrue(jnp.isnan(grad))

    def test_a_bad_loss_shows_in_each_arguments_gradients(self):
        tree = {"empty": jnp.ones(0), "w": jnp.ones(3)}
        _, grads, _ = value_and_grad(lambda a, b: (a["w"] + b["w"]).sum() + jnp.inf, (0, 1))(LossScale(), tree, tree)
        self.assertTrue(all(jnp.isnan(grad["w"]).all() for grad in grads))

    def test_one_bad_leaf_among_many_of_its_shape(self):
        update = jax.jit(LossScale().update)
        for bad in range(4):
            self.assertEqual(update([np.float32([1, np.inf if i == bad else 1]) for i in range(3)]).finite, bad == 3)

    def test_all_devices_agree(self):
        step = value_and_grad(lambda w, x: (w * x).sum(), axis_name="data")
        devices = jax.vmap(step, in_axes=(None, None, 0), axis_name="data")
        _, grads, scales = devices(LossScale(8), jnp.ones(1), jnp.array([[1.0], [jnp.inf], [2.0]]))
        self.assertEqual(scales.value.tolist(), [4, 4, 4])
        self.assertFalse(jnp.isfinite(grads).any())

    def test_the_scale_is_replicated_under_shard_map(self):
        mesh, spec = jax.sharding.Mesh(jax.devices(), ("data",)), jax.sharding.PartitionSpec
        step = value_and_grad(lambda w, x: (w * x).sum(), axis_name="data")
        sharded = jax.shard_map(
            lambda *args: step(*args)[1:], mesh=mesh, in_specs=(spec(), spec(), spec("data")), out_specs=spec()
        )
        x = jnp.ones(jax.device_count())
        grad, scale = jax.jit(sharded)(LossScale(8), jnp.ones(1), x)
        self.assertEqual((grad, scale.value), (len(x), 8))
        self.assertEqual(jax.jit(sharded)(LossScale(8), jnp.ones(1), x.at[-1].set(jnp.nan))[1].value, 4)

    def test_equinox_module(self):
        model, x = eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0)), jnp.ones(2)
        loss = lambda model, x: model(x).sum()
        _, grads, _ = eqx.filter_jit(value_and_grad(loss))(LossScale(), model, x)
        chex.assert_trees_all_close(grads, eqx.filter_grad(loss)(model, x))

    def test_nnx_state_advances_only_on_finite_steps(self):
        nnx = import_nnx()
        model = nnx.BatchNorm(2, momentum=0.5, rngs=nnx.Rngs(0))
        loss = lambda model, x: (model(x) ** 3).sum()
        step, x = nnx.jit(value_and_grad(loss)), jnp.array([[1.0, 2.0], [3.0, 6.0], [8.0, 4.0]])
        want = nnx.grad(loss)(nnx.clone(model), x)
        _, grads, scale = step(LossScale(), model, x)
        chex.assert_trees_all_close(grads, want, rtol=1e-5)
        np.testing.assert_allclose(model.mean[...], [2, 2], rtol=1e-6)
        self.assertFalse(step(scale, model, x * jnp.inf)[2].finite)
        np.testing.assert_allclose(model.mean[...], [2, 2], rtol=1e-6)

    @parameterized.parameters(
        (lambda: value_and_grad(jnp.sum)(jnp.ones(2)), "first argument must be a LossScale"),
        (lambda: value_and_grad(jnp.sum, 1)(LossScale(), 1.0), "only 1 positional"),
        (lambda: value_and_grad(jnp.sum)(LossScale(), jnp.arange(2)), "no float array"),
        (lambda: value_and_grad(lambda w: (w, w))(LossScale(), 1.0), "has_aux=True"),
        (lambda: skip_nonfinite(optax.adam), "such as optax.adam"),
    )
    def test_mistakes(self, call, message):
        with self.assertRaisesRegex(TypeError, message):
            call()


class SkipNonfiniteTest(absltest.TestCase):
    def test_takes_optaxs_keywords_and_grads(self):
        optimizer, w = skip_nonfinite(optax.sgd(0.5)), jnp.ones(2)
        for keyword in "updates", "grads":
            updates, _ = optimizer.update(**{keyword: w}, state=optimizer.init(w), params=w)
            np.testing.assert_array_equal(updates, -w / 2)
        with self.assertRaisesRegex(TypeError, r"update\(updates, state"):
            optimizer.update(w)

    def test_bad_steps_leave_no_trace_in_accumulation_clipping_or_decay(self):
        optimizer = optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1)), 2)

        def train(optimizer, grads):
            def step(carry, grad):
                updates, state = optimizer.update(grad, carry[1], carry[0])
                return (optax.apply_updates(carry[0], updates), state), None

            return jax.lax.scan(step, (jnp.ones(3), optimizer.init(jnp.ones(3))), grads)[0]

        good = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)
        mixed = np.insert(good, [0, 3, 3, 6], [0, np.inf, np.nan], axis=0)
        chex.assert_trees_all_close(train(skip_nonfinite(optimizer), mixed), train(optimizer, good), rtol=1e-6)


if __name__ == "__main__":
    absltest.main()
