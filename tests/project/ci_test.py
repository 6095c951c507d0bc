"""The lists that say what CI covers keep up with the code."""

from unittest import mock

from absl.testing import absltest, parameterized

from tests import conftest
from tests.project.files import ROOT
from tools import compile_kernels


class CoverageTest(parameterized.TestCase):
    def test_every_kernel_has_a_sample_to_compile(self):
        self.assertEmpty(compile_kernels.kernels_without_samples())
        with mock.patch.dict(compile_kernels.SAMPLES, pallas_rows=[]):
            self.assertEqual(compile_kernels.kernels_without_samples(), ["pallas_rows"])

    @parameterized.parameters(*conftest.EVERY_JAX)
    def test_the_tests_for_every_jax_exist(self, name):
        path, _, test_class = name.partition("::")
        self.assertIn(f"class {test_class}", (ROOT / "tests" / path).read_text(encoding="utf-8"))


if __name__ == "__main__":
    absltest.main()
