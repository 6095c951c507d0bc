"""`verify`: is a function right in half precision, and if not, which line broke it?"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jconv import promotion
from jconv.ir import tracing
from precision.cast.autocast import unwrapped
from precision.check import findings, ranges
from precision.check.checked_call import CheckedCall
from precision.check.reference import Reference, Settings
from precision.check.report import Report
from precision.check.verdict import Verdict
from precision.loss_scale import LossScale
from precision.policy import Policy


@tracing.takes_no_keywords_for_f
def verify(
    f: Callable[..., Any],
    *args: Any,
    policy: Policy | None = None,
    dtype: DTypeLike | None = None,
    argnums: int | Sequence[int] | None = 0,
    has_aux: bool = False,
    scale: ArrayLike | LossScale | None = None,
    rtol: float | None = None,
    grad_rtol: float | None = None,
    atol: float = 0,
) -> Report:
    """Compares the outputs and gradients of `f(*args)` under `autocast` with float32's, and says what broke.

    A leaf passes if ‖got − want‖ / ‖want‖ is within its tolerance, or within twice TF32's error. Integers and booleans
    must be equal. Where rounding only decides a near tie the other way, as at a ReLU's corner, the arithmetic is
    judged with the tie held. What `f` casts by hand is float32 in the reference. No argument is changed.

    Args:
      f: any function that `autocast` takes.
      *args: real weights and a real batch: what overflows depends on the values.
      policy: as for `autocast`.
      dtype: as for `autocast`. If `f` multiplies in a half dtype of its own, that is the default.
      argnums: the arguments whose float leaves are differentiated; None checks the outputs alone. An output that is
        not a scalar gets a seeded random cotangent.
      has_aux: whether `f` returns `(output, aux)`. `aux` is compared, but not differentiated.
      scale: the loss scale, as a number or a `LossScale`. By default, the largest that leaves the gradients finite;
        2**15 if that is ample, and 1 for bfloat16.
      rtol: the tolerance for outputs: by default 2e-3 for float16, and eight times that for bfloat16.
      grad_rtol: for gradients: 2e-2, and eight times that.
      atol: an absolute error to allow besides, as a root mean square over the leaf.

    Examples:
      >>> w, x = jnp.eye(2), jnp.array([[300.0, 400.0]])
      >>> precision.verify(lambda w, x: (x @ w).sum(), w, x).ok
      True
      >>> [(fault.kind, fault.phase) for fault in precision.verify(lambda w, x: (x @ w).sum(), 300 * w, x).faults]
      [('overflow', 'forward')]
    """
    with experimenting():
        settings = Settings(scale, rtol, grad_rtol, atol)
        verdict = Verdict(*prepare(f, args, policy, dtype, argnums, has_aux, settings), warn=True)
        found = findings.explain(verdict)
    measure = experimenting()(lambda: ranges.measure(verdict.simulation, verdict.outcome.scale))
    used = None if argnums is None else verdict.outcome.scale
    return Report(verdict.leaves(), found.faults, verdict.policy.dtype, used, verdict.is_sensitive, found, measure)


@contextlib.contextmanager
def experimenting() -> Iterator[None]:
    """A check provokes overflows and reads results, and those who run one may have told JAX to stop at either."""
    with jax.debug_nans(False), jax.debug_infs(False), jax.transfer_guard("allow"), promotion.standard():
        yield


def prepare(
    f: Callable[..., Any],
    args: Sequence[Any],
    policy: Policy | None,
    dtype: DTypeLike | None,
    argnums: int | Sequence[int] | None,
    has_aux: bool,
    settings: Settings,
) -> tuple[Reference, Policy]:
    checked = CheckedCall(unwrapped(f, policy, dtype)[0], args, argnums, has_aux)
    resolved = policy_for(f, policy, dtype, checked.own_dtypes | {each.dtype for each in checked.inner_policies})
    return Reference(checked, resolved.dtype, settings), resolved


def policy_for(f: Any, policy: Policy | None, dtype: DTypeLike | None, inside: set[np.dtype]) -> Policy:
    """The policy that the arguments mean. If they name none, its dtype is the one that `f` uses `inside`."""
    inner, resolved = unwrapped(f, policy, dtype)
    is_open = inner is f and policy is None and dtype is None
    return resolved.replace(dtype=next(iter(inside))) if is_open and len(inside) == 1 else resolved
