"""Launches a kernel from its lowered form, which comes from wherever is quickest.

Lowering kernels is most of a start, so `jconv.store` keeps their forms, and `workers` make the missing ones side by
side. `ahead` compiles each on another core.
"""

import concurrent.futures
import dataclasses
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir

from jconv import store
from jconv.algorithms import Device
from jconv.planning.plans import Kernel
from jconv.primitives import ahead, forms, workers
from jconv.primitives.forms import Order

_call_p = Primitive("jconv_stored_kernel")  # It exists only inside a lowering rule, so it needs no other rules.
_call_p.multiple_results = True
_call_p.def_abstract_eval(lambda *_, module, results: results)
_FEW = 4  # A program of no more kernels would be compiled before they were, and each twice.


@dataclasses.dataclass
class _Progress:
    launched: int = 0
    handed_out: dict[Order, concurrent.futures.Future[Any]] = dataclasses.field(default_factory=dict)


_PROGRESS: weakref.WeakKeyDictionary[ir.Module, _Progress] = weakref.WeakKeyDictionary()


def run(
    kernel: Kernel,
    *operands: jax.Array,
    program: ir.Module,
    for_export: bool,
    coming: Iterator[tuple[Kernel, Sequence[Any]]],
) -> list[jax.Array]:
    """`kernel.run(*operands)`, while `program` is lowered. A cold start gives the same program as a warm one.

    `coming` foretells the program's kernels and their operands. It is read only if this kernel must be lowered.
    """
    if (order := Order.of(kernel, operands, for_export)) is None:
        return kernel.run(*operands)
    progress, is_new = _PROGRESS.setdefault(program, _Progress()), False

    def lower() -> forms.Form:
        nonlocal is_new
        is_new = True
        lower_there = functools.partial(forms.lower_for_another, versions=store.versions())
        progress.handed_out |= workers.start(lower_there, _missing(coming, for_export))
        return workers.result(progress.handed_out.pop(order, None)) or order.lower()

    module, results = store.remembered(order, lower)
    progress.launched += 1
    device, cards = kernel.problem.device, Device.local("cuda")
    if list(cards) == [device] and not for_export and progress.launched > _FEW:
        (ahead.at_once if is_new else ahead.unless_cached)(module, cards[device])
    avals = tuple(ShapedArray(tuple(shape), jax.numpy.dtype(dtype)) for shape, dtype in results)
    return _call_p.bind(*operands, module=module, results=avals)


def _missing(coming: Iterator[tuple[Kernel, Sequence[Any]]], for_export: bool) -> Iterator[Order]:
    seen = set[Order]()
    for order in filter(None, (Order.of(kernel, operands, for_export) for kernel, operands in coming)):
        if order not in seen and not store.has(order):
            yield order
        seen.add(order)


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, module: str, results: Any) -> Any:
    context, parsed = ctx.module_context, ir.Module.parse(module)
    main: Any = ir.SymbolTable(parsed.operation)["main"]
    types = main.type.results
    name = mlir.merge_mlir_modules(context.module, "stored_kernel", parsed, dst_symtab=context.symbol_table)
    return func.CallOp(types, ir.FlatSymbolRefAttr.get(name), operands).results


mlir.register_lowering(_call_p, _lower)
