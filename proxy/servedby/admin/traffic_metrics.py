"""Forwarded traffic as Prometheus metrics, read from the ledger at each scrape.

This runs on a thread while requests go on being counted, so each dictionary is copied before it is read.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate

from servedby.admin.exposition import Sample, family, header, lines
from servedby.traffic.ledger import Ledger
from servedby.traffic.tally import BUCKET_SECONDS, Histogram, Tally

_BY_MODEL = ("upstream", "model")
_BOUNDS = (*map(str, BUCKET_SECONDS), "+Inf")

_Tallies = Mapping[tuple[str, str], Tally]


def traffic_metrics(ledger: Ledger) -> Iterator[str]:
    tallies = ledger.tallies()
    yield from _counters(tallies)
    yield from _histograms(
        "request_duration_seconds",
        "From a request's arrival to the end of its reply, for successful requests.",
        {key: tally.duration for key, tally in tallies.items()},
    )
    yield from _histograms(
        "time_to_first_token_seconds",
        "From a request's arrival to the first text, reasoning or tool call of a streamed reply.",
        {key: tally.first_token for key, tally in tallies.items()},
    )

    yield family("requests_in_flight", "Requests and WebSockets that are open.", (), [((), ledger.in_flight)])
    yield family(
        "unaudited_model_info",
        "1 for a model with traffic and no target.",
        _BY_MODEL,
        (((each.upstream, each.model), 1) for each in ledger.unaudited()),
    )
    yield family(
        "foreign_key_info",
        "1 where apps used a key other than the probes' in the last 24 hours.",
        ("upstream",),
        (((upstream,), 1) for upstream in ledger.foreign_key_upstreams()),
    )


def _counters(tallies: _Tallies) -> Iterator[str]:
    yield family(
        "requests_total",
        "Forwarded requests.",
        (*_BY_MODEL, "route", "outcome"),
        (
            (key + labels, count)
            for key, tally in tallies.items()
            for labels, count in tally.requests.copy().items()
        ),
    )
    yield family(
        "tokens_total",
        "Apps' tokens, as reported. Cached and cache_write are parts of input, and reasoning of output.",
        (*_BY_MODEL, "kind"),
        _tokens(tallies),
    )
    yield family(
        "traffic_cost_total",
        "What apps' tokens cost at the target's price. It is estimated where a reply has no usage.",
        _BY_MODEL,
        ((key, tally.cost) for key, tally in tallies.items() if tally.price or tally.cost),
    )
    yield family(
        "tool_calls_total",
        "Sampled tool calls: valid, or how they were not.",
        (*_BY_MODEL, "outcome"),
        _by_name(tallies, lambda tally: tally.tool_calls.copy()),
    )
    yield family(
        "checked_replies_total",
        "Sampled replies: usable, or unusable if they were empty, garbled or off their schema.",
        (*_BY_MODEL, "outcome"),
        _by_name(tallies, _usability),
    )
    yield family(
        "unobserved_replies_total",
        "Replies that were forwarded but too large or too strange to read.",
        _BY_MODEL,
        ((key, tally.unobserved or None) for key, tally in tallies.items()),
    )
    yield family(
        "reported_models_total",
        "Forwarded replies, by the model that they name.",
        (*_BY_MODEL, "reported"),
        _by_name(tallies, lambda tally: tally.reported.copy()),
    )


def _by_name(tallies: _Tallies, counts_of: Callable[[Tally], Mapping[str, int]]) -> Iterator[Sample]:
    for key, tally in tallies.items():
        for name, count in counts_of(tally).items():
            yield (*key, name), count


def _usability(tally: Tally) -> dict[str, int]:
    checked, unusable = tally.checked_replies, tally.unusable_replies
    return {"usable": checked - unusable, "unusable": unusable} if checked else {}


def _tokens(tallies: _Tallies) -> Iterator[Sample]:
    for (upstream, model), tally in tallies.items():
        if model or tally.input_tokens or tally.output_tokens:
            yield (upstream, model, "input"), tally.input_tokens
            yield (upstream, model, "cached"), tally.cached_tokens
            yield (upstream, model, "cache_write"), tally.cache_write_tokens
            yield (upstream, model, "output"), tally.output_tokens
            yield (upstream, model, "reasoning"), tally.reasoning_tokens


def _histograms(name: str, help_text: str, histograms: Mapping[tuple[str, str], Histogram]) -> Iterator[str]:
    yield header(name, help_text, "histogram")
    for key, histogram in histograms.items():
        counts = list(accumulate(histogram.counts))
        if counts[-1]:
            buckets = zip([(*key, bound) for bound in _BOUNDS], counts, strict=True)
            yield lines(f"{name}_bucket", (*_BY_MODEL, "le"), buckets)
            yield lines(f"{name}_count", _BY_MODEL, [(key, counts[-1])])
            yield lines(f"{name}_sum", _BY_MODEL, [(key, histogram.sum)])
