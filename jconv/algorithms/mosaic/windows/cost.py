"""What a tiling should take, in microseconds, and what the same pass should take on cuDNN.

The model counts products, copies and shared memory's traffic. The product's constants are a least-squares fit to the
times that `benchmarks.windows` measures on Hopper; `benchmarks.fit_costs` fits them.
"""

import dataclasses
import math

from jconv.algorithms.mosaic.arch import Arch
from jconv.algorithms.mosaic.launch import THREADS, has_few_channels
from jconv.algorithms.mosaic.pointwise.cost import PRODUCTS_PER_CYCLE, slowest
from jconv.algorithms.mosaic.pointwise.tiling import CONSUMERS, PANEL, ROWS
from jconv.algorithms.mosaic.windows import cells
from jconv.algorithms.mosaic.windows.tiling import Cover, FilterGrad, Product, folded_size
from jconv.algorithms.portable.common import cdiv
from jconv.spec import ConvSpec, Pass

_SMEM_BYTES_PER_CYCLE = 128  # Of a multiprocessor.
_QUANTIZED_INSTRUCTIONS = 12  # In place of `Constants.leaving`.
_FILTER_GRAD = 1.05  # Its measured times over the model's.
_CHECK_US = 4.5  # To find that a result is finite.

_LIBRARY_PRODUCT = {"forward": 1.4, "input_grad": 1.4, "filter_grad": 1.75}  # Over the tensor cores' own time.
_LIBRARY_START_US = {"forward": 6, "input_grad": 6, "filter_grad": 12}
_LIBRARY_MOVED = 1.5
_LIBRARY_THIN = {"float16": 13, "bfloat16": 24}  # A layer of a few channels takes as long as if it had these.
_LIBRARY_CHANNELS = 8  # To which it pads those in bfloat16.
_PATCHES = 2  # A guess, over a plain copy's time.
_LIBRARY_GROUPS = (4, 8, 16, 32)  # Widths that it has a kernel for. It runs any other group by group.


@dataclasses.dataclass(frozen=True)
class Constants:
    """All that the model takes from the fit. Times are in cycles."""

    sharpness: float = 4.5  # The norm that blends the bounds into one time.
    start: float = 2800
    # A stage.
    product: float = 1.05  # Over the tensor cores' own time.
    smem: float = 0.83  # Over shared memory's.
    copy: float = 1.9  # For a row, however short.
    latency: float = 1150
    step: float = 95  # From its last product to the next one's first.
    # The epilogue, for each value.
    leaving: float = 5.5
    total: float = 2.2  # For each sum.
    array: float = 14  # For each further array.
    # And for each panel.
    write: float = 270
    waited: float = 2300  # If it finds no slot ahead of its turn.
    moved: float = 1.13  # Over a copy's bytes.


HOPPER = Constants()


def product_us(tiling: Product) -> float:
    """With what XLA does around the kernel."""
    cover = tiling.cover
    is_turned = tiling.is_forward and tiling.filter_is_transposed and cover.layer.groups == 1
    copies = [
        max(folded_bytes(cover.layer, tiling.left_channels), cells.copied_bytes(tiling.work.spec) * tiling.is_forward),
        _mean_bytes(cover, bytes_per_result(tiling)),
        tiling.itemsize * math.prod(cover.filter_shape) * is_turned,
    ]
    return kernel_us(tiling) + sum(_copy_us(each, tiling.arch) for each in copies) + _CHECK_US * tiling.adds_zeros


def kernel_us(tiling: Product, k: Constants = HOPPER) -> float:
    config, arch, names, cover = tiling.config, tiling.arch, tiling.arrays, tiling.cover
    (row_tiles, steps, tiles), rows, run_bytes = tiling.counts, CONSUMERS * config.rows, config.depth * tiling.itemsize
    filter_rows = config.shared * config.columns
    copied = CONSUMERS * tiling.left_rows + filter_rows * (not config.keeps_filter)
    step = _step_cycles(config.shared * rows, run_bytes, config.columns, copied, tiling.stages, k)

    panels, each = config.columns // tiling.out_panel, _QUANTIZED_INSTRUCTIONS if tiling.is_quantized else k.leaving
    each += k.total * len(names.totals) + k.array * (len(names.tiles) + len(names.outputs) - 1)
    leaving = rows * config.columns * each / THREADS + k.write * panels * (1 + (config.buffers < min(panels, 2)))
    leaving += k.waited * bool(names.tiles) * (cdiv(panels, config.slots) - 1)
    start = k.start + k.copy * steps * filter_rows * config.keeps_filter
    block = start + cdiv(row_tiles, tiling.lanes) * (steps * step + math.prod(cover.phases) * leaving)

    results = math.prod(cover.written) * cover.layer.out_channels
    moved = k.moved * (tiling.itemsize * math.prod(cover.layer.x_shape) + bytes_per_result(tiling) * results)
    on_chip = cdiv(tiles * tiling.lanes, arch.cores) * block / arch.cycles_per_us
    return slowest(k.sharpness, on_chip, moved / arch.bytes_per_us)


