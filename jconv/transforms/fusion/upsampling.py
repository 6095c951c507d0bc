"""Nearest upsampling is folded into the filter of the layer after it, which becomes a transposed layer.

Taps that read copies of one input are added up first. A 3x3 layer after a doubling keeps 4/9 of its products, and the
upsampled array is never written.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jconv import primitives
from jconv.ir.program import Op, Value
from jconv.ops import lax_conv
from jconv.transforms.fusion import card
from jconv.transforms.fusion.graph import Fused, Graph, Rewrite, holds
from jconv.transforms.fusion.layer import CONVOLUTIONS, Layer
from jconv.transforms.fusion.pattern import Pattern

_MOST_FACTOR = 4

# The ops with which `jax.image.resize` and its like work out their indices.
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **dict(add=np.add, sub=np.subtract, mul=np.multiply, div=np.divide, floor=np.floor, lt=np.less),
    "select_n": lambda which, *cases: np.choose(which, cases),
    "convert_element_type": np.asarray,
}


def _match(graph: Graph, op: Op) -> Rewrite | str | None:
    if not isinstance(layer := Layer.of(op, graph), Layer) or layer.work.is_fused or not card.current():
        return None
    spec, x, factors, ops = layer.work.spec, layer.x, [1] * layer.x.aval.ndim, [op]
    while found := _repeat(graph, x):
        x, more, ops = found[0], found[1], [*ops, *found[2]]
        factors = [a * b for a, b in zip(factors, more)]
    batch, channels, *spatial = spec.layout.pick("x", factors)
    if max(spatial) == 1:
        return None
    if batch != 1 or channels != 1 or max(spatial) > _MOST_FACTOR:
        return f"it repeats images or channels too, or more than {_MOST_FACTOR} times"
    if not all(map(graph.is_free, ops[1:])) or not all(graph.only_feeds(o.outputs[0], frozenset(ops)) for o in ops[1:]):
        return "it is pinned, or its result has another user"
    if max(*spec.stride, *spec.dilation, spec.groups) > 1 or spec.flip or max(spec.taps) == 1:
        return "the layer after it is strided, dilated, grouped, flipped or 1x1"
    if not all(0 <= n < taps for edges, taps in zip(spec.padding, spec.taps) for n in edges):
        return "the layer after it crops, or pads as much as its filter is wide"
    size = spec.layout.pick("x", x.aval.shape)[2:]
    stuffed = spec.replace(
        size=tuple((n - 1) * f + 1 for n, f in zip(size, spatial)),
        taps=tuple(taps + f - 1 for taps, f in zip(spec.taps, spatial)),
        padding=tuple((low + f - 1, high + f - 1) for (low, high), f in zip(spec.padding, spatial)),
    )
    adjoint, w = lax_conv.adjoint_of(stuffed, tuple(spatial), tuple(size)), layer.inputs[1]

    def compute(arrays: dict[Value, Any]) -> list[Any]:
        folded = _folded(jnp.asarray(arrays[w], jnp.float32), spec.layout.w[2:], spatial)
        small, dtype = jnp.asarray(arrays[x], spec.compute_dtype), spec.compute_dtype
        return [primitives.convolve("input_grad", small, folded, spec=adjoint, out_dtype=dtype, options=layer.options)]

    return Rewrite(Fused(op.eqn, [x, w], op.parent, outputs=[layer.y], compute=compute), ops, [op])


def _folded(w: Any, axes: Sequence[int], factors: Sequence[int]) -> Any:
    for axis, factor in zip(axes, factors):
        shifts = [[(low, factor - 1 - low) if i == axis else (0, 0) for i in range(w.ndim)] for low in range(factor)]
        w = functools.reduce(lax.add, [jnp.pad(w, edges) for edges in shifts])
    return w


def _repeat(graph: Graph, value: Value) -> tuple[Value, Sequence[int], list[Op]] | None:
    """The array whose elements `value` repeats, how often along each axis, and the ops that do it."""
    op = graph.producers.get(value)
    if op is None or isinstance(op, Fused) or not op.inputs or 0 in value.aval.shape:
        return None
    x, shape = op.inputs[0], value.aval.shape
    if op.name == "convert_element_type" and holds(x.dtype, value.dtype) and x.dtype.itemsize <= 4:
        return (x, [1] * len(shape), [op]) if _repeat(graph, x) else None
    if op.name == "gather":
        return (x, factors, [op]) if (factors := _gathered(graph, op)) else None
    if op.name == "reshape" and not op.params["dimensions"]:
        return _merged(graph, op)
    return None


def _gathered(graph: Graph, op: Op) -> list[int] | None:
    (x, indices), numbers, shape = op.inputs, op.params["dimension_numbers"], op.outputs[0].aval.shape
    if len(numbers.start_index_map) != 1 or numbers.operand_batching_dims or len(shape) != x.aval.ndim:
        return None
    (axis,) = numbers.start_index_map
    others = tuple(i for i in range(len(shape)) if i != axis)
    if tuple(numbers.collapsed_slice_dims) != (axis,) or tuple(numbers.offset_dims) != others:
        return None
    if any(shape[i] != x.aval.shape[i] for i in others) or (rows := _known(graph, indices)) is None:
        return None
    factor = shape[axis] // x.aval.shape[axis]
    is_nearest = np.array_equal(rows.ravel(), np.arange(x.aval.shape[axis]).repeat(factor))
    return [factor if i == axis else 1 for i in range(len(shape))] if is_nearest else None


def _merged(graph: Graph, reshape: Op) -> tuple[Value, Sequence[int], list[Op]] | None:
    """`jnp.repeat` broadcasts along a new axis, and merges that with the one before."""
    x, ops = reshape.inputs[0], [reshape]
    axes, wide = list(range(x.aval.ndim)), x.aval.shape
    shape = reshape.outputs[0].aval.shape
    while len(axes) > len(shape) and (op := graph.producers.get(x)) and (places := _places(op)) is not None:
        x, axes, ops = op.inputs[0], [axes[i] for i in places], [*ops, op]
    if len(axes) != len(shape) or axes[:1] != [0] or axes != sorted(axes):
        return None
    factors = [math.prod(wide[start + 1 : end]) for start, end in zip(axes, [*axes[1:], len(wide)])]
    is_whole = tuple(wide[i] for i in axes) == x.aval.shape and all(isinstance(f, int) for f in factors)
    return (x, factors, ops) if is_whole and tuple(n * f for n, f in zip(x.aval.shape, factors)) == shape else None


def _places(op: Op) -> Sequence[int] | None:
    """Where the axes of its operand lie in its result, if it only adds axes or widens those of 1."""
    if op.name == "broadcast_in_dim":
        return op.params["broadcast_dimensions"]
    if op.name != "tile" and (op.name != "reshape" or op.params["dimensions"]):
        return None
    old, new = op.inputs[0].aval.shape, op.outputs[0].aval.shape
    if op.name == "tile":
        return range(len(old)) if all(n in (1, m) for n, m in zip(old, new)) else None
    rest = iter(enumerate(new))
    places = [next((i for i, m in rest if m == n), -1) for n in old]
    return None if -1 in places else places


def _known(graph: Graph, value: Value, depth: int = 12) -> np.ndarray | None:
    """A vector of indices, or a number, if it is known."""
    op, shape = graph.producers.get(value), value.aval.shape
    if not all(isinstance(n, int) for n in shape) or math.prod(shape) != max(shape[:1], default=1) or not depth:
        return None
    if op is None:
        return (
            None
            if value.constant is None or isinstance(value.constant, jax.core.Tracer)
            else np.asarray(value.constant)
        )
    if op.name == "iota":
        return np.indices(shape, value.dtype)[op.params["dimension"]]
    if op.name not in (*_IN_NUMPY, "broadcast_in_dim") or isinstance(op, Fused):
        return None
    operands = [_known(graph, each, depth - 1) for each in op.inputs]
    if any(each is None for each in operands):
        return None
    if op.name == "broadcast_in_dim":
        return np.resize(operands[0], shape)  # type: ignore[arg-type]
    return np.asarray(_IN_NUMPY[op.name](*operands)).astype(value.dtype)


PATTERN = Pattern("upsampling", CONVOLUTIONS, _match)
