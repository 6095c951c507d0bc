"""Compiles a sample of every kernel to machine code for cards that are absent: `python -m tools.compile_kernels`.

It fails if a kernel spills registers. It needs JAX's CUDA plugin and NVIDIA's compiler, but no driver;
`.ci/run kernels` installs them.
"""

import concurrent.futures
import contextlib
import importlib.util
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from absl import app, flags
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import core as mosaic_core

import jconv
from jconv import algorithms
from jconv.algorithms.mosaic import arch
from jconv.planning import targets

_WITH_KERNELS = [name for name, capability in targets.CAPABILITIES.items() if capability >= arch.AMPERE]
_TARGETS = flags.DEFINE_multi_enum("target", _WITH_KERNELS, _WITH_KERNELS, "The cards to compile for.")
# These two have the same instructions, registers and shared memory, so each takes half of every kernel's samples.
_SHARES = {"sm_86": slice(0, None, 2), "sm_89": slice(1, None, 2)}

_DESCRIPTION = """
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {extension} }}
  core_count: {card.cores} fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 1536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: {card.register_file} registers_per_core_limit: {card.register_file}
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {card.smem_bytes}
  shared_memory_per_core: {card.core_smem_bytes}
  l2_cache_size: 52428800 device_memory_size: 85000000000 memory_bandwidth: 3350000000000
  driver_version: "13.0.0" runtime_version: "13.0.0" dnn_version: "9.14.0"
}}
platform_name: "CUDA" device_description_str: "an absent card of compute capability {major}.{minor}"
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
    dense: int | None = None  # The outputs of a dense layer. Any other is depthwise, unless it has `groups`.
    groups: int | None = None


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


def _after_a_norm(x: jax.Array, w: jax.Array, **keywords: Any) -> jax.Array:
    vector = w[0, 0, :, 0].astype("float32")
    return jconv.fused_conv(x, w, input_scale=vector, input_bias=2 * vector, input_activation="relu", **keywords)


def _with_a_formula(x: jax.Array, w: jax.Array, **keywords: Any) -> jax.Array:
    return jconv.fused_conv(x, w, input_activation=jax.nn.mish, **keywords)


def _with_gelu(x: jax.Array, w: jax.Array, **keywords: Any) -> jax.Array:
    return jconv.fused_conv(x, w, w[0, 0, 0].astype("float32"), activation="gelu", **keywords)


def _with_its_squeeze(x: jax.Array, w: jax.Array, **keywords: Any) -> jax.Array:
    def block(x: jax.Array, w: jax.Array) -> jax.Array:
        h = jax.nn.silu(jconv.conv(x, w, **keywords) * w[0, 0, 0].astype("float32"))
        return h * h.mean((1, 2), keepdims=True)

    return jconv.accelerate(block)(x, w)


def _quantized(x: jax.Array, w: jax.Array, **keywords: Any) -> jax.Array:
    vector = w[0, 0, 0].astype("float32")
    operands = jconv.Quantized(x, 1.0, -128), jconv.Quantized(w, vector), 2 * vector
    after = dict(residual=jconv.Quantized(x, 3 * vector, 5), activation="relu", out_scale=4 * vector, out_zero_point=-7)
    return jconv.quantized_conv(*operands, **after, **keywords).values


def _norm(
    x: jax.Array, w: jax.Array, *, algorithm: str, groups: int | None, is_residual: bool = False, **_: Any
) -> jax.Array:
    """A layer norm, or with `groups` a group norm. Its scale and bias come from `w`."""

    def norm(x: jax.Array, vector: jax.Array) -> jax.Array:
        grouped = x.astype("float32").reshape(*x.shape[:-1], groups or 1, -1)
        n = jax.nn.standardize(grouped, (1, 2, 4) if groups else -1).reshape(x.shape)
        y = jax.nn.silu(n * vector + 2 * vector).astype(x.dtype)
        return y + x if is_residual else y

    with jconv.options(algorithm=algorithm):
        return jconv.accelerate(norm)(x, w[0, 0, 0].astype("float32"))


def _with_a_branch(x: jax.Array, w: jax.Array, *, algorithm: str, **_: Any) -> jax.Array:
    """A layer norm of a float32 stream, to which `x` is added with a bias from `w`."""

    def block(stream: jax.Array, branch: jax.Array, vector: jax.Array) -> jax.Array:
        stream += 0.5 * (branch + vector)
        return stream + (jax.nn.standardize(stream) * vector).astype(x.dtype)

    with jconv.options(algorithm=algorithm):
        return jconv.accelerate(block)(x.astype("float32"), x, w[0, 0, 0].astype("float32"))


def _squeezed(x: jax.Array, w: jax.Array, *, algorithm: str, **_: Any) -> jax.Array:
    """Squeeze and excitation, after a scale and a bias that come from `w`."""

    def block(x: jax.Array, vector: jax.Array) -> jax.Array:
        h = jax.nn.silu(x.astype("float32") * vector + 2 * vector)
        return (h * jax.nn.sigmoid(h.mean((1, 2), keepdims=True))).astype(x.dtype)

    with jconv.options(algorithm=algorithm):
        return jconv.accelerate(block)(x, w[0, 0, 0].astype("float32"))


_layer_norm = lambda x, w, **keywords: _norm(x, w, **keywords | {"groups": None})
_group_norm = lambda x, w, **keywords: _norm(x, w, **keywords | {"groups": 32})
_in_a_block = lambda norm: lambda x, w, **keywords: norm(x, w, is_residual=True, **keywords)

SAMPLES = {
    "pallas_rows": [
        Sample("both gradients", _grads(jconv.conv, 0, 1), (128, 28, 28, 192), (7, 7), kernels=2),
        Sample("input gradient", _grads(jconv.conv, 0), (32, 56, 56, 144), (3, 3), stride=2, kernels=2),
        Sample("filter gradient", _grads(jconv.conv, 1), (4, 1024, 512), (4,), "bfloat16", kernels=2),
        Sample("both gradients", _grads(jconv.conv, 0, 1), (32, 14, 14, 384), (3, 3), "float32", kernels=2),
        Sample("both gradients", _grads(jconv.conv, 0, 1), (2, 16, 28, 28, 64), (3, 3, 3), kernels=2),
        Sample("fused, with its gradients", _grads(_fused, 0, 1), (32, 28, 28, 192), (3, 3), kernels=2),
        Sample("quantized", _quantized, (128, 28, 28, 192), (3, 3), "int8"),
        Sample("with its squeeze", _with_its_squeeze, (126, 28, 28, 240), (5, 5)),
        Sample("plain loads on any card", jconv.conv, (128, 28, 28, 58), (3, 3), "bfloat16"),
    ],
    "pallas_banded": [
        Sample("forward", jconv.conv, (16, 14, 14, 128), (13, 13), "bfloat16"),
        Sample("both gradients", _grads(jconv.conv, 0, 1), (16, 56, 56, 64), (31, 31), kernels=2),
    ],
    "pallas_pointwise": [
        Sample("prologue, gradients", _grads(_after_a_norm, 0, 1), (64, 56, 56, 64), (1, 1), kernels=2, dense=256),
        Sample("epilogue", _with_gelu, (64, 56, 56, 96), (1, 1), "bfloat16", dense=384),
        Sample("a traced activation", _grads(_with_a_formula, 0, 1), (64, 28, 28, 144), (1, 1), kernels=2, dense=40),
        Sample(
            "patches, filter gradient", _grads(jconv.conv, 1), (64, 56, 56, 96), (2, 2), stride=2, kernels=2, dense=192
        ),
        Sample("thin", _grads(jconv.conv, 1), (64, 56, 56, 3), (3, 3), stride=2, kernels=2, dense=32),
    ],
    "pallas_windows": [
        Sample("fused, with its gradients", _grads(_fused, 0, 1), (32, 28, 28, 64), (3, 3), kernels=3, dense=64),
        Sample("thin", jconv.conv, (32, 56, 56, 3), (7, 7), stride=2, dense=64),
        Sample("groups", jconv.conv, (32, 28, 28, 112), (3, 3), "bfloat16", stride=2, groups=2),
        Sample("phases", _grads(jconv.conv, 0, 1), (32, 28, 28, 128), (3, 3), stride=2, kernels=3, dense=128),
        Sample("int8", jconv.conv, (8, 8, 14, 14, 128), (3, 3, 3), "int8", dense=128),
        Sample("quantized", _quantized, (128, 14, 14, 256), (3, 3), "int8", dense=256),
    ],
    "pallas_norm": [
        Sample("layer norm", _grads(_layer_norm, 0, 1), (63, 7, 7, 768), (1, 1), kernels=2),
        Sample("group norm", _grads(_group_norm, 0, 1), (64, 12, 12, 256), (1, 1), "bfloat16", kernels=2),
        Sample("group norm, in clusters", _grads(_group_norm, 0, 1), (8, 60, 60, 128), (1, 1), kernels=2),
        Sample("group norm, read twice", _grads(_group_norm, 0, 1), (8, 128, 128, 384), (1, 1), kernels=2),
        Sample("residual layer norm", _grads(_in_a_block(_layer_norm), 0, 1), (64, 1, 512, 512), (1, 1), kernels=2),
        Sample("residual group norm", _grads(_in_a_block(_group_norm), 0, 1), (64, 64, 64, 128), (1, 1), kernels=2),
        Sample("layer norm with a branch", _grads(_with_a_branch, 0, 1), (64, 1, 512, 512), (1, 1), kernels=2),
        Sample("squeeze and excitation", _grads(_squeezed, 0, 1), (128, 28, 28, 144), (1, 1), kernels=2),
    ],
}


def set_up() -> None:
    """Finds NVIDIA's compiler, and has its assembler report on each kernel."""
    nvidia = importlib.util.find_spec("nvidia.cu13") if importlib.util.find_spec("nvidia") else None
    if nvidia is None:
        raise app.UsageError("NVIDIA's compiler is not installed; `.ci/run kernels` sets up an environment with it")
    root = next(iter(nvidia.submodule_search_locations))
    os.environ.update(CUDA_ROOT=root, PATH=f"{root}/bin{os.pathsep}{os.environ['PATH']}")
    os.environ.update(MOSAIC_GPU_DUMP_PTXAS="1")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)


