"""What an algorithm is asked to compute, and what every algorithm provides."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from jconv.layout import Layout
from jconv.spec import ROLES, ConvSpec, Pass
from jconv.work import Work


@dataclasses.dataclass(frozen=True)
class Device:
    """The hardware that a program is lowered for. One that is absent has no `kind`, and only a target's capability."""

    platform: str
    kind: str | None = None
    compute_capability: tuple[int, int] | None = None
    cores: int = 132  # Streaming multiprocessors; the default is an H100's.

    @classmethod
    def of(cls, platform: str | None = None) -> "Device":
        """Where JAX puts a program by default: on a lowering platform ("cpu", "cuda", ...), or on any.

        JAX does not tell a lowering which card the arguments are on. So among cards of unlike compute capability, none
        is taken for granted unless it is `jax.default_device`.
        """
        default = jax.config.jax_default_device
        if not isinstance(default, str | None) and platform in (None, default.platform, _described(default).platform):
            return _described(default)
        local = cls.local(platform or default)
        if len({device.compute_capability for device in local}) == 1:
            return next(iter(local))
        return cls(next(iter(local)).platform if local else platform or default)

    @staticmethod
    def local(platform: str | None) -> "dict[Device, Any]":
        """Each kind of device that this process has on a platform, with the first of JAX's devices of that kind."""
        found: dict[Device, Any] = {}
        try:
            for device in jax.local_devices(backend=platform):
                found.setdefault(_described(device), device)
        except RuntimeError:
            if platform is None:
                raise
        return found

    @property
    def is_absent_target(self) -> bool:
        return self.kind is None and self.compute_capability is not None


@functools.cache
def _described(device: Any) -> Device:
    if device.platform != "gpu":
        return Device(device.platform, device.device_kind)
    if "cuda" not in device.client.platform_version.lower():
        return Device("rocm", device.device_kind)
    major, minor = map(int, device.compute_capability.split("."))
    return Device("cuda", device.device_kind, (major, minor), getattr(device, "core_count", Device.cores))


@dataclasses.dataclass(frozen=True)
class Problem:
    """Some work on one device, with the options that an algorithm must honour."""

    work: Work  # Or, for the algorithms of norms, a `norms.Norm`.
    out_dtypes: tuple[np.dtype, ...]  # Of the result of each of the work's passes.
    device: Device
    half_sums: bool = False  # The user allows sums in the operands' half precision.
    deterministic: bool = False
    interpret: bool = False
    partitioned: bool = False  # XLA will split it among devices, in a way that is not known here.

    @classmethod
    def of(cls, pass_name: Pass, spec: ConvSpec, out_dtype: np.dtype, device: Device, **options: bool) -> "Problem":
        """One bare pass."""
        return cls(Work.of(spec, pass_name), (out_dtype,), device, **options)

    def replace(self, *, spec: ConvSpec | None = None, **changes: Any) -> "Problem":
        return dataclasses.replace(self, **{"work": self.work.replace(spec=spec or self.spec), **changes})

    @property
    def spec(self) -> ConvSpec:
        return self.work.spec

    @property
    def passes(self) -> list["Problem"]:
        """Each of its passes, bare and alone."""
        if self.is_one_pass:
            return [self]
        pairs = zip(self.work.passes, self.out_dtypes, strict=True)
        return [self.replace(work=Work.of(self.spec, name), out_dtypes=(dtype,)) for name, dtype in pairs]

    @property
    def parts(self) -> list["Problem"]:
        """What remains if no one kernel takes it whole: the work without its steps, or else each gradient alone."""
        if self.work.is_fused:
            return [self.replace(work=self.work.bare)] if self.work.passes else []
        return self.passes if len(self.out_dtypes) > 1 else []

    @property
    def is_one_pass(self) -> bool:
        return len(self.out_dtypes) == 1 and not self.work.is_fused

    @property
    def pass_name(self) -> Pass:
        """This and the properties below are of its first pass."""
        return self.work.passes[0]

    @property
    def out_dtype(self) -> np.dtype:
        return self.out_dtypes[0]

    @property
    def out_shape(self) -> tuple[int, ...]:
        return self.spec.shape(ROLES[self.pass_name][2])

    @property
    def products_per_cell(self) -> float:
        """What direct sums take for each input cell. Bands and transforms pay for all, however few the outputs."""
        spec = self.spec
        if self.pass_name == "input_grad":
            return math.prod(spec.taps) / math.prod(spec.stride)
        return math.prod(spec.taps) * math.prod(spec.out_size) / max(math.prod(spec.size), 1)

    @property
    def operand_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        a, b, _ = ROLES[self.pass_name]
        return self.spec.shape(a), self.spec.shape(b)


@dataclasses.dataclass(frozen=True)
class Traits:
    """All that the planner and the passes know of an algorithm, beyond its four functions."""

    fuses: bool = False  # It may take fused work, or both gradients. Any other is only asked for one bare pass.
    opaque: bool = False  # It is a kernel: XLA cannot partition it, and it needs a card that is known.
    is_xlas_own: bool = False  # It is one op, which XLA can partition along any axis.
    gathers_batch: bool = False  # XLA would partition it by giving every device the whole batch.
    prepares_filter: bool = False  # It turns the filter into something else first, which `freeze` can do once.
    approximate: bool = False  # Its error is not local to an output's window, so it is not picked unasked.
    why_only_by_name: Callable[[Problem], str | None] = lambda problem: None
    """The reason that it is not picked unasked for a problem that it can run."""
    priority: Callable[[Problem], int] = lambda problem: 0
    """Above 0, the heuristic prefers it to the portable algorithms, and to the kernels of a lower priority."""
    expected_us: Callable[[Problem, Any], float | None] = lambda problem, config: None
    """A config's time by its own model, which decides between taking some work whole and in parts."""
    launch_us: Callable[[Problem], float] = lambda problem: 0.0
    """The host's time for a call, which a measurement on the card leaves out."""


class Algorithm(Protocol):
    """A module of `jconv.algorithms`. It never sees an empty convolution."""

    TRAITS: Traits

    def why_not(self, problem: Problem) -> str | None:
        """The reason that this algorithm cannot run the problem, decided without compiling; None if it can."""

    def configs(self, problem: Problem) -> Sequence[Hashable]:
        """The tilings worth trying, best guess first: frozen dataclasses of plain values, or just `[None]`."""

    def workspace_bytes(self, problem: Problem, config: Any) -> int:
        """Device memory needed beyond the operands and the results."""

    def run(self, problem: Problem, config: Any, *operands: jax.Array) -> jax.Array | list[jax.Array]:
        """From the work's operands, of any dtype, to its result or the list of them.

        It rounds the operands of a pass to `spec.compute_dtype`, and gives that pass's result in its `out_dtypes`.
        """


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
