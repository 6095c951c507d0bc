"""The cache's files: one in JSON for each problem, card and set of library versions, with a record for each plan."""

import contextlib
import dataclasses
import hashlib
import json
import os
import pathlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jconv import errors, store, versions
from jconv.algorithms import Problem
from jconv.planning.options import Options

Records = Mapping[tuple[str, str], Any]
"""By `Plan.label`."""

_unwritten: dict[pathlib.Path, Records] = {}  # What a folder refused still serves this process.


def folder(options: Options) -> pathlib.Path:
    if chosen := options.cache_dir or os.environ.get("JCONV_CACHE_DIR"):
        return pathlib.Path(os.path.expanduser(chosen))
    usual = {"darwin": "~/Library/Caches", "win32": os.environ.get("LOCALAPPDATA")}.get(sys.platform)
    return pathlib.Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or usual or "~/.cache"), "jconv")


def key(problem: Problem, release: str | None = None) -> dict[str, Any]:
    """All that a record depends on, as JSON holds it. `release` stands in for jconv's own version."""
    described = {
        "results": dict(zip(problem.work.passes, problem.out_dtypes)),
        **problem.work.description,
        "options": {name: getattr(problem, name) for name in ("half_sums", "deterministic", "interpret")},
        "device": dataclasses.asdict(problem.device),
        "versions": versions.of_libraries(problem.device.platform) | ({"jconv": release} if release else {}),
    }
    return json.loads(json.dumps(described, default=lambda v: v.item() if hasattr(v, "item") else str(v)))


@dataclasses.dataclass(frozen=True)
class Entries:
    """The files of one kind."""

    format: int
    subfolder: str
    field: str  # Under which a file holds its records.
    encode: Callable[[Records], Any]
    decode: Callable[[Problem, Any], Records]
    replaced_by: str  # What mends a damaged one.
    since: str | None = None  # The first release whose records still hold. Without it, each release has its own.

    def path(self, problem: Problem, options: Options) -> pathlib.Path:
        digest = hashlib.sha256(json.dumps(key(problem, self.since), sort_keys=True).encode()).hexdigest()
        return folder(options) / self.subfolder / f"v{self.format}-{digest[:32]}.json"

    def read(self, problem: Problem, options: Options) -> Records:
        if (path := self.path(problem, options)) in _unwritten:
            return _unwritten[path]
        try:
            entry = json.loads(path.read_bytes())
            if entry["format"] != self.format:
                raise ValueError(f"it has format {entry['format']!r}, and this jconv reads format {self.format}")
            if entry["key"] != key(problem, self.since):
                raise ValueError("it describes another problem")
            return self.decode(problem, entry[self.field])
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            why = errors.gist(error)
            store.warn_once(f"Ignoring the tuning cache's entry {path} ({why}); {self.replaced_by} will replace it.")
            return {}

    def add(self, problem: Problem, options: Options, records: Records) -> None:
        path, merged = self.path(problem, options), lambda: {**self.read(problem, options), **records}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with _sole_writer(path.parent):
                entry = {"format": self.format, "key": key(problem, self.since), self.field: self.encode(merged())}
                store.write_whole(path, f"{json.dumps(entry, indent=1)}\n".encode())
            _unwritten.pop(path, None)
        except OSError as error:
            _unwritten[path] = merged()
            store.warn_once(
                f"Cannot write the tuning cache in {path.parent} ({error.strerror}), so the results last only as long "
                "as this process; set JCONV_CACHE_DIR or options(cache_dir=) to a writable folder."
            )


def label(record: Mapping[str, Any]) -> tuple[str, str]:
    return record["algorithm"], json.dumps(record["config"], sort_keys=True)


@contextlib.contextmanager
def _sole_writer(directory: pathlib.Path) -> Iterator[None]:
    """Keeps two processes that add to one entry from dropping each other's records, where the system has such locks."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            descriptor = os.open(directory, os.O_RDONLY)
            stack.callback(os.close, descriptor)  # Closing releases the lock, and so does being killed.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
