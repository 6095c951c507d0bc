import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jconv
from jconv import testing
from jconv.ops.lax_conv import recognise
from tests import cases


def random_call(seed):
    """Operands and keywords for lax's convolution, with every one of its features in play."""
    rng = np.random.default_rng(seed)
    rank = int(rng.integers(1, 4))
    ints = lambda low, high: [int(n) for n in rng.integers(low, high + 1, rank)]
    maybe = lambda high: ints(1, high) if rng.random() < 0.5 else [1] * rank
    feature_groups, batch_groups = [(1, 1), (2, 1), (3, 1), (1, 2), (1, 3)][rng.integers(5)]
    batch, per_group, out = (int(n) for n in rng.integers(1, 3, 3))
    taps, stride, lhs_dilation, dilation = ints(1, 3), maybe(3), maybe(3), maybe(2)
    padding = list(zip(ints(-1, 3), ints(-1, 3)))
    size = [(k - 1) * d + 3 + n for k, d, n in zip(taps, dilation, ints(0, 2))]
    lhs = cases.random((batch * batch_groups, per_group * feature_groups, *size), seed=seed)
    rhs = cases.random((out * feature_groups * batch_groups, per_group, *taps), seed=seed + 1)
    axes = lax.ConvDimensionNumbers(*(tuple(map(int, rng.permutation(rank + 2))) for _ in range(3)))
    return (lhs, rhs), (stride, padding, lhs_dilation, dilation, axes, feature_groups, batch_groups)


def reference(lhs, rhs, stride, padding, lhs_dilation, dilation, axes, feature_groups, batch_groups):
    """lax's definition on NCHW operands: stuff the input with zeros, and treat batch groups as feature groups."""
    stuffed = np.zeros((*lhs.shape[:2], *((n - 1) * d + 1 for n, d in zip(lhs.shape[2:], lhs_dilation))))
    stuffed[(..., *(slice(None, None, d) for d in lhs_dilation))] = lhs
    x = np.concatenate(np.split(stuffed, batch_groups), axis=1)
    layout = ("NCW", "NCHW", "NCDHW")[len(stride) - 1]
    groups = feature_groups * batch_groups
    return testing.conv(x, rhs, stride=stride, padding=padding, dilation=dilation, groups=groups, layout=layout)


def passes_of(f, *args):
    found = []
    for eqn in jax.make_jaxpr(f)(*args).eqns:
        if eqn.primitive is lax.conv_general_dilated_p:
            lhs, rhs = (v.aval for v in eqn.invars)
            found.append(recognise(lhs.shape, rhs.shape, eqn.params, lhs.dtype))
    return found


