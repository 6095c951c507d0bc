"""Every difference between the supported JAX versions, each with the version that retires it."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.extend
from jax.extend import source_info_util
from jax.interpreters import partial_eval

# Pallas's GPU interpreter cannot run our kernels on 0.10. Retired with 0.10.
HAS_GPU_INTERPRETER = jax.__version_info__ >= (0, 11)

# That interpreter prints a race on 0.11. From 0.12 it raises, or logs with `on_race="warn"`. Retired with 0.11.
INTERPRETER_RAISES_ON_RACE = jax.__version_info__ >= (0, 12)

# Where a mesh axis replicates the operands, XLA's partitioner can add each replica's share of a convolution's sum, so
# that lax's filter gradient comes out doubled. Retired with 0.11.
PARTITIONER_ADDS_REPLICAS = jax.__version_info__ < (0, 12)

# On compute capability 12, Mosaic turns each load of the copy engine into a call to the driver. Retired with 0.11.
COPIES_CALL_THE_DRIVER_ON_12 = jax.__version_info__ < (0, 12)

# Mosaic begins every kernel with instructions of compute capability 9.0. Retired with 0.10.
MOSAIC_NEEDS_HOPPER = jax.__version_info__ < (0, 11)

# Mosaic numbers the kernels of a process in their bytecode, which JAX's cache then keys on. Retired with 0.11.
MOSAIC_NUMBERS_KERNELS = (0, 11) <= jax.__version_info__ < (0, 12)

# What Pallas's `load` takes after a reference to read all of it. Retired with 0.10.
WHOLE_LOAD = ((),) if jax.__version_info__ < (0, 11) else ()

# Pallas refuses to store parts of cache lines from registers, unless its `store` is told to. Retired with 0.11.
STORES_MUST_FILL_LINES = jax.__version_info__ >= (0, 12)


@dataclasses.dataclass(frozen=True)
class _AbstractCard:
    device_kind: str
    num_cores: int
    compute_capability: str
    platform: str = "gpu"


def abstract_card(capability: tuple[int, int], cores: int) -> Any:
    """A mesh's `abstract_device` that has Mosaic lower for a compute capability, which JAX's own class cannot hold."""
    return _AbstractCard("sm_{}{}".format(*capability), cores, "{}.{}".format(*capability))


def read_only(ref_type: Any) -> Any:
    """A `RefType` for `inline_mgpu` that an input may have. Before 0.12 any will do. Retired with 0.11."""
    return dataclasses.replace(ref_type, write=False) if hasattr(ref_type, "write") else ref_type


def from_a_fixed_line() -> contextlib.AbstractContextManager[Any]:
    """Keeps the user's line number out of a kernel's bytecode, where any edit would change it.

    The persistent compilation cache ignores source locations, except inside a Mosaic GPU kernel. Still so in 0.12.
    """
    return source_info_util.user_context(_fixed_traceback())


@functools.cache
def _fixed_traceback() -> Any:
    with concurrent.futures.ThreadPoolExecutor(1) as pool:  # A new thread's stack has none of the user's frames.
        return pool.submit(lambda: source_info_util.current().traceback).result()


def register_dce(primitive: Any, rule: Callable[[list[bool], Any], Any]) -> None:
    """`rule(used_outputs, eqn)` prunes an equation. From 0.12 JAX passes a list about refs between those two."""
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def open_jaxpr(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants. Until 0.11 they are a `ClosedJaxpr`, and `remat` and `shard_map` hold open ones."""
    if type(jaxpr).__name__ == "ClosedJaxpr":
        return jaxpr.jaxpr, jaxpr.consts
    return jaxpr, getattr(jaxpr, "consts", ())


