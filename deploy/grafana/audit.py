"""The dashboards of the audit: every target at a glance, and one target in depth.

Each replica reports the same audit from the shared database, so these queries take `max` and never `sum`
across instances.
"""

import parts
from grafana_foundation_sdk.builders import dashboard
from parts import FULL, THIRD

FLEET = 'job="$job"'
TARGET = 'job="$job", target="$target"'

IDENTITY = {"match": "green", "unlisted": "blue", "undecided": "yellow", "mismatch": "red"}
DRIFT = {"stable": "green", "learning": "blue", "suspect": "yellow", "changed": "red"}
TRAFFIC = {"verified": "green", "consistent": "blue", "unchecked": "gray", "diverges": "red"}
SEVERITY = {"ticket": "yellow", "page": "red"}
GUARD = {"passing": "gray", "acting": "orange"}

ALARM_COLUMNS = {"target": "Target", "severity": "Severity", "kind": "Alarm", "from": "From", "to": "To"}


def fleet() -> dashboard.Dashboard:
    def targets_with(series: str) -> str:
        """Zero when there are none, but no data while no replica can tell."""
        return f"sum(max by (target) ({series} or servedby_target_info{{{FLEET}}} * 0))"

    pages, tickets = (f'servedby_alarm{{{FLEET}, severity="{each}"}}' for each in ("page", "ticket"))
    panels = [
        parts.number("Targets", "Model names under audit.", f"max(servedby_targets{{{FLEET}}})"),
        parts.number("Paging", "Targets with an alarm that pages.", targets_with(pages), red_from=1),
        parts.number("With tickets", "Targets with a lesser alarm.", targets_with(tickets)),
        parts.number(
            "Not audited",
            "Targets whose probes or follow-ups fail, whose budget is spent or that had no recent round.",
            targets_with(f"servedby_target_problem{{{FLEET}}}"),
            red_from=1,
        ),
        parts.listing(
            "Targets",
            "What each target should be, and what its answers are attributed to.",
            _overview(),
            {
                "target": "Target",
                "upstream": "Upstream",
                "expected": "Expected",
                "model": "Attributed",
                "identity": "Identity",
                "drift": "Drift",
                "traffic": "Traffic",
            },
        ),
        _alarms(FLEET),
        _alarms_over_time(FLEET, "{{target}}: {{kind}}"),
        *(panel.height(8) for panel in _timelines(FLEET)),
        _checked_share(FLEET).span(FULL),
        _drift(FLEET),
        parts.graph(
            "Age of the last round",
            "It falls to zero with each scored round.",
            "s",
            {"{{target}}": _age(FLEET)},
        ),
        _budget(FLEET, "target"),
        parts.bars(
            "Probes",
            "Of all targets, by outcome.",
            {"{{outcome}}": f"sum by (outcome) ({_growth('probes_total', FLEET, 'target, outcome')}) > 0"},
        ),
    ]
    return parts.board("fleet", "Fleet", "24h", panels).annotation(_changes(FLEET))


def target() -> dashboard.Dashboard:
    attributed = f"max by (model) (servedby_attributed_model_info{{{TARGET}}})"
    headline = [
        parts.word("Attributed model", "Confirmed by several answers.", attributed, "model"),
        parts.word("Identity", "Is this the model that you pay for?", _state("identity", TARGET), "state"),
        parts.word("Drift", "Is this the model that served before?", _state("drift", TARGET), "state"),
        parts.word("Traffic", "Do your apps get what the probes get?", _state("traffic", TARGET), "state"),
        parts.number("Last round", "The age of the last scored round.", _age(TARGET)).unit("s"),
    ]
    panels = [
        *(panel.span(width) for panel, width in zip(headline, (8, 4, 4, 4, 4), strict=True)),
        parts.graph(
            "Attribution of probes",
            "The latest answers' leading candidates. They alone confirm nothing.",
            "percentunit",
            {"{{model}}": f"max by (model) (servedby_attribution_probability{{{TARGET}}})"},
        ).max(1),
        parts.graph(
            "Attribution of probes by family",
            "Steadier, since models of one family are the hardest to tell apart.",
            "percentunit",
            {"{{family}}": f"max by (family) (servedby_family_probability{{{TARGET}}})"},
        ).max(1),
        parts.timeline(
            "Confirmed attribution", "A row for each model.", "{{model}}", attributed, {"serving": "blue"}
        ).span(FULL),
        *(panel.height(4) for panel in _timelines(TARGET)),
        _checked_share(TARGET).span(FULL),
        _drift(TARGET),
        parts.graph(
            "Foreign answers to probes",
            "The estimated share of recent answers that another model than the expected one wrote.",
            "percentunit",
            {"share": f"max(servedby_foreign_share{{{TARGET}}})"},
        ).max(1),
        _alarms(TARGET),
        _alarms_over_time(TARGET, "{{kind}}"),
        parts.bars(
            "Probes", "By outcome.", {"{{outcome}}": f"{_growth('probes_total', TARGET, 'outcome')} > 0"}
        ),
        _budget(TARGET, "unit"),
        parts.bars(
            "Probe tokens",
            "Estimated where the upstream reports none.",
            {"{{kind}}": _growth("probe_tokens_total", TARGET, "kind")},
        ).span(THIRD),
        parts.bars(
            "Probe cost",
            "In the configured currency. Zero if the target has no price.",
            {"cost": _growth("probe_cost_total", TARGET, "target")},
        ).span(THIRD),
        parts.graph(
            "Cost of the last 24 hours",
            "What cost_per_day caps.",
            "short",
            {"cost": f'max(servedby_budget_used{{{TARGET}, unit="cost"}})'},
        ).span(THIRD),
    ]
    return (
        parts.board("target", "Target", "7d", panels)
        .with_variable(parts.variable("target", f"servedby_target_info{{{FLEET}}}"))
        .annotation(_changes(TARGET))
    )


