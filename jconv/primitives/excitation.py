"""The two halves of squeeze and excitation, with derivatives whose sums in each direction are one `Squeeze`.

Both take `x`, a shift, a scale and a bias, channels last. The shift has no derivative: the bias carries it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jconv.layout import Layout
from jconv.planning.options import Options
from jconv.primitives import sharding
from jconv.primitives.squeeze import spread_p, squeeze_p
from jconv.squeezes import Squeeze, Squeezing
from jconv.work import PROLOGUE, SQUEEZE, Arrays, Work

_BY_X, _PRODUCT = 1, 2  # The passes, beside those of the sums.


def _anew(scale: jax.Array, passes: int) -> jax.Array:
    """What is computed from it, XLA can share with no other pass."""
    return functools.reduce(lambda scale, _: lax.optimization_barrier(scale), range(passes), scale)


def _products(by_image: Sequence[jax.Array], shared: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Stacked, so that the transpose sums them all over the batch in one launch."""
    return jnp.unstack(jnp.stack(by_image) * jnp.stack(shared))


@functools.partial(jax.checkpoint, prevent_cse=False, static_argnums=0)  # Or a loop would save the slopes.
def _tangent_by_x(work: Squeeze, primals: Sequence[Any], dx: jax.Array) -> jax.Array:
    x, shift, scale, bias, *_ = primals
    return jax.jvp(lambda x: work.activated(x, shift, _anew(scale, _BY_X), bias), [x], [dx])[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def squeezed(work: Squeeze, chosen: Options, *operands: jax.Array) -> jax.Array:
    return work.activated(*operands).sum(work.positions, keepdims=True)


@squeezed.defjvp
def _squeezed_jvp(work: Squeeze, chosen: Options, primals: Any, tangents: Any) -> Any:
    (total, by_scale, by_bias), (dx, _, dscale, dbias) = squeeze_p.bind(*primals, work=work, options=chosen), tangents
    by_x = _tangent_by_x(work, primals, dx).sum(work.positions, keepdims=True)
    return total, by_x + sum(_products([by_scale, by_bias], [dscale, dbias]))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def excited(work: Squeeze, chosen: Options, *operands: jax.Array) -> jax.Array:
    x, shift, scale, bias, gate = operands
    return (work.activated(x, shift, _anew(scale, _PRODUCT), bias) * gate).astype(work.dtype("y"))


@excited.defjvp
def _excited_jvp(work: Squeeze, chosen: Options, primals: Any, tangents: Any) -> Any:
    return excited(work, chosen, *primals), _excited_tangent(work, chosen, primals, tangents)


def _excited_tangent(work: Squeeze, chosen: Options, primals: Any, tangents: Any) -> jax.Array:
    (*given, gate), (dx, _, dscale, dbias, dgate) = primals, tangents
    weights = dgate, *_products([gate, gate], [dscale, dbias])
    (by_vectors,) = spread_p.bind(*given, *weights, work=work.replace(is_backward=True), options=chosen)
    by_x = _tangent_by_x(work, primals, dx) * gate
    return (by_x + by_vectors.astype(by_x.dtype)).astype(by_vectors.dtype)


def pooled(layer: Squeezing, chosen: Options, y: jax.Array, arrays: Arrays) -> jax.Array:
    """`squeezed`, where it follows a layer."""
    if "squeeze_scale" not in arrays:
        return layer.pooled(y, arrays)
    layout, last = layer.spec.layout, Layout.channels_last(layer.spec.rank)
    y, (centre, scale, bias) = layout.convert("y", y, last), (lax.broadcast_to_rank(arrays[n], y.ndim) for n in SQUEEZE)
    work = Squeeze.of(y.shape, y.dtype, y.dtype, layer.squeeze_activation)
    return last.convert("y", squeezed(work, chosen, y, -centre, scale, bias), layout)


def tangent_of_h(layer: Work, chosen: Options, arrays: Arrays, tangents: Arrays) -> jax.Array:
    """That of `excited`, where it is a layer's prologue. `tangents` go by the names of their operands."""
    spec, last = layer.spec, Layout.channels_last(layer.spec.rank)
    ones = jnp.ones(spec.in_channels, spec.sum_dtype)
    given = {"input_centre": 0 * ones, "input_scale": ones, "input_bias": 0 * ones, **arrays}
    primals = {name: given[name] for name in ("x", *PROLOGUE, "excitation")}

    def laid_out(named: Arrays) -> list[jax.Array]:
        x, centre, scale, bias, gate = sharding.varying_alike(*named.values())
        vectors = (lax.broadcast_to_rank(vector, x.ndim) for vector in (-centre, scale, bias))
        return [spec.layout.convert("x", x, last), *vectors, spec.layout.convert("x", gate, last)]

    point, moving = laid_out(primals), laid_out({n: tangents.get(n, jnp.zeros_like(a)) for n, a in primals.items()})
    work = Squeeze.of(point[0].shape, spec.compute_dtype, spec.compute_dtype, layer.input_activation)
    return last.convert("x", _excited_tangent(work, chosen, point, moving), spec.layout)
