"""From a Python function to a program, to inspect it or to run it rewritten."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax

from jconv.ir import calls
from jconv.ir.program import Program, Value
from jconv.ir.retracing import SkeletonCache

F = TypeVar("F", bound=Callable[..., Any])
Run = Callable[[Program, Sequence[Any], calls.Call], Sequence[Any]]


class Suspension:
    """Collects the settings of each rewriter that it switches off. Each is a new key to `jit`, so none is missed."""

    def __init__(self) -> None:
        self.settings: list[Any] = []


suspended = jax.make_user_context(None)
"""Under a `Suspension`, a rewriter that would round changes nothing. That is how a reference is traced."""


class Traced(NamedTuple):
    """A call as a program from `call.arrays` to the arrays of a `calls.Result` with this `skeleton`."""

    call: calls.Call
    program: Program
    skeleton: calls.Skeleton


def trace(f: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> Traced:
    """Traces `f` on arrays or `ShapeDtypeStruct`s. Nothing runs, and no argument changes.

    Examples:
      >>> [op.name for op in trace(lambda x: jnp.sin(x) * 2, [jnp.ones(3)]).program.walk()]
      ['sin', 'mul']
    """
    check_callable(f)
    call = calls.Call(f, args, kwargs or {})
    return Traced(call, *trace_call(call.skeleton, call.arrays))


def rewritten(f: F, run: Run) -> F:
    """`f`, with its program run by `run(program, arrays, call)`.

    The result is jitted, for `jit`'s cache: it knows every setting that a trace depends on. Without it, each call
    would rebuild the loops in `f`, and compile them again.
    """
    check_callable(f)
    jitted_for = SkeletonCache(name_of(f), functools.partial(_jitted, name_of(f), run))

    @functools.wraps(f, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call = calls.Call(f, args, kwargs)
        loan = _Loan(call)
        try:
            return call.finish(jitted_for(call.skeleton)(loan, call.arrays))
        finally:
            del loan.call

    vars(wrapper)["_rewrites"] = f
    return wrapper  # type: ignore[return-value]


class _Loan:
    """Lends a call to its trace. JAX's global caches keep static arguments for good, so it is emptied afterwards."""

    def __init__(self, call: calls.Call) -> None:
        self.call = call

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Loan)


def _jitted(name: str, run: Run) -> Callable[[_Loan, list[Any]], calls.Result]:
    """A new function for the calls of one skeleton. What JAX caches for it goes when it does."""

    def staged(loan: _Loan, arrays: list[Any]) -> calls.Result:
        loan.call.warn_of_hidden_arrays()
        program, skeleton = trace_call(loan.call.skeleton, arrays)
        return calls.Result(list(run(program, arrays, loan.call)), skeleton)

    staged.__name__ = name
    return jax.jit(staged, static_argnums=0)


def trace_call(skeleton: calls.Skeleton, arrays: Sequence[Any]) -> tuple[Program, calls.Skeleton]:
    jaxpr, result = jax.make_jaxpr(lambda *arrays: calls.invoke(skeleton, arrays), return_shape=True)(*arrays)
    program = Program.from_jaxpr(jaxpr)
    kept, skeleton = calls.without_round_trips(skeleton, result.skeleton, _sources(program))
    return Program(program.inputs, program.ops, [program.outputs[i] for i in kept]), skeleton


def _sources(program: Program) -> list[int | None]:
    """For each output, the input that it merely passes on."""
    found: dict[Value, int | None] = {value: i for i, value in enumerate(program.inputs)}
    for op in program.ops:
        if op.name == "remat2":
            passed = zip(op.outputs, _sources(op.bodies[0].program))
            found.update((value, found.get(op.inputs[i])) for value, i in passed if i is not None)
    return [found.get(value) for value in program.outputs]


def takes_no_keywords_for_f(function: F) -> F:
    """For a `function(f, *args, ...)` whose keywords are its own: answers any other with the way to pass it to `f`."""
    known = [name for name, p in inspect.signature(function).parameters.items() if p.kind is not p.VAR_POSITIONAL]

    @functools.wraps(function)
    def checking(*args: Any, **keywords: Any) -> Any:
        for keyword in keywords.keys() - known:
            raise TypeError(
                f"{function.__name__} has no keyword {keyword!r}; it takes {', '.join(known[1:])}. "
                f"If it is meant for f, pass functools.partial(f, {keyword}=...)"
            )
        return function(*args, **keywords)

    return checking  # type: ignore[return-value]


def name_of(f: Callable[..., Any]) -> str:
    return getattr(f, "__name__", type(f).__name__)


def check_callable(f: Any) -> None:
    if not callable(f):
        raise TypeError(f"f must be a function, but is a {type(f).__name__}; pass the function, not its result")
