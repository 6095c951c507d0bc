"""The policy: which ops run in half precision, and its file format."""

from __future__ import annotations

import collections
import dataclasses
import difflib
import functools
import gc
import itertools
import json
import os
import pathlib
import re
import sys
import types
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.typing import DTypeLike

from jconv import errors
from jconv.transforms.products import PRODUCTS


def _names(*lines: str) -> frozenset[str]:
    return frozenset(name for line in lines for name in line.split())


_DEFAULTS = {
    "allow": PRODUCTS,
    "infer": _names("add add_any sub mul div"),
    "clear": _names(
        "eq ne lt le gt ge is_finite argmax argmin",
        "abs clamp max min neg select_n reduce_max reduce_min reduce_window_max reduce_window_min",
        "broadcast_in_dim concatenate dynamic_slice dynamic_update_slice pad reshape rev slice split squeeze",
        "stack transpose unstack copy name reshard sharding_constraint stop_gradient",
        "approx_top_k cummax cummin eq_to le_to lt_to sort top_k gather scatter tile",
        "all_gather all_gather_invariant all_to_all pmax pmin ppermute",
        "device_put layout_constraint optimization_barrier relayout xla_metadata_value",
    ),
    "deny": _names(
        "cos erf erf_inv erfc exp exp2 expm1 integer_pow log log1p logistic pow rsqrt sin sqrt square tanh",
        "cumlogsumexp cumprod cumsum reduce_prod reduce_sum reduce_window_sum scatter-add",
    ),
}
# A primitive that is newer than a saved policy is in none of its lists, and follows the op that it stands for.
_STANDS_FOR = {"dot_general_ext": "dot_general"}
_SYNONYMS = dict.fromkeys(_names("matmul dot einsum linear dense"), "dot_general")
_SYNONYMS |= dict.fromkeys(_names("conv conv1d conv2d conv3d convolution"), "conv_general_dilated")
_SYNONYMS |= {"sum": "reduce_sum", "mean": "reduce_sum", "sigmoid": "logistic", "softmax": "exp"}
LISTS = tuple(_DEFAULTS)
_FORMAT, _VERSION = "jconv precision policy", 1

Ops = Iterable[str | core.Primitive]


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Policy:
    """Which float32 ops `autocast` runs in half precision.

    Each list holds JAX primitives or their names, and replaces its default; an op that is named in one leaves the
    defaults of the others. An op in no list is treated as `deny`.

    Args:
      dtype: float16 or bfloat16.
      allow: ops that always run in half, with float32 sums: convolutions and matrix products.
      infer: ops that follow half inputs, unless they are downstream of a `deny` op: add, multiply.
      clear: ops that lose nothing, and take the dtype of their neighbours: reshape, max, select.
      deny: ops that stay as they are: exp, log, powers, sums.
      keep: pins, each of which holds some ops in float32. A pin is a name scope (`"Encoder_0/Dense_1"`), the path of
        a parameter that the ops read (`"params/head/*"`), or a line in any frame of their call (`"model.py:42"`).
        A pin can be narrowed to one primitive (`"model.py:42:mul"`), and to its third use (`"model.py:42:mul#3"`).

    Examples:
      >>> policy = precision.Policy(jnp.bfloat16, deny=precision.Policy().deny | {"div"}, keep=["head"])
      >>> "div" in policy.infer
      False
    """

    dtype: np.dtype
    allow: frozenset[str]
    infer: frozenset[str]
    clear: frozenset[str]
    deny: frozenset[str]
    keep: tuple[str, ...]

    def __init__(
        self,
        dtype: DTypeLike = jnp.float16,
        allow: Ops | None = None,
        infer: Ops | None = None,
        clear: Ops | None = None,
        deny: Ops | None = None,
        keep: str | Iterable[str] = (),
    ) -> None:
        lists = {"allow": allow, "infer": infer, "clear": clear, "deny": deny}
        given = {name: _op_names(name, ops) for name, ops in lists.items() if ops is not None}
        _check_disjoint(given)
        defaults = {name: _without(ops, given) for name, ops in _DEFAULTS.items()}
        for name, value in {"dtype": _half_dtype(dtype), **defaults, **given, "keep": _pins(keep)}.items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        changed = [f"{name}={sorted(ops)}" for name in _DEFAULTS if (ops := getattr(self, name)) != _DEFAULTS[name]]
        return f"Policy({', '.join([f'dtype={self.dtype.name!r}', *changed, f'keep={self.keep}'])})"

    def replace(self, **changes: Any) -> Policy:
        """This policy with some arguments changed. An op that is named in a new list leaves the others."""
        lists = {name: _op_names(name, changes[name]) for name in _DEFAULTS if name in changes}
        rest = {name: _without(getattr(self, name), lists) for name in _DEFAULTS}
        with warnings.catch_warnings(action="ignore"):
            return dataclasses.replace(self, **{**rest, **changes, **lists})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the policy as JSON, with every list in full, so that it means the same when the defaults change."""
        fields = {"format": _FORMAT, "version": _VERSION, "dtype": self.dtype.name, "keep": self.keep}
        lists = {name: sorted(getattr(self, name)) for name in _DEFAULTS}
        pathlib.Path(path).write_text(json.dumps(fields | lists, indent=2, ensure_ascii=False) + "\n", "utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Policy:
        """Reads a policy that `save` wrote. A list that the file leaves out has its default."""
        content = pathlib.Path(path).read_bytes()
        try:
            return cls(**_fields(json.loads(content, object_pairs_hook=_without_repeats)))
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"cannot load the policy file {os.fspath(path)}: {error}") from error


def resolve(policy: Policy | None, dtype: DTypeLike | None) -> Policy:
    """The policy that the `policy` and `dtype` arguments of a public function mean. `dtype` has the last word."""
    if policy is not None and not isinstance(policy, Policy):
        fix = "use Policy.load(path)" if isinstance(policy, os.PathLike) or ".json" in str(policy) else "pass dtype="
        raise TypeError(f"policy must be a precision.Policy, but is {policy!r}; did you mean to {fix}?")
    policy = policy or Policy()
    return policy if dtype is None else policy.replace(dtype=dtype)


def list_of(policy: Policy, name: str) -> str | None:
    """Which of the policy's lists decides for the primitive `name`."""
    found = next((which for which in LISTS if name in getattr(policy, which)), None)
    return list_of(policy, _STANDS_FOR[name]) if found is None and name in _STANDS_FOR else found


