"""Decides which ops of a program run in half precision. It changes nothing: `casting` carries the choices out.

Three sweeps, each linear in the number of ops:

1. Backward from the outputs, to find the arithmetic that leads straight to one. It stays in float32, which
   is what protects master weights, optimiser state, running statistics and the carries of loops.
2. Forward, giving each float32 value a `Colour` and each op a `Decision`.
3. Backward, moving a cast for a half op ahead of the reshapes and selections that feed it.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jconv.ir.program import Op, Program, Value, carries
from jconv.rounding import FULL_PRECISION_SCOPE
from precision.cast.requests import asks_for_precision
from precision.policy import LISTS, PRODUCTS, Policy

CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")
_SUMS = PRODUCTS | {"reduce_sum", "reduce_window_sum"}
_WRITES = ("swap", "addupdate")  # What goes into a `jax.Ref` is state, as an output is.


class Colour(enum.Enum):
    """What is known of a float32 value."""

    CONSTANT = enum.auto()  # Known, and inside half's range.
    EXTREME = enum.auto()  # Known, and outside it.
    PLAIN = enum.auto()  # An argument, or made from arguments by ops that do not change its range much.
    WIDE = enum.auto()  # Downstream of an op that needs float32.
    HALF = enum.auto()  # Stored in half.


class Decision(NamedTuple):
    """How one op runs."""

    reason: str
    half: bool  # Whether it counts as a half op.
    reads: tuple[bool, ...]  # Which operands it takes in half.


@dataclasses.dataclass
class Painting:
    policy: Policy
    kept: Mapping[Op, str]
    choices: dict[Op, Decision] = dataclasses.field(default_factory=dict)
    colours: dict[Value, Colour] = dataclasses.field(default_factory=dict)
    activations: set[Value] = dataclasses.field(default_factory=set)  # All that is downstream of an `allow` op.
    returns: dict[Program, tuple[bool, ...]] = dataclasses.field(default_factory=dict)  # Which outputs are half.

    def is_half(self, value: Value) -> bool:
        return self.colours.get(value) is Colour.HALF

    def computes_in_half(self, op: Op) -> bool:
        """A product with a gain is half's only in its result."""
        choice = self.choices[op]
        return choice.half and (op.name != "mul" or all(choice.reads))

    def touches_half(self, op: Op) -> bool:
        """Whether `op` itself reads or writes anything in half that was float32."""
        return op in self.choices and (any(self.choices[op].reads) or any(map(self.is_half, op.outputs)))


def is_float32(value: Value) -> bool:
    return isinstance(value.aval, jax.core.ShapedArray) and value.aval.dtype == jnp.float32


def _holds_float32(value: Value) -> bool:
    return getattr(value.aval, "dtype", None) in (jnp.float32, jnp.float64, jnp.complex64, jnp.complex128)


def paint(
    program: Program,
    policy: Policy,
    kept: Mapping[Op, str],
    colours: Sequence[Colour | None] = (),
    exact: Sequence[bool] | None = None,
) -> Painting:
    """Paints `program`. `colours` are its inputs' (default: plain); `exact` says which outputs must be float32."""
    painter = _Painter(Painting(policy, kept))
    exact = [True] * len(program.outputs) if exact is None else exact
    painter.protect(program, exact)
    painter.colours.update((v, colour) for v, colour in zip(program.inputs, colours) if colour and is_float32(v))
    painter.activations.update(filter(painter.painting.is_half, program.inputs))
    painter.paint(program)
    painter.painting.returns[program] = tuple(
        painter.painting.is_half(value) and not is_exact for value, is_exact in zip(program.outputs, exact)
    )
    return painter.painting


