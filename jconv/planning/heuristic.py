"""The order in which algorithms are preferred when nothing was measured: a few rules on shape and hardware."""

import math

from jconv import algorithms
from jconv.algorithms import Problem
from jconv.algorithms.portable import xla
from jconv.norms import Norm

# Whatever the rules leave out follows in this order, for when those that they name refuse.
_FALLBACKS = ("xla", "shifts", "matmul")

# Products per input cell from which bands beat direct sums, and from which transforms beat bands.
_CPU_PRODUCTS = (150, 200)
_GPU_PRODUCTS = (81, 200)
_GPU_HALF_PRODUCTS = (27, 1000)


def ranking(problem: Problem) -> list[str]:
    """Every algorithm, the expected fastest first. The planner takes the first that accepts the problem."""
    if isinstance(problem.work, Norm):
        return list(dict.fromkeys([*kernels(problem), *algorithms.NORM_NAMES]))
    preferred = []
    if not problem.spec.replace(batch=1).is_symbolic:
        if problem.interpret or problem.device.compute_capability:  # A card that is unknown may not run kernels.
            preferred = [*kernels(problem), *_on_gpu(problem)]
        elif rules := _RULES.get(problem.device.platform):
            preferred = rules(problem)
    return list(dict.fromkeys([*preferred, *_FALLBACKS, *algorithms.NAMES]))


def kernels(problem: Problem) -> list[str]:
    """Those that expect to beat the portable algorithms."""
    names = algorithms.names_for(problem.work)
    priorities = {name: algorithms.load(name, problem.work).TRAITS.priority(problem) for name in names}
    return sorted(filter(priorities.get, priorities), key=lambda name: -priorities[name])


def _for_large_filters(problem: Problem, least_products: tuple[int, int]) -> list[str]:
    """The planner passes over `fft` unless the options allow it."""
    return [name for name, least in zip(("banded", "fft"), least_products) if problem.products_per_cell > least][::-1]


def _on_cpu(problem: Problem) -> list[str]:
    spec = problem.spec
    if not spec.is_dense:
        return [*_for_large_filters(problem, _CPU_PRODUCTS), "shifts"]
    if spec.is_integer:  # XLA's integer convolution is a plain loop.
        return ["matmul"]
    if problem.pass_name == "input_grad" and max(spec.stride) > 1:
        # XLA multiplies the zeros between the cells of `dy`, except in small plain filters of up to two axes.
        plain = spec.rank <= 2 and spec.groups == 1 and max(spec.dilation) == 1 and math.prod(spec.taps) < 64
        return ["xla" if plain else "matmul"]
    return ["xla", "matmul"]


def _on_gpu(problem: Problem) -> list[str]:
    spec = problem.spec
    if spec.is_dense:
        return ["matmul", "xla"] if xla.launch_us(problem) else ["xla", "matmul"]
    if xla.has_fast_depthwise_kernel(spec):
        # Of those, only the 7x7 filter gradient has no float32 version.
        missing = problem.pass_name == "filter_grad" and spec.taps == (7, 7) and problem.out_dtype.itemsize > 2
        return [*["banded"] * (spec.compute_dtype.itemsize == 2), "shifts"] if missing else ["xla"]
    large = _for_large_filters(problem, _GPU_HALF_PRODUCTS if spec.compute_dtype.itemsize == 2 else _GPU_PRODUCTS)
    # cuDNN's general kernel loses to slices, unless they are many. Its filter gradient does only in 1-D or dilated.
    if problem.pass_name != "filter_grad":
        return [*large, "shifts" if problem.products_per_cell <= 64 else "xla"]
    return [*large, "shifts" if math.prod(spec.taps) <= 32 and (spec.rank == 1 or max(spec.dilation) > 1) else "xla"]


_RULES = {"cpu": _on_cpu, "cuda": _on_gpu}
