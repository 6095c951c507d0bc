"""Measuring the algorithms for every convolution of a function."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from jconv import tables
from jconv.ir import source, tracing
from jconv.planning import candidates, options, planner
from jconv.planning.candidates import Request
from jconv.planning.plans import Plan
from jconv.planning.tuning import cache, tuner
from jconv.reports import sites


@dataclasses.dataclass(frozen=True)
class Trial:
    """One algorithm with one tiling. It has either a `time_us` or a `failure`."""

    op: str
    algorithm: str
    config: Hashable
    time_us: float | None
    failure: str | None


@dataclasses.dataclass(frozen=True)
class Tuned:
    """One row of `tune`.

    Attributes:
      op: "forward", "input_grad", "filter_grad", or "both_grads" for two that may share a kernel.
      source: `file:line` of the first such convolution in the user's code.
      layer: its shapes and dtype, in a few words.
      algorithm: the winner; for two gradients that go different ways, as in "xla+shifts".
      time_us: the winner's time, or None if nothing could be measured.
      heuristic_time_us: that of the choice without tuning.
      trials: all that was measured.
      fused: the steps that were timed with it, as in `explain`.
    """

    op: str
    source: str
    layer: str
    algorithm: str
    time_us: float | None
    heuristic_time_us: float | None
    trials: tuple[Trial, ...]
    fused: tuple[str, ...] = ()


class Timings(tables.Rows[Tuned]):
    """A sequence of `Tuned` that prints as a table."""

    header = ("op", "layer", "algorithm", "µs", "untuned", "source")
    summary = ("op", "algorithm")

    def cells(self, row: Tuned) -> Sequence[str]:
        times = ("-" if time_us is None else f"{time_us:.1f}" for time_us in (row.time_us, row.heuristic_time_us))
        algorithm = f"{row.algorithm}, fused" if row.fused else row.algorithm
        return row.op, row.layer, algorithm, *times, source.shorten(row.source)

    def notes(self) -> Sequence[str]:
        failures = [f"Skipped {t.algorithm}: {t.failure}" for row in self for t in row.trials if t.failure]
        return list(dict.fromkeys(failures))[: tables.MOST_ROWS] if self else ["No convolutions to tune."]


@tracing.takes_no_keywords_for_f
def tune(f: Callable[..., Any], *args: Any, reuse: bool = False) -> Timings:
    """Measures algorithms and tile sizes for each convolution of `f(*args)`, and stores the results in the cache.

    Jitted functions use the winners from their next call on. `f` itself never runs: candidates run on random operands,
    and one whose result differs from XLA's cannot win. The promising ones are measured, or all of them under
    `options(tuning="exhaustive")`. In a distributed run every process must call this, with the same `f`.

    Args:
      f: any function that JAX can trace. Pass `jax.grad(f)`, or the training step, to tune the backward passes too.
        Its lax convolutions are tuned as `accelerate` would run them.
      *args: pytrees of arrays or `jax.ShapeDtypeStruct`s. Other leaves are passed as they are.
      reuse: measure only what the cache does not hold yet.

    Returns:
      A row for each distinct convolution, with `.op`, `.source`, `.algorithm`, `.time_us`, `.heuristic_time_us`,
      `.trials` and `.fused`. They print as a table.

    Examples:
      >>> import tempfile
      >>> with tempfile.TemporaryDirectory() as folder, jconv.options(cache_dir=folder):
      ...     (row,) = jconv.tune(jconv.conv, jnp.ones((1, 8, 4)), jnp.ones((3, 4, 4)))
      >>> row.time_us <= row.heuristic_time_us
      True
    """
    sources: dict[Request, str] = {}
    for site in sites.of_call(f, args)[1]:
        if site.request and site.request.problem.device.is_absent_target:
            raise ValueError(
                f"tune measures the card that it runs on, which is not the target {site.request.options.target!r}; "
                "call it on that card, or under options(target=None)"
            )
        if site.used and site.request and site.request.is_measurable:
            sources.setdefault(site.request, site.op.source)
    if any(o.tuning == "heuristic" for o in (options.current(), *(request.options for request in sources))):
        raise ValueError(
            "tune stores measurements, which options(tuning='heuristic') never reads or writes; "
            "call it under another tuning mode"
        )
    tuner.tune(list(sources), reuse=reuse)
    return Timings(itertools.starmap(_row, sources.items()))


def _row(request: Request, source: str) -> Tuned:
    results = {plan: cache.lookup(plan.problem, request.options).get(plan.label) for plan in tuner.rivals(request)}
    trials = [
        Trial(_op(plan), plan.name, plan.kernels[0].config if plan.is_whole else None, *_outcome(result))
        for plan, result in results.items()
        if result is not None
    ]

    def time_us(plan: Plan) -> float | None:
        alone = [results.get(Plan(kernel.problem, (kernel,))) for kernel in plan.kernels]
        times: list[Any] = [results[plan]] if plan in results else alone
        return sum(times) if all(isinstance(time, float) for time in times) else None

    winner, work = planner.decide(request).plan, request.problem.work
    return Tuned(
        op=_op(winner),
        source=source,
        layer=work.spec.brief,
        algorithm=winner.name,
        time_us=time_us(winner),
        heuristic_time_us=time_us(candidates.guess(request)),
        trials=tuple(trials),
        fused=work.fused_steps if winner.is_whole else (),
    )


def _op(plan: Plan) -> str:
    return "both_grads" if len(plan.problem.passes) > 1 else plan.problem.pass_name


def _outcome(result: float | str) -> tuple[float | None, str | None]:
    return (None, result) if isinstance(result, str) else (result, None)
