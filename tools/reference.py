"""Writes docs/api.md from the docstrings: python -m tools.reference

With --pin it also rewrites the record of public names and signatures. Other programs are written against those, so
that record should only ever grow.
"""

import dataclasses
import importlib
import inspect
import os
import pathlib
import re
import tempfile
import textwrap
from collections.abc import Iterator
from typing import Any

from absl import app, flags

ROOT = pathlib.Path(__file__).parent.parent
PAGE = ROOT / "docs" / "api.md"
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
}
# These are exported for annotations and isinstance. Only `verify` builds them, so their constructors may change.
_NEVER_BUILT = ("precision.Fault", "precision.Report")
_HOOKS = ("_", "tree_", "on_")  # Python, JAX and Keras call these.

_INTRODUCTION = """\
# API reference

Generated from the docstrings by `make docs`. The examples run as tests, after
`import jax, jax.numpy as jnp, jconv, precision`. Names that are not on this page are internal, and may change.
"""
_SECTION = re.compile(r"(Args|Attributes|Returns|Raises|Example):\n(.*)", re.DOTALL)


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


def page() -> str:
    groups = {name: [entry for entry in exported(name) if callable(entry.value)] for name in PACKAGES}
    blocks = [_INTRODUCTION.strip(), "| package | names |\n| --- | --- |"]
    for package, entries in groups.items():
        links = (f"[`{e.name.rpartition('.')[2]}`](#{e.name.replace('.', '').lower()})" for e in entries)
        blocks[-1] += f"\n| `{package}` | {', '.join(links)} |"
    for package, entries in groups.items():
        blocks += [f"## {package}", *_markdown(importlib.import_module(package))]
        blocks += [block for entry in entries for block in _describe(entry)]
    blocks += ["## Results", "What `plan`, `explain`, `tune` and `verify` return. Their types are not exported."]
    blocks += [block for entry in results() for block in _describe(entry)]
    return "\n\n".join(blocks) + "\n"


def _describe(entry: Entry) -> Iterator[str]:
    yield f"### `{entry.name}`"
    if entry.signature:
        yield f"```\n{textwrap.fill(str(entry), 100, subsequent_indent='    ', break_long_words=False)}\n```"
    yield from _markdown(entry.value)
    if entry.fields and not re.search("^(Args|Attributes):", inspect.getdoc(entry.value) or "", re.MULTILINE):
        yield f"Attributes: {', '.join(f'`{field}`' for field in entry.fields)}."
    for member in entry.members:
        yield f"#### `{str(member).removeprefix(entry.name)}`"
        yield from _markdown(member.value)


def _markdown(value: Any) -> Iterator[str]:
    """A docstring in Google's style, as blocks of Markdown."""
    for paragraph in filter(None, (inspect.getdoc(value) or "").split("\n\n")):
        section = _SECTION.fullmatch(paragraph)
        title, body = (section[1], textwrap.dedent(section[2])) if section else (None, paragraph)
        if body.startswith(">>>"):
            yield f"```pycon\n{body}\n```"
        elif title in ("Args", "Attributes"):
            items = (" ".join(item.split()).partition(": ") for item in re.split(r"\n(?=\S)", body))
            rows = (f"| `{name}` | {_escape(text).replace('|', '&#124;')} |" for name, _, text in items)
            yield "\n".join([f"| {'argument' if title == 'Args' else 'attribute'} | meaning |", "| --- | --- |", *rows])
        else:
            yield f"*{title}:* {_escape(body)}" if title else _escape(body)


def _escape(text: str) -> str:
    """Outside code, the star of a shape such as (*taps, in, out) would start italics."""
    return re.sub(r"`[^`]*`|\*", lambda found: r"\*" if found[0] == "*" else found[0], text)


def main(_: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:  # Keras writes its settings there when it is imported.
        os.environ.update(KERAS_BACKEND="jax", KERAS_HOME=folder)
        PAGE.write_text(page(), encoding="utf-8")
    if flags.FLAGS.pin:
        PINNED.write_text(pinned(), encoding="utf-8")


if __name__ == "__main__":
    flags.DEFINE_bool("pin", False, "Also rewrite the record of public names and signatures.")
    app.run(main)
