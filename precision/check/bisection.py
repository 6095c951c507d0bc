"""Finds the one of many switches that does the most harm, in a number of runs that grows with their logarithm."""

import math
from collections.abc import Callable, Sequence


def most_harmful(rows: Sequence[int], harm: Callable[[Sequence[int]], float]) -> int:
    """A harm above 1 breaks the results. Of two rows that both do, the earlier is the cause."""
    while len(rows) > 1:
        early, late = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        first = harm(early)
        rows = early if first == math.inf or first * (2 if first > 1 else 1) >= harm(late) else late
    return rows[0]
