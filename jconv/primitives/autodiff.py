"""Derivatives of the primitives.

The sum over `y * forward(x, w)` is linear in each of `x`, `w` and `y`, and each pass is its gradient by one of them.
So a pass is bilinear, and its transpose in either operand is the pass whose result has that operand's role. The three
are closed under differentiation, which keeps derivatives of every order on the fast algorithms.
"""

import functools
from collections.abc import Sequence
from typing import Any, cast

import jax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad

from jconv.planning.options import Options
from jconv.primitives import foresight
from jconv.primitives.fused import fused_p
from jconv.primitives.passes import (
    COMPOSITES,
    PRIMITIVES,
    both_grads_p,
    convolve,
    filter_grad_p,
    input_grad_p,
    jvp_of,
    tangent_p,
)
from jconv.primitives.quantized import quantized_p
from jconv.primitives.sharding import sharded_like
from jconv.spec import ROLES, ConvSpec, Pass

_PASS_THAT_GIVES = {roles[2]: name for name, roles in ROLES.items()}


def _jvp(pass_name: Pass, primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    (a, b), (da, db) = primals, tangents
    product = functools.partial(PRIMITIVES[pass_name].bind, **params)
    out = product(a, b)
    if isinstance(da, ad.Zero):
        return out, product(a, ad.instantiate_zeros(db))
    if isinstance(db, ad.Zero):
        return out, product(da, b)
    if pass_name == "forward" and params["spec"].is_depthwise:
        return out, tangent_p.bind(a, b, da, db, **params)
    return out, product(da, b) + product(a, db)


def _transpose(
    pass_name: Pass, cotangent: Any, a: Any, b: Any, *, spec: ConvSpec, options: Options, **_: Any
) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    by_role = dict(zip(ROLES[pass_name], (a, b, cotangent)))
    wanted = ROLES[pass_name][0 if ad.is_undefined_primal(a) else 1]
    transposed = _PASS_THAT_GIVES[wanted]
    first, second = (by_role[role] for role in ROLES[transposed][:2])
    grad = convolve(transposed, first, second, spec=spec, out_dtype=by_role[wanted].aval.dtype, options=options)
    grad = sharded_like(grad, by_role[wanted].aval.to_ct_aval())
    return [grad, None] if ad.is_undefined_primal(a) else [None, grad]


def _tangent_transpose(dy: Any, x: Any, w: Any, dx: Any, dw: Any, **params: Any) -> list[Any]:
    unknown = [ad.is_undefined_primal(operand) for operand in (x, w, dx, dw)]
    if unknown == [False, False, True, True] and not isinstance(dy, ad.Zero):
        grads = both_grads_p.bind(x, w, dy, spec=params["spec"], options=params["options"])
        return [None, None, *(sharded_like(grad, tangent.aval.to_ct_aval()) for grad, tangent in zip(grads, (dx, dw)))]
    dx_bar, w_bar = _transpose("forward", dy, dx, w, **params) if unknown[2] or unknown[1] else (None, None)
    x_bar, dw_bar = _transpose("forward", dy, x, dw, **params) if unknown[0] or unknown[3] else (None, None)
    return [x_bar, w_bar, dx_bar, dw_bar]


def _both_grads_transpose(cotangents: Sequence[Any], x: Any, w: Any, dy: Any, **params: Any) -> list[Any]:
    """Reached by transposing a vjp, which is linear in `dy`, or else linear in `x` and `w` together."""
    x_bar = w_bar = None
    dy_terms = []
    if ad.is_undefined_primal(dy) or ad.is_undefined_primal(w):
        dy_bar, w_bar = _transpose("input_grad", cotangents[0], dy, w, **params)
        dy_terms.append(dy_bar)
    if ad.is_undefined_primal(dy) or ad.is_undefined_primal(x):
        x_bar, dy_bar = _transpose("filter_grad", cotangents[1], x, dy, **params)
        dy_terms.append(dy_bar)
    dy_terms = [term for term in dy_terms if term is not None]
    return [x_bar, w_bar, sum(dy_terms[1:], dy_terms[0]) if dy_terms else None]


def _composite_jvp(primitive: Primitive, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    return jvp_of(functools.partial(COMPOSITES[primitive], **params), primals, tangents)


def _drop_unused_gradient(used: list[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn]:
    """XLA cannot remove half of a kernel, so a gradient that nothing reads is removed here."""
    (x, w, dy), (dx, dw) = eqn.invars, eqn.outvars
    if all(used):
        return [True] * 3, eqn
    primitive, operands, out = (input_grad_p, [dy, w], dx) if used[0] else (filter_grad_p, [x, dy], dw)
    params = dict(eqn.params, out_dtype=cast(ShapedArray, out.aval).dtype)
    return [used[1], used[0], True], eqn.replace(primitive=primitive, invars=operands, outvars=[out], params=params)


for _name, _primitive in PRIMITIVES.items():
    ad.primitive_jvps[_primitive] = functools.partial(_jvp, _name)
    ad.primitive_transposes[_primitive] = functools.partial(_transpose, _name)
for _primitive in {*COMPOSITES, quantized_p} - {fused_p}:
    ad.primitive_jvps[_primitive] = functools.partial(_composite_jvp, _primitive)
ad.primitive_transposes[tangent_p] = _tangent_transpose
ad.primitive_transposes[both_grads_p] = _both_grads_transpose
foresight.PRUNING[both_grads_p] = _drop_unused_gradient
