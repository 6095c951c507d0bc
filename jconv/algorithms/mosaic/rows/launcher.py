"""Gives the kernel its grid, buffers and barriers, and adds up the blocks' shares of its sums."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jconv.algorithms.mosaic import launch
from jconv.algorithms.mosaic.rows import cost
from jconv.algorithms.mosaic.rows.coordinates import Coordinates
from jconv.algorithms.mosaic.rows.kernel import Block
from jconv.algorithms.mosaic.rows.thread_layout import Ref, ThreadLayout
from jconv.algorithms.mosaic.rows.tiling import Tiling


@functools.partial(jax.jit, static_argnames=("tiling", "interpret"))
def run(arrays: dict[str, jax.Array], *, tiling: Tiling, interpret: bool) -> dict[str, jax.Array]:
    """Takes and gives arrays by the names of `jconv.work`. Sums over positions, such as `dw`, are float32."""
    task, spec, config = tiling.task, tiling.task.spec, tiling.config
    layout = ThreadLayout(config.images, config.channels, tiling.vector, interpret)
    margins = _margins(tiling) if interpret else (0,) * spec.rank
    widths = [(0, 0), *((margin, 0) for margin in margins), (0, 0)]

    operands = {name: jnp.pad(arrays[name], widths) if interpret else arrays[name] for _, name in task.streams}
    operands |= {name: arrays[name].reshape(-1, spec.in_channels * task.multiplier(name)) for name in task.tables}
    owned_shape = layout.shape(spec.shape(task.owns), task.owned_multiplier)
    results = {name: jax.ShapeDtypeStruct(owned_shape, task.out_dtype) for name in task.outputs}
    if task.sum_rows:
        results["shares"] = jax.ShapeDtypeStruct(tiling.shares_shape, jnp.float32)

    rings, copies = {}, 0
    for use, name in task.streams:
        box = tiling.halo_box if use == "halo" else tiling.owned_box
        shape = layout.shape(tiling.ring_shape(config.stages, box, task.multiplier(name)), task.multiplier(name))
        rings[f"{use} {name}"] = plgpu.SMEM(shape, spec.compute_dtype)
        copies += shape[1]
    barriers = {"rows": plgpu.Barrier(num_arrivals=copies, num_barriers=config.stages)}
    if task.tables:
        barriers["tables"] = plgpu.Barrier(num_arrivals=config.images * len(task.tables))

    def depthwise_rows(*refs: Ref) -> None:
        if limit := cost.register_limit(tiling):
            # Pallas has no launch bounds. ptxas 12.8 to 13.5 launch a lone warpgroup with just what it asks for here.
            # Check that of a new ptxas: given fewer at launch, the request would wait for ever.
            plgpu.set_max_registers(limit, action="increase")
        gmem, smem, arrived = _regroup(refs, [*operands, *results], list(rings), list(barriers))
        Block(tiling, layout, Coordinates.of(tiling, lax.axis_index("block")), margins, gmem, smem, arrived).run()

    out = launch.run_kernel(
        depthwise_rows,
        [array.reshape(layout.shape(array.shape, task.multiplier(name))) for name, array in operands.items()],
        out_type=tuple(results.values()),
        scratch_types=[*rings.values(), *barriers.values()],
        grid=(math.prod(tiling.grid),),
        grid_names=("block",),
        interpret=interpret,
        auto_barriers=False,  # They would put two barriers around every store; `Block` places its own.
    )
    outputs = {name: array.reshape(spec.shape(task.owns)) for name, array in zip(task.outputs, out)}
    return outputs | _sums(tiling, out[-1]) if task.sum_rows else outputs


def _margins(tiling: Tiling) -> tuple[int, ...]:
    """Zeros to put before each spatial axis, since the interpreter cannot start a copy at a negative index."""
    stream, *axes = tiling.axes
    back = stream.warm_up * max(stream.advance, stream.owned) * stream.pitch
    return max(-stream.start, 0) + back, *(max(-axis.start, 0) for axis in axes)


def _regroup(refs: Sequence[Ref], *groups: list[str]) -> list[dict[str, Any]]:
    rest = iter(refs)
    return [{name: next(rest) for name in names} for names in groups]


def _sums(tiling: Tiling, shares: jax.Array) -> dict[str, jax.Array]:
    task, spec = tiling.task, tiling.task.spec
    shares = shares[:, :, : spec.out_channels]
    sums: dict[str, jax.Array] = {}
    for names in filter(None, (task.totals[:2], task.totals[2:])):  # XLA reduces two slices in one launch, not three.
        rows = [shares[:, task.row_of(name)] for name in names]
        totals = lax.reduce(rows, [np.float32(0)] * len(rows), lambda a, b: list(map(lax.add, a, b)), [0])
        sums |= {name: total[:: spec.multiplier // task.multiplier(name)] for name, total in zip(names, totals)}
    if task.filter_grad:
        sums["dw"] = shares[:, : math.prod(spec.taps)].sum(0).reshape(spec.w_shape)
    return sums
