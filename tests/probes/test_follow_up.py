"""Which of the apps' requests may be sent again, and in what form."""

import json

import pytest

from servedby.dialects.app_request import AppRequest, ReplyFacts
from servedby.dialects.base import Api, RequestSettings
from servedby.fingerprint.challenges import BUILT_IN_WORDINGS
from servedby.probes.endpoint import Endpoint
from servedby.probes.kinds.base import ReplyText
from servedby.probes.kinds.follow_up import FollowUpProbe
from servedby.secret import Secret

CHALLENGE = BUILT_IN_WORDINGS[0].challenge(300)
USER = {"role": "user", "content": "Hello"}
PLAIN = {
    "chat": {"model": "m", "messages": [USER]},
    "responses": {"model": "m", "input": [USER]},
    "messages": {"model": "m", "messages": [USER], "max_tokens": 10},
    "gemini": {"contents": [{"role": "user", "parts": [{"text": "Hello"}]}]},
}


def probe_of(api, fields, *, path="/v1/x", headers=(), with_apps_key=True):
    body = json.dumps(PLAIN[api] | fields).encode()
    original = AppRequest(Api(api), path, headers, body, ReplyFacts(), 0.0, None)
    return FollowUpProbe.of(CHALLENGE, original, with_apps_key=with_apps_key)


def request_of(probe, url="https://relay.example/v1"):
    endpoint = probe.endpoint(Endpoint(url=url, key=Secret("sk-probe-key")))
    return probe.request(endpoint, RequestSettings(api=probe.original.api, model="m"), ())


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        ("chat", {"messages": [USER, {"role": "tool", "content": "42"}]}),
        ("chat", {"messages": [USER, {"role": "assistant", "content": "Sure,"}]}),
        ("chat", {"messages": []}),
        ("chat", {"messages": "Hello"}),
        ("chat", {"tools": [{"type": "browser_search"}]}),
        ("chat", {"web_search_options": {}}),
        ("chat", {"model": "vendor/m:online"}),
        ("chat", {"model": "groq/compound"}),
        ("chat", {"models": ["another-model"]}),
        ("chat", {"modalities": ["text", "audio"]}),
        ("chat", {"conversation_id": "c1"}),
        ("chat", {"tool_choice": "required"}),
        ("responses", {"tools": [{"type": "mcp", "server_url": "https://tools.example"}]}),
        ("responses", {"tools": [{"type": "namespace", "tools": [{"type": "web_search"}]}]}),
        ("responses", {"input": [{"type": "additional_tools", "tools": [{"type": "mcp"}]}, USER]}),
        ("responses", {"model": "o3-deep-research"}),
        ("responses", {"previous_response_id": "resp_1"}),
        ("responses", {"conversation": "conv_1"}),
        ("responses", {"background": True}),
        ("responses", {"prompt": {"id": "pmpt_1"}}),
        ("responses", {"input": [USER, {"type": "function_call_output", "output": "42"}]}),
        ("messages", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
        ("messages", {"tools": [{"type": "bash_code_execution_20250825"}]}),
        ("messages", {"mcp_servers": [{"url": "https://tools.example"}]}),
        ("messages", {"container": "c1"}),
        ("messages", {"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}),
        ("gemini", {"tools": [{"googleSearch": {}}]}),
        ("gemini", {"tools": [{"codeExecution": {}}]}),
        ("gemini", {"generationConfig": {"responseModalities": ["TEXT", "IMAGE"]}}),
        ("gemini", {"cachedContent": "cachedContents/1"}),
        ("gemini", {"contents": [{"role": "user", "parts": [{"functionResponse": {"name": "f"}}]}]}),
    ],
)
def test_a_request_that_could_have_an_effect_or_ends_in_no_users_turn_is_never_chosen(api, fields):
    assert probe_of(api, {}) is not None
    assert probe_of(api, fields) is None


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        ("chat", {"messages": [{"role": "developer", "content": "Be brief."}, USER]}),
        ("responses", {"instructions": "Be brief."}),
        ("responses", {"input": [{"role": "system", "content": "Be brief."}, USER]}),
        ("messages", {"system": "Be brief."}),
        ("gemini", {"systemInstruction": {"parts": [{"text": "Be brief."}]}}),
    ],
)
def test_a_system_prompt_makes_another_kind_of_request(api, fields):
    assert probe_of(api, {}).kind == api
    assert probe_of(api, fields).kind == f"{api}, system prompt"


def test_nothing_is_stored_upstream_and_the_other_settings_stay():
    chat = request_of(probe_of("chat", {"store": True, "metadata": {"a": "b"}, "temperature": 0.2})).body
    responses = request_of(probe_of("responses", {"max_output_tokens": 20_000})).body

    assert (chat["store"], "metadata" in chat, chat["temperature"]) == (False, False, 0.2)
    assert (responses["store"], responses["max_output_tokens"]) == (False, 20_000)


def test_a_low_limit_on_output_is_raised_to_hold_the_list():
    gemini = probe_of("gemini", {"generationConfig": {"maxOutputTokens": 5, "topK": 3}})

    assert request_of(probe_of("messages", {})).body["max_tokens"] == 8192
    assert request_of(gemini).body["generationConfig"] == {"maxOutputTokens": 8192, "topK": 3}


def test_with_the_probes_key_no_credential_of_the_app_is_sent():
    headers = (
        ("X-Goog-Api-Key", "app-1"),
        ("Cookie", "app-2"),
        ("X-Gateway-Token", "app-3"),
        ("X-Team", "a"),
    )
    path = "/v1/models/m:streamGenerateContent?alt=sse&key=app-4"
    request = request_of(probe_of("gemini", {}, path=path, headers=headers, with_apps_key=False))

    assert request.url == "https://relay.example/v1/models/m:streamGenerateContent?alt=sse"
    assert request.headers == {"X-Team": "a", "x-goog-api-key": "sk-probe-key"}


def test_of_an_answer_that_quotes_the_app_only_the_numbers_are_kept():
    numbers = [(7 * index * index) % 355 + 1 for index in range(300)]
    reply = ReplyText(f"You said Hello. {numbers}", is_finished=True, has_reasoned=False, is_private=True)

    assert probe_of("chat", {}).read(reply).text == ", ".join(map(str, numbers))
