"""The ways to compute a convolution. Each is a module that follows the `Algorithm` protocol."""

import importlib
from typing import cast

from jconv.algorithms.protocol import Algorithm, Device, Problem, Traits

__all__ = ["NAMES", "Algorithm", "Device", "Problem", "Traits", "load"]

_MODULES = {
    "xla": "portable.xla",
    "shifts": "portable.shifts",
    "matmul": "portable.matmul",
    "banded": "portable.banded",
    "fft": "portable.fft",
    "pallas_rows": "mosaic.rows",
    "pallas_banded": "mosaic.banded",
    "pallas_pointwise": "mosaic.pointwise",
}
NAMES = tuple(_MODULES)


def load(name: str) -> Algorithm:
    """Imports an algorithm on first use, so that `import jconv` stays light."""
    return cast(Algorithm, importlib.import_module(f"{__name__}.{_MODULES[name]}"))
