"""Finds the user's own line in an equation's traceback. JAX's summary would name a file of Flax or Equinox."""

import functools
import os
import sys
import sysconfig
from collections.abc import Sequence
from typing import Any, NamedTuple

_ENGINE = ("jax", "jconv", "precision")
_LIBRARIES = (*_ENGINE, "jaxlib", "flax", "equinox", "keras", "optax", "haiku", "chex", "einops", "jaxtyping")
_STDLIB = sysconfig.get_path("stdlib") + os.sep


class Frame(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def is_user(self) -> bool:
        return _owner(self.file) is None


def frames(traceback: Any) -> tuple[Frame, ...]:
    """The frames that belong neither to Python, JAX nor us, innermost first, up to the function that was traced.

    Frames beyond it are those of whoever first traced the function, which JAX caches; they may be long gone.
    """
    if traceback is None:
        return ()
    found = []
    for code, offset in zip(*traceback.raw_frames()):
        owner = _owner(code.co_filename)
        if owner == "jax" and code.co_name.startswith("trace_to_jaxpr"):
            break
        if owner != "python" and owner not in _ENGINE:
            found.append(Frame(code.co_filename, traceback.code_addr2line(code, offset)))
    return tuple(found)


def users_line(frames: Sequence[Frame]) -> str:
    return str(next((frame for frame in frames if frame.is_user), frames[0] if frames else "?"))


def scopes(name_stack: Any) -> tuple[str, ...]:
    return tuple(entry.name for entry in name_stack.stack if type(entry).__name__ == "Scope")


def shorten(source: str) -> str:
    """`file:line` without the file's folder. A notebook's cell, whose file is named by a hash, reads `In[3]:line`."""
    file, _, line = source.rpartition(":")
    try:
        cell = sys.modules["IPython"].get_ipython().compile.format_code_name(file)
    except (KeyError, AttributeError):  # IPython is not imported, not running, or too old to name its cells.
        cell = None
    return f"{cell[1]}:{line}" if cell else os.path.basename(source)


@functools.cache
def _owner(file: str) -> str | None:
    """The library that `file` belongs to, or None for the user's code."""
    for name in _LIBRARIES:
        if any(file.startswith(folder + os.sep) for folder in getattr(sys.modules.get(name), "__path__", ())):
            return name
    installed = "site-packages" in file or "dist-packages" in file
    return "python" if file.startswith("<frozen") or (file.startswith(_STDLIB) and not installed) else None
