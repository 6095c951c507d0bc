"""Times how long training takes to start: `python -m benchmarks.restart [--models=...]`.

A start lasts from when a fresh process begins to trace until its first step ends. Each contender starts twice: with
JAX's compilation cache empty, and with what the first start left there. Starts run side by side, unless `--serial`.

Each contender has a cache of its own. With `--cache` they all fill that one, which `benchmarks.steps` can then reuse,
and they share XLA's autotuning.
"""

import functools
import math
import pathlib
import threading
import time
from collections.abc import Callable, Sequence

from absl import app, flags

from benchmarks import options, processes, trainers
from benchmarks.processes import Job, Row

_JAX = [name for name in trainers.TRAINERS if not name.startswith("torch")]

CONTENDERS = flags.DEFINE_list("contenders", ["jconv", "hand_cast"], "What trains the networks.")
BATCH = flags.DEFINE_integer("batch", None, "Examples in a step. Each network has its own number.")
flags.register_validator("contenders", set(_JAX).issuperset, f"choose among {_JAX}")


class Start:
    def __init__(self, job: Job) -> None:
        self.job, self.trainer = job, trainers.TRAINERS[job.contender](job.network)

    def first_step(self) -> Row:
        start = time.perf_counter()
        loss = self.trainer.run(1)
        step_s = time.perf_counter() - start
        times = {"trace_s": self.trainer.trace_s, "compile_s": self.trainer.compile_s, "first_step_s": step_s}
        return self.job.row(self.trainer.platform) | times | {"s": sum(times.values()), "loss": loss}


def starts(jobs: Sequence[Job], cache: Callable[[Job], pathlib.Path], save: Callable[[list[Row]], None]) -> list[Row]:
    deadline, card, saving = options.deadline(), threading.Semaphore(processes.TOGETHER), threading.Lock()
    rows: dict[tuple[Job, str], Row] = {}

    def start(job: Job, state: str, deadline: float) -> None:
        if time.monotonic() > deadline:
            raise TimeoutError
        with processes.Process(cache(job), frugal=True) as process:
            process.make(functools.partial(Start, job), deadline)
            with card:  # The wait for it does not count.
                row = process.call("first_step")
        with saving:
            cold = rows.get((job, "cold"), row)
            rows[job, state] = row | {"cache": state, "right": math.isclose(row["loss"], cold["loss"], rel_tol=1e-4)}
            save(list(rows.values()))

    cold = functools.partial(start, state="cold", deadline=deadline)
    started = processes.survivors(cold, jobs, options.workers(), "a cold start")
    warm = lambda job: start(job, "warm", time.monotonic() + 2 * processes.TURN_S)
    processes.survivors(warm, list(started), options.workers(), "a warm start")
    return list(rows.values())


def main(_: Sequence[str]) -> int:
    jobs = options.jobs(options.networks(BATCH.value), CONTENDERS.value)
    with options.folders() as (_scratch, cache):
        if cache.exists() and any(cache.iterdir()):
            raise app.UsageError(f"a cold start needs an empty cache, but {cache} holds files; name another folder")
        cache_of = lambda job: cache if options.CACHE.value else cache / f"{job.model}-{job.contender}"
        rows = starts(jobs, cache_of, options.saver("restart"))
    return options.conclude("restart", rows, 2 * len(jobs))


if __name__ == "__main__":
    app.run(main)
