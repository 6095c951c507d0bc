"""Times inference in float16: `python -m benchmarks.inference [--models=...] [--batches=...] [--contenders=...]`.

Each contender has a process of its own. All compile side by side, and then they run one at a time. A contender is right
if its logits for every example agree with the float32 model's within 1%. The contender `jconv_int8`, which is
`quantize_model`, has 5%: its rounding is far coarser.
"""

import functools
import math
import pathlib
import statistics
import time
from collections.abc import Sequence

import numpy as np
from absl import app, flags

from benchmarks import backends, options, processes, profiles, runners
from benchmarks.models import Network
from benchmarks.processes import Job, Row

CONTENDERS = flags.DEFINE_list("contenders", ["jconv", "hand_cast", "torch_compile"], "What runs the networks.")
COMMAND_BUFFERS = flags.DEFINE_bool("command_buffers", False, "Also time hand-cast JAX with cuDNN in its CUDA graph.")
REFERENCE = flags.DEFINE_enum("reference", options.DEFAULT_REFERENCE, list(runners.REFERENCES), "What checks them.")
BATCHES = flags.DEFINE_list("batches", [], "Examples in a call. By default 1, 8 and each network's training batch.")
PROFILE = flags.DEFINE_list("profile", [], "Contenders whose kernels to time and list.")
flags.register_validator("contenders", set(runners.RUNNERS).issuperset, f"choose among {list(runners.RUNNERS)}")
flags.register_validator("batches", lambda ns: all(n.isdigit() and int(n) for n in ns), "give positive whole numbers")

RTOL, INT8_RTOL = 1e-2, 5e-2
_ROUND_S = 0.1
_SMALL = 1, 8


def reference_logits(network: Network, reference: str) -> dict[str, np.ndarray]:
    runner = runners.REFERENCES[reference](network)
    return {"logits": runner.fetch(runner.call())}


def _ms_per_call(runner: runners.Runner, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        last = runner.call()
    runner.wait(last)
    return 1e3 * (time.perf_counter() - start) / calls


class Contender:
    """One network at each batch size. The job's own is the largest."""

    def __init__(self, job: Job, batches: Sequence[int], references: pathlib.Path) -> None:
        self.model, self.references = job.model, references
        self.rtol = INT8_RTOL if job.contender == "jconv_int8" else RTOL
        jobs = [job._replace(network=job.network.resized(n)) for n in batches or (*_SMALL, job.network.shape[0])]
        self.runners = [runners.RUNNERS[job.contender](job.network) for job in jobs]
        self.rows = [job.row(runner.platform) for job, runner in zip(jobs, self.runners)]

    def check(self) -> None:
        reference = processes.read_reference(self.references, self.model)
        lengths = lambda logits: np.linalg.norm(logits.reshape(len(logits), -1), axis=1)
        for row, runner in zip(self.rows, self.runners):
            got, error = runner.fetch(runner.call()), math.nan
            if reference:
                want = reference["logits"][: len(got)]
                error = float(np.max(lengths(got - want) / lengths(want)))
            row |= {"error": error, "right": error <= self.rtol}
            _ms_per_call(runner, 2)

    def time(self) -> list[Row]:
        for row, runner in zip(self.rows, self.runners):
            calls = max(round(1e3 * _ROUND_S / _ms_per_call(runner, 5)), 1)
            row["ms"] = statistics.median(_ms_per_call(runner, calls) for _ in range(3))
        return self.rows

    def profile(self) -> list[Row]:
        for row, runner in zip(self.rows, self.runners if backends.has_card() else ()):
            row |= profiles.measure(functools.partial(_ms_per_call, runner, 1), runner.compiled)
        return self.rows


def main(_: Sequence[str]) -> int:
    batches = [int(n) for n in BATCHES.value]
    jobs = options.jobs(options.networks(max(batches, default=None)), CONTENDERS.value, COMMAND_BUFFERS.value)
    with options.folders() as (scratch, cache):
        rows = processes.race(
            functools.partial(Contender, batches=batches, references=scratch),
            jobs,
            reference=functools.partial(reference_logits, reference=REFERENCE.value),
            references=scratch,
            cache=cache,
            workers=options.workers(),
            deadline=options.deadline(),
            save=options.saver("inference"),
            profiled=PROFILE.value,
        )
    return options.conclude("inference", rows, len(jobs) * (len(batches) or len(_SMALL) + 1), PROFILE.value)


if __name__ == "__main__":
    app.run(main)
