"""Which of the apps' requests may be sent again, and in what form."""

import json

import msgspec
import pytest

from servedby.dialects.base import Api, RequestSettings
from servedby.dialects.follow_ups.app_request import AppRequest, ReplyFacts
from servedby.dialects.follow_ups.body import Obstacle, obstacle
from servedby.dialects.follow_ups.places import Place
from servedby.dialects.prompt import read_prompt
from servedby.dialects.table import DIALECTS, dialect_of_path
from servedby.dialects.turn import Role
from servedby.fingerprint.challenges import BUILT_IN_WORDINGS
from servedby.probes.endpoint import Endpoint
from servedby.probes.kinds.base import ReplyText
from servedby.probes.kinds.follow_up import LEAD_IN, FollowUpProbe
from servedby.secret import Secret
from tests.support.exchanges import exchanges, recorded

CHALLENGE = BUILT_IN_WORDINGS[0].challenge(300)
USER = {"role": "user", "content": "Hello"}
EARLIER = [USER, {"role": "assistant", "content": "Hi"}, USER]
PLAIN = {
    "chat": {"model": "m", "messages": [USER]},
    "responses": {"model": "m", "input": [USER]},
    "messages": {"model": "m", "messages": [USER], "max_tokens": 10},
    "gemini": {"contents": [{"role": "user", "parts": [{"text": "Hello"}]}]},
}
THINKING_LOOP = [
    USER,
    {
        "role": "assistant",
        "content": [{"type": "thinking", "signature": "c2VhbA=="}, {"type": "tool_use", "name": "f"}],
    },
    {"role": "user", "content": [{"type": "tool_result", "content": "42"}]},
]


def probe_of(api, fields, *, path="/v1/x", headers=(), with_apps_key=True, rotation=0, base=PLAIN):
    body = json.dumps(base.get(api, {}) | fields).encode()
    original = AppRequest(Api(api), path, tuple(dict(headers).items()), body, ReplyFacts(), 0.0, None)
    return FollowUpProbe.of(CHALLENGE, original, with_apps_key=with_apps_key, rotation=rotation)


def request_of(probe, without=()):
    endpoint = probe.endpoint(Endpoint(url="https://relay.example/v1", key=Secret("sk-probe-key")))
    model = json.loads(probe.original.body).get("model", "m")
    return probe.request(endpoint, RequestSettings(api=probe.original.api, model=model), without)


def body_of(probe, without=()):
    return json.loads(msgspec.json.encode(request_of(probe, without).body))


def in_every_place(api, body, **more):
    probes = (probe_of(api, body, rotation=rotation, base={}, **more) for rotation in range(len(Place)))
    return list({probe.place: probe for probe in probes}.values())


def assert_only_the_challenge_is_added(probe):
    dialect = DIALECTS[probe.original.api]
    before = read_prompt(dialect, probe.original.body)
    after = read_prompt(dialect, msgspec.json.encode(request_of(probe).body))
    old, new = ([each.turn(index) for index in range(len(each.raw_turns))] for each in (before, after))

    assert after.last_role is before.last_role
    assert (new[-1].role, after.raw_system, after.raw_tools) == (
        old[-1].role,
        before.raw_system,
        before.raw_tools,
    )
    assert len(new) == len(old) + probe.place.adds_turn

    # All that the request before the original had, and so left in the cache, is the same byte for byte.
    spoken = [index for index, turn in enumerate(old) if turn.role is Role.ASSISTANT]
    cached = max((index for index in spoken if index - 1 not in spoken), default=0)
    assert after.raw_turns[:cached] == before.raw_turns[:cached]

    def words(turns):
        return "".join(text for turn in turns for text in (*turn.results, *turn.texts))

    added = ("" if probe.place.adds_turn else "\n\n") + LEAD_IN + CHALLENGE.prompt
    if dialect.api is Api.GEMINI and probe.place is Place.TOOL_RESULT:
        assert json.dumps(added)[1:-1] in words(new)
    else:
        assert added in words(new) and words(new).replace(added, "") == words(old)
    assert [turn.cache_seconds for turn in new if turn.cache_seconds] == [
        turn.cache_seconds for turn in old if turn.cache_seconds
    ]


