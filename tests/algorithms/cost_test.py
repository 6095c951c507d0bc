"""Cost follows the work, not the size of a stride, dilation or padding. Any of these that did would not finish."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jconv
from jconv import algorithms, testing
from tests import cases
from tests.cases import Case, depthwise

HUGE = 10**8

SPARSE = [
    depthwise((1, 16, 2), (3,), dilation=HUGE, padding="SAME"),
    depthwise((2, 4, 4, 2), (3, 2), dilation=HUGE, padding="CAUSAL", flip=True),
    depthwise((2, 16, 2), (3,), 2, stride=10 * HUGE),
    depthwise((1, 5, 6, 2), (2, 3), stride=(HUGE, 1), padding=((HUGE - 2, 2 * HUGE), (1, 1)), layout="NCHW"),
    depthwise((1, 16, 2), (4,), stride=HUGE, dilation=HUGE, padding=((3 * HUGE - 5, 4 * HUGE),)),
    depthwise((1, 16, 2), (3,), stride=HUGE + 3, dilation=HUGE, padding=((2 * HUGE, 3 * HUGE),), flip=True),
    depthwise((1, 900, 2), (3,), stride=200, dilation=7, padding=2),
    depthwise((1, 6, 2), (200,), padding="CAUSAL"),
    depthwise((1, 16, 2), (2,), padding=((HUGE, -HUGE),)),
]
PORTABLE = [name for name in algorithms.NAMES if not algorithms.load(name).TRAITS.opaque]


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, "float16")


class ResultsTest(cases.ConvTestCase):
    @parameterized.parameters(
        [(case, None) for case in [SPARSE[0], *cases.sample(SPARSE[1:], 4)]]
        + [(case, name) for seed, name in enumerate(PORTABLE) for case in cases.sample(SPARSE, 1, seed)]
    )
    def test_a_layer_that_reads_little_of_its_span(self, case, algorithm):
        self.check(case, algorithm)

    def test_dense_and_integer(self):
        self.check(Case((1, 4, 4, 3), (3, 3), 2, dilation=HUGE, padding="SAME"))
        x, w = Case((1, 16, 3), (3,), 2, dtype="int8").operands()
        np.testing.assert_array_equal(jconv.conv(x, w, dilation=HUGE, padding="SAME"), testing.conv(x, w[1:2]))

    def test_a_step_that_is_never_taken_has_no_limit(self):
        x, w = depthwise((1, 16, 2), (1,)).operands()
        self.assert_close(jconv.conv(x, w, groups=2, stride=10**30, dilation=10**30), x[:, :1] * w[0])

    def test_transposed(self):
        x, w = depthwise((1, 16, 2), (3,)).operands()
        self.assert_close(jconv.conv_transpose(x, w, groups=2, dilation=HUGE, padding=HUGE), x * w[1])

    @parameterized.parameters((HUGE, (0, 0)), (1, (0, -15 * HUGE)))
    def test_zeros_between_the_inputs_of_laxs_convolution(self, stride, padding):
        x, w = depthwise((1, 16, 2), (1,)).operands()
        f = lambda x: lax.conv_general_dilated(x, w, (stride,), [padding], (HUGE,), None, ("NWC", "WIO", "NWC"), 2)
        self.assert_close(jax.jit(jconv.accelerate(f))(x), (x if stride > 1 else x[:, :1]) * w[0])


class PlanningTest(parameterized.TestCase):
    @parameterized.parameters(
        ((1, 16, 8), (3,), dict(dilation=HUGE, padding="SAME")),
        ((1, 10 * HUGE, 8), (3,), dict(dilation=HUGE)),
        ((1, 10 * HUGE, 8), (3,), dict(stride=HUGE)),
        ((1, 10**6, 8), (10**5,), dict(padding="CAUSAL")),
        ((1, 4, 4, 8), (13, 13), dict(padding=10 * HUGE)),
        ((1, 4, 4, 8), (13, 13), dict(padding=10 * HUGE, stride=HUGE)),
        ((2**31 - 1, 4, 4, 8), (3, 3), dict(dilation=HUGE, stride=(1, HUGE), padding="SAME")),
    )
    def test_every_algorithm_is_weighed(self, x, taps, keywords):
        with jconv.options(interpret=True, approximate=True):
            plan = jconv.plan(shaped(*x), shaped(*taps, 1, 8), groups=8, **keywords)
        for each in (plan.forward, plan.input_grad, plan.filter_grad):
            self.assertCountEqual([each.algorithm, *each.rejected], algorithms.NAMES)

    def test_explain_leaves_to_lax_what_is_past_the_limit(self):
        f = lambda x, w: lax.conv_general_dilated(x, w, (10**12,), [(10**12, 0)])
        self.assertIn("lax", str(jconv.explain(jconv.accelerate(f), shaped(1, 1, 16), shaped(1, 1, 3))))

    @parameterized.parameters(
        (jconv.plan, (3, 1, 1), dict(padding=10**12), "past the limit of 2147483647 along an axis"),
        (jconv.conv, (3, 1, 1), dict(padding="SAME", dilation=10**12), "past the limit of 2147483647"),
        (jconv.conv, (3, 1, 1), dict(padding="SAME", dilation=HUGE, padding_mode="reflect"), "'reflect' needs an"),
        (jconv.causal_conv1d, (3, 1), dict(dilation=HUGE), "the state needs an array .* limit is 67108864 values"),
        (jconv.local_share_conv, (2, 3, 1, 1), dict(padding="SAME", dilation=HUGE), "limit is 67108864 values"),
    )
    def test_refuses_past_the_limits(self, function, w, keywords, message):
        with self.assertRaisesRegex(ValueError, message):
            function(jnp.ones((1, 16, 1)), jnp.ones(w), **keywords)


if __name__ == "__main__":
    absltest.main()
