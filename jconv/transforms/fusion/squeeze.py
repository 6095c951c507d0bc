"""The squeeze of a depthwise layer's output goes into that layer's kernel, unless it needs the batch's statistics."""

from jconv.ir.program import Op
from jconv.transforms.fusion import card, steps, sums
from jconv.transforms.fusion.gates import FusedSqueeze
from jconv.transforms.fusion.graph import Graph, Rewrite
from jconv.transforms.fusion.layer import ROOTS, Layer
from jconv.transforms.fusion.pattern import Pattern
from jconv.transforms.fusion.steps import Channels


def _match(graph: Graph, op: Op) -> Rewrite | str | None:
    """Of a norm's activation, which `gates` has made one op, or of the output itself."""
    if not card.current() or op.is_backward:
        return None
    if isinstance(op, FusedSqueeze):
        total, x, ops = op.total, op.inputs[0], list[Op]([op])
    elif (plain := sums.ending_at(graph, op)) and graph.dtypes.stored(op.outputs[0]) == "float32":
        total, x, ops = plain, graph.before_widening(plain.source.value), plain.ops
    else:
        return None
    y = steps.before_views(graph, x)
    maker = graph.producers.get(y)
    if maker is None or maker.name not in ROOTS or not isinstance(layer := Layer.of(maker, graph), Layer):
        return None
    if layer.y is not y or layer.pooled or not _sums_each_image(layer, x.aval.shape, total.axes):
        return None
    if layer.work.spec.is_dense:
        return "only a depthwise layer's kernel sums over each image" if isinstance(op, FusedSqueeze) else None
    run, channels = (op.run, op.channels) if isinstance(op, FusedSqueeze) else ([], layer.y_channels)
    if channels != layer.y_channels:
        return "its norm is not along the layer's channels"
    changes = {"squeeze": run, "pooled": total}
    fused, replaces, after = layer.extended(graph, maker, **changes)
    if layer.moments or not graph.can_apply(rewrite := Rewrite(fused, [*replaces, *ops], [*after, op])):
        return "it must wait for statistics of the layer's output"
    return total.why_not_in_kernel(graph, layer.work.spec.compute_dtype) or layer.why_no_kernel(**changes) or rewrite


def _sums_each_image(layer: Layer, shape: tuple[int, ...], axes: tuple[int, ...]) -> bool:
    """Whether a sum of a view of its output keeps just the images and the channels."""
    spec = layer.work.spec
    kept = lambda shape, axes: [Channels.of(shape, i) for i, n in enumerate(shape) if i not in axes and n != 1]
    return not spec.is_symbolic and kept(shape, axes) == kept(spec.y_shape, spec.layout.y[2:])


PATTERN = Pattern("squeeze", ("fused", *sums.ROOTS), _match)
