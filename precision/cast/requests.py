"""Tells a product that asks for precision from one that only carries JAX's ambient default.

JAX writes the default into every product as it is traced, so the two differ only by comparison with that default.
"""

from typing import Any

import jax
from jax import lax

from jconv.ir.program import Op

_LEVELS = (lax.Precision.DEFAULT, lax.Precision.HIGH, lax.Precision.HIGHEST)
_PRESET_LEVELS = {"TF32_TF32_F32": 1, "BF16_BF16_F32_X3": 1} | dict.fromkeys(
    ["TF32_TF32_F32_X3", "BF16_BF16_F32_X6", "BF16_BF16_F32_X9", "F32_F32_F32", "F64_F64_F64"], 2
)


def asks_for_precision(op: Op) -> bool:
    """Whether `op` is a product that names an algorithm of its own, or more precision than the default.

    The default is that of this moment, so ask under the settings with which the wrapped function was called.
    """
    ambient = _ambient()
    if "spec" in op.params:
        # jconv has no algorithms, and records any ambient one as the highest precision.
        return isinstance(ambient, lax.Precision) and _level(op.params["spec"].precision) > _level(ambient)
    asked = op.params.get("precision")
    if isinstance(asked, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return asked not in (ambient, lax.DotAlgorithmPreset.DEFAULT)
    return _level(asked) > _level(ambient)


def is_precise(op: Op) -> bool:
    """Whether a product has more than the least precision, be that only by default."""
    return _level(op.params["spec"].precision if "spec" in op.params else op.params.get("precision")) > 0


def _ambient() -> lax.Precision | lax.DotAlgorithmPreset:
    name = jax.config.jax_default_matmul_precision or "default"
    return lax.DotAlgorithmPreset[name] if name in lax.DotAlgorithmPreset.__members__ else lax.Precision(name)


def _level(precision: Any) -> int:
    if isinstance(precision, tuple):
        return max(map(_level, precision))
    if isinstance(precision, lax.DotAlgorithmPreset):
        return _PRESET_LEVELS.get(precision.name, 0)
    return _LEVELS.index(precision) if precision in _LEVELS else 0
