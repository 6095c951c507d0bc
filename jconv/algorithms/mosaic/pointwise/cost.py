"""What a tiling should take, in microseconds: a model that ranks them.

Its constants are fitted to the times of `python -m benchmarks.pointwise --tilings`.
"""

import math

from jconv.algorithms.mosaic.arch import Arch
from jconv.algorithms.mosaic.launch import THREADS
from jconv.algorithms.mosaic.pointwise.tiling import CONSUMERS, ROWS, FilterGrad, Product, has_steps, sizes, sources
from jconv.algorithms.portable.common import cdiv
from jconv.work import CHANNELS_OF, Work

PRODUCTS_PER_CYCLE = 2048  # Multiply-adds of a multiprocessor's tensor cores.
K = dict(
    left=1.3,
    out=1.3,
    step=150.0,
    panel=250.0,
    l2=30.0,
    shallow=0.3,
    single=0.1,
    start=3.0,
    wgrad=1.3,
    blas=1.2,
    blas_start=6.0,
    p=4.0,
    total=0.5,
)


def library_us(work: Work, arch: Arch) -> float:
    """Of one bare pass, by cuBLAS."""
    rows, inputs, outputs = sizes(work)
    products = rows * inputs * outputs / (PRODUCTS_PER_CYCLE * arch.cores * arch.cycles_per_us)
    return K["blas_start"] + max(K["blas"] * products, 2 * rows * (inputs + outputs) / arch.bytes_per_us)


def product_us(tiling: Product) -> float:
    config, arch, names, work = tiling.config, tiling.arch, tiling.arrays, tiling.work
    (row_tiles, steps, tiles), rows = tiling.counts, CONSUMERS * config.rows
    depth, before, after = steps * config.depth, *(("x", "y") if tiling.is_forward else ("y", "x"))

    tensor = rows * depth * config.columns / PRODUCTS_PER_CYCLE
    left = K["left"] * rows * depth * (_instructions(work, before) * tiling.has_prologue + 0.3) / THREADS
    waits = K["step"] * steps + K["panel"] * len(names.entered) * depth / tiling.left_panel
    multiplying = max(tensor, left, (tensor + left) / 2 + waits)
    each = _instructions(work, after) * (1 if tiling.is_forward else 1.5) + len(names.outputs) + 2 * len(names.totals)
    finishing = K["out"] * rows * config.columns * each / THREADS + K["panel"] * config.columns / tiling.out_panel
    if config.is_joint:
        finishing += rows * math.prod(tiling.joint_shape) / PRODUCTS_PER_CYCLE + K["step"]
    loaded = rows * (depth * len(names.lefts) + config.columns * (len(names.tiles) + len(names.outputs)))
    loaded += (not config.keeps_filter) * depth * config.columns
    turns = cdiv(row_tiles, tiling.lanes) * cdiv(tiles * tiling.lanes, arch.cores)
    on_chip = [turns * cycles / arch.cycles_per_us for cycles in (multiplying + finishing, 2 * loaded / K["l2"])]

    count, summed, columns = tiling.shape
    moved = summed * (len(names.lefts) + len(names.entered)) + columns * (len(names.tiles) + len(names.outputs))
    shares = 8 * CONSUMERS * tiling.lanes * tiles * math.prod(tiling.joint_shape) * config.is_joint
    stalls = 1 + K["shallow"] / tiling.stages**2 + K["single"] * (config.buffers == 1)
    ends = K["start"] + K["total"] * len(names.totals) * config.columns / ROWS + shares / arch.bytes_per_us
    return stalls * _slowest(*on_chip, 2 * count * moved / arch.bytes_per_us) + ends


def filter_grad_us(tiling: FilterGrad) -> float:
    config, arch, work, (rows, inputs, outputs) = tiling.config, tiling.arch, tiling.work, tiling.shape
    steps = config.inputs * _instructions(work, "x") * has_steps(work, "x")
    steps += config.outputs * _instructions(work, "y") * has_steps(work, "dy")
    width, tiles = sum(tiling.widths.values()), math.prod(tiling.counts[1:])
    each_row = steps / THREADS + config.inputs * config.outputs / PRODUCTS_PER_CYCLE + K["step"] / config.rows
    cycles = K["wgrad"] * each_row, 2 * width / K["l2"]
    on_chip = [rows * tiles / min(arch.cores, tiles * tiling.lanes) * each / arch.cycles_per_us for each in cycles]
    moved = 2 * rows * (inputs * len(sources(work, "x")) + outputs * len(sources(work, "dy")))
    shares = 8 * tiling.lanes * tiles * config.inputs * config.outputs
    return _slowest(*on_chip, moved / arch.bytes_per_us) + shares / arch.bytes_per_us + K["start"]


def _instructions(work: Work, role: str) -> float:
    """For each value that goes through the steps on one side."""
    activation = work.input_activation if role == "x" else work.activation
    vectors = sum(CHANNELS_OF.get(name) == role for name in work.operands)
    arrays = len(sources(work, "x" if role == "x" else "dy"))
    return 1.25 * vectors + 2 * arrays + (0 if not activation else 1.5 if activation in ("relu", "relu6") else 10)


def _slowest(*times: float) -> float:
    """Units that work side by side still wait for each other, the more the closer their times are."""
    return sum(time ** K["p"] for time in times) ** (1 / K["p"])
