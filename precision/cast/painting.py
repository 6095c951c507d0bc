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

from jconv.ir import call_primitives, spellings
from jconv.ir.program import Op, Program, Value, carries
from jconv.rounding import FULL_PRECISION_SCOPE
from jconv.transforms import products
from jconv.transforms.fusion.graph import VIEWS
from jconv.transforms.products import PRODUCTS
from precision.cast import magnitudes, repeats
from precision.cast.requests import asks_for_precision, is_precise
from precision.cast.scales import Scales
from precision.policy import Policy, list_of

CUSTOM_CALLS = call_primitives.WITH_RULES
_SUMS = PRODUCTS | {"reduce_sum", "reduce_window_sum"}
_WRITES = ("swap", "addupdate")  # What goes into a `jax.Ref` is state, as an output is.
_SIDE_BY_SIDE = ("optimization_barrier", "device_put", "sort")  # Each result holds the values of one operand.
_SOLVER, _SEALED = "a solver iterates until it is as accurate as float32", "cannot be entered"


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

    def warn_of_what_is_left(self) -> None:
        """Of the products that stay in float32, though neither the user nor the policy wanted that."""
        for op, choice in self.choices.items():
            if choice.reason == _SEALED or (choice.reason == _SOLVER and any(map(self._could_be_half, op.walk()))):
                products.warn_of(op, "its products stay in float32; if that is meant, wrap it in full_precision")

    def hides_a_product(self, op: Op) -> bool:
        allowed = [name for name in PRODUCTS if list_of(self.policy, name) == "allow"]
        return products.hides(op, allowed, lambda inner: _computes_in_float32(inner) and not asks_for_precision(inner))

    def _could_be_half(self, op: Op) -> bool:
        is_allowed = op.name in PRODUCTS and list_of(self.policy, op.name) == "allow"
        # JAX's own solvers ask for precision, though that does not show under an ambient default as high.
        asks = asks_for_precision(op) or (is_precise(op) and not op.own_frames)
        return is_allowed and _computes_in_float32(op) and not asks and not _is_inner_product(op)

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
    painter = _Painter(Painting(policy, kept), program)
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
    def __init__(self, painting: Painting, program: Program) -> None:
        self.painting, self.policy = painting, painting.policy
        self.choices, self.colours, self.activations = painting.choices, painting.colours, painting.activations
        self.protected: set[Value] = set()
        self.gradients: set[Value] = set()  # What a backward pass gave, as it is or rearranged.
        self.users: dict[Value, list[Op]] = collections.defaultdict(list)
        self.magnitudes = magnitudes.Magnitudes()
        self.scales = Scales(program, self.magnitudes, lambda op: self._list_of(op) in ("infer", "clear"))
        self.largest = float(jnp.finfo(self.policy.dtype).max)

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
            if any(wanted) and not op.bodies and self._list_of(op) != "allow" and op.name not in _SUMS:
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
            which = self._list_of(op)
            self.activations.update(op.outputs if which == "allow" else _downstream(op, self.activations))
            if op.is_backward or which == "clear":
                self.gradients.update(op.outputs if op.is_backward else _downstream(op, self.gradients))
            for value in op.outputs:
                if value not in returned and self._is_residual_stream(value) and not self._held(op):
                    self.colours[value] = Colour.HALF
        for op in reversed(program.ops):
            if returned.isdisjoint(op.outputs) and self._only_feeds_half_ops(op):
                self.choices[op] = Decision("feeds only half ops", True, tuple(map(is_float32, op.inputs)))
                self.colours.update(dict.fromkeys(filter(is_float32, op.outputs), Colour.HALF))

    def _choose(self, op: Op) -> tuple[Decision, Sequence[Colour]]:
        if reason := self._held(op):
            return _as_it_is(op, reason)
        if op.name == "custom_linear_solve":
            return _as_it_is(op, _SOLVER)
        if op.name in CUSTOM_CALLS and any(map(self._may_overflow, op.walk())):
            return _as_it_is(op, self._out_of_range())  # Its rule is painted later, and would not know.
        if op.bodies:
            return self._enter(op)
        if (op.hidden or op.name == "call_exported") and self.painting.hides_a_product(op):
            return _as_it_is(op, _SEALED)
        if op.name == "convert_element_type" and is_float32(op.outputs[0]):
            if op.inputs[0].constant is not None:
                self.magnitudes.join(op.outputs[0], op.inputs)
                return _as_it_is(op, "a constant", self._colour_of_input(op.inputs[0]))
            if op.inputs[0].aval.dtype == jnp.bool_:
                self.magnitudes.join(op.outputs[0], op.inputs)
                return _as_it_is(op, "has no float32 operand", Colour.PLAIN)
        if not any(map(is_float32, op.inputs)):
            return _as_it_is(op, "has no float32 operand")
        match self._list_of(op):
            case "allow":
                return self._allow(op)
            case "infer" | "clear" if op.name in _SIDE_BY_SIDE:
                return self._pass_on(op)
            case "infer" | "clear":
                return self._follow(op)
            case _ if op.name == "convert_element_type":
                reads = (self.painting.is_half(op.inputs[0]),)
                return Decision("a cast of the program's own", False, reads), [Colour.WIDE]
            case "deny":
                return _as_it_is(op, "deny list")
        return _as_it_is(op, "in no list")

    def _allow(self, op: Op) -> tuple[Decision, Sequence[Colour]]:
        if any(self._colour(value) is Colour.EXTREME for value in op.inputs) or self._may_overflow(op):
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
        rounded = products.factors(op)
        reads = tuple(i < len(rounded) and is_float32(value) for i, value in enumerate(op.inputs))
        self.magnitudes.note(op, self.scales[op.outputs[0]])
        return Decision("allow list", True, reads), colours

    def _may_overflow(self, op: Op) -> bool:
        """Whether `op` is a product, and constants take a factor or the result beyond half's range."""
        return op.name in PRODUCTS and self.scales.exceed(self.largest, [*products.factors(op), *op.outputs])

    def _pass_on(self, op: Op) -> tuple[Decision, Sequence[Colour]]:
        for operand, result in zip(op.inputs, op.outputs):
            if is_float32(result):
                self.magnitudes.join(result, [operand])
        reads = tuple(map(self.painting.is_half, op.inputs))
        reason = "follows a half operand" if any(reads) else "has no half operand"
        return Decision(reason, any(reads), reads), [self._colour(value) or Colour.WIDE for value in op.inputs]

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
        if not self.magnitudes.follow(op, list(filter(is_float32, op.inputs))).fits(self.policy.dtype):
            return _as_it_is(op, self._out_of_range(), Colour.EXTREME)
        if Colour.HALF not in present:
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

    def _enter(self, op: Op) -> tuple[Decision, Sequence[Colour]]:
        carried, colours = carries(op), [self._colour_inside(op, i) for i in range(len(op.inputs))]
        for program, operands in op.bodies:
            for value, i in zip(program.inputs, operands):
                if (colour := colours[i]) and is_float32(value):
                    self.colours[value] = colour
                    self.magnitudes.join(value, [op.inputs[i]])
                if op.inputs[i] in self.activations:
                    self.activations.add(value)
            self.paint(program)
            if not self.activations.isdisjoint(program.outputs):
                self.activations.update(op.outputs)
        branches = [body.program for body in (op.bodies if op.name == "cond" else op.bodies[:1])]
        results = [Colour.WIDE] * len(op.outputs)
        for i, sources in enumerate(zip(*(branch.outputs for branch in branches))):
            if i >= len(carried) and is_float32(op.outputs[i]):
                results[i] = _merged(set(map(self._colour, sources)), call_primitives.TABLE[op.name].fixed_types)
                self.magnitudes.join(op.outputs[i], sources)
        self.painting.returns.update(dict.fromkeys(branches, tuple(colour is Colour.HALF for colour in results)))
        return Decision("see the ops inside", False, tuple(colour is Colour.HALF for colour in colours)), results

    def _colour_inside(self, op: Op, index: int) -> Colour | None:
        """Half values cross into a body as they are, but for those whose gradient a loop adds up over its steps."""
        value, carried = op.inputs[index], carries(op)
        colour = self._colour(value)
        if colour and index in carried:
            return Colour.WIDE
        if colour is not Colour.HALF:
            return colour
        # A rule is painted later, by its operands' dtypes alone, so large constants must not reach it in half.
        if op.name in CUSTOM_CALLS and self.magnitudes[value].magnitude > math.sqrt(self.largest):
            return colour if spellings.looks_like_relu(op) else Colour.WIDE
        return Colour.PLAIN if index < carried.start or call_primitives.TABLE[op.name].fixed_types else colour

    def _is_residual_stream(self, value: Value) -> bool:
        """Whether a product rounds this activation anyway, and it is otherwise only added to: one copy will do."""
        if self.colours.get(value) is not Colour.WIDE or value not in self.activations or value in self.protected:
            return False
        users = self.users[value]
        adds = [user for user in users if user.name == "add" and "add" in self.policy.infer]
        rounders = list(filter(self._rounds, users))
        return bool(adds and rounders) and len(adds + rounders) == len(users) and not any(map(self._held, users))

    def _rounds(self, op: Op) -> bool:
        """Whether `op` is a product, or reshapes for one alone, as `vmap` does for an Equinox layer."""
        while op.name in VIEWS and self._list_of(op) == "clear" and not _spreads(op) and not self._held(op):
            if op.outputs[0] in self.protected or len(users := self.users[op.outputs[0]]) != 1:
                return False
            (op,) = users
        return self._list_of(op) == "allow" and not self._held(op) and not self._may_overflow(op)

    def _only_feeds_half_ops(self, op: Op) -> bool:
        if self._list_of(op) != "clear" or self.choices[op].half or self._held(op):
            return False
        if _spreads(op) or repeats.may_repeat(op) or op.name in _SIDE_BY_SIDE:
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
            and all(self._colour(value) is not Colour.EXTREME for value in (*op.inputs, *op.outputs))
        )

    def _held(self, op: Op) -> str | None:
        """Why the user holds `op` in float32, if they do. A loop is not pinned as a whole; the ops inside are."""
        if FULL_PRECISION_SCOPE in op.scopes:
            return "inside full_precision"
        if op.bodies and op.name not in CUSTOM_CALLS:
            return None
        # A custom derivative is traced later, apart from its function and outside any `default_matmul_precision`
        # block around the call, so only the whole can be held.
        inside = [inner for inner in op.walk() if inner.name in PRODUCTS]
        if inside and all(map(asks_for_precision, inside)):
            return "asks for precision"
        pins = (self.painting.kept[inner] for inner in op.walk() if inner in self.painting.kept)
        return next((f"pinned by {pin}" for pin in pins), None)

    def _list_of(self, op: Op) -> str | None:
        if op.name in ("convert_element_type", "pvary") and is_float32(op.inputs[0]) and is_float32(op.outputs[0]):
            return "clear"
        return list_of(self.policy, op.name)

    def _colour(self, value: Value) -> Colour | None:
        if value not in self.colours and is_float32(value):
            self.colours[value] = self._colour_of_input(value)
        return self.colours.get(value)

    def _colour_of_input(self, value: Value) -> Colour:
        if not magnitudes.is_known(value):
            return Colour.PLAIN
        if not self.magnitudes[value].fits(self.policy.dtype):
            return Colour.EXTREME
        return Colour.CONSTANT if value.aval.size == 1 else Colour.PLAIN

    def _out_of_range(self) -> str:
        return f"a constant is outside {self.policy.dtype.name}'s range"


