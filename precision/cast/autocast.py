"""`autocast` and `full_precision`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jconv.ir import tracing
from jconv.ir.calls import Call
from jconv.ir.interpreter import Interpreter
from jconv.ir.program import Program
from jconv.ir.tracing import F
from jconv.rounding import FULL_PRECISION_SCOPE
from jconv.transforms.unfuse import unfused
from precision.cast.casting import Caster
from precision.cast.painting import Painting, paint
from precision.pins import Pins
from precision.policy import Policy, resolve


class _Decorator(functools.partial):
    """What `autocast` returns without a function. PyTorch's users will try it in a `with` statement."""

    def __enter__(self, *_: Any) -> None:
        raise TypeError("autocast is not a context manager: it rewrites a function. Write autocast(f)(*args)")

    __exit__ = __enter__


@overload
def autocast(f: F, policy: Policy | None = None, *, dtype: DTypeLike | None = None) -> F: ...
@overload
def autocast(*, policy: Policy | None = None, dtype: DTypeLike | None = None) -> Callable[[F], F]: ...


def autocast(f: Any = None, policy: Policy | None = None, *, dtype: DTypeLike | None = None) -> Any:
    """`f` in mixed precision, with its convolutions on jconv's algorithms. Its inputs and outputs keep their dtypes.

    Convolutions and matrix products run in half with float32 sums, and the arithmetic between them follows where
    that is safe. A product that asks for more precision than JAX's current default stays float32. `explain` shows each
    choice, and `verify` checks the outcome.

    `f` may be a model, a loss, a gradient or a whole training step; wrapping the loss is fastest. Only the arrays
    among its arguments are traced, and updates to Flax NNX modules among them survive. As under `jax.jit`, `f` is
    traced once for each kind of arguments, so what it closes over must not change.

    Args:
      f: a function of float32 arrays. Without it, the result is a decorator.
      policy: which ops run in half; by default `Policy()`.
      dtype: float16 or bfloat16, in place of the policy's.

    Examples:
      >>> fast = precision.autocast(lambda w, x: jnp.tanh(x @ w).sum())
      >>> jax.grad(fast)(jnp.eye(2), jnp.ones((3, 2))).dtype
      dtype('float32')
    """
    if isinstance(f, Policy):
        f, policy = None, f
    if isinstance(f, str | np.dtype | type(jnp.float16)) or f is np.float16:
        raise TypeError(f"f must be a function, but is {f!r}; for a decorator, write autocast(dtype=...)")
    resolved = resolve(policy, dtype)
    if f is None:
        return _Decorator(autocast, policy=resolved)

    def run(program: Program, arrays: Sequence[Any], call: Call) -> list[Any]:
        if suspension := tracing.suspended.value:
            suspension.settings.append(resolved)
            return Interpreter().run(program, arrays)
        program = unfused(program)
        return Caster(paint_call(program, call, resolved)).run(program, arrays)

    wrapper = tracing.rewritten(f, run)
    wrapper._autocast = f, resolved
    return wrapper


def unwrapped(f: Any, policy: Policy | None, dtype: DTypeLike | None) -> tuple[Any, Policy]:
    """What `explain`, `verify` and `search` look at. Of `autocast(g, p)`, jitted or not, `g` and by default `p`."""
    inner = getattr(f, "__wrapped__", None) if isinstance(f, jax.stages.Wrapped) else f
    attributes = vars(inner) if inspect.isfunction(inner) else {}
    original, own_policy = attributes.get("_autocast", (None, None))
    # `functools.wraps` copies the attribute to a wrapper of the user's, which is not ours to remove.
    if own_policy and attributes.get("__wrapped__") is original:
        return original, resolve(policy or own_policy, dtype)
    return f, resolve(policy, dtype)


def full_precision(f: F) -> F:
    """`f`, as a region that `autocast` leaves in float32, derivatives included. Elsewhere it changes nothing.

    Examples:
      >>> angles = precision.full_precision(lambda x, w: x @ w)
      >>> precision.autocast(angles, dtype=jnp.bfloat16)(jnp.array([[1025.0]]), jnp.ones((1, 1)))
      Array([[1025.]], dtype=float32)
    """
    if not callable(f):
        raise TypeError(f"full_precision wraps a function, not a {type(f).__name__}; write full_precision(f)(x)")

    @functools.wraps(f, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with jax.named_scope(FULL_PRECISION_SCOPE):
            return f(*args, **kwargs)

    return wrapper  # type: ignore[return-value]


def paint_call(program: Program, call: Call, policy: Policy) -> Painting:
    """Paints the program of a call, and warns of pins that match nothing in it and of products out of reach."""
    paths = [leaf.path for leaf in call.leaves()] if policy.keep else []
    painting = paint(program, policy, Pins(program, paths).kept(policy, warn=True))
    painting.warn_of_what_is_left()
    return painting
