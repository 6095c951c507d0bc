"""The primitives of a `norms.Norm`. Its value and its gradients are planned, as a convolution's passes are."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import batching
from jax.sharding import PartitionSpec

from jconv.norms import Norm
from jconv.planning.options import Options
from jconv.primitives import sharding, trio
from jconv.work import Arrays


def normalise(norm: Norm, arrays: Arrays, options: Options) -> jax.Array:
    """`y`. Each array must broadcast to its shape in `norm`."""
    operands = (jnp.broadcast_to(arrays[name].astype(norm.dtype(name)), norm.shape(name)) for name in norm.given)
    return norm_p.bind(*sharding.varying_alike(*operands), work=norm, options=options)[0]


def types(x: Any, *_: Any, work: Norm, options: Options) -> list[Any]:
    def like_x(name: str) -> Any:
        kept = (axes if n == full else None for axes, n, full in zip(x.sharding.spec, work.shape(name), x.shape))
        split = x.sharding.update(spec=PartitionSpec(*kept))
        return x.update(shape=work.shape(name), dtype=work.dtype(name), weak_type=False, sharding=split)

    return list(map(like_x, work.results))


norm_p, tangent_p, grads_p = trio.define("norm", lambda *operands, work, options: work.forward(*operands), types)


def batch(primitive: Any, axis_data: Any, arrays: Sequence[Any], axes: Sequence[Any], **params: Any) -> Any:
    """Examples that share their vectors are more images. Otherwise each needs sums of its own, which XLA takes."""
    norm, count = params["work"], axis_data.size
    if all(axis is None for axis in axes):
        results = primitive.bind(*arrays, **params)
        return results, [None] * len(results)
    is_shared = [norm.role(name) == "w" for name in norm.given]
    are_alike = primitive is norm_p and all(axis is None for axis, shared in zip(axes, is_shared) if shared)
    if not (are_alike and isinstance(count, int) and count and jax.sharding.get_abstract_mesh().empty):
        results = jax.vmap(functools.partial(trio.MEANINGS[primitive], **params), tuple(axes))(*arrays)
        return results, [0] * len(results)
    stacked = lambda array, axis: lax.broadcast(array, [count]) if axis is None else jnp.moveaxis(array, axis, 0)
    folded = (a if shared else lax.collapse(stacked(a, axis), 0, 2) for a, axis, shared in zip(arrays, axes, is_shared))
    larger = norm.replace(spec=norm.spec.replace(batch=count * norm.spec.batch))
    results = norm_p.bind(*folded, **params | {"work": larger})
    return [result.reshape(count, -1, *result.shape[1:]) for result in results], [0] * len(results)


for _primitive in norm_p, tangent_p, grads_p:
    batching.fancy_primitive_batchers[_primitive] = functools.partial(batch, _primitive)
