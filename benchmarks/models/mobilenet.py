"""MobileNetV2 (Sandler et al., 2018) in plain Flax Linen. The defaults are the published network, without dropout."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from benchmarks.models.layers import ConvNorm
from benchmarks.models.network import CORNERS_RTOL, Network


class InvertedResidual(nn.Module):
    width: int
    expansion: int
    stride: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        hidden = self.expansion * x.shape[-1]
        h = x if self.expansion == 1 else nn.relu6(ConvNorm(hidden, dtype=self.dtype)(x, train))
        h = nn.relu6(ConvNorm(hidden, 3, self.stride, groups=hidden, dtype=self.dtype)(h, train))
        h = ConvNorm(self.width, dtype=self.dtype)(h, train)
        return x + h if self.stride == 1 and x.shape == h.shape else h


class MobileNetV2(nn.Module):
    """Each of `stages` is (expansion, width, blocks, stride)."""

    stages: Sequence[tuple[int, int, int, int]] = (
        (1, 16, 1, 1),
        (6, 24, 2, 2),
        (6, 32, 3, 2),
        (6, 64, 4, 2),
        (6, 96, 3, 1),
        (6, 160, 3, 2),
        (6, 320, 1, 1),
    )
    stem_width: int = 32
    head_width: int = 1280
    classes: int = 1000
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = True) -> jax.Array:
        x = nn.relu6(ConvNorm(self.stem_width, 3, 2, dtype=self.dtype)(x, train))
        for expansion, width, blocks, stride in self.stages:
            for block in range(blocks):
                x = InvertedResidual(width, expansion, stride if block == 0 else 1, self.dtype)(x, train)
        x = nn.relu6(ConvNorm(self.head_width, dtype=self.dtype)(x, train))
        return nn.Dense(self.classes, dtype=self.dtype)(x.mean((1, 2))).astype(jnp.float32)


def twin(model: MobileNetV2) -> Any:
    from torch.nn import Linear, ReLU6, Sequential

    from benchmarks.models.twins import Mean, Residual, channels_first, conv_norm

    layers, before = [conv_norm(3, model.stem_width, 3, 2), ReLU6(inplace=True)], model.stem_width
    for expansion, width, blocks, first_stride in model.stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            hidden = expansion * before
            block = [] if expansion == 1 else [conv_norm(before, hidden), ReLU6(inplace=True)]
            block += [conv_norm(hidden, hidden, 3, stride, hidden), ReLU6(inplace=True), conv_norm(hidden, width)]
            layers.append(Residual(*block) if stride == 1 and before == width else Sequential(*block))
            before = width
    layers += [conv_norm(before, model.head_width), ReLU6(inplace=True)]
    return Sequential(channels_first(), *layers, Mean(), Linear(model.head_width, model.classes))


MOBILENET_V2 = Network(
    "MobileNetV2",
    MobileNetV2(),
    MobileNetV2(stages=((1, 8, 1, 1), (2, 16, 2, 2)), classes=10),
    twin,
    grad_rtol=CORNERS_RTOL,
    variance=0.6,
)
