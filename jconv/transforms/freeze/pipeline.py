"""Prepares a function for inference: whatever depends only on its weights is computed once."""

import collections
import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend import core

from jconv.ir import calls, tracing
from jconv.ir.interpreter import Interpreter
from jconv.ir.program import Program
from jconv.ir.retracing import Misses
from jconv.planning import options
from jconv.planning.options import Options
from jconv.transforms.accelerate import Accelerator
from jconv.transforms.freeze.constants import Precomputer
from jconv.transforms.freeze.derivatives import trace_rules
from jconv.transforms.freeze.filters import FilterPreparer
from jconv.transforms.freeze.flatten import Flattener
from jconv.transforms.freeze.scales import ScaleFolder
from jconv.transforms.freeze.weights import Snapshot
from jconv.transforms.unfuse import unfused

_KINDS_KEPT = 32  # Each kind of arguments has its own copy of the weights.

# Each value is a new key to `jit`, whose cached traces would hide that a weight has changed.
_afresh = jax.make_user_context(None)


def freeze(f: tracing.F, *args: Any) -> tracing.F:
    """`f` for inference, with all that depends only on the weights that it closes over computed once, here.

    That is casts, changes of layout, and the spectra and band matrices of filters. Batch norms and other per-channel
    scales are folded into the weights before them. Convolutions are routed and fused, as by `accelerate`.

    The result takes `f`'s arguments, and can be jitted and exported. It keeps the weights and the options of this
    moment, but a call under `options(target=)` is made for that target. Other shapes or dtypes than those of `args`,
    another mesh or another target are prepared when first met.

    Args:
      f: a function or a module that holds its weights. For half precision, pass `precision.autocast(f)`.
      *args: an example of its arguments, as arrays or `jax.ShapeDtypeStruct`s. Their values are not read.

    Examples:
      >>> w, gain = jnp.ones((3, 2, 4)), jnp.arange(4.0)
      >>> frozen = jconv.freeze(lambda x: jconv.conv(x, w) * gain, jnp.ones((1, 3, 2)))
      >>> frozen(jnp.ones((1, 3, 2))).ravel().tolist()
      [0.0, 6.0, 12.0, 18.0]
    """
    tracing.check_callable(f)
    return _Frozen(f, args, options.current())  # type: ignore[return-value]


class _Frozen:
    def __init__(self, f: Callable[..., Any], args: Any, chosen: Options, past: "_Past | None" = None) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f, self._closed, self._options = f, _hidden(f), chosen
        args = jax.tree.map(_as_it_is_now, args)
        self._example = jax.tree.map(lambda leaf: _abstract(leaf) if calls.is_array(leaf) else leaf, args)
        call = calls.Call(self._closed, args, {})
        call.warn_of_hidden_arrays()
        self._first, self._misses = _Kind.of(call, chosen), Misses(tracing.name_of(f))
        self._others: collections.OrderedDict[_Kind, Callable[..., calls.Result]] = collections.OrderedDict()
        if past is None:
            program, skeleton = self._trace(self._first)
            self._past = _Past(Snapshot.of(program), jax.enable_x64.value, jax.default_matmul_precision.value)
            self._prepared = self._compile(self._past.snapshot.put_into(program), skeleton, self._first)
        else:
            self._past = past
            self._prepared = self._prepare(self._first)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = calls.Call(self._closed, args, kwargs)
        chosen, target = self._options, options.current().target
        chosen = chosen if target is None else dataclasses.replace(chosen, target=target)
        return call.finish(self._prepared_for(_Kind.of(call, chosen))(*call.arrays))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Frozen, (self._f, self._example, self._options, self._past)

    def _prepared_for(self, kind: "_Kind") -> Callable[..., calls.Result]:
        if tracing.suspended.value:  # `verify` must see `f` without its `autocast`.
            return self._prepare(kind)
        if kind == self._first:
            return self._prepared
        if kind not in self._others:
            self._misses.note(kind.skeleton)
        if kind.skeleton.unhashable:
            return self._prepare(kind)
        prepared = self._others[kind] = self._others.pop(kind) if kind in self._others else self._prepare(kind)
        if len(self._others) > _KINDS_KEPT:
            self._others.popitem(last=False)
        return prepared

    def _prepare(self, kind: "_Kind") -> Callable[..., calls.Result]:
        snapshot, x64, precision = self._past
        with _afresh(object()):
            mesh = jax.sharding.use_abstract_mesh(self._first.mesh)
            with tracing.suspended(None), mesh, jax.enable_x64(x64), jax.default_matmul_precision(precision):
                first, _ = self._trace(self._first)
            program, skeleton = self._trace(kind)
            return self._compile(snapshot.restore(program, first), skeleton, kind)

    def _trace(self, kind: "_Kind") -> tuple[Program, calls.Skeleton]:
        with options.applied(kind.options), jax.disable_jit(False):
            program, skeleton = tracing.trace_call(kind.skeleton, kind.avals)
            program = unfused(program)  # A fused activation holds its constants in a string.
            trace_rules(program, program.inputs)
        return program, skeleton

    def _compile(self, program: Program, skeleton: calls.Skeleton, kind: "_Kind") -> Callable[..., calls.Result]:
        with options.applied(kind.options), jax.disable_jit(False):
            for stage in Flattener(), ScaleFolder(), Accelerator(), FilterPreparer():
                program = stage.rewrite(program)
            jaxpr = jax.make_jaxpr(functools.partial(Precomputer().run, program))([v.aval for v in program.inputs])
        return jax.jit(lambda *arrays: calls.Result(core.jaxpr_as_fun(jaxpr)(*arrays), skeleton))


class _Past(NamedTuple):
    """The first call's program, and the settings of JAX's under which it traces to the same again."""

    snapshot: Snapshot
    x64: bool
    precision: str | None


class _Kind(NamedTuple):
    """All that the program of a call depends on, beside the weights."""

    skeleton: calls.Skeleton
    avals: tuple[Any, ...]
    mesh: Any
    options: Options

    @classmethod
    def of(cls, call: calls.Call, chosen: Options) -> "_Kind":
        return cls(call.skeleton, tuple(map(jax.typeof, call.arrays)), jax.sharding.get_abstract_mesh(), chosen)


def _as_it_is_now(leaf: Any) -> Any:
    """The first call is traced again later, when a change to one of its arguments would pass for a weight's."""
    if not calls.is_array(leaf) and calls.Skeleton(leaf).unhashable:
        with contextlib.suppress(TypeError):  # It holds a lock, a file or the like.
            return copy.deepcopy(leaf)
    return leaf


def _abstract(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((aval := jax.typeof(array)).shape, aval.dtype, weak_type=aval.weak_type)


def _hidden(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f` as a plain function. A module would count as an argument, and its arrays must be constants."""
    if calls.Call(f, (), {}).has_modules:  # NNX's transforms refuse a module that was made outside the trace.
        f = tracing.rewritten(f, lambda program, arrays, _: Interpreter().run(program, arrays))

    def closed(*args: Any, **kwargs: Any) -> Any:
        try:
            return f(*args, **kwargs)
        except Exception as error:
            if type(error).__name__ != "TraceContextError":
                raise
            raise ValueError(
                "f writes to a Flax NNX module, whose weights freeze takes as constants; call model.eval() first, and "
                "pass the model itself rather than a function that closes over it"
            ) from error

    return closed
