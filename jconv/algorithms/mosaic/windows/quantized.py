"""How the product kernel feeds the steps of a `QuantizedWork`."""

import functools
import itertools
import math
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from jconv import compat
from jconv.algorithms.mosaic import quantized_steps
from jconv.algorithms.mosaic.pointwise import panels
from jconv.algorithms.mosaic.pointwise.panels import LAYOUT, Index, Ref
from jconv.algorithms.mosaic.pointwise.warpgroups import Warpgroup
from jconv.algorithms.mosaic.steps import Cells
from jconv.algorithms.mosaic.windows import boxes
from jconv.algorithms.mosaic.windows.tiling import Product
from jconv.quantized_work import QuantizedWork, largest_sum
from jconv.work import Arrays

_RUN = 8  # Columns in which a thread has one register for each of its rows.


def table(tiling: Product, arrays: Arrays) -> jax.Array:
    """All that the steps read, end to end. Apart, XLA would write each uniform one anew on every call."""
    vectors, numbers = _parts(tiling, arrays)
    parts = [part for each in (vectors, numbers) for _, part in sorted(each.items())]
    return jnp.concatenate([lax.bitcast_convert_type(part, jnp.int32) for part in parts])


def leave(consumer: Warpgroup, sums: jax.Array, cells: Cells, top: list[jax.Array], left: Index) -> jax.Array:
    """Takes the panel whose box starts at `top` through the steps."""
    tiling, gmem = cast(Product, consumer.tiling), consumer.gmem["table"]
    places = _places(tiling)

    def read(name: str) -> jax.Array:
        if name in cells:
            return cells[name]
        (start, part), width = places[name], tiling.shape[2]
        if part.size == 1:
            words = gmem[start]
        elif part.size == width:
            words = panels.spread({name: gmem}, start + left, sums.shape)[name, 0]
        else:
            starts = start + left + _rows_of_offsets(tiling, top) * width
            words = _gathered(gmem, starts, sums.shape[1], consumer.interpret)
        return lax.bitcast_convert_type(words, part.dtype)

    steps = quantized_steps.QuantizedSteps(cast(QuantizedWork, tiling.work), read, LAYOUT, consumer.interpret)
    sums = sums + read("offsets") if "offsets" in places else sums
    return steps.leave(sums, read("may_wrap") > 0 if "may_wrap" in places else None)


def _parts(tiling: Product, arrays: Arrays) -> tuple[Arrays, Arrays]:
    """Those with a number for each column, and the single numbers, which would misalign them."""
    work, vectors = cast(QuantizedWork, tiling.work), quantized_steps.prepared(arrays)
    numbers = {name: vectors.pop(name) for name in list(vectors) if name.endswith(("zero_point", "shift"))}
    if (offsets := work.offsets(arrays)) is not None:
        vectors["offsets"] = offsets
    if "bias_steps" in vectors:
        steps, room = vectors["bias_steps"], max(2**31 - 1 - largest_sum(work.spec), 0)
        numbers["may_wrap"] = ((steps > room) | (steps < -room)).any(keepdims=True).astype(jnp.int32)
    return {name: boxes.spaced(array, tiling.cover).ravel() for name, array in vectors.items()}, numbers


@functools.cache
def _places(tiling: Product) -> dict[str, tuple[int, jax.ShapeDtypeStruct]]:
    """Where each part of the `table` starts, and its type."""
    work = tiling.work
    types = {name: jax.ShapeDtypeStruct(work.shape(name), work.dtype(name)) for name in work.operands}
    parts = [item for each in jax.eval_shape(functools.partial(_parts, tiling), types) for item in sorted(each.items())]
    starts = itertools.accumulate((part.size for _, part in parts), initial=0)
    return {name: (start, part) for (name, part), start in zip(parts, starts)}


def _rows_of_offsets(tiling: Product, top: list[jax.Array]) -> jax.Array:
    """For each of a panel's rows, `_RUN` times."""
    box, found = tiling.cover.box, np.int32(0)
    row = plgpu.broadcasted_iota(jnp.int32, (math.prod(box), _RUN), 0, layout=LAYOUT)
    for axis, border in enumerate(cast(QuantizedWork, tiling.work).borders, 1):
        output = top[axis] + boxes.cell_of(row, box, axis)
        found = found * len(border.outputs) + border.row(output)
    return cast(jax.Array, found)


def _gathered(table: Ref, starts: jax.Array, width: int, interpret: bool) -> jax.Array:
    """Each row's `width` numbers from its start. Pallas has no such load."""
    if interpret:
        return table[...][starts[:, :1] + jnp.arange(width, dtype=jnp.int32)]
    result = plgpu.ShapeDtypeStruct((len(starts), width), table.dtype, LAYOUT)

    @plgpu.inline_mgpu(arg_types=(compat.read_only(plgpu.RefType()), LAYOUT), return_type=result)
    def inlined(_: Any, table: Any, firsts: Any) -> Any:
        i32, base = ir.IntegerType.get_signless(32), mgpu.utils.memref_ptr(table)

        def load(first: Any, column: int) -> Any:
            start = mgpu.utils.getelementptr(base, [vector.extract(first, [], [0])], i32)
            return llvm.load(first.type, mgpu.utils.getelementptr(start, [column], i32), alignment=8)

        runs = [np.frompyfunc(load, 2, 1)(firsts.registers, column) for column in range(0, width, _RUN)]
        return mgpu.FragmentedArray(_registers=np.concatenate(runs, 1), _layout=firsts.layout, _is_signed=True)

    return inlined(table, starts + plgpu.broadcasted_iota(jnp.int32, starts.shape, 1, layout=LAYOUT))
