"""The shifts, scales and activation before a layer go into its kernel."""

from collections.abc import Iterator

from jconv.ir.program import Op, Value
from jconv.transforms.fusion import affine, steps
from jconv.transforms.fusion.graph import OPAQUE, Graph, Rewrite
from jconv.transforms.fusion.layer import ROOTS, Layer
from jconv.transforms.fusion.pattern import Pattern
from jconv.transforms.fusion.steps import Channels, Step


def _match(graph: Graph, op: Op) -> Rewrite | str | None:
    """The longest run of them that starts from an array which is in memory, in the compute dtype."""
    if not isinstance(layer := Layer.of(op, graph.dtypes), Layer):
        return layer
    if layer.work.has_prologue:
        return None
    if why := layer.why_no_kernel("input_bias"):
        return why
    dtype, run, best = layer.work.spec.compute_dtype, list[Step](), list[Step]()
    for step in _steps_before(graph, op, layer):
        if obstacle := _why_not_ahead_of(graph, step, run) or steps.why_not_in_kernel(graph, step, dtype):
            why = obstacle
            break
        run.insert(0, step)
        if step.kind == "view" or not any(step.computes for step in run):
            continue
        if graph.dtypes.stored(step.source) != dtype:
            why = f"its steps start from {graph.dtypes.stored(step.source).name}, which the kernel would round"
        elif not _is_written(graph, step.source, step.ops, layer.x_channels):
            why = "its steps follow an op with which XLA fuses them for nothing"
        else:
            best = run.copy()
    if best and layer.work.spec.is_dense and _are_an_epilogue(graph, best):
        return "its steps cost less in the depthwise layer before it"
    if best:
        return Rewrite(layer.extended(graph.dtypes, prologue=best), [op, *steps.ops_of(best)], [op])
    start, readers = (run[0].source, run[0].ops) if run else (layer.x, frozenset([op]))
    makers = [graph.producers[start]] if start in graph.producers else []
    return why or steps.why_none_beyond(graph, run, makers, bool(makers) and not graph.only_feeds(start, readers))


def _steps_before(graph: Graph, op: Op, layer: Layer) -> Iterator[Step]:
    """A norm may widen its input once, for its statistics too. That cast stays, and the kernel reads past it."""
    start = layer.x
    for step in steps.before(graph, frozenset([op]), start, layer.x_channels):
        yield step
        start = step.source
    narrow = graph.before_widening(start)
    if narrow is not start and narrow.dtype == layer.work.spec.compute_dtype and graph.is_free(graph.producers[start]):
        yield Step("cast", "convert_element_type", narrow, start, frozenset())


def _why_not_ahead_of(graph: Graph, step: Step, run: list[Step]) -> str | None:
    if step.kind == "residual":
        return "its input is a sum of two arrays"
    if step.kind == "activation" and any(later.computes for later in run):
        return "there are steps after the activation"
    return affine.why_not(graph, [step, *run]) if step.is_affine else None


def _are_an_epilogue(graph: Graph, run: list[Step]) -> bool:
    """Whether the layer that they start from is depthwise, and could take them all."""
    maker, kinds = graph.producers.get(run[0].source), [step.kind for step in run if step.is_affine]
    before = Layer.of(maker, graph.dtypes) if maker and maker.name in ROOTS else None
    if not isinstance(before, Layer) or before.work.spec.is_dense or before.work.is_fused:
        return False
    return kinds in ([], ["shift"]) and graph.only_feeds(run[0].source, run[0].ops)


def _is_written(graph: Graph, value: Value, readers: frozenset[Op], channels: Channels) -> bool:
    """Whether `value` is in memory whoever its `readers` are. The layer before can add its own bias."""
    shifts = 0
    for step in steps.before(graph, readers, value, channels):
        shifts += step.kind == "shift"
        if step.kind not in ("view", "shift") or shifts > 1:
            return False
        value, readers = step.source, step.ops
    maker = graph.producers.get(value)
    if maker is not None and maker.name in OPAQUE:
        return True
    return not shifts and (maker is None or not graph.only_feeds(value, readers))


PATTERN = Pattern("prologue", ROOTS, _match)
