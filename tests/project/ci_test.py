"""The lists that say what CI covers keep up with the code."""

import ast
import os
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

    @parameterized.parameters(("sm_100", 0, 0), ("sm_100", 8, 1), ("sm_90", 0, 1))
    def test_a_kernel_must_be_compiled_for_its_card_without_spills(self, card, spilled, count):
        def assemble(*_):
            os.write(1, f"Compiling 'k' for '{card}a'\n {spilled} bytes spill stores\nUsed 255 registers".encode())

        sample = compile_kernels.SAMPLES["pallas_rows"][0]._replace(kernels=1)
        with mock.patch.object(compile_kernels, "compile_sample", assemble):
            self.assertLen(compile_kernels.faults("pallas_rows", sample, "sm_100"), count)

    @parameterized.parameters(*conftest.EVERY_JAX, *conftest.OPTIMISED)
    def test_the_tests_that_are_marked_by_name_exist(self, name):
        path, _, test_class = name.partition("::")
        self.assertIn(f"class {test_class}", (ROOT / "tests" / path).read_text(encoding="utf-8"))

    def test_no_mark_is_above_a_methods_parameters(self):
        """There it reaches none of the cases, which CI then leaves out without a word."""
        for path in (ROOT / "tests").rglob("*_test.py"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.FunctionDef):
                    decorators = "".join(f"@{ast.unparse(each)}" for each in node.decorator_list)
                    self.assertNotRegex(decorators, r"@pytest\.mark.*@parameterized", f"{path}:{node.lineno}")


if __name__ == "__main__":
    absltest.main()
