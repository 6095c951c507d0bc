"""How close a function's forward values come to the largest that their half dtype holds."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jconv import tables
from jconv.ir import names, source, tracing
from jconv.ir.program import Op, Program, Value
from jconv.transforms.unfuse import unfused
from precision.cast.autocast import paint_call, unwrapped
from precision.cast.painting import Painting
from precision.check import faults
from precision.check.lifting import halves_used, has_half, is_float, is_half, product_dtypes
from precision.check.probe import Probe
from precision.check.simulation import phase_of
from precision.check.verify import policy_for
from precision.policy import PRODUCTS, Policy

_SHOWN_LAYERS = 10
# A mask, such as `finfo(float16).min`, is at the edge of the range on purpose. It is an entry this low that no
# product went into, and that is added or selected. The signs are those with which each operand reaches the result.
_MASK = -9984  # -1e4 in bfloat16.
_MASK_SIGNS = {"add": (1, 1), "sub": (1, -1), "select_n": (1, 1, 1)}
_KEEP_A_MASK = Policy().clear | {"add", "sub", "convert_element_type"}


class Peak(NamedTuple):
    """The op of one layer that comes closest to overflow."""

    headroom: float
    largest: float
    layer: str
    source: str
    op: str


@dataclasses.dataclass(frozen=True, repr=False)
class Health(tables.Printable):
    """What a `Monitor` measured on one step. It prints as a table by layer, the least headroom first.

    Attributes:
      step: the step.
      headroom: the least ratio of the half dtype's largest value to a forward value that is stored in it. Under 1, the
        value overflows. Infinite if nothing is in half.
      source: `file:line` of that op in the user's code.
      layer: its name scope, or the path of the weight that it reads; "" if it has neither.
      scale: the loss scale; None without one.
      skipped: how many steps in a row have been skipped.
    """

    step: int
    headroom: float
    source: str
    layer: str
    scale: float | None
    skipped: int
    _peaks: tuple[Peak, ...]

    def scalars(self) -> dict[str, float]:
        """For a logger: "headroom", "loss_scale", "skipped", and "headroom/<layer>" for each layer."""
        scale = {} if self.scale is None else {"loss_scale": self.scale}
        layers = {f"headroom/{_name(peak)}": peak.headroom for peak in self._peaks}
        return {"headroom": self.headroom, **scale, "skipped": float(self.skipped), **dict(sorted(layers.items()))}

    def table(self, full: bool = False) -> tables.Table:
        """What is printed: the layers with the least headroom, or with `full` all of them."""
        shown = self._peaks if full else self._peaks[:_SHOWN_LAYERS]
        rows = [(p.layer, source.shorten(p.source), p.op, f"{p.largest:.3g}", f"{p.headroom:.3g}") for p in shown]
        found = (
            f"headroom {self.headroom:.3g} at {faults.place(self.source, self.layer)}" if rows else "no op is in half"
        )
        scale = "" if self.scale is None else f"; loss scale {self.scale:g}"
        notes = [f"The closest of {len(self._peaks)} layers; .table(full=True) shows each."]
        header = "layer", "source", "op", "largest", "headroom"
        return tables.Table(header, rows, f"Step {self.step}: {found}{scale}.", notes * (shown != self._peaks))


class Gauge:
    """Measures one kind of call. It runs the forward pass in float32, so a value that overflows still has a size."""

    def __init__(
        self, f: Callable[..., Any], args: Sequence[Any], policy: Policy | None, dtype: DTypeLike | None
    ) -> None:
        call, program, _ = tracing.trace(unwrapped(f, policy, dtype)[0], args)
        program = unfused(program)
        self._painting = paint_call(program, call, policy_for(f, policy, dtype, product_dtypes(program)))
        self._layers = names.layer_names(program, [leaf.path for leaf in call.leaves()])
        self._program, self._given = program, _given(program)
        self._probe = Probe(program, functools.partial(_sizes, self._painting, self._given), np.maximum)

    def read(self, arrays: Sequence[Any], step: int, scale: float | None, skipped: int) -> Health:
        rows, peaks = self._probe(arrays), dict[str, Peak]()
        masked = {value for op, (*_, applies_mask) in rows.items() if applies_mask for value in op.outputs}
        masked = _reached(self._program, masked, lambda op: op.name in _KEEP_A_MASK) | self._given
        for op, (overall, unmasked, _) in rows.items():
            if not (largest := overall if masked.isdisjoint(op.outputs) else unmasked):
                continue
            limit = min(float(jnp.finfo(half).max) for half in halves_used(op) or [self._painting.policy.dtype])
            layer = self._layers[op].removeprefix("after ")
            peak = Peak(limit / float(largest), float(largest), layer, op.source, op.name)
            peaks[_name(peak)] = min(peaks.get(_name(peak), peak), peak, key=lambda peak: peak.headroom)
        ranked = tuple(sorted(peaks.values(), key=lambda peak: peak.headroom))
        least = ranked[0] if ranked else Peak(math.inf, 0, "", "?", "")
        return Health(step, least.headroom, least.source, least.layer, scale, skipped, ranked)


def _name(peak: Peak) -> str:
    return peak.layer or source.shorten(peak.source)


def _sizes(painting: Painting, given: set[Value], op: Op, args: Sequence[Any], results: Sequence[Any]) -> Any:
    """The largest value that `op` brings into half; the same but for masks; and whether it applies a mask."""
    if phase_of(op) == "backward":
        return None
    reads = painting.choices[op].reads if op in painting.choices else [False] * len(args)
    # An operand that is half already was measured where it was made, unless it is a weight or a batch.
    is_product = op.name in PRODUCTS and has_half(op)
    stored = [
        (x, value)
        for x, value, read in zip(args, op.inputs, reads)
        if (read and not painting.is_half(value)) or (is_product and (value in given or not is_half(value.aval)))
    ]
    if op.name not in painting.policy.clear:
        stored += [
            (x, value) for x, value in zip(results, op.outputs) if painting.is_half(value) or is_half(value.aval)
        ]
    # A given scalar, such as the bound of a clip, does not grow.
    arrays = [x for x, value in stored if is_float(x) and (value.aval.shape or value not in given)]
    signs = zip(_MASK_SIGNS.get(op.name, ()), args, op.inputs)
    terms = [sign * x for sign, x, value in signs if is_float(x) and value in given]
    return _row(arrays, terms) if arrays or terms else None


@jax.jit
def _row(arrays: Sequence[jax.Array], terms: Sequence[jax.Array]) -> jax.Array:
    def largest(floor: float) -> jax.Array:
        sizes = [jnp.max(jnp.abs(x), where=(floor < x) & (x < jnp.inf), initial=0) for x in arrays]
        return jnp.array([0, *sizes], jnp.float32).max()

    applies_mask = jnp.array([(x <= _MASK).any() for x in terms], bool).any()
    return jnp.array([largest(-math.inf), largest(_MASK / 2), applies_mask], jnp.float32)


def _reached(program: Program, reached: set[Value], passes: Callable[[Op], bool]) -> set[Value]:
    """Adds to `reached` what flows from it through ops that `passes`."""
    for op in program.ops:
        for body in op.bodies:
            reached.update(inner for inner, i in zip(body.program.inputs, body.operands) if op.inputs[i] in reached)
            _reached(body.program, reached, passes)
            reached.update(outer for outer, inner in zip(op.outputs, body.program.outputs) if inner in reached)
        if not op.bodies and passes(op) and not reached.isdisjoint(op.inputs):
            reached.update(op.outputs)
    return reached


def _given(program: Program) -> set[Value]:
    """The values that no product went into: weights, batches and masks."""
    made = {value for op in program.walk() if op.name in PRODUCTS for value in op.outputs}
    _reached(program, made, lambda op: True)
    return {value for op in program.walk() for value in (*op.inputs, *op.outputs)} - made
