"""Loads and stores between global memory and registers, in which each thread skips what lies outside the array.

Pallas has neither a predicate for each thread nor 64-bit indices, so these are a few lines of PTX, which every card
has. The interpreter cannot run those. It gets arrays that are padded to whole blocks of images and channels, and reads
and writes slices of them under the same masks.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from jconv import compat
from jconv.algorithms.mosaic.activations import masked
from jconv.algorithms.mosaic.rows.coordinates import Scalar
from jconv.algorithms.mosaic.rows.thread_layout import Ref, ThreadLayout
from jconv.algorithms.mosaic.rows.tiling import Index

_SCALAR = plgpu.Layout.WG_SPLAT(())


class Cell(NamedTuple):
    offsets: Index  # From a box's corner, along the axes of size. The last is the multiplier's index.
    inside: jax.Array | None  # Whether that is a position of the array; None if it always is.


@dataclasses.dataclass(frozen=True)
class Box:
    """A block's images and channels of an array (batch, *size, channels, multiplier), from some position on."""

    layout: ThreadLayout
    ref: Ref
    corner: tuple[Scalar, ...]  # (image, *position, channel)
    is_table: bool = False  # Whether the array's one image stands for all.

    def load(self, cells: Sequence[Cell]) -> list[jax.Array]:
        """Zeros stand for what is outside. A thread waits for a value only where it is first used."""
        shape = (self.layout.images, self.layout.channels)
        if self.layout.interpret:
            return [masked(wanted, jnp.broadcast_to(ref[...], shape)) for wanted, ref in map(self._slice, cells)]
        value = plgpu.ShapeDtypeStruct(shape, self.ref.dtype, self.layout.of_values)
        return self._inline(_load, cells, [], [value] * len(cells))

    def store(self, cell: Cell, value: jax.Array) -> None:
        if self.layout.interpret:
            wanted, ref = self._slice(cell)
            pl.when(wanted)(lambda: ref.set(value))
        else:
            self._inline(_store, [cell], [self.layout.spread(value)], [])

    def _slice(self, cell: Cell) -> tuple[jax.Array, Ref]:
        """For the interpreter: whether a cell is wanted, and its lanes, or else the array's first."""
        (image, *starts, channel), (*offsets, m) = self.corner, cell.offsets
        wanted = jnp.logical_and(image < self.ref.shape[0], cell.inside is None or cell.inside)
        images = pl.ds(wanted * image, 1 if self.is_table else self.layout.images)
        position = (wanted * (start + offset) for start, offset in zip(starts, offsets))
        return wanted, self.ref.at[images, *position, pl.ds(channel, self.layout.channels), m]

    def _inline(self, move: Any, cells: Sequence[Cell], values: list[jax.Array], results: list[Any]) -> Any:
        shape, layout = self.ref.shape, self.layout
        strides = [math.prod(shape[axis:]) * self.ref.dtype.itemsize for axis in range(1, len(shape) + 1)]
        corner = [jnp.asarray(start, jnp.int32) for start in self.corner]
        masks = [jnp.asarray(cell.inside is None or cell.inside) for cell in cells]
        ref_type = plgpu.RefType() if values else compat.read_only(plgpu.RefType())
        types = ref_type, [_SCALAR] * len(corner), [_SCALAR] * len(masks), [layout.of_values] * len(values)

        @plgpu.inline_mgpu(arg_types=types, return_type=results)
        def inlined(_: Any, ref: Any, corner: Any, masks: Any, values: Any) -> Any:
            address, has_lanes = self._thread(ref, [start.registers.item() for start in corner], strides)
            found = []
            for cell, mask in zip(cells, masks):
                offset = int(np.dot(cell.offsets, [*strides[1:-2], strides[-1]]))
                wanted = arith.andi(has_lanes, mask.registers.item())
                found += move(layout, ref.type.element_type, address, offset, wanted, *values)
            return found

        return inlined(self.ref, corner, masks, values)

    def _thread(self, ref: Any, corner: list[Any], strides: list[int]) -> tuple[Any, Any]:
        """The address of a thread's lanes at the corner, and whether the array has their image and channels."""
        i32, i64 = map(ir.IntegerType.get_signless, (32, 64))
        image, *starts, channel = corner
        lane, channels = (
            arith.muli(mgpu.thread_idx(), mgpu.c(self.layout.vector, i32)),
            mgpu.c(self.layout.channels, i32),
        )
        image = image if self.is_table else arith.addi(image, arith.divui(lane, channels))
        channel = arith.addi(channel, arith.remui(lane, channels))
        address = llvm.ptrtoint(i64, mgpu.utils.memref_ptr(ref))
        for index, stride in zip((image, *starts, channel), strides):
            address = arith.addi(address, arith.muli(arith.extsi(i64, index), mgpu.c(stride, i64)))
        below = lambda index, size: arith.cmpi(arith.CmpIPredicate.ult, index, mgpu.c(size, i32))
        return address, arith.andi(below(image, self.ref.shape[0]), below(channel, self.ref.shape[-2]))


