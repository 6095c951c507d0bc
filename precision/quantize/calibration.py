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
_MOST_EXAMPLES = 256  # Of one batch. Beyond that, neighbours count as one.
_LOUD = 2  # Times the upper quartile of the channels' peaks. Smaller differences may be chance.
_FEWEST_FOR_A_CHANNEL = 256  # Values, to give it a scale of its own.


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


class Seen(NamedTuple):
    """What a read saw. Each has a row for every example, and all but the last two a column for every channel."""

    low: Any
    high: Any
    mean: Any
    magnitude: Any  # The mean one.
    sample: Any
    cells: Any

    @classmethod
    def of(cls, read: Read, array: jax.Array) -> Seen:
        x = array.astype(jnp.float32).reshape(read.shape).transpose(read.spec.layout.axes(read.role))
        examples, channels = x.shape[:2]
        if examples > _MOST_EXAMPLES:
            x = jnp.resize(x, (_MOST_EXAMPLES, -(-examples // _MOST_EXAMPLES), *x.shape[1:])).swapaxes(1, 2)
        x = x.reshape(len(x), channels, -1)
        sample = x[:, *np.random.default_rng(0).integers(x.shape[1:], size=(_SAMPLED, 2)).T]
        return cls(x.min(2), x.max(2), x.mean(2), jnp.abs(x).mean(2), sample, jnp.full(len(x), x.shape[2]))


Observations = Mapping[tuple[int, str], Seen]
"""By a layer's number and the read's role."""


def reads(network: Network) -> dict[tuple[int, str], Read]:
    layers = network.layers.items()
    return {(number, read.role): read for number, layer in layers for read in (layer.x, layer.residual) if read}


def calibrate(network: Network, batches: Sequence[Observations]) -> dict[int, Calibrated]:
    """For each layer, unless its input was zero throughout."""
    seen, grids = {}, {}
    for key, read in reads(network).items():
        parts = (batch[key] for batch in batches if key in batch)
        seen[read] = _without_outliers(Seen._make(map(np.concatenate, zip(*parts))))
    for group in flow.groups(network.graph, network.layers.values()):
        if grid := _grid([seen[read] for read in group.reads], group.keeps_channels):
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
    seen = Seen._make(each[peaks <= _WILD_EXAMPLE * live[-1 - len(live) // 4]] for each in seen)
    if not (sample := np.abs(seen.sample[seen.sample != 0])).size:
        return seen
    # A channel that is large all over is no spike, however few such channels there are.
    limit = _WILD_VALUE * np.maximum(np.quantile(sample, 0.999, method="lower"), np.median(seen.magnitude, 0))
    return seen._replace(**{name: getattr(seen, name).clip(-limit, limit) for name in ("low", "high", "mean")})


def _grid(seen: Sequence[Seen], keeps_channels: bool) -> Grid | None:
    """The finest that holds zero and all that was seen."""
    by_channel = keeps_channels and min(each.cells.sum() for each in seen) >= _FEWEST_FOR_A_CHANNEL
    axis = 0 if by_channel else None
    low = np.min([each.low.min(axis, initial=0) for each in seen], 0).astype(np.float64)
    high = np.max([each.high.max(axis, initial=0) for each in seen], 0).astype(np.float64)
    peaks = np.maximum(-low, high)
    if not peaks.any():
        return None
    # A channel's scale goes into the next filter, whose rounding then suffers instead. The root shares the harm out
    # (Xiao et al., "SmoothQuant", 2023). Only loud channels stand apart: a quiet one may be loud on other data.
    usual = np.quantile(np.extract(peaks > 0, peaks), 0.75)
    spread = np.sqrt(np.maximum(peaks, usual)) if peaks.max() > _LOUD * usual else np.ones(())
    low, high = (low / spread).min(), (high / spread).max()
    step = (high - low) / 255
    return Grid(np.asarray(np.maximum(step * spread, np.finfo(np.float32).tiny), np.float32), round(-low / step) - 128)
