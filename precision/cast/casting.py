"""Runs a program as it was painted."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jconv import erfc
from jconv.ir import spellings
from jconv.ir.interpreter import Interpreter, Rule, located
from jconv.ir.program import Op, Program, Value
from jconv.rounding import FULL_PRECISION_SCOPE
from jconv.transforms import products
from jconv.transforms.products import PRODUCTS, at_highest_precision, factors
from jconv.transforms.routing import Router
from jconv.transforms.unfuse import unfused
from precision.cast import painted_dtypes, rematerialisation, repeats
from precision.cast.painting import CUSTOM_CALLS, Colour, Painting, is_float32, paint
from precision.pins import Pins

_BROADCASTING = frozenset(["add", "add_any", "sub", "max", "min", "clamp"])

Held = tuple[Value, bool]
"""A value, and whether in half."""


class Caster(Router):
    """Holds each value in the dtype that it was painted, and casts it where an op wants the other."""

    def __init__(self, painting: Painting, recompute: bool = True) -> None:
        self._painting, self._half, self._recompute = painting, painting.policy.dtype, recompute

    def run(self, program: Program, args: Sequence[Any]) -> list[Any]:
        painting = self._painting
        arrays = {(value, painting.is_half(value)): arg for value, arg in zip(program.inputs, args)}
        outputs = list(zip(program.outputs, painting.returns.get(program, [False] * len(program.outputs))))
        # A program that has been differentiated already has chosen what it saves.
        if not self._recompute or any(op.is_backward for op in program.ops):
            self._run_ops(program.ops, arrays)
            return [self._read(arrays, *held) for held in outputs]

        runs = list(rematerialisation.split(painted_dtypes.fused(program, painting), painting))
        last_read = {held: i for i, (ops, _) in enumerate(runs) for held in self._sources(ops)}
        last_read.update(dict.fromkeys((self._source(*held) for held in outputs), len(runs)))
        for i, (ops, recomputed) in enumerate(runs):
            if recomputed:
                made = [(value, half) for op in ops for value in op.outputs for half in (False, True)]
                self._run_recomputed(ops, arrays, [held for held in made if last_read.get(held, i) > i])
            else:
                self._run_ops(ops, arrays)
        return [self._read(arrays, *held) for held in outputs]

    def _run_recomputed(self, ops: Sequence[Op], arrays: dict[Held, Any], results: Sequence[Held]) -> None:
        made = {value for op in ops for value in op.outputs}
        is_given = lambda held: held[0].constant is None or held in arrays  # A constant may have been made anew.
        operands = [held for held in self._sources(ops) if held[0] not in made and is_given(held)]

        def run(*args: Any) -> list[Any]:
            inner = dict(zip(operands, args))
            self._run_ops(ops, inner)
            return [self._read(inner, *held) for held in results]

        recomputing = jax.checkpoint(
            run, policy=rematerialisation.saving_statistics(ops), prevent_cse=rematerialisation.is_costly(ops)
        )
        arrays.update(zip(results, recomputing(*(self._read(arrays, *held) for held in operands))))

    def _run_ops(self, ops: Iterable[Op], arrays: dict[Held, Any]) -> None:
        for op in ops:
            with located(op):
                self._run_op(op, arrays)

    def _run_op(self, op: Op, arrays: dict[Held, Any]) -> None:
        args = [self._operand(arrays, op, i) for i in range(len(op.inputs))]
        for value, result in zip(op.outputs, self.apply(op, args)):
            half = self._painting.is_half(value)
            arrays.pop((value, not half), None)  # A fused op may make a value anew, for its gradient's sake.
            arrays[value, half] = _cast(result, self._half) if half else result
        if op.name == "convert_element_type" and op.inputs[0].aval.dtype == self._half and is_float32(op.outputs[0]):
            arrays[op.outputs[0], True] = args[0]

    def apply(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        choice = self._painting.choices[op]
        if op.bodies and op.bodies[0].program in self._painting.returns:
            if self._recompute and (relu := spellings.stock_relu(op)):
                return [_cast(relu(args[0]), *self.result_dtypes(op))]
            return super().apply(op, args) if self.enters(op) else op.bind(args)
        if not choice.half:
            return self._in_float32(op, args)
        if op.name in PRODUCTS:
            out_dtypes = [self._half if self._painting.is_half(value) else jnp.float32 for value in op.outputs]
            return products.in_half(op, args, self._half, out_dtypes)
        if op.name == "convert_element_type":
            return args
        if repeats.may_repeat(op):
            return [repeats.summing_in_float32(op, *args)]
        return op.bind(args, **({"out_dtype": None} if op.params.get("out_dtype") else {}))

    def _in_float32(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        if not any(inner in self._painting.kept for inner in op.walk()):
            is_free = op.name == "erfc" and is_float32(op.inputs[0]) and FULL_PRECISION_SCOPE not in op.scopes
            if is_free and op.inputs[0] in self._painting.activations:
                return [erfc.erfc(args[0])]
            return Router().apply(op, args)
        # The scope tells an autocast around this one that the op is pinned.
        with jax.named_scope(FULL_PRECISION_SCOPE):
            return Exact().apply(op, args)

    def enters(self, op: Op) -> bool:
        return any(
            inner.name in PRODUCTS
            or (inner.name in CUSTOM_CALLS and inner.name != "custom_jvp_call")
            or inner in self._painting.kept
            or self._painting.touches_half(inner)
            for inner in op.walk()
        )

    def result_dtypes(self, op: Op) -> list[Any]:
        halves = self._painting.returns[op.bodies[0].program]
        return [self._half if half else value.dtype for value, half in zip(op.outputs, halves)]

    def run_rule(self, program: Program, args: Sequence[Any], dtypes: Sequence[Any]) -> list[Any]:
        policy, program = self._painting.policy, unfused(program)
        # What else arrives in float32 may be a residual of any range.
        colours = [Colour.HALF if jax.typeof(arg).dtype == self._half else Colour.WIDE for arg in args]
        exact = [dtype is not None and dtype == jnp.float32 for dtype in dtypes]
        painting = paint(program, policy, Pins(program).kept(policy), colours, exact)
        painting.warn_of_what_is_left()
        painting.returns[program] = tuple(
            half if dtype is None else is_float32(value) and dtype == self._half
            for value, dtype, half in zip(program.outputs, dtypes, painting.returns[program])
        )
        return Caster(painting, recompute=False).run(program, args)

    def _wants_half(self, op: Op, index: int) -> bool:
        choice, value = self._painting.choices[op], op.inputs[index]
        if choice.half and not self._painting.computes_in_half(op):
            return False
        # jconv rounds a filter itself, and then sums and returns its gradient in float32.
        if index in products.FILTER_OPERANDS.get(op.name, ()) and value not in self._painting.activations:
            return choice.reads[index] and products.wants_a_half_filter(op, self._half)
        return choice.reads[index]

    def _operand(self, arrays: dict[Held, Any], op: Op, index: int) -> Any:
        value, half = op.inputs[index], self._wants_half(op, index)
        if half and op.name in _BROADCASTING and self._painting.colours[value] is not Colour.CONSTANT:
            whole = op.outputs[0].aval
            if value.aval.shape != whole.shape:
                # Broadcast first, so that a bias's gradient is summed in float32.
                return _cast(_broadcast(self._read(arrays, value, False), whole), self._half)
        return self._read(arrays, value, half)

    def _read(self, arrays: dict[Held, Any], value: Value, half: bool) -> Any:
        if (value, half) in arrays:
            return arrays[value, half]
        if value.constant is not None:
            return _cast(value.constant, self._half) if half else value.constant
        array = _cast(arrays[value, not half], self._half if half else jnp.float32)
        # A weight is cast for each use, and XLA merges the casts: shared, its gradients would be added up in half.
        if not half or value in self._painting.activations:
            arrays[value, half] = array
        return array

    def _source(self, value: Value, half: bool) -> Held:
        """The form of `value` that must be at hand to read it."""
        return value, self._painting.is_half(value) or (half and value in self._painting.activations)

    def _sources(self, ops: Iterable[Op]) -> list[Held]:
        found = (self._source(value, self._wants_half(op, i)) for op in ops for i, value in enumerate(op.inputs))
        return list(dict.fromkeys(found))


def _exact_product(_: Interpreter, op: Op, args: Sequence[Any]) -> Sequence[Any]:
    return products.routed(op, args, **at_highest_precision(op) if all(map(is_float32, factors(op))) else {})


class Exact(Router):
    """Runs pinned ops."""

    rules: ClassVar[Mapping[str, Rule]] = dict.fromkeys(PRODUCTS, _exact_product)


def _cast(array: Any, dtype: Any) -> Any:
    if not isinstance(array, jax.Array) and np.ndim(array) == 0:
        return np.asarray(array, dtype)
    return array if array.dtype == dtype else lax.convert_element_type(jnp.asarray(array), dtype)


def _broadcast(array: Any, aval: Any) -> Any:
    sharding = aval.sharding if any(aval.sharding.spec) else None
    return lax.broadcast_in_dim(array, aval.shape, range(np.ndim(array)), out_sharding=sharding)
