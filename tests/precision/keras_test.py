"""Keras models under `precision.keras`, and as arguments of plain `autocast` and `verify`."""

import os
import pathlib
import pickle
import subprocess
import sys
import tempfile
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jconv
import precision
from jconv.ir.program import Program
from jconv.testing import assert_close
from tests import libraries
from tests.project.files import ROOT, run_page

keras = libraries.require("keras")  # Only now has `tests` chosen its back end.
layers = keras.layers

_RNG = np.random.default_rng(0)
X, Y = _RNG.standard_normal((16, 6, 6, 4), np.float32), _RNG.standard_normal((16, 2), np.float32)
ROWS = X[:, 0, 0]
QUIET = dict(batch_size=8, verbose=0)

# In float16, 2049 rounds to 2048. So the output of `telltale()` on this shows which dtype it ran in.
ODD = np.full((8, 2), 2049, np.float32)


def seeded(seed):
    """An initializer that compiles nothing."""
    return lambda shape, dtype=None: jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32) / 3)


def with_weights(model):
    for i, variable in enumerate(model.trainable_variables):
        if variable.name == "kernel":
            variable.assign(seeded(i)(variable.shape))
    return model


def network():
    stack = [
        layers.Conv2D(4, 1, use_bias=False, kernel_initializer="zeros", name="stem"),
        layers.BatchNormalization(momentum=0.5, name="norm"),
        layers.Activation("silu"),
        layers.ZeroPadding2D(((0, 1), (0, 1))),
        layers.DepthwiseConv2D(3, 2, depthwise_initializer="zeros", name="mix"),
        layers.Dropout(0.25, seed=1),
        layers.GlobalAveragePooling2D(),
        layers.Dense(2, kernel_initializer="zeros", name="head"),
    ]
    return with_weights(keras.Sequential([keras.Input(X.shape[1:]), *stack], name="net"))


def dense(**keywords):
    head = layers.Dense(2, kernel_initializer="zeros", name="head", **keywords)
    return with_weights(keras.Sequential([keras.Input((4,)), head], name="net"))


def telltale():
    x = keras.Input((2,))
    model = keras.Model(x, layers.Dense(2, use_bias=False, kernel_initializer="zeros", name="head")(x), name="net")
    model.set_weights([np.eye(2)])
    return model


def changes(model, run):
    """How far `run` moves each weight."""
    before = model.get_weights()
    run()
    return [new - old for new, old in zip(model.get_weights(), before)]


def product_dtypes(model, x):
    call = lambda x: model.stateless_call(model.trainable_variables, model.non_trainable_variables, x)[0]
    ops = Program.from_jaxpr(jax.make_jaxpr(call)(x)).walk()
    return {op.inputs[0].dtype.name for op in ops if op.name == "dot_general"}


class Case(parameterized.TestCase):
    def assert_moves_alike(self, got, want, rtol=1e-2):
        for a, b in zip(got, want, strict=True):
            assert_close(a, b, rtol)

    def folder(self):
        return pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))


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

    def test_where_the_optimiser_is_left_alone(self):
        for choice, keywords in (dict(dtype="bfloat16"), {}), ({}, dict(auto_scale_loss=False)):
            model = precision.keras.autocast(dense(), **choice)
            model.compile("sgd", "mse", **keywords)
            self.assertIsInstance(model.optimizer, keras.optimizers.SGD)
        model = dense()
        model.compile(own := keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=4), "mse")
        self.assertIs(precision.keras.autocast(precision.keras.autocast(model)).optimizer, own)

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


class PlainTest(Case):
    def test_a_model_is_called_with_its_present_weights(self):
        model = dense()
        calls = [
            (precision.autocast(model), ROWS),
            (precision.autocast(model.call), ROWS),
            (precision.autocast(lambda model, x: model(x)), model, ROWS),
            (precision.autocast(model.stateless_call), model.trainable_variables, [], ROWS),
        ]
        for seed in 5, 6:
            model.set_weights([w := np.asarray(seeded(seed)((4, 2))), b := np.full(2, seed / 4)])
            for fast, *args in calls:
                assert_close(jax.tree.leaves(fast(*args))[0], ROWS @ w + b, 2e-3)

    def test_new_weights_are_not_traced_anew(self):
        model, traces = dense(), []
        fast = precision.autocast(lambda variables, x: traces.append(1) or keras.ops.matmul(x, variables[0]))
        for value in 1, 2:
            model.variables[0].assign(np.full((4, 2), value))
            assert_close(fast(model.variables, ROWS)[:, 0], value * ROWS.sum(1), 2e-3)
        self.assertLen(traces, 1)

    def test_statistics_seeds_losses_and_masks_are_updated(self):
        def run(wrap):
            norm = layers.BatchNormalization(momentum=0.5, activity_regularizer="l2")
            model = keras.Sequential([keras.Input((6, 4)), layers.Masking(), norm, layers.Dropout(0.5, seed=0)])
            call = wrap(model)
            outputs = [call(X[:, 0] * (np.arange(6) < 4)[:, None], training=True) for _ in range(2)]
            return *outputs, outputs[1]._keras_mask, *model.losses, *(v.numpy() for v in model.variables)

        for got, want in zip(run(precision.autocast), run(lambda model: model), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-6)

    def test_a_layer_inside_another_inherits_its_mode(self):
        class Outer(keras.Layer):
            def __init__(self):
                super().__init__()
                self.dropout = layers.Dropout(0.5)
                self.fast = precision.autocast(self.dropout)

            def call(self, x, training=None):
                return self.fast(x)

        outer = Outer()
        self.assertEqual([bool(outer(ODD, training=mode).all()) for mode in (False, True, False)], [True, False, True])

    def test_gradients_flow_through_a_stateless_scope(self):
        model = dense()
        fast = precision.autocast(model)

        def total(w):
            with keras.StatelessScope([(model.variables[0], w)]):
                return fast(ROWS).sum()

        assert_close(jax.grad(total)(jnp.ones((4, 2)))[:, 0], ROWS.sum(0), 2e-3)

    def test_a_frozen_model_keeps_its_weights(self):
        frozen = jconv.freeze(precision.autocast(model := telltale()), ODD)
        model.set_weights([np.zeros((2, 2))])
        self.assertEqual((frozen(ODD)[0, 0], frozen(ODD[:2])[0, 0]), (2048, 2048))

    def test_layers_are_named(self):
        rows = jconv.explain(precision.autocast(network()), X)
        self.assertEqual([row.name for row in rows], ["net/stem", "net/mix"])

    def test_errors(self):
        unbuilt, metric = layers.Dense(2, kernel_initializer="ones"), keras.metrics.Mean()
        with self.assertRaisesRegex(TypeError, "build it first"):
            precision.autocast(unbuilt)(ROWS)
        assert_close(precision.autocast(unbuilt)(ROWS)[:, 0], ROWS.sum(1), 2e-3)
        with self.assertRaisesRegex(TypeError, "assigns to a Keras variable that it closes over"):
            precision.autocast(lambda model, x: metric.update_state(model(x)))(unbuilt, ROWS)