def scan_arity(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many constants and carries a `scan` equation has. 0.11 replaces the two counts by `ft_in`."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carries, _ = params["ft_in"].unpack()
    return len(consts), len(carries)


def close_jaxpr(jaxpr: Any, consts: Sequence[Any]) -> Any:
    """The inverse of `open_jaxpr`, for a jaxpr that was transformed in between. From 0.11 it keeps its constants."""
    return jaxpr if hasattr(jaxpr, "consts") else jax.extend.core.ClosedJaxpr(jaxpr, consts)


def without_dead_code(closed: Any) -> Any:
    """A closed jaxpr with the same inputs and outputs, and only the equations that those need."""
    jaxpr, consts = open_jaxpr(closed)
    return close_jaxpr(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0], consts)


# JAX is moving its calls to objects, all under the one primitive `call_hi_primitive`: `custom_root` from 0.11, and the
# others under the flags `jax_remat3`, `jax_custom_vjp3` and `jax_custom_jvp3`. Retired with the old forms.
_OLD_NAMES = {
    "CheckpointName": "name",
    "CustomJVPTraced": "custom_jvp_call",
    "CustomRoot": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
    "OptRemat": "remat_opt",
    "RematTraced": "remat2",
    "_RootLinearMap": "closed_call",
}


def _object(eqn: Any) -> Any:
    return eqn.params["_prim"] if eqn.primitive.name == "call_hi_primitive" else None


def name(eqn: Any) -> str:
    """The name of an equation's primitive; of the old primitive, for an object that replaces one."""
    inner = _object(eqn)
    while type(inner).__name__ == "VmapOf" and type(inner.prim).__name__ != "CheckpointName":  # Until 0.12.
        inner = inner.prim
    is_jaxs = type(inner).__module__.startswith("jax.")
    return _OLD_NAMES.get(type(inner).__name__, eqn.primitive.name) if is_jaxs else eqn.primitive.name


def settings(eqn: Any) -> Mapping[str, Any]:
    """An equation's parameters, or its object's."""
    return (_object(eqn) or eqn).params


def retyped(eqn: Any, args: Sequence[Any]) -> dict[str, Any]:
    """The parameters that must change to run an op that only moves values on `args`. An object holds its types."""
    old = _object(eqn)
    return {"_prim": type(old)(old.name, jax.typeof(args[0]))} if old and name(eqn) == "name" else {}


def expansion(eqn: Any) -> Any:
    """The jaxpr that an equation's object stands for. None if there is no object, or it cannot be traced from here."""
    if (held := _object(eqn)) is None:
        return None
    if name(eqn) == "remat2":
        return held.jaxpr
    expand = lambda *args: held.out_tree.flatten_up_to(held.expand(*held.in_tree.unflatten(args)))
    try:
        with eqn.ctx.manager, source_info_util.reset_name_stack():
            mesh = jax.sharding.get_abstract_mesh()
            axes = [(axis, mesh.shape[axis]) for axis in mesh.manual_axes]
            return jax.make_jaxpr(expand, axis_env=axes)(*(atom.aval for atom in eqn.invars))
    except (NotImplementedError, NameError):  # The second is for the name of a `vmap` further out.
        return None


def custom_vjp(f: Callable[..., Any]) -> Any:
    """`jax.custom_vjp(f)`, never as an object, whose symbolic zeros fail under `checkpoint`. Retired with 0.11."""
    call = object.__new__(jax.custom_vjp)
    jax.custom_vjp.__init__(call, f)
    return call


def has_new_custom_jvp() -> bool:
    return getattr(jax.config, "jax_custom_jvp3", False)


def custom_jvp_origin(eqn: Any) -> tuple[Any, Any]:
    """Where a `custom_jvp` function was defined, and where its rule was."""
    params = settings(eqn)
    if "call_jaxpr" in params:
        function, _ = open_jaxpr(params["call_jaxpr"])
        return function.debug_info.func_src_info, params["jvp_jaxpr_fun"].debug_info.func_src_info
    if "traced" not in params:
        return None, None
    rule = inspect.unwrap(params.get("jvp_rule") or params["jvp_fun"])
    return params["traced"].jaxpr.debug_info.func_src_info, getattr(rule, "__code__", None)
