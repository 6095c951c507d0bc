"""A norm in lax's ops, which XLA fuses as it can. It takes any, and is what `pallas_norm` is compared with."""

from typing import cast

import jax

from jconv.algorithms.protocol import Problem, Traits
from jconv.norms import Norm

TRAITS = Traits()


def why_not(problem: Problem) -> None:
    return None


def configs(problem: Problem) -> list[None]:
    return [None]


def workspace_bytes(problem: Problem, config: None) -> int:
    return 0


def run(problem: Problem, config: None, *operands: jax.Array) -> list[jax.Array]:
    norm = cast(Norm, problem.work)
    if not norm.is_backward:
        return norm.forward(*operands)
    spec, arrays = norm.spec, dict(zip(norm.operands, operands))
    n = norm.centred(arrays)[0] * arrays["factor"]
    dn, by_name = jax.vjp(norm.finished, n, {name: arrays[name] for name in norm.given})[1](arrays["dy"])
    dx = arrays["factor"] * (dn - n * spec.averaged(dn * n) - (spec.averaged(dn) if spec.is_centred else 0))
    shared = tuple(range(spec.is_modulated, spec.rank + 1))
    by_name |= {"x": dx.astype(spec.in_dtype), "input_bias": dx.sum(shared, keepdims=True)}
    return [by_name[name] for name in norm.given]
