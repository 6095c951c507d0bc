"""Runs a primitive outside `jit`, by compiling it alone."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive


def compile_when_eager(primitive: Primitive) -> None:
    @functools.partial(jax.jit, static_argnums=0)
    def compiled(params: tuple[tuple[str, Any], ...], *operands: jax.Array) -> Any:
        return primitive.bind(*operands, **dict(params))

    def run_eagerly(*operands: jax.Array, **params: Any) -> Any:
        # On a NaN, `jit` would run the primitive eagerly to find it, and so call this again.
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            results = compiled(tuple(params.items()), *operands)
        if "options" in params and params["options"].interpret:
            jax.block_until_ready(results)  # Ops that wait for these could fill the queue that the interpreter needs.
        _check_like_jax(primitive, jax.tree.leaves(results))
        return results

    primitive.def_impl(run_eagerly)


def _check_like_jax(primitive: Primitive, results: list[jax.Array]) -> None:
    for kind, is_on, test in (("nan", jax.debug_nans.value, jnp.isnan), ("inf", jax.debug_infs.value, jnp.isinf)):
        if is_on and any(jax.device_get(test(result).any()) for result in results):
            raise FloatingPointError(f"invalid value ({kind}) encountered in {primitive.name}")
