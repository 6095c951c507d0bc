"""Times `pallas_norm` beside XLA and the floor, on an NVIDIA GPU: `python -m benchmarks.norms`.

A time is of the forward and the backward pass, taken as in `benchmarks.layers`, after the results have been compared.
The floor is that of five arrays. `--tune` first has `jconv.tune` choose among all the tilings.
"""

import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from absl import app, flags

import jconv
from benchmarks import operands, timing

_TUNE = flags.DEFINE_bool("tune", False, "Whether to tune each norm first.")
_WORKERS = flags.DEFINE_integer("workers", os.cpu_count(), "Processes that compile at once.")
_MOST_ERROR = 2e-3


class Row(NamedTuple):
    name: str
    shape: tuple[int, ...]

    def passes(self, wrap: Callable[..., Any]) -> Callable[..., Any]:
        layer, activation = LAYERS[self.name]
        apply = lambda x, scale, bias: activation(layer.apply({"params": {"scale": scale, "bias": bias}}, x))

        def both(x: jax.Array, scale: jax.Array, bias: jax.Array, dy: jax.Array) -> Any:
            y, pull_back = jax.vjp(wrap(apply), x, scale, bias)
            return y, pull_back(dy)

        return both

    def draw(self, seed: int) -> list[jax.Array]:
        vector, full = (self.shape[-1:], jnp.float32), (self.shape, jnp.float16)
        keys = jax.random.split(jax.random.key(seed, impl="rbg"), 4)
        return [jax.random.uniform(key, *like, -0.5, 1) for key, like in zip(keys, (full, vector, vector, full))]


LAYERS: dict[str, tuple[nn.Module, Callable[[jax.Array], jax.Array]]] = {
    "layer": (nn.LayerNorm(dtype=jnp.float16), lambda y: y),
    "RMS": (nn.RMSNorm(dtype=jnp.float16), lambda y: y),
    "group, SiLU": (nn.GroupNorm(32, dtype=jnp.float16), nn.silu),
}
ROWS = [
    *(Row("layer", (128, 56 // 2**i, 56 // 2**i, 96 * 2**i)) for i in range(4)),
    *(Row(name, (64, 512, 512)) for name in ("layer", "RMS")),
    *(Row("group, SiLU", (64, side, side, n)) for side, n in ((64, 128), (64, 256), (32, 256), (32, 512), (16, 512))),
]
"""ConvNeXt-T's norms, the Conformer's and the U-Net's."""


def _prepare(row: Row) -> Callable[[], list[float]]:
    inputs = row.draw(0)
    with jconv.options(algorithm="pallas_norm"):
        programs = [jax.jit(row.passes(wrap)).lower(*inputs).compile() for wrap in (lambda f: f, jconv.accelerate)]
    error = operands.worst_error(*(jax.tree.leaves(program(*inputs))[:3] for program in programs[::-1]))

    def measure() -> list[float]:
        inputs = [row.draw(seed) for seed in range(timing.copies_needed(4 * math.prod(row.shape)))]
        return [error, *(timing.kernel_time(program, inputs).us for program in programs)]

    return measure


def main(_: list[str]) -> int:
    if _TUNE.value:
        with jconv.options(algorithm="pallas_norm", tuning="exhaustive"):
            passes = [row.passes(jconv.accelerate) for row in ROWS]
            types = [jax.eval_shape(row.draw, 0) for row in ROWS]
            print(jconv.tune(lambda *arrays: [f(*each) for f, each in zip(passes, arrays)], *types))
    results, speed = timing.prepare_together_then_time(_prepare, ROWS, _WORKERS.value), timing.copy_bytes_per_us()
    print(jax.devices()[0].device_kind, "| norm | shape | floor, µs | XLA | `pallas_norm` |", sep="\n")
    print("| --- | --- | --: | --: | --: |")
    for row, (error, xla, ours) in ((row, result) for row, result in zip(ROWS, results) if result):
        cell = f"{ours:.0f}" if error < _MOST_ERROR else "WRONG"
        print(f"| {row.name} | {row.shape} | {10 * math.prod(row.shape) / speed:.0f} | {xla:.0f} | {cell} |")
    return sum(not result or result[0] >= _MOST_ERROR for result in results)


if __name__ == "__main__":
    app.run(main)