def _state(question: str, scope: str) -> str:
    return f"max by (target, state) (servedby_{question}_state{{{scope}}}) == 1"


def _age(scope: str) -> str:
    return f"time() - max by (target) (servedby_last_round_timestamp_seconds{{{scope}}})"


def _growth(counter: str, scope: str, labels: str) -> str:
    """A stored counter's growth in each step.

    `increase` would lose what a replaced pod counted, and over the replicas' maximum it would take a lagging
    replica for a reset.
    """
    series = f"servedby_{counter}{{{scope}}}"
    before = f"max by ({labels}) (last_over_time({series}[1h] offset $__interval))"
    return f"clamp_min(max by ({labels}) ({series}) - {before}, 0)"


def _overview() -> str:
    """One series a target, whose labels are its columns."""
    row = f"max by (target, upstream, expected) (servedby_target_info{{{FLEET}}})"
    for question in ("identity", "drift", "traffic"):
        state = f'label_replace({_state(question, FLEET)}, "{question}", "$1", "state", "(.*)")'
        row += f" * on (target) group_left ({question}) topk by (target) (1, {state})"

    # `topk` picks one while replicas disagree for a moment, and the zero keeps a target with no attribution.
    attributed = f"servedby_attributed_model_info{{{FLEET}}}"
    anyone = f"0 * max by (target) (servedby_target_info{{{FLEET}}})"
    return f"{row} * on (target) group_left (model) topk by (target) (1, {attributed} or {anyone})"


def _timelines(scope: str) -> list[dashboard.Panel]:
    panels = []
    for question, states in (("identity", IDENTITY), ("drift", DRIFT), ("traffic", TRAFFIC)):
        codes = " or ".join(
            f'servedby_{question}_state{{{scope}, state="{state}"}} * {code}'
            for code, state in enumerate(states, start=1)
        )
        title, about = f"{question.capitalize()} over time", "A gap means that no replica was reporting."
        panels.append(parts.timeline(title, about, "{{target}}", f"max by (target) ({codes})", states))

    acting = f"max by (target) (servedby_guard_acting{{{scope}}}) + 1"
    about = "Whether the guard marks, blocks or fails over requests, by itself or by hand."
    return [*panels, parts.timeline("Guard over time", about, "{{target}}", acting, GUARD)]


def _alarms(scope: str) -> dashboard.Panel:
    expression = f"max by ({', '.join(ALARM_COLUMNS)}) (servedby_alarm{{{scope}}})"
    about = "Each stands until it is resolved or accepted."
    return parts.listing("Standing alarms", about, expression, ALARM_COLUMNS).no_value("None")


def _alarms_over_time(scope: str, legend: str) -> dashboard.Panel:
    codes = " or ".join(
        f'servedby_alarm{{{scope}, severity="{severity}"}} * {code}'
        for code, severity in enumerate(SEVERITY, start=1)
    )
    about = (
        "A row for each kind that has stood. Some have no other panel here, such as signature, cache_misses, "
        "broken_tool_calls and unusable_replies."
    )
    expression = f"max by (target, kind) ({codes})"
    return parts.timeline("Alarms over time", about, legend, expression, SEVERITY).span(FULL)


def _checked_share(scope: str) -> dashboard.Panel:
    share = {"{{target}}": f"max by (target) (servedby_traffic_checked_share{{{scope}}})"}
    about = "The share of apps' recent input tokens that follow-ups speak for. Traffic is verified from 80%."
    return parts.graph("Checked share of traffic", about, "percentunit", share).max(1)


def _drift(scope: str) -> dashboard.Panel:
    score = {"{{target}}": f"max by (target) (servedby_drift_score{{{scope}}})"}
    about = "Evidence of change. The dashed line is the alarm line."
    return parts.with_limit(parts.graph("Drift score of probes", about, "none", score))


def _budget(scope: str, label: str) -> dashboard.Panel:
    share = f"max by ({label}) (servedby_budget_used{{{scope}}} / servedby_budget_limit{{{scope}}})"
    about = "The share of a target's cap spent in the last 24 hours. Probing pauses at the dashed line."
    return parts.with_limit(parts.graph("Budget used", about, "percentunit", {"{{" + label + "}}": share}))


def _changes(scope: str) -> dashboard.AnnotationQuery:
    changed = f"{_growth('attribution_changes_total', scope, 'target')} > 0"
    attributed = f"max by (target, model) (servedby_attributed_model_info{{{scope}}})"
    return parts.annotation(
        "Attribution changes", f"{attributed} and on (target) {changed}", "Now attributed to {{model}}"
    )
