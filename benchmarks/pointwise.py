"""Times `pallas_pointwise` beside the same work left to XLA, on an NVIDIA GPU: `python -m benchmarks.pointwise`.

Times are taken as in `benchmarks.layers`, after the results have been compared. `--tilings` times the runners-up too.
"""

import dataclasses
import functools
import json
import math
import os
import pathlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from absl import app, flags

import jconv
from benchmarks import operands, timing
from jconv.algorithms import Device, Problem
from jconv.algorithms.mosaic import pointwise
from jconv.ops.shared.checks import check_call
from jconv.planning.plans import Kernel, Plan
from jconv.work import PROLOGUE, ROLE_OF, Work

_TILINGS = flags.DEFINE_integer("tilings", 1, "How many tilings to time, in the model's order.", lower_bound=1)
_WORKERS = flags.DEFINE_integer("workers", os.cpu_count(), "Processes that compile at once.")
_OUT = flags.DEFINE_string("out", None, "A file for the measurements, one JSON object a line.")

_BATCH, _HALF, _FULL = 128, np.dtype("float16"), np.dtype("float32")
_MOMENTS = ("y", "sum", "squares")
WORKS: dict[str, dict[str, Any]] = {
    "moments": dict(operands=("x", "w"), results=_MOMENTS),
    "norm, moments": dict(operands=("x", "w", *PROLOGUE), results=_MOMENTS, input_activation="relu"),
    "the norm's gradients": dict(
        operands=("x", "w", *PROLOGUE, "dy"),
        results=("dx", "dw", "dinput_scale", "dinput_bias"),
        input_activation="relu",
    ),
    "residual": dict(operands=("x", "w", "bias", "residual"), results=("y",), activation="relu"),
}


class Row(NamedTuple):
    side: int
    inputs: int
    outputs: int
    work: str

    def problem(self) -> Problem:
        shapes = (_BATCH, self.side, self.side, self.inputs), (1, 1, self.inputs, self.outputs)
        work = Work(check_call(*shapes, (_HALF, _HALF)).spec, **WORKS[self.work])
        return Problem(work, (_HALF, _FULL)[: len(work.passes)], Device.of("cuda"))


_AFTER_A_NORM = ("norm, moments", "the norm's gradients")
ROWS = [
    *(Row(side, 4 * n, n, "moments") for side, n in ((56, 64), (28, 128), (14, 256))),
    *(Row(side, n, 4 * n, w) for side, n in ((56, 64), (28, 128), (14, 256)) for w in (*_AFTER_A_NORM, "residual")),
    *(Row(side, n, 6 * n, "moments") for side, n in ((112, 16), (56, 24), (14, 64))),
    *(
        Row(*s, w)
        for s in ((112, 32, 16), (56, 144, 24), (28, 192, 32), (14, 576, 96), (7, 960, 160))
        for w in _AFTER_A_NORM
    ),
]
"""ResNet-50's layers, and then MobileNetV2's."""


def by_xla(problem: Problem) -> Plan:
    matmul = jconv.algorithms.load("matmul")
    return Plan(problem, tuple(Kernel(each, "matmul", matmul.configs(each)[0]) for each in problem.passes))


def structs(work: Work) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(work.shape(n), _HALF if n in ROLE_OF and n != "w" else _FULL) for n in work.operands]


def _draw(work: Work, seed: jax.Array) -> list[jax.Array]:
    keys = jax.random.split(jax.random.key(seed, impl="rbg"), len(work.operands))
    return [jax.random.uniform(key, like.shape, like.dtype, -0.5, 1) for key, like in zip(keys, structs(work))]


def _bytes(work: Work) -> int:
    return sum(2 * math.prod(work.shape(name)) for name in (*work.operands, *work.results) if name in ROLE_OF)


def _prepare(job: tuple[Row, int]) -> Callable[[], list[dict[str, Any]]]:
    problem = job[0].problem()
    work, configs = problem.work, pointwise.configs(problem)[: job[1]]
    plans = [by_xla(problem), *(Plan.whole(problem, "pallas_pointwise", config) for config in configs)]
    programs = [jax.jit(plan.run).lower(*structs(work)).compile() for plan in plans]
    draw = jax.jit(functools.partial(_draw, work))
    inputs = draw(0)
    want = programs[0](*inputs)
    errors = [operands.worst_error(program(*inputs), want) for program in programs]

    def measure() -> list[dict[str, Any]]:
        inputs = [draw(seed) for seed in range(timing.copies_needed(_bytes(work) // 2))]
        return [
            job[0]._asdict()
            | {"config": config and dataclasses.asdict(config), "error": error, "bytes": _bytes(work)}
            | timing.kernel_time(program, inputs, 5)._asdict()
            for config, error, program in zip([None, *configs], errors, programs)
        ]

    return measure


def main(_: list[str]) -> int:
    results = timing.prepare_together_then_time(_prepare, [(row, _TILINGS.value) for row in ROWS], _WORKERS.value)
    if _OUT.value:
        pathlib.Path(_OUT.value).write_text("".join(json.dumps(row) + "\n" for rows in results for row in rows or ()))
    speed = timing.copy_bytes_per_us()
    print(f"{jax.devices()[0].device_kind}. In µs: the floor, XLA, the first tiling, and the best.")
    for row, (xla, *ours) in ((row, rows) for row, rows in zip(ROWS, results) if rows):
        times = xla["bytes"] / speed, xla["us"], ours[0]["us"], min(each["us"] for each in ours)
        verdict = "" if max(each["error"] for each in ours) < 2e-3 else "WRONG"
        print(f"{row.side:4}² {row.inputs:4} → {row.outputs:4} {row.work:22}", *(f"{us:5.0f}" for us in times), verdict)
    return sum(not rows or max(each["error"] for each in rows) >= 2e-3 for rows in results)


if __name__ == "__main__":
    app.run(main)
