"""Decides what to measure, has the profiler do it, and keeps the results."""

import concurrent.futures
import contextlib
import itertools
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from absl import logging

from jconv import promotion
from jconv.planning import candidates
from jconv.planning.candidates import Request
from jconv.planning.plans import Plan
from jconv.planning.tuning import cache, checks, profiler
from jconv.terminal import can_animate

# How many tilings of the heuristic's first and second algorithms are promising. `xla` always is.
_PROMISING = (4, 1)
_OUTSIDERS = 2  # How many tilings of the whole work, or of its parts, if the other is expected to win.

measuring = threading.Lock()  # Two threads that timed at once would time each other.

# Part of jit's cache key, so raising it makes jitted functions choose again.
_generation = jax.make_user_context(0)
_generations = itertools.count(1)


def tune(requests: Sequence[Request], *, reuse: bool) -> None:
    """In a distributed run every process calls it."""
    if jax.process_index() == 0:
        _measure(requests, reuse=reuse, transient=False)
    if jax.process_count() > 1:
        _share(requests)
    if requests:
        _generation.set_global(next(_generations))


def measure_on_a_miss(request: Request) -> None:
    """What the "profile" and "exhaustive" modes do before a convolution is lowered."""
    if request.options.tuning not in ("profile", "exhaustive") or not request.is_measurable:
        return
    if jax.process_count() == 1:
        _measure([request], reuse=True, transient=True)
    elif not any(cache.lookup(plan.problem, request.options) for plan in rivals(request)):
        message = "Processes that each measured could choose differently; call jconv.tune in all of them to measure."
        logging.log_first_n(logging.WARNING, message, 1)


def rivals(request: Request, expected: bool = True) -> list[Plan]:
    """What the tuning mode measures: plans for the work and for its parts, fewer unless they are `expected` to win."""
    is_whole, found = candidates.guess(request).is_whole, []
    for rank, plans in enumerate(candidates.by_algorithm(request)):
        traits = plans[0].kernels[0].traits
        promising = _PROMISING[rank] if rank < len(_PROMISING) else int(traits.is_xlas_own)
        if traits.opaque and checks.applies(request.problem):
            promising = _PROMISING[0]  # The heuristic is wary of a kernel that never ran on the card.
        promising = promising if expected and is_whole else min(promising, _OUTSIDERS)
        found += plans if request.options.tuning == "exhaustive" else plans[:promising]
    if found and request.problem.work.is_fused:
        found += candidates.unfused(request)
        if is_whole:  # The passes are timed with their steps, and not again without.
            return found
    return [*(plan for part in request.parts for plan in rivals(part, expected and not is_whole)), *found]


def _measure(requests: Sequence[Request], *, reuse: bool, transient: bool) -> None:
    options_for = {profiler.Job(tuple(rivals(request))): request.options for request in requests}

    def missing() -> list[profiler.Job]:
        return [
            job
            for job, options in options_for.items()
            if not reuse or any(plan.label not in cache.read(plan.problem, options) for plan in job.plans)
        ]

    def store(job: profiler.Job, results: profiler.Results, are_rough: bool) -> None:
        for problem in dict.fromkeys(plan.problem for plan in results):
            timings = {plan.label: result for plan, result in results.items() if plan.problem == problem}
            cache.write(problem, options_for[job], timings, are_rough=are_rough)
        for plan, result in results.items():
            if isinstance(result, str):
                logging.warning("Tuning skips %s for %s: %s", plan.label, plan.problem.spec, result)
        times = ", ".join(f"{plan.name} {us:.1f}" for plan, us in results.items() if isinstance(us, float))
        logging.info("Times in µs for %s: %s", job.problem.work, times)

    if not missing():
        return
    with measuring:
        if jobs := missing():  # Another thread may have measured them meanwhile.
            with _progress(profiler.steps(jobs), transient) as advance:
                on_a_fresh_thread(lambda advance: profiler.measure(jobs, advance, store), advance)


def on_a_fresh_thread(work: Callable[[Callable[[str], None]], Any], advance: Callable[[str], None]) -> Any:
    """The caller may be tracing, lowering or under a mesh, and a new thread is none of these.

    Ctrl-C reaches only the caller, so the work is stopped at its next step.
    """
    abandoned, x64 = threading.Event(), jax.config.jax_enable_x64

    def advance_or_stop(phase: str) -> None:
        if abandoned.is_set():
            raise KeyboardInterrupt
        advance(phase)

    def in_context() -> Any:
        with jax.enable_x64(x64), promotion.standard():
            return work(advance_or_stop)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(in_context).result()
        finally:
            abandoned.set()


@contextlib.contextmanager
def _progress(steps: int, transient: bool) -> Iterator[Callable[[str], None]]:
    from rich import console, progress

    stderr = console.Console(stderr=True)
    hidden = (transient or stderr.is_jupyter) and not can_animate(stderr)
    bar = progress.Progress(console=stderr, disable=hidden, transient=transient, redirect_stdout=False)
    with bar:
        task = bar.add_task("jconv: tuning", total=steps)
        yield lambda phase: bar.update(task, advance=1, description=f"jconv: {phase} candidates")


def _share(requests: Sequence[Request]) -> None:
    """Gives every process the first one's measurements."""
    from jax.experimental.multihost_utils import broadcast_one_to_all

    entries = {plan.problem: request.options for request in requests for plan in rivals(request)}
    timings = [cache.encode(cache.read(problem, options)) for problem, options in entries.items()]
    message = np.frombuffer(json.dumps(timings).encode(), np.uint8)

    def exchange() -> bytes:
        length = int(broadcast_one_to_all(np.int32(message.size)))
        return np.asarray(broadcast_one_to_all(np.resize(message, length)), np.uint8).tobytes()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:  # Outside the caller's mesh.
        received = json.loads(pool.submit(exchange).result())
    for problem, records in zip(entries, received, strict=True):
        cache.agree(problem, cache.decode(records))
