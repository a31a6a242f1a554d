"""Builds the API's documents from the running proxy."""

import asyncio
from collections import Counter

from msgspec.structs import replace

from servedby import __version__
from servedby.admin import remarks, sentences, triage
from servedby.admin.context import Proxy
from servedby.admin.documents import Allowance, BankDocument, Page, StatusDocument, UnauditedModel
from servedby.admin.target_document import (
    ContextCheckDocument,
    FollowUpDocument,
    GuardDocument,
    TargetDocument,
)
from servedby.alerts.kinds import ProxyKind
from servedby.audit import histogram
from servedby.audit.budget import by_unit
from servedby.audit.histogram import Fingerprint
from servedby.audit.journal import Entry, RecordedEvent, latest_events, latest_rounds
from servedby.audit.status import CONTEXT_CHECK, FOLLOW_UP, TargetView
from servedby.config.schema import Budget, OnMismatch
from servedby.http.failing import Failing
from servedby.store import journal
from servedby.store.journal import Point
from servedby.store.spending import DaySpend, Spend


def status(proxy: Proxy) -> StatusDocument:
    bank, checked_at, ledger = proxy.keeper.bank, proxy.keeper.checked_at, proxy.plane.ledger
    views = proxy.statuses.views() if proxy.statuses.loaded.is_set() else []
    spent = sum((view.spent for view in views), DaySpend())
    # The first load takes a while, and is no fault until it fails.
    is_loading = not proxy.keeper.settled.is_set()
    faults = [
        each for each in proxy.health.alerts() if not (is_loading and each.kind == ProxyKind.BANK_MISSING)
    ]
    return StatusDocument(
        version=__version__,
        now=proxy.clock.now(),
        ready=proxy.plane.ready,
        bank=BankDocument(bank.digest, bank.scorer.name, len(bank.entries), checked_at) if bank else None,
        faults=[triage.described(alert) for alert in faults],
        bank_is_loading=is_loading,
        conditions=dict(Counter(triage.condition(view, _failing(proxy, view)) for view in views)),
        budget=allowances(proxy.config.budget, spent.total, spent.plausible().total),
        currency=proxy.config.currency,
        unaudited=[
            UnauditedModel(each.upstream, each.model, each.requests, each.configuration)
            for each in ledger.unaudited()
        ],
        upstreams_with_other_keys=sorted(ledger.foreign_key_upstreams()),
    )


def targets(
    proxy: Proxy, admin_url: str, limit: int, cursor: int | None, *, urgent_first: bool = False
) -> Page[TargetDocument]:
    views, start = proxy.statuses.views(), cursor or 0
    if urgent_first:
        views.sort(key=lambda view: triage.urgency(view, _failing(proxy, view)))

    end = start + limit
    return Page(
        [target(proxy, admin_url, view) for view in views[start:end]], end if end < len(views) else None
    )


def target(proxy: Proxy, admin_url: str, view: TargetView) -> TargetDocument:
    settings, stored, gap = view.target, view.status, view.gap
    has_traffic = proxy.config.listen is not None
    follow_up = context_check = None
    if settings.follow_up:
        is_wanted = stored.verdict.checked and stored.verdict.checked.wanted
        due_at = view.now if is_wanted else view.due_at(FOLLOW_UP, settings.follow_up.interval)
        follow_up = FollowUpDocument(
            float(settings.follow_up.interval), due_at, stored.job(FOLLOW_UP).failure
        )
    if check := settings.context_check:
        job = stored.job(CONTEXT_CHECK)
        context_check = ContextCheckDocument(check.tokens, job.started_at, job.failure)

    failing = _failing(proxy, view)
    summary = sentences.summary(view, proxy.keeper.bank, failing, offers_follow_up=has_traffic)
    alerts = triage.alerts(view, failing)
    guard, budget = _guard(proxy, view), allowances(settings.budget, view.spent.total)
    return TargetDocument(
        name=settings.name,
        upstream=settings.upstream,
        model=settings.model,
        reference=settings.reference,
        interval_seconds=float(settings.interval),
        condition=triage.condition(view, failing),
        summary=summary,
        remarks=list(remarks.remarks(view, guard)),
        limits=[*filter(None, [view.reference_trouble]), *remarks.limits(view, summary)],
        details=remarks.details(view, budget, proxy.config.currency),
        alerts=alerts,
        advice=triage.advice(view, alerts, admin_url, has_traffic=has_traffic),
        verdict=stored.verdict,
        open_spell=stored.incidents.open_spell,
        recent_spell=stored.incidents.recent_spell(view.now),
        acceptance=triage.acceptance_in_force(view),
        difference=view.difference,
        analysis=stored.analysis,
        fresh=view.is_fresh,
        stale=triage.is_stale(view),
        age_seconds=view.identity_age,
        last_round_at=stored.verdict.answered_at,
        next_round_at=view.next_round_at,
        wait=view.wait.cause if view.wait else None,
        round_requested=stored.schedule.operator_waits,
        last_failure=stored.last_failure,
        problem=gap.kind if gap else None,
        problem_summary=gap.summary if gap else None,
        checked_share=view.checked_share,
        follow_up=follow_up,
        context_check=context_check,
        guard=guard,
        budget=budget,
        counters=stored.counters,
        journal_length=stored.entries,
    )


