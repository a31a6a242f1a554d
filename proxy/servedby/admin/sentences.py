"""A target's verdict in one plain sentence."""

from servedby.audit.settings import expectation
from servedby.audit.status import TargetView
from servedby.bank.bank import Bank
from servedby.detectors.verdict import Verdict
from servedby.fingerprint.drift import DriftState
from servedby.fingerprint.identity import IdentityState
from servedby.fingerprint.reading import NOT_MODEL, UNKNOWN

MOSTLY = 0.8  # A smaller foreign share is described as a mixed pool, not as a swap.

_DRIFT = {
    DriftState.LEARNING: "its baseline is still being learned",
    DriftState.STABLE: "it answers as it did before",
    DriftState.SUSPECT: "its answers may be changing",
    DriftState.CHANGED: "its answers have changed",
}
_AGAINST_REFERENCE = {
    DriftState.LEARNING: "the comparison with {} is still being learned",
    DriftState.STABLE: "it answers as {} does",
    DriftState.SUSPECT: "its answers may differ from those of {}",
    DriftState.CHANGED: "its answers differ from those of {}",
}


def summary(view: TargetView, bank: Bank | None) -> str:
    if view.status.verdict.answered_at is None:
        return "No answers yet."

    verdict, reference = view.status.verdict, view.target.reference
    drift = _AGAINST_REFERENCE[verdict.drift].format(reference) if reference else _DRIFT[verdict.drift]
    if view.status.verdict.judged_at is None:
        return f"There is no bank to tell the model by; {drift}."

    sentence = f"{_identity(view, bank)}; {drift}."
    return sentence if view.is_fresh else f"Out of date. {sentence}"


def _identity(view: TargetView, bank: Bank | None) -> str:
    verdict = view.status.verdict
    match verdict.identity:
        case IdentityState.MATCH:
            return f"Served by {verdict.expected}, as expected"
        case IdentityState.MISMATCH:
            return _mismatch(verdict) + (", which was accepted" if verdict.accepted else "")
        case IdentityState.UNDECIDED:
            return f"Can't tell yet whether this is {verdict.expected}{_resemblance(verdict)}"
        case IdentityState.UNLISTED:
            name = view.target.expect or view.target.model
            if candidates := expectation(view.target, bank).candidates if bank else ():
                return f"{name} may be {' or '.join(candidates)} in the bank, so set `expect`"
            return f"The bank does not list {name}{_resemblance(verdict)}"


def _mismatch(verdict: Verdict) -> str:
    other = _describe(verdict.suspected or UNKNOWN)
    if verdict.foreign_share is None or verdict.foreign_interval is None or verdict.foreign_share >= MOSTLY:
        return f"Not {verdict.expected}: the answers look like {other}"

    low, high = verdict.foreign_interval
    share = f"about {verdict.foreign_share:.0%} ({low:.0%} to {high:.0%})"
    return f"Not only {verdict.expected}: {share} of the answers look like {other}"


def _resemblance(verdict: Verdict) -> str:
    if verdict.attribution in (None, verdict.expected):
        return ""
    return f" (the answers look like {_describe(str(verdict.attribution))})"


def _describe(attribution: str) -> str:
    names = {UNKNOWN: "a model that the bank lacks", NOT_MODEL: "lists that no language model wrote"}
    return names.get(attribution, attribution)
