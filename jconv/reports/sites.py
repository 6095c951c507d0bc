"""Finds the convolutions of a function as lowering will meet them, for `plan`, `explain` and `tune`."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax

from jconv import compat
from jconv.algorithms import Device
from jconv.errors import check_name
from jconv.ir import calls, tracing
from jconv.ir.program import Op, Program
from jconv.ops import lax_conv
from jconv.planning import fused
from jconv.planning.candidates import Request
from jconv.primitives.requests import all_requests
from jconv.spec import ConvSpec
from jconv.work import Fusion


@dataclasses.dataclass(frozen=True)
class Site:
    """One pass, or two gradients that are decided together."""

    source: str
    requests: tuple[Request, ...]  # Empty for a lax convolution that jconv would not take.
    spec: ConvSpec | None  # Over all devices.
    routed: bool = True  # False for a lax convolution, whose requests are those that `accelerate` would make.
    used: bool = True
    fusion: Fusion | None = None  # The work around it, if a fused primitive holds it.


def of_call(f: Callable[..., Any], args: Sequence[Any], platform: str | None = None) -> list[Site]:
    """In the program's order. Nothing runs."""
    closed, device, count = trace(f, args, platform)
    # Lowering drops what no output needs. That can turn two joint gradients into one, and changes what is fused.
    live: dict[Any, collections.deque[Site]] = collections.defaultdict(collections.deque)
    for site in of_program(Program.from_jaxpr(compat.without_dead_code(closed)), device, count):
        live[_identity(site, site.requests)].append(site)

    found = []
    for site in of_program(Program.from_jaxpr(closed), device, count):
        whole = live[_identity(site, site.requests)] or len(site.requests) < 2
        for part in [site.requests] if whole else [(request,) for request in fused.bare(site.requests)]:
            waiting = live[_identity(site, part)]
            found.append(waiting.popleft() if waiting else dataclasses.replace(site, requests=part, used=False))
    return found


def trace(f: Callable[..., Any], args: Sequence[Any], platform: str | None = None) -> tuple[Any, Device, int]:
    """`f`'s closed jaxpr, the device that it would be compiled for, and how many of them."""
    tracing.check_callable(f)
    call = calls.Call(f, args, {})
    closed = jax.make_jaxpr(lambda *arrays: calls.invoke(call.skeleton, arrays))(*call.arrays)
    return closed, *_target(Program.from_jaxpr(closed), [*call.arrays, *compat.open_jaxpr(closed)[1]], platform)


def _identity(site: Site, requests: Sequence[Request]) -> Hashable:
    """What pruning leaves as it is."""
    return site.source, site.spec, site.routed, *((request.problem.pass_name, request.options) for request in requests)


def _target(program: Program, arrays: Sequence[Any], platform: str | None) -> tuple[Device, int]:
    arrays = [array for array in arrays if not isinstance(array, jax.core.Tracer)]
    shardings: list[Any] = [getattr(array, "sharding", None) for array in arrays]
    for op in program.walk():
        shardings += jax.tree.leaves([op.params.get(name) for name in ("in_shardings", "out_shardings", "sharding")])
    shardings = [sharding for sharding in shardings if isinstance(sharding, jax.sharding.Sharding)]
    meshes = [op.params["mesh"] for op in program.walk() if op.name == "shard_map"]
    count = max([1, *(sharding.num_devices for sharding in shardings), *(mesh.size for mesh in meshes)])
    if platform is not None:
        check_name("platform", platform, ("cpu", "cuda", "rocm", "tpu"), {"gpu": "cuda", "nvidia": "cuda"})
        return Device.of(platform), count
    committed = [array for array in arrays if getattr(array, "committed", False)]
    chosen = next(iter(committed[0].devices())) if committed else jax.config.jax_default_device
    return Device.of(getattr(chosen, "platform", chosen)), count


def of_program(program: Program, device: Device, count: int) -> Iterator[Site]:
    """Every one, whether or not its result is used."""
    for op in program.walk():
        primitive, avals = op.eqn.primitive, [value.aval for value in op.inputs]
        if op.name == "conv_general_dilated":
            yield _lax_site(op, device, count)
            continue
        with op.eqn.ctx.manager:
            parts = all_requests(primitive, avals, op.params, device, count)
        for asked in parts:
            yield Site(op.source, tuple(asked), op.params["spec"], fusion=op.params.get("fusion"))


def _lax_site(op: Op, device: Device, count: int) -> Site:
    lhs, rhs = (value.aval for value in op.inputs)
    found = lax_conv.recognise(lhs.shape, rhs.shape, op.params, lhs.dtype)
    if found is None:
        return Site(op.source, (), None, routed=False)
    with op.eqn.ctx.manager:
        routed = jax.make_jaxpr(lambda lhs, rhs: lax_conv.route(lhs, rhs, op.params))(lhs, rhs)
    site = next(of_program(Program.from_jaxpr(routed), device, count))
    return dataclasses.replace(site, source=op.source, routed=False)
