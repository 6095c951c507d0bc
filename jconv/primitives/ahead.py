"""Compiles kernels on other cores, ahead of the program that holds them.

XLA compiles a program's kernels one after another, but for those that Mosaic has seen in this process.
"""

import concurrent.futures
import functools
import os
import threading
import time
from typing import Any

import jax
import loky
import numpy as np
from jax.extend import backend

# They give way to lowering and to XLA, which needs their kernels last. On Linux each thread has a niceness of its own.
_COMPILERS = concurrent.futures.ThreadPoolExecutor(min(loky.cpu_count(), 16), "jconv_compiler", lambda: os.nice(10))
_COMPILATION = "/jax/core/compile/backend_compile_duration"  # JAX reports its start as a scalar.
_LOADING_S = 5.0  # A program that takes longer is hardly coming from JAX's cache.


class _Next(threading.local):
    """This thread's next compilation, or the one that it is in."""

    def __init__(self) -> None:
        self.kernels: dict[str, Any] = {}  # Each module's card.
        self.has_ended = threading.Event()


_next = _Next()


def at_once(module: str, card: Any) -> None:
    _COMPILERS.submit(_compile, module, card)


def unless_cached(module: str, card: Any) -> None:
    """For a kernel that an earlier process lowered. Its program is in JAX's cache too, unless the model was edited."""
    _listen()
    _next.kernels[module] = card


def _compile(module: str, card: Any) -> None:
    """The result is dropped, and so is an error, which the program's own compilation will raise."""
    untuned = {"xla_gpu_autotune_level": 0, "xla_gpu_shard_autotuning": False}
    options = backend.get_compile_options(1, 1, np.array([[card.id]]), env_options_overrides=untuned)
    card.client.compile_and_load(module, [card], options)


@functools.cache
def _listen() -> None:
    jax.monitoring.register_scalar_listener(_on_start)
    jax.monitoring.register_event_duration_secs_listener(_on_end)


def _on_start(event: str, value: float | int, **kwargs: str | int) -> None:
    if event != _COMPILATION:
        return
    kernels, has_ended, due = _next.kernels, threading.Event(), time.monotonic() + _LOADING_S
    _next.kernels, _next.has_ended = {}, has_ended

    def if_still_wanted(module: str) -> None:
        if not has_ended.wait(due - time.monotonic()):
            _compile(module, kernels[module])

    for module in kernels:
        _COMPILERS.submit(if_still_wanted, module)


def _on_end(event: str, duration_secs: float, **kwargs: str | int) -> None:
    if event == _COMPILATION:
        _next.has_ended.set()
