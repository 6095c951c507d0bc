"""Launches a kernel from its lowered form in `jconv.store`. Tracing and lowering kernels is most of a warm start."""

import importlib
import os
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir

from jconv import store
from jconv.planning.plans import Kernel

_call_p = Primitive("jconv_stored_kernel")  # It exists only inside a lowering rule, so it needs no other rules.
_call_p.multiple_results = True
_call_p.def_abstract_eval(lambda *_, module, results: results)


def run(kernel: Kernel, *operands: jax.Array) -> list[jax.Array]:
    """`kernel.run(*operands)`, while a program is lowered. A cold start gives the same program as a warm one."""
    if (
        not kernel.traits.opaque
        or kernel.problem.interpret
        or kernel.problem.device.platform != "cuda"
        or not store.folder()
    ):
        return kernel.run(*operands)
    # Importing it tells XLA where the kernels' runtime is, and defines the settings below.
    importlib.import_module("jax.experimental.pallas.mosaic_gpu")
    types = [jax.ShapeDtypeStruct(operand.shape, operand.dtype) for operand in operands]

    def lower() -> Any:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            lowered = jax.jit(kernel.run, keep_unused=True).trace(*types).lower(lowering_platforms=("cuda",))
        return lowered.as_text(), [(out.shape, out.dtype.name) for out in lowered.out_info]

    module, results = store.remembered([kernel, types, _settings()], lower)
    avals = tuple(ShapedArray(tuple(shape), jax.numpy.dtype(dtype)) for shape, dtype in results)
    return _call_p.bind(*operands, module=module, results=avals)


def _settings() -> list[Any]:
    """Those of Pallas and Mosaic, which can change what a kernel is lowered to."""
    named = {**os.environ, **jax.config.values}
    return sorted(item for item in named.items() if any(word in item[0].lower() for word in ("pallas", "mosaic")))


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, module: str, results: Any) -> Any:
    context, parsed = ctx.module_context, ir.Module.parse(module)
    types = ir.SymbolTable(parsed.operation)["main"].type.results
    name = mlir.merge_mlir_modules(context.module, "stored_kernel", parsed, dst_symtab=context.symbol_table)
    return func.CallOp(types, ir.FlatSymbolRefAttr.get(name), operands).results


mlir.register_lowering(_call_p, _lower)
