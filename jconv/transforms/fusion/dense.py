"""Reads a matrix product as a 1x1 layer: that of a `Dense`, a `DenseGeneral`, or a `Linear` under `vmap`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import lax

from jconv.ir.program import Op, Value
from jconv.layout import Layout
from jconv.ops.shared import arguments
from jconv.planning import placement
from jconv.spec import ConvSpec
from jconv.transforms.fusion.graph import VIEWS, Graph, is_split

_CHANNELS = -1  # Among the numbers of the axes of rows.
_MOST_ROW_AXES = 4  # A batch, and three more.


class Dense(NamedTuple):
    """Each of its arrays is a reshape of the one that `spec` describes. `y` is the product after `transposes`."""

    spec: ConvSpec
    x: Value
    w: Value
    y: Value
    transposes: Sequence[Op]


def recognise(graph: Graph, op: Op) -> Dense | str | None:
    """None for a product that is no such layer, and a reason for one that must stay lax's."""
    contracted, batch = op.params["dimension_numbers"]
    precision, (lhs, rhs) = op.params["precision"], op.inputs
    if batch[0] or not all(map(_is_a_run, contracted)) or lhs.dtype != rhs.dtype or op.is_backward:
        return None
    if op.params.get("out_sharding") is not None or isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return "it shards its output, or names an algorithm"
    mesh = placement.visible_mesh(lhs.aval, rhs.aval)
    if placement.size(mesh, mesh.auto_axes) > 1:
        return "automatic sharding may be splitting its weights; make the mesh's axes explicit, or use shard_map"
    index = _weights_index(graph, op)
    x, w, x_axes, w_axes = op.inputs[1 - index], op.inputs[index], contracted[1 - index], contracted[index]
    rows, features = ([n for i, n in enumerate(v.aval.shape) if i not in a] for v, a in ((x, x_axes), (w, w_axes)))
    if not rows or not features or (w_axes[0] and w_axes[-1] != w.aval.ndim - 1):
        return None
    if is_split(w) or any(x.aval.sharding.spec[1:]) or (is_split(x) and not x_axes[0]):
        return "more than its batch is split over the mesh"
    x_order, y_order = [*range(len(rows))], [*range(len(rows))]
    x_order.insert(x_axes[0], _CHANNELS)
    y_order.insert(index * len(rows), _CHANNELS)
    y, transposes = op.outputs[0], list[Op]()
    while len(features) == 1 and (transpose := _sole_transpose(graph, y)):
        y, y_order = transpose.outputs[0], [y_order[i] for i in transpose.params["permutation"]]
        transposes.append(transpose)
    if len(rows) > _MOST_ROW_AXES:
        if x_order != y_order or x_order[-1] != _CHANNELS or is_split(x):
            return f"it has more than {_MOST_ROW_AXES} axes of rows, which are split or lie after its channels"
        rows = [rows[0], math.prod(rows[1:])]
        x_order = y_order = [0, 1, _CHANNELS]
    ones = (1,) * max(len(rows) - 1, 1)
    w_layout = (Layout.channels_first if w_axes[0] else Layout.channels_last)(len(ones))
    spec = ConvSpec(
        batch=rows[0],
        size=tuple(rows[1:]) or ones,
        taps=ones,
        in_channels=math.prod(x.aval.shape[i] for i in x_axes),
        out_channels=math.prod(features),
        groups=1,
        stride=ones,
        padding=((0, 0),) * len(ones),
        dilation=ones,
        flip=False,
        layout=Layout(_axes(x_order), w_layout.w, _axes(y_order)),
        compute_dtype=x.dtype,
        precision=arguments.precision(precision or lax.Precision.DEFAULT),
    )
    return Dense(spec, x, w, y, transposes)


def maker(graph: Graph, value: Value) -> Op | None:
    """The op that writes `value`. A matrix product writes its result in any order of axes."""
    first = op = graph.producers.get(value)
    while op is not None and op.name == "transpose" and _sole_transpose(graph, op.inputs[0]):
        op = graph.producers.get(op.inputs[0])
    return op if op is not None and op.name == "dot_general" else first


def _is_a_run(axes: Sequence[int]) -> bool:
    return bool(axes) and list(axes) == list(range(axes[0], axes[0] + len(axes)))


def _weights_index(graph: Graph, op: Op) -> int:
    """Either reading gives the same values. Weights come straight from an argument, and are seldom the larger."""
    given = [_is_given(graph, value) for value in op.inputs]
    if given[0] != given[1]:
        return int(given[1])
    if 0 in op.params["dimension_numbers"][0][1] and op.inputs[0].aval.ndim >= op.inputs[1].aval.ndim:
        return 1
    return int(_size(op.inputs[1]) <= _size(op.inputs[0]))


def _size(value: Value) -> Any:
    return value.aval.size if isinstance(value.aval.size, int) else math.inf


def _is_given(graph: Graph, value: Value) -> bool:
    while (op := graph.producers.get(value)) and op.name in (*VIEWS, "convert_element_type", "transpose", "pvary"):
        value = op.inputs[0]
    return op is None


def _sole_transpose(graph: Graph, value: Value) -> Op | None:
    """`vmap` writes one to bring its axis to the front."""
    op = next(iter(graph.users[value]), None)
    if op is None or op.name != "transpose" or not graph.is_free(op) or not graph.only_feeds(value, frozenset([op])):
        return None
    return op if graph.dtypes.stored(op.outputs[0]) == graph.dtypes.stored(value) else None


def _axes(order: Sequence[int]) -> tuple[int, ...]:
    """Those of a `Layout`. A lone axis of rows is the batch, and gets one of length 1 after it."""
    order = list(order)
    if len(order) == 2:
        order.insert(order.index(0) + 1, 1)
    return tuple(map(order.index, (0, _CHANNELS, *range(1, len(order) - 1))))
