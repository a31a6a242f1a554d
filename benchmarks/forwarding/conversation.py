"""A coding agent's tool loop in the Messages API, as an honest provider would answer and bill it.

All of it is simulated. The texts come from Python's standard library, so they tokenize like real code.
"""

import base64
import functools
import json
import random
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import bpe_openai
import msgspec

AGENT_MODEL = "claude-opus-4-5"
TOOLS = 16
SYSTEM_CHARACTERS = 14_000
MOST_RESULT_CHARACTERS = 14_000

# The number of events that each part of a reply is streamed in. With those around them, they make 200.
THINKING_EVENTS, TEXT_EVENTS, ARGUMENT_EVENTS = 70, 40, 80
CHARACTERS_AN_EVENT = 8

# What real sessions with Claude show: its count of a text is this many times the o200k count.
TOKENS_AN_O200K_TOKEN = 1.24
TOKENS_A_TURN = 12

_CACHED = {"cache_control": {"type": "ephemeral"}}

Json = dict[str, Any]


class Step(msgspec.Struct):
    request: bytes
    events: list[bytes]


def conversation(seed: int, turns: int) -> Iterator[Step]:
    """Each request repeats the whole conversation, and adds the last reply and a tool's result to it."""
    rng = random.Random(seed)
    system, tools = _text(random.Random(0), SYSTEM_CHARACTERS), [_tool(number) for number in range(TOOLS)]
    added: Json = {"type": "text", "text": f"Task {seed}: find the fault in this.\n{_text(rng, 1000)}"}
    messages: list[Json] = []
    cached, written = 0, _tokens(system, json.dumps(tools), added["text"])

    for _ in range(turns):
        request = {
            "max_tokens": 32_000,
            "messages": [*messages, {"role": "user", "content": [added | _CACHED]}],
            "model": AGENT_MODEL,  # After the conversation, where the Python SDKs write it.
            "stream": True,
            "system": [{"type": "text", "text": system, **_CACHED}],
            "thinking": {"type": "enabled", "budget_tokens": 16_000},
            "tools": tools,
        }
        thinking, text, call = blocks = _reply(rng)
        output = _tokens(thinking["thinking"], text["text"], json.dumps(call["input"]))
        usage = {"input_tokens": 3, "cache_creation_input_tokens": written, "cache_read_input_tokens": cached}
        yield Step(msgspec.json.encode(request), [*map(_encode, _events(rng, blocks, usage, output))])

        messages += [{"role": "user", "content": [added]}, {"role": "assistant", "content": blocks}]
        result = _text(rng, rng.randrange(100, MOST_RESULT_CHARACTERS))
        added = {"type": "tool_result", "tool_use_id": call["id"], "content": result}
        cached, written = cached + written, output + _tokens(result)


def _tool(number: int) -> Json:
    properties = {"path": {"type": "string"}, "content": {"type": "string"}, "line": {"type": "integer"}}
    schema = {"type": "object", "properties": properties, "required": ["path"], "additionalProperties": False}
    return {
        "name": f"tool_{number}",
        "description": _text(random.Random(number), 900),
        "input_schema": schema,
    }


def _reply(rng: random.Random) -> list[Json]:
    thinking, text, content = (
        _text(rng, events * CHARACTERS_AN_EVENT) for events in (THINKING_EVENTS, TEXT_EVENTS, ARGUMENT_EVENTS)
    )
    call = {"id": f"toolu_01{rng.randbytes(11).hex()}", "name": f"tool_{rng.randrange(TOOLS)}"}
    return [
        {"type": "thinking", "thinking": thinking, "signature": _signature(rng, len(thinking))},
        {"type": "text", "text": text},
        {"type": "tool_use", **call, "input": {"path": "src/main.py", "content": content}},
    ]


def _signature(rng: random.Random, sealed_bytes: int) -> str:
    """A protobuf message that has the model's name in field 2, 1, 6, as Anthropic's have."""

    def field(number: int, value: bytes) -> bytes:
        high, low = divmod(len(value), 128)
        return bytes([number << 3 | 2, *([low | 128, high] if high else [low])]) + value

    header = field(5, rng.randbytes(64)) + field(6, AGENT_MODEL.encode())
    return base64.b64encode(field(2, field(1, header) + field(5, rng.randbytes(sealed_bytes)))).decode()


def _events(rng: random.Random, blocks: list[Json], usage: Json, output: int) -> Iterator[Json]:
    thinking, text, call = blocks
    message = {"id": f"msg_01{rng.randbytes(11).hex()}", "type": "message", "role": "assistant"}
    message |= {"model": AGENT_MODEL, "content": [], "usage": usage | {"output_tokens": 1}}
    yield {"type": "message_start", "message": message}

    sealed = _deltas("thinking_delta", "thinking", thinking["thinking"], THINKING_EVENTS)
    sealed += _deltas("signature_delta", "signature", thinking["signature"], 1)
    arguments = _deltas("input_json_delta", "partial_json", json.dumps(call["input"]), ARGUMENT_EVENTS)
    parts = [
        (thinking | {"thinking": "", "signature": ""}, sealed),
        (text | {"text": ""}, _deltas("text_delta", "text", text["text"], TEXT_EVENTS)),
        (call | {"input": {}}, arguments),
    ]
    for index, (empty, deltas) in enumerate(parts):
        yield {"type": "content_block_start", "index": index, "content_block": empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}

    usage = usage | {"output_tokens": output}
    yield {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": usage}
    yield {"type": "message_stop"}


def _deltas(kind: str, field: str, text: str, count: int) -> list[Json]:
    cuts = [len(text) * number // count for number in range(count + 1)]
    return [{"type": kind, field: text[cuts[number] : cuts[number + 1]]} for number in range(count)]


def _encode(event: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event))


def _tokens(*texts: str) -> int:
    count = sum(len(bpe_openai.get_encoding("o200k_base").encode(text)) for text in texts)
    return round(TOKENS_AN_O200K_TOKEN * count) + TOKENS_A_TURN


def _text(rng: random.Random, length: int) -> str:
    start = rng.randrange(len(_source()) - length)
    return _source()[start : start + length]


@functools.cache
def _source() -> str:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(file.read_text(errors="ignore") for file in files)
