"""ResNet (He et al., 2016) and ResNeXt (Xie et al., 2017) in plain Flax Linen. The defaults are ResNet-50."""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from benchmarks.models.layers import ConvNorm
from benchmarks.models.network import CORNERS_RTOL, Network


class Bottleneck(nn.Module):
    inner: int
    width: int
    stride: int
    groups: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        conv_norm = functools.partial(ConvNorm, dtype=self.dtype)
        h = nn.relu(conv_norm(self.inner)(x, train))
        h = nn.relu(conv_norm(self.inner, 3, self.stride, self.groups)(h, train))
        h = conv_norm(self.width)(h, train)
        return nn.relu(h + (x if x.shape == h.shape else conv_norm(self.width, 1, self.stride)(x, train)))


class ResNet(nn.Module):
    """`inner` and `width` are those of the first stage's blocks. Each later stage doubles both."""

    depths: Sequence[int] = (3, 4, 6, 3)
    stem_width: int = 64
    inner: int = 64
    width: int = 256
    groups: int = 1
    classes: int = 1000
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = True) -> jax.Array:
        x = nn.relu(ConvNorm(self.stem_width, 7, 2, dtype=self.dtype)(x, train))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, depth in enumerate(self.depths):
            for block in range(depth):
                stride = 2 if stage and not block else 1
                x = Bottleneck(self.inner << stage, self.width << stage, stride, self.groups, self.dtype)(x, train)
        return nn.Dense(self.classes, dtype=self.dtype)(x.mean((1, 2))).astype(jnp.float32)


def twin(model: ResNet) -> Any:
    from torch.nn import Linear, MaxPool2d, ReLU, Sequential

    from benchmarks.models.twins import Mean, Residual, channels_first, conv_norm

    before = model.stem_width
    layers = [conv_norm(3, before, 7, 2), ReLU(inplace=True), MaxPool2d(3, 2, 1)]
    for stage, depth in enumerate(model.depths):
        inner, width = model.inner << stage, model.width << stage
        for block in range(depth):
            stride = 2 if stage and not block else 1
            body = [conv_norm(before, inner), ReLU(inplace=True)]
            body += [conv_norm(inner, inner, 3, stride, model.groups), ReLU(inplace=True), conv_norm(inner, width)]
            skip = None if before == width else conv_norm(before, width, 1, stride)
            layers += [Residual(*body, skip=skip), ReLU(inplace=True)]
            before = width
    return Sequential(channels_first(), *layers, Mean(), Linear(before, model.classes))


_SMALL = ResNet(depths=(2, 1), stem_width=8, inner=8, width=16, classes=10)

RESNET50 = Network("ResNet-50", ResNet(), _SMALL, twin, grad_rtol=CORNERS_RTOL)
RESNEXT50 = Network("ResNeXt-50", ResNet(inner=128, groups=32), _SMALL.clone(groups=2), twin, grad_rtol=CORNERS_RTOL)