def test_every_shape_of_a_real_agent_is_followed_up_in_several_places(corpus):
    shapes = recorded(corpus, "agent_requests.jsonl")
    assert len(shapes) == 26

    for shape in shapes:
        api = dialect_of_path(shape["path"].partition("?")[0]).api
        probes = in_every_place(api, shape["body"], path=shape["path"], headers=shape["headers"])

        assert len(probes) >= 2, shape["name"]
        assert probes[0].keeps_count, shape["name"]
        for probe in probes:
            assert_only_the_challenge_is_added(probe)
            request, body = request_of(probe), body_of(probe)
            assert (request.headers, request.url) == (
                shape["headers"],
                f"https://relay.example{shape['path']}",
            )

            changed = {name for name in body | shape["body"] if body.get(name) != shape["body"].get(name)}
            assert changed <= {DIALECTS[api].turns_field, "tool_choice", *DIALECTS[api].limit_fields}
            budget = body.get("thinking", {}).get("budget_tokens", 0)
            assert budget + 2000 < request.output_limit(DIALECTS[api]) <= budget + 16_384


def test_recorded_requests_of_every_api_are_followed_up_or_have_a_reason(corpus):
    in_tool_loops = dict.fromkeys(Api, 0)
    for exchange in exchanges(corpus):
        api, body = Api(exchange["api"]), exchange["request"]
        first = probe_of(api, body, base={})

        assert first is not Obstacle.UNREADABLE, exchange["recording"]
        if not isinstance(first, Obstacle):
            in_tool_loops[api] += first.place is Place.TOOL_RESULT
            for probe in in_every_place(api, body):
                assert_only_the_challenge_is_added(probe)
    assert min(in_tool_loops.values()) > 30


@pytest.mark.parametrize(
    ("api", "fields", "reason"),
    [
        ("chat", {"messages": [USER, {"role": "assistant", "content": "Sure,"}]}, "PREFILL"),
        ("chat", {"messages": []}, "UNREADABLE"),
        ("chat", {"messages": "Hello"}, "UNREADABLE"),
        ("chat", {"max_tokens": "many"}, "UNREADABLE"),
        ("chat", {"tools": [{"type": "browser_search"}]}, "SERVER_WORK"),
        ("chat", {"web_search_options": {}}, "SERVER_WORK"),
        ("chat", {"agent_id": "a1"}, "SERVER_WORK"),
        ("chat", {"model": "vendor/m:online"}, "SERVER_WORK"),
        ("chat", {"model": "groq/compound"}, "SERVER_WORK"),
        ("chat", {"models": ["another-model"]}, "FALLBACKS"),
        ("chat", {"modalities": ["text", "audio"]}, "NO_TEXT"),
        ("responses", {"tools": [{"type": "mcp", "server_url": "https://tools.example"}]}, "SERVER_WORK"),
        (
            "responses",
            {"input": [{"type": "additional_tools", "tools": [{"type": "mcp"}]}, USER]},
            "SERVER_WORK",
        ),
        ("responses", {"model": "o3-deep-research"}, "SERVER_WORK"),
        ("responses", {"previous_response_id": "resp_1"}, "STORED_STATE"),
        ("responses", {"conversation": "conv_1"}, "STORED_STATE"),
        ("responses", {"background": True}, "STORED_STATE"),
        ("responses", {"prompt": {"id": "pmpt_1"}}, "STORED_STATE"),
        ("responses", {"prompt_cache_options": {"prewarm": True}}, "NO_TEXT"),
        ("messages", {"mcp_servers": [{"url": "https://tools.example"}]}, "SERVER_WORK"),
        ("messages", {"container": "c1"}, "STORED_STATE"),
        ("messages", {"thread": {"type": "create"}}, "STORED_STATE"),
        ("messages", {"fallbacks": "default"}, "FALLBACKS"),
        ("messages", {"max_tokens": 0}, "NO_TEXT"),
        ("messages", {"compaction": {}}, "NO_TEXT"),
        ("gemini", {"tools": [{"googleSearch": {}}]}, "SERVER_WORK"),
        ("gemini", {"generationConfig": {"responseModalities": ["TEXT", "IMAGE"]}}, "NO_TEXT"),
        ("gemini", {"cachedContent": "cachedContents/1"}, "STORED_STATE"),
    ],
)
def test_a_request_that_cannot_be_sent_again_says_why(api, fields, reason):
    assert obstacle(read_prompt(DIALECTS[api], json.dumps(PLAIN[api]).encode())) is None
    assert probe_of(api, fields) is Obstacle[reason]


