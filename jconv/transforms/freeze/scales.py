"""Folds the constant per-channel scales that follow a convolution or a matrix product into its weights.

A fold is made only where it is safe for any input: the product must not lose digits, or range, that it had before.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jconv import primitives
from jconv.ir.program import Op, Program, Value
from jconv.transforms.freeze import ranges
from jconv.transforms.freeze.constants import ConstantReader, Constants
from jconv.transforms.freeze.ranges import Fate
from jconv.transforms.fusion import affine, steps
from jconv.transforms.fusion.graph import Dtypes, Fused, Graph, fits_float32, holds
from jconv.transforms.fusion.steps import Channels, Step

# A shift before a scale is folded as `y * scale - mean * scale`, whose terms cancel. This much costs a norm's result,
# which is near 1, five bits at most.
_MOST_CANCELLED = 32
_MOST_SHRUNK = 32  # Likewise, what a weight may lose by becoming subnormal.
_MOST_BIAS = 1024  # In float16. A larger one might bring back into range what the product lost to infinity.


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
    x_bound: float | None  # The largest input, if the scaled product must be shown not to overflow.

    @property
    def result(self) -> Value:
        return self.steps[-1].result

    @property
    def shifts(self) -> bool:
        return any(step.kind == "shift" for step in self.steps)


class ScaleFolder(ConstantReader):
    def run(self, program: Program, args: Sequence[Any]) -> list[Any]:
        return super().run(_folded(program, Constants.of_call(program, args)), args)


def _folded(program: Program, constants: Constants) -> Program:
    graph = Graph(program, Dtypes())
    fates = ranges.fates(graph)
    folds = [fold for op in program.ops for p in _products(op) if (fold := _find(graph, constants, fates, p))]
    if not folds:
        return program
    values = [value for fold in folds for value in (fold.w, *steps.operands_of(fold.steps))]
    results = constants.compute(values, lambda arrays: [_weights(fold, dict(zip(values, arrays))) for fold in folds])
    made = [(fold, w, bias) for fold, (w, bias, is_accurate) in zip(folds, results) if jax.device_get(is_accurate)]
    biases = _merged(graph, {fold.result: (fold, bias) for fold, _, bias in made if fold.shifts})
    replaced: dict[Op, list[Op]] = {}
    for fold, w, _ in made:
        replaced.update((op, []) for op in steps.ops_of(fold.steps))
        replaced[fold.product.op] = [_with_weights(fold, Value(jax.typeof(w), w), biases.get(fold.result))]
    return Program(program.inputs, [new for op in program.ops for new in replaced.get(op, [op])], program.outputs)


def _merged(graph: Graph, shifted: dict[Value, tuple[_Fold, jax.Array]]) -> dict[Value, np.ndarray]:
    """The biases. Where two half products are summed, the first takes both, so that the second can be its residual.

    The products were rounded to half, which costs any sum with them far more than adding the biases in float32 does.
    """
    biases = {value: jax.device_get(bias) for value, (_, bias) in shifted.items()}
    for op in graph.ops:
        if op.name == "add" and len({*op.inputs} & {*shifted}) == 2:
            (first, _), (second, _) = map(shifted.__getitem__, op.inputs)
            kinds = {(f.product.y_axis, f.product.op.outputs[0].aval, f.result.aval) for f in (first, second)}
            (_, product, result), *others = kinds
            is_private = all(graph.only_feeds(value, frozenset([op])) for value in op.inputs)
            is_widened = product.shape == result.shape and product.dtype.itemsize < result.dtype.itemsize
            if is_private and is_widened and not others:
                biases[first.result] = biases[first.result] + biases.pop(second.result)
    return biases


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


def _find(graph: Graph, constants: Constants, fates: dict[Value, Fate], product: _Product) -> _Fold | None:
    op, (y,) = product.op, product.op.outputs
    w = op.inputs[product.operand]
    if w not in constants.values or y in constants.values or not all(map(fits_float32, (product.dtype, y.aval.dtype))):
        return None

    def can_fold(step: Step) -> bool:
        is_linear = not step.computes or (step.is_affine and step.operand in constants.values)
        return is_linear and fits_float32(step.result.aval.dtype) and holds(step.result.aval.dtype, product.dtype)

    channels = Channels.of(y.aval.shape, product.y_axis)
    run = list(itertools.takewhile(can_fold, steps.after(graph, y, channels)))
    if not any(step.kind == "scale" or step.name == "rsub" for step in run):
        return None
    fate = fates[run[-1].result] if y.aval.dtype == jnp.float16 else Fate.LOST
    if fate is Fate.KEPT:
        return None  # The product would have to write float32, which costs more than the scale.
    cast = graph.producers.get(w)
    is_rounding = cast and cast.name == "convert_element_type" and w.aval.dtype == product.dtype
    if cast and is_rounding and holds(cast.inputs[0].aval.dtype, w.aval.dtype):
        w = cast.inputs[0]
    x_bound = ranges.bound(graph, op.inputs[1 - product.operand]) if fate is Fate.SUMMED else None
    return _Fold(product, w, run, x_bound)


def _weights(fold: _Fold, arrays: dict[Value, Any]) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The new weights and bias, and whether they are as accurate as the steps."""
    axis, limits = fold.product.w_axis, jnp.finfo(fold.product.dtype)
    w = jnp.asarray(arrays[fold.w], jnp.float32)
    scale, bias, fits = jnp.ones(w.shape[axis], w.dtype), jnp.zeros(w.shape[axis], w.dtype), jnp.array(True)
    for step in (step for step in fold.steps if step.is_affine):
        term = affine.term_of(step, arrays, w.shape[axis])
        if step.kind == "scale":
            is_zero = (scale == 0) | (term == 0)
            scale, bias = (scale * term, bias * term) if step.name == "mul" else (scale / term, bias / term)
            fits &= jnp.all((jnp.abs(bias) <= _MOST_CANCELLED) & ((scale != 0) | is_zero))
        else:
            fits &= jnp.all(jnp.abs(bias) <= _MOST_CANCELLED)
            scale, bias = (-scale, term - bias) if step.name == "rsub" else (scale, getattr(lax, step.name)(bias, term))
    others = [i for i in range(w.ndim) if i != axis]
    scaled = w * jnp.expand_dims(scale, others)
    fits &= _keeps_digits(w, scale, others, limits) & jnp.all(jnp.abs(scaled) <= float(limits.max))
    if limits.dtype == jnp.float16:
        fits &= jnp.all(jnp.abs(bias) <= _MOST_BIAS)
    if fold.x_bound is not None:
        largest = fold.x_bound * jnp.abs(scaled).sum(others) + jnp.abs(bias)
        fits &= jnp.all((jnp.abs(scale) <= 1) | (largest <= float(limits.max)))
    return scaled.astype(limits.dtype), bias, fits


