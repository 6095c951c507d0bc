"""The bias, gain, residual and activation after a layer, and the next batch norm's sums, go into its kernel."""

from collections.abc import Iterable

import numpy as np

from jconv.ir.program import Op, Value
from jconv.transforms.fusion import affine, steps
from jconv.transforms.fusion.graph import OPAQUE, Fused, Graph, Rewrite
from jconv.transforms.fusion.layer import ROOTS, FusedLayer, Layer
from jconv.transforms.fusion.moments import moments_of
from jconv.transforms.fusion.pattern import Pattern
from jconv.transforms.fusion.steps import Step


def _match(graph: Graph, op: Op) -> Rewrite | str | None:
    if not isinstance(layer := Layer.of(op, graph), Layer):
        return layer
    found = _rewrite(graph, op, layer)
    if isinstance(found, str) and layer.op.name == "dot_general":  # Most have no step beside them to miss.
        return found if any(step.computes for step in steps.after(graph, layer.y, layer.y_channels)) else None
    return found


def would_take(graph: Graph, op: Op, ops: Iterable[Op]) -> bool:
    """Whether `op` is a layer whose epilogue will have all of `ops`, unless another pattern takes them first."""
    found = _match(graph, op) if op.name in ROOTS else None
    return isinstance(found, Rewrite) and set(found.replaces).issuperset(ops)


def _rewrite(graph: Graph, op: Op, layer: Layer) -> Rewrite | str | None:
    if obstacle := layer.why_no_kernel_at_all(graph):
        return obstacle
    is_closed = layer.work.activation or {"gain", "residual"} & {*layer.work.operands}
    best, why = ([], None) if is_closed else _longest_run(graph, op, layer)
    moments = moments_of(graph, best[-1].result if best else layer.y, layer.y_channels)
    if not best and not moments:
        return why
    if op.name == "dot_general" and steps.is_a_bias(best) and not moments:
        return "XLA's own product adds a bias for nothing"
    changes = {"epilogue": best, "moments": moments}
    return layer.why_no_kernel(**changes) or layer.extended(graph, op, **changes)


def _longest_run(graph: Graph, op: Op, layer: Layer) -> tuple[list[Step], str]:
    """The longest run of steps whose result must be written anyway, and why it goes no further."""
    dtype, run, best, why = layer.work.spec.compute_dtype, list[Step](), list[Step](), None
    for step in steps.after(graph, layer.y, layer.y_channels):
        if obstacle := _why_not_after(graph, step, run, layer) or steps.why_not_in_kernel(graph, step, dtype):
            why = obstacle
            break
        run.append(step)
        if layer.given and not graph.can_apply(layer.extended(graph, op, epilogue=run)):
            why = "its steps must wait for other users of the input that its kernel writes"
            break
        if step.kind == "view" or not any(step.computes for step in run):
            continue
        is_wanted = _must_be_written(graph, step.result) or _is_a_stream(graph, run, layer)
        if not is_wanted and not moments_of(graph, step.result, layer.y_channels):
            why = "its steps lead only to ops with which XLA fuses them for nothing"
        elif not is_rounded(graph, step.result, dtype):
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
    if step.kind == "factor":
        return "a kernel cannot multiply its output by an array"
    if step.name == "rsub" or (step.kind == "scale" and not layer.work.spec.is_dense):
        return "a kernel cannot scale its output"
    if step.kind == "scale":
        scales = [each for each in (*run, step) if each.kind == "scale"]
        return "a kernel's gain is ahead of the residual" if "residual" in done else affine.why_not(graph, scales)
    # The first term may cancel the output, and a bias that was added ahead of it would have lost its digits.
    if step.kind == "shift" and (done & {"shift", "scale", "residual"} or "bias" in layer.work.operands):
        return "a kernel adds one bias, ahead of the residual and of any gain"
    if step.kind == "residual" and ("residual" in done or graph.dtypes.stored(*steps.operands_of([step])) != dtype):
        return f"a kernel adds one residual, in {dtype.name}"
    return None


def _is_a_stream(graph: Graph, run: list[Step], layer: Layer) -> bool:
    """Whether `run` ends in a residual sum that several ops read, as a layer norm and the next sum do."""
    has_a_sum = layer.work.spec.is_dense and any(step.kind == "residual" for step in run)
    value = run[-1].result
    is_activated = any(step.source is value for step in steps.activations(graph, value))
    widened = (out for op in graph.users[value] for out in op.outputs if graph.before_widening(out) is value)
    return has_a_sum and not is_activated and any(len(graph.users[each]) > 1 for each in (value, *widened))


def _must_be_written(graph: Graph, value: Value) -> bool:
    """Or should be: a pooling would redo the steps for each window that holds a value."""
    needs_it = lambda op: op.name in OPAQUE or isinstance(op, Fused) or _is_a_pooling(op)
    return any(not reader or needs_it(reader[0]) for reader in graph.readers(value))


def _is_a_pooling(op: Op) -> bool:
    """One that was rewritten before lies inside its derivative's rule."""
    inside = op.bodies[0].program.ops if op.name == "custom_jvp_call" else ()
    return op.name == "reduce_window_max" or (len(inside) == 1 and _is_a_pooling(inside[0]))


def is_rounded(graph: Graph, value: Value, dtype: np.dtype) -> bool:
    """Whether nothing sees more of `value` than `dtype` holds."""

    def rounds(op: Op, index: int) -> bool:
        if isinstance(op, Fused):
            return isinstance(op, FusedLayer) and op.rounds(op.inputs[index], dtype)
        return graph.dtypes.read(op, index) == dtype

    return graph.dtypes.stored(value) == dtype or all(reader and rounds(*reader) for reader in graph.readers(value))


PATTERN = Pattern("epilogue", ROOTS, _match)