class GeneralTest(cases.ConvTestCase):
    @parameterized.parameters(cases.sample(range(60), 10))
    def test_random_calls_match_the_reference(self, seed):
        (lhs, rhs), keywords = random_call(seed)
        axes = keywords[4]
        placed = [operand.transpose(np.argsort(order)) for operand, order in zip((lhs, rhs), axes)]
        got = jax.jit(lambda a, b: jconv.conv_general_dilated(a, b, *keywords, precision="highest"))(*placed)
        self.assert_close(np.transpose(got, axes.out_spec), reference(lhs, rhs, *keywords))

    @parameterized.parameters((1, 1), (4, 1), (4, 2))
    def test_a_strided_layer_and_its_gradients_are_recognised(self, groups, multiplier):
        x, w = jnp.ones((2, 9, 9, 4)), jnp.ones((3, 3, 4 // groups, 4 * multiplier))
        axes = ("NHWC", "HWIO", "NHWC")
        layer = lambda x, w: lax.conv_general_dilated(x, w, (2, 2), "SAME", None, None, axes, groups).sum()
        found = passes_of(jax.grad(layer, (0, 1)), x, w)
        self.assertCountEqual([f.pass_name for f in found], ["forward", "input_grad", "filter_grad"])
        for f in found:
            self.assertEqual((f.spec.size, f.spec.taps, f.spec.stride), ((9, 9), (3, 3), (2, 2)))
            self.assertEqual((f.spec.groups, f.spec.padding), (groups, ((1, 1), (1, 1))))

    def test_a_transposed_layer_is_never_stuffed_with_zeros(self):
        layer = lambda x, w: lax.conv_transpose(x, w, (2, 2), "SAME").sum()
        found = passes_of(jax.grad(layer, (0, 1)), jnp.ones((2, 5, 5, 4)), jnp.ones((4, 4, 4, 3)))
        self.assertCountEqual([f.pass_name for f in found], ["forward", "input_grad", "filter_grad"])
        self.assertEqual({f.stuffing for f in found}, {(1, 1)})

    def test_a_layer_with_its_batch_last_is_no_filter_gradient(self):
        layer = lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("CHWN", "HWIO", "CHWN"))
        (found,) = passes_of(layer, jnp.ones((4, 32, 32, 2)), jnp.ones((3, 3, 4, 4)))
        self.assertEqual(found.pass_name, "forward")

    def test_fits_the_hook_of_a_flax_layer(self):
        x = cases.random((2, 8, 8, 4))
        stock = nn.Conv(8, (3, 3), strides=2, feature_group_count=4, precision="highest")
        hooked = stock.clone(conv_general_dilated=jconv.conv_general_dilated)
        params = stock.init(jax.random.key(0), x)
        got, want = (jax.jit(jax.grad(lambda p, m=m: (m.apply(p, x) ** 2).sum()))(params) for m in (hooked, stock))
        jax.tree.map(self.assert_close, got, want)

    @parameterized.parameters(
        ("complex64", None, (1, 2, 5)),
        ("int8", None, (1, 2, 5)),
        ("int8", "int32", (1, 2, 5)),
        ("float16", "float32", (1, 2, 5)),
        ("float32", None, (1, 2, 2)),
        ("float32", None, (0, 2, 5)),
    )
    def test_keeps_the_dtypes_and_empty_results_of_lax(self, dtype, preferred, shape):
        x, w = np.full(shape, 100, dtype), np.full((3, 2, 3), 100, dtype)
        got = jconv.conv_general_dilated(x, w, (1,), "VALID", preferred_element_type=preferred)
        want = np.full((shape[0], 3, shape[2] - 2), 60000).astype(preferred or dtype)
        np.testing.assert_array_equal(got, want, strict=True)

    @parameterized.parameters(
        ("int16", 3e4, "float32"), ("int32", 7e4, "float32"), ("int32", 7e4, "int64"), ("float32", 2.0**100, "float64")
    )
    def test_sums_have_the_range_of_the_preferred_dtype(self, dtype, value, preferred):
        if cases.ON_GPU and preferred == "int64":
            self.skipTest("this is left to lax, and cuDNN has no int64")
        x, w = np.full((1, 2, 3), value, dtype), np.full((1, 2, 3), value, dtype)
        with jax.enable_x64():
            got = jconv.conv_general_dilated(x, w, (1,), "VALID", precision="highest", preferred_element_type=preferred)
        self.assertEqual(got.dtype, preferred)
        np.testing.assert_allclose(got.item(), 6 * value**2, rtol=1e-6)

    def test_conv_sums_integers_in_the_64_bits_asked_for(self):
        x = np.full((1, 3, 2), 70000, np.int32)
        with jax.enable_x64():
            self.assertEqual(jconv.conv(x, x.reshape(3, 2, 1), out_dtype="int64").item(), 6 * 70000**2)

    def test_takes_a_preset_for_matrix_products_as_the_highest_precision(self):
        layer = lambda x, w: lax.conv_general_dilated(x, w, (1,), "VALID")
        with jax.default_matmul_precision("F32_F32_F32"):
            (found,) = passes_of(layer, jnp.ones((1, 2, 3)), jnp.ones((1, 2, 3)))
        self.assertEqual(found.spec.precision, lax.Precision.HIGHEST)

    def test_leaves_four_spatial_axes_to_lax(self):
        """The copy engine addresses five axes in all."""
        layer = lambda x, w: lax.conv_general_dilated(x, w, (1,) * 4, "SAME", feature_group_count=8)
        self.assertEqual(passes_of(layer, jnp.ones((2, 8, 3, 3, 3, 3)), jnp.ones((8, 1, 2, 2, 2, 2))), [None])


if __name__ == "__main__":
    absltest.main()
