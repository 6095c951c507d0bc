"""What one kernel computes, and which arrays it moves for that. They go by the names of `jconv.work`."""

import dataclasses
import functools
import math
from typing import Literal

import numpy as np

from jconv.algorithms.mosaic.arch import Arch
from jconv.spec import ConvSpec
from jconv.work import BY_IMAGE, CHANNELS_OF, ROLE_OF, Work

Side = Literal["x", "y"]

_PREPARED = {"out_scale": ["span", "reciprocal"], "out_zero_point": ["shift"]}  # By `quantized_steps`.


@dataclasses.dataclass(frozen=True)
class Task:
    """The owned activation, the filter gradient, or both. The spec is channels last. A fused gradient owns `x`."""

    work: Work
    owns: Side
    out_dtype: np.dtype | None  # Of the owned activation; None if it is not computed.
    filter_grad: bool
    half_sums: bool = False
    arch: Arch = dataclasses.field(default_factory=Arch)
    plain: bool = False  # Whether rows move by plain loads and stores, or by the copy engine.

    @property
    def spec(self) -> ConvSpec:
        return self.work.spec

    @property
    def reads(self) -> Side:
        return "x" if self.owns == "y" else "y"

    @property
    def convolves(self) -> bool:
        return self.out_dtype is not None

    @property
    def sums_per_link(self) -> int:
        return self.convolves + self.filter_grad

    @functools.cached_property
    def owned_multiplier(self) -> int:
        return self.multiplier(self.owns)

    @functools.cached_property
    def halo_multiplier(self) -> int:
        return self.multiplier(self.reads)

    def multiplier(self, name: str) -> int:
        """An array's channels for each channel of `x`."""
        return 1 if (ROLE_OF.get(name) or CHANNELS_OF.get(name)) == "x" else self.spec.multiplier

    @functools.cached_property
    def sizes(self) -> dict[Side, tuple[int, ...]]:
        return {"x": self.spec.size, "y": self.spec.out_size}

    @functools.cached_property
    def streams(self) -> tuple[tuple[str, str], ...]:
        """(use, name) of each array whose rows stream in: as the halo, into the window, or late, for finished rows."""
        work = self.work
        names = {"x": ["x"], "y": ["dy", "gate"] if work.activation else ["dy"]}
        late = ["residual"] * ("residual" in work.operands) if self.owns == "y" else ["x"] * work.has_prologue
        uses = {"halo": names[self.reads], "window": names[self.owns] * self.filter_grad, "late": late * self.convolves}
        return tuple((use, name) for use, its_names in uses.items() for name in its_names)

    @functools.cached_property
    def vectors(self) -> tuple[str, ...]:
        given = (name for name in self.work.operands if name not in ROLE_OF)
        return tuple(name for operand in given for name in _PREPARED.get(operand, [operand]))

    @property
    def tables(self) -> tuple[str, ...]:
        """The arrays that a block loads once."""
        return ("w",) * self.convolves + self.vectors

    @functools.cached_property
    def outputs(self) -> tuple[str, ...]:
        """The arrays whose rows stream out."""
        if not self.convolves:
            return ()
        return ("dx",) if self.owns == "x" else ("y", "z") if "z" in self.work.results else ("y",)

    @functools.cached_property
    def totals(self) -> tuple[str, ...]:
        """The sums over positions beside the filter gradient. That of the bias is taken along with the filter's."""
        names = (name for name in self.work.results if name in CHANNELS_OF or name in BY_IMAGE)
        return tuple(name for name in names if (self.filter_grad if name == "dbias" else self.convolves))

    @property
    def pools(self) -> bool:
        """Whether its one total is of each image alone."""
        return "pooled" in self.work.results

    @functools.cached_property
    def sum_rows(self) -> int:
        return self.filter_grad * math.prod(self.spec.taps) + len(self.totals)

    @functools.cached_property
    def traffic_bytes(self) -> tuple[int, int, int]:
        """Of the arrays that are read as halos, of the others that are read, and of those that are written."""
        size = lambda names: (
            sum(math.prod(self.spec.shape(ROLE_OF[n])) for n in names) * self.spec.compute_dtype.itemsize
        )
        halos = {name for use, name in self.streams if use == "halo"}
        return size(halos), size({name for _, name in self.streams} - halos), size(self.outputs)

    def row_of(self, total: str) -> int:
        return self.sum_rows - len(self.totals) + self.totals.index(total)

    @functools.cached_property
    def live_tap(self) -> int | None:
        """A tap that never meets padding. Its links reach each position of `dy` once, as `dbias` needs."""
        spec, index = self.spec, []
        for n, out, k, s, d, (low, _) in zip(
            spec.size, spec.out_size, spec.taps, spec.stride, spec.dilation, spec.padding
        ):
            live = [t for t in range(k) if 0 <= t * d - low < n - (out - 1) * s]
            if not live:
                return None
            index.append(k - 1 - live[0] if spec.flip else live[0])
        return int(np.ravel_multi_index(index, spec.taps))
