"""The sum `x + gain * (branch + bias)` before a layer or RMS norm goes into the norm's kernel, which writes it too.

The forward pass saves a read of the stream. The backward pass saves one too, since it writes the branch's gradient in
the branch's dtype, and sums the bias's. It takes only the sums that the epilogue of the branch's layer has left.
"""

import math
from typing import Any

from jconv.ir import elementwise
from jconv.ir.program import Op, Value
from jconv.planning import options
from jconv.primitives.norm import normalise_and_hand_on
from jconv.primitives.requests import why_no_kernel_for
from jconv.transforms.fusion import affine, dense, steps
from jconv.transforms.fusion.graph import OPAQUE, Fused, Graph, Rewrite, holds
from jconv.transforms.fusion.norm import FusedNorm
from jconv.transforms.fusion.pattern import Pattern
from jconv.transforms.fusion.steps import Channels, Step


def _match(graph: Graph, op: Op) -> Rewrite | str | None:
    (stream,) = op.outputs
    norms = (user for user in graph.users[stream] if isinstance(user, FusedNorm) and user.inputs[0] is stream)
    fused = min(norms, key=graph.position, default=None)
    if not fused or fused.norm.spec.groups or not (fused.can_hand_on and fused.is_channels_last):
        return None
    if fused.norm.addends or "residual" in fused.norm.given:
        return None
    channels = Channels.of(stream.aval.shape, stream.aval.ndim - 1)
    sums = (steps.as_step(graph, op, value, channels) for value in op.inputs[::-1])
    found = [_rewrite(graph, fused, step, channels) for step in sums if step and step.kind == "residual"]
    return next((each for each in found if isinstance(each, Rewrite)), found[0] if found else None)


def _steps_before(graph: Graph, adding: Step, channels: Channels) -> tuple[list[Step], float]:
    """A bias and a constant gain, with the views and the casts around them; and that gain."""
    run, gain, order = [adding], 1.0, ["mul", "add"]
    for step in steps.before(graph, adding.ops, adding.source, channels):
        if step.computes and not (step.is_affine and step.name in order):
            break
        if step.kind == "scale":
            number = elementwise.number(step.operand, graph.producers) if step.operand in graph.constants else None
            if number is None or not math.isfinite(number):
                break
            gain = number
        order = order[order.index(step.name) + 1 :] if step.computes else order
        run.append(step)
    return run, gain


def _is_written(graph: Graph, value: Value) -> bool:
    maker = dense.maker(graph, value)
    return maker is None or any(op.name in OPAQUE for op in (maker, *graph.users[value]))


def _rewrite(graph: Graph, fused: FusedNorm, adding: Step, channels: Channels) -> Rewrite | str:
    (run, gain), stored = _steps_before(graph, adding, channels), graph.dtypes.stored
    (x,), branch, stream, y = steps.operands_of([adding]), run[-1].source, adding.result, fused.outputs[0]
    bias, dtype = next((step for step in run if step.kind == "shift"), None), stored(branch)
    if dtype.itemsize != 2 or stored(x) != stored(stream) or not holds(stored(x), dtype):
        return "it does not add a half array to one of its own dtype"
    if not (_is_written(graph, x) and _is_written(graph, branch)):
        return "XLA computes a term as it takes the sum"
    if dtype == stored(x) and gain == 1 and not bias:
        return "XLA's own product adds an array for nothing"
    for why in filter(None, (steps.why_not_in_kernel(graph, step, dtype) for step in run)):
        return why
    norm = fused.norm.with_a_branch(dtype, gain, bool(bias))
    if refusal := why_no_kernel_for(norm.replace(adds=True), options.current()):
        return refusal

    def compute(arrays: dict[Value, Any]) -> list[Any]:
        named = fused.operands(arrays | {stream: arrays[x]})
        named["branch"] = arrays[branch].reshape(named["x"].shape)
        if bias:
            named["input_bias"] = affine.term_of(bias, arrays, channels.extent).reshape(*(1,) * norm.spec.rank, 1, -1)
        result, handed = normalise_and_hand_on(norm, named, options.current())
        return [result.reshape(y.aval.shape).astype(stored(y)), handed]

    inputs = list(dict.fromkeys([x, branch, *steps.operands_of([bias] if bias else []), *fused.inputs[1:]]))
    unrounded = {*fused.unrounded, *steps.ops_of(run[1:])}
    joined = Fused(fused.eqn, inputs, fused.parent, outputs=[y, stream], compute=compute, unrounded=unrounded)
    rewrite = Rewrite(joined, [fused, *steps.ops_of(run)], [fused])
    return rewrite if graph.can_apply(rewrite) else "its norm must wait for another reader of the sum"


PATTERN = Pattern("branch", ("add",), _match)
