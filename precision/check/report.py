"""What `verify` returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jconv import tables
from precision.check import faults, plotting
from precision.check.comparing import Leaf
from precision.check.faults import Fault
from precision.check.findings import Findings
from precision.check.ranges import Range

_SHOWN_LEAVES = 6


@dataclasses.dataclass(frozen=True, repr=False)
class Report(tables.Printable):
    """How a function under autocast compares with float32. It prints as a short table, and is true if it is `ok`.

    Attributes:
      leaves: each output and gradient, with `.path`, `.error`, `.baseline_error`, `.tolerance`, `.held_error`,
        `.held_tolerance` and `.ok`.
      faults: what broke, first cause first, with `.kind`, `.phase`, `.source`, `.layer`, `.op`, `.remedy` and `.pin`.
      dtype: the half dtype.
      scale: the loss scale that the gradients were taken under; None if there are none.
      sensitive: whether all that fails does so even in TF32, so that the check can show nothing about half precision.
    """

    leaves: tuple[Leaf, ...]
    faults: tuple[Fault, ...]
    dtype: np.dtype
    scale: float | None
    sensitive: bool
    _findings: Findings
    _measure: Callable[[], Sequence[Range]] | None = dataclasses.field(compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_measure": None}  # It holds the traced function and its arguments.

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
        if self._measure is None:
            raise ValueError("a report that was pickled or copied no longer has the function to run; plot the original")
        return plotting.plot(self._measure, self.faults, self.dtype, ax)

    def table(self, full: bool = False) -> tables.Table:
        """What is printed: the worst leaves, or with `full` all of them."""
        shown = self.leaves
        if not full and len(shown) > _SHOWN_LEAVES:
            shown = (shown[0], *sorted(shown[1:], key=_badness, reverse=True)[: _SHOWN_LEAVES - 1])
        held = ("ties held",) if self.leaves[0].held_error is not None else ()
        notes = [
            f"{i}. {x.kind}, {x.phase}, at {faults.place(x.source, x.layer)} ({x.op}). {x.remedy}"
            for i, x in enumerate(self.faults, 1)
        ]
        if len(shown) < len(self.leaves):
            notes.insert(0, f"The first and the worst of {len(self.leaves)} leaves; .table(full=True) shows each.")
        header = ("leaf", "error", "in TF32", "allowed", *held, "")
        return tables.Table(header, list(map(_cells, shown)), self._findings.headline, [*notes, *self._findings.notes])


def _badness(leaf: Leaf) -> tuple[bool, float]:
    return not leaf.ok, leaf.error / max(leaf.tolerance, 1e-30)


def _cells(leaf: Leaf) -> tuple[str, ...]:
    numbers = leaf.error, leaf.baseline_error, leaf.tolerance, leaf.held_error
    return leaf.path, *(f"{number:.1e}" for number in numbers if number is not None), "ok" if leaf.ok else "FAIL"
