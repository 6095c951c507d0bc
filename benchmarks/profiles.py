"""Where the time of a training step or a forward pass goes, kernel by kernel."""

import collections
import re
from collections.abc import Callable, Mapping
from typing import Any

from benchmarks import timing

_SHOWN = 25


def measure(run: Callable[[], Any], compiled: Any = None) -> dict[str, Any]:
    """The summed time of the kernels that `run` launches and waits for, and a list of the slowest."""
    kernels = timing.kernel_time(run, [()], calls=3).kernels
    profile = summary(kernels, compiled.as_text() if compiled else "")
    return {"kernels_ms": sum(kernels.values()) / 1e3, "profile": profile}


def summary(kernels_us: Mapping[str, float], hlo: str) -> str:
    """The slowest kernels. XLA's fusions are added up by their kind and by the kind of layer that they come from."""
    # Anchored, since a kernel's line has megabytes, with many a percent sign.
    fusions = re.findall(r'^ *(?:ROOT )?%(\S+) = .* fusion\(.*op_name="(.*?)"', hlo, re.MULTILINE)
    origins = {name.replace(".", "_"): path for name, path in fusions}
    totals: collections.Counter[str] = collections.Counter()
    for name, us in kernels_us.items():
        if name in origins:
            layers = re.findall(r"/([A-Z]\w*?)_\d+", origins[name]) or ["outside the layers"]
            phase = "backward" if "transpose(" in origins[name] else "forward"
            name = f"{re.sub(r'_[0-9]+$', '', name)} ({layers[-1]}, {phase})"
        totals[name] += us
    lines = [f"{us / 1e3:8.3f} ms  {name[:100]}" for name, us in totals.most_common(_SHOWN)]
    return "\n".join([f"{totals.total() / 1e3:.2f} ms in kernels", *lines])
