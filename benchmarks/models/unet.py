"""The U-Net of a diffusion model, without attention or a time input, in plain Flax Linen."""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from benchmarks.models.network import Network


class Block(nn.Module):
    width: int
    norm_groups: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        h = x
        for _ in range(2):
            h = nn.silu(nn.GroupNorm(self.norm_groups, dtype=self.dtype)(h))
            h = nn.Conv(self.width, (3, 3), padding=1, dtype=self.dtype)(h)
        return h + (x if x.shape == h.shape else nn.Conv(self.width, (1, 1), padding=0, dtype=self.dtype)(x))


class UNet(nn.Module):
    """Each of `widths` is a level, at half the size of the one before, with `depth` blocks on the way down and up."""

    widths: Sequence[int] = (128, 256, 512)
    depth: int = 2
    norm_groups: int = 32
    classes: int = 3
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = True) -> jax.Array:
        conv = functools.partial(nn.Conv, kernel_size=(3, 3), padding=1, dtype=self.dtype)

        def blocks(x: jax.Array, width: int) -> jax.Array:
            for _ in range(self.depth):
                x = Block(width, self.norm_groups, self.dtype)(x)
            return x

        x, skips = conv(self.widths[0])(x), []
        for width in self.widths[:-1]:
            skips.append(blocks(x, width))
            x = conv(width, strides=2)(skips[-1])
        x = blocks(x, self.widths[-1])
        for skip in reversed(skips):
            x = conv(skip.shape[-1])(jax.image.resize(x, (*skip.shape[:-1], x.shape[-1]), "nearest"))
            x = blocks(jnp.concatenate([x, skip], -1), skip.shape[-1])
        x = nn.silu(nn.GroupNorm(self.norm_groups, dtype=self.dtype)(x))
        return conv(self.classes)(x).astype(jnp.float32)


def twin(model: UNet) -> Any:
    from torch.nn import Conv2d, GroupNorm, Sequential, SiLU, Upsample

    from benchmarks.models.twins import Concatenated, Residual, channels_first, channels_last

    conv = functools.partial(Conv2d, kernel_size=3, padding=1)

    def norm_conv(before: int, width: int) -> Any:
        return Sequential(GroupNorm(model.norm_groups, before, eps=1e-6), SiLU(), conv(before, width))

    def block(before: int, width: int) -> Any:
        skip = None if before == width else Conv2d(before, width, 1)
        return Residual(norm_conv(before, width), norm_conv(width, width), skip=skip)

    def blocks(before: int, width: int) -> Any:
        return Sequential(block(before, width), *(block(width, width) for _ in range(model.depth - 1)))

    def level(before: int, width: int, *lower: int) -> Any:
        if not lower:
            return blocks(before, width)
        below = conv(width, width, stride=2), level(width, *lower), Upsample(scale_factor=2), conv(lower[0], width)
        return Sequential(blocks(before, width), Concatenated(*below), blocks(2 * width, width))

    top = model.widths[0]
    layers = conv(3, top), level(top, *model.widths), norm_conv(top, model.classes)
    return Sequential(channels_first(), *layers, channels_last())


UNET = Network("U-Net", UNet(), UNet(widths=(8, 16), depth=1, norm_groups=2), twin, shape=(64, 64, 64, 3))
