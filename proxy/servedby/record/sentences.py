"""The record in words, for the terminal, the report page and the evidence report. Times are in UTC."""

from itertools import groupby

from servedby.audit.incidents import Basis, Ending, Spell
from servedby.fingerprint.reading import in_words
from servedby.record.documents import Incident, PeriodReport, Range, TargetReport
from servedby.record.times import HOUR
from servedby.web.markup import counted, moment, roughly

SPELLS_LISTED = 5
MOSTLY = 0.8  # A smaller foreign share is described as a mixed pool, not as a swap.
BUSY_HOUR = 0.4  # Of the worst hour's wrong time. Below a half, since 25 hours on end touch one hour twice.

_TO_THE_MINUTE = "%Y-%m-%d %H:%M"
_ENDINGS = {
    Ending.RECOVERED: "good answers had cleared the alert",
    Ending.ACCEPTED: "an operator accepted the change",
    Ending.RECONFIGURED: "the target was reconfigured",
}


def served(incident: Incident) -> str:
    bought, spell = incident.expected or incident.model, incident.spells[-1]
    other = " and ".join(map(in_words, incident.served)) or "another model"
    if spell.basis is Basis.FOLLOW_UPS:
        return f"Some or all of the apps' requests were answered by {other}, not by {bought}."
    if not incident.served:
        return f"The answers were no longer those that {bought} had been giving."
    if spell.foreign_share is not None and spell.foreign_share < MOSTLY:
        return f"About {spell.foreign_share:.0%} of the answers came from {other}, not from {bought}."
    return f"The answers came from {other}, not from {bought}."


def start(incident: Incident) -> str:
    first_bad = f"{moment(incident.first_bad_at)} (the first bad answer)"
    if incident.last_good_at is None:
        return f"By {first_bad}. No good answer came before it."

    is_exact = incident.spells[0].basis is not Basis.DRIFT
    last_good = "the last good answer" if is_exact else "the last answer known to be good"
    return f"Between {moment(incident.last_good_at)} ({last_good}) and {first_bad}."


def end(incident: Incident) -> str:
    if incident.spells[-1].basis is Basis.DRIFT:
        last_bad = f"The answers were bad until at least {moment(incident.last_bad_at)}."
    else:
        last_bad = f"The last bad answer came at {moment(incident.last_bad_at)}."

    if incident.ended_at is None or incident.ending is None:
        return f"Not yet. {last_bad}"
    return f"At {moment(incident.ended_at)}, when {_ENDINGS[incident.ending]}. {last_bad}"


def traffic(incident: Incident) -> str:
    if not incident.requests.most:
        return "No request from an app is on record."
    tokens = f"{_range(incident.input_tokens)} input and {_range(incident.output_tokens)} output tokens"
    return f"{_range(incident.requests)} request{'s' * (incident.requests.most != 1)}, with {tokens}."


def cost(incident: Incident) -> str:
    if incident.cost is None:
        return "Unknown, because the target has no price."
    return f"{_range(incident.cost, 2 if incident.cost.most >= 1 else 4)}, at the configured price."


def facts(incident: Incident) -> dict[str, str]:
    found = {"Began": start(incident), "Ended": end(incident)}
    for each in incident.spells[-SPELLS_LISTED:] if len(incident.spells) > 1 else ():
        found[f"Spell {each.number}"] = f"From {moment(each.first_bad_at)} to {moment(each.last_bad_at)}."

    found["Traffic"] = traffic(incident)
    return found | {"Cost": cost(incident)} if incident.requests.most else found


def hours(target: TargetReport) -> str:
    """The hours of the day that hold most of the wrong time."""
    by_hour = target.wrong_seconds_by_hour
    is_busy = [seconds > BUSY_HOUR * max(by_hour) for seconds in by_hour]
    if all(is_busy):
        return "Wrong at all hours of the day."

    # Counted from a quiet hour, so that midnight does not cut a night in two.
    day = [(is_busy.index(False) + step) % 24 for step in range(24)]
    runs = [list(run) for busy, run in groupby(day, is_busy.__getitem__) if busy]
    spans = " and ".join(f"from {run[0]:02}:00 to {run[-1] + 1:02}:00" for run in runs)
    return spans and f"Most often wrong {spans} UTC."


def period(report: PeriodReport) -> str:
    began = f" Auditing began at {moment(_began(report))}." if _began(report) > report.since else ""
    return f"From {moment(report.since)} to {moment(report.until)} UTC.{began}"


def remark(target: TargetReport, report: PeriodReport) -> str:
    """What a reader needs to make sense of the shares."""
    if not target.has_data:
        return "No answers in this period."
    remarks = (
        (target.is_removed, "It is no longer configured."),
        (target.since > _began(report) + HOUR, f"Audited since {moment(target.since)}."),
        (target.expected is None, "No bank lists this model, so its time is never verified."),
    )
    return " ".join(text for applies, text in remarks if applies)


def spell_news(spell: Spell) -> str:
    """What follows an incident's number beside its target's verdict."""
    if spell.ended_at is None:
        again = f"is back, in spell {spell.number}, since" if spell.number > 1 else "has lasted since"
        return f"{again} {moment(spell.first_bad_at, _TO_THE_MINUTE)} UTC."

    spells = f", after {spell.number} spells" if spell.number > 1 else ""
    other = in_words(spell.served) if spell.served else "another model"
    return f"ended at {moment(spell.ended_at, _TO_THE_MINUTE)} UTC{spells}: {other} had been answering."


def incident_count(count: int) -> str:
    return counted(count, "incident") if count else "no incident"


def share(value: float) -> str:
    """Only all of the time is 100%, and only none of it is 0%."""
    if 0 < value < 0.001:
        return "<0.1%"
    return ">99.9%" if 0.999 < value < 1 else f"{value:.1%}".replace(".0%", "%")


def period_finding(report: PeriodReport) -> tuple[bool, str]:
    """Whether an incident falls in one target's period, and what keeps it from being verified throughout."""
    (target,) = report.targets
    if target.incidents:
        incident = target.incidents[0]
        return (
            True,
            f"incident {incident.id} began by {moment(incident.first_bad_at)} UTC. {served(incident)}",
        )

    parts = {
        "in doubt": target.seconds.doubted,
        "unwatched": target.seconds.unwatched + target.since - report.since,
    }
    lapses = " and ".join(f"{state} for {roughly(max(time, 1))}" for state, time in parts.items() if time > 0)
    return False, lapses and f"since {moment(report.since)} UTC, the target was {lapses}"


def _began(report: PeriodReport) -> float:
    return min((each.since for each in report.targets if each.has_data), default=report.since)


def _range(amount: Range[int] | Range[float], digits: int = 0) -> str:
    least, most = f"{amount.least:,.{digits}f}", f"{amount.most:,.{digits}f}"
    return least if least == most else f"{least} to {most}"
