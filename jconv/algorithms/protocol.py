"""What an algorithm is asked to compute, and what every algorithm provides."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from jconv.layout import Layout
from jconv.spec import ROLES, ConvSpec, Pass


@dataclasses.dataclass(frozen=True)
class Device:
    """The hardware that a program is lowered for. Only `platform` is known when exporting for an absent card."""

    platform: str
    kind: str | None = None
    compute_capability: tuple[int, int] | None = None
    cores: int = 132  # Streaming multiprocessors; the default is an H100's.

    @classmethod
    @functools.cache
    def of(cls, platform: str | None = None) -> "Device":
        """This machine's device for a lowering platform ("cpu", "cuda", ...), or its default device."""
        try:
            device = jax.local_devices(backend=platform)[0]
        except RuntimeError:
            if platform is None:
                raise
            return cls(platform)
        if device.platform != "gpu":
            return cls(device.platform, device.device_kind)
        if "cuda" not in device.client.platform_version.lower():
            return cls("rocm", device.device_kind)
        major, minor = map(int, device.compute_capability.split("."))
        return cls("cuda", device.device_kind, (major, minor), getattr(device, "core_count", cls.cores))


@dataclasses.dataclass(frozen=True)
class Problem:
    """One pass of one convolution on one device, with the options that an algorithm must honour."""

    pass_name: Pass
    spec: ConvSpec
    out_dtype: np.dtype
    device: Device
    half_sums: bool = False  # The user allows sums in the operands' half precision.
    deterministic: bool = False
    interpret: bool = False
    avoids_cudnn: bool = False  # A matrix product whose launch counts too. Only the planner reads it.

    def replace(self, **changes: Any) -> "Problem":
        return dataclasses.replace(self, **changes)

    @property
    def operand_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        a, b, _ = ROLES[self.pass_name]
        return self.spec.shape(a), self.spec.shape(b)

    @property
    def out_shape(self) -> tuple[int, ...]:
        return self.spec.shape(ROLES[self.pass_name][2])


class Algorithm(Protocol):
    """A module of `jconv.algorithms`. It never sees an empty convolution."""

    def why_not(self, problem: Problem) -> str | None:
        """The reason that this algorithm cannot run the problem, decided without compiling; None if it can."""

    def configs(self, problem: Problem) -> Sequence[Hashable]:
        """The tilings worth trying, best guess first: frozen dataclasses of plain values, or just `[None]`."""

    def workspace_bytes(self, problem: Problem, config: Any) -> int:
        """Device memory needed beyond the operands and the result."""

    def run(self, problem: Problem, config: Any, a: jax.Array, b: jax.Array) -> jax.Array:
        """Rounds the operands, of any dtype, to `spec.compute_dtype`, and returns the result in `out_dtype`."""


Run = Callable[[Problem, Any, jax.Array, jax.Array], jax.Array]


def in_channels_last(run: Run) -> Run:
    """Lets a `run` that knows only channels last take any layout. XLA cancels the transposes between two such."""

    @functools.wraps(run)
    def transposing(problem: Problem, config: Any, a: jax.Array, b: jax.Array) -> jax.Array:
        given, wanted = problem.spec.layout, Layout.channels_last(problem.spec.rank)
        role_a, role_b, role_out = ROLES[problem.pass_name]
        problem = problem.replace(spec=problem.spec.replace(layout=wanted))
        out = run(problem, config, given.convert(role_a, a, wanted), given.convert(role_b, b, wanted))
        return wanted.convert(role_out, out, given)

    return transposing
