"""What a pattern is."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from jconv.ir.program import Op
from jconv.transforms.fusion.graph import Graph, Rewrite


class Pattern(NamedTuple):
    """`match` changes nothing. It gives a rewrite, the reason that there is none, or None if the op is not its kind."""

    name: str
    roots: Collection[str]  # The names of the ops that it starts from.
    match: Callable[[Graph, Op], Rewrite | str | None]
