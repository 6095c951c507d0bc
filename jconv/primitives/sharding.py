"""The primitives on many devices: the types of their results, and running a candidate on each device's shard."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jconv import compat
from jconv.layout import Role
from jconv.planning import placement
from jconv.planning.placement import Placement
from jconv.planning.plans import Kernel, Launch, Plan
from jconv.spec import ROLES, ConvSpec, Pass


def varying_alike(*arrays: jax.Array) -> list[jax.Array]:
    """Inside `shard_map`, casts each array to vary over every axis that one does. The cast's transpose is a `psum`."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(sorted(frozenset().union(*varying) - own, key=str)) for own in varying]
    return [lax.pcast(array, axes, to="varying") if axes else array for array, axes in zip(arrays, missing)]


def sharded_like(array: jax.Array, aval: Any) -> jax.Array:
    """With explicit mesh axes, a cotangent must be sharded as its type says."""
    return array if jax.typeof(array).sharding.spec == aval.sharding.spec else jax.reshard(array, aval.sharding)


def split_along(array: jax.Array, axis: int) -> tuple[Hashable, ...]:
    """The explicit mesh axes that split an axis."""
    return placement.mesh_axes(jax.typeof(array))[axis]


def resplit(array: jax.Array, axis: int, mesh_axes: tuple[Hashable, ...]) -> jax.Array:
    """`array` with an axis split by these explicit mesh axes; by none, whole."""
    aval = jax.typeof(array)
    entries = placement.mesh_axes(aval)
    if entries[axis] == mesh_axes:
        return array
    entries[axis] = mesh_axes
    return jax.reshard(array, aval.sharding.update(spec=PartitionSpec(*(entry or None for entry in entries))))


def batches_alike(*arrays: jax.Array) -> list[jax.Array]:
    """Splits the first axis of each array by the explicit mesh axes that split that of any, as `vmap` demands."""
    mesh_axes = next(filter(None, (split_along(array, 0) for array in arrays)), ())
    return [resplit(array, 0, mesh_axes) for array in arrays]


def vmap_on_shards(f: Callable[..., jax.Array], *stacks: jax.Array) -> jax.Array:
    """`vmap(f)(*stacks)`, with each device mapping over its own samples where a mesh visibly splits them.

    Samples that each have a filter become groups, and XLA would gather those.
    """
    avals = [jax.typeof(stack) for stack in stacks]
    mesh, splits = placement.visible_mesh(*avals), [placement.mesh_axes(aval) for aval in avals]
    explicit = next((first for first, *_ in splits if first), ())
    dividing = placement.dividing_axes(mesh, len(stacks[0]))
    axes = explicit or (dividing if len(dividing) == 1 else ())
    if not axes or any(any(rest) for _, *rest in splits):
        return jax.vmap(f)(*stacks)
    samples = PartitionSpec(axes)
    mapped = jax.shard_map(jax.vmap(f), mesh=mesh, in_specs=samples, out_specs=samples, axis_names=set(axes))
    return jax.jit(mapped)(*(resplit(stack, 0, explicit) for stack in stacks))


def result_type(pass_name: Pass, spec: ConvSpec, a: ShapedArray, b: ShapedArray, dtype: np.dtype) -> ShapedArray:
    """Each axis of the result is split as the same axis of an operand is, where that divides it."""
    *roles, result = ROLES[pass_name]
    shape, mesh = spec.shape(result), placement.visible_mesh(a, b)
    if mesh.empty:
        return ShapedArray(shape, dtype)
    splits: dict[Hashable, tuple[Hashable, ...]] = {}
    for role, aval in zip(roles, (a, b)):
        for name, axes in zip(_axis_names(spec, role), spec.layout.pick(role, placement.mesh_axes(aval))):
            splits[name] = splits.get(name) or axes
    entries, taken = [], set[Hashable]()
    for name, n in zip(_axis_names(spec, result), spec.layout.pick(result, shape)):
        axes = splits.get(name, ())
        fits = axes and taken.isdisjoint(axes) and n % placement.size(mesh, axes) == 0
        entries.append(axes if fits else None)
        taken.update(entries[-1] or ())
    sharding = NamedSharding(mesh, PartitionSpec(*spec.layout.place(result, entries)))
    varying = jax.sharding.ManualAxisType(varying=a.manual_axis_type.varying | b.manual_axis_type.varying)
    return ShapedArray(shape, dtype, sharding=sharding, manual_axis_type=varying)


