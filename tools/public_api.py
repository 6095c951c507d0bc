"""Rewrites the record of public names and signatures: python -m tools.public_api

Other programs are written against those, so the record should only ever grow.
"""

import dataclasses
import importlib
import inspect
import os
import pathlib
import re
import tempfile
from typing import Any

from absl import app

ROOT = pathlib.Path(__file__).parent.parent
PINNED = ROOT / "tests" / "project" / "public_api.txt"
PACKAGES = ("jconv", "precision", "precision.keras", "jconv.testing")

# Users read these types' attributes but never name the types, so they are not exported.
RESULTS = {
    "jconv.plan(...)": "jconv.reports.plan:LayerPlan",
    "jconv.plan(...).forward": "jconv.reports.plan:PassPlan",
    "jconv.explain(...)[i]": "jconv.reports.explain:Convolution",
    "jconv.explain(...).misses[i]": "jconv.reports.explain:Miss",
    "jconv.tune(...)[i]": "jconv.reports.tune:Tuned",
    "jconv.tune(...)[i].trials[j]": "jconv.reports.tune:Trial",
    "precision.explain(...)[i]": "precision.cast.explain:Row",
    "precision.verify(...).leaves[i]": "precision.check.comparing:Leaf",
    "precision.quantize_model(...).report": "precision.quantize.report:QuantizationReport",
    "precision.quantize_model(...).report.layers[i]": "precision.quantize.report:LayerReport",
}
# These are exported for annotations and isinstance. Only `verify` builds them, so their constructors may change.
_NEVER_BUILT = ("precision.Fault", "precision.Report")
_HOOKS = ("_", "tree_", "on_")  # Python, JAX and Keras call these.


@dataclasses.dataclass(frozen=True)
class Entry:
    name: str
    value: Any
    is_called: bool = True

    @property
    def signature(self) -> str | None:
        """Without annotations, whose text varies with the versions of Python and JAX."""
        if not (self.is_called and callable(self.value)) or self._is_exception:
            return None
        kept = [
            parameter.replace(annotation=parameter.empty)
            for parameter in inspect.signature(self.value).parameters.values()
            if parameter.name not in ("self", "restored")  # LossScale takes `restored` from checkpoint libraries.
        ]
        text = re.sub(r"<class '(?:jax\.numpy\.)?(\w+)'>", r"jnp.\1", str(inspect.Signature(kept)))
        return text.replace("'", '"')

    @property
    def _is_exception(self) -> bool:
        return inspect.isclass(self.value) and issubclass(self.value, Exception)

    @property
    def fields(self) -> list[str]:
        if not inspect.isclass(self.value):
            return []
        if dataclasses.is_dataclass(self.value):
            return [field.name for field in dataclasses.fields(self.value) if not field.name.startswith("_")]
        # A named tuple may hold state of its own: only what its docstring names is public.
        names, doc = getattr(self.value, "_fields", ()), inspect.getdoc(self.value) or ""
        return [name for name in names if re.search(rf"^  {name}:", doc, re.MULTILINE)]

    @property
    def members(self) -> list["Entry"]:
        names = vars(self.value) if inspect.isclass(self.value) else ()
        public = (name for name in names if not name.startswith(_HOOKS) and name not in self.fields)
        return [Entry(f"{self.name}.{name}", getattr(self.value, name)) for name in public]

    def __str__(self) -> str:
        return self.name + (self.signature or "")


def exported(package: str) -> list[Entry]:
    module = importlib.import_module(package)
    names = {f"{package}.{name}": getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    return [Entry(name, value, name not in _NEVER_BUILT) for name, value in names.items()]


def results() -> list[Entry]:
    places = {name: place.split(":") for name, place in RESULTS.items()}
    return [Entry(name, getattr(importlib.import_module(m), cls), False) for name, (m, cls) in places.items()]


def pinned() -> str:
    """A line for each public name."""
    lines = []
    for entry in [*(entry for package in PACKAGES for entry in exported(package)), *results()]:
        lines += [str(entry), *(f"{entry.name}.{field}" for field in entry.fields), *map(str, entry.members)]
    return "\n".join(dict.fromkeys(lines)) + "\n"


def main(_: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:  # Keras writes its settings there when it is imported.
        os.environ.update(KERAS_BACKEND="jax", KERAS_HOME=folder)
        PINNED.write_text(pinned(), encoding="utf-8")


if __name__ == "__main__":
    app.run(main)
