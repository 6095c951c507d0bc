"""A convolution as a product of spectra, whose cost does not grow with the filter.

The transforms are float32 or float64 whatever the operands are. An error is relative to the largest values in a channel
of an image, not to each output, and one infinity or NaN reaches all of that channel.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jconv.algorithms.portable import common, compact
from jconv.algorithms.portable.common import Config
from jconv.algorithms.protocol import Problem, Traits
from jconv.layout import Layout, Role
from jconv.rounding import round_to
from jconv.spec import ROLES, ConvSpec, Pass

# Spectra are several times the size of the images, so a large batch is taken in steps of about this much.
_STEP_BYTES = 2**30
_CPU_STEP_BYTES = 2**24

TRAITS = Traits(gathers_batch=True, prepares_filter=True, approximate=True)


def why_not(problem: Problem) -> str | None:
    if problem.spec.is_integer:
        return "a Fourier transform is not exact, as integer sums must be"
    return common.why_not_symbolic(problem.spec)


@compact.planned
def configs(problem: Problem) -> list[Config]:
    first = _CPU_STEP_BYTES if problem.device.platform == "cpu" else _STEP_BYTES
    image_bytes = _image_bytes(problem.spec)
    return list(dict.fromkeys(common.images_within(problem.spec, image_bytes, n) for n in (first, first // 16)))


@compact.planned
def workspace_bytes(problem: Problem, config: Config) -> int:
    spec = problem.spec
    filters = spec.out_channels * spec.in_channels // spec.groups
    return common.images_per_step(spec, config) * _image_bytes(spec) + filters * _channel_bytes(spec)


@compact.gathered
def run(problem: Problem, config: Config, a: jax.Array, b: jax.Array) -> jax.Array:
    spec, pass_name = problem.spec, problem.pass_name
    role_a, role_b, _ = ROLES[pass_name]
    a, b = (round_to(operand, spec.compute_dtype, spec.sum_dtype) for operand in (a, b))
    if role_b == "w":
        b = _spectrum(spec, "w", b)  # Once, for all the steps.

    def compute(step: ConvSpec, a: jax.Array, b: jax.Array) -> jax.Array:
        b = b if role_b == "w" else _spectrum(step, role_b, b)
        return _from_spectrum(step, ROLES[pass_name][2], _product(step, pass_name, _spectrum(step, role_a, a), b))

    return common.in_steps(compute, problem, config, a, b)


def lengths(spec: ConvSpec) -> tuple[int, ...]:
    """Of the transforms. They are circular, so one run of zeros serves as the padding of both ends."""
    needed = []
    for n, (low, _), reach, span in zip(spec.size, spec.padding, spec.reach, common.padded_size(spec)):
        shared = max(min(low, span - n - low), 0)
        needed.append(max(span - shared, reach, span - reach + 1))
    return tuple(map(_fast_length, needed))


@functools.cache
def _fast_length(least: int) -> int:
    """The next length with no prime factor above 7."""
    found = [1]
    for prime in (7, 5, 3, 2):
        found = [m for n in found for power in range(least.bit_length() + 1) if (m := n * prime**power) < 2 * least]
    return min(n for n in found if n >= least)


def _channel_bytes(spec: ConvSpec) -> int:
    """One padded channel and its spectrum."""
    *outer, last = lengths(spec)
    return math.prod(outer) * (2 * last + 2) * spec.sum_dtype.itemsize


def _image_bytes(spec: ConvSpec) -> int:
    return (spec.in_channels + spec.out_channels) * _channel_bytes(spec)


def _placement(spec: ConvSpec, role: Role) -> list[tuple[int, int, int]]:
    """Along each axis of a transform: where an array's first cell lies, how many it has, and the step between them."""
    if role == "x":
        return [(low, n, 1) for (low, _), n in zip(spec.padding, spec.size)]
    counts, steps = (spec.taps, spec.dilation) if role == "w" else (spec.out_size, spec.stride)
    return [(0, n, step) for n, step in zip(counts, steps)]


def _spectrum(spec: ConvSpec, role: Role, array: jax.Array) -> jax.Array:
    """Channels first."""
    array = spec.layout.convert(role, array, Layout.channels_first(spec.rank))
    spatial, placement = tuple(range(2, array.ndim)), _placement(spec, role)
    if role == "w" and spec.flip:
        array = lax.rev(array, spatial)
    array = lax.pad(array, jnp.zeros((), array.dtype), [(0, 0, 0)] * 2 + [(0, 0, step - 1) for *_, step in placement])
    edges = [(first, length - first - n) for (first, *_), length, n in zip(placement, lengths(spec), array.shape[2:])]
    return jnp.fft.rfftn(common.pad_edges(array, ((0, 0), (0, 0), *edges)), axes=spatial)


def _product(spec: ConvSpec, pass_name: Pass, a: jax.Array, b: jax.Array) -> jax.Array:
    frequencies, inputs = a.shape[2:], spec.in_channels // spec.groups
    # As (image, group, output of the group, input of the group, frequency), each with the axes that it has.
    shapes = {
        "x": (spec.batch, spec.groups, 1, inputs),
        "w": (1, spec.groups, spec.multiplier, inputs),
        "y": (spec.batch, spec.groups, spec.multiplier, 1),
    }
    role_a, role_b, role_out = ROLES[pass_name]
    a, b = a.reshape(*shapes[role_a], *frequencies), b.reshape(*shapes[role_b], *frequencies)
    terms = a * (b if pass_name == "input_grad" else b.conj())
    out = terms.sum({"y": 3, "x": 2, "w": 0}[role_out])
    return out.reshape(*spec.layout.pick(role_out, spec.shape(role_out))[:2], *frequencies)


def _from_spectrum(spec: ConvSpec, role: Role, spectrum: jax.Array) -> jax.Array:
    spatial, placement = tuple(range(2, spectrum.ndim)), _placement(spec, role)
    array = jnp.fft.irfftn(spectrum, lengths(spec), spatial)
    edges = [
        (-first, first + (n - 1) * step + 1 - length) for (first, n, step), length in zip(placement, lengths(spec))
    ]
    array = common.pad_edges(array, ((0, 0), (0, 0), *edges))
    array = lax.slice(array, (0,) * array.ndim, array.shape, (1, 1, *(step for *_, step in placement)))
    for axis in range(spec.rank):  # Cells with no term in their sum are exactly zero, not the transform's noise.
        if not (used := _used(spec, role, axis)).all():
            array = jnp.where(used.reshape(-1, *(1,) * (spec.rank - 1 - axis)), array, 0)
    if role == "w" and spec.flip:
        array = lax.rev(array, spatial)
    return Layout.channels_first(spec.rank).convert(role, array, spec.layout)


def _used(spec: ConvSpec, role: Role, axis: int) -> np.ndarray:
    """Which of an array's cells along one axis take part in a product that is not with padding."""
    n, outputs, taps = spec.size[axis], spec.out_size[axis], spec.taps[axis]
    stride, dilation, low = spec.stride[axis], spec.dilation[axis], spec.padding[axis][0]
    used = np.zeros({"x": n, "y": outputs, "w": taps}[role], bool)
    for tap in range(taps):
        offset = tap * dilation - low
        first, end = max(-(offset // stride), 0), min((n - 1 - offset) // stride + 1, outputs)
        if first < end:
            inputs = slice(first * stride + offset, (end - 1) * stride + offset + 1, stride)
            used[{"x": inputs, "y": slice(first, end), "w": slice(tap, tap + 1)}[role]] = True
    return used
