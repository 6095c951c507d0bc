"""Squeeze and excitation: a norm's activation is summed over each image, and then multiplied by a gate for each.

XLA computes no dear activation twice, so it would write the activation and its slope in float32, for their several
readers. Here each pass over memory starts again from the norm's half input. Under differentiation, the sums of each
direction are one `Squeeze`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jconv.ir.program import Op, Value
from jconv.planning import options
from jconv.planning.options import Options
from jconv.primitives import sharding
from jconv.primitives.requests import why_no_kernel_for
from jconv.primitives.squeeze import spread_p, squeeze_p
from jconv.squeezes import Squeeze
from jconv.transforms.fusion import affine, card, dense, epilogue, steps
from jconv.transforms.fusion.graph import OPAQUE, Fused, Graph, Rewrite
from jconv.transforms.fusion.pattern import Pattern
from jconv.transforms.fusion.steps import Channels, Step

_BY_X, _PRODUCT = 1, 2  # The passes, beside those of the sums.


def _match(graph: Graph, op: Op) -> Rewrite | str | None:
    h, *gate = sorted(op.inputs, key=lambda value: value.aval.shape != op.outputs[0].aval.shape)
    shape = h.aval.shape
    if not card.current() or not graph.is_free(op) or op.is_backward:
        return None
    if not all(isinstance(n, int) and n for n in shape):
        return None
    axes = [i for i, n in enumerate(gate[0].aval.shape) if n == 1] if gate else op.params["axes"]
    kept = [i for i, n in enumerate(shape) if i not in axes and n > 1]
    if len(kept) != 2 or not any(shape[i] > 1 for i in axes) or (gate and shape != op.outputs[0].aval.shape):
        return None
    runs = ((axis, _norm_and_activation(graph, graph.before_widening(h), Channels.of(shape, axis))) for axis in kept)
    axis, run = next((pair for pair in runs if pair[1]), (0, []))
    if not run:
        return None
    x = graph.before_widening(run[0].source)
    dtype, maker = graph.dtypes.stored(x), dense.maker(graph, x)
    if dtype.itemsize != 2 or (maker and maker.name not in OPAQUE):
        return "its norm's input is no half array in memory"
    for why in filter(None, [affine.why_not(graph, run), *(steps.why_not_in_kernel(graph, s, dtype) for s in run)]):
        return why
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
        out = jnp.moveaxis((_excited if gate else _squeezed)(work, chosen, *operands), (0, -1), ends)
        return [(out if gate else out.squeeze(axes)).astype(graph.dtypes.stored(result))]

    inputs = list(dict.fromkeys([x, *steps.operands_of(run), *gate]))
    return Rewrite(Fused(op.eqn, inputs, op.parent, outputs=[result], compute=compute), [op], [op])


def _norm_and_activation(graph: Graph, h: Value, channels: Channels) -> list[Step]:
    """The steps that give `h`, from the first shift or scale on. Nothing if they are others."""
    last = next((step for step in steps.into(graph, h, channels) if step.kind == "activation"), None)
    run = [last] if last else []
    for step in steps.before(graph, last.ops, last.source, channels) if last else ():
        if not step.is_affine and step.kind != "cast":
            break
        run.insert(0, step)
    return run if any(step.kind == "scale" for step in run) else []


def _anew(scale: jax.Array, passes: int) -> jax.Array:
    """What is computed from it, XLA can share with no other pass."""
    return functools.reduce(lambda scale, _: lax.optimization_barrier(scale), range(passes), scale)


def _products(by_image: Sequence[jax.Array], shared: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Stacked, so that the transpose sums them all over the batch in one launch."""
    return jnp.unstack(jnp.stack(by_image) * jnp.stack(shared))


def _tangent_by_x(work: Squeeze, primals: Sequence[Any], dx: jax.Array) -> jax.Array:
    x, shift, scale, bias, *_ = primals
    return jax.jvp(lambda x: work.activated(x, shift, _anew(scale, _BY_X), bias), [x], [dx])[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _squeezed(work: Squeeze, chosen: Options, *operands: jax.Array) -> jax.Array:
    return work.activated(*operands).sum(work.positions, keepdims=True)


@_squeezed.defjvp
def _squeezed_jvp(work: Squeeze, chosen: Options, primals: Any, tangents: Any) -> Any:
    (total, by_scale, by_bias), (dx, _, dscale, dbias) = squeeze_p.bind(*primals, work=work, options=chosen), tangents
    by_x = _tangent_by_x(work, primals, dx).sum(work.positions, keepdims=True)
    return total, by_x + sum(_products([by_scale, by_bias], [dscale, dbias]))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _excited(work: Squeeze, chosen: Options, *operands: jax.Array) -> jax.Array:
    x, shift, scale, bias, gate = operands
    return (work.activated(x, shift, _anew(scale, _PRODUCT), bias) * gate).astype(work.dtype("y"))


@_excited.defjvp
def _excited_jvp(work: Squeeze, chosen: Options, primals: Any, tangents: Any) -> Any:
    (*given, gate), (dx, _, dscale, dbias, dgate) = primals, tangents
    weights = dgate, *_products([gate, gate], [dscale, dbias])
    (by_vectors,) = spread_p.bind(*given, *weights, work=work.replace(is_backward=True), options=chosen)
    by_x = _tangent_by_x(work, primals, dx) * gate
    return _excited(work, chosen, *primals), (by_x + by_vectors.astype(by_x.dtype)).astype(by_vectors.dtype)


PATTERN = Pattern("gate", ("reduce_sum", "mul"), _match)
