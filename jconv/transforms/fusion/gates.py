"""Squeeze and excitation: a norm's activation is summed over each image, and then multiplied by a gate for each.

XLA computes no dear activation twice, so it would write the activation and its slope in float32, for their several
readers. Here each pass over memory starts again from the norm's half input. All sums are taken by image, so that XLA
takes those of a pass together.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jconv import activations
from jconv.ir.program import Op, Value
from jconv.transforms.fusion import affine, card, dense, steps
from jconv.transforms.fusion.graph import OPAQUE, Fused, Graph, Rewrite
from jconv.transforms.fusion.pattern import Pattern
from jconv.transforms.fusion.steps import Channels, Step

_Activated = Callable[..., jax.Array]  # Of the input, a centre, a scale and a bias.
_BY_X, _PRODUCT, _BY_VECTORS = 1, 2, 3  # The passes, beside that of the sum.


def _match(graph: Graph, op: Op) -> Rewrite | str | None:
    h, *gate = sorted(op.inputs, key=lambda value: value.aval.shape != op.outputs[0].aval.shape)
    shape = h.aval.shape
    if not card.current() or not graph.is_free(op) or op.is_backward or not all(isinstance(n, int) for n in shape):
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
    activation, (result,) = activations.resolve("activation", run[-1].name), op.outputs

    def activated(x: jax.Array, centre: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
        return activation((x.astype(jnp.float32) - centre) * scale + bias)

    def compute(arrays: dict[Value, Any]) -> list[Any]:
        folded = affine.with_a_fixed_centre(affine.fold(run, arrays, shape[axis]))
        centre, *moving = (jnp.expand_dims(vector, [i for i in range(len(shape)) if i != axis]) for vector in folded)
        each_image = jnp.zeros_like(arrays[x].sum(axes, keepdims=True), jnp.float32)
        operands = arrays[x], centre, *(vector + each_image for vector in moving)
        if gate:
            out = _excited(activated, *operands, jnp.asarray(arrays[gate[0]], jnp.float32))
        else:
            out = _squeezed(activated, tuple(axes), *operands).squeeze(axes)
        return [out.astype(graph.dtypes.stored(result))]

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


def _tangent_by_x(activated: _Activated, primals: Sequence[Any], dx: jax.Array) -> jax.Array:
    x, centre, scale, bias, *_ = primals
    return jax.jvp(lambda x: activated(x, centre, _anew(scale, _BY_X), bias), [x], [dx])[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _squeezed(activated: _Activated, axes: tuple[int, ...], *operands: jax.Array) -> jax.Array:
    return activated(*operands).sum(axes, keepdims=True)


@_squeezed.defjvp
def _squeezed_jvp(activated: _Activated, axes: tuple[int, ...], primals: Any, tangents: Any) -> Any:
    """Each sum has a scale and a bias of its own, so its slopes by them are sums of the forward pass."""
    (x, centre, scale, bias), (dx, _, dscale, dbias), one = primals, tangents, jnp.ones_like(primals[2])
    squeezed = lambda scale, bias: activated(x, centre, scale, bias).sum(axes, keepdims=True)
    total, by_scale = jax.jvp(lambda scale: squeezed(scale, bias), [scale], [one])
    _, by_bias = jax.jvp(lambda bias: squeezed(scale, bias), [bias], [one])
    return total, _tangent_by_x(activated, primals, dx).sum(axes, keepdims=True) + by_scale * dscale + by_bias * dbias


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _excited(activated: _Activated, *operands: jax.Array) -> jax.Array:
    x, centre, scale, bias, gate = operands
    return activated(x, centre, _anew(scale, _PRODUCT), bias) * gate


@_excited.defjvp
def _excited_jvp(activated: _Activated, primals: Any, tangents: Any) -> Any:
    (x, centre, scale, bias, gate), (dx, _, *moving) = primals, tangents
    excited = lambda scale, bias, gate: activated(x, centre, scale, bias) * gate
    _, by_vectors = jax.jvp(excited, [_anew(scale, _BY_VECTORS), bias, gate], moving)
    return _excited(activated, *primals), _tangent_by_x(activated, primals, dx) * gate + by_vectors


PATTERN = Pattern("gate", ("reduce_sum", "mul"), _match)
