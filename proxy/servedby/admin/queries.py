"""Builds the API's documents from the running proxy."""

import asyncio
from collections import Counter

from servedby import __version__
from servedby.admin import sentences, triage
from servedby.admin.context import Proxy
from servedby.admin.documents import (
    Allowance,
    BankDocument,
    ContextCheckDocument,
    FollowUpDocument,
    GuardDocument,
    Page,
    StatusDocument,
    TargetDocument,
    UnauditedModel,
)
from servedby.alerts.kinds import ProxyKind
from servedby.audit import histogram
from servedby.audit.follow_up import follow_up_due
from servedby.audit.histogram import Fingerprint
from servedby.audit.journal import Entry, RecordedEvent, latest_events, latest_rounds
from servedby.audit.status import TargetView
from servedby.config.schema import Budget, OnMismatch
from servedby.store import journal
from servedby.store.journal import Point
from servedby.store.spending import Spend


def status(proxy: Proxy) -> StatusDocument:
    bank, checked_at, ledger = proxy.keeper.bank, proxy.keeper.checked_at, proxy.plane.ledger
    views = proxy.board.views() if proxy.board.loaded.is_set() else []
    spent = sum((view.spent.total - view.spent.excess for view in views), Spend())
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
        conditions=dict(Counter(map(triage.condition, views))),
        budget=allowances(proxy.config.budget, spent),
        unaudited=[
            UnauditedModel(each.upstream, each.model, each.requests, each.configuration)
            for each in ledger.unaudited()
        ],
        upstreams_with_other_keys=sorted(ledger.foreign_key_upstreams()),
    )


def targets(
    proxy: Proxy, admin_url: str, limit: int, cursor: int | None, *, urgent_first: bool = False
) -> Page[TargetDocument]:
    views, start = proxy.board.views(), cursor or 0
    if urgent_first:
        views.sort(key=triage.urgency)

    end = start + limit
    return Page(
        [target(proxy, admin_url, view) for view in views[start:end]], end if end < len(views) else None
    )


def target(proxy: Proxy, admin_url: str, view: TargetView) -> TargetDocument:
    settings, stored, gap = view.target, view.status, view.gap
    has_traffic = proxy.config.listen is not None
    follow_up = context_check = None
    if settings.follow_up:
        due_at = follow_up_due(settings, stored, view.now)
        follow_up = FollowUpDocument(float(settings.follow_up.interval), due_at, stored.follow_up_failure)
    if check := settings.context_check:
        context_check = ContextCheckDocument(check.tokens, stored.context_checked_at, stored.context_failure)

    return TargetDocument(
        name=settings.name,
        upstream=settings.upstream,
        model=settings.model,
        reference=settings.reference,
        interval_seconds=float(settings.interval),
        condition=triage.condition(view),
        summary=sentences.summary(view, proxy.keeper.bank, offers_follow_up=has_traffic),
        alerts=triage.alerts(view),
        advice=triage.advice(view, admin_url, has_traffic=has_traffic),
        verdict=stored.verdict,
        open_spell=stored.record.open_spell,
        recent_spell=stored.record.recent_spell(view.now),
        acceptance=stored.acceptance
        if stored.verdict.accepted or triage.is_divergence_accepted(view)
        else None,
        difference=view.difference,
        analysis=stored.analysis,
        fresh=view.is_fresh,
        stale=triage.is_stale(view),
        age_seconds=view.identity_age,
        last_round_at=stored.verdict.answered_at,
        next_round_at=max(view.next_turn.at, view.now),
        round_requested=stored.schedule.operator_waits,
        last_failure=stored.last_failure,
        problem=gap.kind if gap else None,
        problem_summary=gap.summary if gap else None,
        follow_up=follow_up,
        context_check=context_check,
        guard=_guard(proxy, view),
        budget=allowances(settings.budget, view.spent.total),
        counters=stored.counters,
        journal_length=stored.entries,
    )


def _guard(proxy: Proxy, view: TargetView) -> GuardDocument:
    settings, stored = view.target, view.status
    spare = proxy.board.view(settings.failover or "") if settings.on_mismatch is OnMismatch.FAILOVER else None
    spare_is_fit = spare is not None and not (spare.guard_acts or proxy.has_mismatch(spare.target.name))
    return GuardDocument(
        on_mismatch=settings.on_mismatch,
        acting=view.guard_action is not OnMismatch.OBSERVE,
        suspended_until=stored.guard_suspended_until if view.guard_is_suspended else None,
        action=view.guard_action,
        blocked_until=stored.blocked_until if view.is_blocked_by_hand else None,
        failover=spare.target.name if spare else None,
        summary=sentences.guard(view, spare_is_fit=spare_is_fit),
    )


def allowances(budget: Budget, spent: Spend) -> list[Allowance]:
    return [
        Allowance(unit, used, limit, None if limit is None else max(limit - used, 0))
        for unit, used, limit in (
            ("probes", spent.probes, budget.probes_per_day),
            ("tokens", spent.tokens, budget.tokens_per_day),
            ("cost", spent.cost, budget.cost_per_day),
        )
    ]


async def timeline(proxy: Proxy, view: TargetView, period: float) -> list[Point]:
    return await proxy.database.read(journal.timeline, view.target.name, view.now - period)


async def events(proxy: Proxy, view: TargetView, limit: int, cursor: int | None) -> Page[RecordedEvent]:
    found = await proxy.database.read(latest_events, view.target.name, limit + 1, cursor)
    return Page(found[:limit], found[limit - 1].id if len(found) > limit else None)


async def rounds(proxy: Proxy, view: TargetView, limit: int, cursor: int | None) -> Page[Entry]:
    """Rounds hold answers, so the caller checks access first."""
    found = await proxy.database.read(latest_rounds, view.target.name, limit + 1, cursor)
    return Page(found[:limit], found[limit - 1].position if len(found) > limit else None)


async def fingerprint(proxy: Proxy, view: TargetView) -> Fingerprint:
    """Of the model that answers now. With one probe a round, a day's answers could hide a swap."""
    bank, verdict, since = proxy.keeper.bank, view.status.verdict, view.status.since or 0
    latest = await proxy.database.read(latest_rounds, view.target.name, histogram.FINGERPRINT_ANSWERS, None)
    own = [
        entry
        for entry in latest
        if entry.at >= since and entry.verdict.attribution_changes == verdict.attribution_changes
    ]
    return await asyncio.to_thread(histogram.fingerprint, own, bank, verdict.expected)
