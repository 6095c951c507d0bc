"""Attention, its derivative, and the transpose of that. The first and the last are lowered to cuDNN where it is.

`q` is (..., queries, heads, width). `k` and `v` are (..., keys, heads, width), and may have fewer heads, each of which
serves a run of `q`'s. A bias is (..., heads, queries, keys); its heads and its leading axes may be 1.

Each primitive means exactly its entry in `MEANINGS`, which serves higher derivatives, exports and all other devices.
The last two also take the first one's results, for cuDNN's sake alone.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from jconv import promotion
from jconv.algorithms import Device, cudnn_attention
from jconv.planning import placement
from jconv.primitives import lowering, sharding

attention_p = Primitive("jconv_attention")  # (*operands) -> y, log_sums
tangent_p = Primitive("jconv_attention_tangent")  # (*operands, y, log_sums, *tangents) -> dy
grads_p = Primitive("jconv_attention_grads")  # (*operands, y, log_sums, dy) -> gradients
# Both count the `moving` operands: 3, or 4 with a bias that is differentiated.


def attend(*operands: jax.Array, scale: float) -> jax.Array:
    """`softmax(scale * q @ k.T + bias) @ v`, of half arrays."""
    return attention_p.bind(*sharding.varying_alike(*operands), scale=scale)[0]


def _attention(q: jax.Array, k: jax.Array, v: jax.Array, *bias: jax.Array, scale: float) -> list[jax.Array]:
    k, v = (jnp.repeat(each, q.shape[-2] // k.shape[-2], -2) for each in (k, v))

    def logits() -> jax.Array:  # Each result has its own, so that the fusion pass finds this attention again.
        products = jnp.einsum("...thd,...shd->...hts", q, k, preferred_element_type=jnp.float32)
        return sum((each.astype(jnp.float32) for each in bias), scale * products)

    y = jnp.einsum("...hts,...shd->...thd", jax.nn.softmax(logits()).astype(v.dtype), v)
    return [y, lax.stop_gradient(jax.nn.logsumexp(logits(), -1))]


def _of_the_moving(operands: Sequence[jax.Array], moving: int, scale: float) -> Callable[..., jax.Array]:
    return lambda *moved: _attention(*moved, *operands[moving:], scale=scale)[0]


def _tangent(*arrays: jax.Array, scale: float, moving: int) -> list[jax.Array]:
    return [jax.jvp(_of_the_moving(arrays[: -2 - moving], moving, scale), arrays[:moving], arrays[-moving:])[1]]


def _grads(*arrays: jax.Array, scale: float, moving: int) -> list[jax.Array]:
    return list(jax.vjp(_of_the_moving(arrays[:-3], moving, scale), *arrays[:moving])[1](arrays[-1]))


MEANINGS: dict[Primitive, Callable[..., list[jax.Array]]] = {
    primitive: promotion.standard()(meaning)
    for primitive, meaning in ((attention_p, _attention), (tangent_p, _tangent), (grads_p, _grads))
}


def _attention_type(q: Any, *_: Any, scale: float) -> list[Any]:
    *batch, queries, heads, _width = q.shape
    split = q.sharding.update(spec=PartitionSpec(*q.sharding.spec[: len(batch)]))
    return [q, q.update(shape=(*batch, heads, queries), dtype=jnp.dtype(jnp.float32), sharding=split)]


def _attention_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, scale: float) -> Any:
    y, log_sums = attention_p.bind(*primals, scale=scale)
    moving = 3 if isinstance(tangents[-1], ad.Zero) else len(tangents)
    moved = map(ad.instantiate_zeros, tangents[:moving])
    (dy,) = tangent_p.bind(*primals, y, log_sums, *moved, scale=scale, moving=moving)
    return [y, log_sums], [dy, ad.Zero(jax.typeof(log_sums).to_tangent_aval())]


def _meaning_jvp(primitive: Primitive, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    meaning = functools.partial(MEANINGS[primitive], **params)
    return jax.jvp(meaning, list(primals), list(map(ad.instantiate_zeros, tangents)))


def _tangent_transpose(cotangents: Sequence[Any], *arrays: Any, scale: float, moving: int) -> list[Any]:
    known, dy = arrays[:-moving], ad.instantiate_zeros(cotangents[0])
    grads = grads_p.bind(*known, dy, scale=scale, moving=moving)
    return [None] * len(known) + [g if ad.is_undefined_primal(a) else None for g, a in zip(grads, arrays[-moving:])]


def _grads_transpose(cotangents: Sequence[Any], *arrays: Any, **params: Any) -> list[Any]:
    return [None] * len(arrays[:-1]) + tangent_p.bind(*arrays[:-1], *map(ad.instantiate_zeros, cotangents), **params)


def _batch(primitive: Primitive, axis_data: Any, arrays: Sequence[Any], axes: Sequence[Any], **params: Any) -> Any:
    if all(axis is None for axis in axes):
        results = primitive.bind(*arrays, **params)
        return results, [None] * len(results)
    stacks = [
        lax.broadcast(array, [axis_data.size]) if axis is None else jnp.moveaxis(array, axis, 0)
        for array, axis in zip(arrays, axes)
    ]
    results = primitive.bind(*sharding.batches_alike(*stacks), **params)
    return results, [0] * len(results)


def _on_one_device(primitive: Primitive, *arrays: jax.Array, scale: float, moving: int = 3) -> list[jax.Array]:
    batch, count = arrays[0].shape[:-3], len(arrays) if primitive is attention_p else len(arrays) - 3

    def flat(array: jax.Array) -> jax.Array:
        own, rest = array.shape[: len(batch)], array.shape[len(batch) :]
        return (array if math.prod(own) == 1 else jnp.broadcast_to(array, batch + rest)).reshape(-1, *rest)

    flats = list(map(flat, arrays))
    if (passes := cudnn_attention.find(flats[:count], scale, moving == 4)) is None:
        return MEANINGS[primitive](*arrays, scale=scale, **({"moving": moving} if primitive is grads_p else {}))
    if primitive is attention_p:
        return [result.reshape(batch + result.shape[1:]) for result in passes.forward(*flats)]
    return [grad.reshape(array.shape) for grad, array in zip(passes.backward(*flats, with_bias=moving == 4), arrays)]


def _batch_split(q: Any, device_count: int) -> list[Any] | None:
    """The mesh axes that split each leading axis of `q`, or None if there is no telling."""
    mesh, splits = placement.visible_mesh(q), placement.mesh_axes(q)[:-3]
    if mesh.empty:
        return splits if device_count == 1 else None
    automatic = tuple(axis for axis in mesh.auto_axes if mesh.shape[axis] > 1)
    if not automatic:
        return splits
    is_plain = len(automatic) == 1 and splits and not any(splits) and placement.dividing_axes(mesh, q.shape[0])
    return [automatic, *splits[1:]] if is_plain else None


@promotion.standard()
def _lower_for_cuda(primitive: Primitive, ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    """JAX exports no call to cuDNN, whose form may change."""
    q: Any = ctx.avals_in[0]
    capability = Device.of("cuda").compute_capability or (0, 0)
    is_here = capability >= cudnn_attention.LEAST_CAPABILITY and not ctx.module_context.lowering_parameters.for_export
    if not is_here or (splits := _batch_split(q, lowering.device_count(ctx))) is None:
        return mlir.lower_fun(MEANINGS[primitive])(ctx, *operands, **params)
    mesh = placement.visible_mesh(q)
    axes_of = lambda aval: [axes if n == full else () for axes, n, full in zip(splits, aval.shape, q.shape)]
    partition = lambda aval: PartitionSpec(*(axes or None for axes in axes_of(aval)))

    def on_shard(*arrays: jax.Array) -> list[jax.Array]:
        shared = lambda aval: tuple(a for axes, own in zip(splits, axes_of(aval)) if not own for a in axes)
        results = _on_one_device(primitive, *arrays, **params)
        return [lax.psum(r, shared(aval)) if shared(aval) else r for r, aval in zip(results, ctx.avals_out)]

    def whole(*arrays: jax.Array) -> list[jax.Array]:
        specs: Any = dict(in_specs=tuple(map(partition, ctx.avals_in)), out_specs=list(map(partition, ctx.avals_out)))
        names = {*mesh.explicit_axes, *mesh.auto_axes}
        run = jax.shard_map(on_shard, **specs, axis_names=names, check_vma=False) if names else on_shard
        return list(map(sharding.pinned, run(*arrays), ctx.avals_out))

    with sharding.untyped(ctx.avals_in) as avals:
        return mlir.lower_fun(whole)(ctx.replace(avals_in=avals), *operands)


attention_p.def_abstract_eval(_attention_type)
tangent_p.def_abstract_eval(lambda q, *_, **__: [q])
grads_p.def_abstract_eval(lambda *avals, scale, moving: list(avals[:moving]))
for _primitive, _meaning in MEANINGS.items():
    _primitive.multiple_results = True
    lowering.compile_when_eager(_primitive)
    ad.primitive_jvps[_primitive] = functools.partial(_meaning_jvp, _primitive)
    batching.fancy_primitive_batchers[_primitive] = functools.partial(_batch, _primitive)
    mlir.register_lowering(_primitive, mlir.lower_fun(_meaning))
for _primitive in (attention_p, grads_p):
    mlir.register_lowering(_primitive, functools.partial(_lower_for_cuda, _primitive), platform="cuda")
ad.primitive_jvps[attention_p] = _attention_jvp
ad.primitive_transposes[tangent_p] = _tangent_transpose
ad.primitive_transposes[grads_p] = _grads_transpose
