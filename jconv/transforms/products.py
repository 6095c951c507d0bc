"""Which ops are products, and how to run one in another precision: convolutions, their gradients, matrix products."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jconv import errors, primitives
from jconv.ir import source
from jconv.ir.program import Op, Value
from jconv.ops import lax_conv
from jconv.planning import options
from jconv.primitives.requests import is_left_to_cudnn

MATRIX_PRODUCTS = frozenset(["dot_general", "dot_general_ext", "ragged_dot_general"])
CONVOLUTIONS = frozenset(
    ["conv_general_dilated", primitives.tangent_p.name, primitives.both_grads_p.name]
    + [primitive.name for primitive in primitives.PRIMITIVES.values()]
)
PRODUCTS = MATRIX_PRODUCTS | CONVOLUTIONS
"""Fused primitives are not among them: `unfuse` writes those out first."""

FILTER_OPERANDS = {
    "conv_general_dilated": (1,),
    primitives.forward_p.name: (1,),
    primitives.input_grad_p.name: (1,),
    primitives.tangent_p.name: (1, 3),
    primitives.both_grads_p.name: (1,),
}

_IN_STABLEHLO = {"conv_general_dilated": "stablehlo.convolution", "dot_general": "stablehlo.dot_general"}


def factors(op: Op) -> list[Value]:
    """The operands that a product multiplies. They come first; any others are group sizes, scales or indices."""
    return op.inputs[:2] if op.name in MATRIX_PRODUCTS else op.inputs


def in_half(op: Op, args: Sequence[Any], half: np.dtype, out_dtypes: Sequence[Any]) -> Sequence[Any]:
    """Runs a product with its factors in `half`. A convolution rounds them itself."""
    if op.name in MATRIX_PRODUCTS:
        return op.bind(args, precision=None, preferred_element_type=jnp.dtype(out_dtypes[0]))
    if op.name == "conv_general_dilated":
        params = op.params | {"precision": None, "preferred_element_type": None}
        return [lax_conv.route(args[0], args[1], params, compute_dtype=half, out_dtype=out_dtypes[0])]
    spec = op.params["spec"].replace(compute_dtype=half, precision=lax.Precision.DEFAULT)
    if "out_dtype" in op.params:
        return op.bind(args, spec=spec, out_dtype=jnp.dtype(out_dtypes[0]))
    # Both gradients at once, each of which has its operand's dtype.
    return op.bind([*map(jnp.asarray, args[:2], out_dtypes), *args[2:]], spec=spec)


def wants_a_half_filter(op: Op, half: np.dtype) -> bool:
    """Whether its filter's gradient would be slow in float32."""
    spec = op.params.get("spec")
    if op.name == "conv_general_dilated":
        found = lax_conv.recognise(op.inputs[0].aval.shape, op.inputs[1].aval.shape, op.params, half)
        spec = found and found.spec
    return spec is not None and is_left_to_cudnn(spec, op.params.get("options") or options.current())


def at_highest_precision(op: Op) -> dict[str, Any]:
    """The parameters that keep a float32 product from being computed in TF32, as NVIDIA cards do by default."""
    if "spec" in op.params:
        return {"spec": op.params["spec"].replace(precision=lax.Precision.HIGHEST)}
    return {"precision": (lax.Precision.HIGHEST,) * 2}


def routed(op: Op, args: Sequence[Any], **changes: Any) -> Sequence[Any]:
    """`op.bind`, but with a lax convolution on jconv's algorithms."""
    if op.name == "conv_general_dilated":
        return [lax_conv.route(args[0], args[1], op.params | changes)]
    return op.bind(args, **changes)


def hides(op: Op, names: Collection[str], matters: Callable[[Op], bool] = lambda _: True) -> bool:
    """Whether `op` cannot be entered, and holds a product with one of `names` that `matters`."""
    if op.name == "call_exported":
        text = op.params["exported"].mlir_module()
        return any(spelling in text for name, spelling in _IN_STABLEHLO.items() if name in names)
    return any(inner.name in names and matters(inner) for inner in op.hidden)


def warn_of(op: Op, consequence: str) -> None:
    errors.warn(f"the {op.name} at {source.shorten(op.source)} cannot be rewritten inside, so {consequence}")
