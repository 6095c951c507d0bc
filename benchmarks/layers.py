"""Times depthwise layers beside XLA, PyTorch and the floor, on an NVIDIA GPU.

    python -m benchmarks.layers --docs

A layer's time is that of every kernel of its forward pass and of its `jax.vjp`, on a cold cache. Results are compared
with XLA's before they are timed. jconv is also timed with its kernels switched off, as it runs on a T4.
With `--docs` the tables and the plot of `docs/performance.md` are rewritten. With `--plain_loads` every layer
that `pallas_rows` takes runs on it with plain loads, as a card without the copy engine would run it.
"""

import contextlib
import functools
import json
import os
import pathlib
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
from absl import app, flags
from jax import lax

import jconv
from benchmarks import catalog, report, timing
from benchmarks.catalog import Layer
from benchmarks.operands import random_inputs, structs, worst_error
from jconv.algorithms.mosaic import launch

_SUITES = flags.DEFINE_list("suites", list(catalog.SUITES), "Which lists of layers to time.")
_GROUPS = flags.DEFINE_list("groups", [], "Only these groups, such as 7x7.")
_PEERS = flags.DEFINE_list("torch_suites", ["main"], "The suites on which PyTorch is timed too.")
_WORKERS = flags.DEFINE_integer("workers", os.cpu_count(), "Processes that compile at once.")
_DOCS = flags.DEFINE_bool("docs", False, "Write the figures into docs/performance.md.")
_PLAIN = flags.DEFINE_bool("plain_loads", False, "Time pallas_rows with plain loads, on the layers that it takes.")
_OUT = flags.DEFINE_string("out", None, "A JSON file for the measurements.")

# Both sides round their results, XLA's float32 products may be TF32, and cuDNN may sum a long filter in half.
_RTOL = {"float32": 2e-3, "float16": 4e-3, "bfloat16": 2e-2}


def ours(layer: Layer, x: jax.Array, w: jax.Array) -> jax.Array:
    return jconv.conv(x, w, **layer.keywords)


def xla(layer: Layer, x: jax.Array, w: jax.Array) -> jax.Array:
    stride, dilation = ((n,) * len(layer.taps) for n in (layer.stride, layer.dilation))
    return lax.conv_general_dilated(x, w, stride, layer.padding, None, dilation, layer.layout, layer.x[-1])


def _compile(layer: Layer, conv: Callable[..., jax.Array]) -> tuple[Any, Any]:
    conv = functools.partial(conv, layer)
    forward = jax.jit(lambda x, w, dy: conv(x, w))
    backward = jax.jit(lambda x, w, dy: jax.vjp(conv, x, w)[1](dy))
    return forward.lower(*structs(layer)).compile(), backward.lower(*structs(layer)).compile()


def _algorithms(layer: Layer) -> list[str]:
    plan = jconv.plan(*structs(layer)[:2], **layer.keywords)
    return [plan.forward.algorithm, plan.input_grad.algorithm, plan.filter_grad.algorithm]