def _failing(proxy: Proxy, view: TargetView) -> Failing | None:
    """While the guard keeps requests from the upstream, its earlier failures say nothing about them."""
    is_kept_away = view.guard_action in (OnMismatch.BLOCK, OnMismatch.FAILOVER)
    return None if is_kept_away else proxy.plane.results.failing(view.target.name)


def _guard(proxy: Proxy, view: TargetView) -> GuardDocument:
    settings, stored = view.target, view.status
    spare = (
        proxy.statuses.view(settings.failover or "") if settings.on_mismatch is OnMismatch.FAILOVER else None
    )
    spare_is_fit = spare is not None and not (spare.guard_acts or proxy.has_mismatch(spare.target.name))
    is_failing_over = view.guard_action is OnMismatch.FAILOVER
    failovers = proxy.plane.results.failovers(settings.name) if is_failing_over else []
    return GuardDocument(
        on_mismatch=settings.on_mismatch,
        acting=view.guard_action is not OnMismatch.OBSERVE,
        suspended_until=stored.guard_suspended_until if view.guard_is_suspended else None,
        action=view.guard_action,
        blocked_until=stored.blocked_until if view.is_blocked_by_hand else None,
        failover=spare.target.name if spare else None,
        summary=sentences.guard(view, failovers, spare_is_fit=spare_is_fit),
        failovers=failovers,
    )


def allowances(budget: Budget, spent: Spend, counted: Spend | None = None) -> list[Allowance]:
    """If only a part of what was spent is ``counted`` against the budget, what is left follows that part."""
    units = zip(by_unit(budget, spent), by_unit(budget, counted or spent), strict=True)
    return [
        Allowance(unit, used, limit, None if limit is None else max(limit - taken, 0))
        for (unit, limit, used), (_, _, taken) in units
    ]


async def timeline(proxy: Proxy, view: TargetView, period: float) -> list[Point]:
    """A `verified` that has run out has no entry in the journal, so that point is added here."""
    points = await proxy.database.read(journal.timeline, view.target.name, view.now - period)
    verdict = view.status.verdict
    if points and verdict.checked and points[-1].traffic != verdict.traffic:
        at = min(max(verdict.checked.until, points[-1].at), view.now)
        points.append(
            replace(points[-1], position=view.status.entries, at=at, kind="expiry", traffic=verdict.traffic)
        )
    return points


async def events(proxy: Proxy, view: TargetView, limit: int, cursor: int | None) -> Page[RecordedEvent]:
    found = await proxy.database.read(latest_events, view.target.name, limit + 1, cursor)
    return Page(found[:limit], found[limit - 1].id if len(found) > limit else None)


async def rounds(proxy: Proxy, view: TargetView, limit: int, cursor: int | None) -> Page[Entry]:
    """Rounds hold answers, so the caller checks access first."""
    found = await proxy.database.read(latest_rounds, view.target.name, limit + 1, cursor)
    return Page(found[:limit], found[limit - 1].position if len(found) > limit else None)


async def fingerprint(proxy: Proxy, view: TargetView) -> Fingerprint:
    """Only answers since the last change of attribution count, because older ones would hide a swap."""
    bank, verdict, since = proxy.keeper.bank, view.status.verdict, view.status.since or 0
    latest = await proxy.database.read(latest_rounds, view.target.name, histogram.FINGERPRINT_ANSWERS, None)
    own = [
        entry
        for entry in latest
        if entry.at >= since and entry.verdict.attribution_changes == verdict.attribution_changes
    ]
    return await asyncio.to_thread(histogram.fingerprint, own, bank, verdict.expected)
