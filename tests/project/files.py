"""The checkout's own files."""

import pathlib
import re

import sybil
from sybil.parsers import markdown

ROOT = pathlib.Path(__file__).resolve().parents[2]


def run_page(path, given=(), wanted=lambda section: True):
    """Runs a page's Python blocks in order, from the variables `given`, and returns the variables.

    `wanted` picks sections by their titles. What stands before the first always runs.
    """
    page = sybil.Sybil([markdown.PythonCodeBlockParser()]).parse(ROOT / path)
    page.namespace.update(given, __name__=__name__)
    for example in page.examples():
        titles = re.findall(r"^## (.*)", page.text[: example.start], re.MULTILINE)
        if not titles or wanted(titles[-1]):
            example.evaluate()
    return page.namespace
