"""Keras models and layers as arguments of plain `autocast`, `freeze` and `explain`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest

import jconv
import precision
from jconv.testing import assert_close
from tests.precision.keras_models import ODD, ROWS, Case, X, dense, keras, layers, network, seeded, telltale


class PlainTest(Case):
    def test_a_model_is_called_with_its_present_weights(self):
        model = dense()
        calls = [
            (precision.autocast(model), ROWS),
            (precision.autocast(model.call), ROWS),
            (jconv.to_lax(precision.autocast(model)), ROWS),
            (precision.autocast(lambda model, x: model(x)), model, ROWS),
            (precision.autocast(model.stateless_call), model.trainable_variables, [], ROWS),
        ]
        for seed in 5, 6:
            model.set_weights([w := np.asarray(seeded(seed)((4, 2))), b := np.full(2, seed / 4)])
            for fast, *args in calls:
                assert_close(jax.tree.leaves(fast(*args))[0], ROWS @ w + b, 2e-3)

    def test_a_wrapper_that_caches_its_trace_can_be_wrapped_twice(self):
        remat = jax.checkpoint(precision.autocast(telltale()))
        self.assertEqual([wrap(remat)(ODD)[0, 0] for wrap in (jconv.accelerate, jconv.to_lax)], [2048, 2048])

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

    def test_a_functional_model_gets_its_losses(self):
        x = keras.Input((4,))
        model = keras.Model(x, layers.Dense(4, kernel_initializer="identity", activity_regularizer="l2")(x))
        precision.autocast(model)(np.full((2, 4), 3, "float32"))
        got = list(model.losses)
        model(np.full((2, 4), 3, "float32"))
        self.assertLen(got, 1)
        np.testing.assert_allclose(got, model.losses, rtol=1e-6)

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
        self.assertEqual(jconv.to_lax(frozen)(ODD[:3])[0, 0], 2048)

    def test_explain_names_the_layers_and_changes_no_variable(self):
        model = network()
        before = [variable.numpy() for variable in model.variables]
        rows = jconv.explain(functools.partial(precision.autocast(model), training=True), X)
        self.assertEqual([row.name for row in rows], ["net/stem", "net/mix"])
        jax.tree.map(np.testing.assert_array_equal, [variable.numpy() for variable in model.variables], before)

    def test_errors(self):
        unbuilt, metric = layers.Dense(2, kernel_initializer="ones"), keras.metrics.Mean()
        with self.assertRaisesRegex(TypeError, "build it first"):
            precision.autocast(unbuilt)(ROWS)
        assert_close(precision.autocast(unbuilt)(ROWS)[:, 0], ROWS.sum(1), 2e-3)
        with self.assertRaisesRegex(TypeError, "assigns to a Keras variable that it closes over"):
            precision.autocast(lambda model, x: metric.update_state(model(x)))(unbuilt, ROWS)


if __name__ == "__main__":
    absltest.main()
