"""Measures outputs against float32's, and searches for the fewest layers that must stay in half."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np


def output_error(outputs: Iterable[Sequence[Any]], references: Iterable[Sequence[Any]]) -> float:
    """Of the worst output. Each argument has a list of arrays for every batch."""
    by_output = zip(zip(*outputs), zip(*references))
    flat = lambda arrays: np.concatenate([np.ravel(array) for array in arrays])
    return max((_error(flat(got), flat(want)) for got, want in by_output), default=0.0)


def _error(got: np.ndarray, want: np.ndarray) -> float:
    if not jnp.issubdtype(want.dtype, jnp.inexact):
        return float(np.mean(got != want)) if want.size else 0.0
    got, want = (array.astype(np.complex128 if np.iscomplexobj(array) else np.float64) for array in (got, want))
    counts = np.isfinite(want) | (got != want)  # A mask of infinities is no error.
    if not np.isfinite(got[counts]).all() or not np.isfinite(want[counts]).all():
        return math.inf
    difference, size = np.linalg.norm(got[counts] - want[counts]), np.linalg.norm(want[counts])
    return float(difference / size) if size else float(difference)


def least(passes: Callable[[int], bool], guess: int, most: int) -> int | None:
    """The least count up to `most` that passes, if all above it do. Each try is dear, so they start at `guess`."""
    passes = functools.cache(passes)
    low, high, step = guess - 1, guess, 1
    while not passes(high):
        if high == most:
            return None
        low, high, step = high, min(high + step, most), 2 * step
    while low >= 0 and passes(low):
        low, high, step = max(low - step, -1), low, 2 * step
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if passes(middle) else (middle, high)
    return high
