"""What a benchmark must know of a network, and its seeded weights and inputs."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax import traverse_util

IMAGES = (128, 224, 224, 3)

# How far rounding to float16 may move any one filter's gradient. It moves it most by taking values across the corners
# of ReLUs and of max pooling. A gradient that is missing, doubled or unrelated is off by 1 or more.
SMOOTH_RTOL, CORNERS_RTOL = 0.05, 0.3

# The published layer scale of 1e-6 would hide every block of ConvNeXt from a check of the results.
_CONSTANTS = {"bias": 0.0, "scale": 1.0, "layer_scale": 0.1, "mean": 0.0, "var": 1.0}


@dataclasses.dataclass(frozen=True)
class Network:
    """Models take `(x, train)`, channels last, and give float32 logits. `dtype=float16` is a model cast by hand."""

    title: str
    model: nn.Module
    small_model: nn.Module  # The same layers, fewer and narrower.
    twin: Callable[[Any], Any]  # Builds either in PyTorch, with its parameters in the order in which Flax creates them.
    shape: tuple[int, ...] = IMAGES
    grad_rtol: float = SMOOTH_RTOL
    variance: float = 1.0  # A running variance for all batch norms, with which the activations neither fade nor grow.

    def shrunk(self) -> "Network":
        return dataclasses.replace(self, model=self.small_model).resized(batch=4, size=16)

    def resized(self, batch: int | None = None, size: int | None = None) -> "Network":
        shape = (batch or self.shape[0], *(size or n for n in self.shape[1:-1]), self.shape[-1])
        return dataclasses.replace(self, shape=shape)

    def inputs(self) -> np.ndarray:
        """A smaller batch is the start of a larger one."""
        return np.random.default_rng(0).standard_normal(self.shape, np.float32)

    def labels(self, variables: dict) -> np.ndarray:
        """A class for each image, pixel or frame that the model gives logits for."""
        forward = lambda variables, x: self.model.apply(variables, x, train=False)
        logits = jax.eval_shape(forward, variables, jax.ShapeDtypeStruct(self.shape, np.float32))
        return np.random.default_rng(1).integers(logits.shape[-1], size=logits.shape[:-1], dtype=np.int32)

    def variables(self, train: bool) -> dict:
        """Weights with which a result in float16 can be told from a wrong one.

        In training, each batch norm after an activation magnifies a rounding error by a fifth, until a deep network's
        gradient is mostly noise. A bias keeps most values on the straight part of the activation, which does not.
        """
        name, value = ("bias", 1.0) if train else ("var", self.variance)

        def adjusted(path: tuple[str, ...], array: np.ndarray) -> np.ndarray:
            return np.full_like(array, value) if path[-2].startswith("BatchNorm") and path[-1] == name else array

        return traverse_util.path_aware_map(adjusted, initial_variables(self.model, shape=self.shape))


def initial_variables(model: nn.Module, seed: int = 0, shape: tuple[int, ...] = (1, 32, 32, 3)) -> dict:
    """Seeded NumPy weights, in the order in which the model creates them. Unlike `model.init`, it compiles nothing."""
    shapes = {}

    def record_shapes(x: jax.Array) -> None:
        variables = traverse_util.flatten_dict(model.init(jax.random.key(0), x))
        shapes.update({path: leaf.shape for path, leaf in variables.items()})

    jax.eval_shape(record_shapes, jax.ShapeDtypeStruct(shape, np.float32))
    rng = np.random.default_rng(seed)

    def draw(path: tuple[str, ...], shape: tuple[int, ...]) -> np.ndarray:
        if path[-1] != "kernel":
            return np.full(shape, _CONSTANTS[path[-1]], np.float32)
        summed = shape[:1] if path[-2] in ("query", "key", "value") else shape[:-1]
        return rng.standard_normal(shape, np.float32) / math.sqrt(math.prod(summed))

    return traverse_util.unflatten_dict({path: draw(path, shape) for path, shape in shapes.items()})
