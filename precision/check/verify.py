"""`verify` and `search`."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from jconv import errors, promotion
from jconv.ir import source, tracing
from jconv.ir.program import Op
from jconv.terminal import can_animate
from precision.cast.autocast import unwrapped
from precision.check import ranges
from precision.check.blame import Blame
from precision.check.checked_call import CheckedCall
from precision.check.reference import Outcome, Reference
from precision.check.report import Report, sensitivity
from precision.loss_scale import LossScale
from precision.policy import Policy

_MOST_FAULTS = 8
# The simulation is close to the real run, but not equal. Each time it proves too hopeful, it is held to less error.
_MARGINS = (1.0, 0.7, 0.35)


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

    A leaf passes if ‖got − want‖ / ‖want‖ is within its tolerance. No argument is changed.

    Args:
      f: any function that `autocast` takes.
      *args: real weights and a real batch: what overflows depends on the values.
      policy, dtype: as for `autocast`.
      argnums: the arguments whose float leaves are differentiated; None checks the outputs alone. An output that is
        not a scalar gets a seeded random cotangent.
      has_aux: whether `f` returns `(output, aux)`. `aux` is compared, but not differentiated.
      scale: the loss scale, as a number or a `LossScale`. By default, the largest that leaves the gradients finite;
        2**15 if that is ample, and 1 for bfloat16.
      rtol: the tolerance for outputs: by default 2e-3 for float16, and eight times that for bfloat16.
      grad_rtol: for gradients: 2e-2, and eight times that.
      atol: an absolute error to allow besides, as a root mean square over the leaf.

    >>> w, x = jnp.eye(2), jnp.array([[300.0, 400.0]])
    >>> precision.verify(lambda w, x: (x @ w).sum(), w, x).ok
    True
    >>> [(fault.kind, fault.phase) for fault in precision.verify(lambda w, x: (x @ w).sum(), 300 * w, x).faults]
    [('overflow', 'forward')]
    """
    with _experimenting():
        reference, policy = _prepare(f, args, policy, dtype, argnums, has_aux, scale, rtol, grad_rtol, atol)
        outcome, blame = reference.run(policy, warn=True), Blame(reference, policy)
        if reference.nonfinite:
            faults: Any = (blame.nonfinite(),)
        else:
            for _ in itertools.islice(blame.hunt(outcome), _MOST_FAULTS):
                pass
            faults = blame.faults()
    measure = functools.cache(_experimenting()(lambda: ranges.measure(blame.simulation, outcome.scale)))
    verdict = (
        reference.leaves(outcome),
        faults,
        policy.dtype,
        None if argnums is None else outcome.scale,
        reference.sensitive,
    )
    return Report(*verdict, measure, outcome.has_half, _is_nested=bool(reference.checked.inner_policies))


@contextlib.contextmanager
def _experimenting() -> Iterator[None]:
    """A check provokes overflows, and those who run one are likely to have told JAX to stop at them."""
    with jax.debug_nans(False), jax.debug_infs(False), promotion.standard():
        yield


def _prepare(
    f: Callable[..., Any],
    args: Sequence[Any],
    policy: Policy | None,
    dtype: DTypeLike | None,
    argnums: int | Sequence[int] | None,
    has_aux: bool,
    *settings: Any,
) -> tuple[Reference, Policy]:
    """By default, the dtype is the one that every `autocast` inside `f` has."""
    inner, resolved = unwrapped(f, policy, dtype)
    checked = CheckedCall(inner, args, argnums, has_aux)
    inside = {each.dtype for each in checked.inner_policies}
    if inner is f and policy is None and dtype is None and len(inside) == 1:
        resolved = resolved.replace(dtype=inside.pop())
    return Reference(checked, resolved.dtype, *settings), resolved


@tracing.takes_no_keywords_for_f
def search(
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
    progress: bool = True,
) -> Policy:
    """The policy, with as few more pins as it takes for `verify` to pass. The other arguments are `verify`'s.

    It warns if no product can stay in half. With `progress`, it shows its work on standard error.

    Raises:
      ValueError: if no policy helps, because the float32 run is not finite or the model is too sensitive to check.

    >>> def f(w, x):
    ...     return (x @ w * 1000).sum()
    >>> w, x = jnp.eye(2), jnp.array([[300.0, 400.0]])
    >>> precision.verify(f, w, x, policy=precision.search(f, w, x, progress=False)).ok
    True
    """
    from rich import console  # Importing rich takes longer than importing all of precision.

    screen = console.Console(stderr=True, quiet=not progress, markup=False, highlight=False)
    spinner = screen.status("precision.search is running") if progress and can_animate(screen) else None
    with spinner or contextlib.nullcontext(), _experimenting():
        screen.print("search: running in float32")
        reference, policy = _prepare(f, args, policy, dtype, argnums, has_aux, scale, rtol, grad_rtol, atol)
        found = _search(reference, policy, lambda line: screen.print(f"search: {line}"))
    if found != policy and not any(choice.half for choice in reference.paint(found).choices.values()):
        errors.warn(
            f"only float32 can pass: the policy leaves no op in {found.dtype.name}, so it gains no speed; "
            "try the other half dtype, or a wider rtol and grad_rtol"
        )
    return found


def _search(reference: Reference, policy: Policy, say: Callable[[str], None]) -> Policy:
    if reference.nonfinite:
        fault = Blame(reference, policy).nonfinite()
        raise ValueError(f"no policy can pass: {fault.op} at {fault.source} is not finite. {fault.remedy}")

    def check(policy: Policy, warn: bool = False) -> Outcome:
        outcome = reference.run(policy, warn=warn)
        say(f"{policy.dtype.name} with {len(policy.keep)} pins {'passes' if reference.passes(outcome) else 'fails'}")
        return outcome

    def show(ops: Iterable[Op]) -> None:
        for op in ops:
            say(f"keeping {op.name} at {source.shorten(op.source)} in float32")

    def pinning(policy: Policy, ops: Iterable[Op]) -> Policy:
        return policy.replace(keep=[*policy.keep, *map(reference.checked.pins.only, ops)])

    found, outcome = policy, check(policy, warn=True)
    for margin in _MARGINS:
        if reference.passes(outcome):
            return found
        blame = Blame(reference, found)
        show(blame.hunt(outcome))
        mended = pinning(found, blame.needed())
        show(itertools.islice(iter(functools.partial(blame.pin_the_worst, margin), None), 3))
        if reference.sensitive and blame.is_hopeless():
            so_far = f" These pins mend its other faults: {list(mended.keep)}." if mended != policy else ""
            raise ValueError(f"no policy can be shown to pass: {sensitivity(reference.leaves(outcome))}{so_far}")
        show(blame.pin_a_stretch(margin))
        if blame.pinned:
            found = pinning(found, blame.needed())
            outcome = check(found)
    if reference.passes(outcome):
        return found
    found = policy.replace(keep=[*policy.keep, "*"])
    if not reference.passes(check(found)):
        raise ValueError(
            "not even float32 passes: the tolerance is below its own rounding, or f holds an autocast of its own; "
            "pass a wider rtol and grad_rtol, or search the function without that autocast"
        )
    return found
