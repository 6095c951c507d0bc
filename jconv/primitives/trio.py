"""Three primitives for one function, so that its value and its gradients can each be lowered to a kernel.

    value    (*operands) -> y, *saved
    tangent  (*operands, *kept, *tangents) -> dy
    grads    (*operands, *kept, dy) -> gradients

The last two are each other's transposes, by the first `moving` operands. `kept` are the value's last two results, which
only a kernel reads. Each means exactly its entry in `MEANINGS`, which serves higher derivatives and other passes.

With `hands_on=True`, the first operand follows `y` as a result, and its tangent follows `dy`. Whatever else reads that
operand may read this result instead, and `grads` then adds their gradient to its own. `handed` may make that result
a linear function of several operands.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from jconv import promotion
from jconv.primitives import eager

Meaning = Callable[..., list[jax.Array]]

MEANINGS: dict[Primitive, Meaning] = {}
_KEPT = 2


def define(
    name: str,
    meaning: Meaning,
    types: Callable[..., list[Any]],
    count_moving: Callable[[Sequence[Any]], int] = len,
    handed: Callable[..., jax.Array] = lambda first, *_, **params: first,
) -> tuple[Primitive, Primitive, Primitive]:
    """They have all rules but `vmap`'s, and are lowered as their meanings. `count_moving` sees the tangents.

    `meaning` gets what is `handed` on in place of the first operand.
    """
    value_p, tangent_p, grads_p = (Primitive(f"jconv_{name}{suffix}") for suffix in ("", "_tangent", "_grads"))

    def value(*operands: jax.Array, hands_on: bool = False, **params: Any) -> list[jax.Array]:
        first = handed(*operands, **params)
        return with_handed(meaning(first, *operands[1:], **params), first, hands_on)

    def of_the_moving(operands: Sequence[jax.Array], moving: int, hands_on: bool, params: Any) -> Meaning:
        return lambda *moved: value(*moved, *operands[moving:], hands_on=hands_on, **params)[: 1 + hands_on]

    def tangent(*arrays: jax.Array, moving: int, hands_on: bool = False, **params: Any) -> list[jax.Array]:
        function = of_the_moving(arrays[: -_KEPT - moving], moving, hands_on, params)
        return jax.jvp(function, arrays[:moving], arrays[-moving:])[1]

    def grads(*arrays: jax.Array, moving: int, hands_on: bool = False, **params: Any) -> list[jax.Array]:
        known, cotangents = arrays[: -1 - hands_on], list(arrays[-1 - hands_on :])
        return list(jax.vjp(of_the_moving(known[:-_KEPT], moving, hands_on, params), *arrays[:moving])[1](cotangents))

    def value_type(*avals: Any, hands_on: bool = False, **params: Any) -> list[Any]:
        return with_handed(types(*avals, **params), avals[0], hands_on)

    def tangent_type(*avals: Any, moving: int, **params: Any) -> list[Any]:
        return value_type(*avals[: -_KEPT - moving], **params)[: 1 + params.get("hands_on", False)]

    def value_jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        results, moving = value_p.bind(*primals, **params), count_moving(tangents)
        moved, params = map(ad.instantiate_zeros, tangents[:moving]), _unless_zero(tangents[0], params)
        found = tangent_p.bind(*primals, *results[-_KEPT:], *moved, moving=moving, **params)
        return results, [*found, *(ad.Zero(jax.typeof(still).to_tangent_aval()) for still in results[len(found) :])]

    def tangent_transpose(cotangents: Sequence[Any], *arrays: Any, moving: int, **params: Any) -> list[Any]:
        known, params = arrays[:-moving], _unless_zero(cotangents[-1], params)
        if isinstance(cotangents[0], ad.Zero) and params.pop("hands_on", False):  # Zero times a NaN in `y` is no zero.
            handing = lambda *moved: handed(*moved, *known[moving:-_KEPT], **params)
            gradients = jax.vjp(handing, *known[:moving])[1](cotangents[1])
        else:
            given = map(ad.instantiate_zeros, cotangents[: 1 + params.get("hands_on", False)])
            gradients = grads_p.bind(*known, *given, moving=moving, **params)
        found = zip(gradients, arrays[-moving:])
        return [None] * len(known) + [grad if ad.is_undefined_primal(array) else None for grad, array in found]

    def grads_transpose(cotangents: Sequence[Any], *arrays: Any, **params: Any) -> list[Any]:
        known = arrays[: -1 - params.get("hands_on", False)]
        found = zip(tangent_p.bind(*known, *map(ad.instantiate_zeros, cotangents), **params), arrays[len(known) :])
        return [None] * len(known) + [each if ad.is_undefined_primal(array) else None for each, array in found]

    for primitive, function in (value_p, value), (tangent_p, tangent), (grads_p, grads):
        give_meaning(primitive, function)
    value_p.def_abstract_eval(value_type)
    tangent_p.def_abstract_eval(tangent_type)
    grads_p.def_abstract_eval(lambda *avals, moving, **_: list(avals[:moving]))
    ad.primitive_jvps[value_p] = value_jvp
    ad.primitive_transposes.update({tangent_p: tangent_transpose, grads_p: grads_transpose})
    return value_p, tangent_p, grads_p


def give_meaning(primitive: Primitive, meaning: Meaning) -> None:
    """It is then run, differentiated and lowered as that."""
    primitive.multiple_results, MEANINGS[primitive] = True, promotion.standard()(meaning)
    eager.compile_when_eager(primitive)
    ad.primitive_jvps[primitive] = functools.partial(_meaning_jvp, primitive)
    mlir.register_lowering(primitive, mlir.lower_fun(MEANINGS[primitive]))


def with_handed(results: Sequence[Any], handed: Any, hands_on: bool = True) -> list[Any]:
    return [results[0], *[handed] * hands_on, *results[1:]]


def _unless_zero(handed: Any, params: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in params.items() if name != "hands_on" or not isinstance(handed, ad.Zero)}


def _meaning_jvp(primitive: Primitive, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    meaning = functools.partial(MEANINGS[primitive], **params)
    return jax.jvp(meaning, list(primals), list(map(ad.instantiate_zeros, tangents)))
