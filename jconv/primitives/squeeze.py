"""The primitives of a `squeezes.Squeeze`. They are each other's transposes, and only the first is planned.

squeeze  (x, *vectors, dy) -> sums, where the forward pass has no `dy`
spread   (x, *vectors, *weights) -> the terms of those sums, weighted and added
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jconv.planning.options import Options
from jconv.primitives import norm, sharding, trio
from jconv.squeezes import SUMS, Squeeze

squeeze_p, spread_p = Primitive("jconv_squeeze"), Primitive("jconv_spread")


def _squeeze(*operands: jax.Array, work: Squeeze, options: Options) -> list[jax.Array]:
    return [term.sum(work.positions, keepdims=True) for term in work.terms(dict(zip(work.operands, operands)))]


def _spread(*operands: jax.Array, work: Squeeze, options: Options) -> list[jax.Array]:
    terms, weights = work.terms(dict(zip(work.given, operands))), operands[-len(SUMS) :]
    return [functools.reduce(jnp.add, map(jnp.multiply, terms, weights)).astype(work.dtype("dy"))]


def _squeeze_transpose(cotangents: Sequence[Any], *arrays: Any, **params: Any) -> list[Any]:
    *known, dy = arrays
    (found,) = spread_p.bind(*known, *map(ad.instantiate_zeros, cotangents), **params)
    return [None] * len(known) + [sharding.sharded_like(found, dy.aval)]


def _spread_transpose(cotangents: Sequence[Any], *arrays: Any, **params: Any) -> list[Any]:
    known, weights = arrays[: -len(SUMS)], arrays[-len(SUMS) :]
    found = zip(squeeze_p.bind(*known, ad.instantiate_zeros(cotangents[0]), **params), weights)
    sums = [sharding.sharded_like(each, w.aval) if ad.is_undefined_primal(w) else None for each, w in found]
    return [None] * len(known) + sums


squeeze_p.def_abstract_eval(norm.types)
spread_p.def_abstract_eval(lambda x, *_, work, options: [x.update(dtype=work.dtype("dy"), weak_type=False)])
ad.primitive_transposes.update({squeeze_p: _squeeze_transpose, spread_p: _spread_transpose})
for _primitive, _meaning in (squeeze_p, _squeeze), (spread_p, _spread):
    trio.give_meaning(_primitive, _meaning)
    batching.fancy_primitive_batchers[_primitive] = functools.partial(norm.batch, _primitive)
