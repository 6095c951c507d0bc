"""Compiles plans, checks their results against XLA's, and times them."""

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

from jconv.algorithms import Device, Problem
from jconv.errors import gist
from jconv.planning.plans import Plan
from jconv.planning.tuning import stopwatch

Results = dict[Plan, float | str]
"""For each plan its time in microseconds, or how it failed."""

_OUT_OF_MEMORY = "it ran out of memory"
_ROUNDS = 3
_ROUND_SECONDS = 0.02
_MOST_CALLS = 32
_COLD_BYTES = 200 * 2**20  # Calls take turns over this much data, four times an H100's cache, as layers would.
_HOPELESS = 10  # A plan this many times slower than the best, and longer than a round, is not timed again.


@dataclasses.dataclass(frozen=True)
class Job:
    """Rivals for the passes of one layer. They are timed in turns, on the same operands."""

    plans: tuple[Plan, ...]

    @property
    def problem(self) -> Problem:
        """The fullest of their problems. All have one spec and one device."""
        return self.plans[-1].problem

    @property
    def references(self) -> list[Plan]:
        return list(dict.fromkeys(Plan.reference(plan.problem) for plan in self.plans))


def measure(jobs: Sequence[Job], advance: Callable[[str], None], report: Callable[[Job, Results, bool], None]) -> None:
    """Calls `advance(phase)` for each of `steps(jobs)`, and `report(job, results, are_rough)` as each job ends.

    It must run on a thread that is not tracing. Everything is compiled before anything is timed, because XLA runs
    kernels of its own as it compiles.
    """
    start = time.perf_counter()
    compiled = _compile_all(jobs, functools.partial(advance, "compiling"))
    logging.info("Tuning compiled %d programs in %.0f s.", len(compiled), time.perf_counter() - start)
    for job in jobs:
        clock = stopwatch.for_platform(job.problem.device.platform)
        try:
            results = _compete(job, compiled, clock, functools.partial(advance, "timing"))
        except (jax.errors.JaxRuntimeError, MemoryError) as error:
            logging.warning("Cannot tune %s, as XLA's result cannot be had: %s", job.problem.spec, gist(error))
            results = {}
        report(job, results, clock is stopwatch.rough_time)


def check(plan: Plan, advance: Callable[[str], None]) -> tuple[str | None, bool]:
    """How a plan fails, if it does, and whether that would be so another time. It too needs a thread of its own."""
    job, reference = Job((plan,)), Plan.reference(plan.problem)
    compiled = _compile_all([job], functools.partial(advance, "compiling"))
    try:
        (arrays,) = _operands(job, most_copies=1)
        operands = [arrays[name] for name in plan.problem.work.operands]
        wanted = {reference: jax.block_until_ready(compiled[reference].result()(*operands))}
    except Exception as error:
        return f"it cannot be checked, as xla's result cannot be had: {gist(error)}", False
    try:
        return _check(plan, compiled[plan].result()(*operands), wanted), True
    except Exception as error:
        failure = _failure(error, compiling=compiled[plan].exception() is not None)
        return failure, failure != _OUT_OF_MEMORY


def steps(jobs: Sequence[Job]) -> int:
    """A step to lower a plan, one to compile it, and one to run it."""
    return 2 * len(_to_compile(jobs)) + sum(len(job.plans) for job in jobs)


def _to_compile(jobs: Sequence[Job]) -> list[Plan]:
    # References first: cuDNN is slow to compile, and meanwhile the kernels are lowered.
    references = [reference for job in jobs for reference in job.references]
    return list(dict.fromkeys([*references, *(plan for job in jobs for plan in job.plans)]))


def _compile_all(jobs: Sequence[Job], advance: Callable[[], None]) -> dict[Plan, concurrent.futures.Future[Any]]:
    """Lowering is Python, so one thread does it. Compiling releases the interpreter's lock, so a pool does that."""
    compiled: dict[Plan, concurrent.futures.Future[Any]] = {}
    timed = {plan for job in jobs for plan in job.plans}
    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        for plan in _to_compile(jobs):
            # XLA would try each of cuDNN's depthwise kernels, though only the result of a mere reference matters.
            settings = {"xla_gpu_autotune_level": 0} if plan.problem.work.is_fused and plan not in timed else None
            try:
                lowered = _lower(plan.run, _operand_types(plan.problem).values(), plan.problem)
                compiled[plan] = pool.submit(lowered.compile, settings)
                for out in lowered.out_info if plan == Plan.reference(plan.problem) else ():  # Ahead of `_check`.
                    pool.submit(_lower(_largest_error, [out, out], plan.problem).compile)
            except Exception as error:  # Whatever stops one plan must not stop the others.
                compiled[plan] = concurrent.futures.Future()
                compiled[plan].set_exception(error)
            advance()
        for _ in concurrent.futures.as_completed(compiled.values()):
            advance()
    return compiled


