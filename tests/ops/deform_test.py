import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jconv
from jconv import testing
from tests import cases
from tests.ops import checks
from tests.ops.checks import arrays, row


def deformed(x, w, offset_groups, seed=0, **keywords):
    """Operands whose offsets lie within 2, and 2e-3 or more from a whole number."""
    operands = arrays(seed, x=x, w=w, bias=w[-1:])
    out_shape, count = testing.conv(**operands, **keywords).shape[:-1], offset_groups * np.prod(w[:-2])
    rng, shape = np.random.default_rng(seed), (*out_shape, count * (len(w) - 2))
    offset = rng.integers(-2, 2, shape) + rng.uniform(2e-3, 1 - 2e-3, shape)
    return operands | dict(offset=offset.astype("float32"), mask=cases.random((*out_shape, count), seed=seed))


def shifted(x, columns, **keywords):
    """A row of one channel, with one tap whose offsets along the row are `columns`."""
    columns = jnp.broadcast_to(columns, x.shape[1])
    offset = jnp.stack([jnp.zeros_like(columns), columns], -1)[None, None]
    return jconv.deform_conv(x[None], jnp.ones((1, 1, 1, 1), x.dtype), offset, precision="highest", **keywords).ravel()


class DeformTest(checks.VariantTestCase):
    @parameterized.parameters(cases.sample(cases.grid(size=(3, 5), out=(2, 4), first=(False, True)), 2))
    def test_groups_and_offset_groups(self, size, out, first):
        keywords = dict(padding=1, groups=2)
        function = checks.channels_first(jconv.deform_conv, 2) if first else jconv.deform_conv
        operands = deformed((2, size, size, 4), (3, 3, 2, out), 2, **keywords)
        self.check_variant(function, testing.deform_conv, operands, **keywords)

    @parameterized.parameters(
        ((2, 7, 6, 6), (2, 3, 3, 4), 3, dict(groups=2, stride=(2, 1), dilation=(1, 2), padding=((2, 0), 1), flip=True)),
        ((2, 7, 2), (3, 2, 3), 1, dict(padding="SAME")),
        ((1, 4, 3, 4, 2), (2, 1, 2, 2, 3), 2, {}),
    )
    def test_odd_layers(self, x, w, offset_groups, keywords):
        function = checks.channels_first(jconv.deform_conv, len(x) - 2)
        self.check_variant(function, testing.deform_conv, deformed(x, w, offset_groups, **keywords), **keywords)

    def test_half(self):
        operands = {name: a.astype("float16") for name, a in deformed((2, 5, 5, 8), (3, 3, 8, 8), 1).items()}
        y = self.check_variant(jconv.deform_conv, testing.deform_conv, operands, rtol=1e-3)
        self.assertEqual(y.dtype, jnp.float16)

    def test_deterministic_gradients_are_right(self):
        """`transforms_test` checks that they repeat."""
        with jconv.options(deterministic=True):
            self.check_variant(jconv.deform_conv, testing.deform_conv, deformed((2, 3, 2), (2, 2, 2), 2))

    @parameterized.parameters(False, True)
    def test_forward_mode_is_itself_differentiable(self, deterministic):
        operands = deformed((1, 3, 2), (2, 2, 2), 1)
        direction, offset = operands["x"][:, ::-1], operands["offset"]

        def slope(x, w, offset):
            return jax.jvp(lambda x: jconv.deform_conv(x, w, offset), (direction,), (x,))[1]

        with jconv.options(deterministic=deterministic):  # The layer is linear in x, and so its own slope.
            self.check_variant(slope, testing.deform_conv, dict(x=operands["x"], w=operands["w"], offset=offset))

    def test_the_backward_pass_keeps_the_samples_and_not_their_corners(self):
        operands = deformed((2, 8, 8, 32), (3, 3, 32, 4), 1, padding=1)
        _, pull_back = jax.eval_shape(lambda: jax.vjp(lambda o: jconv.deform_conv(**o, padding=1), operands))
        self.assertLess(sum(kept.size for kept in jax.tree.leaves(pull_back)), 1.5 * 9 * operands["x"].size)

    def test_outside_is_zero(self):
        layer = jax.jit(shifted)
        for shift, want in [
            (-0.5, [1, 3, 6]),
            (0.5, [3, 6, 4]),
            (-1.0, [0, 2, 4]),
            *((far, [0, 0, 0]) for far in (5.0, -5.0, 2.0**31, -(2.0**32), 3e38, np.inf, -np.inf)),
        ]:
            self.assert_values(layer(row(2, 4, 8), shift), want)
        self.assert_values(layer(row(np.nan, 4, np.inf), 3.0), [0, 0, 0])

    def test_a_wild_offset_touches_only_its_own_output(self):
        operands = dict(x=row(2, 4, 8, 16), columns=np.array([np.inf, 0.5, -1e30, 0], "float32"))
        y, grads = checks.value_and_grads(shifted, operands, np.ones(4))
        self.assert_values(y, [0, 6, 0, 16])
        self.assert_values(grads["x"], [0, 0.5, 0.5, 1])
        self.assert_values(grads["columns"], [0, 4, 0, -16])
        self.assert_values(jax.jit(shifted)(row(2, 4, 8), np.array([0, np.nan, 0])), [2, np.nan, 8])

    def test_zero_offsets_give_conv_and_the_slope_to_the_next_cell(self):
        operands = arrays(x=(1, 4, 4, 2), w=(3, 3, 2, 2)) | dict(offset=np.zeros((1, 4, 4, 18), "float32"))
        layer = lambda **operands: jconv.deform_conv(**operands, padding=1)
        y, grads = checks.value_and_grads(layer, operands, np.ones((1, 4, 4, 2)))
        self.assert_close(y, testing.conv(operands["x"], operands["w"], padding=1))
        slopes = [
            testing.deform_conv(**operands | dict(offset=np.zeros((1, 4, 4, 1)) + step), padding=1) - y
            for step in np.eye(18)
        ]
        self.assert_close(grads["offset"], np.stack(slopes, -1).sum(-2))

    @parameterized.parameters("float16", "bfloat16")
    def test_positions_keep_their_fractions_in_half(self, dtype):
        x = (np.arange(3000) % 2).reshape(1, -1, 1).astype(jnp.dtype(dtype))
        self.assert_values(jax.jit(shifted)(x, x.dtype.type(0.25))[-3:-1], [0.75, 0.25])

    @parameterized.parameters(
        (dict(offset=np.ones((1, 5, 5, 18))), r"offset has shape \(1, 5, 5, 18\), but must be \(1, 3, 3, 18\)"),
        (dict(offset=np.ones((1, 3, 3, 9))), "2 channels for each of the 3x3 taps"),
        (dict(offset=np.ones((1, 3, 3, 54))), "3 offset groups, which do not divide x's 4 channels"),
        (dict(x=np.ones((1, 0, 5, 4)), padding=2), "no cells to sample"),
        (dict(groups=3), "groups must divide 4"),
        (dict(mask=np.ones((1, 3, 3, 18))), r"mask has shape \(1, 3, 3, 18\), but must be \(1, 3, 3, 9\)"),
        (dict(w=np.ones((1, 3, 3, 18)), offset=np.ones((3, 3, 4, 2))), "torchvision"),
    )
    def test_errors(self, changes, message):
        layer = dict(x=np.ones((1, 5, 5, 4)), w=np.ones((3, 3, 4, 2)), offset=np.ones((1, 3, 3, 18))) | changes
        with self.assertRaisesRegex(ValueError, message):
            jax.eval_shape(lambda: jconv.deform_conv(**layer))


if __name__ == "__main__":
    absltest.main()
