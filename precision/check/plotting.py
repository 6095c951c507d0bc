"""Draws the range of each op's values against the range of the half dtype."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jconv.ir import source
from precision.check.faults import Fault
from precision.check.ranges import Range


def plot(measure: Callable[[], Sequence[Range]], faults: Sequence[Fault], dtype: np.dtype, ax: Any) -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Report.plot needs matplotlib: pip install matplotlib") from error
    if ax is None:
        _, ax = pyplot.subplots(figsize=(9, 4.5), layout="constrained")
    ranges = sorted((found for found in measure() if found.largest), key=lambda found: found.phase == "backward")
    _draw_ranges(ax, ranges, dtype)
    _draw_limits(ax, dtype)
    for fault in faults:
        _mark(ax, ranges, fault)
    ax.set(xlabel="ops, in the order of execution", ylabel="magnitude")
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False, fontsize="small")
    return ax.figure


def _draw_ranges(ax: Any, ranges: Sequence[Range], dtype: np.dtype) -> None:
    ax.set_yscale("log")
    width = float(np.clip(300 / max(len(ranges), 1), 0.3, 6))
    for half, colour, label in (False, "darkgray", "in float32"), (True, "tab:blue", f"in {dtype.name}"):
        rows = [(i, x.smallest, x.typical, x.largest) for i, x in enumerate(ranges) if x.half == half]
        position, smallest, typical, largest = np.array(rows).reshape(-1, 4).T
        ax.vlines(position, smallest, largest, colors=colour, linewidth=width, alpha=0.6, label=label)
        ax.plot(position, typical, "o", color=colour, markersize=width + 1)
    forward = sum(found.phase == "forward" for found in ranges)
    if forward < len(ranges):
        ax.axvline(forward - 0.5, color="black", linewidth=0.8)
        for text, side in ("forward ", "right"), (" backward, scaled", "left"):
            ax.text(forward - 0.5, 0.02, text, ha=side, transform=ax.get_xaxis_transform())


def _draw_limits(ax: Any, dtype: np.dtype) -> None:
    if dtype == jnp.bfloat16:  # Its range is float32's.
        return
    half, (low, high) = jnp.finfo(dtype), ax.get_ylim()
    low, high = min(low, 1e-9), max(high, 1e6)
    ax.axhspan(float(half.max), high, color="tab:red", alpha=0.12, linewidth=0, label=f"outside {dtype.name}")
    ax.axhspan(low, float(half.smallest_subnormal), color="tab:red", alpha=0.12, linewidth=0)
    subnormal = float(half.smallest_subnormal), float(half.tiny)
    ax.axhspan(*subnormal, color="tab:orange", alpha=0.12, linewidth=0, label="subnormal: fewer digits")
    ax.set_ylim(low, high)


def _mark(ax: Any, ranges: Sequence[Range], fault: Fault) -> None:
    """Points at the most extreme of the half ops on the fault's line, in its layer."""
    place = fault.source, fault.layer, fault.phase
    there = [(i, x) for i, x in enumerate(ranges) if x.half and (x.source, x.layer, x.phase) == place]
    points = [(i, found.largest if fault.kind == "overflow" else found.typical) for i, found in there]
    if points:
        point = (min if fault.kind == "underflow" else max)(points, key=lambda point: point[1])
        ax.plot(*point, "o", color="tab:red", markersize=10, fillstyle="none")
        text = f"{fault.kind}, {source.shorten(fault.source)}"
        ax.annotate(text, point, (8, 0), textcoords="offset points", color="tab:red", va="center", parse_math=False)
