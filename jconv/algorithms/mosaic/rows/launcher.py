"""Gives the kernel its grid, buffers and barriers, and adds up the blocks' shares of its sums."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jconv.algorithms.mosaic import launch
from jconv.algorithms.mosaic.rows import copies, cost, plain
from jconv.algorithms.mosaic.rows.coordinates import Coordinates
from jconv.algorithms.mosaic.rows.kernel import Block
from jconv.algorithms.mosaic.rows.thread_layout import Ref, ThreadLayout
from jconv.algorithms.mosaic.rows.tiling import Tiling


@functools.partial(jax.jit, static_argnames=("tiling", "interpret"))
def run(arrays: dict[str, jax.Array], *, tiling: Tiling, interpret: bool) -> dict[str, jax.Array]:
    """Takes and gives arrays by the names of `jconv.work`. Sums over positions, such as `dw`, are float32."""
    task, spec, config = tiling.task, tiling.task.spec, tiling.config
    layout = ThreadLayout(config.images, config.channels, tiling.vector, interpret)
    form = plain if task.plain else copies

    operands = {name: arrays[name] for _, name in task.streams}
    operands |= {name: arrays[name].reshape(-1, spec.in_channels * task.multiplier(name)) for name in task.tables}
    results = {name: jax.ShapeDtypeStruct(form.output_shape(tiling, layout), task.out_dtype) for name in task.outputs}
    if task.sum_rows:
        results["shares"] = jax.ShapeDtypeStruct(tiling.shares_shape, jnp.float32)
    scratch = form.scratch_types(tiling, layout)

    def depthwise_rows(*refs: Ref) -> None:
        if limit := cost.register_limit(tiling):
            # Pallas has no launch bounds. ptxas 12.8 to 13.5 launch a lone warpgroup with just what it asks for here.
            # Check that of a new ptxas: given fewer at launch, the request would wait for ever.
            plgpu.set_max_registers(limit, action="increase")
        named, at = dict(zip([*operands, *results, *scratch], refs)), Coordinates.of(tiling, lax.axis_index("block"))
        Block(tiling, layout, at).run(form.Transfers(tiling, layout, at, named), named.get("shares"))

    out = launch.run_kernel(
        depthwise_rows,
        [form.operand(tiling, layout, name, array) for name, array in operands.items()],
        out_type=tuple(results.values()),
        scratch_types=list(scratch.values()),
        grid=(math.prod(tiling.grid),),
        grid_names=("block",),
        interpret=interpret,
        auto_barriers=False,  # They would put two barriers around every store; the kernel places its own.
    )
    outputs = {name: form.output(tiling, a).reshape(spec.shape(task.owns)) for name, a in zip(task.outputs, out)}
    return outputs | _sums(tiling, out[-1]) if task.sum_rows else outputs


def _sums(tiling: Tiling, shares: jax.Array) -> dict[str, jax.Array]:
    task, spec = tiling.task, tiling.task.spec
    shares = shares[:, :, : spec.out_channels]
    if task.pools:
        by_image = shares.reshape(tiling.grid[0], -1, *shares.shape[1:]).sum(1).reshape(-1, spec.out_channels)
        return {"pooled": by_image[: spec.batch].reshape(task.work.shape("pooled"))}
    sums: dict[str, jax.Array] = {}
    for names in filter(None, (task.totals[:2], task.totals[2:])):  # XLA reduces two slices in one launch, not three.
        rows = [shares[:, task.row_of(name)] for name in names]
        totals = launch.added(rows)
        sums |= {name: total[:: spec.multiplier // task.multiplier(name)] for name, total in zip(names, totals)}
    if task.filter_grad:
        sums["dw"] = shares[:, : math.prod(spec.taps)].sum(0).reshape(spec.w_shape)
    return sums
