"""Turns the measurements of `benchmarks.steps`, `inference` and `restart` into the tables of `docs/performance.md`.

    python -m benchmarks.network_report steps.json [inference.json restart.json later.json ...]

A row that several files hold is taken from the last. A result that was not right gets no ratio.
"""

import json
import math
import pathlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from absl import app

from benchmarks import models, report

Row = dict[str, Any]

TITLES = {
    "jconv": "jconv",
    "jconv_bfloat16": "in bfloat16",
    "jconv_accelerate": "cast by hand, under `accelerate`",
    "jconv_portable": "without kernels",
    "jconv_int8": "in int8",
    "float32": "JAX, float32",
    "hand_cast": "JAX, cast by hand",
    "hand_cast_buffers": "the same, with command buffers",
    "hand_cast_bfloat16": "the same in bfloat16",
    "torch": "PyTorch autocast",
    "torch_compile": "`torch.compile`",
}
_PEERS = [name for name in TITLES if not name.startswith("jconv")]
_MISSING = "–"


def _by_input(rows: Sequence[Row]) -> Iterator[tuple[list[str], list[Row]]]:
    """The first cells and the rows of each network and input, in the order of `models.NETWORKS`."""
    for name, network in models.NETWORKS.items():
        for shape in sorted({tuple(row["shape"]) for row in rows if row["model"] == name}):
            cells = [network.title, f"{shape[0]} of {'×'.join(map(str, shape[1:-1]))}"]
            yield cells, [row for row in rows if row["model"] == name and tuple(row["shape"]) == shape]


def _least(rows: Iterable[Row], contenders: Sequence[str], field: str = "ms") -> float:
    values = [row[field] for row in rows if row["contender"] in contenders and row["right"] and field in row]
    return min(values, default=math.nan)


def _cell(rows: Iterable[Row], contender: str, field: str, digits: int, unit: float = 1) -> str:
    row = next((row for row in rows if row["contender"] == contender and field in row), None)
    if row is None:
        return _MISSING
    verdict = "" if row["right"] else " (unchecked)" if math.isnan(row.get("error", 0)) else " (WRONG)"
    return f"{row[field] / unit:.{digits}f}{verdict}"


def _ratio(over: float, under: float) -> str:
    return f"{over / under:.2f}×" if over > 0 and under > 0 else _MISSING


def speed_ups(rows: Sequence[Row]) -> list[str]:
    """jconv's, over hand-cast JAX and over the best peer.

    `torch.compile` waits for the host, so where its kernels were timed it is credited with their time alone.
    """
    ours, by_hand = _least(rows, ["jconv"]), _least(rows, ["hand_cast", "hand_cast_buffers"])
    peers = [_least(rows, _PEERS), _least(rows, ["torch_compile"], "kernels_ms")]
    best = min((ms for ms in peers if ms > 0), default=math.nan)
    has_both = by_hand > 0 and _least(rows, ["torch_compile"]) > 0
    return [_ratio(by_hand, ours), _ratio(best, ours) if has_both else _MISSING]


def _times(rows: Sequence[Row], digits: int) -> str:
    columns = {(name, "ms"): title for name, title in TITLES.items()}
    columns["torch_compile", "kernels_ms"] = "its kernels alone"
    columns = {c: title for c, title in columns.items() if any(r["contender"] == c[0] and c[1] in r for r in rows)}
    titles = [f"{title}, ms" if i == 0 else title for i, title in enumerate(columns.values())]
    lines = [
        [*cells, *(_cell(some, *column, digits) for column in columns), *speed_ups(some)]
        for cells, some in _by_input(rows)
    ]
    return _table(["network", "batch", *titles, "speed-up over hand-cast JAX", "over the best peer"], lines)


def _errors(rows: Sequence[Row]) -> list[str]:
    return [_cell(rows, name, "error", 2, 0.01) for name in ("jconv", "hand_cast", "torch_compile")]


def steps(rows: Sequence[Row]) -> str:
    header = ["network", "batch", "peak memory, GB: jconv", "by hand", "`torch.compile`", "jconv over by hand"]
    header += ["worst gradient's error, %: jconv", "by hand", "`torch.compile`"]
    lines = []
    for cells, some in _by_input(rows):
        memory = [_cell(some, name, "peak_bytes", 1, 1e9) for name in ("jconv", "hand_cast", "torch_compile")]
        ratio = _ratio(*(_least(some, [name], "peak_bytes") for name in ("jconv", "hand_cast")))
        lines.append([*cells, *memory, ratio, *_errors(some)])
    return _times(rows, 1) + "\n" + _table(header, lines)


def inference(rows: Sequence[Row]) -> str:
    errors = [row["error"] for row in rows if row["contender"] == "jconv" and row["right"]]
    note = (
        f"\nIn the rows that are right, jconv's logits are within {max(errors):.2%} of float32's.\n" if errors else ""
    )
    return _times(rows, 2) + note


def restart(rows: Sequence[Row]) -> str:
    lines, both = [], ("jconv", "hand_cast")
    for cells, some in _by_input(rows):
        cold, warm = ([row for row in some if row["cache"] == state] for state in ("cold", "warm"))
        more_s = _least(warm, ["jconv"], "s") - _least(warm, ["hand_cast"], "s")
        cells += [*(_cell(cold, name, "s", 1) for name in both), _ratio(*(_least(cold, [n], "s") for n in both))]
        cells += [*(_cell(warm, name, "s", 1) for name in both), _MISSING if math.isnan(more_s) else f"{more_s:+.1f}"]
        lines.append(cells)
    header = ["first start, s: jconv", "by hand", "ratio", "restart, s: jconv", "by hand", "difference"]
    return _table(["network", "batch", *header], lines)


def _table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    alignment = ["---"] + ["--:"] * (len(header) - 1)
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, alignment, *lines])


TABLES = {"steps": steps, "inference": inference, "restart": restart}


def merged(runs: Sequence[dict[str, list[Row]]]) -> dict[str, list[Row]]:
    """The rows of each benchmark."""
    found: dict[str, dict[Any, Row]] = {}
    for run in runs:
        for benchmark, rows in run.items():
            keyed = {(row["model"], row["contender"], *row["shape"], row.get("cache")): row for row in rows}
            found.setdefault(benchmark, {}).update(keyed)
    if len(cards := {row["platform"].split(",")[0] for rows in found.values() for row in rows.values()}) > 1:
        raise ValueError(f"the runs must be of one card, not {sorted(cards)}")
    return {benchmark: list(rows.values()) for benchmark, rows in found.items()}


def with_tables(page: str, measured: dict[str, list[Row]]) -> str:
    for benchmark, rows in measured.items():
        if missing := [name for name in models.NETWORKS if not any(row["model"] == name for row in rows)]:
            raise ValueError(f"the table of {benchmark!r} would lose {missing}; merge in a run that has them")
        page = report.with_section(page, benchmark, TABLES[benchmark](rows))
    return page


def main(argv: list[str]) -> None:
    if len(argv) < 2:
        raise app.UsageError("name at least one file that a benchmark of networks wrote with --json")
    measured = merged([json.loads(pathlib.Path(path).read_text()) for path in argv[1:]])
    print(*(TABLES[benchmark](rows) for benchmark, rows in measured.items()), sep="\n")
    path = report.DOCS / "performance.md"
    path.write_text(with_tables(path.read_text(encoding="utf-8"), measured), encoding="utf-8")


if __name__ == "__main__":
    app.run(main)
