"""Times many tilings of `pallas_rows`, to fit and to check the cost model that ranks them.

python -m benchmarks.tilings --out tilings.jsonl
python -m benchmarks.fit_costs tilings.jsonl
"""

import dataclasses
import json
import os
import pathlib
import random
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from absl import app, flags

from benchmarks import catalog, operands, timing
from benchmarks.catalog import Layer
from benchmarks.fit_costs import KINDS, task_of
from jconv.algorithms.mosaic.rows import cost, launcher, search
from jconv.algorithms.mosaic.rows.task import Task
from jconv.algorithms.mosaic.rows.tiling import Config, Tiling

_SUITES = flags.DEFINE_list("suites", ["main", "awkward"], "Which lists of layers to take.")
_COUNT = flags.DEFINE_integer("count", 12, "Tilings per kernel: the model's first, and a sample of its runners-up.")
_SEED = flags.DEFINE_integer("seed", 0, "Of that sample.")
_WORKERS = flags.DEFINE_integer("workers", os.cpu_count(), "Processes that compile at once.")
_OUT = flags.DEFINE_string("out", None, "A file for the measurements, one JSON object a line.")


def candidates(task: Task, count: int, seed: int) -> list[Config]:
    """The model's first choice, then others, the likelier the closer the model puts them."""
    rng = random.Random(seed)
    ranked = search.ranked(task)
    chosen = dict.fromkeys(config for _, config in ranked[:1])
    lanes = sorted({(c.images, c.channels) for us, c in ranked if us < 1.25 * ranked[0][0]})
    rng.shuffle(lanes)
    for wanted in lanes * 5 * count:
        weights = [(ranked[0][0] / us) ** 20 * ((c.images, c.channels) == wanted) for us, c in ranked]
        (config,) = rng.choices([c for _, c in ranked], weights)
        stages = rng.choice([2, 3, 6]) if rng.random() < 0.3 else config.stages
        tiling = Tiling(task, dataclasses.replace(config, chunks=1, repeats=1, stages=stages))
        chunks, repeats = rng.choice(search.shares(tiling)) if rng.random() < 0.5 else (config.chunks, config.repeats)
        if cost.smem_bytes(tiling, stages) < 200_000 and cost.timer(tiling)(chunks, repeats) < 1.35 * ranked[0][0]:
            chosen[dataclasses.replace(tiling.config, chunks=chunks, repeats=repeats)] = None
    return list(chosen)[:count]


def _compile(layer: Layer, tiling: Tiling) -> Any:
    launch = lambda x, w, dy: launcher.run({"x": x, "w": w, "dy": dy}, tiling=tiling, interpret=False)
    return jax.jit(launch).lower(*operands.structs(layer)).compile()


def _prepare(job: tuple[Layer, str, int, int]) -> Callable[[], list[dict[str, Any]]]:
    layer, kind, count, seed = job
    task, draw = task_of(layer, kind), operands.random_inputs(layer)
    programs = {config: _compile(layer, Tiling(task, config)) for config in candidates(task, count, seed)}
    inputs, errors, first = draw(1)[0], {}, None
    for config, program in programs.items():
        results = jax.tree.leaves(program(*inputs))
        first = first or results
        errors[config] = operands.worst_error(results, first)

    def measure() -> list[dict[str, Any]]:
        inputs = draw()
        about = {"layer": dataclasses.asdict(layer), "kind": kind}
        return [
            about
            | {"config": vars(config), "error": errors[config], **timing.kernel_time(program, inputs, 4)._asdict()}
            for config, program in programs.items()
        ]

    return measure


def main(argv: list[str]) -> None:
    jobs = [
        (layer, kind, _COUNT.value, _SEED.value)
        for suite in _SUITES.value
        for layer in catalog.SUITES[suite]
        for kind in KINDS
        # At stride 1 the input gradient is the forward kernel with other links.
        if kind != "input_grad" or layer.stride > 1 or layer.multiplier > 1
        if not layer.channels_first and layer.x[-1] % 8 == 0 and search.ranked(task_of(layer, kind))
    ]
    results = timing.prepare_together_then_time(_prepare, jobs, _WORKERS.value)
    if _OUT.value:
        pathlib.Path(_OUT.value).write_text("".join(json.dumps(row) + "\n" for rows in results for row in rows or ()))
    for (layer, kind, *_), rows in zip(jobs, results):
        if rows:
            first, best, error = rows[0]["us"], min(row["us"] for row in rows), np.max([row["error"] for row in rows])
            print(f"{layer!s:52} {kind:12} model's pick {first:6.1f} µs, best {best:6.1f}, disagreement {error:.0e}")


if __name__ == "__main__":
    app.run(main)
