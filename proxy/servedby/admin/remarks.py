"""What stands below a target's headline. The pages and the terminal show the same sentences."""

from collections.abc import Iterator
from urllib.parse import urlencode

from servedby.admin.documents import Allowance, Remark
from servedby.admin.sentences import untested
from servedby.admin.target_document import GuardDocument
from servedby.admin.triage import acceptance_in_force
from servedby.audit.jobs.table import JOBS
from servedby.audit.status import FOLLOW_UP, ROUND, TargetView, Wait, WaitCause
from servedby.config.values import Duration
from servedby.incidents.sentences import spell_news
from servedby.traffic.results import FailoverResult
from servedby.web.markup import amount, counted, moment, money, or_twins, part, roughly, words

SLOW_PROBE_SECONDS = 30


def remarks(view: TargetView, guard: GuardDocument) -> Iterator[Remark]:
    status, settings = view.status, view.target
    if spell := status.incidents.open_spell or status.incidents.recent_spell(view.now):
        text = f"Incident {spell.incident} {spell_news(spell)}"
        yield Remark(text, link=f"report?{urlencode({'target': settings.name})}")
    if acceptance := acceptance_in_force(view):
        yield Remark(f"Accepted on {moment(acceptance.at)} UTC: {acceptance.reason}")
    if guard.summary:
        yield Remark(guard.summary, "bad" if guard.acting else "plain")
    for each in guard.failovers:
        if each.result is not FailoverResult.SERVED:
            yield Remark(
                f"{counted(each.requests, 'request')} failed, because {each.cause}. {each.remedy}", "bad"
            )
    if view.wait and not _has_just_begun(view, view.wait):
        yield Remark(_wait(view, view.wait))

    yield from _failed_jobs(view)
    for kind, fault in status.verdict.recent_faults(view.now).items():
        failure = f"The {words(kind)} check failed {roughly(view.now - fault.at)} ago ({fault.error})."
        text = f"{failure} That is a bug in servedby, and the log has the details. The other checks go on."
        yield Remark(text, "warn", "runbooks#servedbydetectorfailed")
    if view.difference:
        yield Remark(f"This is another replica's verdict: the two differ in their {view.difference}.", "warn")


def _failed_jobs(view: TargetView) -> Iterator[Remark]:
    """Failed rounds have an alert of their own, and so have follow-ups that keep failing."""
    for job in JOBS:
        latest = view.status.job(job.name)
        has_alert = job.name == ROUND or (job.name == FOLLOW_UP and latest.failure and view.follow_up_gap)
        if latest.failure and not has_alert and job.plan(view.target):
            name = "follow-up" if job.name == FOLLOW_UP else words(job.name)
            outcome = "failed" if latest.was_sent else "was not sent"
            yield Remark(f"The latest {name} {outcome}: {latest.failure.removeprefix('not sent: ')}", "warn")


def _has_just_begun(view: TargetView, wait: Wait) -> bool:
    """A probe that is under way is no news, until it takes long."""
    started_at = wait.until - view.target.timeout
    return wait.cause is WaitCause.PROBE_RUNNING and view.now - started_at < SLOW_PROBE_SECONDS


def _wait(view: TargetView, wait: Wait) -> str:
    """A target that has gone stale has the cause in its alert already."""
    gap = view.gap
    cause = "" if gap and wait.summary in gap.summary else f"{wait.summary} "
    if wait.cause is WaitCause.PROBE_RUNNING:
        return f"{cause}The probe times out in {roughly(wait.until - view.now)} at the latest."
    if view.next_round_at > view.now:
        return f"{cause}The next round can go in {roughly(view.next_round_at - view.now)}."
    return wait.summary


def limits(view: TargetView, headline: str) -> list[str]:
    """What is not checked, unless the headline has said so."""
    found = (*(untested(*each) for each in view.untested), *view.status.verdict.limits.values())
    return [each for each in dict.fromkeys(found) if each not in headline]


def details(view: TargetView, budget: list[Allowance], currency: str | None) -> list[str]:
    verdict = view.status.verdict
    checked = "" if view.checked_share is None else f" ({part(view.checked_share)} checked)"
    states = f"identity {verdict.identity}, traffic {verdict.traffic}{checked}, drift {verdict.drift}"
    age = (
        "none yet" if verdict.answered_at is None else f"{Duration(abs(view.now - verdict.answered_at))} ago"
    )
    twins = f" {or_twins(verdict.twins)}" if verdict.twins else ""
    left = [_quantity(cap.left, cap.unit, currency) for cap in budget if cap.left is not None]
    return [
        f"{states}, attribution {verdict.attribution or 'not confirmed'}{twins}",
        f"last answer {age}; budget left: {', '.join(left) or 'no cap'}",
    ]


def _quantity(value: float, unit: str, currency: str | None) -> str:
    if unit == "cost":
        return money(value, currency or "in money")
    return f"{amount(value)} {unit}"
