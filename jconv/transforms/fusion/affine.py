"""Folds a chain of per-channel shifts and scales into `(x - centre) * scale + bias`, where that is safe for any values.

A shift is never moved past a scale, nor merged with another: `x * s - mean * s` loses as many digits as `x` spends on
its mean, and `x - mean` loses none.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jconv.ir import spellings
from jconv.ir.program import Value
from jconv.transforms.fusion.graph import VIEWS, Graph, fits_float32
from jconv.transforms.fusion.steps import Step

_MODERATE = 16  # In powers of two.


class Affine(NamedTuple):
    """Each is float32 `(channels,)`, or None. With a centre there is a bias."""

    centre: jax.Array | None
    scale: jax.Array | None
    bias: jax.Array | None


def why_not(graph: Graph, steps: Sequence[Step]) -> str | None:
    """Of the shifts and scales among `steps`."""
    if not re.fullmatch("(shift)?(scale)*(shift)?", "".join(step.kind for step in steps if step.is_affine)):
        return "its shifts and scales would lose digits as one (x - centre) * scale + bias"
    if not _can_be_merged(graph, [step.operand for step in steps if step.kind == "scale" and step.operand]):
        return "the product of its scales might leave float32's range"
    return None


def fold(steps: Sequence[Step], arrays: Mapping[Value, Any], channels: int) -> Affine:
    steps, centre, scale, bias = [step for step in steps if step.is_affine], None, None, None
    for step in steps:
        term = term_of(step, arrays, channels)
        if step.kind == "scale":
            scale = (lax.mul if step.name == "mul" else lax.div)(jnp.ones_like(term) if scale is None else scale, term)
            continue
        if step.name == "rsub":
            scale = -(jnp.ones_like(term) if scale is None else scale)
        if step is steps[-1]:
            bias = -term if step.name == "sub" else term
        else:
            centre, bias = -term if step.name == "add" else term, jnp.zeros_like(term)
    return Affine(centre, scale, bias)


def with_a_fixed_centre(folded: Affine) -> tuple[jax.Array, jax.Array, jax.Array]:
    """All three. The bias carries the centre's derivatives, which then need no sum of their own."""
    zeros = jnp.zeros_like(next(vector for vector in folded if vector is not None))
    centre, scale, bias = (zeros + neutral if v is None else v for v, neutral in zip(folded, (0, 1, 0)))
    fixed = lax.stop_gradient(centre)
    drift = (centre - fixed) * scale  # Zero, but for its derivatives.
    return fixed, scale, bias - jnp.where(jnp.isfinite(drift), drift, 0)


def term_of(step: Step, arrays: Mapping[Any, Any], channels: int) -> jax.Array:
    """A shift's or a scale's operand, as float32 `(channels,)`."""
    return jnp.broadcast_to(jnp.asarray(arrays[step.operand], jnp.float32).reshape(-1), (channels,))


def _can_be_merged(graph: Graph, factors: Sequence[Value]) -> bool:
    """Whether they are no more than a norm's: a gain, a root, which has half of the exponents, and numbers near 1."""
    numbers = [spellings.scalar(factor, graph.producers) for factor in factors]
    exponents = [abs(math.log2(abs(number))) if number else math.inf for number in numbers]
    others = [factor for factor, exponent in zip(factors, exponents) if not exponent <= _MODERATE]
    has_a_root = any(_is_a_root(graph, factor) for factor in others)
    return len(others) <= 1 + has_a_root and sum(each for each in exponents if each <= _MODERATE) <= _MODERATE


def _is_a_root(graph: Graph, factor: Value) -> bool:
    while (op := graph.producers.get(factor)) and op.name in (*VIEWS, "convert_element_type", "pvary"):
        factor = op.inputs[0]
    return op is not None and op.name in ("sqrt", "rsqrt") and fits_float32(factor.dtype)
