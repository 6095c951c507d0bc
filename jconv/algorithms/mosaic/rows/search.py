"""Lists the configs that fit the hardware, the expected fastest first."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from jconv import store
from jconv.algorithms.mosaic import launch
from jconv.algorithms.mosaic.rows import cost
from jconv.algorithms.mosaic.rows.task import Task
from jconv.algorithms.mosaic.rows.tiling import Config, Tiling
from jconv.algorithms.portable.common import cdiv
from jconv.formulas import Formula

MAX_PRODUCTS = 1400  # Unrolled in one step. More would outgrow the instruction cache, and take seconds to compile.
_MAX_STRIDE = 2**20  # A block's coordinates are int32 multiples of it.


@functools.lru_cache(1024)
def best(task: Task, count: int) -> list[tuple[float, Config]]:
    """The first of `ranked`."""
    found = store.remembered([task, count], lambda: [(us, dataclasses.asdict(c)) for us, c in ranked(task)[:count]])
    return [(us, Config(**fields | {"tile": tuple(fields["tile"])})) for us, fields in found]


def ranked(task: Task) -> list[tuple[float, Config]]:
    """Each shape of block with its best share of the work, and its expected time in microseconds."""
    found = []
    for tiling in block_shapes(task):
        time_us = cost.timer(tiling)
        us, (chunks, repeats) = min((time_us(*share), share) for share in shares(tiling))
        found.append((us, dataclasses.replace(tiling.config, chunks=chunks, repeats=repeats)))
    return sorted(found, key=lambda pair: pair[0])


def block_shapes(task: Task) -> Iterator[Tiling]:
    """The ways to shape one step of a block."""
    spec = task.spec
    outputs = spec.out_size if task.owns == "y" else tuple(map(cdiv, spec.size, spec.stride))
    # Each phase takes blocks of its own, whether or not it has rows.
    few_phases = 1 < spec.dilation[0] <= max(4 * spec.size[0], launch.BOX_LIMIT)
    phasings = {False, few_phases and spec.stride[0] == 1 and min(spec.size[0], spec.out_size[0]) > 1}
    # A small image may be taken in one step, which leaves out all its products with padding.
    limits = (1, 2, 4, 8, 16, 32) if spec.rank == 1 else (1, 2, 4, 8 if outputs[0] <= 8 else 4)
    row_counts = {min(rows, outputs[0]) for rows in limits}
    tiles = itertools.product(*map(_even_pieces, outputs[1:]))
    all_lanes = _lanes(task)
    for tile, rows, phased in itertools.product(tiles, sorted(row_counts), sorted(phasings)):
        if not _is_worth_listing(task, (rows, *tile), phased):
            continue
        too_wide = math.inf
        for images, channels in all_lanes:
            if images * channels < too_wide:
                tiling = Tiling(
                    task, Config(images, channels, rows, tile, stages=1 if task.plain else 4, phased=phased)
                )
                if not _fits_registers(tiling):
                    too_wide = images * channels
                elif fitted := _with_stages(tiling):
                    yield fitted


def shares(tiling: Tiling) -> list[tuple[int, int]]:
    """As (chunks, repeats), ways to divide the work among blocks of one shape: few and long ones, or many and short."""
    config, blocks = tiling.config, math.prod(tiling.grid)
    groups, pieces = tiling.grid[0], tiling.stream.pieces
    found = {(1, 1)}
    for per_core in (1, 2, 3, 4, 6, 8, 16):
        wanted = per_core * tiling.task.arch.cores
        if wanted >= 2 * blocks:
            found.add((cdiv(pieces, cdiv(pieces, wanted // blocks)), 1))
        elif wanted < blocks:
            found.add((1, cdiv(groups, max(groups * wanted // blocks, 1))))
    return sorted(share for share in found if _may_group(tiling.task, config.images * share[1]))


def _may_group(task: Task, images: int) -> bool:
    """Images past the end of the batch would count in the output's moments, and a formula may make NaNs of them."""
    would_count = "sum" in task.totals or (task.sum_rows and isinstance(task.work.input_activation, Formula))
    return not would_count or task.spec.batch % images == 0


