"""The flags and the output that the benchmarks of whole networks share."""

import contextlib
import importlib.util
import json
import math
import os
import pathlib
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence

from absl import flags

from benchmarks import models, network_report
from benchmarks.processes import Job, Row

MODELS = flags.DEFINE_list("models", list(models.NETWORKS), "The networks.")
SIZE = flags.DEFINE_integer("size", None, "The height and width of their input, or its length. Each has its own.")
SMALL = flags.DEFINE_bool("small", False, "Shrink the networks and their inputs, to try the benchmark out.")
WORKERS = flags.DEFINE_integer("workers", os.cpu_count(), "Processes that compile at once.", lower_bound=1)
SERIAL = flags.DEFINE_bool("serial", False, "The same as --workers=1. Sharing the card can mislead autotuners.")
PATIENCE = flags.DEFINE_float("patience", math.inf, "Seconds after which whatever is still compiling is dropped.")
CACHE = flags.DEFINE_string("cache", None, "A folder for JAX's compilation cache, which a later benchmark can reuse.")
JSON = flags.DEFINE_string("json", None, "A file that holds the rows so far, for `benchmarks.network_report`.")
flags.register_validator("models", set(models.NETWORKS).issuperset, f"choose among {', '.join(models.NETWORKS)}")

# PyTorch's twin, run eagerly in float32, compiles nothing, and shares no code with JAX's contenders.
DEFAULT_REFERENCE = "torch" if importlib.util.find_spec("torch") else "jax"


def networks(batch: int | None = None) -> dict[str, models.Network]:
    chosen = {name: models.NETWORKS[name] for name in MODELS.value}
    return {name: (n.shrunk() if SMALL.value else n).resized(batch, SIZE.value) for name, n in chosen.items()}


def jobs(networks: dict[str, models.Network], contenders: Sequence[str], command_buffers: bool = False) -> list[Job]:
    contenders = dict.fromkeys([*contenders, *["hand_cast_buffers"] * command_buffers])
    return [Job(name, contender, network) for name, network in networks.items() for contender in contenders]


def workers() -> int:
    return 1 if SERIAL.value else WORKERS.value


def deadline() -> float:
    return time.monotonic() + PATIENCE.value


@contextlib.contextmanager
def folders() -> Iterator[tuple[pathlib.Path, pathlib.Path]]:
    """One for scratch files, and one for JAX's cache."""
    with tempfile.TemporaryDirectory() as scratch:
        yield pathlib.Path(scratch), pathlib.Path(CACHE.value or pathlib.Path(scratch, "cache")).absolute()


def saver(benchmark: str) -> Callable[[list[Row]], None]:
    """Writes the rows so far to the file that `--json` names."""

    def save(rows: list[Row]) -> None:
        if JSON.value:
            pathlib.Path(JSON.value).write_text(json.dumps({benchmark: rows}, indent=1))

    save([])  # A path that cannot be written fails before the work.
    return save


def conclude(benchmark: str, rows: Sequence[Row], expected: int, profiled: Sequence[str] = ()) -> int:
    """Prints the rows, and gives the exit status: 0 if all came, and are right."""
    for row in rows:
        if "profile" in row and row["contender"] in profiled:
            print(f"{row['model']} on {row['shape']}, {row['contender']}: {row['profile']}\n")
    print(network_report.TABLES[benchmark](rows), *sorted({row["platform"] for row in rows}), sep="\n")
    return 0 if sum(row["right"] for row in rows) == expected else 1
