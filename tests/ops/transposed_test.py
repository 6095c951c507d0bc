import jax
import numpy as np
from absl.testing import absltest, parameterized

import jconv
from jconv import testing
from tests import cases
from tests.ops import checks
from tests.ops.checks import arrays, row, taps


def random_layer(seed):
    """Operands and keywords with every feature in play, which PyTorch can express too."""
    rng = np.random.default_rng(seed)
    rank, groups, per_group, out = (int(n) for n in rng.integers(1, 4, 4))
    ints = lambda low, high: tuple(int(n) for n in rng.integers(low, np.add(high, 1), rank))
    stride, dilation = ints(1, 3), ints(1, 3)
    operands = arrays(
        seed, x=(2, *ints(3, 5), groups * per_group), w=(*ints(1, 3), out, groups * per_group), bias=(groups * out,)
    )
    extra = ints(0, np.maximum(stride, dilation) - 1)
    return operands, dict(stride=stride, dilation=dilation, padding=ints(0, 1), output_padding=extra, groups=groups)


class TransposedTest(checks.VariantTestCase):
    @parameterized.parameters(cases.sample(range(24), 3))
    def test_random_layers(self, seed):
        operands, keywords = random_layer(seed)
        rank = operands["w"].ndim - 2
        function = checks.channels_first(jconv.conv_transpose, rank) if seed % 2 else jconv.conv_transpose
        self.check_variant(function, testing.conv_transpose, operands, **keywords, flip=seed % 3 == 0)

    @parameterized.parameters(
        ((2, 6, 8, 4), (3, 2, 5, 4), 1, "float32"),
        ((3, 1, 1, 2), (4, 3, 1, 2), 2, "float32"),
        ((4, 7, 2, 6), (8, 13, 4, 6), 2, "float32"),
        ((4, 2, 2, 2, 6), (6, 5, 4, 4, 6), 2, "float32"),
        ((2, 6, 8, 4), (3, 2, 5, 4), 1, "bfloat16"),
    )
    def test_odd_layers(self, x, w, groups, dtype):
        extra = (1,) * (len(x) - 4)
        keywords = dict(padding=(0, 1, *extra), stride=(1, 2, *extra), dilation=(2, 1, *extra), groups=groups)
        operands = arrays(dtype=dtype, x=x, w=w)
        self.check_variant(jconv.conv_transpose, testing.conv_transpose, operands, cases.RTOL[dtype], **keywords)

    @parameterized.parameters(("SAME", 5, 2, 10), ("SAME_LOWER", 4, 3, 15), ("SAME", 2, 3, 15), ((-1, 2), 3, 2, 10))
    def test_paddings(self, padding, k, stride, size):
        operands = arrays(x=(1, 5, 2), w=(k, 3, 2))
        y = self.check_variant(jconv.conv_transpose, testing.conv_transpose, operands, padding=padding, stride=stride)
        self.assertEqual(y.shape, (1, size, 3))

    def test_output_padding_holds_real_values(self):
        for size in (dict(output_padding=1), dict(output_shape=[1, 4, 1])):
            y = jconv.conv_transpose(row(1, 2), taps(1, 10, 100), stride=2, padding=1, **size)
            self.assert_values(y, [10, 102, 20, 200])

    @parameterized.parameters(
        ((2, 7, 8, 3), dict(padding="SAME", stride=3)),
        ((2, 7, 8, 3), dict(padding="SAME", stride=2, padding_mode="circular")),
        ((7, 8, 3), dict(stride=2)),
    )
    def test_it_is_the_adjoint_of_conv(self, shape, keywords):
        w = cases.random((3, 4, 3, 5))
        x = cases.random(testing.conv(np.zeros(shape), w, **keywords).shape)
        y = jax.jit(lambda x, w: jconv.conv_transpose(x, w, output_shape=shape, precision="highest", **keywords))(x, w)
        self.assert_close(y, testing.conv_input_grad(x, w, shape, **keywords))

    def test_a_triple_names_the_input_first(self):
        x, w = arrays(x=(2, 5, 3), w=(2, 4, 3)).values()
        y = jconv.conv_transpose(x, w, stride=2, layout=("NWC", "WIO", "CNW"), precision="highest")
        self.assert_close(y.transpose(1, 2, 0), testing.conv_transpose(x, w, stride=2))

    @parameterized.parameters(
        (dict(w=np.ones((3, 4, 2))), r"x has 4 channels .* convert_filter\(w, 'flax', 'jconv', transposed=True\)"),
        (dict(x=np.ones((1, 4, 5)), w=np.ones((4, 2, 3))), "pass layout='NCW'"),
        (dict(w=np.ones((4, 2, 3))), r"convert_filter\(w, 'torch', 'jconv', transposed=True\)"),
        (dict(groups=3), "groups=3 does not divide x's 4 channels"),
        (dict(output_padding=2), "must be less than the stride"),
        (dict(output_shape=(1, 13, 2)), r"from \(1, 11, 2\) to \(1, 12, 2\)"),
        (dict(output_shape=(12,)), "whole shape"),
        (dict(output_shape=(1, 11, 2), output_padding=1), r"whole shape \(1, 12, 2\)"),
        (dict(x=np.ones((1, 0, 4))), "only the batch may be empty"),
        (dict(padding=6), "padding crops"),
        (dict(bias=np.ones(4)), r"pass shape \(2,\)"),
    )
    def test_errors(self, changes, message):
        layer = dict(x=np.ones((1, 5, 4)), w=np.ones((3, 2, 4)), stride=2) | changes
        with self.assertRaisesRegex(ValueError, message):
            jax.eval_shape(lambda: jconv.conv_transpose(**layer))


if __name__ == "__main__":
    absltest.main()
