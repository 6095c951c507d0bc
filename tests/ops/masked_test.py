import jax
import numpy as np
from absl.testing import absltest, parameterized

import jconv
from jconv import testing
from tests import cases
from tests.ops import checks
from tests.ops.checks import arrays, row, taps

WINDOWS = [dict(stride=2, padding=3), dict(stride=(3, 2), padding=(1, 2)), dict(stride=(2, 3), padding=2)]
SIZES = [(5, 5), (224, 223)]


def random_mask(shape, dtype):
    return (cases.random(shape, "int8") * (cases.random(shape, seed=1) > 1)).astype(dtype)


class MaskedTest(checks.VariantTestCase):
    @parameterized.parameters(cases.sample(cases.grid(size=SIZES, k=(2, 3), windows=WINDOWS, first=(False, True)), 3))
    def test_matches_the_reference(self, size, k, windows, first):
        operands = arrays(x=(2, *size, 2), w=(k, k, 2, 3), bias=(3,))
        mask = random_mask(testing.conv(**operands, **windows).shape[1:-1], "int32" if first else "int8")
        function = checks.channels_first(jconv.masked_conv, 2) if first else jconv.masked_conv
        self.check_variant(function, testing.masked_conv, operands, mask=mask, **windows)

    def test_a_dropped_output_loses_its_nan_and_its_bias(self):
        y = jconv.masked_conv(row(1, 2, np.nan)[0], taps(1, 1), np.array([True, False]), np.ones(1))
        self.assert_values(y, [4, 0])

    @parameterized.parameters(
        cases.sample(cases.grid(size=SIZES, k=((3, 3), (4, 2), (2, 4)), dilation=(1, 2, (2, 1)), windows=WINDOWS), 8)
    )
    def test_propagation_counts_the_cells_that_taps_meet(self, size, k, dilation, windows):
        mask = random_mask(size, {1: "int8", 2: "int32", (2, 1): "bool"}[dilation])
        met = testing.conv((mask != 0)[..., None], np.ones((*k, 1, 1)), dilation=dilation, **windows)[..., 0]
        got = jax.jit(lambda mask: jconv.propagate_mask(mask, k, dilation=dilation, **windows))(mask)
        np.testing.assert_array_equal(got, (met > 0).astype(mask.dtype), strict=True)

    def test_a_propagated_mask_drops_only_zeros(self):
        mask = random_mask((9, 8), "bool")
        x, w = cases.random((1, 9, 8, 2)) * mask[..., None], cases.random((2, 2, 2, 3))
        layer = lambda x, w, mask: jconv.masked_conv(x, w, jconv.propagate_mask(mask, 2), precision="highest")
        self.assert_close(jax.jit(layer)(x, w, mask), testing.conv(x, w))

    def test_errors(self):
        x, w = np.ones((1, 5, 1)), np.ones((3, 1, 1))
        with self.assertRaisesRegex(ValueError, r"the output's spatial shape, \(3,\); propagate_mask makes"):
            jconv.masked_conv(x, w, np.ones(5, bool))
        with self.assertRaisesRegex(TypeError, "pass mask != 0"):
            jconv.masked_conv(x, w, np.ones(3))
        with self.assertRaisesRegex(ValueError, "vmap"):
            jconv.propagate_mask(np.ones((1, 5, 5, 1), bool), 3)


if __name__ == "__main__":
    absltest.main()
