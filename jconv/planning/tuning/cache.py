"""The measurements that tuning leaves on disk: one JSON file for each problem, card and set of library versions.

A file holds only times. What runs is always a plan that is on offer now, so no file can cause a wrong result.
"""

import contextlib
import dataclasses
import hashlib
import json
import math
import os
import pathlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from jconv import algorithms, errors, store, versions
from jconv.algorithms import Problem
from jconv.planning.options import Options
from jconv.planning.plans import Plan

FORMAT = 1

Timings = Mapping[tuple[str, str], float | str]
"""By `Plan.label`: its time in microseconds, or how it failed."""

_unwritten: dict[pathlib.Path, Timings] = {}  # What a folder refused still serves this process.
_agreed: dict[str, Timings] = {}  # Each process of a distributed run has a disk of its own, so they use only these.


def folder(options: Options) -> pathlib.Path:
    if chosen := options.cache_dir or os.environ.get("JCONV_CACHE_DIR"):
        return pathlib.Path(os.path.expanduser(chosen))
    usual = {"darwin": "~/Library/Caches", "win32": os.environ.get("LOCALAPPDATA")}.get(sys.platform)
    return pathlib.Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or usual or "~/.cache"), "jconv")


def key(problem: Problem) -> dict[str, Any]:
    """All that a time depends on, as JSON holds it."""
    work = dataclasses.asdict(problem.work)
    described = {
        "results": dict(zip(problem.work.passes, problem.out_dtypes)),
        "convolution": work.pop("spec") | {"precision": problem.spec.precision.name},
        "options": {name: getattr(problem, name) for name in ("half_sums", "deterministic", "interpret")},
        "device": dataclasses.asdict(problem.device),
        "versions": versions.of_libraries(problem.device.platform),
    } | ({"fusion": work} if problem.work.is_fused else {})
    return json.loads(json.dumps(described, default=lambda v: v.item() if hasattr(v, "item") else str(v)))


def lookup(problem: Problem, options: Options) -> Timings:
    """The measurements that this process may choose by."""
    if options.tuning == "heuristic" or problem.spec.is_symbolic:
        return {}
    if jax.process_count() > 1:
        return _agreed.get(_file_name(key(problem)), {})
    return read(problem, options)


def agree(problem: Problem, timings: Timings) -> None:
    """Records what every process of a distributed run was sent."""
    _agreed[_file_name(key(problem))] = timings


def read(problem: Problem, options: Options) -> Timings:
    wanted = key(problem)
    path = folder(options) / _file_name(wanted)
    if path in _unwritten:
        return _unwritten[path]
    try:
        entry = json.loads(path.read_bytes())
        if entry["format"] != FORMAT:
            raise ValueError(f"it has format {entry['format']!r}, and this jconv reads format {FORMAT}")
        if entry["key"] != wanted:
            raise ValueError("it describes another problem")
        return _with_defaults_spelled_out(problem, decode(entry["timings"]))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        store.warn_once(f"Ignoring the tuning cache's entry {path} ({errors.gist(error)}); jconv.tune will replace it.")
        return {}


def _with_defaults_spelled_out(problem: Problem, timings: Timings) -> Timings:
    """For both gradients, jconv 0.1.0 wrote a null config for a kernel's first."""
    found = dict(timings)
    for name in algorithms.NAMES if len(problem.out_dtypes) > 1 else ():
        algorithm = algorithms.load(name)
        if (name, "null") in found and algorithm.TRAITS.fuses and algorithm.why_not(problem) is None:
            found[Plan.whole(problem, name, algorithm.configs(problem)[0]).label] = found.pop((name, "null"))
    return found


def write(problem: Problem, options: Options, timings: Timings) -> None:
    """Adds to the problem's entry."""
    described = key(problem)
    path = folder(options) / _file_name(described)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _sole_writer(path.parent):
            entry = {"format": FORMAT, "key": described, "timings": encode({**read(problem, options), **timings})}
            store.write_whole(path, f"{json.dumps(entry, indent=1)}\n".encode())
        _unwritten.pop(path, None)
    except OSError as error:
        _unwritten[path] = {**read(problem, options), **timings}
        store.warn_once(
            f"Cannot write the tuning cache in {path.parent} ({error.strerror}), so the results last only as long as "
            "this process; set JCONV_CACHE_DIR or options(cache_dir=) to a writable folder."
        )


@contextlib.contextmanager
def _sole_writer(directory: pathlib.Path) -> Iterator[None]:
    """Keeps two processes that add to one entry from dropping each other's times, where the system has such locks."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            descriptor = os.open(directory, os.O_RDONLY)
            stack.callback(os.close, descriptor)  # Closing releases the lock, and so does being killed.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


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
        timings[record["algorithm"], json.dumps(record["config"], sort_keys=True)] = result
    return timings


def _file_name(described: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()
    return f"v{FORMAT}-{digest[:32]}.json"
