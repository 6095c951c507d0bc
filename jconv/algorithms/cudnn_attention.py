"""cuDNN's fused attention, as its two passes.

JAX offers them only joined by a `custom_vjp`, and wrapped in a partitioning rule that cannot be lowered from within
another primitive. So its public function is traced, and the two calls are taken from the trace.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jconv.ir.program import Op, Program, Value

LEAST_CAPABILITY = (8, 0)
_MOST_BLOCKS = 65535  # The batch and the heads are axes of its grid.


class Passes(NamedTuple):
    """`q` is (batch, queries, heads, width), `k` and `v` are alike, and a bias is (batch, heads, queries, keys)."""

    inputs: Sequence[Value]  # q, k, v, any bias, and dy.
    forward_op: Op
    backward_op: Op

    def forward(self, *operands: jax.Array) -> Sequence[jax.Array]:
        """The output, and the logarithm of each row's sum."""
        return _call(self.forward_op, dict(zip(self.inputs, operands)), self.forward_op.params["variadic_args"])

    def backward(self, *arrays: jax.Array, with_bias: bool) -> Sequence[jax.Array]:
        """From the operands, the forward pass's results and `dy`, the gradients of `q`, `k`, `v` and perhaps a bias."""
        *operands, dy = self.inputs
        known = dict(zip([*operands, *self.forward_op.outputs, dy], arrays, strict=True))
        return _call(self.backward_op, known, (len(operands) == 4, with_bias))


def find(operands: Sequence[Any], scale: float, with_bias: bool = False) -> Passes | None:
    """None if cuDNN is not here, or does not take operands of these types. `with_bias` asks for a bias's gradient."""
    batch, _, heads, _ = operands[0].shape
    if max(batch, heads) > _MOST_BLOCKS or (with_bias and operands[3].shape[:2] != (1, heads)):
        return None
    attention = functools.partial(jax.nn.dot_product_attention, scale=scale, implementation="cudnn")
    types = [jax.ShapeDtypeStruct(operand.shape, operand.dtype) for operand in (*operands, operands[0])]
    try:
        program = Program.from_jaxpr(jax.make_jaxpr(lambda *a: jax.vjp(attention, *a[:-1])[1](a[-1]))(*types))
    except (RuntimeError, NotImplementedError):
        return None
    calls = [op for op in program.ops if op.name.startswith("dot_product_attention")]
    known = {*program.inputs, *(value for op in calls for value in op.outputs)}
    is_understood = len(calls) == 2 and all(v in known or not v.aval.size for op in calls for v in op.inputs)
    return Passes(program.inputs, *calls) if is_understood else None


def _call(op: Op, known: dict[Value, jax.Array], bias_and_its_gradient: tuple[bool, bool]) -> Sequence[jax.Array]:
    operands = [known[value] if value in known else jnp.zeros(value.aval.shape, value.dtype) for value in op.inputs]
    return op.eqn.primitive.impl(*operands, **op.params | {"variadic_args": bias_and_its_gradient})
