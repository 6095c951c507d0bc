"""A dense layer after two arrays are joined along their channels becomes two layers, so that neither array is copied.

The second layer's kernel takes the first's output as its residual. That writes and reads one more output, so it pays
only where the layer narrows, as in a U-Net's decoder.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import lax

from jconv import primitives
from jconv.ir.program import Op, Value
from jconv.transforms.fusion import card, steps
from jconv.transforms.fusion.graph import OPAQUE, Fused, Graph, Rewrite, is_split
from jconv.transforms.fusion.layer import CONVOLUTIONS, Layer
from jconv.transforms.fusion.pattern import Pattern

_LEAST_BYTES = 2**24  # A shorter copy takes less time than the launches of a second layer and of its gradients.
_CHANNELS = 64  # The tensor cores' kernels sum this many at a time.


def _match(graph: Graph, op: Op) -> Rewrite | str | None:
    if not isinstance(layer := Layer.of(op, graph), Layer) or not card.current():
        return None
    joined, readers = steps.behind_moves(graph, op, layer.x)
    join, spec, w = graph.producers.get(joined), layer.work.spec, layer.inputs[1]
    if join is None or join.name != "concatenate" or joined.aval.shape != spec.x_shape:
        return None
    if obstacle := _why_not(graph, readers[0], layer, join) or _why_no_gain(graph, layer, join):
        return obstacle
    first, second = join.inputs
    joint, partial = first.aval.shape[spec.layout.x[1]], Value(layer.output.aval)
    rest = layer.work.replace(
        spec=spec.replace(in_channels=spec.in_channels - joint), operands=(*layer.work.operands, "residual")
    )
    last = dataclasses.replace(layer, work=rest, inputs=[second, *layer.inputs[1:], partial])
    if obstacle := last.why_no_kernel():
        return obstacle
    finish, replaced, after = last.extended(graph, op)

    def compute(arrays: dict[Value, Any]) -> Any:
        filters = lax.split(jnp.reshape(arrays[w], spec.w_shape), (joint, spec.in_channels - joint), spec.layout.w[1])
        x, own = jnp.asarray(arrays[first], spec.compute_dtype), spec.replace(in_channels=joint)
        y = primitives.convolve("forward", x, filters[0], spec=own, out_dtype=x.dtype, options=layer.options)
        return finish.compute(arrays | {w: filters[1], partial: y})

    inputs = list(dict.fromkeys([first, *(value for value in finish.inputs if value is not partial)]))
    fused = Fused(op.eqn, inputs, op.parent, outputs=finish.outputs, compute=compute)
    return Rewrite(fused, [join, *readers[:-1], *replaced], after)


def _why_not(graph: Graph, reader: Op, layer: Layer, join: Op) -> str | None:
    work, spec, w = layer.work, layer.work.spec, layer.inputs[1]
    if len(join.inputs) != 2 or join.params["dimension"] != spec.layout.x[1] or spec.groups > 1:
        return "it does not join the channels of just two arrays, or the layer after it is grouped"
    if not graph.is_free(join) or not graph.only_feeds(join.outputs[0], frozenset([reader])):
        return "it is pinned, or has another user, for which it is copied anyway"
    has_more = {*work.operands} - {"x", "w", "bias"} or any(s.kind in ("scale", "residual") for s in layer.epilogue)
    if has_more or layer.prologue or work.has_prologue:
        return "the layer after it has a prologue, a gain or a residual"
    if spec.is_symbolic or is_split(w) or layer.x.aval.sharding.spec[spec.layout.x[1]] or w in join.inputs:
        return "its size is symbolic, a mesh splits its channels or the filter, or the filter is one of its parts"
    return None


def _why_no_gain(graph: Graph, layer: Layer, join: Op) -> str | None:
    spec = layer.work.spec
    if any(part.aval.shape[spec.layout.x[1]] % _CHANNELS or not part.aval.size for part in join.inputs):
        return f"the channels of its parts are not multiples of {_CHANNELS}"
    copied = sum(part.aval.size for part in join.inputs if _is_in_memory(graph, part, join, spec.compute_dtype))
    if copied * spec.compute_dtype.itemsize < _LEAST_BYTES:
        return f"it copies less than {_LEAST_BYTES >> 20} MiB; XLA writes in place a part that it computes"
    # The gradients read `dy` once more as well, and a 1x1 layer has no arithmetic to hide that behind.
    if copied < layer.output.aval.size * (1 + spec.is_pointwise):
        return "a second output of the layer would move more bytes than the copy does"
    return None


def _is_in_memory(graph: Graph, part: Value, join: Op, dtype: Any) -> bool:
    """Whether `part` would be written, in that dtype, even if it were not joined."""
    maker = graph.producers.get(part)
    is_written = maker is None or maker.name in OPAQUE or not graph.only_feeds(part, frozenset([join]))
    return is_written and graph.dtypes.stored(part) == dtype


PATTERN = Pattern("concatenation", CONVOLUTIONS, _match)
