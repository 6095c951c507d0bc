"""Finds the layers that int8 can take, each with the steps that go into its one `quantized_conv` call."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jconv.ir import spellings
from jconv.ir.program import Op, Value
from jconv.layout import Layout, Role
from jconv.quantized_work import EXACT_ACTIVATIONS
from jconv.spec import ConvSpec
from jconv.transforms.fusion import affine, steps
from jconv.transforms.fusion.graph import Graph, fits_float32
from jconv.transforms.fusion.steps import Channels, Step

_FEWEST_CHANNELS = 16  # Tensor cores are fed rows of 16 bytes. Any other input would be padded, and gain nothing.
_FEWEST_IN_A_GROUP = 4
_MOST_DEPTHWISE_TAPS = 5  # Along an axis. Larger filters of halves may run on the tensor cores.


def why_not_int8(spec: ConvSpec, activation: str | None) -> str | None:
    """Which layers int8 would not speed up. A depthwise one depends on its neighbours as well."""
    if spec.in_channels < _FEWEST_CHANNELS:
        return f"under {_FEWEST_CHANNELS} input channels"
    if spec.in_channels % _FEWEST_CHANNELS:
        return f"its input channels are no multiple of {_FEWEST_CHANNELS}"
    if spec.out_channels < _FEWEST_CHANNELS:
        return f"under {_FEWEST_CHANNELS} output channels"
    if spec.is_depthwise:
        is_plain = spec.multiplier == 1 and spec.rank <= 2 and max(spec.dilation) == 1 and max(spec.stride) <= 2
        if not is_plain or max(spec.taps) > _MOST_DEPTHWISE_TAPS:
            return "depthwise"
    elif spec.in_channels // spec.groups < _FEWEST_IN_A_GROUP:
        return f"under {_FEWEST_IN_A_GROUP} channels in a group"
    if activation not in (None, *EXACT_ACTIVATIONS):
        return "its activation would take a pass of its own"
    return None


class Read(NamedTuple):
    """An array that a layer reads through `op`: its input, or its residual. Reshaped, it is the spec's `role`."""

    op: Op
    value: Value
    spec: ConvSpec
    role: Role

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape(self.role)

    @property
    def channel_axis(self) -> int:
        """Once reshaped."""
        return self.spec.layout.axes(self.role)[1]

    @property
    def channels(self) -> Channels:
        return Channels.of(self.shape, self.channel_axis)


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    """A convolution, or a matrix product as a 1x1 one, and then `activation(y * gain + bias + residual)`."""

    ops: tuple[Op, ...]  # The product, and perhaps a transposition that belongs to it.
    spec: ConvSpec
    x: Read
    w: Value
    w_order: tuple[int, ...]  # Transposed so, `w` is a reshape of the spec's.
    steps: tuple[Step, ...] = ()

    @property
    def result(self) -> Value:
        return self.steps[-1].result if self.steps else self.ops[-1].outputs[0]

    @property
    def channels(self) -> Channels:
        """Of the result."""
        return Channels.of(self.spec.y_shape, self.spec.layout.y[1])

    @property
    def residual(self) -> Read | None:
        for step in self.steps:
            if step.kind == "residual":
                (op,), (value,) = step.ops, steps.operands_of([step])
                return Read(op, value, self.spec, "y")
        return None

    @property
    def activation(self) -> str | None:
        return next((step.name for step in self.steps if step.kind == "activation"), None)

    @property
    def operands(self) -> list[Value]:
        return [self.x.value, self.w, *steps.operands_of(self.steps)]

    @property
    def keywords(self) -> dict[str, Any]:
        """For `jconv.conv` and its siblings."""
        windows = {name: getattr(self.spec, name) for name in ("stride", "padding", "dilation", "groups", "flip")}
        return windows | {"layout": self.spec.layout.dimension_numbers}

    def folded(self, arrays: Mapping[Value, Any]) -> tuple[jax.Array, jax.Array]:
        """The float32 filter and bias, with every scale and shift folded in.

        That is always safe, unlike in half: each output channel gets an int8 scale of its own anyway.
        """
        spec = self.spec
        gain, bias = jnp.ones(spec.out_channels, jnp.float32), jnp.zeros(spec.out_channels, jnp.float32)
        for step in (step for step in self.steps if step.is_affine):
            term = affine.term_of(step, arrays, spec.out_channels)
            if step.name == "rsub":
                gain, bias = -gain, term - bias
            else:
                apply = getattr(lax, step.name)
                gain, bias = apply(gain, term) if step.kind == "scale" else gain, apply(bias, term)
        w = jnp.asarray(arrays[self.w], jnp.float32).transpose(self.w_order).reshape(spec.w_shape)
        return w * along(gain, spec.layout.w[0], w.ndim), bias


def along(vector: Any, axis: int | None, ndim: int) -> Any:
    """One number, or one for each index along `axis`, shaped to broadcast."""
    return vector.reshape([-1 if i == axis else 1 for i in range(ndim)]) if vector.ndim else vector


def find(graph: Graph, products: Collection[Op], weights: Collection[Value]) -> Iterator[Layer | str]:
    """Each product as a layer, or the reason why it is none. `weights` are the values that no batch affects."""
    taken: set[Op] = set()  # Two layers may lead to one residual sum.
    for op in products:
        layer = _bare(graph, op, weights)
        if isinstance(layer, str):
            yield layer
            continue
        layer = dataclasses.replace(layer, steps=tuple(_epilogue(graph, layer, weights, taken)))
        if not (reason := why_not_int8(layer.spec, layer.activation)):
            taken.update(steps.ops_of(layer.steps))
        yield reason or layer