class VerifyTest(Case):
    def test_the_compiled_loss_and_its_gradients(self):
        model = dense()
        model.compile("sgd", "mse")
        report = precision.keras.verify(model, ROWS, Y)
        self.assertTrue(report.ok)
        paths = ["output", "grad/model/net/head/kernel", "grad/model/net/head/bias"]
        self.assertCountEqual([leaf.path for leaf in report.leaves], paths)

    def test_present_weights_and_the_models_policy_are_checked(self):
        model = telltale()
        model.set_weights([100 * np.eye(2)])
        for report in precision.keras.verify(model, ODD), precision.verify(model, ODD, argnums=None):
            self.assertEqual([(fault.kind, fault.layer) for fault in report.faults], [("overflow", "net/head")])
        self.assertTrue(precision.keras.verify(precision.keras.autocast(model, dtype="bfloat16"), ODD).ok)

    @pytest.mark.long
    def test_a_network_passes_and_does_not_change(self):
        model = precision.keras.autocast(network())
        model.compile("sgd", "mse")
        before = [variable.numpy() for variable in model.variables]
        report = precision.keras.verify(model, X, Y)
        self.assertTrue(report.ok, report)
        self.assertIn("state/variables/net/norm/moving_mean", [leaf.path for leaf in report.leaves])
        jax.tree.map(np.testing.assert_array_equal, [variable.numpy() for variable in model.variables], before)

    @pytest.mark.long
    def test_a_model_with_two_outputs_that_is_not_yet_built(self):
        class Two(keras.Model):
            def __init__(self):
                super().__init__()
                self.a, self.b = layers.Dense(2), layers.Dense(2)

            def call(self, x):
                return {"a": self.a(x["rows"]), "b": self.b(x["rows"])}

        model = Two()
        model.compile("sgd", {"a": "mse", "b": "mae"})
        self.assertTrue(precision.keras.verify(model, {"rows": ROWS}, {"a": Y, "b": Y}, sample_weight=Y[:, 0] ** 2).ok)
        self.assertTrue(np.isfinite(model.train_on_batch({"rows": ROWS}, {"a": Y, "b": Y})).all())


class MonitorTest(Case):
    def test_the_logs_get_the_headroom_of_the_present_weights(self):
        model = precision.keras.autocast(telltale())
        model.compile(keras.optimizers.SGD(4 / 1024), "mae")
        x = np.tile(np.float32([1024, 0]), (8, 1))
        model.optimizer.initial_scale = 1.0
        with self.assertWarnsRegex(precision.HeadroomWarning, "net/head"):
            # Each step adds 2 to two weights.
            logs = model.fit(x, x + 6e4, epochs=8, callbacks=[precision.keras.Monitor(x)], **QUIET).history
        np.testing.assert_allclose(logs["headroom"], 65504 / 1024 / (3 + 2 * np.arange(8)), rtol=1e-3)
        self.assertEqual((logs["headroom/net/head"], logs["loss_scale"][0]), (logs["headroom"], 1))

    def test_a_stall_stops_the_run(self):
        model = precision.keras.autocast(telltale())
        model.compile("sgd", "mse")
        x = np.tile(100 * ODD, (8, 1))
        with (
            self.assertRaisesRegex(precision.StalledError, "^3 steps in a row were skipped, up to step 3") as raised,
            warnings.catch_warnings(action="ignore", category=precision.HeadroomWarning),
        ):
            model.fit(x, x, callbacks=[precision.keras.Monitor(x[:8], patience=3)], **QUIET)
        self.assertEqual(raised.exception.report.faults[0].kind, "overflow")
        np.testing.assert_array_equal(model.get_weights()[0], np.eye(2))


@pytest.mark.long
class PageTest(Case):
    def test_its_examples_run(self):
        page = run_page("docs/keras.md")
        self.assertTrue(page["report"].ok)
        self.assertIn("headroom", page["history"].history)


if __name__ == "__main__":
    absltest.main()
