"""Lists a norm's tilings, and ranks them by a few rules."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from jconv.algorithms.mosaic.arch import Arch
from jconv.algorithms.mosaic.launch import BOX_LIMIT, STRIDE_BYTES, THREADS
from jconv.algorithms.mosaic.norm.tiling import LINE_BYTES, Config, Tiling, keepable, shape_of, streamed
from jconv.algorithms.portable.common import cdiv
from jconv.norms import VECTORS, Norm
from jconv.squeezes import Squeeze

_WARP = 32
_SECTOR_BYTES = 32  # The least that memory moves.
_VECTORS = (4, 2, 1)  # Mosaic sums no longer ones of float32 across warps.
_CLUSTERS = (1, 2, 4, 8)  # Larger ones are not portable.
_REGISTERS = 200  # What a thread may hold in values, of its 255.
_BYTES_IN_FLIGHT = 48 * 1024  # Loads that a multiprocessor must have waiting to keep memory busy, with a margin.
_OTHER_SMEM_BYTES = 4096  # Of a block: for its sums across warps, its barriers, and CUDA.
_MOST_DEPTH = 16
_SQUEEZE_DEPTH, _SQUEEZE_BLOCKS = 8, 5  # A squeeze takes about 100 registers, so that as many blocks fit.
_FEW_ELEMENTS = 12  # With more in a thread, a backward pass loses more to its registers than it would to a barrier.
_FEW_GROUPED = 8  # With more, a group norm loses more to its registers than it would to shorter vectors.
_KEPT_STEP = 32  # A thread's elements of an array in a step from shared memory: enough to hide their latency.
_POOLING_ROUNDS = 2  # Each pools one group for each row of a tile.
_BUSY = 3  # With this many blocks on a multiprocessor, some load while others compute.
_FILLING = 1.9  # Blocks for each multiprocessor, beyond which a forward pass gains more from wide runs.
_BRIEF_ELEMENTS = 2**13  # A block with fewer would spend most of its time on starting and on its sums.


@functools.cache
def ranked(norm: Norm, arch: Arch) -> list[Config]:
    """Best guess first."""
    if isinstance(norm, Squeeze):
        return sorted(_for_squeeze(norm), key=lambda config: _cost_of_squeeze(Tiling(norm, config, arch)))
    forms, cost = (_for_groups, _cost_of_groups) if norm.spec.groups else (_for_positions, _cost_of_positions)
    found = [config for tile in _tiles(norm) for config in forms(Tiling(norm, tile, arch))]
    return sorted(found, key=lambda config: cost(Tiling(norm, config, arch)))


def why_none(norm: Norm) -> str:
    _, rows, channels = shape_of(norm)
    return (
        f"no tile suits {rows} rows of {channels} channels: too few of the channels divide among a block's threads "
        "for the rest to fit their registers, or there are fewer rows than a tile has"
    )


def streams_well(tiling: Tiling) -> bool:
    """Whether its loads and stores are of whole sectors, and enough of them wait at once."""
    norm, config = tiling.norm, tiling.config
    waiting = config.blocks * config.step_rows * config.channels * _bytes(norm, streamed(norm))
    is_deep = config.keeps or 2 * waiting >= _BYTES_IN_FLIGHT or tiling.turns <= 2
    return is_deep and config.threads * config.vector * _least_bytes(norm) >= _SECTOR_BYTES


def _tiles(norm: Norm) -> Iterator[Config]:
    _, rows, channels = shape_of(norm)
    width = channels // (norm.spec.groups or 1)
    slabs = [n for n in range(width, channels + 1, width) if channels % n == 0]
    for slab, vector, threads in itertools.product(slabs, _VECTORS, (2**n for n in range(8))):
        tile = Config(slab, vector, threads, 1, 1)
        can_pool = width == 1 or slab // width <= _POOLING_ROUNDS * tile.rows
        if slab % (vector * threads) == 0 and tile.rows <= rows and can_pool and _fits(norm, tile):
            yield tile


def _for_positions(tile: Tiling) -> Iterator[Config]:
    spread_out = cdiv(tile.shape[0] * tile.steps, tile.arch.cores)  # With a greater depth, some would have no block.
    for blocks in 4, 2:
        yield from _deepened(tile, min(_depth_in_flight(tile, blocks), spread_out), blocks=blocks)


def _for_groups(tile: Tiling) -> Iterator[Config]:
    norm, config, arch = tile.norm, tile.config, tile.arch
    can_copy = config.channels <= BOX_LIMIT and config.channels * _least_bytes(norm) % STRIDE_BYTES == 0
    for cluster in _CLUSTERS if arch.has_copy_engine else (1,):  # The two came together.
        for blocks in 4, 2:
            yield from _deepened(tile, _depth_in_flight(tile, blocks), blocks=blocks, cluster=cluster)
        depth = min(cdiv(_KEPT_STEP, config.elements), BOX_LIMIT // config.rows)
        for kept in _deepened(tile, depth, cluster=cluster, keeps=True) if arch.has_copy_engine and can_copy else ():
            smem = Tiling(norm, kept, arch).block_elements * _bytes(norm, keepable(norm)) + _OTHER_SMEM_BYTES
            held = (dataclasses.replace(kept, blocks=n) for n in range(min(arch.core_smem_bytes // smem, 4), 0, -1))
            yield from itertools.islice((each for each in held if _fits(norm, each)), 1)


def _for_squeeze(norm: Squeeze) -> Iterator[Config]:
    """A thread holds one vector of a row, since each of its channels takes six registers."""
    _, rows, channels = shape_of(norm)
    for vector, threads, depth in itertools.product(_VECTORS, (2, 4, 8, 16, _WARP), range(1, _SQUEEZE_DEPTH + 1)):
        config = Config(vector * threads, vector, threads, depth, _SQUEEZE_BLOCKS)
        if channels % config.channels == 0 and config.step_rows <= rows:
            yield config


def _depth_in_flight(tile: Tiling, blocks: int) -> int:
    loaded = blocks * THREADS * tile.config.elements * _bytes(tile.norm, streamed(tile.norm))
    return min(cdiv(_BYTES_IN_FLIGHT, loaded), _MOST_DEPTH)


def _deepened(tile: Tiling, most: int, **fields: Any) -> list[Config]:
    """The tile with the greatest depth that fits, if any does. With groups it should repeat few rows."""
    norm, rows, config = tile.norm, tile.shape[1], dataclasses.replace(tile.config, **fields)
    depths = range(min(most, rows // (config.rows * config.cluster)), 0, -1)
    fitting = [each for depth in depths if _fits(norm, each := dataclasses.replace(config, depth=depth))]
    repeats_many = lambda each: 16 * (-rows % (each.step_rows * each.cluster)) > rows
    return sorted(fitting[: len(fitting) // 2 + 1], key=repeats_many)[:1] if norm.spec.groups else fitting[:1]


def _fits(norm: Norm, config: Config) -> bool:
    """Whether a thread's registers hold its vectors and sums, the tile that it works on, and those that wait."""
    vectors = sum(name in norm.given for name in VECTORS) * (1 + norm.is_backward)
    working = 2 + norm.is_backward + (3 + norm.is_backward) * bool(norm.spec.groups)
    registers = config.elements * (vectors + working + config.depth * _bytes(norm, streamed(norm)) / 4)
    return registers <= min(_REGISTERS, 2**16 // (THREADS * config.blocks) - 32)


def _cost_of_positions(tiling: Tiling) -> tuple[float, ...]:
    config = tiling.config
    is_crowded, has_barriers = tiling.norm.is_backward and config.elements > _FEW_ELEMENTS, config.threads > _WARP
    return not streams_well(tiling), -config.vector, is_crowded, has_barriers, config.depth == 1, -config.blocks


def _cost_of_groups(tiling: Tiling) -> tuple[float, ...]:
    """Fill the card; read each array once; then wide runs and few registers; then small clusters.

    A forward pass that needs a cluster at all gains more from whole lines than from a small one.
    """
    config, blocks, is_backward = tiling.config, tiling.slabs * tiling.lanes, tiling.norm.is_backward
    wanted = (_BUSY if is_backward else _FILLING) * tiling.arch.cores
    idleness = max(min(wanted / blocks, tiling.block_elements / _BRIEF_ELEMENTS), 1)
    overlap = min(config.blocks, _BUSY) if config.keeps else 1.5
    run = min(config.threads * config.vector * _least_bytes(tiling.norm), LINE_BYTES)
    enough = min(overlap, 2) if is_backward else overlap  # There, a third block is worth less than wide runs.
    first = not streams_well(tiling), idleness, -enough, run < 2 * _SECTOR_BYTES, -overlap
    registers = config.vector == 1, config.elements > _FEW_GROUPED, -config.vector, config.elements
    if not config.keeps:  # The fewer its rows, the more of them a block finds in the cache again.
        return *first, *registers, max(tiling.block_elements, 2 * _BRIEF_ELEMENTS), config.cluster, -config.blocks
    clusters = config.cluster > 1, config.cluster if is_backward else -run, config.cluster
    return *first, *registers, *clusters, -run, config.channels


def _cost_of_squeeze(tiling: Tiling) -> tuple[float, ...]:
    """Whole lines; then the fewest tiles, counting two for each step's wait, and one for its masks."""
    config, run = tiling.config, tiling.config.channels * _least_bytes(tiling.norm)
    tiles = tiling.steps * (config.depth + 2 + bool(tiling.shape[1] % config.step_rows))
    return not streams_well(tiling), -config.vector, -min(run, LINE_BYTES), tiles / config.channels, config.channels


def _bytes(norm: Norm, names: Sequence[str]) -> int:
    return sum(norm.dtype(name).itemsize for name in names)


def _least_bytes(norm: Norm) -> int:
    return min(norm.dtype("x").itemsize, norm.dtype("y").itemsize)
