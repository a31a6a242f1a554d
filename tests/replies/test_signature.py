"""Reading a signature, wherever it travels."""

import base64
import json
from random import Random

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from servedby.dialects.base import Api
from servedby.dialects.model_names import names_agree
from servedby.replies.signature import model_named_by
from servedby.simulator.agent import Agent
from servedby.simulator.provider import Provider
from servedby.simulator.seals import signature
from tests.replies.exchanges import chat, checked
from tests.support.exchanges import exchanges

OPUS, HAIKU = "claude-opus-4-8", "claude-haiku-4-5"


def checks(api, stream=True, model=OPUS, **switches):
    provider, agent = Provider(), Agent(api, model, stream=stream, system_tokens=20)
    provider.switch(**switches)
    steps = (agent.step_offline(provider.respond) for _ in range(3))
    return [checked(api, each.request, each.reply) for each in steps]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", Api)
def test_the_name_is_read_in_every_api(api, stream):
    assert {(each.seal, each.signed_by) for each in checks(api, stream, pool={HAIKU: 1})} == {
        ("signed", HAIKU)
    }


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", [Api.CHAT, Api.MESSAGES])
def test_a_signature_can_be_missing_or_come_again(api, stream):
    assert {each.seal for each in checks(api, stream, signature="missing")} == {"missing"}
    assert {each.seal for each in checks(api, stream, signature="constant")[1:]} == {"repeated"}
    assert {(each.seal, each.signed_by) for each in checks(api, stream, signature="nameless")} == {
        ("signed", "")
    }


def thinking(sealed, text="Hm.", **more):
    return chat(
        "Yes.",
        message={"thinking_blocks": [{"type": "thinking", "thinking": text, "signature": sealed}]},
        **more,
    )


@pytest.mark.parametrize(
    "wrap",
    [
        "claude#{}".format,
        '[{{"signature": "{}"}}]'.format,
        lambda text: base64.b64encode(text.encode()).decode(),
    ],
)
def test_a_gateway_may_wrap_a_signature(wrap):
    assert model_named_by(wrap(signature(HAIKU, 10, Random()))) == HAIKU


@pytest.mark.parametrize("stream", [False, True])
def test_a_signature_is_read_in_any_field_but_not_in_what_the_model_wrote(stream):
    def name_in(message):
        body = json.dumps({"choices": [{"delta": message, "finish_reason": "stop"}]})
        return checked("chat", {"messages": []}, f"data: {body}\n\n" if stream else body).signed_by

    sealed = signature(HAIKU, 10, Random())
    block = {"type": "thinking", "thinking": "Hm.", "signature": sealed}
    assert name_in({"reasoning_opaque": sealed}) == name_in({"content_blocks": [block]}) == HAIKU
    assert name_in({"content": sealed}) == name_in({"content": json.dumps(block)}) == ""
    assert name_in({"tool_calls": [{"function": {"name": "save", "arguments": block}}]}) == ""


def test_the_same_reply_from_a_cache_is_no_reuse():
    sealed = signature(OPUS, 10, Random())
    assert [thinking(sealed, text).seal for text in ("Hm.", "Hm.", "Ah.")] == ["signed", "signed", "repeated"]


@pytest.mark.parametrize(
    ("sealed", "expected"),
    [(signature("", 9, Random()), "repeated"), ("aGlkZGVu", "signed")],
    ids=["parsed", "not parsed"],
)
def test_the_answer_stands_for_hidden_thinking_if_the_signature_parses(sealed, expected):
    blocks = {"thinking_blocks": [{"type": "thinking", "thinking": "", "signature": sealed}]}
    assert [chat(answer, message=blocks).seal for answer in ("Yes.", "No.")] == ["signed", expected]


def test_thinking_that_was_cut_need_not_be_signed():
    assert thinking("", finish="length").seal is None


def test_a_request_that_allows_another_model_gives_no_name():
    assert thinking(signature(HAIKU, 10, Random()), fallbacks="default").signed_by == ""


@pytest.mark.parametrize("field", ["3f2c9a1e-77b0-4d1c-9c55-0a1b2c3d4e5f", "claude-honey", "claude-4 <b>"])
def test_only_a_models_name_is_kept(field):
    assert model_named_by(signature(field, 10, Random())) == ""


@given(st.binary(max_size=40), st.integers(0, 120))
def test_what_does_not_parse_is_no_evidence(junk, length):
    assert model_named_by(base64.b64encode(junk).decode()) == model_named_by(junk.decode("latin-1")) == ""
    assert model_named_by(signature(OPUS, 10, Random(0))[:length]) in ("", OPUS)


@pytest.mark.parametrize("file", ["exchanges.jsonl.zst", "mirascope.jsonl.zst"])
def test_real_replies_are_sound_and_signed_by_the_model_that_was_asked_for(corpus, file):
    found = [(each, checked(each["api"], each["request"], each["body"])) for each in exchanges(corpus, file)]
    calls = [outcome for _, check in found for outcome in check.calls]

    assert calls.count("valid") > 0.85 * len(calls) > 100
    assert not {"not_json", "left_in_text"} & set(calls)
    for exchange, check in found:
        assert check.damage is None and check.seal in (None, "signed"), exchange["recording"]
        assert not check.signed_by or names_agree(check.signed_by, exchange["model"])
        assert len(msgspec.json.encode(check)) < 400
