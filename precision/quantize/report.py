"""What an int8 model says of itself."""

import dataclasses

import numpy as np

from jconv import tables

_SHOWN_LAYERS = 10


@dataclasses.dataclass(frozen=True)
class LayerReport:
    """One convolution or matrix product of an int8 model.

    Attributes:
      name: its name scope, its weight's path or its line, numbered where several share that. `keep` takes it.
      source: `file:line` in your code.
      dtype: in which it multiplies.
      share: its part of the output's squared error, found by rounding it alone. The shares add up to 1.
      reason: why it is not in int8; empty if it is.
    """

    name: str
    source: str
    dtype: np.dtype
    share: float
    reason: str


@dataclasses.dataclass(frozen=True, repr=False)
class QuantizationReport(tables.Printable):
    """How an int8 model compares with float32. It prints as a short table.

    Attributes:
      error: the norm of the output's error over the output's norm, on the calibration batches. Of several outputs,
        it is the worst one's; of integers, the part of them that differ.
      layers: in the order in which they run.
    """

    error: float
    layers: tuple[LayerReport, ...]

    def table(self, full: bool = False) -> tables.Table:
        """What is printed: the layers with the largest shares and those not in int8, or with `full` all of them."""
        worst = sorted(self.layers, key=lambda layer: -layer.share)[:_SHOWN_LAYERS]
        others = [layer for layer in self.layers if layer.reason][:_SHOWN_LAYERS]
        shown = [layer for layer in self.layers if full or layer in worst or layer in others]
        rows = [(layer.name, layer.dtype.name, f"{layer.share:.1%}", layer.reason) for layer in shown]
        count = sum(not layer.reason for layer in self.layers)
        title = f"{count} of {len(self.layers)} layers are in int8. The output's error is {self.error:.1e}."
        notes = [f"{len(shown)} of {len(self.layers)} layers; .table(full=True) shows each."]
        return tables.Table(("layer", "dtype", "share", "why not int8"), rows, title, notes * (shown != [*self.layers]))
