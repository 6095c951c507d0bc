"""The order in which algorithms are preferred when nothing was measured: a few rules on shape and hardware."""

import math

from jconv import algorithms
from jconv.algorithms import Problem
from jconv.algorithms.portable import xla
from jconv.spec import ConvSpec

# Whatever the rules leave out follows in this order, for when those that they name refuse.
_FALLBACKS = ("xla", "shifts", "matmul")

# Bands and transforms cost much the same for any filter. These are the products per input cell that cost as much.
_BANDED_PRODUCTS = 120
_GPU_FFT_PRODUCTS = 81
_CPU_FFT_PRODUCTS = 200
_FEW_PRODUCTS = 4  # Windows that hardly overlap, as in pooling: the copies into bands' layout would outweigh the sums.


def ranking(problem: Problem) -> list[str]:
    """Every algorithm, the expected fastest first. The planner takes the first that accepts the problem."""
    if problem.spec.replace(batch=1).is_symbolic:
        preferred = []
    elif problem.avoids_cudnn:  # Each call to it cuts XLA's CUDA graph in two, at the host's cost.
        preferred = ["matmul"]
    elif problem.interpret or problem.device.compute_capability:  # A card that is absent may not run kernels.
        preferred = [*_kernels(problem), *_on_gpu(problem)]
    elif problem.device.platform == "cpu":
        preferred = _on_cpu(problem)
    elif problem.device.platform == "cuda":
        preferred = _on_gpu(problem)
    else:
        preferred = []
    return list(dict.fromkeys([*preferred, *_FALLBACKS, *algorithms.NAMES]))


def _is_dense(spec: ConvSpec) -> bool:
    """A layer with one input channel is depthwise in form, but a matrix product in substance."""
    return not spec.is_depthwise or spec.groups == 1


def _products_per_cell(problem: Problem) -> float:
    """What direct sums take for each input cell. Bands and transforms pay for all cells, however few the outputs."""
    spec = problem.spec
    if problem.pass_name == "input_grad":
        return math.prod(spec.taps) / math.prod(spec.stride)
    return math.prod(spec.taps) * math.prod(spec.out_size) / max(math.prod(spec.size), 1)


def _on_cpu(problem: Problem) -> list[str]:
    spec = problem.spec
    if not _is_dense(spec):
        return ["fft", "shifts"] if _products_per_cell(problem) > _CPU_FFT_PRODUCTS else ["shifts"]
    if problem.pass_name == "input_grad" and max(spec.stride) > 1:
        # XLA multiplies the zeros between the cells of `dy`, except in small plain filters of up to two axes.
        plain = spec.rank <= 2 and spec.groups == 1 and max(spec.dilation) == 1 and math.prod(spec.taps) < 64
        return ["xla" if plain else "matmul"]
    return ["xla", "matmul"]


def _kernels(problem: Problem) -> list[str]:
    spec = problem.spec
    if _is_dense(spec):
        return []
    if math.prod(spec.taps) <= 81 or _products_per_cell(problem) <= _FEW_PRODUCTS:
        return ["pallas_rows"]
    # Tensor cores take 16 images and 16 columns at a time, whether or not there are so many.
    counts = [spec.size[-1]] if spec.is_symbolic else [spec.size[-1], spec.batch]
    filled = math.prod(n / (n + -n % 16) for n in counts)
    if _products_per_cell(problem) * filled > _BANDED_PRODUCTS:
        return ["pallas_banded", "pallas_rows"]
    return ["pallas_rows", "pallas_banded"]


def _on_gpu(problem: Problem) -> list[str]:
    spec = problem.spec
    if _is_dense(spec):
        return ["xla", "matmul"]
    if _products_per_cell(problem) > _GPU_FFT_PRODUCTS:
        return ["fft"]
    if xla.has_fast_depthwise_kernel(spec):
        # Of those, only the 7x7 filter gradient has no float32 version.
        missing = problem.pass_name == "filter_grad" and spec.taps == (7, 7) and problem.out_dtype.itemsize > 2
        return ["shifts" if missing else "xla"]
    # cuDNN's general kernel loses to slices, unless they are many. Its filter gradient does only in 1-D or dilated.
    if problem.pass_name != "filter_grad":
        return ["shifts" if _products_per_cell(problem) <= 64 else "xla"]
    return ["shifts" if math.prod(spec.taps) <= 32 and (spec.rank == 1 or max(spec.dilation) > 1) else "xla"]