class _Painter:
    def __init__(self, painting: Painting) -> None:
        self.painting, self.policy = painting, painting.policy
        self.choices, self.colours, self.activations = painting.choices, painting.colours, painting.activations
        self.protected: set[Value] = set()
        self.gradients: set[Value] = set()  # What a backward pass gave, as it is or rearranged.
        self.users: dict[Value, list[Op]] = collections.defaultdict(list)
        self.factors: dict[Value, float] = {}  # The product of the constants that a value was scaled by.

    def protect(self, program: Program, exact: Sequence[bool]) -> None:
        """The first sweep."""
        self.protected.update(value for value, is_exact in zip(program.outputs, exact) if is_exact)
        for op in reversed(program.ops):
            wanted = [value in self.protected and _holds_float32(value) for value in op.outputs]
            if op.name in _WRITES:
                self.protected.update(op.inputs)
            for body in op.bodies:
                carried = len(carries(op))
                self.protect(body.program, [i < carried or is_wanted for i, is_wanted in enumerate(wanted)])
                reached = (i for i, value in zip(body.operands, body.program.inputs) if value in self.protected)
                self.protected.update(op.inputs[i] for i in reached if any(wanted))
            if any(wanted) and not op.bodies and op.name not in self.policy.allow and op.name not in _SUMS:
                self.protected.update(op.inputs)

    def paint(self, program: Program) -> None:
        """The second and third sweeps."""
        for op in program.ops:
            for value in op.inputs:
                self.users[value].append(op)
        returned = set(program.outputs)
        for op in program.ops:
            self.choices[op], colours = self._choose(op)
            self.colours.update((value, colour) for value, colour in zip(op.outputs, colours) if is_float32(value))
            if op.name in self.policy.allow or not self.activations.isdisjoint(op.inputs):
                self.activations.update(op.outputs)
            if op.is_backward or (self._list_of(op) == "clear" and not self.gradients.isdisjoint(op.inputs)):
                self.gradients.update(op.outputs)
            for value in op.outputs:
                if value not in returned and self._is_residual_stream(value) and not self._held(op):
                    self.colours[value] = Colour.HALF
        for op in reversed(program.ops):
            if returned.isdisjoint(op.outputs) and self._only_feeds_half_ops(op):
                self.choices[op] = Decision("feeds only half ops", True, tuple(map(is_float32, op.inputs)))
                self.colours.update(dict.fromkeys(op.outputs, Colour.HALF))

    def _choose(self, op: Op) -> tuple[Decision, Sequence[Colour]]:
        if reason := self._held(op):
            return _as_it_is(op, reason)
        if op.bodies:
            return self._enter(op)
        if op.name == "convert_element_type" and is_float32(op.outputs[0]) and op.inputs[0].constant is not None:
            self.factors[op.outputs[0]] = self._factor(op.inputs[0])
            return _as_it_is(op, "a constant", _colour_of_input(op.inputs[0], self.policy.dtype))
        if not any(map(is_float32, op.inputs)):
            from_mask = op.name == "convert_element_type" and op.inputs[0].aval.dtype == jnp.bool_
            return _as_it_is(op, "has no float32 operand", Colour.PLAIN if from_mask else Colour.WIDE)
        match self._list_of(op):
            case "allow":
                return self._allow(op)
            case "infer" | "clear":
                return self._follow(op)
            case _ if op.name == "convert_element_type":
                reads = (self.painting.is_half(op.inputs[0]),)
                return Decision("a cast of the program's own", False, reads), [Colour.WIDE]
            case "deny":
                return _as_it_is(op, "deny list")
        return _as_it_is(op, "in no list")

    def _allow(self, op: Op) -> tuple[Decision, Sequence[Colour]]:
        if any(self._colour(value) is Colour.EXTREME for value in op.inputs):
            return _as_it_is(op, self._out_of_range())
        if op.name in PRODUCTS and not _computes_in_float32(op):
            return _as_it_is(op, "not a float32 product")
        if _is_inner_product(op):
            return _as_it_is(op, "an inner product is a long sum")
        # A parameter's gradient is returned as it was summed. Doing so in the forward pass would make the
        # product's own gradients float32 products.
        colours = [
            Colour.WIDE if op.name in PRODUCTS and op.is_backward and value in self.protected else Colour.HALF
            for value in op.outputs
        ]
        return Decision("allow list", True, tuple(map(is_float32, op.inputs))), colours

    def _follow(self, op: Op) -> tuple[Decision, Sequence[Colour]]:
        colours = [self._colour(value) for value in op.inputs]
        present, is_clear = set(colours) - {None}, self._list_of(op) == "clear"
        if Colour.EXTREME in present:
            is_constant = is_clear and present <= {Colour.EXTREME, Colour.CONSTANT}
            return _as_it_is(op, self._out_of_range(), Colour.EXTREME if is_constant else Colour.WIDE)
        if Colour.WIDE in present:
            return _as_it_is(op, "downstream of a float32 op")
        if op.name == "mul" and op.inputs[0] is op.inputs[1]:
            return _as_it_is(op, "a square")
        if op.name == "mul" and {user.name for user in self.users[op.outputs[0]]} == {"reduce_sum"}:
            return _as_it_is(op, "an inner product is a long sum")
        if op.name == "div" and colours[1] is not Colour.CONSTANT:
            return _as_it_is(op, "the divisor's range is unknown")
        if Colour.HALF not in present:
            if not _is_in_range(self._track_factor(op), self.policy.dtype):
                return _as_it_is(op, self._out_of_range(), Colour.EXTREME)
            is_constant = is_clear and present == {Colour.CONSTANT}
            return _as_it_is(op, "has no half operand", Colour.CONSTANT if is_constant else Colour.PLAIN)
        if any(value in self.protected and is_float32(value) for value in op.outputs):
            return _as_it_is(op, "leads to an output or a loop's carry")
        if not is_clear and not op.is_backward and not self.gradients.isdisjoint(op.inputs):
            return _as_it_is(op, "applies a gradient")
        if _spreads(op):
            return _as_it_is(op, "its gradient is a long sum", Colour.PLAIN)
        reads = [colour is not None for colour in colours]
        if op.name == "mul":
            # A gain may be too small for half (ConvNeXt's start at 1e-6), and its gradient is a sum of products.
            whole = op.outputs[0].aval.shape
            reads = [
                colour is Colour.CONSTANT or (colour is Colour.HALF and value.aval.shape == whole)
                for value, colour in zip(op.inputs, colours)
            ]
        return Decision("follows a half operand", True, tuple(reads)), [Colour.HALF] * len(op.outputs)

    def _track_factor(self, op: Op) -> float:
        """Constants that half holds one by one may be too much together, as in `mask * -1e4 * 1e5`."""
        factors = [self._factor(value) for value in op.inputs if is_float32(value)]
        if op.name == "mul":
            factor = factors[0] * factors[1]
        elif op.name == "div":
            factor = factors[0] / (factors[1] or 1)
        else:
            factor = max(factors)
        self.factors.update(dict.fromkeys(op.outputs, factor))
        return factor

    def _factor(self, value: Value) -> float:
        if _colour_of_input(value, self.policy.dtype) is Colour.CONSTANT:
            magnitude = float(abs(np.asarray(value.constant).item()))
            return magnitude if math.isfinite(magnitude) else 1.0
        return self.factors.get(value, 1.0)

    def _enter(self, op: Op) -> tuple[Decision, Sequence[Colour]]:
        """Half values cross into a body as they are, but for those whose gradient a loop adds up over its steps."""
        carried, colours = carries(op), [self._colour(value) for value in op.inputs]
        if op.name in ("scan", "while"):
            colours[: carried.start] = [Colour.PLAIN if c is Colour.HALF else c for c in colours[: carried.start]]
            colours[carried.start : carried.stop] = [c and Colour.WIDE for c in colours[carried.start : carried.stop]]
        for program, operands in op.bodies:
            for value, i in zip(program.inputs, operands):
                if colour := colours[i]:
                    self.colours[value] = colour
                if op.inputs[i] in self.activations:
                    self.activations.add(value)
            self.paint(program)
            if not self.activations.isdisjoint(program.outputs):
                self.activations.update(op.outputs)
        branches = [body.program for body in (op.bodies if op.name == "cond" else op.bodies[:1])]
        results = [
            Colour.WIDE if i < len(carried) else _merged({self._colour(branch.outputs[i]) for branch in branches})
            for i in range(len(op.outputs))
        ]
        self.painting.returns.update(dict.fromkeys(branches, tuple(colour is Colour.HALF for colour in results)))
        return Decision("see the ops inside", False, tuple(colour is Colour.HALF for colour in colours)), results

    def _is_residual_stream(self, value: Value) -> bool:
        """Whether a product rounds this activation anyway, and it is otherwise only added to: one copy will do."""
        if self.colours.get(value) is not Colour.WIDE or value not in self.activations or value in self.protected:
            return False
        users = self.users[value]
        adds = [user for user in users if user.name == "add" and "add" in self.policy.infer]
        products = [user for user in users if user.name in self.policy.allow]
        return bool(adds and products) and len(adds + products) == len(users) and not any(map(self._held, users))

    def _only_feeds_half_ops(self, op: Op) -> bool:
        if self._list_of(op) != "clear" or self.choices[op].half or self._held(op) or _spreads(op):
            return False
        reads = [
            self.choices[user].reads[i]
            for value in op.outputs
            for user in self.users[value]
            for i, operand in enumerate(user.inputs)
            if operand is value
        ]
        return (
            bool(reads)
            and all(reads)
            and self.activations.issuperset(op.outputs)
            and all(self._colour(value) is not Colour.EXTREME for value in op.inputs)
        )

    def _held(self, op: Op) -> str | None:
        """Why the user holds `op` in float32, if they do. A loop is not pinned as a whole; the ops inside are."""
        if FULL_PRECISION_SCOPE in op.scopes:
            return "inside full_precision"
        if op.bodies and op.name not in CUSTOM_CALLS:
            return None
        # A custom derivative is traced later, apart from its function and outside any `default_matmul_precision`
        # block around the call, so only the whole can be held.
        products = [inner for inner in op.walk() if inner.name in PRODUCTS]
        if products and all(map(asks_for_precision, products)):
            return "asks for precision"
        pins = (self.painting.kept[inner] for inner in op.walk() if inner in self.painting.kept)
        return next((f"pinned by {pin}" for pin in pins), None)

    def _list_of(self, op: Op) -> str | None:
        if op.name in ("convert_element_type", "pvary") and is_float32(op.inputs[0]) and is_float32(op.outputs[0]):
            return "clear"
        return next((name for name in LISTS if op.name in getattr(self.policy, name)), None)

    def _colour(self, value: Value) -> Colour | None:
        if value not in self.colours and is_float32(value):
            self.colours[value] = _colour_of_input(value, self.policy.dtype)
        return self.colours.get(value)

    def _out_of_range(self) -> str:
        return f"a constant is outside {self.policy.dtype.name}'s range"