def _lower(f: Callable[..., Any], operands: Iterable[Any], problem: Problem) -> Any:
    sharding = jax.sharding.make_single_device_sharding(device := _device(problem))
    with jax.default_device(None if device == jax.local_devices()[0] else device):  # Mosaic lowers for that one.
        return jax.jit(f).lower(*(jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding) for a in operands))


def _compete(job: Job, compiled: Mapping[Plan, Any], clock: stopwatch.Clock, advance: Callable[[], None]) -> Results:
    copies = _operands(job)

    def run(plan: Plan, copy: int = 0) -> list[jax.Array]:
        return compiled[plan].result()(*(copies[copy % len(copies)][name] for name in plan.problem.work.operands))

    wanted = {reference: jax.block_until_ready(run(reference)) for reference in job.references}
    results: Results = {}
    calls: dict[Plan, int] = {}
    for plan in job.plans:
        try:
            if (failure := _check(plan, run(plan), wanted)) is not None:
                results[plan] = failure
                continue
            start = time.perf_counter()
            jax.block_until_ready(run(plan))
            calls[plan] = min(math.ceil(_ROUND_SECONDS / (time.perf_counter() - start)), _MOST_CALLS)
        except Exception as error:
            results[plan] = _failure(error, compiling=compiled[plan].exception() is not None)
        finally:
            advance()
    wanted.clear()

    times = dict.fromkeys(calls, math.inf)
    for _ in range(_ROUNDS):
        for plan in [c for c in times if not math.inf > times[c] > _hopeless_us(times)]:
            try:
                time_us = clock(functools.partial(run, plan), calls[plan], len(copies))
                times[plan] = min(times[plan], time_us)
            except jax.errors.JaxRuntimeError as error:
                results[plan] = _failure(error, compiling=False)
                del times[plan]
    return results | {plan: max(round(time_us, 2), 0.01) for plan, time_us in times.items()}


def _hopeless_us(times: Mapping[Plan, float]) -> float:
    """One hiccup can make a quick plan look hopeless, and it costs little to give it another round."""
    return max(_HOPELESS * min(times.values()), 1e6 * _ROUND_SECONDS)


def _operand_types(problem: Problem) -> dict[str, jax.ShapeDtypeStruct]:
    work = problem.work
    return {name: jax.ShapeDtypeStruct(work.shape(name), work.dtype(name)) for name in work.operands}


def _operands(job: Job, most_copies: int = _MOST_CALLS) -> list[dict[str, jax.Array]]:
    """Equal sets of seeded operands, by name."""
    spec, device, rng, arrays = job.problem.spec, _device(job.problem), np.random.default_rng(0), {}
    types = {name: aval for plan in job.plans for name, aval in _operand_types(plan.problem).items()}
    for name, operand in types.items():
        # A prime period keeps rows, channels and images distinct, and is far cheaper than drawing every element.
        count = min(operand.size, 100_003)
        if spec.is_integer and name.endswith("scale"):  # Positive, and such that few results saturate.
            values: np.ndarray = rng.uniform(1, 2, count) / (16 if name == "scale" else 1)
        elif spec.is_integer:
            bounds = jnp.iinfo(spec.compute_dtype)
            values = rng.integers(max(bounds.min, -7), 7, count, endpoint=True)
        else:
            values = rng.standard_normal(count) / 8  # Small enough that the longest sums stay within half's range.
        if job.problem.work.fused_steps:  # Products of short numbers are exact: none is rounded across a ReLU's kink.
            values = values.astype(np.float16)
        arrays[name] = np.resize(values.astype(operand.dtype), operand.shape)
    touched = (math.prod(spec.x_shape) + math.prod(spec.y_shape)) * spec.compute_dtype.itemsize
    count = 1 if device.platform == "cpu" else min(math.ceil(_COLD_BYTES / touched), most_copies)
    return [jax.device_put(arrays, device) for _ in range(count)]


def _check(plan: Plan, results: list[jax.Array], wanted: Mapping[Plan, list[jax.Array]]) -> str | None:
    for got, want in zip(results, wanted[Plan.reference(plan.problem)], strict=True):
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return f"its result is {got.dtype}{list(got.shape)}, and xla's {want.dtype}{list(want.shape)}"
        worst, largest = map(float, jax.jit(_largest_error)(got, want))
        if not worst <= _tolerance(plan.problem, want.dtype) * largest:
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
    return Device.local(problem.device.platform)[problem.device]


def _failure(error: Exception, *, compiling: bool) -> str:
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
        return _OUT_OF_MEMORY
    return f"it failed to {'compile' if compiling else 'run'}: {gist(error)}"
