"""What a tiling should take, in microseconds, and what the same work should take without these kernels.

The constants are a least-squares fit to the times that `benchmarks.pointwise` measures on an H100;
`benchmarks.fit_costs` fits them.
"""

import dataclasses
import math

from jconv.algorithms.mosaic.arch import Arch
from jconv.algorithms.mosaic.launch import THREADS
from jconv.algorithms.mosaic.pointwise.tiling import (
    CONSUMERS,
    PANEL,
    FilterGrad,
    Product,
    arrays,
    has_steps,
    sizes,
    sources,
)
from jconv.algorithms.portable.common import cdiv
from jconv.work import CHANNELS_OF, Work

PRODUCTS_PER_CYCLE = 2048  # Multiply-adds of a multiprocessor's tensor cores.
_BEST_PRODUCT, _LIBRARY_PRODUCT = 1.45, 1.25  # The least times of this kernel and of cuBLAS, over the tensor cores'.
_LIBRARY_START_US = 6


@dataclasses.dataclass(frozen=True)
class Constants:
    """All that the model takes from the fit. Times are in cycles, unless they are named otherwise."""

    launch_us: float = 2
    sum_us: float = 5.6  # Adding up the blocks' shares.
    sharpness: float = 2.9  # The norm that blends the bounds into one time.
    product: float = 1.3  # Over the tensor cores' own time.
    # The steps.
    entering: float = 1.1  # For an instruction before the product.
    leaving: float = 0.85  # And after it.
    smooth: float = 12  # The instructions of an activation that is no ReLU.
    vector: float = 1  # For each channel of a vector that is loaded.
    write: float = 310  # For a panel.
    # Memory.
    latency: float = 2300
    copy: float = 2.1  # For a row of a panel, however short.
    moved: float = 0.98  # Over a copy's bytes.
    misaligned: float = 0.55  # More, where two tiles of columns share the cache's lines.
    # The filter gradient's kernel.
    filter_step: float = 290
    filter_entering: float = 1.9


H100 = Constants()


def library_us(work: Work, arch: Arch) -> float:
    """Of one bare pass, by cuBLAS."""
    rows, inputs, outputs = sizes(work)
    products = rows * inputs * outputs / (PRODUCTS_PER_CYCLE * arch.cores * arch.cycles_per_us)
    return _LIBRARY_START_US + max(_LIBRARY_PRODUCT * products, 2 * rows * (inputs + outputs) / arch.bytes_per_us)


def unfused_us(work: Work, arch: Arch) -> float:
    """At best: cuBLAS for each product, and one pass over memory for the steps on each side."""
    rows, inputs, outputs = sizes(work)
    lefts, _, tiles, written, totals = arrays(work, False, "filter_grad" in work.passes)
    before, after = (inputs, outputs) if "y" in work.results else (outputs, inputs)
    rewrites = tiles or ("y" in work.results and (work.activation or {"bias", "gain"} & {*work.operands}))
    passes = before * (len(lefts) + 1) * has_steps(work, lefts[0])
    passes += before * ("gain" in work.operands and "input_grad" in work.passes)
    passes += after * (1 + len(tiles) + len(written) if rewrites else bool(totals))
    return (
        len(work.passes) * library_us(work, arch) + 2 * rows * passes / arch.bytes_per_us + H100.sum_us * bool(totals)
    )


def product_us(tiling: Product, k: Constants = H100) -> float:
    config, arch, names = tiling.config, tiling.arch, tiling.arrays
    (count, summed, columns), (row_tiles, steps, tiles) = tiling.shape, tiling.counts
    depth, panels = steps * config.depth, config.columns // tiling.out_panel

    copied = depth / tiling.left_panel * len(names.lefts) + panels * (len(names.tiles) + len(names.outputs))
    copied = CONSUMERS * config.rows * copied + (not config.keeps_filter) * depth * config.columns / tiling.filter_panel
    waited = k.latency * max(steps / (tiling.stages - 0.5), bool(names.tiles) * panels / config.slots)
    turns = cdiv(row_tiles, tiling.lanes) * cdiv(tiles * tiling.lanes, arch.cores)
    on_chip = [turns * each / arch.cycles_per_us for each in (_turn(tiling, k), k.copy * copied, waited)]

    moved = summed * (len(names.lefts) + len(names.entered)) + columns * (len(names.tiles) + len(names.outputs))
    each_byte = k.moved * (1 + k.misaligned * (tiles > 1 and columns % 32 > 0)) / arch.bytes_per_us
    shares = 8 * CONSUMERS * tiling.lanes * tiles * math.prod(tiling.joint_shape) * config.is_joint
    ends = k.launch_us + k.sum_us * (bool(names.totals) + config.is_joint) + shares / arch.bytes_per_us
    return slowest(k.sharpness, *on_chip, 2 * count * moved * each_byte) + ends