def barrier(layout: ThreadLayout) -> None:
    """Among a block's threads. `commit_smem` would add a fence for the copy engine."""
    if not layout.interpret:
        plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()


def _load(layout: ThreadLayout, element: Any, address: Any, offset: int, wanted: Any) -> list[Any]:
    words = _words(layout, element)
    count, word = words.shape[0], words.element_type
    zeros = "".join(f"mov.b{word.width} ${i}, 0; " for i in range(count))
    ptx, constraints = _ptx(words, offset, zeros + "@{wanted} ld.global.nc{type} {words}, [a];", "=")
    result = word if count == 1 else llvm.StructType.get_literal([word] * count)
    loaded: Any = llvm.inline_asm(result, [address, wanted], ptx, constraints)
    parts = [loaded] if count == 1 else [llvm.extractvalue(word, loaded, [i]) for i in range(count)]
    lanes = vector.bitcast(ir.VectorType.get((layout.vector,), element), vector.from_elements(words, parts))
    registers = np.array([lanes], object)
    return [mgpu.FragmentedArray(_registers=registers, _layout=layout.of_values.to_mgpu(), _is_signed=None)]


def _store(layout: ThreadLayout, element: Any, address: Any, offset: int, wanted: Any, value: Any) -> list[Any]:
    words = _words(layout, element)
    packed = vector.bitcast(words, value.registers.item())
    parts = [vector.extract(packed, [], [i]) for i in range(words.shape[0])]
    ptx, constraints = _ptx(words, offset, "@{wanted} st.global{type} [a], {words};", "")
    llvm.inline_asm(ir.Type.parse("!llvm.void"), [*parts, address, wanted], ptx, constraints, has_side_effects=True)
    return []


def _words(layout: ThreadLayout, element: Any) -> Any:
    """The vector of integers in which PTX holds a thread's lanes of one value."""
    bits = layout.vector * mgpu.bitwidth(element)
    return ir.VectorType.get((max(bits // 32, 1),), ir.IntegerType.get_signless(min(bits, 32)))


def _ptx(words: Any, offset: int, access: str, direction: str) -> tuple[str, str]:
    """The text and constraints of an access at `a`. Its operands are the words, the address and the predicate.

    The offset is added here, out of LLVM's sight, so that all of a box's cells share one address register.
    """
    count, bits = words.shape[0], words.element_type.width
    operands = "{" + ", ".join(f"${i}" for i in range(count)) + "}"
    access = access.format(wanted=f"${count + 1}", type=f".v{count}" * (count > 1) + f".b{bits}", words=operands)
    constraint = direction + ("r" if bits == 32 else "h")
    return f"{{ .reg .b64 a; add.s64 a, ${count}, {offset}; {access} }}", ",".join([*[constraint] * count, "l", "b"])