def test_a_stored_item_is_read_again_only_with_the_apps_key():
    fields = {"input": [USER, {"type": "reasoning", "id": "rs_1", "summary": []}, USER]}

    assert probe_of("responses", fields).keeps_count
    assert probe_of("responses", fields, with_apps_key=False) is Obstacle.STORED_STATE


@pytest.mark.parametrize(
    ("api", "tool", "choice"),
    [
        ("responses", {"type": "web_search"}, "none"),
        ("responses", {"type": "namespace", "tools": [{"type": "code_interpreter"}]}, "none"),
        ("responses", {"type": "tool_search", "execution": "client"}, None),
        ("messages", {"type": "bash_code_execution_20250825"}, {"type": "none"}),
        ("messages", {"type": "bash_20250124", "name": "bash"}, None),
    ],
)
def test_tools_are_forbidden_only_where_the_server_would_run_one(api, tool, choice):
    probe = probe_of(api, {"tools": [tool]})

    assert (body_of(probe)["tools"], body_of(probe).get("tool_choice")) == ([tool], choice)
    assert probe.keeps_count


def test_text_beside_a_result_is_not_recounted_if_it_may_drop_the_thinking():
    keeping = {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}

    def recounted(fields):
        body = PLAIN["messages"] | {"messages": THINKING_LOOP} | fields
        return [probe.place for probe in in_every_place("messages", body) if probe.keeps_count]

    assert recounted({}) == [Place.TOOL_RESULT]
    assert recounted(keeping) == [Place.TOOL_RESULT, Place.USER_TURN]


SCHEMA = {"type": "json_schema", "schema": {"type": "object"}}


@pytest.mark.parametrize(
    ("api", "fields", "left", "keeps_count"),
    [
        ("chat", {"temperature": 0.2, "presence_penalty": 1, "stop": [","], "seed": 1}, {}, True),
        ("chat", {"dry_multiplier": 1, "options": {"temperature": 0, "a": 1}}, {"options": {"a": 1}}, True),
        ("chat", {"store": True, "metadata": {"a": "b"}}, {"store": False}, True),
        ("chat", {"response_format": {"type": "json_object"}}, {}, False),
        ("chat", {"tool_choice": "required"}, {"tool_choice": "auto"}, False),
        (
            "responses",
            {"text": {"format": SCHEMA, "verbosity": "low"}},
            {"text": {"verbosity": "low"}, "store": False},
            False,
        ),
        ("messages", {"output_config": {"format": SCHEMA}, "top_k": 1}, {"output_config": {}}, False),
        (
            "messages",
            {"tool_choice": {"type": "tool", "name": "f"}},
            {"tool_choice": {"type": "auto"}},
            False,
        ),
        (
            "gemini",
            {"generationConfig": {"topK": 3, "stopSequences": [","], "responseMimeType": "application/json"}},
            {"generationConfig": {"maxOutputTokens": 8192}},
            False,
        ),
    ],
)
def test_what_would_distort_a_list_is_left_out(api, fields, left, keeps_count):
    probe = probe_of(api, fields)
    always = {*PLAIN[api], *DIALECTS[api].limit_fields}

    assert {name: value for name, value in body_of(probe).items() if name not in always} == left
    assert probe.keeps_count is keeps_count