def numbered(
    graph: Graph, products: Sequence[Op], weights: Collection[Value], numbers: Iterable[int]
) -> dict[int, Layer]:
    """Those of these products that are layers at all, each with the steps that int8 takes in the same pass."""
    found, taken = {}, set[Op]()
    for number in sorted(numbers):
        if isinstance(layer := _bare(graph, products[number], weights), Layer):
            after = _epilogue(graph, layer, weights, taken)
            own = tuple(step for step in after if step.kind != "activation" or step.name in EXACT_ACTIVATIONS)
            taken.update(steps.ops_of(own))
            found[number] = dataclasses.replace(layer, steps=own)
    return found


def _bare(graph: Graph, op: Op, weights: Collection[Value]) -> Layer | str:
    if op not in graph:
        return "inside a loop, a branch or a shard"
    if not all(fits_float32(value.dtype) for value in (*op.inputs, *op.outputs)):
        return "neither float32 nor half"
    if op.name not in ("dot_general", "jconv_forward"):
        return "transposed" if op.name == "jconv_input_grad" else "no plain convolution or matrix product"
    if op.name == "dot_general":
        is_weight = [value in weights for value in op.inputs]
        return _dense(graph, op, is_weight.index(True)) if any(is_weight) else "neither operand is a weight"
    (x, w), spec = op.inputs, op.params["spec"]
    if w not in weights:
        return "its filter depends on the batch"
    return Layer((op,), spec, Read(op, x, spec, "x"), w, tuple(range(w.aval.ndim)))


def _dense(graph: Graph, op: Op, side: int) -> Layer | str:
    """A matrix product whose operand at `side` is its weight."""
    w, x = op.inputs[side], op.inputs[1 - side]
    contracted, (batched, _) = op.params["dimension_numbers"]
    pairs = sorted(zip(contracted[1 - side], contracted[side]))
    if batched or not pairs or pairs[-1][0] - pairs[0][0] >= len(pairs):
        return "no plain convolution or matrix product"
    start, stop, shape = pairs[0][0], pairs[-1][0] + 1, x.aval.shape
    free = [axis for axis in range(w.aval.ndim) if axis not in contracted[side]]
    last, ops = Layout.channels_last(1), [op]
    if stop == len(shape):
        x_axes, batch, cells = last.x, math.prod(shape[:start][:1]), math.prod(shape[1:start])
    else:
        x_axes, batch, cells = (0, 1, 2), math.prod(shape[:start]), math.prod(shape[stop:])
    y_axes = last.y
    if side == 0 and (transposition := _putting_last(graph, op.outputs[0], len(free))):  # As `vmap` of `w @ x` does.
        ops.append(transposition)
    elif side == 0:
        y_axes = (1, 0, 2)
    spec = ConvSpec(
        batch=batch,
        size=(cells,),
        taps=(1,),
        in_channels=math.prod(shape[start:stop]),
        out_channels=math.prod(w.aval.shape[axis] for axis in free),
        groups=1,
        stride=(1,),
        padding=((0, 0),),
        dilation=(1,),
        flip=False,
        layout=Layout(x_axes, last.w, y_axes),
        compute_dtype=x.dtype,
    )
    return Layer(tuple(ops), spec, Read(op, x, spec, "x"), w, (*(axis for _, axis in pairs), *free))


def _putting_last(graph: Graph, value: Value, count: int) -> Op | None:
    """The only reader of `value`, if it moves the first `count` axes to the end."""
    order = (*range(count, value.aval.ndim), *range(count))
    moves = (op for op in graph.users[value] if op.name == "transpose" and tuple(op.params["permutation"]) == order)
    return next((op for op in moves if graph.only_feeds(value, frozenset([op]))), None)


def _epilogue(graph: Graph, layer: Layer, weights: Collection[Value], taken: set[Op]) -> Iterator[Step]:
    has_a_residual = False
    for step in steps.after(graph, layer.result, layer.channels):
        if not taken.isdisjoint(step.ops) or not fits_float32(step.result.dtype) or step.kind == "factor":
            return
        if step.kind == "residual" or (step.is_affine and step.operand not in weights):
            # In a batch of one row, a residual has one number for each channel, and passes for a shift.
            (op,) = step.ops
            other = op.inputs[op.inputs[0] is step.source]
            if has_a_residual or op.name != "add" or other in weights or other.aval.shape != step.result.aval.shape:
                return
            step, has_a_residual = step._replace(kind="residual", operand=other), True
        elif has_a_residual and (step.kind == "scale" or step.name == "rsub"):
            return
        if step.kind == "activation":
            yield step._replace(name=_as_a_relu(graph, step) or step.name)
            return
        yield step


def _as_a_relu(graph: Graph, step: Step) -> str | None:
    """`maximum(x, 0)` and `clip(x, 0, 6)` differ from the ReLUs only in a slope, which inference has no use for."""
    number = lambda value: spellings.scalar(value, graph.producers)
    bounds = {(op.name, *{*map(number, op.inputs)} - {None}) for op in step.ops if number(op.outputs[0]) is None}
    return "relu" if bounds == {("max", 0)} else "relu6" if bounds == {("max", 0), ("min", 6)} else None
