"""What the Mosaic GPU kernels share: the hardware's limits, and launching or interpreting."""

import functools
import math
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jconv import compat
from jconv.algorithms.mosaic.arch import AMPERE, HOPPER, Arch
from jconv.algorithms.protocol import Device, Problem
from jconv.spec import ConvSpec

THREADS = 128  # One warpgroup.
BOX_LIMIT = 256  # The most elements that the copy engine (TMA) moves along one axis.
STRIDE_BYTES = 16  # The copy engine's strides are multiples of this.
STRIDE_HALVES = STRIDE_BYTES // 2  # The same in channels of half precision.

_INTERPRETER = threading.Lock()  # Its state is global, and the devices of a mesh call it at the same time.


def why_no_kernels(problem: Problem) -> str | None:
    """What rules out every kernel, whatever the shape. A card that is unknown is taken to be able."""
    device = problem.device
    if problem.spec.is_symbolic:
        return "kernels need concrete shapes"
    if problem.interpret:
        return None if compat.HAS_GPU_INTERPRETER else "interpreting kernels needs JAX 0.11 or later"
    if device.platform != "cuda":
        return f"needs an NVIDIA GPU, and this is a {device.platform}; options(interpret=True) simulates one"
    if device.compute_capability and device.compute_capability < AMPERE:
        return "needs compute capability 8.0; this card has {}.{}".format(*device.compute_capability)
    if device.compute_capability and device.compute_capability < HOPPER and compat.MOSAIC_NEEDS_HOPPER:
        return "kernels for compute capability {}.{} need JAX 0.11 or later".format(*device.compute_capability)
    return None


def why_no_wgmma(problem: Problem) -> str | None:
    """What rules out every kernel that multiplies with Hopper's instructions. Later cards have others instead."""
    capability = problem.device.compute_capability
    if capability and not Arch.of(problem.device).has_wgmma and not problem.interpret:
        return "needs Hopper's tensor-core instructions, which compute capability {}.{} lacks".format(*capability)
    return why_no_kernels(problem)


def arch_for(problem: Problem) -> Arch:
    """The interpreter is taken for a Hopper card that runs one block at a time."""
    return Arch(cores=1) if problem.interpret else Arch.of(problem.device)


def has_fast_copies(device: Device) -> bool:
    major, _ = device.compute_capability or HOPPER
    return Arch.of(device).has_copy_engine and not (major == 12 and compat.COPIES_CALL_THE_DRIVER_ON_12)


def has_few_channels(spec: ConvSpec) -> bool:
    """Whether it is like a network's first layer, whose input suits neither the copy engine nor cuDNN."""
    return spec.groups == 1 and spec.in_channels < STRIDE_HALVES and not spec.is_integer


def store_is_flat(box: Sequence[int], shape: Sequence[int]) -> bool:
    """Whether Mosaic takes a box for one run of memory. It then clips a store at the array's end, not on each axis."""
    return all(n == 1 or math.prod(box[i:]) == math.prod(shape[i:]) for i, n in enumerate(box, 1))


def unravel(index: jax.Array, shape: tuple[int, ...]) -> list[jax.Array]:
    """`jnp.unravel_index` for an index known to be in range. Only a grid's first axis may be longer than 65535."""
    digits = []
    for n in shape[:0:-1]:
        digits.append(lax.rem(index, jnp.int32(n)))
        index = lax.div(index, jnp.int32(n))
    return [index, *digits[::-1]]


def added(shares: Sequence[jax.Array], axis: int = 0) -> list[jax.Array]:
    """The sums of blocks' shares, which have one shape. As one reduction, they take one launch."""
    zeros = [np.float32(0)] * len(shares)
    return lax.reduce(list(shares), zeros, lambda a, b: list(map(lax.add, a, b)), [axis]) if shares else []


def run_kernel(
    body: Callable[..., None],
    operands: Sequence[Any],
    *,
    out_type: Sequence[Any],
    interpret: bool,
    auto_barriers: bool = True,
    **launch_options: Any,
) -> Any:
    """Runs `plgpu.kernel(body, ...)` on the operands.

    The interpreter reads wrongly from negative start indices, so a caller that relies on the copy engine's zero fill
    must pad the low side itself when interpreting.
    """
    from jax.experimental.pallas import mosaic_gpu as plgpu  # Planning on a CPU should not pay for this import.

    # Lane semantics lower unrolled bodies about 30 times faster than the default.
    # The only approximations in use are those of exp and rsqrt, which are good to about 2 ulp.
    params = plgpu.CompilerParams(
        lowering_semantics=plgpu.LoweringSemantics.Lane, approx_math=True, unsafe_no_auto_barriers=not auto_barriers
    )

    @functools.wraps(body)
    def unnumbered(*refs: Any, **scratch: Any) -> None:
        if compat.MOSAIC_NUMBERS_KERNELS and not interpret and "MOSAIC_GPU_DUMP_TO" not in os.environ:
            plgpu.inline_mgpu()(_unnumber)()
        body(*refs, **scratch)

    def kernel(*arrays: Any) -> Any:
        mode = plgpu.InterpretGPUParams(out_of_bounds_reads="uninitialized") if interpret else None
        return plgpu.kernel(unnumbered, out_type=out_type, compiler_params=params, interpret=mode, **launch_options)(
            *arrays
        )

    if not interpret:
        with compat.from_a_fixed_line():
            return kernel(*operands)
    # The interpreter has ordered effects, which a lowering rule cannot add to its program.
    return jax.pure_callback(lambda *arrays: _interpret(kernel, arrays), out_type, *operands)


def _unnumber(context: Any) -> None:
    """A kernel must be the same whichever process lowers it, and after whichever others. Only dumps need the number."""
    attributes = context.module.operation.attributes
    attributes["mosaic_gpu.dump_basename"] = attributes["sym_name"]


def _interpret(kernel: Callable[..., Any], arrays: Any) -> Any:
    with _INTERPRETER, jax.default_device(jax.local_devices(backend="cpu")[0]):
        return jax.tree.map(np.asarray, jax.jit(kernel)(*jax.tree.map(lambda a: jnp.asarray(np.asarray(a)), arrays)))
