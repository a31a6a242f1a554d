"""The observer on recorded replies of real providers, with genai-prices as the oracle for usage."""

import pytest
from genai_prices.data_snapshot import get_snapshot

from servedby.dialects.base import Api
from servedby.traffic.outcomes import RequestOutcome
from tests.support.exchanges import documents, exchanges, observe

ORACLES = {
    "chat": ("openai", "chat"),
    "responses": ("openai", "responses"),
    "messages": ("anthropic", "default"),
    "gemini": ("google", "default"),
}


def reported_usage(exchange):
    """A stream's last word on each count."""
    usage = {}
    for document in documents(exchange):
        for holder in (document, *(document.get(key) for key in ("response", "message", "x_groq"))):
            if isinstance(holder, dict):
                usage = holder.get("usageMetadata") or usage | (holder.get("usage") or {})
    return usage


@pytest.mark.parametrize("api", Api)
def test_usage_agrees_with_the_oracle_and_adds_the_thinking_that_it_misses(corpus, api):
    provider, flavor = ORACLES[api]
    compared = 0

    for exchange in exchanges(corpus):
        if exchange["api"] != api or not (reported := reported_usage(exchange)):
            continue
        reply = {"model": "m", "modelVersion": "m", "usage": reported, "usageMetadata": reported}
        oracle = get_snapshot().find_provider(None, provider, None).extract_usage(reply, api_flavor=flavor)[1]
        output = max(oracle.output_tokens or 0, reported.get("total_tokens", 0) - oracle.input_tokens)

        usage = observe(exchange).reply.usage
        assert (usage.input_tokens, usage.output_tokens or 0) == (oracle.input_tokens, output)
        if oracle.cache_read_tokens:
            assert usage.cached_tokens == oracle.cache_read_tokens
        compared += 1

    assert compared > 100


def test_a_real_success_is_counted_ok_unless_it_holds_an_error(corpus):
    for exchange in exchanges(corpus):
        failed = any(document.get("error") for document in documents(exchange))
        observer = observe(exchange)

        assert not observer.gave_up
        assert observer.judge(RequestOutcome.OK) is (
            RequestOutcome.REPLY_ERROR if failed else RequestOutcome.OK
        )
