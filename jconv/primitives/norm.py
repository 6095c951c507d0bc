"""The primitives of a `norms.Norm`. Its value and its gradients are planned, as a convolution's passes are."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching
from jax.sharding import PartitionSpec

from jconv.norms import Norm
from jconv.planning.options import Options
from jconv.primitives import sharding, trio
from jconv.work import Arrays


def normalise(norm: Norm, arrays: Arrays, options: Options) -> jax.Array:
    """`y`. Each array must broadcast to its shape in `norm`."""
    return norm_p.bind(*_operands(norm, arrays), work=norm, options=options)[0]


def normalise_and_hand_on(norm: Norm, arrays: Arrays, options: Options) -> tuple[jax.Array, jax.Array]:
    """`y`, and a stream whose gradient the norm's backward pass adds to its own. One with a branch must call this."""
    y, stream, *_ = norm_p.bind(*_operands(norm, arrays), work=norm, options=options, hands_on=True)
    return y, stream if jax.typeof(stream) == jax.typeof(arrays["x"]) else norm.stream(arrays)


def _operands(norm: Norm, arrays: Arrays) -> list[jax.Array]:
    operands = (jnp.broadcast_to(arrays[name].astype(norm.dtype(name)), norm.shape(name)) for name in norm.given)
    return sharding.varying_alike(*operands)


def types(x: Any, *_: Any, work: Norm, options: Options) -> list[Any]:
    def like_x(name: str) -> Any:
        kept = (axes if n == full else None for axes, n, full in zip(x.sharding.spec, work.shape(name), x.shape))
        split = x.sharding.update(spec=PartitionSpec(*kept))
        return x.update(shape=work.shape(name), dtype=work.dtype(name), weak_type=False, sharding=split)

    return [like_x(name) for name in work.results if name != "stream"]


norm_p, tangent_p, grads_p = trio.define(
    "norm",
    lambda *operands, work, options: work.forward(*operands),
    types,
    handed=lambda *operands, work, options: work.stream(dict(zip(work.given, operands))),
)
_jvp_at_the_operands = ad.primitive_jvps[norm_p]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    """A stream with nothing added has the derivatives of its terms, so it alone is saved."""
    if not (norm := params["work"]).has_branch:
        return _jvp_at_the_operands(primals, tangents, **params)
    _, stream, *kept = results = norm_p.bind(*primals, **params)
    nothing = lambda array: ad.Zero(jax.typeof(array).to_tangent_aval())
    others = (nothing(each) if name in norm.addends else each for name, each in zip(norm.given[1:], primals[1:]))
    arrays = map(ad.instantiate_zeros, (stream, *others, *kept, *tangents))
    hands_on = not all(isinstance(each, ad.Zero) for each in _terms_of_the_stream(norm, tangents))
    found = tangent_p.bind(*arrays, moving=len(tangents), **params | {"hands_on": hands_on})
    return results, [*found, *map(nothing, results[len(found) :])]


def _terms_of_the_stream(norm: Norm, by_operand: Sequence[Any]) -> Sequence[Any]:
    return by_operand[: 1 + len(norm.addends) * norm.has_branch]


ad.primitive_jvps[norm_p] = _jvp


def batch(primitive: Any, axis_data: Any, arrays: Sequence[Any], axes: Sequence[Any], **params: Any) -> Any:
    """A stream whose terms the examples share stays one."""
    if all(axis is None for axis in axes):
        results = primitive.bind(*arrays, **params)
        return results, [None] * len(results)
    norm, first = params["work"], -params["moving"] if primitive is tangent_p else 0
    hands_on = primitive is not grads_p and params.get("hands_on")
    if not hands_on or any(axis is not None for axis in _terms_of_the_stream(norm, axes[first:])):
        return _batch_all(primitive, axis_data, arrays, axes, **params)
    (y, *rest), _ = _batch_all(primitive, axis_data, arrays, axes, **params | {"hands_on": norm.has_branch})
    kept = rest[norm.has_branch :]
    return [y, norm.stream(dict(zip(norm.given, arrays[first:]))), *kept], [0, None, *[0] * len(kept)]


def _batch_all(primitive: Any, axis_data: Any, arrays: Sequence[Any], axes: Sequence[Any], **params: Any) -> Any:
    """Examples that share their vectors are more images. Otherwise each needs sums of its own, which XLA takes."""
    norm, count = params["work"], axis_data.size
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
