"""Tunes a network from an empty cache: `python -m benchmarks.tuning [--model=...] [--tuning=exhaustive]`.

It reports how long that took. Then it compiles each convolution of the training step whose choice was changed, with and
without what was tuned, and times both afresh, on other operands and by another clock than the tuner's.
"""

import concurrent.futures
import dataclasses
import functools
import tempfile
import time
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from jax.extend.core import JaxprEqn

import jconv
import precision
from benchmarks import models, timing
from jconv import compat
from jconv.ir.program import Program
from jconv.planning import candidates, planner
from jconv.primitives import spec_of
from jconv.primitives.requests import requests
from jconv.reports import sites

MODEL = flags.DEFINE_enum("model", "convnext_t", list(models.MODELS), "The network to tune.")
TUNING = flags.DEFINE_enum("tuning", "profile", ["profile", "exhaustive"], "How many candidates to measure.")
BATCH = flags.DEFINE_integer("batch", 128, "Images in a step.")
SIZE = flags.DEFINE_integer("size", 224, "Their height and width.")
SMALL = flags.DEFINE_bool("small", False, "Shrink the network, to try the benchmark out.")

NOISE = 0.03  # One program, timed twice, differs by up to this share.


def changed_convolutions(f: Callable[..., Any], args: Sequence[Any]) -> list[JaxprEqn]:
    """Those that tuning has changed, as they are compiled: fused, and without their unused gradients."""
    closed, device, count = sites.trace(f, args)
    changed = {}
    for op in Program.from_jaxpr(compat.without_dead_code(closed)).walk():
        for asked in requests(op.eqn.primitive, [value.aval for value in op.inputs], op.params, device, count):
            if planner.decide(asked).plan != candidates.guess(asked):
                changed[asked] = op.eqn
    return list(changed.values())


def lowered(eqn: JaxprEqn, tuning: str) -> Any:
    params = eqn.params | {"options": dataclasses.replace(eqn.params["options"], tuning=tuning)}
    return jax.jit(lambda *operands: eqn.primitive.bind(*operands, **params)).lower(*(v.aval for v in eqn.invars))


def times_us(eqn: JaxprEqn, programs: Sequence[Callable[..., Any]]) -> list[float]:
    """The least of three rounds, in which the programs take turns."""
    values = np.random.default_rng(1).standard_normal(65537) / 8
    avals: list[Any] = [v.aval for v in eqn.invars]
    operands = [np.resize(values.astype(aval.dtype), aval.shape) for aval in avals]
    inputs = [jax.device_put(operands) for _ in range(timing.copies_needed(sum(a.nbytes for a in operands)))]

    def time_us(program: Callable[..., Any]) -> float:
        if jax.default_backend() == "gpu":
            return timing.kernel_time(program, inputs).us
        return 1e6 * min(timeit.repeat(lambda: jax.block_until_ready(program(*inputs[0])), number=1))

    return np.min([[time_us(program) for program in programs] for _ in range(3)], axis=0).tolist()


def main(_: Sequence[str]) -> int:
    model = (models.SMALL_MODELS if SMALL.value else models.MODELS)[MODEL.value]
    images = jax.ShapeDtypeStruct((BATCH.value, SIZE.value, SIZE.value, 3), jnp.float32)
    variables = jax.eval_shape(model.init, jax.random.key(0), images)
    loss = lambda variables, images: (model.apply(variables, images, mutable=["batch_stats"])[0] ** 2).mean()
    step, say = jax.grad(precision.autocast(loss)), functools.partial(print, flush=True)

    with tempfile.TemporaryDirectory() as folder, jconv.options(tuning=TUNING.value, cache_dir=folder):
        start = time.perf_counter()
        rows = jconv.tune(step, variables, images)
        seconds, trials = time.perf_counter() - start, [trial for row in rows for trial in row.trials]
        say(f"\n{jconv.build_info()['device']}, JAX {jax.__version__}: tuned {MODEL.value} in {seconds:.0f} s.")
        say(f"{len(trials)} candidates, of which {sum(trial.failure is not None for trial in trials)} failed.\n")
        say(rows)

        eqns, slower = changed_convolutions(step, (variables, images)), 0
        say(f"Tuning changed {len(eqns)} of {len(rows)} choices.\n")
        say("| layer | op | heuristic, µs | tuned, µs | speed-up |\n| --- | --- | --: | --: | --: |")
        for eqn in eqns:
            with concurrent.futures.ThreadPoolExecutor() as pool:
                pair = [pool.submit(lowered(eqn, mode).compile) for mode in ("heuristic", "cached")]
            before, after = times_us(eqn, [future.result() for future in pair])
            op = eqn.primitive.name.removeprefix("jconv_")
            say(f"| {spec_of(eqn.params).brief} | {op} | {before:.1f} | {after:.1f} | {before / after:.2f}× |")
            slower += after > before * (1 + NOISE)
    say(f"\n{slower} of {len(eqns)} got slower by more than {NOISE:.0%}.")
    return min(slower, 1)


if __name__ == "__main__":
    app.run(main)
