"""The audit's metrics, derived on each scrape from stored state.

Replicas therefore agree, a restart changes nothing, and a series that no longer holds is simply not written.
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import StrEnum

import msgspec

from servedby import __version__
from servedby.admin.context import Proxy
from servedby.admin.exposition import Sample, family
from servedby.admin.queries import allowances
from servedby.alerts import kinds
from servedby.alerts.groups import AlertGroup, target_groups, target_url
from servedby.alerts.kinds import ProxyKind
from servedby.audit.status import Gap, TargetView
from servedby.bank.bank import BankIndex
from servedby.config.schema import Config, OnMismatch
from servedby.detectors.verdict import TrafficState
from servedby.fingerprint.drift import DriftState
from servedby.fingerprint.identity import IdentityState
from servedby.logs import STDERR
from servedby.probes.result import Outcome

Samples = Iterable[Sample]  # Without the label `target`.


class _TargetMetric(msgspec.Struct, frozen=True):
    name: str
    help: str
    labels: tuple[str, ...]
    samples: Callable[[TargetView], Samples]


def _one_of(states: Iterable[StrEnum], current: StrEnum | None) -> Samples:
    return [((state,), state is current) for state in states]


def _candidates(view: TargetView) -> Samples:
    results = view.status.analysis.results if view.status.analysis else ()
    return [((each.model, each.family), each.probability) for each in results]


def _families(view: TargetView) -> Samples:
    families = view.status.analysis.families if view.status.analysis else {}
    return [((name,), probability) for name, probability in families.items()]


def _attribution(view: TargetView) -> Samples:
    verdict = view.status.verdict
    return [((verdict.attribution, verdict.family or verdict.attribution), 1)] if verdict.attribution else []


def _alarms(view: TargetView) -> Samples:
    return [((each.kind, each.severity, each.before, each.after), 1) for each in view.status.verdict.alerts]


def _open_spell(view: TargetView) -> Samples:
    spell = view.status.incidents.open_spell
    return [((), spell.number if spell else 0)]


def _tokens(view: TargetView) -> Samples:
    counters = view.status.counters
    return [(("input",), counters.input_tokens), (("output",), counters.output_tokens)]


_TARGET_METRICS = (
    _TargetMetric(
        "attribution_probability", "The latest round's leading candidates.", ("model", "family"), _candidates
    ),
    _TargetMetric("family_probability", "The latest round's probability by family.", ("family",), _families),
    _TargetMetric(
        "attributed_model_info", "1 for the confirmed attribution.", ("model", "family"), _attribution
    ),
    _TargetMetric(
        "attribution_changes_total",
        "Confirmed changes of attribution.",
        (),
        lambda view: [((), view.status.verdict.attribution_changes)],
    ),
    _TargetMetric(
        "identity_state",
        "Whether the expected model serves: 1 for the current state.",
        ("state",),
        lambda view: _one_of(IdentityState, view.status.verdict.identity),
    ),
    _TargetMetric(
        "foreign_share",
        "The estimated share of recent answers from another model than the expected one.",
        (),
        lambda view: [((), view.status.verdict.foreign_share)],
    ),
    _TargetMetric(
        "drift_state",
        "Whether the answers have changed: 1 for the current state.",
        ("state",),
        lambda view: _one_of(DriftState, view.status.verdict.drift),
    ),
    _TargetMetric(
        "drift_score",
        "Evidence of change; 1 is the alarm line.",
        (),
        lambda view: [((), view.status.verdict.drift_score)],
    ),
    _TargetMetric(
        "traffic_state",
        "Whether apps get what the probes get: 1 for the current state.",
        ("state",),
        lambda view: _one_of(TrafficState, view.status.verdict.traffic),
    ),
    _TargetMetric(
        "traffic_checked_share",
        "The share of recent input tokens that follow-ups speak for; 0 where they are off.",
        (),
        lambda view: [((), view.checked_share or 0)],
    ),
    _TargetMetric(
        "incident_spell", "Which spell of its incident is open: 1 for the first, 0 for none.", (), _open_spell
    ),
    _TargetMetric("alarm", "1 for each standing alarm.", ("kind", "severity", "from", "to"), _alarms),
    _TargetMetric(
        "alarm_confidence",
        "How sure a standing alarm is, from 0 to 1.",
        ("kind",),
        lambda view: [((each.kind,), each.confidence) for each in view.status.verdict.alerts],
    ),
    _TargetMetric(
        "detector_faults_total",
        "Exceptions in a detector, each of which is a bug in servedby.",
        ("kind",),
        lambda view: [((kind,), fault.count) for kind, fault in view.status.verdict.faults.items()],
    ),
    _TargetMetric(
        "target_problem",
        "Why the target is not being audited: 1 for the main cause.",
        ("problem",),
        lambda view: _one_of(Gap, Gap(gap.kind) if (gap := view.gap or view.follow_up_gap) else None),
    ),
    _TargetMetric(
        "guard_acting",
        "1 while the guard marks, blocks or fails over this target's traffic.",
        (),
        lambda view: [((), view.guard_action is not OnMismatch.OBSERVE)],
    ),
    _TargetMetric(
        "last_round_timestamp_seconds",
        "When the last scored round ended.",
        (),
        lambda view: [((), view.status.verdict.answered_at)],
    ),
    _TargetMetric(
        "probes_total",
        "Probes by outcome.",
        ("outcome",),
        lambda view: [((each,), view.status.counters.probes.get(each, 0)) for each in Outcome],
    ),
    _TargetMetric(
        "probe_tokens_total", "Tokens spent on probes; estimated if unreported.", ("kind",), _tokens
    ),
    _TargetMetric(
        "probe_cost_total",
        "Money spent on probes, at the target's configured price.",
        (),
        lambda view: [((), view.status.counters.cost)],
    ),
    _TargetMetric(
        "budget_used",
        "Spending in the last 24 hours.",
        ("unit",),
        lambda view: [((each.unit,), each.used) for each in allowances(view.target.budget, view.spent.total)],
    ),
    _TargetMetric(
        "budget_limit",
        "The cap on any 24 hours.",
        ("unit",),
        lambda view: [
            ((each.unit,), each.limit) for each in allowances(view.target.budget, view.spent.total)
        ],
    ),
)


def target_metrics(config: Config, views: Sequence[TargetView], bank: BankIndex | None) -> Iterator[str]:
    def info(view: TargetView) -> Sample:
        target, expected = view.target, view.status.verdict.expected
        if bank and view.status.verdict.answered_at is None:  # A verdict names it only from its first answer.
            expected = bank.expectation(target).model
        url = target_url(config.admin.url, target.name)
        return (target.name, target.upstream, target.model, expected or "", url), 1

    yield family(
        "target_info",
        "What a target audits, and the address of its status page.",
        ("target", "upstream", "model", "expected", "url"),
        map(info, views),
    )
    for metric in _TARGET_METRICS:
        samples = (
            ((view.target.name, *labels), value) for view in views for labels, value in metric.samples(view)
        )
        yield family(metric.name, metric.help, ("target", *metric.labels), samples)


def alert_metrics(faults: Iterable[AlertGroup], views: Sequence[TargetView]) -> Iterator[str]:
    def sample(group: AlertGroup, target: str = "", upstream: str = "") -> Sample:
        first = group.alerts[0]
        return (
            kinds.rule(first),
            first.severity,
            group.kind,
            group.topic or "",
            target,
            upstream,
        ), group.is_due

    of_targets = (
        sample(group, view.target.name, view.target.upstream)
        for view in views
        for group in target_groups(view)
    )
    yield family(
        "alert",
        "What people should hear of, by Prometheus rule. 0 while it waits, or another alert covers it.",
        ("rule", "severity", "kind", "topic", "target", "upstream"),
        [*map(sample, faults), *of_targets],
    )


def proxy_metrics(proxy: Proxy) -> Iterator[str]:
    config, health, bank = proxy.config, proxy.health, proxy.keeper.bank
    measuring = proxy.plane.measuring
    for name, help_text, value in (
        ("bank_loaded", "1 when a reference bank is in use.", bank is not None),
        ("database_up", "0 while the database fails and nothing is audited.", proxy.database.error is None),
        ("config_last_reload_successful", "0 after a refused reload.", health.reload_error is None),
        ("notices_undelivered", "Notices that wait for a notifier.", health.undelivered_notices),
        ("targets", "Targets in the configuration.", len(config.targets)),
        ("false_alarms_per_year", "False pages allowed, for all targets.", config.false_alarms_per_year),
        ("exchanges_measured_total", "Exchanges that the traffic checks have read.", measuring.measured),
        ("exchanges_dropped_total", "Exchanges that they had no room or time for.", measuring.dropped),
        ("tasks", "Tasks on the event loop.", len(asyncio.all_tasks())),
        (
            "log_lines_dropped_total",
            "Log lines lost to a stalled reader or a full disk.",
            STDERR.dropped_lines,
        ),
    ):
        yield family(name, help_text, (), [((), value)])

    build = [((__version__, config.admin.url), 1)]
    yield family("build_info", "This proxy and its page.", ("version", "url"), build)

    banks = [((bank.digest, bank.scorer.name, str(len(bank.entries))), 1)] if bank else []
    yield family("bank_info", "The bank in use.", ("digest", "scorer", "models"), banks)

    yield family(
        "failover_requests_total",
        "Requests that were to go to a target's spare, by what became of them.",
        ("target", "result"),
        proxy.plane.results.failover_totals.items(),
    )

    if proxy.blind:
        yield from _blind_metrics(proxy.blind.spending.requests, proxy.blind.spending.tokens)

    standing = {alert.kind for alert in health.alerts()}
    faults = [((kind,), kind in standing) for kind in ProxyKind]
    yield family("fault", "1 for each fault of the proxy itself.", ("fault",), faults)


def _blind_metrics(requests: Mapping[str, int], tokens: Mapping[str, int]) -> Iterator[str]:
    for name, help_text, label, counts in (
        ("requests", "Blind requests that were sent, or refused by their cap.", "outcome", requests),
        ("tokens", "Tokens spent on blind requests; estimated if unreported.", "kind", tokens),
    ):
        yield family(f"blind_{name}_total", help_text, (label,), [((key,), counts[key]) for key in counts])
