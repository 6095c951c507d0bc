"""What broke, and the words for it."""

import dataclasses
from typing import Literal

import numpy as np

from jconv.ir import source
from precision.check.simulation import Effect, Phase

Kind = Literal["overflow", "underflow", "rounding", "nonfinite", "scale"]

_CAUSES: dict[tuple[Effect, Phase], str] = {
    ("overflow", "forward"): "Its values exceed {dtype}'s largest, 65504. Scale them down, use bfloat16, or {keep}.",
    ("underflow", "forward"): "Its values are too small for {dtype}. Scale them up, use bfloat16, or {keep}.",
    ("rounding", "forward"): "What follows needs more digits than {dtype} has; {keep}.",
    ("overflow", "backward"): "Its scaled gradient exceeds {dtype}'s range at any scale that suits the rest. "
    "Use bfloat16, or {keep}.",
    ("underflow", "backward"): "Its gradient is too small for {dtype} at this loss scale. Use bfloat16, or {keep}.",
    ("rounding", "backward"): "Its gradient needs more digits than {dtype} has; {keep}.",
}
_AT_A_GIVEN_SCALE = _CAUSES | {
    ("overflow", "backward"): "Its scaled gradient exceeds {dtype}'s range. Lower the loss scale, or {keep}.",
    ("underflow", "backward"): "Its gradient is too small for {dtype} at this loss scale. Raise the scale, "
    "use bfloat16, or {keep}.",
}


@dataclasses.dataclass(frozen=True)
class Fault:
    """One thing that broke.

    Attributes:
      kind: "overflow", "underflow" or "rounding"; "nonfinite" if the inputs or the float32 run are bad already;
        "scale" if the loss scale itself changes the gradients.
      phase: "forward" or "backward".
      source: `file:line` in the user's code.
      op: the primitive.
      remedy: what happened, and what to do.
      pin: the entry for `Policy(keep=...)` that keeps the op in float32; None where that would not help.
      layer: the op's name scope, or the path of the weight that it reads; "" if it has neither.
    """

    kind: Kind
    phase: Phase
    source: str
    op: str
    remedy: str
    pin: str | None = None
    layer: str = ""


def place(line: str, layer: str) -> str:
    """As in "model.py:4, in encoder/Conv_0"."""
    where = source.shorten(line)
    return f"{where}, {layer if layer.startswith('after ') else f'in {layer}'}" if layer else where


def remedy(effect: Effect, phase: Phase, dtype: np.dtype, pin: str | None, is_scale_given: bool) -> str:
    """Without a `pin`, the op is one that the user cast by hand."""
    keep = f"keep it in float32 with full_precision or Policy(keep=[{pin!r}])"
    if pin is None:
        keep = f"compute it in float32. It is f's own cast or dtype that puts it in {dtype.name}, so no pin can help"
    return (_AT_A_GIVEN_SCALE if is_scale_given else _CAUSES)[effect, phase].format(dtype=dtype.name, keep=keep)
