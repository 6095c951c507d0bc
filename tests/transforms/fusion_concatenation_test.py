"""A layer after a concatenation becomes two, of which the second adds the first's output."""

from unittest import mock

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized
from jax import lax

import jconv
import precision
from jconv.algorithms import Device
from jconv.transforms.fusion import card, concatenation, layer
from tests import cases
from tests.transforms.fusions import FusionTestCase, conv, fused, results, statistics, under_a_mesh, unpacked, walk
from tests.transforms.programs import normal, relative_error

_joined = lambda *parts: jnp.concatenate(parts, -1)
SPLIT = {
    "bare": lambda x, r, w: conv(_joined(x, r), w),
    "steps": lambda x, r, w, b: jax.nn.relu(conv(_joined(x, r), w) + b),
    "moments": lambda x, r, w: statistics(conv(_joined(r, x), w)),
    "jconv's own": lambda x, r, w, b: jconv.fused_conv(_joined(x, r), w, b, stride=2, activation="silu"),
    "one array twice": lambda x, w: conv(_joined(x, x), w[:, :, :8]),
    "a pad between": lambda x, r, w: jconv.conv(jnp.pad(_joined(x, r), ((0, 0), (0, 2), (1, 0), (0, 0))), w),
    "an image at a time": lambda x, r, w: jax.vmap(lambda x, r: conv(_joined(x, r)[None], w)[0])(x, r),
    "channels first": lambda c, w: lax.conv(jnp.concatenate([c, 2 * c[:, :4]], 1), w.T, (1, 1), "SAME"),
}
LEFT = {
    "a norm beside it": (lambda x, r, w: (conv(h := _joined(x, r), w), jax.nn.standardize(h)), "another user"),
    "three parts": (lambda x, w: conv(_joined(x, x, x), w), "just two"),
    "rows": (lambda r, w: conv(jnp.concatenate([r, r], 1), w[:, :, :8]), "just two"),
    "groups": (lambda x, r, w: conv(_joined(x, r), w[:, :, :6]), "grouped"),
    "a residual": (lambda x, r, w: conv(_joined(x, r), w) + x, "residual"),
    "parts that XLA computes": (lambda x, r, w: conv(_joined(jnp.sin(x), jnp.cos(r)), w), "in place"),
    "a layer that widens": (lambda x, r, w: conv(_joined(x, r), jnp.tile(w, 4)), "more bytes"),
}


def _operands():
    shapes = dict(x=(2, 5, 6, 4), r=(2, 5, 6, 8), c=(2, 8, 5, 6), w=(3, 3, 12, 4), b=(4,))
    return {name: normal(seed, *shape) for seed, (name, shape) in enumerate(shapes.items())}


def _is_split(f, *args):
    names = [op.name for op in walk(f, *args)]
    return "concatenate" not in names and any("residual" in steps for steps in fused(f, *args))


def _reasons(f, *args):
    return " ".join(miss.reason for miss in jconv.explain(f, *args).misses if miss.pattern == "concatenation")


class ConcatenationTest(FusionTestCase):
    """At any size, and as if a kernel took every layer."""

    platform = jax.default_backend()

    def setUp(self):
        super().setUp()
        self.enter_context(mock.patch.object(card, "current", lambda: Device("cuda")))
        self.enter_context(mock.patch.multiple(layer, may_take_steps=lambda *_: True, takes_steps=lambda *_: True))
        self.enter_context(mock.patch.multiple(concatenation, _LEAST_BYTES=1, _CHANNELS=4))
        self.enter_context(jax.default_matmul_precision("highest"))

    @parameterized.parameters(*SPLIT)
    def test_values_and_gradients(self, name):
        f = unpacked(SPLIT[name])
        self.assertTrue(_is_split(jconv.accelerate(f), _operands()))
        self.assert_agree(jconv.accelerate(f), f, _operands())

    @parameterized.parameters(*LEFT)
    def test_a_near_miss_is_left(self, name):
        f, reason = LEFT[name]
        self.assertIn(reason, _reasons(jconv.accelerate(unpacked(f)), _operands()))

    def test_under_autocast(self):
        """The skip is written in half by the layer before it."""
        f = lambda a: jconv.conv(
            _joined(*(jconv.conv(a["r"], a["w"][:1, :1, i : i + 8]) for i in (0, 4))), a["w"][:, :, :8]
        )
        with jax.default_matmul_precision("default"):
            self.assertTrue(_is_split(precision.autocast(f), _operands()))
            got = results(precision.autocast(f), _operands())
        self.assertLess(relative_error(got, results(f, _operands())), 2e-3)

    def test_a_split_batch(self):
        if cases.ON_GPU:
            self.skipTest("the mesh is of CPUs")
        a, f = jax.device_get(_operands()), unpacked(SPLIT["jconv's own"])
        want = f(a)
        with under_a_mesh(jax.sharding.AxisType.Explicit):
            a = jax.device_put(a, dict(x=jax.P("data"), r=jax.P("data"), w=jax.P(), b=jax.P(), c=jax.P()))
            self.assertTrue(_is_split(jconv.accelerate(f), a))
            self.assertLess(relative_error(jax.jit(jconv.accelerate(f))(a), want), 1e-6)


class ChoiceTest(parameterized.TestCase):
    @parameterized.parameters((32, 64, ""), (1, 64, "less than 16 MiB"), (32, 40, "multiples of 64"))
    def test_a_level_of_a_u_net(self, batch, width, reason):
        x, w = (jax.ShapeDtypeStruct(s, jnp.float16) for s in ((batch, 128, 128, width), (3, 3, 2 * width, width)))
        f = jconv.accelerate(lambda x, skip, w: jax.nn.relu(jconv.conv(_joined(x, skip), w, padding="SAME")))
        with jconv.options(target="sm_90"):
            self.assertEqual(_is_split(f, x, x, w), not reason)
            self.assertIn(reason, _reasons(f, x, x, w))


if __name__ == "__main__":
    absltest.main()
