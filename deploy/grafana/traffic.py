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
    cached, total = (
        _rate("tokens_total", "upstream, model", f'kind="{each}"') for each in ("cached", "input")
    )
    panels = [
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
            "As the upstream reports them. Cached is part of input, and reasoning of output.",
            "short",
            {MODEL + " {{kind}}": _rate("tokens_total", "upstream, model, kind")},
        ),
        parts.graph(
            "Cached input",
            "The share of input tokens that came from the prompt cache. Another route starts with none.",
            "percentunit",
            {MODEL: f"{cached} / {total}"},
        ).max(1),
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


def _rate(counter: str, labels: str, *filters: str) -> str:
    scope = ", ".join([UPSTREAMS, *filters])
    return f"sum by ({labels}) (rate(servedby_{counter}{{{scope}}}[$__rate_interval]))"


def _quantiles(histogram: str) -> dict[str, str]:
    buckets = _rate(f"{histogram}_seconds_bucket", "upstream, model, le")
    return {
        f"{MODEL} {name}": f"histogram_quantile({quantile}, {buckets})"
        for name, quantile in (("median", 0.5), ("p95", 0.95))
    }
