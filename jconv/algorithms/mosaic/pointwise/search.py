"""The ways to do some work, and their order."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import numpy as np

from jconv.algorithms.mosaic.arch import Arch
from jconv.algorithms.mosaic.pointwise import cost
from jconv.algorithms.mosaic.pointwise.tiling import (
    PANEL,
    ROWS,
    FilterGrad,
    FilterGradConfig,
    Product,
    ProductConfig,
    sizes,
)
from jconv.algorithms.portable.common import cdiv
from jconv.work import Work


@dataclasses.dataclass(frozen=True)
class Config:
    """One for each kernel. A filter gradient that neither sums is left to cuBLAS, on operands that `product` wrote."""

    product: ProductConfig | None
    filter_grad: FilterGradConfig | None = None


@functools.cache
def ranked(work: Work, out_dtype: np.dtype, arch: Arch) -> list[Config]:
    """All that fit, best guess first. The best of each way to take two gradients comes ahead of any second best."""

    def products(more_us: float = 0, grad: FilterGradConfig | None = None, **way: bool) -> list[tuple[float, Config]]:
        tilings = (Product(work, out_dtype, arch, config) for config in _products(work, **way))
        return [(cost.product_us(each) + more_us, Config(each.config, grad)) for each in tilings if each.fits]

    if "filter_grad" not in work.passes:
        return _in_order([products()])
    tilings = (FilterGrad(work, arch, config) for config in _filter_grads(work))
    alone = [(cost.filter_grad_us(each), Config(None, each.config)) for each in tilings if each.fits]
    if len(work.passes) == 1:
        return _in_order([alone])
    us, best = min(alone, key=lambda pair: pair[0])
    by_library = products(cost.library_us(work, arch), writes_operands=True)
    return _in_order([products(is_joint=True), by_library, products(us, best.filter_grad)])


def _in_order(ways: list[list[tuple[float, Config]]]) -> list[Config]:
    timed = [(i > 0, *pair) for way in ways for i, pair in enumerate(sorted(way, key=lambda pair: pair[0]))]
    return [config for *_, config in sorted(timed, key=lambda entry: entry[:2])]


def _products(work: Work, **way: bool) -> Iterator[ProductConfig]:
    depth, columns = sizes(work)[1:][:: 1 if "y" in work.results else -1]
    narrowest = 32 if way.get("is_joint") else 16
    units = lambda size: (32, PANEL) if size > 16 else (narrowest,)
    depths, widths = _even_tiles(depth, 128, units(depth)), _even_tiles(columns, 256, units(columns))
    for config in itertools.product((ROWS, 2 * ROWS), depths, widths, (True, False), (2, 1)):
        yield ProductConfig(*config, **way)


def _filter_grads(work: Work) -> Iterator[FilterGradConfig]:
    tiles = (_even_tiles(channels, 256, (PANEL,)) for channels in sizes(work)[1:])
    return itertools.starmap(FilterGradConfig, itertools.product((ROWS, 2 * ROWS), *tiles))


def _even_tiles(size: int, largest: int, units: tuple[int, ...]) -> list[int]:
    """Tiles that cover `size` with little to spare. A narrow unit makes narrow panels, so it must save padding."""
    fewest, widest = cdiv(size, largest), units[-1]
    tiles = {cdiv(size, count * unit) * unit for count in range(fewest, 4 * fewest + 2) for unit in units}
    return sorted(n for n in tiles if n % widest == 0 or cdiv(size, n) * n < cdiv(size, widest) * widest)
