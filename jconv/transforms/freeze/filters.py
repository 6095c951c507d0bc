"""Builds the spectra and band matrices of constant filters in the program, where they can be computed once."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jconv import primitives
from jconv.algorithms import Device
from jconv.errors import UnsupportedError
from jconv.ir.program import Op, Program, Value
from jconv.planning.tuning import checker, tuner
from jconv.primitives.requests import requests
from jconv.transforms.freeze.constants import ConstantReader, Constants


class FilterPreparer(ConstantReader):
    """Brings into the program what lowering would do to each constant filter."""

    def __init__(self) -> None:
        self._constant: set[Value] = set()

    def run(self, program: Program, args: Sequence[Any]) -> list[Any]:
        self._constant |= Constants.of_call(program, args).values
        return super().run(program, args)

    def apply(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        takes_a_filter = op.eqn.primitive in (primitives.forward_p, primitives.input_grad_p)
        if not takes_a_filter or op.inputs[1] not in self._constant or op.params["spec"].is_empty:
            return super().apply(op, args)
        x, w = args[0], jnp.asarray(args[1]).astype(op.params["spec"].compute_dtype)
        device = Device.of()
        (request,) = requests(op.eqn.primitive, [jax.typeof(x), jax.typeof(w)], op.params, device, 1)
        if request.placement.mesh is not None or not request.is_measurable:
            return op.bind([x, w])
        try:
            tuner.measure_on_a_miss(request)
            (kernel,) = checker.trusted_plan(request).kernels
        except UnsupportedError:  # It may be meant for export to another platform. If not, lowering will say so.
            return op.bind([x, w])
        if not kernel.traits.prepares_filter:
            return op.bind([x, w])
        layer = lambda x, w: op.bind([x, w])[0]
        here = lambda x, w: kernel.run(x, w)[0].astype(op.params["out_dtype"])
        y = lax.platform_dependent(lax.stop_gradient(x), w, default=layer, **{device.platform: here})
        return [_with_derivative_of(layer, y, x, w)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_derivative_of(layer: Callable[..., jax.Array], y: jax.Array, x: jax.Array, w: jax.Array) -> jax.Array:
    """`y`, which an algorithm made as `layer(x, w)`. Its own ops round, or are kernels, so they give no derivative."""
    return y


@_with_derivative_of.defjvp
def _layer_jvp(layer: Callable[..., jax.Array], primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _with_derivative_of(layer, *primals), layer(tangents[1], primals[2])
