"""The shifts, scales, residual sum, activation and gate before a layer go into its kernel.

Where other ops read the result too, a 1x1 layer's kernel writes it for them.
"""

from collections.abc import Iterator
from typing import NamedTuple

from jconv.ir.program import Op, Value
from jconv.transforms.fusion import affine, dense, epilogue, steps
from jconv.transforms.fusion.graph import OPAQUE, Graph, Rewrite
from jconv.transforms.fusion.layer import ROOTS, Layer
from jconv.transforms.fusion.pattern import Pattern
from jconv.transforms.fusion.steps import Channels, Step

_ORDER = {"shift": 0, "scale": 0, "residual": 1, "activation": 2, "factor": 3, "excitation": 3}


class _Run(NamedTuple):
    """Steps that lead to a layer, and those of their results that other ops read too."""

    steps: list[Step]
    given: list[Value]

    @property
    def joins(self) -> list[Step]:
        """The steps that take a second array."""
        return [step for step in self.steps if step.kind in ("residual", "factor")]


def _match(graph: Graph, op: Op) -> Rewrite | str | None:
    if not isinstance(layer := Layer.of(op, graph), Layer):
        return layer
    if layer.work.has_prologue:
        return None
    found = layer.why_no_kernel_at_all(graph) or _rewrite(graph, op, layer)
    if isinstance(found, str) and op.name == "dot_general":  # Most have no step beside them to miss.
        before = steps.before(graph, frozenset([op]), layer.x, layer.x_channels)
        return found if any(step.computes for step in before) else None
    return found


def _rewrite(graph: Graph, op: Op, layer: Layer) -> Rewrite | str:
    """The longest run of steps that starts from an array which is in memory, in the compute dtype."""
    paths = sorted(_paths(graph, op, layer, _Run([], [])), key=lambda path: -len(path[0].steps))
    ends = [_longest_end(graph, op, layer, *path) for path in paths]
    if not (runs := [run for run, _ in ends if run]):
        return ends[0][1]
    in_memory = lambda run: all(_is_in_memory(graph, step, layer.x_channels) for step in run.joins)
    best = max(runs, key=lambda run: (sum(step.computes for step in run.steps), in_memory(run)))
    if any(_are_an_epilogue(graph, layer, run) for run in runs if run is best or in_memory(run)):
        return "its steps cost less in the layer before it"
    rewrite = layer.extended(graph, op, prologue=best.steps, given=best.given)
    return rewrite if graph.can_apply(rewrite) else "it must wait for another user of its input"


def _paths(graph: Graph, op: Op, layer: Layer, run: _Run) -> Iterator[tuple[_Run, str | None]]:
    """Each way back from the layer in a kernel's order, as far as it goes, and the obstacle there if it is a step."""
    spec, dtype = layer.work.spec, layer.work.spec.compute_dtype
    value, readers = _start(op, layer, run)
    is_shared = not graph.only_feeds(value, readers)
    can_give = spec.is_dense and spec.is_pointwise and not any(step.computes for step in run.steps)
    is_open = (can_give or not is_shared) and len(run.steps) < steps.MOST_STEPS
    found = steps.into(graph, value, layer.x_channels) if is_open else []
    if can_give and not (found or is_shared or run.given):
        found = steps.excitation(graph, value, layer.work.shape("excitation")) * (value.aval.shape == spec.x_shape)
    if found and is_shared and not epilogue.is_rounded(graph, value, dtype):
        yield run, f"another op reads its input in {graph.dtypes.stored(value).name}, which the kernel would round"
        return
    for step in found:
        if why := _why_not_ahead_of(graph, step, run.steps, layer) or steps.why_not_in_kernel(graph, step, dtype):
            yield run, why
        else:
            yield from _paths(graph, op, layer, _Run([step, *run.steps], run.given + [value] * is_shared))
    if not found:
        # A norm may widen its input once, for its statistics too. That cast stays, and the kernel reads past it.
        narrow = graph.before_widening(value)
        if narrow is not value and narrow.dtype == dtype and graph.is_free(graph.producers[value]):
            run = run._replace(steps=[Step("cast", "convert_element_type", narrow, value, frozenset()), *run.steps])
        yield run, None


def _start(op: Op, layer: Layer, run: _Run) -> tuple[Value, frozenset[Op]]:
    return (run.steps[0].source, run.steps[0].ops) if run.steps else (layer.x, frozenset([op]))


def _longest_end(graph: Graph, op: Op, layer: Layer, path: _Run, obstacle: str | None) -> tuple[_Run | None, str]:
    """The longest end of a path that is worth a kernel's taking, and the reason that would be given without one."""
    why, moments = obstacle, layer.coming_moments(graph)  # The epilogue will add to the gain.
    for i, step in enumerate(path.steps):
        run = path._replace(steps=path.steps[i:])
        if step.kind == "view" or not any(step.computes for step in run.steps):
            continue
        if graph.dtypes.stored(step.source) != layer.work.spec.compute_dtype:
            why = why or f"its steps start from {graph.dtypes.stored(step.source).name}, which the kernel would round"
        elif _origin(graph, step.source, step.ops, layer.x_channels) is None or _is_a_free_bias(graph, layer, run):
            why = why or "its steps follow an op with which XLA fuses them for nothing"
        elif reason := layer.why_no_kernel(prologue=run.steps, given=run.given, moments=moments):
            return None, reason
        else:
            return run, ""
    start, readers = _start(op, layer, path)
    makers = [graph.producers[start]] if start in graph.producers else []
    is_shared = bool(makers) and not graph.only_feeds(start, readers)
    return None, why or steps.why_none_beyond(graph, path.steps, makers, is_shared)


