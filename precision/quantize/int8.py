"""The int8 pass: each chosen layer becomes one `quantized_conv` call, and int8 values pass from one to the next."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jconv
from jconv.ir.interpreter import Interpreter
from jconv.ir.program import Op, Value
from jconv.rounding import FULL_PRECISION_SCOPE
from jconv.spec import ConvSpec
from precision.quantize import flow
from precision.quantize.calibration import Calibrated, Grid
from precision.quantize.flow import Coding
from precision.quantize.layers import Layer, Read, along
from precision.quantize.network import Network

Plan = Mapping[int, Calibrated]
"""The layers that run in int8, by number."""

_MOST_BIAS_STEPS = 2.0**30  # It leaves half of int32 to the sums.
_HALF = np.finfo(np.float16)
_LEAST_STEP = np.finfo(np.float32).tiny


def run(network: Network, plan: Plan, args: Sequence[Any]) -> list[Any]:
    """The network's outputs. Weights are quantized in the program, for `freeze` to do that once."""
    interpreter = _Int8(held(network, plan), _halved(network, plan))
    computes = {number: functools.partial(interpreter.layer, network.layers[number], plan[number]) for number in plan}
    return interpreter.run(network.with_layers(computes), args)


def held(network: Network, plan: Plan) -> dict[Value, Coding]:
    """The values that are int8 arrays under `plan`."""
    layers = {network.layers[number]: calibrated for number, calibrated in plan.items()}
    pairs = (pair for layer, each in layers.items() for pair in ((layer.x, each.x), (layer.residual, each.residual)))
    return flow.held(network.graph, layers, {read: grid.coding(read) for read, grid in pairs if read and grid})


def _halved(network: Network, plan: Plan) -> set[Value]:
    """The float32 values that are only rounded to int8, perhaps after pooling, on grids that float16 holds.

    Unless they are cast to that, the layer before keeps its norm apart and writes float32.
    """
    graph, fits = network.graph, lambda scale: np.all((scale >= _HALF.tiny) & (scale <= _HALF.max / 256))
    readers = {network.layers[number].x.op for number, each in plan.items() if fits(each.x.scale)}
    found = set()
    for op in reversed(graph.ops):
        for value in (value for value in op.outputs if value.dtype == jnp.float32 and value not in network.weights):
            if value not in graph.returned and readers.issuperset(graph.users[value]):
                if op.name == "reduce_window_max":
                    readers.add(op)
                else:
                    found.add(value)
    return found - {network.layers[number].result for number in plan}


def quantized_weights(
    spec: ConvSpec, w: jax.Array, bias: jax.Array, calibrated: Calibrated
) -> tuple[jconv.Quantized, jax.Array]:
    """The filter for an input in steps of its grid, and a bias in its steps that undoes the mean effect of rounding.

    Each op here is traced several times for each layer, so it does without the exact division of `jconv.quantize`.
    """
    scale, (out_axis, *others) = calibrated.x.scale, spec.layout.w
    w = w * by_input(spec, scale)
    step = lax.max(lax.max(lax.abs(w).max(others) / 127, lax.abs(bias) / _MOST_BIAS_STEPS), _LEAST_STEP)
    exact = w / (spread := along(step, out_axis, w.ndim))
    rounded = lax.clamp(np.float32(-127), _nearest(exact + calibrated.offsets), np.float32(127))
    drift = ((rounded - exact) * by_input(spec, calibrated.mean / scale)).sum(others)
    return jconv.Quantized(rounded.astype(jnp.int8), spread), _nearest(bias / step - drift).astype(jnp.int32)


def _nearest(x: jax.Array) -> jax.Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def on_grid(array: jax.Array, grid: Grid, axis: int | None) -> jax.Array:
    return jconv.quantize(array, along(grid.scale, axis, array.ndim), grid.zero_point).values


def by_input(spec: ConvSpec, vector: np.ndarray) -> np.ndarray:
    """A number for each input channel, to broadcast against the filter."""
    if not vector.ndim:
        return vector
    rows = vector.reshape(spec.groups, -1).repeat(spec.multiplier if spec.groups > 1 else 1, 0)
    return rows.reshape(rows.shape + (1,) * spec.rank).transpose(spec.layout.place("w", range(spec.rank + 2)))


class _Int8(Interpreter):
    """A `held` value is a plain int8 array."""

    def __init__(self, held: Mapping[Value, Coding], halved: Collection[Value]) -> None:
        self._held, self._halved = held, halved
        self._rounded: dict[tuple[Value, Grid], jax.Array] = {}  # Float values that several layers may read.

    def apply(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        if op.name not in flow.MOVES or op.outputs[0] not in self._held:
            results = zip(op.outputs, op.bind(args))
            return [y.astype(jnp.float16) if value in self._halved else y for value, y in results]
        if op.name == "convert_element_type":
            return args
        coding = flow.before(op, self._held[op.outputs[0]])
        assert coding
        moved = [arg if v in self._held else on_grid(arg, *coding) for v, arg in zip(flow.moved(op), args)]
        return op.bind([*moved, np.int8(coding.grid.zero_point)] if op.name == "pad" else [*moved, *args[len(moved) :]])

    def layer(self, layer: Layer, calibrated: Calibrated, arrays: Mapping[Value, Any]) -> list[jax.Array]:
        x = jconv.Quantized(self._input(layer.x, calibrated.x, arrays), 1.0, calibrated.x.zero_point)
        with jax.named_scope(FULL_PRECISION_SCOPE):
            w, bias = quantized_weights(layer.spec, *layer.folded(arrays), calibrated)
        out, result = self._held.get(layer.result), layer.result.aval
        y = jconv.quantized_conv(
            x,
            w,
            bias,
            residual=layer.residual and self._residual(layer.residual, arrays),
            activation=layer.activation,
            **dict(out_scale=out.grid.scale, out_zero_point=out.grid.zero_point)
            if out
            else {"out_dtype": result.dtype},
            **layer.keywords,
        )
        return [(y.values if out else y).reshape(result.shape)]

    def _input(self, read: Read, grid: Grid, arrays: Mapping[Value, Any]) -> jax.Array:
        x = jnp.reshape(arrays[read.value], read.shape)
        if read.value in self._held:
            return x
        if (read.value, grid) not in self._rounded:
            self._rounded[read.value, grid] = on_grid(x, grid, read.channel_axis)
        return self._rounded[read.value, grid].reshape(read.shape)

    def _residual(self, read: Read, arrays: Mapping[Value, Any]) -> jax.Array | jconv.Quantized:
        residual = jnp.reshape(arrays[read.value], read.shape)
        if read.value not in self._held:
            return residual
        grid = self._held[read.value].grid
        return jconv.Quantized(residual, along(grid.scale, read.channel_axis, residual.ndim), grid.zero_point)
