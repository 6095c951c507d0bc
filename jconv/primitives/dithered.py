"""Puts `jconv.dither` into a backward pass, and leaves values and tangents as they are.

`dithered_p` is the identity, on a tangent. Only its transpose dithers.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jconv import dither

dithered_p = Primitive("jconv_dithered")


def narrowed(wide: jax.Array, dtype: np.dtype) -> jax.Array:
    """A tangent of `dtype` again. If that is half, its gradient is dithered before it joins any other of `wide`."""
    return (dithered_p.bind(wide, half=dtype) if dtype.itemsize == 2 else wide).astype(dtype)


@jax.custom_jvp
def forked(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`x` twice. The second is for readers whose share of its gradient is small."""
    return x, x


@forked.defjvp
def _forked_jvp(primals: Any, tangents: Any) -> Any:
    (x,), (dx,) = primals, tangents
    wide = dx.astype(jnp.promote_types(x.dtype, jnp.float32))
    return (x, x), (narrowed(wide, x.dtype), wide.astype(x.dtype))


def _transpose(grad: Any, _: Any, *, half: np.dtype) -> list[Any]:
    """Whichever axis has the channels, the sum of the indices runs through the dither's levels within each."""
    if isinstance(grad, ad.Zero):
        return [grad]
    along = lambda axis: [extent if i == axis else 1 for i, extent in enumerate(grad.shape)]
    diagonals = sum((lax.broadcasted_iota(jnp.int32, along(axis), axis) for axis in range(grad.ndim)), jnp.int32(0))
    return [grad * dither.factors(diagonals, half)]


dithered_p.def_impl(lambda wide, *, half: wide)
dithered_p.def_abstract_eval(lambda wide, *, half: wide)
mlir.register_lowering(dithered_p, lambda ctx, wide, *, half: [wide])
ad.deflinear2(dithered_p, _transpose)
batching.defvectorized(dithered_p)
