"""Forwarded traffic as Prometheus metrics, read from the ledger at each scrape."""

import itertools
from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from servedby.traffic.ledger import Ledger
from servedby.traffic.tally import BUCKET_SECONDS, Histogram, Tally

_BY_MODEL = ["upstream", "model"]
_BUCKET_LABELS = [*map(str, BUCKET_SECONDS), "+Inf"]


class TrafficCollector(Collector):
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def collect(self) -> Iterator[Metric]:
        tallies = self._ledger.tallies()
        yield from _counters(tallies)
        yield _histograms(
            "servedby_request_duration_seconds",
            "From a request's arrival to the end of its reply, for successful requests.",
            {key: tally.duration for key, tally in tallies.items()},
        )
        yield _histograms(
            "servedby_time_to_first_token_seconds",
            "From a request's arrival to the first text, reasoning or tool call of a streamed reply.",
            {key: tally.first_token for key, tally in tallies.items()},
        )
        yield from self._gauges()

    def _gauges(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(
            "servedby_requests_in_flight", "Requests and WebSockets that are open.", self._ledger.in_flight
        )

        unaudited = GaugeMetricFamily(
            "servedby_unaudited_model_info", "1 for a model with traffic and no target.", labels=_BY_MODEL
        )
        for model in self._ledger.unaudited():
            unaudited.add_metric([model.upstream, model.model], 1)
        yield unaudited

        foreign_key = GaugeMetricFamily(
            "servedby_foreign_key_info",
            "1 where apps used a key other than the probes' in the last 24 hours.",
            labels=["upstream"],
        )
        for upstream in self._ledger.foreign_key_upstreams():
            foreign_key.add_metric([upstream], 1)
        yield foreign_key


def _counters(tallies: Mapping[tuple[str, str], Tally]) -> list[Metric]:
    requests = CounterMetricFamily(
        "servedby_requests_total", "Forwarded requests.", labels=["upstream", "route", "model", "outcome"]
    )
    tokens = CounterMetricFamily(
        "servedby_tokens_total",
        "Apps' tokens, as the upstream reports them. Cached is part of input, and reasoning of output.",
        labels=[*_BY_MODEL, "kind"],
    )
    unobserved = CounterMetricFamily(
        "servedby_unobserved_replies_total",
        "Replies that were forwarded but too large or too strange to read.",
        labels=_BY_MODEL,
    )
    reported = CounterMetricFamily(
        "servedby_reported_models_total",
        "Forwarded replies, by the model that they name.",
        labels=[*_BY_MODEL, "reported"],
    )

    for (upstream, model), tally in tallies.items():
        for name, count in list(tally.reported.items()):
            reported.add_metric([upstream, model, name], count)
        for (route, outcome), count in list(tally.requests.items()):
            requests.add_metric([upstream, str(route), model, outcome.value], count)
        if model or tally.input_tokens or tally.output_tokens:
            tokens.add_metric([upstream, model, "input"], tally.input_tokens)
            tokens.add_metric([upstream, model, "cached"], tally.cached_tokens)
            tokens.add_metric([upstream, model, "output"], tally.output_tokens)
            tokens.add_metric([upstream, model, "reasoning"], tally.reasoning_tokens)
        if tally.unobserved:
            unobserved.add_metric([upstream, model], tally.unobserved)
    return [requests, tokens, unobserved, reported]


def _histograms(name: str, description: str, histograms: Mapping[tuple[str, str], Histogram]) -> Metric:
    family = HistogramMetricFamily(name, description, labels=_BY_MODEL)
    for labels, histogram in histograms.items():
        if any(histogram.counts):
            buckets = list(zip(_BUCKET_LABELS, itertools.accumulate(histogram.counts), strict=True))
            family.add_metric(labels, buckets, histogram.sum)
    return family
