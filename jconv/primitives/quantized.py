"""The primitive of a `QuantizedWork`. All its rules but lowering and `vmap` fall back on its entry in `COMPOSITES`."""

import functools
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive

from jconv.planning.options import Options
from jconv.primitives import sharding
from jconv.primitives.passes import COMPOSITES, convolve
from jconv.quantized_work import QuantizedWork
from jconv.work import Arrays

quantized_p = Primitive("jconv_quantized")
quantized_p.multiple_results = True


def convolve_quantized(work: QuantizedWork, arrays: Arrays, options: Options) -> jax.Array:
    operands = sharding.varying_alike(*(arrays[name] for name in work.operands))
    return quantized_p.bind(*operands, work=work, options=options)[0]


def _composition(*operands: jax.Array, work: QuantizedWork, options: Options) -> list[jax.Array]:
    forward = functools.partial(convolve, "forward", spec=work.spec, out_dtype=work.spec.sum_dtype, options=options)
    results = work.reference(dict(zip(work.operands, operands)), lambda bare: {"y": forward(bare["x"], bare["w"])})
    return [results["y"]]


def _types(x: ShapedArray, w: ShapedArray, *_: ShapedArray, work: QuantizedWork, options: Options) -> list[Any]:
    return [sharding.result_type("forward", work.spec, x, w, work.dtype("y"))]


COMPOSITES[quantized_p] = _composition
quantized_p.def_abstract_eval(_types)
