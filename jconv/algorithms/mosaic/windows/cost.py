"""What a tiling should take, in microseconds, and what the same pass should take on cuDNN.

The model counts products, copies and shared memory's traffic, with the constants of `pallas_pointwise`. A factor for
each kernel brings it to the times that `benchmarks.windows` measures, most of which it then gives within a fifth.
"""

import math

from jconv.algorithms.mosaic.arch import Arch
from jconv.algorithms.mosaic.launch import THREADS
from jconv.algorithms.mosaic.pointwise.cost import H100, PRODUCTS_PER_CYCLE, slowest
from jconv.algorithms.mosaic.pointwise.tiling import CONSUMERS, PANEL, ROWS
from jconv.algorithms.mosaic.windows.tiling import FilterGrad, Product, folded_size
from jconv.algorithms.portable.common import cdiv
from jconv.spec import ConvSpec, Pass

_PRODUCT, _FILTER_GRAD = 0.87, 0.8  # Measured times over the model's.
_SHARPNESS = 8  # The norm that blends the bounds by the chip and by memory.
_SMEM_BYTES_PER_CYCLE, _L2_BYTES_PER_CYCLE = 128, 40  # Of a multiprocessor.
_STEP_CYCLES = 60  # From a stage's last product to the next one's first.
_INSTRUCTIONS, _QUANTIZED_INSTRUCTIONS = 5, 12  # For a value on its way through the steps.
_CHECK_US = 4.5  # To find that a result is finite.

_LIBRARY_PRODUCT = {"forward": 1.4, "input_grad": 1.4, "filter_grad": 1.75}  # Over the tensor cores' own time.
_LIBRARY_MOVED, _LIBRARY_START_US = 1.5, 6
_LIBRARY_GROUPS = (4, 8, 16, 32)  # Widths that it has a kernel for. It runs any other group by group.


def product_us(tiling: Product) -> float:
    config, arch, names, cover = tiling.config, tiling.arch, tiling.arrays, tiling.cover
    (row_tiles, steps, tiles), rows, run_bytes = tiling.counts, CONSUMERS * config.rows, config.depth * tiling.itemsize
    filter_rows = config.shared * config.columns
    copied = CONSUMERS * tiling.left_rows + filter_rows * (not config.keeps_filter)
    step = _step_cycles(config.shared * rows, run_bytes, config.columns, copied, tiling.stages)

    panels = config.columns // tiling.out_panel
    instructions = _QUANTIZED_INSTRUCTIONS if tiling.is_quantized else _INSTRUCTIONS
    leaving = rows * config.columns * (instructions + 2 * len(names.totals)) / THREADS
    leaving += H100.write * panels * (1 + (config.buffers < min(panels, 2)))
    leaving += H100.latency * bool(names.tiles) * (cdiv(panels, config.slots) - 1) / 2
    start = H100.latency + H100.copy * steps * filter_rows * config.keeps_filter
    block = start + cdiv(row_tiles, tiling.lanes) * (steps * step + math.prod(cover.phases) * leaving)
    on_chip_us = _PRODUCT * cdiv(tiles * tiling.lanes, arch.cores) * block / arch.cycles_per_us

    each_out = sum(tiling.dtype(name).itemsize for name in (*names.outputs, *names.tiles))
    out_bytes = math.prod(cover.written) * cover.layer.out_channels * each_out
    moved = tiling.itemsize * math.prod(cover.layer.x_shape) + out_bytes
    is_turned = tiling.is_forward and tiling.filter_is_transposed and cover.layer.groups == 1
    by_xla = [
        folded_bytes(cover.layer, tiling.left_channels),
        out_bytes * (not cover.is_written_in_place),
        tiling.itemsize * math.prod(cover.filter_shape) * is_turned,
    ]
    around_us = sum(_copy_us(each, arch) for each in by_xla) + _CHECK_US * cover.mixes_groups
    return (on_chip_us**_SHARPNESS + (moved / arch.bytes_per_us) ** _SHARPNESS) ** (1 / _SHARPNESS) + around_us


def filter_grad_us(tiling: FilterGrad) -> float:
    cover, arch, spec = tiling.cover, tiling.arch, tiling.spec
    step = _step_cycles(cover.shared * math.prod(cover.box), 2 * PANEL, PANEL, tiling.stage_rows, 2 * tiling.stages)
    cycles = cdiv(tiling.owners * tiling.lanes, arch.cores) * cdiv(math.prod(cover.boxes), tiling.lanes) * step
    shares = 4 * tiling.lanes * math.prod(cover.filter_shape) // 2
    around_us = _copy_us(shares, arch) + _copy_us(folded_bytes(spec, cover.aligned_inputs), arch)
    return _FILTER_GRAD * cycles / arch.cycles_per_us + around_us + _CHECK_US * cover.is_ragged


def library_us(spec: ConvSpec, pass_name: Pass, arch: Arch) -> float:
    """With the copies that XLA makes for it: of a 3-D layer's arrays, and to pad one side more than the other."""
    x, y = (spec.compute_dtype.itemsize * math.prod(shape) for shape in (spec.x_shape, spec.y_shape))
    read = x * math.prod(min(taps / stride, 1) for taps, stride in zip(spec.taps, spec.stride))
    products = spec.multiply_adds / (PRODUCTS_PER_CYCLE * arch.cores * arch.cycles_per_us)
    us = max(
        _LIBRARY_PRODUCT[pass_name] * products,
        _LIBRARY_MOVED * ((x if pass_name == "input_grad" else read) + y) / arch.bytes_per_us,
    )
    has_a_kernel = spec.groups == 1 or (spec.in_channels == spec.out_channels and spec.multiplier in _LIBRARY_GROUPS)
    us += _LIBRARY_START_US if has_a_kernel else _LIBRARY_START_US * spec.groups + us
    is_lopsided = any(low != high for low, high in spec.padding)
    return us + _copy_us((x + y) * (spec.rank == 3), arch) + _copy_us(x * is_lopsided, arch)


def epilogue_us(tiling: Product) -> float:
    """As a pass of XLA's."""
    work, (_, _, tiles, outputs, totals), cover = tiling.work, tiling.arrays, tiling.cover
    rewrites = tiles or work.activation or {"bias", "gain"} & {*work.operands}
    arrays = 1 + len(tiles) + len(outputs) if rewrites else bool({*totals} - {"total"})
    return _copy_us(arrays * math.prod(cover.written) * cover.layer.out_channels, tiling.arch)


def folded_bytes(layer: ConvSpec, channels: int) -> int:
    """Of the copy that `boxes.folded` makes, if it makes one."""
    shape = layer.batch, *folded_size(layer), channels
    is_copied = shape != layer.x_shape or (layer.rank == 3 and max(layer.stride) > 1)
    return layer.compute_dtype.itemsize * math.prod(shape) * is_copied


def _copy_us(size: int, arch: Arch) -> float:
    return size and arch.launch_us + 2 * size / arch.bytes_per_us


def _step_cycles(rows: int, run_bytes: int, columns: int, copied: int, stages: int) -> float:
    """To multiply `rows` runs by `columns`, while `copied` runs arrive. Each `ROWS` of them read the filter anew."""
    tensor = rows * run_bytes / 2 * columns / PRODUCTS_PER_CYCLE
    smem = (rows + rows / ROWS * columns + copied) * run_bytes / _SMEM_BYTES_PER_CYCLE
    copying = copied * max(H100.copy, run_bytes / _L2_BYTES_PER_CYCLE)
    return slowest(H100, max(tensor, smem), max(copying, (copying + H100.latency / 2) / (stages - 1))) + _STEP_CYCLES
