"""ConvNeXt (Liu et al., 2022) in plain Flax Linen. The defaults are ConvNeXt-T, without stochastic depth."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from benchmarks.models.network import Network


class Block(nn.Module):
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        layer_scale = self.param("layer_scale", nn.initializers.constant(1e-6), (width,))
        h = nn.Conv(width, (7, 7), padding=3, feature_group_count=width, dtype=self.dtype)(x)
        h = nn.LayerNorm(dtype=self.dtype)(h)
        h = nn.gelu(nn.Dense(4 * width, dtype=self.dtype)(h), approximate=False)
        return x + layer_scale.astype(self.dtype) * nn.Dense(width, dtype=self.dtype)(h)


class ConvNeXt(nn.Module):
    depths: Sequence[int] = (3, 3, 9, 3)
    widths: Sequence[int] = (96, 192, 384, 768)
    classes: int = 1000
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = True) -> jax.Array:
        for stage, (depth, width) in enumerate(zip(self.depths, self.widths)):
            if stage == 0:
                x = nn.Conv(width, (4, 4), strides=4, padding="VALID", dtype=self.dtype)(x)
                x = nn.LayerNorm(dtype=self.dtype)(x)
            else:
                x = nn.LayerNorm(dtype=self.dtype)(x)
                x = nn.Conv(width, (2, 2), strides=2, padding="VALID", dtype=self.dtype)(x)
            for _ in range(depth):
                x = Block(self.dtype)(x)
        x = nn.LayerNorm(dtype=self.dtype)(x.mean((1, 2)))
        return nn.Dense(self.classes, dtype=self.dtype)(x).astype(jnp.float32)


def twin(model: ConvNeXt) -> Any:
    from torch.nn import GELU, Conv2d, Linear, Sequential

    from benchmarks.models.twins import LayerScale, Mean, Residual, channels_first, channels_last, layer_norm

    def block(width: int) -> Any:
        mix = Conv2d(width, width, 7, padding=3, groups=width)
        feed = layer_norm(width), Linear(width, 4 * width), GELU(), Linear(4 * width, width)
        return Residual(LayerScale(width, mix, channels_last(), *feed, channels_first()))

    norm = lambda width: Sequential(channels_last(), layer_norm(width), channels_first())
    before = model.widths[0]
    layers = [Conv2d(3, before, 4, 4), norm(before)]
    for stage, (depth, width) in enumerate(zip(model.depths, model.widths)):
        layers += [norm(before), Conv2d(before, width, 2, 2)] if stage else []
        layers += [block(width) for _ in range(depth)]
        before = width
    return Sequential(channels_first(), *layers, Mean(), layer_norm(before), Linear(before, model.classes))


CONVNEXT_T = Network("ConvNeXt-T", ConvNeXt(), ConvNeXt(depths=(1, 1), widths=(8, 16), classes=10), twin)
