"""JAX's ways to name the precision of a product, on one scale."""

from typing import Any

import jax
from jax import lax

_LEVELS = (lax.Precision.DEFAULT, lax.Precision.HIGH, lax.Precision.HIGHEST)
_PRESET_LEVELS = {"TF32_TF32_F32": 1, "BF16_BF16_F32_X3": 1} | dict.fromkeys(
    ["TF32_TF32_F32_X3", "BF16_BF16_F32_X6", "BF16_BF16_F32_X9", "F32_F32_F32", "F64_F64_F64"], 2
)


def ambient() -> lax.Precision | lax.DotAlgorithmPreset:
    """JAX's default at this moment."""
    name = jax.config.jax_default_matmul_precision or "default"
    return lax.DotAlgorithmPreset[name] if name in lax.DotAlgorithmPreset.__members__ else lax.Precision(name)


def level(precision: Any) -> int:
    """From 0 for the least to 2 for the highest, for an equation's parameter."""
    if isinstance(precision, tuple):
        return max(map(level, precision))
    if isinstance(precision, lax.DotAlgorithmPreset):
        return _PRESET_LEVELS.get(precision.name, 0)
    return _LEVELS.index(precision) if precision in _LEVELS else 0


def nearest(precision: Any) -> lax.Precision:
    return _LEVELS[level(precision)]