def _even_pieces(size: int) -> list[int]:
    """For a few limits, the least tile that cuts an axis into as few pieces as the limit allows."""
    return sorted({cdiv(size, cdiv(size, limit)) for limit in (1, 2, 4, 6, 8, 10, 14, 20, 32)})


def _lanes(task: Task) -> list[tuple[int, int]]:
    """The (images, channels) that divide among the threads and leave few of them idle."""
    spec, useful = task.spec, {}
    # Pallas cannot store vectors to every other channel.
    widths: tuple[int, ...] = (1, 2, 3, 4) if spec.multiplier == 1 else (1,)
    if spec.is_integer:  # Results are packed in pairs, and a copy takes 16 bytes of channels.
        widths = 2, 4
    if task.plain:  # A thread's lanes are one aligned vector, which lies inside the array or outside it.
        widths = tuple(width for width in widths if math.gcd(spec.in_channels, 4) % width == 0)
    for width, images in itertools.product(widths, (1, 2, 4, 8, 16)):
        channels = width * launch.THREADS // images
        if min(16, spec.in_channels) <= channels <= launch.BOX_LIMIT // spec.multiplier and _may_group(task, images):
            padded = cdiv(spec.batch, images) * images * cdiv(spec.in_channels, channels) * channels
            useful[images, channels] = spec.batch * spec.in_channels / padded
    return [lanes for lanes, share in useful.items() if share >= 0.5 * max(useful.values())]


def _is_worth_listing(task: Task, outputs: tuple[int, ...], phased: bool) -> bool:
    """False for a piece that is far too large. Listing its links takes a time that grows with stride and dilation."""
    spec, sizes = task.spec, task.sizes[task.owns]
    owned = [min(n * (1 if task.owns == "y" else s), size) for n, s, size in zip(outputs, spec.stride, sizes)]
    open_rows = spec.reach[0] // (spec.stride[0] if task.owns == "y" else 1)
    held = math.prod(spec.taps) + (0 if phased or owned[0] == sizes[0] else max(open_rows - owned[0], 0))
    return max(owned) <= launch.BOX_LIMIT and max(spec.stride) <= _MAX_STRIDE and held <= 2 * cost.MAX_REGISTERS


def _fits_registers(tiling: Tiling) -> bool:
    products = tiling.products * tiling.task.sums_per_link * tiling.width
    return products <= MAX_PRODUCTS and cost.registers(tiling) <= cost.MAX_REGISTERS


def _with_stages(tiling: Tiling) -> Tiling | None:
    """The tiling with as many stages as leave room for three blocks, if it can be served at all."""
    task = tiling.task
    if task.plain:
        fits = max(tiling.halo_box) <= _MAX_STRIDE and cost.smem_bytes(tiling, 1) <= task.arch.smem_bytes
        return tiling if fits else None
    if max(*tiling.halo_box, *tiling.owned_box) > launch.BOX_LIMIT:
        return None
    box = tiling.ring_shape(1, tiling.owned_box, task.owned_multiplier)[2:]
    shape = (task.spec.batch, *task.sizes[task.owns], task.spec.in_channels * task.owned_multiplier)
    if task.convolves and launch.store_is_flat(box, shape):
        return None  # Ragged edges and warm-up steps would overwrite their neighbours.
    for stages, blocks in [(4, 3), (3, 3), (2, 1)]:
        if cost.smem_bytes(tiling, stages) <= min(task.arch.pooled_smem_bytes // blocks, task.arch.smem_bytes):
            same = stages == tiling.config.stages
            return tiling if same else Tiling(task, dataclasses.replace(tiling.config, stages=stages))
    return None