def absent_card(target: str) -> jax.sharding.Sharding:
    """Arrays with this sharding are compiled for the card."""
    major, minor = targets.CAPABILITIES[target]
    extension = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
    description = _DESCRIPTION.format(major=major, minor=minor, extension=extension, card=arch.CARDS[major, minor])
    topology = topologies.get_topology_desc(platform="cuda", target_config=description, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


def compile_sample(algorithm: str, sample: Sample, target: str) -> None:
    """Raises if the card cannot run it."""
    channels, card = sample.x[-1], absent_card(target)
    groups = sample.groups or (1 if sample.dense else channels)
    shapes = sample.x, (*sample.taps, channels // groups, sample.dense or channels)
    x, w = (jax.ShapeDtypeStruct(shape, sample.dtype, sharding=card) for shape in shapes)
    keywords = dict(groups=groups, stride=sample.stride, padding="SAME", algorithm=algorithm)
    f = lambda x, w: sample.f(x, w, **keywords)
    smem_limit = mosaic_core.artificial_shared_memory_limit(arch.CARDS[targets.CAPABILITIES[target]].smem_bytes)
    with jconv.options(target=target, tuning="heuristic"), smem_limit:
        jax.jit(f).lower(x, w).compile()


@contextlib.contextmanager
def assembled(target: str) -> Iterator[list[tuple[int, int]]]:
    """Afterwards, lists the bytes spilled and the registers used by each kernel that was compiled for the target."""
    kernels: list[tuple[int, int]] = []
    sys.stdout.flush()
    with tempfile.TemporaryFile("w+") as reports, open(os.dup(1)) as stdout:
        os.dup2(reports.fileno(), 1)  # The assembler prints from C++. Dumps to files take twice as long.
        try:
            yield kernels
        finally:
            os.dup2(stdout.fileno(), 1)
        reports.seek(0)
        pattern = rf"for '{target}a?'.*?(\d+) bytes spill stores.*?Used (\d+) registers"
        kernels += [(int(spilled), int(used)) for spilled, used in re.findall(pattern, reports.read(), re.DOTALL)]


def faults(algorithm: str, sample: Sample, target: str) -> list[str]:
    """Compiles a sample, and prints what came of it. A card may refuse one only for want of Hopper's instructions."""
    name = f"{target}: {algorithm}, {sample.what}, {sample.taps} on {sample.x} in {sample.dtype}"
    try:
        with assembled(target) as kernels:
            compile_sample(algorithm, sample, target)
    except jconv.UnsupportedError as error:
        print(f"{name}: refused")
        needs_hopper = "Hopper's" in str(error) or (sample.dtype == "int8" and target != "sm_90")
        return [f"{name}: {error}"] * (not needs_hopper)
    summary = "; ".join(f"{used} registers, {spilled} bytes spilled" for spilled, used in kernels)
    print(f"{name}: {summary}")
    if len(kernels) < sample.kernels:
        return [f"{name}: the assembler saw {len(kernels)} kernels, not {sample.kernels}"]
    return [f"{name}: {summary}"] * any(spilled for spilled, _ in kernels)


def faults_on(target: str) -> list[str]:
    set_up()
    taken = _SHARES.get(target, slice(None))
    return [
        fault for name, every in SAMPLES.items() for sample in every[taken] for fault in faults(name, sample, target)
    ]


def kernels_without_samples() -> list[str]:
    names = (*algorithms.NAMES, *algorithms.NORM_NAMES)
    return [name for name in names if name.startswith("pallas_") and not SAMPLES.get(name)]


def main(_: Sequence[str]) -> None:
    if missing := kernels_without_samples():
        sys.exit(f"{', '.join(missing)} would not be compiled; add a sample of each to SAMPLES in {__file__}")
    # Mosaic keeps to the first card that a process compiles for.
    with concurrent.futures.ProcessPoolExecutor(1, max_tasks_per_child=1) as processes:
        found = [fault for each in processes.map(faults_on, _TARGETS.value) for fault in each]
    if found:
        sys.exit("\n".join(["Failed:", *found]))


if __name__ == "__main__":
    app.run(main)
