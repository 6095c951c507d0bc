"""Keras models that train under `precision.keras.autocast`."""

import os
import pickle
import subprocess
import sys
import warnings
from unittest import mock

import jax
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import precision
from jconv.testing import assert_close
from tests.precision.keras_models import (
    ODD,
    QUIET,
    ROWS,
    Case,
    X,
    Y,
    changes,
    dense,
    keras,
    layers,
    network,
    product_dtypes,
    telltale,
    with_weights,
)
from tests.project.files import ROOT, run_page


class FitTest(Case):
    def test_training_follows_float32(self):
        """The weights, the norm's statistics and dropout's seed, over four steps."""
        plain, fast = network(), precision.keras.autocast(network())
        moves, losses = [], []
        for model in plain, fast:
            model.compile(keras.optimizers.SGD(0.1), "mse")
            moves.append(changes(model, lambda m=model: m.fit(X, Y, epochs=2, shuffle=False, **QUIET)))
            losses.append(model.history.history["loss"])
        self.assert_moves_alike(*moves[::-1])
        np.testing.assert_allclose(*losses, rtol=2e-3)
        np.testing.assert_array_equal(fast.non_trainable_variables[-1], plain.non_trainable_variables[-1])

    @parameterized.parameters("before", "after")
    def test_all_three_run_in_half_however_it_was_compiled(self, when):
        model = telltale()
        if when == "before":
            model.compile(keras.optimizers.SGD(0.0), "mae")
            self.assertEqual(model.predict(ODD, **QUIET)[0, 0], 2049)
        self.assertIs(precision.keras.autocast(model), model)
        if when == "after":
            model.compile(keras.optimizers.SGD(0.0), "mae")
        self.assertIsInstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
        outputs = model.predict(ODD, **QUIET)
        self.assertEqual((outputs[0, 0], outputs.dtype), (2048, np.float32))
        self.assertEqual(model.evaluate(ODD, 0 * ODD, **QUIET), 2048)
        self.assertEqual(model.fit(ODD, 0 * ODD, **QUIET).history["loss"], [2048])

    def test_tiny_gradients_survive_and_an_overflow_is_skipped(self):
        model = precision.keras.autocast(dense())
        model.compile(keras.optimizers.SGD(1e7), "mse", loss_weights=1e-8)
        w, x, y = np.float64(model.get_weights()[0]), ROWS[:8], Y[:8]
        assert_close(changes(model, lambda: model.train_on_batch(x, y))[0], -0.1 * x.T @ (x @ w - y) / 8, 5e-3)
        self.assertFalse(changes(model, lambda: model.train_on_batch(1e6 * x, y))[0].any())
        self.assertEqual(model.optimizer.dynamic_scale.numpy(), 2**14)

    def test_a_step_that_overflows_leaves_the_statistics_alone(self):
        model = precision.keras.autocast(keras.Sequential([keras.Input((4,)), dense(), layers.BatchNormalization()]))
        model.compile("sgd", "mse")
        for move in changes(model, lambda: model.train_on_batch(1e6 * ROWS, Y)):
            np.testing.assert_array_equal(move, 0)

    def test_where_the_optimiser_is_left_alone(self):
        for choice, keywords in (dict(dtype="bfloat16"), {}), ({}, dict(auto_scale_loss=False)):
            model = precision.keras.autocast(dense(), **choice)
            model.compile("sgd", "mse", **keywords)
            self.assertIsInstance(model.optimizer, keras.optimizers.SGD)
        model = dense()
        model.compile(own := keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=4), "mse")
        for dtype in "float16", "bfloat16":
            self.assertIs(precision.keras.autocast(model, dtype=dtype).optimizer, own)

    def test_the_dtype_follows_the_models_own_and_the_last_call(self):
        model = dense()
        self.assertEqual(product_dtypes(precision.keras.autocast(model), ROWS), {"float16"})
        self.assertEqual(product_dtypes(precision.keras.autocast(model, dtype="bfloat16"), ROWS), {"bfloat16"})
        mixed = precision.keras.autocast(dense(dtype="mixed_bfloat16"))
        mixed.compile("sgd", "mse")
        self.assertIsInstance(mixed.optimizer, keras.optimizers.SGD)

    @parameterized.parameters("head", "net/head", "model/head/kernel")
    def test_a_pin_names_a_layer_or_a_weight(self, pin):
        model = precision.keras.autocast(telltale(), precision.Policy(keep=[pin]))
        self.assertEqual(product_dtypes(model, ODD), {"float32"})

    def test_a_layers_new_setting_counts_once_it_is_compiled(self):
        model = precision.keras.autocast(telltale())
        model.predict(ODD, **QUIET)
        model.layers[1].activation = keras.ops.negative
        model.compile()
        self.assertEqual(model.predict(ODD, **QUIET)[0, 0], -2048)

    def test_a_model_that_was_trained_before_is_saved_and_resumed(self):
        model, path = keras.Sequential([keras.Input((4,)), layers.Dense(2)]), self.folder() / "model.keras"
        model.compile("adam", "mse")
        model.train_on_batch(ROWS, Y)
        precision.keras.autocast(model).train_on_batch(ROWS, Y / 2)
        model.save(path)
        with warnings.catch_warnings(action="error", category=UserWarning):
            loaded, copied = keras.saving.load_model(path), pickle.loads(pickle.dumps(model))
        self.assertEqual(product_dtypes(loaded, ROWS), {"float32"})
        for each in loaded, copied:
            jax.tree.map(
                np.testing.assert_array_equal, *([v.numpy() for v in m.optimizer.variables] for m in (each, model))
            )
        self.assertEqual(loaded.optimizer.iterations.numpy(), 2)
        for each in model, precision.keras.autocast(loaded):
            each.train_on_batch(ROWS, Y / 2)
        jax.tree.map(np.testing.assert_array_equal, loaded.get_weights(), model.get_weights())

    def test_masks_and_added_losses_reach_the_loss(self):
        def loss(wrap):
            head = layers.Dense(2, kernel_initializer="zeros", activity_regularizer="l2", kernel_regularizer="l1")
            model = wrap(with_weights(keras.Sequential([keras.Input((6, 4)), layers.Masking(), head])))
            model.compile("sgd", "mse", weighted_metrics=["mae"])
            return model.evaluate(
                X[:, 0] * (np.arange(6) < 2)[:, None], X[:, 1, :, :2] + np.arange(6)[:, None], **QUIET
            )

        np.testing.assert_allclose(loss(precision.keras.autocast), loss(lambda model: model), rtol=1e-3)

    def test_a_train_step_of_the_users_must_scale_its_loss(self):
        class Unscaled(keras.Sequential):
            def train_step(self, state, data):
                weights, others, optimizer, metrics = state
                grads = jax.grad(lambda weights: self.stateless_call(weights, others, data[0])[0].sum())(weights)
                weights, optimizer = self.optimizer.stateless_apply(optimizer, grads, weights)
                return {}, (weights, others, optimizer, metrics)

        model = precision.keras.autocast(Unscaled(dense().layers))
        model.compile(keras.optimizers.SGD(1.0), "mse")
        with self.assertRaisesRegex(ValueError, "Unscaled.train_step does not scale its loss"):
            model.train_on_batch(ROWS, Y)
        model.compile(keras.optimizers.SGD(1.0), "mse", auto_scale_loss=False)
        assert_close(changes(model, lambda: model.train_on_batch(ROWS, Y))[0][:, 0], -ROWS.sum(0), 2e-3)

    def test_a_loss_of_the_users_must_be_scaled_too_or_run_in_bfloat16(self):
        class Unscaled(keras.Sequential):
            def compute_loss_and_updates(self, weights, others, metrics, x, *_, **__):
                y, others = self.stateless_call(weights, others, x)
                return y.sum(), (y.sum(), y, others, metrics)

        model = precision.keras.autocast(Unscaled(dense().layers))
        model.compile(keras.optimizers.SGD(1.0), "mse")
        with self.assertRaisesRegex(ValueError, "does not scale its loss.*or use bfloat16"):
            model.train_on_batch(ROWS, Y)
        precision.keras.autocast(model, dtype="bfloat16")
        assert_close(changes(model, lambda: model.train_on_batch(ROWS, Y))[0][:, 0], -ROWS.sum(0), 2e-2)

    def test_a_step_that_passes_the_model_and_its_optimiser_by_gets_warnings(self):
        class Aside(keras.Sequential):
            def train_step(self, state, data):
                return {}, state

        model = precision.keras.autocast(Aside(dense().layers))
        model.compile("sgd", "mse")
        with warnings.catch_warnings(record=True, action="always") as caught:
            model.train_on_batch(ROWS, Y)
        for part in "nothing scales its loss", "autocast does not reach it":
            self.assertIn(part, " ".join(str(each.message) for each in caught))

    def test_errors(self):
        with self.assertRaisesRegex(TypeError, "must be a keras.Model, but is a Dense"):
            precision.keras.autocast(layers.Dense(2))
        with self.assertRaisesRegex(ValueError, "compile it first"):
            precision.keras.verify(model := dense(), ROWS, Y)
        with self.assertRaisesRegex(TypeError, "Monitor has no keyword 'evry'"):
            precision.keras.Monitor(ROWS, evry=2)
        uses = (
            precision.keras.autocast,
            lambda m: precision.keras.verify(m, ROWS),
            lambda m: precision.autocast(m)(ROWS),
        )
        with mock.patch.object(keras.backend, "backend", lambda: "torch"):
            for use in *uses, precision.keras.Monitor:
                with self.assertRaisesRegex(RuntimeError, "Keras runs on 'torch'; set KERAS_BACKEND=jax"):
                    use(model)


