"""Kernel times on a cold cache, and a way to compile on many cores while timing on one."""

import itertools
import multiprocessing
import os
import statistics
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jconv.planning.tuning import stopwatch

T = TypeVar("T")

COLD_BYTES = 200e6  # Four times an H100's cache.
_MOST_COPIES = 64


class Timing(NamedTuple):
    us: float
    kernels: dict[str, float]  # Microseconds per call, by name.


def copies_needed(bytes_per_call: int) -> int:
    """How many sets of inputs to take in turn, so that none is still in the cache when it is used again."""
    return min(int(COLD_BYTES // max(bytes_per_call, 1)) + 1, _MOST_COPIES)


def kernel_time(f: Callable[..., Any], inputs: Sequence[Sequence[Any]], calls: int = 7) -> Timing:
    """The median over calls of the summed times of all the GPU kernels that `f` launches, JAX's or PyTorch's.

    Calls take the sets of `inputs` in turn. A PyTorch `f` must synchronise before it returns.
    """
    calls = max(calls, len(inputs))
    launches = stopwatch.launches(lambda i: f(*inputs[i % len(inputs)]), calls, kept=len(inputs) + 2)
    per_call = len(launches) // calls
    totals = [sum(us for _, us in launches[i * per_call : (i + 1) * per_call]) for i in range(calls)]
    kernels: dict[str, float] = {}
    for name, us in launches:
        kernels[name] = kernels.get(name, 0) + us / calls
    return Timing(statistics.median(totals), kernels)


def copy_bytes_per_us() -> float:
    """The card's speed at copying a large array, counting bytes read and bytes written."""
    array = jax.random.normal(jax.random.key(0), (2**28,), jnp.float16)
    return 2 * array.nbytes / kernel_time(jax.jit(jnp.negative), [(array,)]).us


def prepare_together_then_time(
    prepare: Callable[[T], Callable[[], Any]], jobs: Sequence[T], workers: int, profiled: bool = True
) -> list[Any]:
    """Runs `prepare(job)()` for each job: every `prepare` first, in parallel, then each second call on an idle card.

    A job that raises gives None, and prints why. Jobs that read a clock pass `profiled=False`: once started, the
    profiler stays attached to every launch.
    """
    workers = min(workers, len(jobs))
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(workers, context) as pool:
        queue, shared = manager.Queue(), (manager.Barrier(workers), manager.Lock())
        for numbered in [*enumerate(jobs), *[None] * workers]:
            queue.put(numbered)
        futures = [pool.submit(_work, prepare, profiled, queue, *shared) for _ in range(workers)]
        results = dict(itertools.chain.from_iterable(future.result() for future in futures))
    return [results.get(number) for number in range(len(jobs))]


def _work(prepare: Callable[[Any], Any], profiled: bool, queue: Any, prepared: Any, card: Any) -> list[tuple[int, Any]]:
    def survivors(step: Callable[[Any], Any], numbered: Any) -> Iterator[tuple[int, Any]]:
        for number, item in numbered:
            try:
                yield number, step(item)
            except Exception:
                traceback.print_exc(limit=-3)

    ready = list(survivors(prepare, iter(queue.get, None)))
    if profiled and jax.default_backend() == "gpu":  # Starting the profiler is slow, and need not wait for the card.
        kernel_time(jax.jit(jnp.negative), [(jnp.ones(8),)], calls=1)
    prepared.wait()
    with card:
        return list(survivors(lambda measure: measure(), ready))
