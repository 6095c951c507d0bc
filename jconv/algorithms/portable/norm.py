"""A norm in lax's ops, which XLA fuses as it can. It takes any, and is what `pallas_norm` is compared with."""

from typing import cast

import jax
from jax import lax

from jconv.algorithms.protocol import Problem, Traits
from jconv.norms import Norm
from jconv.squeezes import Squeeze
from jconv.work import Arrays

TRAITS = Traits()


def why_not(problem: Problem) -> None:
    return None


def configs(problem: Problem) -> list[None]:
    return [None]


def workspace_bytes(problem: Problem, config: None) -> int:
    return 0


def run(problem: Problem, config: None, *operands: jax.Array) -> list[jax.Array]:
    norm = cast(Norm, problem.work)
    spec, arrays = norm.spec, dict(zip(norm.operands, operands))
    if isinstance(norm, Squeeze):
        return _sums(norm, arrays)
    if not norm.is_backward:
        stream = norm.stream(arrays)
        if norm.has_branch:  # Or on a GPU, XLA would take the statistics of the stream before it is rounded.
            stream = lax.optimization_barrier(stream)
        y, *statistics = norm.forward(stream, *operands[1:])
        return [y, *[stream] * norm.has_branch, *statistics]
    n = norm.centred(arrays)[0] * arrays["factor"]
    dn, by_name = jax.vjp(norm.finished, n, {name: arrays[name] for name in norm.given})[1](arrays["dy"])
    dx = arrays["factor"] * (dn - n * spec.averaged(dn * n) - (spec.averaged(dn) if spec.is_centred else 0))
    shared = tuple(range(spec.is_modulated, spec.rank + 1))
    whole = dx + arrays["dstream"].astype(dx.dtype) if norm.adds else dx
    by_addend = norm.gain * whole if norm.has_branch else dx
    by_name |= {"x": whole, "branch": by_addend, "input_bias": by_addend.sum(shared, keepdims=True)}
    return [by_name[name].astype(norm.dtype(name)) for name in norm.given]


def _sums(squeeze: Squeeze, arrays: Arrays) -> list[jax.Array]:
    """XLA takes them in two passes. Given one reduction of all three, it would write their terms out first."""
    if squeeze.is_backward:  # Or XLA would keep the forward pass's terms.
        arrays = {**arrays, **lax.optimization_barrier({name: arrays[name] for name in ("scale", "dy")})}
    return [term.sum(squeeze.positions, keepdims=True) for term in squeeze.terms(arrays)]
