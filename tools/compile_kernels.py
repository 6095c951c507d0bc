"""Compiles a sample of every kernel to machine code for an H100 that is absent: `python -m tools.compile_kernels`.

It needs JAX's CUDA plugin and NVIDIA's compiler, but no driver; `.ci/run kernels` installs them. It patches private
names of JAX's, and so is only known to work on JAX 0.11.2.
"""

import importlib.util
import os
import pathlib
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from absl import app
from jax.experimental import topologies

import jconv
from jconv import algorithms, versions

_CAPABILITY, _CORES, _SMEM_BYTES = (9, 0), 132, 227 * 1024
_TARGET = f"""
gpu_device_info {{
  cuda_compute_capability {{ major: {_CAPABILITY[0]} minor: {_CAPABILITY[1]} feature_extension: ACCELERATED_FEATURES }}
  core_count: {_CORES} fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {_SMEM_BYTES}
  shared_memory_per_core: {_SMEM_BYTES + 1024}
  l2_cache_size: 52428800 device_memory_size: 85000000000 memory_bandwidth: 3350000000000
  driver_version: "13.0.0" runtime_version: "13.0.0" dnn_version: "9.14.0"
}}
platform_name: "CUDA" device_description_str: "an absent H100"
runtime_version {{ major: 13 minor: 0 }} dnn_version_info {{ major: 9 minor: 14 }}
"""


class Sample(NamedTuple):
    what: str
    f: Callable[..., Any]  # Of x, w, and the keywords of `jconv.conv`.
    x: tuple[int, ...]
    taps: tuple[int, ...]
    dtype: str = "float16"
    stride: int = 1
    kernels: int = 1  # The fewest that the program must hold.


def _grads(layer: Callable[..., jax.Array], *argnums: int) -> Callable[..., Any]:
    """A loss of the layer's output, and its gradients."""

    def loss_and_grads(x: jax.Array, w: jax.Array, **keywords: Any) -> Any:
        loss = lambda x, w: (layer(x, w, **keywords).astype("float32") ** 2).sum()
        return jax.value_and_grad(loss, argnums)(x, w)

    return loss_and_grads


def _fused(x: jax.Array, w: jax.Array, **keywords: Any) -> jax.Array:
    vector = w[0, 0, 0].astype("float32")
    before = dict(input_scale=vector, input_bias=2 * vector, input_activation="relu6")
    return jconv.fused_conv(x, w, 3 * vector, **before, residual=x, activation="silu", **keywords)


SAMPLES = {
    "pallas_rows": [
        Sample("forward", jconv.conv, (32, 28, 28, 192), (7, 7)),
        Sample("input gradient", _grads(jconv.conv, 0), (32, 56, 56, 144), (3, 3), stride=2, kernels=2),
        Sample("filter gradient", _grads(jconv.conv, 1), (4, 1024, 512), (4,), "bfloat16", kernels=2),
        Sample("both gradients", _grads(jconv.conv, 0, 1), (32, 14, 14, 384), (3, 3), "float32", kernels=2),
        Sample("both gradients", _grads(jconv.conv, 0, 1), (2, 16, 28, 28, 64), (3, 3, 3), kernels=2),
        Sample("fused, with its gradients", _grads(_fused, 0, 1), (32, 28, 28, 192), (3, 3), kernels=2),
    ],
    "pallas_banded": [
        Sample("forward", jconv.conv, (16, 14, 14, 128), (13, 13), "bfloat16"),
        Sample("both gradients", _grads(jconv.conv, 0, 1), (16, 56, 56, 64), (31, 31), kernels=2),
    ],
}


def pretend_to_have_a_card(dumps: pathlib.Path) -> jax.sharding.Sharding:
    """Arrays with this sharding are compiled for the card. The assembler's reports go to `dumps`."""
    nvidia = importlib.util.find_spec("nvidia.cu13") if importlib.util.find_spec("nvidia") else None
    if nvidia is None:
        raise app.UsageError("NVIDIA's compiler is not installed; `.ci/run kernels` sets up an environment with it")
    root = next(iter(nvidia.submodule_search_locations))
    os.environ.update(CUDA_ROOT=root, PATH=f"{root}/bin{os.pathsep}{os.environ['PATH']}")
    os.environ.update(MOSAIC_GPU_DUMP_TO=str(dumps))
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)

    from jax.experimental.mosaic.gpu import core, utils

    card = algorithms.Device("cuda", "an absent H100", _CAPABILITY, _CORES)
    algorithms.Device.of = classmethod(lambda cls, platform=None: card)
    versions._cuda_and_cudnn = lambda: (None, None)
    (utils if hasattr(utils, "_infer_arch") else core)._infer_arch = lambda: _CAPABILITY
    core._SMEM_SIZE_BOUND = _SMEM_BYTES
    topology = topologies.get_topology_desc(platform="cuda", target_config=_TARGET, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


def compile_sample(algorithm: str, sample: Sample, card: jax.sharding.Sharding) -> None:
    channels = sample.x[-1]
    x, w = (jax.ShapeDtypeStruct(s, sample.dtype, sharding=card) for s in (sample.x, (*sample.taps, 1, channels)))
    keywords = dict(groups=channels, stride=sample.stride, padding="SAME", algorithm=algorithm)
    jax.jit(lambda x, w: sample.f(x, w, **keywords)).lower(x, w).compile()


def kernels_without_samples() -> list[str]:
    return [name for name in algorithms.NAMES if algorithms.load(name).TRAITS.opaque and not SAMPLES.get(name)]


def main(_: Sequence[str]) -> None:
    if missing := kernels_without_samples():
        sys.exit(f"{', '.join(missing)} would not be compiled; add a sample of each to SAMPLES in {__file__}")
    with tempfile.TemporaryDirectory() as folder:
        dumps = pathlib.Path(folder)
        card = pretend_to_have_a_card(dumps)
        for algorithm, sample in ((name, sample) for name, samples in SAMPLES.items() for sample in samples):
            compile_sample(algorithm, sample, card)
            reports = ""
            for path in sorted(dumps.iterdir()):
                reports += path.read_text() if path.suffix == ".ptxas" else ""
                path.unlink()
            kernels = re.findall(r"for 'sm_90a'.*?(\d+) bytes spill stores.*?Used (\d+) registers", reports, re.DOTALL)
            name = f"{algorithm}, {sample.what}, {sample.taps} on {sample.x} in {sample.dtype}"
            if len(kernels) < sample.kernels:
                sys.exit(f"{name}: the assembler saw {len(kernels)} kernels, not {sample.kernels}")
            print(f"{name}:", "; ".join(f"{used} registers, {spilled} bytes spilled" for spilled, used in kernels))


if __name__ == "__main__":
    app.run(main)
