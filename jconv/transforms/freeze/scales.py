"""Folds the constant per-channel scales that follow a convolution or a matrix product into its weights."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jconv import primitives
from jconv.ir.program import Op, Program, Value
from jconv.transforms.freeze.constants import ConstantReader, Constants, needed
from jconv.transforms.fusion.driver import Fused
from jconv.transforms.fusion.graph import (
    Channels,
    Dtypes,
    Graph,
    Step,
    fits_float32,
    holds,
    operands_of,
    scale_and_bias,
)


class _Product(NamedTuple):
    """`op` is linear in its input at `operand`, whose axis `w_axis` is its result's `y_axis`."""

    op: Op
    operand: int
    w_axis: int
    y_axis: int
    dtype: np.dtype  # To which it rounds that operand.


class _Fold(NamedTuple):
    product: _Product
    w: Value  # As it was before any cast, so that it is rounded only once.
    steps: list[Step]


class ScaleFolder(ConstantReader):
    def run(self, program: Program, args: Sequence[Any]) -> list[Any]:
        return super().run(_folded(program, Constants.of_call(program, args)), args)


def _folded(program: Program, constants: Constants) -> Program:
    graph = Graph(program, Dtypes())
    folds = [fold for op in program.ops for p in _products(op) if (fold := _find(graph, constants, p))]
    if not folds:
        return program
    values = [value for fold in folds for value in (fold.w, *operands_of(fold.steps))]
    results = constants.compute(values, lambda arrays: [_weights(fold, dict(zip(values, arrays))) for fold in folds])
    replaced: dict[Op, list[Op]] = {}
    for (product, _, steps), (w, bias, is_accurate) in zip(folds, results):
        if np.asarray(is_accurate):
            inputs = list(product.op.inputs)
            inputs[product.operand] = Value(jax.typeof(w), w)
            replaced.update((op, []) for step in steps for op in step.ops)
            replaced[product.op] = [
                dataclasses.replace(product.op, inputs=inputs),
                _add(product, bias, steps[-1].result),
            ]
    return Program(program.inputs, [new for op in program.ops for new in replaced.get(op, [op])], program.outputs)


def _products(op: Op) -> list[_Product]:
    """The ways to read `op` as a layer whose weights have an axis of output channels."""
    spec: Any = op.params.get("spec")
    if op.eqn.primitive is primitives.forward_p:
        return [_Product(op, 1, spec.layout.w[0], spec.layout.y[1], spec.compute_dtype)]
    if op.eqn.primitive is primitives.input_grad_p:
        has_axis = spec.groups == 1 or (spec.is_depthwise and spec.multiplier == 1)
        return [_Product(op, 1, spec.layout.w[spec.groups == 1], spec.layout.x[1], spec.compute_dtype)] * has_axis
    if op.name != "dot_general":
        return []
    contracted, batch = op.params["dimension_numbers"]
    found = []
    for index, y_axis in enumerate((len(batch[0]), op.outputs[0].aval.ndim - 1)):
        aval = op.inputs[index].aval
        free = set(range(aval.ndim)) - {*contracted[index], *batch[index]}
        # Weights that are narrower than the input are multiplied exactly, and would not be once scaled.
        if len(free) == 1 and aval.dtype == op.inputs[1 - index].aval.dtype:
            found.append(_Product(op, index, free.pop(), y_axis, aval.dtype))
    return found


def _find(graph: Graph, constants: Constants, product: _Product) -> _Fold | None:
    op, (y,) = product.op, product.op.outputs
    w = op.inputs[product.operand]
    if w not in constants.values or y in constants.values or not all(map(fits_float32, (product.dtype, y.aval.dtype))):
        return None

    def can_fold(step: Step) -> bool:
        is_linear = step.kind in ("view", "cast") or (step.kind == "affine" and step.operand in constants.values)
        return is_linear and fits_float32(step.result.aval.dtype) and holds(step.result.aval.dtype, product.dtype)

    steps = list(itertools.takewhile(can_fold, graph.after(y, Channels.of(y.aval.shape, product.y_axis))))
    if not any(step.name in ("mul", "div", "rsub") for step in steps):
        return None
    # What was scaled in float32 may not fit the float16 that the product writes. A norm's result does.
    widens = y.aval.dtype == jnp.float16 and steps[-1].result.aval.dtype == jnp.float32
    if widens and not _normalises(graph, steps):
        return None
    cast = graph.producers.get(w)
    is_rounding = cast and cast.name == "convert_element_type" and w.aval.dtype == product.dtype
    if cast and is_rounding and holds(cast.inputs[0].aval.dtype, w.aval.dtype):
        w = cast.inputs[0]
    return _Fold(product, w, steps)


def _normalises(graph: Graph, steps: list[Step]) -> bool:
    ops, _ = needed(list(graph.producers.values()), operands_of(steps), ())
    return any(op.name in ("sqrt", "rsqrt") for op in ops)


def _weights(fold: _Fold, arrays: dict[Value, Any]) -> tuple[jax.Array, jax.Array | None, jax.Array]:
    """The new weights and bias, and whether their dtypes hold them.

    A scale can take weights out of float16's range: ConvNeXt's start at 1e-6. A channel that is negligible beside the
    largest, as a dead one is, may lose its digits.
    """
    _, _, axis, _, dtype = fold.product
    w = jnp.asarray(arrays[fold.w], jnp.float32)
    others = [i for i in range(w.ndim) if i != axis]
    scale, bias = scale_and_bias(fold.steps, arrays, w.shape[axis])
    exact, limits = w * jnp.expand_dims(scale, others), jnp.finfo(dtype)
    sizes, eps = jnp.abs(exact).max(others, initial=0), float(limits.eps)
    largest = sizes.max(initial=0)
    errors = jnp.minimum(sizes, float(limits.tiny) * eps / 2)  # From underflow, at most.
    fits = (largest <= float(limits.max)) & jnp.all(errors <= eps * jnp.maximum(sizes, eps * largest))
    if bias is not None:
        fits &= jnp.all(jnp.abs(bias) <= float(jnp.finfo(fold.product.op.outputs[0].aval.dtype).max))
    return exact.astype(dtype), bias, fits


def _add(product: _Product, bias: jax.Array | None, result: Value) -> Fused:
    (y,), dtype = product.op.outputs, result.aval.dtype

    def compute(arrays: dict[Value, Any]) -> list[Any]:
        out = arrays[y].astype(jnp.promote_types(y.aval.dtype, dtype))
        if bias is not None:
            out += jnp.expand_dims(bias.astype(out.dtype), [i for i in range(out.ndim) if i != product.y_axis])
        return [out.astype(dtype).reshape(result.aval.shape)]

    return Fused(product.op.eqn, [y], product.op.parent, outputs=[result], compute=compute)
