"""Reads a sum over whole axes, however it is written: at once, axis by axis, or as a pooling with one window."""

import itertools
import math
from typing import NamedTuple

import jax
import numpy as np

from jconv.ir import spellings
from jconv.ir.program import Op
from jconv.transforms.fusion import axes
from jconv.transforms.fusion.axes import Named
from jconv.transforms.fusion.graph import Graph, holds

ROOTS = ("reduce_sum", "reduce_window_sum")


class Sum(NamedTuple):
    """`result` is `factor` times the sum of `source` over the axes that `result` does not name. `ops` compute it."""

    source: Named
    result: Named
    factor: float
    ops: list[Op]

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(i for i, name in enumerate(self.source.names) if name not in self.result.long)

    def why_not_in_kernel(self, graph: Graph, dtype: np.dtype) -> str | None:
        """A kernel rounds no partial sum. A cast to a coarser dtype than the kernel's own is meant to round."""
        is_held = all(holds(graph.dtypes.stored(op.outputs[0]), dtype) for op in self.ops[:-1])
        return None if is_held else f"a partial sum is rounded to a dtype that does not hold {dtype.name}"

    def finish(self, sums: jax.Array, dtype: np.dtype) -> jax.Array:
        """`result`, from an array that has the other axes of `source` in their order."""
        kept = tuple(name for name in self.source.long if name in self.result.long)
        sums = axes.arranged(sums.squeeze(), kept, self.result.names)
        return (sums if self.factor == 1 else sums * self.factor).astype(dtype)


def ending_at(graph: Graph, last: Op) -> Sum | None:
    """With the earlier stages, and the moves and widenings before the first, that nothing else reads."""
    found, factor, ops, fresh = None, 1.0, list[Op](), itertools.count()
    result = named = Named.of(last.outputs[0], [next(fresh) for _ in last.outputs[0].aval.shape])
    while (op := graph.producers.get(named.value)) and graph.is_free(op) and op.name != "pvary":
        if ops and not graph.only_feeds(named.value, frozenset(ops[-1:])):
            break
        if (summed := _summed_axes(op)) is not None:
            outer = iter(name for i, name in enumerate(named.names) if op.name == "reduce_sum" or i not in summed)
            names = [next(fresh) if i in summed else next(outer) for i in range(op.inputs[0].aval.ndim)]
            named, is_start = Named.of(op.inputs[0], names), True
        elif (moved := axes.source(graph, named)) and moved[1].value.aval.size == named.value.aval.size:
            is_exact = holds(named.value.dtype, moved[1].value.dtype)
            named, is_start = moved[1], bool(found and found.source is named and is_exact)
        elif op.name == "div" and (count := spellings.scalar(op.inputs[1], graph.producers)) and 1 <= count < math.inf:
            if op.inputs[0].aval.shape != named.value.aval.shape:
                break
            named, factor, is_start = Named(op.inputs[0], named.names), factor / count, False
        else:
            break
        ops.append(op)
        splits = {name: split for name, split in axes.split_names(named).items() if name in result.names}
        if is_start and splits == axes.split_names(result):  # An op's `out_sharding` may move the data.
            found = Sum(named, result, factor, ops[::-1])
    return found


def _summed_axes(op: Op) -> tuple[int, ...] | None:
    if op.name != "reduce_window_sum":
        return op.params["axes"] if op.name == "reduce_sum" else None
    params, before, after = op.params, op.inputs[0].aval.shape, op.outputs[0].aval.shape
    is_plain = {*params["base_dilation"], *params["window_dilation"]} <= {1} and not any(map(any, params["padding"]))
    windows = list(zip(params["window_dimensions"], before, after))
    if not is_plain or not all(taps == n or (taps == 1 and m == n) for taps, n, m in windows):
        return None
    return tuple(i for i, (taps, n, _) in enumerate(windows) if taps == n)
