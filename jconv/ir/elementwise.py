"""Writes down the ops between two values as a `Formula`, if a kernel can compute them and their slope."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util

from jconv import compat, errors
from jconv.formulas import AGAIN, IN_LAX, IN_NUMPY, Formula, Function, Rule, Term, evaluate
from jconv.ir import spellings
from jconv.ir.program import Op, Program, Value
from jconv.rounding import FULL_PRECISION_SCOPE

MOST_OPS = 64  # A kernel holds a copy for each of its registers.
_MOST_RULES = 4  # One inside another.

_SPREAD = ("broadcast_in_dim", "reshape", "squeeze", "pvary", "reshard")  # Of a constant, these give the same.
_TAKEN = frozenset([*IN_LAX, "add_any", "copy", "convert_element_type"])
# A kernel's sines lose digits beyond pi, and what rounds on purpose must do so in the dtype that it was written in.
_LEFT = "sin cos tan asin acos atan sinh cosh asinh acosh atanh cbrt lgamma erf_inv rem floor ceil round"
OPS = _TAKEN | {*_LEFT.split(), "reduce_precision", "custom_jvp_call", "custom_vjp_call"}
"""The ops that may be part of an elementwise function. For those that no kernel takes, there is then a reason."""

_STOCK = "leaky_relu elu celu selu mish softplus log_sigmoid soft_sign hard_tanh hard_sigmoid squareplus tanh"


class InKernel(NamedTuple):
    """A formula without its rules, as first derivatives see it."""

    value: Function
    pull_back: Function  # Of its input, and the gradient by its output.


class UnfitError(Exception):
    """Says why no kernel can have a function."""


def between(source: Value, result: Value, producers: Mapping[Value, Op]) -> Formula:
    """The function that gives `result`."""
    try:
        dtypes = (source.dtype, np.dtype("float32"), np.dtype("bool"))
        return _checked(_Writer(1, dtypes).function(result, producers, {source: 0}))
    except UnfitError:
        raise
    except Exception as error:  # A rule is the user's code, and need not work unless they take derivatives.
        raise UnfitError(f"its derivative cannot be traced ({errors.gist(error)})") from error


def of_callable(function: Callable[[jax.Array], Any], shape: Sequence[Any]) -> str:
    """The name of `function` on a float32 array of this shape, or else its formula."""
    try:
        jaxpr = jax.make_jaxpr(lambda x: function(x))(jax.ShapeDtypeStruct(shape, "float32"))
    except Exception as error:  # It may need values. If it is wrong, it will say so when it is called.
        raise UnfitError(f"it cannot be traced by itself ({errors.gist(error)})") from error
    program = Program.from_jaxpr(jaxpr)
    if jaxpr.effects or [(out.aval.shape, out.dtype) for out in program.outputs] != [(tuple(shape), np.float32)]:
        raise UnfitError("it has an effect, or its result is not like its input")
    (source,), (result,), producers = program.inputs, program.outputs, program.producers()
    named = spellings.ending_at(result, producers)
    is_named = named and named.source is source and not any(FULL_PRECISION_SCOPE in op.scopes for op in named.ops)
    return named.name if named and is_named else between(source, result, producers)


def _with_a_bell(f: Callable[..., jax.Array], height: float) -> Callable[..., jax.Array]:
    """From 0.12, JAX's own derivative works on the bits of its input."""
    call = jax.custom_jvp(lambda x: f(x))
    call.defjvps(lambda dx, _, x: dx * (height * jnp.exp(-jnp.square(x))))
    return call


@functools.cache
def in_kernel(function: Function) -> InKernel:
    bells = {name: _with_a_bell(IN_LAX[name], twice / math.sqrt(math.pi)) for name, twice in (("erf", 2), ("erfc", -2))}
    value = functools.partial(evaluate, function, IN_LAX | bells)
    return InKernel(_of_scalars(value, 1), _of_scalars(lambda x, grad: jax.vjp(value, x)[1](grad), 2))


def constants(ops: Iterable[Op]) -> set[Value]:
    """Those of the ops' operands and results that one known number fills."""
    found: set[Value] = set()
    for op in ops:
        found.update(filter(_is_a_number, op.inputs))
        if (op.name in _TAKEN or op.name in _SPREAD) and found.issuperset(op.inputs):
            found.update(op.outputs)
    return found


def number(value: Value, producers: Mapping[Value, Op]) -> float | None:
    """What fills one of the `constants`, if that can be worked out."""
    try:
        return float(_Writer(0, ()).term(value, producers, {}))
    except (UnfitError, RecursionError):
        return None


def _is_a_number(value: Value) -> bool:
    if value.constant is None or isinstance(value.constant, jax.core.Tracer):
        return False
    return any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)) and value.aval.size == 1


