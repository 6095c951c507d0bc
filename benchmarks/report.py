"""Turns the measurements of `benchmarks.layers` into the tables and the plot of `docs/performance.md`.

    python -m benchmarks.report layers.json [later.json ...]

A layer that several files hold is taken from the last.
"""

import json
import math
import pathlib
from collections.abc import Iterable, Sequence
from typing import Any

from absl import app

from benchmarks import catalog

Row = dict[str, Any]

DOCS = pathlib.Path(__file__).parents[1] / "docs"

# An H100's multiply-adds per microsecond: float32 on 132 x 128 lanes at 1.98 GHz, and half on the tensor cores.
_LANE_RATE, _TENSOR_RATE = 33.5e6, 400e6


def floor_us(row: Row, run: Row) -> float:
    """For each pass, its bytes at copy speed, or its multiply-adds at the peak of the unit that does them."""
    rates = (_TENSOR_RATE if name == "pallas_banded" else _LANE_RATE for name in row["algorithms"]["jconv"])
    memory_us = row["bytes_per_pass"] / run["copy_bytes_per_us"]
    return sum(max(memory_us, row["multiply_adds_per_pass"] / rate) for rate in rates)


def speed_up(row: Row) -> float:
    """Over the faster of the peers that were timed. A wrong result has none."""
    if "jconv" in row["wrong"]:
        return math.nan
    totals = {name: sum(passes) for name, passes in row["us"].items()}
    return min(us for name, us in totals.items() if name in ("xla", "torch")) / totals["jconv"]


def portable_speed_up(row: Row) -> float:
    """Over XLA, with the kernels switched off."""
    return math.nan if "portable" in row["wrong"] else sum(row["us"]["xla"]) / sum(row["us"]["portable"])


def by_group(rows: Iterable[Row]) -> dict[str, float]:
    groups: dict[str, list[float]] = {}
    for row in rows:
        groups.setdefault(row["group"], []).append(speed_up(row))
    return {group: math.prod(ratios) ** (1 / len(ratios)) for group, ratios in groups.items()}


def sections(run: Row) -> dict[str, str]:
    """Markdown for each suite that was timed."""
    found = {}
    for suite in dict.fromkeys(row["suite"] for row in run["rows"]):
        rows = [row for row in run["rows"] if row["suite"] == suite]
        text = _layer_table(rows, run)
        if suite == "main":
            means = by_group(rows)
            text = _table(["group", *means], [["speed-up", *(f"{r:.2f}×" for r in means.values())]]) + "\n" + text
        found[suite] = text
    return found


def tables(run: Row) -> str:
    heading = f"{run['card']}, JAX {run['jax']}, copies at {run['copy_bytes_per_us'] / 1e6:.2f} TB/s\n"
    return "\n".join([heading, *sections(run).values()])


def _layer_table(rows: Sequence[Row], run: Row) -> str:
    peers = {"jconv": "jconv", "xla": "XLA", "torch": "PyTorch"}
    peers = {name: title for name, title in peers.items() if name in rows[0]["us"]}
    header = ["group", "layer", "algorithm", "floor", *peers.values(), "speed-up", "scratch MB", "compile s"]
    names = lambda row, which: ", ".join(dict.fromkeys(n.removeprefix("pallas_") for n in row["algorithms"][which]))
    lines = [
        [
            row["group"],
            row["layer"],
            names(row, "jconv"),
            f"{floor_us(row, run):.0f}",
            *(" + ".join(f"{us:.0f}" for us in row["us"][name]) for name in peers),
            f"{speed_up(row):.2f}×",
            f"{row['scratch_bytes'] / 1e6:.1f}",
            f"{row['compile_s']:.1f}",
            f"{portable_speed_up(row):.2f}× ({names(row, 'portable')})",
        ]
        for row in rows
    ]
    return _table([*header, "without kernels"], lines)


def _table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *lines])


def plot(run: Row, path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in run["rows"] if row["suite"] in ("main", "awkward")]
    ratios = by_group(rows)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    names = {row["group"]: row["group"] + "*" * ("torch" in row["us"]) for row in rows}
    bars = axes.barh(list(names.values()), [ratio - 1 for ratio in ratios.values()], left=1, color="#2a6fb0")
    axes.bar_label(bars, [f"{ratio:.1f}×" for ratio in ratios.values()], padding=3)
    axes.set(xscale="log", xlim=(1, 2 * max(ratios.values())), xlabel="times faster than XLA (*: and than PyTorch)")
    axes.set_title(f"Depthwise layers, forward and both gradients, {run['card']}", fontsize=10)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def with_section(page: str, suite: str, section: str) -> str:
    """`page`, with `section` between the suite's `<!-- suite -->` and the next `<!-- end -->`."""
    before, start, rest = page.partition(f"<!-- {suite} -->\n")
    _, end, after = rest.partition("<!-- end -->")
    if not end:
        raise ValueError(f"the page has no place for {suite!r}; add the lines <!-- {suite} --> and <!-- end -->")
    return before + start + section + end + after


def merged(runs: Sequence[Row]) -> Row:
    """The first run, with the layers that later ones measured again or added."""
    if len(setups := {(run["card"], run["jax"]) for run in runs}) > 1:
        raise ValueError(f"the runs must be of one card and one JAX, not {sorted(setups)}")
    rows = {(row["suite"], row["group"], row["layer"]): row for run in runs for row in run["rows"]}
    return {**runs[0], "rows": list(rows.values())}


def write_docs(run: Row) -> None:
    """Replaces the table of each suite in `run`, which must hold all of that suite's layers."""
    for suite in dict.fromkeys(row["suite"] for row in run["rows"]):
        timed = {row["layer"] for row in run["rows"] if row["suite"] == suite}
        if missing := [str(layer) for layer in catalog.SUITES[suite] if str(layer) not in timed]:
            raise ValueError(f"the table of {suite!r} would lose {missing}; merge in a run that has them")
    path = DOCS / "performance.md"
    page = path.read_text(encoding="utf-8")
    for suite, section in sections(run).items():
        page = with_section(page, suite, section)
    path.write_text(page, encoding="utf-8")
    if {"main", "awkward"} <= sections(run).keys():
        plot(run, DOCS / "layers.png")


def main(argv: list[str]) -> None:
    if len(argv) < 2:
        raise app.UsageError("name at least one file from `benchmarks.layers --out`")
    write_docs(merged([json.loads(pathlib.Path(path).read_text()) for path in argv[1:]]))


if __name__ == "__main__":
    app.run(main)
