"""Zeros that are padded on ahead of a layer become its padding, so that the padded copy is never written.

A kernel pads after its prologue, which is where these zeros were added. So the steps before the pad can follow it in.
"""

import jax

from jconv.ir import spellings
from jconv.ir.program import Op
from jconv.transforms.fusion.graph import Graph, Rewrite
from jconv.transforms.fusion.layer import CONVOLUTIONS, Layer
from jconv.transforms.fusion.pattern import Pattern


def _match(graph: Graph, op: Op) -> Rewrite | str | None:
    pad = graph.producers.get(op.inputs[0]) if op.inputs else None
    if pad is None or pad.name != "pad":
        return None
    if not isinstance(layer := Layer.of(op, graph), Layer):
        return layer
    (x, fill), spec, config = pad.inputs, layer.work.spec, pad.params["padding_config"]
    if any(jax.export.is_symbolic_dim(n) for edges in config for n in edges):
        return "its pad is of a symbolic width"
    batch, channels, *spatial = spec.layout.pick("x", [tuple(map(int, edges)) for edges in config])
    if spellings.scalar(fill, graph.producers) != 0:
        return "its pad is not known to add zeros"
    if any(map(any, (batch, channels))) or any(gap for _, _, gap in spatial):
        return "its pad adds images or channels, or zeros between the elements"
    if not graph.is_free(pad) or not graph.only_feeds(pad.outputs[0], frozenset([op])) or layer.work.has_prologue:
        return "its pad is pinned, has another user, or lies before the layer's own steps"
    if 0 in x.aval.shape or any(n < 0 for edges in (*spatial, *spec.padding) for n in edges):
        return "it crops as well as pads, or is all padding"
    padding = tuple((low + own[0], high + own[1]) for (low, high, _), own in zip(spatial, spec.padding))
    if any(max(edges) >= reach for edges, reach in zip(padding, spec.reach)):
        return "its padding would be as wide as its filter"
    work = layer.work.replace(spec=spec.replace(size=spec.layout.pick("x", x.aval.shape)[2:], padding=padding))
    return layer.extended(graph, op, work=work, inputs=[x, *layer.inputs[1:]], absorbed=[pad])


PATTERN = Pattern("padding", CONVOLUTIONS, _match)
