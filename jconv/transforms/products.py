"""Which ops are products: convolutions, their gradients, and matrix products."""

from collections.abc import Callable, Collection

from jconv import errors, primitives
from jconv.ir import source
from jconv.ir.program import Op, Value

MATRIX_PRODUCTS = frozenset(["dot_general", "dot_general_ext", "ragged_dot_general"])
CONVOLUTIONS = frozenset(
    ["conv_general_dilated", primitives.tangent_p.name, primitives.both_grads_p.name]
    + [primitive.name for primitive in primitives.PRIMITIVES.values()]
)
PRODUCTS = MATRIX_PRODUCTS | CONVOLUTIONS
"""Fused primitives are not among them: `unfuse` writes those out first."""

_IN_STABLEHLO = {"conv_general_dilated": "stablehlo.convolution", "dot_general": "stablehlo.dot_general"}


def factors(op: Op) -> list[Value]:
    """The operands that a product multiplies. They come first; any others are group sizes, scales or indices."""
    return op.inputs[:2] if op.name in MATRIX_PRODUCTS else op.inputs


def hides(op: Op, names: Collection[str], matters: Callable[[Op], bool] = lambda _: True) -> bool:
    """Whether `op` cannot be entered, and holds a product with one of `names` that `matters`."""
    if op.name == "call_exported":
        text = op.params["exported"].mlir_module()
        return any(spelling in text for name, spelling in _IN_STABLEHLO.items() if name in names)
    return any(inner.name in names and matters(inner) for inner in op.hidden)


def warn_of(op: Op, consequence: str) -> None:
    errors.warn(f"the {op.name} at {source.shorten(op.source)} cannot be rewritten inside, so {consequence}")
