"""Small Keras models, and data for them."""

import pathlib
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

from jconv.ir.program import Program
from jconv.testing import assert_close
from tests import libraries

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
