"""The convolution and its gradients, straight from the definition: one tap at a time, by index."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def conv(x: ArrayLike, w: ArrayLike, bias: ArrayLike | None = None, **keywords: Any) -> np.ndarray:
    """`jconv.conv` in float64, with its keywords from `stride` to `flip`."""
    layer = Indexer(np.shape(x), np.shape(w), **keywords)
    x, w = layer.canonical(x, "x"), layer.canonical(w, "w")
    y = np.zeros((layer.batch, *layer.out_size, *w.shape[-3::2]))
    for tap, outputs, inputs in layer.pairs():
        y[outputs] += _contract("...gi,gio->...go", x[inputs], w[tap])
    if bias is not None and np.ndim(bias) == 1:
        return layer.restore(y + as_float64(bias).reshape(y.shape[-2:]), "y")
    return layer.restore(y, "y") + (0 if bias is None else as_float64(bias))


def depthwise_conv(x: ArrayLike, w: ArrayLike, bias: ArrayLike | None = None, **keywords: Any) -> np.ndarray:
    """`jconv.depthwise_conv` in float64."""
    w = as_float64(w)
    x_letters, w_letters, _ = _letters(keywords.get("layout"), w.ndim - 2)
    channels = np.shape(x)[(x_letters if np.ndim(x) == w.ndim else x_letters.replace("N", "")).index("C")]
    axes = w_letters.index("I"), w_letters.index("O")
    w = np.moveaxis(w, axes, (-2, -1))
    return conv(x, np.moveaxis(w.reshape(*w.shape[:-2], 1, -1), (-2, -1), axes), bias, groups=channels, **keywords)


def conv_input_grad(dy: ArrayLike, w: ArrayLike, input_shape: Sequence[int], **keywords: Any) -> np.ndarray:
    """`jconv.conv_input_grad` in float64."""
    layer = Indexer(input_shape, np.shape(w), **keywords)
    dy, w, dx = layer.canonical(dy, "y"), layer.canonical(w, "w"), layer.canonical(np.zeros(input_shape), "x")
    for tap, outputs, inputs in layer.pairs():
        term = _contract("...go,gio->...gi", dy[outputs], w[tap])
        if layer.padding_mode == "zeros":
            dx[inputs] += term
        else:  # One tap can meet an input twice, through the border.
            np.add.at(dx, inputs, term)
    return layer.restore(dx, "x")


def conv_filter_grad(x: ArrayLike, dy: ArrayLike, filter_shape: Sequence[int], **keywords: Any) -> np.ndarray:
    """`jconv.conv_filter_grad` in float64."""
    layer = Indexer(np.shape(x), filter_shape, **keywords)
    x, dy, dw = layer.canonical(x, "x"), layer.canonical(dy, "y"), layer.canonical(np.zeros(filter_shape), "w")
    cells = "nabc"[: x.ndim - 2]
    for tap, outputs, inputs in layer.pairs():
        dw[tap] = _contract(f"{cells}gi,{cells}go->gio", x[inputs], dy[outputs])
    return layer.restore(dw, "w")


class Indexer:
    """Index arithmetic. Activations are held as (batch, *size, group, channel), filters as (*taps, group, in, out)."""

    def __init__(
        self,
        x_shape: Sequence[int],
        w_shape: Sequence[int],
        *,
        stride: Any = 1,
        padding: Any = "VALID",
        dilation: Any = 1,
        groups: int = 1,
        layout: Any = None,
        padding_mode: str = "zeros",
        flip: bool = False,
    ) -> None:
        rank = len(w_shape) - 2
        self.groups, self.padding_mode, self.flip = groups, padding_mode, flip
        self.letters = dict(zip("xwy", _letters(layout, rank)))
        self.spatial = "".join(letter for letter in self.letters["w"] if letter not in "IO")
        if len(x_shape) < len(w_shape):
            self.letters.update({role: self.letters[role].replace("N", "") for role in "xy"})
        x_sizes, w_sizes = dict(zip(self.letters["x"], x_shape)), dict(zip(self.letters["w"], w_shape))
        self.batch = x_sizes.get("N", 1)
        self.size, self.taps = [x_sizes[a] for a in self.spatial], [w_sizes[a] for a in self.spatial]
        self.stride, self.dilation = np.broadcast_to(stride, rank), np.broadcast_to(dilation, rank)
        halo = (np.array(self.taps) - 1) * self.dilation
        self.low, high = zip(*edges(padding, self.size, halo, self.stride))
        self.out_size = [
            len(range(-lo, n + hi - h, s)) for n, lo, hi, h, s in zip(self.size, self.low, high, halo, self.stride)
        ]

    def pairs(self) -> Iterator[tuple[tuple[int, ...], tuple[Any, ...], tuple[Any, ...]]]:
        """For each tap: its index in the filter, the outputs that it adds to, and the inputs that it meets there."""
        for tap in np.ndindex(*self.taps):
            outputs, inputs = [], []
            for axis, t in enumerate(tap):
                n, out = self.size[axis], np.arange(self.out_size[axis])
                read = out * self.stride[axis] - self.low[axis] + t * self.dilation[axis]
                read = _through_border(read, n, self.padding_mode)
                inside = (read >= 0) & (read < n)
                outputs.append(out[inside])
                inputs.append(read[inside])
            index = tuple(k - 1 - t for k, t in zip(self.taps, tap)) if self.flip else tap
            yield index, _cells(outputs), _cells(inputs)

    def canonical(self, array: ArrayLike, role: str) -> np.ndarray:
        array = np.einsum(f"{self.letters[role]}->{self._order(role)}", as_float64(array))
        array = array.reshape(*array.shape[:-1], self.groups, array.shape[-1] // self.groups)
        if role == "w":
            return array.swapaxes(-3, -2).copy()
        return (array if "N" in self.letters[role] else array[None]).copy()

    def restore(self, array: np.ndarray, role: str) -> np.ndarray:
        array = array.swapaxes(-3, -2) if role == "w" else array if "N" in self.letters[role] else array[0]
        array = array.reshape(*array.shape[:-2], array.shape[-2] * array.shape[-1])
        return np.einsum(f"{self._order(role)}->{self.letters[role]}", array)

    def _order(self, role: str) -> str:
        return self.spatial + "IO" if role == "w" else "N" * ("N" in self.letters[role]) + self.spatial + "C"


def _cells(positions: Sequence[np.ndarray]) -> tuple[Any, ...]:
    """Every image at these positions of each axis. Where they rise evenly it takes slices, which copy nothing."""
    steps = [np.unique(np.diff(each)) for each in positions]
    if not all(each.size and step.size <= 1 and (step > 0).all() for each, step in zip(positions, steps)):
        return slice(None), *np.ix_(*positions)
    return slice(None), *(slice(each[0], each[-1] + 1, *step) for each, step in zip(positions, steps))


def _letters(layout: Any, rank: int) -> Sequence[str]:
    spatial = "DHW"[3 - rank :]
    if layout in (None, f"N{spatial}C"):
        return f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"
    return (layout, f"OI{spatial}", layout) if isinstance(layout, str) else layout


def edges(padding: Any, size: Any, halo: Any, stride: Any) -> list[tuple[int, int]]:
    """The low and high padding of each axis."""
    if isinstance(padding, str | int | np.integer):
        padding = [padding] * len(size)
    elif len(size) == 1 and len(padding) == 2:
        padding = [padding]
    return [_edges(*axis) for axis in zip(padding, size, halo, stride, strict=True)]


def _edges(padding: Any, size: int, halo: int, stride: int) -> tuple[int, int]:
    if not isinstance(padding, str):
        low, high = np.broadcast_to(padding, 2)
        return low, high
    missing = max(range(0, size, stride)[-1] + halo + 1 - size, 0)
    return {
        "VALID": (0, 0),
        "SAME": (missing // 2, (missing + 1) // 2),
        "SAME_LOWER": ((missing + 1) // 2, missing // 2),
        "FULL": (halo, halo),
        "CAUSAL": (halo, 0),
    }[padding.upper()]


def _through_border(index: np.ndarray, size: int, mode: str) -> np.ndarray:
    if mode == "reflect":
        folded = index % max(2 * size - 2, 1)
        return np.minimum(folded, 2 * size - 2 - folded)
    return {"zeros": index, "replicate": np.clip(index, 0, size - 1), "circular": index % size}[mode]


def _contract(subscripts: str, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum(subscripts, a, b, optimize=min(a.shape[-1], b.shape[-1]) > 8)


def as_float64(array: ArrayLike) -> np.ndarray:
    return np.asarray(array).astype(np.float64)
