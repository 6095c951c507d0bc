"""Times `pallas_pointwise` beside the same work left to XLA, on an NVIDIA GPU: `python -m benchmarks.pointwise`.

Times are taken as in `benchmarks.layers`, after the results have been compared. `--tilings` times the runners-up too.
"""

import dataclasses
import functools
import json
import math
import os
import pathlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from absl import app, flags

import jconv
from benchmarks import operands, timing
from jconv.algorithms import Device, Problem
from jconv.algorithms.mosaic import pointwise
from jconv.algorithms.mosaic.arch import Arch
from jconv.algorithms.mosaic.pointwise import search
from jconv.algorithms.protocol import Traits
from jconv.ops.shared.checks import check_call
from jconv.planning.plans import Kernel, Plan
from jconv.work import PROLOGUE, ROLE_OF, Work

_TILINGS = flags.DEFINE_integer("tilings", 1, "How many tilings to time, in the model's order.", lower_bound=1)
_WORKERS = flags.DEFINE_integer("workers", os.cpu_count(), "Processes that compile at once.")
_OUT = flags.DEFINE_string("out", None, "A file for the measurements, one JSON object a line.")

Measurements = list[dict[str, Any]]

_BATCH, _HALF, _FULL = 128, np.dtype("float16"), np.dtype("float32")
_FLOPS_PER_US, MOST_ERROR = 750e6, 2e-3
_MOMENTS, _CORRECTION = ("y", "sum", "squares"), ("dy", "y", "dsum", "dsquares")
_NORMED, _JOINED = ("x", "w", *PROLOGUE), ("x", "w", *PROLOGUE, "input_residual")
_BY_NORM = ("dx", "dinput_scale", "dinput_bias")
_BLOCK_END = ("bias", "gain", "residual")
WORKS: dict[str, tuple[Any, ...]] = {  # The fields of a `Work`, after its spec.
    "bare": (("x", "w"), ("y",)),
    "moments": (("x", "w"), _MOMENTS),
    "moments: both gradients": (("x", "w", *_CORRECTION), ("dx", "dw")),
    "norm, moments": (_NORMED, _MOMENTS, "relu"),
    "norm, moments: input gradient": ((*_NORMED, *_CORRECTION), _BY_NORM, "relu"),
    "norm, moments: filter gradient": ((*_NORMED, *_CORRECTION), ("dw",), "relu"),
    "norm, moments: both gradients": ((*_NORMED, *_CORRECTION), (*_BY_NORM, "dw"), "relu"),
    "norm: both gradients": ((*_NORMED, "dy"), (*_BY_NORM, "dw"), "relu"),
    "join, moments": (_JOINED, (*_MOMENTS, "h"), "relu"),
    "join, moments: input gradient": ((*_JOINED, *_CORRECTION, "dh"), (*_BY_NORM, "dinput_residual"), "relu"),
    "join: both gradients": ((*_NORMED, "h", "dy", "dh"), (*_BY_NORM, "dinput_residual", "dw"), "relu"),
    "GELU after": (("x", "w", "bias"), ("y", "z"), None, "gelu"),
    "GELU before: input gradient": (("x", "w", "input_bias", "dy"), ("dx", "dinput_bias"), "gelu"),
    "GELU before: both gradients": (("x", "w", "input_bias", "dy"), ("dx", "dinput_bias", "dw"), "gelu"),
    "residual": (("x", "w", *_BLOCK_END), ("y",)),
    "GELU before, residual": (("x", "w", "input_bias", *_BLOCK_END), ("y", "u"), "gelu"),
}


class Row(NamedTuple):
    side: int
    inputs: int
    outputs: int
    work: str

    def fused_work(self) -> Work:
        shapes = (_BATCH, self.side, self.side, self.inputs), (1, 1, self.inputs, self.outputs)
        return Work(check_call(*shapes, (_HALF, _HALF)).spec, *WORKS[self.work])

    def problem(self) -> Problem:
        work = self.fused_work()
        dtypes = tuple(_FULL if name == "filter_grad" else _HALF for name in work.passes)
        return Problem(work, dtypes, Device.of("cuda"))


_RESNET, _CONVNEXT = (list(zip((56, 28, 14, 7), (n, 2 * n, 4 * n, 8 * n))) for n in (64, 96))
_widening = lambda stages, *works: [Row(side, n, 4 * n, work) for work in works for side, n in stages]
_narrowing = lambda stages, *works: [Row(side, 4 * n, n, work) for work in works for side, n in stages]
_MOBILENET = (56, 24), (28, 32), (14, 96), (7, 160)
ROWS = [
    *_widening(_RESNET, "bare", *(name for name in WORKS if name.startswith("norm, "))),
    *_narrowing(_RESNET, "moments", *(name for name in WORKS if name.startswith("join"))),
    *_widening(_CONVNEXT, "GELU after"),
    *_narrowing(_CONVNEXT, "residual", *(name for name in WORKS if name.startswith("GELU before"))),
    *(Row(side, n, 6 * n, work) for work in ("moments", "moments: both gradients") for side, n in _MOBILENET),
    *(Row(side, 6 * n, n, work) for work in ("norm, moments", "norm: both gradients") for side, n in _MOBILENET),
]
"""ResNet-50's layers, ConvNeXt-T's and MobileNetV2's."""


