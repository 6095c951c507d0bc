"""The ways to compute a convolution or a norm. Each is a module that follows the `Algorithm` protocol."""

import importlib
from typing import cast

from jconv.algorithms.protocol import Algorithm, Device, Problem, Traits
from jconv.norms import Norm

__all__ = ["NAMES", "NORM_NAMES", "Algorithm", "Device", "Problem", "Traits", "load", "names_for"]

_MODULES = {
    "xla": "portable.xla",
    "shifts": "portable.shifts",
    "matmul": "portable.matmul",
    "banded": "portable.banded",
    "fft": "portable.fft",
    "regrouped": "portable.regrouped",
    "pallas_rows": "mosaic.rows",
    "pallas_banded": "mosaic.banded",
    "pallas_pointwise": "mosaic.pointwise",
    "pallas_windows": "mosaic.windows",
}
_NORM_MODULES = {"xla": "portable.norm", "pallas_norm": "mosaic.norm"}
NAMES, NORM_NAMES = tuple(_MODULES), tuple(_NORM_MODULES)


def names_for(work: object) -> tuple[str, ...]:
    """The algorithms for this kind of work."""
    return NORM_NAMES if isinstance(work, Norm) else NAMES


def load(name: str, work: object = None) -> Algorithm:
    """The one for `work`, or else for convolutions. It is imported on first use, so that `import jconv` stays light."""
    module = (_NORM_MODULES if isinstance(work, Norm) else _MODULES)[name]
    return cast(Algorithm, importlib.import_module(f"{__name__}.{module}"))
