"""Nearest upsampling is folded into the layer after it."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jconv
import precision
from tests import cases
from tests.transforms.fusions import FusionTestCase, conv, results, under_a_mesh, walk
from tests.transforms.programs import normal, relative_error


def _resized(x, *factors):
    return jax.image.resize(x, [n * f for n, f in zip(x.shape, factors)], "nearest")


_doubled = lambda x: _resized(x, 1, 2, 2, 1)
_layer = lambda a: conv(_doubled(a["x"]), a["w"])
_widened = lambda x: jnp.broadcast_to(x, (2, 3, 2, 5, 2, 4)).reshape(2, 6, 10, 4)
FOLDED = {
    "resize": _layer,
    "repeat": lambda a: conv(a["x"].repeat(2, 1).repeat(3, 2), a["w"]),
    "broadcast": lambda a: conv(_widened(a["x"][:, :, None, :, None]), a["w"]),
    "a reshape and a broadcast": lambda a: conv(_widened(a["x"].reshape(2, 3, 1, 5, 1, 4)), a["w"]),
    "tile": lambda a: conv(jnp.tile(a["x"][:, :, None], (1, 1, 2, 1, 1)).reshape(2, 6, 5, 4), a["w"]),
    "an even filter": lambda a: conv(_resized(a["x"], 1, 4, 1, 1), a["w"][:2]),
    "a pad between": lambda a: jconv.conv(jnp.pad(_doubled(a["x"]), ((0, 0), (0, 2), (1, 0), (0, 0))), a["w"]),
    "channels first": lambda a: lax.conv(_resized(a["x"].mT.swapaxes(1, 2), 1, 1, 2, 2), a["w"].T, (1, 1), "VALID"),
    "one axis": lambda a: jconv.conv(a["x"][0].repeat(2, 1), a["w"][0], padding="SAME"),
    "three axes": lambda a: jconv.conv(_resized(a["x"][None], 1, 2, 2, 2, 1), jnp.stack([a["w"]] * 2), padding=1),
}
LEFT = {
    "another user": (lambda a: (conv(u := _doubled(a["x"]), a["w"]), u), "another user"),
    "strided": (lambda a: jconv.conv(_doubled(a["x"]), a["w"], stride=2), "strided"),
    "images too": (lambda a: conv(_resized(a["x"], 2, 2, 2, 1), a["w"]), "images"),
    "not a whole factor": (lambda a: conv(jax.image.resize(a["x"], (2, 7, 8, 4), "nearest"), a["w"]), ""),
    "tiled rows": (lambda a: conv(jnp.tile(a["x"][:, :, None], (1, 2, 1, 1, 1)).reshape(2, 6, 5, 4), a["w"]), ""),
    "other rows": (lambda a: conv(a["x"].reshape(2, 5, 3, 4).repeat(2, 1).reshape(2, 6, 5, 4), a["w"]), ""),
    "tiled": (lambda a: conv(jnp.broadcast_to(a["x"][:, None], (2, 2, 3, 5, 4)).reshape(2, 6, 5, 4), a["w"]), ""),
}


def _operands():
    return dict(x=normal(0, 2, 3, 5, 4), w=normal(1, 3, 3, 4, 6))


def _is_folded(f, a):
    (layer,) = (op for op in walk(f, a) if op.name.startswith("jconv"))
    return layer.name == "jconv_input_grad" and layer.inputs[0].aval.size <= a["x"].size


class UpsamplingTest(FusionTestCase):
    platform = jax.default_backend()

    def setUp(self):
        super().setUp()
        self.enterContext(jconv.options(target=None if cases.ON_GPU else "sm_90"))

    @parameterized.parameters(*FOLDED)
    def test_values_and_gradients(self, name):
        self.assertTrue(_is_folded(jconv.accelerate(FOLDED[name]), _operands()))
        self.assert_agree(jconv.accelerate(FOLDED[name]), FOLDED[name], _operands())

    @parameterized.parameters(*LEFT)
    def test_a_near_miss_is_left(self, name):
        fast = jconv.accelerate(LEFT[name][0])
        self.assertFalse(_is_folded(fast, _operands()))
        misses = jconv.explain(fast, _operands()).misses
        self.assertIn(LEFT[name][1], " ".join(miss.reason for miss in misses if miss.pattern == "upsampling"))

    def test_in_half(self):
        by_hand = lambda a: conv(_doubled(a["x"]).astype(jnp.float16), a["w"].astype(jnp.float16))
        with jax.default_matmul_precision("default"):
            cast = precision.autocast(lambda a: jconv.conv(_doubled(a["x"]), a["w"], padding="SAME"))
            for fast in cast, jconv.accelerate(by_hand):
                self.assertTrue(_is_folded(fast, _operands()))
                self.assertLess(relative_error(results(fast, _operands()), results(_layer, _operands())), 1e-3)

    def test_a_nan_reaches_the_same_outputs_under_vmap(self):
        a = _operands()
        each = lambda f: jax.jit(jax.vmap(lambda x: f(a | {"x": x[None]})))(a["x"].at[0, 1, 2, 3].set(np.nan))
        np.testing.assert_allclose(each(jconv.accelerate(_layer)), each(_layer), atol=1e-4)

    def test_a_split_batch(self):
        if cases.ON_GPU:
            self.skipTest("the mesh is of CPUs")
        a, f = jax.device_get(_operands()), lambda a: jconv.conv(_doubled(a["x"]), a["w"])
        want = results(f, a)
        with under_a_mesh(jax.sharding.AxisType.Explicit):
            a = jax.device_put(a, dict(x=jax.P("data"), w=jax.P()))
            self.assertTrue(_is_folded(jconv.accelerate(f), a))
            self.assertLess(relative_error(jax.jit(jconv.accelerate(f))(a), want[0]), 1e-6)


if __name__ == "__main__":
    absltest.main()
