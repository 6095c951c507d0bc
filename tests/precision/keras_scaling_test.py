"""The `LossScaleOptimizer` of a model under `precision.keras.autocast`."""

import warnings

import jax
import numpy as np
from absl.testing import absltest, parameterized

import precision
from tests.precision import keras_models
from tests.precision.keras_models import QUIET, Case, changes, dense, keras

ROWS, Y = keras_models.ROWS / 2, keras_models.Y / 2  # The first scale does not overflow on these.


def compiled(wrap=precision.keras.autocast, model=None, optimizer=None, loss="mse"):
    model = model or dense()
    model.compile(optimizer or keras.optimizers.SGD(0.1), loss)
    return wrap(model)


def plain(**keywords):
    return compiled(lambda model: model, **keywords)


def fit(model, steps, x=ROWS, y=Y, **keywords):
    model.fit(np.tile(x[:8], (steps, 1)), np.tile(y[:8], (steps, 1)), shuffle=False, **QUIET, **keywords)


def step(model, x=ROWS):
    return changes(model, lambda: fit(model, 1, x))


class RecoveryTest(Case):
    def assert_trains(self, model):
        model.set_weights(dense().get_weights())
        self.assert_moves_alike(step(model), step(plain()))

    @parameterized.parameters((20, 2**-5), (200, 2**-24))
    def test_the_scale_has_a_floor_and_climbs_back(self, skipped, lowest):
        fit(model := compiled(), skipped, np.nan * ROWS)
        self.assertEqual(model.optimizer.dynamic_scale.numpy(), lowest)
        fit(model, 45)
        self.assertEqual(model.optimizer.dynamic_scale.numpy(), 2**15)
        self.assert_trains(model)

    @parameterized.parameters(0.0, 3e-11)
    def test_a_scale_that_was_restored_collapsed_climbs_back(self, scale):
        fit(model := compiled(), 1)
        model.optimizer.dynamic_scale.assign(scale)
        fit(model, 45)
        self.assertEqual(model.optimizer.dynamic_scale.numpy(), 2**15)
        self.assertTrue(np.isfinite(model.get_weights()[0]).all())

    def test_a_scale_that_must_be_low_stays_there(self):
        fit(model := compiled(optimizer=keras.optimizers.SGD(0.0)), 60, y=1e7 * Y)
        scale, applied = model.optimizer.dynamic_scale.numpy(), model.optimizer.iterations.numpy()
        self.assertLess(scale, 1)
        self.assertEqual(60 - applied, 15 - np.log2(scale) + 1)  # One more, in trying to climb.
        self.assertEqual(precision.keras.autocast(model).optimizer.dynamic_scale.numpy(), scale)

    def test_the_remedy_for_a_stall_works_at_once(self):
        x, rate = 1e6 * ROWS, 1e-13
        model = compiled(optimizer=keras.optimizers.SGD(rate))
        with (
            self.assertRaisesRegex(precision.StalledError, "^50 steps in a row"),
            warnings.catch_warnings(action="ignore", category=precision.HeadroomWarning),
        ):
            fit(model, 60, x, callbacks=[precision.keras.Monitor(x, Y)])
        precision.keras.autocast(model, precision.Policy(keep=["head"]))
        self.assertEqual(model.optimizer.dynamic_scale.numpy(), 2**15)
        self.assert_moves_alike(step(model, x), step(plain(optimizer=keras.optimizers.SGD(rate)), x))

    def test_an_earlier_stall_does_not_stop_the_next_fit(self):
        fit(model := compiled(), 10, np.nan * ROWS)
        fit(model, 4, callbacks=[precision.keras.Monitor(ROWS, Y, patience=3)])
        self.assertEqual(model.optimizer.iterations.numpy(), 4)

    def test_a_model_saved_in_a_stall_loads_in_plain_keras(self):
        model, path = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]), self.folder() / "model.keras"
        fit(compiled(model=model), 10, np.nan * ROWS)
        model.save(path)
        self.assert_trains(keras.saving.load_model(path))


class SettingsTest(Case):
    @parameterized.parameters(1e3, np.inf)
    def test_the_steps_between_doublings_may_be_a_float(self, steps):
        model = dense()
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), dynamic_growth_steps=steps)
        model.compile(optimizer, "mse", steps_per_execution=2)
        moves = (changes(each, lambda each=each: fit(each, 2)) for each in (precision.keras.autocast(model), plain()))
        self.assert_moves_alike(*moves)

    def test_exclusions_from_weight_decay_reach_the_inner_optimiser(self):
        def moves(make):
            model = make(optimizer=keras.optimizers.SGD(0.1, weight_decay=1.0), loss=lambda y, p: 0 * p)
            model.optimizer.exclude_from_weight_decay(var_names=["bias"])
            model.layers[0].bias.assign(np.ones(2))
            return step(model)

        for got, want in zip(moves(compiled), moves(plain), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-5)


def loop(model, scaled):
    """How far three steps of a hand-written loop move the weights. Only the gradient is jitted."""
    optimizer = model.optimizer
    if not optimizer.built:
        optimizer.build(model.trainable_variables)

    def loss(weights, state):
        value = ((model.stateless_call(weights, [], ROWS)[0] - Y) ** 2).mean()
        with keras.StatelessScope(list(zip(optimizer.variables, state))):
            return optimizer.scale_loss(value) if scaled else value

    grad, weights, state = jax.jit(jax.grad(loss)), model.get_weights(), [v.value for v in optimizer.variables]
    for _ in range(3):
        weights, state = optimizer.stateless_apply(state, grad(weights, state), weights)
    return [new - old for new, old in zip(weights, model.get_weights())]


class OwnLoopTest(Case):
    @parameterized.parameters(False, True)
    def test_it_must_scale_its_loss(self, after_fit):
        model, reference = compiled(), plain()
        for each in (model, reference) * after_fit:
            fit(each, 1)
        with self.assertWarnsRegex(UserWarning, "Unless the training loop scales its loss by hand"):
            loop(model, scaled=False)
        with warnings.catch_warnings(action="error", category=UserWarning):
            self.assert_moves_alike(loop(model, scaled=True), loop(reference, scaled=False))

    def test_scale_loss_needs_its_scope(self):
        class Unscoped(keras.Sequential):
            def compute_loss_and_updates(self, weights, others, metrics, x, y, *_, **__):
                outputs, others = self.stateless_call(weights, others, x)
                loss = ((outputs - y) ** 2).mean()
                return self.optimizer.scale_loss(loss), (loss, outputs, others, metrics)

        model, reference = compiled(model=Unscoped(dense().layers)), plain()
        with self.assertWarnsRegex(UserWarning, "outside a StatelessScope.*jit fixes the loss's scale"):
            self.assert_moves_alike(*(changes(m, lambda m=m: m.train_on_batch(ROWS, Y)) for m in (model, reference)))
        with self.assertRaisesRegex(ValueError, "outside a StatelessScope.*call it under keras.StatelessScope"):
            fit(model, 1)


if __name__ == "__main__":
    absltest.main()
