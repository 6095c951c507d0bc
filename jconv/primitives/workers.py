"""Other processes, for work that is all Python. They see no card, and end when their jobs are done."""

import concurrent.futures
import contextlib
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import loky

from jconv import errors, store

Job = TypeVar("Job", bound=Hashable)

_MOST = 12  # More would only wait for the thread that plans their jobs.
_LEAST = 3  # With fewer spare cores, the compiler would lose what they gain.
_LEAST_JOBS = 8  # A worker takes as long to start as over three.
_ORPHANED_S = 60  # One that is idle for so long has lost its parent.
_NO_CARD = {"JAX_PLATFORMS": "cpu", "JAX_PLATFORM_NAME": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}


def start(do: Callable[[Job], Any], jobs: Iterator[Job]) -> dict[Job, concurrent.futures.Future[Any]]:
    """Hands out each job as it comes. With few jobs or few cores, or if no process can start, it hands out none."""
    count = min(loky.cpu_count() - 1, _MOST)
    if count < _LEAST or len(first := list(itertools.islice(jobs, _LEAST_JOBS))) < _LEAST_JOBS:
        return {}
    try:
        pool = loky.ProcessPoolExecutor(count, timeout=_ORPHANED_S, env=_NO_CARD)
        futures = {job: pool.submit(do, job) for job in first}
    except (OSError, AssertionError, loky.BrokenProcessPool) as error:  # A daemon asserts that it has no children.
        _warn(error)
        return {}
    try:
        with contextlib.suppress(loky.BrokenProcessPool):  # `result` will say so.
            futures.update((job, pool.submit(do, job)) for job in jobs)
    finally:
        threading.Thread(target=pool.shutdown, name="jconv_workers").start()
    return futures


def result(future: concurrent.futures.Future[Any] | None) -> Any:
    """None for a job that was not handed out, or that failed. The caller then does it, and meets any error itself."""
    if future is None:
        return None
    if isinstance(error := future.exception(), loky.BrokenProcessPool):
        _warn(error)
    return None if error else future.result()


def _warn(error: Exception) -> None:
    store.warn_once(f"Cannot lower kernels in other processes ({errors.gist(error)}), so this start will be slower.")
