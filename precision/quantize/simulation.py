"""The network in float32: as it is, for a reference, and with each layer's rounding on a switch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jconv
from jconv import activations
from jconv.ir.interpreter import Interpreter
from jconv.ir.program import Op, Program, Value
from jconv.rounding import round_to
from jconv.transforms.freeze.constants import untuned_jit
from jconv.transforms.products import PRODUCTS, at_highest_precision, factors
from precision.quantize import calibration, int8
from precision.quantize.calibration import Calibrated, Grid, Observations, Seen
from precision.quantize.int8 import Plan
from precision.quantize.layers import Read, along
from precision.quantize.network import Network

_EXACT, _HALF, _INT8, _INT8_WITH_RESIDUAL = range(4)


class Simulation:
    """Compiles each of its two programs once for a network."""

    def __init__(self, half: np.dtype, batches: int) -> None:
        self._observe = functools.cache(lambda network: untuned_jit(functools.partial(_observe, network, batches)))
        self._half = half
        self._switched: dict[Network, Any] = {}

    def observe(self, network: Network, args: Sequence[Any]) -> tuple[list[Any], Observations]:
        """The exact outputs, and what each layer read."""
        return jax.device_get(self._observe(network)(args))

    def run(self, network: Network, calibrated: Plan, modes: np.ndarray, args: Sequence[Any]) -> list[Any]:
        if network not in self._switched:
            self._switched[network] = untuned_jit(functools.partial(_switched, network, calibrated, self._half))
        return self._switched[network](modes, {number: each.offsets for number, each in calibrated.items()}, args)


def modes(network: Network, plan: Plan, in_half: Collection[int]) -> np.ndarray:
    """How each product rounds under `plan`. With 0 in its place, it does not."""
    held, found = int8.held(network, plan), np.full(len(network.products), _EXACT)
    found[list(in_half)] = _HALF
    for number in plan:
        residual = network.layers[number].residual
        found[number] = _INT8_WITH_RESIDUAL if residual and residual.value in held else _INT8
    return found


def _observe(network: Network, batches: int, args: Sequence[Any]) -> tuple[list[Any], Observations]:
    program, reads = network.program, calibration.reads(network)
    outputs = [*(read.value for read in reads.values()), *program.outputs]
    arrays = _Rounder({}, None).run(Program(program.inputs, program.ops, outputs), args)
    return arrays[len(reads) :], {
        key: Seen.of(read, array, batches) for (key, read), array in zip(reads.items(), arrays)
    }


def _switched(
    network: Network,
    calibrated: Plan,
    half: np.dtype,
    modes: jax.Array,
    offsets: Mapping[int, Any],
    args: Sequence[Any],
) -> list[Any]:
    """Rounding commutes with the moves between layers, so an array may as well be rounded where it is read."""

    def compute(number: int, arrays: Mapping[Value, Any]) -> list[jax.Array]:
        layer, grids, mode = network.layers[number], calibrated[number], modes[number]
        grids = grids._replace(offsets=offsets[number])  # As constants, they would be compiled in.
        read = lambda each: jnp.reshape(arrays[each.value], each.shape).astype(jnp.float32)
        operands: list[Callable[..., Any]] = [
            lambda *operands: operands,
            lambda x, w, bias: (round_to(x, half), round_to(w, half), bias),
            functools.partial(_as_in_int8, layer.x, grids),
        ]
        x, w, bias = lax.switch(jnp.minimum(mode, _INT8), operands, read(layer.x), *layer.folded(arrays))
        y = jconv.conv(x, w, bias, precision="highest", **layer.keywords)
        if layer.residual:
            residual = read(layer.residual)
            if grid := grids.residual:
                steps = _steps(residual, layer.residual, grid)
                rounded = steps * along(grid.scale, layer.residual.channel_axis, y.ndim)
                residual = jnp.where(mode == _INT8_WITH_RESIDUAL, rounded, residual)
            y += residual
        y = activations.resolve("activation", layer.activation)(y)
        return [y.astype(layer.result.dtype).reshape(layer.result.aval.shape)]

    program = network.with_layers({number: functools.partial(compute, number) for number in calibrated})
    return _Rounder({op: modes[i] == _HALF for i, op in enumerate(network.products) if i not in calibrated}, half).run(
        program, args
    )


def _as_in_int8(read: Read, grids: Calibrated, x: jax.Array, w: jax.Array, bias: jax.Array) -> tuple[jax.Array, ...]:
    rounded, bias = int8.quantized_weights(read.spec, w, bias, grids)
    return _steps(x, read, grids.x), rounded.dequantize(), bias.astype(jnp.float32) * rounded.scale.ravel()


def _steps(x: jax.Array, read: Read, grid: Grid) -> jax.Array:
    """`values - zero_point`, but for ties. The exact division would take longer to compile than all the rest."""
    steps = jnp.round(x / along(grid.scale, read.channel_axis, x.ndim))
    return jnp.clip(steps, -128 - grid.zero_point, 127 - grid.zero_point)


class _Rounder(Interpreter):
    """Multiplies in full float32, and not in TF32. A product's factors are rounded to half while its switch is on."""

    def __init__(self, switches: Mapping[Op, jax.Array], half: Any) -> None:
        self._switches, self._half = switches, half

    def enters(self, op: Op) -> bool:
        return any(inner.name in PRODUCTS for inner in op.walk())

    def apply(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        if op.name not in PRODUCTS:
            return super().apply(op, args)
        if op in self._switches and all(value.dtype == jnp.float32 for value in factors(op)):
            count, is_on = len(factors(op)), self._switches[op]
            args = [*(jnp.where(is_on, round_to(jnp.asarray(x), self._half), x) for x in args[:count]), *args[count:]]
        return op.bind(args, **at_highest_precision(op))
