"""Flax layers that several networks share."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


class ConvNorm(nn.Module):
    width: int
    taps: int = 1
    stride: int = 1
    groups: int = 1
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.Conv(
            self.width,
            (self.taps, self.taps),
            strides=self.stride,
            padding=self.taps // 2,
            feature_group_count=self.groups,
            use_bias=False,
            dtype=self.dtype,
        )(x)
        return nn.BatchNorm(use_running_average=not train, momentum=0.9, dtype=self.dtype)(x)