@pytest.mark.long
class LongFitTest(Case):
    def moves(self, wrap, **keywords):
        model = wrap(network())
        model.compile(keras.optimizers.SGD(0.1), "mse", **keywords)
        return model, changes(model, lambda: model.fit(X, Y, shuffle=False, **QUIET))

    @parameterized.parameters(dict(run_eagerly=True), dict(jit_compile=False), dict(steps_per_execution=2))
    def test_other_ways_to_compile(self, **keywords):
        self.assert_moves_alike(self.moves(precision.keras.autocast, **keywords)[1], self.moves(lambda m: m)[1])

    @parameterized.parameters(("mixed_float16", 2e-2), ("mixed_bfloat16", 0.15))
    def test_kerass_own_mixed_precision(self, name, rtol):
        _, want = self.moves(lambda model: model)
        self.addCleanup(keras.config.set_dtype_policy, "float32")
        keras.config.set_dtype_policy(name)
        self.assert_moves_alike(self.moves(precision.keras.autocast)[1], want, rtol)

    def test_stock_callbacks(self):
        model, path = precision.keras.autocast(keras.Sequential([layers.Dense(2)])), self.folder()
        model.compile("adam", "mse")
        callbacks = [
            precision.keras.Monitor(ROWS, Y),
            keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 * (epoch == 0)),
            keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True),
            keras.callbacks.ModelCheckpoint(path / "best.weights.h5", save_weights_only=True),
            keras.callbacks.CSVLogger(path / "log.csv"),
        ]
        history = model.fit(ROWS, Y / 4, epochs=5, validation_data=(ROWS, Y), callbacks=callbacks, **QUIET).history
        self.assertLen(history["val_loss"], 2)
        self.assertIn("headroom", (path / "log.csv").read_text())
        model.set_weights([0 * w for w in model.get_weights()])
        model.load_weights(path / "best.weights.h5")
        self.assertAlmostEqual(model.evaluate(ROWS, Y, **QUIET), history["val_loss"][0], places=6)

    def test_another_back_end(self):
        program = "import keras, precision; precision.keras.autocast(keras.Sequential())"
        env = os.environ | {"KERAS_BACKEND": "numpy"}
        done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=env, capture_output=True, text=True)
        self.assertIn("Keras runs on 'numpy'", done.stderr)


class DataParallelTest(Case):
    def test_four_devices_train_as_one(self):
        def run(wrap):
            model = wrap(network())
            model.compile(keras.optimizers.SGD(0.1), "mse")
            return model, changes(model, lambda: model.fit(X, Y, shuffle=False, **QUIET))

        _, want = run(lambda model: model)
        with keras.distribution.DataParallel(devices=keras.distribution.list_devices("cpu")).scope():
            model, got = run(precision.keras.autocast)
            self.assertLen(model.trainable_variables[0].value.devices(), 4)
        self.assert_moves_alike(got, want)


@pytest.mark.long
class PageTest(Case):
    def test_its_examples_run(self):
        page = run_page("docs/keras.md")
        self.assertTrue(page["report"].ok)
        self.assertIn("headroom", page["history"].history)
        self.assertIn(("input_scale", "input_bias", "silu", "conv"), [row.fused for row in page["rows"]])


if __name__ == "__main__":
    absltest.main()
