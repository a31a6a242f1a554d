import itertools

import lmfpd
import pytest

from servedby.dialects.base import Api, RequestSettings
from servedby.dialects.request import (
    check_extra_body,
    key_headers,
    request_body,
    request_headers,
)
from servedby.dialects.table import DIALECTS

LMFPD_NAMES = {Api.CHAT: "chat_completions", Api.RESPONSES: "responses", Api.MESSAGES: "messages"}


@pytest.mark.parametrize("api", LMFPD_NAMES)
def test_requests_are_those_that_lmfpd_builds(api):
    path = DIALECTS[api].path
    urls = ["https://a.example", "https://a.example/api/v2/", f"http://a.example:81/v1{path}"]
    tiers = ["default", "fast"] + ([] if api is Api.MESSAGES else ["flex", "ultrafast"])
    name = "x-api-key" if api is Api.MESSAGES else None  # We send the SDK's header as well.
    efforts = ["", "default", "none", "high"]

    for url, stream, effort, tier in itertools.product(urls, [True, False], efforts, tiers):
        settings = RequestSettings(
            api=api, model="m", stream=stream, reasoning_effort=effort, service_tier=tier
        )
        config = {"base_url": url, "api_key": "k", "model": "m", "api": LMFPD_NAMES[api]}

        assert lmfpd.build_request(
            config | {"stream": stream, "effort": effort, "service_tier": tier}, "hi"
        ) == {
            "url": DIALECTS[api].url(url, settings),
            "headers": request_headers(settings) | key_headers(url, api, "k", name),
            "body": request_body(settings, "hi"),
        }


@pytest.mark.parametrize("tier", ["flex", "ultrafast"])
def test_messages_is_not_sent_a_tier_that_it_lacks(tier):
    plain, tiered = (RequestSettings(api=Api.MESSAGES, model="m", service_tier=t) for t in (None, tier))

    assert request_body(tiered, "hi") == request_body(plain, "hi")
    assert request_headers(tiered) == request_headers(plain)


def test_azure_keeps_its_query_and_gets_its_own_key_header():
    url = "https://gateway.example/openai/deployments/d?api-version=2026-01-01"

    assert DIALECTS[Api.CHAT].url(url, RequestSettings(api=Api.CHAT, model="m")) == url.replace(
        "?", "/chat/completions?"
    )
    assert key_headers(url, Api.CHAT, "k") == {"api-key": "k"}
    assert key_headers("https://r.openai.azure.com/openai/v1", Api.RESPONSES, "k") == {"api-key": "k"}
    assert key_headers(url, Api.MESSAGES, "k", "authorization") == {"authorization": "Bearer k"}


def test_messages_at_azure_gets_the_header_that_authenticates_there():
    url = "https://r.services.ai.azure.com/anthropic/v1"

    assert key_headers(url, Api.MESSAGES, "k") == {"api-key": "k", "x-api-key": "k"}


def test_bedrock_gets_one_key_header():
    url = "https://bedrock-mantle.us-east-1.api.aws/anthropic/v1"

    assert key_headers(url, Api.MESSAGES, "k") == {"Authorization": "Bearer k"}


@pytest.mark.parametrize(
    ("api", "field"),
    [(Api.CHAT, "max_tokens"), (Api.RESPONSES, "max_output_tokens"), (Api.MESSAGES, "max_tokens")],
)
def test_each_dialect_spells_the_output_limit(api, field):
    assert request_body(RequestSettings(api=api, model="m", output_limit=500), "hi")[field] == 500


@pytest.mark.parametrize(
    ("model", "field"),
    [
        *((model, "max_tokens") for model in ("deepseek-chat", "openai/gpt-oss-120b", "mimo-v2", "kimi-k3")),
        *((model, "max_completion_tokens") for model in ("gpt-6-sol", "openai/o3", "[azure]o4-mini")),
    ],
)
def test_a_model_is_sent_the_limit_that_its_maker_honours(model, field):
    body = request_body(RequestSettings(api=Api.CHAT, model=model, output_limit=500), "hi")

    assert [name for name, value in body.items() if value == 500] == [field]


@pytest.mark.parametrize(
    ("api", "given", "root"),
    [
        (Api.CHAT, "https://r.openai.azure.com", "https://r.openai.azure.com/openai/v1"),
        (Api.RESPONSES, "https://r.openai.azure.com/openai/", "https://r.openai.azure.com/openai/v1"),
        (
            Api.RESPONSES,
            "https://r.openai.azure.com/openai/v1/responses",
            "https://r.openai.azure.com/openai/v1",
        ),
        (Api.MESSAGES, "https://r.services.ai.azure.com", "https://r.services.ai.azure.com/anthropic/v1"),
    ],
)
def test_an_azure_resource_gets_the_path_of_its_api(api, given, root):
    dialect = DIALECTS[api]

    assert dialect.url(given, RequestSettings(api=api, model="m")) == root + dialect.path
    assert dialect.models_url(given).startswith(f"{root}/models")


def test_azures_dated_responses_url_stays_as_it_is():
    base, settings = (
        "https://r.openai.azure.com/openai{}?api-version=2025-04-01-preview",
        RequestSettings(api=Api.RESPONSES, model="m"),
    )

    for path in ("", "/responses"):
        assert DIALECTS[Api.RESPONSES].url(base.format(path), settings) == base.format("/responses")


@pytest.mark.parametrize("form", [b"%b", b'{"data": %b}'])
def test_a_list_of_models_may_be_bare_and_have_gaps(form):
    listed = form % b'[{"id": "a"}, {"id": null}, null, {}, {"id": "b"}]'

    assert DIALECTS[Api.CHAT].read_models(listed) == ["a", "b"]


def test_a_rejected_field_gives_way_to_its_other_name_and_then_goes():
    settings = RequestSettings(api=Api.CHAT, model="gpt-6", output_limit=500)

    older = request_body(settings, "hi", {"max_completion_tokens"})
    bare = request_body(settings, "hi", DIALECTS[Api.CHAT].optional_fields)

    assert (older["max_tokens"], "max_completion_tokens" in older) == (500, False)
    assert set(bare) == {"model", "messages", "stream"}


def test_extra_fields_extend_replace_and_remove():
    extra = {"reasoning": {"summary": "auto"}, "store": None, "user": "ops"}
    body = request_body(
        RequestSettings(api=Api.RESPONSES, model="m", reasoning_effort="low", body=extra), "hi"
    )

    assert body["reasoning"] == {"effort": "low", "summary": "auto"}
    assert body["user"] == "ops"
    assert "store" not in body


@pytest.mark.parametrize(
    "field", ["messages", "input", "system", "tools", "temperature", "conversation", "model"]
)
def test_extra_fields_cannot_spoil_a_raw_probe(field):
    with pytest.raises(ValueError, match=f"`{field}`"):
        check_extra_body({field: None})
