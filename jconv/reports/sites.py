"""Finds the convolutions of a function as lowering will meet them, for `plan`, `explain` and `tune`."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax

from jconv import compat, primitives
from jconv.algorithms import Device
from jconv.errors import check_name
from jconv.ir import calls, tracing
from jconv.ir.program import Op, Program
from jconv.ops import lax_conv
from jconv.planning import options, targets
from jconv.planning.candidates import Request
from jconv.primitives.requests import requests
from jconv.spec import ConvSpec


@dataclasses.dataclass(frozen=True)
class Site:
    """One piece of work."""

    op: Op
    request: Request | None  # None for a lax convolution that jconv would not take.
    spec: ConvSpec | None  # Over all devices.
    routed: bool = True  # False for a lax convolution, whose request is the one that `accelerate` would make.
    used: bool = True


def of_call(f: Callable[..., Any], args: Sequence[Any], platform: str | None = None) -> tuple[Program, list[Site]]:
    """The call's program, and its sites in order. Nothing runs."""
    closed, device, count = trace(f, args, platform)
    # Lowering drops what no output needs. That can turn two joint gradients into one, and changes what is fused.
    live: dict[Any, collections.deque[Site]] = collections.defaultdict(collections.deque)
    for site in of_program(Program.from_jaxpr(compat.without_dead_code(closed)), device, count):
        live[_identity(site)].append(site)

    program, found = Program.from_jaxpr(closed), []
    for site in of_program(program, device, count):
        parts = [site]
        if site.request and not live[_identity(site)]:
            parts = [dataclasses.replace(site, request=site.request.about(p)) for p in site.request.problem.passes]
        for part in parts:
            waiting = live[_identity(part)]
            changes: dict[str, Any] = {"request": waiting.popleft().request} if waiting else {"used": False}
            found.append(dataclasses.replace(part, **changes))
    return program, found


def trace(f: Callable[..., Any], args: Sequence[Any], platform: str | None = None) -> tuple[Any, Device, int]:
    """`f`'s closed jaxpr, the device that it would be compiled for, and how many of them."""
    tracing.check_callable(f)
    call = calls.Call(f, args, {})
    closed = jax.make_jaxpr(lambda *arrays: calls.invoke(call.skeleton, arrays))(*call.arrays)
    return closed, *_hardware(Program.from_jaxpr(closed), [*call.arrays, *compat.open_jaxpr(closed)[1]], platform)


def _identity(site: Site) -> Hashable:
    """What pruning leaves as it is."""
    asked = site.request and (site.request.problem.work.passes, site.request.options)
    return site.op.source, site.spec, site.routed, asked


def _hardware(program: Program, arrays: Sequence[Any], platform: str | None) -> tuple[Device, int]:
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
    chosen = [options.current(), *(op.params.get("options") for op in program.walk())]
    if any(isinstance(each, options.Options) and each.target in targets.CAPABILITIES for each in chosen):
        return Device.of("cuda"), count
    committed = [array for array in arrays if getattr(array, "committed", False)]
    return Device.of(next(iter(committed[0].devices())).platform if committed else None), count


def of_program(program: Program, device: Device, count: int) -> Iterator[Site]:
    """Every one, whether or not its result is used."""
    for op in program.walk():
        primitive, avals = op.eqn.primitive, [value.aval for value in op.inputs]
        if op.name == "conv_general_dilated":
            yield _lax_site(op, device, count)
            continue
        with op.eqn.ctx.manager:
            asked = requests(primitive, avals, op.params, device, count)
        yield from (Site(op, request, primitives.spec_of(op.params)) for request in asked)


def _lax_site(op: Op, device: Device, count: int) -> Site:
    lhs, rhs = (value.aval for value in op.inputs)
    found = lax_conv.recognise(lhs.shape, rhs.shape, op.params, lhs.dtype)
    if found is None:
        return Site(op, None, None, routed=False)
    with op.eqn.ctx.manager:
        routed = jax.make_jaxpr(lambda lhs, rhs: lax_conv.route(lhs, rhs, op.params))(lhs, rhs)
    site = next(of_program(Program.from_jaxpr(routed), device, count))
    return dataclasses.replace(site, op=op, routed=False)
