"""A grouped layer on `xla`, as one whose groups have a width that cuDNN has a kernel for.

At other widths cuDNN runs group by group. So each group is padded with zeros, to a power of two. A filter gradient can
also merge neighbouring groups, and drop their products with each other. The other passes cannot: zeros between the
groups' filters would turn an infinity in one group into NaNs in the next.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jconv.algorithms.portable import common, xla
from jconv.algorithms.protocol import Problem, Traits, in_channels_last
from jconv.layout import Role
from jconv.spec import ROLES, ConvSpec

_WIDEST_MERGED = 64


@dataclasses.dataclass(frozen=True)
class Config:
    merged: int  # How many groups become one.


def _regroupings(problem: Problem) -> list[Config]:
    """Those that change the layer: padding alone, then as many groups as fit each wider power of two."""
    spec = problem.spec
    if spec.groups == 1 or spec.is_depthwise:
        return []
    most = _WIDEST_MERGED * spec.groups // spec.in_channels if problem.pass_name == "filter_grad" else 1
    counts = [n for n in range(1, most + 1) if spec.groups % n == 0]
    by_width = {_widened(spec, n).in_channels * n // spec.groups: n for n in counts}
    return [Config(n) for n in sorted({1, *by_width.values()}) if _widened(spec, n) != spec]


TRAITS = Traits(why_only_by_name=lambda problem: None if _regroupings(problem) else "it has no groups to pad or merge")


def why_not(problem: Problem) -> str | None:
    if problem.spec.is_integer:
        return "it takes floating point only"
    return common.why_not_symbolic(problem.spec) or xla.why_not(problem)


def configs(problem: Problem) -> Sequence[Config | None]:
    """None leaves a layer as it is, so that the name can be given to a whole network."""
    return _regroupings(problem) or [None]


def workspace_bytes(problem: Problem, config: Config | None) -> int:
    if config is None:
        return 0
    spec = problem.spec.replace(batch=common.images_per_step(problem.spec, common.Config()))
    wide = _widened(spec, config.merged)
    copies = [wide.shape(role) for role in ROLES["forward"] if wide.shape(role) != spec.shape(role)]
    return sum(map(math.prod, copies)) * max(spec.compute_dtype.itemsize, problem.out_dtype.itemsize)


def run(problem: Problem, config: Config | None, a: jax.Array, b: jax.Array) -> jax.Array:
    return _run_widened(problem, config, a, b) if config else xla.run(problem, None, a, b)


@in_channels_last
def _run_widened(problem: Problem, config: Config, a: jax.Array, b: jax.Array) -> jax.Array:
    role_a, role_b, role_out = ROLES[problem.pass_name]
    widen = functools.partial(_widen, problem.spec, config.merged)
    out = xla.run(problem.replace(spec=_widened(problem.spec, config.merged)), None, widen(role_a, a), widen(role_b, b))
    result = jax.ShapeDtypeStruct(problem.out_shape, out.dtype)
    return jax.linear_transpose(functools.partial(widen, role_out), result)(out)[0]


def _widened(spec: ConvSpec, merged: int) -> ConvSpec:
    groups = spec.groups // merged
    inputs, outputs = (1 << (n // groups - 1).bit_length() for n in (spec.in_channels, spec.out_channels))
    return spec.replace(groups=groups, in_channels=groups * inputs, out_channels=groups * outputs)


def _widen(spec: ConvSpec, merged: int, role: Role, array: jax.Array) -> jax.Array:
    """One of the layer's arrays as the widened layer's. It only copies and selects, so its transpose does too."""
    wide = _widened(spec, merged)
    if role == "w":  # From (..., input, output) to blocks along a diagonal.
        places = np.arange(spec.out_channels) // spec.multiplier % merged
        blocks = jnp.where(np.arange(merged)[:, None, None] == places, array[..., None, :, :], 0)
        array = blocks.reshape(*spec.taps, -1, spec.out_channels)
    array = array.reshape(*array.shape[:-1], wide.groups, array.shape[-1] // wide.groups)
    *leading, channels = wide.shape(role)
    edges = [(0, n - had) for n, had in zip((*leading, wide.groups, channels // wide.groups), array.shape)]
    return jnp.pad(array, edges).reshape(wide.shape(role))
