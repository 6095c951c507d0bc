"""`precision.keras.verify`, and the `Monitor` callback."""

import warnings

import jax
import numpy as np
import pytest
from absl.testing import absltest

import precision
from tests.precision.keras_models import ODD, QUIET, ROWS, Case, X, Y, dense, keras, layers, network, telltale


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

    def test_regularisers_and_added_losses_are_part_of_the_loss(self):
        """Only the activity's penalty reads the output, so only with it can that overflow be seen."""
        model = dense(kernel_regularizer="l2", activity_regularizer="l1")
        model.compile("sgd", lambda y, _: 0 * y)
        self.assertTrue(precision.keras.verify(model, ROWS, Y).ok)
        self.assertEqual(precision.keras.verify(model, 1e6 * ROWS, Y).faults[0].kind, "overflow")

    def test_each_faulty_layer_gets_a_pin_of_its_own_that_holds_in_predict(self):
        x = keras.Input((2,))
        heads = [layers.Dense(2, use_bias=False, kernel_initializer="zeros", name=name)(x) for name in "abc"]
        model = keras.Model(x, heads, name="net")
        model.set_weights([gain * np.eye(2) for gain in (100, 1, 100)])
        report = precision.keras.verify(model, ODD)
        self.assertCountEqual([fault.pin for fault in report.faults], ["net/a", "net/c"])
        self.assertIn("precision.keras.search", str(report))
        precision.keras.autocast(model, precision.keras.search(model, ODD, progress=False))
        self.assertEqual([y[0, 0] for y in model.predict(ODD, **QUIET)], [204900, 2048, 204900])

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


if __name__ == "__main__":
    absltest.main()
