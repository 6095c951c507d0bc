"""Sound models, as their libraries' users write them. Each entry of `LOSSES` makes a loss and its arguments."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import models
from tests.libraries import import_nnx
from tests.transforms.programs import normal


def cross_entropy(logits):
    labels = np.random.default_rng(0).integers(logits.shape[-1], size=logits.shape[:-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def linen(model, x, variables=None):
    variables = variables or jax.jit(model.init)(jax.random.key(0), x)
    params = variables.pop("params")

    def loss(params, stats, x):
        logits, stats = model.apply({"params": params, **stats}, x, mutable=list(stats))
        return cross_entropy(logits), stats

    return loss, (params, variables, x)


def convnext():
    model = models.ConvNeXt(depths=(1,), widths=(16,), classes=10)
    variables = models.initial_variables(model)
    variables["params"]["Block_0"]["layer_scale"][:] = 1e-6  # As published: a subnormal in float16.
    return linen(model, normal(0, 4, 16, 16, 3), variables)


def mobilenet():
    model = models.MobileNetV2(stages=((2, 8, 1, 1),), stem_width=8, head_width=16, classes=10)
    return linen(model, normal(0, 8, 16, 16, 3), models.initial_variables(model))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(32, 16)
        x = embed(tokens)
        x += nn.MultiHeadAttention(2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
        x += nn.Dense(16)(nn.gelu(nn.Dense(32)(nn.RMSNorm()(x))))
        return embed.attend(x)


def transformer():
    return linen(Transformer(), np.random.default_rng(1).integers(32, size=(4, 12)))


def conformer():
    nnx = import_nnx()

    class Conformer(nnx.Module):
        """One block (Gulati et al., 2020), with one of its two feed-forward modules."""

        def __init__(self, rngs, width=16):
            self.norms = nnx.List([nnx.LayerNorm(width, rngs=rngs) for _ in range(2)])
            self.up, self.down, self.out = (nnx.Linear(width, width, rngs=rngs) for _ in range(3))
            self.attention = nnx.MultiHeadAttention(2, width, decode=False, rngs=rngs)
            self.gate = nnx.Conv(width, 2 * width, 1, rngs=rngs)
            self.depthwise = nnx.Conv(width, width, 5, feature_group_count=width, rngs=rngs)
            self.batch_norm, self.dropout = nnx.BatchNorm(width, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)

        def __call__(self, x):
            x += self.down(nnx.silu(self.up(x))) / 2
            x += self.attention(self.norms[0](x))
            h = self.depthwise(nnx.glu(self.gate(self.norms[1](x))))
            return x + self.dropout(self.out(nnx.silu(self.batch_norm(h))))

    model = nnx.eval_shape(lambda: Conformer(nnx.Rngs(0)))
    rng = np.random.default_rng(0)

    def draw(leaf):  # Faster than compiling each initialiser.
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.key(0)
        return jnp.asarray(rng.normal(size=leaf.shape) / 4 if leaf.ndim > 1 else np.ones(leaf.shape), leaf.dtype)

    nnx.update(model, jax.tree.map(draw, nnx.state(model)))
    return lambda model, x: (cross_entropy(model(x)), None), (model, normal(0, 4, 12, 16))


class UNet(eqx.Module):
    stem: eqx.nn.Conv2d
    down: eqx.nn.Sequential
    head: eqx.nn.Conv2d

    def __init__(self, key):
        keys = jax.random.split(key, 4)
        self.stem = eqx.nn.Conv2d(3, 8, 3, padding=1, key=keys[0])
        self.down = eqx.nn.Sequential(
            [
                eqx.nn.AvgPool2d(2, 2),
                eqx.nn.Conv2d(8, 16, 3, padding=1, key=keys[1]),
                eqx.nn.GroupNorm(4, 16),
                eqx.nn.Lambda(jax.nn.silu),
                eqx.nn.ConvTranspose2d(16, 8, 2, 2, key=keys[2]),
            ]
        )
        self.head = eqx.nn.Conv2d(16, 4, 1, key=keys[3])

    def __call__(self, x):
        skip = jax.nn.relu(self.stem(x))
        return self.head(jnp.concatenate([skip, self.down(skip)]))


def unet():
    def loss(model, x):
        return cross_entropy(jnp.moveaxis(jax.vmap(model)(x), 1, -1)), None

    return loss, (eqx.filter_jit(UNet)(jax.random.key(0)), normal(0, 4, 3, 16, 16))


LOSSES = {make.__name__: make for make in (convnext, mobilenet, transformer, conformer, unet)}