def _as_it_is(op: Op, reason: str, colour: Colour = Colour.WIDE) -> tuple[Decision, Sequence[Colour]]:
    return Decision(reason, False, (False,) * len(op.inputs)), [colour] * len(op.outputs)


def _colour_of_input(value: Value, dtype: np.dtype) -> Colour:
    constant = value.constant
    if constant is None or isinstance(constant, jax.core.Tracer) or not getattr(constant, "is_fully_addressable", True):
        return Colour.PLAIN
    magnitudes = np.abs(np.asarray(constant))
    if not _is_in_range(magnitudes.max(initial=0, where=np.isfinite(magnitudes)), dtype):
        return Colour.EXTREME
    return Colour.CONSTANT if magnitudes.size == 1 else Colour.PLAIN


def _is_in_range(magnitude: float, dtype: np.dtype) -> bool:
    return magnitude == 0 or float(jnp.finfo(dtype).tiny) <= magnitude <= float(jnp.finfo(dtype).max)


def _is_inner_product(op: Op) -> bool:
    """Whether `op` multiplies vectors by vectors. Tensor cores have nothing to gain there, and norms overflow."""
    if op.name != "dot_general":
        return False
    (contracted, _), (batch, _) = op.params["dimension_numbers"]
    return bool(contracted) and all(value.aval.ndim == len(contracted) + len(batch) for value in op.inputs)


def _merged(colours: set[Colour | None]) -> Colour:
    """The colour of a result that one of several branches gives."""
    if Colour.HALF in colours and colours <= {Colour.HALF, Colour.CONSTANT}:
        return Colour.HALF
    return Colour.WIDE if colours & {Colour.WIDE, Colour.EXTREME} else Colour.PLAIN


def _spreads(op: Op) -> bool:
    """Whether `op` copies its operand many times, so that its transpose is a sum."""
    return op.name == "pvary" or (op.name == "broadcast_in_dim" and op.outputs[0].aval.size != op.inputs[0].aval.size)


def _computes_in_float32(op: Op) -> bool:
    if "spec" in op.params:
        return op.params["spec"].compute_dtype == jnp.float32 and all(map(is_float32, op.outputs))
    return all(map(is_float32, [*op.inputs, *op.outputs]))
