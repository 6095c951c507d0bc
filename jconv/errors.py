"""The package's exception, and helpers for wording messages."""

import difflib
import sys
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

_PASSED_THROUGH = ("jconv", "precision", "jax", "flax", "equinox", "contextlib", "dataclasses")


class UnsupportedError(ValueError):
    """The algorithm that was asked for by name cannot run this convolution. The message says why."""


def check_name(
    argument: str, value: object, choices: Collection[str], synonyms: Mapping[str, str] | None = None
) -> None:
    """Raises a ValueError that lists the choices, and suggests the nearest, unless `value` is one of them.

    `synonyms` maps what other libraries call a choice, in lower case, to that choice.
    """
    if isinstance(value, str) and value in choices:
        return
    by_lower_case = {choice.lower(): choice for choice in choices} | dict(synonyms or {})
    near = difflib.get_close_matches(str(value).lower(), by_lower_case, n=1)
    hint = f"; did you mean {by_lower_case[near[0]]!r}?" if near else ""
    raise ValueError(f"{argument} must be one of {', '.join(map(repr, choices))}, but is {value!r}{hint}")


def dtype_or_none(value: Any) -> np.dtype | None:
    """The dtype that `value` names. NumPy parses some strings as Python, so its refusals take many forms."""
    try:
        return jnp.dtype(value)
    except (TypeError, ValueError, SyntaxError, LookupError, OverflowError, RecursionError, DeprecationWarning):
        return None


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns at the innermost line outside jconv, precision, JAX and its model libraries."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _PASSED_THROUGH:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def gist(error: Exception) -> str:
    """An error in one short line. Its `repr` may hold all the bytes that it could not read."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


def by(sizes: Iterable[object]) -> str:
    """Spatial sizes as people write them: 7x7."""
    return "x".join(map(str, sizes))


def in_brief(dtype: np.dtype) -> str:
    """As in "bf16"."""
    return dtype.name.replace("float", "f").replace("uint", "u").replace("int", "i")
