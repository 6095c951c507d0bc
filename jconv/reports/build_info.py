"""What is installed, and what it can do here."""

from typing import Any

import jax
import numpy as np

from jconv import algorithms, versions
from jconv.algorithms import Device
from jconv.layout import Layout
from jconv.planning import options
from jconv.planning.candidates import Request
from jconv.planning.placement import Placement
from jconv.planning.tuning import entries
from jconv.spec import ConvSpec
from jconv.work import Work


def build_info() -> dict[str, Any]:
    """Versions, the default device and the algorithms that can run on it, as plain values for a bug report.

    The keys are "jconv", "jax", "jaxlib", "cuda" and "cudnn" (versions; the last two are None without an NVIDIA card),
    "platform", "device", "device_count", "compute_capability" (such as "9.0", or None), "algorithms" and "cache_dir".

    Examples:
      >>> "xla" in jconv.build_info()["algorithms"]
      True
    """
    device = Device.of()
    return {
        **versions.of_libraries(device.platform),
        "platform": device.platform,
        "device": device.kind,
        "device_count": jax.device_count(),
        "compute_capability": ".".join(map(str, device.compute_capability)) if device.compute_capability else None,
        "algorithms": [name for name in algorithms.NAMES if _is_usable(name, device)],
        "cache_dir": str(entries.folder(options.current())),
    }


def _is_usable(name: str, device: Device) -> bool:
    """Whether it takes an ordinary layer: a depthwise one with a small or a large filter, or a dense 1x1 one."""
    half, ones = np.dtype("float16"), (1, 1)
    for taps, groups in (3, 64), (31, 64), (1, 1):
        padding, layout = ((taps // 2, taps // 2),) * 2, Layout.channels_last(2)
        spec = ConvSpec(8, (32, 32), (taps, taps), 64, 64, groups, ones, padding, ones, False, layout, half)
        request = Request.pose(Work.of(spec, "forward"), [half], options.current(), device, Placement())
        if algorithms.load(name).why_not(request.problem) is None:
            return True
    return False
