"""Routes the convolutions of an unchanged function to jconv."""

from collections.abc import Sequence
from typing import Any

from jconv import primitives
from jconv.ir import tracing
from jconv.ir.program import Op, Program
from jconv.transforms import products
from jconv.transforms.fusion import driver, norm
from jconv.transforms.routing import Router


def accelerate(f: tracing.F) -> tracing.F:
    """`f`, with every lax convolution, forward or backward, on jconv's algorithms. No dtype changes.

    The norms, biases and activations around a depthwise layer, or a large 1x1 or `Dense` one, are fused into its
    kernel, on a card that has one; `explain` shows which.

    `f` may be a model, a loss, a gradient or a whole training step, with any control flow and custom derivatives
    inside. Only the arrays among its arguments are traced, and updates to Flax NNX modules among them survive.
    As under `jax.jit`, `f` is traced once for each kind of arguments, so what it closes over must not change.

    Examples:
      >>> def layer(x, w):
      ...     return jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=4)
      >>> jconv.accelerate(layer)(jnp.ones((1, 4, 8, 8)), jnp.ones((4, 1, 3, 3))).shape
      (1, 4, 8, 8)
    """
    return tracing.rewritten(f, lambda program, arrays, _: Accelerator().run(program, arrays))


class Accelerator(Router):
    def run(self, program: Program, args: Sequence[Any]) -> list[Any]:
        return super().run(driver.fuse(program), args)

    def apply(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        if products.hides(op, self.rules):
            products.warn_of(op, "its convolutions stay lax's; call jconv.conv there, or move them out of it")
        return super().apply(op, args)

    def enters(self, op: Op) -> bool:
        ours = (primitives.forward_p, primitives.fused_p)
        return super().enters(op) or any(
            inner.eqn.primitive in ours or _may_start_a_pattern(inner) or products.hides(inner, self.rules)
            for inner in op.walk()
        )


def _may_start_a_pattern(op: Op) -> bool:
    """Whether `op` is a pooling, or may be attention, or a `Dense` layer or a norm that a kernel takes."""
    is_half_product = op.name == "dot_general" and op.outputs[0].dtype.name in ("float16", "bfloat16")
    return op.name == "reduce_window_max" or is_half_product or norm.may_start(op)
