"""Compiles candidates, checks their results against XLA's, and times them."""

import concurrent.futures
import dataclasses
import functools
import math
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import logging
from jax import lax

from jconv.algorithms import Problem
from jconv.planning.candidates import Candidate
from jconv.planning.tuning import stopwatch

Results = dict[Candidate, float | str]
"""For each candidate its time in microseconds, or how it failed."""

_ROUNDS = 3
_ROUND_SECONDS = 0.02
_MOST_CALLS = 32
_COLD_BYTES = 200 * 2**20  # Calls take turns over this much data, four times an H100's cache, as layers would.
_HOPELESS = 10  # A candidate this many times slower than the best, and longer than a round, is not timed again.


@dataclasses.dataclass(frozen=True)
class Job:
    """Rivals for the passes of one layer. They are timed in turns, on the same operands."""

    candidates: tuple[Candidate, ...]

    @property
    def problem(self) -> Problem:
        """Any of them: all have one spec and one device."""
        return self.candidates[0].problems[0]

    @property
    def references(self) -> list[Candidate]:
        return list(dict.fromkeys(reference for candidate in self.candidates for reference in candidate.references))


def measure(jobs: Sequence[Job], advance: Callable[[str], None], report: Callable[[Job, Results], None]) -> None:
    """Calls `advance(phase)` for each of `steps(jobs)`, and `report` as each job ends.

    It must run on a thread that is not tracing. Everything is compiled before anything is timed, because XLA runs
    kernels of its own as it compiles.
    """
    start = time.perf_counter()
    compiled = _compile_all(jobs, functools.partial(advance, "compiling"))
    logging.info("Tuning compiled %d programs in %.0f s.", len(compiled), time.perf_counter() - start)
    for job in jobs:
        try:
            results = _compete(job, compiled, functools.partial(advance, "timing"))
        except (jax.errors.JaxRuntimeError, MemoryError) as error:
            logging.warning("Cannot tune %s, as XLA's result cannot be had: %s", job.problem.spec, _gist(error))
            results = {}
        report(job, results)


def steps(jobs: Sequence[Job]) -> int:
    """A step to lower a candidate, one to compile it, and one to run it."""
    return 2 * len(_to_compile(jobs)) + sum(len(job.candidates) for job in jobs)


def _to_compile(jobs: Sequence[Job]) -> list[Candidate]:
    # References first: cuDNN is slow to compile, and meanwhile the kernels are lowered.
    references = [reference for job in jobs for reference in job.references]
    return list(dict.fromkeys([*references, *(candidate for job in jobs for candidate in job.candidates)]))


def _compile_all(jobs: Sequence[Job], advance: Callable[[], None]) -> dict[Candidate, concurrent.futures.Future[Any]]:
    """Lowering is Python, so one thread does it. Compiling releases the interpreter's lock, so a pool does that."""
    compiled: dict[Candidate, concurrent.futures.Future[Any]] = {}
    timed = {candidate for job in jobs for candidate in job.candidates}
    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        for candidate in _to_compile(jobs):
            # XLA would try each of cuDNN's depthwise kernels, though only the result of a mere reference matters.
            settings = {"xla_gpu_autotune_level": 0} if candidate.fusion and candidate not in timed else None
            try:
                lowered = _lower(candidate.run, candidate.operands.values(), candidate.problems[0])
                compiled[candidate] = pool.submit(lowered.compile, settings)
                for out in lowered.out_info if candidate in candidate.references else ():  # Ahead of `_check`.
                    pool.submit(_lower(_largest_error, [out, out], candidate.problems[0]).compile)
            except Exception as error:  # Whatever stops one candidate must not stop the others.
                compiled[candidate] = concurrent.futures.Future()
                compiled[candidate].set_exception(error)
            advance()
        for _ in concurrent.futures.as_completed(compiled.values()):
            advance()
    return compiled


def _lower(f: Callable[..., Any], operands: Iterable[Any], problem: Problem) -> Any:
    sharding = jax.sharding.make_single_device_sharding(_device(problem))
    return jax.jit(f).lower(*(jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding) for a in operands))


