"""Times `banded` beside `fft` on large depthwise filters, on a GPU or a CPU.

    python -m benchmarks.large_filters

A time is forward + both gradients, after the two algorithms' results have been compared. On a GPU it is that of all
kernels, on a cold cache. A CPU takes a part of each layer, in float32, and the least CPU time of rounds in which the
two take turns.
"""

import dataclasses
import functools
import os
import time
from collections.abc import Callable
from typing import Any

import jax
from absl import app

import jconv
from benchmarks import catalog, timing
from benchmarks.catalog import Layer
from benchmarks.operands import random_inputs, structs, worst_error

_ALGORITHMS = ("banded", "fft")
_ROUNDS = 5


def compiled(layer: Layer, algorithm: str | None) -> list[Any]:
    conv = functools.partial(jconv.conv, **layer.keywords, algorithm=algorithm)
    passes = (lambda x, w, dy: conv(x, w)), (lambda x, w, dy: jax.vjp(conv, x, w)[1](dy))
    return [jax.jit(f).lower(*structs(layer)).compile() for f in passes]


def _cpu_us(f: Callable[..., Any], arrays: Any) -> float:
    start = time.process_time()
    jax.block_until_ready(f(*arrays))
    return 1e6 * (time.process_time() - start)


def _prepare(layer: Layer) -> Callable[[], str]:
    draw, programs = random_inputs(layer), [compiled(layer, name) for name in _ALGORITHMS]
    (arrays,) = draw(1)
    if (error := worst_error(*([f(*arrays) for f in passes] for passes in programs))) > 2e-3:
        raise AssertionError(f"the algorithms differ by {error:.2g} on {layer}")

    def measure() -> str:
        if jax.default_backend() == "gpu":
            inputs = draw()
            ours, fft = (sum(timing.kernel_time(f, inputs).us for f in passes) for passes in programs)
        else:
            rounds = [[sum(_cpu_us(f, arrays) for f in passes) for passes in programs] for _ in range(_ROUNDS)]
            ours, fft = map(min, zip(*rounds))
        return f"| {layer} | {ours:.0f} | {fft:.0f} | {fft / ours:.2f}× |"

    return measure


def _for_a_cpu(layer: Layer) -> Layer:
    batch, *size, channels = layer.x
    return dataclasses.replace(layer, x=(min(batch, 8), *size, channels // 8), dtype="float32")


def main(argv: list[str]) -> None:
    print("| layer | `banded`, µs | `fft`, µs | speed-up |\n| --- | --: | --: | --: |")
    if jax.default_backend() == "gpu":
        print(*timing.prepare_together_then_time(_prepare, catalog.LARGE, os.cpu_count() or 1), sep="\n")
    else:
        for layer in dict.fromkeys(map(_for_a_cpu, catalog.LARGE)):
            print(_prepare(layer)(), flush=True)


if __name__ == "__main__":
    app.run(main)
