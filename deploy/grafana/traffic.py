"""The dashboard of forwarded traffic. Each replica counts its own requests, so these queries add them up."""

import parts
from grafana_foundation_sdk.builders import dashboard

PROXY = 'job="$job"'
UPSTREAMS = 'job="$job", upstream=~"$upstream"'

MODEL = "{{upstream}}: {{model}}"  # A legend. Two upstreams may sell the same model.

# The outcomes that ServedbyForwardingErrors counts.
FAILED = 'outcome=~"unreachable|timeout|broken|incomplete|server_error|reply_error"'


def traffic() -> dashboard.Dashboard:
    failed = f"{_rate('requests_total', 'upstream', FAILED)} / {_rate('requests_total', 'upstream')}"
    cached, written, total = (
        _rate("tokens_total", "upstream, model", f'kind="{each}"')
        for each in ("cached", "cache_write", "input")
    )
    dropped, measured = (
        f"sum(rate(servedby_exchanges_{each}_total{{{PROXY}}}[$__rate_interval]))"
        for each in ("dropped", "measured")
    )
    numbers = [
        parts.number(
            "Replicas", "Processes that Prometheus reaches.", f"count(servedby_build_info{{{PROXY}}})"
        ),
        parts.number("Requests", "Forwarded each second.", _rate("requests_total", "job")).unit("reqps"),
        parts.number(
            "In flight", "Open requests and WebSockets.", f"sum(servedby_requests_in_flight{{{PROXY}}})"
        ),
        parts.number(
            "Memory", "Of the largest replica.", f"max(process_resident_memory_bytes{{{PROXY}}})"
        ).unit("bytes"),
        parts.number(
            "Not measured",
            "The share of exchanges that the checks skipped under load. They were forwarded all the same.",
            f"{dropped} / ({dropped} + {measured})",
        ).unit("percentunit"),
    ]
    panels = [
        *(panel.span(width) for panel, width in zip(numbers, (4, 5, 5, 5, 5), strict=True)),
        parts.graph(
            "Requests by model",
            "As apps name it.",
            "reqps",
            {MODEL: _rate("requests_total", "upstream, model")},
        ),
        parts.graph(
            "Requests by outcome",
            "Only blocked and rejected are the proxy's own doing.",
            "reqps",
            {"{{upstream}}: {{outcome}}": f"{_rate('requests_total', 'upstream, outcome')} > 0"},
        ),
        parts.graph(
            "Failed requests",
            "The share that the upstream failed or never finished. Refusals and hang-ups are left out.",
            "percentunit",
            {"{{upstream}}": failed},
        ).axis_soft_max(0.1),
        parts.graph(
            "Tokens a second",
            "As the upstream reports them. Input includes the cache, and output includes reasoning.",
            "short",
            {MODEL + " {{kind}}": _rate("tokens_total", "upstream, model, kind")},
        ),
        parts.graph(
            "Cache share",
            "The shares of input that were read from the cache and written to it. Agents mostly read. "
            "If reads fall while its work is the same, look for a cache_misses alarm.",
            "percentunit",
            {f"{MODEL} read": f"{cached} / {total}", f"{MODEL} written": f"{written} / {total}"},
        ).max(1),
        parts.graph(
            "Cost an hour",
            "At the target's price, in the configured currency. A model with no price is left out.",
            "short",
            {MODEL: f"3600 * {_rate('traffic_cost_total', 'upstream, model')}"},
        ),
        *_replies(),
        parts.graph(
            "Reported models",
            "Replies by the model that was asked for, and the name that they give. A name is no proof.",
            "reqps",
            {MODEL + " as {{reported}}": _rate("reported_models_total", "upstream, model, reported")},
        ),
        parts.graph("Time to first token", "Of streamed replies.", "s", _quantiles("time_to_first_token")),
        parts.graph(
            "Duration", "Of successful requests, to the reply's end.", "s", _quantiles("request_duration")
        ),
        parts.listing(
            "Models with traffic and no target",
            "Nothing audits these. The status page has the lines of configuration that would.",
            f"max by (upstream, model) (servedby_unaudited_model_info{{{UPSTREAMS}}})",
            {"upstream": "Upstream", "model": "Model"},
        ).no_value("None"),
    ]
    upstream = parts.variable("upstream", f"servedby_requests_total{{{PROXY}}}")
    return parts.board("traffic", "Traffic", "6h", panels).with_variable(
        upstream.multi(True).include_all(True).all_value(".*")
    )


def _replies() -> list[dashboard.Panel]:
    def share(counter: str, outcome: str) -> dict[str, str]:
        part = _rate(counter, "upstream, model", f'outcome="{outcome}"')
        whole = _rate(counter, "upstream, model", 'outcome!="skipped"')
        return {MODEL: f"({part} or 0 * {whole}) / {whole}"}

    return [
        parts.graph(
            "Valid tool calls",
            "The share of sampled calls. A lasting fall raises broken_tool_calls.",
            "percentunit",
            share("tool_calls_total", "valid"),
        ).max(1),
        parts.graph(
            "Tool calls by outcome",
            "not_json and left_in_text are the host's fault. Honest models make the other mistakes too.",
            "ops",
            {MODEL + " {{outcome}}": _rate("tool_calls_total", "upstream, model, outcome")},
        ),
        parts.graph(
            "Unusable replies",
            "The share that was empty, garbled or off its schema. If it lasts, it raises unusable_replies.",
            "percentunit",
            share("checked_replies_total", "unusable"),
        ).axis_soft_max(0.1),
    ]


def _rate(counter: str, labels: str, *filters: str) -> str:
    scope = ", ".join([UPSTREAMS, *filters])
    return f"sum by ({labels}) (rate(servedby_{counter}{{{scope}}}[$__rate_interval]))"


def _quantiles(histogram: str) -> dict[str, str]:
    buckets = _rate(f"{histogram}_seconds_bucket", "upstream, model, le")
    return {
        f"{MODEL} {name}": f"histogram_quantile({quantile}, {buckets})"
        for name, quantile in (("median", 0.5), ("p95", 0.95))
    }
