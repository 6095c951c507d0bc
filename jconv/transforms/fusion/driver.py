"""The fusion pass: moves the work around each depthwise convolution into its kernel.

It runs before differentiation, and replaces the ops of each pattern by one `Fused` op, which gives the same values.
A pattern is taken only if that saves a pass over memory: XLA fuses elementwise ops with each other for nothing.
The pass also sees which 1x1 layers feed a batch norm, and tells the heuristic.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jconv import primitives
from jconv.ir.program import Op, Program, Value
from jconv.ops import lax_conv
from jconv.planning import options
from jconv.planning.options import Options
from jconv.spec import ConvSpec
from jconv.transforms.fusion import moments as fusion_moments
from jconv.transforms.fusion.graph import (
    VIEWS,
    Channels,
    Dtypes,
    Graph,
    Step,
    fits_float32,
    holds,
    is_split,
    operands_of,
    scale_and_bias,
)
from jconv.work import Work

# Ops whose operands and results are arrays in memory, because XLA fuses nothing into them.
_OPAQUE = frozenset(
    ["conv_general_dilated", "dot_general", "pallas_call", "scan", "while", "cond"]
    + [primitive.name for primitive in (*primitives.PRIMITIVES.values(), *primitives.COMPOSITES)]
)


@dataclasses.dataclass(eq=False)
class Fused(Op):
    """Stands for several ops, and has `eqn`'s source. Its results are in their stored dtypes.

    It takes operands in any dtype. An elementwise one has `eqn`'s name, so that other passes know it for cheap.
    """

    compute: Callable[[dict[Value, Any]], Sequence[Any]] = dataclasses.field(kw_only=True)
    is_elementwise: bool = dataclasses.field(default=False, kw_only=True)

    @property
    def name(self) -> str:
        return super().name if self.is_elementwise else "fused"

    def bind(self, args: Sequence[Any], **changes: Any) -> Sequence[Any]:
        return self.compute(dict(zip(self.inputs, args)))


class Layer(NamedTuple):
    """A forward convolution of floats, as it will run. `fusion` is what its caller fused already."""

    op: Op
    spec: ConvSpec
    options: Options
    fusion: Work

    @property
    def x_channels(self) -> Channels:
        return Channels.of(self.spec.x_shape, self.spec.layout.x[1])

    @property
    def y_channels(self) -> Channels:
        return Channels.of(self.spec.y_shape, self.spec.layout.y[1])


def fuse(program: Program, dtypes: Dtypes | None = None) -> Program:
    """`program` with its patterns replaced. The bodies of its ops are left to be fused when they are run."""
    dtypes = dtypes or Dtypes()
    found = [layer for op in program.ops if (layer := as_layer(op, dtypes))]
    if not found:
        return program
    depthwise = [layer for layer in found if layer.spec.is_depthwise and layer.spec.groups > 1]
    widening = [layer for layer in found if fusion_moments.cheaper_from_input(layer.spec)]

    graph, position = Graph(program, dtypes), {op: i for i, op in enumerate(program.ops)}
    # Work between two layers goes to the second, whose backward pass recomputes it instead of saving its result.
    prologues = [_take(graph, _prologue(graph, layer)) for layer in depthwise]
    added = {steps[-1]: fused for op in program.ops for steps, fused in _folded_norm(graph, op)}
    for layer, prologue in zip(depthwise, prologues):
        epilogue = _take(graph, _epilogue(graph, layer))
        if fused := _fused_layer(graph, layer, prologue, epilogue):
            added[max([layer.op, *(op for step in epilogue for op in step.ops)], key=position.__getitem__)] = fused
    for layer in widening:
        if fused := _moments_from_input(graph, layer):
            added[layer.op] = fused
    pairs = ((None if op in graph.taken else op, added.get(op)) for op in program.ops)
    ops = [op for pair in pairs for op in pair if op]
    return Program(program.inputs, _without_leftovers(ops, program), program.outputs)


def as_layer(op: Op, dtypes: Dtypes) -> Layer | None:
    work = op.params.get("work")
    if op.eqn.primitive is primitives.forward_p or (
        op.eqn.primitive is primitives.fused_p and op.params["work"].results == ("y",)
    ):
        spec, chosen = primitives.spec_of(op.params), op.params["options"]
    elif op.name == "conv_general_dilated" and op.params.get("out_sharding") is None:
        x, w = (value.aval for value in op.inputs)
        found = lax_conv.recognise(x.shape, w.shape, op.params, x.dtype)
        if found is None or found.pass_name != "forward" or max(found.stuffing) > 1:
            return None
        spec, chosen = found.spec, options.current()
    else:
        return None
    if (dtype := dtypes.computed(op, spec.compute_dtype)) != spec.compute_dtype:
        spec = spec.replace(compute_dtype=dtype, precision=type(spec.precision).DEFAULT)
    fits = fits_float32(dtype) and dtypes.stored(op.outputs[0]) == dtype
    plain = not spec.is_empty and not spec.replace(batch=1).is_symbolic and op.inputs[0] not in op.inputs[1:]
    return (
        Layer(op, spec, chosen, work or Work.of(spec, "forward"))
        if fits and plain and not dtypes.is_pinned(op)
        else None
    )


def _prologue(graph: Graph, layer: Layer) -> list[Step]:
    """The longest run of affine steps and then an activation, that starts from an array in the compute dtype."""
    dtype, steps, best = layer.spec.compute_dtype, list[Step](), list[Step]()
    if layer.fusion.has_prologue:
        return []
    for step in graph.before(layer.op, layer.op.inputs[0], layer.x_channels):
        if step.kind == "residual" or (step.kind == "activation" and _work(steps)) or not _keeps(graph, step, dtype):
            break
        steps.insert(0, step)
        if _work(steps) and graph.dtypes.stored(step.source) == dtype and _is_written(graph, step.source, step.ops):
            best = steps.copy()
    return best


def _epilogue(graph: Graph, layer: Layer) -> list[Step]:
    """The longest run of biases, a residual and then an activation, whose result must be written anyway."""
    dtype, steps, best = layer.spec.compute_dtype, list[Step](), list[Step]()
    if layer.fusion.activation or "residual" in layer.fusion.operands:
        return []
    for step in graph.after(layer.op.outputs[0], layer.y_channels):
        done = {step.kind for step in steps}
        if (_work([step]) and "activation" in done) or not _keeps(graph, step, dtype):
            break
        if step.kind == "affine" and step.name not in ("add", "sub"):
            break
        if step.kind == "residual" and ("residual" in done or graph.dtypes.stored(*operands_of([step])) != dtype):
            break
        steps.append(step)
        y = step.result
        saves_a_pass = _must_be_written(graph, y) or fusion_moments.moments_of(graph, y, layer.y_channels)
        if _work(steps) and saves_a_pass and _is_rounded(graph, y, dtype):
            best = steps.copy()
    return best


def _fused_layer(graph: Graph, layer: Layer, prologue: list[Step], epilogue: list[Step]) -> Fused | None:
    (x, *others), (y,), spec, fusion = layer.op.inputs, layer.op.outputs, layer.spec, layer.fusion
    x, y = prologue[0].source if prologue else x, epilogue[-1].result if epilogue else y
    moments = fusion_moments.moments_of(graph, y, layer.y_channels)
    if not (prologue or epilogue or moments):
        return None
    residuals = operands_of([step for step in epilogue if step.kind == "residual"])

    def compute(arrays: dict[Value, Any]) -> list[Any]:
        operands = {name: arrays[value] for name, value in zip(fusion.operands[1:], others)}
        if prologue:
            operands["input_scale"], operands["input_bias"] = scale_and_bias(prologue, arrays, spec.in_channels)
        if (bias := scale_and_bias(epilogue, arrays, spec.out_channels)[1]) is not None:
            operands["bias"] = operands["bias"] + bias if "bias" in operands else bias
        if residuals:
            operands["residual"] = jnp.reshape(arrays[residuals[0]], spec.y_shape)
        out, *sums = primitives.convolve_fused(
            jnp.asarray(arrays[x], spec.compute_dtype).reshape(spec.x_shape),
            **operands,
            spec=spec,
            options=layer.options,
            input_activation=_activation(prologue) or fusion.input_activation,
            activation=_activation(epilogue) or fusion.activation,
            moments=bool(moments),
        )
        return [out.reshape(y.aval.shape).astype(graph.dtypes.stored(y)), *(moment.read(sums) for moment in moments)]

    graph.taken.update([layer.op, *(moment.op for moment in moments)])
    inputs = list(dict.fromkeys([x, *others, *operands_of(prologue + epilogue)]))
    outputs = [y, *(moment.op.outputs[0] for moment in moments)]
    return Fused(layer.op.eqn, inputs, layer.op.parent, outputs=outputs, compute=compute)


def _moments_from_input(graph: Graph, layer: Layer) -> Fused | None:
    (x, w), spec = layer.op.inputs, layer.spec
    moments = fusion_moments.moments_of(graph, layer.op.outputs[0], layer.y_channels)
    if not moments or is_split(x) or is_split(w):
        return None

    def compute(arrays: dict[Value, Any]) -> list[Any]:
        sums = fusion_moments.from_input(jnp.asarray(arrays[x], spec.compute_dtype), arrays[w], spec)
        return [moment.read(sums) for moment in moments]

    graph.taken.update(moment.op for moment in moments)
    outputs = [moment.op.outputs[0] for moment in moments]
    return Fused(layer.op.eqn, [x, w], layer.op.parent, outputs=outputs, compute=compute)


def _folded_norm(graph: Graph, op: Op) -> Iterator[tuple[list[Op], Fused]]:
    """If `op` centres a half array for a batch norm, its `(x - mean) * gain + bias` as `x * scale + bias`.

    The gradient then takes two sums over the batch, which XLA computes in one pass, instead of three.
    """
    if op.name != "sub" or graph.dtypes.stored(op.outputs[0]) != jnp.float32:
        return
    x, mean = op.inputs
    axes = [axis for axis, extent in enumerate(mean.aval.shape) if extent != 1]
    half = graph.before_widening(x)
    if len(axes) != 1 or not x.aval.shape or graph.dtypes.stored(half).itemsize != 2:
        return
    channels = Channels.of(x.aval.shape, axes[0])
    first = graph.step(op, x, channels)
    if first is None or not graph.is_free(first):
        return
    steps = [first, *itertools.takewhile(lambda step: step.kind == "affine", graph.after(first.result, channels))]
    if len(steps) < 2 or all(moment.power == 1 for moment in fusion_moments.moments_of(graph, half, channels)):
        return

    def compute(arrays: dict[Value, Any]) -> list[Any]:
        shape = [channels.extent if axis in axes else 1 for axis in range(x.aval.ndim)]
        scale, bias = scale_and_bias(steps, arrays, channels.extent)
        scaled = arrays[x] if scale is None else arrays[x] * scale.reshape(shape)
        return [scaled + bias.reshape(shape)]

    ops = [inner for step in _take(graph, steps) for inner in step.ops]
    eqn = next((inner.eqn for inner in ops if inner.name in ("mul", "div")), op.eqn)
    inputs, outputs = list(dict.fromkeys([x, *operands_of(steps)])), [steps[-1].result]
    yield ops, Fused(eqn, inputs, op.parent, outputs=outputs, compute=compute, is_elementwise=True)


def _take(graph: Graph, steps: list[Step]) -> list[Step]:
    graph.taken.update(op for step in steps for op in step.ops)
    return steps


def _work(steps: Sequence[Step]) -> bool:
    return any(step.kind not in ("view", "cast") for step in steps)


def _activation(steps: Sequence[Step]) -> str | None:
    return next((step.name for step in steps if step.kind == "activation"), None)


def _keeps(graph: Graph, step: Step, dtype: Any) -> bool:
    """Whether the kernel may compute `step` in float32. A cast to a coarser dtype than its own is meant to round."""
    stored = [graph.dtypes.stored(value) for value in (step.source, step.result)]
    return all(fits_float32(each) and holds(each, dtype) for each in stored)


def _is_written(graph: Graph, value: Value, readers: frozenset[Op]) -> bool:
    """Whether `value` is in memory whoever its `readers` are."""
    op = graph.producers.get(value)
    if op is None or op.name in _OPAQUE or not graph.only_feeds(value, readers):
        return True
    return op.name in VIEWS and _is_written(graph, op.inputs[0], frozenset([op]))


def _readers(graph: Graph, value: Value) -> Iterator[tuple[Op, int] | None]:
    """Each op that reads `value` as it is or reshaped, with the operand's index. None is the program's caller."""
    if value in graph.returned:
        yield None
    for op in graph.users[value]:
        if op.name in VIEWS:
            yield from _readers(graph, op.outputs[0])
        else:
            yield from ((op, i) for i, operand in enumerate(op.inputs) if operand is value)


def _must_be_written(graph: Graph, value: Value) -> bool:
    return any(not reader or reader[0].name in _OPAQUE or reader[0] in graph.taken for reader in _readers(graph, value))


def _is_rounded(graph: Graph, value: Value, dtype: Any) -> bool:
    """Whether nothing sees more of `value` than `dtype` holds."""
    if graph.dtypes.stored(value) == dtype:
        return True
    return all(reader and graph.dtypes.read(*reader) == dtype for reader in _readers(graph, value))


def _without_leftovers(ops: list[Op], original: Program) -> list[Op]:
    """Drops the ops that had users in `original` and have none now, such as the squares that moments summed."""
    was_read = {value for op in original.ops for value in op.inputs}
    read, kept = set(original.outputs), []
    for op in reversed(ops):
        if op.eqn.effects or op.bodies or was_read.isdisjoint(op.outputs) or not read.isdisjoint(op.outputs):
            read.update(op.inputs)
            kept.append(op)
    return kept[::-1]
