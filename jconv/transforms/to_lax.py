"""Writes a function in lax's own primitives, for tools that read jaxprs and do not know jconv's."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jconv import primitives
from jconv.algorithms import Device, Problem
from jconv.algorithms.portable import common, matmul, xla
from jconv.ir import tracing
from jconv.ir.interpreter import Interpreter, Rule
from jconv.ir.program import Op, Program
from jconv.spec import Pass

_FORMATS = {(8, 23): jnp.float32, (5, 10): jnp.float16, (8, 7): jnp.bfloat16}  # By exponent and mantissa bits.


def to_lax(f: tracing.F) -> tracing.F:
    """`f` with one lax convolution for each of jconv's, and its fused steps written out. No dtype changes.

    It is for exporters such as jax2onnx, and for `checkify` and `jet`. What only steers XLA is left out too:
    checkpoints, barriers, and `reduce_precision` to a dtype's own format, which becomes a cast.

    >>> layer = jconv.to_lax(lambda x, w: jconv.conv(x, w, groups=4))
    >>> "conv_general_dilated" in str(jax.make_jaxpr(layer)(jnp.ones((1, 8, 4)), jnp.ones((3, 1, 4))))
    True
    """
    return tracing.rewritten(f, lambda program, arrays, _: _Lax().run(program, arrays))


def _pass(name: Pass, _: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    spec, out_dtype, (result,) = op.params["spec"], op.params["out_dtype"], op.outputs
    if spec.is_empty:
        return [jnp.zeros(result.aval.shape, out_dtype)]
    if spec.is_integer and name != "forward":  # JAX cannot transpose an integer convolution.
        return [matmul.run(Problem.of(name, spec, out_dtype, Device("cpu")), common.Config(), *args)]
    dtype = spec.compute_dtype if out_dtype == spec.compute_dtype and not spec.is_integer else spec.sum_dtype
    a, b = (jnp.asarray(arg, spec.compute_dtype).astype(dtype) for arg in args)
    return [xla.convolve(name, spec, a, b).astype(out_dtype)]


def _composite(interpreter: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    composition = functools.partial(primitives.COMPOSITES[op.eqn.primitive], **op.params)
    return interpreter.run(Program.from_jaxpr(jax.make_jaxpr(composition)(*args)), args)


def _reduce_precision(_: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    dtype = _FORMATS.get((op.params["exponent_bits"], op.params["mantissa_bits"]))
    return op.bind(args) if dtype is None else [jnp.asarray(args[0], dtype).astype(op.outputs[0].dtype)]


class _Lax(Interpreter):
    rules: ClassVar[Mapping[str, Rule]] = {
        **{primitive.name: functools.partial(_pass, name) for name, primitive in primitives.PRIMITIVES.items()},
        **{primitive.name: _composite for primitive in primitives.COMPOSITES},
        "remat2": lambda interpreter, op, args: interpreter.run(op.bodies[0].program, args),
        "optimization_barrier": lambda _, op, args: args,
        "reduce_precision": _reduce_precision,
    }
