"""Guesses at what a user meant, when the shapes of x and w do not suit the layout."""

import itertools
import math
from collections.abc import Sequence

from jconv.errors import by, warn
from jconv.layout import Layout
from jconv.spec import ConvSpec


def triple(rank: int, *, x_first: bool, w_first: bool) -> tuple[str, str, str]:
    """The `layout` in which x, and w, have their channels first or last."""
    spatial = "DHW"[3 - rank :]
    x = f"NC{spatial}" if x_first else f"N{spatial}C"
    return x, f"OI{spatial}" if w_first else f"{spatial}IO", x


def for_channels(x_shape: Sequence[int], w_shape: Sequence[int], layout: Layout, groups: int) -> str:
    """The likeliest reason that the channels of x and w disagree."""
    channels, (out, per_group, *taps) = x_shape[layout.x[1]], layout.pick("w", w_shape)
    # Of the usual layouts in which they agree, take the one that leaves the filter smallest.
    readings = [
        (math.prod(w_shape[2:] if w_first else w_shape[:-2]), x_first != w_first, x_first, w_first)
        for x_first, w_first in itertools.product((False, True), repeat=2)
        if x_shape[1 if x_first else -1] == w_shape[1 if w_first else -2] * groups
    ]
    could_be_depthwise = per_group == 1 and out % max(channels, 1) == 0
    if readings and not (could_be_depthwise and min(readings)[0] >= math.prod(taps)):
        return _suggest(layout, *min(readings)[2:])
    if could_be_depthwise:
        return f"for a depthwise layer pass groups={channels}"
    if per_group == channels == groups > 1 and layout.w[1] < layout.w[0]:
        return "for a filter (*taps, channels, multiplier), call depthwise_conv"
    if channels % groups:
        return f"groups must divide {channels}"
    fix = f"give axis {layout.w[1]} of w, of shape {tuple(w_shape)}, size {channels // groups}"
    can_regroup = per_group and channels and channels % per_group == 0
    return f"{fix}, or pass groups={channels // per_group}" if can_regroup else fix


def for_swapped_filter(spec: ConvSpec) -> str | None:
    """A first layer's (64, 3, 3, 3) filter from PyTorch also fits channels last, as 64x3 taps; and the reverse."""
    w_first = spec.layout == Layout.channels_first(spec.rank)
    if spec.rank == 1 or not (w_first or spec.layout == Layout.channels_last(spec.rank)):
        return None
    other = Layout.channels_last(spec.rank) if w_first else Layout.channels_first(spec.rank)
    _, per_group, *taps = other.pick("w", spec.w_shape)
    square = len(set(taps)) == 1 and taps[0] >= 3
    if square and per_group * spec.groups == spec.in_channels and max(spec.taps) > 2 * taps[0] + 1:
        return _suggest(spec.layout, w_first, not w_first)
    return None


def warn_of_swapped_filter(spec: ConvSpec) -> None:
    if hint := for_swapped_filter(spec):
        warn(
            f"w of shape {spec.w_shape} is read as {by(spec.taps)} taps; {hint}. If those taps are meant, "
            "name w's axes with a layout triple"
        )


def _suggest(given: Layout, x_first: bool, w_first: bool) -> str:
    names = triple(given.rank, x_first=x_first, w_first=w_first)
    if x_first and not w_first and given == Layout.channels_first(given.rank):
        return f"is w (*taps, in, out), as in Flax? pass layout={names}"
    if x_first and w_first:
        return f"is x {names[0]}? pass layout={names[0]!r}"
    if x_first:
        return f"is x {names[0]}? pass layout={names}, or layout={names[0]!r} with w as (out, in, *taps)"
    if w_first:
        return f"is w (out, in, *taps), as in PyTorch? pass layout={names}"
    return "are x and w channels last? leave layout unset"
