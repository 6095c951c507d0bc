"""Who imports whom. The layers are contracts of import-linter's, in pyproject.toml."""

import ast
import pathlib
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib

from absl.testing import absltest

from tests import libraries
from tests.project.files import ROOT

PACKAGES = ("jconv", "precision")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))

FORBIDDEN = (
    ("jconv/planning", "from jconv.ops import conv"),
    ("jconv/planning", "from jconv import ops"),
    ("jconv/planning", "from ..reports import plan"),
    ("jconv/planning", "from jconv.testing import conv"),
    ("jconv/planning", "def f():\n    import precision"),
    ("jconv/reports", "from jconv import conv"),
    ("jconv/reports", "import jconv"),
    ("jconv/ir", "from jconv import spec"),
    ("jconv/testing", "from jconv import layout"),
    ("jconv", "# A module that is in no layer."),
    ("precision", "from jconv.planning import planner"),
    ("precision", "from jconv import testing"),
)


class LayersTest(absltest.TestCase):
    def lint(self, root):
        libraries.require("importlinter")
        program = "from importlinter.cli import lint_imports_command; lint_imports_command()"
        return subprocess.run([sys.executable, "-c", program, "--no-cache"], cwd=root, capture_output=True, text=True)

    def test_no_module_imports_from_above(self):
        done = self.lint(ROOT)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)

    def test_an_import_from_above_is_noticed_however_it_is_written(self):
        copy = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        shutil.copy(ROOT / "pyproject.toml", copy)
        for package in PACKAGES:
            shutil.copytree(ROOT / package, copy / package, ignore=shutil.ignore_patterns("__pycache__"))
        for i, (folder, text) in enumerate(FORBIDDEN):
            (copy / folder / f"planted_{i}_.py").write_text(text)
        report = self.lint(copy).stdout
        self.assertEmpty([planted for i, planted in enumerate(FORBIDDEN) if f"planted_{i}_" not in report])

    def test_the_architecture_page_lists_these_layers(self):
        (layers,) = (each["layers"] for each in PROJECT["tool"]["importlinter"]["contracts"] if "containers" in each)
        packages = [f"jconv.{name}" for name in layers if name != "testing" and ":" not in name]
        section = (ROOT / "docs/architecture.md").read_text(encoding="utf-8").split("## Layers")[1].split("\n## ")[0]
        self.assertEqual(re.findall(r"^\| `([\w.]+)` \|", section, re.MULTILINE), ["precision", *packages])


def imported():
    """The full name of all that the packages import, inside functions too. import-linter sees only a library's name."""
    for path in (path for package in PACKAGES for path in ROOT.glob(f"{package}/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


class LibrariesTest(absltest.TestCase):
    def test_nothing_private_is_imported_from_jax(self):
        self.assertEmpty([name for name in imported() if re.match(r"jax(lib)?\.(.*\.)?_(?!_)", name)])

    def test_the_dependencies_are_what_is_imported(self):
        declared = {re.match(r"[a-z]+", requirement)[0] for requirement in PROJECT["project"]["dependencies"]}
        used = {name.split(".")[0] for name in imported()} - sys.stdlib_module_names - set(PACKAGES)
        # JAX brings jaxlib. Only `Report.plot` imports matplotlib, `skip_nonfinite` Optax, `precision.keras` Keras.
        self.assertEqual(used - {"jaxlib", "keras", "matplotlib", "optax"}, declared)


if __name__ == "__main__":
    absltest.main()