def by_xla(problem: Problem) -> Plan:
    matmul = jconv.algorithms.load("matmul")
    return Plan(problem, tuple(Kernel(each, "matmul", matmul.configs(each)[0]) for each in problem.passes))


def structs(work: Work) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(work.shape(name), work.dtype(name)) for name in work.operands]


def _draw(work: Work, seed: jax.Array) -> list[jax.Array]:
    keys = jax.random.split(jax.random.key(seed, impl="rbg"), len(work.operands))
    arrays = [jax.random.uniform(key, like.shape, like.dtype, -0.5, 1) for key, like in zip(keys, structs(work))]
    # cuDNN gives a filter's gradient in half, which large cotangents would overflow.
    return [array / 16 if name.startswith("d") else array for name, array in zip(work.operands, arrays)]


def _bytes(work: Work) -> int:
    values = sum(math.prod(work.shape(name)) for name in (*work.operands, *work.results) if name in ROLE_OF)
    return work.spec.compute_dtype.itemsize * values


def floor_us(work: Work, bytes_per_us: float) -> float:
    """The time to move each array once, or to do the products at the best speed that cuBLAS reaches."""
    flops = 2 * len(work.passes) * work.spec.multiply_adds
    return max(_bytes(work) / bytes_per_us, flops / _FLOPS_PER_US)


def _tilings(problem: Problem, count: int) -> list[search.Config]:
    """The model's first choices, and ever fewer of its later ones."""
    ranked = search.ranked(problem.work, problem.out_dtype, Arch.of(problem.device))
    return [ranked[rank] for rank in (round(i + (i / 4) ** 3) for i in range(count)) if rank < len(ranked)]


def _prepare(job: tuple[Row, int]) -> Callable[[], Measurements]:
    problem = job[0].problem()
    return compared(job[0], by_xla(problem), "pallas_pointwise", _tilings(problem, job[1]))


def compared(row: Any, peer: Plan, algorithm: str, configs: Sequence[Any]) -> Callable[[], Measurements]:
    """Compiles the peer and each tiling, and compares their results. Returns a function that times them."""
    work, plans = peer.problem.work, [peer, *(Plan.whole(peer.problem, algorithm, config) for config in configs)]
    programs = [jax.jit(plan.run).lower(*structs(work)).compile() for plan in plans]
    draw = jax.jit(functools.partial(_draw, work))
    inputs = draw(0)
    want = programs[0](*inputs)
    errors = [operands.worst_error(program(*inputs), want) for program in programs]

    def measure() -> Measurements:
        inputs = [draw(seed) for seed in range(timing.copies_needed(_bytes(work) // 2))]
        return [
            row._asdict()
            | {"config": config and dataclasses.asdict(config), "error": error}
            | timing.kernel_time(program, inputs, 5)._asdict()
            for config, error, program in zip([None, *configs], errors, programs)
        ]

    return measure


def cell(problem: Problem, traits: Traits, xla: dict[str, Any], ours: dict[str, Any], bytes_per_us: float) -> str:
    """The floor, XLA's time and the first tiling's, which is in brackets where XLA's way is picked."""
    us = f"{ours['us']:.0f}" if traits.priority(problem) else f"({ours['us']:.0f})"
    us = us if ours["error"] < MOST_ERROR else "WRONG"
    return f"{floor_us(problem.work, bytes_per_us):.0f} / {xla['us']:.0f} / {us}"


def table(results: Sequence[Sequence[dict[str, Any]]], bytes_per_us: float) -> str:
    lines: dict[tuple[str, float], list[str]] = {}
    for xla, ours, *_ in results:
        row = Row(*(ours[name] for name in Row._fields))
        cells = lines.setdefault((row.work, row.inputs / row.outputs), [f"{row.inputs} → {row.outputs}", row.work])
        cells.append(cell(row.problem(), pointwise.TRAITS, xla, ours, bytes_per_us))
    header = [["channels at 56²", "work", "56²", "28²", "14²", "7²"], ["---"] * 2 + ["--:"] * 4]
    return "".join(f"| {' | '.join(line)} |\n" for line in [*header, *lines.values()])


def report(prepare: Callable[[Any], Any], rows: Sequence[Any], table: Callable[..., str]) -> int:
    """Times the rows and prints their table. Returns how many failed."""
    results = timing.prepare_together_then_time(prepare, [(row, _TILINGS.value) for row in rows], _WORKERS.value)
    if _OUT.value:
        pathlib.Path(_OUT.value).write_text("".join(json.dumps(row) + "\n" for rows in results for row in rows or ()))
    print(jax.devices()[0].device_kind, table([*filter(None, results)], timing.copy_bytes_per_us()), sep="\n")
    return sum(not rows or max(each["error"] for each in rows) >= MOST_ERROR for rows in results)


if __name__ == "__main__":
    app.run(lambda _: report(_prepare, ROWS, table))
