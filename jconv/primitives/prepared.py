"""A frozen layer's result, made from a prepared filter by ops that round, or are kernels, and so have no derivative.

`prepared_p.bind(y, *arrays, layer=layer)` is `y`, with the derivatives of `layer(*arrays)`. A `custom_jvp` would not
do: `scan` drops its rule while taking a gradient, and the derivatives of that gradient would be zero.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Layer = Callable[..., jax.Array]

prepared_p = Primitive("jconv_prepared")


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, layer: Layer) -> tuple[jax.Array, jax.Array]:
    moving = {i: tangent for i, tangent in enumerate(tangents) if i and not isinstance(tangent, ad.Zero)}
    moved = lambda given: layer(*(given.get(i, primals[i]) for i in range(1, len(primals))))
    return prepared_p.bind(*primals, layer=layer), jax.jvp(moved, [{i: primals[i] for i in moving}], [moving])[1]


def _batch(_: Any, arrays: Sequence[Any], axes: Sequence[Any], *, layer: Layer) -> tuple[jax.Array, Any]:
    mapped = layer if axes[0] is None else jax.vmap(layer, tuple(axes[1:]), axes[0])
    return prepared_p.bind(*arrays, layer=mapped), axes[0]


prepared_p.def_impl(lambda y, *_, layer: y)
prepared_p.def_abstract_eval(lambda y, *_, layer: y)
mlir.register_lowering(prepared_p, lambda ctx, y, *_, layer: [y])
ad.primitive_jvps[prepared_p] = _jvp
batching.fancy_primitive_batchers[prepared_p] = _batch
