"""A model's program for one kind of batch, with its weights told apart and its products numbered."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jconv.ir import call_primitives
from jconv.ir.calls import Call
from jconv.ir.program import Op, Program, Value
from jconv.transforms.freeze.constants import Constants
from jconv.transforms.freeze.flatten import Flattener
from jconv.transforms.fusion import steps
from jconv.transforms.fusion.graph import Dtypes, Fused, Graph
from jconv.transforms.products import PRODUCTS
from jconv.transforms.unfuse import unfused
from precision.quantize import flow, layers
from precision.quantize.layers import Layer


class Network:
    """The program of `f(batch)`. It takes the call's arrays, and then `closed_over`.

    A product has the same number for every kind of batch, and all that calibration finds is filed under that.
    It has `layers` once it follows an outline.
    """

    def __init__(self, program: Program, call: Call) -> None:
        program = _Inliner().rewrite(unfused(program))
        read = (value for op in program.ops for value in op.inputs)
        # As constants, they would be compiled into each program that measures the model.
        lifted = {value: Value(value.aval) for value in read if value.constant is not None and value.aval.size > 1}
        self.closed_over = [value.constant for value in lifted]
        self.program = Program([*program.inputs, *lifted], program.ops, program.outputs).substituted(lifted)
        self.graph, self.paths = Graph(self.program, Dtypes()), [leaf.path for leaf in call.leaves()]
        self.batch = [value for value, leaf in zip(program.inputs, call.leaves()) if leaf.position == 0]
        fixed = dict.fromkeys(value for value in self.program.inputs if value not in self.batch)
        # A constant may be a tracer here, while the function is being frozen.
        fixed |= dict.fromkeys(value for op in self.program.ops for value in op.inputs if value.constant is not None)
        self.weights = Constants(self.program, fixed).values
        self.products = [inner for op in self._varying() for inner in op.walk() if _is_a_float_product(inner)]
        self.layers: dict[int, Layer] = {}

    def choose(self) -> tuple[dict[int, Layer], dict[int, str]]:
        """The layers that int8 would speed up, and why it would not each other product."""
        found = dict(enumerate(layers.find(self.graph, self.products, self.weights)))
        chosen = flow.unstranded(self.graph, {n: each for n, each in found.items() if isinstance(each, Layer)})
        others = {number: each for number, each in found.items() if number not in chosen}
        return chosen, {n: flow.STRANDED if isinstance(each, Layer) else each for n, each in others.items()}

    def follow(self, outline: Outline) -> None:
        """Takes the layers that were chosen on the first batch.

        Its own choice might differ: in a batch of one, for instance, a residual may pass for a bias.
        """
        if len(self.products) == outline.products:
            self.layers = layers.numbered(self.graph, self.products, self.weights, outline.filters)
        else:  # The numbers hold only if the products that differ come after all the layers.
            self.layers, _ = self.choose()
        if Outline.of(self, self.layers).filters != outline.filters:
            shapes = ", ".join(str(value.aval.shape) for value in self.batch)
            raise ValueError(
                f"f has other layers for a batch of shape {shapes} than for the first one that it was calibrated on; "
                "call quantize_model for each such kind of batch"
            )

    def with_layers(self, computes: Mapping[int, Callable[[dict[Value, Any]], Sequence[Any]]]) -> Program:
        """The program with one op for each of these layers and its steps. That runs where the last of them did."""
        replaced: dict[Op, list[Op]] = {}
        for number, compute in computes.items():
            layer, product = self.layers[number], self.products[number]
            replaced.update((op, []) for op in (*layer.ops, *steps.ops_of(layer.steps)))
            whole = Fused(product.eqn, layer.operands, product.parent, outputs=[layer.result], compute=compute)
            replaced[self.graph.producers[layer.result]] = [whole]
        ops = [new for op in self.program.ops for new in replaced.get(op, [op])]
        return Program(self.program.inputs, ops, self.program.outputs)

    def _varying(self) -> Iterator[Op]:
        """The ops that the batch's values may reach. Its size alone does not count, even where that is symbolic."""
        values = set(self.batch)
        for op in self.program.ops:
            if op.eqn.effects or not values.isdisjoint(op.inputs):
                values.update(op.outputs)
                yield op


class Outline(NamedTuple):
    """What two networks must share for one's calibration to serve the other."""

    products: int
    filters: Mapping[int, tuple[Any, int]]  # The shape and the groups of each layer's.

    @classmethod
    def of(cls, network: Network, chosen: Mapping[int, Layer]) -> Outline:
        return cls(len(network.products), {n: (layer.spec.w_shape, layer.spec.groups) for n, layer in chosen.items()})


def _is_a_float_product(op: Op) -> bool:
    return op.name in PRODUCTS and jnp.issubdtype(op.outputs[0].dtype, jnp.floating)


class _Inliner(Flattener):
    """Inference has no use for a custom derivative, so the layers inside one are brought out."""

    def apply(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        if op.name in call_primitives.WITH_RULES and any(inner.name in PRODUCTS for inner in op.walk()):
            return self.run(op.bodies[0].program, args)
        return super().apply(op, args)
