"""The time that one call of a compiled function takes."""

import collections
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

from jconv import errors, store

Clock = Callable[[Callable[[int], Any], int, int], float]
"""Takes `run(i)`, how many times to call it, and how many results to keep alive. Gives microseconds per call."""

_LAUNCH_US = 1.0  # About the gap between two kernels of one program, which their own times leave out.


def for_platform(platform: str) -> Clock:
    """Dispatch from Python takes longer than many a GPU kernel, so there the card's own timestamps are read."""
    if platform != "cuda":
        return _wall_time
    try:
        _kernel_time(lambda _: None, 1, 1)
    except (ImportError, RuntimeError) as error:
        store.warn_once(
            "Tuning by the wall clock, which is too coarse for small layers, so the times are not stored. "
            f"CUPTI failed, perhaps because a profiler is running ({errors.gist(error)})."
        )
        return rough_time
    return _kernel_time


def rough_time(run: Callable[[int], Any], calls: int, kept: int) -> float:
    """The host's clock where the card's was wanted. Such times are not stored."""
    return _wall_time(run, calls, kept)


def _wall_time(run: Callable[[int], Any], calls: int, kept: int) -> float:
    def once(i: int) -> float:
        start = time.perf_counter()
        jax.block_until_ready(run(i))
        return time.perf_counter() - start

    return 1e6 * statistics.median(map(once, range(calls)))


def _kernel_time(run: Callable[[int], Any], calls: int, kept: int) -> float:
    return sum(us + _LAUNCH_US for _, us in launches(run, calls, kept)) / calls


def launches(run: Callable[[int], Any], calls: int, kept: int) -> list[tuple[str, float]]:
    """The name and microseconds of every kernel that runs on the card meanwhile. The arguments are a `Clock`'s."""
    from jax.experimental.mosaic.gpu import profiler

    # Detaching CUPTI is not safe while another thread uses the card.
    _, kernels = profiler.Cupti(finalize=False).measure(_Calls(run, calls, kept), aggregate=False)()
    return [(name, 1e3 * ms) for name, ms in kernels or ()]


class _Calls:
    """Passes for a jitted function, which the profiler runs as it is."""

    def __init__(self, run: Callable[[int], Any], calls: int, kept: int) -> None:
        self.run, self.calls, self.kept = run, calls, kept

    def __call__(self) -> None:
        # A result that was dropped at once would be overwritten by the next without ever leaving the cache.
        collections.deque((jax.block_until_ready(self.run(i)) for i in range(self.calls)), maxlen=self.kept - 1)

    trace = lower = __call__
