"""The choice of algorithm for every convolution of a function."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jconv import tables
from jconv.errors import UnsupportedError
from jconv.ir import calls, names, source, tracing
from jconv.ir.misses import recording
from jconv.planning.candidates import Request
from jconv.reports import sites
from jconv.reports.plan import PassPlan, pass_plans


@dataclasses.dataclass(frozen=True)
class Convolution:
    """One row of `explain`.

    Attributes:
      op: "forward", "input_grad" or "filter_grad".
      source: `file:line` in the user's code.
      algorithm: the name of what computes it.
      reason: why that one.
      layer: its shapes and dtype, in a few words.
      workspace_bytes: the scratch memory that it takes on each device.
      rejected: for each other algorithm, why not.
      fused: the steps that its kernel computes, in order, as in `("input_bias", "relu", "conv", "moments")`. Empty if
        it computes the convolution alone.
      name: the layer's scope, or the path of its weight; empty if it has neither.
    """

    op: str
    source: str
    algorithm: str
    reason: str
    layer: str
    workspace_bytes: int
    rejected: dict[str, str] = dataclasses.field(hash=False)
    fused: tuple[str, ...] = ()
    name: str = ""


@dataclasses.dataclass(frozen=True)
class Miss:
    """A pattern of the fusion pass that was tried at an op, and did not match.

    Attributes:
      pattern: its name, such as "prologue". An "activation" is a function that no kernel can compute.
      source: `file:line` in the user's code.
      name: the layer's scope, if it has one.
      reason: why not.
    """

    pattern: str
    source: str
    name: str
    reason: str


class Explanation(tables.Rows[Convolution]):
    """A sequence of `Convolution`s that prints as a table, with the fusion pass's `misses` below it."""

    header = ("op", "layer", "source", "algorithm", "why")
    summary = ("op", "algorithm", "why")

    def __init__(self, rows: Iterable[Convolution], misses: Iterable[Miss] = ()) -> None:
        super().__init__(rows)
        self.misses = tuple(misses)

    @functools.cached_property
    def _footnotes(self) -> dict[str, str]:
        """Reasons are sentences, and few. Numbering them keeps each row on one line."""
        commonest = collections.Counter(map(_gist, self)).most_common()
        return {reason: f"[{i}]" for i, (reason, _) in enumerate(commonest, 1)}

    def cells(self, row: Convolution) -> Sequence[str]:
        return row.op, row.layer, _place(row), row.algorithm, self._footnotes[_gist(row)]

    def notes(self) -> Sequence[str]:
        notes = [f"{mark} {reason}" for reason, mark in self._footnotes.items()] or ["No convolutions."]
        alike = collections.defaultdict(list)
        for miss in self.misses:
            alike[miss.pattern, miss.reason].append(miss)
        for (pattern, reason), (first, *others) in alike.items():
            more = f" and {len(others)} more" if others else ""
            notes.append(f"No {pattern} fused at {_place(first)}{more}: {reason}.")
        return notes


@tracing.takes_no_keywords_for_f
def explain(f: Callable[..., Any], *args: Any, platform: str | None = None) -> Explanation:
    """Lists the convolutions of `f(*args)`, each with the algorithm that it will be compiled to. Runs nothing.

    Pass `jax.grad(f)`, or the whole training step, to see the backward passes too.

    Args:
      f: any function that JAX can trace. Its lax convolutions stay XLA's unless it is wrapped in `accelerate` or
        `precision.autocast`, and their rows say so.
      *args: pytrees of arrays or `jax.ShapeDtypeStruct`s. Other leaves are passed as they are.
      platform: "cpu", "cuda" or "tpu", to plan for other hardware than the arguments'. It need not be present.
        `options(target=)` says which NVIDIA card.

    Returns:
      Rows with `.op`, `.source`, `.algorithm`, `.reason`, `.layer`, `.workspace_bytes`, `.rejected`, `.fused` and
      `.name`. They print as a table, or as a summary if there are many. `.misses` says where each pattern of the fusion
      pass did not match, and why.

    Examples:
      >>> layer = lambda x, w: jconv.conv(x, w, algorithm="matmul")
      >>> [(row.op, row.algorithm) for row in jconv.explain(layer, jnp.ones((1, 8, 4)), jnp.ones((3, 4, 4)))]
      [('forward', 'matmul')]
    """
    plans_for, rows = functools.cache(_plans), []
    with recording() as misses:
        program, found = sites.of_call(f, args, platform)
    layers = names.layer_names(program, [leaf.path for leaf in calls.Call(f, args, {}).leaves()])
    for site in found:
        passes = site.request.problem.work.passes if site.request else ["forward"]
        for op, plan in zip(passes, plans_for(site.request, site.routed, site.used)):
            layer = "" if site.spec is None else site.spec.brief
            choice = plan.algorithm, plan.reason, layer, plan.workspace_bytes, plan.rejected, plan.fused
            rows.append(Convolution(op, site.op.source, *choice, layers[site.op]))
    return Explanation(rows, (Miss(*miss) for miss in misses))


def _place(row: Convolution | Miss) -> str:
    return f"{row.name} {source.shorten(row.source)}".strip()


def _plans(request: Request | None, routed: bool, used: bool) -> list[PassPlan]:
    if request is None:
        return [PassPlan("xla", 0, {}, "only lax computes this kind of convolution")]
    try:
        plans = pass_plans(request)
    except UnsupportedError as error:
        if routed and used:
            raise
        plans = [PassPlan("none", 0, {}, str(error))] * len(request.problem.passes)
    if not routed:
        advice = "a lax convolution, which jconv does not see; jconv.accelerate would use"
        plans = [PassPlan("xla", 0, {}, f"{advice} {plan.algorithm}") for plan in plans]
    unused = "nothing uses its result, so it is not compiled"
    return plans if used else [dataclasses.replace(plan, reason=unused, fused=()) for plan in plans]


def _gist(row: Convolution) -> str:
    """The reason without its measured time, which differs from row to row."""
    return "; ".join("tuned" if part.startswith("tuned:") else part for part in row.reason.split("; "))
