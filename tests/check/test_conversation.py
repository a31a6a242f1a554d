"""Real replies with tool calls go back to their providers as the official SDKs describe a request."""

import json
from collections import Counter

import pytest
from anthropic.types import MessageParam
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam
from pydantic import TypeAdapter

from servedby.check.conversation import Conversation
from servedby.dialects.base import Api, RequestSettings
from servedby.dialects.prompt import read_prompt
from servedby.dialects.reader import read_reply
from servedby.dialects.table import DIALECTS
from tests.support.exchanges import exchanges

TURN_TYPES = {
    Api.CHAT: ChatCompletionMessageParam,
    Api.RESPONSES: ResponseInputItemParam,
    Api.MESSAGES: MessageParam,
}


@pytest.mark.parametrize("api", Api)
def test_recorded_calls_and_their_sealed_reasoning_go_back_whole(corpus, api):
    dialect, seen = DIALECTS[api], Counter()
    adapter = TypeAdapter(TURN_TYPES.get(api, dict))
    recorded = exchanges(corpus) + exchanges(corpus, "mirascope.jsonl.zst")
    for exchange in (each for each in recorded if each["api"] == api):
        reply = read_reply(dialect, exchange["body"].encode())
        if not reply.has_calls or reply.is_opaque:
            continue
        conversation = Conversation.of(api, {"read": ("Read a file.", ["path"])})
        conversation.say("Go.")
        calls = conversation.add_reply(reply)
        conversation.add_results(calls, ["Done."] * len(calls))
        body = conversation.fill(dialect.body(RequestSettings(api=api, model="m", system_prompt="Work."), ""))

        for turn in body[dialect.turns_field]:
            # Codex, too, sends reasoning back with no id when nothing is stored.
            checked = adapter.validate_python(turn | {"id": ""} if turn.get("type") == "reasoning" else turn)
            list(checked.get("content") or ()), list(checked.get("tool_calls") or ())  # These are lazy.

        prompt = read_prompt(dialect, json.dumps(body).encode())
        turns = [prompt.turn(at) for at in range(len(prompt.raw_turns))]
        seals = [each.seal for each in reply.reasoning if each.seal]
        assert prompt.ends_in_tool_result
        assert [call.name for turn in turns for call in turn.calls] == [call.name for call in calls]
        assert [each.seal for turn in turns for each in turn.reasoning if each.seal] == seals, exchange[
            "recording"
        ]
        seen.update(replies=1, sealed=bool(seals))

    assert seen["replies"] > 10 and seen["sealed"]
