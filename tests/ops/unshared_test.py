import jax
import numpy as np
from absl.testing import absltest, parameterized

import jconv
from jconv import testing
from tests import cases
from tests.ops import checks
from tests.ops.checks import arrays

LOCAL = [
    case
    for case in cases.grid(size=(6, 12, 24), k=(1, 3, 5, 7), stride=(1, 2), regions=(2, 3))
    if case["size"] // case["stride"] % case["regions"] == 0
]


class PerSampleTest(checks.VariantTestCase):
    @parameterized.parameters((1, 1, False), (2, 2, True), (2, 4, False), (3, 1, True))
    def test_matches_the_reference(self, rank, groups, first):
        shapes = dict(x=(3, *(5,) * rank, 4), w=(3, *(2,) * rank, 4 // groups, 8), residual=(3, *(3,) * rank, 8))
        function = checks.channels_first(jconv.per_sample_conv, rank, leading=1) if first else jconv.per_sample_conv
        keywords = dict(stride=2, padding="SAME", groups=groups, activation="gelu", flip=first)
        self.check_variant(function, testing.per_sample_conv, arrays(**shapes, bias=(8,)), **keywords)

    def test_a_layout_whose_batch_is_not_first(self):
        x, w = arrays(x=(3, 5, 2), w=(3, 2, 2, 4)).values()
        y = jconv.per_sample_conv(x.transpose(1, 2, 0), w, layout=("WCN", "WIO", "CNW"), precision="highest")
        self.assert_close(y.transpose(1, 2, 0), testing.per_sample_conv(x, w))

    def test_errors(self):
        with self.assertRaisesRegex(ValueError, "x has 2 samples but w has 3 filters"):
            jconv.per_sample_conv(np.ones((2, 5, 1)), np.ones((3, 2, 1, 1)))
        with self.assertRaisesRegex(ValueError, "w needs 4 axes.*call conv"):
            jconv.per_sample_conv(np.ones((2, 5, 1)), np.ones((2, 1, 1)))


class LocalShareTest(checks.VariantTestCase):
    @parameterized.parameters(*cases.sample(LOCAL, 2), dict(size=12, k=3, stride=2, regions=2))
    def test_matches_the_reference(self, size, k, stride, regions):
        channels, out = [(2, 7), (2, 9), (4, 8)][(k + stride + regions) % 3]
        operands = arrays(x=(2, size, size, channels), w=(regions, regions, k, k, channels, out), bias=(out,))
        function = checks.channels_first(jconv.local_share_conv, 2, leading=2) if k == 3 else jconv.local_share_conv
        self.check_variant(function, testing.local_share_conv, operands, padding=k // 2, stride=stride)

    @parameterized.parameters(
        ((2, 9, 4), (6, 2, 2, 4), dict(dilation=3, groups=2, flip=True)),
        ((2, 7, 9, 2), (1, 1, 2, 3, 2, 3), dict(padding=((-1, 2), (1, -2)))),
        ((2, 6, 9, 2), (2, 3, 3, 1, 2, 3), dict(padding=(1, 0), stride=(1, 3), padding_mode="reflect")),
        ((1, 3, 4, 5, 2), (2, 1, 2, 2, 2, 2, 2, 3), {}),
    )
    def test_odd_layers(self, x, w, keywords):
        rank = len(x) - 2
        function = checks.channels_first(jconv.local_share_conv, rank, leading=rank)
        self.check_variant(function, testing.local_share_conv, arrays(x=x, w=w), **keywords)

    def test_the_program_does_not_grow_with_the_regions(self):
        trace = lambda n: jax.make_jaxpr(jconv.local_share_conv)(np.ones((1, 66, 66, 2)), np.ones((n, n, 3, 3, 2, 2)))
        self.assertEqual(len(trace(2).eqns), len(trace(16).eqns))

    def test_errors(self):
        with self.assertRaisesRegex(ValueError, "w's 2x2 regions do not divide the 3x3 output"):
            jconv.local_share_conv(np.ones((1, 6, 6, 2)), np.ones((2, 2, 3, 3, 2, 7)), padding=1, stride=2)
        with self.assertRaisesRegex(ValueError, "a count of regions for each spatial axis"):
            jconv.local_share_conv(np.ones((1, 6, 6, 2)), np.ones((4, 3, 3, 2, 7)))
        with self.assertRaisesRegex(ValueError, "only the batch may be symbolic"):
            x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("1, 2 * n, 2"), "float32")
            jax.eval_shape(jconv.local_share_conv, x, np.ones((2, 1, 2, 7)))


if __name__ == "__main__":
    absltest.main()
