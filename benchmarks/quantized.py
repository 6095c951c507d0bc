"""Times int8 layers beside the same layers in float16, on an NVIDIA GPU: `python -m benchmarks.quantized`.

Each is frozen, and has a bias and an activation. The int8 one is as `quantize_model` makes it: it has zero points, an
int32 bias and a scale for each output channel, and quantizes its result. That is first compared with the exact path's,
in which XLA takes the steps. Times are of all the forward pass's kernels, on a cold cache, in microseconds.
"""

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from absl import app, flags

import jconv
from benchmarks import timing
from jconv import testing
from jconv.errors import by

_WORKERS = flags.DEFINE_integer("workers", os.cpu_count(), "Processes that compile at once.", lower_bound=1)

_X_SCALE, _OUT_SCALE, _ZERO_POINT = 1 / 128, 1 / 32, -128


class Layer(NamedTuple):
    x: tuple[int, ...]
    w: tuple[int, ...]
    has_residual: bool = False
    activation: str = "relu"

    @property
    def groups(self) -> int:
        return self.x[3] // self.w[2]

    def __str__(self) -> str:
        kind = " depthwise" if self.w[2] == 1 else f" in groups of {self.w[2]}" * (self.groups > 1)
        steps = ", residual" * self.has_residual + f", {self.activation}"
        return f"{by(self.w[:2])}{kind}, ({self.x[0]}, {by(self.x[1:3])}, {self.x[3]}) → {self.w[3]}{steps}"


LAYERS = [
    Layer((128, 28, 28, 256), (3, 3, 256, 256)),
    Layer((128, 14, 14, 1024), (1, 1, 1024, 1024)),
    Layer((128, 28, 28, 256), (3, 3, 8, 256)),
    Layer((128, 28, 28, 192), (3, 3, 1, 192)),
    Layer((128, 56, 56, 64), (1, 1, 64, 256), has_residual=True),
    Layer((128, 14, 14, 256), (1, 1, 256, 1024), activation="silu"),
]


def prepare(layer: Layer) -> Callable[[], tuple[int, timing.Timing, timing.Timing]]:
    """Returns a function that counts the values that are not the exact path's, and times both forms."""
    rng, shapes = np.random.default_rng(0), [layer.x, *[(*layer.x[:3], layer.w[3])] * layer.has_residual]
    w, *arrays = (rng.integers(-128, 128, shape, np.int8) for shape in (layer.w, *shapes))
    w_scale = rng.uniform(0.5, 1, layer.w[3]) / 64 / math.sqrt(math.prod(layer.w[:3]))
    bias_steps = (rng.standard_normal(layer.w[3]) / (_X_SCALE * w_scale)).astype(np.int32)
    bias = (bias_steps * _X_SCALE * w_scale).astype(np.float32)
    keywords: dict[str, Any] = dict(padding="SAME", groups=layer.groups, activation=layer.activation)
    quantized = lambda values: None if values is None else jconv.Quantized(values, _X_SCALE, _ZERO_POINT)

    def int8(x: jax.Array, residual: jax.Array | None = None) -> jax.Array:
        after: dict[str, Any] = dict(residual=quantized(residual), out_scale=_OUT_SCALE, out_zero_point=_ZERO_POINT)
        return jconv.quantized_conv(quantized(x), jconv.Quantized(w, w_scale), bias_steps, **keywords, **after).values

    real_w, halves = (w * w_scale).astype(np.float16), [quantized(a).dequantize(np.float16) for a in arrays]
    half = lambda x, residual=None: jconv.fused_conv(x, real_w, bias, residual=residual, **keywords)
    runs = [_frozen(int8, arrays), _frozen(half, halves)]
    steps, floats = (np.asarray(f(*inputs[0])) for f, inputs in runs)
    with jconv.options(target="portable"):
        wrong = int((steps != np.asarray(jax.jit(functools.partial(int8))(*arrays))).sum())
    x, *residual = (np.asarray(array[-1:]) for array in halves)
    want = testing.fused_conv(x, w * w_scale, bias, residual=sum(residual), **keywords)
    np.testing.assert_allclose(steps[-1:], np.clip(want / _OUT_SCALE + _ZERO_POINT, -128, 127), atol=0.51)
    testing.assert_close(floats[-1:], want, 2e-3)
    return lambda: (wrong, timing.kernel_time(*runs[0]), timing.kernel_time(*runs[1]))


def _frozen(f: Callable[..., jax.Array], arrays: Sequence[Any]) -> tuple[Callable[..., jax.Array], list[Any]]:
    copies = range(timing.copies_needed(sum(array.nbytes for array in arrays)))
    return jax.jit(jconv.freeze(f, *arrays)), [[jax.device_put(np.array(a)) for a in arrays] for _ in copies]


def main(_: Sequence[str]) -> int:
    results = timing.prepare_together_then_time(prepare, LAYERS, _WORKERS.value)
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    print("| layer | int8 | float16 | speed-up | the kernels of each |", "| --- | --: | --: | --: | --- |", sep="\n")
    for layer, result in zip(LAYERS, results):
        if result:
            wrong, int8, half = result
            kernels = "; ".join(", ".join(f"{n[:24]} {us:.0f}" for n, us in t.kernels.items()) for t in (int8, half))
            verdict = f"WRONG in {wrong} values" if wrong else f"{half.us / int8.us:.2f}×"
            print(f"| {layer} | {int8.us:.0f} | {half.us:.0f} | {verdict} | {kernels} |")
    return sum(not result or result[0] > 0 for result in results)


if __name__ == "__main__":
    app.run(main)
