"""The measurements that tuning leaves on disk.

A file holds only times. What runs is always a plan that is on offer now, so no file can cause a wrong result.
"""

import json
import math
import pathlib
from collections.abc import Mapping
from typing import Any

import jax

from jconv import algorithms
from jconv.algorithms import Problem
from jconv.planning.options import Options
from jconv.planning.plans import Plan
from jconv.planning.tuning import entries

FORMAT = 1

Timings = Mapping[tuple[str, str], float | str]
"""By `Plan.label`: its time in microseconds, or how it failed."""

_agreed: dict[str, Timings] = {}  # Each process of a distributed run has a disk of its own, so they use only these.
_rough: dict[pathlib.Path, Timings] = {}  # Taken on a card by the host's clock. They never mix with the card's own.


def lookup(problem: Problem, options: Options) -> Timings:
    """The measurements that this process may choose by."""
    if options.tuning == "heuristic" or problem.spec.is_symbolic:
        return {}
    if jax.process_count() > 1:
        return _agreed.get(json.dumps(entries.key(problem)), {})
    return read(problem, options)


def agree(problem: Problem, timings: Timings) -> None:
    """Records what every process of a distributed run was sent."""
    _agreed[json.dumps(entries.key(problem))] = timings


def read(problem: Problem, options: Options) -> Timings:
    rough = _rough and _rough.get(_ENTRIES.path(problem, options))
    return rough or _ENTRIES.read(problem, options)


def write(problem: Problem, options: Options, timings: Timings, *, are_rough: bool = False) -> None:
    """Adds to the problem's entry. Rough times serve only this process, and only if the card's own are incomplete."""
    path = _ENTRIES.path(problem, options)
    earlier = _rough.pop(path, {})
    if not are_rough:
        _ENTRIES.add(problem, options, timings)
    elif not {*earlier, *timings} <= _ENTRIES.read(problem, options).keys():
        _rough[path] = {**earlier, **timings}


def encode(timings: Timings) -> list[dict[str, Any]]:
    """Fastest first."""
    records = [
        {"algorithm": name, "config": json.loads(config), "failure" if isinstance(result, str) else "time_us": result}
        for (name, config), result in timings.items()
    ]
    return sorted(records, key=lambda record: record.get("time_us", math.inf))


def decode(records: Any) -> Timings:
    timings = {}
    for record in records:
        result = str(record["failure"]) if "failure" in record else float(record["time_us"])
        if isinstance(result, float) and not 0 < result < math.inf:
            raise ValueError(f"{result} is not a time")
        timings[entries.label(record)] = result
    return timings


def _decode_with_defaults(problem: Problem, records: Any) -> Timings:
    """For both gradients, jconv 0.1.0 wrote a null config for a kernel's first."""
    found = dict(decode(records))
    for name in algorithms.NAMES if len(problem.out_dtypes) > 1 else ():
        algorithm = algorithms.load(name)
        if (name, "null") in found and algorithm.TRAITS.fuses and algorithm.why_not(problem) is None:
            found[Plan.whole(problem, name, algorithm.configs(problem)[0]).label] = found.pop((name, "null"))
    return found


_ENTRIES = entries.Entries(
    FORMAT, "", "timings", encode, _decode_with_defaults, replaced_by="jconv.tune", since="0.1.0"
)