def _as_it_is(op: Op, reason: str, colour: Colour = Colour.WIDE) -> tuple[Decision, Sequence[Colour]]:
    return Decision(reason, False, (False,) * len(op.inputs)), [colour] * len(op.outputs)


def _downstream(op: Op, values: set[Value]) -> list[Value]:
    """The results of `op` that are made from any of `values`."""
    if op.name in _SIDE_BY_SIDE:
        return [result for operand, result in zip(op.inputs, op.outputs) if operand in values]
    return [] if values.isdisjoint(op.inputs) else op.outputs


def _is_inner_product(op: Op) -> bool:
    """Whether `op` multiplies vectors by vectors. Tensor cores have nothing to gain there, and norms overflow."""
    if op.name != "dot_general":
        return False
    (contracted, _), (batch, _) = op.params["dimension_numbers"]
    return bool(contracted) and all(value.aval.ndim == len(contracted) + len(batch) for value in op.inputs)


def _merged(colours: set[Colour | None], in_float32: bool) -> Colour:
    """The colour of a result that one of several branches gives."""
    if Colour.HALF in colours and colours <= {Colour.HALF, Colour.CONSTANT} and not in_float32:
        return Colour.HALF
    return next((colour for colour in (Colour.EXTREME, Colour.WIDE) if colour in colours), Colour.PLAIN)


def _spreads(op: Op) -> bool:
    """Whether `op` copies its operand many times, so that its transpose is a sum."""
    return op.name == "pvary" or (op.name == "broadcast_in_dim" and op.outputs[0].aval.size != op.inputs[0].aval.size)


def _computes_in_float32(op: Op) -> bool:
    if "spec" in op.params:
        return op.params["spec"].compute_dtype == jnp.float32 and all(map(is_float32, op.outputs))
    return all(map(is_float32, [*products.factors(op), *op.outputs]))
