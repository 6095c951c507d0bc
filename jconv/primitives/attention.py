"""Attention, its derivative, and the transpose of that. The first and the last are lowered to cuDNN where it is.

`q` is (..., queries, heads, width). `k` and `v` are (..., keys, heads, width), and may have fewer heads, each of which
serves a run of `q`'s. A bias is (..., heads, queries, keys); its heads and its leading axes may be 1.
They are a `trio`, whose meaning also serves exports and all other devices.
"""

import functools
import math
from collections.abc import Sequence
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
from jconv.primitives import lowering, sharding, trio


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


def _attention_type(q: Any, *_: Any, scale: float) -> list[Any]:
    *batch, queries, heads, _width = q.shape
    split = q.sharding.update(spec=PartitionSpec(*q.sharding.spec[: len(batch)]))
    return [q, q.update(shape=(*batch, heads, queries), dtype=jnp.dtype(jnp.float32), sharding=split)]


def _count_moving(tangents: Sequence[Any]) -> int:
    return 4 if len(tangents) == 4 and not isinstance(tangents[-1], ad.Zero) else 3


attention_p, tangent_p, grads_p = trio.define("attention", _attention, _attention_type, _count_moving)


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
        return trio.MEANINGS[primitive](*arrays, scale=scale, **({"moving": moving} if primitive is grads_p else {}))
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
        return mlir.lower_fun(trio.MEANINGS[primitive])(ctx, *operands, **params)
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


for _primitive in attention_p, tangent_p, grads_p:
    batching.fancy_primitive_batchers[_primitive] = functools.partial(_batch, _primitive)
for _primitive in attention_p, grads_p:
    mlir.register_lowering(_primitive, functools.partial(_lower_for_cuda, _primitive), platform="cuda")