def _axis_names(spec: ConvSpec, role: Role) -> tuple[Hashable, ...]:
    """In lax's order. With groups, a run of input channels belongs with the same run of output channels."""
    grouped = spec.groups > 1
    if role == "w":
        return ("out", "in a group" if grouped else "in", *(("tap", i) for i in range(spec.rank)))
    return ("batch", "out" if role == "y" or grouped else "in", *range(spec.rank))


@contextlib.contextmanager
def untyped(avals: Sequence[Any]) -> Iterator[list[ShapedArray]]:
    """Makes explicit mesh axes automatic, and yields the avals with neither sharding nor varying axes.

    Those types have done their work by the time of lowering, and without them no algorithm needs to know of meshes.
    """
    mesh = placement.visible_mesh(*avals)
    with jax.sharding.use_abstract_mesh(_automatic(mesh)):
        yield [ShapedArray(aval.shape, aval.dtype) for aval in avals]


def pinned(array: jax.Array, aval: Any) -> jax.Array:
    """Within `untyped`, holds a result to the explicit sharding of its type."""
    mesh = aval.sharding.mesh
    if not mesh.explicit_axes:
        return array
    return lax.with_sharding_constraint(array, NamedSharding(_automatic(mesh), aval.sharding.spec))


def on_shards(
    plan: Plan, run: Launch, where: Placement, spec: ConvSpec, device_count: int
) -> Callable[..., list[jax.Array]]:
    """Within `untyped`, a plan for one device's shard as a function of whole operands. `spec` is over all devices."""
    # XLA splits an ungrouped convolution by whichever axis is really sharded, where we could only guess.
    guessed = where.mesh is not None and bool(where.mesh.auto_axes) and spec.groups == 1

    def launch(kernel: Kernel, *operands: jax.Array) -> list[jax.Array]:
        if kernel.traits.is_xlas_own and (guessed or where.obstacle):
            return _partitioned_by_xla(kernel, spec, device_count)(*operands)
        return _mapped(kernel, where, spec, run)(*operands)

    return functools.partial(plan.run, launch=launch)


def _partitioned_by_xla(kernel: Kernel, spec: ConvSpec, device_count: int) -> Callable[..., list[jax.Array]]:
    """Keeps clear of the sums that XLA gets wrong: over space, over taps, and over the batch if there are groups."""
    problem = kernel.problem
    posed = lambda **changes: dataclasses.replace(kernel, problem=problem.replace(**changes))
    mesh = placement.mesh_with_replicas(device_count) if compat.PARTITIONER_ADDS_REPLICAS else None
    if mesh is None:
        return posed(spec=spec).run
    if problem.pass_name == "filter_grad" and spec.groups > 1:
        where, sums = placement.over_every_axis(spec, mesh), jnp.promote_types(problem.out_dtype, spec.sum_dtype)
        return _mapped(posed(spec=where.shard(spec), out_dtypes=(sums,)), where, spec)

    def whole_in_space(role: Role, array: jax.Array) -> jax.Array:
        if role != "w" and problem.pass_name != "filter_grad":
            return array
        entries = spec.layout.place(role, (*(PartitionSpec.UNCONSTRAINED,) * 2, *(None,) * spec.rank))
        return lax.with_sharding_constraint(array, NamedSharding(mesh, PartitionSpec(*entries)))

    return lambda *operands: posed(spec=spec).run(*map(whole_in_space, ROLES[problem.pass_name], operands))


def _mapped(
    kernel: Kernel, where: Placement, spec: ConvSpec, run: Launch = Kernel.run
) -> Callable[..., list[jax.Array]]:
    """Splits activations by batch. Any other array is whole on each device, or summed over them."""
    if where.mesh is None:
        return functools.partial(run, kernel)
    work = kernel.problem.work
    is_whole = lambda name: work.role(name) == "w"
    partition = lambda name: PartitionSpec() if is_whole(name) else where.partition(spec, work.role(name))

    def on_one_device(*arrays: jax.Array) -> list[jax.Array]:
        return [lax.psum(a, where.batch_axes) if is_whole(n) else a for n, a in zip(work.results, run(kernel, *arrays))]

    return jax.shard_map(
        on_one_device,
        mesh=_automatic(where.mesh),
        in_specs=tuple(map(partition, work.operands)),
        out_specs=list(map(partition, work.results)),
        axis_names={*where.mesh.explicit_axes, *where.mesh.auto_axes},
        check_vma=False,
    )


def _automatic(mesh: AbstractMesh) -> AbstractMesh:
    return mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto)) if mesh.explicit_axes else mesh
