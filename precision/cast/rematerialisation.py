"""Finds the stretches of float32 arithmetic between half ops: norms, activation functions, softmax.

Differentiated as it stands, such a stretch saves several float32 arrays as large as its half input. Under
`jax.checkpoint` it saves that input alone, and the backward pass recomputes the rest in registers, in the kernel that
needs it. Statistics are saved, since to recompute them would take another pass over memory.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jconv.ir.program import Op, Program
from precision.cast.painting import Painting, is_float32
from precision.policy import Policy

# These stay inside a stretch. Cut there, a norm would round each part's gradient, and lose the statistics' small share.
_SUMS_OVER_NAMED_AXES = frozenset(["psum", "psum_invariant"])
_REDUCTIONS = frozenset(["reduce_sum", "reduce_max", "reduce_min", "reduce_prod"]) | _SUMS_OVER_NAMED_AXES
_NEVER_REPEATED = frozenset().union(
    ["cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "reduce_window_sum", "approx_top_k", "sort", "top_k"],
    ["gather", "scatter", "scatter-add", "device_put", "name", "optimization_barrier", "relayout"],
    ["all_gather", "all_gather_invariant", "all_to_all", "pmax", "pmin", "ppermute"],
)
_CHEAP = (
    Policy().infer | Policy().clear | Policy().deny | {"convert_element_type", "pvary", "and", "or"}
) - _NEVER_REPEATED
_TRANSCENDENTAL = (Policy().deny & _CHEAP) - _REDUCTIONS - {"integer_pow", "square"}
_GROWING = frozenset(["broadcast_in_dim", "concatenate", "pad", "stack", "tile"])
# A run on so small a part of the largest array, such as a norm's statistics, would be repeated for nothing.
_NEGLIGIBLE = 256


def split(program: Program, painting: Painting) -> Iterator[tuple[list[Op], bool]]:
    """Cuts `program` into runs of ops, and says of each whether it should be recomputed."""

    def is_cheap(op: Op) -> bool:
        is_listed = all(inner.name in _CHEAP or inner.name == "custom_jvp_call" for inner in op.walk())
        return op.name in _SUMS_OVER_NAMED_AXES or (is_listed and not op.eqn.effects)

    def saves_float32(op: Op) -> bool:
        linear = op.name in ("add", "sub") or op.name in painting.policy.clear or op.bodies
        reads = painting.choices[op].reads if op in painting.choices else ()
        floats = [read for value, read in zip(op.inputs, reads) if is_float32(value)]
        return not linear and not all(floats) and not painting.activations.isdisjoint(op.inputs)

    negligible = _largest(program.ops) // _NEGLIGIBLE
    for cheap, group in itertools.groupby(program.ops, is_cheap):
        ops = list(group)
        saves = cheap and any(saves_float32(inner) for op in ops for inner in op.walk())
        yield ops, saves and max(_largest(ops), _largest(ops, "inputs")) > negligible


def is_costly(ops: Sequence[Op]) -> bool:
    """Whether XLA must be kept from merging the recomputation with the forward pass.

    It repeats cheap arithmetic in each kernel of its own accord, and there a barrier would only prevent fusions. But it
    would store a float32 `erf` or `exp` of a whole activation rather than compute it twice.
    """
    largest = _largest(ops)
    costly = (inner for op in ops for inner in op.walk() if inner.name in _TRANSCENDENTAL)
    return any(4 * _size(op.outputs[0].aval.shape) > largest for op in costly)


def saving_statistics(ops: Sequence[Op]) -> Callable[..., bool]:
    """The checkpoint policy for a run: it saves the results of reductions, and all else that is small."""
    largest = _largest(ops)

    def policy(primitive: Any, *avals: Any, **_: Any) -> bool:
        if primitive.name in _REDUCTIONS:
            return True
        extents = itertools.zip_longest(*(map(_size, zip(aval.shape)) for aval in avals), fillvalue=1)
        return primitive.name not in _GROWING and 4 * math.prod(map(max, extents)) <= largest

    return policy


def _largest(ops: Sequence[Op], side: str = "outputs") -> int:
    values = (value for op in ops for value in getattr(op, side))
    return max((_size(getattr(value.aval, "shape", ())) for value in values), default=0)


def _size(shape: Sequence[Any]) -> int:
    """The number of elements, with a guess for a symbolic batch size."""
    return math.prod(32 if jax.export.is_symbolic_dim(extent) else extent for extent in shape)
