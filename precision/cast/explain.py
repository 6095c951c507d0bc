"""`explain`: the dtype of every op under autocast, and why."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jconv import tables
from jconv.ir import names, source, tracing
from jconv.ir.program import Op, Program
from jconv.transforms.unfuse import unfused
from precision.cast.autocast import paint_call, unwrapped
from precision.cast.painting import Painting
from precision.policy import Policy


@dataclasses.dataclass(frozen=True)
class Row:
    """One op: its primitive, its `file:line` in the user's code, its dtypes under autocast, why, and its layer."""

    op: str
    source: str
    compute_dtype: np.dtype
    out_dtype: np.dtype
    reason: str
    layer: str = ""


class Explanation(tables.Rows[Row]):
    """A sequence of `Row`s that prints as a table."""

    header = ("op", "source", "computes", "gives", "why")
    summary = ("op", "computes", "why")

    def cells(self, row: Row) -> Sequence[str]:
        where = "\n".join(filter(None, [source.shorten(row.source), row.layer]))
        return row.op, where, row.compute_dtype.name, row.out_dtype.name, row.reason


@tracing.takes_no_keywords_for_f
def explain(
    f: Callable[..., Any], *args: Any, policy: Policy | None = None, dtype: DTypeLike | None = None
) -> Explanation:
    """Lists the ops of `f(*args)` in order, each with the dtypes that `autocast` gives it. Runs nothing.

    Args:
      f: any function that `autocast` takes.
      *args: pytrees of arrays or `jax.ShapeDtypeStruct`s. Other leaves are passed as they are.
      policy: as for `autocast`.
      dtype: likewise.

    Returns:
      Rows with `.op`, `.source`, `.compute_dtype`, `.out_dtype`, `.reason` and `.layer` (a name scope, or the path of
      the weight that the op reads). They print as a table, or as a summary if there are many. Control flow has no
      row; the ops inside it have.

    Examples:
      >>> rows = precision.explain(lambda w, x: jnp.exp(x @ w), jnp.eye(2), jnp.ones((3, 2)))
      >>> [(row.op, row.compute_dtype.name) for row in rows]
      [('dot_general', 'float16'), ('exp', 'float32')]
    """
    f, policy = unwrapped(f, policy, dtype)
    call, program, _ = tracing.trace(f, args)
    program = unfused(program)
    layers = names.layer_names(program, [leaf.path for leaf in call.leaves()])
    return Explanation(_rows(program, paint_call(program, call, policy), layers))


def _rows(program: Program, painting: Painting, layers: Mapping[Op, str], held: str | None = None) -> Iterator[Row]:
    for op in program.ops:
        reason = held or painting.choices[op].reason
        for body in op.bodies:
            yield from _rows(body.program, painting, layers, None if body.program in painting.returns else reason)
        if not op.bodies and op.outputs:
            half = painting.policy.dtype
            computes = half if not held and painting.computes_in_half(op) else _own_dtype(op)
            gives = half if painting.is_half(op.outputs[0]) else _dtype(op.outputs[0].aval)
            yield Row(op.name, op.source, computes, gives, reason, layers[op])


def _own_dtype(op: Op) -> np.dtype:
    if "spec" in op.params:
        return op.params["spec"].compute_dtype
    # The last operand is never the condition of a selection; the first is never the index of a slice.
    operands = op.inputs[-1:] if op.name == "select_n" else op.inputs
    return _dtype((operands or op.outputs)[0].aval)


def _dtype(aval: Any) -> np.dtype:
    return getattr(aval, "dtype", np.dtype("void"))  # A token has none.
