"""How the kernels' operands lie in memory. XLA makes these layouts, and undoes them.

A *plane* is one channel of 8 or 16 images, as a matrix whose rows are (image row, image) and whose columns are the
images' columns. Tensor cores read shared memory in tiles of 8 rows, so only in this order can a product start at any
image row. No padding is stored: the copy engine reads zeros beyond a plane's edges.

Columns go in chunks of 16, the depth of one tensor-core instruction. A tile of outputs meets only the few chunks of
inputs in its `Window`, so the cost per pixel does not grow with an image's width.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jconv.algorithms.portable.common import cdiv, pad_edges, stored
from jconv.spec import ConvSpec

CHUNK = 16


@dataclasses.dataclass(frozen=True)
class Window:
    """The input columns that a tile of output columns meets, counted from the tile's first column."""

    columns: int  # Of the tile.
    start: int
    chunks: int

    @property
    def width(self) -> int:
        return self.chunks * CHUNK

    @property
    def band_rows(self) -> int:
        """Each chunk's part of the band is the previous one's moved by 16 columns, so one strip holds them all."""
        return self.columns + self.width - CHUNK


def window(spec: ConvSpec, columns: int) -> Window:
    """The inputs that `columns` outputs read."""
    return _window(spec.size[1], spec.out_size[1], spec.taps[1], spec.padding[1][0], columns)


def dy_window(spec: ConvSpec) -> Window:
    """The outputs that read one chunk of inputs."""
    return _window(spec.out_size[1], spec.size[1], spec.taps[1], spec.taps[1] - 1 - spec.padding[1][0], CHUNK)


def _window(inputs: int, outputs: int, taps: int, low: int, columns: int) -> Window:
    # Chunks that lie outside the image for every tile are left out.
    first = max(-low, -((outputs - 1) // columns * columns)) // CHUNK
    last = min(min(columns, outputs) + taps - 2 - low, inputs - 1) // CHUNK
    return Window(columns, first * CHUNK, max(last - first + 1, 1))


def shape(spec: ConvSpec, size: tuple[int, ...], images: int) -> tuple[int, int, int]:
    """(channel and group of images, row and image, column)."""
    return spec.groups * cdiv(spec.batch, images), size[0] * images, cdiv(size[1], CHUNK) * CHUNK


def to_planes(x: jax.Array, images: int) -> jax.Array:
    """From (batch, row, column, channel)."""
    x = _whole_tiles(x, images)
    _, rows, columns, channels = x.shape
    return x.reshape(-1, images, rows, columns, channels).transpose(4, 0, 2, 1, 3).reshape(-1, rows * images, columns)


def from_planes(y: jax.Array, spec: ConvSpec) -> jax.Array:
    """To the outputs' (batch, row, column, channel)."""
    rows, columns = spec.out_size
    # XLA fuses a slice only into a transpose that follows it, but transposes rows of under 16 cells one cell at a time.
    kept = max(columns, CHUNK)
    y = y.reshape(spec.groups, -1, rows, y.shape[1] // rows, y.shape[2])[:, :, :, : spec.batch, :kept]
    return y.transpose(1, 3, 2, 4, 0).reshape(-1, rows, kept, spec.groups)[: spec.batch, :, :columns]


def probes(y: jax.Array, spec: ConvSpec, columns: int) -> jax.Array:
    """A few outputs, of which some are not finite if any input that was read is not.

    Such an input spoils all the `columns` of a tile, in as many rows as the filter has or up to the image's edge.
    """
    rows = spec.out_size[0]
    y = y.reshape(len(y), rows, -1, y.shape[2])
    return y[:, np.array([*range(0, rows - 1, spec.taps[0]), rows - 1]), :, ::columns]


def to_strips(x: jax.Array, images: int) -> jax.Array:
    """(channel and group of images and chunk, image, row and column of the chunk): any 4 rows are 64 adjacent cells."""
    x = _whole_tiles(x, images)
    _, rows, columns, channels = x.shape
    x = x.reshape(-1, images, rows, columns // CHUNK, CHUNK, channels)
    return x.transpose(5, 0, 3, 1, 2, 4).reshape(-1, images, rows * CHUNK)


def _whole_tiles(x: jax.Array, images: int) -> jax.Array:
    return pad_edges(x, ((0, -x.shape[0] % images), (0, 0), (0, -x.shape[2] % CHUNK), (0, 0)))


def bands(w: jax.Array, spec: ConvSpec, window: Window) -> jax.Array:
    """(row, column, channel) of taps to (channel, filter row and band row, column of a chunk).

    Band row `r` is output column `r` against the window's last chunk, and `r - 16` against the chunk before that.
    """
    # Column i of band row r holds tap `corner + i - r`. The taps are padded or cropped to just those.
    corner = window.start + window.width - CHUNK + spec.padding[1][0]
    w = pad_edges(w, ((0, 0), (window.band_rows - 1 - corner, corner + CHUNK - spec.taps[1]), (0, 0)))
    # Fused into the gather, this transpose would cost a cache line for each element.
    w = stored(w.transpose(2, 0, 1))
    taps = jnp.arange(CHUNK) + jnp.arange(window.band_rows)[::-1, None]
    return jnp.take(w, taps, axis=2, mode="clip").reshape(spec.groups, -1, CHUNK)


def diagonal_sums(blocks: jax.Array, spec: ConvSpec, window: Window) -> jax.Array:
    """From (channel, part, filter row and x column, dy column) to the taps' (channel, row, reversed column)."""
    rows, columns = spec.taps
    blocks = blocks.reshape(*blocks.shape[:2], -1, CHUNK, window.width)[:, :, :rows]
    # Once padded or cropped, row i holds the taps in reverse from column i on. Rows one cell longer line them up.
    before, whole = columns - 1 - spec.padding[1][0] + window.start, ((0, 0),) * 3
    blocks = pad_edges(blocks, (*whole, (0, 0), (before, columns + CHUNK - 1 - before - window.width)))
    blocks = pad_edges(blocks.reshape(*blocks.shape[:3], -1), (*whole, (0, CHUNK)))
    terms = blocks.reshape(*blocks.shape[:3], CHUNK, -1)[..., :columns]
    return stored(terms.sum((1, 3)))
