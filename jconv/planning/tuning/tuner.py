"""Decides what to measure, has the profiler do it, and keeps the results."""

import concurrent.futures
import contextlib
import itertools
import json
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import numpy as np
from absl import logging

from jconv import promotion
from jconv.planning import candidates, fused
from jconv.planning.candidates import Candidate, Request
from jconv.planning.tuning import cache, profiler
from jconv.terminal import can_animate

# How many tilings of the heuristic's first and second algorithms are promising. `xla` always is.
_PROMISING = (4, 1)
_OUTSIDERS = 2  # How many tilings of one kernel for both gradients, or of each alone, if the other is expected to win.

_measuring = threading.Lock()  # Two threads that timed at once would time each other.

# Part of jit's cache key, so raising it makes jitted functions choose again.
_generation = jax.make_user_context(0)
_generations = itertools.count(1)


def tune(layers: Sequence[Sequence[Request]], *, reuse: bool) -> None:
    """Measures each layer's requests, as `planner.decide` takes them. In a distributed run every process calls it."""
    if jax.process_count() == 1:
        _measure(layers, reuse=reuse, transient=False)
    else:
        if jax.process_index() == 0:
            _measure(layers, reuse=reuse, transient=False)
        _share(layers)
    if layers:
        _generation.set_global(next(_generations))


def measure_on_a_miss(requests: Sequence[Request]) -> None:
    """What the "profile" and "exhaustive" modes do before a convolution is lowered."""
    if requests[0].options.tuning not in ("profile", "exhaustive") or not requests[0].is_measurable:
        return
    if jax.process_count() == 1:
        _measure([requests], reuse=True, transient=True)
    elif not cache.lookup([request.problem for request in requests], requests[0].options):
        message = "Processes that each measured could choose differently; call jconv.tune in all of them to measure."
        logging.log_first_n(logging.WARNING, message, 1)


def rivals(requests: Sequence[Request]) -> list[Candidate]:
    """What the tuning mode measures for a layer."""
    exhaustive = requests[0].options.tuning == "exhaustive"
    if fused.is_fused(requests):
        return fused.tilings(requests)[: None if exhaustive else _PROMISING[0]]
    lists: list[Iterable[list[Candidate]]] = [candidates.by_algorithm(request) for request in requests]
    together = len(requests) == 2 and candidates.joint_guess(*requests) is not None
    if len(requests) == 2:
        lists.append(candidates.joint_by_algorithm(*requests))
    found = []
    for rank, tilings in itertools.chain(*map(enumerate, lists)):
        promising = _PROMISING[rank] if rank < len(_PROMISING) else int(tilings[0].algorithm == "xla")
        if tilings[0].is_joint != together:
            promising = min(promising, _OUTSIDERS)
        found += tilings if exhaustive else tilings[:promising]
    return found


def _measure(layers: Sequence[Sequence[Request]], *, reuse: bool, transient: bool) -> None:
    options_for = {profiler.Job(tuple(rivals(requests))): requests[0].options for requests in layers}
    x64 = jax.config.jax_enable_x64

    def missing() -> list[profiler.Job]:
        return [
            job
            for job, options in options_for.items()
            if not reuse or any(c.label not in cache.read(c.problems, options) for c in job.candidates)
        ]

    def store(job: profiler.Job, results: profiler.Results) -> None:
        for problems in dict.fromkeys(candidate.problems for candidate in results):
            timings = {c.label: result for c, result in results.items() if c.problems == problems}
            cache.write(problems, options_for[job], timings)
        for candidate, result in results.items():
            if isinstance(result, str):
                logging.warning("Tuning skips %s for %s: %s", candidate.label, candidate.problems[0].spec, result)
        times = ", ".join(f"{c.algorithm} {t:.1f}" for c, t in results.items() if isinstance(t, float))
        logging.info("Times in µs for the %s pass of %s: %s", job.problem.pass_name, job.problem.spec, times)

    def work(advance: Callable[[str], None]) -> None:
        with jax.enable_x64(x64), promotion.standard():
            profiler.measure(jobs, advance, store)

    if not missing():
        return
    with _measuring:
        if jobs := missing():  # Another thread may have measured them meanwhile.
            with _progress(profiler.steps(jobs), transient) as advance:
                _on_a_fresh_thread(work, advance)


def _on_a_fresh_thread(work: Callable[[Callable[[str], None]], None], advance: Callable[[str], None]) -> None:
    """The caller may be tracing, lowering or under a mesh, and a new thread is none of these.

    Ctrl-C reaches only the caller, so the work is stopped at its next step.
    """
    abandoned = threading.Event()

    def advance_or_stop(phase: str) -> None:
        if abandoned.is_set():
            raise KeyboardInterrupt
        advance(phase)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(work, advance_or_stop).result()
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


def _share(layers: Sequence[Sequence[Request]]) -> None:
    """Gives every process the first one's measurements."""
    from jax.experimental.multihost_utils import broadcast_one_to_all

    entries = {}
    for requests in layers:
        problems = tuple(request.problem for request in requests)
        entries.update(dict.fromkeys([*((problem,) for problem in problems), problems], requests[0].options))
    timings = [cache.encode(cache.read(problems, options)) for problems, options in entries.items()]
    message = np.frombuffer(json.dumps(timings).encode(), np.uint8)

    def exchange() -> bytes:
        length = int(broadcast_one_to_all(np.int32(message.size)))
        return np.asarray(broadcast_one_to_all(np.resize(message, length)), np.uint8).tobytes()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:  # Outside the caller's mesh.
        received = json.loads(pool.submit(exchange).result())
    for problems, records in zip(entries, received, strict=True):
        cache.agree(problems, cache.decode(records))
