"""What Keras layers keep beside their trained weights, under `autocast`: settings, state and tensors."""

import types

import jax
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import precision
from jconv.testing import assert_close
from tests.precision.keras_models import QUIET, ROWS, Case, Y, changes, dense, keras, layers

ops = keras.ops
WRAPS = precision.keras.autocast, lambda model: model


def stack(*more):
    return keras.Sequential([keras.Input((4,)), dense(), *more])


class Gain(keras.Layer):
    traces = 0

    def __init__(self):
        super().__init__()
        self._gain, self.gains, self.array, self.config = 1.0, [1.0], np.ones(2), types.SimpleNamespace(gain=1.0)

    def call(self, x):
        Gain.traces += 1
        return x * self._gain * self.gains[0] * self.array * self.config.gain


class SettingsTest(Case):
    @parameterized.named_parameters(
        ("attribute", lambda layer, gain: setattr(layer, "_gain", gain)),
        ("list", lambda layer, gain: layer.gains.__setitem__(0, gain)),
        ("array", lambda layer, gain: layer.array.fill(gain)),
        ("namespace", lambda layer, gain: setattr(layer.config, "gain", gain)),
    )
    def test_an_eager_fit_follows_a_callback(self, change):
        def losses(wrap):
            model = wrap(stack(layer := Gain()))
            model.compile(keras.optimizers.SGD(0.0), "mae", run_eagerly=True)
            callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: change(layer, epoch + 2.0))
            return model.fit(ROWS, Y, epochs=3, callbacks=[callback], **QUIET).history["loss"]

        np.testing.assert_allclose(*map(losses, WRAPS), rtol=2e-3)

    def test_without_a_change_it_is_not_traced_again(self):
        model = precision.keras.autocast(stack(Gain(), layers.ActivityRegularization(l2=0.1), layers.Dropout(0.5)))
        model.compile("sgd", "mse", metrics=["mae"], run_eagerly=True)
        counts = []
        for _ in range(2):
            model.fit(ROWS, Y, epochs=2, validation_data=(ROWS, Y), **QUIET)
            model.predict(ROWS, **QUIET)
            counts.append(Gain.traces)
        self.assertEqual(*counts)

    def test_plain_autocast_sees_layers_without_weights_come_and_go(self):
        model = stack()
        fast = precision.autocast(model)
        for name in "sigmoid", "tanh", "relu":
            assert_close(fast(ROWS), model(ROWS), 2e-3)
            model.add(layers.Activation(name))
            assert_close(fast(ROWS), model(ROWS), 2e-3)
            model.pop()


class Running(keras.Layer):
    """Its state does not reach its output."""

    def __init__(self, start, update):
        super().__init__()
        self.state, self.update = self.add_weight((2,), keras.initializers.Constant(start), trainable=False), update

    def call(self, x):
        self.state.assign(self.update(self.state.value, x))
        return ops.tanh(x)


def mean(state, x):
    return (state + ops.mean(x, 0)) / 2


def maximum(state, x):
    return ops.maximum(state, ops.max(x, 0))


class StateTest(Case):
    def state(self, wrap, more, batches):
        keras.utils.set_random_seed(0)
        model = wrap(stack(*more()))
        model.compile(keras.optimizers.SGD(0.0), "mse")
        for x in batches:
            model.train_on_batch(x, Y)
        return [variable.numpy() for variable in model.non_trainable_variables]

    @parameterized.named_parameters(
        ("mean", lambda: [Running(0.0, mean)]),
        ("maximum", lambda: [Running(-np.inf, maximum)]),
    )
    def test_a_batch_that_overflows_is_left_out(self, more):
        got = self.state(WRAPS[0], more, [1e9 * ROWS, ROWS, 1e9 * ROWS, -ROWS])
        self.assert_moves_alike(got, self.state(WRAPS[1], more, [ROWS, -ROWS]), 2e-3)

    def test_seeds_move_on(self):
        got, want = (self.state(wrap, lambda: [layers.Dropout(0.5, seed=1)], [1e9 * ROWS, ROWS]) for wrap in WRAPS)
        np.testing.assert_array_equal(got, want)

    @parameterized.named_parameters(
        ("where", lambda state, x: ops.where(state > 0, -np.inf, maximum(state, x))),
        ("a maximum after it", lambda state, x: ops.maximum(ops.where(state > 0, -np.inf, maximum(state, x)), -np.inf)),
        ("a window", lambda state, x: ops.append(maximum(state, x), ops.where(state > 0, -np.inf, 1.0))[2:]),
        ("cond", lambda state, x: ops.cond(state[0] > 0, lambda: ops.full((2,), -np.inf), lambda: maximum(state, x))),
    )
    def test_state_may_be_reset_to_infinity(self, update):
        got, want = (self.state(wrap, lambda: [Running(-np.inf, update)], [ROWS, ROWS]) for wrap in WRAPS)
        np.testing.assert_array_equal([got, want], -np.inf)