def _compete(job: Job, compiled: Mapping[Candidate, Any], advance: Callable[[], None]) -> Results:
    copies = _operands(job)

    def run(candidate: Candidate, copy: int = 0) -> list[jax.Array]:
        return compiled[candidate].result()(*(copies[copy % len(copies)][name] for name in candidate.operands))

    wanted = {reference: jax.block_until_ready(run(reference)) for reference in job.references}
    results: Results = {}
    calls: dict[Candidate, int] = {}
    for candidate in job.candidates:
        try:
            if (failure := _check(candidate, run(candidate), wanted)) is not None:
                results[candidate] = failure
                continue
            start = time.perf_counter()
            jax.block_until_ready(run(candidate))
            calls[candidate] = min(math.ceil(_ROUND_SECONDS / (time.perf_counter() - start)), _MOST_CALLS)
        except Exception as error:
            results[candidate] = _failure(error, compiling=compiled[candidate].exception() is not None)
        finally:
            advance()
    wanted.clear()

    clock, times = stopwatch.for_platform(job.problem.device.platform), dict.fromkeys(calls, math.inf)
    for _ in range(_ROUNDS):
        for candidate in [c for c in times if not math.inf > times[c] > _hopeless_us(times)]:
            try:
                time_us = clock(functools.partial(run, candidate), calls[candidate], len(copies))
                times[candidate] = min(times[candidate], time_us)
            except jax.errors.JaxRuntimeError as error:
                results[candidate] = _failure(error, compiling=False)
                del times[candidate]
    return results | {candidate: max(round(time_us, 2), 0.01) for candidate, time_us in times.items()}


def _hopeless_us(times: Mapping[Candidate, float]) -> float:
    """One hiccup can make a quick candidate look hopeless, and it costs little to give it another round."""
    return max(_HOPELESS * min(times.values()), 1e6 * _ROUND_SECONDS)


def _operands(job: Job) -> list[dict[str, jax.Array]]:
    """Equal sets of seeded operands, by name."""
    spec, device, rng, arrays = job.problem.spec, _device(job.problem), np.random.default_rng(0), {}
    for name, operand in {name: a for candidate in job.candidates for name, a in candidate.operands.items()}.items():
        # A prime period keeps rows, channels and images distinct, and is far cheaper than drawing every element.
        count = min(operand.size, 100_003)
        if spec.is_integer:
            bounds = jnp.iinfo(spec.compute_dtype)
            values = rng.integers(max(bounds.min, -7), 7, count, endpoint=True)
        else:
            values = rng.standard_normal(count) / 8  # Small enough that the longest sums stay within half's range.
        if job.candidates[0].fusion:  # Products of short numbers are exact, so none is rounded across a ReLU's kink.
            values = values.astype(np.float16)
        arrays[name] = np.resize(values.astype(operand.dtype), operand.shape)
    touched = (math.prod(spec.x_shape) + math.prod(spec.y_shape)) * spec.compute_dtype.itemsize
    count = 1 if device.platform == "cpu" else min(math.ceil(_COLD_BYTES / touched), _MOST_CALLS)
    return [jax.device_put(arrays, device) for _ in range(count)]


def _check(candidate: Candidate, results: list[jax.Array], wanted: Mapping[Candidate, list[jax.Array]]) -> str | None:
    wants = [want for reference in candidate.references for want in wanted[reference]]
    for got, want in zip(results, wants, strict=True):
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return f"its result is {got.dtype}{list(got.shape)}, and xla's {want.dtype}{list(want.shape)}"
        worst, largest = map(float, jax.jit(_largest_error)(got, want))
        if not worst <= _tolerance(candidate.problems[0], want.dtype) * largest:
            return f"its result differs from xla's by {worst:.3g}, where the largest value is {largest:.3g}"
    return None


def _largest_error(got: jax.Array, want: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The largest error, and not a norm, in which one wrong edge would be lost."""
    if jnp.issubdtype(want.dtype, jnp.floating):
        got, want = (array.astype(jnp.promote_types(want.dtype, jnp.float32)) for array in (got, want))
    errors = jnp.abs((got - want).astype(float))
    return jnp.where(jnp.isnan(errors), jnp.inf, errors).max(), jnp.abs(want).max()


def _tolerance(problem: Problem, out_dtype: np.dtype) -> float:
    """As a share of the largest value: a few roundings to the coarsest dtype on the way."""
    spec = problem.spec
    if spec.is_integer:
        return 0.0
    step = max(float(jnp.finfo(dtype).eps) for dtype in (spec.compute_dtype, out_dtype))
    if spec.compute_dtype == np.float32 and spec.precision != lax.Precision.HIGHEST:
        step = max(step, {"cpu": 0, "tpu": 2**-7}.get(problem.device.platform, 2**-10))  # bfloat16, or TF32.
    long_sums = 1e-9 if spec.sum_dtype == np.float64 else 1e-3
    return max((16 if problem.half_sums else 4) * step, long_sums)


def _device(problem: Problem) -> Any:
    return jax.local_devices(backend=problem.device.platform)[0]


def _failure(error: Exception, *, compiling: bool) -> str:
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
        return "it ran out of memory"
    return f"it failed to {'compile' if compiling else 'run'}: {_gist(error)}"


def _gist(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"
