"""Says why a verdict is what it is: the grounds of a pass, the cause of a failure, and the advice that fits."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from precision.check import blame, comparing, faults
from precision.check.blame import Blame
from precision.check.faults import Fault
from precision.check.scaling import power
from precision.check.verdict import Verdict

_LARGEST_TRAINING_SCALE = 2.0**24  # LossScale's default maximum.
_SEARCH = "precision.search, with the same arguments, finds a policy that passes."


@dataclasses.dataclass(frozen=True)
class Findings:
    headline: str
    notes: tuple[str, ...] = ()
    faults: tuple[Fault, ...] = ()


def explain(verdict: Verdict) -> Findings:
    if verdict.reference.nonfinite:
        fault = blame.nonfinite(verdict)
        return Findings(f"FAILED: the results are not finite even in float32 ({_place(fault)}).", (), (fault,))
    if verdict.scale_fault:
        headline = f"FAILED: the loss scale changes the gradient at {_place(verdict.scale_fault)}. {_tally(verdict)}"
        return Findings(headline, (), (verdict.scale_fault,))
    found = _passed(verdict) if verdict.ok else _failed(verdict)
    return dataclasses.replace(found, notes=(*_shares(verdict), *found.notes))


def obstacle(verdict: Verdict) -> str:
    """Why a policy that pins every op fails."""
    if found := explain(verdict).faults:
        return f"{found[0].op} at {_place(found[0])} fails whatever is pinned ({found[0].kind}). {found[0].remedy}"
    if verdict.reference.checked.inner_policies:
        return "f holds an autocast of its own, which pins do not reach; search the function that it wraps"
    if verdict.has_half:
        return (
            "what f casts by hand is out of tolerance already; write f in float32, or pass a wider rtol and grad_rtol"
        )
    return "not even float32 passes, since the tolerance is below its own rounding; pass a wider rtol and grad_rtol"


def _passed(verdict: Verdict) -> Findings:
    reference, errors, scale = verdict.reference, verdict.outcome.errors, verdict.outcome.scale
    if not verdict.has_half:
        return Findings(
            f"OK, but no op ran in {verdict.policy.dtype.name}. autocast changes only float32 convolutions and matrix "
            "products that are not pinned and ask for no precision; are the arrays float64?"
        )
    notes, arithmetic = [], errors
    headline = f"OK: every leaf agrees with float32, in {_setting(verdict)}."
    if verdict.held_errors is not None:
        arithmetic = np.minimum(errors, verdict.held_errors)
        headline = f"OK: every leaf agrees with float32 but for near ties, in {_setting(verdict)}."
        floats = verdict.held_errors[reference.checked.is_float]
        usual = f"the median leaf is off by {np.median(floats):.2%}" if floats.size else "the results agree"
        notes.append(
            "Rounding decides some near ties the other way, as at a ReLU's corner or in an argmax. With those held as "
            f"in float32, {usual}, and the real run is no further off than they explain."
        )
    if wide := int((arithmetic > reference.tolerances).sum()):
        times = "twice" if reference.coarseness.max() == 1 else "what three bits fewer make of twice"
        notes.append(
            f"The model amplifies rounding: {wide} of {len(errors)} leaves exceed the usual tolerance, but not {times} "
            "the error of TF32, which is what float32 gets on an NVIDIA card."
        )
    if scale > _LARGEST_TRAINING_SCALE:
        notes.append(f"The gradients are small: let training reach this with LossScale(maximum={power(scale)}).")
    return Findings(headline, tuple(notes))


def _failed(verdict: Verdict) -> Findings:
    hunt, tally, checked = Blame(verdict), _tally(verdict), verdict.reference.checked
    if found := hunt.faults():
        notes = (_SEARCH,) if all(fault.pin for fault in found) else ()
        return Findings(f"FAILED: {found[0].kind} at {_place(found[0])}. {tally}", notes, found)
    if checked.inner_policies:
        advice = "To have the line named, verify the function that it wraps, with that function's arguments."
        return Findings(f"FAILED: {tally} f holds an autocast of its own, in which no fault can be sought.", (advice,))
    if verdict.is_sensitive:
        return _not_shown(verdict, hunt)
    if not hunt.passes_unrounded() or hunt.is_harmless():
        return Findings(
            f"FAILED: {tally} Rounding does not explain it.",
            (
                "A simulation of the same roundings is closer to float32 than the real run. Unless f is random or "
                "holds a kernel of its own, this is a fault of jconv's or XLA's. To see if an algorithm is the cause, "
                'verify again under jconv.options(algorithm="xla").',
            ),
        )
    other = "Use float16, which has three more bits, or pass" if verdict.reference.coarseness.max() > 1 else "Pass"
    advice = f"Small errors add up. {other} a wider rtol or grad_rtol, or let precision.search keep more in float32."
    return Findings(f"FAILED: {tally} No single op is to blame.", (advice,))


def _not_shown(verdict: Verdict, hunt: Blame) -> Findings:
    reference = verdict.reference
    worst = int(np.where(verdict.failing, comparing.relative(reference.baseline, reference.coarseness), -1).argmax())
    headline = (
        "NOT SHOWN: the model is too sensitive to rounding. Even TF32, JAX's default for float32 on NVIDIA cards, "
        f"moves {reference.checked.paths[worst]} by {reference.baseline[worst]:.1%}. {_tally(verdict)}"
    )
    if not reference.checked.is_float[verdict.failing].any():
        advice = (
            "So many of its entries are near ties that agreeing on the rest shows little, as in a long ranking. Return "
            "the floats that decide them instead, or compute those in float32."
        )
    elif origin := hunt.origin():
        advice = (
            f"Most of the error is the rounding at {origin}, amplified by what follows. If those digits matter, "
            'compute it in float32 with precision="highest", which also keeps TF32 out.'
        )
    else:
        advice = (
            "No one op's rounding accounts for it: many layers each amplify a little, as norms over few values do. "
            "A larger batch or larger inputs may give a verdict. If this error is bearable, pass it as rtol or "
            "grad_rtol."
        )
    return Findings(headline, (advice,) if reference.checked.own_dtypes else (advice, _SEARCH))


def _shares(verdict: Verdict) -> Iterator[str]:
    """Of the first few integer and boolean leaves that differ."""
    checked, errors = verdict.reference.checked, verdict.outcome.errors
    for i in np.flatnonzero(~checked.is_float & (errors > 0))[:3]:
        size, cause = verdict.reference.want[i].size, "" if verdict.failing[i] else ", all near ties"
        yield f"In {checked.paths[i]}, {round(errors[i] * size)} of {size} entries differ ({errors[i]:.2%}){cause}."


def _setting(verdict: Verdict) -> str:
    scale = verdict.outcome.scale
    return verdict.policy.dtype.name + ("" if scale == 1 else f" at loss scale {power(scale)}")


def _tally(verdict: Verdict) -> str:
    return f"In {_setting(verdict)}, {verdict.failing.sum()} of {len(verdict.failing)} leaves are out of tolerance."


def _place(fault: Fault) -> str:
    return faults.place(fault.source, fault.layer)
