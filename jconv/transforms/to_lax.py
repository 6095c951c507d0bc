"""Writes a function in lax's own primitives, for tools that read jaxprs and do not know jconv's."""

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jconv import primitives
from jconv.algorithms import Device, Problem
from jconv.algorithms.portable import common, matmul, xla
from jconv.ir import tracing
from jconv.ir.interpreter import Interpreter, Rule
from jconv.ir.program import Op, Program
from jconv.spec import Pass
from jconv.transforms.unfuse import MEANINGS

_FORMATS = {(8, 23): jnp.float32, (5, 10): jnp.float16, (8, 7): jnp.bfloat16}  # By exponent and mantissa bits.


def to_lax(f: tracing.F) -> tracing.F:
    """`f` with one lax convolution for each of jconv's, and its fused steps written out. No dtype changes.

    It is for exporters such as jax2onnx, and for `checkify` and `jet`. What only steers XLA is left out too:
    checkpoints, barriers, and `reduce_precision` to a dtype's own format, which becomes a cast. Integer
    convolutions become matrix products. Make it the outermost wrapper, directly under the tool.

    Examples:
      >>> layer = jconv.to_lax(lambda x, w: jconv.conv(x, w, groups=4))
      >>> "conv_general_dilated" in str(jax.make_jaxpr(layer)(jnp.ones((1, 8, 4)), jnp.ones((3, 1, 4))))
      True
    """
    with_rules = tracing.rewritten(f, lambda program, arrays, _: _Lax().run(program, arrays))
    without_rules = tracing.rewritten(f, lambda program, arrays, _: _ForJet().run(program, arrays))

    @functools.wraps(f, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        jet = sys.modules.get("jax.experimental.jet")
        under_jet = jet and any(isinstance(leaf, jet.JetTracer) for leaf in jax.tree.leaves((args, kwargs)))
        return (without_rules if under_jet else with_rules)(*args, **kwargs)

    return wrapper  # type: ignore[return-value]


def _pass(name: Pass, interpreter: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    spec, out_dtype, (result,) = op.params["spec"], op.params["out_dtype"], op.outputs
    if spec.is_empty:
        return [jnp.zeros(result.aval.shape, out_dtype)]
    # JAX cannot transpose an integer convolution, nor a GPU run one.
    if spec.is_integer and (name != "forward" or not common.why_not_symbolic(spec)):
        wide = spec.replace(compute_dtype=spec.sum_dtype)  # Else int8 would be held in bfloat16, which few tools take.
        run = functools.partial(matmul.run, Problem.of(name, wide, out_dtype, Device("cpu")), common.Config())
        operands = [jnp.asarray(arg, spec.compute_dtype).astype(spec.sum_dtype) for arg in args]
        return interpreter.run(Program.from_jaxpr(jax.make_jaxpr(run)(*operands)), operands)
    dtype = spec.compute_dtype if out_dtype == spec.compute_dtype and not spec.is_integer else spec.sum_dtype
    a, b = (jnp.asarray(arg, spec.compute_dtype).astype(dtype) for arg in args)
    return [xla.convolve(name, spec, a, b).astype(out_dtype)]


def _composite(interpreter: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    composition = functools.partial(MEANINGS[op.eqn.primitive], **op.params)
    return interpreter.run(Program.from_jaxpr(jax.make_jaxpr(composition)(*args)), args)


def _matrix_product(_: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    """ONNX has no product whose result is wider than its operands. And jax2onnx 0.17 writes that of two float16
    matrices as a Gemm with a float32 bias, which no runtime loads; of two stacks of matrices it writes a MatMul."""
    dtype, (contracted, (batch, _)) = op.outputs[0].dtype, op.params["dimension_numbers"]
    if not any(value.dtype == jnp.float16 for value in op.inputs[:2]) or op.params.get("out_sharding") is not None:
        return op.bind(args)
    a, b = (jnp.asarray(arg, jnp.promote_types(arg.dtype, dtype)) for arg in args[:2])
    if batch or not a.ndim == b.ndim == 2:
        return op.bind([a, b, *args[2:]])
    of_a, of_b = ([axis + 1 for axis in axes] for axes in contracted)
    return [lax.dot_general(a[None], b[None], ((of_a, of_b), ([0], [0])), op.params["precision"], dtype)[0]]


def _max_pool(interpreter: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    """jax2onnx 0.17 pools over every axis, and ONNX Runtime over three at most. So the idle axes become one."""
    x, (result,) = jnp.asarray(args[0]), op.outputs
    if x.dtype in (jnp.int8, jnp.uint8):  # jax2onnx 0.20 pools only floats.
        return [y.astype(x.dtype) for y in _max_pool(interpreter, op, [x.astype(jnp.float32)])]
    neutral = dict(window_dimensions=1, window_strides=1, padding=(0, 0), base_dilation=1, window_dilation=1)
    idle = [axis for axis in range(x.ndim) if all(op.params[name][axis] == one for name, one in neutral.items())]
    if x.ndim <= 3 or len(idle) < 2 or x.size == 0:
        return op.bind(args)
    busy = [axis for axis in range(x.ndim) if axis not in idle]
    window = {name: (one, *(op.params[name][axis] for axis in busy)) for name, one in neutral.items()}
    (y,) = op.bind([lax.collapse(x.transpose(idle + busy), 0, len(idle))], **window)
    return [jnp.moveaxis(y.reshape([result.aval.shape[axis] for axis in idle + busy]), range(x.ndim), idle + busy)]


def _inline(interpreter: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    return interpreter.run(op.bodies[0].program, args)


def _reduce_precision(_: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    dtype = _FORMATS.get((op.params["exponent_bits"], op.params["mantissa_bits"]))
    return op.bind(args) if dtype is None else [jnp.asarray(args[0], dtype).astype(op.outputs[0].dtype)]


class _Lax(Interpreter):
    rules: ClassVar[Mapping[str, Rule]] = {
        **{primitive.name: functools.partial(_pass, name) for name, primitive in primitives.PRIMITIVES.items()},
        **{primitive.name: _composite for primitive in MEANINGS},
        primitives.prepared_p.name: lambda _, op, args: args[:1],
        primitives.dithered_p.name: lambda _, op, args: args,
        "dot_general": _matrix_product,
        "reduce_window_max": _max_pool,
        "remat2": _inline,
        "optimization_barrier": lambda _, op, args: args,
        "reduce_precision": _reduce_precision,
    }


class _ForJet(_Lax):
    """`jet` means to ignore custom derivatives, but raises on them, and `autocast` and `jax.nn.relu` both have some."""

    rules: ClassVar[Mapping[str, Rule]] = {**_Lax.rules, "custom_jvp_call": _inline, "custom_vjp_call": _inline}
