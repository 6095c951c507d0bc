"""The forward pass and the input gradient, `epilogue(prologue(lefts) @ w)`: its operands, buffers and barriers.

A block keeps to one tile of columns, and takes turns with its like at the tiles of rows. So its part of the filter can
be loaded once, its sums over the rows stay in registers until the end, and the pipeline runs on from one tile into the
next. `warpgroups` has the body.
"""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jconv.algorithms.mosaic import launch
from jconv.algorithms.mosaic.pointwise import panels
from jconv.algorithms.mosaic.pointwise.panels import Ref
from jconv.algorithms.mosaic.pointwise.tiling import CONSUMERS, Product
from jconv.algorithms.mosaic.pointwise.warpgroups import Consumer, Producer
from jconv.work import CHANNELS_OF


@functools.partial(jax.jit, static_argnames=("tiling", "interpret"))
def run(arrays: dict[str, jax.Array], *, tiling: Product, interpret: bool) -> dict[str, jax.Array]:
    """Takes and gives matrices and vectors by the names of `jconv.work`. `w` is (input channel, output channel)."""
    config, (rows, summed, columns), (_, steps, tiles) = tiling.config, tiling.shape, tiling.counts
    depth, width = steps * config.depth, tiles * config.columns
    w = panels.padded(arrays["w"], *((depth, width) if tiling.is_forward else (width, depth)))
    shapes = dict.fromkeys(tiling.arrays.entered, (rows, summed)) | dict.fromkeys(
        tiling.arrays.outputs, (rows, columns)
    )
    tables = {"w": w} | {name: panels.padded(arrays[name], len(arrays[name]), depth) for name in tiling.tables[1:]}
    smem = buffers(tiling, interpret)
    given = run_blocks(arrays | tables, shapes, depth, tiling, smem, Producer, Consumer, "pointwise", interpret)
    if config.is_joint:
        dw = given["dw"].swapaxes(2, 3) if tiling.joint_is_transposed else given["dw"]
        given["dw"] = dw[:, :, : config.columns, :summed].sum(0).reshape(width, summed)[:columns]
    return given


def run_blocks(
    arrays: dict[str, jax.Array],
    shapes: Mapping[str, tuple[int, ...]],
    depth: int,
    tiling: Product,
    smem: dict[str, Any],
    producer: type[Producer],
    consumer: type[Consumer],
    family: str,
    interpret: bool,
) -> dict[str, jax.Array]:
    """`shapes` are those of the full results, and `depth` is how far the prologue reads its vectors."""
    config, names, tiles = tiling.config, tiling.arrays, tiling.counts[2]
    width, shares = tiles * config.columns, CONSUMERS * tiling.lanes
    operands: dict[str, Any] = {name: arrays[name] for name in (*names.lefts, *names.tiles, *tiling.tables)}
    is_before = {name: tiling.is_forward == (CHANNELS_OF[name] == "x") for name in arrays if name in CHANNELS_OF}
    lengths = {name: depth if before else width for name, before in is_before.items()}
    short = {name: length for name, length in lengths.items() if len(arrays[name]) < length}
    operands |= {name: arrays[name] for name in lengths if name not in short}
    if short:  # XLA would pad each in a launch of its own.
        operands["padded"] = jnp.concatenate([panels.padded(arrays[name], length) for name, length in short.items()])
    results = {name: jax.ShapeDtypeStruct(shape, tiling.dtype(name)) for name, shape in shapes.items()}
    results |= {name: jax.ShapeDtypeStruct((shares, width), jnp.float32) for name in names.totals}
    if config.is_joint:
        results["dw"] = jax.ShapeDtypeStruct((shares, tiles, *tiling.joint_accumulator), jnp.float32)

    def body(inputs: dict[str, Ref], outputs: dict[str, Ref], smem: Ref, barriers: Ref) -> None:
        gmem, starts = inputs | outputs, itertools.accumulate(short.values(), initial=0)
        gmem |= {name: gmem["padded"].at[pl.ds(start, short[name])] for name, start in zip(short, starts)}
        gmem["before"] = {name: gmem[name] for name in lengths if is_before[name]}
        gmem["after"] = {name: gmem[name] for name in lengths if not is_before[name]}
        block = tiling, *panels.divided(lax.axis_index("block"), tiles), gmem, smem, barriers, interpret
        index = lax.axis_index("warpgroup")

        def produce() -> None:
            plgpu.set_max_registers(tiling.producer_registers, action="decrease")
            producer(*block).run()

        def consume() -> None:
            plgpu.set_max_registers(tiling.consumer_registers, action="increase")
            consumer(*block, index).run()

        lax.cond(index < CONSUMERS, consume, produce)

    (given,) = launch.run_kernel(
        body,
        [operands],
        out_type=[results],
        scratch_types=[smem, _barriers(tiling)],
        grid=(tiling.lanes * tiles,),
        grid_names=("block",),
        num_threads=CONSUMERS + 1,
        thread_name="warpgroup",
        interpret=interpret,
        auto_barriers=False,
        kernel_name=f"{family}_product",
    )
    return given | dict(zip(names.totals, launch.added([given[name][:, : tiling.shape[2]] for name in names.totals])))


def buffers(tiling: Product, interpret: bool) -> dict[str, Any]:
    config, names, dtype = tiling.config, tiling.arrays, tiling.work.spec.compute_dtype
    left, out, in_stage = tiling.left_panel, tiling.out_panel, config.depth // tiling.left_panel
    smem = {name: panels.smem((tiling.stages, CONSUMERS, in_stage, config.rows, left), dtype) for name in names.lefts}
    smem |= {n: panels.smem((CONSUMERS, config.slots, config.rows, out), tiling.dtype(n)) for n in names.tiles}
    for written, width in (names.entered, left), (names.outputs, out):
        smem |= {n: panels.smem((CONSUMERS, config.buffers, config.rows, width), tiling.dtype(n)) for n in written}
    slots = tiling.counts[1] if config.keeps_filter else tiling.stages
    part = (config.columns, left) if tiling.filter_is_transposed else (left, config.columns)
    smem["w"] = panels.smem((slots, tiling.parts, *part), dtype, tiled=tiling.filter_panel)
    for name, width in zip(("whole h", "whole dz"), tiling.joint_shape if config.is_joint else ()):
        smem[name] = panels.smem((CONSUMERS, config.rows, width), dtype, tiled=min(left, out))
    if interpret:
        smem["operand"] = panels.smem((CONSUMERS, config.rows, left), dtype, tiled=tiling.filter_panel)
    return smem


def _barriers(tiling: Product) -> dict[str, Any]:
    config, names, in_stage = tiling.config, tiling.arrays, tiling.config.depth // tiling.left_panel
    copies = in_stage * CONSUMERS * len(names.lefts) + tiling.parts * (not config.keeps_filter)
    counts = {  # The arrivals at each, and how many there are.
        "filled": (copies, tiling.stages),
        "freed": (CONSUMERS, tiling.stages),
        "w": (tiling.parts * tiling.counts[1] * config.keeps_filter, 1),
        "tiles": (len(names.tiles), CONSUMERS * config.slots),
        "summed": (int(bool(names.totals)), 1),
    }
    return {name: plgpu.Barrier(num_arrivals=n, num_barriers=many) for name, (n, many) in counts.items() if n}