def _keeps_digits(w: jax.Array, scale: jax.Array, others: Sequence[int], limits: Any) -> jax.Array:
    """Whether the scaled weights are about as precise in the product's dtype as `w` is."""
    tiny, factor = float(limits.tiny), jnp.abs(jnp.expand_dims(scale, others))
    # A scale can take a channel's weights out of float16's range: ConvNeXt's start at 1e-6.
    sizes = jnp.abs(w) * factor
    keeps = (sizes.max(others, keepdims=True, initial=0) >= tiny / 2) | (factor >= 1) | ~w.any(others, keepdims=True)
    # Or its small weights alone, which may be those that meet the large inputs.
    keeps &= (sizes >= tiny / _MOST_SHRUNK) | (factor >= 1 / _MOST_SHRUNK) | (jnp.abs(w) < tiny * float(limits.eps) / 2)
    if limits.bits < 32:
        # Weights that half holds exactly, as it does a stencil's, may cancel exactly. Rounded, they would not.
        is_exact = lambda w: (lax.reduce_precision(w, 8, limits.nmant) == w).all(others, keepdims=True)
        keeps &= ~is_exact(w) | is_exact(w * factor)
    return jnp.all(keeps | (factor == 0))


def _with_weights(fold: _Fold, w: Value, bias: np.ndarray | None) -> Fused:
    """The product with new weights, and then the bias, as one op in place of it and its steps."""
    (op, index, _, y_axis, _), result = fold.product, fold.result.aval
    inputs = [w if i == index else value for i, value in enumerate(op.inputs)]

    def compute(arrays: dict[Value, Any]) -> list[Any]:
        (y,) = op.bind([arrays[value] for value in inputs])
        y = y.astype(jnp.promote_types(y.dtype, result.dtype))
        if bias is not None:
            y += jnp.expand_dims(bias.astype(y.dtype), [i for i in range(y.ndim) if i != y_axis])
        return [y.astype(result.dtype).reshape(result.shape)]

    return Fused(op.eqn, inputs, op.parent, outputs=[fold.result], compute=compute)
