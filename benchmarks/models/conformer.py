"""The Conformer (Gulati et al., 2020) in plain Flax Linen, without positions or dropout."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from benchmarks.models.network import Network

_FEATURES = 80  # The mel bands of a frame.


class Block(nn.Module):
    heads: int
    taps: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        width = x.shape[-1]
        dense = lambda x, width: nn.Dense(width, dtype=self.dtype)(x)
        norm = lambda x: nn.LayerNorm(dtype=self.dtype)(x)
        feed = lambda x: x + 0.5 * dense(nn.silu(dense(norm(x), 4 * width)), width)
        x = feed(x)
        x = x + nn.MultiHeadDotProductAttention(self.heads, dtype=self.dtype)(norm(x))
        h = nn.glu(dense(norm(x), 2 * width))
        h = nn.Conv(width, (self.taps,), feature_group_count=width, dtype=self.dtype)(h)
        x = x + dense(nn.silu(nn.BatchNorm(use_running_average=not train, dtype=self.dtype)(h)), width)
        return norm(feed(x))


class Conformer(nn.Module):
    """Takes (batch, frames, features), and gives logits for each frame."""

    depth: int = 4
    width: int = 512
    heads: int = 8
    taps: int = 31
    classes: int = 80
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = True) -> jax.Array:
        dense = functools.partial(nn.Dense, dtype=self.dtype)
        x = dense(self.width)(x)
        for _ in range(self.depth):
            x = Block(self.heads, self.taps, self.dtype)(x, train)
        return dense(self.classes)(x).astype(jnp.float32)


def twin(model: Conformer) -> Any:
    from torch.nn import GLU, BatchNorm1d, Conv1d, Linear, Sequential, SiLU

    from benchmarks.models.twins import Residual, SelfAttention, channels_first, channels_last, layer_norm

    width = model.width

    def feed() -> Any:
        return Residual(layer_norm(width), Linear(width, 4 * width), SiLU(), Linear(4 * width, width), gain=0.5)

    def block() -> Any:
        gate = layer_norm(width), Linear(width, 2 * width), GLU()
        mix = Conv1d(width, width, model.taps, padding=model.taps // 2, groups=width), BatchNorm1d(width), SiLU()
        convolution = Residual(*gate, channels_first(), *mix, channels_last(), Linear(width, width))
        attention = Residual(layer_norm(width), SelfAttention(width, model.heads))
        return Sequential(feed(), attention, convolution, feed(), layer_norm(width))

    return Sequential(Linear(_FEATURES, width), *(block() for _ in range(model.depth)), Linear(width, model.classes))


CONFORMER = Network(
    "Conformer", Conformer(), Conformer(depth=1, width=16, heads=2, taps=7, classes=10), twin, (64, 512, _FEATURES)
)
