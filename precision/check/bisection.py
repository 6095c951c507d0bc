"""Finds the one of many switches that does the most harm, in a number of runs that grows with their logarithm."""

import math
from collections.abc import Callable, Sequence


def most_harmful(rows: Sequence[int], harm: Callable[[Sequence[int]], float]) -> int:
    """A harm above 1 breaks the results. Of two rows that both do, the earlier is the cause."""
    whole = harm(rows) if len(rows) > 1 else 0
    while len(rows) > 1:
        early, late = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        first = harm(early)
        # Where the early half does nearly all of the harm, or nearly none, that says enough about the late one.
        second = whole if first < whole / 8 else 0 if first > max(1, whole / 2) else harm(late)
        is_early = first == math.inf or first * (2 if first > 1 else 1) >= second
        rows, whole = (early, first) if is_early else (late, second)
    return rows[0]