def _without(ops: frozenset[str], lists: Mapping[str, frozenset[str]]) -> frozenset[str]:
    """`ops` without those that `lists` name, and without those that stand for them."""
    leaving = ops & frozenset().union(*lists.values())
    return frozenset(op for op in ops - leaving if _STANDS_FOR.get(op) not in leaving)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A bad merge can leave two lists of pins, and JSON would silently drop the first."""
    for key, count in collections.Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"it has {key!r} twice")
    return dict(pairs)


def _fields(content: Any) -> dict[str, Any]:
    if not isinstance(content, dict) or content.pop("format", None) != _FORMAT:
        raise ValueError(f'it has no "format": "{_FORMAT}", so Policy.save did not write it')
    version = content.pop("version", None)
    if type(version) is not int or version < 1:
        raise ValueError(f"its version is {version!r}, which is not a positive whole number")
    if version > _VERSION:
        raise ValueError(f"its version, {version}, is newer than this jconv's, {_VERSION}; upgrade jconv")
    if "dtype" not in content:
        raise ValueError("it has no dtype")
    for key, value in content.items():
        if key not in ("dtype", "keep", *_DEFAULTS):
            raise ValueError(f"{key!r} is not one of its keys, which are dtype, keep, {', '.join(_DEFAULTS)}")
        if key != "dtype" and not isinstance(value, list):
            raise ValueError(f"{key} must be a list, but is {value!r}")
    return content


def _half_dtype(dtype: Any) -> np.dtype:
    if (parsed := errors.dtype_or_none(dtype)) is not None and parsed in (jnp.float16, jnp.bfloat16):
        return parsed
    raise ValueError(f"dtype must be float16 or bfloat16, but is {getattr(dtype, '__name__', dtype)!r}")


def _op_names(argument: str, ops: Ops) -> frozenset[str]:
    names = set()
    for op in [ops] if isinstance(ops, str | core.Primitive) else ops:
        if not isinstance(op, str | core.Primitive):
            raise TypeError(f"{argument} takes primitives (lax.exp_p) or their names ('exp'), but holds {op!r}")
        if isinstance(op, str) and not _is_a_primitive(op):
            near = [_SYNONYMS[op]] if op in _SYNONYMS else difflib.get_close_matches(op, _known_names(), 1)
            hint = "".join(f"; did you mean {name!r}?" for name in near)
            errors.warn(f"{argument} holds {op!r}, which is not a primitive of JAX's{hint}")
        names.add(op if isinstance(op, str) else op.name)
    return frozenset(names)


@functools.cache
def _known_names() -> frozenset[str]:
    public = (p.name for p in vars(core.primitives).values() if isinstance(p, core.Primitive))
    return frozenset(public).union(*_DEFAULTS.values())


def _is_a_primitive(name: str) -> bool:
    """JAX exports only some of its primitives and has no registry. The slower searches are for the few others."""
    return name in _known_names() or name in _names_in_memory(len(sys.modules)) or name in _names_in_jaxs_source()


@functools.lru_cache(1)
def _names_in_memory(_modules: int) -> frozenset[str]:
    """Searched again only once more has been imported. What `gc.freeze` hides is found in the modules."""
    modules = [module for module in sys.modules.copy().values() if type(module) is types.ModuleType]
    objects = itertools.chain(gc.get_objects(), *(list(vars(module).values()) for module in modules))
    return frozenset(getattr(each, "name", "") for each in objects if issubclass(type(each), core.Primitive))


@functools.cache
def _names_in_jaxs_source() -> frozenset[str]:
    """Those of Pallas, sparse arrays and the like do not exist until their modules are imported."""
    files = pathlib.Path(jax.__file__).parent.rglob("*.py")
    found = (re.findall(rb"""rimitive\(\s*["']([\w.-]+)["']""", file.read_bytes()) for file in files)
    return frozenset(name.decode() for names in found for name in names)


def _check_disjoint(lists: Mapping[str, frozenset[str]]) -> None:
    seen: dict[str, str] = {}
    for name, ops in lists.items():
        for op in sorted(ops):
            if seen.setdefault(op, name) != name:
                raise ValueError(f"{op!r} is in both {seen[op]} and {name}; take it out of one, or use Policy.replace")


def _pins(keep: str | Iterable[str]) -> tuple[str, ...]:
    pins = tuple(keep) if isinstance(keep, Iterable) and not isinstance(keep, str) else (keep,)
    for pin in pins:
        if not isinstance(pin, str) or not pin:
            raise TypeError(f"keep takes name scopes, parameter paths and 'file:line' as strings, but holds {pin!r}")
    return tuple(dict.fromkeys(pins))
