"""Which alarms stand after a step, and which of them are worth waking someone for."""

from msgspec.structs import replace

from servedby.audit.claim import Pardon
from servedby.audit.monitor_state import MonitorState
from servedby.audit.readings import identity_of, is_listed, read, same_model
from servedby.audit.signals import signal_alarms
from servedby.audit.verdicts import NOT_MODEL, UNKNOWN, Alarm, AlarmKind, Severity
from servedby.fingerprint.drift import LONGEST, SHORTEST
from servedby.fingerprint.identity import IdentityState
from servedby.fingerprint.scoring import POOL_SIZE, Scorer

# Nothing resolves a new bank's renaming of an unchanged endpoint, so its ticket lapses after a week.
RENAMING_STANDS_FOR = 7 * 24 * 3600

_IN_WORDS = {UNKNOWN: "a model that the bank lacks", NOT_MODEL: "something other than a language model"}


def in_words(label: str) -> str:
    return _IN_WORDS.get(label, label)


def standing_alarms(state: MonitorState, at: float, scorer: Scorer | None, rate: float) -> tuple[Alarm, ...]:
    """`state.alarms` are those that stood before. An alarm keeps its start, and a page never softens."""
    found = [
        _attribution_alarm(state, at, scorer, rate),
        _identity_alarm(state, at),
        _drift_alarm(state, at, scorer),
        _bank_alarm(state, at),
        *signal_alarms(state.signals, at),
    ]

    alarms = []
    for alarm in filter(None, found):
        if earlier := state.alarm(alarm.kind):
            severity = Severity.PAGE if earlier.severity is Severity.PAGE else alarm.severity
            alarm = replace(alarm, since=earlier.since, severity=severity)
        alarms.append(alarm)
    return tuple(alarms)


def renaming_alarm(before: str, after: str, at: float) -> Alarm:
    summary = f"A new bank reads the same answers as {in_words(after)}, not {in_words(before)}."
    return Alarm(AlarmKind.BANK_CHANGED_VERDICT, Severity.TICKET, at, before, after, summary=summary)


def reference_left(state: MonitorState, label: str | None, scorer: Scorer, rate: float) -> bool:
    """Whether the reference no longer serves this model either, and the target still answers as it does."""
    yardstick = state.yardstick
    if not yardstick.follows_reference or yardstick.is_changed or not yardstick.drift.baseline:
        return False

    trusted = yardstick.drift.baseline[-LONGEST:]
    if not same_model(label, read(trusted[-POOL_SIZE:], scorer).label, scorer):
        return True
    return (
        is_listed(label, scorer)
        and identity_of(trusted, label, scorer, rate).state is not IdentityState.MATCH
    )


def _severity(pages: bool) -> Severity:
    return Severity.PAGE if pages else Severity.TICKET


def _attribution_alarm(state: MonitorState, at: float, scorer: Scorer | None, rate: float) -> Alarm | None:
    departure, now = state.track.departure, state.track.attribution
    if departure is None or now is None:
        return None

    before = departure.before.label
    pages = (
        departure.grave
        and scorer is not None
        and not same_model(state.claim.expect, now.label, scorer)
        and not reference_left(state, before, scorer, rate)
    )
    summary = f"The answers now come from {in_words(now.label)}, no longer from {in_words(before)}."
    if now.probability is not None:
        summary += f" The bank gives that {min(now.probability, 0.99):.0%}."

    return Alarm(
        AlarmKind.ATTRIBUTION_CHANGED, _severity(pages), at, before, now.label, now.probability, summary
    )


def _identity_alarm(state: MonitorState, at: float) -> Alarm | None:
    claim, identity = state.claim, state.claim.identity
    earlier = state.alarm(AlarmKind.IDENTITY_MISMATCH)

    # A bank that drops the expected model has not cleared the endpoint.
    if identity.state is IdentityState.UNLISTED or (claim.is_broken and claim.expect is None):
        return earlier
    if not claim.is_broken:
        return None

    attribution = state.track.attribution
    after = attribution.label if attribution and attribution.family is None else identity.suspect or UNKNOWN
    summary = f"The answers are not those of {claim.expect}: they point to {in_words(after)}."
    if share := identity.foreign_share:
        summary += f" Between {share.low:.0%} and {share.high:.0%} of them are foreign."

    pages = identity.is_clear and not state.vouched_for
    return Alarm(
        AlarmKind.IDENTITY_MISMATCH, _severity(pages), at, claim.expect or "", after, summary=summary
    )


def _drift_alarm(state: MonitorState, at: float, scorer: Scorer | None) -> Alarm | None:
    yardstick = state.yardstick
    if not yardstick.is_changed:
        return None

    clear = yardstick.drift.clear
    before = "reference" if yardstick.follows_reference else "baseline"
    after = "clearly different" if clear else "slightly different"
    summary = f"The answers are {after} from those of the target's {before}."

    if scorer:
        pages = clear and not _bank_explains_drift(state, scorer)
    else:
        # A bank that is briefly missing must not turn the ticket that it explained into a page.
        pages = clear and not (state.has_had_bank and state.alarm(AlarmKind.DRIFT))
    return Alarm(AlarmKind.DRIFT, _severity(pages), at, before, after, summary=summary)


def _bank_explains_drift(state: MonitorState, scorer: Scorer) -> bool:
    """Drift inside a family, or towards the expected model, can wait for the morning."""
    drift, track = state.yardstick.drift, state.track
    before = read(drift.baseline[-LONGEST:], scorer)

    # One misreading in a month of standing as a ticket must not page, so a confirmed change speaks too.
    readings = [read(drift.recent[-SHORTEST:], scorer)]
    if track.attribution and (track.departure or state.yardstick.follows_reference):
        readings.append(track.attribution)

    expect = state.claim.expect
    righted = not state.yardstick.follows_reference and not same_model(expect, before.label, scorer)
    return any(now.is_kin(before) or (righted and same_model(expect, now.label, scorer)) for now in readings)


def _bank_alarm(state: MonitorState, at: float) -> Alarm | None:
    claim = state.claim
    if claim.confirmed and claim.pardon is Pardon.NEW_BANK:
        summary = f"By a new bank, the answers are not those of {claim.expect}. The endpoint has not changed."
        return Alarm(
            AlarmKind.BANK_CHANGED_VERDICT,
            Severity.TICKET,
            at,
            claim.expect or "",
            IdentityState.MISMATCH.value,
            summary=summary,
        )

    renaming, now = state.alarm(AlarmKind.BANK_CHANGED_VERDICT), state.track.attribution
    holds = renaming and now and renaming.after == now.label and at - renaming.since < RENAMING_STANDS_FOR
    return renaming if holds else None