def test_the_limit_on_output_is_what_a_list_needs_or_else_the_apps_own():
    thinking = probe_of("messages", {"max_tokens": 32_000, "thinking": {"budget_tokens": 31_999}})

    assert body_of(probe_of("messages", {}))["max_tokens"] == 8192
    assert body_of(probe_of("chat", {"max_completion_tokens": 128_000}))["max_completion_tokens"] == 8192
    assert (body_of(thinking)["max_tokens"], body_of(thinking, ["max_tokens"])["max_tokens"]) == (
        36_095,
        32_000,
    )
    assert (
        body_of(probe_of("chat", {"model": "deepseek-chat", "max_completion_tokens": 9}))["max_tokens"]
        == 8192
    )
    assert "max_output_tokens" not in body_of(probe_of("responses", {}), ["max_output_tokens"])


@pytest.mark.parametrize("with_apps_key", [True, False])
def test_what_has_an_effect_or_bills_another_is_dropped_wherever_it_stands(with_apps_key):
    headers = {
        **dict.fromkeys(("X-OpenWebUI-Chat-Id", "X-Conversation-Id", "X-Session-Id", "x-thread-id"), "bad"),
        **dict.fromkeys(
            ("anthropic-user-profile-id", "X-HF-Bill-To", "X-Callback-Url", "Idempotency-Key"), "bad"
        ),
        "x-litellm-end-user-id": "bad",
        "Cookie": "theme=dark; chat_id=bad",
        "X-Claude-Code-Session-Id": "s1",
    }
    fields = {
        "billing_policy": {"type": "billing_policy", "bill_to": "bad"},
        "fallback_credit_token": "bad",
        "conversation_id": "bad",
        "metadata": {"user_id": "u1", "webhook": "bad", "trace": {"chatId": "bad"}},
    }
    path = "/v1/messages?beta=true&chat_id=bad&session%5Fid=bad&callback=bad"

    probe = probe_of("messages", fields, path=path, headers=headers, with_apps_key=with_apps_key)
    request = request_of(probe)

    assert b"bad" not in msgspec.json.encode([request.headers, request.body])
    assert request.url == "https://relay.example/v1/messages?beta=true"
    assert (request.headers["X-Claude-Code-Session-Id"], request.body["metadata"]["user_id"]) == ("s1", "u1")


def test_without_its_chats_id_a_request_is_recounted_only_if_it_carries_its_history():
    alone, whole = (probe_of("chat", {"messages": turns, "chat_id": "c1"}) for turns in ([USER], EARLIER))

    assert (alone.keeps_count, whole.keeps_count) == (False, True)


def test_with_the_probes_key_no_credential_of_the_app_is_sent():
    headers = {
        "X-Goog-Api-Key": "app-key-1",
        "Cookie": "app-2",
        "X-Gateway-Password": "app-3",
        "X-Note": "for app-key-1",
        "X-Team": "a",
    }
    path = "/v1/models/m:streamGenerateContent?alt=sse&key=app-4&client_secret=app-5"
    request = request_of(probe_of("gemini", {}, path=path, headers=headers, with_apps_key=False))

    assert request.url == "https://relay.example/v1/models/m:streamGenerateContent?alt=sse"
    assert request.headers == {"X-Team": "a", "x-goog-api-key": "sk-probe-key"}


def test_a_conversation_of_any_length_is_followed_up():
    turns = [{"role": "user", "content": "1, " * 10_000}] * 50

    assert len(body_of(probe_of("chat", {"messages": turns}))["messages"]) == 51


def test_of_an_answer_that_quotes_the_app_only_the_numbers_are_kept():
    numbers = [(7 * index * index) % 355 + 1 for index in range(300)]
    reply = ReplyText(f"You said Hello. {numbers}", is_finished=True, has_reasoned=False, is_private=True)

    assert probe_of("chat", {}).read(reply).text == ", ".join(map(str, numbers))
