"""The fusion pass: moves the work around each layer into its kernel, or into a cheaper form.

It runs before differentiation, and before `autocast`'s casts. Each pattern replaces some ops by one that gives the same
values, and only where that saves a pass over memory: XLA fuses elementwise ops with each other for nothing.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import jax

from jconv.ir.program import Op, Program
from jconv.transforms.fusion import batch_norm, epilogue, padding, prologue, statistics, variance, widening
from jconv.transforms.fusion.graph import Dtypes, Graph

PATTERNS = (
    padding.PATTERN,
    prologue.PATTERN,  # Work between two layers goes to the second, whose backward pass recomputes it.
    batch_norm.PATTERN,
    epilogue.PATTERN,
    widening.PATTERN,
    statistics.PATTERN,
    variance.PATTERN,
)
"""Where two patterns want the same op, the earlier has it."""


class Miss(NamedTuple):
    pattern: str
    op: Op
    reason: str


class _Log:
    """Hashed by identity, so each is a new key to `jit`, and no cached trace hides its misses."""

    def __init__(self) -> None:
        self.misses: list[Miss] = []


_log = jax.make_user_context(None)


@contextlib.contextmanager
def recording() -> Iterator[list[Miss]]:
    """Yields a list of the misses in whatever is traced meanwhile."""
    with _log(log := _Log()):
        yield log.misses


def fuse(program: Program, dtypes: Dtypes | None = None) -> Program:
    """`program` with its patterns replaced. The bodies of its ops are left to be fused when they are run."""
    graph = Graph(program, dtypes or Dtypes())
    for pattern in PATTERNS:
        for op in [op for op in graph.ops if op.name in pattern.roots]:
            found = pattern.match(graph, op) if op in graph else None
            if isinstance(found, str) and _log.value:
                _log.value.misses.append(Miss(pattern.name, op, found))
            elif found and not isinstance(found, str):
                graph.apply(found)
    return graph.program()
