"""Tells a product that asks for precision from one that only carries JAX's ambient default.

JAX writes the default into every product as it is traced, so the two differ only by comparison with that default.
"""

from typing import Any

from jax import lax

from jconv.ir.precisions import ambient, level
from jconv.ir.program import Op


def asks_for_precision(op: Op) -> bool:
    """Whether `op` is a product that names an algorithm of its own, or more precision than the default.

    The default is that of this moment, so ask under the settings with which the wrapped function was called.
    """
    asked = _precision(op)
    if isinstance(asked, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return asked not in (ambient(), lax.DotAlgorithmPreset.DEFAULT)
    return level(asked) > level(ambient())


def is_precise(op: Op) -> bool:
    """Whether a product has more than the least precision, be that only by default."""
    return level(_precision(op)) > 0


def _precision(op: Op) -> Any:
    return op.params["spec"].precision if "spec" in op.params else op.params.get("precision")
