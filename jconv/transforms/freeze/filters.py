"""Builds the spectra, bands and tiles of constant filters in the program, where they can be computed once."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jconv import primitives
from jconv.algorithms import Device
from jconv.errors import UnsupportedError
from jconv.ir.interpreter import Interpreter
from jconv.ir.program import Op, Program, Value
from jconv.planning.tuning import checker, tuner
from jconv.primitives.requests import requests
from jconv.transforms.freeze.constants import ConstantReader, Constants, needed

_LAYERS = (primitives.forward_p, primitives.input_grad_p, primitives.fused_p, primitives.quantized_p)


class FilterPreparer(ConstantReader):
    """Brings into the program what lowering would do to each constant filter."""

    def __init__(self) -> None:
        self._constant: set[Value] = set()

    def run(self, program: Program, args: Sequence[Any]) -> list[Any]:
        self._constant |= Constants.of_call(program, args).values
        return super().run(program, args)

    def apply(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        takes_a_filter = op.eqn.primitive in _LAYERS and len(op.outputs) == 1
        if not takes_a_filter or op.inputs[1] not in self._constant or primitives.spec_of(op.params).is_empty:
            return super().apply(op, args)
        args = [args[0], jnp.asarray(args[1]).astype(primitives.spec_of(op.params).compute_dtype), *args[2:]]
        device = Device.of()
        (request,) = requests(op.eqn.primitive, list(map(jax.typeof, args)), op.params, device, 1)
        if request.placement.mesh is not None or not request.is_measurable:
            return op.bind(args)
        try:
            tuner.measure_on_a_miss(request)
            plan = checker.trusted_plan(request)
        except UnsupportedError:  # It may be meant for export to another platform. If not, lowering will say so.
            return op.bind(args)
        if not plan.kernels[0].traits.prepares_filter and op.eqn.primitive is not primitives.quantized_p:
            return op.bind(args)
        layer = lambda *arrays: op.bind(arrays)[0]
        planned = lambda *arrays: plan.run(*arrays)[0].astype(op.outputs[0].dtype)
        arrays = list(map(lax.stop_gradient, args))
        here = _after_preparing(planned, arrays, [value in self._constant for value in op.inputs])
        y = lax.platform_dependent(*arrays, default=layer, **{device.platform: here})
        return [primitives.prepared_p.bind(y, *args, layer=layer)]


def _after_preparing(f: Callable[..., jax.Array], args: Sequence[Any], fixed: Sequence[bool]) -> Callable[..., Any]:
    """The rest of `f`, once its constant part has been traced here. In a branch, that would be compiled on its own."""
    program = Program.from_jaxpr(jax.make_jaxpr(f)(*args))
    given = dict(itertools.compress(zip(program.inputs, args), fixed))
    ops, made = Constants(program, given).remainder()
    prepared = Interpreter().run(Program(list(given), needed(program.ops, made, given)[0], made), list(given.values()))
    rest = Program([*program.inputs, *made], ops, program.outputs)
    return lambda *arrays: Interpreter().run(rest, [*arrays, *prepared])[0]
