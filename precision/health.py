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
from precision.check.lifting import halves_used, is_float, is_half, product_dtypes
from precision.check.probe import Probe
from precision.check.simulation import phase_of
from precision.check.verify import policy_for
from precision.policy import Policy

_SHOWN_LAYERS = 10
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
        self._probe = Probe(program, functools.partial(_largest, self._painting, _masked(program, set())), np.maximum)

    def read(self, arrays: Sequence[Any], step: int, scale: float | None, skipped: int) -> Health:
        peaks: dict[str, Peak] = {}
        for op, (largest,) in self._probe(arrays).items():
            limit = min(float(jnp.finfo(half).max) for half in halves_used(op) or [self._painting.policy.dtype])
            headroom = limit / float(largest) if largest else math.inf
            peak = Peak(headroom, float(largest), self._layers[op].removeprefix("after "), op.source, op.name)
            peaks[_name(peak)] = min(peaks.get(_name(peak), peak), peak, key=lambda peak: peak.headroom)
        ranked = tuple(sorted(peaks.values(), key=lambda peak: peak.headroom))
        least = ranked[0] if ranked else Peak(math.inf, 0, "", "?", "")
        return Health(step, least.headroom, least.source, least.layer, scale, skipped, ranked)


def _name(peak: Peak) -> str:
    return peak.layer or source.shorten(peak.source)


def _largest(painting: Painting, masked: set[Value], op: Op, args: Sequence[Any], results: Sequence[Any]) -> Any:
    """Of the values that `op` brings into half: those that it computes, and the operands that are cast for it."""
    reads = painting.choices[op].reads if op in painting.choices else ()
    # An operand that is half already was measured where it was made, unless it is an argument.
    arrays = [x for x, value, read in zip(args, op.inputs, reads) if read and not painting.is_half(value)]
    if op.name not in painting.policy.clear:
        is_stored = lambda value: (painting.is_half(value) or is_half(value.aval)) and value not in masked
        arrays += [x for x, value in zip(results, op.outputs) if is_stored(value)]
    arrays = [x for x in arrays if isinstance(x, jax.Array) and is_float(x)]
    if not arrays or phase_of(op) == "backward" or not masked.isdisjoint(op.outputs):
        return None
    return jnp.stack([jnp.max(jnp.abs(x), where=jnp.isfinite(x), initial=0) for x in arrays]).max(keepdims=True)


def _masked(program: Program, masked: set[Value]) -> set[Value]:
    """The values that hold a mask such as `finfo(float16).min`, which is at the edge of the range on purpose."""
    for op in program.ops:
        masked.update(value for value in op.inputs if _is_mask(value))
        for body in op.bodies:
            masked.update(inner for inner, i in zip(body.program.inputs, body.operands) if op.inputs[i] in masked)
            _masked(body.program, masked)
        scales_a_mask = op.name == "mul" and any(_is_mask(value) and value.constant < 0 for value in op.inputs)
        if scales_a_mask or (op.name in _KEEP_A_MASK and not masked.isdisjoint(op.inputs)):
            masked.update(op.outputs)
    return masked


def _is_mask(value: Value) -> bool:
    is_number = value.constant is not None and is_float(value.aval) and not value.aval.shape
    return is_number and 1e4 <= abs(float(value.constant)) < math.inf
