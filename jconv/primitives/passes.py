"""The primitives and their types.

`forward_p(x, w)`, `input_grad_p(dy, w)` and `filter_grad_p(x, dy)` take operands of any dtype, round them to
`spec.compute_dtype`, and return `out_dtype`.

Two composites let one kernel compute both gradients, which reads `dy` once instead of twice. `tangent_p(x, w, dx, dw)`
is the forward pass's whole derivative, so that its transpose is a single `both_grads_p(x, w, dy)`. Each means
exactly its entry in `COMPOSITES`, on which its other rules fall back.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad
from jax.typing import DTypeLike

from jconv.planning.options import Options
from jconv.primitives import sharding
from jconv.spec import PASSES, ROLES, ConvSpec, Pass

PRIMITIVES: dict[Pass, Primitive] = {name: Primitive(f"jconv_{name}") for name in PASSES}
forward_p, input_grad_p, filter_grad_p = PRIMITIVES.values()

tangent_p = Primitive("jconv_tangent")
both_grads_p = Primitive("jconv_both_grads")
both_grads_p.multiple_results = True


def convolve(
    pass_name: Pass, a: jax.Array, b: jax.Array, *, spec: ConvSpec, out_dtype: DTypeLike, options: Options
) -> jax.Array:
    """Binds one pass."""
    return PRIMITIVES[pass_name].bind(
        *sharding.varying_alike(a, b), spec=spec, out_dtype=jnp.dtype(out_dtype), options=options
    )


def spec_of(params: Mapping[str, Any]) -> ConvSpec:
    """From the parameters of any of jconv's primitives."""
    return params["work"].spec if "work" in params else params["spec"]


def _tangent(x: jax.Array, w: jax.Array, dx: jax.Array, dw: jax.Array, **params: Any) -> jax.Array:
    return convolve("forward", dx, w, **params) + convolve("forward", x, dw, **params)


def _both_grads(x: jax.Array, w: jax.Array, dy: jax.Array, **params: Any) -> list[jax.Array]:
    return [
        convolve("input_grad", dy, w, out_dtype=x.dtype, **params),
        convolve("filter_grad", x, dy, out_dtype=w.dtype, **params),
    ]


COMPOSITES: dict[Primitive, Callable[..., Any]] = {tangent_p: _tangent, both_grads_p: _both_grads}


def jvp_of(f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """A JVP rule's results, from a composition. It is differentiated by only those operands that have a tangent."""
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def composition(*values: jax.Array) -> Any:
        moved = dict(zip(moving, values))
        return f(*(moved.get(i, primal) for i, primal in enumerate(primals)))

    return jax.jvp(composition, [primals[i] for i in moving], [tangents[i] for i in moving])


def _pass_type(
    pass_name: Pass, a: ShapedArray, b: ShapedArray, *, spec: ConvSpec, out_dtype: np.dtype, options: Options
) -> ShapedArray:
    role_a, role_b, _ = ROLES[pass_name]
    if (a.shape, b.shape) != (spec.shape(role_a), spec.shape(role_b)):
        raise TypeError(f"operands of shapes {a.shape} and {b.shape} do not fit the {pass_name} pass of {spec}")
    return sharding.result_type(pass_name, spec, a, b, out_dtype)


def _tangent_type(x: ShapedArray, w: ShapedArray, dx: ShapedArray, dw: ShapedArray, **params: Any) -> ShapedArray:
    return _pass_type("forward", dx, w, **params)


def _both_grads_type(x: ShapedArray, w: ShapedArray, dy: ShapedArray, **params: Any) -> list[ShapedArray]:
    return [
        _pass_type("input_grad", dy, w, out_dtype=x.dtype, **params),
        _pass_type("filter_grad", x, dy, out_dtype=w.dtype, **params),
    ]


for _name, _primitive in PRIMITIVES.items():
    _primitive.def_abstract_eval(functools.partial(_pass_type, _name))
tangent_p.def_abstract_eval(_tangent_type)
both_grads_p.def_abstract_eval(_both_grads_type)
