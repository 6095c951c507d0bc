"""What the PyTorch twins are built from, and how they get a Flax model's weights. Only this file needs PyTorch."""

import numpy as np
import torch
from flax import traverse_util
from torch import nn

from benchmarks.models.network import Network


def twin(network: Network, variables: dict) -> nn.Module:
    """It takes and gives arrays as the Flax model does, channels last."""
    module = network.twin(network.model)
    statistics = [buffer for name, buffer in module.named_buffers() if name.endswith(("running_mean", "running_var"))]
    for tensors, collection in (module.parameters(), "params"), (statistics, "batch_stats"):
        arrays = traverse_util.flatten_dict(variables.get(collection, {}))
        for tensor, (path, array) in zip(tensors, arrays.items(), strict=True):
            target = _in_flax_order(tensor.detach())
            if array.size != target.numel() or (tensor.ndim > 2 and array.shape != target.shape):
                raise ValueError(f"{'/'.join(path)} is {array.shape}, but the twin has {tuple(target.shape)} there")
            target.copy_(torch.tensor(array).reshape(target.shape))
    return module


def as_flax(tensor: torch.Tensor, like: np.ndarray) -> np.ndarray:
    """A twin's weight, or its gradient, in the shape of the Flax model's."""
    return _in_flax_order(tensor.detach()).cpu().numpy().reshape(like.shape).copy()


def _in_flax_order(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.permute(*range(2, tensor.ndim), 1, 0) if tensor.ndim > 1 else tensor


def conv_norm(before: int, width: int, taps: int = 1, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(before, width, taps, stride, taps // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(width))


def layer_norm(width: int) -> nn.Module:
    return nn.LayerNorm(width, eps=1e-6)  # Flax's default.


def channels_first() -> nn.Module:
    return _MoveAxis(-1, 1)


def channels_last() -> nn.Module:
    return _MoveAxis(1, -1)


class _MoveAxis(nn.Module):
    """A view: in memory the channels stay last."""

    def __init__(self, source: int, destination: int) -> None:
        super().__init__()
        self.source, self.destination = source, destination

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.movedim(self.source, self.destination)


class Mean(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.adaptive_avg_pool2d(x, 1).flatten(1)


class _Around(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.body = nn.Sequential(*layers)


class Residual(_Around):
    def __init__(self, *layers: nn.Module, skip: nn.Module | None = None, gain: float = 1) -> None:
        super().__init__(*layers)
        self.skip, self.gain = nn.Identity() if skip is None else skip, gain

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = self.body(x)
        return self.skip(x) + (h if self.gain == 1 else self.gain * h)


class Gate(_Around):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.body(x)[:, :, None, None]


class Concatenated(_Around):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.body(x), x], 1)


class LayerScale(_Around):
    def __init__(self, width: int, *layers: nn.Module) -> None:
        super().__init__(*layers)
        self.scale = nn.Parameter(torch.ones(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.scale[:, None, None] * self.body(x)


class SelfAttention(nn.Module):
    """One product for queries, keys and values, and then PyTorch's fused attention."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight = torch.cat([self.query.weight, self.key.weight, self.value.weight])
        bias = torch.cat([self.query.bias, self.key.bias, self.value.bias])
        q, k, v = nn.functional.linear(x, weight, bias).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