def _turn(tiling: Product, k: Constants) -> float:
    """The cycles of a tile of rows, if all that it reads has come.

    Steps and products add up, as measured: making the consumers alternate at the tensor cores hides neither.
    """
    config, names, work = tiling.config, tiling.arrays, tiling.work
    depth, (before, after) = tiling.counts[1] * config.depth, "xy" if tiling.is_forward else "yx"
    panels_in, panels_out = depth / tiling.left_panel, config.columns // tiling.out_panel

    tensor = config.rows * depth * config.columns / PRODUCTS_PER_CYCLE
    each = k.entering * (_instructions(work, before, k) * tiling.has_prologue + tiling.images + 0.3)
    entering = depth * (config.rows * each / THREADS + k.vector * (_vectors(work, before) + tiling.images))
    multiplying = CONSUMERS * (k.product * tensor + entering) + k.write * panels_in * len(names.entered)

    each = (
        _instructions(work, after, k) * (1 if tiling.is_forward else 1.5) + len(names.outputs) + 2 * len(names.totals)
    )
    leaving = CONSUMERS * config.columns * (config.rows * k.leaving * each / THREADS + k.vector * _vectors(work, after))
    leaving += k.write * panels_out + k.latency * bool(names.tiles) * (cdiv(panels_out, config.slots) - 1)
    joint = k.product * CONSUMERS * config.rows * math.prod(tiling.joint_shape) / PRODUCTS_PER_CYCLE
    return max(multiplying + leaving + joint * config.is_joint, _BEST_PRODUCT * CONSUMERS * tensor)


def filter_grad_us(tiling: FilterGrad, k: Constants = H100) -> float:
    config, arch, work, (rows, inputs, outputs) = tiling.config, tiling.arch, tiling.work, tiling.shape
    steps = config.inputs * _instructions(work, "x", k) * has_steps(work, "x")
    steps += config.outputs * _instructions(work, "y", k) * has_steps(work, "dy")
    products = k.product * config.inputs * config.outputs / PRODUCTS_PER_CYCLE
    each_row = k.filter_entering * steps / THREADS + products + k.filter_step / config.rows
    cycles, tiles = (each_row, k.copy * sum(tiling.widths.values()) / PANEL), math.prod(tiling.counts[1:])
    on_chip = [rows * tiles / min(arch.cores, tiles * tiling.lanes) * each / arch.cycles_per_us for each in cycles]
    moved = 2 * rows * (inputs * len(sources(work, "x")) + outputs * len(sources(work, "dy")))
    shares = 8 * tiling.lanes * tiles * config.inputs * config.outputs
    return slowest(k.sharpness, *on_chip, moved / arch.bytes_per_us) + shares / arch.bytes_per_us + k.launch_us


def _vectors(work: Work, role: str) -> int:
    names = ["row_scale" if name == "gain" and "dy" in work.operands else name for name in work.operands]
    return sum(CHANNELS_OF.get(name) == role for name in names)


def _instructions(work: Work, role: str, k: Constants) -> float:
    """For each value that goes through the steps on one side."""
    activation = work.input_activation if role == "x" else work.activation
    activating = 0 if not activation else 1 if activation in ("relu", "relu6") else k.smooth
    return _vectors(work, role) + 1.5 * len(sources(work, "x" if role == "x" else "dy")) + activating


def slowest(sharpness: float, *times: float) -> float:
    """Units that work side by side still wait for each other, the more the closer their times are."""
    return sum(time**sharpness for time in times) ** (1 / sharpness)
