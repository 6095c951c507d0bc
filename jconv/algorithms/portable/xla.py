"""XLA's own convolution, which is cuDNN's on NVIDIA cards.

Both gradients are JAX's transposes of the forward pass, because that is the form which XLA matches to cuDNN's
backward kernels.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jconv.algorithms.portable import compact
from jconv.algorithms.protocol import Problem, Traits
from jconv.rounding import round_to
from jconv.spec import ROLES, ConvSpec, Pass

# Each call to cuDNN cuts the CUDA graph that XLA makes of a step. In a network of many short layers, the host then
# takes longer to launch the pieces than the card takes to run them.
_CUDNN_LAUNCH_US = 15.0


def launch_us(problem: Problem) -> float:
    """Counted where a matrix product would do the same work inside the graph. XLA cannot split a flattened image."""
    spec = problem.spec
    avoidable = spec.is_plain_product and spec.compute_dtype.itemsize == 2 and not (spec.is_symbolic or spec.is_integer)
    return _CUDNN_LAUNCH_US * (avoidable and problem.device.platform == "cuda" and not problem.partitioned)


TRAITS = Traits(is_xlas_own=True, launch_us=launch_us)


def why_not(problem: Problem) -> str | None:
    spec = problem.spec
    if spec.is_integer and problem.pass_name != "forward":
        return "JAX's transpose of an integer convolution keeps only whether each sum is zero"
    if problem.device.platform not in ("cuda", "rocm"):
        return None
    if spec.is_integer:
        return "XLA has no exact integer convolution on a GPU"
    if problem.deterministic and (problem.pass_name != "forward" or _looks_like_a_gradient(spec)):
        return "cuDNN's backward kernels may sum with atomics, so deterministic=True rules them out"
    return None


def _looks_like_a_gradient(spec: ConvSpec) -> bool:
    """Whether XLA may hand this forward pass to a backward kernel: it is flipped, dilated, or has a tiny output."""
    tiny = not spec.replace(batch=1).is_symbolic and all(n < k for n, k in zip(spec.out_size, spec.taps))
    return spec.flip or max(spec.dilation) > 1 or (tiny and spec.groups == max(spec.stride) == 1)


def configs(problem: Problem) -> list[None]:
    return [None]


def workspace_bytes(problem: Problem, config: None) -> int:
    return 0  # cuDNN's own scratch is chosen by XLA at compile time, and cannot be known here.


@compact.gathered
def run(problem: Problem, config: None, a: jax.Array, b: jax.Array) -> jax.Array:
    spec, dtype = problem.spec, _operand_dtype(problem)
    a, b = (round_to(operand, spec.compute_dtype, held_in=dtype) for operand in (a, b))
    if problem.pass_name == "input_grad" and spec.flip and problem.device.platform != "cpu":
        # XLA knows an input gradient by its reversed filter, and would cancel that reversal against this one.
        spec, b = spec.replace(flip=False), lax.optimization_barrier(lax.rev(b, spec.layout.w[2:]))
    if problem.pass_name == "filter_grad" and problem.device.platform == "cuda" and has_fast_depthwise_kernel(spec):
        spec, a, b = _larger_than_the_filter(spec, a, b)
    out = convolve(problem.pass_name, spec, a, b)
    return (
        round_to(out, spec.compute_dtype, problem.out_dtype)
        if _rounds_result(problem)
        else out.astype(problem.out_dtype)
    )


def convolve(pass_name: Pass, spec: ConvSpec, a: jax.Array, b: jax.Array) -> jax.Array:
    """A pass as one lax convolution, in its operands' dtype."""
    if pass_name == "forward":
        return _forward(spec, a, b)
    linear = (lambda x: _forward(spec, x, b)) if pass_name == "input_grad" else (lambda w: _forward(spec, a, w))
    result = jax.ShapeDtypeStruct(spec.shape(ROLES[pass_name][2]), a.dtype)
    return jax.linear_transpose(linear, result)(a if pass_name == "input_grad" else b)[0]


def has_fast_depthwise_kernel(spec: ConvSpec) -> bool:
    """Other depthwise layers get cuDNN's general kernel, which is some ten times slower."""
    plain = spec.groups == spec.in_channels == spec.out_channels > 1 and max(spec.dilation) == 1
    return plain and spec.taps in ((1, 1), (3, 3), (5, 5), (7, 7)) and spec.stride in ((1, 1), (2, 2))


def _larger_than_the_filter(spec: ConvSpec, x: jax.Array, dy: jax.Array) -> tuple[ConvSpec, jax.Array, jax.Array]:
    """Adds zeros along any axis where `dy` is not. XLA would take it for the filter of a forward pass, 40x slower."""
    if spec.stride != (1, 1) or spec.replace(batch=1).is_symbolic:
        return spec, x, dy
    extra = [max(k + 1 - n, 0) for k, n in zip(spec.taps, spec.out_size)]
    if not any(extra):
        return spec, x, dy
    edges = [(0, n) for n in (0, 0, *extra)]
    x, dy = jnp.pad(x, spec.layout.place("x", edges)), jnp.pad(dy, spec.layout.place("y", edges))
    x, dy = lax.optimization_barrier((x, dy))  # Or the zeros become lopsided padding, which cuDNN does not take.
    return spec.replace(size=tuple(n + more for n, more in zip(spec.size, extra))), x, dy


def _rounds_result(problem: Problem) -> bool:
    """A dense filter gradient stays in half, as in PyTorch: for a float32 one XLA upcasts first, at 3.6x the time."""
    spec = problem.spec
    return problem.pass_name == "filter_grad" and not spec.is_depthwise and not spec.is_integer


def _operand_dtype(problem: Problem) -> np.dtype:
    """Half operands where the back end sums them in float32 and a half result will do; else the dtype of the sums."""
    spec = problem.spec
    half_result = problem.out_dtype == spec.compute_dtype or _rounds_result(problem)
    if half_result and problem.device.platform != "cpu" and not spec.is_integer:
        return spec.compute_dtype
    return spec.sum_dtype


def _forward(spec: ConvSpec, x: jax.Array, w: jax.Array) -> jax.Array:
    # lax misreads negative padding on a CPU, and padding wider than the filter turns negative in the input gradient.
    # An axis with either is padded beforehand.
    inside, beforehand = [], []
    for (low, high), reach in zip(spec.padding, spec.reach):
        plain = all(not jax.export.is_symbolic_dim(p) and 0 <= p < reach for p in (low, high))
        inside.append((low, high) if plain else (0, 0))
        beforehand.append((0, 0, 0) if plain else (low, high, 0))
    if any(edges != (0, 0, 0) for edges in beforehand):
        x = lax.pad(x, jnp.zeros((), x.dtype), spec.layout.place("x", [(0, 0, 0), (0, 0, 0), *beforehand]))
    if spec.flip:
        w = lax.rev(w, spec.layout.w[2:])
    return lax.conv_general_dilated(
        x,
        w,
        spec.stride,
        inside,
        rhs_dilation=spec.dilation,
        dimension_numbers=spec.layout.dimension_numbers,
        feature_group_count=spec.groups,
        precision=spec.precision,
    )
