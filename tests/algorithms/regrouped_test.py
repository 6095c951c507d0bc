"""`regrouped`, in each of its configs, against the float64 reference."""

import tempfile
from unittest import mock

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jconv
from jconv import testing
from jconv.algorithms import Device, Problem
from jconv.algorithms.portable import common, matmul, regrouped, xla
from jconv.ops.shared.checks import check_call
from tests import cases
from tests.cases import Case


def posed(pass_name, x, w, groups):
    dtype = np.dtype("float32")
    spec = check_call(x, w, (dtype, dtype), groups=groups, precision="highest").spec
    return Problem.of(pass_name, spec, dtype, Device.of())


class RegroupedTest(cases.ConvTestCase):
    @parameterized.parameters(
        Case((2, 9, 8, 12), (3, 2), 20, 4, (2, 1), ((1, 2), (-1, 0)), (1, 2), flip=True),
        Case((2, 11, 48), (3,), 8, 2, padding=1, layout="NCW", dtype="float16"),
        Case((1, 4, 5, 4, 6), (2, 3, 1), 9, 3, dtype="bfloat16"),
    )
    def test_three_passes(self, case):
        self.check(case, "regrouped")

    @parameterized.parameters(
        ("forward", 24, 8, [1]),
        ("forward", 4, 32, [None]),
        ("filter_grad", 4, 32, [2, 4, 8, 16]),
        ("filter_grad", 5, 6, [1, 3, 6]),
        ("filter_grad", 96, 2, [1]),
    )
    def test_configs(self, pass_name, width, groups, merged):
        problem = posed(pass_name, (1, 5, width * groups), (3, width, width * groups), groups)
        self.assertEqual([config and config.merged for config in regrouped.configs(problem)], merged)

    def test_an_infinity_stays_in_its_group(self):
        """`matmul` stands in for XLA, whose own filter gradient on a CPU spreads one to other groups."""
        self.enter_context(mock.patch.object(xla, "run", lambda p, _, *ab: matmul.run(p, common.Config(), *ab)))
        x, w, dy = (cases.random(shape, seed=i) for i, shape in enumerate([(2, 7, 30), (3, 5, 18), (2, 5, 18)]))
        x[0, 3, 6], dy[1, 2, 10] = np.inf, np.nan
        for name, arrays, reference, shape in [
            ("forward", (x, w), testing.conv, ()),
            ("input_grad", (dy, w), testing.conv_input_grad, (x.shape,)),
            ("filter_grad", (x, dy), testing.conv_filter_grad, (w.shape,)),
        ]:
            with np.errstate(invalid="ignore"):
                want = reference(*arrays, *shape, groups=6)
            problem, finite = posed(name, x.shape, w.shape, 6), np.isfinite(want)
            for config in regrouped.configs(problem):
                got = np.asarray(jax.jit(regrouped.run, static_argnums=(0, 1))(problem, config, *arrays))
                np.testing.assert_array_equal(np.isfinite(got), finite, f"{name}, {config}")
                self.assert_close(got[finite], want[finite], f"{name}, {config}")

    def test_a_symbolic_batch(self):
        x, w = Case((3, 7, 6), (3,), 6, groups=2).operands()
        layer = jax.jit(lambda x: jconv.conv(x, w, groups=2, precision="highest", algorithm="regrouped"))
        exported = jax.export.export(layer)(jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 7, 6"), x.dtype))
        self.assert_close(exported.call(x), testing.conv(x, w, groups=2))

    @parameterized.parameters(1, 2, 8)
    def test_a_layer_with_nothing_to_regroup_is_taken_only_by_name(self, groups):
        case = Case((1, 5, 8), (3,), 8, groups=groups)
        self.assertIn("no groups to pad", jconv.plan(*case.operands(), groups=groups).forward.rejected["regrouped"])
        self.check(case, "regrouped")

    def test_is_a_rival_when_tuning_and_no_more(self):
        x, w = Case((2, 9, 6), (3,), 6, groups=2).operands()
        with jconv.options(cache_dir=self.enter_context(tempfile.TemporaryDirectory())):
            self.assertEqual(jconv.plan(x, w, groups=2).forward.algorithm, "xla")
            report = jconv.tune(lambda x, w: jconv.conv(x, w, groups=2), x, w)
        self.assertIn("regrouped", str(report))


if __name__ == "__main__":
    absltest.main()
