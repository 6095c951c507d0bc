"""What came of checking kernels on a card that they were never tried on. `checker` does the checking."""

import json
import pathlib
from collections.abc import Mapping
from typing import Any

import jax

from jconv.algorithms import Problem
from jconv.algorithms.mosaic.arch import is_untried
from jconv.planning.options import Options
from jconv.planning.tuning import entries

FORMAT = 1

Checks = Mapping[tuple[str, str], str | None]
"""By `Plan.label`: how it failed, or None if it agreed with `xla`."""

_unshared: dict[pathlib.Path, Checks] = {}  # What only this process goes by.


def applies(problem: Problem) -> bool:
    """Whether its kernels are checked before they are used. They cannot be on a card that is absent."""
    return is_untried(problem.device) and problem.device.kind is not None and not problem.interpret


def lookup(problem: Problem, options: Options) -> Checks:
    if not applies(problem):
        return {}
    stored = _ENTRIES.read(problem, options) if _uses_disk(options) else {}
    return {**_unshared.get(_ENTRIES.path(problem, options), {}), **stored}


def record(problem: Problem, options: Options, checks: Checks, *, are_lasting: bool) -> None:
    if are_lasting and _uses_disk(options):
        _ENTRIES.add(problem, options, checks)
    # Whatever becomes of the file, this process checks a kernel once.
    path = _ENTRIES.path(problem, options)
    _unshared[path] = {**_unshared.get(path, {}), **checks}


def _uses_disk(options: Options) -> bool:
    """The processes of a distributed run must choose alike, and their disks may differ."""
    return options.tuning != "heuristic" and jax.process_count() == 1


def _encode(checks: Checks) -> list[dict[str, Any]]:
    return [{"algorithm": name, "config": json.loads(config), "failure": why} for (name, config), why in checks.items()]


def _decode(_: Problem, records: Any) -> Checks:
    checks = {entries.label(record): record["failure"] for record in records}
    if not all(why is None or (isinstance(why, str) and why) for why in checks.values()):
        raise ValueError("a failure is neither a sentence nor null")
    return checks


_ENTRIES = entries.Entries(FORMAT, "checks", "checks", _encode, _decode, replaced_by="the kernel's next use")
