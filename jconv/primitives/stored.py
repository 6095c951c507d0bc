"""Lowers a kernel apart from its program, for its own card, and launches it from that form.

`jconv.store` keeps the form, because tracing and lowering kernels is most of a warm start. And `ahead` compiles it
on another core, because compiling them is most of a cold one.
"""

import contextlib
import importlib
import itertools
import os
import weakref
from collections.abc import Iterator
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir

from jconv import compat, store
from jconv.algorithms import Device
from jconv.algorithms.mosaic.arch import HOPPER, Arch
from jconv.errors import UnsupportedError
from jconv.planning.plans import Kernel
from jconv.primitives import ahead

_call_p = Primitive("jconv_stored_kernel")  # It exists only inside a lowering rule, so it needs no other rules.
_call_p.multiple_results = True
_call_p.def_abstract_eval(lambda *_, module, results: results)
_FEW = 4  # A program of no more kernels would be compiled before they were, and each twice.
_COUNTS: weakref.WeakKeyDictionary[ir.Module, Iterator[int]] = weakref.WeakKeyDictionary()


def run(kernel: Kernel, *operands: jax.Array, program: ir.Module, for_export: bool) -> list[jax.Array]:
    """`kernel.run(*operands)`, while `program` is lowered. A cold start gives the same program as a warm one."""
    device = kernel.problem.device
    if not kernel.traits.opaque or kernel.problem.interpret or device.platform != "cuda":
        return kernel.run(*operands)
    # Left alone, Mosaic lowers for the default card, and without one for Hopper.
    cards = Device.local("cuda")
    all_hopper = {card.compute_capability for card in (device, *cards)} <= {None, HOPPER}
    if all_hopper and for_export:
        return kernel.run(*operands)
    # Importing it tells XLA where the kernels' runtime is, and defines the settings below.
    importlib.import_module("jax.experimental.pallas.mosaic_gpu")
    types = [jax.ShapeDtypeStruct(operand.shape, operand.dtype) for operand in operands]
    is_new = False

    def lower() -> Any:
        nonlocal is_new
        is_new = True
        card = None if all_hopper else compat.abstract_card(device.compute_capability or HOPPER, device.cores)
        jitted = jax.jit(kernel.run, keep_unused=True)
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=card)), _hinting(device):
            if for_export:  # That is a form which later versions of JAX can load.
                exported = jax.export.export(jitted, platforms=["cuda"])(*types)
                text, results = exported.mlir_module(), exported.out_avals
            else:
                lowered = jitted.trace(*types).lower(lowering_platforms=("cuda",))
                text, results = lowered.as_text(), lowered.out_info
        return text, [(out.shape, out.dtype.name) for out in results]

    module, results = store.remembered([kernel, types, for_export, _settings()], lower)
    if list(cards) == [device] and not for_export and next(_COUNTS.setdefault(program, itertools.count())) >= _FEW:
        (ahead.at_once if is_new else ahead.unless_cached)(module, cards[device])
    avals = tuple(ShapedArray(tuple(shape), jax.numpy.dtype(dtype)) for shape, dtype in results)
    return _call_p.bind(*operands, module=module, results=avals)


@contextlib.contextmanager
def _hinting(device: Device) -> Iterator[None]:
    """Mosaic holds every kernel to the shared memory of this machine's first card, whichever it is meant for."""
    try:
        yield
    except ValueError as error:
        first = next(iter(Device.local("cuda")), device)
        if Arch.of(first).smem_bytes >= Arch.of(device).smem_bytes:
            raise
        raise UnsupportedError(
            f"JAX cannot lower this kernel for a card with more shared memory than this machine's first, the "
            f"{first.kind}; hide that card, with CUDA_VISIBLE_DEVICES or, to export, with JAX_PLATFORMS=cpu"
        ) from error


def _settings() -> list[Any]:
    """Those of Pallas and Mosaic, which can change what a kernel is lowered to."""
    named = {**os.environ, **jax.config.values}
    return sorted(item for item in named.items() if any(word in item[0].lower() for word in ("pallas", "mosaic")))


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, module: str, results: Any) -> Any:
    context, parsed = ctx.module_context, ir.Module.parse(module)
    main: Any = ir.SymbolTable(parsed.operation)["main"]
    types = main.type.results
    name = mlir.merge_mlir_modules(context.module, "stored_kernel", parsed, dst_symtab=context.symbol_table)
    return func.CallOp(types, ir.FlatSymbolRefAttr.get(name), operands).results


mlir.register_lowering(_call_p, _lower)
