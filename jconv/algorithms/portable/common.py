"""What the algorithms written in plain JAX share: rounding, padding, and working through the batch in steps."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jconv.algorithms.protocol import Problem
from jconv.rounding import round_to
from jconv.spec import ROLES, ConvSpec

_TINY_ELEMENTS = 1024  # In one group's two operands of a product. XLA's own limit is 100.


@dataclasses.dataclass(frozen=True)
class Config:
    images: int | None = None  # Per step of a loop over the batch, which it divides. None takes the batch at once.


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def largest_divisor(n: int, most: int) -> int:
    """Up to `most`, or else 1."""
    pairs = ((d, n // d) for d in range(1, min(math.isqrt(n), most) + 1) if n % d == 0)
    return max((d for pair in pairs for d in pair if d <= most), default=1)


def why_not_symbolic(spec: ConvSpec) -> str | None:
    return "only the batch size may be symbolic" if spec.replace(batch=1).is_symbolic else None


def why_not_depthwise(spec: ConvSpec) -> str | None:
    if spec.is_depthwise:
        return None
    return f"it takes depthwise layers only, and this one has {spec.in_channels // spec.groups} inputs per group"


def images_within(spec: ConvSpec, bytes_per_image: int, budget_bytes: int) -> Config:
    """The fewest equal steps that each keep within the budget, or else one image a step."""
    if jax.export.is_symbolic_dim(spec.batch):
        return Config(1)
    images = largest_divisor(spec.batch, budget_bytes // bytes_per_image)
    return Config(None if images == spec.batch else images)


def images_per_step(spec: ConvSpec, config: Config) -> int:
    """For estimates of memory, which count a symbolic batch as one image."""
    return config.images or (1 if jax.export.is_symbolic_dim(spec.batch) else spec.batch)


def in_steps(
    compute: Callable[[ConvSpec, jax.Array, jax.Array], jax.Array],
    problem: Problem,
    config: Config,
    a: jax.Array,
    b: jax.Array,
) -> jax.Array:
    """Runs `compute(spec, a, b)`, which returns the pass's sums, on `config.images` at a time. Gives `out_dtype`."""
    spec, images = problem.spec, config.images
    if images is None:
        return compute(spec, a, b).astype(problem.out_dtype)
    step = spec.replace(batch=images)
    axis_a, axis_b, axis_out = (spec.layout.axes(role)[0] for role in ROLES[problem.pass_name])

    # Not a scan over a reshaped batch: with one image a step, XLA copies the whole of it first.
    def take(array: jax.Array, axis: int, i: jax.Array) -> jax.Array:
        return lax.dynamic_slice_in_dim(array, i * images, images, axis, allow_negative_indices=False)

    def add(i: jax.Array, dw: jax.Array) -> jax.Array:
        return dw + compute(step, take(a, axis_a, i), take(b, axis_b, i))

    def store(i: jax.Array, out: jax.Array) -> jax.Array:
        part = compute(step, take(a, axis_a, i), b).astype(out.dtype)
        return lax.dynamic_update_slice_in_dim(out, part, i * images, axis_out, allow_negative_indices=False)

    body, dtype = (add, spec.sum_dtype) if problem.pass_name == "filter_grad" else (store, problem.out_dtype)
    return lax.fori_loop(0, spec.batch // images, body, jnp.zeros(problem.out_shape, dtype)).astype(problem.out_dtype)


def operand_dtype(problem: Problem) -> np.dtype:
    """What holds rounded operands. A CPU has no arithmetic narrower than its sums."""
    spec = problem.spec
    return spec.sum_dtype if problem.device.platform == "cpu" or spec.compute_dtype.kind == "u" else spec.compute_dtype


def rounded(problem: Problem, operand: jax.Array) -> jax.Array:
    """An operand rounded to `compute_dtype`, in `operand_dtype`."""
    compute_dtype, held_in = problem.spec.compute_dtype, operand_dtype(problem)
    if held_in != compute_dtype or operand.dtype == compute_dtype:
        return round_to(operand, compute_dtype, held_in)
    # The barrier keeps XLA from cancelling this cast against the widening that follows it.
    return lax.optimization_barrier(operand.astype(compute_dtype))


def widened_if_thin(a: jax.Array, b: jax.Array, groups: int, summed: int) -> tuple[jax.Array, jax.Array]:
    """On a GPU, XLA writes a tiny product, or one with a vector, as a loop that rounds each term to half.

    A symbolic size may turn out to be either.
    """
    if a.dtype.itemsize != 2:
        return a, b
    if not any(map(jax.export.is_symbolic_dim, (*a.shape, *b.shape))):
        rows, columns = (array.size // (groups * summed) for array in (a, b))
        if 1 not in (rows, summed, columns) and (rows + columns) * summed >= _TINY_ELEMENTS:
            return a, b
    return a.astype(jnp.float32), b.astype(jnp.float32)


def stored(array: jax.Array) -> jax.Array:
    """Makes XLA write `array` out in row-major order. Behind a barrier alone it may still choose another layout."""
    return lax.optimization_barrier(array.ravel()).reshape(array.shape)


def padded_size(spec: ConvSpec) -> tuple[int, ...]:
    """How many cells the windows span along each axis, padding included."""
    return tuple((n - 1) * s + reach for n, s, reach in zip(spec.out_size, spec.stride, spec.reach))


def padded_elements(spec: ConvSpec) -> int:
    """Cells of one channel of one image, in whichever of `x` and `y` has more once it is padded for a pass."""
    return math.prod(max(padded, n + reach - 1) for padded, n, reach in zip(padded_size(spec), spec.size, spec.reach))


def pad(spec: ConvSpec, x: jax.Array) -> jax.Array:
    """Pads or crops `x` to `padded_size`, so that the first window starts at cell 0."""
    edges = [(low, padded - n - low) for (low, _), padded, n in zip(spec.padding, padded_size(spec), spec.size)]
    return pad_edges(x, spec.layout.place("x", [(0, 0), (0, 0), *edges]))


def pad_edges(array: jax.Array, edges: tuple[tuple[int, int], ...]) -> jax.Array:
    """Adds `(low, high)` zeros along each axis; a negative count crops, before any zeros are added."""
    if any(min(low, high) < 0 and min(low, 0) + min(high, 0) + n <= 0 for (low, high), n in zip(edges, array.shape)):
        return jnp.zeros([low + n + high for (low, high), n in zip(edges, array.shape)], array.dtype)
    array = array[*(slice(-low if low < 0 else None, high if high < 0 else None) for low, high in edges)]
    return lax.pad(array, jnp.zeros((), array.dtype), [(max(low, 0), max(high, 0), 0) for low, high in edges])