def _torch_us(layer: Layer, channels_last: bool, timed: bool = True) -> list[float]:
    import torch

    torch.backends.cudnn.benchmark = True
    memory = torch.channels_last if channels_last else torch.contiguous_format
    draw = lambda shape: torch.randn(shape, device="cuda", dtype=getattr(torch, layer.dtype)).to(memory_format=memory)
    copies = timing.copies_needed(layer.bytes_per_pass // 2) if timed else 1
    inputs = [tuple(map(draw, layer.shapes(True))) for _ in range(copies)]
    how = ([layer.stride] * 2, [low for low, _ in layer.padding], [layer.dilation] * 2, False, [0, 0], layer.x[-1])
    passes = [
        lambda x, w, dy: torch.ops.aten.convolution(x, w, None, *how),
        lambda x, w, dy: torch.ops.aten.convolution_backward(dy, x, w, None, *how, [True, True, False]),
    ]
    finished = lambda f, *args: (f(*args), torch.cuda.synchronize())
    measure = lambda f: timing.kernel_time(functools.partial(finished, f), inputs).us
    times = [measure(f) if timed else finished(f, *inputs[0]) and 0.0 for f in passes]
    del inputs[:]
    torch.cuda.empty_cache()
    return times


@contextlib.contextmanager
def _plain_loads() -> Iterator[None]:
    with mock.patch.object(launch, "has_fast_copies", return_value=False), jconv.options(algorithm="pallas_rows"):
        yield


def _takes_plain_loads(layer: Layer) -> bool:
    try:
        with _plain_loads():
            jconv.plan(*structs(layer)[:2], **layer.keywords, platform="cuda")
    except jconv.UnsupportedError:
        return False
    return True


def _prepare(job: tuple[str, Layer, bool, bool]) -> Callable[[], dict[str, Any]]:
    suite, layer, with_torch, plain = job
    draw = random_inputs(layer)
    start = time.perf_counter()
    with _plain_loads() if plain else contextlib.nullcontext():
        programs = {"jconv": _compile(layer, ours)}
        compile_s = time.perf_counter() - start
        algorithms = {"jconv": _algorithms(layer)}
    programs["xla"] = _compile(layer, xla)
    with mock.patch.object(launch, "why_no_kernels", return_value="switched off, as on a T4"):
        programs["portable"], algorithms["portable"] = _compile(layer, ours), _algorithms(layer)
    arrays = draw(1)[0]
    results = {name: [f(*arrays) for f in passes] for name, passes in programs.items()}
    errors = {name: worst_error(results[name], results["xla"]) for name in algorithms}
    for channels_last in (True, False) if with_torch else ():
        _torch_us(layer, channels_last, timed=False)

    def measure() -> dict[str, Any]:
        inputs = draw()
        times = {name: [timing.kernel_time(f, inputs) for f in passes] for name, passes in programs.items()}
        us = {name: [t.us for t in passes] for name, passes in times.items()}
        if with_torch:
            us["torch"] = min((_torch_us(layer, channels_last) for channels_last in (True, False)), key=sum)
        return {
            "suite": suite,
            "group": layer.group,
            "layer": str(layer),
            "us": us,
            "kernels": [t.kernels for t in times["jconv"]],
            "algorithms": algorithms,
            "bytes_per_pass": layer.bytes_per_pass,
            "multiply_adds_per_pass": layer.multiply_adds_per_pass,
            "scratch_bytes": max(f.memory_analysis().temp_size_in_bytes for f in programs["jconv"]),
            "compile_s": compile_s,
            "errors": errors,
            "wrong": [name for name, error in errors.items() if error > _RTOL[layer.dtype]],
        }

    return measure


def main(argv: list[str]) -> int:
    if _DOCS.value and _GROUPS.value:
        raise app.UsageError("--docs needs every group; give these to --out, and merge them with benchmarks.report")
    if _DOCS.value and _PLAIN.value:
        raise app.UsageError("--docs is for the default kernels; give --plain_loads an --out")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Planning opens the card before the workers do.
    jobs = [
        (suite, layer, suite in _PEERS.value, _PLAIN.value)
        for suite in _SUITES.value
        for layer in catalog.SUITES[suite]
        if not _GROUPS.value or layer.group in _GROUPS.value
        if not _PLAIN.value or _takes_plain_loads(layer)
    ]
    rows = timing.prepare_together_then_time(_prepare, jobs, _WORKERS.value)
    run = {
        "card": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "copy_bytes_per_us": timing.copy_bytes_per_us(),
        "rows": [row for row in rows if row],
    }
    if _OUT.value:
        pathlib.Path(_OUT.value).write_text(json.dumps(run, indent=1))
    if _DOCS.value:
        report.write_docs(run)
    print(report.tables(run))
    return sum(row is None or bool(row["wrong"]) for row in rows)


if __name__ == "__main__":
    app.run(main)
