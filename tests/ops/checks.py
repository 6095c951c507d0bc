"""How a variant is checked: its values against a float64 reference, its gradients against that one's differences."""

import jax
import jax.numpy as jnp
import numpy as np

from tests import cases

CHANNELS_FIRST = {1: "NCW", 2: "NCHW", 3: "NCDHW"}


def arrays(seed=0, dtype="float32", **shapes):
    return {name: cases.random(shape, dtype, seed + 10 * i) for i, (name, shape) in enumerate(shapes.items())}


def row(*values, dtype="float32"):
    """One row of one channel, as x."""
    return np.array(values, dtype).reshape(1, -1, 1)


def taps(*values, dtype="float32"):
    """The same as w."""
    return np.array(values, dtype).reshape(-1, 1, 1)


def channels_first(function, rank, leading=0):
    """`function` in PyTorch's layout, behind a channels-last front. `leading` axes of w come before the filter."""

    def convert(name, value):
        if name == "w":
            return jnp.moveaxis(value, (-1, -2), (leading, leading + 1))
        return jnp.moveaxis(value, -1, 1) if getattr(value, "ndim", 0) == rank + 2 else value

    def wrapped(**arguments):
        arguments = {name: convert(name, value) for name, value in arguments.items()}
        return jnp.moveaxis(function(**arguments, layout=CHANNELS_FIRST[rank]), 1, -1)

    return wrapped


def value_and_grads(function, operands, dy):
    @jax.jit
    def passes(operands, dy):
        y, pull_back = jax.vjp(lambda operands: function(**operands), operands)
        return y, *pull_back(dy.astype(y.dtype))

    with jax.default_matmul_precision("highest"):
        return passes(operands, dy)


class VariantTestCase(cases.ConvTestCase):
    def check_variant(self, function, reference, operands, rtol=1e-5, **keywords):
        """Checks the output, and the gradient by each of the float `operands`."""
        want = reference(**operands, **keywords)
        dy = cases.random(want.shape, operands["x"].dtype.name, seed=99)
        y, grads = value_and_grads(lambda **operands: function(**operands, **keywords), operands, dy)
        self.assert_close(y, want, "y", rtol)
        for name, operand in operands.items():
            self.assertEqual(grads[name].dtype, operand.dtype)
            grad, step = np.asarray(grads[name], np.float64), 1e-7 * cases.random(operand.shape, "float64", seed=98)
            above, below = (
                reference(**{**operands, name: operand.astype(float) + s}, **keywords) for s in (step, -step)
            )
            # Along a random direction, an error in the gradient shows at about its norm.
            miss = abs((grad * step).sum() - ((above - below) * dy.astype(float)).sum() / 2) / 1e-7
            self.assertLessEqual(miss, 4 * rtol * np.linalg.norm(grad), f"the gradient by {name}")
        return y

    def assert_values(self, got, want):
        np.testing.assert_array_equal(np.asarray(got).astype(np.float64).ravel(), np.ravel(want))