class Centred(keras.Model):
    """Its loss keeps the state, and a tensor that is read after it."""

    def __init__(self, start, update):
        super().__init__()
        self.body, self.running = stack(), Running(start, update)
        self.running.build((None, 2))

    def call(self, x):
        return self.body(x)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        self.error = ops.mean((y - self.running(y_pred)) ** 2)
        return self.error

    def compute_loss_and_updates(self, *args, **kwargs):
        loss, updates = super().compute_loss_and_updates(*args, **kwargs)
        return loss + 0 * self.error, updates


class LossStateTest(Case):
    def state(self, wrap, start, update, batches, run_eagerly):
        keras.utils.set_random_seed(0)
        model = wrap(Centred(start, update))
        model.compile(keras.optimizers.SGD(0.0), run_eagerly=run_eagerly)
        for x in batches:
            model.train_on_batch(x, Y)
            model.test_on_batch(x, Y)
        return [model.running.state.numpy()]

    @parameterized.product([dict(start=0.0, update=mean), dict(start=-np.inf, update=maximum)], run_eagerly=(0, 1))
    def test_a_batch_that_overflows_is_left_out(self, start, update, run_eagerly):
        got = self.state(WRAPS[0], start, update, [1e9 * ROWS, ROWS, 1e9 * ROWS, -ROWS], run_eagerly)
        self.assert_moves_alike(got, self.state(WRAPS[1], start, update, [ROWS, -ROWS], run_eagerly), 2e-3)

    def test_it_may_be_reset_to_infinity(self):
        update = lambda state, x: ops.where(state > 0, -np.inf, maximum(state, x))
        got, want = (self.state(wrap, -np.inf, update, [ROWS], False) for wrap in WRAPS)
        np.testing.assert_array_equal([got, want], -np.inf)

    @parameterized.parameters(False, True)
    def test_the_loss_runs_as_often_as_without_autocast(self, run_eagerly):
        def calls(wrap):
            seen = []
            self.state(wrap, 0.0, lambda state, x: seen.append(x) or mean(state, x), [ROWS, -ROWS], run_eagerly)
            return len(seen)

        self.assertEqual(*map(calls, WRAPS))

    def test_an_eager_loss_may_read_values(self):
        update = lambda state, x: mean(state, x) if state[0] == 0 else state
        self.assert_moves_alike(*(self.state(wrap, 0.0, update, [ROWS, -ROWS], True) for wrap in WRAPS), 2e-3)

    def test_its_arguments_have_the_names_that_keras_gives_them(self):
        model = precision.keras.autocast(Centred(0.0, mean))
        model.compile("sgd")
        names = "trainable_variables", "non_trainable_variables", "metrics_variables"
        y_pred = model(ROWS)
        loss, _ = model.stateless_compute_loss(**{name: getattr(model, name) for name in names}, y=Y, y_pred=y_pred)
        np.testing.assert_allclose(loss, np.mean((Y - np.tanh(y_pred)) ** 2), rtol=1e-6)


class Keeping(keras.Layer):
    def call(self, x):
        earlier = getattr(self, "parts", {}).get("all")
        self.parts = {"all": [x, (2 * x,)], "name": "x", "earlier": earlier}
        self.unsorted = {0: x, "x": x}
        return jax.checkpoint(self.inside)(x)

    def inside(self, x):
        self.unusable = x
        return x


class Penalised(keras.Model):
    def __init__(self):
        super().__init__()
        self.body, self.keeping = dense(), Keeping()

    def call(self, x):
        y = self.keeping(self.body(x))
        self.penalty = ops.mean(y**2)
        return y

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return ops.mean((y - y_pred) ** 2) + self.penalty + ops.mean(self.keeping.parts["all"][1][0])


@pytest.mark.every_jax
class TensorTest(Case):
    @parameterized.parameters(False, True)
    def test_compute_loss_reads_what_call_kept(self, run_eagerly):
        def run(wrap):
            model = wrap(Penalised())
            model.compile(keras.optimizers.SGD(0.1), run_eagerly=run_eagerly)
            model(ROWS)
            moves = changes(model, lambda: model.fit(ROWS / 4, Y / 4, epochs=2, shuffle=False, **QUIET))
            return *moves, model.evaluate(ROWS, Y, **QUIET)

        self.assert_moves_alike(*map(run, WRAPS))


if __name__ == "__main__":
    absltest.main()
