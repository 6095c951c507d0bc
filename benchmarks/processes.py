"""Contenders in processes of their own, which compile side by side and are timed one at a time on one card."""

import concurrent.futures
import contextlib
import functools
import math
import multiprocessing
import os
import pathlib
import signal
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from absl import logging

from benchmarks.models import Network

Row = dict[str, Any]
Arrays = dict[str, np.ndarray]

TURN_S = 60  # The longest that a compiled contender may take to answer.
TOGETHER = 3  # Contenders that may hold a step's memory at once. The largest in float16 takes 12 GB.


class Job(NamedTuple):
    model: str
    contender: str
    network: Network

    def __str__(self) -> str:
        return f"{self.model} under {self.contender}"

    def row(self, platform: str) -> Row:
        """What says which measurement a row is."""
        return {"model": self.model, "contender": self.contender, "shape": self.network.shape, "platform": platform}


class Contender(Protocol):
    """Making one compiles it. Until `check`, it must hold little of the card's memory."""

    def check(self) -> None:
        """Runs for the first time, and compares the result with the reference."""

    def time(self) -> list[Row]: ...

    def profile(self) -> list[Row]:
        """The rows again, with their kernels' times. The profiler stays attached, and slows the clock from then on."""


_held: Any = None  # In a contender's process, what `Process.make` made.


def _start(cache: pathlib.Path, frugal: bool) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")  # Each process would start one for every core.
    if frugal:
        os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
    # JAX points `xla_gpu_per_fusion_autotune_cache_dir` into this folder too, so its users share XLA's autotuning.
    jax.config.update("jax_compilation_cache_dir", str(cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@contextlib.contextmanager
def _as_text() -> Iterator[None]:
    """Some of PyTorch's errors cannot be unpickled, and would be lost on the way back."""
    try:
        yield
    except Exception:
        raise RuntimeError(traceback.format_exc(limit=-6)) from None


@_as_text()
def _make(make: Callable[[], Any]) -> None:
    global _held
    _held = make()


@_as_text()
def _call(method: str) -> Any:
    return getattr(_held, method)()


class Process:
    """Holds one object, and is killed on leaving. A call may raise `RuntimeError` or `TimeoutError`.

    XLA's usual allocator never gives memory back, not even the autotuner's gigabytes. That of a `frugal` process
    does, at once, which is too slow to time steps with.
    """

    def __init__(self, cache: pathlib.Path, frugal: bool = False) -> None:
        context = multiprocessing.get_context("spawn")
        self._pool = concurrent.futures.ProcessPoolExecutor(1, context, _start, (cache, frugal))
        self._pid: concurrent.futures.Future[int] | None = self._pool.submit(os.getpid)

    def make(self, make: Callable[[], Any], deadline: float = math.inf) -> None:
        seconds = None if deadline == math.inf else deadline - time.monotonic()
        self._pool.submit(_make, make).result(seconds)

    def call(self, method: str) -> Any:
        return self._pool.submit(_call, method).result(TURN_S)

    def kill(self) -> None:
        if self._pid and not self._pid.exception():
            with contextlib.suppress(ProcessLookupError):  # It may have crashed.
                os.kill(self._pid.result(), signal.SIGKILL)
        self._pid = None
        self._pool.shutdown()

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()


def survivors(step: Callable[[Any], Any], jobs: Sequence[Any], workers: int, doing: str) -> dict[Any, Any]:
    """`step(job)` by job, `workers` at a time. A job that fails or is late is logged and left out."""
    results = {}

    def attempt(job: Any) -> None:
        start = time.monotonic()
        try:
            results[job] = step(job)
            logging.info("%s: %s took %.0f s", job, doing, time.monotonic() - start)
        except TimeoutError:
            logging.error("%s: dropped after %.0f s of %s", job, time.monotonic() - start, doing)
        except Exception as error:
            logging.error("%s: %s failed. %s", job, doing, "".join(traceback.format_exception_only(error)))

    with concurrent.futures.ThreadPoolExecutor(workers) as threads:
        list(threads.map(attempt, jobs))
    return {job: results[job] for job in jobs if job in results}


def _write_references(reference: Callable[[Network], Arrays], jobs: Sequence[Job], folder: pathlib.Path) -> None:
    def write(model: str) -> None:
        np.savez(folder / "partial.npz", **reference(networks[model]))
        (folder / "partial.npz").rename(folder / f"{model}.npz")

    networks = {job.model: job.network for job in jobs if not (folder / f"{job.model}.npz").exists()}
    if missing := networks.keys() - survivors(write, list(networks), 1, "the reference").keys():
        raise RuntimeError(f"{', '.join(missing)} cannot be checked")


def read_reference(folder: pathlib.Path, model: str) -> Arrays | None:
    path = folder / f"{model}.npz"
    return dict(np.load(path)) if path.exists() else None


def race(
    contender: Callable[[Job], Contender],
    jobs: Sequence[Job],
    *,
    reference: Callable[[Network], Arrays],
    references: pathlib.Path,
    cache: pathlib.Path,
    workers: int,
    deadline: float,
    save: Callable[[list[Row]], None],
    profiled: Sequence[str] = (),
) -> list[Row]:
    """The rows, which `save` gets each time that there are more. What has not compiled by `deadline` is dropped.

    Meanwhile one process computes each network's `reference`, for `read_reference` to find in `references`.
    """
    waiting: dict[Job, Process] = {}

    def made(make: Callable[[], Any], frugal: bool) -> Process:
        if time.monotonic() > deadline:
            raise TimeoutError
        with contextlib.ExitStack() as on_failure:
            process = on_failure.enter_context(Process(cache, frugal))
            process.make(make, deadline)
            on_failure.pop_all()
        return process

    def prepare(job: Job | str) -> None:
        if isinstance(job, str):
            return made(functools.partial(_write_references, reference, jobs, references), frugal=True).kill()
        if not job.contender.startswith("torch"):  # One process autotunes and leaves; the next finds JAX's cache warm.
            made(functools.partial(contender, job), frugal=True).kill()
        waiting[job] = made(functools.partial(contender, job), frugal=False)

    def ask(method: str, jobs: Sequence[Job]) -> dict[Job, Any]:
        answers = survivors(lambda job: waiting[job].call(method), jobs, TOGETHER, method)
        _kill([waiting[job] for job in jobs if job not in answers])  # One that hangs on the card would slow the rest.
        return answers

    rows: dict[Job, list[Row]] = {}
    all_rows = lambda: [row for some in rows.values() for row in some]
    try:
        slowest_first = sorted(
            jobs, key=lambda job: (job.contender != "torch_compile", not job.contender.startswith("jconv"))
        )
        work = ["the references", *slowest_first]
        done = survivors(prepare, work, workers, "compiling")
        if time.monotonic() < deadline:  # A failure may have been for want of memory that the others have now freed.
            survivors(prepare, [job for job in work if job not in done], min(workers, TOGETHER), "compiling again")
        ready = [job for job in jobs if job in waiting]
        for group in (ready[i : i + TOGETHER] for i in range(0, len(ready), TOGETHER)):
            for job in ask("check", group):
                for method in ["time", "profile"] if job.contender in profiled else ["time"]:
                    if not (answer := ask(method, [job])):
                        break
                    rows |= answer
                    save(all_rows())
            _kill([waiting[job] for job in group])
    finally:
        _kill(list(waiting.values()))
    return all_rows()


def _kill(processes: Sequence[Process]) -> None:
    """Side by side, since the driver takes a while to clear up after each."""
    with concurrent.futures.ThreadPoolExecutor() as threads:
        list(threads.map(Process.kill, processes))
