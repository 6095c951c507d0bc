"""EfficientNet (Tan and Le, 2019) in plain Flax Linen. The defaults are B0, without dropout or stochastic depth."""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from benchmarks.models.layers import ConvNorm
from benchmarks.models.network import Network


class MBConv(nn.Module):
    """An inverted residual whose channels are gated by their means over the image."""

    width: int
    expansion: int
    taps: int
    stride: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        conv_norm, dense = (functools.partial(layer, dtype=self.dtype) for layer in (ConvNorm, nn.Dense))
        hidden = self.expansion * x.shape[-1]
        h = x if self.expansion == 1 else nn.silu(conv_norm(hidden)(x, train))
        h = nn.silu(conv_norm(hidden, self.taps, self.stride, groups=hidden)(h, train))
        squeezed = nn.silu(dense(x.shape[-1] // 4)(h.mean((1, 2), keepdims=True)))
        h = h * nn.sigmoid(dense(hidden)(squeezed))
        h = conv_norm(self.width)(h, train)
        return x + h if self.stride == 1 and x.shape == h.shape else h


class EfficientNet(nn.Module):
    """Each of `stages` is (expansion, taps, width, blocks, stride)."""

    stages: Sequence[tuple[int, int, int, int, int]] = (
        (1, 3, 16, 1, 1),
        (6, 3, 24, 2, 2),
        (6, 5, 40, 2, 2),
        (6, 3, 80, 3, 2),
        (6, 5, 112, 3, 1),
        (6, 5, 192, 4, 2),
        (6, 3, 320, 1, 1),
    )
    stem_width: int = 32
    head_width: int = 1280
    classes: int = 1000
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = True) -> jax.Array:
        x = nn.silu(ConvNorm(self.stem_width, 3, 2, dtype=self.dtype)(x, train))
        for expansion, taps, width, blocks, stride in self.stages:
            for block in range(blocks):
                x = MBConv(width, expansion, taps, stride if block == 0 else 1, self.dtype)(x, train)
        x = nn.silu(ConvNorm(self.head_width, dtype=self.dtype)(x, train))
        return nn.Dense(self.classes, dtype=self.dtype)(x.mean((1, 2))).astype(jnp.float32)


def twin(model: EfficientNet) -> Any:
    from torch.nn import Linear, Sequential, Sigmoid, SiLU

    from benchmarks.models.twins import Gate, Mean, Residual, channels_first, conv_norm

    layers, before = [conv_norm(3, model.stem_width, 3, 2), SiLU()], model.stem_width
    for expansion, taps, width, blocks, first_stride in model.stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            hidden = expansion * before
            block = [] if expansion == 1 else [conv_norm(before, hidden), SiLU()]
            block += [conv_norm(hidden, hidden, taps, stride, hidden), SiLU()]
            block += [Gate(Mean(), Linear(hidden, before // 4), SiLU(), Linear(before // 4, hidden), Sigmoid())]
            block += [conv_norm(hidden, width)]
            layers.append(Residual(*block) if stride == 1 and before == width else Sequential(*block))
            before = width
    layers += [conv_norm(before, model.head_width), SiLU()]
    return Sequential(channels_first(), *layers, Mean(), Linear(model.head_width, model.classes))


EFFICIENTNET_B0 = Network(
    "EfficientNet-B0",
    EfficientNet(),
    EfficientNet(stages=((1, 3, 8, 1, 1), (2, 5, 16, 2, 2)), stem_width=16, head_width=32, classes=10),
    twin,
    variance=0.41,
)
