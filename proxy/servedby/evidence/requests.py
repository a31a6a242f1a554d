"""The sampled requests behind an alarm about traffic, as a provider would look them up. No text is in it."""

from collections.abc import Iterator, Sequence

from servedby.audit.journal import Entry, TrafficWindow
from servedby.conversations.counts import Billed
from servedby.detectors.base import Topic
from servedby.detectors.table import DETECTORS
from servedby.report.spreadsheet import table
from servedby.web.markup import moment

COLUMNS = (
    *("ended_by_utc", "request_id", "kind", "reported_model", "signed_by"),
    *("input_tokens", "cached_tokens", "cache_write_tokens", "output_tokens", "reasoning_tokens"),
    *("stated_cost", "prefix_sent_before"),
    *(
        f"{count}_{end}"
        for count in ("input", "added_input", "visible_output")
        for end in ("billed", "least", "most")
    ),
)

_ABOUT_TRAFFIC = frozenset(kind for kind, each in DETECTORS.items() if each.topic is Topic.TRAFFIC)


def has_traffic_alert(entries: Sequence[Entry]) -> bool:
    return any(alert.kind in _ABOUT_TRAFFIC for entry in entries for alert in entry.verdict.alerts)


def requests_csv(entries: Sequence[Entry]) -> bytes | None:
    """None if these entries have no samples."""
    rows = list(_rows(entries))
    return table(COLUMNS, rows).encode() if rows else None


def _rows(entries: Sequence[Entry]) -> Iterator[list[str | float | None]]:
    for entry in entries:
        if not isinstance(entry.cause, TrafficWindow):
            continue
        for labels, sample in entry.cause.window.samples():
            usage, counts = sample.usage, sample.counts
            yield [
                *(
                    moment(entry.at),
                    sample.request_id,
                    str(labels.kind),
                    labels.model,
                    sample.reply.signed_by,
                ),
                *(usage.input_tokens, usage.cached_tokens, usage.cache_write_tokens, usage.output_tokens),
                *(usage.reasoning_tokens, usage.cost, counts.prefix.tokens if counts.prefix else None),
                *_bounds(counts.input),
                *_bounds(counts.step.added if counts.step else None),
                *_bounds(counts.output),
            ]


def _bounds(count: Billed | None) -> tuple[int | None, ...]:
    """What was billed, and the least and the most that an honest count can be."""
    return (count.tokens, count.least, count.most) if count else (None, None, None)