@functools.cache
def _checked(function: Function) -> Formula:
    value, pull_back = in_kernel(function)
    if len(value.lines) > MOST_OPS or len(pull_back.lines) > 3 * MOST_OPS:
        raise UnfitError(f"it has more than {MOST_OPS} ops, or its derivative three times as many")
    if isinstance(value.result, str) or isinstance(pull_back.result, str):
        raise UnfitError("it is constant, or passes no gradient back")
    # Beyond an array's edge a kernel reads zeros, and relies on their product with a weight or a slope being zero.
    with np.errstate(all="ignore"):
        at_zero = [np.float16(evaluate(each, IN_NUMPY, *[np.float32(0)] * each.inputs)) for each in (value, pull_back)]
    if not np.isfinite(at_zero).all():
        raise UnfitError("its value or its slope at zero is not finite in float16")
    return Formula.of(_stock_labels().get(_outline(value), "elementwise"), function)


def _of_scalars(f: Callable[..., Any], inputs: int) -> Function:
    """The result outlasts this call, so it must not depend on the mesh."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())), source_info_util.reset_name_stack():
        program = Program.from_jaxpr(jax.make_jaxpr(f)(*[jax.ShapeDtypeStruct((), "float32")] * inputs))
    writer = _Writer(inputs, (np.dtype("float32"), np.dtype("bool")), keeps_rules=False)
    return writer.program(program, range(inputs))


@functools.cache
def _stock_labels() -> dict[Any, str]:
    labels = {}
    for name in _STOCK.split():
        with contextlib.suppress(UnfitError):
            labels[_outline(_of_scalars(getattr(jax.nn, name), 1))] = name
    return labels


def _outline(function: Function) -> Any:
    """All but its constants."""
    return tuple((op, *(term if isinstance(term, int) else None for term in terms)) for op, terms in function.lines)


class _Call(NamedTuple):
    """An op with a custom derivative. `terms` has its constants, and numbers its other operands."""

    op: Op
    terms: Sequence[Term]
    value: Function


class _Writer:
    """Writes one function, from its result backwards. Equal lines are written once, and constants are worked out."""

    def __init__(
        self, inputs: int, dtypes: Sequence[np.dtype], keeps_rules: bool = True, within: Sequence[_Call] = ()
    ) -> None:
        self.inputs, self.dtypes, self.keeps_rules, self.within = inputs, dtypes, keeps_rules, within
        self.lines: dict[tuple[str | Rule, tuple[Term, ...]], int] = {}
        self.recursions: list[_Call] = []  # Those taken for the function whose tangent this is.

    def program(self, program: Program, terms: Iterable[Term], output: int = 0) -> Function:
        return self.function(program.outputs[output], program.producers(), dict(zip(program.inputs, terms)))

    def function(self, result: Value, producers: Mapping[Value, Op], known: dict[Value, Term]) -> Function:
        term = self.term(result, producers, known)
        return Function(self.inputs, tuple(self.lines), term)

    def term(self, value: Value, producers: Mapping[Value, Op], known: dict[Value, Term]) -> Term:
        if value in known:
            return known[value]
        if _is_a_number(value):
            return _constant(np.asarray(value.constant).reshape(()), value.dtype)
        if (op := producers.get(value)) is None:
            raise UnfitError("it reads a second array, or a number that is not known while tracing")
        known[value] = term = self._op(op, lambda operand: self.term(operand, producers, known))
        if isinstance(term, int) and value.dtype not in self.dtypes:
            raise UnfitError(f"it rounds to {value.dtype.name}, or computes in that")
        if isinstance(term, int) and _undoes_a_rounding(op, producers):
            raise UnfitError(f"it rounds to {op.inputs[0].dtype.name} and back")
        return term

    def _op(self, op: Op, read: Callable[[Value], Term]) -> Term:
        name = "add" if op.name == "add_any" else op.name
        if FULL_PRECISION_SCOPE in op.scopes or op.params.get("accuracy") is not None:
            raise UnfitError(f"its {name} asks for precision")
        if name == "custom_jvp_call" and op.bodies and len(op.outputs) == 1 and not op.eqn.effects:
            return self._custom(op, [read(value) for value in op.inputs])
        if name == "custom_jvp_call" and len(op.outputs) > 1:
            raise UnfitError("it has a custom derivative of several results")
        if name not in _TAKEN and name not in _SPREAD:
            raise UnfitError(f"no kernel computes its {name.removesuffix('_call')}")
        result, first = op.outputs[0], read(op.inputs[0])
        if name == "select_n" and isinstance(first, str):
            return read(op.inputs[1 + int(float(first))])
        terms = [first, *map(read, op.inputs[1:]), *([repr(float(op.params["y"]))] if name == "integer_pow" else [])]
        if all(isinstance(term, str) for term in terms):
            return _folded(name, terms, op)
        arrays = [value for value, term in zip(op.inputs, terms) if isinstance(term, int)]
        if name in ("broadcast_in_dim", "reshape", "squeeze") and result.aval.shape:
            raise UnfitError(f"its {name} is not elementwise")
        if name == "reshard" and any(result.aval.sharding.spec):
            raise UnfitError("it splits its array over a mesh")
        if name == "convert_element_type" and arrays[0].dtype == bool != result.dtype:
            return self._line("select_n", first, "0.0", "1.0")
        if name == "convert_element_type" and arrays[0].dtype != bool == result.dtype:
            return self._line("ne", first, "0.0")
        if name in ("convert_element_type", "copy", *_SPREAD):
            return first
        if name == "pow" and isinstance(terms[1], int):
            raise UnfitError("no kernel computes a power whose exponent varies")
        return self._logic(name, terms) if op.inputs[-1].dtype == bool else self._line(name, *terms)

    def _logic(self, name: str, terms: Sequence[Term]) -> Term:
        """An op on truth values, none of which may stay a constant."""
        if name not in ("and", "or", "xor", "not"):
            raise UnfitError(f"no kernel computes its {name} of truth values")
        if all(isinstance(term, int) for term in terms):
            return self._line(name, *terms)
        array, constant = sorted(terms, key=lambda term: isinstance(term, str))
        if name == "xor":
            return self._line("not", array) if float(constant) else array
        return constant if bool(float(constant)) == (name == "or") else array

    def _custom(self, op: Op, operands: Sequence[Term]) -> Term:
        body, arrays = op.bodies[0].program, [term for term in operands if isinstance(term, int)]
        if not self.keeps_rules or not arrays:
            return self.term(body.outputs[0], body.producers(), dict(zip(body.inputs, operands)))
        numbers = iter(range(len(arrays)))
        terms = [next(numbers) if isinstance(term, int) else term for term in operands]
        call = _Call(op, terms, _Writer(len(arrays), self.dtypes, keeps_rules=False).program(body, terms))
        if self.within and _identity(call) == _identity(self.within[-1]):
            self.recursions.append(call)
            return self._line(AGAIN, *arrays)
        if len(self.within) == _MOST_RULES:
            raise UnfitError(f"its custom derivatives lie more than {_MOST_RULES} deep")
        tangent, recursions = self._tangent(call)
        # Two functions can share their code and their value, and close over different rules.
        if any(self._tangent(inner)[0] != tangent for inner in recursions):
            raise UnfitError("its custom derivative changes with its order")
        return self._line(Rule(call.value, tangent), *arrays)

    def _tangent(self, call: _Call) -> tuple[Function, list[_Call]]:
        op, count = call.op, call.value.inputs
        moving = [i for i, term in enumerate(call.terms) if isinstance(term, int)]

        def derivative(operands: list[Any], tangents: list[Any]) -> Any:
            f = lambda *arrays: op.bind([dict(zip(moving, arrays)).get(i, x) for i, x in enumerate(operands)])[0]
            return jax.jvp(f, [operands[i] for i in moving], tangents)

        avals = [value.aval for value in op.inputs]
        with op.eqn.ctx.manager, source_info_util.reset_name_stack():
            jaxpr = jax.make_jaxpr(derivative)(avals, [avals[i].to_tangent_aval() for i in moving])
        program, terms = Program.from_jaxpr(jaxpr), [*call.terms, *range(count, 2 * count)]
        if jaxpr.effects or _Writer(count, self.dtypes, keeps_rules=False).program(program, call.terms) != call.value:
            raise UnfitError("its custom derivative has an effect, or computes the value in another way")
        writer = _Writer(2 * count, self.dtypes, within=[*self.within, call])
        return writer.program(program, terms, output=1), writer.recursions

    def _line(self, op: str | Rule, *terms: Term) -> int:
        return self.lines.setdefault((op, terms), self.inputs + len(self.lines))


def _identity(call: _Call) -> tuple[Any, ...]:
    return call.value, compat.custom_jvp_origin(call.op.eqn)


def _undoes_a_rounding(op: Op, producers: Mapping[Value, Op]) -> bool:
    maker = producers.get(op.inputs[0]) if op.name == "convert_element_type" else None
    if maker is None or maker.name != "convert_element_type":
        return False
    wide, narrow, again = (value.dtype.itemsize for value in (maker.inputs[0], op.inputs[0], op.outputs[0]))
    return op.inputs[0].dtype != bool and narrow < min(wide, again)


def _folded(name: str, terms: Sequence[Term], op: Op) -> str:
    dtype = op.outputs[0].dtype
    if name not in IN_NUMPY:
        return _constant(float(terms[0]), dtype)
    if jnp.issubdtype(dtype, jnp.integer) and name in ("div", "and", "or", "xor", "not"):
        raise UnfitError(f"no kernel computes its {name} of integers")
    with np.errstate(all="ignore"):
        return _constant(IN_NUMPY[name](*(np.float64(term) for term in terms)), dtype)


def _constant(number: Any, dtype: np.dtype) -> str:
    with np.errstate(all="ignore"):
        return repr(float(np.asarray(number).astype(dtype)))
