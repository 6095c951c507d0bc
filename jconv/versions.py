"""The versions of the libraries that decide how fast a convolution runs."""

import functools
import importlib
from typing import Any

import jax
import jaxlib

from jconv._version import __version__

# The plugin raises the last of these when it cannot load a library.
_ABSENT = ImportError, OSError, AttributeError, RuntimeError, SystemError


def of_libraries(platform: str) -> dict[str, str | None]:
    """CUDA and cuDNN are None where they play no part."""
    cuda, cudnn = _cuda_and_cudnn() if platform == "cuda" else (None, None)
    return {"jconv": __version__, "jax": jax.__version__, "jaxlib": jaxlib.__version__, "cuda": cuda, "cudnn": cudnn}


@functools.cache
def _cuda_and_cudnn() -> tuple[str | None, str | None]:
    """Asks JAX's plugin, which knows the copies that were really loaded."""
    for major in (13, 12):
        try:
            loaded: Any = importlib.import_module(f"jax_cuda{major}_plugin._versions")
            cuda = loaded.cuda_runtime_get_version()
        except _ABSENT:
            continue
        return f"{cuda // 1000}.{cuda % 1000 // 10}", _cudnn(loaded)
    return None, None


def _cudnn(loaded: Any) -> str | None:
    try:
        cudnn = loaded.cudnn_get_version()
    except _ABSENT:
        return None
    return f"{cudnn // 10000}.{cudnn % 10000 // 100}.{cudnn % 100}"
