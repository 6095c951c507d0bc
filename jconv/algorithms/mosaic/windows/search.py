"""The tilings that fit, the expected fastest first."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from jconv import store
from jconv.algorithms.mosaic.arch import Arch
from jconv.algorithms.mosaic.pointwise.search import even_tiles
from jconv.algorithms.mosaic.pointwise.tiling import PANEL, ROWS
from jconv.algorithms.mosaic.windows import cells, cost
from jconv.algorithms.mosaic.windows.tiling import (
    Cover,
    FilterGrad,
    FilterGradConfig,
    Product,
    ProductConfig,
    as_forward,
    has_phases,
)
from jconv.spec import ConvSpec
from jconv.work import Work


@store.tilings(ProductConfig)
def products(work: Work, out_dtype: np.dtype, arch: Arch, writes_input: bool = False) -> list[ProductConfig]:
    layer = as_forward(work)
    most_shared = 1 if has_phases(work) else layer.taps[0]
    depths = [n // layer.compute_dtype.itemsize for n in (128, 64, 32)]
    widths = {*even_tiles(layer.out_channels, 256, (32, PANEL)), 16, 32, PANEL}
    choices = itertools.product(_boxes(layer, most_shared), depths, sorted(widths), (True, False), ((2, 2), (1, 1)))
    configs = (
        ProductConfig(
            math.prod(box), depth, columns, keeps, *rings, writes_operands=writes_input, box=box, shared=shared
        )
        for (box, shared), depth, columns, keeps, rings in choices
    )
    fitting = (each for config in configs if (each := Product(work, out_dtype, arch, config)).fits)
    return [each.config for each in sorted(fitting, key=cost.product_us)]


@store.tilings(FilterGradConfig)
def filter_grads(spec: ConvSpec, arch: Arch) -> list[FilterGradConfig]:
    layer = cells.layer(spec)
    tilings = (FilterGrad(spec, arch, FilterGradConfig(*pair)) for pair in _boxes(layer, layer.taps[0]))
    return [each.config for each in sorted(tilings, key=cost.filter_grad_us) if each.fits]


def _boxes(layer: ConvSpec, most_shared: int) -> Iterator[tuple[tuple[int, ...], int]]:
    """The best for each count of rows and of shared taps. Among equals, long runs of memory come first."""

    def rows_handled(cover: Cover) -> int:
        return math.prod(cover.boxes) * (3 * cover.shared * math.prod(cover.box) + math.prod(cover.halo))

    for rows, shared in itertools.product((ROWS, 2 * ROWS), sorted({1, most_shared})):
        sides = itertools.product([2**i for i in range(rows.bit_length())], repeat=layer.rank + 1)
        covers = (Cover(layer, box, shared, PANEL, PANEL) for box in sides if math.prod(box) == rows)
        if best := min((cover for cover in covers if cover.fits), key=rows_handled, default=None):
            yield best.box, shared
