"""Times `pallas_windows` beside cuDNN and the floor, on an NVIDIA GPU: `python -m benchmarks.windows`.

The method and the flags are those of `benchmarks.pointwise`. XLA has no int8 convolution on a GPU, so there the peer is
`matmul`, and the same layer in float16 is on the line above. The kernel writes int32, and the floor counts int8.
"""

import math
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
    "moments": pointwise.WORKS["moments"],
    "norm, moments": pointwise.WORKS["norm, moments"],
}
_PASSES = list(WORKS)[:3]


class Row(NamedTuple):
    x: tuple[int, ...]
    work: str
    groups: int = 1
    taps: int = 3
    stride: int = 1
    dtype: str = "float16"

    def problem(self) -> Problem:
        w, dtype = (*[self.taps] * (len(self.x) - 2), self.x[-1] // self.groups, self.x[-1]), np.dtype(self.dtype)
        spec = check_call(self.x, w, (dtype, dtype), groups=self.groups, stride=self.stride, padding="SAME").spec
        out_dtype = spec.sum_dtype if spec.is_integer or self.work == "filter gradient" else dtype
        is_simulated = jax.default_backend() == "cpu"
        return Problem(Work(spec, *WORKS[self.work]), (out_dtype,), Device.of(), interpret=is_simulated)

    def __str__(self) -> str:
        notes = [f"groups of {self.x[-1] // self.groups}"] * (self.groups > 1) + ["stride 2"] * (self.stride > 1)
        return ", ".join([f"{by([self.taps] * (len(self.x) - 2))} on {self.x}", *notes, self.dtype])


_RESNET = (56, 64), (28, 128), (14, 256), (7, 512)
_GROUPED = (56, 128, 4), (28, 256, 8), (14, 512, 16), (7, 1024, 32), *((28, 8 * n, n) for n in (24, 40, 48, 56, 64))
ROWS = [
    *(Row((128, side, side, n), work) for side, n in _RESNET for work in WORKS),
    *(Row((1, side, side, n), work) for side, n in _RESNET for work in ("forward", "bias, residual, ReLU")),
    *(Row((128, 56, 56, 128), work, groups, stride=2) for groups in (1, 16) for work in _PASSES),
    *(Row((128, side, side, n), work, n // width) for side, n, width in _GROUPED for work in _PASSES),
    *(Row((2, 64, 64, 64, 64), work) for work in _PASSES),
    *(Row((128, 28, 28, 256), "forward", groups, dtype=dtype) for groups in (1, 32) for dtype in ("float16", "int8")),
    *(Row((128, 14, 14, 1024), "forward", taps=1, dtype=dtype) for dtype in ("float16", "int8")),
]
"""ResNet-50's layers, ResNeXt-50's, RegNet's widths, a 3-D U-Net's, and int8."""


def prepare(job: tuple[Row, int]) -> Callable[[], Measurements]:
    problem = job[0].problem()
    return pointwise.compared(job[0], Plan.reference(problem), "pallas_windows", windows.configs(problem)[: job[1]])


def table(results: Sequence[Measurements], bytes_per_us: float) -> str:
    lines = [["layer", "work", "floor", "XLA", "first tiling", "best tiling"], ["---"] * 2 + ["--:"] * 4]
    for peer, *tilings in results:
        row = Row(*(peer[name] for name in Row._fields))
        ours = [each["us"] if each["error"] < pointwise.MOST_ERROR else math.inf for each in tilings]
        times = pointwise.floor_us(row.problem().work, bytes_per_us), peer["us"], ours[0], min(ours)
        lines.append([str(row), row.work, *("WRONG" if us == math.inf else f"{us:.0f}" for us in times)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


if __name__ == "__main__":
    app.run(lambda _: pointwise.report(prepare, ROWS, table))
