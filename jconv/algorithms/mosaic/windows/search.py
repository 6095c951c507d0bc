"""The tilings that fit, in the order of a model of their cycles.

The model counts products, copies and shared memory's traffic at an H100's rates, with the constants that were fitted to
`pallas_pointwise`. It has not been compared with times of these kernels.
"""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from jconv.algorithms.mosaic.arch import Arch
from jconv.algorithms.mosaic.launch import THREADS
from jconv.algorithms.mosaic.pointwise.cost import H100, PRODUCTS_PER_CYCLE, slowest
from jconv.algorithms.mosaic.pointwise.search import even_tiles
from jconv.algorithms.mosaic.pointwise.tiling import CONSUMERS, PANEL, ROWS
from jconv.algorithms.mosaic.windows.tiling import (
    Cover,
    FilterGrad,
    FilterGradConfig,
    Product,
    ProductConfig,
    as_forward,
)
from jconv.algorithms.portable.common import cdiv
from jconv.spec import ConvSpec
from jconv.work import Work

_SMEM_BYTES_PER_CYCLE, _L2_BYTES_PER_CYCLE = 128, 40  # Of a multiprocessor. The second is a guess.
_STEP_CYCLES = 60  # From a stage's last product to the next one's first.
_INSTRUCTIONS = 5  # For a value on its way through the steps.


@functools.cache
def products(work: Work, out_dtype: np.dtype, arch: Arch) -> list[ProductConfig]:
    layer = as_forward(work)
    depths = [n // layer.compute_dtype.itemsize for n in (128, 64, 32)]
    widths = {*even_tiles(layer.out_channels, 256, (32, PANEL)), 16, 32, PANEL}
    choices = itertools.product(_boxes(layer), depths, sorted(widths), (True, False), ((2, 2), (1, 1)))
    configs = (
        ProductConfig(math.prod(box), depth, columns, keeps, *rings, box=box, shared=shared)
        for (box, shared), depth, columns, keeps, rings in choices
    )
    fitting = (each for config in configs if (each := Product(work, out_dtype, arch, config)).fits)
    return [each.config for each in sorted(fitting, key=product_cycles)]


@functools.cache
def filter_grads(spec: ConvSpec, arch: Arch) -> list[FilterGradConfig]:
    fitting = (each for pair in _boxes(spec) if (each := FilterGrad(spec, arch, FilterGradConfig(*pair))).fits)
    return [each.config for each in sorted(fitting, key=filter_grad_cycles)]


def _boxes(layer: ConvSpec) -> Iterator[tuple[tuple[int, ...], int]]:
    """The best for each count of rows and of shared taps. Among equals, long runs of memory come first."""

    def rows_handled(cover: Cover) -> int:
        return math.prod(cover.boxes) * (3 * cover.shared * math.prod(cover.box) + math.prod(cover.halo))

    for rows, shared in itertools.product((ROWS, 2 * ROWS), sorted({1, layer.taps[0]})):
        sides = itertools.product([2**i for i in range(rows.bit_length())], repeat=layer.rank + 1)
        covers = (Cover(layer, box, shared, PANEL, PANEL) for box in sides if math.prod(box) == rows)
        if best := min((cover for cover in covers if cover.fits), key=rows_handled, default=None):
            yield best.box, shared


def product_cycles(tiling: Product) -> float:
    config, names, (row_tiles, steps, tiles) = tiling.config, tiling.arrays, tiling.counts
    rows, run_bytes = CONSUMERS * config.rows, config.depth * tiling.itemsize
    filter_rows = config.shared * config.columns
    copied = CONSUMERS * tiling.left_rows * len(names.lefts) + filter_rows * (not config.keeps_filter)
    entering = config.shared * rows * config.depth * _INSTRUCTIONS / THREADS * tiling.has_prologue
    step = _step_cycles(config.shared * rows, run_bytes, config.columns, copied, tiling.stages) + entering

    panels = config.columns // tiling.out_panel
    leaving = rows * config.columns * (_INSTRUCTIONS + 2 * len(names.totals)) / THREADS
    leaving += H100.write * panels * (1 + (config.buffers < min(panels, 2)))
    leaving += H100.latency * bool(names.tiles) * (cdiv(panels, config.slots) - 1) / 2
    start = H100.latency + H100.copy * steps * filter_rows * config.keeps_filter
    block, arch = start + cdiv(row_tiles, tiling.lanes) * (steps * step + leaving), tiling.arch
    turning_us = H100.launch_us + 2 * tiling.itemsize * math.prod(tiling.cover.filter_shape) / arch.bytes_per_us
    is_turned = tiling.is_forward and tiling.filter_is_transposed and tiling.cover.layer.groups == 1  # By XLA.
    return cdiv(tiles * tiling.lanes, arch.cores) * block + is_turned * turning_us * arch.cycles_per_us


def filter_grad_cycles(tiling: FilterGrad) -> float:
    cover = tiling.cover
    step = _step_cycles(cover.shared * math.prod(cover.box), 2 * PANEL, PANEL, tiling.stage_rows, 2 * tiling.stages)
    return cdiv(tiling.owners * tiling.lanes, tiling.arch.cores) * cdiv(math.prod(cover.boxes), tiling.lanes) * step


def _step_cycles(rows: int, run_bytes: int, columns: int, copied: int, stages: int) -> float:
    """To multiply `rows` runs by `columns`, while `copied` runs arrive. Each `ROWS` of them read the filter anew."""
    tensor = rows * run_bytes / 2 * columns / PRODUCTS_PER_CYCLE
    smem = (rows + rows / ROWS * columns + copied) * run_bytes / _SMEM_BYTES_PER_CYCLE
    copying = copied * max(H100.copy, run_bytes / _L2_BYTES_PER_CYCLE)
    return slowest(H100, max(tensor, smem), max(copying, (copying + H100.latency / 2) / (stages - 1))) + _STEP_CYCLES
