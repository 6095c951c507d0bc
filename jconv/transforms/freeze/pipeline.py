"""Prepares a function for inference: whatever depends only on its weights is computed once."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jconv import primitives
from jconv.algorithms import Device
from jconv.errors import UnsupportedError
from jconv.ir import calls, tracing
from jconv.ir.interpreter import Interpreter, Rule
from jconv.ir.program import Op, Program, Value
from jconv.planning import planner
from jconv.planning.tuning import tuner
from jconv.primitives.requests import requests
from jconv.transforms.accelerate import Accelerator
from jconv.transforms.freeze.constants import ConstantReader, Constants, Precomputer, spreads
from jconv.transforms.freeze.scales import ScaleFolder
from jconv.transforms.routing import Router
from jconv.transforms.unfuse import unfused

_KINDS_KEPT = 32  # Each kind of arguments has its own copy of the weights.


def freeze(f: tracing.F, *args: Any) -> tracing.F:
    """`f` for inference, with all that depends only on the weights that it closes over computed once, here.

    That is casts, changes of layout, and the spectra and band matrices of filters. Batch norms and other per-channel
    scales are folded into the weights before them. Convolutions are routed and fused, as by `accelerate`.

    The result takes `f`'s arguments, and can be jitted and exported. It keeps the weights and the options of this
    moment for arguments like `args`. Other shapes or dtypes, or another mesh, freeze `f` again when first met.

    Args:
      f: a function or a module that holds its weights. For half precision, pass `precision.autocast(f)`.
      *args: an example of its arguments, as arrays or `jax.ShapeDtypeStruct`s. Their values are not read.

    >>> w, gain = jnp.ones((3, 2, 4)), jnp.arange(4.0)
    >>> frozen = jconv.freeze(lambda x: jconv.conv(x, w) * gain, jnp.ones((1, 3, 2)))
    >>> frozen(jnp.ones((1, 3, 2))).ravel().tolist()
    [0.0, 6.0, 12.0, 18.0]
    """
    tracing.check_callable(f)
    closed = _hidden(f)

    @functools.lru_cache(_KINDS_KEPT)
    def prepared(skeleton: calls.Skeleton, avals: tuple[Any, ...], mesh: Any) -> Callable[..., calls.Result]:
        del mesh  # It only keys the cache.
        jaxpr, result = jax.make_jaxpr(lambda *arrays: calls.invoke(skeleton, arrays), return_shape=True)(*avals)
        program = unfused(Program.from_jaxpr(jaxpr))
        for stage in _Flattener(), ScaleFolder(), _FilterPreparer(), Accelerator(), Precomputer():
            jaxpr = jax.make_jaxpr(functools.partial(stage.run, program))(avals)
            program = Program.from_jaxpr(jaxpr)
        return jax.jit(lambda *arrays: calls.Result(core.jaxpr_as_fun(jaxpr)(*arrays), result.skeleton))

    def prepared_for(call: calls.Call) -> Callable[..., calls.Result]:
        # A pass that looks inside has settings of its own: `verify` must see `f` without its `autocast`.
        prepare = prepared.__wrapped__ if tracing.suspended.value else prepared
        return prepare(call.skeleton, tuple(map(jax.typeof, call.arrays)), jax.sharding.get_abstract_mesh())

    @functools.wraps(f, updated=())
    def frozen(*args: Any, **kwargs: Any) -> Any:
        call = calls.Call(closed, args, kwargs)
        return call.finish(prepared_for(call)(*call.arrays))

    prepared_for(calls.Call(closed, args, {}))
    return frozen  # type: ignore[return-value]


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


def _inline(interpreter: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    return interpreter.run(op.bodies[0].program, args)


class _Flattener(Router):
    """Routes convolutions, and undoes what serves only a backward pass: checkpoints, and the places of some casts."""

    rules: ClassVar[Mapping[str, Rule]] = {**Router.rules, "remat2": _inline}

    def __init__(self) -> None:
        self._widened: set[Op] = set()

    def run(self, program: Program, args: Sequence[Any]) -> list[Any]:
        producers, ops = program.producers(), []
        for op in program.ops:
            broadcast = producers.get(op.inputs[0]) if op.name == "convert_element_type" else None
            if broadcast and spreads(broadcast):
                cast = Value(broadcast.inputs[0].aval.update(dtype=op.outputs[0].aval.dtype))
                ops.append(dataclasses.replace(op, inputs=broadcast.inputs, outputs=[cast]))
                op = dataclasses.replace(broadcast, inputs=[cast], outputs=op.outputs)
            ops.append(op)
        program = Program(program.inputs, ops, program.outputs)
        self._widened |= _scalings_before_widening(program)
        return super().run(program, args)

    def apply(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        if op in self._widened:
            return op.bind([jnp.asarray(arg, jnp.float32) for arg in args])
        return super().apply(op, args)


def _scalings_before_widening(program: Program) -> set[Op]:
    """The negations and constant factors in half whose results are only cast to float32, as at the start of a GELU.

    XLA would cut the GELU there into two kernels, which make five passes over memory instead of two.
    """
    found, read_in_half = set(), set(program.outputs)
    for op in reversed(program.ops):
        scales = op.name == "neg" or (op.name == "mul" and any(not value.aval.shape for value in op.inputs))
        dtypes = {value.aval.dtype for value in (*op.inputs, *op.outputs)} if scales else set()
        if dtypes in ({jnp.dtype(jnp.float16)}, {jnp.dtype(jnp.bfloat16)}) and op.outputs[0] not in read_in_half:
            found.add(op)
        elif op.name != "convert_element_type" or op.outputs[0].aval.dtype != jnp.float32:
            read_in_half.update(op.inputs)
    return found


class _FilterPreparer(ConstantReader):
    """Brings into the program what lowering would do to each constant filter."""

    def __init__(self) -> None:
        self._constant: set[Value] = set()

    def run(self, program: Program, args: Sequence[Any]) -> list[Any]:
        self._constant |= Constants.of_call(program, args).values
        return super().run(program, args)

    def apply(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        takes_a_filter = op.eqn.primitive in (primitives.forward_p, primitives.input_grad_p)
        if not takes_a_filter or op.inputs[1] not in self._constant or op.params["spec"].is_empty:
            return super().apply(op, args)
        x, w = args[0], jnp.asarray(args[1]).astype(op.params["spec"].compute_dtype)
        device = Device.of()
        (request,) = requests(op.eqn.primitive, [jax.typeof(x), jax.typeof(w)], op.params, device, 1)
        if request.placement.mesh is not None or not request.is_measurable:
            return op.bind([x, w])
        try:
            tuner.measure_on_a_miss(request)
            (kernel,) = planner.decide(request).plan.kernels
        except UnsupportedError:  # It may be meant for export to another platform. If not, lowering will say so.
            return op.bind([x, w])
        if not kernel.traits.prepares_filter:
            return op.bind([x, w])
        layer = lambda x, w: op.bind([x, w])[0]
        here = lambda x, w: kernel.run(x, w)[0].astype(op.params["out_dtype"])
        y = lax.platform_dependent(lax.stop_gradient(x), w, default=layer, **{device.platform: here})
        return [_with_derivative_of(layer, y, x, w)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_derivative_of(layer: Callable[..., jax.Array], y: jax.Array, x: jax.Array, w: jax.Array) -> jax.Array:
    """`y`, which an algorithm made as `layer(x, w)`. Its own ops round, or are kernels, so they give no derivative."""
    return y


@_with_derivative_of.defjvp
def _layer_jvp(layer: Callable[..., jax.Array], primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _with_derivative_of(layer, *primals), layer(tangents[1], primals[2])
