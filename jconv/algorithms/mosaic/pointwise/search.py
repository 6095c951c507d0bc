"""The ways to do some work, and their order."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jconv import store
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


def expected_us(work: Work, out_dtype: np.dtype, arch: Arch, config: Config, k: cost.Constants = cost.H100) -> float:
    us = cost.filter_grad_us(FilterGrad(work, arch, config.filter_grad), k) if config.filter_grad else 0
    if config.product:
        us += cost.product_us(Product(work, out_dtype, arch, config.product), k)
        us += cost.library_us(work, arch) * config.product.writes_operands
    return us


def _config(product: dict[str, Any] | None, filter_grad: dict[str, Any] | None) -> Config:
    return Config(
        ProductConfig(**product) if product else None, FilterGradConfig(**filter_grad) if filter_grad else None
    )


@store.tilings(_config)
def ranked(work: Work, out_dtype: np.dtype, arch: Arch) -> list[Config]:
    """All that fit, best guess first. The best of each way to take two gradients comes ahead of any second best."""
    us = functools.cache(functools.partial(expected_us, work, out_dtype, arch))

    def products(grad: FilterGradConfig | None = None, **way: bool) -> list[Config]:
        fitting = (each for each in _products(work, **way) if Product(work, out_dtype, arch, each).fits)
        return sorted((Config(each, grad) for each in fitting), key=us)

    if "filter_grad" not in work.passes:
        return products()
    alone = sorted((Config(None, each) for each in _filter_grads(work) if FilterGrad(work, arch, each).fits), key=us)
    if len(work.passes) == 1:
        return alone
    ways = [products(is_joint=True), products(writes_operands=True)]
    ways += [] if "h" in work.operands else [products(alone[0].filter_grad)]
    placed = [(i > 0, config) for way in ways for i, config in enumerate(way)]
    return [config for _, config in sorted(placed, key=lambda pair: (pair[0], us(pair[1])))]


def _products(work: Work, **way: bool) -> Iterator[ProductConfig]:
    depth, columns = sizes(work)[1:][:: 1 if "y" in work.results else -1]
    narrowest = 32 if way.get("is_joint") else 16
    units = lambda size: (32, PANEL) if size > 16 else (narrowest,)
    depths, widths = even_tiles(depth, 128, units(depth)), even_tiles(columns, 256, units(columns))
    heights = [ROWS, 2 * ROWS]
    if way.get("is_joint"):  # Its part of `dw` takes most of the registers.
        heights, widths = heights[:1], sorted({*widths, narrowest})
    rings = (2, 4), (1, 2), (1, 1)
    for rows, depth, columns, keeps, (buffers, slots) in itertools.product(
        heights, depths, widths, (True, False), rings
    ):
        yield ProductConfig(rows, depth, columns, keeps, buffers, slots, **way)


def _filter_grads(work: Work) -> Iterator[FilterGradConfig]:
    tiles = (even_tiles(channels, 256, (PANEL,)) for channels in sizes(work)[1:])
    return itertools.starmap(FilterGradConfig, itertools.product((ROWS, 2 * ROWS), *tiles))


def even_tiles(size: int, largest: int, units: tuple[int, ...]) -> list[int]:
    """Tiles that cover `size` with little to spare. A narrow unit makes narrow panels, so it must save padding."""
    fewest, widest = cdiv(size, largest), units[-1]
    tiles = {cdiv(size, count * unit) * unit for count in range(fewest, 4 * fewest + 2) for unit in units}
    return sorted(n for n in tiles if n % widest == 0 or cdiv(size, n) * n < cdiv(size, widest) * widest)
