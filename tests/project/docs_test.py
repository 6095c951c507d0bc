"""The code in the docs runs, their links lead somewhere, and the notebooks are stored with their outputs."""

import contextlib
import io
import json
import re
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import absltest, parameterized

import jconv
import precision
from jconv.algorithms import protocol
from jconv.algorithms.portable.common import Config
from tests import libraries
from tests.project.files import ROOT, run_page

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
PAGES = sorted(ROOT.glob("docs/*.md"))
ELSEWHERE = ("recipes.md", "keras.md")  # RecipesTest and tests/precision/keras_fit_test.py run these.


def read(path):
    return (ROOT / path).read_text(encoding="utf-8")


def anchors(path):
    headings = re.findall(r"^#+ (.*)", read(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


class RecipesTest(parameterized.TestCase):
    def train(self, title):
        recipe = run_page("docs/recipes.md", wanted=title.__eq__)
        self.assertLess(recipe["losses"][-1], recipe["losses"][0] / 2)
        return recipe

    def assert_a_bad_batch_changes_nothing(self, recipe):
        *before, _ = recipe["state"]
        _, (*after, scale) = recipe["step"](*recipe["state"], recipe["images"] * jnp.nan, recipe["labels"])
        self.assertEqual(scale.skipped, 1)
        jax.tree.map(np.testing.assert_array_equal, after, before)

    def test_these_are_all_the_recipes(self):
        titles = re.findall(r"^## (.*)", read("docs/recipes.md"), re.MULTILINE)
        self.assertEqual(titles, ["Flax Linen", "Flax NNX", "Equinox", "Optax"])

    @parameterized.parameters("Equinox", "Optax")
    def test_trains(self, title):
        self.assert_a_bad_batch_changes_nothing(self.train(title))

    def test_linen_trains_and_freezes(self):
        recipe = self.train("Flax Linen")
        self.assert_a_bad_batch_changes_nothing(recipe)
        with jax.default_matmul_precision("highest"):
            exact = recipe["Network"]().apply(recipe["trained"], recipe["images"], False)
        jconv.testing.assert_close(recipe["logits"], exact, rtol=5e-3)

    def test_nnx_trains(self):
        nnx = libraries.import_nnx()
        recipe = self.train("Flax NNX")
        model = recipe["model"]
        self.assertTrue(model.norm.mean[...].any())
        snapshot = lambda: jax.tree.map(np.array, nnx.state(model, (nnx.Param, nnx.BatchStat)))
        before = snapshot()
        recipe["step"](model, recipe["optimizer"], recipe["scale"], recipe["images"] * jnp.nan, recipe["labels"])
        jax.tree.map(np.testing.assert_array_equal, snapshot(), before)


def taken_for_granted():
    """What the last lines of the first page promise to the others, but with a model that compiles sooner."""

    def loss(params, batch):
        return jnp.mean((jconv.conv(batch, params["w"], groups=8) @ params["head"]["kernel"]) ** 2)

    params = {"w": np.full((3, 1, 8), 0.25, np.float32), "head": {"kernel": np.eye(8, 2, dtype=np.float32)}}
    model = dict(loss=loss, fast_loss=precision.autocast(loss), params=params, batch=np.ones((8, 4, 8), np.float32))
    return dict(jax=jax, jnp=jnp, np=np, optax=optax, jconv=jconv, precision=precision, **model)


class PagesTest(parameterized.TestCase):
    def setUp(self):
        folder = self.enter_context(tempfile.TemporaryDirectory())
        self.enter_context(contextlib.chdir(folder))
        self.enter_context(jconv.options(cache_dir=folder))
        self.printed = self.enter_context(contextlib.redirect_stdout(io.StringIO()))

    def run_page(self, name, wanted=lambda _: True):
        return run_page(f"docs/{name}.md", taken_for_granted(), wanted)

    def test_every_page_with_code_has_a_test(self):
        names = [path.stem for path in PAGES if "```python" in read(path) and path.name not in ELSEWHERE]
        self.assertEmpty([name for name in names if not hasattr(self, f"test_{name.replace('-', '_')}")])

    @pytest.mark.every_jax
    def test_readme(self):
        page = run_page("README.md")
        self.assertStartsWith(self.printed.getvalue(), "OK")
        jconv.testing.assert_close(page["value"], page["loss"](page["params"], page["x"]), rtol=2e-3)

    def test_index(self):
        page = run_page("docs/index.md")
        (fused,) = (layer for layer in page["layers"] if layer.algorithm == "pallas_rows")
        self.assertEqual(fused.fused[-3:], ("silu", "conv", "bias"))
        self.assertIn("Step 100: headroom", self.printed.getvalue())
        self.assertGreater(page["accuracy"], 0.85)

    def test_precision(self):
        page = self.run_page("precision")
        self.assertRegex(self.printed.getvalue(), r"(?s)^OK.*exp .* float32 +float32 +deny list")
        jconv.testing.assert_close(page["value"], 0.75**2, rtol=2e-3)

    def test_verify(self):
        page = self.run_page("verify")
        self.assertEqual([(fault.kind, fault.layer) for fault in page["report"].faults], [("overflow", "params/head")])
        self.assertEqual(page["fast_loss"](page["params"], page["x"]), 4 * 300 * 100)

    def test_loss_scaling(self):
        page = self.run_page("loss-scaling")
        self.assertLess(page["loss"](page["params"], page["batch"]), 0.75**2)

    def test_fusion(self):
        page = self.run_page("fusion")
        self.assertIn("there are steps after the activation", self.printed.getvalue())
        jconv.testing.assert_close(page["y"], page["block"](page["params"], page["x"]), rtol=2e-3)

    def test_quantization(self):
        page = self.run_page("quantization")
        self.assertRegex(self.printed.getvalue(), r"(?s)^1 of 3 layers are in int8.*body +int8")
        jconv.testing.assert_close(page["y"], page["network"](page["weights"], page["x"]), rtol=2e-2)

    def test_algorithms(self):
        self.run_page("algorithms")
        self.assertIn("pallas_rows", self.printed.getvalue())

    def test_portable(self):
        self.assertEqual(self.run_page("portable")["y"].max(), 7 * 7)

    def test_devices(self):
        jconv.testing.assert_close(self.run_page("devices")["grads"]["w"][:, 0, :2], np.full((3, 2), 0.75), rtol=2e-3)

    @pytest.mark.every_jax
    def test_shipping(self):
        page = self.run_page("shipping", "ONNX".__ne__)
        jconv.testing.assert_close(page["y"], page["network"](page["x"]), rtol=2e-3)

    @pytest.mark.every_jax
    def test_shipping_to_onnx(self):
        libraries.require("jax2onnx")
        page = self.run_page("shipping", "ONNX".__eq__)
        jconv.testing.assert_close(page["y"], page["network"](page["x"]), rtol=2e-3)

    def test_variants(self):
        y = jax.jit(lambda: run_page("docs/variants.md")["y"])()  # Op by op, it would compile hundreds of programs.
        np.testing.assert_array_equal(y, np.full((2, 6, 6, 16), 36))

    def test_porting(self):
        self.assertEqual(run_page("docs/porting.md")["y"].shape, (2, 8, 8, 16))

    def test_architecture(self):
        page = run_page("docs/architecture.md", vars(protocol) | {"Config": Config})
        self.assertTrue(page["TRAITS"].opaque)


class FilesTest(absltest.TestCase):
    def test_links_lead_somewhere(self):
        broken = []
        for page in *ROOT.glob("*.md"), *PAGES, *NOTEBOOKS:
            for file, anchor in re.findall(r"\]\(([\w./-]*\.\w+)?(?:#([\w-]+))?\)", read(page)):
                target = page.parent / file if file else page
                if not target.exists() or (anchor and anchor not in anchors(target)):
                    broken.append(f"{page.name}: {file}#{anchor}")
        self.assertEmpty(broken)

    def test_readme_lists_every_page_and_notebook(self):
        paths = [path.relative_to(ROOT).as_posix() for path in PAGES + NOTEBOOKS]
        self.assertEmpty([path for path in paths if f"]({path})" not in read("README.md")])

    def test_notebooks_hold_pictures_from_one_clean_run(self):
        self.assertNotEmpty(NOTEBOOKS)
        for path in NOTEBOOKS:
            cells = [cell for cell in json.loads(read(path))["cells"] if cell["cell_type"] == "code"]
            self.assertEqual([cell["execution_count"] for cell in cells], list(range(1, len(cells) + 1)), path.name)
            outputs = [output for cell in cells for output in cell["outputs"]]
            text = [output["text"] for output in outputs if output.get("name") == "stdout"]
            shown = [output["data"] for output in outputs if "data" in output]
            self.assertLen(outputs, len(text) + len(shown), path.name)  # Any other is an error or a warning.
            self.assertTrue(any(kind.startswith("image/") for data in shown for kind in data), path.name)
            text += [data.get(kind) for data in shown for kind in ("text/plain", "text/html")]
            self.assertNotRegex(str(text), r"/(tmp|home|root|Users|work)/", path.name)

    def test_every_test_file_is_a_program(self):
        ending = 'if __name__ == "__main__":\n    absltest.main()\n'
        self.assertEmpty([path.name for path in ROOT.glob("tests/**/*_test.py") if not read(path).endswith(ending)])


if __name__ == "__main__":
    absltest.main()
