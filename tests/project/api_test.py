"""The public names, their signatures, and the examples in their docstrings."""

import doctest
import importlib
import inspect
import re

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized

import jconv
import precision
from tests.project.files import ROOT
from tools import public_api

PUBLIC = [entry for package in ("jconv", "precision", "precision.keras") for entry in public_api.exported(package)]


def examples():
    for path in sorted([*ROOT.glob("jconv/**/*.py"), *ROOT.glob("precision/**/*.py")]):
        if ">>>" in path.read_text(encoding="utf-8"):
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
            found = doctest.DocTestFinder().find(importlib.import_module(name))
            yield from ((test.name, test) for test in found if test.examples)


class ApiTest(parameterized.TestCase):
    def test_names_and_signatures_are_as_pinned(self):
        self.assertMultiLineEqual(
            public_api.PINNED.read_text(encoding="utf-8"),
            public_api.pinned(),
            "Other programs rely on these. If you only added to them, run python -m tools.public_api",
        )

    def test_the_reference_has_what_is_pinned_and_nothing_else(self):
        shown = re.findall(r"^::: (.*)", (ROOT / "docs/api.md").read_text(encoding="utf-8"), re.MULTILINE)
        results = [place.replace(":", ".") for place in public_api.RESULTS.values()]
        self.assertCountEqual(shown, [*public_api.PACKAGES, *results])

    def test_every_function_has_an_example(self):
        self.assertEmpty([e.name for e in PUBLIC if inspect.isfunction(e.value) and ">>>" not in e.value.__doc__])

    @parameterized.named_parameters(examples())
    def test_example(self, example):
        if example.docstring in (entry.value.__doc__ for entry in PUBLIC):
            example.globs = {}  # A user has only what the reference says to import, and not the module's own names.
        example.globs |= {"jax": jax, "jnp": jnp, "jconv": jconv, "precision": precision}
        complaints = []
        doctest.DocTestRunner(verbose=False).run(example, out=complaints.append)
        self.assertEqual(len(complaints), 0, "".join(complaints))


if __name__ == "__main__":
    absltest.main()