def filter_grad_us(tiling: FilterGrad) -> float:
    cover, arch, spec = tiling.cover, tiling.arch, tiling.spec
    rows = cover.shared * math.prod(cover.box)
    step = _step_cycles(rows, 2 * PANEL, PANEL, tiling.stage_rows, 2 * tiling.stages, HOPPER)
    cycles = cdiv(tiling.owners * tiling.lanes, arch.cores) * cdiv(math.prod(cover.boxes), tiling.lanes) * step
    shares = 4 * tiling.lanes * math.prod(cover.filter_shape) // 2
    folded = max(folded_bytes(cover.layer, cover.aligned_inputs), cells.copied_bytes(spec))
    copies = shares, folded, _mean_bytes(cover, spec.compute_dtype.itemsize)
    around_us = sum(_copy_us(each, arch) for each in copies)
    return _FILTER_GRAD * cycles / arch.cycles_per_us + around_us + _CHECK_US * cover.is_ragged


def library_us(spec: ConvSpec, pass_name: Pass, arch: Arch) -> float:
    """With the copies that XLA makes for it: of a 3-D layer's arrays, and to pad channels or one side."""
    x, y = (spec.compute_dtype.itemsize * math.prod(shape) for shape in (spec.x_shape, spec.y_shape))
    seen = 1 if pass_name == "input_grad" else math.prod(min(k / s, 1) for k, s in zip(spec.taps, spec.stride))
    products = spec.multiply_adds / (PRODUCTS_PER_CYCLE * arch.cores * arch.cycles_per_us)
    is_thin = has_few_channels(spec) and pass_name != "input_grad"
    products *= _LIBRARY_THIN[spec.compute_dtype.name] / spec.in_channels if is_thin else 1
    us = max(_LIBRARY_PRODUCT[pass_name] * products, _LIBRARY_MOVED * (seen * x + y) / arch.bytes_per_us)
    has_a_kernel = spec.groups == 1 or (spec.in_channels == spec.out_channels and spec.multiplier in _LIBRARY_GROUPS)
    us += _LIBRARY_START_US[pass_name] if has_a_kernel else _LIBRARY_START_US[pass_name] * spec.groups + us
    is_lopsided = any(low != high for low, high in spec.padding)
    padded = x * _LIBRARY_CHANNELS // spec.in_channels if is_thin and spec.compute_dtype.name == "bfloat16" else 0
    return us + sum(_copy_us(size, arch) for size in ((x + y) * (spec.rank == 3), x * is_lopsided, padded))


def patches_us(spec: ConvSpec, pass_name: Pass, arch: Arch) -> float:
    """What `matmul` takes beyond its product, to write every window and read it. A gradient's windows are sums."""
    dtype = spec.sum_dtype if pass_name == "input_grad" else spec.compute_dtype
    values = spec.batch * math.prod(spec.out_size) * math.prod(spec.taps) * spec.in_channels
    return _PATCHES * _copy_us(dtype.itemsize * values, arch)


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


def stored_bytes(cover: Cover, itemsize: int) -> int:
    """Of the copy that `boxes.as_output` makes, if it makes one."""
    return itemsize * math.prod(cover.stored) * (not cover.is_written_in_place)


def _mean_bytes(cover: Cover, itemsize: int) -> int:
    """Of a plain copy that takes as long as that one, which is padded at only one of its ends."""
    padded = stored_bytes(cover, itemsize)
    return padded and (padded + itemsize * math.prod(cover.written) * cover.layer.out_channels) // 2


def _copy_us(size: int, arch: Arch) -> float:
    return size and arch.launch_us + 2 * size / arch.bytes_per_us


def bytes_per_result(tiling: Product) -> int:
    return sum(tiling.dtype(name).itemsize for name in (*tiling.arrays.outputs, *tiling.arrays.tiles))


def _step_cycles(rows: int, run_bytes: int, columns: int, copied: int, stages: int, k: Constants) -> float:
    """To multiply `rows` runs by `columns`, while `copied` runs arrive. Each `ROWS` of them read the filter anew."""
    tensor = k.product * rows * run_bytes / 2 * columns / PRODUCTS_PER_CYCLE
    smem = k.smem * (rows + rows / ROWS * columns + copied) * run_bytes / _SMEM_BYTES_PER_CYCLE
    copying = k.copy * copied
    return slowest(k.sharpness, max(tensor, smem), max(copying, (copying + k.latency) / (stages - 1))) + k.step
