"""The fusion pass: moves the work around each layer into its kernel, or into a cheaper form.

It runs before differentiation, and before `autocast`'s casts. Each pattern replaces some ops by one that gives the same
values, and only where that saves a pass over memory: XLA fuses elementwise ops with each other for nothing.
"""

from jconv.ir import misses
from jconv.ir.program import Program
from jconv.transforms.fusion import (
    activated_norm,
    attention,
    batch_norm,
    concatenation,
    correction,
    epilogue,
    gated_unit,
    gates,
    norm,
    padding,
    pooled_norm,
    pooling,
    prologue,
    squeeze,
    statistics,
    upsampling,
    variance,
)
from jconv.transforms.fusion.graph import Dtypes, Graph
from jconv.transforms.fusion.norm import branch

PATTERNS = (
    attention.PATTERN,
    padding.PATTERN,
    upsampling.PATTERN,
    norm.PATTERN,
    gates.SQUEEZE,  # It leaves the gate's product as the only reader of the activation.
    prologue.PATTERN,  # Work between two layers goes to the second, whose backward pass recomputes it.
    pooled_norm.PATTERN,
    gates.PRODUCT,
    activated_norm.PATTERN,
    batch_norm.PATTERN,
    epilogue.PATTERN,
    squeeze.PATTERN,
    statistics.PATTERN,
    variance.PATTERN,
    concatenation.PATTERN,
    pooling.PATTERN,
    branch.PATTERN,
    gated_unit.PATTERN,
)
"""Where two patterns want the same op, the earlier has it."""


def fuse(program: Program, dtypes: Dtypes | None = None) -> Program:
    """`program` with its patterns replaced. The bodies of its ops are left to be fused when they are run."""
    graph = Graph(program, dtypes or Dtypes())
    for pattern in PATTERNS:
        for op in [op for op in graph.ops if op.name in pattern.roots]:
            found = pattern.match(graph, op) if op in graph else None
            if isinstance(found, str):
                misses.note(pattern.name, found, op)
            elif found:
                graph.apply(found)
    norm.hand_on(graph)
    return correction.kept(graph.program(), graph.dtypes)
