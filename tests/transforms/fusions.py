"""Small programs for the fusion pass, and how to check what it makes of them."""

from unittest import mock

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jconv
from benchmarks import models
from jconv.algorithms.mosaic import pointwise
from jconv.ir.program import Program
from jconv.testing import assert_close
from tests.transforms.programs import RewriteTestCase, normal

C = 8
NORMED = "input_scale input_bias relu6 conv moments"


def conv(x, w, precision="highest"):
    layout, groups = ("NHWC", "HWIO", "NHWC"), x.shape[-1] // w.shape[2]
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, layout, groups, precision=precision)


def operands(batch=2):
    """The bias is positive, so that padding which went through the prologue would show."""
    x, r = normal(0, batch, 5, 6, C), normal(1, batch, 5, 6, C)
    return dict(x=x, r=r, w=normal(2, 3, 3, 1, C), s=normal(3, C), b=1 + abs(normal(4, C)), v=normal(5, 1, 1, C, C) / 3)


def walk(f, *args):
    return Program.from_jaxpr(jax.make_jaxpr(f)(*args)).walk()


def fused(f, *args):
    return [" ".join(op.params["work"].steps) for op in walk(f, *args) if op.name == "jconv_fused"]


def results(f, first, *rest):
    """The outputs, and the gradient by the first argument under seeded cotangents."""

    def run(first, *rest):
        out, pull_back = jax.vjp(lambda first: jax.tree.leaves(f(first, *rest)), first)
        return out, pull_back([jnp.asarray(normal(9, *y.shape), y.dtype) for y in out])

    return jax.tree.map(np.asarray, jax.jit(run)(first, *rest))


class FusionTestCase(RewriteTestCase):
    def assert_agree(self, fast, f, *args, rtol=2e-5):
        (got, got_grads), (want, want_grads) = results(fast, *args), results(f, *args)
        for a, b in zip(got, want, strict=True):
            self.assertEqual(a.dtype, b.dtype)
            assert_close(a, b, rtol)
        # Together, since a bias before a norm has a gradient of zero.
        assert_close(*(np.concatenate(jax.tree.leaves(g), None) for g in (got_grads, want_grads)), rtol, "gradient")

    def assert_fuses(self, f, *args, into, wrap=jconv.accelerate, rtol=2e-5):
        self.assertEqual(fused(wrap(f), *args), [into] if isinstance(into, str) else into)
        self.assert_agree(wrap(f), f, *args, rtol=rtol)


def at_any_size():
    """Has `pallas_pointwise` expect to gain by all the fused work that it can run."""
    return mock.patch.multiple(pointwise, _LEAST_US=0, _LEAST_GAIN_US=-np.inf, _LEAST_EXCITED=0)


def under_a_mesh(kind):
    return jax.set_mesh(jax.make_mesh((2,), ("data",), (kind,), devices=jax.devices("cpu")[:2]))


def unpacked(f):
    return lambda arrays: f(**{name: arrays[name] for name in f.__code__.co_varnames[: f.__code__.co_argcount]})


def _by_equinox(pool):
    return lambda h: jnp.moveaxis(jax.vmap(pool(h.shape[1:3]))(jnp.moveaxis(h, 3, 1)), 1, 3)


# Each image's mean, of a channels-last array, with its axes kept.
MEANS = {
    "axis by axis": lambda h: h.mean(1).mean(1)[:, None, None],
    "transposed between the stages": lambda h: h.mean(2).T.mean(1).T[:, None, None],
    "one window": lambda h: nn.avg_pool(h, h.shape[1:3]),
    "a window, then a mean": lambda h: nn.avg_pool(h, (h.shape[1], 1)).mean(2, keepdims=True),
    "Equinox's AvgPool2d": _by_equinox(eqx.nn.AvgPool2d),
    "Equinox's AdaptiveAvgPool2d": _by_equinox(lambda _: eqx.nn.AdaptiveAvgPool2d(1)),
}


def statistics(y):
    return y, y.mean((0, 1, 2)), (y**2).mean((0, 1, 2), keepdims=True)


straight_through = jax.custom_jvp(jax.nn.relu.fun)
straight_through.defjvps(lambda g, _, x: g)


def mobilenet(dtype=jnp.float32):
    model = models.MobileNetV2(stages=((4, 8, 1, 2),), stem_width=8, head_width=8, classes=4, dtype=dtype)
    # With a bias of zero the next layer's mean would be zero too, and have no relative error.
    variables = jax.tree.map(lambda leaf: leaf + 0.5 * (leaf.ndim == 1), models.initial_variables(model))
    x = normal(0, 4, 12, 12, 3)
    return lambda params: model.apply(variables | {"params": params}, x, mutable=["batch_stats"]), variables["params"]
