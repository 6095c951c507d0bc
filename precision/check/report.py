"""What `verify` returns."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jconv import tables
from jconv.ir import source
from precision.check import plotting
from precision.check.blame import Fault
from precision.check.comparing import Leaf
from precision.check.ranges import Range

_SHOWN_LEAVES = 6
_LARGEST_TRAINING_SCALE = 2.0**24  # LossScale's default maximum.


@dataclasses.dataclass(frozen=True, repr=False)
class Report(tables.Printable):
    """How a function under autocast compares with float32. It prints as a short table, and is true if it is `ok`.

    Attributes:
      leaves: each output and gradient, with `.path`, `.error`, `.baseline_error`, `.tolerance` and `.ok`.
      faults: what broke, first cause first, with `.kind`, `.phase`, `.source`, `.op`, `.remedy` and `.pin`.
      dtype: the half dtype.
      scale: the loss scale that the gradients were taken under; None if there are none.
      sensitive: whether the model fails even in TF32, so that the check can show nothing about half precision.
    """

    leaves: tuple[Leaf, ...]
    faults: tuple[Fault, ...]
    dtype: np.dtype
    scale: float | None
    sensitive: bool
    _measure: Callable[[], Sequence[Range]] = dataclasses.field(compare=False)
    _has_half: bool = True
    _is_nested: bool = False  # Whether the function holds an `autocast` of its own.

    @property
    def ok(self) -> bool:
        """Whether every leaf is within tolerance."""
        return all(leaf.ok for leaf in self.leaves)

    def __bool__(self) -> bool:
        return self.ok

    def raise_if_failed(self) -> None:
        """Raises an `AssertionError` that holds the table, unless the report is `ok`."""
        if not self.ok:
            raise AssertionError(str(self))

    def plot(self, ax: Any = None) -> Any:
        """Draws each op's range of values against the dtype's, on `ax` or a new figure, and returns the figure.

        It runs the function once more, so the arguments must not have been donated since. Needs matplotlib.
        """
        return plotting.plot(self._measure, self.faults, self.dtype, ax)

    def table(self, full: bool = False) -> tables.Table:
        """What is printed: the worst leaves, or with `full` all of them."""
        shown = self.leaves
        if not full and len(shown) > _SHOWN_LEAVES:
            worst = sorted(shown[1:], key=lambda leaf: leaf.error / max(leaf.tolerance, 1e-30))[1 - _SHOWN_LEAVES :]
            shown = (shown[0], *reversed(worst))
        rows = [
            (leaf.path, *(f"{x:.1e}" for x in (leaf.error, leaf.baseline_error, leaf.tolerance)), _VERDICT[leaf.ok])
            for leaf in shown
        ]
        notes = [
            f"{number}. {fault.kind}, {fault.phase}, at {source.shorten(fault.source)} ({fault.op}). {fault.remedy}"
            for number, fault in enumerate(self.faults, 1)
        ]
        if len(shown) < len(self.leaves):
            notes.insert(0, f"The first and the worst of {len(self.leaves)} leaves; .table(full=True) shows each.")
        return tables.Table(("leaf", "error", "in TF32", "allowed", ""), rows, self._headline(), notes + self._advice())

    def _headline(self) -> str:
        setting = self.dtype.name + ("" if self.scale in (None, 1) else f" at loss scale {_power(self.scale)}")
        if self.ok and not self._has_half:
            return (
                f"OK, but no op ran in {self.dtype.name}. autocast changes only float32 convolutions and matrix "
                "products that are not pinned; are the arrays float64, or half already?"
            )
        if self.ok:
            return f"OK: every leaf agrees with float32, in {setting}."
        failed = f"{sum(not leaf.ok for leaf in self.leaves)} of {len(self.leaves)} leaves are out of tolerance"
        if self.faults and self.faults[0].kind == "nonfinite":
            return f"FAILED: the results are not finite even in float32 ({source.shorten(self.faults[0].source)})."
        if self.faults:
            first = self.faults[0]
            return f"FAILED: {first.kind} at {source.shorten(first.source)}. In {setting}, {failed}."
        if self.sensitive:
            return f"NOT SHOWN: {sensitivity(self.leaves)} In {setting}, {failed}."
        if self._is_nested:
            return f"FAILED: in {setting}, {failed}. f holds an autocast of its own, in which no fault can be sought."
        return f"FAILED: in {setting}, {failed}, but no single op is to blame."

    def _advice(self) -> list[str]:
        if self.ok and self.scale is not None and self.scale > _LARGEST_TRAINING_SCALE:
            return [f"The gradients are small: let training reach this with LossScale(maximum={_power(self.scale)})."]
        if any(fault.pin for fault in self.faults):
            return ["precision.search, with the same arguments, finds a policy that passes."]
        if self.ok or self.faults or self.sensitive:
            return []
        if self._is_nested:
            return ["To have the line named, verify the function that it wraps, with that function's arguments."]
        return ["Small errors add up. Pass a wider rtol or grad_rtol, or let precision.search keep more in float32."]


_VERDICT = {True: "ok", False: "FAIL"}


def sensitivity(leaves: Sequence[Leaf]) -> str:
    worst = max(leaves, key=lambda leaf: leaf.baseline_error / max(leaf.tolerance, 1e-30))
    return (
        f"the model is too sensitive to rounding. Even TF32, JAX's default for float32 on NVIDIA cards, moves "
        f"{worst.path} by {worst.baseline_error:.1%}. Verify after some training, or pass a wider tolerance "
        "(rtol, grad_rtol)."
    )


def _power(scale: Any) -> str:
    return f"2**{math.log2(scale):.0f}" if math.log2(scale).is_integer() else f"{scale:g}"
