"""The bias, residual and activation after a layer, and the next batch norm's sums, go into its kernel."""

import numpy as np

from jconv.ir.program import Op, Value
from jconv.transforms.fusion import steps
from jconv.transforms.fusion.graph import OPAQUE, Fused, Graph, Rewrite
from jconv.transforms.fusion.layer import ROOTS, FusedLayer, Layer
from jconv.transforms.fusion.moments import moments_of
from jconv.transforms.fusion.pattern import Pattern
from jconv.transforms.fusion.steps import Step


def _match(graph: Graph, op: Op) -> Rewrite | str | None:
    if not isinstance(layer := Layer.of(op, graph.dtypes), Layer):
        return layer
    is_closed = layer.work.activation or "residual" in layer.work.operands
    best, why = ([], None) if is_closed else _longest_run(graph, layer)
    moments = moments_of(graph, best[-1].result if best else layer.y, layer.y_channels)
    if obstacle := layer.why_no_kernel("residual" if any(step.kind == "residual" for step in best) else "bias"):
        return obstacle
    if not best and not moments:
        return why
    fused, ops = layer.extended(graph.dtypes, epilogue=best, moments=moments), [op, *steps.ops_of(best)]
    return Rewrite(fused, [*ops, *(moment.op for moment in moments)], ops)


def _longest_run(graph: Graph, layer: Layer) -> tuple[list[Step], str]:
    """The longest run of steps whose result must be written anyway, and why it goes no further."""
    dtype, run, best, why = layer.work.spec.compute_dtype, list[Step](), list[Step](), None
    for step in steps.after(graph, layer.y, layer.y_channels):
        if obstacle := _why_not_after(graph, step, run, layer) or steps.why_not_in_kernel(graph, step, dtype):
            why = obstacle
            break
        run.append(step)
        if step.kind == "view" or not any(step.computes for step in run):
            continue
        if not _must_be_written(graph, step.result) and not moments_of(graph, step.result, layer.y_channels):
            why = "its steps lead only to ops with which XLA fuses them for nothing"
        elif not _is_rounded(graph, step.result, dtype):
            why = f"its steps end in {graph.dtypes.stored(step.result).name}, which the kernel would round"
        else:
            best = run.copy()
    end = run[-1].result if run else layer.y
    users = graph.users[end]
    return best, why or steps.why_none_beyond(graph, run, users, len(users) + (end in graph.returned) > 1)


def _why_not_after(graph: Graph, step: Step, run: list[Step], layer: Layer) -> str | None:
    dtype, done = layer.work.spec.compute_dtype, {step.kind for step in run} if step.computes else set()
    if "activation" in done:
        return "there are steps after the activation"
    if step.kind == "scale" or step.name == "rsub":
        return "a kernel cannot scale its output"
    # The first term may cancel the output, and a bias that was added ahead of it would have lost its digits.
    if step.kind == "shift" and (done & {"shift", "residual"} or "bias" in layer.work.operands):
        return "a kernel adds one bias, ahead of the residual"
    if step.kind == "residual" and ("residual" in done or graph.dtypes.stored(*steps.operands_of([step])) != dtype):
        return f"a kernel adds one residual, in {dtype.name}"
    return None


def _must_be_written(graph: Graph, value: Value) -> bool:
    return any(
        not reader or reader[0].name in OPAQUE or isinstance(reader[0], Fused) for reader in graph.readers(value)
    )


def _is_rounded(graph: Graph, value: Value, dtype: np.dtype) -> bool:
    """Whether nothing sees more of `value` than `dtype` holds."""

    def rounds(op: Op, index: int) -> bool:
        if isinstance(op, Fused):
            return isinstance(op, FusedLayer) and op.rounds(op.inputs[index], dtype)
        return graph.dtypes.read(op, index) == dtype

    return graph.dtypes.stored(value) == dtype or all(reader and rounds(*reader) for reader in graph.readers(value))


PATTERN = Pattern("epilogue", ROOTS, _match)
