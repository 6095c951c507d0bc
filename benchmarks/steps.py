"""Times whole training steps: `python -m benchmarks.steps [--models=...] [--contenders=...]`.

Each contender has a process of its own. All compile side by side, and then they run one at a time. A contender is right
if its first loss, and the gradient of each of its filters, agree with those of the same step in float32.
"""

import functools
import math
import pathlib
import statistics
import time
from collections.abc import Sequence

import numpy as np
from absl import app, flags

from benchmarks import backends, options, processes, profiles, trainers
from benchmarks.models import Network
from benchmarks.processes import Job, Row

CONTENDERS = flags.DEFINE_list("contenders", ["jconv", "hand_cast", "torch_compile"], "What trains the networks.")
COMMAND_BUFFERS = flags.DEFINE_bool("command_buffers", False, "Also time hand-cast JAX with cuDNN in its CUDA graph.")
REFERENCE = flags.DEFINE_enum("reference", options.DEFAULT_REFERENCE, list(trainers.REFERENCES), "What checks them.")
BATCH = flags.DEFINE_integer("batch", None, "Examples in a step. Each network has its own number.")
STEPS = flags.DEFINE_integer("steps", 10, "Steps in each of three timed rounds, a minute at most.", lower_bound=1)
PROFILE = flags.DEFINE_list("profile", [], "Contenders whose kernels to time and list, beside torch.compile's.")
flags.register_validator("contenders", set(trainers.TRAINERS).issuperset, f"choose among {list(trainers.TRAINERS)}")

LOSS_RTOL = 2e-3
_LEEWAY = {"float16": 1, "bfloat16": 3}  # With three bits fewer, eight times as many values cross a corner.


def reference_step(network: Network, reference: str) -> dict[str, np.ndarray]:
    loss, grads = trainers.REFERENCES[reference](network).first_step()
    return {"loss": np.array(loss), **grads}


class Contender:
    def __init__(self, job: Job, steps: int, references: pathlib.Path) -> None:
        self.job, self.steps, self.references = job, steps, references
        self.trainer = trainers.TRAINERS[job.contender](job.network)
        self.row = job.row(self.trainer.platform)

    def check(self) -> None:
        loss, grads = self.trainer.first_step()
        self.row |= {"loss": loss, "error": math.nan, "right": False}
        if want := processes.read_reference(self.references, self.job.model):
            error, leeway = trainers.grad_error(grads, want), _LEEWAY[trainers.half_dtype(self.job.contender)]
            right = error <= leeway * self.job.network.grad_rtol
            right &= math.isclose(loss, want["loss"], rel_tol=leeway * LOSS_RTOL)
            self.row |= {"float32_loss": float(want["loss"]), "error": error, "right": right}
        self.trainer.run(2)

    def time(self) -> list[Row]:
        times_ms = []
        for _ in range(3):
            start = time.perf_counter()
            loss = self.trainer.run(self.steps)
            times_ms.append(1e3 * (time.perf_counter() - start) / self.steps)
        self.row["right"] &= math.isfinite(loss)
        self.row |= {"ms": statistics.median(times_ms), "last_loss": loss, "peak_bytes": self.trainer.peak_bytes()}
        return [self.row]

    def profile(self) -> list[Row]:
        if not backends.has_card():
            return [self.row]
        return [self.row | profiles.measure(lambda: self.trainer.run(1), getattr(self.trainer, "compiled", None))]


def main(_: Sequence[str]) -> int:
    jobs = options.jobs(options.networks(BATCH.value), CONTENDERS.value, COMMAND_BUFFERS.value)
    with options.folders() as (scratch, cache):
        rows = processes.race(
            functools.partial(Contender, steps=STEPS.value, references=scratch),
            jobs,
            reference=functools.partial(reference_step, reference=REFERENCE.value),
            references=scratch,
            cache=cache,
            workers=options.workers(),
            deadline=options.deadline(),
            save=options.saver("steps"),
            profiled=["torch_compile", *PROFILE.value],
        )
    return options.conclude("steps", rows, len(jobs), PROFILE.value)


if __name__ == "__main__":
    app.run(main)