def _is_a_free_bias(graph: Graph, layer: Layer, run: _Run) -> bool:
    """Whether it is all that lies between two products. The first adds it as it writes."""
    maker = dense.maker(graph, run.steps[0].source)
    return layer.work.spec.is_dense and steps.is_a_bias(run.steps) and maker is not None and maker.name == "dot_general"


def _why_not_ahead_of(graph: Graph, step: Step, run: list[Step], layer: Layer) -> str | None:
    is_late = step.computes and any(_ORDER[step.kind] >= _ORDER[each.kind] for each in run if each.computes)
    if step.is_affine or not step.computes or step.kind == "excitation":
        return affine.why_not(graph, [step, *run]) if step.is_affine else None
    if step.kind == "activation":
        return "there are steps after the activation" if is_late else None
    what, dtype = "sum" if step.kind == "residual" else "product", layer.work.spec.compute_dtype
    if not layer.work.spec.is_dense:
        return f"its input is a {what} of two arrays"
    if is_late or any(each.kind == "excitation" for each in run):
        return f"the steps after a {what} of two arrays are not in a kernel's order"
    (operand,) = steps.operands_of([step])
    if step.kind == "residual" and _has_its_own_norm(graph, step, layer):
        return None
    if graph.dtypes.stored(operand) != dtype:
        return f"a {what} of two arrays reads {graph.dtypes.stored(operand).name}, which the kernel would round"
    return None if _is_in_memory(graph, step, layer.x_channels) else f"XLA fuses a {what} of two arrays for nothing"


def _beside(graph: Graph, step: Step) -> tuple[Value, frozenset[Op]]:
    """The second array of a sum or a product, and the op that reads it."""
    (op,), (operand,) = step.ops, steps.operands_of([step])
    return operand, frozenset([op if operand in op.inputs else graph.producers[op.inputs[op.inputs[0] is step.source]]])


def _is_in_memory(graph: Graph, step: Step, channels: Channels) -> bool:
    value, readers = _beside(graph, step)
    return _origin(graph, value, readers, channels) is not None


def _has_its_own_norm(graph: Graph, step: Step, layer: Layer) -> bool:
    """Whether a residual is a layer's output, shifted and scaled. That was rounded, so it may be once more."""
    (value, readers), scales = _beside(graph, step), False
    for each in steps.before(graph, readers, value, layer.x_channels):
        if each.computes and not each.is_affine:
            return False
        value, readers, scales = each.source, each.ops, scales or each.kind == "scale"
    value = graph.before_widening(value)
    is_rounded = graph.dtypes.stored(value) == layer.work.spec.compute_dtype
    is_made = value in graph.producers and _origin(graph, value, readers, layer.x_channels) is not None
    return scales and is_rounded and is_made


def _are_an_epilogue(graph: Graph, layer: Layer, run: _Run) -> bool:
    """Whether the layer before would take them all, and for less.

    It would where it is depthwise, and this one has more to compute. It would where its output need then not be written
    beside the steps' result, or read beside a residual.
    """
    origin = _origin(graph, run.steps[0].source, run.steps[0].ops, layer.x_channels)
    maker = dense.maker(graph, origin) if origin else None
    before = Layer.of(maker, graph) if maker and maker.name in ROOTS else None
    if maker is None or not isinstance(before, Layer):
        return False
    is_cheaper = run.given or run.joins or (layer.work.spec.is_dense and not before.work.spec.is_dense)
    return bool(is_cheaper) and epilogue.would_take(graph, maker, steps.ops_of(s for s in run.steps if s.computes))


def _origin(graph: Graph, value: Value, readers: frozenset[Op], channels: Channels) -> Value | None:
    """The array that is in memory as `value`, whoever its `readers` are. The layer before can add its own bias."""
    shifts = 0
    for step in steps.before(graph, readers, value, channels):
        shifts += step.kind == "shift"
        if step.kind not in ("view", "shift") or shifts > 1:
            return None
        value, readers = step.source, step.ops
    maker = dense.maker(graph, value)
    if maker is not None and maker.name in OPAQUE:
        return value
    is_written = maker is None or not graph.only_feeds(value, readers) or _is_a_fork(maker, value)
    return value if is_written and not shifts else None


def _is_a_fork(op: Op, value: Value) -> bool:
    """Whether `op` only copies its operand to `value`, as those do that `correction` left in an earlier pass."""
    if op.name != "custom_jvp_call":
        return False
    body = op.bodies[0].program
    return len(op.outputs) > 1 and body.outputs[op.outputs.index(value)] in body.inputs


PATTERN = Pattern("prologue", ROOTS, _match)
