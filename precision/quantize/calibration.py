"""From the values that layers read on some batches to the int8 grids for them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from precision.quantize import flow
from precision.quantize.layers import Read
from precision.quantize.network import Network

# In a pretrained ResNet-50, a crop's peak stays under 2.5 times the median crop's, and 6 times the 99.9th percentile.
_WILD_EXAMPLE, _WILD_VALUE = 4, 16
_SAMPLED = 2048  # Values of each example, for that percentile.
_ROWS = 4096  # Cells of all batches together, to show which channels move together.
_MOST_EXAMPLES = 256  # Of one batch. Beyond that, neighbours count as one.
_LOUD = 2  # Times the usual channel's peak. Smaller differences may be chance.
_FAR_LOUDER = 16  # Times the lower quartile of the peaks. Under one scale, those channels would lose half their bits.
_FEWEST_FOR_A_CHANNEL, _ENOUGH_FOR_A_CHANNEL = 256, 2**16  # Values: to give it a scale, and to trust its peak.


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """int8 values stand for `(values - zero_point) * scale`. That is one number, or one for each channel."""

    scale: np.ndarray
    zero_point: int

    def coding(self, read: Read) -> flow.Coding | None:
        """That in which `read` can take its value, if an axis of that has the channels."""
        if not self.scale.ndim:
            return flow.Coding(self, None)
        return None if (axis := read.channels.axis(read.value)) is None else flow.Coding(self, axis)


class Calibrated(NamedTuple):
    """All that a layer needs to run in int8, beside its weights."""

    x: Grid
    residual: Grid | None
    mean: np.ndarray  # Of each channel of `x`.
    offsets: Any = 0.0  # Added to the filter before it is rounded, in its steps.


class Seen(NamedTuple):
    """What a read saw. The first four are (examples, channels)."""

    low: Any
    high: Any
    mean: Any
    magnitude: Any  # The mean one.
    sample: Any  # (examples, some values)
    cells: Any  # (examples,)
    rows: Any  # (some cells of any example, channels)

    @classmethod
    def of(cls, read: Read, array: jax.Array, batches: int) -> Seen:
        x = array.astype(jnp.float32).reshape(read.shape).transpose(read.spec.layout.axes(read.role))
        examples, channels = x.shape[:2]
        if examples > _MOST_EXAMPLES:
            x = jnp.resize(x, (_MOST_EXAMPLES, -(-examples // _MOST_EXAMPLES), *x.shape[1:])).swapaxes(1, 2)
        x = x.reshape(len(x), channels, -1)
        rng, cells = np.random.default_rng(0), x.shape[2]
        sample = x[:, *rng.integers(x.shape[1:], size=(_SAMPLED, 2)).T]
        example, cell = np.divmod(rng.choice(len(x) * cells, min(len(x) * cells, -(-_ROWS // batches)), False), cells)
        rows = x[example, :, cell]
        return cls(x.min(2), x.max(2), x.mean(2), jnp.abs(x).mean(2), sample, jnp.full(len(x), cells), rows)


Observations = Mapping[tuple[int, str], Seen]
"""By a layer's number and the read's role."""


def reads(network: Network) -> dict[tuple[int, str], Read]:
    layers = network.layers.items()
    return {(number, read.role): read for number, layer in layers for read in (layer.x, layer.residual) if read}


def calibrate(network: Network, batches: Sequence[Observations]) -> dict[int, Calibrated]:
    """For each layer, unless its input was zero throughout."""
    seen, grids = {}, dict[Read, Grid]()
    for key, read in reads(network).items():
        parts = (batch[key] for batch in batches if key in batch)
        seen[read] = _without_outliers(Seen._make(map(np.concatenate, zip(*parts))))
    for group in flow.groups(network.graph, network.layers.values()):
        if not group.keeps_channels and any(_needs_scales(seen[read]) for read in group.reads):
            # Floats pass between these layers instead, so that each can have a grid by channel.
            grids.update((read, grid) for read in group.reads if (grid := _grid([seen[read]], True)))
        elif grid := _grid([seen[read] for read in group.reads], group.keeps_channels):
            grids.update(dict.fromkeys(group.reads, grid))
    return {
        number: Calibrated(grids[layer.x], layer.residual and grids.get(layer.residual), seen[layer.x].mean.mean(0))
        for number, layer in network.layers.items()
        if layer.x in grids
    }


def _without_outliers(seen: Seen) -> Seen:
    """Drops the examples that are far above the others, up to a quarter of all, and clips rare spikes in the rest."""
    peaks = np.maximum(-seen.low, seen.high).max(1)
    live = np.sort(peaks[peaks > 0])
    if not live.size:
        return seen
    is_tame = peaks <= _WILD_EXAMPLE * live[-1 - len(live) // 4]
    seen = Seen._make([*(each[is_tame] for each in seen[:-1]), seen.rows])
    if not (sample := np.abs(seen.sample[seen.sample != 0])).size:
        return seen
    # A channel that is large all over is no spike, however few such channels there are.
    limit = _WILD_VALUE * np.maximum(np.quantile(sample, 0.999, method="lower"), np.median(seen.magnitude, 0))
    return seen._replace(**{name: getattr(seen, name).clip(-limit, limit) for name in ("low", "high", "mean")})


def _needs_scales(seen: Seen) -> bool:
    """Whether one scale would drown many channels, as where a quiet branch is joined to a loud one."""
    peaks = np.maximum(-seen.low, seen.high).max(0)
    if seen.cells.sum() < _FEWEST_FOR_A_CHANNEL or not peaks.any():
        return False
    return peaks.max() > _FAR_LOUDER * np.quantile(peaks[peaks > 0], 0.25)


def _grid(seen: Sequence[Seen], keeps_channels: bool) -> Grid | None:
    """The finest that holds zero and all that was seen."""
    cells = min(each.cells.sum() for each in seen)
    axis = 0 if keeps_channels and cells >= _FEWEST_FOR_A_CHANNEL else None
    low = np.min([each.low.min(axis, initial=0) for each in seen], 0).astype(np.float64)
    high = np.max([each.high.max(axis, initial=0) for each in seen], 0).astype(np.float64)
    peaks = np.maximum(-low, high)
    if not peaks.any():
        return None
    # A channel's scale goes into the next filter, whose rounding then suffers instead. A power under 1 shares the harm
    # out (Xiao et al., "SmoothQuant", 2023). A quiet channel may be loud on other data, so unless much of it was seen,
    # only the loudest stand apart.
    lower, upper = np.quantile(np.extract(peaks > 0, peaks), [0.25, 0.75])
    usual, power = (lower, 0.75) if cells >= _ENOUGH_FOR_A_CHANNEL else (min(upper, _LOUD**2 * lower), 0.5)
    spread = np.maximum(peaks, usual) ** power if peaks.max() > _LOUD * usual else np.ones(())
    least, most = float((low / spread).min()), float((high / spread).max())
    step = (most - least) / 255
    scale = np.maximum(step * spread, np.finfo(np.float32).tiny)
    return Grid(np.asarray(scale, np.float32), round(-least / step) - 128)
