"""The interpreter that puts jconv's primitives in place of lax's convolutions."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
from jax import lax

from jconv import primitives
from jconv.ir.interpreter import Interpreter, Rule
from jconv.ir.program import Op
from jconv.ops import lax_conv

# Attention counts as a convolution too: policies save both, unless they save only products without batch axes.
_PRODUCTS = (*primitives.PRIMITIVES.values(), primitives.fused_p, primitives.attention.attention_p)


def _route(_: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    return [lax_conv.route(args[0], args[1], op.params)]


class Router(Interpreter):
    rules: ClassVar[Mapping[str, Rule]] = {"conv_general_dilated": _route}

    def checkpoint_policy(self, policy: Callable[..., Any]) -> Callable[..., Any]:
        return knowing_our_convolutions(policy)


@functools.lru_cache(maxsize=64)
def knowing_our_convolutions(policy: Callable[..., Any]) -> Callable[..., Any]:
    """Makes policies such as `dots_saveable` treat jconv's primitives as the lax convolution that they replace."""

    def translated(primitive: Any, *avals: Any, **params: Any) -> Any:
        return policy(lax.conv_general_dilated_p if primitive in _PRODUCTS else primitive, *avals, **params)

    return translated


def products_saveable(primitive: Any, *avals: Any, **params: Any) -> bool:
    """A policy for `jax.checkpoint`: `dots_saveable`, which from outside does not know jconv's convolutions, and those.

    Examples:
      >>> layer = jax.checkpoint(lambda x, w: jnp.sin(jconv.conv(x, w)).sum(), policy=jconv.products_saveable)
      >>> jax.grad(layer)(jnp.ones((1, 8, 4)), jnp.ones((3, 4, 4))).shape
      (1, 8, 4)
    """
    return knowing_our_convolutions(jax.checkpoint_policies.dots_saveable)(primitive, *avals, **params)
