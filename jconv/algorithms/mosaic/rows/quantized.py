"""How the kernel feeds the steps of a `QuantizedWork`. Its float32 sums of int8 products are exact."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jconv.algorithms.mosaic import quantized_steps
from jconv.algorithms.mosaic.activations import masked
from jconv.algorithms.mosaic.rows.thread_layout import ThreadLayout
from jconv.algorithms.mosaic.steps import Cells, Steps
from jconv.quantized_work import QuantizedWork
from jconv.work import Arrays


def vectors(arrays: Arrays) -> Arrays:
    """Each with a number for each channel. `freeze` would leave a broadcast to be launched on every call."""
    return {n: jnp.tile(a, arrays["scale"].size // a.size) for n, a in quantized_steps.prepared(arrays).items()}


@dataclasses.dataclass(frozen=True)
class QuantizedRowSteps(Steps):
    work: QuantizedWork
    layout: ThreadLayout

    def enter(self, cells: Cells, wanted: Callable[[], jax.Array | None]) -> jax.Array:
        zero_point = self.vectors.get(("x_zero_point", 0))
        return cells["x"] if zero_point is None else masked(wanted(), cells["x"] - zero_point)

    def leave(self, total: jax.Array, cells: Cells, m: int, wanted: Callable[[], jax.Array | None]) -> Cells:
        read = lambda name: cells[name] if name in cells else self.vectors[name, m]
        steps = quantized_steps.QuantizedSteps(self.work, read, self.layout.of_values, self.layout.interpret)
        return {"y": steps.leave(total + read("bias_steps") if "bias_steps" in self.work.operands else total)}
