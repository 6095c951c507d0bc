"""Folds a chain of per-channel shifts and scales into `(x - centre) * scale + bias`, where that is safe for any values.

A shift is never moved past a scale, nor merged with another: `x * s - mean * s` loses as many digits as `x` spends on
its mean, and `x - mean` loses none.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jconv.ir import spellings
from jconv.ir.program import Value
from jconv.transforms.fusion.graph import VIEWS, Graph
from jconv.transforms.fusion.steps import Step

_MODERATE = 2.0**16


class Affine(NamedTuple):
    """Each is float32 `(channels,)`, or None. With a centre there is a bias."""

    centre: jax.Array | None
    scale: jax.Array | None
    bias: jax.Array | None


def why_not(graph: Graph, steps: Sequence[Step]) -> str | None:
    """Of the shifts and scales among `steps`."""
    if not re.fullmatch("(shift)?(scale)*(shift)?", "".join(step.kind for step in steps if step.is_affine)):
        return "its shifts and scales would lose digits as one (x - centre) * scale + bias"
    if sum(not _is_moderate(graph, step.operand) for step in steps if step.kind == "scale" and step.operand) > 1:
        return "the product of two of its scales might leave float32's range"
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


def term_of(step: Step, arrays: Mapping[Any, Any], channels: int) -> jax.Array:
    """A shift's or a scale's operand, as float32 `(channels,)`."""
    return jnp.broadcast_to(jnp.asarray(arrays[step.operand], jnp.float32).reshape(-1), (channels,))


def _is_moderate(graph: Graph, factor: Value) -> bool:
    """Whether it is a known number near 1, or a root, as a norm's deviation is, which has half of the exponents."""
    if (number := spellings.scalar(factor, graph.producers)) is not None:
        return 1 / _MODERATE <= abs(number) <= _MODERATE
    while (op := graph.producers.get(factor)) and op.name in (*VIEWS, "convert_element_type", "pvary"):
        factor = op.inputs[0]
    return op is not None and op.name in ("sqrt", "rsqrt")
