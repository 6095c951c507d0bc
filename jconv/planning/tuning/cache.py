"""The measurements that tuning leaves on disk: one JSON file for each problem, card and set of library versions.

A file is replaced in one step, so readers need no lock, and a writer that is killed damages nothing. A file holds only
times. What runs is always a candidate that an algorithm offers now, so no file can cause a wrong result.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import math
import os
import pathlib
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from absl import logging

from jconv import versions
from jconv.algorithms import Problem
from jconv.planning.fused import FusedProblem
from jconv.planning.options import Options

FORMAT = 1

Timings = Mapping[tuple[str, str], float | str]
"""By `Candidate.label`: its time in microseconds, or how it failed."""

_unwritten: dict[pathlib.Path, Timings] = {}  # What a folder refused still serves this process.
_agreed: dict[str, Timings] = {}  # Each process of a distributed run has a disk of its own, so they use only these.


def folder(options: Options) -> pathlib.Path:
    if chosen := options.cache_dir or os.environ.get("JCONV_CACHE_DIR"):
        return pathlib.Path(os.path.expanduser(chosen))
    usual = {"darwin": "~/Library/Caches", "win32": os.environ.get("LOCALAPPDATA")}.get(sys.platform)
    return pathlib.Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or usual or "~/.cache"), "jconv")


def key(problems: Sequence[Problem]) -> dict[str, Any]:
    """All that a time depends on, as JSON holds it."""
    first = problems[0]
    spec = {field.name: getattr(first.spec, field.name) for field in dataclasses.fields(first.spec)}
    spec.update(layout=dataclasses.asdict(first.spec.layout), precision=first.spec.precision.name)
    described = {
        "results": {problem.pass_name: problem.out_dtype for problem in problems},
        "convolution": spec,
        "options": {name: getattr(first, name) for name in ("half_sums", "deterministic", "interpret")},
        "device": dataclasses.asdict(first.device),
        "versions": versions.of_libraries(first.device.platform),
    }
    if isinstance(first, FusedProblem):
        described["fusion"] = dataclasses.asdict(first.fusion)
    return json.loads(json.dumps(described, default=lambda v: v.item() if hasattr(v, "item") else str(v)))


def lookup(problems: Sequence[Problem], options: Options) -> Timings:
    """The measurements that this process may choose by."""
    if options.tuning == "heuristic" or problems[0].spec.is_symbolic:
        return {}
    if jax.process_count() > 1:
        return _agreed.get(_file_name(key(problems)), {})
    return read(problems, options)


def agree(problems: Sequence[Problem], timings: Timings) -> None:
    """Records what every process of a distributed run was sent."""
    _agreed[_file_name(key(problems))] = timings


def read(problems: Sequence[Problem], options: Options) -> Timings:
    wanted = key(problems)
    path = folder(options) / _file_name(wanted)
    if path in _unwritten:
        return _unwritten[path]
    try:
        entry = json.loads(path.read_bytes())
        if entry["format"] != FORMAT:
            raise ValueError(f"it has format {entry['format']!r}, and this jconv reads format {FORMAT}")
        if entry["key"] != wanted:
            raise ValueError("it describes another problem")
        return decode(entry["timings"])
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        _warn_once(f"Ignoring the tuning cache's entry {path} ({error!r}); jconv.tune will replace it.")
        return {}


def write(problems: Sequence[Problem], options: Options, timings: Timings) -> None:
    """Adds to the problem's entry."""
    described = key(problems)
    path = folder(options) / _file_name(described)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _sole_writer(path.parent), draft.open("x", encoding="utf-8") as file:
            entry = {"format": FORMAT, "key": described, "timings": encode({**read(problems, options), **timings})}
            file.write(json.dumps(entry, indent=1) + "\n")
            file.flush()
            os.fsync(file.fileno())
            file.close()
            os.replace(draft, path)
        _unwritten.pop(path, None)
    except OSError as error:
        _unwritten[path] = {**read(problems, options), **timings}
        _warn_once(
            f"Cannot write the tuning cache in {path.parent} ({error.strerror}), so the results last only as long as "
            "this process; set JCONV_CACHE_DIR or options(cache_dir=) to a writable folder."
        )
        with contextlib.suppress(OSError):
            draft.unlink()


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


@functools.cache
def _warn_once(message: str) -> None:
    logging.warning("%s", message)
