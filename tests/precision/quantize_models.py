"""Small unchanged models in inference mode. Each of `MODELS` makes a function of a batch, and an example's shape."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests import libraries


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def drawn(tree):
    """Seeded values in place of a tree's float arrays: filters of about unit gain, and vectors between 0.5 and 1.5."""
    rng = np.random.default_rng(0)

    def draw(leaf):
        if not hasattr(leaf, "shape") or not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        fan = np.prod(leaf.shape) / max(leaf.shape, default=1)
        values = rng.normal(size=leaf.shape) / fan**0.5 if fan > 1 else rng.uniform(0.5, 1.5, leaf.shape)
        return jnp.asarray(values.astype(leaf.dtype))

    return jax.tree.map(draw, tree)


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        norm = functools.partial(nn.BatchNorm, use_running_average=not train)
        x = nn.max_pool(nn.relu(norm()(nn.Conv(16, (3, 3), name="stem")(x))), (2, 2), (2, 2))
        h = nn.relu(norm()(nn.Conv(32, (3, 3), 2, name="first")(x)))
        h = norm()(nn.Conv(32, (3, 3), feature_group_count=4, name="grouped")(h))
        x = nn.relu(h + norm()(nn.Conv(32, (1, 1), 2, name="shortcut")(x)))
        h = nn.relu6(nn.Conv(32, (3, 3), feature_group_count=32, name="depthwise")(x))
        x = x + nn.Conv(32, (1, 1), name="project")(h)
        return nn.Dense(4, name="head")(nn.gelu(nn.Dense(16, name="hidden")(x.mean((1, 2)))))


def linen(**keywords):
    variables = drawn(jax.eval_shape(LinenNet().init, jax.random.key(0), jnp.ones((1, 8, 8, 3))))
    return lambda x: LinenNet().apply(variables, x, **keywords), (8, 8, 3)


def flax_nnx():
    nnx = libraries.import_nnx()

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.first, self.second = (nnx.Conv(16, 16, 3, rngs=rngs) for _ in range(2))
            self.norm, self.head = nnx.BatchNorm(16, rngs=rngs), nnx.Linear(16, 16, rngs=rngs)

        def __call__(self, x):
            h = nnx.relu(self.norm(self.first(x)))
            return self.head(nnx.relu6(h + self.second(h)))

    model = nnx.eval_shape(lambda: Net(nnx.Rngs(0)))
    nnx.update(model, drawn(nnx.state(model)))
    model.eval()
    return model, (40, 16)


def equinox():
    def make(key):
        layers = [
            eqx.nn.Conv2d(16, 32, 3, padding=1, key=key),
            eqx.nn.Lambda(jax.nn.relu6),
            eqx.nn.MaxPool2d(2, 2),
        ]
        layers += [eqx.nn.Conv2d(32, 16, 1, key=key), eqx.nn.Lambda(jnp.ravel), eqx.nn.Linear(64, 32, key=key)]
        return eqx.nn.Sequential([*layers, eqx.nn.Lambda(jax.nn.relu), eqx.nn.Linear(32, 16, key=key)])

    return eqx.filter_vmap(drawn(eqx.filter_eval_shape(make, jax.random.key(0)))), (16, 4, 4)


def block(w, x, layout="NCHW"):
    """Three layers, the last two with a residual around them."""
    conv = lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=(layout, "OIHW", layout))
    gain = w["gain"].reshape((-1, 1, 1) if layout == "NCHW" else -1)
    x = jnp.maximum(conv(x, w["first"]), 0)
    return conv(jax.nn.relu((conv(x, w["second"]) - 0.5) * gain), w["third"]) + x


def block_weights():
    filters = {name: normal(seed, 16, 16, 3, 3) / 12 for seed, name in enumerate(["first", "second", "third"])}
    return filters | {"gain": normal(3, 16)}


def plain_lax():
    return functools.partial(block, block_weights()), (16, 6, 6)


def keras_model():
    keras = libraries.require("keras")
    x = keras.Input((6, 6, 16))
    h = keras.layers.ReLU()(keras.layers.BatchNormalization()(keras.layers.Conv2D(16, 3, padding="same")(x)))
    h = keras.layers.Add()([keras.layers.Conv2D(16, 1)(h), h])
    h = keras.layers.Conv2D(16, 3, activation="relu")(keras.layers.ZeroPadding2D()(keras.layers.MaxPool2D()(h)))
    model = keras.Model(x, keras.layers.Dense(16)(keras.layers.Dropout(0.5)(keras.layers.Flatten()(h))))
    model.set_weights(drawn(model.get_weights()))
    return model, (6, 6, 16)


MODELS = {make.__name__: make for make in (linen, flax_nnx, equinox, plain_lax, keras_model)}
