"""Runs a program with all its half arithmetic in float32."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jconv import compat
from jconv.ir.interpreter import Interpreter
from jconv.ir.program import Op, Program
from jconv.transforms.products import at_highest_precision
from precision.cast.painting import CUSTOM_CALLS
from precision.policy import LISTS, PRODUCTS, Policy

HALVES = np.dtype(np.float16), np.dtype(jnp.bfloat16)
_FLOAT32 = np.dtype(np.float32)
_HALF_PRESETS = dict(zip(("F16_F16_F16", "BF16_BF16_BF16", "F16_F16_F32", "BF16_BF16_F32"), 2 * HALVES))
_NEED_THEIR_DTYPE = {"bitcast_convert_type", "nextafter", "rng_uniform"}


class Lifted(Interpreter):
    """Holds every half value in float32, and multiplies at the highest precision.

    Nothing differentiates the result, so a custom derivative is just its function.
    """

    multiplies_exactly = True

    def run(self, program: Program, args: Sequence[Any]) -> list[Any]:
        return list(map(widened, super().run(program, args)))

    def enters(self, op: Op) -> bool:
        return True

    def apply(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        args = list(map(widened, args))
        if op.name in CUSTOM_CALLS and op.bodies:
            return self.call(op, args)
        return super().apply(op, args) if op.bodies else self.compute(op, args)

    def call(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        """Runs the function of a custom derivative."""
        return self.run(op.bodies[0].program, args)

    def compute(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        """Runs an op that holds no others, on widened operands."""
        if has_half(op) and not can_lift(op):
            return as_written(op, args)
        lifted = {key: _lifted(value) for key, value in op.params.items()} if has_half(op) else {}
        changes = {key: value for key, value in lifted.items() if value is not op.params[key]}
        if op.name in PRODUCTS and is_float(args[0]) and self.multiplies_exactly:
            changes |= at_highest_precision(op)
        if (
            op.name in PRODUCTS
            and (spec := changes.get("spec", op.params.get("spec")))
            and spec.compute_dtype in HALVES
        ):
            changes["spec"] = spec.replace(compute_dtype=_FLOAT32)
        return op.bind(args, **changes)


def as_written(op: Op, args: Sequence[Any]) -> list[Any]:
    """Runs `op` in its own dtypes, between widened operands and results."""
    own = [arg.astype(value.aval.dtype) if is_half(value.aval) else arg for arg, value in zip(args, op.inputs)]
    return list(map(widened, op.bind(own)))


def is_half(aval: Any) -> bool:
    return getattr(aval, "dtype", None) in HALVES


def is_float(array: Any) -> bool:
    """Whether `array`, or the array that it is the type of, holds real floats."""
    return not isinstance(array, jax.Ref) and jnp.issubdtype(getattr(array, "dtype", bool), jnp.floating)


def multiplies_in(op: Op) -> np.dtype | None:
    """The dtype that a product is told to round its operands to, by its spec or by the name of an algorithm."""
    if "spec" in op.params:
        return op.params["spec"].compute_dtype
    preset = op.params.get("precision")
    return _HALF_PRESETS.get(preset.name) if isinstance(preset, jax.lax.DotAlgorithmPreset) else None


def halves_made(op: Op) -> set[np.dtype]:
    """The half dtypes that `op` computes in or gives."""
    computed = [multiplies_in(op)] if op.name in PRODUCTS else []
    given = [value.aval.dtype for value in op.outputs if is_half(value.aval)]
    return {*given, *(dtype for dtype in computed if dtype is not None and dtype in HALVES)}


def halves_used(op: Op) -> set[np.dtype]:
    return halves_made(op) | {value.aval.dtype for value in op.inputs if is_half(value.aval)}


def product_dtypes(program: Program) -> set[np.dtype]:
    """The half dtypes that `program` multiplies in."""
    return {dtype for op in program.walk() if op.name in PRODUCTS for dtype in halves_used(op)}


def has_half(op: Op) -> bool:
    return bool(halves_used(op))


def widened(array: Any) -> Any:
    return jnp.asarray(array, jnp.float32) if is_half(array) and not isinstance(array, jax.Ref) else array


def can_lift(op: Op) -> bool:
    """An unknown primitive may be tied to its dtypes, as a kernel or a callback is. So is a write to a half ref."""
    has_ref = any(not isinstance(value.aval, jax.core.ShapedArray) for value in [*op.inputs, *op.outputs])
    is_opaque = any(core.jaxprs_in_params(op.params)) and not op.name.startswith(("scatter", "reduce"))
    return op.name in _known_primitives() and not has_ref and not is_opaque


@functools.cache
def _known_primitives() -> set[str]:
    public = {each.name for each in vars(core.primitives).values() if isinstance(each, core.Primitive)}
    listed = (getattr(Policy(), name) for name in LISTS)
    return public.union(*listed, ["pvary", "psum_invariant"]) - _NEED_THEIR_DTYPE


def _lifted(parameter: Any) -> Any:
    if isinstance(parameter, np.dtype) and parameter in HALVES:
        return _FLOAT32
    if isinstance(parameter, core.Jaxpr):  # How a scatter or a reduction combines two numbers.
        program = Program.from_jaxpr(parameter)
        avals = [v.aval.update(dtype=_FLOAT32) if is_half(v.aval) else v.aval for v in program.inputs]
        return compat.open_jaxpr(jax.make_jaxpr(lambda *args: Lifted().run(program, args))(*avals))[0]
    return parameter
