"""The marks by which CI picks its tests."""

import ast
import pathlib

from absl.testing import absltest


class MarksTest(absltest.TestCase):
    def test_no_mark_is_above_a_methods_parameters(self):
        """There it reaches none of the cases, which CI then leaves out without a word."""
        for path in pathlib.Path(__file__).parents[1].rglob("*_test.py"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.FunctionDef):
                    decorators = "".join(f"@{ast.unparse(each)}" for each in node.decorator_list)
                    self.assertNotRegex(decorators, r"@pytest\.mark.*@parameterized", f"{path}:{node.lineno}")


if __name__ == "__main__":
    absltest.main()
