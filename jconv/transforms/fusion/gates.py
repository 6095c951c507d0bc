"""Squeeze and excitation: a norm's activation is summed over each image, and then multiplied by a gate for each.

XLA computes no dear activation twice, so it would write the activation and its slope in float32, for their several
readers. Here each pass over memory starts again from the norm's half input. Under differentiation, the sums of each
direction are one `Squeeze`.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import lax

from jconv.ir.program import Op, Value
from jconv.planning import options
from jconv.primitives import sharding
from jconv.primitives.excitation import excited, squeezed
from jconv.primitives.requests import why_no_kernel_for
from jconv.squeezes import Squeeze
from jconv.transforms.fusion import affine, card, dense, epilogue, steps, sums
from jconv.transforms.fusion.graph import OPAQUE, Fused, Graph, Rewrite
from jconv.transforms.fusion.layer import CONVOLUTIONS, ROOTS, Layer
from jconv.transforms.fusion.pattern import Pattern
from jconv.transforms.fusion.steps import Channels, Step


@dataclasses.dataclass(eq=False)
class FusedSqueeze(Fused):
    """It is the `total` of what `run` makes of its first input."""

    total: sums.Sum = dataclasses.field(kw_only=True)
    run: list[Step] = dataclasses.field(kw_only=True)
    channels: Channels = dataclasses.field(kw_only=True)


def _match(graph: Graph, op: Op) -> Rewrite | str | None:
    if not card.current() or not graph.is_free(op) or op.is_backward:
        return None
    if not (total := sums.ending_at(graph, op)) and op.name != "mul":
        return None
    h, *gate = [total.source.value] if total else steps.whole_first(op)
    shape, ops = h.aval.shape, total.ops if total else [op]
    if not all(isinstance(n, int) and n for n in shape):
        return None
    axes = total.axes if total else [i for i, n in enumerate(gate[0].aval.shape) if n == 1]
    kept = [i for i, n in enumerate(shape) if i not in axes and n > 1]
    if len(kept) != 2 or not any(shape[i] > 1 for i in axes) or (gate and shape != op.outputs[0].aval.shape):
        return None
    axis, run = steps.norm_and_activation(graph, graph.before_widening(h), kept)
    if not run:
        return None
    x = graph.before_widening(run[0].source)
    dtype, maker = graph.dtypes.stored(x), _writer(graph, steps.before_views(graph, x), Channels.of(shape, axis))
    if not any(step.kind == "scale" for step in run) and not _is_depthwise(graph, maker):
        return None  # A bias alone is a folded norm, and only a depthwise layer's kernel would gain by it here.
    if dtype.itemsize != 2 or (maker and maker.name not in OPAQUE):
        return "its norm's input is no half array in memory"
    for why in filter(None, [affine.why_not(graph, run), *(steps.why_not_in_kernel(graph, s, dtype) for s in run)]):
        return why
    if total and (rounding := total.why_not_in_kernel(graph, dtype)):
        return rounding
    (result,), ends = op.outputs, (sum(kept) - axis, axis)
    if x.aval.sharding.spec != (result if gate else h).aval.sharding.spec:
        return "a mesh splits its input and its result differently"
    in_order = (shape[ends[0]], *(n for i, n in enumerate(shape) if i not in ends), shape[axis])
    rounded = dtype if gate and epilogue.is_rounded(graph, result, dtype) else graph.dtypes.stored(result)
    work, chosen = Squeeze.of(in_order, dtype, rounded if gate else dtype, run[-1].name), options.current()
    if "pallas_norm" in chosen.algorithm and (refusal := why_no_kernel_for(work, chosen)):  # Or it would raise.
        return refusal

    def compute(arrays: dict[Value, Any]) -> list[Any]:
        centre, scale, bias = affine.with_a_fixed_centre(affine.fold(run, arrays, shape[axis]))
        vectors = (lax.broadcast_to_rank(vector, len(shape)) for vector in (-centre, scale, bias))
        operands = sharding.varying_alike(
            jnp.moveaxis(jnp.asarray(arrays[x], dtype), ends, (0, -1)),
            *vectors,
            *(jnp.moveaxis(jnp.asarray(arrays[each], jnp.float32), ends, (0, -1)) for each in gate),
        )
        out = jnp.moveaxis((excited if gate else squeezed)(work, chosen, *operands), (0, -1), ends)
        stored = graph.dtypes.stored(result)
        return [total.finish(out, stored) if total else out.astype(stored)]

    inputs = list(dict.fromkeys([x, *steps.operands_of(run), *gate]))
    cast = graph.producers[h]  # `jnp.mean` widens a half array. Left in place, that would count as a reader.
    owns_cast = graph.before_widening(h) is not h and graph.is_free(cast) and graph.only_feeds(h, frozenset(ops))
    ops = [cast, *ops] if owns_cast else ops
    kind = functools.partial(FusedSqueeze, total=total, run=run, channels=Channels.of(shape, axis)) if total else Fused
    return Rewrite(kind(op.eqn, inputs, op.parent, outputs=[result], compute=compute), ops, ops)


def _writer(graph: Graph, x: Value, channels: Channels) -> Op | None:
    """The op that writes `x`. A layer can add its own bias."""
    last = next(iter(steps.into(graph, x, channels)), None)
    if last and last.kind == "shift" and graph.only_feeds(last.source, last.ops):
        layer = dense.maker(graph, steps.before_views(graph, last.source))
        if layer and layer.name in ROOTS:
            return layer
    return dense.maker(graph, x)


def _is_depthwise(graph: Graph, op: Op | None) -> bool:
    layer = Layer.of(op, graph) if op and op.name in CONVOLUTIONS else None
    return isinstance(layer, Layer) and not layer.work.spec.is_dense


SQUEEZE = Pattern("gate", sums.ROOTS, _match)
PRODUCT = Pattern("gate", ("mul",), _match)
