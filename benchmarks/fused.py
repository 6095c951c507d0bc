"""Times `fused_conv` beside the bare layer and beside the same steps left to XLA, on an NVIDIA GPU.

    python -m benchmarks.fused

Times are forward plus backward, taken as in `benchmarks.layers`. Results are compared with the unfused steps first.
"""

import functools
import os
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from absl import app, flags

import jconv
from benchmarks import catalog, timing
from benchmarks.catalog import Layer
from benchmarks.operands import random_inputs, structs, worst_error
from jconv import activations

_GROUPS = flags.DEFINE_list("groups", ["3x3", "7x7", "causal 4"], "Which groups of layers to time.")

_INPUT_STEPS = ("input_scale", "input_bias", "input_activation")
FUSIONS: dict[str, tuple[str, ...]] = {
    "bare": (),
    "bias": ("bias",),
    "input steps": _INPUT_STEPS,
    "bias, activation": ("bias", "activation"),
    "input steps, bias, residual": (*_INPUT_STEPS, "bias", "residual"),
}
# Rounding moves a few sums to the other side of the activation's kink, and each takes a whole gradient with it.
_RTOL = {False: 2e-3, True: 3e-2}


def _unfused(
    x: jax.Array,
    w: jax.Array,
    *,
    input_scale: Any = None,
    input_bias: Any = None,
    input_activation: str | None = None,
    bias: Any = None,
    residual: Any = None,
    activation: str | None = None,
    **keywords: Any,
) -> jax.Array:
    """A step that is absent is skipped: even adding zero would cost the backward pass a copy of `x`."""
    if input_scale is not None:
        x = activations.resolve("input_activation", input_activation)(x * input_scale + input_bias).astype(x.dtype)
    y = sum((term for term in (bias, residual) if term is not None), jconv.conv(x, w, **keywords))
    return activations.resolve("activation", activation)(y).astype(x.dtype)


def _compile(layer: Layer, steps: tuple[str, ...], conv: Callable[..., jax.Array]) -> Callable[..., Any]:
    named = {name: "silu" if layer.causal else "relu6" for name in steps if name.endswith("activation")}
    conv = functools.partial(conv, **layer.keywords, **named)
    vectors = {name: jnp.linspace(0.5, 1.5, layer.x[-1]) for name in steps if name.endswith(("scale", "bias"))}

    def both_passes(
        vectors: dict[str, jax.Array], x: jax.Array, w: jax.Array, dy: jax.Array, residual: jax.Array
    ) -> Any:
        arrays = vectors | {"x": x, "w": w} | ({"residual": residual} if "residual" in steps else {})
        # Without the barrier XLA would fuse across the two passes, which in a model are far apart.
        y, pull_back = jax.lax.optimization_barrier(jax.vjp(lambda arrays: conv(**arrays), arrays))
        (grads,) = pull_back(dy)
        grads.pop("residual", None)  # It is `dy` itself, and returning it would time a copy.
        return y, grads

    x, w, dy = structs(layer)
    return functools.partial(jax.jit(both_passes).lower(vectors, x, w, dy, dy).compile(), vectors)


def _prepare(job: tuple[Layer, str]) -> Callable[[], list[timing.Timing]]:
    layer, steps = job[0], FUSIONS[job[1]]
    draw, programs = random_inputs(layer), [_compile(layer, steps, conv) for conv in (jconv.fused_conv, _unfused)]
    x, w, dy = draw(1)[0]
    error = worst_error(*(program(x, w, dy, dy) for program in programs))
    if error > _RTOL["activation" in steps]:
        raise AssertionError(f"{layer} with {job[1]} differs from the unfused steps by {error:.1e}")

    def measure() -> list[timing.Timing]:
        inputs = [(*arrays, other[2]) for arrays, other in zip(draw(), draw())]
        return [timing.kernel_time(program, inputs) for program in programs]

    return measure


def main(argv: list[str]) -> int:
    chosen = [layer for layer in catalog.MAIN + catalog.AWKWARD if layer.group in _GROUPS.value]
    jobs = [(layer, fusion) for layer in chosen for fusion in FUSIONS]
    times = dict(zip(jobs, timing.prepare_together_then_time(_prepare, jobs, os.cpu_count() or 1)))
    copy_bytes_per_us = timing.copy_bytes_per_us()
    print(f"{jax.devices()[0].device_kind}. In µs: fused, less the time to read a residual, over bare; and unfused.")
    ratios: dict[tuple[str, str], list[float]] = {}
    for (layer, fusion), row in times.items():
        if row and times[layer, "bare"]:
            residual_us = ("residual" in FUSIONS[fusion]) * layer.bytes_per_pass / 2 / copy_bytes_per_us
            ratio = (row[0].us - residual_us) / times[layer, "bare"][0].us
            ratios.setdefault((layer.group, fusion), []).append(ratio)
            kernels = " ".join(f"{us:.1f}" for us in row[0].kernels.values())
            print(f"{layer!s:34} {fusion:28} {row[0].us:6.1f} {ratio:5.2f}x {row[1].us:6.1f}   kernels: {kernels}")
    for (group, fusion), values in ratios.items():
        print(f"{group:10} {fusion:28} {statistics.geometric_mean(values):.2f}x, at worst {max(values):.2f}x")
    return list(times.values()).count(None)


if __name__ == "__main__":
    app.run(main)
