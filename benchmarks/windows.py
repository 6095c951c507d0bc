"""Times `pallas_windows` beside cuDNN and the floor, on an NVIDIA GPU: `python -m benchmarks.windows`.

The method and the flags are those of `benchmarks.pointwise`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from absl import app

from benchmarks import pointwise
from benchmarks.pointwise import Measurements
from jconv.algorithms import Device, Problem
from jconv.algorithms.mosaic import windows
from jconv.errors import by
from jconv.ops.shared.checks import check_call
from jconv.planning.plans import Plan
from jconv.work import Work

WORKS: dict[str, tuple[Any, ...]] = {  # The fields of a `Work`, after its spec.
    "forward": pointwise.WORKS["bare"],
    "input gradient": (("dy", "w"), ("dx",)),
    "filter gradient": (("x", "dy"), ("dw",)),
    "bias, residual, ReLU": (("x", "w", "bias", "residual"), ("y",), None, "relu"),
    **{name: pointwise.WORKS[name] for name in ("norm, moments", "norm, moments: both gradients")},
}
_PASSES = list(WORKS)[:3]


class Row(NamedTuple):
    x: tuple[int, ...]
    work: str
    groups: int = 1
    stride: int = 1

    def problem(self) -> Problem:
        w, half = (*[3] * (len(self.x) - 2), self.x[-1] // self.groups, self.x[-1]), np.dtype("float16")
        spec = check_call(self.x, w, (half, half), groups=self.groups, stride=self.stride, padding=1).spec
        work = Work(spec, *WORKS[self.work])
        dtypes = tuple(spec.sum_dtype if name == "filter_grad" else half for name in work.passes)
        return Problem(work, dtypes, Device.of(), interpret=jax.default_backend() == "cpu")

    def __str__(self) -> str:
        notes = [f"groups of {self.x[-1] // self.groups}"] * (self.groups > 1) + ["stride 2"] * (self.stride > 1)
        return ", ".join([f"({self.x[0]}, {by(self.x[1:-1])}, {self.x[-1]})", *notes])


_RESNET = (56, 64), (28, 128), (14, 256), (7, 512)
_GROUPED = (56, 128, 4), (28, 256, 8), (14, 512, 16), (7, 1024, 32), *((28, 8 * n, n) for n in (24, 40, 48, 56))
ROWS = [
    *(Row((128, side, side, n), work) for side, n in _RESNET for work in WORKS),
    *(Row((128, 56, 56, 128), work, groups, stride=2) for groups in (1, 16) for work in _PASSES),
    *(Row((128, side, side, n), work, n // width) for side, n, width in _GROUPED for work in _PASSES),
    *(Row((2, 64, 64, 64, 64), work) for work in _PASSES),
]
"""With three taps along each axis: ResNet-50's layers, ResNeXt-50's, RegNet's widths, and a 3-D U-Net's."""


def prepare(job: tuple[Row, int]) -> Callable[[], Measurements]:
    problem = job[0].problem()
    return pointwise.compared(job[0], Plan.reference(problem), "pallas_windows", windows.configs(problem)[: job[1]])


def table(results: Sequence[Measurements], bytes_per_us: float) -> str:
    """The bare passes, and then the fused work. Cells are as in `benchmarks.pointwise`."""
    cells: dict[str, dict[str, str]] = {}
    for xla, ours, *_ in results:
        row = Row(*(ours[name] for name in Row._fields))
        cells.setdefault(str(row), {})[row.work] = pointwise.cell(
            row.problem(), windows.TRAITS, xla, ours, bytes_per_us
        )
    tables = []
    for works in _PASSES, [name for name in WORKS if name not in _PASSES]:
        lines = [["input", *works], ["---", *["--:"] * len(works)]]
        lines += [
            [layer, *(found.get(w, "–") for w in works)] for layer, found in cells.items() if found.keys() & works
        ]
        tables.append("".join(f"| {' | '.join(line)} |\n" for line in lines))
    return "\n".join(tables)


if __name__ == "__main__":
    app.run(lambda _: pointwise.report(prepare, ROWS, table))
