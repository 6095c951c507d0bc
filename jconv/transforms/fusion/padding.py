"""Zeros that are padded on ahead of a layer become its padding, so that the padded copy is never written.

A kernel pads after its prologue, which is where these zeros were added. So the steps before the pad can follow it in.
"""

import jax

from jconv.ir import spellings
from jconv.ir.program import Op
from jconv.transforms.fusion import steps
from jconv.transforms.fusion.graph import Graph, Rewrite
from jconv.transforms.fusion.layer import CONVOLUTIONS, Layer
from jconv.transforms.fusion.pattern import Pattern


def _match(graph: Graph, op: Op) -> Rewrite | str | None:
    if not op.inputs:
        return None
    padded, readers = steps.behind_moves(graph, op, op.inputs[0], op.inputs[0].dtype)
    if (pad := graph.producers.get(padded)) is None or pad.name != "pad":
        return None
    if not isinstance(layer := Layer.of(op, graph), Layer):
        return layer
    (x, fill), spec, config = pad.inputs, layer.work.spec, pad.params["padding_config"]
    is_cast = any(each.name == "convert_element_type" for each in readers)
    if padded.aval.shape != spec.x_shape or (is_cast and op.inputs[0].dtype != spec.compute_dtype):
        return "its pad's result is given another shape, or another dtype than the layer's"
    if any(jax.export.is_symbolic_dim(n) for edges in config for n in edges):
        return "its pad is of a symbolic width"
    batch, channels, *spatial = spec.layout.pick("x", [tuple(map(int, edges)) for edges in config])
    if spellings.scalar(fill, graph.producers) != 0:
        return "its pad is not known to add zeros"
    if any(map(any, (batch, channels))) or any(gap for _, _, gap in spatial):
        return "its pad adds images or channels, or zeros between the elements"
    if not graph.is_free(pad) or not graph.only_feeds(padded, frozenset(readers)) or layer.work.has_prologue:
        return "its pad is pinned, has another user, or lies before the layer's own steps"
    if 0 in x.aval.shape or any(n < 0 for edges in (*spatial, *spec.padding) for n in edges):
        return "it crops as well as pads, or is all padding"
    padding = tuple((low + own[0], high + own[1]) for (low, high, _), own in zip(spatial, spec.padding))
    if any(max(edges) >= reach for edges, reach in zip(padding, spec.reach)):
        return "its padding would be as wide as its filter"
    work = layer.work.replace(spec=spec.replace(size=spec.layout.pick("x", x.aval.shape)[2:], padding=padding))
    return layer.extended(graph, op, work=work, inputs=[x, *layer.inputs[1:]], absorbed=[pad, *readers[:-1]])


PATTERN = Pattern("padding", CONVOLUTIONS, _match)
