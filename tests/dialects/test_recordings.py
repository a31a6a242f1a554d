"""The reader on every recorded request and reply."""

import json
import re
from itertools import pairwise

import pytest

from servedby.dialects.prompt import read_prompt
from servedby.dialects.reader import read_reply
from servedby.dialects.table import route_of
from servedby.dialects.turn import Role
from servedby.replies.calls import ToolOffer
from tests.support.exchanges import exchanges, recorded

SEAL = re.compile(r'"(?:signature|thought_?[sS]ignature)": ?"([^"]{20,})"')


def prompt_of(path, body):
    return read_prompt(route_of(path.partition("?")[0])[0], json.dumps(body).encode())


@pytest.fixture(scope="module")
def read(corpus):
    """Each exchange, with its request and its reply as they are read."""
    return [
        (
            each,
            prompt_of(each["path"], each["request"]),
            read_reply(route_of(each["path"])[0], each["body"].encode()),
        )
        for name in ("exchanges.jsonl.zst", "mirascope.jsonl.zst")
        for each in exchanges(corpus, name)
        if each["headers"].get("content-type") != "text/plain"
    ]


def test_every_request_is_read(read):
    assert len(read) > 2000
    for exchange, prompt, _ in read:
        turns = [prompt.system, *map(prompt.turn, range(len(prompt.raw_turns)))]

        assert all(isinstance(part, dict | list) for turn in turns for part in turn.other_parts), exchange[
            "recording"
        ]
        assert all(tool.name and tool.type != "unreadable" for tool in prompt.tools()), exchange["recording"]
        assert prompt.has_tools or not exchange["request"].get("tools")
        route_of(exchange["path"])[0].read_settings(exchange["request"])  # It raises for an unknown form.


def test_every_reply_is_read_to_its_end(read):
    for exchange, _, reply in read:
        assert not (reply.is_malformed or reply.is_foreign), exchange["recording"]
        assert reply.has_ended or reply.finish or reply.error, exchange["recording"]


def test_every_call_is_whole_and_its_tool_is_found(read):
    calls = [(each, prompt, call) for each, prompt, reply in read for call in reply.calls]
    assert len(calls) > 600

    for exchange, prompt, call in calls:
        assert isinstance(json.loads(call.arguments or "{}"), dict), exchange["recording"]
        is_named = json.dumps(call.name) in json.dumps(exchange["request"])  # A model may invent a tool.
        is_found = ToolOffer(prompt).find(call.name, call.namespace) is not None
        assert is_found or not (is_named and prompt.settings.is_whole), exchange["recording"]


def test_a_reply_reads_as_the_turn_that_the_app_sends_back(read):
    """The apps' own libraries put these replies together, so they are an independent witness."""
    compared = 0
    for (earlier, before, reply), (later, after, _) in pairwise(read):
        start = len(before.raw_turns)
        is_next = earlier["recording"] == later["recording"] and len(after.raw_turns) > start
        if is_next and reply.calls and after.ends_in_tool_result and after.settings.is_whole:
            turns = map(after.turn, range(start, len(after.raw_turns)))
            sent_back = [call for turn in turns if turn.role is Role.ASSISTANT for call in turn.calls]
            for call in reply.calls:
                assert meaning(call) in map(meaning, sent_back), later["recording"]
                compared += 1
    assert compared > 300


def meaning(call):
    return call.name, json.loads(call.arguments or "{}")


def test_every_signature_is_found_once(read):
    signed = [(each, reply) for each, _, reply in read if SEAL.search(each["body"])]
    assert len(signed) > 200

    for exchange, reply in signed:
        seals = [block.seal for block in reply.reasoning if block.seal]
        assert sorted(seals) == sorted({json.loads(f'"{seal}"') for seal in SEAL.findall(exchange["body"])})


def test_agents_requests_have_tools_and_end_as_their_names_say(corpus):
    for request in recorded(corpus, "agent_requests.jsonl"):
        prompt = prompt_of(request["path"], request["body"])

        assert prompt.has_tools and prompt.settings.is_whole, request["name"]
        assert prompt.ends_in_tool_result == request["name"].endswith("tool-result-turn"), request["name"]
        assert any(not tool.is_builtin for tool in prompt.tools())
