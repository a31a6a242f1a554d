"""The report in words, for the terminal and the page. Times are in UTC."""

from itertools import groupby

from servedby.incidents.sentences import counts, served, sums
from servedby.report.documents import (
    EarlierEndpoint,
    Item,
    Offer,
    PeriodReport,
    Service,
    StatementLine,
    TargetReport,
)
from servedby.units import HOUR
from servedby.web.markup import amount, counted, moment, money, roughly

# An hour of the day is busy if it has this share of the worst hour's wrong time. It is below a half, because
# an incident of 25 hours gives one hour twice as much as each of the others.
BUSY_HOUR = 0.4
NOTHING = "-"

TIME_COLUMNS = {
    "verified": "The probes matched, and follow-ups had verified the apps' traffic too.",
    "probes only": "The probes matched, but the apps' traffic was not tested enough to say who answered.",
    "doubted": "The verdict was not a match, or an incident may have begun.",
    "wrong": "From an incident's first bad answer until a good one.",
    "unwatched": "The verdict was stale, or the proxy was stopped.",
}
SERVICE_COLUMNS = ("requests", "failed", "first token", "tokens/s", "cached", "valid calls", "price/M")
SERVICE_NOTE = (
    "These are of the apps' own requests. An unusable reply counts as failed. The price is the whole cost "
    "for each million tokens that were not padding. It also depends on the work that each upstream got."
)
ITEM_COLUMNS = ("new input", "cache reads", "cache writes", "output", "estimated", "probes")
DISPUTE_COLUMNS = ("padding", "lost cache", "wrong model")
STATEMENT_NOTE = (
    "Costs are at the configured price. Estimated tokens are those of replies without usage. "
    "Probes are servedby's own requests, which are on the invoice too."
)
DISPUTE_NOTE = (
    "These are parts of the cost, and may overlap. Padding and lost cache are the least that sampled "
    "requests showed, scaled up to all requests."
)


def time_shares(row: TargetReport | EarlierEndpoint | Offer) -> dict[str, float]:
    shares, tested = row.shares, row.traffic_verified_share
    parts = (tested, shares.verified - tested, shares.doubted, shares.wrong, shares.unwatched)
    return dict(zip(TIME_COLUMNS, parts, strict=True))


def service(found: Service, currency: str | None) -> list[str]:
    """In the order of `SERVICE_COLUMNS`."""
    cells = (
        (found.requests, amount),
        (found.failed_share, share),
        (found.first_token_seconds, "{:.2f} s".format),
        (found.output_tokens_per_second, amount),
        (found.cache_share, share),
        (found.valid_tool_call_share, share),
        (found.price_per_million, lambda value: money(value, currency)),
    )
    return [NOTHING if value is None else write(value) for value, write in cells]


def items(line: StatementLine) -> list[Item]:
    """In the order of `ITEM_COLUMNS`."""
    return [line.new_input, line.cached_input, line.cache_write, line.output, line.estimated, line.probes]


def line_cost(line: StatementLine, currency: str | None) -> str:
    if line.cost is None:
        return "no price"
    return (
        "about " * bool(line.estimated.tokens)
        + money(line.cost, currency)
        + " or more" * bool(line.uncounted_requests)
    )


def disputes(line: StatementLine, currency: str | None) -> list[str]:
    """In the order of `DISPUTE_COLUMNS`."""
    found = line.disputed

    def tokens(item: Item) -> str:
        cost = "" if item.cost is None else f"{money(item.cost, currency)} for "
        return cost + counted(item.tokens, "token") if item.tokens else NOTHING

    requests, cost = found.wrong_model_requests, found.wrong_model_cost
    wrong = f"{sums(cost, currency)} for " if cost else ""
    wrong += f"{counts(requests)} request{'s' * (requests.most != 1)}"
    wrong += " (may be higher)" * (cost or requests).is_open
    return [tokens(found.padding), tokens(found.lost_cache), wrong if requests.most else NOTHING]


def earlier(endpoint: EarlierEndpoint) -> str:
    at = f"at {endpoint.upstream}" if endpoint.upstream else "elsewhere"
    return f"{at}, until {moment(endpoint.until, '%Y-%m-%d %H:%M')}"


def hours(target: TargetReport) -> str:
    """The hours of the day that hold most of the wrong time. One spell shows no such pattern."""
    if sum(len(each.spells) for each in target.incidents) < 2:
        return ""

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
        (
            target.since > _began(report) + HOUR or bool(target.earlier),
            f"Audited since {moment(target.since)}.",
        ),
        (
            target.expected is None,
            "No answer has been held to a model in the bank, so none of its time is verified.",
        ),
    )
    return " ".join(text for applies, text in remarks if applies)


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

    endpoints: list[EarlierEndpoint | TargetReport] = [*target.earlier, target]
    parts = {
        "in doubt": sum(each.seconds.doubted for each in endpoints),
        "unwatched": sum(each.seconds.unwatched for each in endpoints) + endpoints[0].since - report.since,
    }
    lapses = " and ".join(f"{state} for {roughly(max(time, 1))}" for state, time in parts.items() if time > 0)
    return False, lapses and f"since {moment(report.since)} UTC, the target was {lapses}"


def _began(report: PeriodReport) -> float:
    starts = (
        each.earlier[0].since if each.earlier else each.since for each in report.targets if each.has_data
    )
    return min(starts, default=report.since)
