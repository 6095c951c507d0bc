"""`search`: a policy under which `verify` passes."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax.typing import ArrayLike, DTypeLike

from jconv import errors
from jconv.ir import tracing
from jconv.ir.program import Op
from jconv.terminal import can_animate
from precision.check import faults, findings
from precision.check.blame import Blame
from precision.check.reference import Reference, Settings
from precision.check.verdict import Verdict
from precision.check.verify import experimenting, prepare
from precision.loss_scale import LossScale
from precision.policy import Policy

# The simulation is close to the real run, but not equal. Each time it proves too hopeful, it is held to less error.
_MARGINS = (1.0, 0.7, 0.35)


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
      ValueError: if not even keeping every op in float32 passes. The message says why.

    Examples:
      >>> def f(w, x):
      ...     return (x @ w * 1000).sum()
      >>> w, x = jnp.eye(2), jnp.array([[300.0, 400.0]])
      >>> precision.verify(f, w, x, policy=precision.search(f, w, x, progress=False)).ok
      True
    """
    from rich import console  # Importing rich takes longer than importing all of precision.

    screen = console.Console(stderr=True, quiet=not progress, markup=False, highlight=False)
    spinner = screen.status("precision.search is running") if progress and can_animate(screen) else None
    with spinner or contextlib.nullcontext(), experimenting():
        screen.print("search: running in float32")
        reference, policy = prepare(f, args, policy, dtype, argnums, has_aux, Settings(scale, rtol, grad_rtol, atol))
        found = _search(reference, policy, lambda line: screen.print(f"search: {line}"))
    if found.policy != policy and not any(choice.half for choice in found.painting.choices.values()):
        errors.warn(
            f"only float32 can pass: the policy leaves no op in {policy.dtype.name}, so it gains no speed; "
            "try the other half dtype, or a wider rtol and grad_rtol"
        )
    return found.policy


def _search(reference: Reference, policy: Policy, say: Callable[[str], None]) -> Verdict:
    checked = reference.checked

    def judge(policy: Policy, warn: bool = False) -> Verdict:
        verdict = Verdict(reference, policy, warn=warn)
        pins = "every op pinned" if "*" in policy.keep else f"{len(policy.keep)} pins"
        say(f"{policy.dtype.name} with {pins} {'passes' if verdict.ok else 'fails'}")
        return verdict

    def show(ops: Iterable[Op]) -> None:
        for op in ops:
            say(f"keeping {op.name} at {faults.place(op.source, checked.layers[op])} in float32")

    if (verdict := judge(policy, warn=True)).ok:
        return verdict
    last_resort = verdict if reference.nonfinite else judge(policy.replace(keep=[*policy.keep, "*"]))
    if not last_resort.ok:
        raise ValueError(f"no policy can pass: {findings.obstacle(last_resort)}")
    for margin in _MARGINS:
        blame = Blame(verdict)
        show(blame.hunt())
        show(itertools.islice(iter(functools.partial(blame.pin_the_worst, margin), None), 3))
        show(blame.pin_a_stretch(margin))
        if blame.pinned:
            verdict = judge(policy.replace(keep=[*verdict.policy.keep, *map(checked.pins.only, blame.needed())]))
            if verdict.ok:
                return verdict
    return last_resort
