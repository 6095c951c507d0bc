"""Fits a kernel's cost model to the times that `benchmarks.tilings`, `pointwise` or `windows` measured.

    python -m benchmarks.fit_costs tilings.jsonl [more.jsonl ...]

It prints the constants, to be rounded and written into that kernel's `cost.Constants`. The fit is by least squares on
the logarithms of the times, since a ranking cares for ratios. It starts from the present constants, and needs no GPU.
"""

import dataclasses
import functools
import json
import pathlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from absl import app
from scipy import optimize

from benchmarks import pointwise, windows
from benchmarks.catalog import Layer
from jconv.algorithms.mosaic.arch import Arch
from jconv.algorithms.mosaic.pointwise import cost as pointwise_cost
from jconv.algorithms.mosaic.pointwise import search
from jconv.algorithms.mosaic.pointwise.tiling import FilterGradConfig, ProductConfig
from jconv.algorithms.mosaic.rows import cost as rows_cost
from jconv.algorithms.mosaic.rows.task import Task
from jconv.algorithms.mosaic.rows.tiling import Config, Tiling
from jconv.algorithms.mosaic.windows import cost as windows_cost
from jconv.algorithms.mosaic.windows import tiling as windows_tiling
from jconv.layout import Layout
from jconv.spec import PASSES, ConvSpec
from jconv.work import Work

KINDS = {"forward": ("y", True, False), "input_grad": ("x", True, False), "filter_grad": ("y", False, True)}
KINDS["both_grads"] = ("x", True, True)

_MOST_DISAGREEMENT = 1e-2  # Beyond this, a tiling gave another result than the first, and its time means nothing.
_ANCHOR = 1e-3  # A slight pull towards the start, which holds the constants that no measurement depends on.


def task_of(layer: Layer, kind: str) -> Task:
    (batch, *size, channels), rank, dtype = layer.x, len(layer.taps), np.dtype(layer.dtype)
    shapes = (batch, tuple(size), layer.taps, channels, channels * layer.multiplier, channels)
    steps = ((layer.stride,) * rank, layer.padding, (layer.dilation,) * rank)
    owns, convolves, filter_grad = KINDS[kind]
    spec = ConvSpec(*shapes, *steps, False, Layout.channels_last(rank), dtype)
    work = Work.of(spec, *(PASSES[1:] if kind == "both_grads" else [kind]))
    return Task(work, owns, dtype if convolves else None, filter_grad)


Constants = Any  # A kernel's `cost.Constants`.


class Measurement(NamedTuple):
    task: Hashable  # What the tiling is one way to do.
    model: Callable[[Constants], float]
    present: Constants
    us: float


def _of_rows(row: dict[str, Any]) -> Measurement:
    hashable = lambda fields: {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}
    task, config = task_of(Layer(**hashable(row["layer"])), row["kind"]), Config(**hashable(row["config"]))
    tiling = Tiling(task, dataclasses.replace(config, chunks=1, repeats=1))
    model = lambda constants: rows_cost.timer(tiling, constants)(config.chunks, config.repeats)
    return Measurement(task, model, rows_cost.H100, row["us"])


def _of_products(row: dict[str, Any]) -> Measurement:
    work = pointwise.Row(*map(row.get, pointwise.Row._fields)).fused_work()
    product, grad = row["config"].values()
    config = search.Config(product and ProductConfig(**product), grad and FilterGradConfig(**grad))
    model = functools.partial(search.expected_us, work, work.spec.compute_dtype, Arch(), config)
    return Measurement(work, model, pointwise_cost.H100, row["us"])


def _of_windows(row: dict[str, Any]) -> Measurement:
    problem = windows.Row(tuple(row["x"]), *map(row.get, windows.Row._fields[1:])).problem()
    fields = row["config"]["product"]
    config = windows_tiling.ProductConfig(**fields | {"box": tuple(fields["box"])})
    tiling = windows_tiling.Product(windows_tiling.of_product(problem.work), problem.out_dtype, Arch(), config)
    (us,) = (us for name, us in row["kernels"].items() if name.startswith("windows_product"))
    return Measurement(problem.work, functools.partial(windows_cost.kernel_us, tiling), windows_cost.HOPPER, us)


def read(path: pathlib.Path) -> list[Measurement]:
    rows = map(json.loads, path.read_text().splitlines())
    sound = [row for row in rows if row["config"] and row["error"] <= _MOST_DISAGREEMENT]
    readers = {"layer": _of_rows, "side": _of_products, "groups": _of_windows}
    wanted = (row for row in sound if "groups" not in row or row["config"]["product"])
    return [reader(row) for row in wanted for field, reader in readers.items() if field in row]


def expected_us(measurements: Sequence[Measurement], constants: Constants) -> np.ndarray:
    return np.array([each.model(constants) for each in measurements])


def log_errors(measurements: Sequence[Measurement], constants: Constants) -> np.ndarray:
    return np.log(expected_us(measurements, constants) / [each.us for each in measurements])


def fit(measurements: Sequence[Measurement]) -> Constants:
    """It solves for the logarithms of the ratios to the present constants: those are of one scale, and keep signs."""
    if len(starts := {each.present for each in measurements}) != 1:
        raise ValueError(f"the measurements must be of one kernel, not of {len(starts)}")
    (start,) = starts
    values = np.array(dataclasses.astuple(start), float)
    if len(measurements) < len(values):
        raise ValueError(f"{len(measurements)} measurements cannot settle {len(values)} constants; time more tilings")
    constants = lambda logs: type(start)(*(values * np.exp(logs)).tolist())
    residuals = lambda logs: np.concatenate([log_errors(measurements, constants(logs)), _ANCHOR * logs])
    return constants(optimize.least_squares(residuals, np.zeros(len(values)), bounds=(-2.5, 2.5)).x)


def regret(measurements: Sequence[Measurement], constants: Constants) -> float:
    """The time of the tiling that the model would pick over the best one's: the geometric mean over the kernels."""
    by_task: dict[Hashable, list[tuple[float, float]]] = {}
    for each, expected in zip(measurements, expected_us(measurements, constants)):
        by_task.setdefault(each.task, []).append((expected, each.us))
    ratios = [min(times)[1] / min(us for _, us in times) for times in by_task.values()]
    return float(np.exp(np.mean(np.log(ratios))))


def main(argv: list[str]) -> None:
    if len(argv) < 2:
        raise app.UsageError("name at least one file that a benchmark wrote with `--out`")
    measurements = [each for path in argv[1:] for each in read(pathlib.Path(path))]
    fitted = fit(measurements)
    both = measurements[0].present, fitted
    rows = {field.name: [getattr(each, field.name) for each in both] for field in dataclasses.fields(fitted)}
    rows["RMS error of the log time"] = [np.sqrt(np.mean(log_errors(measurements, each) ** 2)) for each in both]
    rows["its pick over the best"] = [regret(measurements, each) for each in both]
    print(f"| {len(measurements)} tilings | present | fitted |\n| --- | --: | --: |")
    for name, (present, fitted) in rows.items():
        print(f"| {name} | {present:.4g} | {fitted:.4g} |")


if __name__ == "__main__":
    app.run(main)
